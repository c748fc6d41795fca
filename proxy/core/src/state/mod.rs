//! Applies rule sets and keeps them: the outcome table, gates, and the state directory.

mod controller;
mod envelope;
mod gates;
mod report;
mod store;

pub use controller::{
    Controller, Effort, FileSource, GateError, Options, Prepared, Runtime, Unfinished,
};
pub use envelope::{FORMAT, seal, unseal};
pub use gates::{Fingerprint, Gate, Ledger};
pub use report::{ApplyOutcome, Report};
pub use store::{Damage, Disk, GATES, MODULES, RULES, Store};

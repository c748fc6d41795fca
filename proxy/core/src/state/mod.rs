//! Applies rule sets and keeps them: the outcome table, gates, and the state directory.

mod controller;
mod file_header;
mod gates;
mod report;
mod store;

pub use controller::{
    CompileDeadline, Controller, FileSource, GateError, Interrupted, Options, Prepared, Runtime,
};
pub use file_header::{FORMAT, add_header, check_header};
pub use gates::{Fingerprint, Gate, GateTable};
pub use report::{ApplyOutcome, Report};
pub use store::{CorruptState, Disk, GATES, MODULES, RULES, Store};

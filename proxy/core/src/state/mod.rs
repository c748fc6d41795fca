//! Applies rule sets and keeps them: the outcome table, gates, and the state directory.

mod controller;
mod file_header;
mod gates;
mod report;
mod runtime;
mod store;
mod versions;

pub use controller::{Controller, GateError};
pub use file_header::{FORMAT, add_header, check_header};
pub use gates::{Fingerprint, Gate, GateTable};
pub use report::{ApplyOutcome, Options, Report};
pub use runtime::{CompileDeadline, FileSource, Interrupted, Prepared, Runtime};
pub use store::{CorruptState, Disk, GATES, MODULES, RULES, Store};

//! Applies rule sets and keeps them: the outcome table, gates, and the state directory.

mod canonical;
mod controller;
mod excused;
mod file_header;
mod gates;
mod report;
mod runtime;
mod store;
mod versions;

pub use controller::{Controller, GateError, Rollback};
pub use excused::Excused;
pub use file_header::{FORMAT, add_header, check_header};
pub use gates::{Fingerprint, Gate, GateTable, Tried};
pub(crate) use report::Diff;
pub use report::{ApplyOutcome, Options, Report};
pub use runtime::{CompileDeadline, FileSource, Interrupted, Prepared, Runtime};
pub use store::{
    CorruptState, Disk, GATES, HISTORY, HistoryEntry, HistoryText, MODULES, RULES, Reset, Store,
};

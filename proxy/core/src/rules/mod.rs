//! Rule sets: their canonical form, how they are read, and how two of them differ.

mod diff;
mod model;
mod read;
mod read_policy;
mod read_pool;
mod read_tenant;
mod router;

pub use diff::{Access, Change, Withdrawal, changes, withdrawals};
pub use model::*;
pub use read::{FileError, Files, MAX_RULES_BYTES, NoFiles, ParsedRules, Unparsed, UnparsedFields};
pub use read_pool::MAX_BACKENDS;

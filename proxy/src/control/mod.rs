//! The control thread. It alone changes the rules, one command at a time and off the query path.
//!
//! The decisions are the core's. This module gives them a thread, the disk, the clock and the logs.
//!
//! | type | job |
//! |---|---|
//! | [`ControlHandle`] | sends commands from other threads |
//! | `ControlThread` | waits for a command or a timer, and calls the reconciler |
//! | `Reconciler` (core) | decides which change to try, and when |
//! | `Controller` (core) | carries out one change: compare, save, swap, or gate |
//! | `Publisher` | hands snapshots to the workers |
//! | `EarlyGates` | sets a gate while the thread is busy |
//! | `ResourceLoader` | loads what rules need: policies, keys, addresses and TLS roots |

mod disk;
mod early_gates;
mod environment;
mod handle;
mod offline;
mod publisher;
mod resources;
mod source;
mod thread;
mod uploads;

pub use namegate_core::reconcile::{Change, Found, MAX_FILE_BYTES, Source, Summary};

pub use self::disk::StateDir;
pub use self::handle::ControlHandle;
pub use self::offline::{Checked, Offline};
pub use self::source::Bundle;
pub(crate) use self::thread::{ControlContext, RestoreError, restore};
pub use self::uploads::Uploads;
pub use crate::fs::{LocalFiles, read_text};

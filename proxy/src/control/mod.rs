//! The control thread. It alone changes what serves, one command at a time and off the query path.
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
//! | `ResourceLoader` | loads what rules need: policies, keys, addresses and TLS roots |

mod disk;
mod environment;
mod handle;
mod offline;
mod publisher;
mod resources;
mod source;
mod thread;
mod uploads;

use namegate_core::diagnostic::Diagnostic;
use namegate_core::reconcile::LastAttempt;
pub use namegate_core::reconcile::{Change, Found, MAX_FILE_BYTES, Source, Summary};
use namegate_core::state::ApplyOutcome;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::disk::StateDir;
pub use self::handle::{ControlHandle, GateReport};
pub use self::offline::{Checked, Offline};
pub use self::source::Bundle;
pub(crate) use self::thread::{ControlContext, RestoreError, restore};
pub use self::uploads::Uploads;
pub use crate::fs::{LocalFiles, read_text};

#[derive(Clone, Debug, Deserialize, JsonSchema, Serialize)]
pub struct LastApply {
    pub at: String,
    pub source: String,
    pub outcome: ApplyOutcome,
    pub errors: Vec<Diagnostic>,
}

impl From<LastAttempt> for LastApply {
    fn from(attempt: LastAttempt) -> Self {
        Self {
            at: humantime::format_rfc3339_millis(attempt.at).to_string(),
            source: attempt.source,
            outcome: attempt.outcome,
            errors: attempt.errors,
        }
    }
}

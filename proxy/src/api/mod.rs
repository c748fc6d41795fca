//! The JSON that the admin API sends and the commands read.
//!
//! Doc comments here become descriptions in the OpenAPI document, and fields are a released
//! interface: add to them, but change none.

mod blocks;
mod live;
mod status;

use namegate_core::digest::Digest;
use namegate_core::rules::ConfigName;
use namegate_core::state::HistoryEntry;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::blocks::{BlockList, BlockStatus, Lifted};
pub use self::live::{Rcode, Span, TailLine, TailStep, TopReport, TopRow};
pub use self::status::{
    BackendStatus, BackendTraffic, FleetMember, LastApply, ListenerStatus, PoolStatus, SetAside,
    Status,
};

/// The header that says why a change is made.
pub const CHANGE_REASON: &str = "change-reason";
pub const MAX_REASON_BYTES: usize = 1024;

#[derive(Debug, Deserialize, JsonSchema, Serialize)]
pub struct ErrorBody {
    pub error: String,
    pub fix: String,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[schemars(rename = "Verdict")]
pub struct HealthReport {
    pub ok: bool,
    /// When `ok` last changed.
    pub since: String,
    /// Why it is not ok.
    pub reasons: Vec<String>,
}

impl HealthReport {
    pub fn new(since: &str, reasons: Vec<String>) -> Self {
        Self {
            ok: reasons.is_empty(),
            since: since.into(),
            reasons,
        }
    }
}

#[derive(Debug, Deserialize, JsonSchema, Serialize)]
pub struct GateReport {
    pub tenant: String,
    /// All the tenants that are gated now.
    pub gated: Vec<ConfigName>,
    /// False if the disk refused the gate. It holds in memory, and writing it is retried.
    pub durable: bool,
}

#[derive(Debug, Deserialize, JsonSchema, Serialize)]
pub struct History {
    /// Newest first.
    pub changes: Vec<HistoryEntry>,
    /// The earlier rule sets that a rollback can go to, newest first.
    pub kept: Vec<Digest>,
}

#[derive(Debug, Deserialize, JsonSchema, Serialize)]
pub struct Uploaded {
    pub digest: Digest,
}

#[derive(Debug, Deserialize, JsonSchema, Serialize)]
pub struct Flushed {
    /// How many answers were forgotten.
    pub flushed: usize,
}

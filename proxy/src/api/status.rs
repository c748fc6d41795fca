//! What `namegate status` shows.

use std::net::SocketAddr;

use namegate_core::client::Transport;
use namegate_core::diagnostic::Diagnostic;
use namegate_core::digest::Digest;
use namegate_core::outliers::Fault;
use namegate_core::readiness::Verification;
use namegate_core::reconcile::LastAttempt;
use namegate_core::rules::{ConfigName, Egress};
use namegate_core::snapshot::Liveness;
use namegate_core::state::{ApplyOutcome, Gate};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Debug, Deserialize, JsonSchema, Serialize)]
pub struct Status {
    pub ready: bool,
    /// When `ready` last changed.
    pub since: String,
    /// Why it is not ready.
    pub reasons: Vec<String>,
    pub serving: bool,
    pub version: u64,
    /// Absent until a rule set is installed.
    pub digest: Option<Digest>,
    pub tenants: usize,
    pub gated: Vec<ConfigName>,
    /// The first 1,000.
    pub gates: Vec<Gate>,
    /// False while the disk refuses a gate.
    pub durable: bool,
    /// The last apply that this process judged.
    pub last_apply: Option<LastApply>,
    /// The last whole rule set, if it failed. Later changes to single tenants do not clear it.
    pub failed_rule_set: Option<LastApply>,
    /// A failed apply is being tried again.
    pub retrying: bool,
    pub pools: Vec<PoolStatus>,
    pub listeners: Vec<ListenerStatus>,
    pub metrics: Option<SocketAddr>,
    pub workers: usize,
    pub pid: u32,
    /// The version of namegate.
    pub release: String,
    /// Present on a node of a fleet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fleet: Option<FleetMember>,
}

#[derive(Debug, Deserialize, JsonSchema, Serialize)]
pub struct FleetMember {
    pub name: String,
    pub node: String,
    /// The broker stores this node's reports, and gives it the head.
    pub connected: bool,
    /// What the newest head that it has taken tells it to serve.
    pub version: Option<u64>,
    /// It does not serve that yet.
    pub behind: bool,
    pub canary: bool,
    /// The broker holds a head that this node will not take.
    pub head_refused: bool,
    pub errors: Vec<Diagnostic>,
    pub received_bytes: u64,
    pub sent_bytes: u64,
}

#[derive(Debug, Deserialize, JsonSchema, Serialize)]
pub struct PoolStatus {
    pub name: ConfigName,
    pub required: bool,
    pub state: Verification,
    /// Why it is failing.
    pub reason: Option<String>,
    /// One of its backends is set aside, or is part of a forwarding loop.
    #[serde(default)]
    pub degraded: bool,
    pub backends: Vec<BackendStatus>,
}

#[derive(Debug, Deserialize, JsonSchema, Serialize)]
pub struct BackendStatus {
    pub address: SocketAddr,
    #[serde(flatten)]
    pub egress: Egress,
    pub state: Liveness,
    pub connections: u32,
    #[serde(default)]
    pub traffic: BackendTraffic,
    /// Present while this pool keeps queries away from it.
    pub set_aside: Option<SetAside>,
    /// The forwarding loops that go through it.
    #[serde(default)]
    pub loops: Vec<String>,
}

/// The real queries that a backend was sent lately, by all pools that have it.
#[derive(Debug, Default, Deserialize, JsonSchema, Serialize)]
pub struct BackendTraffic {
    /// How far back this reaches: about 5 to 10.
    pub seconds: f64,
    pub queries: u64,
    /// Those that got neither NOERROR nor NXDOMAIN before their retry was due.
    pub failures: u64,
    /// How long a reply took. Absent if there was none.
    pub mean_micros: Option<u64>,
}

#[derive(Debug, Deserialize, JsonSchema, Serialize)]
pub struct SetAside {
    pub reason: Fault,
    pub all_tenants: bool,
    /// How many tenants have set it aside by their own failures.
    pub tenants: usize,
}

#[derive(Debug, Deserialize, JsonSchema, Serialize)]
pub struct ListenerStatus {
    pub protocol: Transport,
    pub address: SocketAddr,
}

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

//! What `namegate tail` and `namegate top` show.

use namegate_core::client::Transport;
use namegate_core::outcome::{Outcome, Reason};
use namegate_core::rules::ConfigName;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// One finished query.
#[derive(Debug, Deserialize, JsonSchema, Serialize)]
pub struct TailLine {
    pub at: String,
    pub tenant: Option<ConfigName>,
    pub client: String,
    pub asked: String,
    pub transport: Transport,
    pub name: String,
    pub qtype: String,
    pub outcome: Outcome,
    pub reason: Reason,
    /// Absent if no reply was sent.
    pub rcode: Option<String>,
    /// The policy or route that decided it.
    pub rule: Option<String>,
    pub pool: Option<ConfigName>,
    pub micros: u64,
    /// How many matching queries were left out just before this one, for a slow reader.
    pub missed: u64,
    /// Each query that was decided for it, the client's own first. Empty without a follow-up.
    #[serde(default)]
    pub steps: Vec<TailStep>,
}

#[derive(Debug, Deserialize, JsonSchema, Serialize)]
pub struct TailStep {
    /// Why it was asked: `client`, `alias`, `fallback` or `policy NAME`.
    pub cause: String,
    pub name: String,
    pub qtype: String,
    /// The policy or route that decided it.
    pub rule: Option<String>,
    pub pool: Option<ConfigName>,
    /// Absent, like `rcode`, if the client's query ended before this step did.
    pub reason: Option<Reason>,
    pub rcode: Option<String>,
}

/// The busiest of each kind, over a span of time.
#[derive(Debug, Deserialize, JsonSchema, Serialize)]
pub struct TopReport {
    pub seconds: f64,
    pub queries: u64,
    pub tenants: Vec<TopRow>,
    pub names: Vec<TopRow>,
    pub clients: Vec<TopRow>,
    /// Reasons other than an answer.
    pub failures: Vec<TopRow>,
}

#[derive(Debug, Deserialize, JsonSchema, Serialize)]
pub struct TopRow {
    pub key: String,
    pub queries: u64,
}

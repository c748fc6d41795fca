//! What `namegate tail` and `namegate top` show.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use namegate_core::client::Transport;
use namegate_core::diagnostic::ParseError;
use namegate_core::outcome::{Outcome, Reason};
use namegate_core::rules::{ConfigName, ZoneOperation};
use namegate_core::wire::parse_rcode;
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
    /// Absent for an ordinary query.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub operation: Option<ZoneOperation>,
    pub outcome: Outcome,
    pub reason: Reason,
    /// Absent if no reply was sent.
    pub rcode: Option<String>,
    /// The policy or route that decided it.
    pub rule: Option<String>,
    pub pool: Option<ConfigName>,
    /// The backend that replied, or that was last waited for.
    pub backend: Option<String>,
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
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backend: Option<String>,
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
    /// As clients got them.
    #[serde(default)]
    pub rcodes: Vec<TopRow>,
}

#[derive(Debug, Deserialize, JsonSchema, Serialize)]
pub struct TopRow {
    pub key: String,
    pub queries: u64,
}

/// A response code to filter by, as a name or a number.
#[derive(Clone, Copy, Eq, PartialEq)]
pub struct Rcode(pub u16);

impl FromStr for Rcode {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let upper = text.to_ascii_uppercase();
        let number = upper.strip_prefix("RCODE").unwrap_or(&upper).parse().ok();
        let code = parse_rcode(text).or(number).filter(|code| *code < 1 << 12);
        code.map(Self).ok_or_else(|| {
            let fix = "write it like SERVFAIL, NXDOMAIN or 9";
            ParseError::new("is not a response code", fix)
        })
    }
}

/// A length of time to filter by. A bare number is in milliseconds.
#[derive(Clone, Copy)]
pub struct Span(pub Duration);

impl FromStr for Span {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        humantime::parse_duration(text)
            .or_else(|_| humantime::parse_duration(&format!("{text}ms")))
            .map(Self)
            .map_err(|_| ParseError::new("is not a length of time", "write it like 100ms or 2s"))
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

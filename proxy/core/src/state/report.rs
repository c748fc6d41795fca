//! What an apply is told, and what it tells its caller.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::diagnostic::Diagnostic;
use crate::digest::Digest;
use crate::rules::{Change, ConfigName};

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub dry_run: bool,
    pub if_version: Option<u64>,
    pub if_digest: Option<Digest>,
    /// Takes the version as it is, even below the active one.
    pub reset_version: bool,
    /// A change to one tenant leaves the version alone.
    pub keep_version: bool,
    /// A retry sets no gates: the first try did, and `ungate` may have lifted them since.
    pub is_retry: bool,
}

crate::keywords! {
    pub enum ApplyOutcome {
        Applied = "applied",
        Unchanged = "unchanged",
        Rejected = "rejected",
        Conflict = "conflict",
        Stale = "stale",
        Gated = "gated",
    }
}

impl ApplyOutcome {
    pub fn is_success(self) -> bool {
        matches!(self, Self::Applied | Self::Unchanged)
    }
}

/// How an apply ended. In a dry run, how it would end.
#[derive(Clone, Debug, Deserialize, JsonSchema, Serialize)]
pub struct Report {
    pub outcome: ApplyOutcome,
    pub dry_run: bool,
    /// The version that serves afterwards.
    pub version: u64,
    /// The digest that serves afterwards.
    pub digest: Option<Digest>,
    /// The tenants that are gated afterwards.
    pub gated: Vec<ConfigName>,
    /// False if the disk refused a gate. It holds in memory, and writing it is retried.
    pub durable: bool,
    /// The failure may pass, so the proxy keeps trying until a later apply replaces this one.
    pub retrying: bool,
    pub errors: Vec<Diagnostic>,
    pub warnings: Vec<String>,
    /// Withdrawals come first.
    pub changes: Vec<Change>,
    /// How many changes there are beyond those listed.
    pub more_changes: usize,
}

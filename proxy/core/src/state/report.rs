//! What an apply is told, and what it tells its caller.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::diagnostic::Diagnostic;
use crate::digest::Digest;
use crate::rules::{self, Change, ConfigName, ParsedRules, RuleSet, Withdrawal};

const MAX_LISTED_CHANGES: usize = 1000;

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub dry_run: bool,
    pub if_version: Option<u64>,
    /// A change that withdraws from more tenants is refused, and gates nothing.
    pub max_withdrawals: Option<u64>,
    /// Takes the version as it is, even below the active one.
    pub reset_version: bool,
    /// A change to one tenant leaves the version alone.
    pub keep_version: bool,
    /// A retry sets no gates: the first try did, and `ungate` may have lifted them since.
    pub is_retry: bool,
    /// A trial sets no gates and compiles only briefly: if it fails, its parts are tried again.
    pub is_trial: bool,
    /// The gates that a failure leaves get at least this version.
    pub least_gate_version: u64,
}

impl Options {
    pub(super) fn sets_gates(self) -> bool {
        !self.is_retry && !self.is_trial
    }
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
    /// How many tenants it takes something from.
    #[serde(default)]
    pub withdraws_from: usize,
    /// The request's `If-Match` or `If-None-Match` did not hold.
    #[serde(skip)]
    pub is_precondition_unmet: bool,
    /// It was refused for withdrawing from too many tenants.
    #[serde(skip)]
    pub withdraws_too_much: bool,
    /// Of the one tenant that the request was addressed to, afterwards.
    #[serde(skip)]
    pub tenant_digest: Option<Digest>,
}

impl Report {
    /// False if a readable change was turned away before it could gate or replace anything.
    pub fn was_judged(&self) -> bool {
        !matches!(self.outcome, ApplyOutcome::Stale | ApplyOutcome::Conflict)
            && !self.withdraws_too_much
    }
}

/// The part of a report that says what a change would do.
#[derive(Clone)]
pub(crate) struct Diff {
    changes: Vec<Change>,
    more_changes: usize,
    pub withdraws_from: usize,
}

impl Diff {
    /// Each tenant's `withdrawals` stand together.
    pub fn new(old: &RuleSet, new: &ParsedRules, withdrawals: &[Withdrawal]) -> Self {
        let mut changes = rules::changes(old, new, withdrawals);
        let more_changes = changes.len().saturating_sub(MAX_LISTED_CHANGES);
        changes.truncate(MAX_LISTED_CHANGES);
        Self {
            changes,
            more_changes,
            withdraws_from: withdrawals.chunk_by(|a, b| a.tenant == b.tenant).count(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    pub fn exceeds(&self, options: Options) -> bool {
        (options.max_withdrawals).is_some_and(|most| self.withdraws_from as u64 > most)
    }

    pub fn add_to(self, report: &mut Report) {
        report.changes = self.changes;
        report.more_changes = self.more_changes;
        report.withdraws_from = self.withdraws_from;
    }
}

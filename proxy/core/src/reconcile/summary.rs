//! How applies have gone, for `status` and the metrics.

use std::time::SystemTime;

use crate::diagnostic::{Diagnostic, printable};
use crate::keyword::Keyword;
use crate::state::{ApplyOutcome, Gate, Options, Report};

pub(super) const MAX_LISTED_GATES: usize = 1000;

#[derive(Clone, Debug, Default)]
pub struct Summary {
    pub last_apply: Option<LastAttempt>,
    /// The last whole rule set, if it failed. Changes to some tenants neither set nor clear this.
    pub failed_rule_set: Option<LastAttempt>,
    /// How many attempts to change only some tenants or pools failed.
    pub failed_patches: u64,
    /// When the rules last changed.
    pub applied_at: Option<SystemTime>,
    /// How many attempts ended in each [`ApplyOutcome`].
    pub outcomes: [u64; ApplyOutcome::ALL.len()],
    /// The first thousand.
    pub gates: Vec<Gate>,
    /// Whether the disk holds all that serves.
    pub is_saved: bool,
    /// Whether a failed change will be tried again.
    pub is_retrying: bool,
}

#[derive(Clone, Debug)]
pub struct LastAttempt {
    pub at: SystemTime,
    /// Safe to print.
    pub source: String,
    pub outcome: ApplyOutcome,
    pub errors: Vec<Diagnostic>,
}

impl Summary {
    pub(super) fn record(
        &mut self,
        source: &str,
        options: Options,
        report: &Report,
        at: SystemTime,
    ) {
        self.outcomes[report.outcome as usize] += 1;
        if report.outcome == ApplyOutcome::Applied {
            self.applied_at = Some(at);
        }
        self.last_apply = Some(LastAttempt {
            at,
            source: printable(source),
            outcome: report.outcome,
            errors: report.errors.clone(),
        });
        let has_failed = !report.outcome.is_success();
        // Only a change to some tenants or pools keeps the version.
        if options.keep_version {
            self.failed_patches += u64::from(has_failed);
        } else {
            self.failed_rule_set = self.last_apply.clone().filter(|_| has_failed);
        }
    }
}

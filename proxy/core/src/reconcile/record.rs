//! What the history, the log and the summary are told of each change.

use super::environment::{Environment, Event};
use super::request::Author;
use super::{GateAction, Reconciler};
use crate::diagnostic::printable;
use crate::rules::Change;
use crate::state::{ApplyOutcome, Disk, HistoryEntry, Options, Report, Runtime};

const MAX_KEPT_ERRORS: usize = 3;

/// Gives nothing for what clients repeat in the normal course of things, since that would push real
/// changes out of the history.
pub(super) fn entry(
    time: &str,
    source: &str,
    author: &Author,
    report: &Report,
    options: Options,
    version_before: u64,
) -> Option<HistoryEntry> {
    let is_news = match report.outcome {
        ApplyOutcome::Applied => true,
        ApplyOutcome::Unchanged => report.version != version_before,
        ApplyOutcome::Rejected | ApplyOutcome::Gated => !(options.is_retry && report.retrying),
        ApplyOutcome::Conflict | ApplyOutcome::Stale => options.is_retry,
    };
    is_news.then(|| HistoryEntry {
        time: time.into(),
        actor: author.actor.clone(),
        reason: author.reason.clone(),
        source: printable(source),
        outcome: report.outcome.to_string(),
        version: report.version,
        digest: report.digest,
        changes: report.changes.clone(),
        more_changes: report.more_changes,
        withdraws_from: report.withdraws_from,
        errors: report
            .errors
            .iter()
            .take(MAX_KEPT_ERRORS)
            .cloned()
            .collect(),
    })
}

impl<D: Disk, R: Runtime, E: Environment> Reconciler<D, R, E> {
    /// A failure that only repeats the last entry is left out.
    pub(super) fn write_history(&mut self, mut entries: Vec<HistoryEntry>) {
        if let Some(entry) = entries.last() {
            let timeless = HistoryEntry {
                time: String::new(),
                ..entry.clone()
            };
            if !entry.errors.is_empty() && self.last_entry.as_ref() == Some(&timeless) {
                entries.clear();
            }
            self.last_entry = Some(timeless);
        }
        self.controller.record(&entries);
    }

    /// Logs and counts an attempt.
    pub(super) fn announce(
        &mut self,
        source: &str,
        author: &Author,
        options: Options,
        report: &Report,
    ) {
        self.environment.log(Event::Attempted {
            source,
            author,
            is_retry: options.is_retry,
            report,
        });
        let at = self.environment.wall_time();
        self.attempts.record(source, options, report, at);
    }

    pub(super) fn record_gate(&mut self, tenant: &str, action: GateAction, author: &Author) {
        let (source, outcome, description) = match action {
            GateAction::Gate => ("gate", "gated", "gated by hand"),
            GateAction::Ungate => ("ungate", "ungated", "all its gates are lifted"),
            GateAction::UngateFailed => (
                "ungate",
                "ungated",
                "the gates of failed changes are lifted",
            ),
        };
        let withdrawal = action == GateAction::Gate;
        let snapshot = self.controller.snapshot();
        self.write_history(vec![HistoryEntry {
            time: self.environment.timestamp(),
            actor: author.actor.clone(),
            reason: author.reason.clone(),
            source: source.into(),
            outcome: outcome.into(),
            version: snapshot.version,
            digest: snapshot.digest,
            changes: vec![Change {
                subject: format!("tenant {tenant}"),
                description: description.into(),
                withdrawal,
            }],
            more_changes: 0,
            withdraws_from: withdrawal.into(),
            errors: Vec::new(),
        }]);
    }
}

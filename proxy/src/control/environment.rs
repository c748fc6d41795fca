//! The reconciler's files, uploads, wall clock and logs.

use std::sync::Arc;
use std::time::SystemTime;

use namegate_core::diagnostic::printable;
use namegate_core::digest::Digest;
use namegate_core::reconcile::{Author, Environment, Event, FileSystem};
use namegate_core::state::{ApplyOutcome, Report};

use super::uploads::Uploads;
use crate::fs::LocalFiles;

/// How many of an apply's changes, errors and warnings are logged.
const MAX_LOGGED: usize = 20;

pub(super) struct ProcessEnvironment {
    uploads: Arc<Uploads>,
}

impl ProcessEnvironment {
    pub fn new(uploads: Arc<Uploads>) -> Self {
        Self { uploads }
    }
}

impl Environment for ProcessEnvironment {
    fn files(&self) -> &dyn FileSystem {
        &LocalFiles
    }

    fn upload(&self, digest: &Digest) -> Option<Arc<[u8]>> {
        self.uploads.get(digest)
    }

    fn forget_upload(&mut self, digest: &Digest) {
        self.uploads.forget(digest);
    }

    fn wall_time(&self) -> SystemTime {
        SystemTime::now()
    }

    fn timestamp(&self) -> String {
        crate::clock::timestamp()
    }

    fn log(&mut self, event: Event<'_>) {
        match event {
            Event::Attempted {
                source,
                author,
                report,
                ..
            } => log_attempt(&printable(source), author, report),
            Event::NamedFileMissing(file) => tracing::warn!(
                file = %printable(file),
                "the rules name a file that is missing; its retained copy serves, and changes to \
                 other files wait for it"
            ),
            Event::ResourceMissing(missing) => tracing::warn!(
                cause = %missing.cause,
                fix = %missing.fix,
                "the rules in service lack something"
            ),
        }
    }
}

fn log_attempt(source: &str, author: &Author, report: &Report) {
    let outcome = report.outcome;
    let actor = printable(&author.actor);
    let reason = author.reason.as_deref().map(printable);
    let changes = report.changes.len() + report.more_changes;
    let withdraws_from = report.withdraws_from;
    let diff: Vec<String> = (report.changes.iter().take(MAX_LOGGED))
        .map(|change| format!("{}: {}", change.subject, change.description))
        .collect();
    let diff = printable(&diff.join("; "));
    if outcome.is_success() {
        let digest = report.digest.unwrap_or_default();
        tracing::info!(
            %source, %actor, reason, %outcome, version = report.version, %digest, changes,
            withdraws_from, %diff, "rules applied"
        );
    } else {
        tracing::error!(
            %source, %actor, reason, %outcome, gated = report.gated.len(),
            retrying = report.retrying, changes, withdraws_from, %diff, "rules not applied"
        );
    }
    for error in report.errors.iter().take(MAX_LOGGED) {
        tracing::error!(
            file = %error.file,
            line = error.line,
            cause = %error.cause,
            fix = %error.fix,
            "mistake in the rules"
        );
    }
    if outcome == ApplyOutcome::Applied {
        for warning in report.warnings.iter().take(MAX_LOGGED) {
            tracing::warn!("{warning}");
        }
    }
}

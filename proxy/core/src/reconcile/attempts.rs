//! The life of a job: its first attempt, its retries, and its end.

use super::Reconciler;
use super::environment::{Environment, Event};
use super::job::{Job, Origin};
use super::source::Contents;
use crate::diagnostic::Diagnostic;
use crate::rules::ParsedRules;
use crate::state::{ApplyOutcome, Disk, Options, Report, Runtime};

impl<D: Disk, R: Runtime, E: Environment> Reconciler<D, R, E> {
    /// The job replaces those that are pending, unless it is a dry run, unreadable or out of order.
    pub(super) fn first_attempt(
        &mut self,
        job: Job,
        parsed: Result<ParsedRules, Vec<Diagnostic>>,
    ) -> Report {
        if parsed.is_err() || job.options.dry_run {
            return self.attempt(&job.name(), parsed, &job.contents, job.options);
        }
        // A pending rule file is marked as tried before this change is made. In the other order, a
        // crash could leave the file untried, and the restart would undo the change with it.
        let last_hash = self.controller.gates().last_file_hash();
        let replaced_hash = match job.file_hash {
            // The file replaces itself. If it goes back to what was pending, that is still owed.
            Some(_) => last_hash,
            None => self.pending.file_hash().or(last_hash),
        };
        self.controller.set_last_file_hash(replaced_hash);

        let report = self.attempt(&job.name(), parsed, &job.contents, job.options);
        if matches!(report.outcome, ApplyOutcome::Stale | ApplyOutcome::Conflict) {
            // It replaced nothing after all.
            self.controller.set_last_file_hash(last_hash);
            if matches!(job.origin, Origin::Api(_)) {
                return report;
            }
        } else {
            self.pending.cancel_all();
            self.retry_timer.reset();
        }
        self.finish_or_keep(job, &report);
        report
    }

    /// Tries all that is left undone: saving, the pending job, and missing resources.
    pub(super) fn retry(&mut self) {
        self.controller.save();
        if let Some(mut job) = self.pending.take() {
            let parsed = job.parse(self.controller.snapshot(), &self.environment);
            let report = self.attempt(&job.name(), parsed, &job.contents, job.options);
            self.finish_or_keep(job, &report);
        }
        if self.lacks_resources {
            self.refresh();
        }
    }

    fn finish_or_keep(&mut self, job: Job, report: &Report) {
        if report.retrying {
            self.pending.add(job);
        } else if job.file_hash.is_some() {
            self.controller.set_last_file_hash(job.file_hash);
        }
    }

    /// Every apply goes through here, so each is logged and counted once.
    pub(super) fn attempt(
        &mut self,
        source: &str,
        parsed: Result<ParsedRules, Vec<Diagnostic>>,
        contents: &Contents,
        options: Options,
    ) -> Report {
        let offered = parsed.as_ref().ok().map(|parsed| parsed.rules.clone());
        let files = |digest: &_| contents.get(digest).cloned();
        let report = self.controller.apply(parsed, &files, options);
        if report.outcome.is_success() && !options.dry_run {
            self.controller.free_unused(None);
            // An apply succeeds only with all of its resources.
            self.lacks_resources = false;
            for digest in contents.keys() {
                self.environment.forget_upload(digest);
            }
        } else {
            // What a failed or dry apply compiled stays until the next, which most likely needs it.
            self.controller.free_unused(offered.as_ref());
        }
        if !options.dry_run {
            self.environment.log(Event::Attempted {
                source,
                is_retry: options.is_retry,
                report: &report,
            });
            let at = self.environment.wall_time();
            self.attempts.record(source, &report, at);
        }
        report
    }
}

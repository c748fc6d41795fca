//! The life of a job: its first attempt, its retries, and its end.

use std::collections::BTreeSet;

use super::environment::Environment;
use super::job::{Job, Work};
use super::request::{Author, Change, Request, TenantLock, tenant_digest};
use super::source::Contents;
use super::{Reconciler, lacks_resources, record};
use crate::diagnostic::Diagnostic;
use crate::rules::{Names, ParsedRules, Patch};
use crate::state::{
    ApplyOutcome, CompileDeadline, Disk, Gate, HistoryEntry, Options, Report, Runtime, Tried,
};

impl<D: Disk, R: Runtime, E: Environment> Reconciler<D, R, E> {
    pub(super) fn answer(&mut self, request: &Request) -> Report {
        let Request {
            change,
            options,
            author,
            ..
        } = request;
        let name = change.name();
        let options = &Options {
            keep_version: matches!(change, Change::Tenant { .. } | Change::Patch(_)),
            ..*options
        };
        let active = self.controller.snapshot();
        let met = request.precondition.check(active, change.tenant());
        let report = match (self.job_for(request), met) {
            (Err(errors), _) => {
                self.refuse(&name, author, ApplyOutcome::Rejected, errors, *options)
            }
            (Ok(_), Err(unmet)) => {
                let errors = vec![Diagnostic::new(&name, 0, unmet.cause, unmet.fix)];
                Report {
                    is_precondition_unmet: true,
                    ..self.refuse(&name, author, ApplyOutcome::Conflict, errors, *options)
                }
            }
            (Ok(job), Ok(())) => self.first_attempt(job),
        };
        self.with_tenant_digest(report, change)
    }

    pub(super) fn with_tenant_digest(&self, report: Report, change: &Change) -> Report {
        let tenant = change.tenant().filter(|_| !report.dry_run);
        Report {
            tenant_digest: tenant.and_then(|name| tenant_digest(self.controller.snapshot(), name)),
            ..report
        }
    }

    /// Fails if the change is unreadable.
    pub(super) fn job_for(&self, request: &Request) -> Result<Job, Vec<Diagnostic>> {
        let name = request.change.name();
        let active = &self.controller.snapshot().rules;
        let mut contents = Contents::new();
        let mut file_hash = None;
        let work = match &request.change {
            Change::Pushed(written) => {
                file_hash = self.hash_if_untried_rule_file(written);
                Work::whole(written.parse()?)
            }
            Change::Rollback { digest, regrant } => {
                let rollback = self.controller.rollback(&name, *digest, *regrant)?;
                contents = rollback.files;
                Work::whole(rollback.parsed)
            }
            Change::Tenant { .. } | Change::Patch(_) if !self.controller.has_rules() => {
                let cause = "there is no rule set to change";
                let fix = "apply a whole one first";
                return Err(vec![Diagnostic::new(&name, 0, cause, fix)]);
            }
            Change::Tenant { name, text } => {
                Work::Part(Patch::of_tenant(active, name, text.as_deref())?)
            }
            Change::Patch(text) => Work::Part(Patch::read(active, &name, text)?),
        };
        let options = Options {
            keep_version: request.options.keep_version || matches!(work, Work::Part(_)),
            max_withdrawals: (request.options.max_withdrawals).or(self.config.max_withdrawals),
            ..request.options
        };
        let lock = (request.change.tenant())
            .filter(|_| request.precondition.is_set())
            .map(|tenant| TenantLock::new(self.controller.snapshot(), tenant));
        Ok(Job {
            lock,
            name,
            work,
            options,
            author: request.author.clone(),
            contents,
            file_hash,
        })
    }

    /// Answers a change that gates nothing and replaces nothing.
    pub(super) fn refuse(
        &mut self,
        source: &str,
        author: &Author,
        outcome: ApplyOutcome,
        errors: Vec<Diagnostic>,
        options: Options,
    ) -> Report {
        let report = self.controller.report(outcome, errors, options);
        if !options.dry_run {
            let time = self.environment.timestamp();
            let entry = record::entry(&time, source, author, &report, options, report.version);
            self.write_history(entry.into_iter().collect());
            self.announce(source, author, options, &report);
        }
        report
    }

    /// The job replaces what is pending in its scope, unless it is a dry run or was not judged.
    pub(super) fn first_attempt(&mut self, mut job: Job) -> Report {
        if job.options.dry_run {
            let report = self.attempt(&mut job);
            self.free_unused(Some(&job));
            return report;
        }
        let report = match job.names() {
            Some(names) => {
                let report = self.attempt(&mut job);
                if report.was_judged() {
                    self.pending.cancel_parts(&names);
                }
                report
            }
            None => self.first_attempt_of_whole(&mut job),
        };
        if report.retrying {
            self.retry_timer.hurry();
        }
        let is_rule_file = matches!(&job.work, Work::Whole(whole) if whole.rule_file.is_some());
        if is_rule_file && !report.was_judged() {
            self.pending.detach_from_rule_file();
        }
        if report.was_judged() || is_rule_file {
            self.finish_or_keep(job, &report);
        }
        report
    }

    fn first_attempt_of_whole(&mut self, job: &mut Job) -> Report {
        // A pending rule file is marked as tried before this change is made. In the other order, a
        // crash could leave the file untried, and the restart would undo the change with it. If the
        // file replaces itself and then goes back to what was pending, that is still owed.
        let last_try = self.controller.gates().last_try().cloned();
        if job.file_hash.is_none() {
            let replaced = self.pending.file_hash();
            let hash = replaced.or(last_try.as_ref().map(|tried| tried.hash));
            self.controller.set_last_try(hash.map(Tried::done));
        }
        let report = self.attempt(job);
        if !report.was_judged() {
            // It replaced nothing after all.
            self.controller.set_last_try(last_try);
        } else if job.options.is_retry {
            self.pending.cancel_whole();
        } else {
            self.pending.cancel_all();
            self.retry_timer.reset();
        }
        report
    }

    /// Starts a round of all that is left undone: saving, missing resources, and the pending jobs.
    pub(super) fn start_retries(&mut self) {
        self.controller.save();
        if self.lacks_resources {
            self.refresh_within(CompileDeadline::Retry);
        }
        self.pending.start_round();
    }

    /// Tries just one job, so that a request never waits for a whole round.
    pub(super) fn retry_next(&mut self) {
        let Some(mut job) = self.pending.take_due() else {
            return;
        };
        let active = self.controller.snapshot();
        let refusal = if job.lock.as_ref().is_some_and(|lock| !lock.holds(active)) {
            let cause = "the tenant changed while this waited for a retry";
            let fix = "read it again, and redo the change on it";
            Some((
                ApplyOutcome::Conflict,
                vec![Diagnostic::new(&job.name, 0, cause, fix)],
            ))
        } else {
            let errors = job.read_named_files(&self.environment).err();
            errors.map(|errors| (ApplyOutcome::Rejected, errors))
        };
        let report = match refusal {
            Some((outcome, errors)) => {
                self.refuse(&job.name, &job.author, outcome, errors, job.options)
            }
            None => self.attempt(&mut job),
        };
        self.finish_or_keep(job, &report);
    }

    fn finish_or_keep(&mut self, mut job: Job, report: &Report) {
        if report.retrying {
            if let Work::Part(patch) = &job.work {
                // The tenant that uses one of its files now may be gone by the next try.
                for digest in patch.written().files() {
                    let stored = self.controller.file(&digest);
                    job.contents.extend(stored.map(|bytes| (digest, bytes)));
                }
            }
            self.pending.add(job);
            self.free_unused(None);
            return;
        }
        if job.file_hash.is_some() {
            self.controller.set_last_try(job.file_hash.map(Tried::done));
        }
        self.free_unused((!report.outcome.is_success()).then_some(&job));
    }

    /// What a failed or dry apply compiled stays until the next, which most likely needs it.
    pub(super) fn free_unused(&mut self, failed: Option<&Job>) {
        let jobs = self.pending.iter().chain(failed);
        let written: Vec<_> = jobs.map(Job::written).collect();
        self.controller.free_unused(written.iter().map(|it| &**it));
    }

    /// Tries a job alone.
    fn attempt(&mut self, job: &mut Job) -> Report {
        job.collect_uploads(&self.environment);
        let active = self.controller.snapshot();
        let version = active.version;
        let parsed = job.rules(&active.rules);
        let names = job.names();
        let time = self.environment.timestamp();
        let describe = |report: &Report| {
            let entry = record::entry(&time, &job.name, &job.author, report, job.options, version);
            Vec::from_iter(entry)
        };
        let mut report = self.carry_out(
            parsed,
            names.as_ref(),
            &job.contents,
            job.options,
            &describe,
        );
        if job.options.dry_run {
            return report;
        }
        if let Some(names) = &names {
            report.retrying = report.retrying && self.pending.has_room_for(names);
            self.warn_of_gates(names, &mut report);
        }
        self.write_history(describe(&report));
        self.announce(&job.name, &job.author, job.options, &report);
        report
    }

    /// Every change reaches the controller through here. `names` are what it is about, unless it is
    /// a whole set. `describe` gives its history.
    pub(super) fn carry_out(
        &mut self,
        parsed: ParsedRules,
        names: Option<&Names>,
        contents: &Contents,
        mut options: Options,
        describe: &dyn Fn(&Report) -> Vec<HistoryEntry>,
    ) -> Report {
        let names = names.filter(|_| !options.dry_run);
        let mut last_try = None;
        if let Some(names) = names {
            last_try = Some(self.controller.gates().last_try().cloned());
            self.spare_from_rule_file(names);
            // The set that is pending is older, so its version must not lift this change's gates.
            let pending_version = self.pending.whole().and_then(|it| it.parsed.version);
            options.least_gate_version = pending_version.unwrap_or(0);
        }
        let files = |digest: &_| contents.get(digest).cloned();
        let report = (self.controller).apply_described(parsed, &files, options, describe);
        if report.outcome.is_success() && !options.dry_run {
            self.lacks_resources = lacks_resources(self.controller.snapshot());
            for digest in contents.keys() {
                self.environment.forget_upload(digest);
            }
            if let Some(names) = names {
                self.pending.overtake(names);
            }
        } else if let Some(last_try) = last_try {
            self.controller.set_last_try(last_try);
        }
        report
    }

    /// Sending a good object again lifts no gate, which its sender may not expect.
    pub(super) fn warn_of_gates(&self, names: &Names, report: &mut Report) {
        const MAX_WARNINGS: usize = 200;
        if !report.outcome.is_success() {
            return;
        }
        let warnings: BTreeSet<String> = (self.controller.gates().gates())
            .filter(|gate| names.tenants.contains(&gate.withdrawal.tenant))
            .filter(|gate| report.gated.contains(&gate.withdrawal.tenant))
            .take(MAX_WARNINGS)
            .map(|gate| still_gated(&gate))
            .collect();
        report.warnings.extend(warnings);
    }
}

fn still_gated(gate: &Gate) -> String {
    let name = &gate.withdrawal.tenant;
    match gate.version {
        None => format!(
            "tenant {name} is still gated by hand. Whoever did that ends it with `namegate ungate \
             {name}`."
        ),
        Some(_) if gate.of_tenant_change => format!(
            "tenant {name} is still gated, since a change that withdrew from it failed. If that \
             withdrawal is no longer meant, end it with DELETE \
             /v1/tenants/{name}/gate?failed_only=true, or `namegate ungate --failed-only {name}`."
        ),
        Some(version) => format!(
            "tenant {name} is still gated, since a whole rule set that withdrew from it failed. \
             Whoever sent that ends it with a version above {version}, or `namegate ungate {name}`."
        ),
    }
}

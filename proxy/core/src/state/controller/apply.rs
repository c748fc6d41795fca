//! One apply: compare, check and compile, then commit, or gate what it withdrew.

use super::commit::Commit;
use super::{Controller, not_published, with_gates};
use crate::diagnostic::Diagnostic;
use crate::digest::Digest;
use crate::rules::{self, Access, ParsedRules, Withdrawal};
use crate::state::excused::Excused;
use crate::state::gates::{Gate, GateTable};
use crate::state::report::{ApplyOutcome, Diff, Options, Report};
use crate::state::runtime::{CompileDeadline, FileSource, Interrupted, Prepared, Runtime};
use crate::state::store::{Disk, HistoryEntry};
use crate::state::versions::Digests;

const MAX_LISTED_IDS: usize = 1000;

/// How things stand if an apply fails.
struct OnFailure {
    outcome: ApplyOutcome,
    gates: GateTable,
}

impl<D: Disk, R: Runtime> Controller<D, R> {
    /// The first row of the outcome table that fits decides. `parsed` is an error if the text was
    /// unreadable.
    pub fn apply(
        &mut self,
        parsed: Result<ParsedRules, Vec<Diagnostic>>,
        files: FileSource<'_>,
        options: Options,
    ) -> Report {
        match parsed {
            Ok(parsed) => self.apply_described(parsed, files, options, &|_| Vec::new()),
            Err(errors) => self.report(ApplyOutcome::Rejected, errors, options),
        }
    }

    /// `describe` gives the history entries for a report. Those of a commit reach the disk before
    /// it does, so that a crash cannot leave a change without them.
    pub fn apply_described(
        &mut self,
        mut parsed: ParsedRules,
        files: FileSource<'_>,
        options: Options,
        describe: &dyn Fn(&Report) -> Vec<HistoryEntry>,
    ) -> Report {
        let is_valid = parsed.diagnostics.is_empty();
        let canonical = is_valid.then(|| self.canonical.next(&self.snapshot.rules, &parsed.rules));
        let digests = Digests {
            active: self.snapshot.digest,
            offered: canonical.as_ref().map(|it| it.digest()),
        };
        let order = self
            .versions
            .check_order(&parsed, digests, &self.gates, options);
        if let Err((outcome, error)) = order {
            parsed.diagnostics.insert(0, error);
            return self.report(outcome, parsed.diagnostics, options);
        }

        let active = &self.snapshot.rules;
        let withdrawals = rules::withdrawals(active, &parsed.rules, &parsed.unparsed);
        let id_errors = dropped_ids(&parsed, &withdrawals);
        parsed.diagnostics.extend(id_errors);
        let diff = Diff::new(active, &parsed, &withdrawals);
        if diff.exceeds(options) {
            return self.refuse_mass_withdrawal(parsed, diff, options);
        }

        let on_failure = self.on_failure(&parsed, &withdrawals, options);
        let mut warnings = parsed.warnings.clone();
        let committed = match self.prepare(&parsed, &on_failure, files, options) {
            Ok(prepared) => {
                warnings.extend(prepared.warnings);
                let commit = Commit {
                    parsed,
                    canonical: canonical.expect("rules without errors were written out"),
                    digests,
                    resources: prepared.resources,
                    withdrawals: &withdrawals,
                    describe: &|mut report| {
                        diff.clone().add_to(&mut report);
                        describe(&report)
                    },
                };
                self.commit(commit, files, options)
            }
            Err(errors) => Err(errors),
        };
        let mut report = match committed {
            Ok(report) => report,
            Err(errors) => self.fail(errors, on_failure, options),
        };
        diff.add_to(&mut report);
        Report { warnings, ..report }
    }

    fn refuse_mass_withdrawal(&self, parsed: ParsedRules, diff: Diff, options: Options) -> Report {
        let count = diff.withdraws_from;
        let most = options.max_withdrawals.unwrap_or_default();
        let cause = format!("it withdraws from {count} of the tenants, and the limit is {most}");
        let fix = format!(
            "if that is meant, send it with --max-withdrawals {count}, or ?max_withdrawals={count}"
        );
        let mut errors = parsed.diagnostics;
        errors.insert(0, Diagnostic::new(&parsed.file, 0, cause, fix));
        let mut report = self.report(ApplyOutcome::Rejected, errors, options);
        report.withdraws_too_much = true;
        diff.add_to(&mut report);
        report
    }

    fn on_failure(
        &self,
        parsed: &ParsedRules,
        withdrawals: &[Withdrawal],
        options: Options,
    ) -> OnFailure {
        let mut gates = self.gates.clone();
        if options.sets_gates() {
            let version = self.versions.for_gates(parsed, options);
            for withdrawal in withdrawals {
                gates.add(Gate {
                    withdrawal: withdrawal.clone(),
                    version: Some(version),
                    of_tenant_change: options.keep_version,
                });
            }
        }
        let outcome = if withdrawals.is_empty() {
            ApplyOutcome::Rejected
        } else {
            ApplyOutcome::Gated
        };
        OnFailure { outcome, gates }
    }

    /// Loads what the rules need. Fails with every error in them, the reader's included.
    fn prepare(
        &mut self,
        parsed: &ParsedRules,
        on_failure: &OnFailure,
        files: FileSource<'_>,
        options: Options,
    ) -> Result<Prepared, Vec<Diagnostic>> {
        let ParsedRules { file, rules, .. } = parsed;
        let files = |digest: &Digest| files(digest).or_else(|| self.store.file(digest));
        let is_valid = parsed.diagnostics.is_empty();
        let withdraws = on_failure.outcome == ApplyOutcome::Gated;
        let is_urgent = withdraws && !options.dry_run && options.sets_gates();
        let excused = Excused::new(&self.snapshot, rules);
        let deadline = if is_urgent || options.is_trial {
            CompileDeadline::Brief
        } else if options.is_retry {
            CompileDeadline::Retry
        } else {
            CompileDeadline::Full
        };
        let mut result = self
            .runtime
            .prepare(file, rules, &excused, &files, deadline);
        if result.is_err() && is_urgent && is_valid {
            // Compiling is slow, and the withdrawal does not wait for it. Both success and failure
            // replace this snapshot.
            let mut provisional = (*self.snapshot).clone();
            provisional.is_provisional = true;
            let provisional = with_gates(provisional, &on_failure.gates);
            let _ = self.runtime.publish(provisional);
            let deadline = CompileDeadline::Full;
            result = self
                .runtime
                .prepare(file, rules, &excused, &files, deadline);
        }

        let mut prepared = match result {
            Ok(prepared) => prepared,
            Err(Interrupted) if is_valid => {
                let cause = "compiling was slow, and made way for a later change";
                let error =
                    Diagnostic::new(file, 0, cause, "wait for the retry, or apply it again");
                return Err(vec![error.transient()]);
            }
            Err(Interrupted) => Prepared::default(),
        };
        if is_valid && prepared.diagnostics.is_empty() {
            return Ok(prepared);
        }
        let mut errors = std::mem::take(&mut prepared.diagnostics);
        errors.extend_from_slice(&parsed.diagnostics);
        errors.sort_by_key(|error| (error.file != *file, error.line));
        Err(errors)
    }

    fn fail(
        &mut self,
        mut errors: Vec<Diagnostic>,
        on_failure: OnFailure,
        options: Options,
    ) -> Report {
        let OnFailure { outcome, gates } = on_failure;
        if options.dry_run {
            return Report {
                gated: with_gates((*self.snapshot).clone(), &gates).gated_names(),
                ..self.report(outcome, errors, options)
            };
        }
        let retrying = errors.iter().all(|error| error.is_transient);
        if let Err(why) = self.serve_gates(gates) {
            errors.push(not_published("workers", &why));
        }
        // While the failed rules may still be on disk, a restart needs their modules.
        if !self.rules_unsaved {
            self.store.remove_unused(&self.snapshot.rules.files());
        }
        Report {
            retrying,
            ..self.report(outcome, errors, options)
        }
    }
}

/// A tenant that had an id is never matched by its name alone.
pub(super) fn dropped_ids(parsed: &ParsedRules, withdrawals: &[Withdrawal]) -> Vec<Diagnostic> {
    let mut errors = Vec::new();
    for Withdrawal { tenant, id, access } in withdrawals {
        if *access == Access::Tenant
            && let Some(id) = id
            && let Some(config) = parsed.rules.tenants.get(tenant)
            && config.id.is_none()
            && errors.len() < MAX_LISTED_IDS
        {
            let cause = format!("tenant {tenant:?} had an id, and now has none");
            let fix = format!("add id = {id:?}, or another id if this is a new tenant");
            errors.push(Diagnostic::new(&parsed.file, config.line.0, cause, fix));
        }
    }
    errors
}

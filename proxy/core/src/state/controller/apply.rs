//! One apply: compare, check and compile, then commit, or gate what it withdrew.

use super::commit::Commit;
use super::{Controller, not_published, with_gates};
use crate::diagnostic::Diagnostic;
use crate::digest::Digest;
use crate::rules::{self, Access, ParsedRules, Withdrawal};
use crate::state::gates::{Gate, GateTable};
use crate::state::report::{ApplyOutcome, Options, Report};
use crate::state::runtime::{CompileDeadline, FileSource, Interrupted, Prepared, Runtime};
use crate::state::store::Disk;
use crate::state::versions::Digests;

const MAX_LISTED_CHANGES: usize = 1000;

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
        let mut parsed = match parsed {
            Ok(parsed) => parsed,
            Err(errors) => return self.report(ApplyOutcome::Rejected, errors, options),
        };
        let is_valid = parsed.diagnostics.is_empty();
        let json = is_valid.then(|| parsed.rules.canonical_json());
        let digests = Digests {
            active: self.snapshot.digest,
            offered: json.as_deref().map(Digest::of),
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
        let mut changes = rules::changes(active, &parsed, &withdrawals);
        let more_changes = changes.len().saturating_sub(MAX_LISTED_CHANGES);
        changes.truncate(MAX_LISTED_CHANGES);

        let on_failure = self.on_failure(&parsed, &withdrawals, options);
        let mut warnings = parsed.warnings.clone();
        let committed = match self.prepare(&parsed, &on_failure, files, options) {
            Ok(prepared) => {
                warnings.extend(prepared.warnings);
                let commit = Commit {
                    parsed,
                    json: json.expect("rules without errors were written out"),
                    digests,
                    resources: prepared.resources,
                };
                self.commit(commit, files, options)
            }
            Err(errors) => Err(errors),
        };
        let report = match committed {
            Ok(report) => report,
            Err(errors) => self.fail(errors, on_failure, options),
        };
        Report {
            changes,
            more_changes,
            warnings,
            ..report
        }
    }

    fn on_failure(
        &self,
        parsed: &ParsedRules,
        withdrawals: &[Withdrawal],
        options: Options,
    ) -> OnFailure {
        let mut gates = self.gates.clone();
        if !options.is_retry {
            let version = self.versions.for_gates(parsed, options);
            for withdrawal in withdrawals {
                gates.add(Gate {
                    withdrawal: withdrawal.clone(),
                    version: Some(version),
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
        let is_urgent = withdraws && !options.dry_run && !options.is_retry;
        let deadline = if is_urgent {
            CompileDeadline::Brief
        } else {
            CompileDeadline::Full
        };
        let mut result = self.runtime.prepare(file, rules, &files, deadline);
        if result.is_err() && is_urgent && is_valid {
            // Compiling is slow, and the withdrawal does not wait for it. Both success and failure
            // replace this snapshot.
            let mut provisional = (*self.snapshot).clone();
            provisional.is_provisional = true;
            let provisional = with_gates(provisional, &on_failure.gates);
            let _ = self.runtime.publish(provisional);
            let deadline = CompileDeadline::Full;
            result = self.runtime.prepare(file, rules, &files, deadline);
        }

        let mut prepared = match result {
            Ok(prepared) => prepared,
            Err(Interrupted) if is_valid => {
                let cause = "compiling was slow, and made way for a later change";
                let error = Diagnostic::new(file, 0, cause, "apply it again");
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
fn dropped_ids(parsed: &ParsedRules, withdrawals: &[Withdrawal]) -> Vec<Diagnostic> {
    let mut errors = Vec::new();
    for Withdrawal { tenant, id, access } in withdrawals {
        if *access == Access::Tenant
            && let Some(id) = id
            && let Some(config) = parsed.rules.tenants.get(tenant)
            && config.id.is_none()
            && errors.len() < MAX_LISTED_CHANGES
        {
            let cause = format!("tenant {tenant:?} had an id, and now has none");
            let fix = format!("add id = {id:?}, or another id if this is a new tenant");
            errors.push(Diagnostic::new(&parsed.file, config.line.0, cause, fix));
        }
    }
    errors
}

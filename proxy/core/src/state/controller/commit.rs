//! The end of a good apply: save it, hand it to the workers, and only then make it the active set.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use itertools::Itertools;

use super::{Controller, not_published, with_gates};
use crate::diagnostic::Diagnostic;
use crate::digest::Digest;
use crate::rules::{MAX_RULES_BYTES, ParsedRules, RuleSet, Withdrawal, compare_names};
use crate::snapshot::{Resources, Snapshot};
use crate::state::canonical::Canonical;
use crate::state::report::{ApplyOutcome, Options, Report};
use crate::state::runtime::{FileSource, Runtime};
use crate::state::store::{Disk, GATES, HistoryEntry, RULES, is_disk_full};
use crate::state::versions::Digests;

/// A rule set without errors, and all that it needs.
pub(super) struct Commit<'a> {
    pub parsed: ParsedRules,
    pub canonical: Canonical,
    pub digests: Digests,
    pub resources: Resources,
    pub withdrawals: &'a [Withdrawal],
    /// Gives the history entries for a report.
    pub describe: &'a dyn Fn(Report) -> Vec<HistoryEntry>,
}

impl<D: Disk, R: Runtime> Controller<D, R> {
    /// After an error the active rules are as before, but the workers may hold the new ones: the
    /// caller must publish again.
    pub(super) fn commit(
        &mut self,
        commit: Commit<'_>,
        files: FileSource<'_>,
        options: Options,
    ) -> Result<Report, Vec<Diagnostic>> {
        let Commit {
            parsed,
            mut canonical,
            digests,
            resources,
            withdrawals,
            describe,
        } = commit;
        if canonical.size() > MAX_RULES_BYTES {
            let cause = "written out in full, the rule set is over 64 MiB";
            return Err(vec![Diagnostic::new(&parsed.file, 0, cause, "shorten it")]);
        }
        let versions = self.versions.next(&parsed, digests, &self.gates, options);
        let mut gates = self.gates.clone();
        if options.reset_version {
            gates.reset_versions(versions.active);
        }
        gates.lift(&parsed.rules, versions.last_explicit);

        let ParsedRules { file, rules, .. } = parsed;
        let outcome = if digests.are_equal() {
            ApplyOutcome::Unchanged
        } else {
            ApplyOutcome::Applied
        };
        let rules = match outcome {
            ApplyOutcome::Unchanged => self.snapshot.rules.clone(),
            _ => Arc::new(share_tenants(rules, &self.snapshot.rules)),
        };
        let digest = digests.offered.expect("rules without errors have a digest");
        let next = self
            .snapshot
            .next(versions.active, digest, rules, &resources, self.cache_bytes);
        let next = with_gates(next, &gates);
        let foreseen = Report {
            version: next.version,
            digest: next.digest,
            gated: next.gated_names(),
            ..self.report(outcome, Vec::new(), options)
        };
        if options.dry_run {
            return Ok(foreseen);
        }

        // A restart needs both files, and someone may have deleted one since it was written.
        if self.has_rules() {
            self.gates_unsaved |= !self.store.has(GATES);
            self.rules_unsaved |= !self.store.has(RULES);
        }
        let in_use = next.rules.files();
        let must_write = !digests.are_equal() || versions != self.versions || self.rules_unsaved;
        if must_write {
            self.store.announce(&describe(foreseen));
            if let Some(outgoing) = digests.active.filter(|_| !digests.are_equal()) {
                let retired = self.store.files_other_than(&in_use);
                self.store.keep_retained(outgoing, &retired, withdrawals);
            }
            let contents = canonical.file(&versions.to_line(), &self.canonical);
            while let Err(error) = self.write_rules(&next.rules, &contents, &in_use, files) {
                // Only a withdrawal is worth more than the history.
                let has_made_room = is_disk_full(&error)
                    && !withdrawals.is_empty()
                    && self.store.drop_oldest_log(contents.len());
                if !has_made_room {
                    return Err(vec![not_saved(&file, &error)]);
                }
            }
        }
        if let Err(error) = self.sync_and_publish(&file, &next) {
            if must_write {
                self.undo_write();
            }
            return Err(vec![error]);
        }

        self.snapshot = next;
        canonical.replace(&mut self.canonical);
        self.versions = versions;
        self.rules_unsaved = false;
        self.set_gates(gates);
        self.save();
        self.store.expect_rules();
        self.store.remove_unused(&in_use);
        self.store.trim_kept();
        Ok(self.report(outcome, Vec::new(), options))
    }

    /// The last step replaces the retained rules, so after an error they are untouched.
    fn write_rules(
        &mut self,
        rules: &RuleSet,
        contents: &[u8],
        in_use: &BTreeSet<Digest>,
        files: FileSource<'_>,
    ) -> io::Result<()> {
        // Otherwise lifted gates on disk could come back to life, and a restart could undo this
        // apply with a rule file whose hash was never recorded.
        if self.gates_unsaved {
            self.store.save_gates(&self.gates)?;
            self.gates_unsaved = false;
        }
        self.store.reserve_gate_space(&self.gates, rules)?;
        self.store.save_files(in_use, files)?;
        self.store.stage_rules(contents)?;
        self.store.swap_rules()
    }

    fn sync_and_publish(&mut self, file: &str, next: &Arc<Snapshot>) -> Result<(), Diagnostic> {
        self.store
            .sync_names()
            .map_err(|error| not_saved(file, &error))?;
        self.runtime
            .publish(next.clone())
            .map_err(|why| not_published(file, &why).transient())
    }

    /// Puts back what was retained before [`Self::write_rules`].
    fn undo_write(&mut self) {
        let undone = if self.has_rules() {
            self.store.swap_rules()
        } else {
            self.store.remove_rules()
        };
        if undone.is_err() || self.store.sync_names().is_err() {
            self.rules_unsaved = true;
        }
    }
}

fn not_saved(file: &str, error: &io::Error) -> Diagnostic {
    let cause = format!("the state directory refused it: {error}");
    Diagnostic::new(file, 0, cause, "free some space there, or repair the disk").transient()
}

/// Tenants that did not change keep their one copy in memory.
fn share_tenants(mut rules: RuleSet, active: &RuleSet) -> RuleSet {
    let pairs =
        (active.tenants.iter()).merge_join_by(&mut rules.tenants, |a, b| compare_names(a.0, b.0));
    for pair in pairs {
        if let Some(((_, known), (_, tenant))) = pair.both()
            && !Arc::ptr_eq(known, tenant)
            && known == tenant
        {
            *tenant = known.clone();
        }
    }
    rules
}

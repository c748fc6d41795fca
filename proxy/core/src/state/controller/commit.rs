//! The end of a good apply: save it, hand it to the workers, and only then make it the active set.

use std::io;
use std::sync::Arc;

use super::{Controller, not_published, with_gates};
use crate::diagnostic::Diagnostic;
use crate::rules::{MAX_RULES_BYTES, ParsedRules, RuleSet};
use crate::snapshot::{Resources, Snapshot};
use crate::state::report::{ApplyOutcome, Options, Report};
use crate::state::runtime::{FileSource, Runtime};
use crate::state::store::Disk;
use crate::state::versions::{Digests, Versions};

/// A rule set without errors, and all that it needs.
pub(super) struct Commit {
    pub parsed: ParsedRules,
    /// Its canonical form.
    pub json: Vec<u8>,
    pub digests: Digests,
    pub resources: Resources,
}

impl<D: Disk, R: Runtime> Controller<D, R> {
    /// After an error the active rules are as before, but the workers may hold the new ones: the
    /// caller must publish again.
    pub(super) fn commit(
        &mut self,
        commit: Commit,
        files: FileSource<'_>,
        options: Options,
    ) -> Result<Report, Vec<Diagnostic>> {
        let Commit {
            parsed,
            json,
            digests,
            resources,
        } = commit;
        if json.len() > MAX_RULES_BYTES {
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
        if options.dry_run {
            return Ok(Report {
                version: next.version,
                digest: next.digest,
                gated: next.gated_names(),
                ..self.report(outcome, Vec::new(), options)
            });
        }

        let must_write = !digests.are_equal() || versions != self.versions || self.rules_unsaved;
        if must_write {
            self.write_rules(&next.rules, versions, &json, files)
                .map_err(|error| vec![not_saved(&file, &error)])?;
        }
        if let Err(error) = self.sync_and_publish(&file, &next) {
            if must_write {
                self.undo_write();
            }
            return Err(vec![error]);
        }

        self.snapshot = next;
        self.versions = versions;
        self.rules_unsaved = false;
        self.set_gates(gates);
        self.save();
        self.store.remove_unused(&self.snapshot.rules.files());
        Ok(self.report(outcome, Vec::new(), options))
    }

    /// The last step replaces the retained rules, so after an error they are untouched.
    fn write_rules(
        &mut self,
        rules: &RuleSet,
        versions: Versions,
        json: &[u8],
        files: FileSource<'_>,
    ) -> io::Result<()> {
        // Otherwise lifted gates on disk could come back to life, and a restart could undo this
        // apply with a rule file whose hash was never recorded.
        if self.gates_unsaved {
            self.store.save_gates(&self.gates)?;
            self.gates_unsaved = false;
        }
        self.store.reserve_gate_space(&self.gates, rules)?;
        for digest in rules.files() {
            if self.store.has_file(&digest) {
                continue;
            }
            let Some(bytes) = files(&digest) else {
                return Err(io::Error::other(format!("{digest} was not uploaded")));
            };
            self.store.save_file(digest, &bytes)?;
        }
        self.store.stage_rules(versions, json)?;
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
    for (name, tenant) in &mut rules.tenants {
        if let Some(known) = active.tenants.get(name)
            && !Arc::ptr_eq(known, tenant)
            && known == tenant
        {
            *tenant = known.clone();
        }
    }
    rules
}

//! Applies rule sets, one at a time: compare, check and compile, save, swap, acknowledge.

use std::sync::Arc;

use super::gates::{Fingerprint, Gate, GateTable};
use super::report::{ApplyOutcome, Report};
use super::store::{CorruptState, Disk, Store, Versions};
use crate::diagnostic::Diagnostic;
use crate::digest::Digest;
use crate::rules::{self, Access, MAX_RULES_BYTES, ParsedRules, RuleSet, Withdrawal};
use crate::snapshot::{Resources, Snapshot};

const MAX_LISTED_CHANGES: usize = 1000;

/// Finds the bytes of a module, list or certificate.
pub type FileSource<'a> = &'a dyn Fn(&Digest) -> Option<Arc<[u8]>>;

/// The compiler and the workers, as the controller sees them.
pub trait Runtime {
    /// Gathers what `rules` needs. `file` names the rule set in problems.
    fn prepare(
        &mut self,
        file: &str,
        rules: &RuleSet,
        files: FileSource<'_>,
        deadline: CompileDeadline,
    ) -> Result<Prepared, Interrupted>;

    /// Returns once every worker serves `snapshot`.
    fn publish(&mut self, snapshot: Arc<Snapshot>) -> Result<(), String>;
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum CompileDeadline {
    /// A withdrawal is waiting: give up with [`Interrupted`] unless it is quick.
    Brief,
    Full,
    /// These rules are in service, so nothing may interrupt it.
    Restore,
}

#[derive(Debug)]
pub struct Interrupted;

/// Whatever could be gathered, and why the rest could not.
#[derive(Default)]
pub struct Prepared {
    pub resources: Resources,
    pub diagnostics: Vec<Diagnostic>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub dry_run: bool,
    pub if_version: Option<u64>,
    pub if_digest: Option<Digest>,
    /// Takes the version as it is, even below the active one.
    pub reset_version: bool,
    /// A change to one tenant leaves the version alone.
    pub keep_version: bool,
    /// A retry sets no gates: the first try did, and `ungate` may have lifted them since.
    pub is_retry: bool,
}

#[derive(Debug, Eq, PartialEq, thiserror::Error)]
pub enum GateError {
    #[error("there is no such tenant")]
    UnknownTenant,
    #[error("{0}")]
    Failed(String),
}

pub struct Controller<D, R> {
    pub runtime: R,
    store: Store<D>,
    cache_bytes: usize,
    snapshot: Arc<Snapshot>,
    versions: Versions,
    ledger: GateTable,
    gates_unsaved: bool,
    /// A failed apply could not be taken off the disk again.
    rules_unsaved: bool,
}

impl<D: Disk, R: Runtime> Controller<D, R> {
    /// Reads the state directory and writes nothing. [`Controller::refresh`] then serves what it held.
    pub fn restore(disk: D, runtime: R, cache_bytes: usize) -> Result<Self, CorruptState> {
        let mut store = Store::new(disk);
        let (retained, mut ledger) = store.load()?;
        let (as_written, mut snapshot, mut versions) =
            (ledger.clone(), Snapshot::default(), Versions::default());
        if let Some(retained) = retained {
            versions = retained.versions;
            ledger.lift(&retained.rules, versions.granted);
            (snapshot.version, snapshot.digest, snapshot.rules) = (
                versions.version,
                Some(retained.digest),
                retained.rules.into(),
            );
        }
        let gates_unsaved = ledger != as_written;
        Ok(Self {
            runtime,
            store,
            cache_bytes,
            snapshot: snapshot.into(),
            versions,
            ledger,
            gates_unsaved,
            rules_unsaved: false,
        })
    }

    pub fn snapshot(&self) -> &Arc<Snapshot> {
        &self.snapshot
    }

    pub fn ledger(&self) -> &GateTable {
        &self.ledger
    }

    /// Whether the disk holds all that serves.
    pub fn is_saved(&self) -> bool {
        !self.gates_unsaved && !self.rules_unsaved
    }

    /// Takes over the gates of the process that this one replaces, which may not all be on disk.
    pub fn inherit(&mut self, ledger: GateTable) {
        self.gates_unsaved |= ledger != self.ledger;
        self.ledger = ledger;
    }

    /// Serves the active rules with keys and addresses as they are now. Gives what is still missing.
    pub fn refresh(&mut self) -> Vec<Diagnostic> {
        let (Some(digest), rules) = (self.snapshot.digest, self.snapshot.rules.clone()) else {
            return Vec::new();
        };
        let prepared = self.runtime.prepare(
            super::RULES,
            &rules,
            &|digest| self.store.file(digest),
            CompileDeadline::Restore,
        );
        let Prepared {
            resources,
            mut diagnostics,
            ..
        } = prepared.unwrap_or_default();
        let next = self.snapshot.next(
            self.versions.version,
            digest,
            rules,
            &resources,
            self.cache_bytes,
        );
        self.snapshot = gated(next, &self.ledger);
        let unserved = self.runtime.publish(self.snapshot.clone()).err();
        diagnostics.extend(unserved.map(|why| {
            Diagnostic::new(
                super::RULES,
                0,
                why,
                "see whether the process is starved of CPU",
            )
        }));
        diagnostics
    }

    /// The first row of the outcome table that fits decides. `draft` is an error if the text was unreadable.
    pub fn apply(
        &mut self,
        draft: Result<ParsedRules, Vec<Diagnostic>>,
        files: FileSource<'_>,
        options: Options,
    ) -> Report {
        let mut draft = match draft {
            Ok(draft) => draft,
            Err(diagnostics) => return self.report(ApplyOutcome::Rejected, diagnostics, options),
        };
        let json = draft
            .diagnostics
            .is_empty()
            .then(|| draft.rules.canonical_json());
        let digest = json.as_deref().map(Digest::of);
        if let Err((outcome, problem)) = self.check_order(&draft, digest, options) {
            draft.diagnostics.insert(0, problem);
            return self.report(outcome, draft.diagnostics, options);
        }

        let withdrawals = rules::withdrawals(&self.snapshot.rules, &draft.rules, &draft.unparsed);
        draft.diagnostics.extend(dropped_ids(&draft, &withdrawals));
        let mut changes = rules::changes(&self.snapshot.rules, &draft, &withdrawals);
        let more_changes = changes.len().saturating_sub(MAX_LISTED_CHANGES);
        changes.truncate(MAX_LISTED_CHANGES);
        let version = draft
            .version
            .unwrap_or(self.versions.version + u64::from(!options.keep_version));
        let mut if_failed = self.ledger.clone();
        for withdrawal in withdrawals.iter().filter(|_| !options.is_retry) {
            if_failed.add(Gate {
                withdrawal: withdrawal.clone(),
                version: Some(version.max(self.versions.version)),
            });
        }

        let mut warnings = Vec::new();
        let result = self
            .prepare(&draft, &withdrawals, &if_failed, files, options)
            .and_then(|prepared| {
                warnings = prepared.warnings;
                let (json, digest) = json
                    .zip(digest)
                    .expect("a draft without problems was written out");
                self.commit(draft, &json, digest, &prepared.resources, files, options)
            });
        let report = result.unwrap_or_else(|failure| {
            self.fail(failure, !withdrawals.is_empty(), if_failed, options)
        });
        Report {
            changes,
            more_changes,
            warnings,
            ..report
        }
    }

    fn check_order(
        &self,
        draft: &ParsedRules,
        digest: Option<Digest>,
        options: Options,
    ) -> Result<(), (ApplyOutcome, Diagnostic)> {
        let refuse = |outcome, cause: String, fix: &str| {
            Err((outcome, Diagnostic::new(&draft.file, 0, cause, fix)))
        };
        let (active, gated) = (
            self.versions.version,
            self.ledger.highest_version().max(self.versions.floor),
        );
        if let Some(expected) = options.if_version.filter(|expected| *expected != active) {
            let cause = format!("the active version is {active}, not {expected}");
            return refuse(
                ApplyOutcome::Conflict,
                cause,
                "read the rules again, and redo the change on them",
            );
        }
        if options
            .if_digest
            .is_some_and(|expected| Some(expected) != self.snapshot.digest)
        {
            let cause = "the active digest is not the one in If-Match".into();
            return refuse(
                ApplyOutcome::Conflict,
                cause,
                "read the rules again, and redo the change on them",
            );
        }
        let newer = format!(
            "use a version above {}, or `apply --reset-version --if-version {active}`",
            active.max(gated)
        );
        match draft.version {
            _ if options.reset_version && options.if_version.is_none() => refuse(
                ApplyOutcome::Rejected,
                "a version reset needs the active version".into(),
                &format!("add --if-version {active}"),
            ),
            _ if options.reset_version => Ok(()),
            Some(version) if version < active => refuse(
                ApplyOutcome::Stale,
                format!("version {version} is below the active {active}"),
                &newer,
            ),
            Some(version) if version < gated => refuse(
                ApplyOutcome::Stale,
                format!("version {version} is below the gated {gated}"),
                &newer,
            ),
            Some(version) if version == self.versions.floor && version > active => refuse(
                ApplyOutcome::Stale,
                format!("version {version} was gated, and its gate was carried out since"),
                &newer,
            ),
            Some(version)
                if version == active
                    && self
                        .snapshot
                        .digest
                        .is_some_and(|serving| Some(serving) != digest) =>
            {
                refuse(
                    ApplyOutcome::Conflict,
                    format!("version {version} is active, with other content"),
                    &newer,
                )
            }
            _ => Ok(()),
        }
    }

    fn prepare(
        &mut self,
        draft: &ParsedRules,
        withdrawals: &[Withdrawal],
        if_failed: &GateTable,
        files: FileSource<'_>,
        options: Options,
    ) -> Result<Prepared, Vec<Diagnostic>> {
        let files = |digest: &Digest| files(digest).or_else(|| self.store.file(digest));
        let is_urgent = !withdrawals.is_empty() && !options.dry_run && !options.is_retry;
        let deadline = if is_urgent {
            CompileDeadline::Brief
        } else {
            CompileDeadline::Full
        };
        let mut prepared = self
            .runtime
            .prepare(&draft.file, &draft.rules, &files, deadline);
        if prepared.is_err() && is_urgent && draft.diagnostics.is_empty() {
            // Compiling is slow, and the withdrawal does not wait for it. Success or failure replaces this snapshot.
            let mut meanwhile = (*self.snapshot).clone();
            meanwhile.is_provisional = true;
            let _ = self.runtime.publish(gated(meanwhile, if_failed));
            prepared =
                self.runtime
                    .prepare(&draft.file, &draft.rules, &files, CompileDeadline::Full);
        }
        let mut prepared = prepared.unwrap_or_else(|Interrupted| {
            let problem = Diagnostic::new(
                &draft.file,
                0,
                "compiling was slow, and made way for a later change",
                "apply it again",
            );
            let diagnostics =
                Vec::from_iter(draft.diagnostics.is_empty().then_some(problem.transient()));
            Prepared {
                diagnostics,
                ..Prepared::default()
            }
        });
        prepared.diagnostics.extend_from_slice(&draft.diagnostics);
        prepared
            .diagnostics
            .sort_by_key(|problem| (problem.file != draft.file, problem.line));
        if prepared.diagnostics.is_empty() {
            Ok(prepared)
        } else {
            Err(prepared.diagnostics)
        }
    }

    fn commit(
        &mut self,
        draft: ParsedRules,
        json: &[u8],
        digest: Digest,
        resources: &Resources,
        files: FileSource<'_>,
        options: Options,
    ) -> Result<Report, Vec<Diagnostic>> {
        let transient = |cause: String, fix: &str| {
            vec![Diagnostic::new(&draft.file, 0, cause, fix).transient()]
        };
        if json.len() > MAX_RULES_BYTES {
            let cause = "written out in full, the rule set is over 64 MiB";
            return Err(vec![Diagnostic::new(&draft.file, 0, cause, "shorten it")]);
        }
        let is_unchanged = self.snapshot.digest == Some(digest);
        let versions = self.next_versions(&draft, is_unchanged, options);
        let mut ledger = self.ledger.clone();
        if options.reset_version {
            ledger.reset_versions(versions.version);
        }
        ledger.lift(&draft.rules, versions.granted);
        let rules = if is_unchanged {
            self.snapshot.rules.clone()
        } else {
            Arc::new(share_tenants(draft.rules, &self.snapshot.rules))
        };
        let next = gated(
            self.snapshot
                .next(versions.version, digest, rules, resources, self.cache_bytes),
            &ledger,
        );
        let outcome = if is_unchanged {
            ApplyOutcome::Unchanged
        } else {
            ApplyOutcome::Applied
        };
        if options.dry_run {
            return Ok(Report {
                version: next.version,
                digest: next.digest,
                gated: next.gated_names(),
                ..self.report(outcome, Vec::new(), options)
            });
        }

        let unsaved = |error| {
            transient(
                format!("the state directory refused it: {error}"),
                "free some space there, or repair the disk",
            )
        };
        let must_write = !is_unchanged || versions != self.versions || self.rules_unsaved;
        if must_write {
            self.stage(&next.rules, versions, json, files)
                .and_then(|()| self.store.swap_rules())
                .map_err(unsaved)?;
        }
        let served = self.store.sync_names().map_err(unsaved).and_then(|()| {
            self.runtime
                .publish(next.clone())
                .map_err(|why| transient(why, "see whether the process is starved of CPU"))
        });
        if served.is_err() && must_write {
            self.take_back_rules();
        }
        served?;

        self.gates_unsaved |= ledger != self.ledger;
        (
            self.snapshot,
            self.versions,
            self.ledger,
            self.rules_unsaved,
        ) = (next, versions, ledger, false);
        self.save();
        self.store.sweep(&self.snapshot.rules.files());
        Ok(self.report(outcome, Vec::new(), options))
    }

    fn next_versions(&self, draft: &ParsedRules, is_unchanged: bool, options: Options) -> Versions {
        let Versions {
            version: active,
            granted,
            floor,
        } = self.versions;
        let floor = floor.max(self.ledger.highest_carried_out(&draft.rules));
        match draft.version {
            Some(version) if options.reset_version => Versions {
                version,
                granted: 0,
                floor: 0,
            },
            Some(version) if version > active => Versions {
                version,
                granted: version,
                floor,
            },
            None if !is_unchanged && !options.keep_version => Versions {
                version: (active + 1).max(floor),
                granted,
                floor,
            },
            _ => Versions {
                floor,
                ..self.versions
            },
        }
    }

    fn stage(
        &mut self,
        rules: &RuleSet,
        versions: Versions,
        json: &[u8],
        files: FileSource<'_>,
    ) -> std::io::Result<()> {
        // Stale gates on disk could otherwise come back to life, and an unrecorded `tried` could undo this apply.
        if self.gates_unsaved {
            self.store.save_gates(&self.ledger)?;
            self.gates_unsaved = false;
        }
        self.store.reserve_gate_space(&self.ledger, rules)?;
        for digest in rules.files() {
            if !self.store.has_file(&digest) {
                let bytes = files(&digest)
                    .ok_or_else(|| std::io::Error::other(format!("{digest} was not uploaded")))?;
                self.store.save_file(digest, &bytes)?;
            }
        }
        self.store.stage_rules(versions, json)
    }

    fn take_back_rules(&mut self) {
        let was_unsaved = self.rules_unsaved;
        let undone = if self.snapshot.digest.is_some() {
            self.store.swap_rules()
        } else {
            self.store.remove_rules()
        };
        self.rules_unsaved = undone.and_then(|()| self.store.sync_names()).is_err() || was_unsaved;
    }

    fn fail(
        &mut self,
        mut diagnostics: Vec<Diagnostic>,
        withdraws: bool,
        if_failed: GateTable,
        options: Options,
    ) -> Report {
        let outcome = if withdraws {
            ApplyOutcome::Gated
        } else {
            ApplyOutcome::Rejected
        };
        let next = gated((*self.snapshot).clone(), &if_failed);
        if options.dry_run {
            return Report {
                gated: next.gated_names(),
                ..self.report(outcome, diagnostics, options)
            };
        }
        let retrying = diagnostics.iter().all(|it| it.is_transient);
        let unserved = self.adopt(if_failed).err();
        diagnostics.extend(unserved.map(|why| {
            Diagnostic::new(
                "workers",
                0,
                why,
                "see whether the process is starved of CPU",
            )
        }));
        if !self.rules_unsaved {
            self.store.sweep(&self.snapshot.rules.files());
        }
        Report {
            retrying,
            ..self.report(outcome, diagnostics, options)
        }
    }

    /// Serves these gates first, and saves them second.
    fn adopt(&mut self, ledger: GateTable) -> Result<(), String> {
        self.gates_unsaved |= ledger != self.ledger;
        self.snapshot = gated((*self.snapshot).clone(), &ledger);
        self.ledger = ledger;
        let served = self.runtime.publish(self.snapshot.clone());
        self.save();
        served
    }

    /// Writes whatever the disk refused before. Gives whether all is saved now.
    pub fn save(&mut self) -> bool {
        if self.gates_unsaved {
            self.gates_unsaved = self.store.save_gates(&self.ledger).is_err();
        }
        if self.rules_unsaved {
            let written = match self.snapshot.digest {
                Some(_) => self
                    .store
                    .stage_rules(self.versions, &self.snapshot.rules.canonical_json())
                    .and_then(|()| self.store.swap_rules()),
                None => self.store.remove_rules(),
            };
            self.rules_unsaved = written.and_then(|()| self.store.sync_names()).is_err();
        }
        self.is_saved()
    }

    /// Stops a tenant until [`Controller::ungate`]. Check [`Controller::is_saved`] to learn whether that is durable.
    pub fn gate(&mut self, name: &str) -> Result<(), GateError> {
        let tenant = self
            .snapshot
            .tenants
            .named(name)
            .ok_or(GateError::UnknownTenant)?;
        let mut ledger = self.ledger.clone();
        ledger.gate_by_hand(tenant.name.clone(), tenant.config.id.clone());
        self.adopt(ledger).map_err(GateError::Failed)
    }

    /// Lifts all of a tenant's gates, but only once the disk agrees.
    pub fn ungate(&mut self, name: &str) -> Result<(), GateError> {
        let mut ledger = self.ledger.clone();
        ledger.ungate(name);
        if ledger == self.ledger {
            return self
                .snapshot
                .tenants
                .named(name)
                .map(|_| ())
                .ok_or(GateError::UnknownTenant);
        }
        let saved = self.store.save_gates(&ledger);
        self.gates_unsaved = saved.is_err();
        saved.map_err(|error| {
            GateError::Failed(format!("the state directory refused the change: {error}"))
        })?;
        self.ledger = ledger.clone();
        self.adopt(ledger).map_err(GateError::Failed)
    }

    /// Records how the `rules` file was when it was last tried.
    pub fn mark_tried(&mut self, fingerprint: Option<Fingerprint>) {
        self.gates_unsaved |= std::mem::replace(&mut self.ledger.tried, fingerprint) != fingerprint;
        self.save();
    }

    fn report(&self, outcome: ApplyOutcome, errors: Vec<Diagnostic>, options: Options) -> Report {
        Report {
            outcome,
            dry_run: options.dry_run,
            version: self.snapshot.version,
            digest: self.snapshot.digest,
            gated: self.snapshot.gated_names(),
            durable: self.is_saved(),
            retrying: false,
            errors,
            warnings: Vec::new(),
            changes: Vec::new(),
            more_changes: 0,
        }
    }
}

/// A tenant that had an id is never attached by its name alone.
fn dropped_ids(draft: &ParsedRules, withdrawals: &[Withdrawal]) -> Vec<Diagnostic> {
    let dropped = withdrawals
        .iter()
        .filter(|it| it.access == Access::Tenant)
        .filter_map(|Withdrawal { tenant, id, .. }| {
            let line = draft
                .rules
                .tenants
                .get(tenant)
                .filter(|it| it.id.is_none())?
                .line
                .0;
            let fix = format!(
                "add id = {:?}, or another id if this is a new tenant",
                id.as_ref()?
            );
            Some(Diagnostic::new(
                &draft.file,
                line,
                format!("tenant {tenant:?} had an id, and now has none"),
                fix,
            ))
        });
    dropped.take(MAX_LISTED_CHANGES).collect()
}

fn gated(mut snapshot: Snapshot, ledger: &GateTable) -> Arc<Snapshot> {
    snapshot.gates = ledger.for_snapshot(&snapshot);
    Arc::new(snapshot)
}

/// Tenants that did not change keep their one copy in memory.
fn share_tenants(mut rules: RuleSet, active: &RuleSet) -> RuleSet {
    for (name, tenant) in &mut rules.tenants {
        if let Some(same) = active
            .tenants
            .get(name)
            .filter(|known| !Arc::ptr_eq(known, tenant) && *known == tenant)
        {
            *tenant = same.clone();
        }
    }
    rules
}

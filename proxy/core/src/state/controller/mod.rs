//! Carries out one change at a time, and keeps the disk and the workers in step with it.
//!
//! What serves is always the active rules, less the gate table. The disk holds the same, except
//! while [`Controller::is_saved`] is false. Which change to make, and when to try it again, is
//! decided by [`crate::reconcile`].

mod apply;
mod commit;
mod rollback;

use std::io;
use std::sync::Arc;

pub use self::rollback::Rollback;
use super::canonical::Canonical;
use super::excused::Excused;
use super::file_header::add_header;
use super::gates::{GateTable, Tried};
use super::report::{ApplyOutcome, Options, Report};
use super::runtime::{CompileDeadline, Runtime};
use super::store::{CorruptState, Disk, HistoryEntry, HistoryText, RULES, Store};
use super::versions::Versions;
use crate::diagnostic::Diagnostic;
use crate::digest::Digest;
use crate::rules::{ConfigName, RuleSet};
use crate::snapshot::Snapshot;

#[derive(Debug, Eq, PartialEq, thiserror::Error)]
pub enum GateError {
    #[error("there is no such tenant")]
    UnknownTenant,
    #[error("{0}")]
    Failed(String),
}

pub struct Controller<D, R> {
    runtime: R,
    store: Store<D>,
    cache_bytes: usize,
    snapshot: Arc<Snapshot>,
    /// Of the active rules. It is empty until this process has applied some.
    canonical: Canonical,
    versions: Versions,
    gates: GateTable,
    /// The gate table on disk may differ from `gates`.
    gates_unsaved: bool,
    /// A failed apply could not be taken off the disk again.
    rules_unsaved: bool,
    /// The tenants that the last process gated during an apply, and did not live to record.
    unrecorded_gates: Vec<ConfigName>,
}

impl<D: Disk, R: Runtime> Controller<D, R> {
    /// Reads the state directory and writes nothing. [`Controller::refresh`] then serves what it
    /// held.
    pub fn restore(disk: D, runtime: R, cache_bytes: usize) -> Result<Self, CorruptState> {
        let mut store = Store::new(disk);
        let (retained, stored_gates) = store.load()?;
        let mut gates = stored_gates.clone();
        let mut unrecorded_gates = Vec::new();
        for gate in store.load_early_gates()?.gates() {
            if !stored_gates.gates().any(|known| known == gate) {
                unrecorded_gates.push(gate.withdrawal.tenant.clone());
            }
            gates.add(gate);
        }
        let mut snapshot = Snapshot::default();
        let mut versions = Versions::default();
        if let Some(retained) = retained {
            versions = retained.versions;
            // The process may have ended between writing the rules and writing the gates.
            gates.lift(&retained.rules, versions.last_explicit);
            store.recover_history(versions.active, retained.digest);
            snapshot.version = versions.active;
            snapshot.digest = Some(retained.digest);
            snapshot.rules = retained.rules.into();
        }
        Ok(Self {
            runtime,
            store,
            cache_bytes,
            snapshot: snapshot.into(),
            canonical: Canonical::default(),
            versions,
            gates_unsaved: gates != stored_gates,
            gates,
            rules_unsaved: false,
            unrecorded_gates,
        })
    }

    pub fn snapshot(&self) -> &Arc<Snapshot> {
        &self.snapshot
    }

    pub fn has_rules(&self) -> bool {
        self.snapshot.digest.is_some()
    }

    pub fn gates(&self) -> &GateTable {
        &self.gates
    }

    pub fn runtime(&self) -> &R {
        &self.runtime
    }

    pub fn runtime_mut(&mut self) -> &mut R {
        &mut self.runtime
    }

    /// Whether the disk holds all that serves.
    pub fn is_saved(&self) -> bool {
        !self.gates_unsaved && !self.rules_unsaved
    }

    /// A module, list or CA file that the active rules use.
    pub fn file(&self, digest: &Digest) -> Option<Arc<[u8]>> {
        self.store.file(digest)
    }

    /// Keeps this many earlier rule sets from now on. By default it keeps none.
    pub fn keep_rule_sets(&mut self, count: usize) {
        self.store.set_kept_count(count);
        self.store.trim_kept();
    }

    /// The digests of the earlier rule sets that are kept, newest first.
    pub fn kept_digests(&self) -> Vec<Digest> {
        self.store.kept_digests()
    }

    pub fn history(&self) -> HistoryText {
        self.store.history()
    }

    /// Adds to the history. Call it after each [`Controller::apply_described`], even with nothing.
    pub fn record(&mut self, entries: &[HistoryEntry]) {
        self.store.record(entries);
    }

    pub fn take_unrecorded_gates(&mut self) -> Vec<ConfigName> {
        std::mem::take(&mut self.unrecorded_gates)
    }

    pub fn is_history_saved(&self) -> bool {
        self.store.is_history_saved()
    }

    /// Takes the gates of the process that this one replaces, which may not all be on disk.
    pub fn inherit(&mut self, gates: GateTable) {
        self.set_gates(gates);
    }

    /// Serves the active rules with keys and addresses as they are now. Gives what is missing.
    pub fn refresh(&mut self) -> Vec<Diagnostic> {
        self.refresh_within(CompileDeadline::Restore)
    }

    /// If it is interrupted, all stays as it is.
    pub fn refresh_within(&mut self, deadline: CompileDeadline) -> Vec<Diagnostic> {
        let Some(digest) = self.snapshot.digest else {
            return Vec::new();
        };
        let rules = self.snapshot.rules.clone();
        let files = |digest: &_| self.store.file(digest);
        let excused = Excused::default();
        let Ok(prepared) = self
            .runtime
            .prepare(RULES, &rules, &excused, &files, deadline)
        else {
            return Vec::new();
        };
        let next = self.snapshot.next(
            self.versions.active,
            digest,
            rules,
            &prepared.resources,
            self.cache_bytes,
        );
        self.snapshot = with_gates(next, &self.gates);
        let mut diagnostics = prepared.diagnostics;
        if let Err(why) = self.runtime.publish(self.snapshot.clone()) {
            diagnostics.push(not_published(RULES, &why));
        }
        diagnostics
    }

    /// Frees the compiled code and other resources that neither the active rules nor `also` use.
    pub fn free_unused<'a>(&'a mut self, also: impl IntoIterator<Item = &'a RuleSet>) {
        let mut rule_sets = vec![&*self.snapshot.rules];
        rule_sets.extend(also);
        self.runtime.keep_only(&rule_sets);
    }

    /// Writes whatever the disk refused before. Gives whether all is saved now.
    pub fn save(&mut self) -> bool {
        if self.gates_unsaved {
            self.gates_unsaved = self.store.save_gates(&self.gates).is_err();
        }
        if self.rules_unsaved {
            self.rules_unsaved = self.rewrite_active_rules().is_err();
        }
        self.store.save_history();
        self.is_saved()
    }

    /// Stops a tenant until [`Controller::ungate`]. [`Controller::is_saved`] then says whether that
    /// is durable.
    pub fn gate(&mut self, name: &str) -> Result<(), GateError> {
        let tenant = self.snapshot.tenants.named(name);
        let tenant = tenant.ok_or(GateError::UnknownTenant)?;
        self.gate_by_hand(tenant.name.clone(), tenant.config.id.clone())
    }

    /// As [`Controller::gate`], for a tenant that may have gone since it was looked up.
    pub fn gate_by_hand(
        &mut self,
        name: ConfigName,
        id: Option<ConfigName>,
    ) -> Result<(), GateError> {
        let mut gates = self.gates.clone();
        gates.gate_by_hand(name, id);
        self.serve_gates(gates).map_err(GateError::Failed)
    }

    /// Lifts all of a tenant's gates, but only once the disk agrees.
    pub fn ungate(&mut self, name: &str) -> Result<(), GateError> {
        self.lift(name, GateTable::ungate)
    }

    /// As [`Controller::ungate`], but a gate that was set by hand stays.
    pub fn ungate_failed(&mut self, name: &str) -> Result<(), GateError> {
        self.lift(name, GateTable::ungate_failed)
    }

    fn lift(&mut self, name: &str, lift: fn(&mut GateTable, &str)) -> Result<(), GateError> {
        let mut gates = self.gates.clone();
        lift(&mut gates, name);
        if gates == self.gates {
            return match self.snapshot.tenants.named(name) {
                Some(_) => Ok(()),
                None => Err(GateError::UnknownTenant),
            };
        }
        if let Err(error) = self.store.save_gates(&gates) {
            // The write may have got far enough to lift the gates on disk.
            self.gates_unsaved = true;
            let why = format!("the state directory refused the change: {error}");
            return Err(GateError::Failed(why));
        }
        self.gates_unsaved = false;
        self.gates = gates.clone();
        self.serve_gates(gates).map_err(GateError::Failed)
    }

    /// Records how the `rules` file was when it was last tried.
    pub fn set_last_try(&mut self, tried: Option<Tried>) {
        if self.gates.last_try() != tried.as_ref() {
            self.gates.set_last_try(tried);
            self.gates_unsaved = true;
        }
        self.save();
    }

    fn set_gates(&mut self, gates: GateTable) {
        if gates != self.gates {
            self.gates = gates;
            self.gates_unsaved = true;
        }
    }

    /// Serves these gates first and saves them second, so that a slow disk delays no gate.
    fn serve_gates(&mut self, gates: GateTable) -> Result<(), String> {
        self.set_gates(gates);
        self.snapshot = with_gates((*self.snapshot).clone(), &self.gates);
        let published = self.runtime.publish(self.snapshot.clone());
        // A repeated gate is acknowledged as durable too, and the file may have been replaced.
        if self.has_rules() && !self.gates_unsaved {
            self.gates_unsaved = !self.store.holds_gates(&self.gates);
        }
        self.save();
        published
    }

    fn rewrite_active_rules(&mut self) -> io::Result<()> {
        if self.has_rules() {
            let payload = [
                self.versions.to_line(),
                self.snapshot.rules.canonical_json(),
            ]
            .concat();
            self.store.stage_rules(&add_header("rules", &payload))?;
            self.store.swap_rules()?;
        } else {
            self.store.remove_rules()?;
        }
        self.store.sync_names()
    }

    /// A report of how things stand now.
    pub(crate) fn report(
        &self,
        outcome: ApplyOutcome,
        errors: Vec<Diagnostic>,
        options: Options,
    ) -> Report {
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
            withdraws_from: 0,
            is_precondition_unmet: false,
            withdraws_too_much: false,
            tenant_digest: None,
        }
    }
}

fn with_gates(mut snapshot: Snapshot, gates: &GateTable) -> Arc<Snapshot> {
    snapshot.gates = gates.for_snapshot(&snapshot);
    Arc::new(snapshot)
}

fn not_published(file: &str, why: &str) -> Diagnostic {
    Diagnostic::new(file, 0, why, "see whether the process is starved of CPU")
}

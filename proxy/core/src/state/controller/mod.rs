//! Carries out one change at a time, and keeps the disk and the workers in step with it.
//!
//! What serves is always the active rules, less the gate table. The disk holds the same, except
//! while [`Controller::is_saved`] is false. Which change to make, and when to try it again, is
//! decided by [`crate::reconcile`].

mod apply;
mod commit;

use std::io;
use std::sync::Arc;

use super::gates::{Fingerprint, GateTable};
use super::report::{ApplyOutcome, Options, Report};
use super::runtime::{CompileDeadline, Runtime};
use super::store::{CorruptState, Disk, RULES, Store};
use super::versions::Versions;
use crate::diagnostic::Diagnostic;
use crate::rules::RuleSet;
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
    versions: Versions,
    gates: GateTable,
    /// The gate table on disk may differ from `gates`.
    gates_unsaved: bool,
    /// A failed apply could not be taken off the disk again.
    rules_unsaved: bool,
}

impl<D: Disk, R: Runtime> Controller<D, R> {
    /// Reads the state directory and writes nothing. [`Controller::refresh`] then serves what it
    /// held.
    pub fn restore(disk: D, runtime: R, cache_bytes: usize) -> Result<Self, CorruptState> {
        let mut store = Store::new(disk);
        let (retained, stored_gates) = store.load()?;
        let mut gates = stored_gates.clone();
        let mut snapshot = Snapshot::default();
        let mut versions = Versions::default();
        if let Some(retained) = retained {
            versions = retained.versions;
            // The process may have ended between writing the rules and writing the gates.
            gates.lift(&retained.rules, versions.last_explicit);
            snapshot.version = versions.active;
            snapshot.digest = Some(retained.digest);
            snapshot.rules = retained.rules.into();
        }
        Ok(Self {
            runtime,
            store,
            cache_bytes,
            snapshot: snapshot.into(),
            versions,
            gates_unsaved: gates != stored_gates,
            gates,
            rules_unsaved: false,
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

    /// Takes the gates of the process that this one replaces, which may not all be on disk.
    pub fn inherit(&mut self, gates: GateTable) {
        self.set_gates(gates);
    }

    /// Serves the active rules with keys and addresses as they are now. Gives what is missing.
    pub fn refresh(&mut self) -> Vec<Diagnostic> {
        let Some(digest) = self.snapshot.digest else {
            return Vec::new();
        };
        let rules = self.snapshot.rules.clone();
        let files = |digest: &_| self.store.file(digest);
        let prepared = self
            .runtime
            .prepare(RULES, &rules, &files, CompileDeadline::Restore)
            .unwrap_or_default();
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
    pub fn free_unused(&mut self, also: Option<&RuleSet>) {
        match also {
            Some(rules) => self.runtime.keep_only(&[&self.snapshot.rules, rules]),
            None => self.runtime.keep_only(&[&self.snapshot.rules]),
        }
    }

    /// Writes whatever the disk refused before. Gives whether all is saved now.
    pub fn save(&mut self) -> bool {
        if self.gates_unsaved {
            self.gates_unsaved = self.store.save_gates(&self.gates).is_err();
        }
        if self.rules_unsaved {
            self.rules_unsaved = self.rewrite_active_rules().is_err();
        }
        self.is_saved()
    }

    /// Stops a tenant until [`Controller::ungate`]. [`Controller::is_saved`] then says whether that
    /// is durable.
    pub fn gate(&mut self, name: &str) -> Result<(), GateError> {
        let tenant = self.snapshot.tenants.named(name);
        let tenant = tenant.ok_or(GateError::UnknownTenant)?;
        let mut gates = self.gates.clone();
        gates.gate_by_hand(tenant.name.clone(), tenant.config.id.clone());
        self.serve_gates(gates).map_err(GateError::Failed)
    }

    /// Lifts all of a tenant's gates, but only once the disk agrees.
    pub fn ungate(&mut self, name: &str) -> Result<(), GateError> {
        let mut gates = self.gates.clone();
        gates.ungate(name);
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
    pub fn set_last_file_hash(&mut self, hash: Option<Fingerprint>) {
        if self.gates.last_file_hash() != hash {
            self.gates.set_last_file_hash(hash);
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
        self.save();
        published
    }

    fn rewrite_active_rules(&mut self) -> io::Result<()> {
        if self.has_rules() {
            let json = self.snapshot.rules.canonical_json();
            self.store.stage_rules(self.versions, &json)?;
            self.store.swap_rules()?;
        } else {
            self.store.remove_rules()?;
        }
        self.store.sync_names()
    }

    /// A report of how things stand now.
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

fn with_gates(mut snapshot: Snapshot, gates: &GateTable) -> Arc<Snapshot> {
    snapshot.gates = gates.for_snapshot(&snapshot);
    Arc::new(snapshot)
}

fn not_published(file: &str, why: &str) -> Diagnostic {
    Diagnostic::new(file, 0, why, "see whether the process is starved of CPU")
}

//! Sets a gate while the control thread is busy with a long apply.
//!
//! Such a gate is laid over whatever is published, and is saved in a file of its own. When the
//! control thread reaches its command, it adopts the gate like any other.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use namegate_core::rules::ConfigName;
use namegate_core::snapshot::Snapshot;
use namegate_core::state::{GateTable, Store};
use parking_lot::Mutex;

use super::disk::StateDir;
use crate::active_rules::ActiveRules;
use crate::health::Health;
use crate::worker::Workers;

/// Stands for one gate command. Whoever takes it first sets that gate.
#[derive(Clone, Default)]
pub(super) struct Ticket(Arc<AtomicBool>);

impl Ticket {
    fn take(&self) -> bool {
        !self.0.swap(true, SeqCst)
    }
}

/// A gate that serves, and that the control thread has yet to hear of.
pub(super) struct EarlyGate {
    ticket: Ticket,
    pub tenant: ConfigName,
    pub id: Option<ConfigName>,
}

pub(super) struct EarlyGates {
    rules: ActiveRules,
    workers: Workers,
    health: Arc<Health>,
    /// Held while a snapshot is published, so that none overwrites another.
    state: Mutex<State>,
}

struct State {
    store: Store<StateDir>,
    unadopted: Vec<EarlyGate>,
    /// What the file may hold.
    in_file: GateTable,
}

impl State {
    fn unadopted_gates(&self) -> GateTable {
        let mut gates = GateTable::default();
        for gate in &self.unadopted {
            gates.gate_by_hand(gate.tenant.clone(), gate.id.clone());
        }
        gates
    }
}

impl EarlyGates {
    pub fn new(
        directory: StateDir,
        rules: ActiveRules,
        workers: Workers,
        health: Arc<Health>,
    ) -> Self {
        let store = Store::new(directory);
        // An earlier process may have left some, which the control thread restores.
        let in_file = store.load_early_gates().unwrap_or_default();
        Self {
            rules,
            workers,
            health,
            state: Mutex::new(State {
                store,
                unadopted: Vec::new(),
                in_file,
            }),
        }
    }

    /// Returns once every worker serves `snapshot`, with the early gates on it.
    pub fn publish(&self, snapshot: Arc<Snapshot>) -> Result<(), String> {
        self.publish_locked(&self.state.lock(), snapshot)
    }

    /// Gives the tenants that are gated afterwards, if this gate now serves and is on disk.
    /// Otherwise the answer has to come from the control thread.
    pub fn set(&self, ticket: &Ticket, name: &str) -> Option<Vec<ConfigName>> {
        let state = &mut *self.state.lock();
        let snapshot = self.rules.load_full();
        let tenant = snapshot.tenants.named(name).filter(|_| ticket.take())?;
        let id = tenant.config.id.clone();
        let tenant = tenant.name.clone();
        state.in_file.gate_by_hand(tenant.clone(), id.clone());
        let ticket = ticket.clone();
        state.unadopted.push(EarlyGate { ticket, tenant, id });
        self.publish_locked(state, snapshot).ok()?;
        state.store.save_early_gates(&state.in_file).ok()?;
        Some(self.rules.load().gated_names())
    }

    /// For the control thread, when it reaches a gate command. Gives the gate if it was set early.
    pub fn adopt(&self, ticket: &Ticket) -> Option<EarlyGate> {
        if ticket.take() {
            return None;
        }
        let unadopted = &mut self.state.lock().unadopted;
        let is_own = |gate: &EarlyGate| Arc::ptr_eq(&gate.ticket.0, &ticket.0);
        Some(unadopted.remove(unadopted.iter().position(is_own)?))
    }

    /// For the control thread, whenever all of its gates are on disk.
    pub fn forget_adopted(&self) {
        let state = &mut *self.state.lock();
        let left = state.unadopted_gates();
        if left == state.in_file {
            return;
        }
        let written = if state.unadopted.is_empty() {
            state.store.remove_early_gates()
        } else {
            state.store.save_early_gates(&left)
        };
        if written.is_ok() {
            state.in_file = left;
        }
    }

    fn publish_locked(&self, state: &State, mut snapshot: Arc<Snapshot>) -> Result<(), String> {
        let gates = state.unadopted_gates();
        for slot in gates.for_snapshot(&snapshot).into_keys() {
            let gated = Arc::make_mut(&mut snapshot).gates.entry(slot);
            gated.or_default().by_hand = true;
        }
        // Held until the workers have let go, so that this thread frees it and none of them stalls
        // doing so.
        let _previous = self.rules.replace(snapshot.clone());
        let installed = self.workers.install();
        if !snapshot.is_provisional {
            self.health.follow(&snapshot);
        }
        installed
    }
}

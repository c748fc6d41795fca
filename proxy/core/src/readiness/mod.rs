//! Whether this node serves, and whether it is ready. Both rest on real queries, never on what
//! was merely asked for.
//!
//! The caller runs one series of probes for each backend, pool and listener, and reports the
//! results and the time. [`Readiness`] says what to ask, when to ask again, and what it all means.

mod backend;
mod direct;
mod listener;
mod loops;
mod policies;
mod pool;
mod pool_check;
mod questions;
mod rise_fall;
mod tenant;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use self::backend::BackendHealth;
pub use self::backend::{BackendReply, BackendResult, LivenessChange};
pub use self::direct::DirectQuery;
pub use self::listener::Listener;
use self::listener::ListenerHealth;
pub use self::loops::{ForwardingLoop, LoopChange, LoopSearch};
use self::policies::UnloadedPolicies;
pub use self::pool::{PoolHealth, PoolProbeId, Verification};
pub use self::pool_check::{CheckStep, Passed, PoolCheck, PoolResult};
pub use self::questions::{ProbeQuestion, Questions};
use self::tenant::TenantProbes;
pub use self::tenant::{TenantCheck, TenantStep};
use crate::ids::{BackendSerial, PoolSlot, Slot};
use crate::snapshot::{CompiledTenant, Snapshot};
use crate::time::Time;

/// How long a node that is ready stays so while a new pool has its first probe.
pub const GRACE: Duration = Duration::from_millis(500);
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// The least time between two probes of one kind, on average.
const PROBE_SPACING: Duration = Duration::from_millis(2);
const MAX_REASONS: usize = 20;

/// The response code that a probe got, or why it got none.
pub type ProbeReply = Result<u16, String>;

/// What one series of probes looks at.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum Subject {
    Backend(BackendSerial),
    Pool(PoolProbeId),
    /// The search for forwarding loops behind a pool.
    Loops(PoolProbeId),
    Listener(usize),
}

pub struct Readiness {
    snapshot: Arc<Snapshot>,
    /// These two hold exactly the backends and pools of `snapshot`.
    backends: BTreeMap<BackendSerial, BackendHealth>,
    pools: BTreeMap<PoolSlot, PoolHealth>,
    /// The pools that are needed and not ready, so that no result leads to a look at every pool.
    unready_pools: BTreeSet<(Time, PoolSlot)>,
    /// The pools that have had no result yet. Both sets go by when a pool's grace ends.
    pending_pools: BTreeSet<(Time, PoolSlot)>,
    policies: UnloadedPolicies,
    tenants: TenantProbes,
    listeners: Vec<ListenerHealth>,
    is_draining: bool,
    /// These two follow from the fields above. Only `evaluate` writes them.
    not_serving: Vec<String>,
    not_ready: Vec<String>,
}

impl Readiness {
    pub fn new(listeners: usize) -> Self {
        let starting = vec!["it is starting".to_owned()];
        Self {
            snapshot: Arc::default(),
            backends: BTreeMap::new(),
            pools: BTreeMap::new(),
            unready_pools: BTreeSet::new(),
            pending_pools: BTreeSet::new(),
            policies: UnloadedPolicies::default(),
            tenants: TenantProbes::default(),
            listeners: (0..listeners).map(|_| ListenerHealth::new()).collect(),
            is_draining: false,
            not_serving: starting.clone(),
            not_ready: starting,
        }
    }

    pub fn has_rules(&self) -> bool {
        self.snapshot.digest.is_some()
    }

    pub fn is_serving(&self) -> bool {
        self.not_serving.is_empty()
    }

    pub fn is_ready(&self) -> bool {
        self.not_ready.is_empty()
    }

    pub fn why_not_serving(&self) -> &[String] {
        &self.not_serving
    }

    pub fn why_not_ready(&self) -> &[String] {
        &self.not_ready
    }

    /// What is known without asking as that tenant. An unknown tenant is not ready, and may soon
    /// be: a sidecar asks about one that it has just pushed.
    pub fn why_tenant_not_ready(&self, name: &str, now: Time) -> Vec<String> {
        match self.snapshot.tenants.named(name) {
            Some(tenant) => self.ready_reasons(Some(tenant), now),
            None => vec!["there is no such tenant".into()],
        }
    }

    /// The next step in finding whether a tenant is ready. Its pools may be verified by other
    /// tenants' queries and still refuse its own, so they are asked as that tenant.
    pub fn ask_tenant(&mut self, name: &str, now: Time) -> TenantStep {
        let reasons = self.why_tenant_not_ready(name, now);
        match self.snapshot.tenants.named(name) {
            Some(tenant) if reasons.is_empty() => self.tenants.step(&self.snapshot, tenant, now),
            _ => TenantStep::Done(reasons),
        }
    }

    /// When the next query of a [`TenantCheck`] may be sent. Call it once for each.
    pub fn tenant_query_time(&mut self, now: Time) -> Time {
        self.tenants.query_time(now)
    }

    /// `results` are those of the check's pools, in their order.
    pub fn on_tenant_probe(&mut self, check: TenantCheck, results: Vec<PoolResult>, now: Time) {
        self.tenants.record(check, results, now);
    }

    pub fn pool(&self, name: &str) -> Option<&PoolHealth> {
        self.pools.get(&self.snapshot.pools.slot_of(name)?)
    }

    /// Whether the verdicts speak of the installed rules, and no longer wait for a first probe.
    pub fn are_first_probes_done(&self, now: Time) -> bool {
        self.next_deadline(now).is_none() && (self.is_serving() || !self.has_rules())
    }

    /// The series of pool probes that should run now.
    pub fn pool_probes(&self) -> impl Iterator<Item = PoolProbeId> {
        self.pools.values().map(PoolHealth::id)
    }

    /// When to probe `subject` again, after a probe that ran from `started` to `ended`: a second
    /// later, or more if there is very much to probe.
    pub fn next_probe(&self, subject: Subject, started: Time, ended: Time) -> Time {
        let interval = |count: usize| PROBE_INTERVAL.max(PROBE_SPACING * count as u32);
        match subject {
            // Waiting for a silent backend must not delay finding that it is dead.
            Subject::Backend(_) => started + interval(self.backends.len()),
            // A few failing pools among very many must not keep the node unready for long.
            Subject::Pool(id) if self.pools.get(&id.slot).is_some_and(PoolHealth::is_lacking) => {
                ended + interval(self.unready_pools.len())
            }
            Subject::Pool(_) | Subject::Loops(_) => ended + interval(self.pools.len()),
            Subject::Listener(_) => ended + PROBE_INTERVAL,
        }
    }

    /// When [`Readiness::on_time`] next has work, which is when a pool's grace ends.
    pub fn next_deadline(&self, now: Time) -> Option<Time> {
        let after_now = (now + Duration::from_nanos(1), PoolSlot::from_index(0));
        self.pending_pools
            .range(after_now..)
            .next()
            .map(|(ends, _)| *ends)
    }

    pub fn on_time(&mut self, now: Time) {
        self.evaluate(now);
    }

    /// Pools and backends that did not change keep their state. `questions` are `snapshot`'s own.
    pub fn install(&mut self, snapshot: Arc<Snapshot>, questions: &Questions, now: Time) {
        let mut earlier = std::mem::take(&mut self.backends);
        for compiled in &snapshot.backends {
            let serial = compiled.backend.serial;
            let health = BackendHealth::new(compiled, earlier.remove(&serial));
            self.backends.insert(serial, health);
        }
        let mut earlier = std::mem::take(&mut self.pools);
        for pool in snapshot.pools.iter() {
            let slot = pool.slot;
            let health = PoolHealth::new(pool, questions.of(slot), earlier.remove(&slot), now);
            self.pools.insert(slot, health);
            for weighted in &pool.backends {
                if let Some(backend) = self.backends.get_mut(&weighted.backend.serial) {
                    backend.add_pool(pool, questions.of(slot));
                }
            }
        }
        let pools = || self.pools.values();
        self.unready_pools = pools()
            .filter(|it| it.is_lacking())
            .map(PoolHealth::order)
            .collect();
        let pending = pools().filter(|it| it.verification() == Verification::Pending);
        self.pending_pools = pending.map(PoolHealth::order).collect();
        self.policies = UnloadedPolicies::new(&snapshot);
        self.snapshot = snapshot;
        self.evaluate(now);
    }

    pub fn drain(&mut self, now: Time) {
        self.is_draining = true;
        self.evaluate(now);
    }

    /// Gives nothing if that series of probes has ended.
    pub fn start_pool_check(&self, id: PoolProbeId) -> Option<PoolCheck> {
        let pool = self.pools.get(&id.slot).filter(|pool| pool.id() == id)?;
        Some(pool.start_check())
    }

    pub fn on_pool_probe(&mut self, id: PoolProbeId, result: PoolResult, now: Time) {
        let Some(pool) = self.pools.get_mut(&id.slot).filter(|it| it.id() == id) else {
            return;
        };
        let before = pool.order();
        if pool.record(result) {
            self.pending_pools.remove(&before);
            self.unready_pools.remove(&before);
            if pool.is_lacking() {
                self.unready_pools.insert(pool.order());
            }
            self.evaluate(now);
        }
    }

    /// Where to look for a loop now. A pool that is well costs its backends nothing.
    pub fn loop_searches(&self, id: PoolProbeId, now: Time) -> Vec<LoopSearch> {
        match self.pools.get(&id.slot) {
            Some(pool) if pool.id() == id => pool.loop_searches(&self.snapshot, now),
            _ => Vec::new(),
        }
    }

    pub fn on_loop_search(
        &mut self,
        id: PoolProbeId,
        search: LoopSearch,
        now: Time,
    ) -> Option<LoopChange> {
        let pool = self.pools.get_mut(&id.slot).filter(|it| it.id() == id)?;
        let change = pool.record_search(search)?;
        self.evaluate(now);
        Some(change)
    }

    /// The queries for `health.name` that a probe of `backend` tries, in order, before `. SOA`.
    pub fn name_queries(&self, backend: BackendSerial) -> Vec<DirectQuery> {
        match self.backends.get(&backend) {
            Some(health) => health.name_queries(&self.snapshot),
            None => Vec::new(),
        }
    }

    /// A backend reaches the verdicts only by way of its pools' next probes.
    pub fn on_backend_probe(
        &mut self,
        backend: BackendSerial,
        result: BackendResult,
    ) -> Option<LivenessChange> {
        self.backends.get_mut(&backend)?.record(result)
    }

    pub fn on_listener_probe(&mut self, listener: Listener, reply: ProbeReply, now: Time) {
        if self.listeners[listener.index].record(listener, reply) {
            self.evaluate(now);
        }
    }

    fn evaluate(&mut self, now: Time) {
        self.not_serving = self.serving_reasons();
        self.not_ready = self.ready_reasons(None, now);
    }

    fn serving_reasons(&self) -> Vec<String> {
        if self.is_draining {
            vec!["it is draining".into()]
        } else if !self.has_rules() {
            vec!["no rule set is installed".into()]
        } else if self.policies.stop_every_tenant() {
            vec!["every tenant has a policy that did not load".into()]
        } else {
            let faults = self.listeners.iter().filter_map(ListenerHealth::fault);
            faults.cloned().collect()
        }
    }

    /// Why one tenant is not ready or, without one, the node.
    fn ready_reasons(&self, tenant: Option<&CompiledTenant>, now: Time) -> Vec<String> {
        let mut reasons: Vec<String> = (self.not_serving.iter().cloned())
            .chain(self.gate_reasons(tenant))
            .chain(self.policies.reasons(tenant))
            .chain(self.pool_reasons(tenant, now))
            .take(MAX_REASONS)
            .collect();
        reasons.sort_unstable();
        reasons
    }

    /// A gate set by hand is an operator's choice, so it makes only its own tenant unready.
    fn gate_reasons(&self, tenant: Option<&CompiledTenant>) -> impl Iterator<Item = String> {
        let gates = self.snapshot.gates.iter();
        gates
            .filter(move |(slot, gated)| match tenant {
                Some(tenant) => tenant.slot == **slot,
                None => !gated.withdrawn.is_empty(),
            })
            .map(|(slot, _)| format!("tenant {} is gated", self.snapshot.tenants[*slot].name))
    }

    fn pool_reasons(
        &self,
        tenant: Option<&CompiledTenant>,
        now: Time,
    ) -> impl Iterator<Item = String> {
        // Grace keeps a node ready. It never makes one so.
        let is_excused = move |ends: Time| self.is_ready() && now < ends;
        let unready = self.unready_pools.iter();
        unready
            .take_while(move |(ends, _)| !is_excused(*ends))
            .filter(move |(_, slot)| tenant.is_none_or(|it| it.grants.binary_search(slot).is_ok()))
            .map(|(_, slot)| {
                let health = &self.pools[slot];
                format!(
                    "pool {} is not verified: {}",
                    health.pool().name,
                    health.why()
                )
            })
    }
}

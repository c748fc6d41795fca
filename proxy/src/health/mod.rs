//! Whether this node serves, and whether it is ready. Both rest on real queries, never on what was merely asked for.

mod backends;
mod listeners;
mod pools;

use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use namegate_core::ids::{BackendSerial, Slot};
use namegate_core::rules::ConfigName;
use namegate_core::snapshot::{CompiledPool, CompiledTenant, Snapshot};
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};
use tokio::task::AbortHandle;

pub use self::listeners::probe_listener;
use crate::active_rules::ActiveRules;
use crate::clock;
use crate::worker::Workers;

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// How long a node that is ready stays so while a new pool has its first probe.
const GRACE: Duration = Duration::from_millis(500);
const MAX_REASONS: usize = 20;

namegate_core::keywords! {
    pub enum PoolState {
        /// Its first probe is under way.
        Pending = "pending",
        /// A real query, asked as a tenant, got NOERROR or NXDOMAIN.
        Verified = "verified",
        /// It is alive, and there is no name to verify it with.
        Unverified = "unverified",
        Failing = "failing",
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Verdict {
    pub ok: bool,
    /// When `ok` last changed.
    pub since: String,
    /// Why it is not ok.
    pub reasons: Vec<String>,
}

/// Ends its task when dropped.
struct Task(AbortHandle);

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

struct PoolWatch {
    plan: Arc<CompiledPool>,
    questions: Vec<pools::Question>,
    state: PoolState,
    why: String,
    started: Instant,
    _task: Task,
}

struct State {
    snapshot: Arc<Snapshot>,
    pools: HashMap<ConfigName, PoolWatch>,
    backends: HashMap<BackendSerial, Task>,
    /// What is wrong with each listener, if anything.
    listeners: Vec<Option<String>>,
    is_draining: bool,
    serving: Verdict,
    ready: Verdict,
}

pub struct Health {
    rules: ActiveRules,
    workers: Workers,
    /// Where the probes run.
    runtime: tokio::runtime::Handle,
    state: Mutex<State>,
    changed: Notify,
    /// Whether probes may run. They need the workers and their sockets.
    started: watch::Sender<bool>,
}

impl Verdict {
    fn set(&mut self, reasons: Vec<String>) -> bool {
        let has_changed = self.ok != reasons.is_empty();
        if has_changed {
            self.since = clock::timestamp();
        }
        (self.ok, self.reasons) = (reasons.is_empty(), reasons);
        has_changed
    }
}

impl Health {
    pub fn new(listeners: usize, rules: ActiveRules, workers: Workers) -> Self {
        let verdict = Verdict {
            ok: false,
            since: clock::timestamp(),
            reasons: vec!["it is starting".into()],
        };
        let state = State {
            snapshot: Arc::default(),
            pools: HashMap::new(),
            backends: HashMap::new(),
            listeners: vec![Some("a listener has not been probed yet".into()); listeners],
            is_draining: false,
            serving: verdict.clone(),
            ready: verdict,
        };
        Self {
            rules,
            workers,
            runtime: tokio::runtime::Handle::current(),
            state: Mutex::new(state),
            changed: Notify::new(),
            started: watch::Sender::new(false),
        }
    }

    pub fn start(&self) {
        self.started.send_replace(true);
    }

    /// A probe that a drain cut off would say nothing true.
    pub fn stop_probing(&self) {
        self.started.send_replace(false);
    }

    async fn until_started(&self) {
        let _ = self
            .started
            .subscribe()
            .wait_for(|is_started| *is_started)
            .await;
    }

    pub fn drain(&self) {
        self.update(|state| state.is_draining = true);
    }

    pub fn serving(&self) -> Verdict {
        self.state.lock().serving.clone()
    }

    pub fn ready(&self) -> Verdict {
        self.state.lock().ready.clone()
    }

    /// Why one tenant is not ready; `None` if there is no such tenant.
    pub fn tenant_reasons(&self, name: &str) -> Option<Vec<String>> {
        let state = self.state.lock();
        Some(state.ready_reasons(Some(state.snapshot.tenants.named(name)?)))
    }

    pub fn pool(&self, name: &str) -> (PoolState, String) {
        self.state
            .lock()
            .pools
            .get(name)
            .map_or((PoolState::Pending, String::new()), |pool| {
                (pool.state, pool.why.clone())
            })
    }

    /// Waits for the first probes of new pools, so that readiness right after an apply speaks of the new rules.
    pub async fn first_probes_done(&self) {
        let first_probes = async {
            loop {
                let changed = self.changed.notified();
                let is_settled = {
                    let state = self.state.lock();
                    state.pools.values().all(|pool| !pool.is_in_grace())
                        && (state.serving.ok || state.snapshot.digest.is_none())
                };
                if is_settled {
                    return;
                }
                changed.await;
            }
        };
        let _ = tokio::time::timeout(GRACE, first_probes).await;
        self.update(|_| ());
    }

    /// Starts and ends probes to suit `snapshot`. Pools and backends that did not change keep their state.
    pub fn follow(self: &Arc<Self>, snapshot: &Arc<Snapshot>) {
        let mut questions = pools::questions(snapshot);
        self.update(|state| {
            state.snapshot = snapshot.clone();
            let mut last = std::mem::take(&mut state.backends);
            for backend in snapshot.backends.iter().map(|plan| &plan.backend) {
                let start = || {
                    Task(
                        self.runtime
                            .spawn(backends::watch(self.clone(), backend.clone()))
                            .abort_handle(),
                    )
                };
                state.backends.insert(
                    backend.serial,
                    last.remove(&backend.serial).unwrap_or_else(start),
                );
            }
            let mut last = std::mem::take(&mut state.pools);
            for plan in snapshot.pools.iter() {
                let questions = std::mem::take(&mut questions[plan.slot.index()]);
                let watch = match last
                    .remove(&plan.name)
                    .filter(|watch| Arc::ptr_eq(&watch.plan, plan))
                {
                    // A verified pool stays so while only its tenants change. Its next probe asks the new questions.
                    Some(watch)
                        if watch.questions == questions
                            || (watch.state == PoolState::Verified && !questions.is_empty()) =>
                    {
                        PoolWatch { questions, ..watch }
                    }
                    _ => {
                        let task = Task(
                            self.runtime
                                .spawn(pools::watch(self.clone(), plan.clone()))
                                .abort_handle(),
                        );
                        let why = "it has not answered a probe yet".into();
                        PoolWatch {
                            plan: plan.clone(),
                            questions,
                            state: PoolState::Pending,
                            why,
                            started: Instant::now(),
                            _task: task,
                        }
                    }
                };
                state.pools.insert(plan.name.clone(), watch);
            }
        });
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        let reasons = state.serving_reasons();
        state.serving.set(reasons);
        let reasons = state.ready_reasons(None);
        if state.ready.set(reasons) {
            tracing::info!(ready = state.ready.ok, reasons = %state.ready.reasons.join("; "), "readiness changed");
        }
        self.changed.notify_waiters();
    }
}

impl PoolWatch {
    fn is_in_grace(&self) -> bool {
        self.state == PoolState::Pending && self.started.elapsed() < GRACE
    }
}

impl State {
    fn serving_reasons(&self) -> Vec<String> {
        match self.snapshot.digest {
            _ if self.is_draining => vec!["it is draining".into()],
            None => vec!["no rule set is installed".into()],
            Some(_) => self.listeners.iter().flatten().cloned().collect(),
        }
    }

    /// A gate set by hand is an operator's choice, so it makes only its own tenant unready.
    fn ready_reasons(&self, tenant: Option<&CompiledTenant>) -> Vec<String> {
        let gates = self.snapshot.gates.iter().filter(|(slot, gated)| {
            tenant.map_or(!gated.withdrawn.is_empty(), |it| it.slot == **slot)
        });
        let gates =
            gates.map(|(slot, _)| format!("tenant {} is gated", self.snapshot.tenants[*slot].name));
        let pools = self.pools.values().filter(|pool| {
            let is_needed = pool.plan.config.required || pool.plan.waiting_for.is_some();
            let is_fine = matches!(pool.state, PoolState::Verified | PoolState::Unverified)
                || (self.ready.ok && pool.is_in_grace());
            is_needed
                && !is_fine
                && tenant.is_none_or(|tenant| tenant.grants.contains(&pool.plan.slot))
        });
        let pools =
            pools.map(|pool| format!("pool {} is not verified: {}", pool.plan.name, pool.why));
        let mut reasons: Vec<String> = self
            .serving
            .reasons
            .iter()
            .cloned()
            .chain(gates)
            .chain(pools)
            .take(MAX_REASONS)
            .collect();
        reasons.sort_unstable();
        reasons
    }
}

/// Once a second, or less often if there is very much to probe.
fn probe_interval(targets: usize) -> Duration {
    PROBE_INTERVAL.max(Duration::from_millis(2) * targets as u32)
}

//! Runs the probes that [`Readiness`] asks for, and tells it their results and the time.

mod backend;
mod ejections;
mod exchange;
mod listener;
mod loops;
mod pool;
mod probe;
mod tenant;

use std::sync::Arc;

use hashbrown::HashMap;
use namegate_core::readiness::{GRACE, Listener, Questions, Readiness, Subject};
use namegate_core::snapshot::Snapshot;
use namegate_core::time::Time;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tokio_util::task::AbortOnDropHandle;

use self::backend::BackendProbe;
use self::listener::ListenerProbe;
use self::loops::LoopProbe;
use self::pool::PoolProbe;
use self::probe::Probe;
use crate::api::HealthReport;
use crate::budget::{Budget, DESCRIPTORS_PER_PROBE};
use crate::clock;
use crate::sockets;
use crate::worker::Workers;

type Task = AbortOnDropHandle<()>;

pub struct Health {
    workers: Workers,
    /// One for each backend whose probe may have connections open.
    backend_permits: Arc<Semaphore>,
    /// Where the probes run.
    runtime: tokio::runtime::Handle,
    state: Mutex<State>,
    /// Wakes whoever waits for the workers, or for one of the [`Milestones`].
    changed: Notify,
    tenant_probed: Notify,
    /// Probes of backends and pools take turns to start.
    turns: Semaphore,
    /// Locked before `state`, where both are held.
    tasks: Mutex<Tasks>,
}

struct State {
    readiness: Readiness,
    /// When each verdict last changed, by the wall clock.
    serving_since: String,
    ready_since: String,
    /// Pools are probed through the workers.
    have_workers_started: bool,
    milestones: Milestones,
}

/// What tasks wait for. There may be very many, so no other change wakes them.
#[derive(Default, PartialEq)]
struct Milestones {
    has_rules: bool,
    are_first_probes_done: bool,
}

#[derive(Default)]
struct Tasks {
    /// The probes of the installed backends and pools.
    of_rules: HashMap<Subject, Task>,
    of_listeners: Vec<Task>,
    grace_timer: Option<Task>,
}

impl Health {
    pub fn new(listeners: usize, workers: Workers, budget: &Budget) -> Self {
        Self {
            workers,
            backend_permits: Arc::new(Semaphore::new(
                budget.probe_descriptors / DESCRIPTORS_PER_PROBE,
            )),
            runtime: tokio::runtime::Handle::current(),
            state: Mutex::new(State {
                readiness: Readiness::new(listeners),
                serving_since: clock::timestamp(),
                ready_since: clock::timestamp(),
                have_workers_started: false,
                milestones: Milestones::default(),
            }),
            changed: Notify::new(),
            tenant_probed: Notify::new(),
            turns: Semaphore::new(probe::MAX_STARTING),
            tasks: Mutex::default(),
        }
    }

    /// The workers serve, so pools may be probed.
    pub fn start(&self) {
        self.state.lock().have_workers_started = true;
        self.changed.notify_waiters();
    }

    /// Call it once this process is alone on its sockets.
    pub fn probe_listeners(self: &Arc<Self>, listeners: &[sockets::Listener]) {
        let mut tasks = self.tasks.lock();
        for (index, bound) in listeners.iter().enumerate() {
            let listener = Listener {
                index,
                transport: bound.transport,
                address: bound.address,
            };
            let probe = ListenerProbe::new(listener, bound);
            tasks.of_listeners.push(self.spawn(probe));
        }
    }

    /// A probe of a listener that a drain cut off would say nothing true.
    pub fn stop_probing(&self) {
        self.tasks.lock().of_listeners.clear();
    }

    pub fn drain(&self) {
        self.update(Readiness::drain);
    }

    /// Starts and ends probes to suit `snapshot`.
    pub fn follow(self: &Arc<Self>, snapshot: &Arc<Snapshot>) {
        let questions = Questions::new(snapshot);
        let mut tasks = self.tasks.lock();
        let pools: Vec<_> = self.update(|readiness, now| {
            readiness.install(snapshot.clone(), &questions, now);
            readiness.pool_probes().collect()
        });

        // What is left in here at the end is dropped, and so stopped.
        let mut earlier = std::mem::take(&mut tasks.of_rules);
        let mut keep_or_start = |subject, start: &dyn Fn() -> Task| {
            let task = earlier.remove(&subject).unwrap_or_else(start);
            tasks.of_rules.insert(subject, task);
        };
        for backend in snapshot.backends.iter().map(|it| &it.backend) {
            let start = || self.spawn(BackendProbe::new(backend.clone()));
            keep_or_start(Subject::Backend(backend.serial), &start);
        }
        for id in pools {
            let name = &snapshot.pools[id.slot].name;
            keep_or_start(Subject::Pool(id), &|| self.spawn(PoolProbe::new(id)));
            let start = || self.spawn(LoopProbe::new(id, name.clone()));
            keep_or_start(Subject::Loops(id), &start);
        }
        let timer = self.runtime.spawn(self.clone().run_grace_timer());
        tasks.grace_timer = Some(Task::new(timer));
    }

    /// Waits for the first probes of new pools, so that readiness right after an apply speaks of
    /// the new rules.
    pub async fn first_probes_done(&self) {
        let done = self.wait_until(|state| state.readiness.are_first_probes_done(clock::now()));
        let _ = tokio::time::timeout(GRACE, done).await;
        self.update(Readiness::on_time);
    }

    pub fn serving(&self) -> HealthReport {
        let state = self.state.lock();
        let reasons = state.readiness.why_not_serving();
        HealthReport::new(&state.serving_since, reasons.into())
    }

    pub fn ready(&self) -> HealthReport {
        let state = self.state.lock();
        HealthReport::new(&state.ready_since, state.readiness.why_not_ready().into())
    }

    pub async fn tenant_ready(self: &Arc<Self>, name: &str) -> HealthReport {
        let reasons = tenant::why_not_ready(self, name).await;
        HealthReport::new(&self.state.lock().ready_since, reasons)
    }

    pub fn read<T>(&self, look: impl FnOnce(&Readiness) -> T) -> T {
        look(&self.state.lock().readiness)
    }

    fn update<T>(&self, change: impl FnOnce(&mut Readiness, Time) -> T) -> T {
        let state = &mut *self.state.lock();
        let was_serving = state.readiness.is_serving();
        let was_ready = state.readiness.is_ready();
        let result = change(&mut state.readiness, clock::now());
        if state.readiness.is_serving() != was_serving {
            state.serving_since = clock::timestamp();
        }
        if state.readiness.is_ready() != was_ready {
            state.ready_since = clock::timestamp();
            let reasons = state.readiness.why_not_ready().join("; ");
            tracing::info!(ready = !was_ready, %reasons, "readiness changed");
        }
        let milestones = Milestones {
            has_rules: state.readiness.has_rules(),
            are_first_probes_done: state.readiness.are_first_probes_done(clock::now()),
        };
        if milestones != state.milestones {
            state.milestones = milestones;
            self.changed.notify_waiters();
        }
        result
    }

    async fn wait_until(&self, holds: impl Fn(&State) -> bool) {
        loop {
            // Made before the look, so that no change after it is missed.
            let changed = self.changed.notified();
            if holds(&self.state.lock()) {
                return;
            }
            changed.await;
        }
    }

    fn spawn(self: &Arc<Self>, probe: impl Probe) -> Task {
        Task::new(self.runtime.spawn(probe::repeat(self.clone(), probe)))
    }

    async fn run_grace_timer(self: Arc<Self>) {
        let tick = |readiness: &mut Readiness, now| {
            readiness.on_time(now);
            readiness.next_deadline(now)
        };
        while let Some(deadline) = self.update(tick) {
            tokio::time::sleep_until(clock::instant(deadline)).await;
        }
    }
}

//! One worker: a thread with its own sockets, backend connections, policy instances and counters.
//!
//! `listener` starts a task for each socket. `udp`, `stream`, `doh` and `doq` take queries from
//! clients, and `backend` takes replies; all give them to the engine through [`Worker::feed`].
//! What the engine sends comes out through `io`.

mod activity;
mod backend;
mod doh;
mod doq;
mod handle;
mod https;
mod io;
mod listener;
mod overload;
mod partial;
mod permits;
mod proxy_header;
mod socket;
mod stats;
mod stream;
mod turns;
mod udp;
mod waker;
mod zone_exchange;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;
use namegate_core::client::Transport;
use namegate_core::engine::{Engine, WorkerIndex};
use namegate_core::rules::ConfigName;
use namegate_core::time::Time;
use namegate_sandbox::Runner;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use self::handle::{WorkerHandle, Workers};
use self::io::{ReplyTarget, WorkerIo};
use self::listener::BoundListener;
pub use self::permits::Permits;
pub use self::proxy_header::read_proxy_header;
pub use self::stats::{ListenerStats, RejectReason};
use self::turns::Turns;
use self::udp::ReplyQueues;
use crate::active_rules::ActiveRules;
use crate::budget::Budget;
use crate::clock;
use crate::settings::Limits;
use crate::sockets::Listener;
use crate::telemetry::{QueryLogs, Tap};

const READ_BUFFER_BYTES: usize = 64 << 10;
/// How often a drain looks whether the last UDP queries have ended.
const DRAIN_CHECK_INTERVAL: Duration = Duration::from_millis(2);

/// What every worker is given.
pub struct WorkerContext {
    pub rules: ActiveRules,
    pub limits: Limits,
    pub budget: Budget,
    pub permits: Arc<Permits>,
    pub tap: Arc<Tap>,
    pub query_logs: Arc<QueryLogs>,
    /// Shared, so that a session ticket from one worker is good with all.
    pub tls_configs: HashMap<Transport, Arc<rustls::ServerConfig>>,
    /// To hand DoQ connections to one another.
    pub workers: Workers,
}

enum Command {
    /// Serve the active rules, then say so.
    Install(std::sync::mpsc::Sender<()>),
    Ping(oneshot::Sender<()>),
    Probe {
        tenant: ConfigName,
        pool: ConfigName,
        query: Vec<u8>,
        reply: oneshot::Sender<Option<Vec<u8>>>,
    },
    /// Start the DoQ endpoints.
    OpenQuic,
    ServeQuic(Box<doq::IncomingConnection>),
    /// Take no new work, and finish what there is within this time.
    Drain(Duration, oneshot::Sender<()>),
}

type WorkerEngine = Engine<WorkerIo, Runner>;

struct Worker {
    index: usize,
    /// Never borrowed across an `await`.
    engine: RefCell<WorkerEngine>,
    context: Arc<WorkerContext>,
    stats: Arc<ListenerStats>,
    udp_replies: Rc<ReplyQueues>,
    turns: Rc<Turns>,
    /// One buffer serves every stream, since each read is dealt with before the next.
    read_buffer: RefCell<Box<[u8]>>,
    /// When the timer will next fire. It is never after the engine's next deadline.
    timer_deadline: Cell<Time>,
    timer_moved: Notify,
    /// Tells zone exchanges that the rules have changed.
    installed: Notify,
    /// Cancelled when a drain begins. Each worker has its own, since polling one takes a lock.
    draining: CancellationToken,
    /// The tasks that a drain waits for: listeners, client connections and zone exchanges.
    tasks: TaskTracker,
}

impl Worker {
    fn new(context: Arc<WorkerContext>, index: usize) -> Rc<Self> {
        let handles = context.workers.handles();
        let handle = &handles[index];
        let worker_index = WorkerIndex {
            index: index as u32,
            workers: handles.len() as u32,
        };
        let policies = Runner::new(context.budget.policies, clock::FOR_POLICIES);
        let udp_replies = Rc::new(ReplyQueues::new(handle.listeners.clone()));
        Rc::new_cyclic(|worker| {
            let io = WorkerIo::new(worker.clone(), &context, udp_replies.clone());
            let stats = handle.stats.clone();
            let engine = Engine::new(io, policies, worker_index, stats, rand::random());
            Self {
                index,
                engine: RefCell::new(engine),
                context: context.clone(),
                stats: handle.listeners.clone(),
                udp_replies,
                turns: Rc::default(),
                read_buffer: RefCell::new(vec![0; READ_BUFFER_BYTES].into()),
                timer_deadline: Cell::new(Time::NEVER),
                timer_moved: Notify::new(),
                installed: Notify::new(),
                draining: CancellationToken::new(),
                tasks: TaskTracker::new(),
            }
        })
    }

    /// Gives the engine a batch of input, then lets it finish what that started.
    fn feed<T>(&self, input: impl FnOnce(&mut WorkerEngine, Time) -> T) -> T {
        let mut engine = self.engine.borrow_mut();
        let now = clock::now();
        let result = input(&mut engine, now);
        engine.process_pending(now);
        if engine.next_deadline() < self.timer_deadline.get() {
            self.timer_deadline.set(engine.next_deadline());
            self.timer_moved.notify_one();
        }
        result
    }

    fn limits(&self) -> &Limits {
        &self.context.limits
    }

    fn idle_timeout(&self) -> Duration {
        Duration::from_millis(self.limits().idle_timeout_ms.0.into())
    }

    fn handshake_timeout(&self) -> Duration {
        Duration::from_millis(self.limits().handshake_timeout_ms.0.into())
    }

    fn install(&self) {
        let snapshot = self.context.rules.load_full();
        let sockets = self.context.budget.backend_sockets(snapshot.backends.len());
        self.feed(|engine, now| {
            engine.limit_sockets(sockets);
            engine.install(snapshot, now);
        });
        self.installed.notify_waiters();
    }

    fn start_listeners(self: &Rc<Self>, listeners: Vec<BoundListener>) -> std::io::Result<()> {
        for listener in listeners {
            listener.start(self)?;
        }
        Ok(())
    }

    async fn run_timer(self: Rc<Self>) {
        loop {
            let deadline = clock::instant(self.timer_deadline.get());
            let moved = timeout_at(deadline, self.timer_moved.notified()).await;
            if moved.is_err() {
                let mut engine = self.engine.borrow_mut();
                engine.on_time(clock::now());
                self.timer_deadline.set(engine.next_deadline());
            }
        }
    }

    async fn run_commands(
        self: Rc<Self>,
        mut commands: mpsc::UnboundedReceiver<Command>,
        mut quic_listeners: Vec<BoundListener>,
    ) {
        while let Some(command) = commands.recv().await {
            match command {
                Command::Install(done) => {
                    self.install();
                    let _ = done.send(());
                }
                Command::Ping(done) => {
                    let instances = self.engine.borrow().policies().instances();
                    self.stats.policy_instances.set(instances as u64);
                    let _ = done.send(());
                }
                Command::Probe {
                    tenant,
                    pool,
                    query,
                    reply,
                } => {
                    let target = ReplyTarget::Channel(reply);
                    self.feed(|engine, now| engine.probe(&tenant, &pool, &query, target, now));
                }
                Command::OpenQuic => {
                    if let Err(error) = self.start_listeners(std::mem::take(&mut quic_listeners)) {
                        tracing::error!(%error, "a DoQ listener did not start");
                    }
                }
                Command::ServeQuic(incoming) => {
                    self.tasks.spawn_local(doq::serve(self.clone(), *incoming));
                }
                Command::Drain(limit, done) => {
                    spawn_local(self.clone().drain(limit, done));
                }
            }
        }
    }

    async fn drain(self: Rc<Self>, limit: Duration, done: oneshot::Sender<()>) {
        self.draining.cancel();
        self.tasks.close();
        let finished = async {
            self.tasks.wait().await;
            // A UDP query has no task to wait for.
            while self.engine.borrow().in_flight() > 0 || !self.udp_replies.is_empty() {
                sleep(DRAIN_CHECK_INTERVAL).await;
            }
        };
        let _ = timeout(limit, finished).await;
        self.engine.borrow().io().logs.flush();
        let _ = done.send(());
    }
}

/// Starts worker `index`, and waits until its listeners run. DoQ's wait for [`Command::OpenQuic`].
fn spawn(
    context: Arc<WorkerContext>,
    index: usize,
    listeners: &[Listener],
    commands: mpsc::UnboundedReceiver<Command>,
) -> anyhow::Result<()> {
    let (quic_listeners, other_listeners) = BoundListener::for_worker(&context, index, listeners)?
        .into_iter()
        .partition(|listener| listener.transport() == Transport::Doq);
    let (started, start_result) = std::sync::mpsc::channel();
    let run = move || {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            // It flushes caches after updates. However many come, they take at most one core.
            .max_blocking_threads(1)
            .build_local(Default::default());
        match runtime {
            Ok(runtime) => runtime.block_on(async {
                let worker = Worker::new(context, index);
                worker.install();
                spawn_local(worker.clone().run_timer());
                spawn_local(worker.turns.clone().run());
                let _ = started.send(worker.start_listeners(other_listeners));
                worker.run_commands(commands, quic_listeners).await;
            }),
            Err(error) => {
                let _ = started.send(Err(error));
            }
        }
    };
    std::thread::Builder::new()
        .name(format!("worker-{index}"))
        .spawn(run)?;
    Ok(start_result.recv()??)
}

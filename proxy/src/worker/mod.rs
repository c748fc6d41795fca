//! One worker: a thread with its own sockets, backend connections, policy instances and counters.

mod accept;
mod backend;
mod doh;
mod doq;
mod handle;
mod io;
mod permits;
mod stream;
mod udp;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;
use namegate_core::client::{Client, Transport};
use namegate_core::engine::{Engine, WorkerIndex};
use namegate_core::keyword::Keyword;
use namegate_core::rules::ConfigName;
use namegate_core::stats::Counter;
use namegate_core::time::Time;
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::task::spawn_local;

pub use self::handle::{WorkerHandle, Workers};
use self::io::{Token, WorkerIo};
pub use self::permits::Permits;
use crate::active_rules::ActiveRules;
use crate::clock;
use crate::settings::Limits;
use crate::sockets::Listener;
use crate::telemetry::Tap;
use namegate_sandbox::Runner;

const READ_BUFFER: usize = 64 << 10;

enum Command {
    /// Serve the shared snapshot, then say so.
    Install(std::sync::mpsc::Sender<()>),
    Ping(oneshot::Sender<()>),
    Probe {
        tenant: ConfigName,
        pool: ConfigName,
        query: Vec<u8>,
        reply: oneshot::Sender<Option<Vec<u8>>>,
    },
    /// Start the DoQ endpoints. A successor does that only once its predecessor has stopped reading their sockets.
    OpenQuic,
    Quic(Box<doq::Arrival>),
    /// Take no new work, and finish what there is within this time.
    Drain(Duration, oneshot::Sender<()>),
}

/// What every worker is given.
pub struct WorkerContext {
    pub rules: ActiveRules,
    pub limits: Limits,
    pub permits: Arc<Permits>,
    pub tap: Arc<Tap>,
    /// Shared, so that a session ticket from one worker is good with all.
    pub tls_configs: HashMap<Transport, Arc<rustls::ServerConfig>>,
    /// To hand DoQ connections to one another.
    pub workers: Workers,
}

namegate_core::keywords! {
    /// Why the proxy turned a client connection away, or ended it.
    pub enum Shed {
        Limit = "limit",
        Descriptors = "descriptors",
        Handshake = "handshake",
        ProxyHeader = "proxy_header",
        Protocol = "protocol",
        SlowReader = "slow_reader",
    }
}

/// What a worker counts outside its engine.
#[derive(Default)]
#[repr(align(128))]
pub struct ListenerStats {
    pub accepted: [Counter; Transport::ALL.len()],
    pub shed: [Counter; Shed::ALL.len()],
    pub unsent_datagrams: Counter,
    pub policy_instances: Counter,
}

struct Worker {
    engine: RefCell<Engine<WorkerIo, Runner>>,
    shared: Arc<WorkerContext>,
    edge: Arc<ListenerStats>,
    /// One buffer serves every stream, since each read is dealt with before the next.
    read_buffer: RefCell<Box<[u8]>>,
    /// When the timer will next fire, and how to make that sooner.
    alarm: Cell<Time>,
    alarm_moved: Notify,
    /// Its receivers are the tasks that a drain waits for.
    draining: watch::Sender<bool>,
}

impl Worker {
    /// Gives the engine a batch of input, then lets it finish what that started.
    fn feed<T>(&self, input: impl FnOnce(&mut Engine<WorkerIo, Runner>, Time) -> T) -> T {
        let (mut engine, now) = (self.engine.borrow_mut(), clock::now());
        let result = input(&mut engine, now);
        engine.process_pending(now);
        if engine.next_deadline() < self.alarm.get() {
            self.alarm.set(engine.next_deadline());
            self.alarm_moved.notify_one();
        }
        result
    }

    /// For a query that has a task of its own.
    fn ask(&self, query: &[u8], client: &Client) -> oneshot::Receiver<Option<Vec<u8>>> {
        let (sender, receiver) = oneshot::channel();
        self.feed(|engine, now| engine.on_query(query, client, Token::Once(sender), now));
        receiver
    }

    fn shed(&self, why: Shed) {
        self.edge.shed[why as usize].add(1);
    }

    async fn keep_time(self: Rc<Self>) {
        loop {
            if tokio::time::timeout_at(
                clock::instant(self.alarm.get()),
                self.alarm_moved.notified(),
            )
            .await
            .is_err()
            {
                let mut engine = self.engine.borrow_mut();
                engine.on_time(clock::now());
                self.alarm.set(engine.next_deadline());
            }
        }
    }

    fn install(&self) {
        let snapshot = self.shared.rules.load_full();
        self.feed(|engine, now| engine.install(snapshot, now));
    }

    async fn drain(self: Rc<Self>, limit: Duration, done: oneshot::Sender<()>) {
        self.draining.send_replace(true);
        let finished = async {
            self.draining.closed().await;
            while self.engine.borrow().in_flight() > 0
                || self.engine.borrow().io().has_unsent_datagrams()
            {
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
        };
        let _ = tokio::time::timeout(limit, finished).await;
        let _ = done.send(());
    }
}

/// Resolves once a drain has begun.
async fn drained(signal: &mut watch::Receiver<bool>) {
    let _ = signal.wait_for(|is_draining| *is_draining).await;
}

/// Starts worker `index`. It serves the shared snapshot from its first query on.
fn spawn(
    shared: Arc<WorkerContext>,
    index: usize,
    listeners: &[Listener],
    commands: mpsc::UnboundedReceiver<Command>,
) -> anyhow::Result<()> {
    let workers = shared.workers.handles().len();
    let mut entrances = Vec::new();
    for (position, listener) in listeners.iter().enumerate() {
        let first = if listener.transport == Transport::Doq {
            position
        } else {
            0
        };
        for (_, socket) in (first..)
            .zip(&listener.sockets)
            .filter(|(turn, _)| turn % workers == index)
        {
            entrances.push(accept::Entrance::new(
                &shared,
                listener,
                socket.try_clone()?,
            )?);
        }
    }
    let (started, result) = std::sync::mpsc::channel();
    std::thread::Builder::new()
        .name(format!("worker-{index}"))
        .spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build_local(Default::default());
            match runtime {
                Ok(runtime) => runtime.block_on(run(shared, index, entrances, commands, started)),
                Err(error) => _ = started.send(Err(error)),
            }
        })?;
    Ok(result.recv()??)
}

async fn run(
    shared: Arc<WorkerContext>,
    index: usize,
    entrances: Vec<accept::Entrance>,
    mut commands: mpsc::UnboundedReceiver<Command>,
    started: std::sync::mpsc::Sender<std::io::Result<()>>,
) {
    let (handle, workers) = (
        &shared.workers.handles()[index],
        shared.workers.handles().len(),
    );
    let seat = WorkerIndex {
        index: index as u32,
        workers: workers as u32,
    };
    let worker = Rc::new_cyclic(|weak| {
        let io = WorkerIo::new(weak.clone(), shared.clone(), handle.listeners.clone());
        Worker {
            engine: RefCell::new(Engine::new(
                io,
                Runner::new(workers, crate::clock::FOR_POLICIES),
                seat,
                handle.stats.clone(),
                rand::random(),
            )),
            shared: shared.clone(),
            edge: handle.listeners.clone(),
            read_buffer: RefCell::new(vec![0; READ_BUFFER].into()),
            alarm: Cell::new(Time::NEVER),
            alarm_moved: Notify::new(),
            draining: watch::Sender::new(false),
        }
    });
    worker.install();
    spawn_local(worker.clone().keep_time());
    let (mut quic, others): (Vec<_>, Vec<_>) = entrances
        .into_iter()
        .partition(|it| it.door.transport == Transport::Doq);
    let _ = started.send(
        others
            .into_iter()
            .try_for_each(|entrance| entrance.open(&worker)),
    );

    while let Some(command) = commands.recv().await {
        match command {
            Command::Install(done) => {
                worker.install();
                let _ = done.send(());
            }
            Command::Ping(done) => {
                worker
                    .edge
                    .policy_instances
                    .set(worker.engine.borrow().policies().instances() as u64);
                let _ = done.send(());
            }
            Command::Probe {
                tenant,
                pool,
                query,
                reply,
            } => {
                worker.feed(|engine, now| {
                    engine.probe(&tenant, &pool, &query, Token::Once(reply), now)
                });
            }
            Command::OpenQuic => {
                if let Err(error) = quic
                    .drain(..)
                    .try_for_each(|entrance| entrance.open(&worker))
                {
                    tracing::error!(%error, "a DoQ listener did not start");
                }
            }
            Command::Quic(arrival) => {
                _ = spawn_local(doq::serve_connection(worker.clone(), *arrival))
            }
            Command::Drain(limit, done) => _ = spawn_local(worker.clone().drain(limit, done)),
        }
    }
}

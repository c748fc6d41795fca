//! A controller, its workers and their backends, on a clock that jumps from event to event.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use namegate_core::client::{Client, Transport};
use namegate_core::engine::{
    CloseMode, ConnectParams, ConnectionId, Engine, Event, Io, WorkerIndex,
};
use namegate_core::snapshot::Snapshot;
use namegate_core::state::Controller;
use namegate_core::stats::Stats;
use namegate_core::time::Time;
use namegate_core::wire::{frames, proxy, write_frame};

use crate::history::{BackendQuery, ClientQuery, Connection, Decision, Ending};
use crate::{ScriptedPolicies, SimulatedDisk, SimulatedRuntime};

/// The time at which a world begins.
pub const START: Time = Time(1 << 42);

/// The servers, and the network before them. Each method says what the proxy gets back, and after
/// how long.
pub trait Backends {
    fn connect(&mut self, connection: &Connection) -> Option<(Duration, Delivery)>;

    fn serve(&mut self, query: &BackendQuery) -> Vec<(Duration, Delivery)>;
}

#[derive(Clone)]
pub enum Delivery {
    Connected,
    /// The connection was refused, or closed.
    Closed,
    Message(Vec<u8>),
}

pub struct World<B> {
    pub backends: B,
    /// What it publishes serves only once the test installs it.
    pub controller: Controller<SimulatedDisk, SimulatedRuntime>,
    pub policies: ScriptedPolicies,
    disk: SimulatedDisk,
    cache_bytes: usize,
    now: Time,
    random: Rng,
    workers: Vec<Worker>,
    /// By when they arrive, and then by the order of scheduling.
    deliveries: BTreeMap<(Time, u64), (usize, ConnectionId, Delivery)>,
    scheduled: u64,
    queries: Vec<ClientQuery>,
    connections: Vec<Rc<Connection>>,
    sends: Vec<BackendQuery>,
}

impl<B: Backends> World<B> {
    /// A proxy with no rules yet.
    pub fn new(backends: B, workers: usize, cache_bytes: usize, random: Rng) -> Self {
        let disk = SimulatedDisk::default();
        let mut world = Self {
            backends,
            controller: restore(&disk, cache_bytes),
            policies: ScriptedPolicies::default(),
            disk,
            cache_bytes,
            now: START,
            random,
            workers: Vec::new(),
            deliveries: BTreeMap::new(),
            scheduled: 0,
            queries: Vec::new(),
            connections: Vec::new(),
            sends: Vec::new(),
        };
        world.start_workers(workers);
        world
    }

    pub fn queries(&self) -> &[ClientQuery] {
        &self.queries
    }

    pub fn connections(&self) -> &[Rc<Connection>] {
        &self.connections
    }

    pub fn sends(&self) -> &[BackendQuery] {
        &self.sends
    }

    pub fn workers(&self) -> usize {
        self.workers.len()
    }

    pub fn now(&self) -> Time {
        self.now
    }

    /// Sets how many sockets each worker may have.
    pub fn limit_sockets(&mut self, limit: usize) {
        for worker in &mut self.workers {
            worker.engine.limit_sockets(limit);
        }
    }

    /// The most that any worker has now.
    pub fn open_sockets(&self) -> usize {
        self.workers
            .iter()
            .map(|it| it.open.len())
            .max()
            .unwrap_or(0)
    }

    /// The sum of one counter over the workers.
    pub fn count(&self, counter: impl Fn(&Stats) -> u64) -> u64 {
        self.workers.iter().map(|it| counter(&it.stats)).sum()
    }

    pub fn install(&mut self, worker: usize, snapshot: Arc<Snapshot>) {
        self.workers[worker].engine.install(snapshot, self.now);
        self.workers[worker].install_times.push(self.now);
        self.take_output();
    }

    /// How many snapshots a worker had installed once the moment `at` had passed.
    pub fn generation_at(&self, worker: usize, at: Time) -> usize {
        let times = &self.workers[worker].install_times;
        times.partition_point(|time| *time <= at)
    }

    /// Has every worker install all that the controller has published, at once.
    pub fn install_published(&mut self) {
        while let Some(snapshot) = self.controller.runtime_mut().published.pop_front() {
            for worker in 0..self.workers.len() {
                self.install(worker, snapshot.clone());
            }
        }
    }

    /// Cuts the power, and starts from what the disk kept. Queries in flight never end.
    pub fn restart(&mut self) {
        let [.., after_power_cut] = self.disk.after_crashes();
        self.disk = after_power_cut;
        self.controller = restore(&self.disk, self.cache_bytes);
        self.deliveries.clear();
        for connection in &self.connections {
            connection
                .closed_at
                .set(connection.closed_at.get().min(self.now));
        }
        self.start_workers(self.workers.len());
        self.install_published();
    }

    /// Gives the query's place in [`World::queries`].
    pub fn send(&mut self, worker: usize, client: Client, bytes: Vec<u8>) -> usize {
        let index = self.queries.len();
        self.workers[worker]
            .engine
            .on_query(&bytes, &client, index, self.now);
        self.queries.push(ClientQuery {
            client,
            bytes,
            worker,
            at: self.now,
            generation: self.workers[worker].install_times.len(),
            ending: None,
        });
        self.take_output();
        index
    }

    /// Has the first worker probe a pool. Gives the probe's place in [`World::queries`].
    pub fn probe(&mut self, tenant: &str, pool: &str, bytes: Vec<u8>) -> usize {
        let index = self.queries.len();
        let worker = &mut self.workers[0];
        worker.engine.probe(tenant, pool, &bytes, index, self.now);
        worker.uncounted_queries += 1;
        let nowhere = SocketAddr::from(([0, 0, 0, 0], 0));
        self.queries.push(ClientQuery {
            client: Client::new(Transport::Udp, nowhere, nowhere),
            bytes,
            worker: 0,
            at: self.now,
            generation: worker.install_times.len(),
            ending: None,
        });
        self.take_output();
        index
    }

    /// The backend closes each connection that it has.
    pub fn disconnect(&mut self, backend: SocketAddr) {
        for worker in 0..self.workers.len() {
            let open = self.workers[worker].open.iter();
            let its_own = open.filter(|(_, it)| it.connection.backend == backend);
            for id in its_own.map(|(id, _)| *id).collect::<Vec<_>>() {
                self.schedule(worker, id, Duration::ZERO, Delivery::Closed);
            }
        }
    }

    pub fn wait(&mut self, span: Duration) {
        let until = self.now + span;
        while self.step(until) {}
    }

    /// Waits until this query has ended, but no longer than `limit`.
    pub fn wait_for(&mut self, query: usize, limit: Duration) {
        let until = self.now + limit;
        while self.queries[query].ending.is_none() && self.step(until) {}
    }

    /// Holds once every query has ended and every connection has been idle for long enough.
    #[track_caller]
    pub fn assert_nothing_is_left(&self) {
        for worker in &self.workers {
            assert!(worker.engine.is_empty(), "an engine still holds something");
            assert!(worker.open.is_empty(), "a connection is still open");
        }
        for compiled in &self.controller.snapshot().backends {
            assert_eq!(compiled.backend.open_connections(), 0);
        }
        let counted = self.count(|stats| stats.queries.iter().flatten().map(|it| it.get()).sum());
        let sent = self.queries.len() - self.workers[0].uncounted_queries;
        assert_eq!(counted, sent as u64, "each query is counted once");
    }

    fn start_workers(&mut self, count: usize) {
        self.workers.clear();
        for index in 0..count {
            let stats = Arc::<Stats>::default();
            let index = WorkerIndex {
                index: index as u32,
                workers: count as u32,
            };
            let seed = [self.random.u8(..); 32];
            let policies = self.policies.clone();
            self.workers.push(Worker {
                engine: Engine::new(Calls::default(), policies, index, stats.clone(), seed),
                stats,
                install_times: Vec::new(),
                uncounted_queries: self.queries.len(),
                open: BTreeMap::new(),
            });
        }
    }

    /// Handles the next event. If there is none by `until`, moves the clock there and gives false.
    fn step(&mut self, until: Time) -> bool {
        let deadlines = self.workers.iter().map(|it| it.engine.next_deadline());
        let timer = deadlines.min().unwrap_or(Time::NEVER);
        let arrival = self
            .deliveries
            .keys()
            .next()
            .map_or(Time::NEVER, |(at, _)| *at);
        let next = timer.min(arrival);
        self.now = self.now.max(next.min(until));
        if next > until {
            return false;
        }
        if arrival <= timer {
            let (_, (worker, id, delivery)) = self.deliveries.pop_first().unwrap();
            self.deliver(worker, id, delivery);
        } else {
            for worker in &mut self.workers {
                worker.engine.on_time(self.now);
            }
        }
        self.take_output();
        true
    }

    fn schedule(&mut self, worker: usize, id: ConnectionId, after: Duration, delivery: Delivery) {
        self.scheduled += 1;
        self.deliveries
            .insert((self.now + after, self.scheduled), (worker, id, delivery));
    }

    fn deliver(&mut self, worker: usize, id: ConnectionId, delivery: Delivery) {
        let Worker { engine, open, .. } = &mut self.workers[worker];
        let Some(open) = open.get_mut(&id) else {
            return;
        };
        match delivery {
            Delivery::Connected => {
                open.is_connected = true;
                engine.on_connected(id);
            }
            Delivery::Closed => engine.on_closed(id, self.now),
            Delivery::Message(message) if open.connection.is_udp => {
                engine.on_reply(id, &message, self.now);
            }
            Delivery::Message(message) => {
                let mut frame = Vec::new();
                write_frame(&mut frame, &message);
                for piece in frame.chunks(self.random.usize(1..=2 * frame.len())) {
                    engine.on_data(id, piece, self.now);
                }
            }
        }
    }

    /// Carries all that the workers have written to the clients and the backends.
    fn take_output(&mut self) {
        for worker in 0..self.workers.len() {
            let engine = &mut self.workers[worker].engine;
            engine.process_pending(self.now);
            for call in std::mem::take(&mut engine.io_mut().0) {
                self.handle_call(worker, call);
            }
            self.take_sends(worker);
        }
    }

    fn handle_call(&mut self, worker: usize, call: Call) {
        match call {
            Call::Reply {
                query,
                reply,
                decision,
            } => {
                let generation = self.workers[worker].install_times.len();
                let ending = Ending {
                    at: self.now,
                    generation,
                    reply,
                    decision,
                };
                let earlier = self.queries[query].ending.replace(ending);
                assert!(earlier.is_none(), "a query ended twice");
            }
            Call::Open(id, params) => {
                let connection = Rc::new(Connection {
                    index: self.connections.len(),
                    worker,
                    backend: params.backend.key.address,
                    is_udp: params.datagram,
                    header: params.header,
                    opened_at: self.now,
                    closed_at: Cell::new(Time::NEVER),
                    keeps_its_port: Cell::new(false),
                });
                if let Some((after, delivery)) = self.backends.connect(&connection) {
                    self.schedule(worker, id, after, delivery);
                }
                self.connections.push(connection.clone());
                let open = OpenConnection {
                    connection,
                    is_connected: false,
                };
                self.workers[worker].open.insert(id, open);
            }
            Call::Close(id, mode) => {
                let open = self.workers[worker].open.remove(&id);
                let open = open.expect("a connection closes once");
                open.connection.closed_at.set(self.now);
                open.connection
                    .keeps_its_port
                    .set(mode == CloseMode::Graceful);
            }
        }
    }

    fn take_sends(&mut self, worker: usize) {
        let Worker {
            engine,
            open,
            install_times,
            ..
        } = &mut self.workers[worker];
        let mut replies = Vec::new();
        for (&id, open) in open.iter().filter(|(_, it)| it.is_connected) {
            let written = engine.output(id).to_vec();
            engine.consume_output(id, written.len());
            for message in frames(&written) {
                let (header, message) = match proxy::header_size(message) {
                    Some(size) if open.connection.is_udp => message.split_at(size),
                    _ => (&open.connection.header[..], message),
                };
                let query = BackendQuery {
                    index: self.sends.len(),
                    connection: open.connection.clone(),
                    header: header.into(),
                    bytes: message.into(),
                    at: self.now,
                    generation: install_times.len(),
                };
                for (after, delivery) in self.backends.serve(&query) {
                    replies.push((id, after, delivery));
                }
                self.sends.push(query);
            }
        }
        for (id, after, delivery) in replies {
            self.schedule(worker, id, after, delivery);
        }
    }
}

fn restore(
    disk: &SimulatedDisk,
    cache_bytes: usize,
) -> Controller<SimulatedDisk, SimulatedRuntime> {
    let restored = Controller::restore(disk.clone(), SimulatedRuntime::default(), cache_bytes);
    let mut controller = restored.expect("the state on the disk is whole");
    controller.refresh();
    controller
}

struct Worker {
    engine: Engine<Calls, ScriptedPolicies>,
    stats: Arc<Stats>,
    /// When it installed each snapshot.
    install_times: Vec<Time>,
    /// Probes, and the queries from before it started.
    uncounted_queries: usize,
    open: BTreeMap<ConnectionId, OpenConnection>,
}

struct OpenConnection {
    connection: Rc<Connection>,
    is_connected: bool,
}

/// What an engine has asked of its sockets, in order.
#[derive(Default)]
struct Calls(Vec<Call>);

enum Call {
    Reply {
        query: usize,
        reply: Option<Vec<u8>>,
        decision: Option<Decision>,
    },
    Open(ConnectionId, ConnectParams),
    Close(ConnectionId, CloseMode),
}

impl Io for Calls {
    type ReplyTarget = usize;

    fn reply(&mut self, query: usize, message: Option<&[u8]>) -> bool {
        self.0.push(Call::Reply {
            query,
            reply: message.map(Vec::from),
            decision: None,
        });
        true
    }

    fn open(&mut self, id: ConnectionId, params: ConnectParams) {
        self.0.push(Call::Open(id, params));
    }

    fn wake(&mut self, _: ConnectionId) {}

    fn close(&mut self, id: ConnectionId, mode: CloseMode) {
        self.0.push(Call::Close(id, mode));
    }

    fn is_observed(&self) -> bool {
        true
    }

    fn observe(&mut self, event: &Event<'_>) {
        let Some(Call::Reply { decision, .. }) = self.0.last_mut() else {
            panic!("an event follows its reply");
        };
        *decision = Some(Decision {
            reason: event.reason,
            rule: event.rule(),
            pool: event
                .pool
                .map(|slot| event.snapshot.pools[slot].name.to_string()),
        });
    }
}

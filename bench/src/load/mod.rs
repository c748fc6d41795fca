//! The load generator. It runs on one thread, and checks every answer.

mod arguments;
mod client;
mod stubs;
mod transports;

use std::cell::{Cell, OnceCell, RefCell};
use std::net::{IpAddr, SocketAddr};
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use anyhow::Context;
use hdrhistogram::Histogram;
use namegate_core::client::Transport;
use tokio::io::AsyncReadExt;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

pub use self::arguments::{Arguments, read_queries};
use self::client::Client;

/// Faster rates send several queries at each tick.
const SHORTEST_TICK: Duration = Duration::from_micros(50);

#[derive(Clone)]
pub struct Plan {
    pub transport: Transport,
    /// UDP queries take turns among them. A connection keeps to one.
    pub servers: Vec<Server>,
    pub queries: Vec<Vec<u8>>,
    /// The addresses to ask from. The system chooses if there are none.
    pub sources: Vec<IpAddr>,
    /// Or UDP sockets.
    pub connections: usize,
    pub pace: Pace,
    pub duration: Duration,
    /// After this, a query counts as lost.
    pub timeout: Duration,
    /// Each query gets a socket or a connection of its own.
    pub is_fresh: bool,
    /// Each query leaves from the next socket, and each entry of `servers` keeps to one query.
    pub is_stub: bool,
}

#[derive(Clone, Copy)]
pub struct Server {
    pub address: SocketAddr,
    /// The address that this tenant's answers must hold.
    pub answer: Option<IpAddr>,
}

#[derive(Clone, Copy)]
pub enum Pace {
    /// Each answer releases the next query, which finds the peak rate.
    Closed { in_flight: usize },
    /// Queries fall due on a schedule, and are timed from then. A stall therefore counts against
    /// all that it delays.
    Open { rate: f64 },
}

#[derive(Clone)]
pub struct LoadStats {
    pub sent: u64,
    pub right: u64,
    /// Another question's, or another tenant's.
    pub wrong: u64,
    /// Truncated, or with a code other than NOERROR and NXDOMAIN.
    pub errors: u64,
    pub lost: u64,
    /// Of right answers, in nanoseconds.
    pub latency: Histogram<u64>,
    /// From the first query to the last answer.
    pub seconds: f64,
}

impl LoadStats {
    pub fn rate(&self) -> f64 {
        self.right as f64 / self.seconds
    }

    pub fn micros(&self, quantile: f64) -> f64 {
        self.latency.value_at_quantile(quantile) as f64 / 1000.0
    }
}

/// What the clients of one plan share.
struct Run {
    plan: Plan,
    stats: RefCell<LoadStats>,
    is_sending: Cell<bool>,
    answered_at: Cell<Instant>,
    clients: OnceCell<Weak<[Rc<Client>]>>,
    next_client: Cell<usize>,
}

impl Run {
    /// Clients take turns.
    fn make_next_due(&self, at: Instant) {
        if let Some(clients) = self.clients.get().and_then(Weak::upgrade) {
            let index = self.next_client.replace(self.next_client.get() + 1);
            clients[index % clients.len()].make_due(at);
        }
    }
}

/// Runs the plans at the same time.
pub fn run_together(plans: &[&Plan]) -> anyhow::Result<Vec<LoadStats>> {
    crate::block_on(async {
        let tasks: Vec<_> = plans
            .iter()
            .map(|plan| spawn_local(drive((*plan).clone())))
            .collect();
        let mut stats = Vec::new();
        for task in tasks {
            stats.push(task.await??);
        }
        Ok(stats)
    })
}

impl Plan {
    pub fn run(&self) -> anyhow::Result<LoadStats> {
        Ok(run_together(&[self])?.remove(0))
    }
}

async fn drive(plan: Plan) -> anyhow::Result<LoadStats> {
    let latency = Histogram::new_with_bounds(1, 3600 * 1_000_000_000, 3)?;
    let stats = LoadStats {
        sent: 0,
        right: 0,
        wrong: 0,
        errors: 0,
        lost: 0,
        latency,
        seconds: 0.0,
    }
    .into();
    let run = Rc::new(Run {
        plan,
        stats,
        is_sending: true.into(),
        answered_at: Instant::now().into(),
        clients: OnceCell::new(),
        next_client: Cell::new(0),
    });
    let clients: Rc<[_]> = (0..run.plan.connections)
        .map(|index| Rc::new(Client::new(run.clone(), index)))
        .collect();
    run.clients.get_or_init(|| Rc::downgrade(&clients));
    for client in clients.iter() {
        let opened = timeout(Duration::from_secs(10), transports::open(client.clone())).await;
        opened
            .map_err(Into::into)
            .flatten()
            .with_context(|| format!("cannot reach {}", client.target().address))?;
    }

    let started = Instant::now();
    match run.plan.pace {
        Pace::Closed { in_flight } => {
            for _ in 0..in_flight {
                run.make_next_due(started);
            }
        }
        Pace::Open { rate } => {
            spawn_local(keep_schedule(run.clone(), rate));
        }
    }
    loop {
        let left = run.plan.duration.saturating_sub(started.elapsed());
        run.is_sending.set(!left.is_zero());
        sleep(left.clamp(Duration::from_millis(2), Duration::from_millis(100))).await;
        for client in clients.iter() {
            client.expire();
        }
        if !run.is_sending.get() && clients.iter().all(|client| client.is_idle()) {
            let seconds = (run.answered_at.get() - started)
                .max(run.plan.duration)
                .as_secs_f64();
            return Ok(LoadStats {
                seconds,
                ..run.stats.borrow().clone()
            });
        }
    }
}

/// tokio's timers tick once a millisecond, which would show in every latency.
async fn keep_schedule(run: Rc<Run>, rate: f64) -> anyhow::Result<()> {
    let started = Instant::now();
    let timer = crate::sys::ticker(Duration::from_secs_f64(1.0 / rate).max(SHORTEST_TICK))?;
    let mut ticks = tokio::net::unix::pipe::Receiver::from_owned_fd_unchecked(timer)?;
    let mut schedule = (1u64..)
        .map(|count| started + Duration::from_secs_f64(count as f64 / rate))
        .peekable();

    while ticks.read(&mut [0; 16]).await.is_ok() && run.is_sending.get() {
        let now = Instant::now();
        while let Some(due) = schedule.next_if(|due| *due <= now) {
            run.make_next_due(due);
        }
        tokio::task::yield_now().await;
    }
    Ok(())
}

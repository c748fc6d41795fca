//! One worker's queries, from the client's bytes to the reply's. The caller owns the sockets and the clock.
//!
//! A query that needs a backend becomes a [`flight`]. A flight picks a server ([`balance`]), joins the lane of queries
//! that may share a connection with it, and is written to one of that lane's links ([`links`]), or waits its turn for
//! one ([`turns`]). [`retry`] sends it again when that goes wrong, and [`respond`] ends it, exactly once.

mod balance;
mod cached;
mod flight;
mod links;
mod respond;
mod retry;
mod swap;
mod turns;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;
use rand::SeedableRng;
use rand::rngs::StdRng;
use slotmap::SlotMap;

use self::balance::PoolState;
use self::flight::{Ask, Flight, FlightId, Waiter};
pub use self::flight::{header_addresses, outbound};
pub use self::links::LinkId;
use self::links::{Class, Lane, LaneId, LaneKey, Link, ServerId, ServerState};
pub use self::respond::{Event, READY_NAME};
use crate::client::{Client, Transport};
use crate::outcome::Reason;
use crate::pipeline::{self, Invalid, Pipeline, Trail};
use crate::plan::{Server, Snapshot};
use crate::policy::Policies;
use crate::stats::Stats;
use crate::time::Time;
use crate::wire::View;

/// The most queries that one worker holds for all tenants together.
pub const MAX_FLIGHTS: usize = 65_536;
const HOUSEKEEPING_INTERVAL: Duration = Duration::from_secs(1);

/// The sockets, as the engine sees them. No method may call back into the engine.
pub trait Io {
    /// Says where a reply goes.
    type Token;

    /// Ends a query, with or without a message. Gives false if the client has gone.
    fn reply(&mut self, to: Self::Token, message: Option<&[u8]>) -> bool;

    /// Starts a connection. Its news comes back through [`Engine::on_connected`] and its siblings.
    fn open(&mut self, link: LinkId, dial: Dial);

    /// [`Engine::output`] has bytes for this link.
    fn wake(&mut self, link: LinkId);

    /// `abruptly` asks for a reset, so that a connection which makes way leaves no port waiting.
    fn close(&mut self, link: LinkId, abruptly: bool);

    /// Whether anything wants [`Io::observe`] called.
    fn is_observed(&self) -> bool;

    fn observe(&mut self, event: &Event<'_>);
}

pub struct Dial {
    pub server: Arc<Server>,
    pub datagram: bool,
    /// The PROXY header, which goes before all else. Empty if there is none.
    pub header: Vec<u8>,
}

/// Which of how many workers this is. Each gets an equal part of a backend's connections.
#[derive(Clone, Copy)]
pub struct Seat {
    pub index: u32,
    pub workers: u32,
}

pub struct Engine<I: Io, P> {
    pub io: I,
    pub policies: P,
    seat: Seat,
    stats: Arc<Stats>,
    /// In an `Rc`, so that holding it across a call writes to no count that other workers share.
    #[expect(clippy::redundant_allocation)]
    snapshot: Rc<Arc<Snapshot>>,
    random: StdRng,

    flights: SlotMap<FlightId, Flight<I::Token>>,
    /// By tenant slot.
    flights_of: Vec<u32>,
    /// Flights that wait for another's answer to reach the cache.
    parked: Vec<FlightId>,
    /// Flights that need a server, and lanes and servers that may be able to move on. [`Engine::settle`] empties these.
    to_dispatch: VecDeque<(FlightId, Class)>,
    to_serve: Vec<ServerId>,

    /// By pool slot.
    pools: Vec<PoolState>,
    servers: SlotMap<ServerId, ServerState>,
    lanes: SlotMap<LaneId, Lane>,
    lane_ids: HashMap<LaneKey, LaneId>,
    links: SlotMap<LinkId, Link>,

    flights_due: Time,
    parked_due: Time,
    turns_due: Time,
    housekeeping_due: Time,
    /// Alternates, to give every other query over a rate limit TC.
    slip: bool,
    reply: Vec<u8>,
    reply_options: Vec<u8>,
}

impl<I: Io, P: Policies> Engine<I, P> {
    /// `seed` must be secret outside a simulation: the IDs of UDP queries come from it.
    pub fn new(io: I, policies: P, seat: Seat, stats: Arc<Stats>, seed: [u8; 32]) -> Self {
        Self {
            io,
            policies,
            seat,
            stats,
            snapshot: Rc::default(),
            random: StdRng::from_seed(seed),
            flights: SlotMap::default(),
            flights_of: Vec::new(),
            parked: Vec::new(),
            to_dispatch: VecDeque::new(),
            to_serve: Vec::new(),
            pools: Vec::new(),
            servers: SlotMap::default(),
            lanes: SlotMap::default(),
            lane_ids: HashMap::new(),
            links: SlotMap::default(),
            flights_due: Time::NEVER,
            parked_due: Time::NEVER,
            turns_due: Time::NEVER,
            housekeeping_due: Time::NEVER,
            slip: false,
            reply: Vec::new(),
            reply_options: Vec::new(),
        }
    }

    pub fn snapshot(&self) -> &Arc<Snapshot> {
        &self.snapshot
    }

    pub fn in_flight(&self) -> usize {
        self.flights.len()
    }

    /// Whether it holds no query, connection or queue.
    pub fn is_empty(&self) -> bool {
        self.flights.is_empty()
            && self.parked.is_empty()
            && self.links.is_empty()
            && self.lanes.is_empty()
            && self.flights_of.iter().all(|count| *count == 0)
            && self.servers.values().all(ServerState::is_empty)
    }

    /// Takes one message from a client; `token` comes back in exactly one [`Io::reply`]. Gives false if the message
    /// was no query at all, after which a stream should be closed. Call [`Engine::settle`] after each batch.
    pub fn on_query(&mut self, bytes: &[u8], client: &Client, token: I::Token, now: Time) -> bool {
        let ask = |query| Ask {
            query,
            client,
            started: now,
            trail: Trail::default(),
            pool: None,
        };
        match pipeline::validate(bytes) {
            Ok(query) if respond::is_readiness_probe(&query, client) => {
                self.answer_readiness_probe(&ask(query), token)
            }
            Ok(query) => self.admit(ask(query), token, true, now),
            Err(Invalid::Refused(query, reason)) => {
                self.answer_locally(&ask(query), Waiter::Client(token), reason.into(), now)
            }
            Err(Invalid::NotAQuery) => {
                self.io.reply(token, None);
                self.stats
                    .count_query(client.transport, Reason::NotAQuery, Duration::ZERO);
                return false;
            }
        }
        true
    }

    /// Asks a pool as a tenant would, past its routes, policies and cache, and uncounted. Gives no reply if either is gone.
    pub fn probe(&mut self, tenant: &str, pool: &str, query: &[u8], token: I::Token, now: Time) {
        let snapshot = self.snapshot.clone();
        let pool = snapshot
            .pools
            .named(pool)
            .filter(|pool| pool.waiting_for.is_none());
        let tenant = snapshot
            .tenants
            .named(tenant)
            .and_then(|tenant| Some((tenant.slot, tenant.spec.addresses.first()?)));
        let (Some(pool), Some((tenant, address)), Ok(query)) = (pool, tenant, View::parse(query))
        else {
            self.io.reply(token, None);
            return;
        };
        let address = SocketAddr::new(address.first(), 53);
        let client = Client::new(Transport::Udp, address, address);
        let trail = Trail {
            tenant: Some(tenant),
            ..Trail::default()
        };
        self.launch(
            &Ask {
                query,
                client: &client,
                started: now,
                trail,
                pool: Some(pool.slot),
            },
            Waiter::Probe(token),
            None,
            now,
        );
    }

    fn admit(&mut self, mut ask: Ask<'_>, token: I::Token, is_new: bool, now: Time) {
        let snapshot = self.snapshot.clone();
        let pipeline = Pipeline {
            snapshot: &snapshot,
            query: ask.query,
            client: ask.client,
            now,
        };
        let waiter = Waiter::Client(token);
        let pool = match pipeline.decide(&mut self.policies, is_new, &mut ask.trail) {
            Ok(slot) => &snapshot.pools[slot],
            Err(local) => return self.answer_locally(&ask, waiter, local, now),
        };
        ask.pool = Some(pool.slot);
        if ask.query.layout.signed && outbound(&snapshot, pool, ask.query, ask.client).needs_edit()
        {
            self.answer_locally(&ask, waiter, Reason::Signed.into(), now);
        } else if pool.spec.cache {
            self.try_cache(&ask, waiter, None, now);
        } else {
            self.launch(&ask, waiter, None, now);
        }
    }

    /// Finishes the work that the last inputs left: places queries, and hands out connections.
    pub fn settle(&mut self, now: Time) {
        loop {
            if let Some((flight, class)) = self.to_dispatch.pop_front() {
                self.dispatch(flight, class, now);
            } else if let Some(server) = self.to_serve.pop() {
                self.serve_turns(server, now);
            } else {
                return self.stats.in_flight.set(self.flights.len() as u64);
            }
        }
    }

    /// When [`Engine::on_time`] next has work.
    pub fn next_deadline(&self) -> Time {
        self.flights_due
            .min(self.parked_due)
            .min(self.turns_due)
            .min(self.housekeeping_due)
    }

    pub fn on_time(&mut self, now: Time) {
        if now >= self.flights_due {
            self.review_flights(now);
        }
        if now >= self.parked_due {
            self.review_parked(now);
        }
        if now >= self.turns_due {
            self.review_turns(now);
        }
        if now >= self.housekeeping_due {
            self.close_idle_links(now);
            self.housekeeping_due = if self.links.is_empty() {
                Time::NEVER
            } else {
                now + HOUSEKEEPING_INTERVAL
            };
        }
        self.settle(now);
    }
}

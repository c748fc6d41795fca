//! A query that waits for a backend.

use std::net::SocketAddr;

use smallvec::SmallVec;

use super::links::{Class, LaneId, LinkId};
use super::retry::Stage;
use super::{Engine, Io, MAX_FLIGHTS};
use crate::client::{Client, Transport};
use crate::outcome::Reason;
use crate::pipeline::Trail;
use crate::plan::{PoolPlan, Snapshot};
use crate::policy::Policies;
use crate::rules::{Ecs, Identity};
use crate::time::Time;
use crate::wire::edns::{self, Subnet};
use crate::wire::{Asker, Layout, Outbound, View};

slotmap::new_key_type! { pub(super) struct FlightId; }

/// Who wants the answer.
pub(super) enum Waiter<T> {
    Client(T),
    /// The proxy's own check of a pool.
    Probe(T),
    /// Only the cache.
    Nobody,
}

/// A query and what has been decided about it, borrowed from a receive buffer or from a flight.
#[derive(Clone, Copy)]
pub(super) struct Ask<'a> {
    pub query: View<'a>,
    pub client: &'a Client,
    pub started: Time,
    pub trail: Trail,
    pub pool: Option<u32>,
}

impl<'a> Ask<'a> {
    pub fn asker(&self) -> Asker<'a> {
        Asker {
            query: self.query,
            transport: self.client.transport,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum CacheRole {
    /// It fetches for the cache, under this lease.
    Fetching(Time),
    /// It waits for the fetch that holds this lease.
    Parked { lease: Time, check_at: Time },
}

pub(super) struct Flight<T> {
    pub waiter: Waiter<T>,
    pub client: Client,
    bytes: SmallVec<[u8; 96]>,
    layout: Layout,
    pub trail: Trail,
    pub tenant: u32,
    pub pool: u32,
    pub cache: Option<CacheRole>,
    pub started: Time,
    pub deadline: Time,
    /// What happens next if nothing else does, and when.
    pub stage: Stage,
    pub due: Time,

    /// The links that may still answer it, oldest first.
    pub attempts: SmallVec<[LinkId; 3]>,
    /// The lane where it waits for a link.
    pub queued: Option<LaneId>,
    pub sends: u8,
    pub sent_at: Time,
    /// Its place among the queries of the link that it was last sent on.
    pub sequence: u32,
    /// Bit `n` is set if member `n` of its pool could not be reached.
    pub unreachable: u64,
    pub needs_stream: bool,
}

impl<T> Flight<T> {
    pub fn query(&self) -> View<'_> {
        View {
            bytes: &self.bytes,
            layout: self.layout,
        }
    }

    pub fn ask(&self) -> Ask<'_> {
        Ask {
            query: self.query(),
            client: &self.client,
            started: self.started,
            trail: self.trail,
            pool: Some(self.pool),
        }
    }

    pub fn take_waiter(&mut self) -> Waiter<T> {
        std::mem::replace(&mut self.waiter, Waiter::Nobody)
    }
}

/// The source and destination that `identity` puts in a PROXY header, if it sends one.
pub fn header_addresses(identity: Identity, client: &Client) -> Option<(SocketAddr, SocketAddr)> {
    let at_port_53 = |address: SocketAddr| SocketAddr::new(address.ip(), 53);
    match identity {
        Identity::ProxyTenant => Some((at_port_53(client.asked), at_port_53(client.asked))),
        Identity::ProxyClient => Some((at_port_53(client.source), at_port_53(client.asked))),
        Identity::ProxyExact => Some((client.source, client.asked)),
        Identity::Edns | Identity::None => None,
    }
}

/// The edits that `pool` makes to this client's query.
pub fn outbound<'a>(
    snapshot: &'a Snapshot,
    pool: &'a PoolPlan,
    query: View<'a>,
    client: &Client,
) -> Outbound<'a> {
    let sent = || edns::find(query.options(), edns::SUBNET).and_then(Subnet::parse);
    let (subnet, relays_subnet) = match pool.spec.ecs {
        Ecs::Strip => (None, false),
        Ecs::Pass => (sent(), sent().is_some()),
        // A client that asks for privacy gets it (RFC 7871 §7.1.2).
        Ecs::Set if sent().is_some_and(|subnet| subnet.opts_out()) => (sent(), true),
        Ecs::Set => (Some(Subnet::of(client.source.ip())), false),
    };
    let keyed = pool
        .spec
        .edns
        .as_ref()
        .zip(pool.key.as_deref())
        .map(|(option, key)| (option.code, key, client.asked.ip()));
    Outbound {
        query,
        keyed_codes: &snapshot.keyed_codes,
        keyed,
        subnet,
        relays_subnet,
        shared: pool.spec.cache,
    }
}

impl<I: Io, P: Policies> Engine<I, P> {
    /// Makes a flight of a query whose tenant and pool are known, unless its tenant has too many.
    pub(super) fn launch(
        &mut self,
        ask: &Ask<'_>,
        waiter: Waiter<I::Token>,
        cache: Option<CacheRole>,
        now: Time,
    ) {
        let (tenant, pool) = ask
            .trail
            .tenant
            .zip(ask.pool)
            .expect("only decided queries are launched");
        let is_full = self.flights_of[tenant as usize]
            >= self.snapshot.tenants[tenant].spec.limits.in_flight.0
            || self.flights.len() >= MAX_FLIGHTS;
        // One tenant's flood must not make a pool look unverified.
        if is_full && !matches!(waiter, Waiter::Probe(_)) {
            self.abandon_fetch(ask, cache, now);
            return self.answer_locally(ask, waiter, Reason::InFlightLimit.into(), now);
        }
        let mut flight = Flight {
            waiter,
            client: *ask.client,
            bytes: SmallVec::from_slice(ask.query.bytes),
            layout: ask.query.layout,
            trail: ask.trail,
            tenant,
            pool,
            cache,
            started: ask.started,
            deadline: ask.started + self.snapshot.pools[pool].timeout(),
            stage: Stage::Deadline,
            due: Time::NEVER,
            attempts: SmallVec::new(),
            queued: None,
            sends: 0,
            sent_at: now,
            sequence: 0,
            unreachable: 0,
            // A signed query keeps its own EDNS size, so its reply may be any size.
            needs_stream: ask.client.transport != Transport::Udp || ask.query.layout.signed,
        };
        flight.schedule(now);
        self.flights_due = self.flights_due.min(flight.due);
        self.flights_of[tenant as usize] += 1;
        let id = self.flights.insert(flight);
        if let Some(CacheRole::Parked { check_at, .. }) = cache {
            self.parked.push(id);
            self.parked_due = self.parked_due.min(check_at);
        } else {
            self.pools[pool as usize].earn_retry();
            self.dispatch(id, Class::Shared, now);
        }
    }

    /// Takes a flight out of the engine. Replies that still come for it are discarded.
    pub(super) fn land(&mut self, id: FlightId) -> Flight<I::Token> {
        let flight = self.flights.remove(id).expect("a flight lands once");
        self.flights_of[flight.tenant as usize] -= 1;
        for link in &flight.attempts {
            self.give_up_attempt(*link);
        }
        flight
    }
}

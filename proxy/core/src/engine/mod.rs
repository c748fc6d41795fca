//! One worker's queries, from the client's bytes to the reply's. The caller owns the sockets and
//! the clock.
//!
//! Six types own the state, each behind private fields: `InFlight`, `ConnectionPool`, `Balancer`,
//! `Coalescer`, `ResponseWriter` and `LoopGuard`. [`Engine`] only moves a query between them. Its
//! steps are in this file, and then in `caching`, `forwarding`, `replies`, `following` and
//! `responding`. An UPDATE, a NOTIFY or a transfer takes the steps in `zone_exchange` instead.

mod balancer;
mod cache_entry;
mod caching;
mod coalescer;
mod connections;
mod following;
mod forwarding;
mod in_flight;
mod io;
mod loop_guard;
mod query;
mod ready_query;
mod replies;
mod responding;
mod response_writer;
mod timeouts;
mod usage;
mod zone_exchange;

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use self::balancer::Balancer;
pub use self::cache_entry::peek_cache;
use self::coalescer::Coalescer;
pub use self::connections::WorkerIndex;
use self::connections::{ConnectionPool, Displaced};
use self::following::PendingRequest;
use self::forwarding::Encoder;
pub use self::in_flight::MAX_IN_FLIGHT;
use self::in_flight::{CacheRole, InFlight, InFlightQuery};
pub use self::io::{CloseMode, ConnectParams, ConnectionId, Event, Io};
use self::loop_guard::LoopGuard;
use self::query::{QueryContext, QueryId, ReplyTo};
pub use self::ready_query::READY_NAME;
use self::response_writer::ResponseWriter;
pub use self::zone_exchange::{ReplyPart, ZoneExchange, ZoneReplies};
use crate::client::{Client, Transport};
use crate::follow_up::may_need_follow_up;
use crate::outcome::Reason;
use crate::pipeline::{self, Decision, Invalid, LocalResponse, Pipeline, RateLimits};
use crate::policy::Policies;
use crate::snapshot::Snapshot;
use crate::stats::Stats;
use crate::time::Time;
use crate::wire::MessageRef;

pub struct Engine<I: Io, P> {
    io: I,
    policies: P,
    stats: Arc<Stats>,
    /// In an `Rc`, so that holding it across a call writes to no count that other workers share.
    #[expect(clippy::redundant_allocation)]
    snapshot: Rc<Arc<Snapshot>>,
    in_flight: InFlight<I::ReplyTarget>,
    connections: ConnectionPool,
    balancer: Balancer,
    coalescer: Coalescer,
    writer: ResponseWriter,
    loop_guard: LoopGuard,
    /// Those that gave up their place in flight, and whose clients have yet to be told. Empty after
    /// [`Engine::process_pending`].
    evicted: Vec<InFlightQuery<I::ReplyTarget>>,
}

impl<I: Io, P: Policies> Engine<I, P> {
    /// `seed` must be secret outside a simulation: the IDs of UDP queries come from it.
    pub fn new(io: I, policies: P, worker: WorkerIndex, stats: Arc<Stats>, seed: [u8; 32]) -> Self {
        Self {
            io,
            policies,
            snapshot: Rc::default(),
            in_flight: InFlight::new(),
            connections: ConnectionPool::new(worker, stats.clone(), seed),
            balancer: Balancer::default(),
            coalescer: Coalescer::new(),
            writer: ResponseWriter::default(),
            loop_guard: LoopGuard::default(),
            evicted: Vec::new(),
            stats,
        }
    }

    pub fn io(&self) -> &I {
        &self.io
    }

    pub fn io_mut(&mut self) -> &mut I {
        &mut self.io
    }

    pub fn policies(&self) -> &P {
        &self.policies
    }

    pub fn snapshot(&self) -> &Arc<Snapshot> {
        &self.snapshot
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight.len()
    }

    /// Sets how many sockets it may have to all backends together.
    pub fn limit_sockets(&mut self, limit: usize) {
        self.connections.limit_sockets(limit);
    }

    /// Whether it holds no query, connection or queue.
    pub fn is_empty(&self) -> bool {
        self.in_flight.is_empty() && self.coalescer.is_empty() && self.connections.is_empty()
    }

    /// Takes one message from a client; `target` comes back in exactly one [`Io::reply`]. Gives
    /// false if the message was no query at all, after which a stream should be closed.
    pub fn on_query(
        &mut self,
        bytes: &[u8],
        client: &Client,
        target: I::ReplyTarget,
        now: Time,
    ) -> bool {
        let context = |query| QueryContext::new(query, client, now);
        match pipeline::validate(bytes) {
            Ok(query) if ready_query::is_ready_query(&query, client) => {
                let reply = ready_query::reply(&self.snapshot, context(query).response_builder());
                self.io.reply(target, Some(&reply));
            }
            Ok(query) => self.admit(context(query), target, RateLimits::Apply, now),
            Err(Invalid::Refused(query, reason)) => {
                self.respond_locally(&context(query), ReplyTo::Client(target), reason.into(), now);
            }
            Err(Invalid::NotAQuery) => {
                self.io.reply(target, None);
                self.stats
                    .count_query(client.transport, Reason::NotAQuery, Duration::ZERO);
                return false;
            }
        }
        true
    }

    /// Asks a pool as a tenant would, past its routes, policies and cache, and uncounted. Gives no
    /// reply if either is gone.
    pub fn probe(
        &mut self,
        tenant: &str,
        pool: &str,
        query: &[u8],
        target: I::ReplyTarget,
        now: Time,
    ) {
        if let Some(pool) = self.snapshot.pools.named(pool)
            && pool.waiting_for.is_none()
            && let Some(tenant) = self.snapshot.tenants.named(tenant)
            && let Some(prefix) = tenant.config.addresses.first()
            && let Ok(query) = MessageRef::parse(query)
        {
            let address = SocketAddr::new(prefix.first(), 53);
            let client = Client::new(Transport::Udp, address, address);
            let mut context = QueryContext::new(query, &client, now);
            context.matched.tenant = Some(tenant.slot);
            context.pool = Some(pool.slot);
            self.forward(&context, ReplyTo::Probe(target), CacheRole::Bypass, now);
        } else {
            self.io.reply(target, None);
        }
    }

    /// The frames that wait to be written to a backend. Empty once the connection is closed.
    pub fn output(&self, connection: ConnectionId) -> &[u8] {
        self.connections.output(connection)
    }

    /// The first `count` bytes of [`Engine::output`] have been written.
    pub fn consume_output(&mut self, connection: ConnectionId, count: usize) {
        self.connections.consume_output(connection, count);
    }

    pub fn on_connected(&mut self, connection: ConnectionId) {
        self.connections.on_connected(connection);
    }

    /// Finishes the work that the last inputs left: places queries, and hands out connections.
    /// Call it after each batch of inputs.
    pub fn process_pending(&mut self, now: Time) {
        loop {
            while let Some(query) = self.evicted.pop() {
                self.end_evicted(query, now);
            }
            while let Some(Displaced { query, isolation }) = self.connections.next_displaced() {
                self.dispatch(query, isolation, now);
            }
            let encoder = Encoder {
                in_flight: &self.in_flight,
                snapshot: &self.snapshot,
            };
            if !self.connections.share_out(&mut self.io, &encoder, now) && self.evicted.is_empty() {
                break;
            }
        }
        self.stats.in_flight.set(self.in_flight.len() as u64);
    }

    /// When [`Engine::on_time`] next has work.
    pub fn next_deadline(&self) -> Time {
        let queries = self
            .in_flight
            .next_timeout()
            .min(self.coalescer.next_look());
        queries.min(self.connections.next_deadline())
    }

    pub fn on_time(&mut self, now: Time) {
        if now >= self.in_flight.next_timeout() {
            self.handle_timeouts(now);
        }
        if now >= self.coalescer.next_look() {
            self.retry_coalesced(now);
        }
        self.connections.on_time(&mut self.io, now);
        self.process_pending(now);
    }

    /// Moves to another snapshot. Once this returns, nothing more is served under the old one: a
    /// query in flight whose tenant, gates or pool changed is decided again, as a new one would be.
    pub fn install(&mut self, next: Arc<Snapshot>, now: Time) {
        self.process_pending(now);
        let last = self.snapshot.clone();
        let affected = self
            .in_flight
            .iter()
            .filter(|(_, query)| is_affected(query, &last, &next));
        let affected: Vec<QueryId> = affected.map(|(id, _)| id).collect();
        let mut removed = Vec::with_capacity(affected.len());
        for id in affected {
            let query = self.remove(id);
            self.abandon_fetch(&query.context(), query.cache_role(), now);
            removed.push(query);
        }

        self.snapshot = Rc::new(next.clone());
        self.policies.install(&next);
        self.in_flight.install(&last, &next);
        let backend_ids = self.connections.install(&next, &mut self.io, now);
        self.balancer.resize(next.pools.span());
        for pool in next.pools.iter() {
            if !last.pools.agrees(&next.pools, pool.slot) {
                let ids = pool
                    .backends
                    .iter()
                    .map(|it| backend_ids[&it.backend.serial]);
                self.balancer.set_backends(pool.slot, ids.collect());
            }
        }

        for mut query in removed {
            match query.take_reply_to() {
                ReplyTo::Client(target) => {
                    let old = query.context();
                    let context = QueryContext::new(old.query, old.client, old.started);
                    self.admit(context, target, RateLimits::Skip, now);
                }
                ReplyTo::Request(pending) => {
                    let PendingRequest {
                        target,
                        request,
                        started,
                    } = *pending;
                    let context =
                        QueryContext::new(request.client_query(), query.client(), started);
                    self.admit(context, target, RateLimits::Skip, now);
                }
                ReplyTo::Probe(target) => {
                    self.io.reply(target, None);
                }
                ReplyTo::Cache => {}
            }
        }
        self.process_pending(now);
    }

    fn admit(
        &mut self,
        mut context: QueryContext<'_>,
        target: I::ReplyTarget,
        rate_limits: RateLimits,
        now: Time,
    ) {
        let pipeline = Pipeline::new(&self.snapshot, context.query, context.client, now);
        match pipeline.decide(&mut self.policies, rate_limits, &mut context.matched) {
            Decision::Forward(pool) => {
                context.pool = Some(pool);
                self.ask_pool(&context, ReplyTo::Client(target), now);
            }
            Decision::Respond(local) if local.reason == Reason::Transfer => {
                self.begin_zone_exchange(&context, target, now);
            }
            Decision::Respond(local) if !self.may_end_in_alias(&context, &local) => {
                self.respond_locally(&context, ReplyTo::Client(target), local, now);
            }
            decision => {
                let pending = PendingRequest::new(&context, target);
                self.advance(pending, context.client, now, |request, env| {
                    request.on_decision(env, decision)
                });
            }
        }
    }

    fn may_end_in_alias(&self, context: &QueryContext<'_>, local: &LocalResponse) -> bool {
        let (Some(message), Some(tenant)) = (&local.message, context.matched.tenant) else {
            return false;
        };
        let tenant = &self.snapshot.tenants[tenant];
        local.reason == Reason::PolicyAnswer
            && may_need_follow_up(
                tenant,
                &context.matched,
                &context.query,
                message,
                local.rcode,
            )
    }
}

/// Whether the move from `last` to `next` could change what this query's client gets.
fn is_affected<T>(query: &InFlightQuery<T>, last: &Snapshot, next: &Snapshot) -> bool {
    let has_changed = |pool| !last.pools.agrees(&next.pools, pool);
    let has_earlier_step_changed = match query.reply_to() {
        ReplyTo::Request(pending) => pending.pools().any(has_changed),
        _ => false,
    };
    let tenant = query.tenant();
    has_earlier_step_changed
        || has_changed(query.pool())
        || !last.tenants.agrees(&next.tenants, tenant)
        || last.gates.get(&tenant) != next.gates.get(&tenant)
        || last.tenant_option_codes != next.tenant_option_codes
}

//! The steps of a query that needs a backend: it is sent, and sent again if no reply comes.
//!
//! Moving a query from a backend that failed to one that is answering is free: it is the load that
//! failover would bring anyway. Every other retry draws on the pool's budget, so that retries
//! cannot swamp a sick pool. Each tenant also has a small budget that no other can spend.

use super::Engine;
use super::balancer::Selection;
use super::connections::{BackendId, Encode, FailedSend, GroupKey, Isolation, Lost};
use super::in_flight::{CacheRole, InFlight, InFlightQuery, Timeout};
use super::io::{ConnectionId, Io};
use super::loop_guard::LoopCheck;
use super::query::{QueryContext, QueryId, ReplyTo};
use crate::outcome::Reason;
use crate::pipeline::LocalResponse;
use crate::policy::Policies;
use crate::rules::BackendTransport;
use crate::snapshot::Snapshot;
use crate::stats::Retry;
use crate::time::Time;
use crate::upstream::{fits_a_datagram, outbound, write_datagram_header};
use crate::wire::write_frame_with;

/// Whether a retry draws on the pool's budget.
#[derive(Clone, Copy, Eq, PartialEq)]
enum RetryCost {
    Free,
    Budgeted,
}

pub(super) struct Encoder<'a, T> {
    pub in_flight: &'a InFlight<T>,
    pub snapshot: &'a Snapshot,
}

impl<T> Encode for Encoder<'_, T> {
    #[inline]
    fn write_frame(&self, query: QueryId, id: u16, is_datagram: bool, out: &mut Vec<u8>) {
        let query = &self.in_flight[query];
        write_frame_with(out, |out| {
            if is_datagram {
                let identity = self.snapshot.pools[query.pool()].config.identity;
                write_datagram_header(identity, query.client(), out);
            }
            query.outbound(self.snapshot).write(out, id);
        });
    }
}

impl<I: Io, P: Policies> Engine<I, P> {
    /// The connection failed, or the backend closed it.
    pub fn on_closed(&mut self, connection: ConnectionId, now: Time) {
        let Some(lost) = self.connections.on_closed(connection, &mut self.io, now) else {
            return;
        };
        for &id in &lost.queries {
            // Ending one may start a follow-up, to which another has to give way.
            let Some(query) = self.in_flight.get(id) else {
                continue;
            };
            if !query.is_probe() {
                let backend = self.connections.backend(lost.backend);
                backend.stats().count_unanswered();
            }
            if lost.was_reached {
                self.retry_after_close(id, lost.backend, now);
            } else {
                self.retry_unreachable(id, &lost);
            }
        }
    }

    /// Answers a query whose tenant and pool are known, from the cache or from a backend.
    #[inline]
    pub(super) fn ask_pool(
        &mut self,
        context: &QueryContext<'_>,
        reply_to: ReplyTo<I::ReplyTarget>,
        now: Time,
    ) {
        let QueryContext { query, client, .. } = *context;
        let pool = &self.snapshot.pools[context.pool.expect("its pool was chosen")];
        if query.layout.signed && outbound(&self.snapshot, pool, query, client).needs_edit() {
            self.respond_locally(context, reply_to, Reason::Signed.into(), now);
        } else if pool.config.cache && !reply_to.skips_cache() {
            self.try_cache(context, reply_to, None, now);
        } else {
            self.forward(context, reply_to, CacheRole::Bypass, now);
        }
    }

    /// Sends a query to a backend of its pool.
    #[inline]
    pub(super) fn forward(
        &mut self,
        context: &QueryContext<'_>,
        reply_to: ReplyTo<I::ReplyTarget>,
        cache_role: CacheRole,
        now: Time,
    ) {
        let loop_check = self.check_for_loop(context, &reply_to);
        if let LoopCheck::Stop = loop_check {
            self.abandon_fetch(context, cache_role, now);
            return self.respond_locally(context, reply_to, Reason::ForwardingLoop.into(), now);
        }
        if let Some(id) = self.start(context, reply_to, cache_role, now) {
            if let LoopCheck::Count(key) = loop_check {
                self.loop_guard.count(key, id, &self.in_flight);
            }
            self.balancer.earn_retry(self.in_flight[id].pool());
            self.dispatch(id, Isolation::Pipelined, now);
        }
    }

    /// Puts a query in flight, or ends it if there is no room for it.
    #[inline]
    pub(super) fn start(
        &mut self,
        context: &QueryContext<'_>,
        reply_to: ReplyTo<I::ReplyTarget>,
        cache_role: CacheRole,
        now: Time,
    ) -> Option<QueryId> {
        let tenant = &self.snapshot.tenants[context.matched.tenant.expect("its tenant was found")];
        // One tenant's flood must not make a pool look unverified.
        if !self.in_flight.has_room(tenant)
            && !matches!(reply_to, ReplyTo::Probe(_))
            && !self.make_room(context)
        {
            self.abandon_fetch(context, cache_role, now);
            self.respond_locally(context, reply_to, Reason::InFlightLimit.into(), now);
            return None;
        }
        let pool = &self.snapshot.pools[context.pool.expect("its pool was chosen")];
        let mut deadline = context.started + pool.timeout();
        if let ReplyTo::Request(pending) = &reply_to {
            deadline = deadline.min(pending.deadline(&self.snapshot));
        }
        let query = InFlightQuery::new(context, reply_to, cache_role, deadline);
        let id = self.in_flight.insert(query, now);
        self.connections.add_query(id);
        Some(id)
    }

    /// Takes the place of a larger holder's query, if there is one.
    #[cold]
    fn make_room(&mut self, context: &QueryContext<'_>) -> bool {
        let tenant = &self.snapshot.tenants[context.matched.tenant.expect("its tenant was found")];
        let pool = context.pool.expect("its pool was chosen");
        let Some(id) = self.in_flight.gives_way_to(tenant, pool) else {
            return false;
        };
        let query = self.remove(id);
        self.evicted.push(query);
        true
    }

    #[cold]
    pub(super) fn end_evicted(&mut self, mut query: InFlightQuery<I::ReplyTarget>, now: Time) {
        let reply_to = query.take_reply_to();
        self.abandon_fetch(&query.context(), query.cache_role(), now);
        self.respond_locally(
            &query.context(),
            reply_to,
            Reason::InFlightLimit.into(),
            now,
        );
    }

    /// Takes a query out of flight. Replies that still come for it are discarded.
    #[inline]
    pub(super) fn remove(&mut self, id: QueryId) -> InFlightQuery<I::ReplyTarget> {
        self.connections.remove_query(id, &mut self.io);
        self.in_flight.remove(id)
    }

    /// Finds a query a backend and a connection, or fails it if no backend is left.
    pub(super) fn dispatch(&mut self, id: QueryId, isolation: Isolation, now: Time) {
        let Some(backend) = self.pick(id, None, now) else {
            if !self.connections.sends(id).is_outstanding() {
                self.fail(id, Reason::NoBackend, now);
            }
            return;
        };
        // A pool that is all down is still tried, but its clients are not kept waiting for long.
        if self.connections.backend(backend).is_surely_dead(now) {
            self.limit_wait(id, now);
        }
        self.send(id, backend, isolation, now);
    }

    pub(super) fn handle_timeouts(&mut self, now: Time) {
        for id in self.in_flight.due(now) {
            let Some(timeout) = self.in_flight.take_timeout(id, now) else {
                continue;
            };
            let is_coalesced = self.in_flight[id].cache_role() == CacheRole::Coalesced;
            match timeout {
                Timeout::Deadline => {
                    let reason = if is_coalesced || self.connections.sends(id).was_sent() {
                        Reason::Timeout
                    } else {
                        Reason::NoBackend
                    };
                    self.mark_silent(id, now);
                    self.fail(id, reason, now);
                }
                Timeout::Stale => self.serve_stale(id, now),
                Timeout::HeadOfLine | Timeout::Hedge if is_coalesced => {}
                // An error is tried on another backend only once.
                Timeout::HeadOfLine | Timeout::Hedge
                    if self.in_flight[id].held_error().is_some() => {}
                Timeout::HeadOfLine => self.retry_head_of_line(id, now),
                Timeout::Hedge => self.hedge(id, now),
            }
        }
        self.in_flight.end_timeouts(now);
    }

    #[inline]
    pub(super) fn pick(
        &mut self,
        id: QueryId,
        avoid: Option<BackendId>,
        now: Time,
    ) -> Option<BackendId> {
        let query = &self.in_flight[id];
        if let Some(only) = self.balancer.only_backend(query.pool()) {
            return (!query.excluded().contains(0)).then_some(only);
        }
        let selection = Selection {
            pool: &self.snapshot.pools[query.pool()],
            name: query.message().name(),
            tenant: self.snapshot.tenants[query.tenant()].serial,
            excluded: query.excluded(),
            may_be_trial: !query.is_probe() && !self.connections.sends(id).was_sent(),
            avoid,
        };
        self.balancer.pick(&selection, &self.connections, now)
    }

    pub(super) fn send(
        &mut self,
        id: QueryId,
        backend: BackendId,
        isolation: Isolation,
        now: Time,
    ) {
        let query = &self.in_flight[id];
        let pool = &self.snapshot.pools[query.pool()].config;
        let transport = match pool.transport {
            BackendTransport::Udp
                if query.needs_stream() || !fits_a_datagram(pool.identity, &query.message()) =>
            {
                BackendTransport::Tcp
            }
            own => own,
        };
        let tenant = &self.snapshot.tenants[query.tenant()];
        let mut key = GroupKey::new(backend, pool, transport, tenant, query.client());
        if isolation != Isolation::Pipelined || query.is_kept_apart() {
            key.set_owner(tenant);
        }
        let is_probe = query.is_probe();
        let encoder = Encoder {
            in_flight: &self.in_flight,
            snapshot: &self.snapshot,
        };
        self.connections
            .submit(id, key, isolation, &mut self.io, &encoder, now);
        if is_probe {
            self.connections.hurry(id);
        }
    }

    /// Ends a query that no backend answered. An error that one gave counts before `reason`.
    pub(super) fn fail(&mut self, id: QueryId, reason: Reason, now: Time) {
        if let Some(error) = self.in_flight[id].take_held_error() {
            return self.end_with_reply(id, error, 0, now);
        }
        let last = self.connections.last_backend(id);
        let failure = LocalResponse {
            backend: last.map(|(backend, _)| self.connections.backend(backend).serial()),
            ..reason.into()
        };
        let mut query = self.remove(id);
        let reply_to = query.take_reply_to();
        let context = query.context();
        let role = query.cache_role();
        // A follow-up that its chain left little time says nothing about the pool.
        if let ReplyTo::Request(pending) = &reply_to
            && now >= pending.deadline(&self.snapshot)
            && now - context.started < self.snapshot.pools[query.pool()].timeout() / 2
        {
            self.abandon_fetch(&context, role, now);
        }
        match self.fail_fetch(&context, role, reason, now) {
            Some((hit, cached)) => self.relay(&context, reply_to, cached, hit.reason(), now),
            None => self.respond_locally(&context, reply_to, failure, now),
        }
    }

    fn retry_unreachable(&mut self, id: QueryId, lost: &Lost) {
        let query = &mut self.in_flight[id];
        query.exclude(self.balancer.positions_of(query.pool(), lost.backend));
        if self.connections.sends(id).is_stranded() {
            self.stats.count_retry(Retry::Unreachable);
            self.connections.displace(id, lost.isolation);
        }
    }

    /// Any query of a closed connection may be what closed it. Their second send is apart from
    /// fresh queries, and their last is alone, where only the guilty one can fail.
    fn retry_after_close(&mut self, id: QueryId, closed_by: BackendId, now: Time) {
        let sends = self.connections.sends(id);
        if !sends.is_stranded() {
            return;
        }
        let isolation = match sends.left() {
            0 => return self.fail(id, Reason::NoBackend, now),
            1 => Isolation::Dedicated,
            _ => Isolation::RetryOnly,
        };
        if let Some(backend) = self.pick(id, Some(closed_by), now)
            && self.may_retry(
                id,
                backend,
                Retry::Closed,
                self.failover_cost(id, backend, now),
                now,
            )
        {
            self.send(id, backend, isolation, now);
        } else {
            self.fail(id, Reason::NoBackend, now);
        }
    }

    fn retry_head_of_line(&mut self, id: QueryId, now: Time) {
        if let Some(backend) = self.connections.blocked_head_of_line(id)
            && self.connections.backend(backend).is_answering(now)
            && self.may_retry(id, backend, Retry::Queued, RetryCost::Budgeted, now)
        {
            self.send(id, backend, Isolation::Dedicated, now);
        }
    }

    fn hedge(&mut self, id: QueryId, now: Time) {
        let is_connection_silent = self.mark_silent(id, now);
        let sends = self.connections.sends(id);
        if sends.left() == 0 {
            return;
        }
        let is_outstanding = sends.is_outstanding();
        let (last_backend, last_isolation) = self.connections.last_backend(id).unzip();
        let Some(backend) = self.pick(id, last_backend, now) else {
            return;
        };
        // Another socket to the same backend is no better than a silent one.
        let is_way_out = is_connection_silent
            && (Some(backend) != last_backend || !self.connections.was_last_a_datagram(id));
        let cost = if !is_outstanding {
            // It still waits for a connection, and gains nothing by joining the same queue again.
            if Some(backend) == last_backend {
                return;
            }
            RetryCost::Free
        } else if is_way_out || last_backend.is_some_and(|last| self.is_set_aside(id, last)) {
            self.failover_cost(id, backend, now)
        } else {
            RetryCost::Budgeted
        };
        // A query that may be making backends close stays away from fresh ones.
        let isolation = match last_isolation {
            Some(Isolation::RetryOnly) => Isolation::Dedicated,
            _ => Isolation::Pipelined,
        };
        if self.may_retry(id, backend, Retry::Silent, cost, now) {
            self.send(id, backend, isolation, now);
        }
    }

    fn mark_silent(&mut self, id: QueryId, now: Time) -> bool {
        let query = &self.in_flight[id];
        let timeout = self.snapshot.pools[query.pool()].timeout();
        let failed = if query.is_probe() {
            FailedSend::Probe
        } else {
            FailedSend::Query
        };
        self.connections.mark_silent(id, failed, timeout, now)
    }

    /// For a query that goes to a backend which will probably not answer.
    pub(super) fn limit_wait(&mut self, id: QueryId, now: Time) {
        let timeout = self.snapshot.pools[self.in_flight[id].pool()].timeout();
        self.in_flight.shorten_deadline(id, now + timeout / 4, now);
    }

    /// Whether `backend` is answering, and is not set aside for this query's tenant.
    pub(super) fn is_trusted(&self, id: QueryId, backend: BackendId, now: Time) -> bool {
        self.connections.backend(backend).is_answering(now) && !self.is_set_aside(id, backend)
    }

    fn is_set_aside(&self, id: QueryId, backend: BackendId) -> bool {
        let query = &self.in_flight[id];
        let tenant = self.snapshot.tenants[query.tenant()].serial;
        self.balancer
            .is_set_aside(&self.snapshot.pools[query.pool()], tenant, backend)
    }

    /// What it costs to move a query to `backend` from one that failed.
    fn failover_cost(&self, id: QueryId, backend: BackendId, now: Time) -> RetryCost {
        if self.is_trusted(id, backend, now) {
            RetryCost::Free
        } else {
            RetryCost::Budgeted
        }
    }

    fn may_retry(
        &mut self,
        id: QueryId,
        to: BackendId,
        why: Retry,
        cost: RetryCost,
        now: Time,
    ) -> bool {
        let is_allowed = cost == RetryCost::Free
            || self.in_flight[id].is_probe()
            || self.take_retry(id, to, now);
        self.stats
            .count_retry(if is_allowed { why } else { Retry::OverBudget });
        is_allowed
    }

    /// When the pool's budget is spent and the backend is well, some tenant's names are to blame.
    /// The others then live on their own budgets.
    fn take_retry(&mut self, id: QueryId, to: BackendId, now: Time) -> bool {
        let has_common = self.balancer.take_retry(self.in_flight[id].pool(), now);
        let usage = self.in_flight.usage_of(id);
        let has_own = usage.take_retry(now);
        if has_common || !self.connections.backend(to).seems_well(now) {
            return has_common;
        }
        if !has_own {
            usage.keep_apart(now);
        }
        has_own
    }
}

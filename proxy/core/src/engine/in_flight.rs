//! The queries that wait for a backend, how many each tenant has, and when each is next due.

use std::time::Duration;

use slotmap::{Key, SlotMap};
use smallvec::SmallVec;

use super::connections::BackendId;
use super::query::{QueryContext, QueryId, ReplyTo};
use super::timeouts::Timeouts;
use super::usage::{PoolUsage, Usage};
use crate::cache::FetchLock;
use crate::client::{Client, Transport};
use crate::ids::{PoolSlot, TenantSlot};
use crate::outliers::BackendSet;
use crate::pipeline::MatchResult;
use crate::snapshot::{CompiledTenant, Snapshot};
use crate::time::Time;
use crate::upstream;
use crate::wire::{Layout, MessageRef, Outbound, Response};

/// The most queries that one worker holds for all tenants together.
pub const MAX_IN_FLIGHT: usize = 65_536;
/// RFC 8767 §5.
const STALE_AFTER: Duration = Duration::from_millis(1800);

/// What a query in flight has to do with the cache.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum CacheRole {
    /// Nothing: its reply is not offered to the cache.
    Bypass,
    /// It fetches for the cache, and must release this lock however it ends.
    Fetch(FetchLock),
    /// It waits for another query's fetch, and is sent nowhere itself.
    Coalesced,
}

/// What happens to a query when its time comes. Of two that are due together, the earlier here
/// wins.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Timeout {
    Deadline,
    /// If it is stuck behind another query on a backend that answers in order, it gets a connection
    /// of its own.
    HeadOfLine,
    /// It is sent again, elsewhere if possible. The first reply to any send counts.
    Hedge,
    /// Its client gets a stale answer, if the cache has one.
    Stale,
}

/// SERVFAIL or REFUSED, which the client gets unless another backend answers.
pub(super) struct HeldError {
    pub response: Response,
    pub backend: BackendId,
}

pub(super) struct InFlightQuery<T> {
    reply_to: ReplyTo<T>,
    client: Client,
    bytes: SmallVec<[u8; 96]>,
    layout: Layout,
    matched: MatchResult,
    tenant: TenantSlot,
    pool: PoolSlot,
    cache_role: CacheRole,
    started: Time,
    deadline: Time,
    next_timeout: Timeout,
    due: Time,
    /// Whether [`Timeouts`] has it sorted by `due`.
    is_sorted: bool,
    /// Its neighbours among its tenant's queries to its pool. Null at either end.
    older: QueryId,
    newer: QueryId,
    is_kept_apart: bool,
    excluded: BackendSet,
    held_error: Option<Box<HeldError>>,
    needs_stream: bool,
    omits_opt: bool,
}

impl<T> InFlightQuery<T> {
    /// `context` must have its tenant and pool.
    #[inline]
    pub fn new(
        context: &QueryContext<'_>,
        reply_to: ReplyTo<T>,
        cache_role: CacheRole,
        deadline: Time,
    ) -> Self {
        Self {
            reply_to,
            client: *context.client,
            bytes: SmallVec::from_slice(context.query.bytes),
            layout: context.query.layout,
            matched: context.matched,
            tenant: context.matched.tenant.expect("its tenant was found"),
            pool: context.pool.expect("its pool was chosen"),
            cache_role,
            started: context.started,
            deadline,
            next_timeout: Timeout::Deadline,
            due: Time::NEVER,
            is_sorted: false,
            older: QueryId::null(),
            newer: QueryId::null(),
            is_kept_apart: false,
            excluded: BackendSet::default(),
            held_error: None,
            omits_opt: false,
            // A signed query keeps its own EDNS size, so its reply may be any size.
            needs_stream: context.client.transport != Transport::Udp || context.query.layout.signed,
        }
    }

    pub fn message(&self) -> MessageRef<'_> {
        MessageRef {
            bytes: &self.bytes,
            layout: self.layout,
        }
    }

    pub fn context(&self) -> QueryContext<'_> {
        QueryContext {
            query: self.message(),
            client: &self.client,
            started: self.started,
            matched: self.matched,
            pool: Some(self.pool),
        }
    }

    /// The edits that its pool makes to it.
    pub fn outbound<'a>(&'a self, snapshot: &'a Snapshot) -> Outbound<'a> {
        let pool = &snapshot.pools[self.pool];
        Outbound {
            omits_opt: self.omits_opt,
            ..upstream::outbound(snapshot, pool, self.message(), &self.client)
        }
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    pub fn tenant(&self) -> TenantSlot {
        self.tenant
    }

    pub fn pool(&self) -> PoolSlot {
        self.pool
    }

    pub fn cache_role(&self) -> CacheRole {
        self.cache_role
    }

    fn time_allowed(&self) -> Duration {
        self.deadline - self.started
    }

    pub fn reply_to(&self) -> &ReplyTo<T> {
        &self.reply_to
    }

    pub fn is_probe(&self) -> bool {
        matches!(self.reply_to, ReplyTo::Probe(_))
    }

    /// Whether it must stay off the connections that tenants share.
    pub fn is_kept_apart(&self) -> bool {
        self.is_kept_apart
    }

    /// The backends of its pool that it has failed to reach, or that gave it an error.
    pub fn excluded(&self) -> BackendSet {
        self.excluded
    }

    pub fn exclude(&mut self, backends: BackendSet) {
        self.excluded = self.excluded.union(backends);
    }

    pub fn held_error(&self) -> Option<&HeldError> {
        self.held_error.as_deref()
    }

    pub fn hold_error(&mut self, error: HeldError) {
        self.held_error = Some(Box::new(error));
    }

    pub fn take_held_error(&mut self) -> Option<Response> {
        self.held_error.take().map(|held| held.response)
    }

    /// From now on it is sent without EDNS.
    pub fn omit_opt(&mut self) {
        self.omits_opt = true;
    }

    /// Whether it must go over TCP even to a UDP pool.
    pub fn needs_stream(&self) -> bool {
        self.needs_stream
    }

    pub fn require_stream(&mut self) {
        self.needs_stream = true;
    }

    /// From now on only the cache wants its answer.
    pub fn take_reply_to(&mut self) -> ReplyTo<T> {
        std::mem::replace(&mut self.reply_to, ReplyTo::Cache)
    }

    /// Picks the first of its timeouts that is later than `after`.
    fn schedule(&mut self, after: Time) {
        let percent = self.time_allowed().as_nanos() as u64 / 100;
        let at_percent = |share| self.started + Duration::from_nanos(percent * share);
        let stale_at = match self.cache_role {
            CacheRole::Bypass => Time::NEVER,
            _ => self.started + STALE_AFTER,
        };
        let mut next = (self.deadline, Timeout::Deadline);
        for timeout in [
            (at_percent(25), Timeout::HeadOfLine),
            (at_percent(45), Timeout::Hedge),
            (at_percent(72), Timeout::Hedge),
            (stale_at, Timeout::Stale),
        ] {
            if timeout.0 > after && timeout.0 < next.0 {
                next = timeout;
            }
        }
        (self.due, self.next_timeout) = next;
    }
}

/// Every query here has a tenant and a pool in the installed snapshot: a swap first removes those
/// whose tenant or pool it changes.
pub(super) struct InFlight<T> {
    queries: SlotMap<QueryId, InFlightQuery<T>>,
    usage: Usage,
    timeouts: Timeouts,
}

impl<T> InFlight<T> {
    pub fn new() -> Self {
        Self {
            queries: SlotMap::default(),
            usage: Usage::default(),
            timeouts: Timeouts::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.queries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.queries.is_empty() && self.usage.is_empty() && self.timeouts.is_empty()
    }

    pub fn get(&self, id: QueryId) -> Option<&InFlightQuery<T>> {
        self.queries.get(id)
    }

    pub fn iter(&self) -> impl Iterator<Item = (QueryId, &InFlightQuery<T>)> {
        self.queries.iter()
    }

    pub fn install(&mut self, last: &Snapshot, next: &Snapshot) {
        self.usage.install(last, next);
    }

    /// Its tenant's use of its pool.
    pub fn usage_of(&mut self, id: QueryId) -> &mut PoolUsage {
        let query = &self.queries[id];
        self.usage.of(query.tenant, query.pool)
    }

    #[inline]
    pub fn has_room(&self, tenant: &CompiledTenant) -> bool {
        self.usage.in_flight(tenant.slot) < tenant.limits.in_flight.0
            && self.queries.len() < MAX_IN_FLIGHT
    }

    /// For a query that finds no room: the oldest query of the largest holder, unless that is the
    /// one who asks. At its own limit, a tenant's pools are the holders.
    pub fn gives_way_to(&mut self, tenant: &CompiledTenant, pool: PoolSlot) -> Option<QueryId> {
        let held = self.usage.in_flight(tenant.slot);
        let held_for_pool = self.usage.of(tenant.slot, pool).in_flight();
        let mut largest = tenant.slot;
        if held < tenant.limits.in_flight.0 {
            let any = || Some(self.queries[self.timeouts.due_by(Time::NEVER).next()?].tenant);
            let other = self.usage.largest_tenant().or_else(any)?;
            if self.usage.in_flight(other) > held + 1 || held == 0 {
                largest = other;
            }
        }
        let usage = self.usage.largest_pool(largest)?;
        if largest == tenant.slot && usage.in_flight() <= held_for_pool + 1 {
            return None;
        }
        let mut id = usage.oldest;
        while self.queries.get(id)?.is_probe() {
            id = self.queries[id].newer;
        }
        Some(id)
    }

    #[inline]
    pub fn insert(&mut self, mut query: InFlightQuery<T>, now: Time) -> QueryId {
        query.schedule(now);
        let usage = self.usage.add_query(query.tenant, query.pool);
        query.is_kept_apart = usage.is_kept_apart(now);
        query.older = usage.newest;
        let due = query.due;
        let id = self.queries.insert(query);
        match self.queries.get_mut(usage.newest) {
            Some(older) => older.newer = id,
            None => usage.oldest = id,
        }
        usage.newest = id;
        if self.timeouts.note(id, due) {
            let noted = self.timeouts.take_older_half();
            self.sort(noted);
        }
        id
    }

    #[inline]
    pub fn remove(&mut self, id: QueryId) -> InFlightQuery<T> {
        let query = &self.queries[id];
        if query.is_sorted {
            self.timeouts.remove(id, query.due);
        }
        let usage = self.usage.remove_query(query.tenant, query.pool);
        let InFlightQuery { older, newer, .. } = *query;
        match self.queries.get_mut(older) {
            Some(query) => query.newer = newer,
            None => usage.oldest = newer,
        }
        match self.queries.get_mut(newer) {
            Some(query) => query.older = older,
            None => usage.newest = older,
        }
        self.queries.remove(id).expect("a query ends once")
    }

    /// Makes a query's deadline `deadline`, if that is sooner.
    pub fn shorten_deadline(&mut self, id: QueryId, deadline: Time, now: Time) {
        let query = &mut self.queries[id];
        query.deadline = query.deadline.min(deadline);
        self.reschedule(id, now);
    }

    pub fn next_timeout(&self) -> Time {
        self.timeouts.next()
    }

    /// The caller gives each to [`InFlight::take_timeout`], and then calls
    /// [`InFlight::end_timeouts`].
    pub fn due(&mut self, now: Time) -> Vec<QueryId> {
        let noted = self.timeouts.take_noted(now);
        self.sort(noted);
        self.timeouts.due_by(now).collect()
    }

    /// Says what is due for a query, and schedules what comes after. Gives nothing if it has ended.
    pub fn take_timeout(&mut self, id: QueryId, now: Time) -> Option<Timeout> {
        let query = self.queries.get(id)?;
        let timeout = if now >= query.deadline {
            Timeout::Deadline
        } else {
            query.next_timeout
        };
        self.reschedule(id, query.due);
        Some(timeout)
    }

    pub fn end_timeouts(&mut self, now: Time) {
        self.timeouts.advance(now);
    }

    fn reschedule(&mut self, id: QueryId, after: Time) {
        let query = &mut self.queries[id];
        self.timeouts.remove(id, query.due);
        query.schedule(after);
        query.is_sorted = true;
        self.timeouts.insert(id, query.due);
    }

    fn sort(&mut self, noted: Vec<QueryId>) {
        for id in noted {
            if let Some(query) = self.queries.get_mut(id) {
                query.is_sorted = true;
                self.timeouts.insert(id, query.due);
            }
        }
    }
}

impl<T> std::ops::Index<QueryId> for InFlight<T> {
    type Output = InFlightQuery<T>;

    fn index(&self, id: QueryId) -> &InFlightQuery<T> {
        &self.queries[id]
    }
}

impl<T> std::ops::IndexMut<QueryId> for InFlight<T> {
    fn index_mut(&mut self, id: QueryId) -> &mut InFlightQuery<T> {
        &mut self.queries[id]
    }
}

//! The queries that wait for a backend, how many each tenant has, and when each is next due.

use std::time::Duration;

use slotmap::SlotMap;
use smallvec::SmallVec;

use super::connections::BackendId;
use super::query::{QueryContext, QueryId, ReplyTo};
use crate::cache::FetchLock;
use crate::client::{Client, Transport};
use crate::ids::{PoolSlot, Slot, TenantSlot};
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
/// Looking over all queries takes time, so it is done no more often than this.
const SCAN_INTERVAL: Duration = Duration::from_millis(4);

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
    /// By tenant slot.
    counts: Vec<u32>,
    /// No query is due before this, give or take [`SCAN_INTERVAL`].
    next_scan: Time,
}

impl<T> InFlight<T> {
    pub fn new() -> Self {
        Self {
            queries: SlotMap::default(),
            counts: Vec::new(),
            next_scan: Time::NEVER,
        }
    }

    pub fn len(&self) -> usize {
        self.queries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.queries.is_empty() && self.counts.iter().all(|count| *count == 0)
    }

    pub fn get(&self, id: QueryId) -> Option<&InFlightQuery<T>> {
        self.queries.get(id)
    }

    pub fn iter(&self) -> impl Iterator<Item = (QueryId, &InFlightQuery<T>)> {
        self.queries.iter()
    }

    pub fn install(&mut self, snapshot: &Snapshot) {
        self.counts.resize(snapshot.tenants.span(), 0);
    }

    pub fn has_room(&self, tenant: &CompiledTenant) -> bool {
        self.counts[tenant.slot.index()] < tenant.config.limits.in_flight.0
            && self.queries.len() < MAX_IN_FLIGHT
    }

    #[inline]
    pub fn insert(&mut self, mut query: InFlightQuery<T>, now: Time) -> QueryId {
        query.schedule(now);
        self.next_scan = self.next_scan.min(query.due);
        self.counts[query.tenant.index()] += 1;
        self.queries.insert(query)
    }

    #[inline]
    pub fn remove(&mut self, id: QueryId) -> InFlightQuery<T> {
        let query = self.queries.remove(id).expect("a query ends once");
        self.counts[query.tenant.index()] -= 1;
        query
    }

    /// Makes a query's deadline `deadline`, if that is sooner.
    pub fn shorten_deadline(&mut self, id: QueryId, deadline: Time, now: Time) {
        let query = &mut self.queries[id];
        query.deadline = query.deadline.min(deadline);
        query.schedule(now);
        self.next_scan = self.next_scan.min(query.due);
    }

    pub fn next_scan(&self) -> Time {
        self.next_scan
    }

    /// Starts a scan. One pass over all queries takes the place of a timer for each; while backends
    /// answer, it runs twice a second.
    pub fn due(&self, now: Time) -> Vec<QueryId> {
        let due = self.queries.iter().filter(|(_, query)| query.due <= now);
        due.map(|(id, _)| id).collect()
    }

    /// Says what is due for a query, and schedules what comes after. Gives nothing if it has ended.
    pub fn take_timeout(&mut self, id: QueryId, now: Time) -> Option<Timeout> {
        let query = self.queries.get_mut(id)?;
        let timeout = query.next_timeout;
        query.schedule(query.due);
        Some(if now >= query.deadline {
            Timeout::Deadline
        } else {
            timeout
        })
    }

    pub fn end_scan(&mut self, now: Time) {
        let next = self.queries.values().map(|query| query.due).min();
        self.next_scan = next.map_or(Time::NEVER, |next| next.max(now + SCAN_INTERVAL));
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

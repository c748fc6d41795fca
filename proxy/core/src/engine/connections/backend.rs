//! One worker's view of a backend: how it has been answering, and which connections the worker
//! holds.

use std::sync::Arc;
use std::time::Duration;

use super::WorkerIndex;
use crate::engine::io::ConnectionId;
use crate::ids::{BackendSerial, TenantSerial};
use crate::limits::Bucket;
use crate::shares::Holdings;
use crate::snapshot::{Backend, CompiledBackend, Liveness};
use crate::stats::BackendStats;
use crate::time::Time;

/// How long a failed query counts against a backend. This acts well before a health check would.
const FAILURE_MEMORY: Duration = Duration::from_secs(1);
/// A dead backend that has given no reply for this long is not waited for.
const SILENCE: Duration = Duration::from_secs(2);
/// How long a connection is kept once others wait for one.
pub(super) const TIME_SLICE: Duration = Duration::from_millis(50);
/// How long a worker opens no connection, after giving one up to another worker.
const YIELD_FOR: Duration = Duration::from_millis(12);
/// A backend that stalls holds up every connection at once, and another for each would add to its
/// load. So those that are opened only for speed come at this rate.
const EXTRA_PER_SECOND: u64 = 500;
const EXTRA_BURST: u64 = 64;

/// What a backend did not reply to. Some ignore only the name that a probe asks.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(in crate::engine) enum FailedSend {
    Probe,
    Query,
}

pub(in crate::engine) struct BackendState {
    backend: Arc<Backend>,
    stats: Arc<BackendStats>,
    /// For all workers together.
    max_connections: u32,
    worker: WorkerIndex,
    /// Oldest first. UDP sockets are no connections: they have no cap, and are not here.
    connections: Vec<ConnectionId>,
    /// How many of them each tenant has; `None` stands for those that tenants share.
    holdings: Holdings<Option<TenantSerial>>,
    /// Until then this worker opens no connection, to let another worker have one.
    yields_until: Time,
    /// With fewer connections than workers: since when this one has had one, or one after another.
    holding_since: Option<Time>,
    extra_connections: Bucket,
    outstanding: u32,
    replied_at: Time,
    /// Zero from a reply until the next failure.
    failed_until: Time,
    /// Since its last reply.
    has_failed_a_query: bool,
    reorders: bool,
}

impl BackendState {
    pub(super) fn new(compiled: &CompiledBackend, worker: WorkerIndex) -> Self {
        Self {
            backend: compiled.backend.clone(),
            stats: compiled.backend.new_stats(),
            max_connections: compiled.max_connections,
            worker,
            connections: Vec::new(),
            holdings: Holdings::default(),
            yields_until: Time::default(),
            holding_since: None,
            extra_connections: Bucket::default(),
            outstanding: 0,
            replied_at: Time::default(),
            failed_until: Time::default(),
            has_failed_a_query: false,
            reorders: false,
        }
    }

    pub fn serial(&self) -> BackendSerial {
        self.backend.serial
    }

    pub fn stats(&self) -> &BackendStats {
        &self.stats
    }

    pub fn liveness(&self) -> Liveness {
        self.backend.liveness()
    }

    /// The sends that some query still waits for.
    pub fn outstanding(&self) -> u32 {
        self.outstanding
    }

    pub fn has_just_failed(&self, now: Time) -> bool {
        now < self.failed_until
    }

    pub fn is_answering(&self, now: Time) -> bool {
        !self.liveness().is_down() && !self.has_just_failed(now)
    }

    /// Whether it passes its health checks, and has lately replied to anything at all.
    pub fn seems_well(&self, now: Time) -> bool {
        !self.liveness().is_down() && now - self.replied_at <= SILENCE
    }

    /// Whether health checks and real queries agree that it does not reply.
    pub fn is_surely_dead(&self, now: Time) -> bool {
        self.liveness() == Liveness::Dead && now - self.replied_at > SILENCE
    }

    /// Whether it fails its health checks, and has not replied since it failed a real query. Some
    /// servers ignore the health check, and answer all else.
    pub fn is_confirmed_down(&self) -> bool {
        self.has_failed_a_query && self.liveness().is_down()
    }

    pub fn shared(&self) -> &Arc<Backend> {
        &self.backend
    }

    /// It has answered out of order, so a slow query holds no other up.
    pub(super) fn reorders(&self) -> bool {
        self.reorders
    }

    pub(super) fn has_replied_since(&self, time: Time) -> bool {
        self.replied_at > time
    }

    pub(super) fn is_unused(&self) -> bool {
        self.connections.is_empty() && self.holdings.total() == 0 && self.outstanding == 0
    }

    pub(super) fn record_send(&mut self) {
        self.outstanding += 1;
    }

    pub(super) fn end_attempts(&mut self, count: u32) {
        self.outstanding -= count;
    }

    pub(super) fn record_reply(&mut self, now: Time) {
        self.replied_at = now;
        self.failed_until = Time::default();
        self.has_failed_a_query = false;
    }

    pub(super) fn record_reordering(&mut self) {
        self.reorders = true;
    }

    pub(super) fn record_failure(&mut self, failed: FailedSend, now: Time) {
        self.has_failed_a_query |= failed == FailedSend::Query;
        self.failed_until = now + FAILURE_MEMORY;
    }
}

/// The cap on connections. Each stream connection holds one claim on the shared [`Backend`], from
/// [`BackendState::try_claim`] until [`BackendState::remove_connection`].
impl BackendState {
    pub(super) fn set_max_connections(&mut self, max_connections: u32) {
        self.max_connections = max_connections;
    }

    /// Oldest first.
    pub(super) fn connections(&self) -> &[ConnectionId] {
        &self.connections
    }

    pub(super) fn holdings(&self) -> &Holdings<Option<TenantSerial>> {
        &self.holdings
    }

    /// This worker's equal part of the cap, but at least one.
    pub(super) fn worker_limit(&self) -> usize {
        let WorkerIndex { index, workers } = self.worker;
        let remainder = u32::from(index < self.max_connections % workers);
        (self.max_connections / workers + remainder).max(1) as usize
    }

    pub(super) fn is_at_limit(&self) -> bool {
        self.connections.len() >= self.worker_limit()
    }

    /// Whether the cap is below the number of workers, which must then pass connections around.
    pub(super) fn is_contended(&self) -> bool {
        self.max_connections < self.worker.workers
    }

    /// Claims a connection that nobody holds. The caller must then open one.
    pub(super) fn try_claim(&mut self, now: Time) -> bool {
        if self.is_at_limit() || self.is_yielding(now) {
            return false;
        }
        let is_claimed = self.backend.claim_connection(self.max_connections);
        if !self.is_contended() {
            self.holding_since = None;
        } else if is_claimed {
            self.holding_since.get_or_insert(now);
        } else {
            self.holding_since = None;
            self.backend.ask_for_connection();
        }
        is_claimed
    }

    /// Whether `tenant` may open a connection that only shortens a queue. The largest holder leaves
    /// half of the burst to the others.
    pub(super) fn allow_extra(&mut self, tenant: Option<TenantSerial>, now: Time) -> bool {
        let burst = if self.holdings.is_largest(tenant) {
            EXTRA_BURST / 2
        } else {
            EXTRA_BURST
        };
        self.extra_connections.take(now, EXTRA_PER_SECOND, burst)
    }

    pub(super) fn add_connection(&mut self, id: ConnectionId, tenant: Option<TenantSerial>) {
        self.connections.push(id);
        self.holdings.add(tenant, 1);
    }

    pub(super) fn remove_connection(&mut self, id: ConnectionId, tenant: Option<TenantSerial>) {
        self.connections.retain(|known| *known != id);
        self.backend.release_connection();
        self.holdings.remove(tenant, 1);
    }

    /// Whether this worker must give up the contended connection that it holds.
    pub(super) fn must_yield_connection(&mut self, now: Time) -> bool {
        // After the cap was lowered, a connection may be held that was not claimed as contended.
        self.holding_since.get_or_insert(now);
        let must_yield = self.is_yielding(now);
        if must_yield {
            self.yields_until = now + YIELD_FOR;
        }
        must_yield
    }

    /// Whether this worker stands back, because it has had its time slice and another has asked.
    fn is_yielding(&mut self, now: Time) -> bool {
        let is_slice_over = self
            .holding_since
            .is_some_and(|since| now - since >= TIME_SLICE);
        if is_slice_over && self.backend.take_request() {
            self.holding_since = None;
            self.yields_until = now + YIELD_FOR;
        }
        now < self.yields_until
    }
}

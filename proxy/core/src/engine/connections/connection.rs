//! One connection to a backend.

use std::time::Duration;

use rand::Rng;

use super::message_ids::{Attempt, IdPolicy, MessageIds};
use super::{BackendId, GroupId, Isolation};
use crate::engine::query::QueryId;
use crate::time::Time;
use crate::wire::Deframer;

/// IDs that one connection may have reserved.
const MAX_RESERVED: usize = 4096;
/// A connection whose replies take this long may be answering one query at a time.
const SLOW: Duration = Duration::from_millis(20);
/// A slow server that answers out of order still works on at least this many queries of one
/// connection at once.
const CONCURRENT_QUERIES: u32 = 8;

pub(super) struct Connection {
    group: GroupId,
    backend: BackendId,
    /// That of the first query that found it idle.
    isolation: Isolation,
    output: Vec<u8>,
    input: Deframer,
    ids: MessageIds,
    /// The sends that some query still waits for.
    outstanding: u32,
    replies: u32,
    /// The highest sequence number that has been answered.
    latest_answered: u32,
    opened_at: Time,
    replied_at: Time,
    /// Its last reply, or when it last stopped being idle.
    active_at: Time,
    was_slow: bool,
    is_connected: bool,
    /// It takes no more queries, and closes once those it has are done.
    is_draining: bool,
    /// It has left a query without a reply for a long time, and answered no other meanwhile.
    is_stalled: bool,
}

impl Connection {
    pub fn new(group: GroupId, backend: BackendId, ids: IdPolicy, now: Time) -> Self {
        Self {
            group,
            backend,
            isolation: Isolation::Pipelined,
            output: Vec::new(),
            input: Deframer::default(),
            ids: MessageIds::new(ids),
            outstanding: 0,
            replies: 0,
            latest_answered: 0,
            opened_at: now,
            replied_at: Time::default(),
            active_at: now,
            was_slow: false,
            is_connected: false,
            is_draining: false,
            is_stalled: false,
        }
    }

    pub fn group(&self) -> GroupId {
        self.group
    }

    pub fn backend(&self) -> BackendId {
        self.backend
    }

    pub fn isolation(&self) -> Isolation {
        self.isolation
    }

    pub fn is_datagram(&self) -> bool {
        self.ids.policy() == IdPolicy::Random
    }

    pub fn outstanding(&self) -> u32 {
        self.outstanding
    }

    pub fn is_idle(&self) -> bool {
        self.outstanding == 0
    }

    pub fn replies(&self) -> u32 {
        self.replies
    }

    /// Until it has, the backend may have accepted it without ever meaning to serve it.
    pub fn has_replied(&self) -> bool {
        self.replies > 0
    }

    pub fn has_replied_since(&self, time: Time) -> bool {
        self.has_replied() && self.replied_at > time
    }

    pub fn age(&self, now: Time) -> Duration {
        now - self.opened_at
    }

    pub fn active_at(&self) -> Time {
        self.active_at
    }

    pub fn has_been_idle_for(&self, span: Duration, now: Time) -> bool {
        self.is_idle() && now - self.active_at >= span
    }

    pub fn is_connected(&self) -> bool {
        self.is_connected
    }

    pub fn is_draining(&self) -> bool {
        self.is_draining
    }

    pub fn is_stalled(&self) -> bool {
        self.is_stalled
    }

    /// Whether a query of this isolation may be sent on it.
    pub fn accepts(&self, isolation: Isolation) -> bool {
        let may_share = self.isolation == isolation && isolation != Isolation::Dedicated;
        !self.is_draining && self.ids.reserved() < MAX_RESERVED && (self.is_idle() || may_share)
    }

    /// Whether one more query would probably wait behind those that it has.
    pub fn is_blocked(&self, backend_reorders: bool, now: Time) -> bool {
        let concurrency = if backend_reorders {
            CONCURRENT_QUERIES
        } else {
            1
        };
        self.outstanding >= concurrency && (self.was_slow || now - self.active_at > SLOW)
    }

    pub fn mark_connected(&mut self) {
        self.is_connected = true;
    }

    pub fn start_draining(&mut self) {
        self.is_draining = true;
    }

    pub fn mark_stalled(&mut self) {
        self.is_stalled = true;
        self.is_draining = true;
    }

    /// Has `write` append the query's frame under a free ID. Gives the send's sequence number.
    #[inline]
    pub fn send(
        &mut self,
        query: QueryId,
        isolation: Isolation,
        random: &mut impl Rng,
        now: Time,
        write: impl FnOnce(u16, &mut Vec<u8>),
    ) -> u32 {
        let sequence = self.ids.sent();
        write(self.ids.reserve(query, random, now), &mut self.output);
        if self.is_idle() {
            self.isolation = isolation;
            self.active_at = now;
        }
        self.outstanding += 1;
        let abandoned = self.ids.reserved() - self.outstanding as usize;
        if self.ids.is_used_up() || abandoned >= MAX_RESERVED / 2 {
            self.start_draining();
        }
        sequence
    }

    pub fn attempt(&self, id: u16) -> Option<Attempt> {
        self.ids.get(id)
    }

    /// Whether a reply to `attempt` would come after the reply to a later one.
    pub fn is_out_of_order(&self, attempt: &Attempt) -> bool {
        !self.is_datagram() && attempt.sequence < self.latest_answered
    }

    #[inline]
    pub fn record_reply(&mut self, id: u16, attempt: &Attempt, now: Time) {
        self.ids.release(id);
        self.replied_at = now;
        self.active_at = now;
        self.is_stalled = false;
        self.was_slow = now - attempt.sent_at > SLOW;
        self.latest_answered = self.latest_answered.max(attempt.sequence);
        self.replies = self.replies.saturating_add(1);
    }

    /// A query no longer waits for one of its sends here, whether or not that was answered.
    pub fn end_attempt(&mut self) {
        self.outstanding -= 1;
    }

    pub fn output(&self) -> &[u8] {
        &self.output
    }

    pub fn consume_output(&mut self, count: usize) {
        self.output.drain(..count);
    }

    /// What has been read of a message that is not yet whole.
    pub fn input(&mut self) -> &mut Deframer {
        &mut self.input
    }

    /// The queries that may still wait for it, in the order of sending.
    pub fn into_unanswered(self) -> Vec<QueryId> {
        if self.is_idle() {
            return Vec::new();
        }
        self.ids.into_unanswered().collect()
    }
}

//! Cache misses that wait for an identical one, so that the backend is asked once.
//!
//! The fetch may be another worker's. So a waiting query is not woken: it looks in the cache again,
//! ever less often.

use std::time::Duration;

use super::query::QueryId;
use crate::cache::FetchLock;
use crate::time::Time;

/// A query looks again after an eighth of its wait so far, but no sooner than this.
const SHORTEST_WAIT: Duration = Duration::from_millis(1);

#[derive(Clone, Copy)]
pub(super) struct CoalescedMiss {
    /// It may have ended since, by its deadline or a swap.
    pub query: QueryId,
    /// Held by the fetch that it waits for.
    pub lock: FetchLock,
    look_at: Time,
}

impl CoalescedMiss {
    pub fn new(query: QueryId, lock: FetchLock, started: Time, now: Time) -> Self {
        let look_at = now + ((now - started) / 8).max(SHORTEST_WAIT);
        Self {
            query,
            lock,
            look_at,
        }
    }

    pub fn is_due(&self, now: Time) -> bool {
        now >= self.look_at
    }
}

pub(super) struct Coalescer {
    misses: Vec<CoalescedMiss>,
    next_look: Time,
}

impl Coalescer {
    pub fn new() -> Self {
        Self {
            misses: Vec::new(),
            next_look: Time::NEVER,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.misses.is_empty()
    }

    pub fn next_look(&self) -> Time {
        self.next_look
    }

    pub fn add(&mut self, miss: CoalescedMiss) {
        self.next_look = self.next_look.min(miss.look_at);
        self.misses.push(miss);
    }

    /// Oldest first. The caller adds again those that must go on waiting.
    pub fn take_all(&mut self) -> Vec<CoalescedMiss> {
        self.next_look = Time::NEVER;
        std::mem::take(&mut self.misses)
    }
}

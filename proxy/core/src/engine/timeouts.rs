//! When each query in flight is next due.
//!
//! Nearly every query ends long before its first timeout. So a new one is only noted, and is sorted
//! among the others if it is still there much later.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use super::query::QueryId;
use crate::time::Time;

/// With this many noted, the older half is sorted.
const MAX_NOTED: usize = 2048;
/// Timeouts that fall this close together are handled together.
const GRANULARITY: Duration = Duration::from_millis(4);

pub(super) struct Timeouts {
    /// Oldest first. Most have ended.
    noted: VecDeque<QueryId>,
    /// None of `noted` is due before this.
    noted_due: Time,
    sorted: BTreeSet<(Time, QueryId)>,
    /// No query is due before this, give or take [`GRANULARITY`].
    next: Time,
}

impl Timeouts {
    pub fn new() -> Self {
        Self {
            noted: VecDeque::new(),
            noted_due: Time::NEVER,
            sorted: BTreeSet::new(),
            next: Time::NEVER,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.sorted.is_empty()
    }

    pub fn next(&self) -> Time {
        self.next
    }

    /// Gives whether so many are noted that [`Timeouts::take_older_half`] is needed.
    #[inline]
    pub fn note(&mut self, id: QueryId, due: Time) -> bool {
        self.noted.push_back(id);
        self.noted_due = self.noted_due.min(due);
        self.next = self.next.min(due);
        self.noted.len() >= MAX_NOTED
    }

    /// The caller inserts those that are still in flight.
    pub fn take_older_half(&mut self) -> Vec<QueryId> {
        self.noted.drain(..MAX_NOTED / 2).collect()
    }

    /// All that are noted, if any of them may be due. The caller inserts those still in flight.
    pub fn take_noted(&mut self, now: Time) -> Vec<QueryId> {
        if now < self.noted_due {
            return Vec::new();
        }
        self.noted_due = Time::NEVER;
        self.noted.drain(..).collect()
    }

    pub fn insert(&mut self, id: QueryId, due: Time) {
        self.sorted.insert((due, id));
        self.next = self.next.min(due);
    }

    pub fn remove(&mut self, id: QueryId, due: Time) {
        self.sorted.remove(&(due, id));
    }

    /// The sorted ones that are due by `time`, soonest first.
    pub fn due_by(&self, time: Time) -> impl Iterator<Item = QueryId> {
        let due = self.sorted.iter().take_while(move |(due, _)| *due <= time);
        due.map(|(_, id)| *id)
    }

    /// All that was due at `now` has been handled.
    pub fn advance(&mut self, now: Time) {
        let first = self.sorted.first().map_or(Time::NEVER, |(due, _)| *due);
        self.next = first.min(self.noted_due).max(now + GRANULARITY);
    }
}

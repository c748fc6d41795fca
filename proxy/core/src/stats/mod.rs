//! Counters: each worker's, which only it writes and a scrape adds up, and each policy's.

mod backend;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;

pub use self::backend::{BACKEND_BUCKETS_MICROS, BackendRcode, BackendStats, BackendTotals};
use crate::client::Transport;
use crate::keyword::Keyword;
use crate::outcome::{Outcome, Reason};
use crate::verdict::{FailureKind, VerdictKind};
use crate::wire::rcode::SERVFAIL;

pub const LATENCY_BUCKETS_MICROS: [u64; 14] = [
    100, 250, 500, 1000, 2500, 5000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000, 1_000_000,
    2_500_000,
];

/// Response codes below this have a counter each, and all others share one more.
pub const COUNTED_RCODES: usize = 17;

/// Has one writer, so it needs no locked instruction.
#[derive(Debug, Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, amount: u64) {
        self.set(self.get().wrapping_add(amount));
    }

    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

crate::keywords! {
    /// Why a query was sent again, or why it was not.
    pub enum Retry {
        Unreachable = "unreachable",
        Closed = "closed",
        Silent = "silent",
        Queued = "queued",
        Truncated = "truncated",
        /// A backend said SERVFAIL or REFUSED.
        Error = "error",
        /// A backend does not know EDNS.
        Edns = "edns",
        OverBudget = "over_budget",
    }
}

crate::keywords! {
    /// Why a backend connection ended.
    pub enum Close {
        Unreachable = "unreachable",
        Peer = "peer",
        Idle = "idle",
        Evicted = "evicted",
        Retired = "retired",
    }
}

crate::keywords! {
    pub enum CacheEvent {
        Hit = "hit",
        Miss = "miss",
        Stale = "stale",
        Joined = "joined",
        Refresh = "refresh",
        Bypass = "bypass",
    }
}

#[derive(Debug, Default)]
pub struct Latency {
    /// Not cumulative. The last holds all that is slower than every bound.
    pub buckets: [Counter; LATENCY_BUCKETS_MICROS.len() + 1],
    pub nanos: Counter,
}

/// Aligned, so that no two workers' counters share a cache line.
#[derive(Debug, Default)]
#[repr(align(128))]
pub struct Stats {
    pub queries: [[Counter; Reason::ALL.len()]; Transport::ALL.len()],
    pub latency: [Latency; Transport::ALL.len()],
    /// By outcome, and then by the code that the client got.
    pub responses: [[Counter; COUNTED_RCODES + 1]; Outcome::ALL.len()],
    /// The queries that failed because a pool with `required = false` did.
    pub optional_pool_failures: Counter,
    pub in_flight: Counter,
    pub backend_queries: Counter,
    pub discarded_replies: Counter,
    pub retries: [Counter; Retry::ALL.len()],
    pub opened: Counter,
    pub closed: [Counter; Close::ALL.len()],
    pub cache: [Counter; CacheEvent::ALL.len()],
}

impl Stats {
    pub fn count_cache(&self, event: CacheEvent) {
        self.cache[event as usize].add(1);
    }

    pub fn count_retry(&self, why: Retry) {
        self.retries[why as usize].add(1);
    }

    pub fn count_response(&self, outcome: Outcome, rcode: u16) {
        self.responses[outcome as usize][usize::from(rcode).min(COUNTED_RCODES)].add(1);
    }

    /// Queries that count as answered, though the answer is SERVFAIL. A SERVFAIL that a rule asks
    /// for is a refusal, and so is not among them.
    pub fn answered_with_servfail(&self) -> u64 {
        self.responses[Outcome::Answered as usize][usize::from(SERVFAIL)].get()
    }

    pub fn count_query(&self, transport: Transport, reason: Reason, took: Duration) {
        self.queries[transport as usize][reason as usize].add(1);
        let nanos = took.as_nanos() as u64;
        let bucket = LATENCY_BUCKETS_MICROS.partition_point(|bound| bound * 1000 < nanos);
        let latency = &self.latency[transport as usize];
        latency.buckets[bucket].add(1);
        latency.nanos.add(nanos);
    }
}

/// One policy's numbers. A policy that is enforced and works writes none unless it asks to.
#[derive(Default)]
pub struct PolicyStats {
    pub failures: [AtomicU64; FailureKind::ALL.len()],
    pub shadow_verdicts: [AtomicU64; VerdictKind::ALL.len()],
    own: Mutex<Vec<(String, u64)>>,
}

impl PolicyStats {
    pub const MAX_OWN: usize = 16;

    pub fn count_shadow_verdict(&self, kind: VerdictKind) {
        self.shadow_verdicts[kind as usize].fetch_add(1, Relaxed);
    }

    pub fn count_failure(&self, kind: FailureKind) {
        self.failures[kind as usize].fetch_add(1, Relaxed);
    }

    /// Adds to a metric of the policy's own. One too many, or a name that is not a plain word, is
    /// ignored.
    pub fn add_own(&self, name: &str, amount: u64) {
        let mut own = self.own.lock();
        if let Some((_, value)) = own.iter_mut().find(|(known, _)| known == name) {
            *value = value.saturating_add(amount);
        } else if own.len() < Self::MAX_OWN
            && (1..=48).contains(&name.len())
            && name
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        {
            own.push((name.into(), amount));
        }
    }

    pub fn own(&self) -> Vec<(String, u64)> {
        self.own.lock().clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_servfail_of_a_rule_or_of_the_proxy_is_not_an_answer() {
        let stats = Stats::default();
        for reason in [Reason::Backend, Reason::RouteAction, Reason::Timeout] {
            stats.count_response(reason.outcome(), SERVFAIL);
        }
        assert_eq!(stats.answered_with_servfail(), 1);
    }
}

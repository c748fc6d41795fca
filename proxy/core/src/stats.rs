//! One worker's counters. Only that worker writes them; a scrape adds all workers' up.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::client::Transport;
use crate::config::Keyword;
use crate::outcome::Reason;

pub const LATENCY_BUCKETS_MICROS: [u64; 14] = [
    100, 250, 500, 1000, 2500, 5000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000, 1_000_000,
    2_500_000,
];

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
    pub enum CacheEvent { Hit = "hit", Miss = "miss", Stale = "stale", Joined = "joined", Refresh = "refresh", Bypass = "bypass" }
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
    pub in_flight: Counter,
    pub backend_queries: Counter,
    pub discarded_replies: Counter,
    pub retries: [Counter; Retry::ALL.len()],
    pub opened: Counter,
    pub closed: [Counter; Close::ALL.len()],
    pub cache: [Counter; CacheEvent::ALL.len()],
}

impl Stats {
    pub fn count_query(&self, transport: Transport, reason: Reason, took: Duration) {
        self.queries[transport as usize][reason as usize].add(1);
        let (latency, nanos) = (&self.latency[transport as usize], took.as_nanos() as u64);
        latency.buckets[LATENCY_BUCKETS_MICROS.partition_point(|bound| bound * 1000 < nanos)]
            .add(1);
        latency.nanos.add(nanos);
    }
}

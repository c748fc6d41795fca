//! Which of a pool's backends gets a query, and how many retries the pool can bear.

use std::net::SocketAddr;
use std::time::Duration;

use smallvec::SmallVec;

use super::connections::{BackendId, ConnectionPool};
use crate::ids::{PoolSlot, Slot, TenantSerial};
use crate::limits::Bucket;
use crate::net::address_bits;
use crate::outliers::{BackendSet, Fault};
use crate::rules::Balance;
use crate::snapshot::CompiledPool;
use crate::time::Time;

/// The retry budget: this many a second, one more for every five queries, and up to a burst saved
/// up.
const RETRIES_PER_SECOND: u64 = 10;
const QUERIES_PER_RETRY: u64 = 5;
const RETRY_BURST: u64 = 100;

/// An answer that takes less is never slow.
const SLOW: Duration = Duration::from_millis(100);
/// A slow backend takes this many times as long as another.
const SLOW_FACTOR: u32 = 10;
/// A backend's latency is known for this long after its last answer.
const LATENCY_MEMORY: Duration = Duration::from_secs(10);

/// What the choice of a backend depends on.
pub(super) struct Selection<'a> {
    pub pool: &'a CompiledPool,
    /// In wire form, in any letter case.
    pub name: &'a [u8],
    pub tenant: TenantSerial,
    /// Whether the query may go to a backend that is set aside, to see if that has recovered.
    pub may_be_trial: bool,
    /// These are never chosen.
    pub excluded: BackendSet,
    /// This one is chosen only if no other is up.
    pub avoid: Option<BackendId>,
}

/// An answer, and where it came from.
pub(super) struct Answered<'a> {
    pub pool: &'a CompiledPool,
    pub tenant: TenantSerial,
    pub backend: BackendId,
    pub took: Duration,
}

/// One worker's view of every pool.
#[derive(Default)]
pub(super) struct Balancer {
    /// By pool slot.
    pools: Vec<PoolState>,
}

#[derive(Default)]
struct PoolState {
    /// In the order of the compiled pool's backends.
    backends: Vec<BackendId>,
    /// Smooth weighted round robin: each pick adds its weight to every candidate, and takes the
    /// sum from the one with the most.
    credits: Vec<i64>,
    /// Where `least-outstanding` starts looking, so that equally busy backends alternate.
    rotation: usize,
    retry_budget: Bucket,
    /// By position, over all tenants.
    latencies: Vec<Latency>,
}

#[derive(Clone, Copy, Default)]
struct Latency {
    /// A moving average, in which the last answer counts for an eighth.
    typical: Duration,
    known_until: Time,
}

/// Lower is better, and the earlier fields count first.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
struct Rank {
    is_down: bool,
    is_avoided: bool,
    is_set_aside: bool,
    has_just_failed: bool,
}

impl Balancer {
    /// Makes room for pools in slots below `span`, and forgets the rest.
    pub fn resize(&mut self, span: usize) {
        self.pools.resize_with(span, PoolState::default);
    }

    pub fn set_backends(&mut self, pool: PoolSlot, backends: Vec<BackendId>) {
        let state = &mut self.pools[pool.index()];
        state.latencies = vec![Latency::default(); backends.len()];
        state.credits = vec![0; backends.len()];
        state.backends = backends;
    }

    /// Whether `pool` has several backends.
    #[inline]
    pub fn has_choice(&self, pool: PoolSlot) -> bool {
        self.pools[pool.index()].backends.len() > 1
    }

    #[inline]
    pub fn only_backend(&self, pool: PoolSlot) -> Option<BackendId> {
        match self.pools[pool.index()].backends[..] {
            [only] => Some(only),
            _ => None,
        }
    }

    /// Whether health checks and the last real query agree that each of its backends is down.
    #[inline]
    pub fn is_down(&self, pool: PoolSlot, connections: &ConnectionPool) -> bool {
        let mut backends = self.pools[pool.index()].backends.iter();
        backends.all(|id| connections.backend(*id).is_confirmed_down())
    }

    pub fn is_set_aside(
        &self,
        pool: &CompiledPool,
        tenant: TenantSerial,
        backend: BackendId,
    ) -> bool {
        let position = self.pools[pool.slot.index()].position(backend);
        position.is_some_and(|position| pool.outliers.set_aside(tenant).contains(position))
    }

    /// Counts an answer for its backend, or against it if both are far slower than another backend
    /// is.
    pub fn record_answer(&mut self, answer: &Answered<'_>, now: Time) {
        let state = &mut self.pools[answer.pool.slot.index()];
        let Some(position) = state.position(answer.backend) else {
            return;
        };
        let latency = &mut state.latencies[position];
        latency.typical = if now < latency.known_until {
            latency.typical - latency.typical / 8 + answer.took / 8
        } else {
            answer.took
        };
        latency.known_until = now + LATENCY_MEMORY;
        let lag = answer.took.min(latency.typical);
        let is_much_faster =
            |other: &Latency| now < other.known_until && other.typical * SLOW_FACTOR <= lag;
        let outliers = &answer.pool.outliers;
        if lag >= SLOW
            && let Some(better) = state.latencies.iter().position(is_much_faster)
        {
            outliers.record_failure(answer.tenant, position, better, Fault::Slow, now);
        } else {
            outliers.record_success(answer.tenant, position, now);
        }
    }

    /// `worse` was sent the same query, and did not answer it.
    pub fn record_worse(&self, answer: &Answered<'_>, worse: BackendId, fault: Fault, now: Time) {
        let state = &self.pools[answer.pool.slot.index()];
        if let (Some(worse), Some(better)) = (state.position(worse), state.position(answer.backend))
            && worse != better
        {
            answer
                .pool
                .outliers
                .record_failure(answer.tenant, worse, better, fault, now);
        }
    }

    /// Where `backend` stands in `pool`. Two host names may give it two places.
    pub fn positions_of(&self, pool: PoolSlot, backend: BackendId) -> BackendSet {
        let mut set = BackendSet::default();
        for (position, id) in self.pools[pool.index()].backends.iter().enumerate() {
            if *id == backend {
                set.insert(position);
            }
        }
        set
    }

    /// Called for each query that is sent to `pool` for the first time.
    pub fn earn_retry(&mut self, pool: PoolSlot) {
        let budget = &mut self.pools[pool.index()].retry_budget;
        budget.earn(1_000_000_000 / RETRIES_PER_SECOND / QUERIES_PER_RETRY);
    }

    pub fn take_retry(&mut self, pool: PoolSlot, now: Time) -> bool {
        let budget = &mut self.pools[pool.index()].retry_budget;
        budget.take(now, RETRIES_PER_SECOND, RETRY_BURST)
    }

    /// Balances among the backends of the best rank. Gives nothing if all are excluded.
    pub fn pick(
        &mut self,
        selection: &Selection<'_>,
        connections: &ConnectionPool,
        now: Time,
    ) -> Option<BackendId> {
        let state = &mut self.pools[selection.pool.slot.index()];
        let set_aside = selection.pool.outliers.set_aside(selection.tenant);
        if set_aside != BackendSet::default()
            && selection.may_be_trial
            && let Some(position) = selection.pool.outliers.take_trial(selection.tenant, now)
            && !selection.excluded.contains(position)
            && connections
                .backend(state.backends[position])
                .is_answering(now)
        {
            return Some(state.backends[position]);
        }
        let candidates = state.best_ranked(selection, set_aside, connections, now);
        if candidates.is_empty() {
            return None;
        }
        let pool = selection.pool;
        let position = match pool.config.balance {
            Balance::Failover => candidates[0],
            Balance::LeastOutstanding => state.least_outstanding(&candidates, pool, connections)?,
            Balance::RoundRobin => state.round_robin(&candidates, pool)?,
            Balance::Hash => by_hash(&candidates, pool, selection.name)?,
        };
        Some(state.backends[position])
    }
}

impl PoolState {
    /// Its first, if it has several.
    fn position(&self, backend: BackendId) -> Option<usize> {
        self.backends.iter().position(|id| *id == backend)
    }

    fn best_ranked(
        &self,
        selection: &Selection<'_>,
        set_aside: BackendSet,
        connections: &ConnectionPool,
        now: Time,
    ) -> SmallVec<[usize; 8]> {
        let mut best = SmallVec::new();
        let mut best_rank = None;
        for (position, &id) in self.backends.iter().enumerate() {
            if selection.excluded.contains(position) {
                continue;
            }
            let backend = connections.backend(id);
            let rank = Rank {
                is_down: backend.liveness().is_down(),
                is_avoided: Some(id) == selection.avoid,
                is_set_aside: set_aside != BackendSet::default()
                    && self
                        .position(id)
                        .is_some_and(|first| set_aside.contains(first)),
                has_just_failed: backend.has_just_failed(now),
            };
            if best_rank.is_none_or(|best| rank < best) {
                best.clear();
                best_rank = Some(rank);
            }
            if best_rank == Some(rank) {
                best.push(position);
            }
        }
        best
    }

    fn least_outstanding(
        &mut self,
        candidates: &[usize],
        pool: &CompiledPool,
        connections: &ConnectionPool,
    ) -> Option<usize> {
        self.rotation = self.rotation.wrapping_add(1);
        let (before, after) = candidates.split_at(self.rotation % candidates.len());
        after.iter().chain(before).copied().min_by_key(|&position| {
            let outstanding = connections.backend(self.backends[position]).outstanding();
            (u64::from(outstanding) << 16) / u64::from(pool.backends[position].weight)
        })
    }

    fn round_robin(&mut self, candidates: &[usize], pool: &CompiledPool) -> Option<usize> {
        let mut total = 0;
        for &position in candidates {
            let weight = i64::from(pool.backends[position].weight);
            self.credits[position] += weight;
            total += weight;
        }
        let chosen = *candidates
            .iter()
            .max_by_key(|position| self.credits[**position])?;
        self.credits[chosen] -= total;
        Some(chosen)
    }
}

/// Rendezvous hashing: a backend that comes or goes moves only its own names. It is unseeded, so
/// that every worker and every node agrees.
fn by_hash(candidates: &[usize], pool: &CompiledPool, name: &[u8]) -> Option<usize> {
    let name = name
        .iter()
        .map(|byte| u64::from(byte.to_ascii_lowercase()))
        .fold(0, mix);
    let score = |position: usize| {
        let weighted = &pool.backends[position];
        rendezvous_score(name, weighted.backend.key.address, weighted.weight)
    };
    candidates
        .iter()
        .copied()
        .max_by(|a, b| score(*a).total_cmp(&score(*b)))
}

fn rendezvous_score(name: u64, address: SocketAddr, weight: u32) -> f64 {
    let bits = address_bits(address.ip());
    let words = [bits as u64, (bits >> 64) as u64, address.port().into()];
    let hash = words.into_iter().fold(name, mix);
    let between_0_and_1 = ((hash >> 11) + 1) as f64 / ((1u64 << 53) + 2) as f64;
    -f64::from(weight) / between_0_and_1.ln()
}

fn mix(state: u64, word: u64) -> u64 {
    let product = u128::from(state ^ word ^ 0x243f_6a88_85a3_08d3) * 0x9e37_79b9_7f4a_7c15;
    product as u64 ^ (product >> 64) as u64
}

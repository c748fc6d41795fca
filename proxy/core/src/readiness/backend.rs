//! Whether a backend is alive: it answers the `health.name` of one of its pools, or gives `. SOA`
//! any well-formed reply but SERVFAIL.
//!
//! Either is enough, so one pool's broken name cannot take a backend from the others.

use super::rise_fall::{Effect, RiseFall, Thresholds};
use super::{DirectQuery, ProbeQuestion, ProbeReply};
use crate::ids::PoolSlot;
use crate::rules::ConfigName;
use crate::snapshot::{CompiledBackend, CompiledPool, Liveness, Snapshot};
use crate::wire::{rcode, rtype};

/// For one backend, over all the pools that share it.
const MAX_NAME_QUERIES: usize = 8;

pub struct BackendResult {
    /// How many of the queries for `health.name` were sent and got no NOERROR or NXDOMAIN.
    pub unanswered: usize,
    pub reply: BackendReply,
}

pub enum BackendReply {
    NameAnswered,
    /// What `. SOA` got.
    Root(ProbeReply),
}

/// A backend went up or down.
#[derive(Debug, Eq, PartialEq)]
pub struct LivenessChange {
    pub liveness: Liveness,
    /// Empty if it went up.
    pub why: String,
}

/// The only writer of its backend's liveness.
pub(super) struct BackendHealth {
    compiled: CompiledBackend,
    counter: RiseFall,
    /// Sorted by rank.
    askers: Vec<Asker>,
    /// Where in `askers` the next probe starts. It wraps round.
    first: usize,
}

/// Who asks for a pool's `health.name`.
struct Asker {
    /// Its place among its pool's. Each pool gets one turn before any gets a second.
    rank: usize,
    pool: PoolSlot,
    tenant: Option<ConfigName>,
}

impl BackendHealth {
    /// It carries on from `earlier`, under the thresholds of `compiled`.
    pub fn new(compiled: &CompiledBackend, earlier: Option<Self>) -> Self {
        Self {
            compiled: compiled.clone(),
            first: earlier.as_ref().map_or(0, |it| it.first),
            counter: earlier.map(|it| it.counter).unwrap_or_default(),
            askers: Vec::new(),
        }
    }

    /// `pool` has this backend, and is verified by `questions`.
    pub fn add_pool(&mut self, pool: &CompiledPool, questions: &[ProbeQuestion]) {
        if pool.config.health.name.is_none() || pool.waiting_for.is_some() {
            return;
        }
        for rank in 0..questions.len().max(1) {
            self.askers.push(Asker {
                rank,
                pool: pool.slot,
                tenant: questions.get(rank).map(|it| it.tenant.clone()),
            });
        }
        self.askers.sort_by_key(|asker| asker.rank);
        self.askers.truncate(MAX_NAME_QUERIES);
    }

    pub fn name_queries(&self, snapshot: &Snapshot) -> Vec<DirectQuery> {
        let mut queries = Vec::new();
        for asker in &self.askers {
            let pool = &snapshot.pools[asker.pool];
            let tenant = asker.tenant.as_ref();
            let tenant = tenant.and_then(|name| snapshot.tenants.named(name));
            let tenant = tenant.map(|it| &**it);
            if let Some(name) = &pool.config.health.name {
                let name = name.wire();
                queries.push(DirectQuery::new(snapshot, pool, tenant, name, rtype::A));
            }
        }
        let first = self.first.checked_rem(queries.len()).unwrap_or(0);
        queries.rotate_left(first);
        queries
    }

    pub fn record(&mut self, result: BackendResult) -> Option<LivenessChange> {
        // A query that gets no reply uses up a whole probe, so the next probe starts after it.
        self.first = self.first.wrapping_add(result.unanswered);
        let (liveness, result) = match result.reply {
            BackendReply::Root(Ok(rcode::SERVFAIL)) => (
                Liveness::Failing,
                Err("it answers . SOA with SERVFAIL".into()),
            ),
            BackendReply::NameAnswered | BackendReply::Root(Ok(_)) => (Liveness::Alive, Ok(())),
            BackendReply::Root(Err(why)) => (Liveness::Dead, Err(why)),
        };
        let CompiledBackend { rise, fall, .. } = self.compiled;
        let effect = self.counter.record(&result, Thresholds { rise, fall });
        // A backend that stays down may still move between failing and dead.
        if effect != Effect::Outweighed {
            self.compiled.backend.set_liveness(liveness);
        }
        let why = result.err().unwrap_or_default();
        (effect == Effect::Changed).then_some(LivenessChange { liveness, why })
    }
}

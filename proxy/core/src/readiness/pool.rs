//! What the probes so far say of one pool.

use std::sync::Arc;

use super::loops::{ForwardingLoop, LoopChange, LoopSearch, Loops};
use super::rise_fall::{Effect, RiseFall, Thresholds};
use super::{GRACE, Passed, PoolCheck, PoolResult, ProbeQuestion};
use crate::ids::{PoolProbeSerial, PoolSlot};
use crate::name::Name;
use crate::snapshot::{CompiledPool, Snapshot};
use crate::time::Time;
use crate::wire::rtype;

/// One lost probe does not unverify a pool.
const WHEN_VERIFIED: Thresholds = Thresholds { rise: 1, fall: 2 };
/// An unverified pool follows its backends, whose own counters have waited already.
const OTHERWISE: Thresholds = Thresholds { rise: 1, fall: 1 };

crate::keywords! {
    #[schemars(rename = "PoolState")]
    pub enum Verification {
        /// Its first probe is under way.
        Pending = "pending",
        /// A real query, asked as a tenant, got NOERROR or NXDOMAIN.
        Verified = "verified",
        /// It is alive, and there is no name to verify it with.
        Unverified = "unverified",
        Failing = "failing",
    }
}

impl Verification {
    pub fn is_ready(self) -> bool {
        matches!(self, Self::Verified | Self::Unverified)
    }
}

/// One series of probes of a pool. When the pool starts afresh it gets another, so a result from
/// before cannot speak for it.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct PoolProbeId {
    pub slot: PoolSlot,
    serial: PoolProbeSerial,
}

pub struct PoolHealth {
    id: PoolProbeId,
    pool: Arc<CompiledPool>,
    questions: Arc<[ProbeQuestion]>,
    /// The place of the question that was last answered, which is asked first.
    last_answered: usize,
    counter: RiseFall,
    verification: Verification,
    why: String,
    grace_ends: Time,
    loops: Loops,
}

impl PoolHealth {
    pub fn verification(&self) -> Verification {
        self.verification
    }

    /// Why it is not ready. Empty if it is.
    pub fn why(&self) -> String {
        match self.loops().first() {
            Some(found) if !self.verification.is_ready() => found.to_string(),
            _ => self.why.clone(),
        }
    }

    /// A pool with a loop is still verified while one of its questions is answered.
    pub fn loops(&self) -> &[ForwardingLoop] {
        self.loops.all()
    }

    /// It carries on from `earlier` if what that found still holds, and otherwise starts afresh.
    pub(super) fn new(
        pool: &Arc<CompiledPool>,
        questions: &[ProbeQuestion],
        earlier: Option<Self>,
        now: Time,
    ) -> Self {
        let loops = match earlier {
            Some(earlier) if earlier.holds_for(pool, questions) => {
                return Self {
                    questions: questions.into(),
                    ..earlier
                };
            }
            // They go with the compiled pool, where the workers see them.
            Some(earlier) if Arc::ptr_eq(&earlier.pool, pool) => earlier.loops,
            _ => Loops::default(),
        };
        Self {
            id: PoolProbeId {
                slot: pool.slot,
                serial: PoolProbeSerial::fresh(),
            },
            pool: pool.clone(),
            questions: questions.into(),
            last_answered: 0,
            counter: RiseFall::default(),
            verification: Verification::Pending,
            why: "it has not answered a probe yet".into(),
            grace_ends: now + GRACE,
            loops,
        }
    }

    pub(super) fn id(&self) -> PoolProbeId {
        self.id
    }

    pub(super) fn pool(&self) -> &CompiledPool {
        &self.pool
    }

    /// Whether readiness depends on it, and it is not ready. A pool that waits for something is a
    /// mistake even if it is optional.
    pub(super) fn is_lacking(&self) -> bool {
        let is_needed = self.pool.config.required || self.pool.waiting_for.is_some();
        is_needed && !self.verification.is_ready()
    }

    /// Sorts pools by when their grace ends. The first result ends it.
    pub(super) fn order(&self) -> (Time, PoolSlot) {
        match self.verification {
            Verification::Pending => (self.grace_ends, self.id.slot),
            _ => (Time(0), self.id.slot),
        }
    }

    pub(super) fn start_check(&self) -> PoolCheck {
        PoolCheck::new(
            self.pool.clone(),
            self.questions.clone(),
            self.last_answered,
        )
    }

    pub(super) fn loop_searches(&self, snapshot: &Arc<Snapshot>, now: Time) -> Vec<LoopSearch> {
        if self.pool.waiting_for.is_some() {
            return Vec::new();
        }
        let ejections = self.pool.outliers.ejections(now);
        let mut unwell = Vec::new();
        for (position, weighted) in self.pool.backends.iter().enumerate() {
            if self.verification == Verification::Failing
                || weighted.backend.liveness().is_down()
                || ejections.iter().any(|it| it.position == position)
            {
                unwell.push(weighted.backend.clone());
            }
        }
        let mut questions = self.questions.to_vec();
        if questions.is_empty() && !unwell.is_empty() {
            questions.extend(self.root_question(snapshot));
        }
        let suspects = self.loops.suspects(&self.pool, &unwell, &questions);
        let search = |suspect| LoopSearch::new(snapshot.clone(), self.pool.clone(), suspect);
        suspects.into_iter().map(search).collect()
    }

    pub(super) fn record_search(&mut self, search: LoopSearch) -> Option<LoopChange> {
        self.loops.record(search)
    }

    /// Gives whether its state changed.
    pub(super) fn record(&mut self, result: PoolResult) -> bool {
        let thresholds = match self.verification {
            Verification::Verified => WHEN_VERIFIED,
            _ => OTHERWISE,
        };
        if self.counter.record(&result, thresholds) == Effect::Outweighed {
            return false;
        }
        let verification = match result {
            Ok(Passed::Answered(place)) => {
                self.last_answered = place;
                Verification::Verified
            }
            Ok(Passed::Alive) => Verification::Unverified,
            Err(_) => Verification::Failing,
        };
        if verification == self.verification {
            return false;
        }
        self.verification = verification;
        self.why = result.err().unwrap_or_default();
        true
    }

    /// For a pool that only policies choose, whose backends are still asked `. SOA`.
    fn root_question(&self, snapshot: &Snapshot) -> Option<ProbeQuestion> {
        let mut tenants = snapshot.tenants.iter();
        let tenant = tenants.find(|it| it.grants.contains(&self.pool.slot))?;
        Some(ProbeQuestion {
            tenant: tenant.name.clone(),
            name: ".".parse::<Name>().ok()?,
            qtype: rtype::SOA,
        })
    }

    /// A verified pool stays so while only its tenants change. Its next probe asks the new
    /// questions.
    fn holds_for(&self, pool: &Arc<CompiledPool>, questions: &[ProbeQuestion]) -> bool {
        let stays_verified = self.verification == Verification::Verified && !questions.is_empty();
        Arc::ptr_eq(&self.pool, pool) && (*self.questions == *questions || stays_verified)
    }
}

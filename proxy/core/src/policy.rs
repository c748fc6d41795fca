//! Policies as the pipeline sees them: what they are asked, what they may say, and what they may spend.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;

use crate::client::Client;
use crate::config::{Keyword, printable};
use crate::limits::Bucket;
use crate::plan::{PolicyPlan, Snapshot, TenantPlan};
use crate::time::{Time, back_off};
use crate::wire::{Answer, View, rcode_text};

/// Runs policies. The binary's is the WebAssembly sandbox.
pub trait Policies {
    fn on_query(&mut self, call: &Call<'_>) -> Result<Verdict, Failure>;

    /// [`Verdict::Pass`] keeps the response, and [`Verdict::Answer`] replaces it.
    fn on_response(&mut self, call: &Call<'_>, response: &Answer) -> Result<Verdict, Failure>;

    /// Told of every verdict and failure, once the pipeline has checked it.
    fn report(&mut self, call: &Call<'_>, result: Result<&Verdict, &Failure>);

    /// Forgets whatever `snapshot` no longer holds.
    fn install(&mut self, snapshot: &Arc<Snapshot>);
}

#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub snapshot: &'a Snapshot,
    pub tenant: &'a TenantPlan,
    /// The policy's place in the tenant's chain.
    pub step: usize,
    pub query: View<'a>,
    pub client: &'a Client,
    /// The slot of the pool that the query goes to if the policy passes, or that it went to.
    pub pool: Option<u32>,
    pub now: Time,
}

impl<'a> Call<'a> {
    pub fn policy(&self) -> &'a PolicyPlan {
        &self.tenant.chain[self.step]
    }
}

/// Which responses a hook wants. Others are relayed without being decoded.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Interests {
    pub always: bool,
    pub rtypes: Vec<u16>,
    pub rcodes: Vec<u16>,
}

impl Interests {
    pub fn matches(&self, rcode: u16, mut rtypes: impl Iterator<Item = u16>) -> bool {
        self.always
            || self.rcodes.contains(&rcode)
            || rtypes.any(|rtype| self.rtypes.contains(&rtype))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    Pass,
    Pool(String),
    Refuse { rcode: u16, reason: String },
    Drop,
    Truncate,
    Answer(Answer),
}

crate::keywords! {
    pub enum VerdictKind {
        Pass = "pass",
        Pool = "pool",
        Refuse = "refuse",
        Drop = "drop",
        Truncate = "truncate",
        Answer = "answer",
    }
}

impl Verdict {
    pub fn kind(&self) -> VerdictKind {
        match self {
            Self::Pass => VerdictKind::Pass,
            Self::Pool(_) => VerdictKind::Pool,
            Self::Refuse { .. } => VerdictKind::Refuse,
            Self::Drop => VerdictKind::Drop,
            Self::Truncate => VerdictKind::Truncate,
            Self::Answer(_) => VerdictKind::Answer,
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.kind().fmt(f)?;
        match self {
            Self::Pool(pool) => write!(f, " {}", printable(pool)),
            Self::Refuse { rcode, .. } | Self::Answer(Answer { rcode, .. }) => {
                write!(f, " {}", rcode_text(*rcode))
            }
            _ => Ok(()),
        }
    }
}

crate::keywords! {
    pub enum FailureKind {
        Trap = "trap",
        Fuel = "fuel",
        Verdict = "verdict",
        Start = "start",
        /// Not run: the tenant's fuel for this second is spent.
        Budget = "budget",
        /// Not run: it kept failing for this tenant.
        BackOff = "back_off",
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{detail}")]
pub struct Failure {
    pub kind: FailureKind,
    pub detail: std::borrow::Cow<'static, str>,
}

impl Failure {
    pub fn new(kind: FailureKind, detail: impl Into<std::borrow::Cow<'static, str>>) -> Self {
        Self {
            kind,
            detail: detail.into(),
        }
    }
}

/// The fuel that some of a tenant's policies may burn on one worker: about a twentieth of its time.
#[derive(Clone, Copy, Default)]
pub struct Budget(Bucket);

impl Budget {
    pub const FUEL_PER_SECOND: u64 = 200_000_000;
    /// Each call's first fuel is free, so the rate of a cheap policy has no limit.
    pub const FREE_FUEL: u64 = 8_000;
    /// How far ahead of its income a tenant may spend.
    const BURST: Duration = Duration::from_millis(100);

    pub fn is_spent(&self, now: Time) -> bool {
        self.0.debt(now) > Self::BURST
    }

    pub fn charge(&mut self, fuel: u64, now: Time) {
        if fuel > Self::FREE_FUEL {
            self.0
                .spend(now, fuel - Self::FREE_FUEL, Self::FUEL_PER_SECOND);
        }
    }
}

/// Rests a policy that keeps failing for one tenant. One success discards it.
#[derive(Clone, Copy, Default)]
pub struct Breaker {
    failures_in_a_row: u32,
    resting_until: Time,
}

impl Breaker {
    const PATIENCE: u32 = 16;

    pub fn is_resting(&self, now: Time) -> bool {
        now < self.resting_until
    }

    pub fn failed(&mut self, now: Time) {
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
        if let Some(beyond) = self.failures_in_a_row.checked_sub(Self::PATIENCE) {
            self.resting_until =
                now + back_off(Duration::from_millis(50), beyond, Duration::from_secs(5));
        }
    }
}

/// One policy's numbers. A policy that is enforced and works writes none unless it asks to.
#[derive(Default)]
pub struct Tallies {
    pub failures: [AtomicU64; FailureKind::ALL.len()],
    pub shadow_verdicts: [AtomicU64; VerdictKind::ALL.len()],
    own: Mutex<Vec<(String, u64)>>,
}

impl Tallies {
    pub const MAX_OWN: usize = 16;

    pub fn count_shadow_verdict(&self, kind: VerdictKind) {
        self.shadow_verdicts[kind as usize].fetch_add(1, Relaxed);
    }

    pub fn count_failure(&self, kind: FailureKind) {
        self.failures[kind as usize].fetch_add(1, Relaxed);
    }

    /// Adds to a metric of the policy's own. One too many, or a name that is not a plain word, is ignored.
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

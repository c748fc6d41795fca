//! Policies as the pipeline sees them: what they are asked, and what they may spend.

use std::sync::Arc;
use std::time::Duration;

use crate::client::Client;
use crate::ids::PoolSlot;
use crate::limits::Bucket;
use crate::snapshot::{CompiledPolicy, CompiledTenant, Snapshot};
use crate::time::{Time, back_off};
use crate::verdict::{PolicyFailure, Verdict};
use crate::wire::{Answer, MessageRef};

/// Runs policies. The binary's is the WebAssembly sandbox.
pub trait Policies {
    fn on_query(&mut self, call: &PolicyCall<'_>) -> Result<Verdict, PolicyFailure>;

    /// [`Verdict::Pass`] keeps the response, and [`Verdict::Answer`] replaces it.
    fn on_response(
        &mut self,
        call: &PolicyCall<'_>,
        response: &Answer,
    ) -> Result<Verdict, PolicyFailure>;

    /// Told of every verdict and failure, once the pipeline has checked it.
    fn report(&mut self, call: &PolicyCall<'_>, result: Result<&Verdict, &PolicyFailure>);

    /// Forgets whatever `snapshot` no longer holds.
    fn install(&mut self, snapshot: &Arc<Snapshot>);
}

#[derive(Clone, Copy)]
pub struct PolicyCall<'a> {
    pub snapshot: &'a Snapshot,
    pub tenant: &'a CompiledTenant,
    /// The policy's place in the tenant's chain.
    pub step: usize,
    pub query: MessageRef<'a>,
    pub client: &'a Client,
    /// The slot of the pool that the query goes to if the policy passes, or that it went to.
    pub pool: Option<PoolSlot>,
    pub now: Time,
}

impl<'a> PolicyCall<'a> {
    pub fn policy(&self) -> &'a CompiledPolicy {
        &self.tenant.chain[self.step]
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

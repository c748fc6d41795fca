//! The one loop that probes backends, pools and listeners.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use namegate_core::readiness::{Readiness, Subject};
use namegate_core::time::Time;

use super::{Health, State};
use crate::clock;

/// Thousands of probes at once would overflow sockets and the tenants' limits, and fail.
pub(super) const MAX_STARTING: usize = 64;
/// A probe that takes longer gives up its turn, so that silent backends do not hold up the rest.
const LONGEST_TURN: Duration = Duration::from_millis(50);

pub(super) trait Probe: Send + 'static {
    type Result: Send;

    fn subject(&self) -> Subject;

    /// Whether a probe could say anything yet.
    fn can_start(_: &State) -> bool {
        true
    }

    fn run(&mut self, health: &Health) -> impl Future<Output = Self::Result> + Send;

    fn record(&self, result: Self::Result, readiness: &mut Readiness, now: Time);
}

/// Runs until its task is dropped.
pub(super) async fn repeat<P: Probe>(health: Arc<Health>, mut probe: P) {
    health.wait_until(P::can_start).await;
    loop {
        let turn = match probe.subject() {
            Subject::Listener(_) => None,
            _ => health.turns.acquire().await.ok(),
        };
        let started = clock::now();
        let result = {
            let mut run = pin!(probe.run(&health));
            let quick = tokio::time::timeout(LONGEST_TURN, &mut run).await;
            drop(turn);
            match quick {
                Ok(result) => result,
                Err(_) => run.await,
            }
        };
        let next = health.update(|readiness, now| {
            probe.record(result, readiness, now);
            readiness.next_probe(probe.subject(), started, now)
        });
        tokio::time::sleep_until(clock::instant(next)).await;
    }
}

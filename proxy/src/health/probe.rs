//! The one loop that probes backends, pools and listeners.

use std::sync::Arc;

use namegate_core::readiness::{Readiness, Subject};
use namegate_core::time::Time;

use super::{Health, State};
use crate::clock;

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
        let started = clock::now();
        let result = probe.run(&health).await;
        let next = health.update(|readiness, now| {
            probe.record(result, readiness, now);
            readiness.next_probe(probe.subject(), started, now)
        });
        tokio::time::sleep_until(clock::instant(next)).await;
    }
}

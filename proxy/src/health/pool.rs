//! Asks a pool its questions through a worker, as a tenant's queries would go.

use std::time::Duration;

use namegate_core::readiness::{
    CheckStep, PoolProbeId, PoolResult, ProbeQuestion, Readiness, Subject,
};
use namegate_core::snapshot::CompiledPool;
use namegate_core::time::Time;
use namegate_core::wire::{MessageRef, rcode};

use super::ejections::EjectionLog;
use super::probe::Probe;
use super::{Health, State};
use crate::worker::Workers;

/// How often to look whether a backend has had its first probe.
const BACKEND_POLL: Duration = Duration::from_millis(10);
/// A swap drops a query in flight, which says nothing of the pool, so it is sent again.
const MAX_SENDS: usize = 20;

pub(super) struct PoolProbe {
    id: PoolProbeId,
    ejections: EjectionLog,
}

impl PoolProbe {
    pub fn new(id: PoolProbeId) -> Self {
        Self {
            id,
            ejections: EjectionLog::default(),
        }
    }
}

impl Probe for PoolProbe {
    /// `None` if the pool has just gone, and this task is about to be stopped.
    type Result = Option<PoolResult>;

    fn subject(&self) -> Subject {
        Subject::Pool(self.id)
    }

    fn can_start(state: &State) -> bool {
        state.have_workers_started
    }

    async fn run(&mut self, health: &Health) -> Option<PoolResult> {
        let mut check = health.read(|readiness| readiness.start_pool_check(self.id))?;
        self.ejections.update(check.pool());
        loop {
            match check.step() {
                CheckStep::Ask(question) => {
                    let code = ask(&health.workers, check.pool(), &question).await;
                    check.on_reply(code);
                }
                CheckStep::Wait => tokio::time::sleep(BACKEND_POLL).await,
                CheckStep::Done(result) => return Some(result),
            }
        }
    }

    fn record(&self, result: Option<PoolResult>, readiness: &mut Readiness, now: Time) {
        if let Some(result) = result {
            readiness.on_pool_probe(self.id, result, now);
        }
    }
}

pub(super) async fn ask(workers: &Workers, pool: &CompiledPool, question: &ProbeQuestion) -> u16 {
    for _ in 0..MAX_SENDS {
        let tenant = question.tenant.clone();
        if let Some(reply) = workers.probe(tenant, pool, question.to_wire(0)).await {
            return MessageRef::parse(&reply).map_or(rcode::SERVFAIL, |reply| reply.rcode());
        }
    }
    rcode::SERVFAIL
}

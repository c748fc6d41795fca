//! Looks for forwarding loops behind the backends of a pool that seem unwell.

use std::time::Duration;

use namegate_core::readiness::{LoopChange, LoopSearch, PoolProbeId, Readiness, Subject};
use namegate_core::rules::ConfigName;
use namegate_core::time::Time;

use super::exchange::ProbeClient;
use super::probe::Probe;
use super::{Health, State};
use crate::clock;

const PROBE_LIMIT: Duration = Duration::from_secs(1);

pub(super) struct LoopProbe {
    id: PoolProbeId,
    pool: ConfigName,
}

impl LoopProbe {
    pub fn new(id: PoolProbeId, pool: ConfigName) -> Self {
        Self { id, pool }
    }

    fn log(&self, change: LoopChange) {
        let pool = &self.pool;
        match change {
            LoopChange::Found(found) => {
                let backend = found.backend().key.name();
                let fix = "change that backend's forwarding, or the route that leads to it";
                tracing::error!(%pool, %backend, why = %found, fix, "forwarding loop found");
            }
            LoopChange::Gone(gone) => {
                let backend = gone.backend().key.name();
                tracing::info!(%pool, %backend, was = %gone, "forwarding loop no longer seen");
            }
        }
    }
}

impl Probe for LoopProbe {
    /// Each search is recorded as it ends, since silent backends may make a round long.
    type Result = ();

    fn subject(&self) -> Subject {
        Subject::Loops(self.id)
    }

    fn can_start(state: &State) -> bool {
        state.have_workers_started
    }

    async fn run(&mut self, health: &Health) {
        let searches = health.read(|readiness| readiness.loop_searches(self.id, clock::now()));
        for mut search in searches {
            run_search(&mut search).await;
            let record =
                |readiness: &mut Readiness, now| readiness.on_loop_search(self.id, search, now);
            if let Some(change) = health.update(record) {
                self.log(change);
            }
        }
    }

    fn record(&self, (): (), _: &mut Readiness, _: Time) {}
}

async fn run_search(search: &mut LoopSearch) {
    let mut client = ProbeClient::to_backend(search.backend());
    while let Some(query) = search.next_query(rand::random()) {
        let reply = client.ask_directly(query, PROBE_LIMIT).await;
        search.on_reply(reply);
    }
}

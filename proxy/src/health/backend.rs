//! Asks a backend its pools' `health.name` and, failing that, `. SOA`, over its own transport.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use namegate_core::readiness::{
    BackendReply, BackendResult, DirectQuery, LivenessChange, Readiness, Subject,
};
use namegate_core::snapshot::Backend;
use namegate_core::time::Time;
use namegate_core::wire::{build_query, class, rcode, rtype};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout};

use super::Health;
use super::exchange::ProbeClient;
use super::probe::Probe;
use crate::egress;

/// With fewer permits left than this, probes keep no connection, so that every backend gets a turn.
const SPARE_PERMITS: usize = 16;
/// For all the names together, and again for `. SOA`.
const PROBE_LIMIT: Duration = Duration::from_secs(1);
/// After this `. SOA` is asked as well, so that a silent backend is not waited for twice.
const NAMES_HEAD_START: Duration = Duration::from_millis(250);

pub(super) struct BackendProbe {
    backend: Arc<Backend>,
    /// Two, since the backend may close the connection on `. SOA`.
    name_client: ProbeClient,
    root_client: ProbeClient,
    /// Held while they keep their connections.
    permit: Option<OwnedSemaphorePermit>,
}

/// How the queries for `health.name` went.
#[derive(Default)]
struct NameResult {
    unanswered: usize,
    is_answered: bool,
}

impl BackendProbe {
    pub fn new(backend: Arc<Backend>) -> Self {
        Self {
            name_client: ProbeClient::to_backend(&backend),
            root_client: ProbeClient::to_backend(&backend),
            permit: None,
            backend,
        }
    }

    async fn ask(&mut self, health: &Health) -> BackendResult {
        let queries = health.read(|readiness| readiness.name_queries(self.backend.serial));
        let mut ask_names = pin!(ask_names(&mut self.name_client, queries));
        let root_query = build_query(fastrand::u16(..), 0, &[0], rtype::SOA, class::IN);
        let ask_root = self.root_client.ask(&root_query, PROBE_LIMIT);
        let (names, root) = match timeout(NAMES_HEAD_START, &mut ask_names).await {
            Ok(names) if names.is_answered => (names, None),
            Ok(names) => (names, Some(ask_root.await)),
            Err(_) => tokio::join!(ask_names, async { Some(ask_root.await) }),
        };
        let reply = match root {
            Some(reply) if !names.is_answered => BackendReply::Root(reply),
            _ => BackendReply::NameAnswered,
        };
        let error = match reply {
            BackendReply::Root(Err(_)) => egress::check(&self.backend.key.egress).err(),
            _ => None,
        };
        self.backend
            .set_egress_error(error.map(|error| error.to_string()));
        BackendResult {
            unanswered: names.unanswered,
            reply,
        }
    }
}

impl Probe for BackendProbe {
    type Result = BackendResult;

    fn subject(&self) -> Subject {
        Subject::Backend(self.backend.serial)
    }

    async fn run(&mut self, health: &Health) -> BackendResult {
        let permits = &health.backend_permits;
        if self.permit.is_none() {
            self.permit = permits.clone().acquire_owned().await.ok();
        }
        let result = self.ask(health).await;
        if permits.available_permits() < SPARE_PERMITS {
            self.name_client.disconnect();
            self.root_client.disconnect();
            self.permit = None;
        }
        result
    }

    fn record(&self, result: BackendResult, readiness: &mut Readiness, _: Time) {
        let change = readiness.on_backend_probe(self.backend.serial, result);
        if let Some(LivenessChange { liveness, why }) = change {
            let backend = self.backend.key.name();
            tracing::info!(%backend, state = %liveness, %why, "backend health changed");
        }
    }
}

async fn ask_names(client: &mut ProbeClient, queries: Vec<DirectQuery>) -> NameResult {
    let deadline = Instant::now() + PROBE_LIMIT;
    let mut result = NameResult::default();
    for query in queries {
        let left = deadline.saturating_duration_since(Instant::now());
        if left.is_zero() {
            break;
        }
        if client
            .ask_directly(query, left)
            .await
            .is_ok_and(rcode::is_answer)
        {
            result.is_answered = true;
            break;
        }
        result.unanswered += 1;
    }
    result
}

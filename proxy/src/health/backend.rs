//! Asks a backend `. SOA`, over its own transport.

use std::sync::Arc;
use std::time::Duration;

use namegate_core::client::Transport;
use namegate_core::readiness::{LivenessChange, ProbeReply, Readiness, Subject};
use namegate_core::rules::BackendTransport;
use namegate_core::snapshot::Backend;
use namegate_core::time::Time;
use namegate_core::wire::{build_query, class, proxy, rtype};

use super::Health;
use super::exchange::ProbeClient;
use super::probe::Probe;
use crate::client::Target;
use crate::egress;

const PROBE_LIMIT: Duration = Duration::from_secs(1);

pub(super) struct BackendProbe {
    backend: Arc<Backend>,
    client: ProbeClient,
}

impl BackendProbe {
    pub fn new(backend: Arc<Backend>) -> Self {
        Self {
            client: ProbeClient::new(target(&backend)),
            backend,
        }
    }
}

impl Probe for BackendProbe {
    type Result = ProbeReply;

    fn subject(&self) -> Subject {
        Subject::Backend(self.backend.serial)
    }

    async fn run(&mut self, _: &Health) -> ProbeReply {
        let query = build_query(fastrand::u16(..), 0, &[0], rtype::SOA, class::IN);
        let reply = self.client.ask(&query, PROBE_LIMIT).await;
        let error = match reply {
            Ok(_) => None,
            Err(_) => egress::check(&self.backend.key.egress).err(),
        };
        self.backend
            .set_egress_error(error.map(|error| error.to_string()));
        reply
    }

    fn record(&self, reply: ProbeReply, readiness: &mut Readiness, _: Time) {
        let change = readiness.on_backend_probe(self.backend.serial, reply);
        if let Some(LivenessChange { liveness, why }) = change {
            let backend = self.backend.key.name();
            tracing::info!(%backend, state = %liveness, %why, "backend health changed");
        }
    }
}

fn target(backend: &Backend) -> Target {
    let transport = match backend.key.transport {
        BackendTransport::Tcp => Transport::Tcp,
        BackendTransport::Udp => Transport::Udp,
        BackendTransport::Tls => Transport::Dot,
    };
    let mut target = Target::new(transport, backend.key.address).with_egress(&backend.key.egress);
    if backend.key.expects_header {
        target.header = proxy::local_header();
    }
    if let Some((name, _)) = &backend.key.tls
        && let Some(trust) = &backend.trust
        && let Ok(config) = trust.clone().downcast()
    {
        target.tls = Some((config, name.clone()));
    }
    target
}

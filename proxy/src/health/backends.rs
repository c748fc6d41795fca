//! Whether each backend is alive: `. SOA` over its own transport gets any well-formed reply but SERVFAIL.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use namegate_core::client::Transport;
use namegate_core::rules::BackendTransport;
use namegate_core::snapshot::{Backend, Liveness};
use namegate_core::wire::{MessageRef, build_query, class, flag, proxy, rcode, rtype};
use tokio::time::{Instant, sleep_until, timeout};

use super::Health;
use super::probe_interval;
use crate::client::{Connection, Target};

const PROBE_LIMIT: Duration = Duration::from_secs(1);

pub(super) async fn watch(health: Arc<Health>, backend: Arc<Backend>) {
    let (target, mut connection) = (target(&backend), None);
    let (mut has_been_alive, mut disagreements) = (false, 0);
    loop {
        let started = Instant::now();
        let (seen, why) = match ask(&target, &mut connection, PROBE_LIMIT).await {
            Ok(rcode::SERVFAIL) => (Liveness::Failing, "it answers . SOA with SERVFAIL".into()),
            Ok(_) => (Liveness::Alive, String::new()),
            Err(error) => (Liveness::Dead, format!("{error:#}")),
        };
        let snapshot = health.rules.load_full();
        let at = snapshot
            .backends
            .binary_search_by_key(&backend.serial, |plan| plan.backend.serial);
        let (rise, fall) = at.map_or((1, 1), |at| {
            (snapshot.backends[at].rise, snapshot.backends[at].fall)
        });
        let held = backend.liveness();
        disagreements = if held != Liveness::Unknown && held.is_down() == seen.is_down() {
            0
        } else {
            disagreements + 1
        };
        // Until a backend has answered once, there is no good name to protect, and its first success counts.
        let needed = if !has_been_alive {
            1
        } else if seen.is_down() {
            fall
        } else {
            rise
        };
        if disagreements >= needed {
            tracing::info!(backend = %backend.key.address, state = %seen, %why, "backend health changed");
        }
        if disagreements >= needed || disagreements == 0 {
            backend.set_liveness(seen);
            disagreements = 0;
        }
        has_been_alive |= seen == Liveness::Alive;
        let interval = probe_interval(snapshot.backends.len());
        drop(snapshot);
        sleep_until(started + interval).await;
    }
}

fn target(backend: &Backend) -> Target {
    let transport = match backend.key.transport {
        BackendTransport::Tcp => Transport::Tcp,
        BackendTransport::Udp => Transport::Udp,
        BackendTransport::Tls => Transport::Dot,
    };
    let trust = backend
        .trust
        .clone()
        .and_then(|trust| trust.downcast().ok());
    Target {
        header: if backend.key.expects_header {
            proxy::local_header()
        } else {
            Vec::new()
        },
        tls: trust.zip(backend.key.tls.clone().map(|(name, _)| name)),
        ..Target::new(transport, backend.key.address)
    }
}

async fn ask(
    target: &Target,
    connection: &mut Option<Connection>,
    limit: Duration,
) -> anyhow::Result<u16> {
    probe(
        target,
        connection,
        &build_query(fastrand::u16(..), 0, &[0], rtype::SOA, class::IN),
        limit,
    )
    .await
}

/// Asks over a connection that is kept between probes. Gives the response code.
pub(super) async fn probe(
    target: &Target,
    kept: &mut Option<Connection>,
    query: &[u8],
    limit: Duration,
) -> anyhow::Result<u16> {
    let exchange = async {
        // The other side may have closed a kept connection for being idle, which is no failure.
        if let Some(mut connection) = kept.take()
            && let Ok(reply) = connection.ask(query).await
        {
            return Ok((connection, reply));
        }
        let mut connection = target.connect().await?;
        connection.ask(query).await.map(|reply| (connection, reply))
    };
    let (connection, reply) = timeout(limit, exchange)
        .await
        .ok()
        .context("it gives no reply")??;
    let view = MessageRef::parse(&reply)
        .ok()
        .context("its reply is malformed")?;
    ensure!(
        reply[..2] == query[..2] && view.flags() & flag::QR != 0,
        "its reply is to another query"
    );
    *kept = Some(connection);
    Ok(view.rcode())
}

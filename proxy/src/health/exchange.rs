//! One probe's query and reply, over a connection that is kept between probes.

use std::time::Duration;

use anyhow::{Context, ensure};
use namegate_core::client::Transport;
use namegate_core::readiness::{DirectQuery, ProbeReply};
use namegate_core::rules::BackendTransport;
use namegate_core::snapshot::Backend;
use namegate_core::wire::{MessageRef, flag, proxy, set_u16};
use tokio::time::timeout;

use crate::client::{Connection, Target};
use crate::tls;

pub(super) struct ProbeClient {
    target: Target,
    /// Only after a good reply, so that a late one is never taken for the next.
    kept: Option<Connection>,
}

impl ProbeClient {
    pub fn new(target: Target) -> Self {
        Self { target, kept: None }
    }

    /// It starts with a LOCAL header, if the backend expects one.
    pub fn to_backend(backend: &Backend) -> Self {
        let transport = match backend.key.transport {
            BackendTransport::Tcp => Transport::Tcp,
            BackendTransport::Udp => Transport::Udp,
            BackendTransport::Tls => Transport::Dot,
            BackendTransport::Https => Transport::Doh,
        };
        let mut target =
            Target::new(transport, backend.key.address).with_egress(&backend.key.egress);
        if backend.key.expects_header {
            target.header = proxy::local_header();
        }
        target.tls = tls::to_backend(backend);
        target.url = backend.key.url();
        Self::new(target)
    }

    pub fn disconnect(&mut self) {
        self.kept = None;
    }

    pub async fn ask_directly(&mut self, mut query: DirectQuery, limit: Duration) -> ProbeReply {
        // A connection speaks for the one tenant that its header named.
        if self.target.header != query.header {
            self.target.header = query.header;
            self.kept = None;
        }
        set_u16(&mut query.message, 0, rand::random());
        self.ask(&query.message, limit).await
    }

    pub async fn ask(&mut self, query: &[u8], limit: Duration) -> ProbeReply {
        match timeout(limit, self.exchange(query)).await {
            Ok(result) => result.map_err(|error| format!("{error:#}")),
            Err(_) => Err("it gives no reply".into()),
        }
    }

    async fn exchange(&mut self, query: &[u8]) -> anyhow::Result<u16> {
        let (connection, reply) = self.send(query).await?;
        let message = MessageRef::parse(&reply).ok();
        let message = message.context("its reply is malformed")?;
        ensure!(
            reply[..2] == query[..2] && message.flags() & flag::QR != 0,
            "its reply is to another query"
        );
        self.kept = Some(connection);
        Ok(message.rcode())
    }

    async fn send(&mut self, query: &[u8]) -> anyhow::Result<(Connection, Vec<u8>)> {
        // The other side may have closed a kept connection for being idle, which is no failure.
        if let Some(mut connection) = self.kept.take()
            && let Ok(reply) = connection.ask(query).await
        {
            return Ok((connection, reply));
        }
        let mut connection = self.target.connect().await?;
        let reply = connection.ask(query).await?;
        Ok((connection, reply))
    }
}

//! One probe's query and reply, over a connection that is kept between probes.

use std::time::Duration;

use anyhow::{Context, ensure};
use namegate_core::readiness::ProbeReply;
use namegate_core::wire::{MessageRef, flag};
use tokio::time::timeout;

use crate::client::{Connection, Target};

pub(super) struct ProbeClient {
    target: Target,
    /// Only after a good reply, so that a late one is never taken for the next.
    kept: Option<Connection>,
}

impl ProbeClient {
    pub fn new(target: Target) -> Self {
        Self { target, kept: None }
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

//! The sockets, as the engine sees them.

use std::sync::Arc;
use std::time::Duration;

use super::ZoneExchange;
use crate::client::Client;
use crate::follow_up::Step;
use crate::ids::{BackendSerial, PoolSlot};
use crate::outcome::Reason;
use crate::pipeline::MatchResult;
use crate::snapshot::{Backend, CompiledPool, CompiledTenant, Snapshot};
use crate::wire::MessageRef;

slotmap::new_key_type! {
    /// One connection, or one UDP socket, to a backend.
    pub struct ConnectionId;
}

/// No method may call back into the engine.
pub trait Io {
    /// Says where a reply goes.
    type ReplyTarget;

    /// Ends a query, with or without a message. Gives false if the client has gone.
    fn reply(&mut self, to: Self::ReplyTarget, message: Option<&[u8]>) -> bool;

    /// Starts a connection. Its news comes back through `Engine::on_connected` and its siblings.
    fn open(&mut self, connection: ConnectionId, params: ConnectParams);

    /// `Engine::output` has bytes for this connection.
    fn wake(&mut self, connection: ConnectionId);

    fn close(&mut self, connection: ConnectionId, mode: CloseMode);

    /// Carries out `exchange` on a connection of its own, and then gives it and `to` back to
    /// `Engine::end_zone_exchange`. By default it is dropped without a reply.
    fn start_zone_exchange(&mut self, _exchange: ZoneExchange, to: Self::ReplyTarget) {
        self.reply(to, None);
    }

    /// Whether anything wants [`Io::observe`] called for every query. It is always called for a
    /// tenant that sets `log`.
    fn is_observed(&self) -> bool;

    fn observe(&mut self, event: &Event<'_>);
}

pub struct ConnectParams {
    pub backend: Arc<Backend>,
    pub datagram: bool,
    /// The PROXY header, which goes before all else. Empty if there is none.
    pub header: Vec<u8>,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum CloseMode {
    Graceful,
    /// A TCP reset, which leaves no local port waiting.
    Reset,
}

/// A client's query that has ended.
pub struct Event<'a> {
    pub snapshot: &'a Snapshot,
    pub client: &'a Client,
    pub query: MessageRef<'a>,
    pub reply: Option<&'a [u8]>,
    pub reason: Reason,
    pub rcode: u16,
    pub matched: MatchResult,
    pub pool: Option<PoolSlot>,
    /// The backend that replied, or that was last waited for.
    pub backend: Option<BackendSerial>,
    /// Every step, from the client's own query on, if there was a follow-up. Otherwise empty.
    pub steps: &'a [Step],
    pub took: Duration,
}

impl Event<'_> {
    pub fn tenant(&self) -> Option<&CompiledTenant> {
        self.matched.tenant.map(|slot| &self.snapshot.tenants[slot])
    }

    pub fn pool(&self) -> Option<&CompiledPool> {
        self.pool.map(|slot| &self.snapshot.pools[slot])
    }

    pub fn backend(&self) -> Option<&Backend> {
        self.snapshot.backend(self.backend?)
    }

    /// The policy or route that decided it.
    pub fn rule(&self) -> Option<String> {
        let tenant = self.tenant()?;
        if let Some(step) = self.matched.policy {
            let policy = &tenant.chain[usize::from(step)];
            return Some(format!("policy {}", policy.config.name));
        }
        let (zone, _) = &tenant.config.routes[self.matched.route? as usize];
        Some(format!("route {zone}"))
    }
}

//! What a [`World`](crate::World) records of clients' queries and of its traffic with backends.

use std::cell::Cell;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;

use namegate_core::client::Client;
use namegate_core::outcome::Reason;
use namegate_core::time::Time;
use namegate_core::wire::proxy::{self, Origin};
use namegate_core::wire::{MessageRef, edns};

use crate::{KEY, KEYED_CODE};

pub struct ClientQuery {
    pub client: Client,
    pub bytes: Vec<u8>,
    pub worker: usize,
    pub at: Time,
    /// How many snapshots its worker had installed.
    pub generation: usize,
    pub ending: Option<Ending>,
}

pub struct Ending {
    pub at: Time,
    /// How many snapshots its worker had installed.
    pub generation: usize,
    /// `None` if the query was dropped.
    pub reply: Option<Vec<u8>>,
    /// `None` if the engine showed its observers nothing, as for a message that is no query.
    pub decision: Option<Decision>,
}

pub struct Decision {
    pub reason: Reason,
    pub rule: Option<String>,
    pub pool: Option<String>,
}

/// A connection, or a UDP socket, to a backend.
pub struct Connection {
    /// How many were opened before it.
    pub index: usize,
    pub worker: usize,
    pub backend: SocketAddr,
    pub is_udp: bool,
    /// Its PROXY header; empty if it has none.
    pub header: Vec<u8>,
    pub opened_at: Time,
    /// [`Time::NEVER`] while it is open.
    pub closed_at: Cell<Time>,
    /// Whether the proxy closed it gracefully, which keeps its port for a minute.
    pub keeps_its_port: Cell<bool>,
}

impl Connection {
    /// The source and the destination in its header.
    pub fn addresses(&self) -> Option<(SocketAddr, SocketAddr)> {
        addresses_in(&self.header)
    }
}

/// The source and the destination in a PROXY header.
pub(crate) fn addresses_in(header: &[u8]) -> Option<(SocketAddr, SocketAddr)> {
    match proxy::parse(header)? {
        Origin::Client {
            source,
            destination,
        } => Some((source, destination)),
        Origin::Local => None,
    }
}

/// One send of a query to a backend.
pub struct BackendQuery {
    /// How many were sent before it, to any backend.
    pub index: usize,
    pub connection: Rc<Connection>,
    /// The PROXY header of its datagram, or else of its connection. Empty if there is none.
    pub header: Vec<u8>,
    pub bytes: Vec<u8>,
    pub at: Time,
    /// How many snapshots its worker had installed.
    pub generation: usize,
}

impl BackendQuery {
    pub fn view(&self) -> MessageRef<'_> {
        MessageRef::parse(&self.bytes).expect("the proxy relays only well-formed queries")
    }

    /// The tenant's address that the backend was told of, by a header or by an option.
    pub fn addresses(&self) -> Option<(SocketAddr, SocketAddr)> {
        addresses_in(&self.header)
    }

    pub fn told(&self) -> Option<IpAddr> {
        if let Some((_, destination)) = self.addresses() {
            return Some(destination.ip());
        }
        let option = edns::find(self.view().options(), KEYED_CODE)?;
        str::from_utf8(option).ok()?.strip_prefix(KEY)?.parse().ok()
    }
}

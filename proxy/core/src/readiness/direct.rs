//! Probes that go straight to one backend, and say what a pool would say of their tenant.

use std::net::SocketAddr;

use crate::client::{Client, Transport};
use crate::rules::BackendTransport;
use crate::snapshot::{CompiledPool, CompiledTenant, Snapshot};
use crate::upstream::{header_addresses, outbound, write_datagram_header};
use crate::wire::{MessageRef, build_query, class, flag, proxy};

#[derive(Clone, Debug, Eq, PartialEq)]
pub struct DirectQuery {
    /// The PROXY header that goes first. Empty if the backend expects none.
    pub header: Vec<u8>,
    /// Its ID is 0, for the sender to replace.
    pub message: Vec<u8>,
}

impl DirectQuery {
    /// A query with RD. Without a tenant that has an address, it is the proxy's own.
    pub(super) fn new(
        snapshot: &Snapshot,
        pool: &CompiledPool,
        tenant: Option<&CompiledTenant>,
        name: &[u8],
        qtype: u16,
    ) -> Self {
        let mut query = Self {
            header: Vec::new(),
            message: build_query(0, flag::RD, name, qtype, class::IN),
        };
        let Some(prefix) = tenant.and_then(|tenant| tenant.config.addresses.first()) else {
            if pool.config.identity.uses_header() {
                query.header = proxy::local_header();
            }
            return query;
        };
        let address = SocketAddr::new(prefix.first(), 53);
        let client = Client::new(Transport::Udp, address, address);
        if pool.config.transport == BackendTransport::Udp {
            write_datagram_header(pool.config.identity, &client, &mut query.header);
        } else if let Some((source, destination)) = header_addresses(pool.config.identity, &client)
        {
            query.header = proxy::header(source, destination);
        }
        let message = MessageRef::parse(&query.message).expect("it was built just now");
        let mut edited = Vec::new();
        outbound(snapshot, pool, message, &client).write(&mut edited, 0);
        query.message = edited;
        query
    }
}

//! What a pool tells its backends about a query: the PROXY header and the EDNS options.

use std::net::SocketAddr;

use crate::client::Client;
use crate::rules::{Ecs, Identity};
use crate::snapshot::{CompiledPool, Snapshot};
use crate::wire::edns::{self, Subnet};
use crate::wire::{MessageRef, Outbound, proxy};

/// Not every server takes a larger datagram.
const MAX_DATAGRAM: usize = 512;
/// The most that a query grows by: an IPv6 PROXY header, and an OPT with a client subnet.
const MAX_GROWTH: usize = 52 + edns::OPT_SIZE + 24;

/// The source and destination that `identity` puts in a PROXY header, if it sends one.
pub fn header_addresses(identity: Identity, client: &Client) -> Option<(SocketAddr, SocketAddr)> {
    let at_port_53 = |address: SocketAddr| SocketAddr::new(address.ip(), 53);
    let tenant = at_port_53(client.destination);
    match identity {
        Identity::ProxyTenant => Some((tenant, tenant)),
        Identity::ProxyClient => Some((at_port_53(client.source), tenant)),
        Identity::ProxyExact => Some((client.source, client.destination)),
        Identity::Edns | Identity::None => None,
    }
}

/// Appends what goes before each of this client's datagrams; may be nothing.
#[inline]
pub fn write_datagram_header(identity: Identity, client: &Client, out: &mut Vec<u8>) {
    if let Some((source, destination)) = header_addresses(identity, client) {
        proxy::write_datagram_header(source, destination, out);
    }
}

/// Whether `query` may go over UDP, with the header that `identity` puts before it.
pub fn fits_a_datagram(identity: Identity, query: &MessageRef<'_>) -> bool {
    query.bytes.len() + MAX_GROWTH <= MAX_DATAGRAM || !identity.uses_header()
}

/// The edits that `pool` makes to this client's query.
pub fn outbound<'a>(
    snapshot: &'a Snapshot,
    pool: &'a CompiledPool,
    query: MessageRef<'a>,
    client: &Client,
) -> Outbound<'a> {
    let sent = || edns::find(query.options(), edns::SUBNET).and_then(Subnet::parse);
    let (subnet, relays_subnet) = match pool.config.ecs {
        Ecs::Strip => (None, false),
        Ecs::Pass => (sent(), sent().is_some()),
        // A client that asks for privacy gets it (RFC 7871 §7.1.2).
        Ecs::Set if sent().is_some_and(|subnet| subnet.opts_out()) => (sent(), true),
        Ecs::Set => (Some(Subnet::of(client.source.ip(), sent())), false),
    };
    let tenant_option = match (&pool.config.edns, &pool.key) {
        (Some(option), Some(key)) => Some((option.code.0, &**key, client.destination.ip())),
        _ => None,
    };
    Outbound {
        query,
        tenant_option_codes: &snapshot.tenant_option_codes,
        tenant_option,
        subnet,
        relays_subnet,
        shared: pool.config.cache,
        omits_opt: false,
    }
}

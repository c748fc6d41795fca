//! PROXY protocol version 2 headers.

use std::net::{IpAddr, SocketAddr};

use ppp::v2::{Addresses, Builder, Command, Header, Protocol, Version};

/// The signature, command, family and length.
pub const FIXED_SIZE: usize = 16;

/// A header that says a stream from `source` reached `destination`.
pub fn header(source: SocketAddr, destination: SocketAddr) -> Vec<u8> {
    // A header has one family. A mixed pair is written as IPv6, since UNSPEC would hide who is asking.
    let one_family = |address: SocketAddr| match address.ip() {
        IpAddr::V4(v4) if source.is_ipv6() || destination.is_ipv6() => {
            (v4.to_ipv6_mapped(), address.port()).into()
        }
        _ => address,
    };
    let addresses = (one_family(source), one_family(destination));
    let builder =
        Builder::with_addresses(Version::Two | Command::Proxy, Protocol::Stream, addresses);
    builder.build().expect("two addresses fit a header")
}

/// A header that says the proxy speaks for itself.
pub fn local_header() -> Vec<u8> {
    let builder = Builder::with_addresses(
        Version::Two | Command::Local,
        Protocol::Unspecified,
        Addresses::Unspecified,
    );
    builder.build().expect("an empty header fits")
}

/// What a received header says.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Origin {
    Local,
    Client {
        source: SocketAddr,
        destination: SocketAddr,
    },
}

/// The whole size of the header that `bytes` starts, if it starts one.
pub fn header_size(bytes: &[u8]) -> Option<usize> {
    let is_header = bytes.len() >= FIXED_SIZE && bytes.starts_with(ppp::v2::PROTOCOL_PREFIX);
    is_header.then(|| FIXED_SIZE + usize::from(super::get_u16(bytes, 14)))
}

/// Reads a whole header. TLVs are skipped.
pub fn parse(bytes: &[u8]) -> Option<Origin> {
    let header = Header::try_from(bytes).ok()?;
    let (source, destination) = match (header.command, header.protocol, header.addresses) {
        (Command::Local, ..) => return Some(Origin::Local),
        (_, Protocol::Unspecified, _) => return None,
        (.., Addresses::IPv4(v4)) => (
            (v4.source_address, v4.source_port).into(),
            (v4.destination_address, v4.destination_port).into(),
        ),
        (.., Addresses::IPv6(v6)) => (
            (v6.source_address, v6.source_port).into(),
            (v6.destination_address, v6.destination_port).into(),
        ),
        _ => return None,
    };
    Some(Origin::Client {
        source,
        destination,
    })
}

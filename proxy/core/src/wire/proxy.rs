//! PROXY protocol version 2 headers.

use std::net::{IpAddr, SocketAddr};

use ppp::v2::{AddressFamily, Addresses, Builder, Command, Header, Protocol, Type, Version};

use crate::net::address_bits;

/// The signature, command, family and length.
pub const FIXED_SIZE: usize = 16;
const COMMAND_AT: usize = 12;
/// A type and a length.
const TLV_HEAD_SIZE: usize = 3;

/// A header that says a stream from `source` reached `destination`.
pub fn header(source: SocketAddr, destination: SocketAddr) -> Vec<u8> {
    let mut header = Vec::new();
    write_header(Protocol::Stream, source, destination, &mut header);
    header
}

/// Appends a header that says a datagram from `source` reached `destination`.
#[inline]
pub fn write_datagram_header(source: SocketAddr, destination: SocketAddr, out: &mut Vec<u8>) {
    write_header(Protocol::Datagram, source, destination, out);
}

/// `ppp`'s builder allocates, and over UDP every query comes here.
#[inline]
fn write_header(
    protocol: Protocol,
    source: SocketAddr,
    destination: SocketAddr,
    out: &mut Vec<u8>,
) {
    out.extend_from_slice(ppp::v2::PROTOCOL_PREFIX);
    let command = Version::Two | Command::Proxy;
    if let (IpAddr::V4(from), IpAddr::V4(to)) = (source.ip(), destination.ip()) {
        out.extend_from_slice(&[command, AddressFamily::IPv4 | protocol, 0, 12]);
        out.extend_from_slice([from.octets(), to.octets()].as_flattened());
    } else {
        // A header has one family. A mixed pair is written as IPv6, since UNSPEC would hide who is
        // asking.
        out.extend_from_slice(&[command, AddressFamily::IPv6 | protocol, 0, 36]);
        let addresses = [source, destination].map(|it| address_bits(it.ip()).to_be_bytes());
        out.extend_from_slice(addresses.as_flattened());
    }
    out.extend_from_slice(
        [source, destination]
            .map(|it| it.port().to_be_bytes())
            .as_flattened(),
    );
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

/// Reads a whole header. Its TLVs are checked, and then skipped.
///
/// STREAM and DGRAM are both taken on any transport, since they describe the client's side of the
/// sender. UNSPEC is refused: it names no client and no tenant.
pub fn parse(bytes: &[u8]) -> Option<Origin> {
    let bytes = bytes.get(..header_size(bytes)?)?;
    // LOCAL is good whatever follows it, its family included.
    if bytes[COMMAND_AT] == Version::Two | Command::Local {
        return Some(Origin::Local);
    }
    let header = Header::try_from(bytes).ok()?;
    if !has_sound_tlvs(&header) {
        return None;
    }
    let (source, destination) = match (header.protocol, header.addresses) {
        (Protocol::Unspecified, _) => return None,
        (_, Addresses::IPv4(v4)) => (
            (v4.source_address, v4.source_port).into(),
            (v4.destination_address, v4.destination_port).into(),
        ),
        (_, Addresses::IPv6(v6)) => (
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

/// Whether the TLVs fill the header exactly, and the checksum among them, if any, is right.
fn has_sound_tlvs(header: &Header<'_>) -> bool {
    let bytes = header.as_bytes();
    let mut tlv_at = bytes.len() - header.tlv_bytes().len();
    let mut is_verified = false;
    for tlv in header.tlvs() {
        let Ok(tlv) = tlv else {
            return false;
        };
        let value_at = tlv_at + TLV_HEAD_SIZE;
        if tlv.kind == u8::from(Type::CRC32C) && !is_verified {
            if tlv.value.len() != 4 || super::get_u32(bytes, value_at) != checksum(bytes, value_at)
            {
                return false;
            }
            is_verified = true;
        }
        tlv_at = value_at + tlv.value.len();
    }
    true
}

/// The CRC32C of `header`, with zeroes in place of the checksum at `field`.
fn checksum(header: &[u8], field: usize) -> u32 {
    let before = crc32c::crc32c(&header[..field]);
    let with_field = crc32c::crc32c_append(before, &[0; 4]);
    crc32c::crc32c_append(with_field, &header[field + 4..])
}

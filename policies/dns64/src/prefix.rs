//! IPv4 addresses inside IPv6 addresses (RFC 6052 §2.2).

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use namegate_policy::Prefix;
use serde::Deserialize;

/// Bits 64 to 71 are always zero, and the IPv4 address goes around them.
const RESERVED_OCTET: usize = 8;

#[derive(Deserialize)]
#[serde(try_from = "Prefix")]
pub struct Nat64Prefix {
    network: Ipv6Addr,
    octets: usize,
}

impl Nat64Prefix {
    pub fn embed(&self, address: Ipv4Addr) -> Ipv6Addr {
        let mut embedded = self.network.octets();
        for (at, octet) in self.positions().zip(address.octets()) {
            embedded[at] = octet;
        }
        embedded.into()
    }

    /// `None` for an address that [`Self::embed`] never gives.
    pub fn extract(&self, address: Ipv6Addr) -> Option<Ipv4Addr> {
        let mut extracted = [0; 4];
        for (at, octet) in self.positions().zip(&mut extracted) {
            *octet = address.octets()[at];
        }
        (self.embed(extracted.into()) == address).then_some(extracted.into())
    }

    fn positions(&self) -> impl Iterator<Item = usize> {
        (self.octets..).filter(|at| *at != RESERVED_OCTET)
    }
}

/// The well-known prefix, 64:ff9b::/96.
impl Default for Nat64Prefix {
    fn default() -> Self {
        Self {
            network: Ipv6Addr::new(0x64, 0xff9b, 0, 0, 0, 0, 0, 0),
            octets: 12,
        }
    }
}

impl TryFrom<Prefix> for Nat64Prefix {
    type Error = &'static str;

    fn try_from(prefix: Prefix) -> Result<Self, Self::Error> {
        let IpAddr::V6(network) = prefix.first() else {
            return Err("`prefix` is not IPv6; write it like \"64:ff9b::/96\"");
        };
        if ![32, 40, 48, 56, 64, 96].contains(&prefix.length()) {
            return Err("`prefix` has a length that NAT64 does not allow; \
                 use /32, /40, /48, /56, /64 or /96");
        }
        if network.octets()[RESERVED_OCTET] != 0 {
            return Err("`prefix` sets bits 64 to 71, which are reserved; make them zero");
        }
        Ok(Self {
            network,
            octets: usize::from(prefix.length() / 8),
        })
    }
}

/// The address that a whole name under ip6.arpa stands for.
pub fn from_reverse_name(name: &str) -> Option<Ipv6Addr> {
    let nibbles = name.strip_suffix("ip6.arpa")?.as_bytes();
    if nibbles.len() != 64 {
        return None;
    }
    let mut bits = 0;
    for label in nibbles.rchunks(2) {
        let [digit, b'.'] = label else {
            return None;
        };
        bits = bits << 4 | u128::from(char::from(*digit).to_digit(16)?);
    }
    Some(Ipv6Addr::from_bits(bits))
}

pub fn to_reverse_name(address: Ipv4Addr) -> String {
    let [a, b, c, d] = address.octets();
    format!("{d}.{c}.{b}.{a}.in-addr.arpa")
}

/// False for the ranges of RFC 5735 §3, which RFC 6052 §3.1 names, and for the shared range of
/// RFC 6598. The addresses of ipv4only.arpa count as global, since clients learn the prefix from
/// them (RFC 7050).
pub fn is_global(address: Ipv4Addr) -> bool {
    match address.octets() {
        [192, 0, 0, 170 | 171] => true,
        [0, ..] | [100, 64..=127, ..] | [192, 0, 0, _] | [198, 18 | 19, ..] | [224..=255, ..] => {
            false
        }
        _ => {
            !(address.is_private()
                || address.is_loopback()
                || address.is_link_local()
                || address.is_documentation())
        }
    }
}

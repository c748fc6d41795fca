//! Route keys that stand for reverse zones.
//!
//! A key such as `10.20.0.0/16` is kept as the [`Name`] that it spells, so that its digest is that
//! of any other key. What it means is worked out here.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use smallvec::SmallVec;

use crate::name::{self, Name};
use crate::net::Prefix;

/// The addresses whose reverse names a route key stands for, if it is a prefix or an address.
pub fn key_as_prefix(key: &Name) -> Option<Prefix> {
    // Spares nearly every ordinary zone the work of being printed.
    let is_possible = |byte: &u8| byte.is_ascii_hexdigit() || b":/+".contains(byte);
    if !name::labels(key.wire()).flatten().all(is_possible) {
        return None;
    }
    key.to_string().parse().ok()
}

/// The zone whose SOA shows that a backend serves the route with this key.
///
/// For a prefix it is the first of its reverse zones. One that is too long to have any gives the
/// zone that holds its addresses' names.
pub fn probe_zone(key: &Name) -> Name {
    let Some(prefix) = key_as_prefix(key) else {
        return key.clone();
    };
    let family = Family::of(prefix.first());
    let labels = family.labels_for(prefix.length()).min(family.labels - 1);
    let bits = match prefix.first() {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    };
    let mut zone = family.zone.to_owned();
    for position in 1..=labels {
        let value = bits >> family.shift(position) & ((1 << family.bits) - 1);
        zone = match prefix.first() {
            IpAddr::V4(_) => format!("{value}.{zone}"),
            IpAddr::V6(_) => format!("{value:x}.{zone}"),
        };
    }
    zone.parse().expect("a reverse zone is a valid name")
}

/// What a route key stands for. Keys that are spelt differently may stand for the same.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) enum Scope<'a> {
    /// A prefix, or a reverse zone that holds just the names of one.
    Reverse(Prefix),
    Zone(&'a Name),
}

impl<'a> Scope<'a> {
    pub fn of(key: &'a Name) -> Self {
        if let Some(prefix) = key_as_prefix(key) {
            return Self::Reverse(prefix);
        }
        match ReverseName::parse(key.wire()) {
            Some(name) if name.other_labels == 0 => Self::Reverse(name.prefix),
            _ => Self::Zone(key),
        }
    }
}

/// A name under `in-addr.arpa` or `ip6.arpa`.
pub(crate) struct ReverseName {
    /// What its labels spell, read from the right up to the first that is no part of an address.
    pub prefix: Prefix,
    /// How many labels that leaves.
    other_labels: usize,
}

impl ReverseName {
    /// `name` is in lower-cased wire form.
    pub fn parse(name: &[u8]) -> Option<Self> {
        if !name.ends_with(b"\x04arpa\0") {
            return None;
        }
        let labels: SmallVec<[&[u8]; 34]> = name::labels(name).collect();
        let (family, labels) = match &labels[..] {
            [rest @ .., b"in-addr", b"arpa"] => (&IPV4, rest),
            [rest @ .., b"ip6", b"arpa"] => (&IPV6, rest),
            _ => return None,
        };
        let mut bits = 0;
        let mut count = 0;
        for label in labels.iter().rev().take(family.labels.into()) {
            let Some(value) = (family.parse_label)(label) else {
                break;
            };
            count += 1;
            bits |= u128::from(value) << family.shift(count);
        }
        Some(Self {
            prefix: Prefix::containing((family.address)(bits), count * family.bits),
            other_labels: labels.len() - usize::from(count),
        })
    }
}

/// How many labels each reverse zone of `prefix` has.
pub(crate) fn zone_labels(prefix: Prefix) -> usize {
    2 + usize::from(Family::of(prefix.first()).labels_for(prefix.length()))
}

/// How the addresses of one family are spelt as names (RFC 1035 §3.5, RFC 3596 §2.5).
struct Family {
    zone: &'static str,
    /// Of a whole address.
    labels: u8,
    /// In each label.
    bits: u8,
    parse_label: fn(&[u8]) -> Option<u8>,
    address: fn(u128) -> IpAddr,
}

const IPV4: Family = Family {
    zone: "in-addr.arpa",
    labels: 4,
    bits: 8,
    parse_label: |label| match label {
        // `07` and `+7` are other names than `7`.
        [b'0'] | [b'1'..=b'9', ..] => str::from_utf8(label).ok()?.parse().ok(),
        _ => None,
    },
    address: |bits| Ipv4Addr::from_bits(bits as u32).into(),
};

const IPV6: Family = Family {
    zone: "ip6.arpa",
    labels: 32,
    bits: 4,
    parse_label: |label| match label {
        [digit] => Some(char::from(*digit).to_digit(16)? as u8),
        _ => None,
    },
    address: |bits| Ipv6Addr::from_bits(bits).into(),
};

impl Family {
    fn of(address: IpAddr) -> &'static Self {
        if address.is_ipv4() { &IPV4 } else { &IPV6 }
    }

    fn labels_for(&self, prefix_length: u8) -> u8 {
        prefix_length.div_ceil(self.bits)
    }

    /// Where in an address the bits of its label at `position` lie. The top label is at 1.
    fn shift(&self, position: u8) -> u8 {
        (self.labels - position) * self.bits
    }
}

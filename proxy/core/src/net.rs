//! Address prefixes, and tables keyed by them.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use hashbrown::HashMap;
use ipnet::IpNet;

use crate::diagnostic::ParseError;

/// An address or a prefix, with no host bits. One that is read from text is never IPv4-mapped.
#[derive(Clone, Copy, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Prefix(IpNet);

impl Prefix {
    /// The first `length` bits of `address`, which must have that many.
    pub(crate) fn containing(address: IpAddr, length: u8) -> Self {
        Self(IpNet::new_assert(address, length).trunc())
    }

    /// One of each length.
    pub(crate) fn all_containing(address: IpAddr) -> impl Iterator<Item = Self> {
        let longest = IpNet::from(address).prefix_len();
        (0..=longest).map(move |length| Self::containing(address, length))
    }

    pub fn length(&self) -> u8 {
        self.0.prefix_len()
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        // Every query comes here, and this is cheaper than `IpNet::contains`.
        let equal_bits = match (self.0.addr(), address) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            _ => return false,
        };
        equal_bits >= self.length().into()
    }

    pub fn covers(&self, other: &Prefix) -> bool {
        self.0.contains(&other.0)
    }

    pub fn is_single(&self) -> bool {
        self.0.prefix_len() == self.0.max_prefix_len()
    }

    pub fn first(&self) -> IpAddr {
        self.0.network()
    }

    /// The parts of this prefix that none of `others` covers. They went through [`aggregate`].
    pub fn minus(&self, others: &[Prefix]) -> Vec<Prefix> {
        match aggregate_overlapping(others, self) {
            [] => vec![*self],
            [other] if other.covers(self) => Vec::new(),
            inside => {
                let halves = self.0.subnets(self.length() + 1).into_iter().flatten();
                halves.flat_map(|half| Prefix(half).minus(inside)).collect()
            }
        }
    }
}

/// Sorts a set of prefixes, and drops those that another covers.
pub fn aggregate(prefixes: &mut Vec<Prefix>) {
    prefixes.sort_unstable();
    prefixes.dedup_by(|later, earlier| earlier.covers(later));
}

/// Looks an address up in prefixes that went through [`aggregate`].
pub fn aggregate_contains(prefixes: &[Prefix], address: IpAddr) -> bool {
    // Every query comes here, and comparing numbers is far cheaper than comparing addresses.
    let after = match address {
        IpAddr::V4(v4) => prefixes.partition_point(|prefix| match prefix.0 {
            IpNet::V4(net) => net.addr().to_bits() <= v4.to_bits(),
            IpNet::V6(_) => false,
        }),
        IpAddr::V6(v6) => prefixes.partition_point(|prefix| match prefix.0 {
            IpNet::V4(_) => true,
            IpNet::V6(net) => net.addr().to_bits() <= v6.to_bits(),
        }),
    };
    after > 0 && prefixes[after - 1].contains(address)
}

/// Those of `prefixes`, which went through [`aggregate`], that share an address with `prefix`.
pub fn aggregate_overlapping<'a>(prefixes: &'a [Prefix], prefix: &Prefix) -> &'a [Prefix] {
    let start = prefixes.partition_point(|it| it.0.broadcast() < prefix.first());
    let end = prefixes.partition_point(|it| it.first() <= prefix.0.broadcast());
    &prefixes[start..end]
}

impl FromStr for Prefix {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let bad = || {
            ParseError::new(
                "is not an address or a prefix",
                "write it like 192.0.2.1, 10.0.0.0/8 or fd53::/64",
            )
        };
        let (address, length) = text
            .split_once('/')
            .map_or((text, None), |(address, length)| (address, Some(length)));
        let written: IpAddr = address.parse().map_err(|_| bad())?;
        let address = written.to_canonical();
        let Some(length) = length else {
            return Ok(Self(address.into()));
        };
        let mapped_bits = if address == written { 0 } else { 96 };
        let length = length
            .parse::<u8>()
            .ok()
            .and_then(|length| length.checked_sub(mapped_bits))
            .ok_or_else(bad)?;
        let net = IpNet::new(address, length).map_err(|_| bad())?;
        if net != net.trunc() {
            let fix = format!(
                "write {} for the whole range, or {address} for one address",
                net.trunc()
            );
            return Err(ParseError::new(
                "has bits set beyond its prefix length",
                fix,
            ));
        }
        Ok(Self(net))
    }
}

impl fmt::Display for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_single() {
            self.0.addr().fmt(f)
        } else {
            self.0.fmt(f)
        }
    }
}

crate::as_text!(
    Prefix,
    "An IPv4 or IPv6 address, or a prefix such as 10.0.0.0/8."
);

/// Both families as one number, for compact keys.
pub fn address_bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(v4) => v4.to_ipv6_mapped().to_bits(),
        IpAddr::V6(v6) => v6.to_bits(),
    }
}

/// Finds the owner of an address among prefixes that do not overlap.
pub struct AddressMap<T> {
    singles: HashMap<[u8; 16], T>,
    /// Sorted.
    ranges: Vec<(Prefix, T)>,
}

impl<T: Copy> AddressMap<T> {
    pub fn get(&self, address: IpAddr) -> Option<T> {
        if let Some(owner) = self.singles.get(&address_bits(address).to_ne_bytes()) {
            return Some(*owner);
        }
        let after = self
            .ranges
            .partition_point(|(prefix, _)| prefix.0.addr() <= address);
        let (prefix, owner) = self.ranges[..after].last()?;
        prefix.contains(address).then_some(*owner)
    }
}

impl<T> Default for AddressMap<T> {
    fn default() -> Self {
        Self {
            singles: HashMap::new(),
            ranges: Vec::new(),
        }
    }
}

impl<T> FromIterator<(Prefix, T)> for AddressMap<T> {
    fn from_iter<I: IntoIterator<Item = (Prefix, T)>>(entries: I) -> Self {
        let mut map = Self::default();
        for (prefix, owner) in entries {
            if prefix.is_single() {
                map.singles
                    .insert(address_bits(prefix.first()).to_ne_bytes(), owner);
            } else {
                map.ranges.push((prefix, owner));
            }
        }
        map.ranges.sort_unstable_by_key(|(prefix, _)| *prefix);
        map
    }
}

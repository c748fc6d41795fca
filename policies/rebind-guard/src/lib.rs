//! `builtin:rebind-guard`: keeps private addresses out of the replies of public pools, which stops
//! DNS rebinding.

use std::net::{IpAddr, Ipv4Addr};

use namegate_policy::{
    AliasPolicy, Interests, Policy, Prefix, Query, ResourceRecord, Response, ResponsePolicy,
    ResponseVerdict, Verdict, Zones, export_policy, host, rcode, rtype,
};
use serde::Deserialize;

/// Keys of service parameters (RFC 9460).
const IPV4_HINT: u16 = 4;
const IPV6_HINT: u16 = 6;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RebindGuard {
    /// The pools whose replies are checked.
    pools: Vec<String>,
    /// Zones that may have private addresses.
    #[serde(default)]
    except: Zones,
    /// More ranges to treat as private.
    #[serde(default)]
    ranges: Vec<Prefix>,
    /// Refuse the whole reply, in place of removing the records.
    #[serde(default)]
    refuse: bool,
}

impl RebindGuard {
    fn excepts_client_name(&self) -> bool {
        !self.except.is_empty() && self.except.cover(&host::client_question().name)
    }

    /// `response` has lost its private addresses.
    fn guard(&self, response: Response) -> ResponseVerdict {
        host::metric_add("guarded", 1);
        if self.refuse {
            ResponseVerdict::refuse(rcode::REFUSED, "a public name has a private address")
        } else {
            ResponseVerdict::Replace(response)
        }
    }

    fn is_private(&self, address: IpAddr) -> bool {
        let address = address.to_canonical();
        if behind_nat64(address).is_some_and(|ipv4| self.is_private(ipv4)) {
            return true;
        }
        self.ranges.iter().any(|range| range.contains(address))
            || match address {
                IpAddr::V4(v4) => {
                    let is_shared_or_this_host =
                        matches!(v4.octets(), [100, 64..=127, ..] | [0, ..]);
                    v4.is_private()
                        || v4.is_loopback()
                        || v4.is_link_local()
                        || is_shared_or_this_host
                }
                IpAddr::V6(v6) => {
                    v6.is_unique_local()
                        || v6.is_loopback()
                        || v6.is_unicast_link_local()
                        || v6.is_unspecified()
                }
            }
    }
}

/// Gives whether it removed any record.
fn remove_addresses(response: &mut Response, is_removed: impl Fn(IpAddr) -> bool) -> bool {
    let before = response.records.len();
    response
        .records
        .retain(|record| !addresses(record).into_iter().any(&is_removed));
    response.records.len() < before
}

/// The IPv4 address within one that DNS64 made with the well-known prefix, 64:ff9b::/96.
fn behind_nat64(address: IpAddr) -> Option<IpAddr> {
    match address {
        IpAddr::V6(v6) if matches!(v6.segments(), [0x64, 0xff9b, 0, 0, 0, 0, ..]) => {
            Some(Ipv4Addr::from_bits(v6.to_bits() as u32).into())
        }
        _ => None,
    }
}

/// The addresses that a client may connect to because of this record: its own, or the hints of a
/// service binding.
fn addresses(record: &ResourceRecord) -> Vec<IpAddr> {
    let mut found = Vec::from_iter(record.address());
    let mut rest = service_parameters(record).unwrap_or_default();
    while let [key_high, key_low, length_high, length_low, after @ ..] = rest {
        let length = usize::from(u16::from_be_bytes([*length_high, *length_low]));
        let value = after.get(..length).unwrap_or(after);
        match u16::from_be_bytes([*key_high, *key_low]) {
            IPV4_HINT => found.extend(value.as_chunks::<4>().0.iter().copied().map(IpAddr::from)),
            IPV6_HINT => found.extend(value.as_chunks::<16>().0.iter().copied().map(IpAddr::from)),
            _ => {}
        }
        rest = &after[value.len()..];
    }
    found
}

/// What follows the priority and the target in an SVCB or HTTPS record.
fn service_parameters(record: &ResourceRecord) -> Option<&[u8]> {
    if !matches!(record.rtype, rtype::SVCB | rtype::HTTPS) {
        return None;
    }
    let mut rest = record.data.get(2..)?;
    while let [length @ 1..=255, after @ ..] = rest {
        rest = after.get(usize::from(*length)..)?;
    }
    rest.get(1..)
}

impl Policy for RebindGuard {
    type Settings = Self;

    fn new(guard: Self) -> Result<Self, String> {
        if guard.pools.is_empty() {
            Err("it guards no pool; name one, like pools = [\"public\"]".into())
        } else {
            Ok(guard)
        }
    }

    fn pools(&self) -> Vec<String> {
        self.pools.clone()
    }

    fn on_query(&mut self, _: &Query) -> Verdict {
        Verdict::Pass
    }
}

impl ResponsePolicy for RebindGuard {
    fn interests(&self) -> Interests {
        Interests {
            always: false,
            rtypes: vec![rtype::A, rtype::AAAA, rtype::SVCB, rtype::HTTPS],
            rcodes: Vec::new(),
        }
    }

    fn on_response(&mut self, query: &Query, mut response: Response) -> ResponseVerdict {
        if !remove_addresses(&mut response, |address| self.is_private(address))
            || !host::default_pool().is_some_and(|pool| self.pools.contains(&pool))
            || self.except.cover(&query.name)
            || self.excepts_client_name()
        {
            return ResponseVerdict::Keep;
        }
        self.guard(response)
    }
}

/// A guarded pool's alias may lead to a private address, though each step alone is sound.
impl AliasPolicy for RebindGuard {
    fn on_joined(
        &mut self,
        _: &Query,
        mut response: Response,
        pools: &[String],
    ) -> ResponseVerdict {
        if !pools.iter().any(|pool| self.pools.contains(pool))
            || !remove_addresses(&mut response, |address| self.is_private(address))
            || self.excepts_client_name()
        {
            return ResponseVerdict::Keep;
        }
        self.guard(response)
    }
}

export_policy!(RebindGuard, responses, aliases);

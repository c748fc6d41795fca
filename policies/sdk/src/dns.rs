//! DNS codes, and conveniences on the contract's types.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::Deserialize;

use crate::glue::cut;
use crate::{Query, Refusal, ResourceRecord, Response, ResponseVerdict, Section, Verdict, name};

/// A longer chain within one reply counts as a loop.
const MAX_ALIASES: usize = 32;
const CLASS_IN: u16 = 1;

pub mod rcode {
    pub const NOERROR: u16 = 0;
    pub const SERVFAIL: u16 = 2;
    pub const NXDOMAIN: u16 = 3;
    pub const REFUSED: u16 = 5;
    pub const YXDOMAIN: u16 = 6;
    /// No reply has this code. In [`Interests`](crate::Interests), it asks to see the queries that
    /// no backend answered, as a SERVFAIL with no records.
    pub const POOL_FAILED: u16 = u16::MAX;
}

pub mod rtype {
    pub const A: u16 = 1;
    pub const NS: u16 = 2;
    pub const CNAME: u16 = 5;
    pub const SOA: u16 = 6;
    pub const PTR: u16 = 12;
    pub const MX: u16 = 15;
    pub const TXT: u16 = 16;
    pub const AAAA: u16 = 28;
    pub const SRV: u16 = 33;
    pub const NAPTR: u16 = 35;
    pub const DNAME: u16 = 39;
    pub const RRSIG: u16 = 46;
    pub const NSEC: u16 = 47;
    pub const NSEC3: u16 = 50;
    pub const SVCB: u16 = 64;
    pub const HTTPS: u16 = 65;
    pub const ANY: u16 = 255;
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    Udp,
    Tcp,
    Doq,
    Dot,
    Doh,
}

impl Query {
    pub fn came_over(&self, transport: Transport) -> bool {
        self.transport == transport as u8
    }

    pub fn wants_recursion(&self) -> bool {
        self.header_flags & 0x0100 != 0
    }

    /// Whether CD is set.
    pub fn disables_checking(&self) -> bool {
        self.header_flags & 0x0010 != 0
    }
}

impl Verdict {
    pub fn refuse(rcode: u16, reason: &str) -> Self {
        Self::Refuse(Refusal {
            rcode,
            reason: cut(reason).into(),
        })
    }

    pub fn answer(records: Vec<ResourceRecord>) -> Self {
        Self::Answer(Response {
            rcode: rcode::NOERROR,
            records,
        })
    }
}

impl ResponseVerdict {
    pub fn refuse(rcode: u16, reason: &str) -> Self {
        Self::Refuse(Refusal {
            rcode,
            reason: cut(reason).into(),
        })
    }
}

impl Response {
    /// Whether it speaks of the name (NOERROR or NXDOMAIN), and is not a failure or a refusal.
    pub fn is_answer(&self) -> bool {
        matches!(self.rcode, rcode::NOERROR | rcode::NXDOMAIN)
    }

    /// The records of one type in the answer section.
    pub fn answers(&self, rtype: u16) -> impl Iterator<Item = &ResourceRecord> {
        self.in_section(Section::Answer, rtype)
    }

    /// The name that its CNAMEs lead to. If there are none, the query's own.
    pub fn last_name(&self, query: &Query) -> String {
        let mut last = query.name.clone();
        if matches!(query.qtype, rtype::CNAME | rtype::ANY) {
            return last;
        }
        for _ in 0..MAX_ALIASES {
            let alias = self
                .answers(rtype::CNAME)
                .find(|record| record.name == last);
            match alias.and_then(ResourceRecord::target) {
                Some(target) => last = target,
                None => break,
            }
        }
        last
    }

    /// Whether it ends in a CNAME with neither data nor an SOA for its target.
    pub fn ends_in_alias(&self, query: &Query) -> bool {
        if self.rcode != rcode::NOERROR || self.answers(query.qtype).next().is_some() {
            return false;
        }
        let last = self.last_name(query);
        let mut soas = self.in_section(Section::Authority, rtype::SOA);
        last != query.name && !soas.any(|soa| name::is_within(&last, &soa.name))
    }

    /// How long a negative answer may be cached, by its SOA (RFC 2308 §5).
    pub fn negative_ttl(&self) -> Option<u32> {
        let soa = self.in_section(Section::Authority, rtype::SOA).next()?;
        Some(soa.ttl.min(u32::from_be_bytes(*soa.data.last_chunk()?)))
    }

    /// Only the response code, to pass on an error. One above 15 becomes SERVFAIL.
    pub fn without_records(&self) -> Self {
        Self {
            rcode: if self.rcode > 15 {
                rcode::SERVFAIL
            } else {
                self.rcode
            },
            records: Vec::new(),
        }
    }

    fn in_section(&self, section: Section, rtype: u16) -> impl Iterator<Item = &ResourceRecord> {
        self.records
            .iter()
            .filter(move |record| record.rtype == rtype && record.section == section)
    }
}

/// Records of class IN, for the answer section. A name is written as a query's is, and those in a
/// record's data may have a final dot. A constructor panics if one of those is not a name.
impl ResourceRecord {
    /// `data` is in wire form, with no compression.
    pub fn new(name: &str, rtype: u16, ttl: u32, data: Vec<u8>) -> Self {
        Self {
            section: Section::Answer,
            name: name.into(),
            rtype,
            class: CLASS_IN,
            ttl,
            data,
        }
    }

    pub fn a(name: &str, ttl: u32, address: Ipv4Addr) -> Self {
        Self::new(name, rtype::A, ttl, address.octets().into())
    }

    pub fn aaaa(name: &str, ttl: u32, address: Ipv6Addr) -> Self {
        Self::new(name, rtype::AAAA, ttl, address.octets().into())
    }

    /// An A or an AAAA record, as the address needs.
    pub fn for_address(name: &str, ttl: u32, address: IpAddr) -> Self {
        match address {
            IpAddr::V4(v4) => Self::a(name, ttl, v4),
            IpAddr::V6(v6) => Self::aaaa(name, ttl, v6),
        }
    }

    pub fn cname(name: &str, ttl: u32, target: &str) -> Self {
        Self::new(name, rtype::CNAME, ttl, numbers_and_name(&[], target))
    }

    pub fn ptr(name: &str, ttl: u32, target: &str) -> Self {
        Self::new(name, rtype::PTR, ttl, numbers_and_name(&[], target))
    }

    pub fn mx(name: &str, ttl: u32, preference: u16, host: &str) -> Self {
        Self::new(name, rtype::MX, ttl, numbers_and_name(&[preference], host))
    }

    pub fn srv(name: &str, ttl: u32, priority: u16, weight: u16, port: u16, host: &str) -> Self {
        let data = numbers_and_name(&[priority, weight, port], host);
        Self::new(name, rtype::SRV, ttl, data)
    }

    /// A text of over 255 bytes becomes several strings.
    pub fn txt(name: &str, ttl: u32, text: impl AsRef<[u8]>) -> Self {
        let mut data = Vec::new();
        for string in text.as_ref().chunks(u8::MAX.into()) {
            data.push(string.len() as u8);
            data.extend_from_slice(string);
        }
        if data.is_empty() {
            data.push(0);
        }
        Self::new(name, rtype::TXT, ttl, data)
    }

    #[must_use]
    pub fn in_section(self, section: Section) -> Self {
        Self { section, ..self }
    }
}

fn numbers_and_name(numbers: &[u16], name: &str) -> Vec<u8> {
    let without_dot = name.strip_suffix('.').filter(|rest| !rest.is_empty());
    let Some(wire) = name::to_wire(without_dot.unwrap_or(name)) else {
        panic!("\"{name}\" is not a name")
    };
    let numbers = numbers.iter().flat_map(|number| number.to_be_bytes());
    numbers.chain(wire).collect()
}

impl ResourceRecord {
    /// For an RRSIG, the type that it signs. For any other record, its own.
    pub fn type_covered(&self) -> u16 {
        match self.data.first_chunk() {
            Some(covered) if self.rtype == rtype::RRSIG => u16::from_be_bytes(*covered),
            _ => self.rtype,
        }
    }

    /// The address in an A or AAAA record.
    pub fn address(&self) -> Option<IpAddr> {
        match self.rtype {
            rtype::A => <[u8; 4]>::try_from(&self.data[..]).ok().map(IpAddr::from),
            rtype::AAAA => <[u8; 16]>::try_from(&self.data[..]).ok().map(IpAddr::from),
            _ => None,
        }
    }

    /// The name in a CNAME, NS or PTR record, written as query names are.
    pub fn target(&self) -> Option<String> {
        match self.rtype {
            rtype::CNAME | rtype::NS | rtype::PTR => Some(name::read(&self.data)?.0),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn constructors_write_the_wire_form() {
        let data = |record: ResourceRecord| (record.rtype, record.data);
        assert_eq!(
            [
                ResourceRecord::for_address("x", 1, [192, 0, 2, 1].into()),
                ResourceRecord::ptr("x", 1, "a.b."),
                ResourceRecord::mx("x", 1, 10, "."),
                ResourceRecord::srv("x", 1, 1, 2, 443, "a"),
                ResourceRecord::txt("x", 1, ""),
            ]
            .map(data),
            [
                (1, vec![192, 0, 2, 1]),
                (12, b"\x01a\x01b\0".into()),
                (15, vec![0, 10, 0]),
                (33, b"\0\x01\0\x02\x01\xbb\x01a\0".into()),
                (16, vec![0]),
            ]
        );
        let long = ResourceRecord::txt("x", 1, [b'x'; 300]).data;
        assert_eq!((long.len(), long[0], long[256]), (302, 255, 45));
    }
}

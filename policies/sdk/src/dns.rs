//! DNS codes, and conveniences on the contract's types.

use std::net::IpAddr;

use serde::Deserialize;

use crate::{Query, Refusal, ResourceRecord, Response, ResponseVerdict, Section, Verdict, name};

/// A longer chain within one reply counts as a loop.
const MAX_ALIASES: usize = 32;

pub mod rcode {
    pub const NOERROR: u16 = 0;
    pub const SERVFAIL: u16 = 2;
    pub const NXDOMAIN: u16 = 3;
    pub const REFUSED: u16 = 5;
    pub const YXDOMAIN: u16 = 6;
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
            reason: reason.into(),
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
            reason: reason.into(),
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

impl ResourceRecord {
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

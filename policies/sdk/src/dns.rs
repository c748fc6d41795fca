//! DNS codes, and conveniences on the contract's types.

use std::fmt::Write;
use std::net::IpAddr;

use serde::Deserialize;

use crate::{Query, Refusal, ResourceRecord, Response, ResponseVerdict, Verdict};

pub mod rcode {
    pub const NOERROR: u16 = 0;
    pub const SERVFAIL: u16 = 2;
    pub const NXDOMAIN: u16 = 3;
    pub const REFUSED: u16 = 5;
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
        let mut rest = matches!(self.rtype, rtype::CNAME | rtype::NS | rtype::PTR)
            .then_some(&self.data[..])?;
        let mut name = String::with_capacity(rest.len());
        while let [length @ 1..=255, after @ ..] = rest {
            let (label, next) = after.split_at_checked(usize::from(*length))?;
            rest = next;
            if !name.is_empty() {
                name.push('.');
            }
            for &byte in label {
                if byte.is_ascii_graphic() && byte != b'.' && byte != b'\\' {
                    name.push(char::from(byte.to_ascii_lowercase()));
                } else {
                    write!(name, "\\{byte:03}").ok()?;
                }
            }
        }
        Some(if name.is_empty() { ".".into() } else { name })
    }
}

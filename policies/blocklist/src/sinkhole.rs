//! Where blocked names lead, if they get an answer.

use std::net::IpAddr;

use namegate_policy::{OneOrMany, Query, ResourceRecord, host, rtype};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(try_from = "OneOrMany<String>")]
pub enum Sinkhole {
    Addresses(Vec<IpAddr>),
    /// Blocked names become its aliases.
    Name(String),
}

impl Sinkhole {
    pub fn is_at(&self, name: &str) -> bool {
        matches!(self, Self::Name(own) if own == name)
    }

    /// There are none for a type that it has no address of.
    pub fn records(&self, query: &Query, ttl: u32) -> Vec<ResourceRecord> {
        match self {
            Self::Name(target) => vec![ResourceRecord::cname(&query.name, ttl, target)],
            Self::Addresses(addresses) => addresses
                .iter()
                .map(|address| ResourceRecord::for_address(&query.name, ttl, *address))
                .filter(|record| [record.rtype, rtype::ANY].contains(&query.qtype))
                .collect(),
        }
    }
}

impl TryFrom<OneOrMany<String>> for Sinkhole {
    type Error = String;

    fn try_from(OneOrMany(texts): OneOrMany<String>) -> Result<Self, String> {
        // An address with a typo would pass for a name.
        let is_like_address =
            |text: &str| text.contains([':', '/']) || !text.contains(char::is_alphabetic);
        let addresses: Result<Vec<_>, _> = texts.iter().map(|text| text.parse()).collect();
        match (addresses, &texts[..]) {
            (Ok(addresses), [_, ..]) => Ok(Self::Addresses(addresses)),
            (_, [name]) if !is_like_address(name) => host::parse_name(name).map(Self::Name),
            _ => Err("it is neither addresses nor one name; write it like \
                      [\"192.0.2.1\", \"2001:db8::1\"] or \"blocked.example\""
                .into()),
        }
    }
}

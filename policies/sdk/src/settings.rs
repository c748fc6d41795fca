//! Types for a policy's settings. Each accepts every usual spelling, and refuses a typo when the
//! rules are applied.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::Deserialize;
use serde_json::Value;

use crate::name::is_within;
use crate::{Verdict, host, rcode};

/// A name and all the names below it.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Zone(String);

impl Zone {
    #[inline]
    pub fn covers(&self, name: &str) -> bool {
        is_within(name, &self.0)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Zone {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if let Some(zone) = text.strip_prefix("*.") {
            return Err(format!(
                "\"{text}\" is a wildcard; write \"{zone}\", which covers every name below it"
            ));
        }
        host::parse_name(&text).map(Self)
    }
}

/// One zone, or an array of them.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "Value")]
pub struct Zones(Vec<Zone>);

impl Zones {
    #[inline]
    pub fn cover(&self, name: &str) -> bool {
        self.0.iter().any(|zone| zone.covers(name))
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl TryFrom<Value> for Zones {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let items = match value {
            Value::Array(items) => items,
            single => vec![single],
        };
        let mut zones = Vec::new();
        for item in items {
            let Value::String(text) = item else {
                return Err("a zone must be a string".into());
            };
            zones.push(text.try_into()?);
        }
        Ok(Self(zones))
    }
}

/// A type, written as "AAAA", "TYPE65" or 65.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq)]
#[serde(try_from = "Value")]
pub struct RecordType(pub u16);

impl TryFrom<Value> for RecordType {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let text = value
            .as_str()
            .map(str::to_owned)
            .or(value.as_u64().map(|code| code.to_string()))
            .unwrap_or_default();
        host::parse_type(&text)
            .map(Self)
            .ok_or_else(|| format!("\"{text}\" is not a record type; write it like \"AAAA\""))
    }
}

/// An address, or a prefix such as "10.0.0.0/8".
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Prefix(IpNet);

impl Prefix {
    /// The prefix of this length that holds `address`.
    pub fn around(address: IpAddr, length: u8) -> Self {
        Self(
            IpNet::new(address, length)
                .unwrap_or(address.into())
                .trunc(),
        )
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        self.0.contains(&address)
    }

    pub fn length(&self) -> u8 {
        self.0.prefix_len()
    }

    pub fn first(&self) -> IpAddr {
        self.0.network()
    }
}

impl TryFrom<String> for Prefix {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let parsed = text
            .parse()
            .ok()
            .or(text.parse::<IpAddr>().ok().map(IpNet::from));
        parsed.map(Self).ok_or_else(|| {
            format!("\"{text}\" is not an address or a prefix; write it like \"10.0.0.0/8\"")
        })
    }
}

/// The usual ways to stop a query.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq)]
#[serde(try_from = "String")]
pub enum Action {
    Refuse,
    Nxdomain,
    Servfail,
    Drop,
    Truncate,
}

impl Action {
    pub fn verdict(self, reason: &str) -> Verdict {
        match self {
            Self::Refuse => Verdict::refuse(rcode::REFUSED, reason),
            Self::Nxdomain => Verdict::refuse(rcode::NXDOMAIN, reason),
            Self::Servfail => Verdict::refuse(rcode::SERVFAIL, reason),
            Self::Drop => Verdict::Drop,
            Self::Truncate => Verdict::Truncate,
        }
    }
}

impl TryFrom<String> for Action {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Ok(match text.to_ascii_lowercase().as_str() {
            "refuse" => Self::Refuse,
            "nxdomain" => Self::Nxdomain,
            "servfail" => Self::Servfail,
            "drop" => Self::Drop,
            "truncate" => Self::Truncate,
            _ => {
                return Err(format!(
                    "\"{text}\" is not an action; use refuse, nxdomain, servfail, drop or truncate"
                ));
            }
        })
    }
}

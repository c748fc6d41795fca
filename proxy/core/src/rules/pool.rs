//! Pools and their backends.

use schemars::JsonSchema;
use serde::Serialize;

use super::read::{self, RulesContext};
use super::{
    ConfigName, Egress, Endpoint, HttpPath, InterfaceName, Line, SourceAddress, is_default,
};
use crate::digest::Digest;
use crate::document::{Bounded, Number, or_default, required};
use crate::name::Name;

/// A query remembers which backends failed it in one 64-bit word.
pub const MAX_BACKENDS: usize = 64;

crate::table! {
    /// Backends that give the same answers, and how to talk to them.
    #[derive(Clone, Debug, JsonSchema, PartialEq, Serialize)]
    #[serde(deny_unknown_fields)]
    pub struct Pool as "a pool" in RulesContext<'_> {
        /// Their order matters only to `balance = "failover"`.
        #[schemars(length(min = 1, max = MAX_BACKENDS))]
        pub backends: Vec<BackendConfig> => read::backends,
        #[serde(default, skip_serializing_if = "is_default")]
        pub transport: BackendTransport,
        #[serde(default, skip_serializing_if = "is_default")]
        pub identity: Identity,
        #[serde(default, skip_serializing_if = "is_default")]
        pub balance: Balance,
        /// For the whole query, retries included.
        #[serde(default, skip_serializing_if = "is_default")]
        pub timeout_ms: Number<10, 60_000, 2000>,
        /// For each backend, all workers together. Health checks use one more.
        #[serde(default, skip_serializing_if = "is_default")]
        pub max_connections: Number<1, 1_000_000, 128>,
        #[serde(default, skip_serializing_if = "is_default")]
        pub cache: bool,
        /// How long past their TTL cached answers may serve while the pool fails.
        #[serde(default, skip_serializing_if = "is_default")]
        pub stale_seconds: Number<0, 604_800, 3600>,
        /// Whether `/readyz` needs this pool verified.
        #[serde(default = "yes", skip_serializing_if = "Clone::clone")]
        pub required: bool => or_default(true),
        #[serde(default, skip_serializing_if = "is_default")]
        pub ecs: Ecs,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub edns: Option<TenantOption>,
        #[serde(default, skip_serializing_if = "is_default")]
        pub tls: BackendTls,
        /// Where `transport = "https"` posts its queries.
        #[serde(default, skip_serializing_if = "is_default")]
        pub path: HttpPath,
        #[serde(default, skip_serializing_if = "is_default")]
        pub health: Health,
        /// The address that queries and probes are sent from.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub source: Option<SourceAddress>,
        /// The interface that they leave by.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub interface: Option<InterfaceName>,
        /// Their firewall mark, by which routing rules may choose a route. 0 is none.
        #[serde(default, skip_serializing_if = "is_default")]
        pub mark: Number<0, { u32::MAX }, 0>,
    }
    derived {
        #[serde(skip)]
        pub line: Line,
    }
}

impl Pool {
    pub fn egress(&self) -> Egress {
        Egress {
            source: self.source.map(|source| source.0),
            interface: self.interface.clone(),
            mark: (self.mark.0 != 0).then_some(self.mark.0),
        }
    }
}

#[derive(Clone, Debug, Eq, JsonSchema, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(untagged)]
#[schemars(rename = "Backend")]
pub enum BackendConfig {
    Plain(Endpoint),
    /// In the canonical form, only for a weight other than 1.
    Weighted(WeightedEndpoint),
}

crate::table! {
    #[derive(Clone, Debug, Eq, JsonSchema, Ord, PartialEq, PartialOrd, Serialize)]
    #[serde(deny_unknown_fields)]
    #[schemars(inline)]
    pub struct WeightedEndpoint as "a backend" in RulesContext<'_> {
        pub address: Endpoint => required("\"192.0.2.1:53\""),
        #[serde(default)]
        pub weight: Number<1, 1000, 1>,
    }
}

impl BackendConfig {
    pub fn endpoint(&self) -> &Endpoint {
        match self {
            Self::Plain(endpoint) => endpoint,
            Self::Weighted(weighted) => &weighted.address,
        }
    }

    pub fn weight(&self) -> u32 {
        match self {
            Self::Plain(_) => 1,
            Self::Weighted(weighted) => weighted.weight.0,
        }
    }
}

crate::keywords! {
    #[derive(Default)]
    pub enum BackendTransport { #[default] Tcp = "tcp", Udp = "udp", Tls = "tls", Https = "https" }
}

impl BackendTransport {
    pub fn is_encrypted(self) -> bool {
        matches!(self, Self::Tls | Self::Https)
    }
}

crate::keywords! {
    /// What a backend is told about who is asking.
    #[derive(Default)]
    pub enum Identity {
        #[default] ProxyTenant = "proxy-tenant",
        ProxyClient = "proxy-client",
        ProxyExact = "proxy-exact",
        Edns = "edns",
        None = "none",
    }
}

impl Identity {
    pub fn uses_header(self) -> bool {
        !matches!(self, Self::Edns | Self::None)
    }
}

crate::keywords! {
    #[derive(Default)]
    pub enum Balance {
        #[default] LeastOutstanding = "least-outstanding",
        RoundRobin = "round-robin",
        Failover = "failover",
        Hash = "hash",
    }
}

crate::keywords! {
    /// What happens to the client subnet option: removed, relayed, or set from the client's
    /// address.
    #[derive(Default)]
    pub enum Ecs { #[default] Strip = "strip", Pass = "pass", Set = "set" }
}

crate::table! {
    /// The option that `identity = "edns"` adds.
    #[derive(Clone, Debug, JsonSchema, PartialEq, Serialize)]
    #[serde(deny_unknown_fields)]
    #[schemars(rename = "KeyedOption")]
    pub struct TenantOption as "edns" in RulesContext<'_> {
        /// Lower codes belong to standard options, which the proxy edits itself.
        pub code: Bounded<u16, 256, 65_534> => required("65431"),
        /// A name from the settings' `[keys]`.
        pub key: ConfigName => required("\"backends\""),
    }
}

crate::table! {
    #[derive(Clone, Debug, Default, Eq, Hash, JsonSchema, PartialEq, Serialize)]
    #[serde(deny_unknown_fields)]
    pub struct BackendTls as "tls" in RulesContext<'_> {
        /// The name that the certificate must hold. Default: the backend's host name or address.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub name: Option<Name>,
        /// A PEM file of roots to trust, by path or digest. Default: the system's.
        #[serde(skip_serializing_if = "Option::is_none")]
        #[schemars(with = "Option<String>")]
        pub ca: Option<Digest>,
    }
}

crate::table! {
    #[derive(Clone, Debug, Default, JsonSchema, PartialEq, Serialize)]
    #[serde(deny_unknown_fields)]
    pub struct Health as "health" in RulesContext<'_> {
        /// The name whose A query verifies the pool. Default: the SOA of a zone that is routed to
        /// it.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub name: Option<Name>,
        /// Who asks. Default: a tenant that was granted the pool.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub tenant: Option<ConfigName>,
        /// Successes in a row that bring a backend back.
        #[serde(default, skip_serializing_if = "is_default")]
        pub rise: Number<1, 100, 2>,
        /// Failures in a row that take a backend out.
        #[serde(default, skip_serializing_if = "is_default")]
        pub fall: Number<1, 100, 3>,
    }
}

fn yes() -> bool {
    true
}

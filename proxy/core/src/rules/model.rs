//! The canonical form of a rule set. Its JSON, with defaults left out, is what the digest covers and the disk keeps,
//! so a new field needs a default that serialises to nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;
use std::sync::{Arc, LazyLock};

use schemars::JsonSchema;
use serde::Serialize;

use crate::diagnostic::ParseError;
use crate::digest::Digest;
use crate::document::Number;
use crate::name::Name;
use crate::net::Prefix;

/// The name of a tenant, pool or policy.
pub type ConfigName = Arc<str>;

/// Tenants, the pools that they are routed to, and the platform's policies.
#[derive(Clone, Debug, Default, JsonSchema, PartialEq, Serialize)]
pub struct RuleSet {
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub pools: BTreeMap<ConfigName, Arc<Pool>>,
    /// Platform policies. They run first, in this order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub policies: Vec<Arc<Policy>>,
    pub tenants: BTreeMap<ConfigName, Arc<Tenant>>,
}

/// Backends that give the same answers, and how to talk to them.
#[derive(Clone, Debug, JsonSchema, PartialEq, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Pool {
    /// Their order matters only to `balance = "failover"`.
    pub backends: Vec<BackendConfig>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub transport: BackendTransport,
    #[serde(default, skip_serializing_if = "is_default")]
    pub identity: Identity,
    #[serde(default, skip_serializing_if = "is_default")]
    pub balance: Balance,
    /// For the whole query, retries included.
    #[serde(default, skip_serializing_if = "is_default")]
    pub timeout_ms: Number<2000>,
    /// For each backend, all workers together. Health checks use one more.
    #[serde(default, skip_serializing_if = "is_default")]
    pub max_connections: Number<128>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub cache: bool,
    /// How long past their TTL cached answers may serve while the pool fails.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stale_seconds: Number<3600>,
    /// Whether `/readyz` needs this pool verified.
    #[serde(default = "yes", skip_serializing_if = "Clone::clone")]
    pub required: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub ecs: Ecs,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub edns: Option<TenantOption>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub tls: BackendTls,
    #[serde(default, skip_serializing_if = "is_default")]
    pub health: Health,
    #[serde(skip)]
    pub line: Line,
}

#[derive(Clone, Debug, Eq, JsonSchema, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(untagged, deny_unknown_fields)]
#[schemars(rename = "Backend")]
pub enum BackendConfig {
    Plain(Endpoint),
    Weighted { address: Endpoint, weight: u32 },
}

impl BackendConfig {
    pub fn endpoint(&self) -> &Endpoint {
        let (Self::Plain(address) | Self::Weighted { address, .. }) = self;
        address
    }

    pub fn weight(&self) -> u32 {
        if let Self::Weighted { weight, .. } = self {
            *weight
        } else {
            1
        }
    }
}

#[derive(Clone, Eq, Ord, PartialEq, PartialOrd)]
pub enum Endpoint {
    Address(SocketAddr),
    Host(String, u16),
}

impl Endpoint {
    pub fn parse(text: &str, default_port: u16) -> Result<Self, ParseError> {
        let bad = || {
            ParseError::new(
                "is not a backend",
                "write it like 192.0.2.1:53, [fd00::1]:53 or dns.example:53",
            )
        };
        let bare = text
            .trim_start_matches('[')
            .trim_end_matches(']')
            .parse::<IpAddr>();
        if let Ok(mut address) = text
            .parse()
            .or(bare.map(|ip| SocketAddr::new(ip, default_port)))
        {
            address.set_ip(address.ip().to_canonical());
            let is_usable = address.port() != 0 && !address.ip().is_unspecified();
            return is_usable.then_some(Self::Address(address)).ok_or_else(bad);
        }
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) => (
                host,
                port.parse()
                    .ok()
                    .filter(|port| *port != 0)
                    .ok_or_else(bad)?,
            ),
            None => (text, default_port),
        };
        let host = host.parse::<Name>().map_err(|_| bad())?.to_string();
        let is_host = host
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
            && host.bytes().any(|byte| byte.is_ascii_alphabetic());
        is_host.then_some(Self::Host(host, port)).ok_or_else(bad)
    }
}

impl FromStr for Endpoint {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        Self::parse(text, 53)
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Host(host, port) => write!(f, "{host}:{port}"),
        }
    }
}

crate::as_text!(
    Endpoint,
    "An address or a host name, with a port unless it is 53 (853 for TLS)."
);

crate::keywords! {
    #[derive(Default)]
    pub enum BackendTransport { #[default] Tcp = "tcp", Udp = "udp", Tls = "tls" }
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
    /// What happens to the client subnet option: removed, relayed, or set from the client's address.
    #[derive(Default)]
    pub enum Ecs { #[default] Strip = "strip", Pass = "pass", Set = "set" }
}

/// The option that `identity = "edns"` adds.
#[derive(Clone, Debug, JsonSchema, PartialEq, Serialize)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "KeyedOption")]
pub struct TenantOption {
    pub code: u16,
    /// A name from the settings' `[keys]`.
    pub key: ConfigName,
}

#[derive(Clone, Debug, Default, Eq, Hash, JsonSchema, PartialEq, Serialize)]
#[serde(deny_unknown_fields)]
pub struct BackendTls {
    /// The name that the certificate must hold. Default: the backend's host name or address.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<Name>,
    /// A PEM file of roots to trust, by path or digest. Default: the system's.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub ca: Option<Digest>,
}

#[derive(Clone, Debug, Default, JsonSchema, PartialEq, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Health {
    /// The name whose A query verifies the pool. Default: the SOA of a zone that is routed to it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<Name>,
    /// Who asks. Default: a tenant that was granted the pool.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tenant: Option<ConfigName>,
    /// Successes in a row that bring a backend back.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rise: Number<2>,
    /// Failures in a row that take a backend out.
    #[serde(default, skip_serializing_if = "is_default")]
    pub fall: Number<3>,
}

#[derive(Clone, Debug, JsonSchema, PartialEq, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Tenant {
    /// The same name with another id is another tenant.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<ConfigName>,
    /// Whoever asks one of these, and is in `clients`, is this tenant.
    pub addresses: Vec<Prefix>,
    /// Default: loopback, link-local and private ranges.
    #[serde(
        default = "default_clients",
        skip_serializing_if = "is_default_clients"
    )]
    pub clients: Arc<[Prefix]>,
    #[serde(
        default,
        skip_serializing_if = "Vec::is_empty",
        serialize_with = "as_map"
    )]
    #[schemars(with = "BTreeMap<String, String>")]
    pub labels: Labels,
    /// Pools granted to its policies, beside those in its routes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pools: Vec<ConfigName>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub limits: Limits,
    /// Whether it gets series of its own in `/metrics`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub metrics: bool,
    /// The longest zone that holds a name decides.
    #[serde(
        default,
        skip_serializing_if = "Vec::is_empty",
        serialize_with = "as_map"
    )]
    #[schemars(with = "BTreeMap<String, Route>")]
    pub routes: Vec<(Name, Route)>,
    /// The tenant's own policies. They run after the platform's, in this order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub policies: Vec<Arc<Policy>>,
    #[serde(skip)]
    pub line: Line,
}

/// Sorted by key. Small maps are vectors here, because there is one for each of very many tenants.
pub type Labels = Vec<(Box<str>, Box<str>)>;

impl Tenant {
    pub fn route(&self, zone: &Name) -> Option<&Route> {
        self.routes
            .binary_search_by(|(known, _)| known.cmp(zone))
            .ok()
            .map(|at| &self.routes[at].1)
    }

    /// Every pool that its queries may reach; some may repeat.
    pub fn granted_pools(&self) -> impl Iterator<Item = &ConfigName> {
        self.pools
            .iter()
            .chain(self.routes.iter().filter_map(|(_, route)| route.pool()))
    }

    pub fn is_granted(&self, pool: &str) -> bool {
        self.granted_pools().any(|granted| &**granted == pool)
    }
}

#[derive(Clone, Debug, Default, JsonSchema, PartialEq, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Limits {
    /// Queries a second, all workers together.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub qps: Option<u32>,
    /// Queries a second from one client address.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client_qps: Option<u32>,
    /// Queries waiting for a backend, counted per worker.
    #[serde(default, skip_serializing_if = "is_default")]
    pub in_flight: Number<1024>,
}

#[derive(Clone, Debug, JsonSchema, PartialEq, Serialize)]
#[serde(untagged, deny_unknown_fields)]
pub enum Route {
    Pool(ConfigName),
    Action { action: Action },
}

impl Route {
    pub fn pool(&self) -> Option<&ConfigName> {
        if let Self::Pool(pool) = self {
            Some(pool)
        } else {
            None
        }
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pool(pool) => write!(f, "pool {pool}"),
            Self::Action { action } => action.fmt(f),
        }
    }
}

crate::keywords! {
    pub enum Action { Refuse = "refuse", Nxdomain = "nxdomain", Servfail = "servfail" }
}

#[derive(Clone, Debug, JsonSchema, PartialEq, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Policy {
    pub name: ConfigName,
    /// `builtin:NAME`, the path of a `.wasm` component, or `sha256:HEX`.
    #[schemars(with = "String")]
    pub module: Module,
    /// Platform policies only: the labels that a tenant must have. Empty selects every tenant.
    #[serde(
        default,
        skip_serializing_if = "Vec::is_empty",
        serialize_with = "as_map"
    )]
    #[schemars(with = "BTreeMap<String, String>")]
    pub select: Labels,
    /// Given to the policy as JSON. The policy checks them when the rules are applied.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "serde_json::Map<String, serde_json::Value>")]
    pub settings: Settings,
    /// Name and address lists that the policy may look in, each by path or digest.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(with = "BTreeMap<String, String>")]
    pub lists: BTreeMap<ConfigName, Digest>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub on_failure: OnFailure,
    #[serde(default, skip_serializing_if = "is_default")]
    pub mode: Mode,
    /// Covers module, settings and lists: all that an instance is made from.
    #[serde(skip)]
    pub fingerprint: Digest,
    #[serde(skip)]
    pub line: Line,
}

impl Policy {
    pub fn selects(&self, tenant: &Tenant) -> bool {
        self.select
            .iter()
            .all(|label| tenant.labels.contains(label))
    }
}

/// A policy's settings, as compact JSON with sorted keys.
#[derive(Clone, Debug)]
pub struct Settings(pub Box<serde_json::value::RawValue>);

impl Settings {
    pub fn new(json: &serde_json::Value) -> Self {
        Self(serde_json::value::to_raw_value(json).expect("a JSON value can be written"))
    }

    pub fn json(&self) -> &str {
        self.0.get()
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self::new(&serde_json::json!({}))
    }
}

impl PartialEq for Settings {
    fn eq(&self, other: &Self) -> bool {
        self.json() == other.json()
    }
}

impl Serialize for Settings {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(serializer)
    }
}

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Module {
    Builtin(Builtin),
    Stored(Digest),
}

impl fmt::Display for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Builtin(name) => write!(f, "builtin:{name}"),
            Self::Stored(digest) => digest.fmt(f),
        }
    }
}

impl Serialize for Module {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

crate::keywords! {
    pub enum Builtin {
        Router = "router",
        Blocklist = "blocklist",
        Records = "records",
        RateLimit = "rate-limit",
        Split = "split",
        RebindGuard = "rebind-guard",
    }
}

crate::keywords! {
    /// What a query gets when the policy fails on it.
    #[derive(Default)]
    pub enum OnFailure { #[default] Servfail = "servfail", Refuse = "refuse", Pass = "pass" }
}

crate::keywords! {
    /// In shadow mode a policy's verdicts are counted and sampled, but not obeyed.
    #[derive(Default)]
    pub enum Mode { #[default] Enforce = "enforce", Shadow = "shadow" }
}

/// Where something was written, for errors. It is no part of what was written, so all lines are equal.
#[derive(Clone, Copy, Debug, Default)]
pub struct Line(pub u32);

impl PartialEq for Line {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl RuleSet {
    pub fn canonical_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a rule set has only string keys")
    }

    pub fn all_policies(&self) -> impl Iterator<Item = &Arc<Policy>> {
        self.policies
            .iter()
            .chain(self.tenants.values().flat_map(|tenant| &tenant.policies))
    }

    /// The modules, lists and certificates that it names by digest.
    pub fn files(&self) -> BTreeSet<Digest> {
        let mut files: BTreeSet<Digest> =
            self.pools.values().filter_map(|pool| pool.tls.ca).collect();
        for policy in self.all_policies() {
            files.extend(policy.lists.values());
            if let Module::Stored(digest) = policy.module {
                files.insert(digest);
            }
        }
        files
    }
}

pub fn default_clients() -> Arc<[Prefix]> {
    // Sorted, as every set of prefixes is.
    const RANGES: [&str; 8] = [
        "10.0.0.0/8",
        "127.0.0.0/8",
        "169.254.0.0/16",
        "172.16.0.0/12",
        "192.168.0.0/16",
        "::1",
        "fc00::/7",
        "fe80::/10",
    ];
    static CLIENTS: LazyLock<Arc<[Prefix]>> = LazyLock::new(|| {
        RANGES
            .iter()
            .map(|range| range.parse().expect("a valid prefix"))
            .collect()
    });
    CLIENTS.clone()
}

fn is_default_clients(clients: &Arc<[Prefix]>) -> bool {
    *clients == default_clients()
}

pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

fn yes() -> bool {
    true
}

fn as_map<K: Serialize, V: Serialize, S: serde::Serializer>(
    pairs: &[(K, V)],
    out: S,
) -> Result<S::Ok, S::Error> {
    out.collect_map(pairs.iter().map(|(key, value)| (key, value)))
}

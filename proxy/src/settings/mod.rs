//! `namegate.toml`: what describes the process. It is read at every start, and is no part of the rule set.

mod read;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use namegate_core::client::Transport;
use namegate_core::document::Number;
use namegate_core::net::Prefix;
use schemars::JsonSchema;

/// The settings of one namegate process. Relative paths start at the file that names them.
#[derive(Clone, Debug, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// Holds the retained rules, their modules and the gates. Default: `state`.
    #[serde(default)]
    pub state_dir: PathBuf,
    /// A rule set to apply at start and on SIGHUP, if it has changed.
    pub rules: Option<PathBuf>,
    /// Also apply `rules` whenever it changes.
    #[serde(default)]
    pub watch: bool,
    /// Default: the CPUs that this process may use, at most 4.
    #[schemars(with = "Option<u16>")]
    pub workers: usize,
    pub listen: Vec<Listen>,
    pub tls: Option<Tls>,
    #[serde(default)]
    pub admin: Admin,
    pub metrics: Option<Metrics>,
    /// Files of secrets that rules may name.
    #[serde(default)]
    pub keys: BTreeMap<String, PathBuf>,
    #[serde(default)]
    pub limits: Limits,
    #[serde(default)]
    pub shutdown: Shutdown,
    #[serde(default)]
    pub log: Log,
    #[serde(default)]
    pub resolver: Resolver,
    pub dnstap: Option<Dnstap>,
}

#[derive(Clone, Debug, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Listen {
    pub address: SocketAddr,
    /// Default: udp and tcp.
    #[serde(default)]
    pub protocols: Vec<Transport>,
    /// Makes this listener demand a PROXY v2 header, and take it only from these peers.
    #[schemars(with = "Option<Vec<Prefix>>")]
    pub proxy_from: Option<std::sync::Arc<[Prefix]>>,
}

#[derive(Clone, Debug, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    /// For clients that name no server, or one that no other certificate covers.
    #[serde(flatten)]
    pub default: Certificate,
    /// Chosen by the name that the client asks for (SNI).
    #[serde(default)]
    pub more: Vec<Certificate>,
}

#[derive(Clone, Debug, JsonSchema)]
pub struct Certificate {
    /// The chain, in PEM, leaf first.
    pub certificate: PathBuf,
    pub key: PathBuf,
}

#[derive(Clone, Debug, Default, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Admin {
    /// Default: `admin.sock` in the state directory.
    pub socket: PathBuf,
}

#[derive(Clone, Debug, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Metrics {
    /// Serves /metrics, /healthz, /servingz and /readyz. It is read-only.
    pub address: SocketAddr,
}

#[derive(Clone, Debug, Default, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// Client connections of all kinds. It is lowered to half of the descriptor limit if need be.
    pub connections: Number<10_000>,
    pub connections_per_tenant: Number<2500>,
    pub connections_per_client: Number<256>,
    /// Queries in flight on one connection.
    pub streams: Number<256>,
    /// For a connection that sends no whole query, or reads no reply.
    pub idle_timeout_ms: Number<10_000>,
    /// For a PROXY header, a TLS or QUIC handshake, or the rest of a DoQ or DoH request.
    pub handshake_timeout_ms: Number<5000>,
    /// For all tenants together.
    pub cache_mb: Number<64>,
    /// Make every DoQ client prove its address first. Otherwise that is asked only while many handshakes are open.
    pub quic_retry: bool,
}

#[derive(Clone, Debug, Default, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Shutdown {
    /// How long to go on serving after SIGTERM with /servingz off, for a load balancer to notice.
    pub delay_ms: Number<0>,
    /// How long queries in flight then get to finish.
    pub timeout_ms: Number<3000>,
}

#[derive(Clone, Debug, Default, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Log {
    pub format: LogFormat,
    pub level: LogLevel,
}

namegate_core::keywords! {
    /// `auto` is text on a terminal, and JSON elsewhere.
    #[derive(Default)]
    pub enum LogFormat { #[default] Auto = "auto", Text = "text", Json = "json" }
}

namegate_core::keywords! {
    #[derive(Default)]
    pub enum LogLevel { Error = "error", Warn = "warn", #[default] Info = "info", Debug = "debug" }
}

#[derive(Clone, Debug, Default, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Resolver {
    /// Where backends' host names are looked up. Default: those in /etc/resolv.conf, except this proxy.
    pub servers: Vec<SocketAddr>,
}

/// Set one of `socket` and `file`.
#[derive(Clone, Debug, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Dnstap {
    pub socket: Option<PathBuf>,
    pub file: Option<PathBuf>,
    /// Log one query in this many.
    #[serde(default)]
    pub sample: Number<1>,
    /// Default: all tenants, and queries that have none.
    #[serde(default)]
    pub tenants: Vec<String>,
}

/// The CPUs that this process may use, at most 4.
pub fn default_workers() -> usize {
    std::thread::available_parallelism().map_or(1, |cpus| cpus.get().min(4))
}

pub fn millis<const N: u32>(number: Number<N>) -> Duration {
    Duration::from_millis(number.0.into())
}

impl Settings {
    /// Whether a query sent to `address` would come back to this proxy.
    pub fn listens_on(&self, address: SocketAddr) -> bool {
        // Only a local address can be bound, an AnyIP one included.
        let is_local = || std::net::UdpSocket::bind((address.ip(), 0)).is_ok();
        self.listen.iter().map(|listen| listen.address).any(|own| {
            let covers_family = own.is_ipv6() || address.is_ipv4();
            own.port() == address.port()
                && (own.ip() == address.ip()
                    || (own.ip().is_unspecified() && covers_family && is_local()))
        })
    }
}

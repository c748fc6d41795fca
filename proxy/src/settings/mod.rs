//! `namegate.toml`: what describes the process. It is read at every start, and is no part of the
//! rule set.

mod fleet;
mod policy;
mod read;

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, UdpSocket};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use namegate_core::client::Transport;
use namegate_core::document::{BaseDirectory, Bounded, Number, Reader, required};
use namegate_core::net::Prefix;
use namegate_core::table;
use namegate_sandbox::ModuleLimits;
use schemars::JsonSchema;

pub use self::fleet::Fleet;
use self::policy::PolicyLimits;

table! {
    /// The settings of one namegate process. Relative paths start at the file that names them.
    #[derive(Clone, Debug, JsonSchema)]
    #[serde(deny_unknown_fields)]
    #[schemars(extend("anyOf" = [{ "required": ["listen"] }, { "required": ["fleet"] }]))]
    pub struct Settings as "the settings" in BaseDirectory {
        /// Holds the retained rules, their modules and the gates. Default: `state`.
        #[serde(default)]
        pub state_dir: PathBuf => read::state_dir,
        /// A rule set to apply at start and on SIGHUP, if it has changed.
        pub rules: Option<PathBuf>,
        /// Also apply `rules` whenever it changes.
        #[serde(default)]
        pub watch: bool,
        /// Default: the CPUs that this process may use, at most 4.
        #[schemars(with = "Option<WorkerCount>")]
        pub workers: usize => read::workers,
        /// Only a fleet's publisher may leave it out.
        #[serde(default)]
        pub listen: Vec<Listen> => read::listeners,
        pub tls: Option<Tls>,
        #[serde(default)]
        pub admin: Admin,
        pub metrics: Option<Metrics>,
        /// Files of secrets that rules may name.
        #[serde(default)]
        pub keys: BTreeMap<String, PathBuf> => read::keys,
        #[serde(default)]
        pub limits: Limits,
        #[serde(default)]
        pub history: History,
        #[serde(default)]
        pub shutdown: Shutdown,
        #[serde(default)]
        pub log: Log,
        #[serde(default)]
        pub resolver: Resolver,
        pub query_log: Option<QueryLog>,
        pub dnstap: Option<Dnstap> => read::dnstap,
        pub fleet: Option<Fleet> => fleet::read,
    }
}

table! {
    #[derive(Clone, Debug, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct Listen as "a listener" in BaseDirectory {
        pub address: SocketAddr => required("\"0.0.0.0:53\""),
        /// Default: udp and tcp.
        #[serde(default)]
        pub protocols: Vec<Transport> => read::protocols,
        /// Makes this listener demand a PROXY v2 header, and take it only from these peers.
        #[schemars(with = "Option<Vec<Prefix>>")]
        pub proxy_from: Option<Arc<[Prefix]>> => read::proxy_from,
    }
}

table! {
    #[derive(Clone, Debug, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct Tls as "[tls]" in BaseDirectory {
        /// The chain, in PEM, leaf first. It serves clients that ask for no name in `more`.
        pub certificate: PathBuf => required("\"cert.pem\""),
        pub key: PathBuf => required("\"key.pem\""),
        /// Chosen by the name that the client asks for (SNI).
        #[serde(default)]
        pub more: Vec<Certificate>,
    }
}

table! {
    #[derive(Clone, Debug, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct Certificate as "a certificate" in BaseDirectory {
        /// The chain, in PEM, leaf first.
        pub certificate: PathBuf => required("\"cert.pem\""),
        pub key: PathBuf => required("\"key.pem\""),
    }
}

table! {
    #[derive(Clone, Debug, Default, JsonSchema)]
    #[serde(default, deny_unknown_fields)]
    pub struct Admin as "[admin]" in BaseDirectory {
        /// Default: `admin.sock` in the state directory.
        pub socket: PathBuf,
    }
}

table! {
    #[derive(Clone, Debug, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct Metrics as "[metrics]" in BaseDirectory {
        /// Serves /metrics, /healthz, /servingz and /readyz. It is read-only.
        pub address: SocketAddr => Reader::value,
    }
}

table! {
    #[derive(Clone, Debug, Default, JsonSchema)]
    #[serde(default, deny_unknown_fields)]
    pub struct Limits as "[limits]" in BaseDirectory {
        /// Client connections of all kinds. It is lowered to half of the descriptor limit if need
        /// be.
        pub connections: Number<1, 10_000_000, 10_000>,
        pub connections_per_tenant: Number<1, 10_000_000, 2500>,
        pub connections_per_client: Number<1, 10_000_000, 256>,
        /// Queries in flight on one connection.
        pub streams: Number<1, 10_000, 256>,
        /// For a connection that sends no whole query, or reads no reply.
        pub idle_timeout_ms: Number<100, 3_600_000, 10_000>,
        /// For a PROXY header, a TLS or QUIC handshake, or the rest of a DoQ or DoH request.
        pub handshake_timeout_ms: Number<100, 60_000, 5000>,
        /// For all tenants together.
        pub cache_mb: Number<1, 1_000_000, 64>,
        /// Replies that wait for TCP, DoT, DoH and DoQ clients to take them. Default: a sixteenth of
        /// the memory limit, from 4 to 128.
        pub unsent_mb: Option<Bounded<u32, 1, 1_000_000>>,
        /// The memory of all policies on all workers. Default: a quarter of the memory limit.
        pub policy_memory_mb: Option<Bounded<u32, 1, 1_000_000>>,
        pub policy: PolicyLimits,
        /// Make every DoQ client prove its address first. Otherwise that is asked only while many
        /// handshakes are open.
        pub quic_retry: bool,
        /// A change that withdraws from more tenants is rejected, unless it names a limit of its
        /// own. Default: no limit.
        pub withdrawals: Option<Bounded<u32, 0, 100_000_000>>,
    }
}

table! {
    #[derive(Clone, Debug, Default, JsonSchema)]
    #[serde(default, deny_unknown_fields)]
    pub struct History as "[history]" in BaseDirectory {
        /// How many earlier rule sets are kept for `namegate rollback`. With 0, none is.
        pub rule_sets: Number<0, 1000, 20>,
    }
}

table! {
    #[derive(Clone, Debug, Default, JsonSchema)]
    #[serde(default, deny_unknown_fields)]
    pub struct Shutdown as "[shutdown]" in BaseDirectory {
        /// How long to go on serving after SIGTERM with /servingz off, for a load balancer to
        /// notice.
        pub delay_ms: Number<0, 600_000, 0>,
        /// How long queries in flight then get to finish.
        pub timeout_ms: Number<0, 600_000, 3000>,
    }
}

table! {
    #[derive(Clone, Debug, Default, JsonSchema)]
    #[serde(default, deny_unknown_fields)]
    pub struct Log as "[log]" in BaseDirectory {
        pub format: LogFormat,
        pub level: LogLevel,
    }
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

table! {
    #[derive(Clone, Debug, Default, JsonSchema)]
    #[serde(default, deny_unknown_fields)]
    pub struct Resolver as "[resolver]" in BaseDirectory {
        /// Where backends' host names are looked up. Default: those in /etc/resolv.conf, except
        /// this proxy.
        pub servers: Vec<SocketAddr>,
    }
}

table! {
    #[derive(Clone, Debug, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct QueryLog as "[query_log]" in BaseDirectory {
        /// Gets a line of JSON for each query of the tenants that set `log = true`.
        pub file: PathBuf => required("\"queries.log\""),
    }
}

table! {
    /// Set one of `socket` and `file`. It gets every query of the tenants that set `log = true`, and
    /// of the other queries those that `sample` and `tenants` choose.
    #[derive(Clone, Debug, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct Dnstap as "[dnstap]" in BaseDirectory {
        pub socket: Option<PathBuf>,
        pub file: Option<PathBuf>,
        /// Log one query in this many.
        #[serde(default)]
        pub sample: Number<1, 1_000_000, 1>,
        /// Default: all tenants, and queries that have none.
        #[serde(default)]
        pub tenants: Vec<String>,
        /// Leave out all but the tenants that set `log = true`.
        #[serde(default)]
        pub only_logged: bool,
    }
}

impl Tls {
    /// For clients that name no server, or one that no other certificate covers.
    pub fn default_certificate(&self) -> Certificate {
        Certificate {
            certificate: self.certificate.clone(),
            key: self.key.clone(),
        }
    }
}

/// In a container, Docker redirects this to its own resolver, so no listener ever gets it.
const DOCKER_RESOLVER: SocketAddr =
    SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::new(127, 0, 0, 11), 53));

type WorkerCount = Bounded<u16, 1, 256>;

/// The CPUs that this process may use, at most 4.
pub fn default_workers() -> usize {
    std::thread::available_parallelism().map_or(1, |cpus| cpus.get().min(4))
}

pub fn millis<const MIN: u32, const MAX: u32, const DEFAULT: u32>(
    number: Number<MIN, MAX, DEFAULT>,
) -> Duration {
    Duration::from_millis(number.0.into())
}

impl Settings {
    pub fn module_limits(&self) -> ModuleLimits {
        (&self.limits.policy).into()
    }

    /// Whether a query sent to `address` would come back to this proxy.
    pub fn listens_on(&self, address: SocketAddr) -> bool {
        let is_local = || address != DOCKER_RESOLVER && is_of_this_host(address);
        self.listen.iter().map(|listen| listen.address).any(|own| {
            let covers_family = own.is_ipv6() || address.is_ipv4();
            // A link-local address is another one on each interface.
            let is_other_link = match (own, address) {
                (SocketAddr::V6(own), SocketAddr::V6(other)) => {
                    own.ip().is_unicast_link_local() && own.scope_id() != other.scope_id()
                }
                _ => false,
            };
            own.port() == address.port()
                && !is_other_link
                && (own.ip() == address.ip()
                    || (own.ip().is_unspecified() && covers_family && is_local()))
        })
    }
}

/// It sends nothing. That an address can be bound proves nothing, since `ip_nonlocal_bind` lets any.
fn is_of_this_host(address: SocketAddr) -> bool {
    let source_from = |bound: SocketAddr| {
        let socket = UdpSocket::bind(bound)?;
        socket.connect(address)?;
        socket.local_addr()
    };
    match address {
        _ if address.ip().is_unspecified() => true,
        // IPv4 finds a route only from a local address, an AnyIP one included.
        SocketAddr::V4(_) => source_from((address.ip(), 0).into()).is_ok(),
        // IPv6 takes any source, but chooses the destination itself if that is local.
        SocketAddr::V6(_) => source_from((Ipv6Addr::UNSPECIFIED, 0).into())
            .is_ok_and(|source| source.ip() == address.ip()),
    }
}

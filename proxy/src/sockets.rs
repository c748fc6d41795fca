//! Binds the listening sockets, or adopts them from the process that this one replaces.

mod unix;

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::sync::Arc;

use namegate_core::client::Transport;
use namegate_core::keyword::Keyword;
use namegate_core::net::Prefix;
use socket2::{Domain, SockRef, Socket, Type};

pub use self::unix::{connect_takeover, connect_unix};
use crate::error::FixableError;
use crate::settings::{Listen, Settings};
use crate::sys;

const BACKLOG: i32 = 4096;
/// A port that the system chose for UDP may be taken for TCP, so port 0 is tried again.
const PORT_RETRIES: usize = 8;
const TAKEOVER_PURPOSE: &str = "takeover";
const METRICS: &str = "metrics";

/// Descriptors by what they are for, as [`Sockets::for_new_process`] names them. A
/// process reads the names that the previous release wrote, so they never change.
pub type Inheritance = Vec<(String, OwnedFd)>;

/// One protocol at one address.
pub struct Listener {
    pub transport: Transport,
    /// With its real port, where the settings said 0.
    pub address: SocketAddr,
    pub proxy_from: Option<Arc<[Prefix]>>,
    /// At least one for each worker; DoQ has one in all.
    pub sockets: Vec<Socket>,
    purpose: String,
}

/// A takeover may widen an address to a wildcard. The kernel goes on giving the narrower address's
/// traffic to the old sockets while anyone holds them, so they are kept and served as well.
pub struct Sockets {
    /// Those of the settings, and then the narrower ones.
    pub listeners: Vec<Listener>,
    configured: usize,
    /// In the same order, each with its purpose.
    pub metrics: Vec<(String, Socket)>,
    pub admin: UnixListener,
    pub takeover: UnixListener,
    admin_purpose: String,
}

/// Whether an IPv6 wildcard takes IPv4 too.
#[derive(Clone, Copy, PartialEq)]
enum Ipv6Mode {
    DualStack,
    V6Only,
}

/// Whether other sockets may bind the same port (SO_REUSEPORT).
#[derive(Clone, Copy, PartialEq)]
enum PortUse {
    Exclusive,
    Shared,
}

impl Sockets {
    /// Closes the inherited sockets that the settings no longer cover.
    pub fn open(settings: &Settings, inherited: Inheritance) -> anyhow::Result<Self> {
        let mut opener = Opener::new(settings, inherited)?;
        let mut listeners = Vec::new();
        for (index, listen) in settings.listen.iter().enumerate() {
            let mut opened = opener.open_listeners(index, listen);
            for _ in 0..PORT_RETRIES {
                if opened.is_ok() || listen.address.port() != 0 {
                    break;
                }
                opened = opener.open_listeners(index, listen);
            }
            listeners.extend(opened?);
        }
        let configured = listeners.len();
        for index in 0..configured {
            let narrower = opener.narrower_listeners(&listeners[index])?;
            listeners.extend(narrower);
        }
        let metrics = opener.open_metrics()?;

        let admin_path = &settings.admin.socket;
        let admin_purpose = format!("admin {}", std::path::absolute(admin_path)?.display());
        let admin = match take(&mut opener.inherited, &admin_purpose).pop() {
            Some(adopted) => adopted.into(),
            None => unix::bind_admin(admin_path)?,
        };
        let takeover = match take(&mut opener.inherited, TAKEOVER_PURPOSE).pop() {
            Some(adopted) => adopted.into(),
            None => unix::bind_takeover(settings)?,
        };
        Ok(Self {
            listeners,
            configured,
            metrics,
            admin,
            takeover,
            admin_purpose,
        })
    }

    /// The listeners that the settings name.
    pub fn configured(&self) -> &[Listener] {
        &self.listeners[..self.configured]
    }

    pub fn metrics_address(&self) -> Option<SocketAddr> {
        local_address(&self.metrics.first()?.1).ok()
    }

    /// A copy of each descriptor, for the process that takes over.
    pub fn for_new_process(&self) -> io::Result<Inheritance> {
        let mut sockets = Vec::new();
        for listener in &self.listeners {
            for socket in &listener.sockets {
                sockets.push((listener.purpose.as_str(), socket.as_fd()));
            }
        }
        for (purpose, socket) in &self.metrics {
            sockets.push((purpose, socket.as_fd()));
        }
        sockets.push((&self.admin_purpose, self.admin.as_fd()));
        sockets.push((TAKEOVER_PURPOSE, self.takeover.as_fd()));

        let mut copies = Inheritance::new();
        for (purpose, socket) in sockets {
            copies.push((purpose.to_owned(), socket.try_clone_to_owned()?));
        }
        Ok(copies)
    }
}

pub fn take(inherited: &mut Inheritance, purpose: &str) -> Vec<OwnedFd> {
    inherited
        .extract_if(.., |(known, _)| known == purpose)
        .map(|(_, socket)| socket)
        .collect()
}

/// Whether this host has yet to get `address`.
pub fn is_absent(mut address: SocketAddr) -> bool {
    address.set_port(0);
    UdpSocket::bind(address).is_err_and(|error| error.kind() == io::ErrorKind::AddrNotAvailable)
}

struct Opener<'a> {
    settings: &'a Settings,
    /// What has not been adopted yet.
    inherited: Inheritance,
    /// A copy of all that was inherited. Empty unless this is a takeover.
    of_old_process: Inheritance,
}

/// One address that is to be bound.
#[derive(Clone, Copy)]
struct Wanted<'a> {
    /// A transport, or the metrics. Its sockets' purposes start with this word.
    what: &'a str,
    address: SocketAddr,
    kind: Type,
    mode: Ipv6Mode,
}

impl Wanted<'_> {
    /// The address of an inherited socket, if that has the same job and port.
    fn shares_port_with(&self, (purpose, socket): &(String, OwnedFd)) -> Option<SocketAddr> {
        let address = SockRef::from(socket).local_addr().ok()?.as_socket()?;
        let has_same_job = purpose.split(' ').next() == Some(self.what);
        (has_same_job && address.port() == self.address.port()).then_some(address)
    }

    fn covers(&self, other: SocketAddr) -> bool {
        let takes_family = self.address.is_ipv4() == other.is_ipv4()
            || (self.address.is_ipv6() && self.mode == Ipv6Mode::DualStack);
        self.address == other || (self.address.ip().is_unspecified() && takes_family)
    }
}

impl<'a> Opener<'a> {
    fn new(settings: &'a Settings, inherited: Inheritance) -> io::Result<Self> {
        let mut of_old_process = Inheritance::new();
        for (purpose, socket) in &inherited {
            of_old_process.push((purpose.clone(), socket.try_clone()?));
        }
        Ok(Self {
            settings,
            inherited,
            of_old_process,
        })
    }

    fn is_takeover(&self) -> bool {
        !self.of_old_process.is_empty()
    }

    fn wanted(&self, transport: Transport, address: SocketAddr) -> Wanted<'static> {
        // `[::]` serves IPv4 too, unless the settings give IPv4 a listener of its own on that port.
        let mut others = self.settings.listen.iter().map(|other| other.address);
        let has_ipv4_listener = others.any(|it| it.is_ipv4() && it.port() == address.port());
        Wanted {
            what: transport.as_str(),
            address,
            kind: if transport.is_datagram() {
                Type::DGRAM
            } else {
                Type::STREAM
            },
            mode: if has_ipv4_listener {
                Ipv6Mode::V6Only
            } else {
                Ipv6Mode::DualStack
            },
        }
    }

    fn open_listeners(&mut self, index: usize, listen: &Listen) -> anyhow::Result<Vec<Listener>> {
        let mut address = listen.address;
        let which = if address.port() == 0 {
            format!("{address} {index}")
        } else {
            address.to_string()
        };
        let mut listeners = Vec::new();
        for &transport in &listen.protocols {
            let purpose = format!("{transport} {which}");
            let adopted = take(&mut self.inherited, &purpose);
            let mut sockets = adopted.into_iter().map(Socket::from).collect();
            // The entry's later protocols get the port that its first one got.
            let wanted = Wanted {
                address,
                ..self.wanted(transport, listen.address)
            };
            address = self
                .bind_missing(&mut sockets, transport, wanted)
                .map_err(|error| self.explain(wanted.what, listen.address, error))?;
            listeners.push(Listener {
                transport,
                address,
                proxy_from: listen.proxy_from.clone(),
                sockets,
                purpose,
            });
        }
        Ok(listeners)
    }

    /// Adds the sockets that a listener lacks, and gives the address that they all have.
    fn bind_missing(
        &self,
        sockets: &mut Vec<Socket>,
        transport: Transport,
        mut wanted: Wanted<'_>,
    ) -> io::Result<SocketAddr> {
        if let Some(adopted) = sockets.first() {
            wanted.address = local_address(adopted)?;
        } else {
            let first = self.bind_first(wanted)?;
            wanted.address = local_address(&first)?;
            if transport == Transport::Doq || first.reuse_port()? {
                sockets.push(first);
            }
        }
        while transport != Transport::Doq && sockets.len() < self.settings.workers {
            sockets.push(bind(wanted, PortUse::Shared)?);
        }
        Ok(wanted.address)
    }

    /// SO_REUSEPORT would let a second proxy share the port in silence, so the first socket has it
    /// only if the old process is in its way.
    fn bind_first(&self, wanted: Wanted<'_>) -> io::Result<Socket> {
        if is_absent(wanted.address) {
            // The new process would not serve, where the old one does.
            if self.is_takeover() {
                return Err(io::Error::from_raw_os_error(libc::EADDRNOTAVAIL));
            }
            let Wanted { what, address, .. } = wanted;
            tracing::warn!(protocol = what, %address, "this host lacks the address; it is served once it appears");
        }
        let error = match bind(wanted, PortUse::Exclusive) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => error,
            bound => return bound,
        };
        let in_the_way = self
            .of_old_process
            .iter()
            .filter(|it| wanted.shares_port_with(it).is_some());
        let in_the_way: Vec<_> = in_the_way.collect();
        if in_the_way.is_empty() || self.overlaps_in_settings(wanted) {
            return Err(error);
        }
        for (_, socket) in in_the_way {
            SockRef::from(socket).set_reuse_port(true)?;
        }
        bind(wanted, PortUse::Shared)
    }

    /// Such settings could not start afresh, so they must not take over either.
    fn overlaps_in_settings(&self, wanted: Wanted<'_>) -> bool {
        self.settings.listen.iter().any(|listen| {
            let mut others = listen
                .protocols
                .iter()
                .map(|it| self.wanted(*it, listen.address));
            others.any(|other| {
                other.kind == wanted.kind
                    && other.address.port() == wanted.address.port()
                    && other.address != wanted.address
                    && (other.covers(wanted.address) || wanted.covers(other.address))
            })
        })
    }

    fn take_narrower(&mut self, wide: Wanted<'_>) -> Vec<(String, Socket)> {
        let is_covered = |it: &mut _| wide.shares_port_with(it).is_some_and(|it| wide.covers(it));
        let narrower = self.inherited.extract_if(.., is_covered);
        narrower
            .map(|(purpose, socket)| (purpose, socket.into()))
            .collect()
    }

    fn narrower_listeners(&mut self, wide: &Listener) -> io::Result<Vec<Listener>> {
        let mut listeners: Vec<Listener> = Vec::new();
        for (purpose, socket) in self.take_narrower(self.wanted(wide.transport, wide.address)) {
            match listeners.iter_mut().find(|it| it.purpose == purpose) {
                Some(listener) => listener.sockets.push(socket),
                None => listeners.push(Listener {
                    transport: wide.transport,
                    address: local_address(&socket)?,
                    proxy_from: wide.proxy_from.clone(),
                    sockets: vec![socket],
                    purpose,
                }),
            }
        }
        Ok(listeners)
    }

    fn open_metrics(&mut self) -> anyhow::Result<Vec<(String, Socket)>> {
        let Some(address) = self.settings.metrics.as_ref().map(|it| it.address) else {
            return Ok(Vec::new());
        };
        let wanted = Wanted {
            what: METRICS,
            address,
            kind: Type::STREAM,
            mode: Ipv6Mode::DualStack,
        };
        let purpose = format!("{METRICS} Some({address})");
        let socket = match take(&mut self.inherited, &purpose).pop() {
            Some(adopted) => adopted.into(),
            None => self
                .bind_first(wanted)
                .map_err(|error| self.explain(METRICS, address, error))?,
        };
        let mut sockets = vec![(purpose, socket)];
        sockets.extend(self.take_narrower(wanted));
        Ok(sockets)
    }

    fn explain(&self, what: &str, address: SocketAddr, error: io::Error) -> anyhow::Error {
        let lacks_interface = match address {
            SocketAddr::V6(v6) => v6.ip().is_unicast_link_local() && v6.scope_id() == 0,
            SocketAddr::V4(_) => false,
        };
        let fix = match error.kind() {
            io::ErrorKind::AddrInUse if self.is_takeover() => {
                "stop what uses it, or choose another port"
            }
            io::ErrorKind::AddrInUse => {
                "stop what uses it, choose another port, or replace a running namegate with \
             `run --takeover` and the same state_dir"
            }
            io::ErrorKind::PermissionDenied => {
                "use a port above 1023, or grant CAP_NET_BIND_SERVICE"
            }
            io::ErrorKind::AddrNotAvailable => {
                "give this host that address, or listen on the wildcard"
            }
            _ if lacks_interface => {
                "a link-local address needs its interface's index, as in \
             [fe80::53%2]:53"
            }
            _ => "check the address",
        };
        FixableError::new(
            format!("cannot listen for {what} on {address}: {error}"),
            fix,
        )
        .into()
    }
}

fn local_address(socket: &Socket) -> io::Result<SocketAddr> {
    socket
        .local_addr()?
        .as_socket()
        .ok_or_else(|| io::Error::other("not an IP socket"))
}

fn bind(wanted: Wanted<'_>, port: PortUse) -> io::Result<Socket> {
    let Wanted {
        address,
        kind,
        mode,
        ..
    } = wanted;
    let domain = Domain::for_address(address);
    let socket = Socket::new(domain, kind, None)?;
    socket.set_nonblocking(true)?;
    socket.set_reuse_port(port == PortUse::Shared)?;
    if address.is_ipv6() {
        socket.set_only_v6(mode == Ipv6Mode::V6Only)?;
    }
    if kind == Type::STREAM {
        socket.set_reuse_address(true)?;
        socket.set_tcp_nodelay(true)?;
    } else {
        sys::tune_listener(&socket, domain);
        if address.ip().is_unspecified() {
            sys::report_destinations(&socket, domain)?;
        }
    }
    if is_absent(address) {
        sys::allow_absent_address(&socket, domain)?;
    }
    socket.bind(&address.into())?;
    if kind == Type::STREAM {
        socket.listen(BACKLOG)?;
    }
    Ok(socket)
}

//! Binds the listening sockets, or adopts them from the process that this one replaces.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use namegate_core::client::Transport;
use namegate_core::net::Prefix;
use socket2::{Domain, SockAddr, Socket, Type};

use crate::error::FixableError;
use crate::settings::{Listen, Settings};
use crate::sys;

const BACKLOG: i32 = 4096;
/// A port that the system chose for UDP may be taken for TCP, so port 0 is tried again.
const PORT_RETRIES: usize = 8;
const TAKEOVER_PURPOSE: &str = "takeover";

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

pub struct Sockets {
    pub listeners: Vec<Listener>,
    pub metrics: Option<Socket>,
    pub admin: UnixListener,
    pub takeover: UnixListener,
    metrics_purpose: String,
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
    /// Closes the inherited sockets that the settings no longer name.
    pub fn open(settings: &Settings, mut inherited: Inheritance) -> anyhow::Result<Self> {
        let inherited = &mut inherited;
        let mut listeners = Vec::new();
        for (index, listen) in settings.listen.iter().enumerate() {
            let mut opened = open_listeners(settings, index, listen, inherited);
            for _ in 0..PORT_RETRIES {
                if opened.is_ok() || listen.address.port() != 0 {
                    break;
                }
                opened = open_listeners(settings, index, listen, inherited);
            }
            listeners.extend(opened?);
        }

        let metrics_address = settings.metrics.as_ref().map(|metrics| metrics.address);
        let metrics_purpose = format!("metrics {metrics_address:?}");
        let mut metrics = take(inherited, &metrics_purpose).pop().map(Socket::from);
        if metrics.is_none()
            && let Some(address) = metrics_address
        {
            let bound = bind(
                address,
                Type::STREAM,
                Ipv6Mode::DualStack,
                PortUse::Exclusive,
            );
            metrics = Some(bound.map_err(|error| explain("metrics", address, error))?);
        }

        let admin_path = &settings.admin.socket;
        let admin_purpose = format!("admin {}", std::path::absolute(admin_path)?.display());
        let admin = open_unix(admin_path, &admin_purpose, inherited)?;
        let takeover = open_unix(&takeover_path(settings), TAKEOVER_PURPOSE, inherited)?;
        Ok(Self {
            listeners,
            metrics,
            admin,
            takeover,
            metrics_purpose,
            admin_purpose,
        })
    }

    /// A copy of each descriptor, for the process that takes over.
    pub fn for_new_process(&self) -> io::Result<Inheritance> {
        let mut sockets = Vec::new();
        for listener in &self.listeners {
            for socket in &listener.sockets {
                sockets.push((listener.purpose.as_str(), socket.as_fd()));
            }
        }
        if let Some(metrics) = &self.metrics {
            sockets.push((&self.metrics_purpose, metrics.as_fd()));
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

pub fn takeover_path(settings: &Settings) -> PathBuf {
    settings.state_dir.join("takeover.sock")
}

pub fn take(inherited: &mut Inheritance, purpose: &str) -> Vec<OwnedFd> {
    inherited
        .extract_if(.., |(known, _)| known == purpose)
        .map(|(_, socket)| socket)
        .collect()
}

fn open_listeners(
    settings: &Settings,
    index: usize,
    listen: &Listen,
    inherited: &mut Inheritance,
) -> anyhow::Result<Vec<Listener>> {
    let mut address = listen.address;
    // `[::]` serves IPv4 too, unless the settings give IPv4 a listener of its own on that port.
    let has_ipv4_listener = settings
        .listen
        .iter()
        .any(|other| other.address.is_ipv4() && other.address.port() == address.port());
    let mode = if has_ipv4_listener {
        Ipv6Mode::V6Only
    } else {
        Ipv6Mode::DualStack
    };
    let which = if address.port() == 0 {
        format!("{address} {index}")
    } else {
        address.to_string()
    };
    let mut listeners = Vec::new();
    for &transport in &listen.protocols {
        let purpose = format!("{transport} {which}");
        let mut sockets: Vec<Socket> = take(inherited, &purpose)
            .into_iter()
            .map(Socket::from)
            .collect();
        // The entry's later protocols get the port that its first one got.
        address = bind_missing(&mut sockets, transport, address, mode, settings.workers)
            .map_err(|error| explain(&transport.to_string(), listen.address, error))?;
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
    sockets: &mut Vec<Socket>,
    transport: Transport,
    address: SocketAddr,
    mode: Ipv6Mode,
    workers: usize,
) -> io::Result<SocketAddr> {
    let kind = if transport.is_datagram() {
        Type::DGRAM
    } else {
        Type::STREAM
    };
    let address = match sockets.first() {
        Some(adopted) => local_address(adopted)?,
        None => {
            // SO_REUSEPORT would let a second proxy share the port in silence, so first see that
            // it is free.
            let exclusive = bind(address, kind, mode, PortUse::Exclusive)?;
            let address = local_address(&exclusive)?;
            if transport == Transport::Doq {
                sockets.push(exclusive);
            }
            address
        }
    };
    while transport != Transport::Doq && sockets.len() < workers {
        sockets.push(bind(address, kind, mode, PortUse::Shared)?);
    }
    Ok(address)
}

pub fn local_address(socket: &Socket) -> io::Result<SocketAddr> {
    socket
        .local_addr()?
        .as_socket()
        .ok_or_else(|| io::Error::other("not an IP socket"))
}

fn bind(address: SocketAddr, kind: Type, mode: Ipv6Mode, port: PortUse) -> io::Result<Socket> {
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
    socket.bind(&address.into())?;
    if kind == Type::STREAM {
        socket.listen(BACKLOG)?;
    }
    Ok(socket)
}

fn explain(what: &str, address: SocketAddr, error: io::Error) -> anyhow::Error {
    let lacks_interface = match address {
        SocketAddr::V6(v6) => v6.ip().is_unicast_link_local() && v6.scope_id() == 0,
        SocketAddr::V4(_) => false,
    };
    let fix = match error.kind() {
        io::ErrorKind::AddrInUse => {
            "stop what uses it, choose another port, or replace a running namegate with \
             `run --takeover`"
        }
        io::ErrorKind::PermissionDenied => "use a port above 1023, or grant CAP_NET_BIND_SERVICE",
        io::ErrorKind::AddrNotAvailable => "give this host that address, or listen on the wildcard",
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

/// A socket's path may have only about 100 bytes, so a longer one is reached through its
/// directory's descriptor.
fn with_short_path<T>(path: &Path, open: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) if path.as_os_str().len() > 100 && cfg!(target_os = "linux") => {
            let directory = std::fs::File::open(parent)?;
            open(&PathBuf::from(format!("/proc/self/fd/{}", directory.as_raw_fd())).join(name))
        }
        _ => open(path),
    }
}

pub fn connect_unix(path: &Path) -> io::Result<UnixStream> {
    with_short_path(path, |path| UnixStream::connect(path))
}

fn open_unix(
    path: &Path,
    purpose: &str,
    inherited: &mut Inheritance,
) -> anyhow::Result<UnixListener> {
    match take(inherited, purpose).pop() {
        Some(adopted) => Ok(adopted.into()),
        None => bind_unix(path).with_context(|| format!("cannot listen on {}", path.display())),
    }
}

fn bind_unix(path: &Path) -> io::Result<UnixListener> {
    if connect_unix(path).is_ok() {
        return Err(io::Error::other("another process answers there"));
    }
    if std::fs::symlink_metadata(path).is_ok_and(|left_over| left_over.file_type().is_socket()) {
        std::fs::remove_file(path)?;
    }
    std::fs::create_dir_all(path.parent().unwrap_or(Path::new("")))?;
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    with_short_path(path, |path| socket.bind(&SockAddr::unix(path)?))?;
    // Nobody can connect before `listen`, so the socket is never open to others.
    std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o600))?;
    socket.listen(BACKLOG)?;
    socket.set_nonblocking(true)?;
    Ok(socket.into())
}

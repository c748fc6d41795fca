//! Binds the listening sockets, or adopts them from the process that this one replaces.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, anyhow};
use namegate_core::client::Transport;
use namegate_core::net::Prefix;
use socket2::{Domain, SockAddr, Socket, Type};

use crate::settings::{Listen, Settings};
use crate::sys;

const BACKLOG: i32 = 4096;

/// Descriptors by what they are for, as [`Sockets::for_successor`] names them.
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
    purposes: [String; 3],
}

impl Sockets {
    /// Closes the inherited sockets that the settings no longer name.
    pub fn open(settings: &Settings, mut inherited: Inheritance) -> anyhow::Result<Self> {
        let inherited = &mut inherited;
        let mut listeners = Vec::new();
        for (index, listen) in settings.listen.iter().enumerate() {
            // A port that the system chose for UDP may be taken for TCP.
            let mut tries =
                std::iter::repeat_with(|| open_listeners(settings, index, listen, inherited));
            let retries = if listen.address.port() == 0 { 8 } else { 0 };
            let opened = tries
                .by_ref()
                .take(retries)
                .find(Result::is_ok)
                .or_else(|| tries.next());
            listeners.extend(opened.expect("the iterator has no end")?);
        }
        let metrics_address = settings.metrics.as_ref().map(|metrics| metrics.address);
        let admin_path = std::path::absolute(&settings.admin.socket)?;
        let purposes = [
            format!("metrics {metrics_address:?}"),
            format!("admin {}", admin_path.display()),
            "takeover".into(),
        ];
        let metrics = match (metrics_address, take(inherited, &purposes[0]).pop()) {
            (Some(address), None) => Some(
                bind(address, Type::STREAM, false, false)
                    .map_err(|error| explain("metrics", address, error))?,
            ),
            (_, adopted) => adopted.map(Socket::from),
        };
        let mut unix = |purpose, path: &Path| match take(inherited, purpose).pop() {
            Some(adopted) => Ok(adopted.into()),
            None => bind_unix(path).with_context(|| format!("cannot listen on {}", path.display())),
        };
        let admin = unix(&purposes[1], &settings.admin.socket)?;
        let takeover = unix(&purposes[2], &takeover_path(settings))?;
        Ok(Self {
            listeners,
            metrics,
            admin,
            takeover,
            purposes,
        })
    }

    pub fn for_successor(&self) -> io::Result<Inheritance> {
        use std::os::fd::AsFd;
        let dns = self.listeners.iter().flat_map(|listener| {
            listener
                .sockets
                .iter()
                .map(|socket| (&listener.purpose, socket.as_fd()))
        });
        let others = [
            self.metrics.as_ref().map(AsFd::as_fd),
            Some(self.admin.as_fd()),
            Some(self.takeover.as_fd()),
        ];
        let others = self
            .purposes
            .iter()
            .zip(others)
            .filter_map(|(purpose, socket)| Some((purpose, socket?)));
        dns.chain(others)
            .map(|(purpose, socket)| Ok((purpose.clone(), socket.try_clone_to_owned()?)))
            .collect()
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
    let is_v6_only = settings
        .listen
        .iter()
        .any(|other| other.address.is_ipv4() && other.address.port() == address.port());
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
        let kind = if transport.is_datagram() {
            Type::DGRAM
        } else {
            Type::STREAM
        };
        let mut fill = || -> io::Result<()> {
            if sockets.is_empty() {
                // SO_REUSEPORT would let a second proxy share the port in silence, so first see that it is free.
                let alone = bind(address, kind, is_v6_only, false)?;
                address = local_address(&alone)?;
                sockets.extend((transport == Transport::Doq).then_some(alone));
            } else {
                address = local_address(&sockets[0])?;
            }
            while transport != Transport::Doq && sockets.len() < settings.workers {
                sockets.push(bind(address, kind, is_v6_only, true)?);
            }
            Ok(())
        };
        fill().map_err(|error| explain(&transport.to_string(), listen.address, error))?;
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

pub fn local_address(socket: &Socket) -> io::Result<SocketAddr> {
    socket
        .local_addr()?
        .as_socket()
        .ok_or_else(|| io::Error::other("not an IP socket"))
}

fn bind(address: SocketAddr, kind: Type, is_v6_only: bool, is_shared: bool) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), kind, None)?;
    socket.set_nonblocking(true)?;
    socket.set_reuse_port(is_shared)?;
    if address.is_ipv6() {
        socket.set_only_v6(is_v6_only)?;
    }
    if kind == Type::STREAM {
        socket.set_reuse_address(true)?;
        socket.set_tcp_nodelay(true)?;
    } else {
        sys::tune_listener(&socket, address.is_ipv6());
        if address.ip().is_unspecified() {
            sys::report_destinations(&socket, address.is_ipv6())?;
        }
    }
    socket.bind(&address.into())?;
    if kind == Type::STREAM {
        socket.listen(BACKLOG)?;
    }
    Ok(socket)
}

fn explain(what: &str, address: SocketAddr, error: io::Error) -> anyhow::Error {
    let fix = match error.kind() {
        io::ErrorKind::AddrInUse => {
            "stop what uses it, choose another port, or replace a running namegate with `run --takeover`"
        }
        io::ErrorKind::PermissionDenied => "use a port above 1023, or grant CAP_NET_BIND_SERVICE",
        io::ErrorKind::AddrNotAvailable => "give this host that address, or listen on the wildcard",
        _ => "check the address",
    };
    anyhow!("cannot listen for {what} on {address}: {error}\n  fix: {fix}")
}

/// A socket's path may have only about 100 bytes, so a longer one is reached through its directory's descriptor.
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

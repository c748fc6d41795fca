//! Sockets that send from a pool's `source`, by its `interface`, and with its `mark`.
//!
//! If any of these cannot be set there is no socket, since by another way the same address may be
//! another tenant's server.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};

use namegate_core::rules::Egress;
use socket2::{Domain, Socket, Type};
use tokio::net::TcpSocket;

use crate::sys;

/// For a connection to `peer`, which the caller makes.
pub fn tcp_socket(egress: &Egress, peer: SocketAddr) -> io::Result<TcpSocket> {
    let socket = open(egress, peer.ip(), Type::STREAM)?;
    Ok(TcpSocket::from_std_stream(socket.into()))
}

/// The kernel picks a random port, and a connected socket hears only from `peer`. It does not
/// block.
pub fn connect_udp(egress: &Egress, peer: SocketAddr) -> io::Result<UdpSocket> {
    let socket = open(egress, peer.ip(), Type::DGRAM)?;
    socket.connect(&peer.into())?;
    Ok(socket.into())
}

/// Fails with what this host lacks for `egress`, and how to mend that. It sends nothing.
pub fn check(egress: &Egress) -> io::Result<()> {
    if *egress != Egress::default() {
        let family = egress.source.unwrap_or(Ipv4Addr::UNSPECIFIED.into());
        open(egress, family, Type::DGRAM)?;
    }
    Ok(())
}

/// Whether a packet for `local`, an address of this host, stays on this host. By an interface that
/// does not have that address, it goes out to another server. It sends nothing.
pub fn stays_on_host(egress: &Egress, local: SocketAddr) -> bool {
    let Some(interface) = &egress.interface else {
        return true;
    };
    let by_interface = Egress {
        interface: Some(interface.clone()),
        ..Egress::default()
    };
    // The kernel sends to an address of its own from that same address.
    let chosen = connect_udp(&by_interface, local).and_then(|socket| socket.local_addr());
    interface.as_str() == "lo" || chosen.is_ok_and(|chosen| chosen.ip() == local.ip())
}

fn open(egress: &Egress, family: IpAddr, kind: Type) -> io::Result<Socket> {
    let socket = sys::nonblocking_socket(Domain::for_address((family, 0).into()), kind)?;
    if let Some(interface) = &egress.interface {
        sys::bind_to_interface(&socket, interface.as_str()).map_err(|error| {
            let why = match error.raw_os_error() {
                Some(libc::ENODEV) => format!(
                    "this host has no interface {interface}; create it, or correct `interface`"
                ),
                Some(libc::EPERM) => "`interface` needs Linux 5.7, or CAP_NET_RAW".into(),
                _ => format!("cannot send by interface {interface}: {error}"),
            };
            io::Error::new(error.kind(), why)
        })?;
    }
    if let Some(mark) = egress.mark {
        sys::set_mark(&socket, mark).map_err(|error| {
            let why = match error.raw_os_error() {
                Some(libc::EPERM) => "the process may not set `mark`; grant it CAP_NET_RAW, or \
                                      before Linux 5.17 CAP_NET_ADMIN"
                    .into(),
                _ => format!("cannot set mark {mark}: {error}"),
            };
            io::Error::new(error.kind(), why)
        })?;
    }
    if let Some(source) = egress.source {
        sys::choose_port_at_connect(&socket);
        let address = SocketAddr::new(source, 0);
        socket.bind(&address.into()).map_err(|error| {
            let why = match error.kind() {
                io::ErrorKind::AddrNotAvailable => {
                    format!("this host has no address {source}; add it, or correct `source`")
                }
                _ => format!("cannot send from {source}: {error}"),
            };
            io::Error::new(error.kind(), why)
        })?;
    }
    Ok(socket)
}

//! One datagram for each system call, and no wildcard listeners.

use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use socket2::{Domain, Socket};

use super::{Incoming, Outgoing, SLOT};

#[derive(Default)]
pub struct Receiver {
    buffer: Vec<u8>,
    /// Set while `buffer` holds a datagram.
    peer: Option<SocketAddr>,
}

impl Receiver {
    pub fn receive(&mut self, socket: &UdpSocket) -> io::Result<usize> {
        self.peer = None;
        self.buffer.resize(SLOT, 0);
        let (length, peer) = socket.recv_from(&mut self.buffer)?;
        self.buffer.truncate(length);
        self.peer = Some(peer);
        Ok(1)
    }

    pub fn datagrams(&self) -> impl Iterator<Item = Incoming<'_>> {
        self.peer.into_iter().map(|peer| Incoming {
            bytes: &self.buffer,
            is_partial: self.buffer.len() == SLOT,
            peer,
            destination: None,
        })
    }

    pub fn may_have_more(&self) -> bool {
        true
    }
}

#[derive(Default)]
pub(super) struct Sender {}

impl Sender {
    pub fn send(
        &mut self,
        socket: &UdpSocket,
        buffer: &[u8],
        datagrams: &[Outgoing],
    ) -> io::Result<usize> {
        let bytes = &buffer[datagrams[0].bytes.clone()];
        match datagrams[0].peer {
            Some(peer) => socket.send_to(bytes, peer)?,
            None => socket.send(bytes)?,
        };
        Ok(1)
    }
}

pub(super) fn supports_gso() -> bool {
    false
}

pub fn report_destinations(_: &Socket, _: Domain) -> io::Result<()> {
    Err(io::Error::other(
        "a wildcard listener needs Linux; list each address",
    ))
}

pub fn allow_absent_address(_: &Socket, _: Domain) -> io::Result<()> {
    Ok(())
}

pub fn report_sender(_: &Socket) -> io::Result<()> {
    Ok(())
}

pub fn first_sender(
    _: &std::os::unix::net::UnixStream,
) -> io::Result<Option<rustix::process::Pid>> {
    Ok(None)
}

pub fn interface_with(_: Ipv6Addr) -> Option<u32> {
    None
}

pub fn tune_listener(socket: &Socket, _: Domain) {
    let _ = socket.set_recv_buffer_size(4 << 20);
}

pub(super) fn spare_socket(_: IpAddr, _: u16) -> io::Result<UdpSocket> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn limit_unsent(_: &Socket) {}

pub fn free_receive_buffer(_: BorrowedFd<'_>) -> f64 {
    1.0
}

pub fn kernel_drops(_: BorrowedFd<'_>) -> u64 {
    0
}

pub fn acknowledge_now(_: BorrowedFd<'_>) {}

pub fn acknowledge_with_data(_: BorrowedFd<'_>) {}

pub fn nonblocking_socket(domain: Domain, kind: socket2::Type) -> io::Result<Socket> {
    let socket = Socket::new(domain, kind, None)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

pub fn bind_to_interface(_: &Socket, _: &str) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn set_mark(_: &Socket, _: u32) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn choose_port_at_connect(_: &Socket) {}

pub fn merge_free_memory_at_once() {}

pub fn release_free_memory() {}

/// Wall time stands in for it.
pub fn thread_time() -> Duration {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed()
}

pub fn own_program() -> PathBuf {
    std::env::current_exe().unwrap_or_else(|_| "namegate".into())
}

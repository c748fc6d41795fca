//! System calls that the standard library lacks. Linux has the tuned ones; elsewhere a plain
//! fallback lets policy authors build and run the tools.

mod datagrams;
#[cfg(target_os = "linux")]
mod linux;
#[cfg(any(test, not(target_os = "linux")))]
#[cfg_attr(
    target_os = "linux",
    expect(dead_code, reason = "built here only to keep it compiling")
)]
mod portable;
#[cfg(target_os = "linux")]
mod sender;
mod spare;

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::ops::Range;

pub use datagrams::Datagrams;
#[cfg(target_os = "linux")]
pub use linux::*;
#[cfg(not(target_os = "linux"))]
pub use portable::*;
#[cfg(target_os = "linux")]
pub use sender::*;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// How many datagrams one system call moves.
pub const BATCH: usize = 64;
/// Room for the largest query behind a PROXY header. It is no power of two, so slots do not crowd
/// the same cache sets.
const SLOT: usize = 4096 + 576;

pub struct Incoming<'a> {
    pub bytes: &'a [u8],
    /// The datagram did not fit, and `bytes` is only its start.
    pub is_partial: bool,
    pub peer: SocketAddr,
    /// Known only on a socket that went through [`report_destinations`].
    pub destination: Option<LocalAddress>,
}

/// An address of this host that a datagram came to, or leaves from.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct LocalAddress {
    pub ip: IpAddr,
    /// The interface of an IPv6 link-local address, without which Linux will not send from it.
    /// For any other address it is 0, which leaves the choice to the routing table.
    pub interface: u32,
}

impl From<IpAddr> for LocalAddress {
    fn from(ip: IpAddr) -> Self {
        Self { ip, interface: 0 }
    }
}

/// One datagram, or a GSO batch of them.
#[derive(Clone)]
struct Outgoing {
    /// Its place in a shared buffer.
    bytes: Range<usize>,
    /// Of each datagram but the last.
    size: usize,
    peer: Option<SocketAddr>,
    source: Option<LocalAddress>,
}

impl Outgoing {
    fn is_gso_batch(&self) -> bool {
        self.bytes.len() > self.size
    }
}

/// Registers a socket with the runtime. tokio's own UDP socket also asks to hear when it is
/// writable, which would wake the worker after every send.
#[expect(unsafe_code)]
pub fn register(socket: UdpSocket, interest: Interest) -> io::Result<AsyncFd<UdpSocket>> {
    // SAFETY: the socket owns its descriptor, which stays open and the same until the `AsyncFd`
    // drops it.
    Ok(unsafe { AsyncFd::register_with_interest(socket, interest) }?)
}

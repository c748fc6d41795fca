//! The socket of a DoQ endpoint, which differs from quinn's own in two ways.
//!
//! It never waits for room in its send buffer, which one tenant's clients can fill.
//!
//! And on `[::]` it can reply from a link-local address to a client that has a global one. Linux
//! sends from a link-local address only if it is told an interface. A link-local client's address
//! carries one, and for any other client quinn gives none.

use std::fmt;
use std::io::{self, IoSliceMut};
use std::net::{IpAddr, Ipv6Addr, SocketAddr, UdpSocket};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use hashbrown::HashMap;
use parking_lot::Mutex;
use quinn::udp::{RecvMeta, Transmit, UdpSocketState};
use quinn::{AsyncUdpSocket, Runtime, TokioRuntime, UdpPoller};
use socket2::SockRef;

use crate::sys::{self, Datagrams, LocalAddress};

pub(super) struct ListenerSocket {
    inner: Arc<dyn AsyncUdpSocket>,
    /// The same socket as `inner`.
    socket: UdpSocket,
    state: UdpSocketState,
    /// For the packets that `state` cannot send.
    others: Mutex<Datagrams>,
    /// By this host's own link-local addresses. If several interfaces have an address, any will
    /// do, since the route to the client decides where a packet leaves.
    interfaces: Mutex<HashMap<Ipv6Addr, u32>>,
}

impl ListenerSocket {
    pub fn new(socket: UdpSocket, address: SocketAddr) -> io::Result<Self> {
        // Only now, so that binding it found the port free.
        SockRef::from(&socket).set_reuse_port(true)?;
        Ok(Self {
            state: UdpSocketState::new((&socket).into())?,
            others: Mutex::new(Datagrams::default().with_spares(address)),
            inner: TokioRuntime.wrap_udp_socket(socket.try_clone()?)?,
            socket,
            interfaces: Mutex::default(),
        })
    }

    /// Gives whether all of it left. QUIC sends again what did not.
    fn send_other(&self, transmit: &Transmit<'_>, source: Option<LocalAddress>) -> bool {
        let size = transmit.segment_size.unwrap_or(transmit.contents.len());
        let mut packets = self.others.lock();
        for packet in transmit.contents.chunks(size) {
            packets.push(&[packet], Some(transmit.destination), source);
        }
        let mut is_sent = true;
        packets.flush(&self.socket, |_, _| {
            is_sent = false;
            None
        });
        is_sent
    }

    fn send_from_link_local(&self, source: Ipv6Addr, transmit: &Transmit<'_>) {
        let Some(interface) = self.interface_with(source) else {
            return;
        };
        let local = LocalAddress {
            ip: source.into(),
            interface,
        };
        if !self.send_other(transmit, Some(local)) {
            // The address may have moved to another interface.
            self.interfaces.lock().remove(&source);
        }
    }

    fn interface_with(&self, address: Ipv6Addr) -> Option<u32> {
        if let Some(known) = self.interfaces.lock().get(&address) {
            return Some(*known);
        }
        let interface = sys::interface_with(address)?;
        self.interfaces.lock().insert(address, interface);
        Some(interface)
    }
}

#[derive(Debug)]
struct AlwaysWritable;

impl UdpPoller for AlwaysWritable {
    fn poll_writable(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

impl fmt::Debug for ListenerSocket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.socket.fmt(f)
    }
}

impl AsyncUdpSocket for ListenerSocket {
    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        match (transmit.src_ip, transmit.destination) {
            (Some(IpAddr::V6(source)), SocketAddr::V6(client))
                if source.is_unicast_link_local() && client.scope_id() == 0 =>
            {
                self.send_from_link_local(source, transmit);
                Ok(())
            }
            _ => match self.state.send((&self.socket).into(), transmit) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.send_other(transmit, transmit.src_ip.map(Into::into));
                    Ok(())
                }
                result => result,
            },
        }
    }

    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(AlwaysWritable)
    }

    fn poll_recv(
        &self,
        context: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        self.inner.poll_recv(context, buffers, meta)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.inner.local_addr()
    }

    fn max_transmit_segments(&self) -> usize {
        self.state.max_gso_segments()
    }

    fn max_receive_segments(&self) -> usize {
        self.inner.max_receive_segments()
    }

    fn may_fragment(&self) -> bool {
        self.inner.may_fragment()
    }
}

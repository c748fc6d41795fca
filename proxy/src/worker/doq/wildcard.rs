//! Lets a DoQ endpoint on `[::]` reply from a link-local address to a client that has a global one.
//!
//! Linux sends from a link-local address only if it is told an interface. A link-local client's
//! address carries one. For any other client quinn gives none, so those packets are sent here.

use std::io::{self, IoSliceMut};
use std::net::{IpAddr, Ipv6Addr, SocketAddr, UdpSocket};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use hashbrown::HashMap;
use parking_lot::Mutex;
use quinn::udp::{RecvMeta, Transmit};
use quinn::{AsyncUdpSocket, Runtime, TokioRuntime, UdpPoller};

use crate::sys::{self, Datagrams, LocalAddress};

#[derive(Debug)]
pub(super) struct WildcardSocket {
    inner: Arc<dyn AsyncUdpSocket>,
    /// The same socket as `inner`.
    socket: UdpSocket,
    /// By this host's own link-local addresses. If several interfaces have an address, any will
    /// do, since the route to the client decides where a packet leaves.
    interfaces: Mutex<HashMap<Ipv6Addr, u32>>,
}

impl WildcardSocket {
    pub fn new(socket: UdpSocket) -> io::Result<Self> {
        Ok(Self {
            inner: TokioRuntime.wrap_udp_socket(socket.try_clone()?)?,
            socket,
            interfaces: Mutex::default(),
        })
    }

    /// What cannot be sent is lost, and QUIC sends it again.
    fn send_from_link_local(&self, source: Ipv6Addr, transmit: &Transmit<'_>) {
        let Some(interface) = self.interface_with(source) else {
            return;
        };
        let local = LocalAddress {
            ip: source.into(),
            interface,
        };
        let size = transmit.segment_size.unwrap_or(transmit.contents.len());
        let mut packets = Datagrams::default();
        for packet in transmit.contents.chunks(size) {
            packets.push(&[packet], Some(transmit.destination), Some(local));
        }
        packets.flush(&self.socket, |_, error| {
            if error.kind() != io::ErrorKind::WouldBlock {
                // The address may have moved to another interface.
                self.interfaces.lock().remove(&source);
            }
            None
        });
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

impl AsyncUdpSocket for WildcardSocket {
    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        match (transmit.src_ip, transmit.destination) {
            (Some(IpAddr::V6(source)), SocketAddr::V6(client))
                if source.is_unicast_link_local() && client.scope_id() == 0 =>
            {
                self.send_from_link_local(source, transmit);
                Ok(())
            }
            _ => self.inner.try_send(transmit),
        }
    }

    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        self.inner.clone().create_io_poller()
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
        self.inner.max_transmit_segments()
    }

    fn max_receive_segments(&self) -> usize {
        self.inner.max_receive_segments()
    }

    fn may_fragment(&self) -> bool {
        self.inner.may_fragment()
    }
}

//! Sends what a listener's own socket has no room for.
//!
//! A datagram for a neighbour that does not answer ARP stays charged to its socket for seconds, so a
//! few such clients fill a send buffer that all tenants share. A spare socket has the listener's
//! port but another address, and so receives nothing. When it is full too, it is replaced. The
//! kernel still bounds what waits for each neighbour.

use std::io;
use std::net::{SocketAddr, UdpSocket};

use super::{LocalAddress, Outgoing, Sender, spare_socket};

pub(super) struct SpareSockets {
    listener: SocketAddr,
    /// For IPv4 and for IPv6.
    sockets: [Option<UdpSocket>; 2],
}

impl SpareSockets {
    pub fn new(listener: SocketAddr) -> Self {
        Self {
            listener,
            sockets: [None, None],
        }
    }

    #[cold]
    pub fn send(
        &mut self,
        sender: &mut Sender,
        buffer: &[u8],
        datagram: &Outgoing,
    ) -> io::Result<usize> {
        let mut source = datagram.source.unwrap_or(LocalAddress {
            ip: self.listener.ip(),
            interface: match self.listener {
                SocketAddr::V4(_) => 0,
                SocketAddr::V6(v6) => v6.scope_id(),
            },
        });
        source.ip = source.ip.to_canonical();
        let mut datagram = Outgoing {
            source: Some(source),
            ..datagram.clone()
        };
        if let Some(peer) = &mut datagram.peer {
            peer.set_ip(peer.ip().to_canonical());
        }
        let datagrams = [datagram];
        let kept = &mut self.sockets[usize::from(source.ip.is_ipv6())];
        if let Some(socket) = kept {
            match sender.send(socket, buffer, &datagrams) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => *kept = None,
                result => return result,
            }
        }
        let socket = kept.insert(spare_socket(source.ip, self.listener.port())?);
        sender.send(socket, buffer, &datagrams)
    }
}

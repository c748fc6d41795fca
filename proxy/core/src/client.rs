//! Who is asking, and how.

use std::net::SocketAddr;

crate::keywords! {
    /// A protocol that clients speak to the proxy.
    pub enum Transport { Udp = "udp", Tcp = "tcp", Doq = "doq", Dot = "dot", Doh = "doh" }
}

impl Transport {
    /// Whether it runs over UDP.
    pub fn is_datagram(self) -> bool {
        matches!(self, Self::Udp | Self::Doq)
    }

    pub fn is_encrypted(self) -> bool {
        matches!(self, Self::Doq | Self::Dot | Self::Doh)
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Client {
    pub transport: Transport,
    pub source: SocketAddr,
    /// The address that was asked. It alone chooses the tenant.
    pub destination: SocketAddr,
    /// The connection may carry readiness probes and nothing else.
    pub probe_only: bool,
}

impl Client {
    /// IPv4-mapped addresses become IPv4 here, so that nothing later sees two spellings of one
    /// address.
    pub fn new(transport: Transport, source: SocketAddr, destination: SocketAddr) -> Self {
        let canonical =
            |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
        Self {
            transport,
            source: canonical(source),
            destination: canonical(destination),
            probe_only: false,
        }
    }

    pub fn is_this_host(&self) -> bool {
        self.source.ip().is_loopback() || self.source.ip() == self.destination.ip()
    }
}

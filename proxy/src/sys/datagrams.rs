//! Datagrams that wait to leave together.

use std::io;
use std::net::{SocketAddr, UdpSocket};

use super::spare::SpareSockets;
use super::{LocalAddress, Outgoing, Sender, supports_gso};

/// Linux takes 64 datagrams in a GSO batch, and under 64 KiB.
const MAX_SEGMENTS: usize = 48;
const MAX_SEGMENT_SIZE: usize = 1232;

#[derive(Default)]
pub struct Datagrams {
    sender: Sender,
    bytes: Vec<u8>,
    queue: Vec<Outgoing>,
    count: usize,
    uses_gso: bool,
    spares: Option<SpareSockets>,
}

impl Datagrams {
    /// Consecutive datagrams of one size for one peer then pass through the network stack as one
    /// batch, which is cut up at its end (UDP GSO). The stack is most of what a query costs.
    pub fn with_gso() -> Self {
        Self {
            uses_gso: supports_gso(),
            ..Self::default()
        }
    }

    /// For the replies of the listener at this address, whose socket must allow its port to be
    /// shared. None is then lost because that socket's buffer is full.
    pub fn with_spares(self, listener: SocketAddr) -> Self {
        Self {
            spares: Some(SpareSockets::new(listener)),
            ..self
        }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// `peer` is `None` on a connected socket. `source` is the address to send from, on a
    /// wildcard socket.
    pub fn push(
        &mut self,
        parts: &[&[u8]],
        peer: Option<SocketAddr>,
        source: Option<LocalAddress>,
    ) {
        let start = self.bytes.len();
        for part in parts {
            self.bytes.extend_from_slice(part);
        }
        let datagram = Outgoing {
            bytes: start..self.bytes.len(),
            size: self.bytes.len() - start,
            peer,
            source,
        };
        match self.queue.last_mut() {
            Some(last) if self.uses_gso && can_join(last, &datagram) => {
                last.bytes.end = datagram.bytes.end;
            }
            _ => self.queue.push(datagram),
        }
        self.count += 1;
    }

    /// Shows each datagram that the kernel refuses to `refused`, which may give another to send in
    /// its place.
    pub fn flush(
        &mut self,
        socket: &UdpSocket,
        mut refused: impl FnMut(&[u8], io::Error) -> Option<Vec<u8>>,
    ) {
        let mut sent = 0;
        while sent < self.queue.len() {
            let mut result = self.sender.send(socket, &self.bytes, &self.queue[sent..]);
            if let (Err(error), Some(spares)) = (&result, &mut self.spares)
                && error.kind() == io::ErrorKind::WouldBlock
            {
                result = spares.send(&mut self.sender, &self.bytes, &self.queue[sent]);
            }
            let error = match result {
                Ok(count) => {
                    sent += count.max(1);
                    continue;
                }
                Err(error) => error,
            };
            let mut failed = self.queue[sent].clone();
            if failed.is_gso_batch() {
                // This is how a device that cannot checksum a batch says so.
                if error.raw_os_error() == Some(libc::EIO) {
                    self.uses_gso = false;
                }
                // Its first datagram is tried alone, to find which one the kernel refuses.
                self.queue[sent].bytes.start += failed.size;
                failed.bytes.end = failed.bytes.start + failed.size;
                self.queue.insert(sent, failed);
            } else if let Some(other) = refused(&self.bytes[failed.bytes], error) {
                let start = self.bytes.len();
                self.bytes.extend_from_slice(&other);
                self.queue[sent] = Outgoing {
                    bytes: start..self.bytes.len(),
                    size: other.len(),
                    ..failed
                };
            } else {
                sent += 1;
            }
        }
        self.bytes.clear();
        self.queue.clear();
        self.count = 0;
    }
}

/// Only the last datagram of a GSO batch may be shorter than the others.
fn can_join(batch: &Outgoing, next: &Outgoing) -> bool {
    batch.peer == next.peer
        && batch.source == next.source
        && (next.size..=MAX_SEGMENT_SIZE).contains(&batch.size)
        && batch.bytes.len().is_multiple_of(batch.size)
        && batch.bytes.len() < MAX_SEGMENTS * batch.size
}

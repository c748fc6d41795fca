//! Datagrams that wait to leave together.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};

use super::{Outgoing, Sender, can_segment};

/// Linux takes 64 datagrams in a train, and under 64 KiB.
const LONGEST_TRAIN: usize = 48;
const LARGEST_IN_TRAIN: usize = 1232;

#[derive(Default)]
pub struct Datagrams {
    sender: Sender,
    bytes: Vec<u8>,
    queue: Vec<Outgoing>,
    count: usize,
    makes_trains: bool,
}

impl Datagrams {
    /// Neighbours of one size for one peer then pass through the network stack as a single train, which is cut up at
    /// its end (UDP GSO). The stack is most of what a query costs.
    pub fn with_trains() -> Self {
        Self {
            makes_trains: can_segment(),
            ..Self::default()
        }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// `peer` is `None` on a connected socket. `source` is the address to send from, on a wildcard one.
    pub fn push(&mut self, parts: &[&[u8]], peer: Option<SocketAddr>, source: Option<IpAddr>) {
        let start = self.bytes.len();
        parts
            .iter()
            .for_each(|part| self.bytes.extend_from_slice(part));
        let (end, size) = (self.bytes.len(), self.bytes.len() - start);
        let is_train_for = |last: &&mut Outgoing| {
            // Only a train's last datagram may be shorter than the others.
            (last.peer, last.source) == (peer, source)
                && (size..=LARGEST_IN_TRAIN).contains(&last.size)
                && last.bytes.len().is_multiple_of(last.size)
                && last.bytes.len() < LONGEST_TRAIN * last.size
        };
        match self
            .queue
            .last_mut()
            .filter(|_| self.makes_trains)
            .filter(is_train_for)
        {
            Some(train) => train.bytes.end = end,
            None => self.queue.push(Outgoing {
                bytes: start..end,
                size,
                peer,
                source,
            }),
        }
        self.count += 1;
    }

    /// Shows each datagram that the kernel refuses to `refused`, which may give another to send in its place.
    pub fn flush(
        &mut self,
        socket: &UdpSocket,
        mut refused: impl FnMut(&[u8], io::Error) -> Option<Vec<u8>>,
    ) {
        let mut sent = 0;
        while sent < self.queue.len() {
            let error = match self.sender.send(socket, &self.bytes, &self.queue[sent..]) {
                Ok(count) => {
                    sent += count.max(1);
                    continue;
                }
                Err(error) => error,
            };
            let mut failed = self.queue[sent].clone();
            if failed.is_train() {
                // This is how a device that cannot checksum a train says so.
                self.makes_trains &= error.raw_os_error() != Some(libc::EIO);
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

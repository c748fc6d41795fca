//! Blocking DNS clients.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use namegate::client::{Connection, Target};

use crate::{PATIENCE, Query, Reply, block_on};

/// One connection, over any transport.
pub struct Client(pub Connection);

impl Client {
    #[track_caller]
    pub fn connect(target: &Target) -> Self {
        Self::try_connect(target).expect("it connects")
    }

    pub fn try_connect(target: &Target) -> Option<Self> {
        block_on(async {
            tokio::time::timeout(PATIENCE / 3, target.connect())
                .await
                .ok()?
                .ok()
                .map(Self)
        })
    }

    #[track_caller]
    pub fn ask(&mut self, query: impl Into<Query>) -> Reply {
        self.send(&query.into().bytes(), PATIENCE / 3)
            .expect("a reply")
    }

    pub fn send(&mut self, bytes: &[u8], wait: Duration) -> Option<Reply> {
        block_on(async {
            tokio::time::timeout(wait, self.0.ask(bytes))
                .await
                .ok()?
                .ok()
        })
        .map(Reply::new)
    }

    pub fn gets_no_reply(&mut self, bytes: &[u8]) -> bool {
        self.send(bytes, Duration::from_millis(300)).is_none()
    }
}

/// A TCP connection whose bytes the test controls.
pub struct Stream(pub TcpStream);

impl Stream {
    pub fn connect(target: &Target) -> Self {
        let stream = TcpStream::connect(target.address).unwrap();
        stream
            .set_nodelay(true)
            .and(stream.set_read_timeout(Some(PATIENCE)))
            .unwrap();
        Self(stream)
    }

    pub fn write(&mut self, bytes: &[u8]) -> &mut Self {
        let _ = self.0.write_all(bytes);
        self
    }

    /// Gives nothing once the other side has closed.
    pub fn reply(&mut self) -> Option<Reply> {
        let mut length = [0; 2];
        if let Err(error) = self.0.read_exact(&mut length) {
            assert_ne!(
                error.kind(),
                std::io::ErrorKind::WouldBlock,
                "it neither replied nor closed"
            );
            return None;
        }
        let mut bytes = vec![0; u16::from_be_bytes(length).into()];
        self.0
            .read_exact(&mut bytes)
            .ok()
            .map(|()| Reply::new(bytes))
    }

    /// Waits for the other side to close, whatever it sends first.
    #[track_caller]
    pub fn ends(&mut self) -> Vec<u8> {
        let mut rest = Vec::new();
        let error = self.0.read_to_end(&mut rest).err();
        assert_ne!(
            error.map(|error| error.kind()),
            Some(std::io::ErrorKind::WouldBlock),
            "it stayed open"
        );
        rest
    }
}

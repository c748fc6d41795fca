//! The PROXY v2 header that a load balancer puts before a client's bytes, and who may send one.

use std::sync::Arc;

use namegate_core::client::Client;
use namegate_core::net::{Prefix, aggregate_contains};
use namegate_core::wire::proxy::{self, Origin};
use tokio::io::{AsyncRead, AsyncReadExt};

/// Reads exactly a PROXY v2 header, and nothing after it.
pub async fn read_proxy_header(stream: &mut (impl AsyncRead + Unpin)) -> Option<Vec<u8>> {
    let mut header = vec![0; proxy::FIXED_SIZE];
    stream.read_exact(&mut header).await.ok()?;
    header.resize(proxy::header_size(&header)?, 0);
    let rest = &mut header[proxy::FIXED_SIZE..];
    stream.read_exact(rest).await.ok()?;
    Some(header)
}

/// A listener's `proxy_from`. This host may send LOCAL without being in it, but only to probe.
pub(super) struct TrustedProxies(pub Arc<[Prefix]>);

impl TrustedProxies {
    pub fn may_send_header(&self, peer: &Client) -> bool {
        self.trusts(peer) || peer.is_this_host()
    }

    /// The client that `peer` speaks for on this stream.
    pub async fn read_client(
        &self,
        peer: Client,
        stream: &mut (impl AsyncRead + Unpin),
    ) -> Option<Client> {
        self.client(peer, &read_proxy_header(stream).await?)
    }

    /// The query in a datagram from `peer`, and the client that it is from.
    pub fn split_datagram<'a>(&self, peer: Client, bytes: &'a [u8]) -> Option<(&'a [u8], Client)> {
        let (header, query) = bytes.split_at_checked(proxy::header_size(bytes)?)?;
        Some((query, self.client(peer, header)?))
    }

    fn client(&self, peer: Client, header: &[u8]) -> Option<Client> {
        let is_trusted = self.trusts(&peer);
        match proxy::parse(header)? {
            Origin::Client {
                source,
                destination,
            } if is_trusted => Some(Client::new(peer.transport, source, destination)),
            Origin::Local if is_trusted => Some(peer),
            Origin::Local if peer.is_this_host() => Some(Client {
                probe_only: true,
                ..peer
            }),
            _ => None,
        }
    }

    fn trusts(&self, peer: &Client) -> bool {
        aggregate_contains(&self.0, peer.source.ip())
    }
}

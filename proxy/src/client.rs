//! A plain DNS client for every transport, one query at a time. Health checks, the demo and the
//! tests use it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use anyhow::{Context, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http2;
use hyper::header::{ACCEPT, CONTENT_LENGTH, CONTENT_TYPE, HeaderMap, HeaderValue};
use hyper::{Method, Request, Response, Uri};
use hyper_util::rt::{TokioExecutor, TokioIo};
use namegate_core::client::Transport;
use namegate_core::rules::{Egress, InterfaceName};
use namegate_core::wire::{MAX_MESSAGE, write_frame};
use quinn::crypto::rustls::QuicClientConfig;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::UdpSocket;
use tokio_rustls::TlsConnector;

use crate::{egress, tls};

pub const DNS_MESSAGE: &str = "application/dns-message";
pub const DOH_PATH: &str = "/dns-query";

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

#[derive(Clone)]
pub struct Target {
    pub transport: Transport,
    pub address: SocketAddr,
    /// The address to ask from; the system chooses by default.
    pub source: Option<IpAddr>,
    /// It and `mark` are not used for DoQ.
    pub interface: Option<InterfaceName>,
    pub mark: Option<u32>,
    /// A PROXY header, or nothing.
    pub header: Vec<u8>,
    /// How to verify the server, and the name to expect. By default it is not verified.
    pub tls: Option<(Arc<ClientConfig>, String)>,
    /// For DoH. Default: the usual path on `localhost`.
    pub url: Option<String>,
}

pub enum Connection {
    Udp(UdpSocket, Vec<u8>),
    Stream(Box<dyn Stream>),
    Quic(quinn::Connection),
    Http(http2::SendRequest<Full<Bytes>>, Uri),
}

/// Any address of the family that reaches `peer`.
pub fn unbound_address(peer: SocketAddr) -> SocketAddr {
    match peer {
        SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
        SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, 0).into(),
    }
}

impl Target {
    pub fn new(transport: Transport, address: SocketAddr) -> Self {
        Self {
            transport,
            address,
            source: None,
            interface: None,
            mark: None,
            header: Vec::new(),
            tls: None,
            url: None,
        }
    }

    pub fn with_egress(self, egress: &Egress) -> Self {
        Self {
            source: egress.source,
            interface: egress.interface.clone(),
            mark: egress.mark,
            ..self
        }
    }

    fn egress(&self) -> Egress {
        Egress {
            source: self.source,
            interface: self.interface.clone(),
            mark: self.mark,
        }
    }

    fn local_address(&self) -> SocketAddr {
        match self.source {
            Some(source) => SocketAddr::new(source, 0),
            None => unbound_address(self.address),
        }
    }

    fn tls(&self) -> (Arc<ClientConfig>, String) {
        self.tls.clone().unwrap_or_else(|| {
            let mut config = tls::unverified();
            config.alpn_protocols = tls::alpn(self.transport);
            (config.into(), "localhost".into())
        })
    }

    pub async fn connect(&self) -> anyhow::Result<Connection> {
        Ok(match self.transport {
            Transport::Udp => {
                let socket =
                    UdpSocket::from_std(egress::connect_udp(&self.egress(), self.address)?)?;
                Connection::Udp(socket, self.header.clone())
            }
            Transport::Tcp | Transport::Dot => Connection::Stream(self.stream().await?),
            Transport::Doq => {
                let endpoint = quinn::Endpoint::client(self.local_address())?;
                Connection::Quic(self.quic(&endpoint).await?)
            }
            Transport::Doh => {
                let stream = TokioIo::new(self.stream().await?);
                let (sender, driver) = http2::handshake(TokioExecutor::new(), stream).await?;
                tokio::spawn(driver);
                let default = || format!("https://localhost{DOH_PATH}");
                Connection::Http(sender, self.url.clone().unwrap_or_else(default).parse()?)
            }
        })
    }

    /// A TCP connection past its PROXY header and, for DoT and DoH, its handshake.
    pub async fn stream(&self) -> anyhow::Result<Box<dyn Stream>> {
        let socket = egress::tcp_socket(&self.egress(), self.address)?;
        let mut stream = socket.connect(self.address).await?;
        stream.set_nodelay(true)?;
        stream.write_all(&self.header).await?;
        if !self.transport.is_encrypted() {
            return Ok(Box::new(stream));
        }
        let (config, name) = self.tls();
        let name = ServerName::try_from(name)?;
        let tls = TlsConnector::from(config).connect(name, stream).await?;
        Ok(Box::new(tls))
    }

    pub async fn quic(&self, endpoint: &quinn::Endpoint) -> anyhow::Result<quinn::Connection> {
        let (config, name) = self.tls();
        let config = quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(config)?));
        Ok(endpoint.connect_with(config, self.address, &name)?.await?)
    }
}

impl Connection {
    /// Another handle on it, for a transport that takes several queries at once.
    pub fn share(&self) -> Option<Self> {
        match self {
            Self::Quic(connection) => Some(Self::Quic(connection.clone())),
            Self::Http(sender, url) => Some(Self::Http(sender.clone(), url.clone())),
            Self::Udp(..) | Self::Stream(_) => None,
        }
    }

    /// It waits for ever, so callers set a time limit. Over DoQ the ID must be 0.
    pub async fn ask(&mut self, query: &[u8]) -> anyhow::Result<Vec<u8>> {
        let mut frame = Vec::new();
        write_frame(&mut frame, query);
        match self {
            Self::Udp(socket, header) => {
                socket.send(&[header, query].concat()).await?;
                let mut reply = Vec::with_capacity(MAX_MESSAGE);
                socket.recv_buf(&mut reply).await?;
                reply.shrink_to_fit();
                Ok(reply)
            }
            Self::Stream(stream) => {
                stream.write_all(&frame).await?;
                stream.flush().await?;
                Ok(read_frame(stream).await?)
            }
            Self::Quic(connection) => {
                let (mut send, mut receive) = connection.open_bi().await?;
                send.write_all(&frame).await?;
                send.finish()?;
                let frame = receive.read_to_end(2 + MAX_MESSAGE).await?;
                Ok(frame.get(2..).context("the reply is empty")?.into())
            }
            Self::Http(sender, url) => {
                let request = doh_request(url, query).map(|()| Full::from(query.to_vec()));
                let response = sender.send_request(request).await?;
                check_doh_response(&response)?;
                let body = Limited::new(response.into_body(), MAX_MESSAGE)
                    .collect()
                    .await;
                Ok(body.map_err(anyhow::Error::from_boxed)?.to_bytes().into())
            }
        }
    }
}

/// The head of a POST whose body is `query`.
pub fn doh_request(url: &Uri, query: &[u8]) -> Request<()> {
    let mut request = Request::new(());
    *request.method_mut() = Method::POST;
    *request.uri_mut() = url.clone();
    let headers = request.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(DNS_MESSAGE));
    headers.insert(ACCEPT, HeaderValue::from_static(DNS_MESSAGE));
    headers.insert(CONTENT_LENGTH, query.len().into());
    request
}

/// Fails unless its body is a DNS message.
pub fn check_doh_response<B>(response: &Response<B>) -> anyhow::Result<()> {
    let status = response.status();
    ensure!(status.is_success(), "HTTP status {status}");
    ensure!(
        is_dns_message(response.headers()),
        "its content type is not {DNS_MESSAGE}"
    );
    Ok(())
}

pub fn is_dns_message(headers: &HeaderMap) -> bool {
    let Some(Ok(value)) = headers.get(CONTENT_TYPE).map(HeaderValue::to_str) else {
        return false;
    };
    let media_type = value.split(';').next().unwrap_or_default();
    media_type.trim().eq_ignore_ascii_case(DNS_MESSAGE)
}

pub async fn read_frame(stream: &mut (impl AsyncRead + Unpin)) -> std::io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

//! TCP connections with or without TLS: how one to a backend is made, and the socket under any.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use namegate_core::engine::ConnectParams;
use rustls::pki_types::ServerName;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::{TlsConnector, client, server};

use super::turns::ClientStream;
use crate::{egress, sys, tls};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) trait SocketStream: AsyncRead + AsyncWrite + Unpin {
    fn socket(&self) -> BorrowedFd<'_>;

    /// Closing will then discard what is unsent, and leave no port waiting.
    fn reset_on_close(&self) -> io::Result<()> {
        SockRef::from(&self.socket()).set_linger(Some(Duration::ZERO))
    }
}

impl SocketStream for TcpStream {
    fn socket(&self) -> BorrowedFd<'_> {
        self.as_fd()
    }
}

impl SocketStream for client::TlsStream<TcpStream> {
    fn socket(&self) -> BorrowedFd<'_> {
        self.get_ref().0.as_fd()
    }
}

impl SocketStream for ClientStream {
    fn socket(&self) -> BorrowedFd<'_> {
        self.tcp.as_fd()
    }
}

impl SocketStream for server::TlsStream<ClientStream> {
    fn socket(&self) -> BorrowedFd<'_> {
        self.get_ref().0.socket()
    }
}

/// The PROXY header is left for the caller to send. The backend accepts once that is written.
pub(super) async fn connect_tcp(params: &ConnectParams) -> io::Result<TcpStream> {
    let key = &params.backend.key;
    let socket = egress::tcp_socket(&key.egress, key.address)?;
    sys::acknowledge_with_data(socket.as_fd());
    let stream = timeout(CONNECT_TIMEOUT, socket.connect(key.address)).await??;
    stream.set_nodelay(true)?;
    stream.reset_on_close()?;
    Ok(stream)
}

/// The PROXY header goes before the handshake.
pub(super) async fn connect_tls(
    params: &ConnectParams,
) -> io::Result<client::TlsStream<TcpStream>> {
    let (config, name) =
        tls::to_backend(&params.backend).ok_or_else(|| io::Error::other("no roots to trust"))?;
    let name = ServerName::try_from(name).map_err(io::Error::other)?;
    let mut stream = connect_tcp(params).await?;
    stream.write_all(&params.header).await?;
    timeout(
        CONNECT_TIMEOUT,
        TlsConnector::from(config).connect(name, stream),
    )
    .await?
}

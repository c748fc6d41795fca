//! The task behind one backend connection. It moves bytes; the engine decides all else.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::net::UdpSocket;
use std::os::fd::{AsFd, BorrowedFd};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use namegate_core::engine::{CloseMode, ConnectParams, ConnectionId};
use namegate_core::wire::frames;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, Interest, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::Worker;
use super::io::LinkSignal;
use super::udp::poll_datagrams;
use crate::client::unbound_address;
use crate::sys::{self, Datagrams};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

struct Link {
    worker: Rc<Worker>,
    id: ConnectionId,
    signal: Rc<LinkSignal>,
}

trait Wire: AsyncRead + AsyncWrite + Unpin {
    fn socket(&self) -> BorrowedFd<'_>;
}

impl Wire for TcpStream {
    fn socket(&self) -> BorrowedFd<'_> {
        self.as_fd()
    }
}

impl Wire for TlsStream<TcpStream> {
    fn socket(&self) -> BorrowedFd<'_> {
        self.get_ref().0.as_fd()
    }
}

pub(super) async fn run(
    worker: Rc<Worker>,
    id: ConnectionId,
    dial: ConnectParams,
    signal: Rc<LinkSignal>,
) {
    let link = Link { worker, id, signal };
    let result = match &dial.backend.key.tls {
        _ if dial.datagram => link.exchange_datagrams(&dial).await,
        // Boxed, so that plain connections do not pay for the size of a TLS session.
        Some((name, _)) => Box::pin(link.exchange_over_tls(&dial, name)).await,
        None => link.exchange_over_tcp(&dial).await,
    };
    if let (Err(error), None) = (result, link.signal.closed.get()) {
        tracing::debug!(backend = %dial.backend.key.address, %error, "backend connection ended");
        link.worker.feed(|engine, now| engine.on_closed(id, now));
    }
}

impl Link {
    /// Runs `work` until it ends, or until the engine closes the link.
    async fn unless_closed<T>(&self, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        let mut work = std::pin::pin!(work);
        poll_fn(|context| {
            self.signal.bell.listen(context.waker());
            if self.signal.closed.get().is_some() {
                Poll::Ready(Err(io::ErrorKind::ConnectionAborted.into()))
            } else {
                work.as_mut().poll(context)
            }
        })
        .await
    }

    async fn connect(&self, dial: &ConnectParams) -> io::Result<TcpStream> {
        let stream = self
            .unless_closed(async {
                timeout(
                    CONNECT_TIMEOUT,
                    TcpStream::connect(dial.backend.key.address),
                )
                .await?
            })
            .await?;
        stream.set_nodelay(true).map(|()| stream)
    }

    async fn exchange_over_tcp(&self, dial: &ConnectParams) -> io::Result<()> {
        let stream = self.connect(dial).await?;
        self.exchange(stream, &dial.header).await
    }

    async fn exchange_over_tls(&self, dial: &ConnectParams, name: &str) -> io::Result<()> {
        let config = dial
            .backend
            .trust
            .clone()
            .and_then(|trust| trust.downcast::<ClientConfig>().ok());
        let connector =
            TlsConnector::from(config.ok_or_else(|| io::Error::other("no roots to trust"))?);
        let name = ServerName::try_from(name.to_owned()).map_err(io::Error::other)?;
        let mut stream = self.connect(dial).await?;
        let handshake = async {
            stream.write_all(&dial.header).await?;
            timeout(CONNECT_TIMEOUT, connector.connect(name, stream)).await?
        };
        self.exchange(self.unless_closed(handshake).await?, &[])
            .await
    }

    /// `header` leaves in one write with the first queries.
    async fn exchange(&self, mut stream: impl Wire, mut header: &[u8]) -> io::Result<()> {
        self.worker.engine.borrow_mut().on_connected(self.id);
        let exchange = poll_fn(|context| {
            self.write(&mut stream, &mut header, context);
            self.poll_read(&mut stream, context)
        });
        let result = self.unless_closed(exchange).await;
        if self.signal.closed.get() == Some(CloseMode::Reset) {
            SockRef::from(&stream.socket()).set_linger(Some(Duration::ZERO))?;
        }
        result
    }

    fn write(&self, stream: &mut impl Wire, header: &mut &[u8], context: &mut Context<'_>) {
        let mut engine = self.worker.engine.borrow_mut();
        loop {
            let output = engine.output(self.id);
            let unwritten = header.len() + output.len();
            if unwritten == 0 {
                break;
            }
            let result = if header.is_empty() {
                Pin::new(&mut *stream).poll_write(context, output)
            } else {
                Pin::new(&mut *stream)
                    .poll_write_vectored(context, &[IoSlice::new(header), IoSlice::new(output)])
            };
            let written = match result {
                Poll::Ready(Ok(written @ 1..)) => written,
                // Replies may still be waiting to be read. Reading will find the failure after them.
                Poll::Ready(_) => unwritten,
                Poll::Pending => return,
            };
            let of_header = written.min(header.len());
            *header = &header[of_header..];
            engine.consume_output(self.id, written - of_header);
        }
        let _ = Pin::new(stream).poll_flush(context);
    }

    fn poll_read(&self, stream: &mut impl Wire, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            let mut buffer = self.worker.read_buffer.borrow_mut();
            let mut read = ReadBuf::new(&mut buffer);
            ready!(Pin::new(&mut *stream).poll_read(context, &mut read))?;
            if read.filled().is_empty() {
                return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into()));
            }
            if self
                .worker
                .feed(|engine, now| engine.on_data(self.id, read.filled(), now))
            {
                sys::acknowledge_now(stream.socket());
            }
        }
    }

    async fn exchange_datagrams(&self, dial: &ConnectParams) -> io::Result<()> {
        // The kernel picks a random port, and a connected socket hears only from the backend.
        let socket = UdpSocket::bind(unbound_address(dial.backend.key.address))?;
        socket.connect(dial.backend.key.address)?;
        socket.set_nonblocking(true)?;
        let socket = sys::register(socket, Interest::READABLE | Interest::ERROR)?;
        let exchange = poll_fn(|context| {
            self.send_datagrams(socket.get_ref())?;
            let take = |receiver: &sys::Receiver| {
                self.worker.feed(|engine, now| {
                    receiver
                        .datagrams()
                        .for_each(|reply| engine.on_reply(self.id, reply.bytes, now))
                });
            };
            poll_datagrams(&socket, context, take).map(Err)
        });
        let unreachable = async {
            socket
                .ready(Interest::ERROR)
                .await
                .and(Err(io::ErrorKind::ConnectionRefused.into()))
        };
        self.unless_closed(async {
            tokio::select! { biased; result = exchange => result, result = unreachable => result }
        })
        .await
    }

    fn send_datagrams(&self, socket: &UdpSocket) -> io::Result<()> {
        thread_local!(static WAITING: std::cell::RefCell<Datagrams> = Datagrams::with_trains().into());
        let mut engine = self.worker.engine.borrow_mut();
        let output = engine.output(self.id);
        let mut result = Ok(());
        WAITING.with_borrow_mut(|waiting| {
            frames(output).for_each(|query| waiting.push(&[query], None, None));
            waiting.flush(socket, |_, error| {
                // A full buffer loses datagrams, as the network may; retries see to both.
                if error.kind() != io::ErrorKind::WouldBlock {
                    result = Err(error);
                }
                None
            });
        });
        let count = output.len();
        engine.consume_output(self.id, count);
        result
    }
}

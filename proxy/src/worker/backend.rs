//! The task behind one backend connection. It moves bytes; the engine decides all else.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::net::UdpSocket;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use namegate_core::engine::{CloseMode, ConnectParams, ConnectionId};
use namegate_core::wire::frames;
use socket2::SockRef;
use tokio::io::unix::AsyncFd;
use tokio::io::{Interest, ReadBuf};
use tokio::task::spawn_local;
use tokio_util::task::AbortOnDropHandle;

use super::partial::truncated_reply;
use super::socket::{SocketStream, connect_tcp, connect_tls};
use super::waker::TaskWaker;
use super::{Worker, https};
use crate::egress;
use crate::sys::{self, Datagrams, Receiver};

/// Room for the replies to all of a socket's queries, since a lost one costs a retry. The kernel
/// doubles it, and caps it by `net.core.rmem_max`.
const DATAGRAM_BUFFER_BYTES: usize = 512 << 10;

thread_local! {
    // All of a worker's UDP sockets use these, which are empty between uses.
    static QUERIES: RefCell<Datagrams> = Datagrams::with_gso().into();
    static RECEIVER: RefCell<Receiver> = RefCell::default();
}

/// How the engine reaches a backend connection's task.
#[derive(Default)]
pub(super) struct ConnectionSignal {
    waker: TaskWaker,
    /// Set once the engine has closed the connection.
    closed: Cell<Option<CloseMode>>,
}

impl ConnectionSignal {
    pub fn wake(&self) {
        self.waker.wake();
    }

    pub fn close(&self, mode: CloseMode) {
        self.closed.set(Some(mode));
        self.waker.wake();
    }
}

struct BackendConnection {
    worker: Rc<Worker>,
    id: ConnectionId,
    signal: Rc<ConnectionSignal>,
}

pub(super) async fn run(
    worker: Rc<Worker>,
    id: ConnectionId,
    params: ConnectParams,
    signal: Rc<ConnectionSignal>,
) {
    let connection = BackendConnection { worker, id, signal };
    let result = match &params.backend.key.tls {
        _ if params.datagram => connection.exchange_datagrams(&params).await,
        // Boxed, so that plain connections do not pay for the size of a TLS session.
        Some(_) => Box::pin(connection.exchange_over_tls(&params)).await,
        None => connection.exchange_over_tcp(&params).await,
    };
    if let Err(error) = result
        && connection.signal.closed.get().is_none()
    {
        tracing::debug!(backend = %params.backend.key.name(), %error, "backend connection ended");
        connection
            .worker
            .feed(|engine, now| engine.on_closed(id, now));
    }
}

impl BackendConnection {
    /// Runs `work` until it ends, or until the engine closes the connection.
    async fn unless_closed<T>(&self, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        let mut work = std::pin::pin!(work);
        poll_fn(|context| {
            self.signal.waker.register(context.waker());
            if self.signal.closed.get().is_some() {
                Poll::Ready(Err(io::ErrorKind::ConnectionAborted.into()))
            } else {
                work.as_mut().poll(context)
            }
        })
        .await
    }

    async fn exchange_over_tcp(&self, params: &ConnectParams) -> io::Result<()> {
        let stream = self.unless_closed(connect_tcp(params)).await?;
        self.exchange(stream, &params.header).await
    }

    async fn exchange_over_tls(&self, params: &ConnectParams) -> io::Result<()> {
        let mut stream = self.unless_closed(connect_tls(params)).await?;
        let Some(url) = params.backend.key.url() else {
            return self.exchange(stream, &[]).await;
        };
        let exchange = https::exchange(&self.worker, self.id, &mut stream, &url);
        let result = self.unless_closed(exchange).await;
        self.prepare_close(&stream)?;
        result
    }

    /// A connection is reset, unless the engine asks otherwise.
    fn prepare_close(&self, stream: &impl SocketStream) -> io::Result<()> {
        if self.signal.closed.get() == Some(CloseMode::Graceful) {
            SockRef::from(&stream.socket()).set_linger(None)?;
        }
        Ok(())
    }

    /// `header` leaves in one write with the first queries.
    async fn exchange(&self, mut stream: impl SocketStream, mut header: &[u8]) -> io::Result<()> {
        self.worker.engine.borrow_mut().on_connected(self.id);
        let exchange = poll_fn(|context| {
            self.write(&mut stream, &mut header, context);
            self.poll_read(&mut stream, context)
        });
        let result = self.unless_closed(exchange).await;
        self.prepare_close(&stream)?;
        result
    }

    fn write(&self, stream: &mut impl SocketStream, header: &mut &[u8], context: &mut Context<'_>) {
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
                // Replies may still wait to be read. Reading will find the failure after them.
                Poll::Ready(_) => unwritten,
                Poll::Pending => return,
            };
            let of_header = written.min(header.len());
            *header = &header[of_header..];
            engine.consume_output(self.id, written - of_header);
        }
        let _ = Pin::new(stream).poll_flush(context);
    }

    fn poll_read(
        &self,
        stream: &mut impl SocketStream,
        context: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            let mut buffer = self.worker.read_buffer.borrow_mut();
            let mut read = ReadBuf::new(&mut buffer);
            ready!(Pin::new(&mut *stream).poll_read(context, &mut read))?;
            if read.filled().is_empty() {
                return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into()));
            }
            let expects_more = self
                .worker
                .feed(|engine, now| engine.on_data(self.id, read.filled(), now));
            if expects_more {
                sys::acknowledge_now(stream.socket());
            }
        }
    }

    async fn exchange_datagrams(&self, params: &ConnectParams) -> io::Result<()> {
        let key = &params.backend.key;
        let socket = egress::connect_udp(&key.egress, key.address)?;
        let _ = SockRef::from(&socket).set_recv_buffer_size(DATAGRAM_BUFFER_BYTES);
        let socket = Rc::new(sys::register(socket, Interest::READABLE | Interest::ERROR)?);
        let exchange = poll_fn(|context| {
            self.send_datagrams(socket.get_ref())?;
            self.poll_datagrams(&socket, context)
        });
        // In a task of its own, so that it is not polled with every query.
        let _unreachable = AbortOnDropHandle::new(spawn_local({
            let socket = socket.clone();
            let worker = self.worker.clone();
            let id = self.id;
            async move {
                let _ready = socket.ready(Interest::ERROR).await;
                worker.feed(|engine, now| engine.on_closed(id, now));
            }
        }));
        self.unless_closed(exchange).await
    }

    /// Reads the socket until it is empty. It resolves only with an error.
    fn poll_datagrams(
        &self,
        socket: &AsyncFd<UdpSocket>,
        context: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        RECEIVER.with_borrow_mut(|receiver| {
            loop {
                let mut ready = ready!(socket.poll_read_ready(context))?;
                match receiver.receive(socket.get_ref()) {
                    Ok(_) => {
                        self.take_replies(receiver);
                        if !receiver.may_have_more() {
                            ready.clear_ready();
                        }
                    }
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => ready.clear_ready(),
                    Err(error) => return Poll::Ready(Err(error)),
                }
            }
        })
    }

    fn take_replies(&self, receiver: &Receiver) {
        self.worker.feed(|engine, now| {
            for reply in receiver.datagrams() {
                if reply.is_partial {
                    engine.on_reply(self.id, &truncated_reply(reply.bytes), now);
                } else {
                    engine.on_reply(self.id, reply.bytes, now);
                }
            }
        });
    }

    fn send_datagrams(&self, socket: &UdpSocket) -> io::Result<()> {
        let mut engine = self.worker.engine.borrow_mut();
        let output = engine.output(self.id);
        let mut result = Ok(());
        QUERIES.with_borrow_mut(|queries| {
            for query in frames(output) {
                queries.push(&[query], None, None);
            }
            queries.flush(socket, |_, error| {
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

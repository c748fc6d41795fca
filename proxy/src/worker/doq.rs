//! DNS over QUIC (RFC 9250). A listener has one endpoint, which deals its connections out to the workers: with a
//! socket for each worker, a client whose port changed would reach the wrong one.

use std::cell::Cell;
use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use namegate_core::client::{Client, Transport};
use namegate_core::wire::{HEADER, MAX_QUERY, MessageRef, edns, flag, get_u16, write_frame};
use quinn::crypto::rustls::QuicServerConfig;
use quinn::{Connection, Endpoint, RecvStream, SendStream, VarInt};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::accept::Door;
use super::io::Token;
use super::permits::Permit;
use super::{Command, Shed, Worker, drained};
use crate::clock;
use crate::settings::millis;

const NO_ERROR: VarInt = VarInt::from_u32(0);
const INTERNAL_ERROR: VarInt = VarInt::from_u32(1);
const PROTOCOL_ERROR: VarInt = VarInt::from_u32(2);
const CANCELLED: VarInt = VarInt::from_u32(3);

/// Beyond this many open handshakes, a client must first prove its address, so that forged ones hold no permits.
const HANDSHAKES_BEFORE_RETRY: usize = 64;
const RECEIVE_WINDOW: u32 = 256 << 10;
const SEND_WINDOW: u64 = 2 << 20;

pub struct Arrival {
    incoming: quinn::Incoming,
    /// Fixed for the life of the connection.
    asked: SocketAddr,
    permit: Permit,
    handshakes: Arc<AtomicUsize>,
}

pub(super) fn open(worker: &Rc<Worker>, socket: UdpSocket, door: Door) -> io::Result<()> {
    let limits = &worker.shared.limits;
    let mut transport = quinn::TransportConfig::default();
    // One unidirectional stream is allowed only so that opening it can be met with the right error.
    transport
        .max_concurrent_bidi_streams(limits.streams.0.into())
        .max_concurrent_uni_streams(1u32.into());
    transport
        .receive_window(RECEIVE_WINDOW.into())
        .send_window(SEND_WINDOW)
        .datagram_receive_buffer_size(None);
    // RFC 9250 §5.4. Unlike EDNS padding, it covers clients without EDNS, and costs little when replies share a packet.
    transport.pad_to_mtu(true);
    transport.max_idle_timeout(Some(VarInt::from_u32(limits.idle_timeout_ms.0).into()));
    let tls = door
        .tls
        .clone()
        .expect("settings with DoQ have a certificate");
    let mut config = quinn::ServerConfig::with_crypto(Arc::new(
        QuicServerConfig::try_from(tls).map_err(io::Error::other)?,
    ));
    config
        .transport_config(Arc::new(transport))
        .max_incoming(4096);
    let endpoint = Endpoint::new(
        Default::default(),
        Some(config),
        socket,
        Arc::new(quinn::TokioRuntime),
    )?;
    spawn_local(deal(worker.clone(), endpoint, door));
    Ok(())
}

async fn deal(worker: Rc<Worker>, endpoint: Endpoint, door: Door) {
    let (shared, handshakes) = (&worker.shared, Arc::new(AtomicUsize::new(0)));
    let mut signal = worker.draining.subscribe();
    let mut turns = shared.workers.handles().iter().cycle();
    let dealing = async {
        while let Some(incoming) = endpoint.accept().await {
            let is_wary =
                shared.limits.quic_retry || handshakes.load(Relaxed) >= HANDSHAKES_BEFORE_RETRY;
            if is_wary && !incoming.remote_address_validated() {
                let _ = incoming.retry();
                continue;
            }
            let asked = SocketAddr::new(
                incoming.local_ip().unwrap_or(door.address.ip()),
                door.address.port(),
            );
            let client = Client::new(Transport::Doq, incoming.remote_address(), asked);
            let Some(permit) = shared
                .permits
                .acquire()
                .and_then(|permit| permit.assign(&shared.rules.load(), &client))
            else {
                worker.shed(Shed::Limit);
                incoming.refuse();
                continue;
            };
            handshakes.fetch_add(1, Relaxed);
            let arrival = Box::new(Arrival {
                incoming,
                asked,
                permit,
                handshakes: handshakes.clone(),
            });
            turns
                .next()
                .expect("there is a worker")
                .send(Command::Quic(arrival));
        }
    };
    tokio::select! {
        () = dealing => {}
        () = drained(&mut signal) => {}
    }
    // New clients are left waiting, not refused: they send their first packet again, and a successor will answer it.
    endpoint.wait_idle().await;
}

/// What the streams of one connection share.
struct Session {
    worker: Rc<Worker>,
    connection: Connection,
    asked: SocketAddr,
    queried_at: Cell<Instant>,
}

pub(super) async fn serve_connection(
    worker: Rc<Worker>,
    Arrival {
        incoming,
        asked,
        permit: _permit,
        handshakes,
    }: Arrival,
) {
    let limits = worker.shared.limits.clone();
    let mut signal = worker.draining.subscribe();
    let handshake = timeout(millis(limits.handshake_timeout_ms), incoming.into_future()).await;
    handshakes.fetch_sub(1, Relaxed);
    let Ok(Ok(connection)) = handshake else {
        return worker.shed(Shed::Handshake);
    };
    worker.edge.accepted[Transport::Doq as usize].add(1);

    let session = Rc::new(Session {
        worker,
        connection,
        asked,
        queried_at: Cell::new(Instant::now()),
    });
    let serving = async {
        while let Ok((send, receive)) = session.connection.accept_bi().await {
            Responder {
                session: session.clone(),
                send,
            }
            .take_query(receive);
        }
    };
    let is_busy = || Rc::strong_count(&session) > 1;
    // QUIC's own idle timer is reset by any packet, so it alone would let a client that only pings stay for ever.
    let idle = async {
        while is_busy() || session.queried_at.get().elapsed() < millis(limits.idle_timeout_ms) {
            sleep_until(
                (session.queried_at.get() + millis(limits.idle_timeout_ms))
                    .max(Instant::now() + Duration::from_millis(100)),
            )
            .await;
        }
    };
    tokio::select! {
        biased;
        () = serving => {}
        opened = session.connection.accept_uni() => opened.map_or((), |_| session.violated("a unidirectional stream")),
        () = idle => {}
        () = drained(&mut signal) => {}
    }
    while is_busy() && session.connection.close_reason().is_none() {
        sleep(Duration::from_millis(5)).await;
    }
    if *signal.borrow() {
        // Closing discards what is unsent, so the last replies get a moment to arrive.
        sleep(
            (session.connection.rtt() * 2)
                .clamp(Duration::from_millis(20), Duration::from_millis(500)),
        )
        .await;
    }
    session.connection.close(NO_ERROR, b"reconnect");
}

impl Session {
    fn violated(&self, what: &str) {
        self.worker.shed(Shed::Protocol);
        self.connection.close(PROTOCOL_ERROR, what.as_bytes());
    }
}

/// The way back for one query. It keeps the stream until the query ends, even a cancelled one, so that a client which
/// resets its streams still cannot have more queries in flight than the cap.
pub(super) struct Responder {
    session: Rc<Session>,
    send: SendStream,
}

/// Most queries come whole and most replies fit at once, so neither gets a task or a timer unless it has to wait.
fn at_once<T>(work: impl Future<Output = T>) -> Option<T> {
    if let Poll::Ready(result) = pin!(work).poll(&mut Context::from_waker(Waker::noop())) {
        Some(result)
    } else {
        None
    }
}

/// Appends to `frame` until the stream ends, or holds enough to earn FORMERR for its size. Gives false if the client cancelled it.
async fn read_rest(receive: &mut RecvStream, frame: &mut Vec<u8>) -> bool {
    while frame.len() <= 2 + MAX_QUERY {
        match receive.read_chunk(usize::MAX, true).await {
            Ok(Some(chunk)) => frame.extend_from_slice(&chunk.bytes),
            Ok(None) => break,
            Err(_) => return false,
        }
    }
    true
}

impl Responder {
    fn take_query(self, mut receive: RecvStream) {
        let mut frame = Vec::new();
        if let Some(is_read) = at_once(read_rest(&mut receive, &mut frame)) {
            return self.ask(is_read.then_some(&frame));
        }
        let limit = millis(self.session.worker.shared.limits.handshake_timeout_ms);
        spawn_local(async move {
            match timeout(limit, read_rest(&mut receive, &mut frame)).await {
                Ok(is_read) => self.ask(is_read.then_some(&frame)),
                Err(_) => self.session.violated("no end of stream in time"),
            }
        });
    }

    fn ask(self, frame: Option<&Vec<u8>>) {
        let session = self.session.clone();
        match frame.map(|frame| check(frame)) {
            None => self.reset(CANCELLED),
            Some(Err(what)) => session.violated(what),
            Some(Ok(query)) => {
                // The client may have migrated, so its address is read for each query.
                let client = Client::new(
                    Transport::Doq,
                    session.connection.remote_address(),
                    session.asked,
                );
                session.worker.feed(|engine, now| {
                    session.queried_at.set(clock::instant(now));
                    engine.on_query(query, &client, Token::Quic(self), now)
                });
            }
        }
    }

    /// Dropping a stream finishes it, which a client would read as an empty reply.
    fn reset(mut self, code: VarInt) {
        let _ = self.send.reset(code);
    }

    /// Gives false if the client has gone.
    pub fn deliver(mut self, message: Option<&[u8]>) -> bool {
        let Some(message) = message else {
            self.reset(INTERNAL_ERROR);
            return true;
        };
        let mut frame = Vec::with_capacity(2 + message.len());
        write_frame(&mut frame, message);
        let mut unsent = [Bytes::from(frame)];
        match at_once(self.send.write_all_chunks(&mut unsent)) {
            Some(Ok(())) => {}
            Some(Err(_)) => {
                self.reset(CANCELLED);
                return false;
            }
            None => drop(spawn_local(self.deliver_slowly(unsent))),
        }
        true
    }

    async fn deliver_slowly(mut self, mut unsent: [Bytes; 1]) {
        let limit = millis(self.session.worker.shared.limits.idle_timeout_ms);
        match timeout(limit, self.send.write_all_chunks(&mut unsent)).await {
            Ok(Ok(())) => {}
            Ok(Err(_)) => self.reset(CANCELLED),
            Err(_) => {
                self.session.worker.shed(Shed::SlowReader);
                self.reset(INTERNAL_ERROR);
            }
        }
    }
}

/// RFC 9250 §4.3.3.
fn check(frame: &[u8]) -> Result<&[u8], &'static str> {
    let query = frame
        .get(2..)
        .filter(|query| {
            query.len().min(MAX_QUERY + 1) == usize::from(get_u16(frame, 0)).min(MAX_QUERY + 1)
        })
        .ok_or("not exactly one message on a stream")?;
    if query.len() < HEADER || get_u16(query, 2) & flag::QR != 0 {
        Err("not a query")
    } else if get_u16(query, 0) != 0 {
        Err("the ID is not 0")
    } else if MessageRef::parse(query)
        .is_ok_and(|view| edns::find(view.options(), edns::KEEPALIVE).is_some())
    {
        Err("the keepalive option")
    } else {
        Ok(query)
    }
}

//! DNS over QUIC (RFC 9250). A listener has one endpoint, which deals its connections out to the workers: with a
//! socket for each worker, a client whose port changed would reach the wrong one.

use std::cell::Cell;
use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use namegate_core::client::{Client, Transport};
use namegate_core::wire::{HEADER, MAX_MESSAGE, View, edns, flag, get_u16, write_frame};
use quinn::crypto::rustls::QuicServerConfig;
use quinn::{Connection, Endpoint, ReadError, ReadToEndError, RecvStream, SendStream, VarInt};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::accept::Door;
use super::permits::Permit;
use super::{Command, Shed, Worker, drained};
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
    let limits = &worker.shared.settings.limits;
    let mut transport = quinn::TransportConfig::default();
    // One unidirectional stream is allowed only so that opening it can be met with the right error.
    transport.max_concurrent_bidi_streams(limits.streams.0.into()).max_concurrent_uni_streams(1u32.into());
    transport.receive_window(RECEIVE_WINDOW.into()).send_window(SEND_WINDOW).datagram_receive_buffer_size(None);
    transport.max_idle_timeout(Some(VarInt::from_u32(limits.idle_timeout_ms.0).into()));
    let tls = door.tls.clone().expect("settings with DoQ have a certificate");
    let mut config =
        quinn::ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls).map_err(io::Error::other)?));
    config.transport_config(Arc::new(transport)).max_incoming(4096);
    let endpoint = Endpoint::new(Default::default(), Some(config), socket, Arc::new(quinn::TokioRuntime))?;
    spawn_local(deal(worker.clone(), endpoint, door));
    Ok(())
}

async fn deal(worker: Rc<Worker>, endpoint: Endpoint, door: Door) {
    let (shared, handshakes) = (&worker.shared, Arc::new(AtomicUsize::new(0)));
    let mut signal = worker.draining.subscribe();
    let mut turns = shared.workers.iter().cycle();
    let dealing = async {
        while let Some(incoming) = endpoint.accept().await {
            let is_wary = shared.settings.limits.quic_retry || handshakes.load(Relaxed) >= HANDSHAKES_BEFORE_RETRY;
            if is_wary && !incoming.remote_address_validated() {
                let _ = incoming.retry();
                continue;
            }
            let asked = SocketAddr::new(incoming.local_ip().unwrap_or(door.address.ip()), door.address.port());
            let client = Client::new(Transport::Doq, incoming.remote_address(), asked);
            let Some(permit) =
                shared.permits.acquire().and_then(|permit| permit.assign(&shared.snapshot.load(), &client))
            else {
                worker.shed(Shed::Limit);
                incoming.refuse();
                continue;
            };
            handshakes.fetch_add(1, Relaxed);
            let arrival = Box::new(Arrival { incoming, asked, permit, handshakes: handshakes.clone() });
            let _ = turns.next().expect("there is a worker").commands.send(Command::Quic(arrival));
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
    Arrival { incoming, asked, permit: _permit, handshakes }: Arrival,
) {
    let limits = worker.shared.settings.limits.clone();
    let mut signal = worker.draining.subscribe();
    let handshake = timeout(millis(limits.handshake_timeout_ms), incoming.into_future()).await;
    handshakes.fetch_sub(1, Relaxed);
    let Ok(Ok(connection)) = handshake else { return worker.shed(Shed::Handshake) };
    worker.edge.accepted[Transport::Doq as usize].add(1);

    let session = Rc::new(Session { worker, connection, asked, queried_at: Cell::new(Instant::now()) });
    let serving = async {
        while let Ok((send, receive)) = session.connection.accept_bi().await {
            spawn_local(session.clone().serve_stream(send, receive));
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
        sleep((session.connection.rtt() * 2).clamp(Duration::from_millis(20), Duration::from_millis(500))).await;
    }
    session.connection.close(NO_ERROR, b"reconnect");
}

impl Session {
    fn violated(&self, what: &str) {
        self.worker.shed(Shed::Protocol);
        self.connection.close(PROTOCOL_ERROR, what.as_bytes());
    }

    async fn serve_stream(self: Rc<Self>, mut send: SendStream, mut receive: RecvStream) {
        // Dropping a stream would finish it, which a client would read as an empty reply.
        if let Err(code) = self.exchange(&mut send, &mut receive).await {
            let _ = send.reset(code);
        }
    }

    async fn exchange(&self, send: &mut SendStream, receive: &mut RecvStream) -> Result<(), VarInt> {
        let limits = &self.worker.shared.settings.limits;
        let violation = |what| {
            self.violated(what);
            PROTOCOL_ERROR
        };
        let frame = match timeout(millis(limits.handshake_timeout_ms), receive.read_to_end(2 + MAX_MESSAGE)).await {
            Ok(Ok(frame)) => frame,
            Ok(Err(ReadToEndError::Read(ReadError::Reset(_) | ReadError::ConnectionLost(_)))) => return Err(CANCELLED),
            Ok(Err(_)) => return Err(violation("more than one query on a stream")),
            Err(_) => return Err(violation("no end of stream in time")),
        };
        let query = check(&frame).map_err(violation)?;
        self.queried_at.set(Instant::now());
        // The client may have migrated, so its address is read for each query.
        let mut pending =
            self.worker.ask(query, &Client::new(Transport::Doq, self.connection.remote_address(), self.asked));
        let reply = match timeout(Duration::from_millis(20), &mut pending).await {
            Ok(reply) => reply,
            // Watching for cancellation has a cost, which only slow queries are worth.
            Err(_) => tokio::select! {
                reply = pending => reply,
                _ = send.stopped() => return Err(CANCELLED),
            },
        };
        let mut frame = Vec::new();
        write_frame(&mut frame, &reply.ok().flatten().ok_or(INTERNAL_ERROR)?);
        match timeout(millis(limits.idle_timeout_ms), send.write_chunk(frame.into())).await {
            Ok(written) => written.ok().and_then(|()| send.finish().ok()).ok_or(CANCELLED),
            Err(_) => {
                self.worker.shed(Shed::SlowReader);
                Err(INTERNAL_ERROR)
            }
        }
    }
}

/// RFC 9250 §4.3.3.
fn check(frame: &[u8]) -> Result<&[u8], &'static str> {
    let query = frame
        .get(2..)
        .filter(|query| query.len() == usize::from(get_u16(frame, 0)))
        .ok_or("not exactly one message on a stream")?;
    if query.len() < HEADER || get_u16(query, 2) & flag::QR != 0 {
        Err("not a query")
    } else if get_u16(query, 0) != 0 {
        Err("the ID is not 0")
    } else if View::parse(query).is_ok_and(|view| edns::find(view.options(), edns::KEEPALIVE).is_some()) {
        Err("the keepalive option")
    } else {
        Ok(query)
    }
}

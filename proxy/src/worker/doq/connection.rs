//! One DoQ connection. Each stream carries one query and its reply.

use std::borrow::Cow;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use namegate_core::client::Client;
use namegate_core::net::aggregate_contains;
use namegate_core::rules::ZoneOperation;
use namegate_core::snapshot::Snapshot;
use namegate_core::wire::{MAX_QUERY, MessageRef, edns, get_u16, is_query, write_frame};
use quinn::{Connection, ReadError, RecvStream, SendStream, VarInt};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout};

use crate::clock;
use crate::worker::activity::Activity;
use crate::worker::io::ReplyTarget;
use crate::worker::partial::malformed_query;
use crate::worker::permits::{ConnectionMemory, Holder, Permit};
use crate::worker::turns::Ticket;
use crate::worker::{RejectReason, Worker};

// RFC 9250 §4.3.
const NO_ERROR: VarInt = VarInt::from_u32(0);
const INTERNAL_ERROR: VarInt = VarInt::from_u32(1);
const PROTOCOL_ERROR: VarInt = VarInt::from_u32(2);
const CANCELLED: VarInt = VarInt::from_u32(3);
pub(super) const EXCESSIVE_LOAD: VarInt = VarInt::from_u32(4);
const STREAMS_PER_TURN: usize = 32;

/// Closing discards what is unsent, so in a drain the last replies get two round trips to arrive,
/// within these bounds.
const SHORTEST_LINGER: Duration = Duration::from_millis(20);
const LONGEST_LINGER: Duration = Duration::from_millis(500);

pub(super) async fn serve(
    worker: Rc<Worker>,
    connection: Connection,
    client: Client,
    permit: &Permit,
    ticket: Ticket,
) -> Result<(), RejectReason> {
    let session = Rc::new(Session {
        activity: Activity::new(worker.idle_timeout()),
        memory: permit.memory(worker.index),
        worker,
        connection,
        client,
    });
    let connection = &session.connection;
    let draining = &session.worker.draining;
    tokio::select! {
        biased;
        () = session.accept_streams(ticket) => {}
        opened = connection.accept_uni() => {
            if opened.is_ok() {
                session.close_for_violation("a unidirectional stream");
            }
        }
        // QUIC's own idle timer is reset by any packet, so it would keep a client that only pings.
        _ = session.activity.until_close(draining) => {}
    }
    tokio::select! {
        _ = session.activity.until_quiet(Duration::ZERO) => {}
        _ = connection.closed() => {}
    }
    if draining.is_cancelled() {
        sleep((2 * connection.rtt()).clamp(SHORTEST_LINGER, LONGEST_LINGER)).await;
    }
    connection.close(NO_ERROR, b"reconnect");
    Ok(())
}

/// What the streams of one connection share.
struct Session {
    worker: Rc<Worker>,
    connection: Connection,
    /// As the handshake proved it.
    client: Client,
    activity: Activity,
    memory: Arc<ConnectionMemory>,
}

impl Session {
    async fn accept_streams(self: &Rc<Self>, ticket: Ticket) {
        loop {
            for _ in 0..STREAMS_PER_TURN {
                let Ok((send, receive)) = self.connection.accept_bi().await else {
                    return;
                };
                Responder::new(self.clone(), send).read_query(receive);
            }
            ticket.turn().await;
        }
    }

    /// One forged packet gives a connection another address until QUIC finds it false. So a new
    /// address can take access away, but gives none, and no backend is told of it.
    fn client_now(&self, snapshot: &Snapshot, query: &[u8]) -> Client {
        let Client {
            transport,
            source,
            destination,
            ..
        } = self.client;
        let moved = Client::new(transport, self.connection.remote_address(), destination);
        if moved.source.ip() == source.ip() {
            return self.client;
        }
        let tenant = snapshot.tenant_at(destination.ip());
        let gates = tenant.and_then(|tenant| snapshot.gates.get(&tenant.slot));
        let is_allowed = |operation: ZoneOperation| {
            let address = moved.source.ip();
            tenant.is_some_and(|it| aggregate_contains(it.config.allow.clients(operation), address))
                && !gates.is_some_and(|gated| gated.stops_operation(operation, address))
        };
        let message = MessageRef::parse(query).ok();
        let operation = message.and_then(|message| ZoneOperation::of(&message));
        let is_admitted = matches!(Holder::of(snapshot, &moved), Holder::Tenant(_))
            && !gates.is_some_and(|gated| gated.stops_client(&moved))
            && operation.is_none_or(is_allowed);
        if is_admitted { self.client } else { moved }
    }

    fn close_for_violation(&self, violation: &str) {
        self.worker.stats.count_rejected(RejectReason::Protocol);
        self.connection.close(PROTOCOL_ERROR, violation.as_bytes());
    }
}

/// The way back for one query, which counts as unanswered while this lives. It keeps the stream
/// until the query ends, even a cancelled one, so that a client which resets its streams still
/// cannot have more queries in flight than the cap.
pub(in crate::worker) struct Responder {
    session: Rc<Session>,
    send: SendStream,
}

impl Responder {
    /// Gives false if the client has gone.
    pub fn deliver(mut self, message: Option<&[u8]>) -> bool {
        let Some(message) = message else {
            self.reset(INTERNAL_ERROR);
            return true;
        };
        let mut frame = Vec::with_capacity(2 + message.len());
        write_frame(&mut frame, message);
        let mut unsent = [self.session.memory.hold(frame)];
        match poll_once(self.send.write_all_chunks(&mut unsent)) {
            Poll::Ready(Ok(())) => true,
            Poll::Ready(Err(_)) => {
                self.reset(CANCELLED);
                false
            }
            Poll::Pending => {
                spawn_local(self.deliver_rest(unsent));
                true
            }
        }
    }

    /// For a transfer, whose messages all go on the one stream (RFC 9250 §4.2). Gives false if the
    /// client has gone, or does not read.
    pub async fn send_part(&mut self, message: &[u8]) -> bool {
        let mut frame = Vec::with_capacity(2 + message.len());
        write_frame(&mut frame, message);
        let session = &self.session;
        let writing = self.send.write_chunk(session.memory.hold(frame));
        let Ok(written) = timeout(session.worker.idle_timeout(), writing).await else {
            session
                .worker
                .stats
                .count_rejected(RejectReason::SlowReader);
            return false;
        };
        session.activity.record_progress(Instant::now());
        written.is_ok()
    }

    pub fn abort(self) {
        self.reset(INTERNAL_ERROR);
    }

    fn new(session: Rc<Session>, send: SendStream) -> Self {
        session.activity.begin_query();
        Self { session, send }
    }

    fn read_query(self, mut receive: RecvStream) {
        let mut frame = Vec::new();
        if let Poll::Ready(result) = poll_once(read_to_end(&mut receive, &mut frame)) {
            match result {
                Ok(()) => self.submit(&frame),
                Err(_) => self.reset(CANCELLED),
            }
            return;
        }
        spawn_local(async move {
            let _charge = self.session.memory.charge(MAX_QUERY);
            let limit = self.session.worker.handshake_timeout();
            match timeout(limit, read_to_end(&mut receive, &mut frame)).await {
                Ok(Ok(())) => self.submit(&frame),
                Ok(Err(_)) => self.reset(CANCELLED),
                Err(_) => self.session.close_for_violation("no end of stream in time"),
            }
        });
    }

    fn submit(self, frame: &[u8]) {
        let session = self.session.clone();
        let query = match query_in(frame) {
            Ok(query) => query,
            Err(violation) => return session.close_for_violation(violation),
        };
        session.worker.feed(|engine, now| {
            session.activity.record_progress(clock::instant(now));
            let client = session.client_now(engine.snapshot(), &query);
            engine.on_query(&query, &client, ReplyTarget::Quic(self), now);
        });
    }

    async fn deliver_rest(mut self, mut unsent: [Bytes; 1]) {
        let worker = self.session.worker.clone();
        let writing = self.send.write_all_chunks(&mut unsent);
        match timeout(worker.idle_timeout(), writing).await {
            Ok(Ok(())) => {}
            Ok(Err(_)) => self.reset(CANCELLED),
            Err(_) => {
                worker.stats.count_rejected(RejectReason::SlowReader);
                self.reset(INTERNAL_ERROR);
            }
        }
    }

    /// Dropping a stream finishes it, which a client would read as an empty reply.
    fn reset(mut self, code: VarInt) {
        let _ = self.send.reset(code);
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        self.session.activity.end_query();
    }
}

/// Most queries come whole and most replies fit at once, so neither gets a task or a timer unless
/// it has to wait.
fn poll_once<T>(work: impl Future<Output = T>) -> Poll<T> {
    pin!(work).poll(&mut Context::from_waker(Waker::noop()))
}

/// Appends to `frame` until the stream ends, or holds enough to earn FORMERR for its size.
async fn read_to_end(receive: &mut RecvStream, frame: &mut Vec<u8>) -> Result<(), ReadError> {
    while frame.len() <= 2 + MAX_QUERY {
        match receive.read_chunk(usize::MAX, true).await? {
            Some(chunk) => frame.extend_from_slice(&chunk.bytes),
            None => break,
        }
    }
    Ok(())
}

/// The query that a stream held, or the rule of RFC 9250 §4.3.3 that it broke.
fn query_in(frame: &[u8]) -> Result<Cow<'_, [u8]>, &'static str> {
    const NOT_ONE_MESSAGE: &str = "not exactly one message on a stream";
    let (length, query) = frame.split_first_chunk().ok_or(NOT_ONE_MESSAGE)?;
    let length = usize::from(u16::from_be_bytes(*length));
    // Such a query was not read to its end.
    let is_oversized = length > MAX_QUERY && query.len() > MAX_QUERY;
    if query.len() != length && !is_oversized {
        return Err(NOT_ONE_MESSAGE);
    }
    if !is_query(query) {
        return Err("not a query");
    }
    if get_u16(query, 0) != 0 {
        return Err("the ID is not 0");
    }
    if let Ok(message) = MessageRef::parse(query)
        && edns::find(message.options(), edns::KEEPALIVE).is_some()
    {
        return Err("the keepalive option");
    }
    if is_oversized {
        return Ok(malformed_query(query).into());
    }
    Ok(query.into())
}

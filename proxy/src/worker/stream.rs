//! TCP and DoT clients: pipelined queries, each answered when it is ready.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use namegate_core::client::Client;
use namegate_core::wire::{Deframer, write_frame};
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadBuf};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use super::activity::{Activity, CloseReason};
use super::io::ReplyTarget;
use super::permits::{ConnectionMemory, Permit};
use super::socket::SocketStream;
use super::waker::TaskWaker;
use super::{RejectReason, Worker};

/// With this much unsent, no more queries are read.
const PAUSE_AT_BYTES: usize = 64 << 10;
/// With this much unsent, the client is not reading, and is dropped.
const MAX_UNSENT_BYTES: usize = 2 << 20;
const KEPT_CAPACITY: usize = 16 << 10;
/// In a drain, a connection closes once it has been quiet this long.
const DRAIN_QUIET: Duration = Duration::from_millis(200);
/// After this long, it also closes behind any reply that leaves it owed nothing.
const DRAIN_WAIT_FOR_QUIET: Duration = Duration::from_millis(800);
/// One that is always owed something is read for this much longer.
const DRAIN_WAIT_FOR_GAP: Duration = Duration::from_millis(1200);
/// How long a client gets to close its own side.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(200);

pub(super) async fn serve<S: SocketStream>(
    worker: &Worker,
    stream: S,
    client: Client,
    permit: &Permit,
) -> Result<(), RejectReason> {
    let outbox = Rc::new(Outbox {
        activity: Activity::new(worker.idle_timeout()),
        frames: RefCell::default(),
        memory: permit.memory(worker.index),
        state: Cell::new(State::Open),
        is_aborted: Cell::new(false),
        may_have_room: Notify::new(),
        waker: TaskWaker::default(),
    });
    let mut session = Session {
        worker,
        stream,
        client,
        outbox: &outbox,
        input: Deframer::default(),
        is_reading: true,
        closes_behind_reply: false,
        unflushed_bytes: 0,
    };
    let closing = outbox.activity.until_close(&worker.draining);
    let mut reason = session.run_until(closing).await;
    if reason == CloseReason::Drain {
        reason = session.drain().await;
    }
    outbox.close();
    if outbox.is_aborted.get() {
        let _ = session.stream.reset_on_close();
        return Ok(());
    }
    if reason == CloseReason::SlowReader {
        return Err(RejectReason::SlowReader);
    }
    let _ = timeout(CLOSE_TIMEOUT, session.close_gracefully()).await;
    Ok(())
}

/// The replies of one connection.
pub(super) struct Outbox {
    activity: Activity,
    frames: RefCell<Vec<u8>>,
    memory: Arc<ConnectionMemory>,
    state: Cell<State>,
    /// It was closed because a transfer broke off.
    is_aborted: Cell<bool>,
    /// For the transfers that wait.
    may_have_room: Notify,
    waker: TaskWaker,
}

#[derive(Clone, Copy, Eq, PartialEq)]
enum State {
    Open,
    /// It is open, and has carried a transfer.
    Transferring,
    Closed,
}

impl Outbox {
    /// Gives false if the client has gone.
    pub fn deliver(&self, message: Option<&[u8]>) -> bool {
        self.activity.end_query();
        self.push(message)
    }

    /// For a message of a transfer that is not its last. Gives false if the client has gone.
    pub async fn send_part(&self, message: &[u8]) -> bool {
        if self.state.get() == State::Open {
            self.state.set(State::Transferring);
        }
        // Closing empties the outbox.
        while self.frames.borrow().len() >= PAUSE_AT_BYTES {
            self.may_have_room.notified().await;
        }
        self.push(Some(message))
    }

    /// Resets the connection. That is the only way to tell a client that a transfer broke off.
    pub fn abort(&self) {
        self.activity.end_query();
        self.is_aborted.set(true);
        self.close();
        self.waker.wake();
    }

    #[inline(always)]
    fn push(&self, message: Option<&[u8]>) -> bool {
        let mut frames = self.frames.borrow_mut();
        if self.state.get() == State::Closed || frames.len() > MAX_UNSENT_BYTES {
            self.state.set(State::Closed);
            self.waker.wake();
            return false;
        }
        // Otherwise the task has been woken already, or waits for room in the socket.
        if frames.is_empty() {
            self.waker.wake();
        }
        if let Some(message) = message {
            write_frame(&mut frames, message);
            self.activity.add_unsent(2 + message.len());
            self.memory.add(2 + message.len());
        }
        true
    }

    /// Queries in flight keep the outbox, so what it holds goes now.
    fn close(&self) {
        self.state.set(State::Closed);
        self.memory.remove(self.frames.take().len());
        self.may_have_room.notify_waiters();
    }

    fn has_room(&self, worker: &Worker) -> bool {
        self.activity.unanswered() < worker.limits().streams.0
            && self.frames.borrow().len() < PAUSE_AT_BYTES
    }
}

struct Session<'a, S> {
    worker: &'a Worker,
    stream: S,
    client: Client,
    outbox: &'a Rc<Outbox>,
    /// It holds a whole query only while the outbox has no room.
    input: Deframer,
    is_reading: bool,
    closes_behind_reply: bool,
    /// The size of the last write. TLS may still hold it, so it counts as unsent until a flush.
    unflushed_bytes: usize,
}

impl<S> Drop for Session<'_, S> {
    fn drop(&mut self) {
        self.outbox.close();
    }
}

impl<S: SocketStream> Session<'_, S> {
    /// Serves the client until it has finished, or until `closing` resolves.
    async fn run_until(&mut self, closing: impl Future<Output = CloseReason>) -> CloseReason {
        tokio::select! {
            biased;
            reason = poll_fn(|context| self.poll(context)) => reason,
            reason = closing => reason,
        }
    }

    /// TCP has no way to announce a close, so it closes when a query is least likely to be on its
    /// way: after a silence, or else right behind a reply. Until then it reads all that is sent.
    async fn drain(&mut self) -> CloseReason {
        let outbox = self.outbox;
        let quiet = || outbox.activity.until_quiet(DRAIN_QUIET);
        if let Ok(reason) = timeout(DRAIN_WAIT_FOR_QUIET, self.run_until(quiet())).await {
            return reason;
        }
        self.closes_behind_reply = true;
        if let Ok(reason) = timeout(DRAIN_WAIT_FOR_GAP, self.run_until(quiet())).await {
            return reason;
        }
        self.is_reading = false;
        self.run_until(quiet()).await
    }

    /// Closing with input unread would reset the connection, and the client could lose replies
    /// that it has not read.
    async fn close_gracefully(&mut self) -> io::Result<()> {
        self.stream.shutdown().await?;
        while self.stream.read(&mut [0; 512]).await? > 0 {}
        Ok(())
    }

    fn poll(&mut self, context: &mut Context<'_>) -> Poll<CloseReason> {
        self.outbox.waker.register(context.waker());
        match self.outbox.state.get() {
            State::Open => {}
            // They run after this task has written what it can.
            State::Transferring => self.outbox.may_have_room.notify_waiters(),
            State::Closed => return Poll::Ready(CloseReason::SlowReader),
        }
        let activity = &self.outbox.activity;
        let was_owed = !activity.has_nothing_pending();
        let is_broken = self.write(context).is_err() || self.read(context).is_err();
        let is_in_gap = self.closes_behind_reply && was_owed && self.input.is_empty();
        let is_finished = (!self.is_reading || is_in_gap) && activity.has_nothing_pending();
        if is_broken || is_finished {
            Poll::Ready(CloseReason::Idle)
        } else {
            Poll::Pending
        }
    }

    fn write(&mut self, context: &mut Context<'_>) -> io::Result<()> {
        let activity = &self.outbox.activity;
        let mut frames = self.outbox.frames.borrow_mut();
        let mut stream = Pin::new(&mut self.stream);
        while !frames.is_empty() {
            let Poll::Ready(written) = stream.as_mut().poll_write(context, &frames)? else {
                return Ok(());
            };
            frames.drain(..written);
            self.outbox.memory.remove(written);
            // What is counted is the length, so the capacity must stay near it.
            if frames.capacity() > KEPT_CAPACITY + 2 * frames.len() {
                frames.shrink_to_fit();
            }
            activity.remove_unsent(self.unflushed_bytes);
            self.unflushed_bytes = written;
            activity.record_progress(Instant::now());
        }

        if self.unflushed_bytes > 0 && stream.poll_flush(context)?.is_ready() {
            activity.remove_unsent(self.unflushed_bytes);
            self.unflushed_bytes = 0;
        }
        Ok(())
    }

    fn read(&mut self, context: &mut Context<'_>) -> io::Result<()> {
        if self.input.holds_message() {
            self.take_queries(&[]);
        }
        let worker = self.worker;
        while self.is_reading && self.outbox.has_room(worker) {
            let mut buffer = worker.read_buffer.borrow_mut();
            let mut read = ReadBuf::new(&mut buffer);
            match Pin::new(&mut self.stream).poll_read(context, &mut read) {
                Poll::Pending => break,
                Poll::Ready(Ok(())) if !read.filled().is_empty() => {
                    self.take_queries(read.filled());
                }
                Poll::Ready(Err(error)) if error.kind() != io::ErrorKind::UnexpectedEof => {
                    return Err(error);
                }
                // It may be a half close, so the replies are still sent.
                Poll::Ready(_) => self.is_reading = false,
            }
        }
        Ok(())
    }

    fn take_queries(&mut self, bytes: &[u8]) {
        let activity = &self.outbox.activity;
        let mut took_any = false;
        let mut is_dns = true;
        self.worker.feed(|engine, now| {
            self.input.feed(bytes, |message| {
                if !is_dns || !self.outbox.has_room(self.worker) {
                    return false;
                }
                activity.begin_query();
                let target = ReplyTarget::Stream(self.outbox.clone());
                is_dns = engine.on_query(message, &self.client, target, now);
                took_any = true;
                true
            });
        });
        if !is_dns {
            self.worker.stats.count_rejected(RejectReason::Protocol);
            self.is_reading = false;
            self.input = Deframer::default();
        }
        if took_any {
            activity.record_progress(Instant::now());
        }
    }
}

//! TCP and DoT clients: pipelined queries, each answered when it is ready.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use namegate_core::client::Client;
use namegate_core::wire::{Deframer, write_frame};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::sync::watch;
use tokio::time::{Instant, Sleep, sleep, timeout};

use super::io::{Bell, Token};
use super::{Shed, Worker, drained};
use crate::settings::millis;

/// With this much unsent, no more queries are read.
const PAUSE_AT_BYTES: usize = 64 << 10;
/// With this much unsent, the client is not reading, and is dropped.
const MAX_UNSENT_BYTES: usize = 2 << 20;
/// One read takes no more, so that one client's burst cannot hold the worker for long.
const READ_BYTES: usize = 16 << 10;
/// In a drain, a connection closes once it has been quiet this long, and is read no more after the second limit.
const DRAIN_QUIET: Duration = Duration::from_millis(200);
const DRAIN_READING: Duration = Duration::from_millis(800);

/// The replies of one connection.
#[derive(Default)]
pub(super) struct Outbox {
    unsent: RefCell<Vec<u8>>,
    unanswered: Cell<u32>,
    is_closed: Cell<bool>,
    bell: Bell,
}

impl Outbox {
    /// Gives false if the client has gone.
    pub fn deliver(&self, message: Option<&[u8]>) -> bool {
        self.unanswered.set(self.unanswered.get() - 1);
        let mut unsent = self.unsent.borrow_mut();
        self.is_closed
            .set(self.is_closed.get() || unsent.len() > MAX_UNSENT_BYTES);
        if unsent.is_empty() || self.is_closed.get() {
            self.bell.ring();
        }
        message
            .filter(|_| !self.is_closed.get())
            .inspect(|message| write_frame(&mut unsent, message));
        !self.is_closed.get()
    }
}

struct Session<'a, S> {
    worker: &'a Worker,
    stream: S,
    client: Client,
    outbox: Rc<Outbox>,
    input: Deframer,
    is_reading: bool,
    is_flushed: bool,
    /// The last whole query, or the last progress in writing.
    active_at: Instant,
    idle_limit: Duration,
    stop_reading_at: Option<Instant>,
}

pub(super) async fn serve<S: AsyncRead + AsyncWrite + Unpin>(
    worker: &Worker,
    stream: S,
    client: Client,
    mut signal: watch::Receiver<bool>,
) -> Result<(), Shed> {
    let idle_limit = millis(worker.shared.limits.idle_timeout_ms);
    let (outbox, input, active_at) = (Rc::default(), Deframer::default(), Instant::now());
    let mut session = Session {
        worker,
        stream,
        client,
        outbox,
        input,
        is_reading: true,
        is_flushed: true,
        active_at,
        idle_limit,
        stop_reading_at: None,
    };
    let mut timer = pin!(sleep(idle_limit));
    let result = tokio::select! {
        biased;
        result = poll_fn(|context| session.poll(context, timer.as_mut())) => result,
        () = drained(&mut signal) => {
            session.stop_reading_at = Some(Instant::now() + DRAIN_READING);
            timer.as_mut().reset(Instant::now());
            poll_fn(|context| session.poll(context, timer.as_mut())).await
        }
    };
    session.outbox.is_closed.set(true);
    if result.is_ok() {
        // Closing with input unread would reset the connection, and the client could lose replies that it has not read.
        let farewell = async {
            session.stream.shutdown().await?;
            while session.stream.read(&mut [0; 512]).await? > 0 {}
            std::io::Result::Ok(())
        };
        let _ = timeout(DRAIN_QUIET, farewell).await;
    }
    result
}

impl<S: AsyncRead + AsyncWrite + Unpin> Session<'_, S> {
    fn poll(
        &mut self,
        context: &mut Context<'_>,
        mut timer: Pin<&mut Sleep>,
    ) -> Poll<Result<(), Shed>> {
        self.outbox.bell.listen(context.waker());
        if self.outbox.is_closed.get() {
            return Poll::Ready(Err(Shed::SlowReader));
        }
        if self
            .write(context)
            .and_then(|()| self.read(context))
            .is_err()
        {
            return Poll::Ready(Ok(()));
        }
        let is_written = self.is_flushed && self.outbox.unsent.borrow().is_empty();
        let is_answered = self.outbox.unanswered.get() == 0 && !self.input.holds_message();
        if !self.is_reading && is_answered && is_written {
            return Poll::Ready(Ok(()));
        }
        // The timer is moved only when it fires, not for each query.
        while timer.as_mut().poll(context).is_ready() {
            let (now, is_draining) = (Instant::now(), self.stop_reading_at.is_some());
            let quiet_for = now - self.active_at;
            self.is_reading &= self.stop_reading_at.is_none_or(|at| now < at);
            if !is_written && quiet_for >= self.idle_limit {
                return Poll::Ready(Err(Shed::SlowReader));
            }
            let limit = if is_draining {
                DRAIN_QUIET
            } else {
                self.idle_limit
            };
            if is_answered && is_written && quiet_for >= limit {
                return Poll::Ready(Ok(()));
            }
            timer
                .as_mut()
                .reset((self.active_at + limit).max(now + DRAIN_QUIET / 4));
        }
        Poll::Pending
    }

    fn write(&mut self, context: &mut Context<'_>) -> std::io::Result<()> {
        let mut unsent = self.outbox.unsent.borrow_mut();
        while !unsent.is_empty() {
            let Poll::Ready(written) = Pin::new(&mut self.stream).poll_write(context, &unsent)?
            else {
                return Ok(());
            };
            unsent.drain(..written);
            (self.is_flushed, self.active_at) = (false, Instant::now());
        }
        unsent.shrink_to(PAUSE_AT_BYTES);
        self.is_flushed =
            self.is_flushed || Pin::new(&mut self.stream).poll_flush(context)?.is_ready();
        Ok(())
    }

    fn read(&mut self, context: &mut Context<'_>) -> std::io::Result<()> {
        if self.input.holds_message() {
            self.take(&[]);
        }
        let worker = self.worker;
        while self.is_reading && has_room(worker, &self.outbox) {
            let mut buffer = worker.read_buffer.borrow_mut();
            let mut read = ReadBuf::new(&mut buffer[..READ_BYTES]);
            match Pin::new(&mut self.stream).poll_read(context, &mut read) {
                Poll::Pending => break,
                Poll::Ready(Ok(())) if !read.filled().is_empty() => self.take(read.filled()),
                Poll::Ready(Err(error)) if error.kind() != std::io::ErrorKind::UnexpectedEof => {
                    return Err(error);
                }
                // It may be a half close, so the replies are still sent.
                Poll::Ready(_) => self.is_reading = false,
            }
            if read.remaining() == 0 {
                context.waker().wake_by_ref();
                break;
            }
        }
        Ok(())
    }

    fn take(&mut self, bytes: &[u8]) {
        let (mut took_any, mut is_dns) = (false, true);
        self.worker.feed(|engine, now| {
            self.input.feed(bytes, |message| {
                let takes = is_dns && has_room(self.worker, &self.outbox);
                if takes {
                    self.outbox.unanswered.set(self.outbox.unanswered.get() + 1);
                    is_dns = engine.on_query(
                        message,
                        &self.client,
                        Token::Stream(self.outbox.clone()),
                        now,
                    );
                    took_any = true;
                }
                takes
            });
        });
        if !is_dns {
            self.worker.shed(Shed::Protocol);
            (self.is_reading, self.input) = (false, Deframer::default());
        }
        if took_any {
            self.active_at = Instant::now();
        }
    }
}

fn has_room(worker: &Worker, outbox: &Outbox) -> bool {
    outbox.unanswered.get() < worker.shared.limits.streams.0
        && outbox.unsent.borrow().len() < PAUSE_AT_BYTES
}

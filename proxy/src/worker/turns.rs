//! Shares a worker's time among the tenants whose connections have input.
//!
//! The runtime would give each connection a turn, and so a tenant with a thousand of them a
//! thousand turns. Here tenants take turns at reading, and after a few reads the UDP sockets and the
//! backends have theirs.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use namegate_core::shares::FairQueue;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::task::yield_now;

use super::permits::Holder;
use super::waker::TaskWaker;

const TURNS_PER_ROUND: usize = 16;
/// What one turn may read: some dozens of queries, or a step of a handshake.
const BYTES_PER_TURN: usize = 2048;

#[derive(Default)]
pub(super) struct Turns {
    /// In this round. While any is left, nobody waits.
    left: Cell<usize>,
    waiting: RefCell<FairQueue<Holder, Rc<Waiter>>>,
    waker: TaskWaker,
}

/// One connection's way to a turn.
pub(super) struct Ticket {
    turns: Rc<Turns>,
    holder: Holder,
    waiter: Rc<Waiter>,
}

#[derive(Default)]
struct Waiter {
    stage: Cell<Stage>,
    waker: TaskWaker,
}

#[derive(Clone, Copy, Default)]
enum Stage {
    #[default]
    Idle,
    Waiting,
    Granted,
}

impl Turns {
    pub fn ticket(self: &Rc<Self>, holder: Holder) -> Ticket {
        Ticket {
            turns: self.clone(),
            holder,
            waiter: Rc::default(),
        }
    }

    /// Starts a round whenever the last is used up, and every other task has run.
    pub async fn run(self: Rc<Self>) {
        loop {
            poll_fn(|context| {
                self.waker.register(context.waker());
                if self.waiting.borrow().is_empty() {
                    Poll::Pending
                } else {
                    Poll::Ready(())
                }
            })
            .await;
            yield_now().await;
            let mut left = TURNS_PER_ROUND;
            while left > 0
                && let Some(waiter) = self.waiting.borrow_mut().pop()
            {
                waiter.stage.set(Stage::Granted);
                waiter.waker.wake();
                left -= 1;
            }
            self.left.set(left);
        }
    }
}

impl Ticket {
    pub async fn turn(&self) {
        poll_fn(|context| self.poll_turn(context)).await;
    }

    fn poll_turn(&self, context: &mut Context<'_>) -> Poll<()> {
        let Self {
            turns,
            holder,
            waiter,
        } = self;
        match waiter.stage.get() {
            Stage::Granted => {
                waiter.stage.set(Stage::Idle);
                return Poll::Ready(());
            }
            Stage::Idle if turns.left.get() > 0 => {
                turns.left.set(turns.left.get() - 1);
                return Poll::Ready(());
            }
            Stage::Idle => {
                waiter.stage.set(Stage::Waiting);
                turns.waiting.borrow_mut().push(*holder, waiter.clone());
                turns.waker.wake();
            }
            Stage::Waiting => {}
        }
        waiter.waker.register(context.waker());
        Poll::Pending
    }
}

/// A client's connection, which takes a turn for each read.
pub(super) struct ClientStream {
    pub tcp: TcpStream,
    pub ticket: Ticket,
}

impl AsyncRead for ClientStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(self.tcp.poll_read_ready(context))?;
        ready!(self.ticket.poll_turn(context));
        let length = buffer.remaining().min(BYTES_PER_TURN);
        let mut part = ReadBuf::new(buffer.initialize_unfilled_to(length));
        ready!(Pin::new(&mut self.tcp).poll_read(context, &mut part))?;
        let length = part.filled().len();
        buffer.advance(length);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ClientStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.tcp).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.tcp).poll_write_vectored(context, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.tcp.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_shutdown(context)
    }
}

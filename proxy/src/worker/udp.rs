//! UDP clients. There is no task, lock or timer for a query: one call reads a batch, and one sends
//! its replies.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;

use namegate_core::client::{Client, Transport};
use namegate_core::snapshot::Snapshot;
use namegate_core::wire::{MessageRef, ResponseBuilder, flag, set_u16};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::{spawn_local, yield_now};

use super::io::ReplyTarget;
use super::listener::ListenerConfig;
use super::overload::{Dropped, Overload};
use super::partial::malformed_query;
use super::permits::Holder;
use super::waker::TaskWaker;
use super::{ListenerStats, RejectReason, Worker};
use crate::sys::{self, BATCH, Datagrams, Incoming, LocalAddress, Receiver};

/// Full batches read before other tasks get a turn. Replies must not wait behind a flood.
const BATCHES_PER_TURN: usize = 2;
/// With less of the socket's buffer free than this, the largest senders give way.
const DROP_BELOW_FREE: f64 = 0.5;
/// What is queued when a drain begins was sent before it, so this much of it is still read.
const BATCHES_IN_DRAIN: usize = 128;

pub(super) fn start(
    worker: &Rc<Worker>,
    socket: UdpSocket,
    config: ListenerConfig,
) -> io::Result<()> {
    let socket = Rc::new(sys::register(socket, Interest::READABLE)?);
    let queue = worker
        .udp_replies
        .add_socket(socket.clone(), config.address);
    spawn_local(worker.udp_replies.clone().send_forever(queue));
    let reader = Reader {
        worker: worker.clone(),
        socket,
        queue,
        config,
        receiver: Receiver::default(),
        free_buffer: 1.0,
        overload: RefCell::default(),
    };
    worker.tasks.spawn_local(reader.run());
    Ok(())
}

/// Where the reply to one query goes.
pub(super) struct ReplyAddress {
    queue: QueueIndex,
    peer: SocketAddr,
    /// The address that the query was sent to, on a wildcard socket.
    source: Option<LocalAddress>,
}

#[derive(Clone, Copy)]
struct QueueIndex(u16);

#[derive(PartialEq)]
enum SocketState {
    Empty,
    MayHaveMore,
}

struct Reader {
    worker: Rc<Worker>,
    socket: Rc<AsyncFd<UdpSocket>>,
    queue: QueueIndex,
    config: ListenerConfig,
    receiver: Receiver,
    /// The part of the socket's buffer that was free after the last turn.
    free_buffer: f64,
    overload: RefCell<Overload>,
}

impl Reader {
    async fn run(mut self) {
        let draining = self.worker.draining.clone();
        tokio::select! {
            biased;
            () = self.read_forever() => {}
            () = draining.cancelled() => {}
        }
        self.read_batches(BATCHES_IN_DRAIN);
    }

    async fn read_forever(&mut self) {
        let socket = self.socket.clone();
        while let Ok(mut ready) = poll_fn(|context| socket.poll_read_ready(context)).await {
            match self.read_batches(BATCHES_PER_TURN) {
                SocketState::Empty => {
                    self.free_buffer = 1.0;
                    ready.clear_ready();
                }
                SocketState::MayHaveMore => {
                    self.free_buffer = sys::free_receive_buffer(socket.as_fd());
                    yield_now().await;
                }
            }
        }
    }

    fn read_batches(&mut self, limit: usize) -> SocketState {
        for _ in 0..limit {
            if self.receiver.receive(self.socket.get_ref()).is_err() {
                return SocketState::Empty;
            }
            self.take_queries();
            if !self.receiver.may_have_more() {
                return SocketState::Empty;
            }
        }
        SocketState::MayHaveMore
    }

    fn take_queries(&self) {
        self.worker.feed(|engine, now| {
            let dropped = self.choose_dropped(engine.snapshot());
            for (position, datagram) in self.receiver.datagrams().enumerate() {
                if dropped.contains(position) {
                    self.worker.stats.count_rejected(RejectReason::Overload);
                    continue;
                }
                let Some((query, client)) = self.identify(&datagram) else {
                    self.worker.stats.count_rejected(RejectReason::ProxyHeader);
                    continue;
                };
                let address = ReplyAddress {
                    queue: self.queue,
                    peer: datagram.peer,
                    source: datagram.destination,
                };
                let target = ReplyTarget::Udp(address);
                if datagram.is_partial {
                    engine.on_query(&malformed_query(query), &client, target, now);
                } else {
                    engine.on_query(query, &client, target, now);
                }
            }
        });
    }

    fn choose_dropped(&self, snapshot: &Snapshot) -> Dropped {
        if self.free_buffer > DROP_BELOW_FREE {
            return Dropped::default();
        }
        let senders = self
            .receiver
            .datagrams()
            .map(|datagram| match self.identify(&datagram) {
                Some((_, client)) => Holder::of(snapshot, &client),
                None => Holder::Nobody,
            });
        self.overload
            .borrow_mut()
            .choose(senders, self.free_buffer, snapshot.rules.tenants.len())
    }

    fn identify<'a>(&self, datagram: &Incoming<'a>) -> Option<(&'a [u8], Client)> {
        let destination = match datagram.destination {
            Some(local) => SocketAddr::new(local.ip, self.config.address.port()),
            None => self.config.address,
        };
        let peer = Client::new(Transport::Udp, datagram.peer, destination);
        match &self.config.proxies {
            Some(proxies) => proxies.split_datagram(peer, datagram.bytes),
            None => Some((datagram.bytes, peer)),
        }
    }
}

/// The replies that have not been sent yet, for each of a worker's UDP sockets.
pub(super) struct ReplyQueues {
    /// None is ever removed, so a [`QueueIndex`] stays good.
    queues: RefCell<Vec<ReplyQueue>>,
    stats: Arc<ListenerStats>,
}

struct ReplyQueue {
    socket: Rc<AsyncFd<UdpSocket>>,
    replies: Datagrams,
    waker: TaskWaker,
}

impl ReplyQueues {
    pub fn new(stats: Arc<ListenerStats>) -> Self {
        Self {
            queues: RefCell::default(),
            stats,
        }
    }

    pub fn is_empty(&self) -> bool {
        let queues = self.queues.borrow();
        queues.iter().all(|queue| queue.replies.count() == 0)
    }

    pub fn push(&self, message: &[u8], to: ReplyAddress) {
        let queue = &mut self.queues.borrow_mut()[usize::from(to.queue.0)];
        queue.replies.push(&[message], Some(to.peer), to.source);
        match queue.replies.count() {
            1 => queue.waker.wake(),
            BATCH => queue.flush(&self.stats),
            _ => {}
        }
    }

    fn add_socket(&self, socket: Rc<AsyncFd<UdpSocket>>, address: SocketAddr) -> QueueIndex {
        let mut queues = self.queues.borrow_mut();
        let index = QueueIndex(queues.len() as u16);
        queues.push(ReplyQueue {
            socket,
            replies: Datagrams::with_gso().with_spares(address),
            waker: TaskWaker::default(),
        });
        index
    }

    /// Runs after the tasks that were ready with it, so that their replies leave together.
    async fn send_forever(self: Rc<Self>, index: QueueIndex) {
        poll_fn(|context| {
            let queue = &mut self.queues.borrow_mut()[usize::from(index.0)];
            queue.waker.register(context.waker());
            queue.flush(&self.stats);
            Poll::Pending
        })
        .await
    }
}

impl ReplyQueue {
    /// What the kernel will not take is dropped and counted, as a full network queue would drop it.
    fn flush(&mut self, stats: &ListenerStats) {
        self.replies.flush(self.socket.get_ref(), |reply, error| {
            if error.raw_os_error() == Some(libc::EMSGSIZE)
                && let Some(shorter) = truncated(reply)
            {
                return Some(shorter);
            }
            stats.unsent_datagrams.add(1);
            None
        });
    }
}

/// For a reply that the interface cannot carry whole.
fn truncated(reply: &[u8]) -> Option<Vec<u8>> {
    let reply = MessageRef::parse(reply).ok()?;
    if reply.flags() & flag::TC != 0 {
        return None;
    }
    // The reply has the query's ID and question, and an OPT if the query had one.
    let builder = ResponseBuilder {
        query: reply,
        transport: Transport::Udp,
    };
    let mut shorter = Vec::new();
    builder.start(&mut shorter, 0);
    set_u16(&mut shorter, 2, reply.flags() | flag::TC);
    builder.finish(&mut shorter, reply.rcode(), &[], None);
    Some(shorter)
}

//! UDP clients. There is no task, lock or timer for a query: one call reads a batch, and one sends its replies.

use std::future::poll_fn;
use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::rc::Rc;
use std::task::{Poll, ready};

use namegate_core::client::{Client, Transport};
use namegate_core::wire::{MessageRef, ResponseBuilder, edns, flag, proxy, set_u16};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::{spawn_local, yield_now};

use super::accept::Door;
use super::io::{Bell, Token};
use super::{ListenerStats, Shed, Worker, drained};
use crate::sys::{self, BATCH, Datagrams, Incoming, Receiver};

/// Full batches read before other tasks get a turn. Replies must not wait behind a flood of queries.
const BATCHES_PER_TURN: usize = 2;

pub(super) fn open(worker: &Rc<Worker>, socket: UdpSocket, door: Door) -> io::Result<()> {
    let socket = Rc::new(sys::register(socket, Interest::READABLE)?);
    let replies = Replies {
        socket: socket.clone(),
        waiting: Datagrams::with_trains(),
        bell: Bell::default(),
    };
    let mut engine = worker.engine.borrow_mut();
    let all = &mut engine.io_mut().datagrams;
    all.push(replies);
    spawn_local(send(worker.clone(), all.len() - 1));
    spawn_local(receive(
        worker.clone(),
        socket,
        (all.len() - 1) as u16,
        door,
    ));
    Ok(())
}

async fn receive(worker: Rc<Worker>, socket: Rc<AsyncFd<UdpSocket>>, index: u16, door: Door) {
    let mut receiver = Receiver::default();
    let mut read_batch = || {
        let is_read = receiver.receive(socket.get_ref()).is_ok();
        worker.feed(|engine, now| {
            for datagram in receiver.datagrams() {
                let token = Token::Datagram {
                    socket: index,
                    peer: datagram.peer,
                    source: datagram.destination,
                };
                match identify(&door, &datagram) {
                    Some((query, client)) => _ = engine.on_query(query, &client, token, now),
                    None => worker.shed(Shed::ProxyHeader),
                }
            }
        });
        is_read && receiver.may_have_more()
    };
    let mut signal = worker.draining.subscribe();
    let serving = async {
        while let Ok(mut ready) = poll_fn(|context| socket.poll_read_ready(context)).await {
            if (0..BATCHES_PER_TURN).all(|_| read_batch()) {
                yield_now().await
            } else {
                ready.clear_ready()
            }
        }
    };
    tokio::select! {
        biased;
        () = serving => {}
        () = drained(&mut signal) => {}
    }
    // What is queued by now was sent before the drain began.
    (0..128).all(|_| read_batch());
}

fn identify<'a>(door: &Door, datagram: &Incoming<'a>) -> Option<(&'a [u8], Client)> {
    let asked = datagram.destination.map_or(door.address, |destination| {
        SocketAddr::new(destination, door.address.port())
    });
    let direct = Client::new(Transport::Udp, datagram.peer, asked);
    if door.proxy_from.is_none() {
        return Some((datagram.bytes, direct));
    }
    let (header, query) = datagram
        .bytes
        .split_at_checked(proxy::header_size(datagram.bytes)?)?;
    Some((query, door.behind_header(direct, header)?))
}

/// Runs after the tasks that were ready with it, so that their replies leave together.
async fn send(worker: Rc<Worker>, index: usize) {
    poll_fn(|context| {
        let mut engine = worker.engine.borrow_mut();
        let replies = &mut engine.io_mut().datagrams[index];
        replies.bell.listen(context.waker());
        replies.flush(&worker.edge);
        Poll::Pending
    })
    .await
}

/// One socket's replies that have not been sent yet.
pub(super) struct Replies {
    socket: Rc<AsyncFd<UdpSocket>>,
    waiting: Datagrams,
    bell: Bell,
}

impl Replies {
    pub fn is_empty(&self) -> bool {
        self.waiting.count() == 0
    }

    pub fn push(
        &mut self,
        message: &[u8],
        peer: SocketAddr,
        source: Option<IpAddr>,
        edge: &ListenerStats,
    ) {
        self.waiting.push(&[message], Some(peer), source);
        match self.waiting.count() {
            1 => self.bell.ring(),
            BATCH => self.flush(edge),
            _ => {}
        }
    }

    /// What the kernel will not take is dropped and counted, as a full network queue would drop it.
    fn flush(&mut self, edge: &ListenerStats) {
        self.waiting.flush(self.socket.get_ref(), |reply, error| {
            let shorter = if error.raw_os_error() == Some(libc::EMSGSIZE) {
                truncated(reply)
            } else {
                None
            };
            edge.unsent_datagrams.add(shorter.is_none().into());
            shorter
        });
    }
}

/// For a reply that the interface cannot carry whole.
fn truncated(reply: &[u8]) -> Option<Vec<u8>> {
    let reply = MessageRef::parse(reply)
        .ok()
        .filter(|it| it.flags() & flag::TC == 0)?;
    let (asker, mut short, mut cookie) = (
        ResponseBuilder {
            query: reply,
            transport: Transport::Udp,
        },
        Vec::new(),
        Vec::new(),
    );
    asker.start(&mut short, 0);
    set_u16(&mut short, 2, reply.flags() | flag::TC);
    edns::find(reply.options(), edns::COOKIE)
        .inspect(|payload| edns::write_option(&mut cookie, edns::COOKIE, &[payload]));
    asker.finish(&mut short, reply.rcode(), &cookie, None);
    Some(short)
}

/// Reads a connected socket until it is empty.
pub(super) fn poll_datagrams(
    socket: &AsyncFd<UdpSocket>,
    context: &mut std::task::Context<'_>,
    mut take: impl FnMut(&Receiver),
) -> Poll<io::Error> {
    thread_local!(static RECEIVER: std::cell::RefCell<Receiver> = Default::default());
    loop {
        let mut ready = match ready!(socket.poll_read_ready(context)) {
            Ok(ready) => ready,
            Err(error) => return Poll::Ready(error),
        };
        let result = RECEIVER.with_borrow_mut(|receiver| {
            receiver
                .receive(socket.get_ref())
                .map(|_| take(receiver))
                .map(|()| receiver.may_have_more())
        });
        match result {
            Ok(true) => {}
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Poll::Ready(error),
            _ => ready.clear_ready(),
        }
    }
}

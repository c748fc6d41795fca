//! Carries out what the engine asks for. It only fills buffers and wakes tasks, so one batch of input ends in one
//! system call for each socket that it touched.

use std::cell::{Cell, RefCell};
use std::net::{IpAddr, SocketAddr};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::Waker;

use namegate_core::engine::{CloseMode, ConnectParams, ConnectionId, Event, Io};
use slotmap::SecondaryMap;
use tokio::sync::oneshot;

use super::WorkerContext;
use super::doq::Responder;
use super::stream::Outbox;
use super::udp::Replies;
use super::{ListenerStats, Worker, backend};

pub(super) enum Token {
    Datagram {
        socket: u16,
        peer: SocketAddr,
        source: Option<IpAddr>,
    },
    Stream(Rc<Outbox>),
    Quic(Responder),
    Once(oneshot::Sender<Option<Vec<u8>>>),
}

/// Wakes one task of this worker.
#[derive(Default)]
pub(super) struct Bell(RefCell<Option<Waker>>);

impl Bell {
    pub fn listen(&self, waker: &Waker) {
        let mut known = self.0.borrow_mut();
        if !known.as_ref().is_some_and(|known| known.will_wake(waker)) {
            *known = Some(waker.clone());
        }
    }

    pub fn ring(&self) {
        self.0.borrow().iter().for_each(Waker::wake_by_ref);
    }
}

/// How the engine reaches a backend connection's task.
#[derive(Default)]
pub(super) struct LinkSignal {
    pub bell: Bell,
    /// Set once the engine has closed the connection.
    pub closed: Cell<Option<CloseMode>>,
}

pub(super) struct WorkerIo {
    worker: Weak<Worker>,
    shared: Arc<WorkerContext>,
    edge: Arc<ListenerStats>,
    /// One for each UDP socket.
    pub datagrams: Vec<Replies>,
    links: SecondaryMap<ConnectionId, Rc<LinkSignal>>,
}

impl WorkerIo {
    pub fn new(worker: Weak<Worker>, shared: Arc<WorkerContext>, edge: Arc<ListenerStats>) -> Self {
        Self {
            worker,
            shared,
            edge,
            datagrams: Vec::new(),
            links: SecondaryMap::new(),
        }
    }

    pub fn has_unsent_datagrams(&self) -> bool {
        self.datagrams.iter().any(|replies| !replies.is_empty())
    }
}

impl Io for WorkerIo {
    type ReplyTarget = Token;

    fn reply(&mut self, to: Token, message: Option<&[u8]>) -> bool {
        match (to, message) {
            (
                Token::Datagram {
                    socket,
                    peer,
                    source,
                },
                Some(message),
            ) => {
                self.datagrams[usize::from(socket)].push(message, peer, source, &self.edge);
                true
            }
            (Token::Datagram { .. }, None) => true,
            (Token::Stream(outbox), _) => outbox.deliver(message),
            (Token::Quic(responder), _) => responder.deliver(message),
            (Token::Once(sender), _) => sender.send(message.map(Vec::from)).is_ok(),
        }
    }

    fn open(&mut self, link: ConnectionId, dial: ConnectParams) {
        let signal = Rc::new(LinkSignal::default());
        self.links.insert(link, signal.clone());
        let worker = self.worker.upgrade().expect("the worker owns its engine");
        tokio::task::spawn_local(backend::run(worker, link, dial, signal));
    }

    fn wake(&mut self, link: ConnectionId) {
        self.links[link].bell.ring();
    }

    fn close(&mut self, link: ConnectionId, mode: CloseMode) {
        if let Some(signal) = self.links.remove(link) {
            signal.closed.set(Some(mode));
            signal.bell.ring();
        }
    }

    fn is_observed(&self) -> bool {
        self.shared.tap.is_observed()
    }

    fn observe(&mut self, event: &Event<'_>) {
        self.shared.tap.observe(event);
    }
}

//! Carries out what the engine asks for. It only fills buffers and wakes tasks, so one batch of
//! input ends in one system call for each socket that it touched.

use std::rc::{Rc, Weak};
use std::sync::Arc;

use namegate_core::engine::{CloseMode, ConnectParams, ConnectionId, Event, Io, ZoneExchange};
use slotmap::SecondaryMap;
use tokio::sync::oneshot;
use tokio::task::spawn_local;

use super::backend::{self, ConnectionSignal};
use super::udp::{ReplyAddress, ReplyQueues};
use super::{Worker, WorkerContext, doq, stream, zone_exchange};
use crate::telemetry::{Tap, WorkerLogs};

pub(super) enum ReplyTarget {
    Udp(ReplyAddress),
    Stream(Rc<stream::Outbox>),
    Quic(doq::Responder),
    /// For a query that has a task of its own: DoH, and probes.
    Channel(oneshot::Sender<Option<Vec<u8>>>),
}

impl ReplyTarget {
    /// Sends a message of a transfer that is not its last, once the client has room for it. Gives
    /// false if the client has gone.
    pub async fn send_part(&mut self, message: &[u8]) -> bool {
        match self {
            Self::Stream(outbox) => outbox.send_part(message).await,
            Self::Quic(responder) => responder.send_part(message).await,
            // The engine starts no transfer for these.
            Self::Udp(_) | Self::Channel(_) => false,
        }
    }

    /// Breaks off a transfer, and discards what has not left yet.
    pub fn abort(self) {
        match self {
            Self::Stream(outbox) => outbox.abort(),
            Self::Quic(responder) => responder.abort(),
            Self::Udp(_) | Self::Channel(_) => {}
        }
    }
}

pub(super) struct WorkerIo {
    worker: Weak<Worker>,
    tap: Arc<Tap>,
    pub logs: WorkerLogs,
    udp_replies: Rc<ReplyQueues>,
    /// Each from [`Io::open`] until [`Io::close`].
    connections: SecondaryMap<ConnectionId, Rc<ConnectionSignal>>,
}

impl WorkerIo {
    pub fn new(
        worker: Weak<Worker>,
        context: &WorkerContext,
        udp_replies: Rc<ReplyQueues>,
    ) -> Self {
        Self {
            worker,
            tap: context.tap.clone(),
            logs: context.query_logs.for_worker(),
            udp_replies,
            connections: SecondaryMap::new(),
        }
    }
}

impl Io for WorkerIo {
    type ReplyTarget = ReplyTarget;

    fn reply(&mut self, to: ReplyTarget, message: Option<&[u8]>) -> bool {
        match to {
            ReplyTarget::Udp(address) => {
                if let Some(message) = message {
                    self.udp_replies.push(message, address);
                }
                true
            }
            ReplyTarget::Stream(outbox) => outbox.deliver(message),
            ReplyTarget::Quic(responder) => responder.deliver(message),
            ReplyTarget::Channel(sender) => sender.send(message.map(Vec::from)).is_ok(),
        }
    }

    fn open(&mut self, connection: ConnectionId, params: ConnectParams) {
        let signal = Rc::new(ConnectionSignal::default());
        self.connections.insert(connection, signal.clone());
        let worker = self.worker.upgrade().expect("the worker owns its engine");
        spawn_local(backend::run(worker, connection, params, signal));
    }

    fn wake(&mut self, connection: ConnectionId) {
        self.connections[connection].wake();
    }

    fn close(&mut self, connection: ConnectionId, mode: CloseMode) {
        if let Some(signal) = self.connections.remove(connection) {
            signal.close(mode);
        }
    }

    fn start_zone_exchange(&mut self, exchange: ZoneExchange, to: ReplyTarget) {
        let worker = self.worker.upgrade().expect("the worker owns its engine");
        let task = zone_exchange::run(worker.clone(), exchange, to);
        worker.tasks.spawn_local(task);
    }

    fn is_observed(&self) -> bool {
        self.tap.is_observed()
    }

    fn observe(&mut self, event: &Event<'_>) {
        self.tap.observe(event);
        self.logs.observe(event);
    }
}

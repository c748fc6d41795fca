//! The task behind one UPDATE, NOTIFY or transfer. It holds one message of the reply at a time, and
//! reads the next only when the client has room, so a slow client slows its backend.

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use namegate_core::engine::{ReplyPart, ZoneExchange};
use namegate_core::outcome::Reason;
use namegate_core::wire::write_frame;
use socket2::SockRef;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout_at};

use super::Worker;
use super::io::ReplyTarget;
use super::permits::{ConnectionMemory, Holder};
use super::socket::{SocketStream, connect_tcp, connect_tls};
use crate::client::read_frame;

/// How long a backend may pause between two messages of a transfer.
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(30);
/// Left alone, the kernel would hold megabytes for a slow client.
const RECEIVE_BUFFER_BYTES: usize = 128 << 10;

pub(super) async fn run(worker: Rc<Worker>, exchange: ZoneExchange, mut target: ReplyTarget) {
    let mut relay = Relay {
        worker: &worker,
        exchange: &exchange,
        target: &mut target,
        was_sent: false,
        has_relayed_part: false,
    };
    let result = tokio::select! {
        biased;
        // The engine finds the true reason.
        () = until_withdrawn(&worker, &exchange) => Err(Reason::NoBackend),
        result = relay.run() => result,
    };
    let is_cut_short = relay.has_relayed_part && result.is_err();

    if relay.was_sent
        && let Some((tenant, zone)) = exchange.outdated_zone(result.as_deref().ok())
    {
        // It goes through the tenant's whole cache, which would hold up this worker's queries.
        let _ = spawn_blocking(move || tenant.cache.flush(Some(&zone))).await;
    }
    // No reply can follow half a transfer. The engine still counts why it ended.
    let (nobody, _unread) = oneshot::channel();
    if is_cut_short {
        target.abort();
        target = ReplyTarget::Channel(nobody);
    }
    worker.feed(|engine, now| engine.end_zone_exchange(exchange, target, result, now));
}

async fn until_withdrawn(worker: &Worker, exchange: &ZoneExchange) {
    while exchange.may_go_on(worker.engine.borrow().snapshot()) {
        worker.installed.notified().await;
    }
}

struct Relay<'a> {
    worker: &'a Worker,
    exchange: &'a ZoneExchange,
    target: &'a mut ReplyTarget,
    was_sent: bool,
    has_relayed_part: bool,
}

impl Relay<'_> {
    /// Relays all but the reply's last message, and gives that. The backend connection counts as
    /// one more connection of the client's, for descriptors and for memory.
    async fn run(&mut self) -> Result<Vec<u8>, Reason> {
        let Self {
            worker, exchange, ..
        } = *self;
        let holder = Holder::Tenant(exchange.tenant);
        let source = Some(exchange.client.source.ip());
        let permitted = async {
            let permit = worker.context.permits.acquire(holder, source)?;
            let memory = permit.memory(worker.index);
            let relaying = async { Ok(self.connect_and_relay(&memory).await) };
            permit.unless_revoked(relaying).await
        };
        permitted.await.unwrap_or_else(|rejected| {
            worker.stats.count_rejected(rejected);
            Err(Reason::InFlightLimit)
        })
    }

    async fn connect_and_relay(
        &mut self,
        memory: &Arc<ConnectionMemory>,
    ) -> Result<Vec<u8>, Reason> {
        let exchange = self.exchange;
        let _charge = memory.charge(exchange.message().len());
        let deadline = Instant::now() + exchange.timeout;
        let params = &exchange.connect;
        if params.backend.key.tls.is_some() {
            let stream = self.by(deadline, connect_tls(params)).await?;
            self.relay(stream, &[], deadline, memory).await
        } else {
            let stream = self.by(deadline, connect_tcp(params)).await?;
            self.relay(stream, &params.header, deadline, memory).await
        }
    }

    async fn relay(
        &mut self,
        mut stream: impl SocketStream,
        header: &[u8],
        mut deadline: Instant,
        memory: &Arc<ConnectionMemory>,
    ) -> Result<Vec<u8>, Reason> {
        let exchange = self.exchange;
        let _ = SockRef::from(&stream.socket()).set_recv_buffer_size(RECEIVE_BUFFER_BYTES);
        self.was_sent = true;
        let sending = async {
            let mut request = header.to_vec();
            write_frame(&mut request, exchange.message());
            stream.write_all(&request).await?;
            stream.flush().await
        };
        self.by(deadline, sending).await?;

        let mut stream = BufReader::new(stream);
        let mut replies = exchange.replies();
        loop {
            let message = self.by(deadline, read_frame(&mut stream)).await?;
            match replies.check(&message) {
                ReplyPart::Last => return Ok(message),
                ReplyPart::Invalid => return Err(self.failure("its reply is malformed")),
                ReplyPart::NotLast => {}
            }
            let _charge = memory.charge(message.len());
            self.has_relayed_part = true;
            if !self.target.send_part(&message).await {
                return Err(Reason::ClientGone);
            }
            deadline = Instant::now() + MESSAGE_TIMEOUT;
        }
    }

    /// Waits for the backend.
    async fn by<T>(
        &self,
        deadline: Instant,
        work: impl Future<Output = io::Result<T>>,
    ) -> Result<T, Reason> {
        let result = timeout_at(deadline, work).await.or(Err(Reason::Timeout))?;
        result.map_err(|error| self.failure(&error.to_string()))
    }

    fn failure(&self, error: &str) -> Reason {
        let backend = self.exchange.connect.backend.key.name();
        tracing::debug!(%backend, %error, "an update, a NOTIFY or a transfer failed");
        Reason::NoBackend
    }
}

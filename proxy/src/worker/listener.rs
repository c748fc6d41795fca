//! Starts a worker's listeners, and takes TCP connections through their PROXY header and TLS
//! handshake.

use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use namegate_core::client::{Client, Transport};
use rustls::ServerConfig;
use socket2::Socket;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::yield_now;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_rustls::TlsAcceptor;

use super::permits::{Holder, Permit};
use super::proxy_header::TrustedProxies;
use super::turns::ClientStream;
use super::{RejectReason, Worker, WorkerContext, doh, doq, stream, udp};
use crate::sockets::Listener;
use crate::sys;

/// How long to leave connections in the kernel's queue when there is no descriptor for them.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// What TLS may hold of replies. The rest waits where it is counted.
const TLS_BUFFER_BYTES: usize = 16 << 10;
const ACCEPTS_PER_TURN: usize = 4;

/// What all connections of one listener have in common.
pub(super) struct ListenerConfig {
    pub transport: Transport,
    pub address: SocketAddr,
    /// If set, every connection or datagram starts with a PROXY header.
    pub proxies: Option<TrustedProxies>,
    pub tls: Option<Arc<ServerConfig>>,
}

/// One socket of a listener, which is not read yet.
pub(super) struct BoundListener {
    config: ListenerConfig,
    socket: Socket,
}

impl BoundListener {
    /// The sockets that worker `index` reads. Each listener's go to the workers in turn.
    pub fn for_worker(
        context: &WorkerContext,
        index: usize,
        listeners: &[Listener],
    ) -> io::Result<Vec<Self>> {
        let workers = context.workers.handles().len();
        let mut bound = Vec::new();
        for (position, listener) in listeners.iter().enumerate() {
            // A DoQ listener has one socket, and these should not all go to the first worker.
            let first_worker = match listener.transport {
                Transport::Doq => position,
                _ => 0,
            };
            for (offset, socket) in listener.sockets.iter().enumerate() {
                if (first_worker + offset) % workers != index {
                    continue;
                }
                let config = ListenerConfig {
                    transport: listener.transport,
                    address: listener.address,
                    proxies: listener.proxy_from.clone().map(TrustedProxies),
                    tls: context.tls_configs.get(&listener.transport).cloned(),
                };
                let socket = socket.try_clone()?;
                bound.push(Self { config, socket });
            }
        }
        Ok(bound)
    }

    pub fn transport(&self) -> Transport {
        self.config.transport
    }

    pub fn start(self, worker: &Rc<Worker>) -> io::Result<()> {
        let Self { config, socket } = self;
        match config.transport {
            Transport::Udp => udp::start(worker, socket.into(), config),
            Transport::Doq => doq::start(worker, socket.into(), config),
            Transport::Tcp | Transport::Dot | Transport::Doh => {
                sys::limit_unsent(&socket);
                let listener = TcpListener::from_std(socket.into())?;
                let accepting = accept(worker.clone(), listener, Rc::new(config));
                worker.tasks.spawn_local(accepting);
                Ok(())
            }
        }
    }
}

async fn accept(worker: Rc<Worker>, listener: TcpListener, config: Rc<ListenerConfig>) {
    let mut accepted_in_turn = 0;
    loop {
        let accepted = tokio::select! {
            biased;
            () = worker.draining.cancelled() => return,
            accepted = listener.accept() => accepted,
        };
        let (tcp, peer) = match accepted {
            Ok(accepted) => accepted,
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
            Err(_) => {
                worker.stats.count_rejected(RejectReason::Descriptors);
                sleep(ACCEPT_PAUSE).await;
                continue;
            }
        };
        worker.tasks.spawn_local({
            let worker = worker.clone();
            let config = config.clone();
            async move {
                if let Err(reason) = serve(&worker, &config, tcp, peer).await {
                    worker.stats.count_rejected(reason);
                }
            }
        });
        accepted_in_turn = (accepted_in_turn + 1) % ACCEPTS_PER_TURN;
        // Those that are refused, or that give way, close their descriptors before many more are taken.
        if accepted_in_turn == 0 {
            yield_now().await;
        }
    }
}

async fn serve(
    worker: &Rc<Worker>,
    config: &ListenerConfig,
    mut tcp: TcpStream,
    peer: SocketAddr,
) -> Result<(), RejectReason> {
    let permits = &worker.context.permits;
    let deadline = Instant::now() + worker.handshake_timeout();
    let destination = tcp.local_addr().map_err(|_| RejectReason::Handshake)?;
    let peer = Client::new(config.transport, peer, destination);
    let mut client = peer;
    if let Some(proxies) = &config.proxies {
        let reading = async {
            let client = timeout_at(deadline, proxies.read_client(peer, &mut tcp)).await;
            client.ok().flatten().ok_or(RejectReason::ProxyHeader)
        };
        if !proxies.may_send_header(&peer) {
            return Err(RejectReason::ProxyHeader);
        }
        client = permits
            .acquire(Holder::Unknown, None)?
            .unless_revoked(reading)
            .await?;
    }
    let holder = match Holder::of(&worker.context.rules.load(), &client) {
        // A load balancer that speaks for itself is checking this listener.
        Holder::Nobody if config.proxies.is_some() && client == peer => Holder::ThisHost,
        Holder::Nobody if config.tls.is_some() => return Err(RejectReason::NoTenant),
        holder => holder,
    };
    let permit = permits.admit(holder, &mut client)?;
    worker.stats.count_accepted(config.transport);
    let stream = ClientStream {
        tcp,
        ticket: worker.turns.ticket(permit.holder()),
    };
    let serving = async {
        match config.tls.clone() {
            // Boxed, so that plain connections do not pay for the size of a TLS session.
            Some(tls) => {
                Box::pin(serve_tls(
                    worker,
                    tls.into(),
                    stream,
                    client,
                    &permit,
                    deadline,
                ))
                .await
            }
            None => stream::serve(worker, stream, client, &permit).await,
        }
    };
    permit.unless_revoked(serving).await
}

async fn serve_tls(
    worker: &Rc<Worker>,
    acceptor: TlsAcceptor,
    stream: ClientStream,
    client: Client,
    permit: &Permit,
    handshake_deadline: Instant,
) -> Result<(), RejectReason> {
    let handshake =
        acceptor.accept_with(stream, |tls| tls.set_buffer_limit(Some(TLS_BUFFER_BYTES)));
    let Ok(Ok(tls)) = timeout_at(handshake_deadline, handshake).await else {
        return Err(RejectReason::Handshake);
    };
    match client.transport {
        Transport::Doh => doh::serve(worker, tls, client, permit).await,
        _ => stream::serve(worker, tls, client, permit).await,
    }
}

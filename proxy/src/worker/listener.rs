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
use tokio::time::{Instant, sleep, timeout_at};
use tokio_rustls::TlsAcceptor;

use super::permits::Permit;
use super::proxy_header::TrustedProxies;
use super::{RejectReason, Worker, WorkerContext, doh, doq, stream, udp};
use crate::sockets::Listener;

/// How long to leave connections in the kernel's queue when there is no descriptor for them.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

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
                let listener = TcpListener::from_std(socket.into())?;
                let accepting = accept(worker.clone(), listener, Rc::new(config));
                worker.tasks.spawn_local(accepting);
                Ok(())
            }
        }
    }
}

async fn accept(worker: Rc<Worker>, listener: TcpListener, config: Rc<ListenerConfig>) {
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
        let Some(permit) = worker.context.permits.acquire() else {
            worker.stats.count_rejected(RejectReason::Limit);
            continue;
        };
        worker.tasks.spawn_local({
            let worker = worker.clone();
            let config = config.clone();
            async move {
                if let Err(reason) = serve(&worker, &config, tcp, peer, permit).await {
                    worker.stats.count_rejected(reason);
                }
            }
        });
    }
}

async fn serve(
    worker: &Rc<Worker>,
    config: &ListenerConfig,
    mut tcp: TcpStream,
    peer: SocketAddr,
    permit: Permit,
) -> Result<(), RejectReason> {
    let deadline = Instant::now() + worker.handshake_timeout();
    let destination = tcp.local_addr().map_err(|_| RejectReason::Handshake)?;
    let mut client = Client::new(config.transport, peer, destination);
    if let Some(proxies) = &config.proxies {
        match timeout_at(deadline, proxies.read_client(client, &mut tcp)).await {
            Ok(Some(real_client)) => client = real_client,
            _ => return Err(RejectReason::ProxyHeader),
        }
    }
    let _permit = permit
        .assign(&worker.context.rules.load(), &client)
        .ok_or(RejectReason::Limit)?;
    worker.stats.count_accepted(config.transport);
    match config.tls.clone() {
        // Boxed, so that plain connections do not pay for the size of a TLS session.
        Some(tls) => Box::pin(serve_tls(worker, tls.into(), tcp, client, deadline)).await,
        None => stream::serve(worker, tcp, client).await,
    }
}

async fn serve_tls(
    worker: &Rc<Worker>,
    acceptor: TlsAcceptor,
    tcp: TcpStream,
    client: Client,
    handshake_deadline: Instant,
) -> Result<(), RejectReason> {
    let Ok(Ok(tls)) = timeout_at(handshake_deadline, acceptor.accept(tcp)).await else {
        return Err(RejectReason::Handshake);
    };
    match client.transport {
        Transport::Doh => doh::serve(worker, tls, client).await,
        _ => stream::serve(worker, tls, client).await,
    }
}

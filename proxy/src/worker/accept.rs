//! Opens a worker's listeners, and takes TCP connections through their PROXY header and TLS handshake.

use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use namegate_core::client::{Client, Transport};
use namegate_core::net::{Prefix, aggregate_contains};
use namegate_core::wire::proxy::{self, Origin};
use rustls::ServerConfig;
use socket2::Socket;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::spawn_local;
use tokio::time::{Instant, timeout_at};
use tokio_rustls::TlsAcceptor;

use super::WorkerContext;
use super::permits::Permit;
use super::{Shed, Worker, doh, doq, drained, stream, udp};
use crate::client::read_proxy_header;
use crate::settings::millis;
use crate::sockets::Listener;

/// How long to leave connections in the kernel's queue when there is no descriptor for them.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// What all connections of one listener have in common.
#[derive(Clone)]
pub(super) struct Door {
    pub transport: Transport,
    pub address: SocketAddr,
    pub proxy_from: Option<Arc<[Prefix]>>,
    pub tls: Option<Arc<ServerConfig>>,
}

pub(super) struct Entrance {
    pub door: Door,
    socket: Socket,
}

impl Entrance {
    pub fn new(
        shared: &WorkerContext,
        listener: &Listener,
        socket: Socket,
    ) -> anyhow::Result<Self> {
        let Listener {
            transport, address, ..
        } = *listener;
        let tls = shared.tls_configs.get(&transport).cloned();
        Ok(Self {
            door: Door {
                transport,
                address,
                proxy_from: listener.proxy_from.clone(),
                tls,
            },
            socket,
        })
    }

    pub fn open(self, worker: &Rc<Worker>) -> io::Result<()> {
        match self.door.transport {
            Transport::Udp => udp::open(worker, self.socket.into(), self.door),
            Transport::Doq => doq::open(worker, self.socket.into(), self.door),
            _ => TcpListener::from_std(self.socket.into())
                .map(|it| _ = spawn_local(accept(worker.clone(), it, Rc::new(self.door)))),
        }
    }
}

impl Door {
    fn trusts(&self, peer: &Client) -> bool {
        self.proxy_from
            .as_ref()
            .is_some_and(|peers| aggregate_contains(peers, peer.source.ip()))
    }

    /// The client that a PROXY header speaks for. This host may send LOCAL without being trusted, but only to probe.
    pub fn behind_header(&self, peer: Client, header: &[u8]) -> Option<Client> {
        match proxy::parse(header)? {
            Origin::Client {
                source,
                destination,
            } => self
                .trusts(&peer)
                .then(|| Client::new(peer.transport, source, destination)),
            Origin::Local if self.trusts(&peer) => Some(peer),
            Origin::Local => peer.is_this_host().then_some(Client {
                probe_only: true,
                ..peer
            }),
        }
    }
}

async fn accept(worker: Rc<Worker>, listener: TcpListener, door: Rc<Door>) {
    let mut signal = worker.draining.subscribe();
    loop {
        let accepted = tokio::select! {
            biased;
            () = drained(&mut signal) => return,
            accepted = listener.accept() => accepted,
        };
        match accepted {
            Ok((stream, peer)) => match worker.shared.permits.acquire() {
                Some(permit) => {
                    _ = spawn_local(connection(
                        worker.clone(),
                        door.clone(),
                        stream,
                        peer,
                        permit,
                        signal.clone(),
                    ))
                }
                None => worker.shed(Shed::Limit),
            },
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(_) => {
                worker.shed(Shed::Descriptors);
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

async fn connection(
    worker: Rc<Worker>,
    door: Rc<Door>,
    stream: TcpStream,
    peer: SocketAddr,
    permit: Permit,
    signal: watch::Receiver<bool>,
) {
    if let Err(why) = serve(&worker, &door, stream, peer, permit, signal).await {
        worker.shed(why);
    }
}

async fn serve(
    worker: &Rc<Worker>,
    door: &Door,
    mut tcp: TcpStream,
    peer: SocketAddr,
    permit: Permit,
    signal: watch::Receiver<bool>,
) -> Result<(), Shed> {
    let deadline = Instant::now() + millis(worker.shared.limits.handshake_timeout_ms);
    let mut client = Client::new(
        door.transport,
        peer,
        tcp.local_addr().map_err(|_| Shed::Handshake)?,
    );
    if door.proxy_from.is_some() {
        let may_send_header = door.trusts(&client) || client.is_this_host();
        let header = if may_send_header {
            timeout_at(deadline, read_proxy_header(&mut tcp))
                .await
                .ok()
                .flatten()
        } else {
            None
        };
        client = header
            .and_then(|header| door.behind_header(client, &header))
            .ok_or(Shed::ProxyHeader)?;
    }
    let _permit = permit
        .assign(&worker.shared.rules.load(), &client)
        .ok_or(Shed::Limit)?;
    worker.edge.accepted[door.transport as usize].add(1);
    let Some(config) = door.tls.clone() else {
        return stream::serve(worker, tcp, client, signal).await;
    };
    // Boxed, so that plain connections do not pay for the size of a TLS session.
    Box::pin(async {
        let tls = timeout_at(deadline, TlsAcceptor::from(config).accept(tcp))
            .await
            .ok()
            .and_then(Result::ok)
            .ok_or(Shed::Handshake)?;
        if door.transport == Transport::Doh {
            doh::serve(worker, tls, client, signal).await
        } else {
            stream::serve(worker, tls, client, signal).await
        }
    })
    .await
}

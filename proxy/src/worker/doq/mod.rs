//! DNS over QUIC (RFC 9250). A listener has one endpoint, which dispatches its connections to the
//! workers: with a socket for each worker, a client whose port changed would reach the wrong one.

mod connection;
mod socket;

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use namegate_core::client::{Client, Transport};
use namegate_core::wire::MAX_QUERY;
use quinn::crypto::rustls::QuicServerConfig;
use quinn::{Endpoint, ServerConfig, TransportConfig, VarInt};
use tokio::time::timeout;

pub(super) use self::connection::Responder;
use self::socket::ListenerSocket;
use super::listener::ListenerConfig;
use super::permits::{Holder, Permit};
use super::{Command, RejectReason, Worker};
use crate::settings::Limits;

/// Beyond this many open handshakes, a client must first prove its address, so that forged
/// addresses hold no permits.
const HANDSHAKES_BEFORE_RETRY: usize = 64;
const MAX_INCOMING: usize = 4096;
const RECEIVE_WINDOW: u32 = 256 << 10;
/// Lets a client finish sending a query that is somewhat too large, and so read its FORMERR.
const STREAM_WINDOW: u32 = 2 * MAX_QUERY as u32;
const SEND_WINDOW: u64 = 2 << 20;

/// A connection on its way from the endpoint's worker to the one that will serve it.
pub(super) struct IncomingConnection {
    incoming: quinn::Incoming,
    client: Client,
    permit: Permit,
    /// The endpoint's count, which includes this connection until its handshake ends.
    open_handshakes: Arc<AtomicUsize>,
}

pub(super) fn start(
    worker: &Rc<Worker>,
    socket: UdpSocket,
    config: ListenerConfig,
) -> io::Result<()> {
    let tls = config.tls.expect("settings with DoQ have a certificate");
    let crypto = QuicServerConfig::try_from(tls).map_err(io::Error::other)?;
    let mut server = ServerConfig::with_crypto(Arc::new(crypto));
    server
        .transport_config(Arc::new(transport_config(worker.limits())))
        .max_incoming(MAX_INCOMING);
    let runtime = Arc::new(quinn::TokioRuntime);
    let socket = Arc::new(ListenerSocket::new(socket, config.address)?);
    let endpoint =
        Endpoint::new_with_abstract_socket(Default::default(), Some(server), socket, runtime)?;
    let accepting = accept(worker.clone(), endpoint, config.address);
    worker.tasks.spawn_local(accepting);
    Ok(())
}

pub(super) async fn serve(worker: Rc<Worker>, accepted: IncomingConnection) {
    let IncomingConnection {
        incoming,
        client,
        permit,
        open_handshakes,
    } = accepted;
    let ticket = worker.turns.ticket(permit.holder());
    let handshake = async {
        ticket.turn().await;
        let connection = timeout(worker.handshake_timeout(), incoming).await;
        connection
            .ok()
            .and_then(Result::ok)
            .ok_or(RejectReason::Handshake)
    };
    let mut result = permit.unless_revoked(handshake).await;
    open_handshakes.fetch_sub(1, Relaxed);
    if let Ok(connection) = &result {
        worker.stats.count_accepted(Transport::Doq);
        let serving =
            connection::serve(worker.clone(), connection.clone(), client, &permit, ticket);
        if let Err(reason) = permit.unless_revoked(serving).await {
            connection.close(connection::EXCESSIVE_LOAD, b"this tenant holds too much");
            result = Err(reason);
        }
    }
    if let Err(reason) = result {
        worker.stats.count_rejected(reason);
    }
}

/// Replies are padded by EDNS. `pad_to_mtu` must stay off: it pads bare ACKs too, which then fill
/// the congestion window and are never acknowledged (RFC 9000 §13.2.7).
fn transport_config(limits: &Limits) -> TransportConfig {
    let mut transport = TransportConfig::default();
    transport
        .max_concurrent_bidi_streams(limits.streams.0.into())
        // One is allowed only so that opening it can be met with the right error.
        .max_concurrent_uni_streams(1u32.into())
        .receive_window(RECEIVE_WINDOW.into())
        .stream_receive_window(STREAM_WINDOW.into())
        .send_window(SEND_WINDOW)
        .datagram_receive_buffer_size(None)
        // Without this, QUIC would time a connection out while its query waits for a backend.
        .keep_alive_interval(Some(Duration::from_millis(
            u64::from(limits.idle_timeout_ms.0) / 3,
        )))
        .max_idle_timeout(Some(VarInt::from_u32(limits.idle_timeout_ms.0).into()));
    transport
}

async fn accept(worker: Rc<Worker>, endpoint: Endpoint, address: SocketAddr) {
    let dispatching = dispatch(&worker, &endpoint, address);
    worker.draining.run_until_cancelled(dispatching).await;
    // New clients are left waiting, not refused: they send their first packet again, and after a
    // takeover the new process answers it.
    endpoint.wait_idle().await;
}

async fn dispatch(worker: &Worker, endpoint: &Endpoint, address: SocketAddr) {
    let context = &worker.context;
    let open_handshakes = Arc::new(AtomicUsize::new(0));
    let mut workers = context.workers.handles().iter().cycle();
    while let Some(incoming) = endpoint.accept().await {
        let local_ip = incoming.local_ip().unwrap_or(address.ip());
        let destination = SocketAddr::new(local_ip, address.port());
        let mut client = Client::new(Transport::Doq, incoming.remote_address(), destination);
        let holder = Holder::of(&context.rules.load(), &client);
        let needs_validation =
            context.limits.quic_retry || open_handshakes.load(Relaxed) >= HANDSHAKES_BEFORE_RETRY;
        let permit = match holder {
            Holder::Nobody => Err(RejectReason::NoTenant),
            _ if needs_validation && !incoming.remote_address_validated() => {
                let _ = incoming.retry();
                continue;
            }
            _ => context.permits.admit(holder, &mut client),
        };
        let permit = match permit {
            Ok(permit) => permit,
            Err(reason) => {
                worker.stats.count_rejected(reason);
                incoming.refuse();
                continue;
            }
        };
        open_handshakes.fetch_add(1, Relaxed);
        let accepted = IncomingConnection {
            incoming,
            client,
            permit,
            open_handshakes: open_handshakes.clone(),
        };
        let next_worker = workers.next().expect("there is a worker");
        next_worker.send(Command::ServeQuic(Box::new(accepted)));
    }
}

//! Accepts HTTP connections, within their limits.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use namegate_core::shares::Shares;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::headers::Peer;
use super::{AdminState, request, router};

const MAX_HEAD_BYTES: usize = 256 << 10;
/// For the head of a request, which is also how long an idle connection lasts.
const HEAD_TIMEOUT: Duration = Duration::from_secs(30);
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// Takes no connection during a takeover: they wait in the socket's queue, and whichever process
/// goes on serves them.
pub(crate) async fn serve_admin(
    state: Arc<AdminState>,
    listener: UnixListener,
    mut is_open: watch::Receiver<bool>,
) {
    let limit = state.budget.http_connections;
    let router = TowerToHyperService::new(router::build(router::all_routes(), state));
    let tasks = TaskTracker::new();
    while is_open.wait_for(|is_open| *is_open).await.is_ok() {
        let accepted = tokio::select! {
            biased;
            _ = is_open.changed() => continue,
            accepted = listener.accept() => accepted,
        };
        match accepted {
            // Ending an older one could cut an apply short.
            Ok(_) if tasks.len() >= limit => {}
            Ok((stream, _)) => {
                let peer = Peer(stream.peer_cred().ok().map(|it| it.uid()));
                tasks.spawn(serve(stream, peer, router.clone()));
            }
            Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
        }
    }
}

/// A new connection always gets in, so that health checks do. At the limit, the address that has
/// most loses its oldest.
pub(crate) async fn serve_metrics(state: Arc<AdminState>, listener: TcpListener) {
    let open = Shares::<IpAddr, CancellationToken>::new(state.budget.http_connections);
    let open = Arc::new(Mutex::new(open));
    let router = TowerToHyperService::new(router::build(router::public_routes(), state));
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let evicted = CancellationToken::new();
        let claim = {
            let mut open = open.lock();
            if open.is_full()
                && let Some(oldest) = open.take_from_largest()
            {
                oldest.cancel();
            }
            open.claim(peer.ip(), 1, evicted.clone())
        };
        let serving = serve(stream, Peer(None), router.clone());
        let open = open.clone();
        tokio::spawn(async move {
            evicted.run_until_cancelled(serving).await;
            open.lock().release(claim);
        });
        // The one that gave way closes its descriptor before another is taken.
        tokio::task::yield_now().await;
    }
}

async fn serve(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    peer: Peer,
    router: TowerToHyperService<Router>,
) {
    let service = service_fn(move |mut request: hyper::Request<_>| {
        request.extensions_mut().insert(peer);
        router.call(request::normalize_path(request))
    });
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEAD_TIMEOUT)
        .max_buf_size(MAX_HEAD_BYTES)
        .half_close(true)
        .serve_connection(TokioIo::new(stream), service);
    // The client has been told of its own mistakes, and no other can be mended.
    let _ = connection.await;
}

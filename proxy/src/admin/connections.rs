//! Accepts HTTP connections, within their limits.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::watch;
use tokio_util::task::TaskTracker;

use super::{AdminState, request, router};

/// For each of the two sockets.
const MAX_CONNECTIONS: usize = 256;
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
    let connections = Connections::new(router::build(router::all_routes(), state));
    while is_open.wait_for(|is_open| *is_open).await.is_ok() {
        let accepted = tokio::select! {
            biased;
            _ = is_open.changed() => continue,
            accepted = listener.accept() => accepted,
        };
        match accepted {
            Ok((stream, _)) => connections.serve(stream),
            Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
        }
    }
}

pub(crate) async fn serve_metrics(state: Arc<AdminState>, listener: TcpListener) {
    let connections = Connections::new(router::build(router::public_routes(), state));
    loop {
        match listener.accept().await {
            Ok((stream, _)) => connections.serve(stream),
            Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
        }
    }
}

struct Connections {
    router: TowerToHyperService<Router>,
    /// One task for each open connection.
    tasks: TaskTracker,
}

impl Connections {
    fn new(router: Router) -> Self {
        Self {
            router: TowerToHyperService::new(router),
            tasks: TaskTracker::new(),
        }
    }

    /// Closes `stream` at once if there are too many.
    fn serve(&self, stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) {
        if self.tasks.len() >= MAX_CONNECTIONS {
            return;
        }
        let router = self.router.clone();
        let service = service_fn(move |request| router.call(request::normalize_path(request)));
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_TIMEOUT)
            .max_buf_size(MAX_HEAD_BYTES)
            .half_close(true)
            .serve_connection(TokioIo::new(stream), service);
        self.tasks.spawn(connection);
    }
}

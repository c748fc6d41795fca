//! DNS over HTTPS (RFC 8484), on HTTP/2 and HTTP/1.1.

use std::cell::Cell;
use std::convert::Infallible;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Body, Incoming};
use hyper::header::{ALLOW, CACHE_CONTROL, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use namegate_core::client::Client;
use namegate_core::wire::{HEADER, MAX_QUERY, MessageRef, flag, get_u16, get_u32, rcode, rtype};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_rustls::server::TlsStream;

use super::{Shed, Worker, drained};
use crate::client::{DNS_MESSAGE, DOH_PATH};
use crate::settings::millis;

const MAX_HEAD_BYTES: usize = 16 << 10;
/// How long requests in flight get once the connection is to close.
const FAREWELL: Duration = Duration::from_secs(3);

#[derive(Clone)]
struct ThisWorker;

impl<F: Future + 'static> hyper::rt::Executor<F> for ThisWorker {
    fn execute(&self, task: F) {
        tokio::task::spawn_local(task);
    }
}

struct Session {
    worker: Rc<Worker>,
    client: Client,
    queried_at: Cell<Instant>,
}

pub(super) async fn serve(
    worker: &Rc<Worker>,
    tls: TlsStream<TcpStream>,
    client: Client,
    mut signal: watch::Receiver<bool>,
) -> Result<(), Shed> {
    let limits = &worker.shared.limits;
    let session = Rc::new(Session {
        worker: worker.clone(),
        client,
        queried_at: Cell::new(Instant::now()),
    });
    let service = service_fn(|request| session.clone().respond(request));
    let idle = async {
        while session.queried_at.get().elapsed() < millis(limits.idle_timeout_ms) {
            sleep_until(session.queried_at.get() + millis(limits.idle_timeout_ms)).await;
        }
    };
    let closing = async {
        tokio::select! { () = idle => {}, () = drained(&mut signal) => {} }
    };
    // The two connection types share these methods by name only.
    macro_rules! run {
        ($connection:expr) => {{
            let mut connection = pin!($connection);
            tokio::select! {
                biased;
                result = &mut connection => result,
                () = closing => {
                    connection.as_mut().graceful_shutdown();
                    timeout(FAREWELL, connection).await.map_err(|_| Shed::SlowReader)?
                }
            }
        }};
    }
    let result = if tls.get_ref().1.alpn_protocol() == Some(b"h2") {
        let mut builder = http2::Builder::new(ThisWorker);
        builder
            .max_concurrent_streams(limits.streams.0)
            .max_header_list_size(MAX_HEAD_BYTES as u32)
            .auto_date_header(false);
        run!(
            builder
                .initial_connection_window_size(256 << 10)
                .initial_stream_window_size(16 << 10)
                .serve_connection(TokioIo::new(tls), service)
        )
    } else {
        run!(
            http1::Builder::new()
                .max_buf_size(MAX_HEAD_BYTES)
                .auto_date_header(false)
                .serve_connection(TokioIo::new(tls), service)
        )
    };
    // A client that just goes away broke no rule.
    let is_io = |error: &hyper::Error| {
        std::error::Error::source(error).is_some_and(|source| source.is::<std::io::Error>())
    };
    result.or_else(|error| {
        if is_io(&error) || error.is_incomplete_message() {
            Ok(())
        } else {
            Err(Shed::Protocol)
        }
    })
}

impl Session {
    async fn respond(
        self: Rc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<Full<Bytes>>, Infallible> {
        let mut response = Response::default();
        match self.exchange(request).await {
            Ok(reply) => {
                // Whoever asks another tenant's address gets another answer, so no shared cache may keep this one.
                let lifetime = format!("private, max-age={}", lifetime(&reply));
                response
                    .headers_mut()
                    .insert(CONTENT_TYPE, HeaderValue::from_static(DNS_MESSAGE));
                response
                    .headers_mut()
                    .insert(CACHE_CONTROL, lifetime.try_into().expect("plain ASCII"));
                *response.body_mut() = reply.into();
            }
            Err(status) => {
                if status == StatusCode::METHOD_NOT_ALLOWED {
                    response
                        .headers_mut()
                        .insert(ALLOW, HeaderValue::from_static("GET, POST"));
                }
                *response.status_mut() = status;
            }
        }
        Ok(response)
    }

    async fn exchange(&self, request: Request<Incoming>) -> Result<Vec<u8>, StatusCode> {
        let query = self.read_query(request).await?;
        let reply = self.worker.ask(&query, &self.client);
        if query.len() < HEADER || get_u16(&query, 2) & flag::QR != 0 {
            return Err(StatusCode::BAD_REQUEST);
        }
        self.queried_at.set(Instant::now());
        // HTTP has no way to stay silent, so a query that a policy drops is forbidden.
        reply.await.ok().flatten().ok_or(StatusCode::FORBIDDEN)
    }

    async fn read_query(&self, request: Request<Incoming>) -> Result<Bytes, StatusCode> {
        let (head, body) = request.into_parts();
        // It is read even if it will be refused, since some clients take an early answer for a broken stream.
        let body = if body.is_end_stream() {
            Bytes::new()
        } else {
            let limit = millis(self.worker.shared.limits.handshake_timeout_ms);
            let body = timeout(limit, Limited::new(body, MAX_QUERY).collect()).await;
            body.map_err(|_| StatusCode::REQUEST_TIMEOUT)?
                .map_err(|_| StatusCode::PAYLOAD_TOO_LARGE)?
                .to_bytes()
        };
        let media_type = head
            .headers
            .get(CONTENT_TYPE)
            .and_then(|value| value.to_str().ok()?.split(';').next());
        match head.method {
            _ if head.uri.path() != DOH_PATH => Err(StatusCode::NOT_FOUND),
            Method::GET => {
                let mut parameters =
                    form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
                let (_, text) = parameters
                    .find(|(key, _)| key == "dns")
                    .ok_or(StatusCode::BAD_REQUEST)?;
                URL_SAFE_NO_PAD
                    .decode(text.trim_end_matches('='))
                    .map(Bytes::from)
                    .map_err(|_| StatusCode::BAD_REQUEST)
            }
            Method::POST
                if media_type.is_some_and(|it| it.trim().eq_ignore_ascii_case(DNS_MESSAGE)) =>
            {
                Ok(body)
            }
            Method::POST => Err(StatusCode::UNSUPPORTED_MEDIA_TYPE),
            _ => Err(StatusCode::METHOD_NOT_ALLOWED),
        }
    }
}

/// RFC 8484 §5.1: no longer than any record lives, nor than the SOA allows an empty answer to.
fn lifetime(reply: &[u8]) -> u32 {
    let Some(view) = MessageRef::parse(reply)
        .ok()
        .filter(|view| rcode::is_answer(view.rcode()))
    else {
        return 0;
    };
    let [answers, authorities, _] = view.counts().map(usize::from);
    let lifetimes = view
        .records()
        .take(answers + authorities)
        .enumerate()
        .filter_map(|(index, record)| {
            let ttl = get_u32(reply, record.fields + 4);
            if index < answers {
                Some(ttl)
            } else {
                (record.rtype == rtype::SOA).then(|| ttl.min(get_u32(reply, record.end - 4)))
            }
        });
    lifetimes.min().unwrap_or(0)
}

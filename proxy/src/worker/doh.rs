//! DNS over HTTPS (RFC 8484), on HTTP/2 and HTTP/1.1.

use std::convert::Infallible;
use std::error::Error as _;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::time::Duration;

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Body, Incoming};
use hyper::header::{ALLOW, CACHE_CONTROL, CONTENT_TYPE, HeaderMap, HeaderValue};
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use namegate_core::client::Client;
use namegate_core::wire::{MAX_QUERY, MessageRef, Section, is_query, rcode};
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};
use tokio_rustls::server::TlsStream;

use super::activity::Activity;
use super::io::ReplyTarget;
use super::{RejectReason, Worker};
use crate::client::{DNS_MESSAGE, DOH_PATH};

const MAX_HEAD_BYTES: usize = 16 << 10;
const CONNECTION_WINDOW: u32 = 256 << 10;
const STREAM_WINDOW: u32 = 16 << 10;
/// How long requests in flight get once the connection is to close.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) async fn serve(
    worker: &Rc<Worker>,
    tls: TlsStream<TcpStream>,
    client: Client,
) -> Result<(), RejectReason> {
    let session = Rc::new(Session {
        worker: worker.clone(),
        client,
        activity: Activity::new(worker.idle_timeout()),
    });
    let service = service_fn(|request| session.clone().respond(request));
    let is_http2 = tls.get_ref().1.alpn_protocol() == Some(b"h2");
    if is_http2 {
        let connection = http2::Builder::new(LocalExecutor)
            .max_concurrent_streams(worker.limits().streams.0)
            .max_header_list_size(MAX_HEAD_BYTES as u32)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .initial_stream_window_size(STREAM_WINDOW)
            .auto_date_header(false)
            .serve_connection(TokioIo::new(tls), service);
        let connection = pin!(connection);
        session.run(connection, |it| it.graceful_shutdown()).await
    } else {
        let connection = http1::Builder::new()
            .max_buf_size(MAX_HEAD_BYTES)
            .auto_date_header(false)
            .serve_connection(TokioIo::new(tls), service);
        let connection = pin!(connection);
        session.run(connection, |it| it.graceful_shutdown()).await
    }
}

/// Runs HTTP/2 streams on this worker.
#[derive(Clone)]
struct LocalExecutor;

impl<F: Future + 'static> hyper::rt::Executor<F> for LocalExecutor {
    fn execute(&self, task: F) {
        tokio::task::spawn_local(task);
    }
}

/// What the requests of one connection share.
struct Session {
    worker: Rc<Worker>,
    client: Client,
    activity: Activity,
}

impl Session {
    async fn run<C: Future<Output = hyper::Result<()>>>(
        &self,
        mut connection: Pin<&mut C>,
        begin_close: impl FnOnce(Pin<&mut C>),
    ) -> Result<(), RejectReason> {
        let result = tokio::select! {
            biased;
            result = &mut connection => result,
            _ = self.activity.until_close(&self.worker.draining) => {
                begin_close(connection.as_mut());
                let closed = timeout(CLOSE_TIMEOUT, connection).await;
                closed.map_err(|_| RejectReason::SlowReader)?
            }
        };
        match result {
            Err(error) if !is_disconnect(&error) => Err(RejectReason::Protocol),
            _ => Ok(()),
        }
    }

    async fn respond(
        self: Rc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<Full<Bytes>>, Infallible> {
        Ok(match self.exchange(request).await {
            Ok(reply) => dns_response(reply),
            Err(status) => error_response(status),
        })
    }

    async fn exchange(&self, request: Request<Incoming>) -> Result<Vec<u8>, StatusCode> {
        let query = self.read_query(request).await?;
        let (sender, reply) = oneshot::channel();
        let target = ReplyTarget::Channel(sender);
        // The engine sees even what is no query, and counts it.
        self.worker
            .feed(|engine, now| engine.on_query(&query, &self.client, target, now));
        if !is_query(&query) {
            return Err(StatusCode::BAD_REQUEST);
        }
        self.activity.record_progress(Instant::now());
        let _unanswered = self.activity.guard_query();
        // HTTP has no way to stay silent, so a query that a policy drops is forbidden.
        reply.await.ok().flatten().ok_or(StatusCode::FORBIDDEN)
    }

    async fn read_query(&self, request: Request<Incoming>) -> Result<Bytes, StatusCode> {
        let (head, body) = request.into_parts();
        // It is read even if it will be refused, since some clients take an early answer for a
        // broken stream.
        let body = self.read_body(body).await?;
        if head.uri.path() != DOH_PATH {
            return Err(StatusCode::NOT_FOUND);
        }
        match head.method {
            Method::GET => query_in_uri(&head.uri),
            Method::POST if is_dns_message(&head.headers) => Ok(body),
            Method::POST => Err(StatusCode::UNSUPPORTED_MEDIA_TYPE),
            _ => Err(StatusCode::METHOD_NOT_ALLOWED),
        }
    }

    async fn read_body(&self, body: Incoming) -> Result<Bytes, StatusCode> {
        if body.is_end_stream() {
            return Ok(Bytes::new());
        }
        let reading = Limited::new(body, MAX_QUERY).collect();
        match timeout(self.worker.handshake_timeout(), reading).await {
            Ok(Ok(body)) => Ok(body.to_bytes()),
            Ok(Err(_)) => Err(StatusCode::PAYLOAD_TOO_LARGE),
            Err(_) => Err(StatusCode::REQUEST_TIMEOUT),
        }
    }
}

/// A client that just goes away broke no rule.
fn is_disconnect(error: &hyper::Error) -> bool {
    error.is_incomplete_message() || error.source().is_some_and(|it| it.is::<std::io::Error>())
}

fn query_in_uri(uri: &Uri) -> Result<Bytes, StatusCode> {
    let (_, text) = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes())
        .find(|(key, _)| key == "dns")
        .ok_or(StatusCode::BAD_REQUEST)?;
    match URL_SAFE_NO_PAD.decode(text.trim_end_matches('=')) {
        Ok(query) => Ok(query.into()),
        Err(_) => Err(StatusCode::BAD_REQUEST),
    }
}

fn is_dns_message(headers: &HeaderMap) -> bool {
    let Some(Ok(value)) = headers.get(CONTENT_TYPE).map(HeaderValue::to_str) else {
        return false;
    };
    let media_type = value.split(';').next().unwrap_or_default();
    media_type.trim().eq_ignore_ascii_case(DNS_MESSAGE)
}

fn dns_response(reply: Vec<u8>) -> Response<Full<Bytes>> {
    // Another tenant's address gives another answer, so no shared cache may keep this one.
    let caching = format!("private, max-age={}", max_age(&reply));
    let mut response = Response::new(Full::from(reply));
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(DNS_MESSAGE));
    headers.insert(CACHE_CONTROL, caching.try_into().expect("plain ASCII"));
    response
}

fn error_response(status: StatusCode) -> Response<Full<Bytes>> {
    let mut response = Response::default();
    *response.status_mut() = status;
    if status == StatusCode::METHOD_NOT_ALLOWED {
        let methods = HeaderValue::from_static("GET, POST");
        response.headers_mut().insert(ALLOW, methods);
    }
    response
}

/// RFC 8484 §5.1: no longer than any record lives, nor than the SOA allows an empty answer to.
fn max_age(reply: &[u8]) -> u32 {
    let Ok(reply) = MessageRef::parse(reply) else {
        return 0;
    };
    if !rcode::is_answer(reply.rcode()) {
        return 0;
    }
    let ttls = reply
        .records_by_section()
        .filter_map(|(section, record)| match section {
            Section::Answer => Some(reply.ttl(&record)),
            Section::Authority => reply.negative_ttl(&record),
            Section::Additional => None,
        });
    ttls.min().unwrap_or(0)
}

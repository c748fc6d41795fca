//! DNS over HTTPS (RFC 8484), on HTTP/2 and HTTP/1.1.

use std::convert::Infallible;
use std::error::Error as _;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};
use hyper::header::{
    ACCEPT, ACCEPT_ENCODING, ALLOW, CACHE_CONTROL, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE,
    HeaderMap, HeaderValue,
};
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use namegate_core::client::Client;
use namegate_core::wire::{MAX_MESSAGE, MAX_QUERY, MessageRef, Section, flag, is_query, rcode};
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};
use tokio_rustls::server::TlsStream;

use super::activity::Activity;
use super::io::ReplyTarget;
use super::partial::malformed_query;
use super::permits::{ConnectionMemory, Permit};
use super::turns::ClientStream;
use super::{RejectReason, Worker};
use crate::client::{DNS_MESSAGE, DOH_PATH, is_dns_message};

const MAX_HEAD_BYTES: usize = 16 << 10;
const CONNECTION_WINDOW: u32 = 256 << 10;
const STREAM_WINDOW: u32 = 16 << 10;
/// How long requests in flight get once the connection is to close.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);
/// Seven days. A TTL with its top bit set is large, and is capped like any other (RFC 8767 §4).
const LONGEST_MAX_AGE: u32 = 7 * 86_400;

pub(super) async fn serve(
    worker: &Rc<Worker>,
    tls: TlsStream<ClientStream>,
    client: Client,
    permit: &Permit,
) -> Result<(), RejectReason> {
    let session = Rc::new(Session {
        worker: worker.clone(),
        client,
        activity: Activity::new(worker.idle_timeout()),
        memory: permit.memory(worker.index),
    });
    let service = service_fn(|request| session.clone().respond(request));
    let is_http2 = tls.get_ref().1.alpn_protocol() == Some(b"h2");
    if is_http2 {
        let connection = http2::Builder::new(LocalExecutor)
            .max_concurrent_streams(worker.limits().streams.0)
            .max_header_list_size(MAX_HEAD_BYTES as u32)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .initial_stream_window_size(STREAM_WINDOW)
            .serve_connection(TokioIo::new(tls), service);
        let connection = pin!(connection);
        session.run(connection, |it| it.graceful_shutdown()).await
    } else {
        let connection = http1::Builder::new()
            .max_buf_size(MAX_HEAD_BYTES)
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

/// Why a request gets no DNS reply.
#[derive(Clone, Copy)]
enum Refusal {
    Path,
    Method,
    MediaType,
    ContentCoding,
    NotAQuery,
    TooLarge,
    Timeout,
    /// A policy dropped the query, and HTTP has no way to stay silent.
    Dropped,
}

/// What the requests of one connection share.
struct Session {
    worker: Rc<Worker>,
    client: Client,
    activity: Activity,
    memory: Arc<ConnectionMemory>,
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
        let is_head = request.method() == Method::HEAD;
        let mut response = match self.exchange(request).await {
            Ok(reply) => dns_response(self.memory.hold(reply)),
            Err(refusal) => error_response(refusal),
        };
        if is_head {
            let length = std::mem::take(response.body_mut()).size_hint().lower();
            response.headers_mut().insert(CONTENT_LENGTH, length.into());
        }
        Ok(response)
    }

    async fn exchange(&self, request: Request<Incoming>) -> Result<Vec<u8>, Refusal> {
        let query = self.read_query(request).await?;
        let (sender, reply) = oneshot::channel();
        let target = ReplyTarget::Channel(sender);
        // The engine sees even what is no query, and counts it.
        self.worker
            .feed(|engine, now| engine.on_query(&query, &self.client, target, now));
        if !is_query(&query) {
            return Err(Refusal::NotAQuery);
        }
        self.activity.record_progress(Instant::now());
        let _unanswered = self.activity.guard_query();
        reply.await.ok().flatten().ok_or(Refusal::Dropped)
    }

    async fn read_query(&self, request: Request<Incoming>) -> Result<Vec<u8>, Refusal> {
        let (head, body) = request.into_parts();
        // It is read even if it will be refused, since some clients take an early answer for a
        // broken stream.
        let body = if body.is_end_stream() {
            Vec::new()
        } else {
            let reading = timeout(
                self.worker.handshake_timeout(),
                read_body(body, &self.memory),
            );
            reading.await.map_err(|_| Refusal::Timeout)??
        };
        if head.uri.path() != DOH_PATH {
            return Err(Refusal::Path);
        }
        match head.method {
            Method::GET | Method::HEAD => query_in_uri(&head.uri),
            Method::POST if !is_dns_message(&head.headers) => Err(Refusal::MediaType),
            Method::POST if is_encoded(&head.headers) => Err(Refusal::ContentCoding),
            Method::POST => Ok(body),
            _ => Err(Refusal::Method),
        }
    }
}

/// Reads as much as a DNS message may have, but keeps only as much as a query may.
async fn read_body(mut body: Incoming, memory: &Arc<ConnectionMemory>) -> Result<Vec<u8>, Refusal> {
    let mut kept = Vec::new();
    let mut length = 0;
    let mut _charge = None;
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|_| Refusal::NotAQuery)?;
        let Some(data) = frame.data_ref() else {
            continue;
        };
        length += data.len();
        if length > MAX_MESSAGE {
            return Err(Refusal::TooLarge);
        }
        let room = MAX_QUERY - kept.len();
        kept.extend_from_slice(&data[..data.len().min(room)]);
        if !body.is_end_stream() {
            _charge = Some(memory.charge(kept.len()));
        }
    }
    if length > kept.len() {
        return Ok(malformed_query(&kept));
    }
    Ok(kept)
}

/// A client that just goes away broke no rule.
fn is_disconnect(error: &hyper::Error) -> bool {
    error.is_incomplete_message() || error.source().is_some_and(|it| it.is::<std::io::Error>())
}

fn query_in_uri(uri: &Uri) -> Result<Vec<u8>, Refusal> {
    let (_, text) = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes())
        .find(|(key, _)| key == "dns")
        .ok_or(Refusal::NotAQuery)?;
    URL_SAFE_NO_PAD
        .decode(text.trim_end_matches('='))
        .map_err(|_| Refusal::NotAQuery)
}

fn is_encoded(headers: &HeaderMap) -> bool {
    let mut codings = headers.get_all(CONTENT_ENCODING).iter();
    codings.any(|coding| !coding.is_empty() && !coding.as_bytes().eq_ignore_ascii_case(b"identity"))
}

fn dns_response(reply: Bytes) -> Response<Full<Bytes>> {
    // Another tenant's address gives another answer, so no shared cache may keep this one.
    let caching = format!("private, max-age={}", max_age(&reply));
    let mut response = Response::new(Full::from(reply));
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(DNS_MESSAGE));
    headers.insert(CACHE_CONTROL, caching.try_into().expect("plain ASCII"));
    response
}

fn error_response(refusal: Refusal) -> Response<Full<Bytes>> {
    let response = Response::builder();
    let response = match refusal {
        Refusal::Path => response.status(StatusCode::NOT_FOUND),
        Refusal::Method => response
            .status(StatusCode::METHOD_NOT_ALLOWED)
            .header(ALLOW, "GET, HEAD, POST"),
        // The header tells the two apart (RFC 9110 §15.5.16).
        Refusal::MediaType => response
            .status(StatusCode::UNSUPPORTED_MEDIA_TYPE)
            .header(ACCEPT, DNS_MESSAGE),
        Refusal::ContentCoding => response
            .status(StatusCode::UNSUPPORTED_MEDIA_TYPE)
            .header(ACCEPT_ENCODING, "identity"),
        Refusal::NotAQuery => response.status(StatusCode::BAD_REQUEST),
        Refusal::TooLarge => response.status(StatusCode::PAYLOAD_TOO_LARGE),
        Refusal::Timeout => response.status(StatusCode::REQUEST_TIMEOUT),
        Refusal::Dropped => response.status(StatusCode::FORBIDDEN),
    };
    response
        .body(Full::default())
        .expect("the headers are constants")
}

/// RFC 8484 §5.1: no longer than any record lives, nor than the SOA allows an empty answer to.
/// Cache hits carry TTLs that are aged already, so there is no `Age` header.
fn max_age(reply: &[u8]) -> u32 {
    let Ok(reply) = MessageRef::parse(reply) else {
        return 0;
    };
    if !rcode::is_answer(reply.rcode()) || reply.flags() & flag::TC != 0 {
        return 0;
    }
    let mut shortest = LONGEST_MAX_AGE;
    let mut has_soa = false;
    for (section, record) in reply.records_by_section() {
        if section == Section::Answer {
            shortest = shortest.min(reply.ttl(&record));
        } else if section == Section::Authority
            && let Some(ttl) = reply.negative_ttl(&record)
        {
            shortest = shortest.min(ttl);
            has_soa = true;
        }
    }
    // RFC 2308 §5.
    let is_negative = reply.rcode() == rcode::NXDOMAIN || reply.counts()[0] == 0;
    if is_negative && !has_soa { 0 } else { shortest }
}

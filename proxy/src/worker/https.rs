//! DoH to a backend (RFC 8484), over HTTP/2.
//!
//! To the engine this is a stream like any other. Each frame that it writes becomes a POST, and
//! each response becomes a frame. So connections are shared and queries retried as over TCP.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::ensure;
use bytes::Bytes;
use futures_util::stream::{FuturesUnordered, Stream};
use h2::client::SendRequest;
use hyper::Uri;
use namegate_core::engine::ConnectionId;
use namegate_core::wire::{
    HEADER, MAX_MESSAGE, flag, frames, get_u16, rcode, set_u16, write_frame,
};
use tokio::time::timeout;

use super::Worker;
use super::socket::SocketStream;
use crate::client::{check_doh_response, doh_request};

const MAX_HEAD_BYTES: u32 = 16 << 10;
const CONNECTION_WINDOW: u32 = 1 << 20;
/// No pool waits longer, so a stream that is still open then only takes up a place.
const STREAM_LIFE: Duration = Duration::from_secs(60);
/// How long the replies that are owed may take, once the backend takes no more requests.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(250);

/// Runs until the connection ends, which is always an error.
pub(super) async fn exchange(
    worker: &Worker,
    id: ConnectionId,
    stream: &mut impl SocketStream,
    url: &str,
) -> io::Result<()> {
    let url: Uri = url.parse().map_err(io::Error::other)?;
    let handshake = h2::client::Builder::new()
        .enable_push(false)
        .max_header_list_size(MAX_HEAD_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW)
        // Until the backend has said how many it takes.
        .initial_max_send_streams(1)
        .handshake::<_, Bytes>(stream);
    let (sender, mut connection) = handshake.await.map_err(io::Error::other)?;
    worker.engine.borrow_mut().on_connected(id);

    let mut requests = FuturesUnordered::new();
    let mut has_ended = false;
    let error = poll_fn(|context| {
        let mut engine = worker.engine.borrow_mut();
        let output = engine.output(id);
        for query in frames(output) {
            requests.push(ask(sender.clone(), &url, query.to_vec()));
        }
        let count = output.len();
        engine.consume_output(id, count);
        drop(engine);

        if let Some(error) = take_replies(worker, id, &mut requests, context) {
            return Poll::Ready(io::Error::other(error));
        }
        Pin::new(&mut connection).poll(context).map(|result| {
            has_ended = true;
            result.map_or_else(io::Error::other, |()| io::ErrorKind::UnexpectedEof.into())
        })
    })
    .await;

    // Servers send GOAWAY after so many requests, and still answer those before it.
    let last_replies = poll_fn(|context| {
        has_ended = has_ended || Pin::new(&mut connection).poll(context).is_ready();
        take_replies(worker, id, &mut requests, context);
        if requests.is_empty() {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    });
    let _ = timeout(CLOSE_TIMEOUT, last_replies).await;
    Err(error)
}

/// Gives the engine the replies that have come. Gives an error if the connection is to end.
fn take_replies(
    worker: &Worker,
    id: ConnectionId,
    requests: &mut FuturesUnordered<impl Future<Output = Result<Vec<u8>, h2::Error>>>,
    context: &mut Context<'_>,
) -> Option<h2::Error> {
    let mut replies = Vec::new();
    let mut failure = None;
    while let Poll::Ready(Some(result)) = Pin::new(&mut *requests).poll_next(context) {
        match result {
            Ok(reply) => write_frame(&mut replies, &reply),
            Err(error) => failure = Some(error),
        }
    }
    if !replies.is_empty() {
        worker.feed(|engine, now| engine.on_data(id, &replies, now));
    }
    failure
}

/// Fails only if the connection does. If just this request fails, it gets SERVFAIL, so that another
/// backend is tried and the other queries go on.
async fn ask(
    sender: SendRequest<Bytes>,
    url: &Uri,
    mut query: Vec<u8>,
) -> Result<Vec<u8>, h2::Error> {
    // The stream says which query a reply is to (RFC 8484 §4.1).
    let id = get_u16(&query, 0);
    set_u16(&mut query, 0, 0);
    let result = timeout(STREAM_LIFE, post(sender, url, query)).await;
    let mut reply = match result.unwrap_or_else(|elapsed| Err(elapsed.into())) {
        Ok(reply) => reply,
        Err(error) => match error.downcast::<h2::Error>() {
            Ok(error) if ends_connection(&error) => return Err(error),
            Ok(reset) => servfail(&reset.into()),
            Err(other) => servfail(&other),
        },
    };
    set_u16(&mut reply, 0, id);
    Ok(reply)
}

async fn post(sender: SendRequest<Bytes>, url: &Uri, query: Vec<u8>) -> anyhow::Result<Vec<u8>> {
    let mut sender = sender.ready().await?;
    let (response, mut body) = sender.send_request(doh_request(url, &query), false)?;
    body.send_data(query.into(), true)?;
    let response = response.await?;
    check_doh_response(&response)?;
    let mut body = response.into_body();
    let mut reply = Vec::new();
    while let Some(data) = body.data().await {
        let data = data?;
        ensure!(reply.len() + data.len() <= MAX_MESSAGE, "it is too long");
        reply.extend_from_slice(&data);
        body.flow_control().release_capacity(data.len())?;
    }
    ensure!(reply.len() >= HEADER, "it is too short");
    Ok(reply)
}

/// A refused stream was never looked at, so its query may go again, on another connection.
fn ends_connection(error: &h2::Error) -> bool {
    !error.is_reset() || error.reason() == Some(h2::Reason::REFUSED_STREAM)
}

fn servfail(error: &anyhow::Error) -> Vec<u8> {
    tracing::debug!(%error, "a DoH backend gave no DNS reply");
    let mut reply = vec![0; HEADER];
    set_u16(&mut reply, 2, flag::QR | flag::RA | rcode::SERVFAIL);
    reply
}

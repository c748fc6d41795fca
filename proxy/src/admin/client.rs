//! The commands' side of the admin socket.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Context;
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::header::HeaderValue;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;

use crate::api::CHANGE_REASON;
use crate::error::FixableError;

/// How long to keep trying while one process hands over to the next.
const TAKEOVER_LIMIT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct AdminClient {
    socket: PathBuf,
    reason: Option<HeaderValue>,
}

/// `path?key=value`, leaving out the keys that have no value.
pub fn with_query(path: &str, parameters: &[(&str, Option<String>)]) -> String {
    let given = parameters
        .iter()
        .filter_map(|(key, value)| Some((key, value.as_ref()?)));
    format!(
        "{path}?{}",
        form_urlencoded::Serializer::new(String::new())
            .extend_pairs(given)
            .finish()
    )
}

impl AdminClient {
    pub fn new(socket: &Path) -> Self {
        Self {
            socket: socket.into(),
            reason: None,
        }
    }

    /// Sends `reason` with every request.
    #[must_use]
    pub fn with_reason(self, reason: Option<&str>) -> Self {
        // A header is one line.
        let one_line = reason.map(|text| text.replace(char::is_control, " "));
        Self {
            reason: one_line.and_then(|text| HeaderValue::from_bytes(text.trim().as_bytes()).ok()),
            ..self
        }
    }

    pub async fn call(
        &self,
        method: Method,
        path: &str,
        body: Bytes,
    ) -> anyhow::Result<(StatusCode, Bytes)> {
        let response = self.open(method, path, body).await?;
        Ok((response.status(), response.collect().await?.to_bytes()))
    }

    /// Gives the response before its body has come.
    pub async fn open(
        &self,
        method: Method,
        path: &str,
        body: Bytes,
    ) -> anyhow::Result<Response<Incoming>> {
        let started = Instant::now();
        loop {
            let mut request = Request::builder().method(&method).uri(path);
            if let Some(reason) = &self.reason {
                request = request.header(CHANGE_REASON, reason);
            }
            let response = self.send(request, body.clone()).await?;
            if !response.headers().contains_key(hyper::header::RETRY_AFTER)
                || started.elapsed() > TAKEOVER_LIMIT
            {
                return Ok(response);
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    pub async fn send(
        &self,
        request: hyper::http::request::Builder,
        body: Bytes,
    ) -> anyhow::Result<Response<Incoming>> {
        let stream = crate::sockets::connect_unix(&self.socket).map_err(|error| {
            let fix = match error.kind() {
                std::io::ErrorKind::PermissionDenied => "run this as the proxy's own user",
                _ => "start the proxy with `namegate run`, or name its settings with --config",
            };
            let socket = self.socket.display();
            FixableError::new(
                format!("the proxy cannot be reached at {socket}: {error}"),
                fix,
            )
        })?;
        stream.set_nonblocking(true)?;
        let (mut sender, driver) =
            hyper::client::conn::http1::handshake(TokioIo::new(UnixStream::from_std(stream)?))
                .await?;
        tokio::spawn(driver);
        let response = sender
            .send_request(request.header("host", "namegate").body(Full::new(body))?)
            .await;
        response
            .context("the proxy went away before it answered; `namegate status` shows what serves")
    }
}

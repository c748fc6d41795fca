//! The reading half of the OCI distribution protocol: references, logins and redirects.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Incoming;
use hyper::header::{ACCEPT, AUTHORIZATION, HOST, LOCATION, USER_AGENT, WWW_AUTHENTICATE};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use namegate_core::diagnostic::printable;
use namegate_core::digest::Digest;
use rustls::pki_types::ServerName;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use url::{Host, Position, Url};

use crate::error::FixableError;

const MEDIA_TYPES: &str = "application/vnd.oci.image.manifest.v1+json, \
                           application/vnd.docker.distribution.manifest.v2+json, */*";
const MAX_REDIRECTS: usize = 5;
const MAX_TOKEN_BYTES: usize = 64 << 10;
/// For one manifest or blob, with its login and redirects.
const TIME_LIMIT: Duration = Duration::from_secs(120);
const USER: &str = "NAMEGATE_REGISTRY_USER";
const PASSWORD: &str = "NAMEGATE_REGISTRY_PASSWORD";

/// `[oci://]HOST/REPOSITORY[:TAG][@sha256:HEX]`. A registry on loopback is asked over plain HTTP,
/// unless the reference starts with `https://`.
#[derive(Clone)]
pub struct Reference {
    /// As it was written, without the digest.
    text: String,
    origin: Url,
    pub repository: String,
    pub tag: String,
    pub digest: Option<Digest>,
}

impl FromStr for Reference {
    type Err = &'static str;

    fn from_str(whole: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "write it like registry.example/team/policy@sha256:HEX";
        let (text, digest) = match whole.split_once('@') {
            Some((text, digest)) => (text, Some(digest.parse().map_err(|_| FORM)?)),
            None => (whole, None),
        };
        let (scheme, rest) = text.split_once("://").unwrap_or(("oci", text));
        let (host, rest) = rest.split_once('/').ok_or(FORM)?;
        let (repository, tag) = rest.split_once(':').unwrap_or((rest, "latest"));
        let is_word = |word: &str| {
            let is_allowed = |it: char| it.is_ascii_alphanumeric() || "._-".contains(it);
            !word.is_empty() && !word.starts_with('.') && word.chars().all(is_allowed)
        };
        // Elsewhere, a first part like `team` stands for a default registry. Here there is none.
        let is_host = host == "localhost" || host.contains(['.', ':']);
        let is_sound = is_host && is_word(tag) && repository.split('/').all(is_word);
        if !is_sound || !["oci", "https"].contains(&scheme) {
            return Err(FORM);
        }
        let mut origin = Url::parse(&format!("https://{host}")).map_err(|_| FORM)?;
        if scheme == "oci" && is_loopback(&origin) {
            origin = Url::parse(&format!("http://{host}")).map_err(|_| FORM)?;
        }
        Ok(Self {
            text: text.into(),
            origin,
            repository: repository.into(),
            tag: tag.into(),
            digest,
        })
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

pub struct Registry<'a> {
    reference: &'a Reference,
    /// Set once the registry has asked for one.
    authorization: Option<String>,
}

impl<'a> Registry<'a> {
    pub fn new(reference: &'a Reference) -> Self {
        Self {
            reference,
            authorization: None,
        }
    }

    /// `kind` is `manifests` or `blobs`. Fails if there are more than `limit` bytes.
    pub async fn get(&mut self, kind: &str, name: &str, limit: usize) -> anyhow::Result<Vec<u8>> {
        let reference = self.reference;
        let path = format!("/v2/{}/{kind}/{name}", reference.repository);
        let url = reference.origin.join(&path)?;
        let exchange = async {
            let (mut response, from) = self.follow(&url, self.authorization.as_deref()).await?;
            // A challenge says where the password goes, so only the registry's own is answered.
            if response.status() == StatusCode::UNAUTHORIZED && from.origin() == url.origin() {
                self.authorization = self.log_in(&response).await?;
                (response, _) = self.follow(&url, self.authorization.as_deref()).await?;
            }
            read(response, limit).await
        };
        let result = tokio::time::timeout(TIME_LIMIT, exchange).await;
        result
            .unwrap_or_else(|_| Err(anyhow!("it took over {} s", TIME_LIMIT.as_secs())))
            .with_context(|| format!("{url} cannot be fetched"))
    }

    /// Answers the challenge in `refusal`, as the user in the environment or else as nobody.
    async fn log_in(&self, refusal: &Response<Incoming>) -> anyhow::Result<Option<String>> {
        let basic = std::env::var(USER).ok().map(|user| {
            let password = std::env::var(PASSWORD).unwrap_or_default();
            let pair = BASE64_STANDARD.encode(format!("{user}:{password}"));
            format!("Basic {pair}")
        });
        let challenge = refusal.headers().get(WWW_AUTHENTICATE);
        let challenge = challenge.and_then(|it| it.to_str().ok()).unwrap_or("");
        if !challenge.to_lowercase().starts_with("bearer ") {
            return Ok(basic);
        }
        let parameter = |key| {
            let (_, rest) = challenge.split_once(&format!("{key}=\""))?;
            rest.split('"').next()
        };
        let mut url = Url::parse(parameter("realm").unwrap_or_default())
            .context("the registry names no place to log in")?;
        let scope = format!("repository:{}:pull", self.reference.repository);
        url.query_pairs_mut()
            .extend_pairs(parameter("service").map(|service| ("service", service)))
            .append_pair("scope", &scope);
        let (response, _) = self.follow(&url, basic.as_deref()).await?;
        let body = read(response, MAX_TOKEN_BYTES).await?;
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        let token = body["token"].as_str().or(body["access_token"].as_str());
        let token = token.context("the login gave no token")?;
        Ok(Some(format!("Bearer {token}")))
    }

    /// Follows redirects, and gives where they ended too. Only the server of `first` is shown `authorization`.
    async fn follow(
        &self,
        first: &Url,
        authorization: Option<&str>,
    ) -> anyhow::Result<(Response<Incoming>, Url)> {
        let mut url = first.clone();
        for _ in 0..=MAX_REDIRECTS {
            let is_local = self.reference.origin.scheme() == "http" && is_loopback(&url);
            ensure!(
                url.scheme() == "https" || (url.scheme() == "http" && is_local),
                "it leads to {url}, which is not HTTPS"
            );
            let shown = authorization.filter(|_| url.origin() == first.origin());
            let response = send(&url, shown).await?;
            match response.headers().get(LOCATION) {
                Some(next) if response.status().is_redirection() => {
                    url = url.join(next.to_str()?)?;
                }
                _ => return Ok((response, url)),
            }
        }
        bail!("it is redirected over {MAX_REDIRECTS} times")
    }
}

fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}

async fn send(url: &Url, authorization: Option<&str>) -> anyhow::Result<Response<Incoming>> {
    let mut request = Request::get(&url[Position::BeforePath..Position::AfterQuery])
        .header(HOST, &url[Position::BeforeHost..Position::AfterPort])
        .header(USER_AGENT, concat!("namegate/", env!("CARGO_PKG_VERSION")))
        .header(ACCEPT, MEDIA_TYPES);
    if let Some(authorization) = authorization {
        request = request.header(AUTHORIZATION, authorization);
    }
    let request = request.body(Empty::new())?;
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let port = url.port_or_known_default().unwrap_or_default();
    let stream = TcpStream::connect((host, port)).await?;
    if url.scheme() == "http" {
        return send_over(stream, request).await;
    }
    let tls = TlsConnector::from(Arc::new(crate::tls::trusting(None)?));
    let name = ServerName::try_from(host.to_owned())?;
    send_over(tls.connect(name, stream).await?, request).await
}

async fn send_over(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Request<Empty<Bytes>>,
) -> anyhow::Result<Response<Incoming>> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    Ok(sender.send_request(request).await?)
}

async fn read(response: Response<Incoming>, limit: usize) -> anyhow::Result<Vec<u8>> {
    let fix = match response.status() {
        StatusCode::OK => {
            let body = Limited::new(response.into_body(), limit).collect().await;
            let body = body.map_err(|error| anyhow!(printable(&error.to_string())))?;
            return Ok(body.to_bytes().into());
        }
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
            format!("set {USER} and {PASSWORD} to a login that may read the repository")
        }
        StatusCode::NOT_FOUND => "check the repository, and give its manifest's digest".into(),
        _ => "try again later".into(),
    };
    Err(FixableError::new(format!("the registry says {}", response.status()), fix).into())
}

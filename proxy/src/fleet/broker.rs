//! A fleet's two key-value buckets on NATS JetStream.
//!
//! | bucket | key | value | written by |
//! |---|---|---|---|
//! | `namegate-FLEET-rules` | `head`, `chunk.SHA256` | the signed head, and chunks | publishers |
//! | `namegate-FLEET-acks` | a node's name | its report | that node |
//!
//! Nothing here uses a JetStream consumer: a node then needs no right to make one, and no watch can
//! fall silent when the broker loses its store.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context as _, anyhow, bail};
use async_nats::connection::State;
use async_nats::jetstream::context::PublishErrorKind;
use async_nats::jetstream::message::PublishMessage;
use async_nats::jetstream::response::Response;
use async_nats::jetstream::stream::{
    self, DirectGetErrorKind, DiscardPolicy, LastRawMessageErrorKind, Stream,
};
use async_nats::jetstream::{self, ErrorCode};
use async_nats::{Client, ConnectOptions, Event, ServerAddr, ServerError, Subscriber};
use bytes::Bytes;
use namegate_core::diagnostic::printable;
use namegate_core::digest::Digest;
use namegate_core::document;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::json;

use crate::error::FixableError;
use crate::fs::read_limited;
use crate::settings;

/// How many requests one task has under way.
pub const CONCURRENCY: usize = 16;
pub const HEAD: &str = "head";
const CHUNK: &str = "chunk.";
const REQUEST_LIMIT: Duration = Duration::from_secs(5);
const PUBLISHER_PATIENCE: Duration = Duration::from_secs(20);
const MAX_CREDENTIALS_BYTES: usize = 64 << 10;
pub const MAX_ACK_BYTES: i32 = 256 << 10;
const MAX_KEYS: usize = 1_000_000;

pub struct Broker {
    client: Client,
    /// A message to this subject asks every node for its report.
    roll_call: String,
    pub(super) rules: Bucket,
    pub(super) acks: Bucket,
}

pub struct Bucket {
    client: Client,
    jetstream: jetstream::Context,
    stream: Stream<()>,
    name: String,
    role: Role,
    refusal: Refusal,
}

/// What the broker said when a publisher lacked a right. The request itself only times out.
type Refusal = Arc<OnceLock<String>>;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// It reads from any replica, and its own loops try again.
    Node,
    /// It reads from the leader, and waits out an election.
    Publisher,
}

pub struct Entry {
    pub value: Bytes,
    pub revision: u64,
    pub written_at: SystemTime,
}

/// The keys of a bucket. Both times are by the broker's clock.
pub struct Listing {
    pub keys: Vec<String>,
    pub created_at: SystemTime,
    pub now: SystemTime,
}

pub fn chunk_key(name: &Digest) -> String {
    format!("{CHUNK}{}", name.hex())
}

pub fn chunk_name(key: &str) -> Option<Digest> {
    key.strip_prefix(CHUNK)?.parse().ok()
}

/// The key in a subject of either bucket.
pub fn key_of(subject: &str) -> &str {
    subject.splitn(3, '.').nth(2).unwrap_or_default()
}

/// Spread out, so that a broker which comes back is not met by all nodes at once.
pub fn retry_delay() -> Duration {
    Duration::from_millis(fastrand::u64(250..1000))
}

impl Broker {
    pub async fn for_publisher(fleet: &settings::Fleet) -> anyhow::Result<Self> {
        let refusal = Refusal::default();
        let noted = refusal.clone();
        let options = ConnectOptions::new()
            .name("namegate publisher")
            .event_callback(move |event| {
                if let Event::ServerError(ServerError::Other(text)) = event
                    && text.to_lowercase().contains("permissions violation")
                {
                    let _ = noted.set(text);
                }
                std::future::ready(())
            });
        let mut broker = Self::connect(fleet, options, Role::Publisher).await?;
        broker.rules.refusal = refusal.clone();
        broker.acks.refusal = refusal;
        Ok(broker)
    }

    /// Once it has succeeded, the client connects again by itself whenever it must.
    pub(super) async fn connect(
        fleet: &settings::Fleet,
        options: ConnectOptions,
        role: Role,
    ) -> anyhow::Result<Self> {
        let options = with_identity(options, fleet)?
            .request_timeout(Some(REQUEST_LIMIT))
            .ping_interval(REQUEST_LIMIT)
            .reconnect_delay_callback(|attempts| match attempts {
                0 | 1 => Duration::ZERO,
                _ => retry_delay(),
            });
        let client = options.connect(&fleet.servers).await.map_err(|error| {
            let address = |it: &ServerAddr| format!("{}:{}", it.host(), it.port());
            let servers: Vec<String> = fleet.servers.iter().map(address).collect();
            let cause = format!("no broker takes a connection at {}", servers.join(", "));
            FixableError::new(
                printable(&format!("{cause}: {error}")),
                "check that it runs, and `servers`, `tls` and `credentials` under [fleet]",
            )
        })?;
        let bucket = |kind| Bucket::new(&client, format!("namegate-{}-{kind}", fleet.name), role);
        Ok(Self {
            rules: bucket("rules").await?,
            acks: bucket("acks").await?,
            roll_call: format!("namegate.{}.report", fleet.name),
            client,
        })
    }

    /// Makes the buckets that are absent. Gives all their names.
    pub async fn create_buckets(&self, replicas: Option<usize>) -> anyhow::Result<[&str; 2]> {
        self.acks.create(replicas, MAX_ACK_BYTES).await?;
        self.rules.create(replicas, -1).await?;
        // A node that has stayed connected would not see new buckets until its next heartbeat.
        let subject = self.roll_call.clone();
        self.client.publish(subject, Bytes::new()).await?;
        self.client.flush().await?;
        Ok([&self.rules.name, &self.acks.name])
    }

    pub(super) async fn roll_calls(&self) -> anyhow::Result<Subscriber> {
        Ok(self.client.subscribe(self.roll_call.clone()).await?)
    }

    /// Drops a node from the roster. Gives whether it was there.
    pub async fn forget(&self, node: &str) -> anyhow::Result<bool> {
        let is_known = self.acks.list().await?.keys.iter().any(|key| key == node);
        if is_known {
            self.acks.remove(node, None).await?;
        }
        Ok(is_known)
    }

    /// The bytes that were received, and those that were sent.
    pub(super) fn bytes_moved(&self) -> [u64; 2] {
        let counts = self.client.statistics();
        [
            counts.in_bytes.load(Relaxed),
            counts.out_bytes.load(Relaxed),
        ]
    }
}

fn with_identity(
    mut options: ConnectOptions,
    fleet: &settings::Fleet,
) -> anyhow::Result<ConnectOptions> {
    if let Some(tls) = &fleet.tls {
        options = options.require_tls(true);
        if let Some(ca) = &tls.ca {
            options = options.add_root_certificates(ca.clone());
        }
        if let Some((certificate, key)) = tls.certificate.clone().zip(tls.key.clone()) {
            options = options.add_client_certificate(certificate, key);
        }
    }
    let mut servers = fleet.servers.iter();
    if let Some((user, password)) = servers.find_map(|it| it.username().zip(it.password())) {
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        options = options.user_and_password(decode(user), decode(password));
    }
    let Some(path) = &fleet.credentials else {
        return Ok(options);
    };
    let unusable = |cause: &dyn std::fmt::Display| {
        FixableError::new(
            format!(
                "the credentials in {} are unusable: {cause}",
                path.display()
            ),
            "name a NATS .creds file, or a file with a user's NKey seed",
        )
    };
    let bytes = read_limited(path, MAX_CREDENTIALS_BYTES).map_err(|error| unusable(&error))?;
    let text = document::decode("", &bytes).map_err(|error| unusable(&error.cause))?;
    if text.trim().starts_with("SU") {
        return Ok(options.nkey(text.trim().into()));
    }
    Ok(options
        .credentials(&text)
        .map_err(|error| unusable(&error))?)
}

impl Bucket {
    async fn new(client: &Client, name: String, role: Role) -> anyhow::Result<Self> {
        let mut jetstream = jetstream::new(client.clone());
        jetstream.set_timeout(REQUEST_LIMIT);
        Ok(Self {
            client: client.clone(),
            stream: jetstream.get_stream_no_info(format!("KV_{name}")).await?,
            jetstream,
            name,
            role,
            refusal: Refusal::default(),
        })
    }

    fn subject(&self, key: &str) -> String {
        format!("$KV.{}.{key}", self.name)
    }

    /// Repeats a request that fails, unless its error has a fix, and so will not pass by itself.
    async fn patiently<T>(
        &self,
        request: impl AsyncFn() -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let give_up_at = Instant::now() + PUBLISHER_PATIENCE;
        loop {
            // The client would queue it, and send all that it has queued once the broker is back.
            let result = match self.client.connection_state() {
                State::Connected => request().await,
                _ => Err(anyhow!("there is no connection")),
            };
            if let (Err(_), Some(refusal)) = (&result, self.refusal.get()) {
                bail!(FixableError::new(
                    printable(&format!("the broker refuses this user: {refusal}")),
                    "check `name` under [fleet], and that `tls` or `credentials` are a publisher's",
                ));
            }
            match result {
                Ok(result) => return Ok(result),
                Err(error) if error.is::<FixableError>() => return Err(error),
                Err(error) if self.role == Role::Node || Instant::now() >= give_up_at => {
                    bail!(FixableError::new(
                        printable(&format!("the broker fails on {}: {error}", self.name)),
                        "check that it runs and has a leader, that `namegate fleet init` has been \
                         run, and that this user has the rights",
                    ));
                }
                Err(_) => tokio::time::sleep(Duration::from_millis(250)).await,
            }
        }
    }

    /// As NATS makes a bucket, but without roll-ups: by one of those, a node that may write its own
    /// key could erase all the others.
    async fn create(&self, replicas: Option<usize>, max_value_bytes: i32) -> anyhow::Result<()> {
        let config = stream::Config {
            name: format!("KV_{}", self.name),
            subjects: vec![self.subject(">")],
            max_messages_per_subject: 1,
            max_message_size: max_value_bytes,
            num_replicas: replicas.unwrap_or(1),
            discard: DiscardPolicy::New,
            deny_delete: true,
            allow_direct: true,
            ..stream::Config::default()
        };
        self.patiently(async || {
            let stream = self.jetstream.get_or_create_stream(config.clone()).await?;
            let mut present = stream.cached_info().config.clone();
            if let Some(replicas) = replicas.filter(|it| *it != present.num_replicas) {
                present.num_replicas = replicas;
                self.jetstream.update_stream(present).await?;
            }
            Ok(())
        })
        .await
    }

    pub async fn list(&self) -> anyhow::Result<Listing> {
        #[derive(Deserialize)]
        struct Info {
            created: String,
            ts: String,
            #[serde(default)]
            total: usize,
            state: Contents,
        }
        #[derive(Deserialize)]
        struct Contents {
            #[serde(default)]
            subjects: BTreeMap<String, u64>,
        }
        let mut keys = Vec::new();
        loop {
            let request = json!({ "subjects_filter": ">", "offset": keys.len() });
            let ask = async || {
                let subject = format!("STREAM.INFO.KV_{}", self.name);
                match self.jetstream.request(subject, &request).await? {
                    Response::Ok::<Info>(info) => Ok(info),
                    Response::Err { error } if error.kind() == ErrorCode::STREAM_NOT_FOUND => {
                        bail!(FixableError::new(
                            format!("the broker has no bucket {}", self.name),
                            "check `name` under [fleet], and run `namegate fleet init`",
                        ))
                    }
                    Response::Err { error } => Err(error.into()),
                }
            };
            let info = self.patiently(ask).await?;
            if info.total > MAX_KEYS {
                bail!(FixableError::new(
                    format!("the bucket {} has over {MAX_KEYS} keys", self.name),
                    "see what writes to it; then delete it, and run `namegate fleet init`",
                ));
            }
            let page = info.state.subjects;
            keys.extend(page.keys().map(|subject| key_of(subject).to_owned()));
            if page.is_empty() || keys.len() >= info.total {
                return Ok(Listing {
                    keys,
                    created_at: humantime::parse_rfc3339(&info.created)?,
                    now: humantime::parse_rfc3339(&info.ts)?,
                });
            }
        }
    }

    /// From the leader, so it is never behind.
    pub async fn get_latest(&self, key: &str) -> anyhow::Result<Option<Entry>> {
        let subject = self.subject(key);
        self.patiently(
            async || match self.stream.get_last_raw_message_by_subject(&subject).await {
                Ok(message) => Ok(Some(Entry {
                    value: message.payload,
                    revision: message.sequence,
                    written_at: message.time.into(),
                })),
                Err(error) if error.kind() == LastRawMessageErrorKind::NoMessageFound => Ok(None),
                Err(error) => Err(error.into()),
            },
        )
        .await
    }

    /// What a node gets may be behind.
    pub async fn get(&self, key: &str) -> anyhow::Result<Option<Bytes>> {
        if self.role == Role::Publisher {
            return Ok(self.get_latest(key).await?.map(|entry| entry.value));
        }
        self.patiently(async || {
            match self
                .stream
                .direct_get_last_for_subject(self.subject(key))
                .await
            {
                Ok(message) => Ok(Some(message.payload)),
                Err(error) if error.kind() == DirectGetErrorKind::NotFound => Ok(None),
                Err(error) => Err(error.into()),
            }
        })
        .await
    }

    /// Gives the new revision.
    pub async fn put(&self, key: &str, value: Bytes) -> anyhow::Result<u64> {
        self.patiently(async || {
            let sent = self.jetstream.publish(self.subject(key), value.clone());
            Ok(sent.await?.await?.sequence)
        })
        .await
    }

    /// Compare-and-swap. Gives the new revision, or nothing if `revision` is no longer the key's.
    pub async fn replace(
        &self,
        key: &str,
        value: Bytes,
        revision: u64,
    ) -> anyhow::Result<Option<u64>> {
        let may_be_written = std::cell::Cell::new(false);
        let write = async || {
            let message = PublishMessage::build()
                .payload(value.clone())
                .expected_last_subject_sequence(revision);
            let sent = self.jetstream.send_publish(self.subject(key), message);
            match sent.await?.await {
                Ok(ack) => Ok(Some(ack.sequence)),
                Err(error) if error.kind() == PublishErrorKind::WrongLastSequence => Ok(None),
                Err(error) => {
                    may_be_written.set(true);
                    Err(error.into())
                }
            }
        };
        let result = self.patiently(write).await;
        match result.context("it is not known whether the head was written")? {
            None if may_be_written.get() => match self.get_latest(key).await? {
                Some(entry) if entry.value == value => Ok(Some(entry.revision)),
                // Writing again could undo what came after it.
                _ => bail!(FixableError::new(
                    "another publisher has moved the head, before this one or after it",
                    "see `namegate fleet history`, and publish again if need be",
                )),
            },
            written => Ok(written),
        }
    }

    /// With a revision, it leaves the key if that was written then or later.
    pub async fn remove(&self, key: &str, before: Option<u64>) -> anyhow::Result<()> {
        self.patiently(async || {
            let purge = self.stream.purge().filter(self.subject(key));
            match before {
                None => purge.await?,
                Some(revision) => purge.sequence(revision).await?,
            };
            Ok(())
        })
        .await
    }

    /// Every attempt to write these keys from now on, whether or not the broker stores it.
    pub async fn subscribe(&self, keys: &str) -> anyhow::Result<Subscriber> {
        Ok(self.client.subscribe(self.subject(keys)).await?)
    }
}

//! The nodes that have reported, each with its last report.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use async_nats::Subscriber;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use namegate_core::diagnostic::Diagnostic;

use super::super::ack::{Ack, Heard};
use super::super::broker::{Broker, key_of};

/// Enough that the first reports of a large fleet do not age much while the last are read.
const CONCURRENCY: usize = 256;

pub struct Roster {
    reports: BTreeMap<String, Report>,
    /// When the broker made the bucket, in milliseconds since 1970.
    pub id: u64,
    /// How long nodes have had to report.
    pub bucket_age: Duration,
    /// The reports that are written from some time on.
    updates: Option<Subscriber>,
}

struct Report {
    ack: Ack,
    /// By the broker's clock, when it was read. The node's own clock plays no part.
    age_when_read: Duration,
    read_at: Instant,
}

impl Roster {
    pub async fn read(broker: &Broker) -> anyhow::Result<Self> {
        let listing = broker.acks.list().await?;
        let listed_at = Instant::now();
        let mut entries = stream::iter(listing.keys)
            .map(async |node| anyhow::Ok((broker.acks.get_latest(&node).await?, node)))
            .buffer_unordered(CONCURRENCY);
        let mut reports = BTreeMap::new();
        while let Some((entry, node)) = entries.try_next().await? {
            let Some(entry) = entry else { continue };
            let now = listing.now + listed_at.elapsed();
            let age = now.duration_since(entry.written_at).unwrap_or_default();
            reports.insert(node, Report::new(&entry.value, age));
        }
        let created_at = listing.created_at.duration_since(SystemTime::UNIX_EPOCH);
        Ok(Self {
            reports,
            id: created_at.unwrap_or_default().as_millis() as u64,
            bucket_age: (listing.now.duration_since(listing.created_at)).unwrap_or_default(),
            updates: None,
        })
    }

    /// A report that this misses is made up for by the node's next heartbeat.
    pub async fn listen(&mut self, broker: &Broker) -> anyhow::Result<()> {
        self.updates = Some(broker.acks.subscribe(">").await?);
        Ok(())
    }

    /// Nodes that have joined since the roster was read stay out of it.
    pub fn take_in_reports(&mut self) {
        let Some(updates) = &mut self.updates else {
            return;
        };
        while let Some(Some(message)) = updates.next().now_or_never() {
            if let Some(report) = self.reports.get_mut(key_of(&message.subject)) {
                *report = Report::new(&message.payload, Duration::ZERO);
            }
        }
    }

    pub fn len(&self) -> usize {
        self.reports.len()
    }

    pub fn nodes(&self) -> impl Iterator<Item = Heard<'_>> {
        self.reports.iter().map(|(node, report)| report.heard(node))
    }

    pub fn node(&self, name: &str) -> Option<Heard<'_>> {
        let (node, report) = self.reports.get_key_value(name)?;
        Some(report.heard(node))
    }
}

impl Report {
    /// One that is unreadable has no heartbeat, and so counts as silent.
    fn new(value: &[u8], age_when_read: Duration) -> Self {
        let ack = serde_json::from_slice(value).unwrap_or_else(|error| {
            let fix = "see what wrote it; `namegate fleet forget` drops it";
            let cause = format!("it is unreadable: {error}");
            Ack {
                errors: vec![Diagnostic::new("report", 0, cause, fix)],
                ..Ack::default()
            }
        });
        Self {
            ack,
            age_when_read,
            read_at: Instant::now(),
        }
    }

    fn heard<'a>(&'a self, node: &'a str) -> Heard<'a> {
        Heard {
            node,
            ack: &self.ack,
            age: self.age_when_read + self.read_at.elapsed(),
        }
    }
}

//! The nodes that have reported, each with its last report.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use async_nats::Subscriber;
use futures_util::{FutureExt, Stream, StreamExt, TryStreamExt, stream};
use namegate_core::diagnostic::Diagnostic;
use tokio::task::coop::unconstrained;

use super::super::ack::{Ack, Heard};
use super::super::broker::{Broker, MAX_ACK_BYTES, key_of};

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
        while let Some(message) = next_waiting(updates) {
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

/// Tokio would otherwise call the stream empty after 128 items, and leave the newest reports unread.
fn next_waiting<S: Stream + Unpin>(stream: &mut S) -> Option<S::Item> {
    unconstrained(stream.next()).now_or_never().flatten()
}

/// A subscription also gets the reports that the bucket refuses for their size.
fn parse(value: &[u8]) -> Result<Ack, String> {
    if value.len() > MAX_ACK_BYTES as usize {
        return Err("it is over 256 KiB".into());
    }
    serde_json::from_slice(value).map_err(|error| format!("it is unreadable: {error}"))
}

impl Report {
    /// One that is unreadable has no heartbeat, and so counts as silent.
    fn new(value: &[u8], age_when_read: Duration) -> Self {
        let ack = parse(value).unwrap_or_else(|cause| {
            let fix = "see what wrote it; `namegate fleet forget` drops it";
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

#[cfg(test)]
mod tests {
    use super::super::super::ack::NodeState;
    use super::*;

    #[test]
    fn all_the_reports_that_wait_are_taken_at_one_look() {
        let (sender, mut receiver) = tokio::sync::mpsc::channel(1000);
        for number in 0..1000 {
            sender.try_send(number).unwrap();
        }
        let mut updates = stream::poll_fn(move |context| receiver.poll_recv(context));
        let runtime = tokio::runtime::Builder::new_current_thread().build();
        let look = async { std::iter::from_fn(|| next_waiting(&mut updates)).count() };
        assert_eq!(runtime.unwrap().block_on(look), 1000);
    }

    #[test]
    fn an_oversized_report_counts_as_silence() {
        let state = |padding: usize| {
            let text = r#"{"heartbeat_seconds":60}"#.to_owned() + &" ".repeat(padding);
            let report = Report::new(text.as_bytes(), Duration::ZERO);
            report.heard("a").state(None)
        };
        assert_eq!(state(0), NodeState::Behind);
        assert_eq!(state(MAX_ACK_BYTES as usize), NodeState::Silent);
    }
}

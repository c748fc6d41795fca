//! Stores this node's reports, and notices another process that reports under its name.
//!
//! A node may not read reports, so it learns of the other's writes by compare-and-swap.

use std::time::{Duration, Instant};

use bytes::Bytes;

use super::super::broker::Bucket;

/// A takeover or a broker's restored store replaces a report too, but not so often in a row.
const MIN_OVERWRITES: u32 = 3;
/// In heartbeats: how long an overwrite is remembered.
const MEMORY: u32 = 4;

pub(super) struct ReportWriter {
    memory: Duration,
    /// Of the last report, if the broker is known to have stored it.
    revision: Option<u64>,
    overwrites: u32,
    overwritten_at: Instant,
}

impl ReportWriter {
    pub fn new(heartbeat: Duration) -> Self {
        Self {
            memory: heartbeat * MEMORY,
            revision: None,
            overwrites: 0,
            overwritten_at: Instant::now(),
        }
    }

    pub fn is_name_shared(&self) -> bool {
        self.overwrites >= MIN_OVERWRITES
    }

    pub async fn write(&mut self, acks: &Bucket, node: &str, report: Bytes) -> anyhow::Result<()> {
        if self.overwritten_at.elapsed() >= self.memory {
            self.overwrites = 0;
        }
        if let Some(last) = self.revision.take() {
            // After `forget`, or the loss of the bucket, the key is absent and has revision 0.
            for expected in [last, 0] {
                self.revision = acks.replace(node, report.clone(), expected).await?;
                if self.revision.is_some() {
                    return Ok(());
                }
            }
            self.overwrites = self.overwrites.saturating_add(1);
            self.overwritten_at = Instant::now();
            if self.overwrites == MIN_OVERWRITES {
                tracing::error!(
                    node,
                    fix = "give each its own `node` under [fleet]",
                    "another node of the fleet has this name"
                );
            }
        }
        self.revision = Some(acks.put(node, report).await?);
        Ok(())
    }
}

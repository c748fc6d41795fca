//! Logs of queries, as JSON lines and as dnstap.
//!
//! For each log, a worker encodes entries into its own `Buffer`, and hands them to a `Queue` that
//! all workers share. A `Writer` empties that. A slow disk or reader costs counted entries, never
//! queries.

mod buffer;
pub mod dnstap;
mod json;
mod queue;
mod writer;

use std::io;
use std::time::Duration;

use namegate_core::engine::Event;

use self::buffer::Buffer;
use self::queue::{Queue, Request};
use self::writer::Writer;
use crate::settings::{Dnstap, Settings};

/// How long the writers get to finish when the process ends.
const STOP_LIMIT: Duration = Duration::from_millis(300);

pub struct QueryLogs {
    json: Option<Writer>,
    dnstap: Option<(Writer, Dnstap)>,
}

impl QueryLogs {
    pub fn start(settings: &Settings) -> io::Result<Self> {
        let json = settings.query_log.clone().map(Writer::start).transpose()?;
        let dnstap = settings.dnstap.clone().map(Writer::start).transpose()?;
        let dnstap = dnstap.zip(settings.dnstap.clone());
        Ok(Self { json, dnstap })
    }

    /// Whether they also want queries of tenants that do not set `log`.
    pub fn wants_all_queries(&self) -> bool {
        (self.dnstap.as_ref()).is_some_and(|(_, settings)| !settings.only_logged)
    }

    pub fn json_queue(&self) -> Option<&Queue> {
        self.json.as_ref().map(|writer| &*writer.queue)
    }

    pub fn dnstap_queue(&self) -> Option<&Queue> {
        self.dnstap.as_ref().map(|(writer, _)| &*writer.queue)
    }

    pub fn for_worker(&self) -> WorkerLogs {
        let buffer = |writer: &Writer| Buffer::new(writer.queue.clone());
        WorkerLogs {
            json: self.json.as_ref().map(buffer),
            dnstap: (self.dnstap.as_ref()).map(|(writer, it)| (buffer(writer), it.clone())),
        }
    }

    /// Starts a new file wherever the old one has been moved away.
    pub fn reopen(&self) {
        for writer in self.writers() {
            writer.queue.request(Request::Reopen);
        }
    }

    /// Writes out what is queued, if the disk or the reader takes it promptly.
    pub async fn stop(&self) {
        for writer in self.writers() {
            writer.queue.request(Request::Stop);
        }
        let stopped = async {
            while !self.writers().all(Writer::has_stopped) {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        };
        let _ = tokio::time::timeout(STOP_LIMIT, stopped).await;
    }

    fn writers(&self) -> impl Iterator<Item = &Writer> {
        let dnstap = self.dnstap.iter().map(|(writer, _)| writer);
        self.json.iter().chain(dnstap)
    }
}

/// One worker's end of the logs.
pub struct WorkerLogs {
    json: Option<Buffer>,
    dnstap: Option<(Buffer, Dnstap)>,
}

impl WorkerLogs {
    pub fn observe(&self, event: &Event<'_>) {
        let is_logged = event.tenant().is_some_and(|tenant| tenant.config.log);
        if is_logged && let Some(buffer) = &self.json {
            buffer.add(event, json::encode);
        }
        if let Some((buffer, settings)) = &self.dnstap
            && (is_logged || dnstap::is_chosen(settings, event))
        {
            buffer.add(event, dnstap::encode);
        }
    }

    pub fn flush(&self) {
        let dnstap = self.dnstap.iter().map(|(buffer, _)| buffer);
        for buffer in self.json.iter().chain(dnstap) {
            buffer.flush();
        }
    }
}

//! Queries as lines of JSON, in a file.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::net::IpAddr;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use namegate_core::client::Transport;
use namegate_core::engine::Event;
use namegate_core::name;
use namegate_core::outcome::{Outcome, Reason};
use namegate_core::rules::ZoneOperation;
use namegate_core::wire::{rcode_text, type_text};
use serde::Serialize;

use super::writer::{Destination, Stream};
use crate::clock;
use crate::settings::QueryLog;

/// These fields are a released interface: add to them, but change none.
#[derive(Serialize)]
struct Line<'a> {
    time: String,
    tenant: Option<&'a str>,
    client: IpAddr,
    asked: IpAddr,
    transport: Transport,
    name: String,
    r#type: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    operation: Option<ZoneOperation>,
    rcode: Option<String>,
    outcome: Outcome,
    reason: Reason,
    rule: Option<String>,
    pool: Option<&'a str>,
    backend: Option<String>,
    micros: u64,
}

pub(super) fn encode(event: &Event<'_>, out: &mut Vec<u8>) {
    let line = Line {
        time: clock::timestamp(),
        tenant: event.tenant().map(|tenant| &*tenant.name),
        client: event.client.source.ip(),
        asked: event.client.destination.ip(),
        transport: event.client.transport,
        name: name::to_text(event.query.name()),
        r#type: type_text(event.query.qtype()),
        operation: ZoneOperation::of(&event.query),
        rcode: event.reply.map(|_| rcode_text(event.rcode)),
        outcome: event.reason.outcome(),
        reason: event.reason,
        rule: event.rule(),
        pool: event.pool().map(|pool| &*pool.name),
        backend: event.backend().map(|backend| backend.key.name()),
        micros: event.took.as_micros() as u64,
    };
    serde_json::to_writer(&mut *out, &line).expect("a line is plain JSON");
    out.push(b'\n');
}

impl Destination for QueryLog {
    const NAME: &str = "query-log";
    const QUEUE_BYTES: usize = 4 << 20;

    /// It appends, so the two processes of a takeover can share the file.
    fn open(&self) -> io::Result<Stream> {
        let mut options = OpenOptions::new();
        options.append(true).create(true).mode(0o640);
        let mut stream = Stream::of_file(&self.file, &options)?;
        // A full disk or a crash may have cut the last line short, which must not spoil the next.
        if last_byte(&self.file).is_some_and(|byte| byte != b'\n') {
            stream.out.write_all(b"\n")?;
        }
        Ok(stream)
    }
}

fn last_byte(path: &Path) -> Option<u8> {
    let metadata = path.metadata().ok().filter(|it| it.is_file())?;
    let at = metadata.len().checked_sub(1)?;
    let mut byte = [0];
    File::open(path).ok()?.read_exact_at(&mut byte, at).ok()?;
    Some(byte[0])
}

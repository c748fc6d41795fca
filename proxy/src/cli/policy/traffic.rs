//! Reads recorded queries: dnstap, or the JSON lines of `tail --json` and of the query log.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::{Duration, SystemTime};

use namegate_core::client::Transport;
use namegate_core::name::Name;
use namegate_core::pipeline;
use namegate_core::rules::ZoneOperation;
use namegate_core::wire::{Answer, MessageRef, build_query, class, flag};
use prost::Message as _;
use serde::Deserialize;

use crate::explain::parse_type;
use crate::telemetry::dnstap::{self, CLIENT_QUERY, CLIENT_RESPONSE};

/// Of one frame or line.
const MAX_ENTRY_BYTES: usize = 1 << 20;
/// How many queries wait for their replies, which other servers log out of order.
const MAX_WAITING: usize = 1024;
const MANAGES_A_ZONE: &str = "it is an UPDATE, a NOTIFY or a transfer, which no policy sees";

pub struct Recorded {
    pub tenant: Option<String>,
    pub client: Option<IpAddr>,
    pub transport: Transport,
    /// Since 1970.
    pub time: Option<Duration>,
    pub name: Name,
    pub qtype: u16,
    /// The query in wire form.
    pub message: Vec<u8>,
    /// What the client got. Only dnstap has it.
    pub reply: Option<Answer>,
}

/// The entries that could not be used.
#[derive(Default)]
pub struct Skipped {
    pub count: usize,
    /// Like `line 7: ...`.
    pub first: Option<String>,
}

pub struct Traffic {
    input: Box<dyn BufRead>,
    is_dnstap: bool,
    /// The number of the last line or frame.
    number: usize,
    has_ended: bool,
    /// Each with the client's port.
    waiting: VecDeque<(Recorded, u32)>,
    has_seen_query: bool,
    pub skipped: Skipped,
}

#[derive(Deserialize)]
struct JsonLine {
    #[serde(alias = "at")]
    time: Option<String>,
    tenant: Option<String>,
    client: Option<String>,
    transport: Option<Transport>,
    name: Name,
    #[serde(alias = "type")]
    qtype: String,
    operation: Option<ZoneOperation>,
}

impl Traffic {
    /// `-` is standard input.
    pub fn open(path: &Path) -> io::Result<Self> {
        let mut input: Box<dyn BufRead> = if path == Path::new("-") {
            Box::new(io::stdin().lock())
        } else {
            Box::new(BufReader::new(std::fs::File::open(path)?))
        };
        // Frame Streams begin with a control frame, whose length is 0.
        let is_dnstap = input.fill_buf()?.first() == Some(&0);
        Ok(Self {
            input,
            is_dnstap,
            number: 0,
            has_ended: false,
            waiting: VecDeque::new(),
            has_seen_query: false,
            skipped: Skipped::default(),
        })
    }

    pub fn next_query(&mut self) -> io::Result<Option<Recorded>> {
        while !self.has_ended && !self.is_first_ready() {
            self.number += 1;
            let result = if self.is_dnstap {
                self.read_frame()
            } else {
                self.read_line()
            };
            match result {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::InvalidData => self.skip(error),
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                    self.skip("the file ends in the middle of it");
                    self.has_ended = true;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(self.waiting.pop_front().map(|(query, _)| query))
    }

    pub fn skip(&mut self, why: impl std::fmt::Display) {
        let unit = if self.is_dnstap { "frame" } else { "line" };
        self.skipped.count += 1;
        (self.skipped.first).get_or_insert_with(|| format!("{unit} {}: {why}", self.number));
    }

    fn is_first_ready(&self) -> bool {
        self.waiting.front().is_some_and(|(first, _)| {
            !self.is_dnstap || first.reply.is_some() || self.waiting.len() > MAX_WAITING
        })
    }

    fn read_line(&mut self) -> io::Result<()> {
        let mut line = Vec::new();
        let mut limited = self.input.by_ref().take(MAX_ENTRY_BYTES as u64);
        self.has_ended = limited.read_until(b'\n', &mut line)? == 0;
        if line.len() == MAX_ENTRY_BYTES && !line.ends_with(b"\n") {
            self.input.skip_until(b'\n')?;
            return Err(invalid("it is over 1 MiB"));
        }
        let line = String::from_utf8_lossy(&line);
        let line = line.trim_start_matches('\u{feff}').trim();
        if !line.is_empty() {
            if !line.starts_with('{') {
                return Err(invalid("it is not a JSON object"));
            }
            let parsed: JsonLine = serde_json::from_str(line).map_err(invalid)?;
            self.waiting.push_back((parsed.into_query()?, 0));
        }
        Ok(())
    }

    fn read_frame(&mut self) -> io::Result<()> {
        if self.input.fill_buf()?.is_empty() {
            self.has_ended = true;
            return Ok(());
        }
        let mut length = self.read_length()?;
        let is_control = length == 0;
        if is_control {
            length = self.read_length()?;
        }
        if length > MAX_ENTRY_BYTES {
            self.has_ended = true;
            return Err(invalid("it is over 1 MiB, so nothing after it is read"));
        }
        let mut frame = vec![0; length];
        self.input.read_exact(&mut frame)?;
        if is_control {
            return Ok(());
        }
        self.add_dnstap(dnstap::Entry::decode(&frame[..]).map_err(invalid)?)
    }

    fn read_length(&mut self) -> io::Result<usize> {
        let mut bytes = [0; 4];
        self.input.read_exact(&mut bytes)?;
        Ok(u32::from_be_bytes(bytes) as usize)
    }

    fn add_dnstap(&mut self, entry: dnstap::Entry) -> io::Result<()> {
        let Some(logged) = entry.message else {
            return Ok(());
        };
        let bytes = match logged.kind {
            CLIENT_QUERY => logged.query.as_deref(),
            CLIENT_RESPONSE => logged.reply.as_deref(),
            _ => return Ok(()),
        };
        let message = MessageRef::parse(bytes.unwrap_or_default())
            .ok()
            .filter(|message| !message.question().is_empty())
            .ok_or_else(|| invalid("its DNS message is malformed"))?;
        let mut query = Recorded {
            tenant: entry.extra.and_then(|name| String::from_utf8(name).ok()),
            client: address_of(&logged.client_address),
            transport: dnstap::transport_of(logged.protocol),
            time: time_of(&logged),
            name: message.canonical_name(),
            qtype: message.qtype(),
            message: message.bytes.into(),
            reply: None,
        };
        self.has_seen_query |= logged.kind == CLIENT_QUERY;
        if ZoneOperation::of(&message).is_some() {
            // Its reply is not counted as well.
            let is_counted = logged.kind == CLIENT_RESPONSE && self.has_seen_query;
            if !is_counted {
                return Err(invalid(MANAGES_A_ZONE));
            }
        } else if logged.kind == CLIENT_QUERY {
            pipeline::validate(message.bytes)
                .map_err(|_| invalid("no policy would see that query"))?;
            self.waiting.push_back((query, logged.client_port));
        } else if self.has_seen_query {
            let is_its_query = |(asked, port): &&mut (Recorded, u32)| {
                *port == logged.client_port
                    && asked.client == query.client
                    && asked.message[..2] == query.message[..2]
                    && asked.name == query.name
            };
            if let Some((asked, _)) = self.waiting.iter_mut().rev().find(is_its_query) {
                asked.reply = Answer::read(&message);
            }
        } else {
            // Some servers log only replies.
            query.message = build_query(0, flag::RD, message.name(), query.qtype, message.qclass());
            query.reply = Answer::read(&message);
            self.waiting.push_back((query, logged.client_port));
        }
        Ok(())
    }
}

impl JsonLine {
    fn into_query(self) -> io::Result<Recorded> {
        if self.operation.is_some() {
            return Err(invalid(MANAGES_A_ZONE));
        }
        let qtype = parse_type(&self.qtype)
            .map_err(|error| invalid(format!("{:?} {}", self.qtype, error.cause)))?;
        let parse_client = |text: &str| {
            let with_port = text.parse().map(|it: SocketAddr| it.ip());
            let address = with_port.or_else(|_| text.parse());
            address.map_err(|_| invalid(format!("{text:?} is not an address")))
        };
        let parse_time =
            |text: &str| parse_time(text).ok_or_else(|| invalid(format!("{text:?} is not a time")));
        Ok(Recorded {
            tenant: self.tenant,
            client: self.client.as_deref().map(parse_client).transpose()?,
            transport: self.transport.unwrap_or(Transport::Udp),
            time: self.time.as_deref().map(parse_time).transpose()?,
            message: build_query(0, flag::RD, self.name.wire(), qtype, class::IN),
            name: self.name,
            qtype,
            reply: None,
        })
    }
}

/// From RFC 3339 to the time since 1970. A time without an offset is in UTC.
pub fn parse_time(text: &str) -> Option<Duration> {
    let since_1970 = |utc: &str| {
        let time = humantime::parse_rfc3339_weak(utc).ok()?;
        time.duration_since(SystemTime::UNIX_EPOCH).ok()
    };
    let (local, offset) = text.split_at_checked(text.len().checked_sub("+01:00".len())?)?;
    let Some(clock) = offset
        .strip_prefix(['+', '-'])
        .filter(|it| it.contains(':'))
    else {
        return since_1970(text);
    };
    let shift = since_1970(&format!("1970-01-01T{clock}:00"))?;
    if offset.starts_with('+') {
        since_1970(local)?.checked_sub(shift)
    } else {
        since_1970(local)?.checked_add(shift)
    }
}

fn time_of(logged: &dnstap::Message) -> Option<Duration> {
    let (seconds, nanos) = match logged.query_seconds {
        0 => (logged.reply_seconds?, logged.reply_nanos.unwrap_or(0)),
        seconds => (seconds, logged.query_nanos),
    };
    Duration::from_secs(seconds).checked_add(Duration::from_nanos(nanos.into()))
}

fn address_of(bytes: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    let address = v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from));
    Some(address.ok()?.to_canonical())
}

fn invalid(why: impl ToString) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, why.to_string())
}

#[cfg(test)]
mod tests {
    use namegate_core::wire::{opcode, rtype};

    use super::*;

    fn entry(kind: i32, code: u16) -> dnstap::Entry {
        let message = |flags| build_query(1, flags, b"\x04test\0", rtype::SOA, class::IN);
        let logged = dnstap::Message {
            kind,
            query: Some(message(code << 11)),
            reply: Some(message(flag::QR | (code << 11))),
            ..Default::default()
        };
        dnstap::Entry {
            message: Some(logged),
            ..Default::default()
        }
    }

    #[test]
    fn dnstap_s_updates_and_notifies_are_skipped_and_counted_once() {
        for kinds in [&[CLIENT_QUERY, CLIENT_RESPONSE][..], &[CLIENT_RESPONSE]] {
            let mut traffic = Traffic::open(Path::new("/dev/null")).unwrap();
            let mut skipped = 0;
            for code in [opcode::UPDATE, opcode::NOTIFY, opcode::QUERY] {
                for kind in kinds {
                    skipped += usize::from(traffic.add_dnstap(entry(*kind, code)).is_err());
                }
            }
            assert_eq!([skipped, traffic.waiting.len()], [2, 1]);
        }
    }
}

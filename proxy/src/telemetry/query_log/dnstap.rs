//! Queries and their replies as dnstap, in Frame Streams, to a socket or a file.

use std::fs::OpenOptions;
use std::io::{self, Read, Write};
use std::net::IpAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use namegate_core::client::Transport;
use namegate_core::engine::Event;
use namegate_core::wire::edns;
use prost::Message as _;

use super::writer::{Destination, Stream};
use crate::settings::Dnstap;

const HANDSHAKE_LIMIT: Duration = Duration::from_secs(5);
const CONTENT_TYPE: &[u8] = b"protobuf:dnstap.Dnstap";

/// Frame Streams control frames.
const ACCEPT: u32 = 1;
const START: u32 = 2;
const STOP: u32 = 3;
const READY: u32 = 4;

#[derive(prost::Message)]
pub struct Entry {
    #[prost(bytes = "vec", optional, tag = "2")]
    pub version: Option<Vec<u8>>,
    /// The tenant's name.
    #[prost(bytes = "vec", optional, tag = "3")]
    pub extra: Option<Vec<u8>>,
    #[prost(message, optional, tag = "14")]
    pub message: Option<Message>,
    #[prost(int32, required, tag = "15")]
    pub kind: i32,
}

#[derive(Clone, prost::Message)]
pub struct Message {
    #[prost(int32, required, tag = "1")]
    pub kind: i32,
    #[prost(int32, required, tag = "2")]
    pub family: i32,
    #[prost(int32, required, tag = "3")]
    pub protocol: i32,
    #[prost(bytes = "vec", required, tag = "4")]
    pub client_address: Vec<u8>,
    #[prost(bytes = "vec", required, tag = "5")]
    pub destination_address: Vec<u8>,
    #[prost(uint32, required, tag = "6")]
    pub client_port: u32,
    #[prost(uint32, required, tag = "7")]
    pub destination_port: u32,
    #[prost(uint64, required, tag = "8")]
    pub query_seconds: u64,
    #[prost(fixed32, required, tag = "9")]
    pub query_nanos: u32,
    #[prost(bytes = "vec", optional, tag = "10")]
    pub query: Option<Vec<u8>>,
    #[prost(uint64, optional, tag = "12")]
    pub reply_seconds: Option<u64>,
    #[prost(fixed32, optional, tag = "13")]
    pub reply_nanos: Option<u32>,
    #[prost(bytes = "vec", optional, tag = "14")]
    pub reply: Option<Vec<u8>>,
}

pub const CLIENT_QUERY: i32 = 5;
pub const CLIENT_RESPONSE: i32 = 6;

/// Each transport's `SocketProtocol`.
const PROTOCOLS: [(Transport, i32); 5] = [
    (Transport::Udp, 1),
    (Transport::Tcp, 2),
    (Transport::Dot, 3),
    (Transport::Doh, 4),
    (Transport::Doq, 7),
];

/// One that namegate does not speak counts as UDP.
pub fn transport_of(protocol: i32) -> Transport {
    let known = PROTOCOLS.iter().find(|(_, known)| *known == protocol);
    known.map_or(Transport::Udp, |(transport, _)| *transport)
}

fn protocol_of(transport: Transport) -> i32 {
    let known = PROTOCOLS.iter().find(|(known, _)| *known == transport);
    known.expect("every transport has one").1
}

/// Whether the settings ask for this query, whatever its tenant's rules say.
pub(super) fn is_chosen(settings: &Dnstap, event: &Event<'_>) -> bool {
    let is_listed = settings.tenants.is_empty()
        || (event.tenant())
            .is_some_and(|tenant| settings.tenants.iter().any(|name| **name == *tenant.name));
    !settings.only_logged && is_listed && fastrand::u32(..settings.sample.0) == 0
}

/// Appends the frames of a query and its reply.
pub(super) fn encode(event: &Event<'_>, frames: &mut Vec<u8>) {
    let source = event.client.source;
    let destination = event.client.destination;
    let is_v4 = source.is_ipv4() && destination.is_ipv4();
    let octets = |address| match address {
        IpAddr::V4(v4) if is_v4 => v4.octets().to_vec(),
        other => namegate_core::net::address_bits(other)
            .to_be_bytes()
            .to_vec(),
    };
    let replied_at = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let asked_at = replied_at.saturating_sub(event.took);
    let common = Message {
        family: if is_v4 { 1 } else { 2 },
        protocol: protocol_of(event.client.transport),
        client_address: octets(source.ip()),
        destination_address: octets(destination.ip()),
        client_port: source.port().into(),
        destination_port: destination.port().into(),
        query_seconds: asked_at.as_secs(),
        query_nanos: asked_at.subsec_nanos(),
        ..Message::default()
    };
    let query = Message {
        kind: CLIENT_QUERY,
        query: Some(without_keys(event)),
        ..common.clone()
    };

    let reply = event.reply.map(|reply| Message {
        kind: CLIENT_RESPONSE,
        reply: Some(reply.into()),
        reply_seconds: Some(replied_at.as_secs()),
        reply_nanos: Some(replied_at.subsec_nanos()),
        ..common
    });
    for message in [query].into_iter().chain(reply) {
        let entry = Entry {
            version: Some(concat!("namegate ", env!("CARGO_PKG_VERSION")).into()),
            extra: event.tenant().map(|tenant| tenant.name.as_bytes().into()),
            message: Some(message),
            kind: 1,
        };
        frames.extend_from_slice(&(entry.encoded_len() as u32).to_be_bytes());
        entry.encode(frames).expect("a vector has room");
    }
}

/// The query as it came, except that a client's copy of a tenant EDNS option is blanked: it could
/// hold the real key.
fn without_keys(event: &Event<'_>) -> Vec<u8> {
    let mut query = event.query.bytes.to_vec();
    for (_, payload) in edns::options(event.query.options())
        .filter(|(code, _)| event.snapshot.tenant_option_codes.contains(code))
    {
        let at = payload.as_ptr().addr() - event.query.bytes.as_ptr().addr();
        query[at..at + payload.len()].fill(0);
    }
    query
}

fn control_frame(kind: u32) -> Vec<u8> {
    let field = if kind == STOP {
        Vec::new()
    } else {
        [
            &1u32.to_be_bytes()[..],
            &(CONTENT_TYPE.len() as u32).to_be_bytes(),
            CONTENT_TYPE,
        ]
        .concat()
    };
    [
        &[0; 4][..],
        &(4 + field.len() as u32).to_be_bytes(),
        &kind.to_be_bytes(),
        &field,
    ]
    .concat()
}

impl Destination for Dnstap {
    const NAME: &str = "dnstap";
    const QUEUE_BYTES: usize = 2 << 20;

    fn open(&self) -> io::Result<Stream> {
        let mut stream = match (&self.socket, &self.file) {
            (Some(socket), _) => connect(socket)?,
            (None, Some(file)) => open_file(file)?,
            (None, None) => unreachable!("settings name a socket or a file"),
        };
        stream.out.write_all(&control_frame(START))?;
        Ok(stream)
    }

    fn trailer(&self) -> Vec<u8> {
        control_frame(STOP)
    }
}

fn connect(path: &Path) -> io::Result<Stream> {
    let mut socket = crate::sockets::connect_unix(path)?;
    socket.set_read_timeout(Some(HANDSHAKE_LIMIT))?;
    socket.write_all(&control_frame(READY))?;
    let mut head = [0; 12];
    socket.read_exact(&mut head)?;
    let [_, length, kind] = [0, 4, 8].map(|at| namegate_core::wire::get_u32(&head, at));
    if kind != ACCEPT || !(4..=512).contains(&length) {
        return Err(io::Error::other("the reader did not accept dnstap"));
    }
    socket.read_exact(&mut vec![0; length as usize - 4])?;
    Ok(Stream::of_socket(socket))
}

/// A file holds one stream, so an earlier one is kept under its name and the time.
fn open_file(path: &Path) -> io::Result<Stream> {
    if std::fs::metadata(path).is_ok_and(|earlier| earlier.is_file() && earlier.len() > 0) {
        std::fs::rename(
            path,
            format!("{}.{}", path.display(), crate::clock::timestamp()),
        )?;
    }
    Stream::of_file(
        path,
        OpenOptions::new().write(true).create(true).mode(0o600),
    )
}

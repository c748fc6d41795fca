//! `CH TXT ready.namegate.`, which shows this host that a listener works, and which rules it
//! serves.

use crate::client::Client;
use crate::name;
use crate::snapshot::Snapshot;
use crate::wire::{Answer, MessageRef, Record, ResponseBuilder, Section, class, rcode, rtype};

pub const READY_NAME: &[u8] = b"\x05ready\x08namegate\x00";

#[inline]
pub(super) fn is_ready_query(query: &MessageRef<'_>, client: &Client) -> bool {
    query.qclass() == class::CH
        && query.qtype() == rtype::TXT
        && query.opcode() == 0
        && query.name().eq_ignore_ascii_case(READY_NAME)
        && client.is_this_host()
}

pub(super) fn reply(snapshot: &Snapshot, builder: ResponseBuilder<'_>) -> Vec<u8> {
    let mut answer = Answer {
        rcode: rcode::REFUSED,
        records: Vec::new(),
    };
    if let Some(digest) = snapshot.digest {
        let mut data = Vec::new();
        for text in [
            format!("version={}", snapshot.version),
            format!("digest={digest}"),
        ] {
            data.push(text.len() as u8);
            data.extend_from_slice(text.as_bytes());
        }
        answer.rcode = rcode::NOERROR;
        answer.records.push(Record {
            section: Section::Answer,
            name: name::to_text(READY_NAME),
            rtype: rtype::TXT,
            class: class::CH,
            ttl: 0,
            data,
        });
    }
    let mut reply = answer
        .encode(&builder)
        .expect("the proxy's own record is well-formed");
    builder.finish(&mut reply, answer.rcode, &[], None);
    reply
}

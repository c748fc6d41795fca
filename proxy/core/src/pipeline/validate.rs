//! Whether a client's message is a query that may go on.

use hickory_proto::op::Message;

use crate::outcome::Reason;
use crate::wire::{MAX_QUERY, MessageRef, edns, flag, is_query, opcode};

pub enum Invalid<'a> {
    /// Too short for a header, or a response. It gets no reply.
    NotAQuery,
    /// The message holds what a reply may echo.
    Refused(MessageRef<'a>, Reason),
}

pub fn validate(bytes: &[u8]) -> Result<MessageRef<'_>, Invalid<'_>> {
    if !is_query(bytes) {
        return Err(Invalid::NotAQuery);
    }
    let parsed = MessageRef::parse(bytes);
    let query = parsed.unwrap_or_else(|malformed| malformed.partial(bytes));
    let reason = if !matches!(
        query.opcode(),
        opcode::QUERY | opcode::NOTIFY | opcode::UPDATE
    ) {
        Reason::Opcode
    } else if parsed.is_err() {
        Reason::Malformed
    } else if query.edns_version() != 0 {
        Reason::EdnsVersion
    } else if query.opcode() == opcode::QUERY && !is_safe_to_relay(&query) {
        Reason::Malformed
    } else {
        return Ok(query);
    };
    Err(Invalid::Refused(query, reason))
}

/// False if a backend could close a shared connection over it.
fn is_safe_to_relay(query: &MessageRef<'_>) -> bool {
    let has_records = query.has_other_records() || query.layout.signed;
    query.flags() & flag::TC == 0
        && query.bytes.len() <= MAX_QUERY
        && edns::valid_in_query(query.options())
        && (!has_records || has_sound_records(query))
}

fn has_sound_records(query: &MessageRef<'_>) -> bool {
    let mut relayed = Vec::new();
    query.write_without_opt(&mut relayed).is_some()
        && relayed.len() <= MAX_QUERY
        && (query.layout.signed || MessageRef::parse(&relayed).is_ok())
        && Message::from_vec(query.bytes).is_ok()
}

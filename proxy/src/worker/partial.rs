//! Messages that were too large to read whole. The engine gets their start, in a form that it
//! cannot take for a whole message.

use namegate_core::wire::{MessageRef, flag, get_u16, set_u16};

/// The start of a query, made sure to get FORMERR.
#[cold]
pub(super) fn malformed_query(start: &[u8]) -> Vec<u8> {
    let mut query = start.to_vec();
    // It was cut just after its last record, so what followed was no part of any.
    if MessageRef::parse(start).is_ok() {
        query.push(0);
    }
    query
}

/// The start of a backend's datagram, with TC set so that the query is retried over TCP. It is
/// longer than a header, since it filled a buffer.
#[cold]
pub(super) fn truncated_reply(start: &[u8]) -> Vec<u8> {
    let mut reply = start.to_vec();
    set_u16(&mut reply, 2, get_u16(start, 2) | flag::TC);
    reply
}

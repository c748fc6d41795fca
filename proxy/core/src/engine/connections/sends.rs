//! Where one query has been sent.

use smallvec::SmallVec;

use super::GroupId;
use crate::engine::io::ConnectionId;
use crate::time::Time;

/// RFC 9520 §3.1.
const MAX_SENDS: u8 = 3;

#[derive(Default)]
pub(in crate::engine) struct Sends {
    /// The connections that may still answer it, and when it was sent on each, oldest first. One
    /// may be here twice. Each is open, and counts each of its places here as outstanding.
    connections: SmallVec<[(ConnectionId, Time); 2]>,
    /// The group in which it waits for a connection.
    waiting_in: Option<GroupId>,
    /// The sends that count towards [`MAX_SENDS`].
    count: u8,
    last_sent_at: Time,
    /// Its place among the queries of the connection that it was last sent on.
    last_sequence: u32,
    /// Whether the last send has been counted as unanswered.
    is_last_overdue: bool,
}

impl Sends {
    /// Whether any send counts, be it still open or not.
    pub fn was_sent(&self) -> bool {
        self.count > 0
    }

    pub fn left(&self) -> u8 {
        MAX_SENDS.saturating_sub(self.count)
    }

    /// Whether some connection may still answer it.
    pub fn is_outstanding(&self) -> bool {
        !self.connections.is_empty()
    }

    /// Whether it is on no connection and waits for none, so that only a new send can help it.
    pub fn is_stranded(&self) -> bool {
        self.connections.is_empty() && self.waiting_in.is_none()
    }

    pub(super) fn connections(&self) -> &[(ConnectionId, Time)] {
        &self.connections
    }

    pub(super) fn waiting_in(&self) -> Option<GroupId> {
        self.waiting_in
    }

    pub(super) fn last_sent_at(&self) -> Time {
        self.last_sent_at
    }

    /// Its connection and sequence number, if it was sent just once and waits for nothing else.
    pub(super) fn only_send(&self) -> Option<(ConnectionId, u32)> {
        match self.connections[..] {
            [(connection, _)] if self.count == 1 && self.waiting_in.is_none() => {
                Some((connection, self.last_sequence))
            }
            _ => None,
        }
    }

    pub(super) fn wait_in(&mut self, group: GroupId) {
        self.waiting_in = Some(group);
    }

    #[inline]
    pub(super) fn record(&mut self, connection: ConnectionId, sequence: u32, now: Time) {
        self.connections.push((connection, now));
        self.waiting_in = None;
        self.count += 1;
        self.last_sent_at = now;
        self.last_sequence = sequence;
        self.is_last_overdue = false;
    }

    /// Gives the connection of the last send, if that is open and was not marked before.
    pub(super) fn mark_last_overdue(&mut self) -> Option<ConnectionId> {
        let (connection, sent_at) = *self.connections.last()?;
        let is_news = sent_at == self.last_sent_at && !self.is_last_overdue;
        self.is_last_overdue = true;
        is_news.then_some(connection)
    }

    /// For a send that failed through no fault of the query's.
    pub(super) fn refund(&mut self) {
        self.count = self.count.saturating_sub(1);
    }

    /// The limit is for each transport.
    pub(super) fn restart_count(&mut self) {
        self.count = 0;
    }

    /// Stops waiting for one of its sends on `connection`.
    pub(super) fn remove_one(&mut self, connection: ConnectionId) {
        let position = self
            .connections
            .iter()
            .position(|(known, _)| *known == connection);
        self.connections
            .remove(position.expect("it was sent on this connection"));
    }

    /// Stops waiting for `connection` at all. Gives whether it was waiting.
    pub(super) fn remove_all(&mut self, connection: ConnectionId) -> bool {
        let before = self.connections.len();
        self.connections.retain(|(known, _)| *known != connection);
        self.connections.len() < before
    }
}

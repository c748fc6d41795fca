//! Keeps one worker's sockets to all backends within its part of the process's descriptors.

use super::backend::TIME_SLICE;
use super::connection::Connection;
use super::sharing::Refund;
use super::{BackendId, ConnectionPool};
use crate::engine::io::{ConnectionId, Io};
use crate::shares::Holdings;
use crate::stats::Close;
use crate::time::Time;

/// How many sockets one search for an idle one looks at.
const SEARCH_LENGTH: usize = 64;

pub(super) struct Descriptors {
    limit: usize,
    by_backend: Holdings<BackendId>,
    /// Oldest first. Some have been closed.
    sockets: Vec<ConnectionId>,
    /// Where in `sockets` the last search for an idle one ended.
    searched_to: usize,
}

impl Descriptors {
    pub fn new() -> Self {
        Self {
            limit: usize::MAX,
            by_backend: Holdings::default(),
            sockets: Vec::new(),
            searched_to: 0,
        }
    }

    pub fn add(
        &mut self,
        id: ConnectionId,
        backend: BackendId,
        is_open: impl Fn(&ConnectionId) -> bool,
    ) {
        if self.sockets.len() > 2 * self.by_backend.total() {
            self.sockets.retain(is_open);
        }
        self.sockets.push(id);
        self.by_backend.add(backend, 1);
    }

    pub fn remove(&mut self, backend: BackendId) {
        self.by_backend.remove(backend, 1);
    }
}

impl ConnectionPool {
    pub fn limit_sockets(&mut self, limit: usize) {
        self.descriptors.limit = limit.max(1);
    }

    /// Whether `backend` may have one more socket. If that is one too many,
    /// [`ConnectionPool::close_excess_sockets`] takes another backend's.
    pub(super) fn may_add_socket(
        &mut self,
        backend: BackendId,
        io: &mut impl Io,
        now: Time,
    ) -> bool {
        if self.connections.len() < self.descriptors.limit || self.close_an_idle_socket(io) {
            return true;
        }
        let holdings = &self.descriptors.by_backend;
        let has_had_its_time = |(_, it): (_, &Connection)| it.age(now) >= TIME_SLICE;
        holdings.gives_way_to(backend).is_some()
            || self.has_mostly_datagram_sockets(backend)
            || (holdings.of(backend) == 0
                && self.oldest_first().next().is_some_and(has_had_its_time))
    }

    /// Idle sockets go first, and then those of the backend that has most.
    #[inline]
    pub(super) fn close_excess_sockets(&mut self, io: &mut impl Io) {
        while self.connections.len() > self.descriptors.limit {
            if !self.close_an_idle_socket(io) {
                let (_, most) = self
                    .descriptors
                    .by_backend
                    .largest()
                    .expect("some are open");
                let gives_way = |(_, connection): &(_, &Connection)| {
                    let backend = connection.backend();
                    let may_go = connection.is_datagram()
                        || (!self.has_mostly_datagram_sockets(backend)
                            && self.is_of_largest_holder(connection));
                    self.descriptors.by_backend.of(backend) == most && may_go
                };
                let (id, connection) = self.oldest_first().find(gives_way).expect("one has most");
                // Nothing waits for a UDP socket, so its sends must count, or queries could take
                // those from one another for ever.
                let refund = if connection.is_datagram() {
                    Refund::No
                } else {
                    Refund::Yes
                };
                self.evict(id, refund, io);
            }
        }
    }

    /// One query that hangs keeps a UDP socket open, and those must leave room for connections.
    fn has_mostly_datagram_sockets(&self, backend: BackendId) -> bool {
        self.descriptors.by_backend.of(backend) > 2 * self.backends[backend].connections().len() + 1
    }

    fn close_an_idle_socket(&mut self, io: &mut impl Io) -> bool {
        let Descriptors {
            sockets,
            searched_to,
            ..
        } = &mut self.descriptors;
        for _ in 0..SEARCH_LENGTH.min(sockets.len()) {
            *searched_to = (*searched_to + 1) % sockets.len();
            let id = sockets[*searched_to];
            if self.connections.get(id).is_some_and(Connection::is_idle) {
                self.close(id, Close::Evicted, io);
                return true;
            }
        }
        false
    }

    fn oldest_first(&self) -> impl Iterator<Item = (ConnectionId, &Connection)> {
        let ids = self.descriptors.sockets.iter();
        ids.filter_map(|id| Some((*id, self.connections.get(*id)?)))
    }
}

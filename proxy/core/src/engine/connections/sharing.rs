//! Shares a backend's `max_connections` among the groups that wait for one, and among workers.

use std::time::Duration;

use super::backend::TIME_SLICE;
use super::wait_queue::Holding;
use super::{BackendId, ConnectionPool, Displaced, Encode, GroupId, Isolation};
use crate::engine::io::{ConnectionId, Io};
use crate::engine::query::QueryId;
use crate::stats::Close;
use crate::time::Time;

/// How often waiting groups look again, for a time slice that has run out or a connection that
/// another worker gave up.
const QUEUE_CHECK_INTERVAL: Duration = Duration::from_millis(4);
/// Dedicated queries stop opening connections while this many of their group's have yet to give a
/// reply.
const MAX_DEDICATED_WITHOUT_REPLY: usize = 16;

/// Whose busy connection may be taken.
#[derive(Clone, Copy, Eq, PartialEq)]
enum Victims {
    Stalled,
    /// Also one of a tenant that has several.
    StalledOrExtra,
}

impl ConnectionPool {
    /// Serves one wait queue that may be able to move. Gives the queries whose connections that
    /// took, or nothing if there was no such queue.
    #[inline]
    pub fn serve_next_wait_queue(
        &mut self,
        io: &mut impl Io,
        encoder: &impl Encode,
        now: Time,
    ) -> Option<Vec<Displaced>> {
        let backend = self.to_serve.pop()?;
        Some(self.serve_wait_queue(backend, io, encoder, now))
    }

    /// A connection of this group gave replies, so it may have room.
    #[inline]
    pub fn after_replies(
        &mut self,
        id: GroupId,
        io: &mut impl Io,
        encoder: &impl Encode,
        now: Time,
    ) {
        let Some(group) = self.groups.get(id) else {
            return;
        };
        let backend = group.key.backend();
        if group.has_waiting() {
            self.send_waiting(id, io, encoder, now);
            self.update_group(id);
        }
        if self.backends[backend].is_contended() {
            self.check_queues_soon(now);
        }
    }

    pub(super) fn enqueue(&mut self, query: QueryId, group: GroupId, isolation: Isolation) {
        self.sends[query].wait_in(group);
        self.groups[group].waiting[isolation as usize].push_back(query);
        self.update_group(group);
    }

    /// Puts a group in the wait queue if it has queries waiting, and removes it if it has nothing
    /// at all.
    pub(super) fn update_group(&mut self, id: GroupId) {
        let group = &mut self.groups[id];
        if group.is_in_wait_queue {
            return;
        }
        if group.has_waiting() {
            group.is_in_wait_queue = true;
            let backend = group.key.backend();
            let holding = self.holding(id);
            self.wait_queues[backend].push(holding, id);
            self.to_serve.push(backend);
        } else if group.connections.is_empty() {
            self.group_ids.remove(&group.key);
            self.groups.remove(id);
        }
    }

    /// Claims a connection that is free, or that the least recently used idle one holds.
    pub(super) fn claim_spare(&mut self, backend: BackendId, io: &mut impl Io, now: Time) -> bool {
        if self.backends[backend].try_claim(now) {
            return true;
        }
        let idle = self
            .connections_to(backend)
            .filter(|id| self.connections[*id].is_idle());
        let Some(oldest) = idle.min_by_key(|id| self.connections[*id].active_at()) else {
            return false;
        };
        self.close(oldest, Close::Evicted, io);
        self.backends[backend].try_claim(now)
    }

    /// Drains what is over this worker's part of the cap.
    pub(super) fn set_max_connections(
        &mut self,
        id: BackendId,
        max_connections: u32,
        io: &mut impl Io,
        now: Time,
    ) {
        let backend = &mut self.backends[id];
        backend.set_max_connections(max_connections);
        if backend.is_contended() {
            self.next_queue_check = now;
        }
        let limit = backend.worker_limit();
        let excess: Vec<_> = self.connections_to(id).skip(limit).collect();
        for connection in excess {
            self.drain(connection, io);
        }
    }

    pub(super) fn check_wait_queues(&mut self, io: &mut impl Io, now: Time) {
        self.next_queue_check = Time::NEVER;
        for id in self.backends.keys().collect::<Vec<_>>() {
            let backend = &self.backends[id];
            if backend.is_contended()
                && let Some(&connection) = backend.connections().first()
            {
                self.share_among_workers(id, connection, io, now);
            }
            if !self.wait_queues[id].is_empty() {
                self.to_serve.push(id);
            }
        }
    }

    fn serve_wait_queue(
        &mut self,
        backend: BackendId,
        io: &mut impl Io,
        encoder: &impl Encode,
        now: Time,
    ) -> Vec<Displaced> {
        let mut displaced = Vec::new();
        // A swap may have removed the backend since it was noted.
        if !self.backends.contains_key(backend) {
            return displaced;
        }
        let mut stuck_queues = 0;
        while stuck_queues < 2 {
            let queue = self.wait_queues[backend].alternate();
            let has_moved = match self.wait_queues[backend].front(queue) {
                Some(group) => self.serve_group(group, queue, &mut displaced, io, encoder, now),
                None => false,
            };
            stuck_queues = if has_moved { 0 } else { stuck_queues + 1 };
        }
        if !self.wait_queues[backend].is_empty() {
            self.check_queues_soon(now);
            self.end_a_time_slice(backend, io, now);
        }
        displaced
    }

    /// Serves the group at the front of `queue`, which cannot be removed while it is there. Gives
    /// whether the queue moved.
    fn serve_group(
        &mut self,
        group: GroupId,
        queue: Holding,
        displaced: &mut Vec<Displaced>,
        io: &mut impl Io,
        encoder: &impl Encode,
        now: Time,
    ) -> bool {
        let backend = self.groups[group].key.backend();
        let holding = self.holding(group);
        let stuck = self.send_waiting(group, io, encoder, now);
        if stuck == Some(Isolation::Dedicated)
            && self.without_reply(group) >= MAX_DEDICATED_WITHOUT_REPLY
        {
            // It queues again when one of those connections replies or closes.
            self.leave_wait_queue(group, queue);
            return true;
        }
        // A tenant that has got a connection while it waited as one without goes to the other
        // queue.
        let has_changed_queue = queue == Holding::None && holding == Holding::Some;
        if stuck.is_some() && !has_changed_queue {
            let victims = match queue {
                Holding::None => Victims::StalledOrExtra,
                Holding::Some => Victims::Stalled,
            };
            if !self.claim_spare(backend, io, now) {
                let Some(victim) = self.victim(backend, victims) else {
                    return false;
                };
                displaced.extend(self.evict(victim, io));
                if !self.backends[backend].try_claim(now) {
                    return false;
                }
            }
            self.open(group, io, now);
            self.send_waiting(group, io, encoder, now);
        }
        self.leave_wait_queue(group, queue);
        self.update_group(group);
        true
    }

    fn leave_wait_queue(&mut self, id: GroupId, queue: Holding) {
        let group = &mut self.groups[id];
        group.is_in_wait_queue = false;
        self.wait_queues[group.key.backend()].pop(queue);
    }

    /// Sends what the group's connections can take. Gives the first isolation that still has to
    /// wait.
    fn send_waiting(
        &mut self,
        group: GroupId,
        io: &mut impl Io,
        encoder: &impl Encode,
        now: Time,
    ) -> Option<Isolation> {
        let mut stuck = None;
        for isolation in Isolation::ALL {
            while let Some(&query) = self.groups[group].waiting[isolation as usize].front() {
                let sends = self.sends.get(query);
                if sends.is_some_and(|sends| sends.waiting_in() == Some(group)) {
                    let Some(connection) = self.stream_connection(group, isolation, io, now) else {
                        stuck = stuck.or(Some(isolation));
                        break;
                    };
                    self.send(query, connection, isolation, io, encoder, now);
                }
                self.groups[group].waiting[isolation as usize].pop_front();
            }
        }
        stuck
    }

    /// The busy connection that is cheapest to take: a stalled one first, then the least busy.
    fn victim(&self, id: BackendId, victims: Victims) -> Option<ConnectionId> {
        let backend = &self.backends[id];
        let gives_way = |id: &ConnectionId| {
            let connection = &self.connections[*id];
            let tenant = self.groups[connection.group()].key.tenant();
            connection.is_stalled()
                || (victims == Victims::StalledOrExtra && backend.connections_of(tenant) > 1)
        };
        self.connections_to(id).filter(gives_way).min_by_key(|id| {
            let connection = &self.connections[*id];
            (!connection.is_stalled(), connection.outstanding())
        })
    }

    /// Closes a busy connection. Gives the queries that must be sent again.
    fn evict(&mut self, id: ConnectionId, io: &mut impl Io) -> Vec<Displaced> {
        let isolation = self.connections[id].isolation();
        let was_stalled = self.connections[id].is_stalled();
        let mut displaced = Vec::new();
        for query in self.close(id, Close::Evicted, io) {
            let sends = &mut self.sends[query];
            if !was_stalled {
                sends.refund();
            }
            if sends.is_stranded() && sends.left() > 0 {
                displaced.push(Displaced { query, isolation });
            }
        }
        displaced
    }

    /// Drains the connection that has been held longest, unless enough are draining already.
    fn end_a_time_slice(&mut self, backend: BackendId, io: &mut impl Io, now: Time) {
        let is_draining = |id: &ConnectionId| self.connections[*id].is_draining();
        let draining = self.connections_to(backend).filter(is_draining).count();
        let oldest = self.connections_to(backend).find(|id| !is_draining(id));
        if let Some(oldest) = oldest
            && self.connections[oldest].age(now) >= TIME_SLICE
            && draining < self.wait_queues[backend].len()
        {
            self.drain(oldest, io);
        }
    }

    /// With fewer connections than workers, a worker keeps one only while it is busy and no other
    /// asks.
    fn share_among_workers(
        &mut self,
        backend: BackendId,
        id: ConnectionId,
        io: &mut impl Io,
        now: Time,
    ) {
        self.check_queues_soon(now);
        if self.backends[backend].must_yield_connection(now) {
            self.drain(id, io);
        } else if self.connections[id].has_been_idle_for(QUEUE_CHECK_INTERVAL, now) {
            self.close(id, Close::Idle, io);
        }
    }

    fn check_queues_soon(&mut self, now: Time) {
        self.next_queue_check = self.next_queue_check.min(now + QUEUE_CHECK_INTERVAL);
    }

    fn holding(&self, group: GroupId) -> Holding {
        let key = &self.groups[group].key;
        match self.backends[key.backend()].connections_of(key.tenant()) {
            0 => Holding::None,
            _ => Holding::Some,
        }
    }

    /// Oldest first.
    fn connections_to(&self, backend: BackendId) -> impl Iterator<Item = ConnectionId> {
        self.backends[backend].connections().iter().copied()
    }
}

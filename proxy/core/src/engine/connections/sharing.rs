//! Shares a backend's `max_connections` among the tenants that wait for one, and among workers.

use std::time::Duration;

use super::backend::TIME_SLICE;
use super::connection::Connection;
use super::{BackendId, ConnectionPool, Encode, GroupId, Isolation};
use crate::engine::io::{ConnectionId, Io};
use crate::engine::query::QueryId;
use crate::ids::TenantSerial;
use crate::stats::Close;
use crate::time::Time;

/// How often waiting groups look again, for a time slice that has run out or a connection that
/// another worker gave up.
const QUEUE_CHECK_INTERVAL: Duration = Duration::from_millis(4);
/// Dedicated queries stop opening connections while this many of their group's have yet to give a
/// reply.
const MAX_DEDICATED_WITHOUT_REPLY: usize = 16;

const IDLE_SAMPLE: usize = 8;
/// More would let a tenant that was once busy keep an idle connection from one that is busy now.
const MAX_COUNTED_USES: u32 = 8;

/// Whether the sends on a connection that is taken away are given back to their queries.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Refund {
    Yes,
    No,
}

impl ConnectionPool {
    /// Serves one wait queue that may be able to move, and keeps to the limit on sockets. Gives
    /// whether there may be more to do, such as displaced queries.
    #[inline]
    pub fn share_out(&mut self, io: &mut impl Io, encoder: &impl Encode, now: Time) -> bool {
        if let Some(backend) = self.to_serve.pop() {
            self.serve_wait_queue(backend, io, encoder, now);
        }
        self.close_excess_sockets(io);
        !self.to_serve.is_empty() || !self.displaced.is_empty()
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

    /// If the query waits for a connection, it gets the next one.
    pub fn hurry(&mut self, query: QueryId) {
        if let Some(id) = self.sends[query].waiting_in() {
            let key = self.groups[id].key;
            self.wait_queues[key.backend()].hurry(key.tenant(), &id);
        }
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
            self.wait_queues[backend].push(group.key.tenant(), id);
            self.to_serve.push(backend);
        } else if group.connections.is_empty() {
            self.group_ids.remove(&group.key);
            self.groups.remove(id);
        }
    }

    /// Claims a connection that is free, or that an idle one holds.
    pub(super) fn claim_spare(&mut self, backend: BackendId, io: &mut impl Io, now: Time) -> bool {
        if self.try_claim(backend, io, now) {
            return true;
        }
        let Some(idle) = self.least_needed(backend, now) else {
            return false;
        };
        self.close(idle, Close::Evicted, io);
        self.backends[backend].try_claim(now)
    }

    /// The idle connection that is least likely to be wanted soon: one that has long been idle, or
    /// was hardly used. Looking at all would miss the CPU's cache for each, so this takes a few in
    /// turn, and the newest, among which are those that were opened for a single query.
    fn least_needed(&mut self, backend: BackendId, now: Time) -> Option<ConnectionId> {
        let all = self.backends[backend].connections();
        self.sampled_to = self.sampled_to.wrapping_add(IDLE_SAMPLE);
        let (earlier, later) = all.split_at(self.sampled_to.checked_rem(all.len())?);
        let is_idle = |id: &&ConnectionId| self.connections[**id].is_idle();
        let in_turn = later.iter().chain(earlier).filter(is_idle);
        let newest = all.iter().rev().filter(is_idle);
        let sample = in_turn.take(IDLE_SAMPLE).chain(newest.take(IDLE_SAMPLE));
        let chosen = sample.max_by_key(|id| {
            let connection = &self.connections[**id];
            let uses = connection.replies().clamp(1, MAX_COUNTED_USES);
            (now - connection.active_at()) / (uses * uses)
        });
        chosen.copied()
    }

    fn try_claim(&mut self, backend: BackendId, io: &mut impl Io, now: Time) -> bool {
        !self.backends[backend].is_at_limit()
            && self.may_add_socket(backend, io, now)
            && self.backends[backend].try_claim(now)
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
    ) {
        // A swap may have removed the backend since it was noted.
        if !self.backends.contains_key(backend) {
            return;
        }
        let mut passed_over = 0;
        while passed_over < self.wait_queues[backend].holders()
            && let Some((tenant, &group)) = self.wait_queues[backend].front()
        {
            if self.serve_group(group, io, encoder, now) {
                continue;
            }
            // One that holds less than this tenant may yet get a connection.
            if self.backends[backend].holdings().of(tenant) == 0 {
                break;
            }
            self.wait_queues[backend].end_turn(tenant);
            passed_over += 1;
        }
        if !self.wait_queues[backend].is_empty() {
            self.check_queues_soon(now);
            self.end_a_time_slice(backend, io, now);
        }
    }

    /// Serves the first waiting group of a tenant, which cannot be removed while it is that. Gives
    /// whether the queue moved.
    fn serve_group(
        &mut self,
        group: GroupId,
        io: &mut impl Io,
        encoder: &impl Encode,
        now: Time,
    ) -> bool {
        let key = self.groups[group].key;
        let backend = key.backend();
        let stuck = self.send_waiting(group, io, encoder, now);
        if stuck == Some(Isolation::Dedicated)
            && self.without_reply(group) >= MAX_DEDICATED_WITHOUT_REPLY
        {
            // It queues again when one of those connections replies or closes.
            self.leave_wait_queue(group);
            return true;
        }
        if stuck.is_some() {
            if !self.claim_spare(backend, io, now) {
                let Some(victim) = self.victim(backend, key.tenant()) else {
                    return false;
                };
                let refund = if self.connections[victim].is_stalled() {
                    Refund::No
                } else {
                    Refund::Yes
                };
                self.evict(victim, refund, io);
                if !self.backends[backend].try_claim(now) {
                    return false;
                }
            }
            self.open(group, io, now);
            self.send_waiting(group, io, encoder, now);
        }
        self.leave_wait_queue(group);
        self.update_group(group);
        true
    }

    fn leave_wait_queue(&mut self, id: GroupId) {
        let group = &mut self.groups[id];
        group.is_in_wait_queue = false;
        self.wait_queues[group.key.backend()].pop_of(group.key.tenant());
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

    /// The busy connection that `asker` may take at the least cost: a stalled one, unless its tenant
    /// holds less than `asker`, and else the least busy of the largest holder.
    fn victim(&self, id: BackendId, asker: Option<TenantSerial>) -> Option<ConnectionId> {
        let holdings = self.backends[id].holdings();
        let largest = holdings.gives_way_to(asker);
        let gives_way = |id: &ConnectionId| {
            let connection = &self.connections[*id];
            let tenant = || self.groups[connection.group()].key.tenant();
            largest.is_some_and(|largest| largest == tenant())
                || (connection.is_stalled() && holdings.of(tenant()) >= holdings.of(asker))
        };
        self.connections_to(id).filter(gives_way).min_by_key(|id| {
            let connection = &self.connections[*id];
            (!connection.is_stalled(), connection.outstanding())
        })
    }

    /// Closes a busy connection, and has its queries sent again.
    pub(super) fn evict(&mut self, id: ConnectionId, refund: Refund, io: &mut impl Io) {
        let isolation = self.connections[id].isolation();
        for query in self.close(id, Close::Evicted, io) {
            if refund == Refund::Yes {
                self.sends[query].refund();
            }
            if self.sends[query].left() > 0 {
                self.displace(query, isolation);
            }
        }
    }

    /// Drains the connection that a largest holder has had longest, unless enough are draining
    /// already.
    fn end_a_time_slice(&mut self, backend: BackendId, io: &mut impl Io, now: Time) {
        let is_draining = |id: &ConnectionId| self.connections[*id].is_draining();
        let draining = self.connections_to(backend).filter(is_draining).count();
        let oldest = self
            .connections_to(backend)
            .find(|id| !is_draining(id) && self.is_of_largest_holder(&self.connections[*id]));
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

    /// Whether no tenant has more connections to its backend than this one's.
    pub(super) fn is_of_largest_holder(&self, connection: &Connection) -> bool {
        let holdings = self.backends[connection.backend()].holdings();
        holdings.is_largest(self.groups[connection.group()].key.tenant())
    }

    /// Oldest first.
    fn connections_to(&self, backend: BackendId) -> impl Iterator<Item = ConnectionId> {
        self.backends[backend].connections().iter().copied()
    }
}

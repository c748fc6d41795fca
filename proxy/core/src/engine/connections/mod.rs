//! One worker's connections to backends: which query goes on which, and which reply is whose.
//!
//! The pool knows a query only by its [`QueryId`]. It never ends or retries one. When a connection
//! closes, it gives the engine the queries that were waiting on it.
//!
//! Closing a connection can remove its group, and ending a send can close a draining connection.
//! So an ID that is held across either is looked up again with `get`.

mod backend;
mod connection;
mod descriptors;
mod group;
mod message_ids;
mod sends;
mod sharing;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;
use rand::SeedableRng;
use rand::rngs::StdRng;
use slotmap::{SecondaryMap, SlotMap};

use self::backend::BackendState;
pub(super) use self::backend::FailedSend;
use self::connection::Connection;
use self::descriptors::Descriptors;
use self::group::Group;
pub(super) use self::group::{GroupKey, Isolation};
use self::message_ids::Attempt;
use self::sends::Sends;
use super::io::{CloseMode, ConnectParams, ConnectionId, Io};
use super::query::QueryId;
use crate::ids::{BackendSerial, TenantSerial};
use crate::shares::FairQueue;
use crate::snapshot::Snapshot;
use crate::stats::{Close, Stats};
use crate::time::Time;
use crate::wire::{self, Deframer, flag, get_u16};

slotmap::new_key_type! {
    pub(super) struct BackendId;
    pub(super) struct GroupId;
}

/// A group stops adding connections for speed while this many have yet to give a reply.
const MAX_WITHOUT_REPLY: usize = 4;
/// UDP sockets are replaced often, so that their ports cannot be learnt (RFC 5452 §9.2).
const DATAGRAM_SOCKET_LIFE: Duration = Duration::from_secs(1);
const IDLE_LIFE: Duration = Duration::from_secs(20);
const IDLE_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The groups that wait for a connection to one backend, by tenant.
type WaitQueue = FairQueue<Option<TenantSerial>, GroupId>;

/// Which of how many workers this is. Each gets an equal part of a backend's connections.
#[derive(Clone, Copy)]
pub struct WorkerIndex {
    pub index: u32,
    pub workers: u32,
}

/// Writes queries out for their backends.
pub(super) trait Encode {
    /// Appends `query` under the message ID `id`, with its length before it.
    fn write_frame(&self, query: QueryId, id: u16, is_datagram: bool, out: &mut Vec<u8>);
}

/// A message whose ID was reserved on the connection that it came on.
pub(super) struct Arrival {
    /// The query that still waits for it, if one does.
    pub query: Option<QueryId>,
    /// It is a datagram with TC.
    pub is_truncated: bool,
    pub backend: BackendId,
    connection: ConnectionId,
    id: u16,
    attempt: Attempt,
}

impl Arrival {
    pub fn sent_at(&self) -> Time {
        self.attempt.sent_at
    }

    /// How long the backend took.
    #[inline]
    pub fn nanos(&self, now: Time) -> u64 {
        now.0.saturating_sub(self.attempt.sent_at.0)
    }
}

/// A connection that failed, or that the backend closed.
pub(super) struct Lost {
    pub backend: BackendId,
    pub isolation: Isolation,
    /// If not, the sends on it do not count.
    pub was_reached: bool,
    /// Those that waited on it, in the order of sending.
    pub queries: Vec<QueryId>,
}

/// A query that needs a backend again, through no fault of its own.
#[derive(Clone, Copy)]
pub(super) struct Displaced {
    pub query: QueryId,
    pub isolation: Isolation,
}

pub(super) struct ConnectionPool {
    worker: WorkerIndex,
    stats: Arc<Stats>,
    random: StdRng,
    backends: SlotMap<BackendId, BackendState>,
    wait_queues: SecondaryMap<BackendId, WaitQueue>,
    groups: SlotMap<GroupId, Group>,
    group_ids: HashMap<GroupKey, GroupId>,
    connections: SlotMap<ConnectionId, Connection>,
    /// From [`ConnectionPool::add_query`] until [`ConnectionPool::remove_query`].
    sends: SecondaryMap<QueryId, Sends>,
    /// Backends whose wait queue may be able to move.
    to_serve: Vec<BackendId>,
    /// A query here may have ended, or been sent again, since.
    displaced: VecDeque<Displaced>,
    descriptors: Descriptors,
    /// Where the last sample of idle connections began.
    sampled_to: usize,
    next_queue_check: Time,
    next_idle_check: Time,
}

impl ConnectionPool {
    /// `seed` must be secret outside a simulation: the IDs of UDP queries come from it.
    pub fn new(worker: WorkerIndex, stats: Arc<Stats>, seed: [u8; 32]) -> Self {
        Self {
            worker,
            stats,
            random: StdRng::from_seed(seed),
            backends: SlotMap::default(),
            wait_queues: SecondaryMap::new(),
            groups: SlotMap::default(),
            group_ids: HashMap::new(),
            connections: SlotMap::default(),
            sends: SecondaryMap::new(),
            to_serve: Vec::new(),
            displaced: VecDeque::new(),
            descriptors: Descriptors::new(),
            sampled_to: 0,
            next_queue_check: Time::NEVER,
            next_idle_check: Time::NEVER,
        }
    }

    /// Whether it holds no query, connection or queue.
    pub fn is_empty(&self) -> bool {
        self.sends.is_empty()
            && self.connections.is_empty()
            && self.groups.is_empty()
            && self.backends.values().all(BackendState::is_unused)
            && self.wait_queues.values().all(WaitQueue::is_empty)
    }

    pub fn backend(&self, id: BackendId) -> &BackendState {
        &self.backends[id]
    }

    /// Takes on the backends of `snapshot`, and closes the connections of backends and tenants that
    /// have gone. No query may be waiting on those. Gives each backend's ID.
    pub fn install(
        &mut self,
        snapshot: &Snapshot,
        io: &mut impl Io,
        now: Time,
    ) -> HashMap<BackendSerial, BackendId> {
        let known: HashMap<_, _> = self
            .backends
            .iter()
            .map(|(id, state)| (state.shared().serial, id))
            .collect();
        let mut ids = HashMap::with_capacity(snapshot.backends.len());
        for compiled in &snapshot.backends {
            let serial = compiled.backend.serial;
            let id = known.get(&serial).copied().unwrap_or_else(|| {
                let id = self
                    .backends
                    .insert(BackendState::new(compiled, self.worker));
                self.wait_queues.insert(id, WaitQueue::default());
                id
            });
            self.set_max_connections(id, compiled.max_connections, io, now);
            ids.insert(serial, id);
        }

        let is_kept = |state: &BackendState| ids.contains_key(&state.shared().serial);
        let orphans = self.connections_where(|connection| {
            !is_kept(&self.backends[connection.backend()])
                || self.groups[connection.group()]
                    .key
                    .has_lost_tenant(snapshot)
        });
        for id in orphans {
            self.close(id, Close::Retired, io);
        }
        if self.backends.len() > ids.len() {
            self.backends.retain(|_, state| is_kept(state));
            self.wait_queues
                .retain(|id, _| self.backends.contains_key(id));
            self.groups
                .retain(|_, group| self.backends.contains_key(group.key.backend()));
            self.group_ids
                .retain(|key, _| self.backends.contains_key(key.backend()));
        }
        ids
    }

    pub fn next_deadline(&self) -> Time {
        self.next_queue_check.min(self.next_idle_check)
    }

    pub fn on_time(&mut self, io: &mut impl Io, now: Time) {
        if now >= self.next_queue_check {
            self.check_wait_queues(io, now);
        }
        if now >= self.next_idle_check {
            for id in self.connections_where(|it| it.has_been_idle_for(IDLE_LIFE, now)) {
                self.close(id, Close::Idle, io);
            }
            self.next_idle_check = if self.connections.is_empty() {
                Time::NEVER
            } else {
                now + IDLE_CHECK_INTERVAL
            };
        }
    }

    fn connections_where(&self, is_wanted: impl Fn(&Connection) -> bool) -> Vec<ConnectionId> {
        let wanted = self
            .connections
            .iter()
            .filter(|(_, connection)| is_wanted(connection));
        wanted.map(|(id, _)| id).collect()
    }
}

/// Queries.
impl ConnectionPool {
    #[inline]
    pub fn add_query(&mut self, query: QueryId) {
        self.sends.insert(query, Sends::default());
    }

    /// Replies that still come for it are discarded.
    #[inline]
    pub fn remove_query(&mut self, query: QueryId, io: &mut impl Io) {
        let sends = self.sends.remove(query).expect("the query was added");
        for (connection, _) in sends.connections() {
            self.end_attempt(*connection, io);
        }
    }

    pub fn sends(&self, query: QueryId) -> &Sends {
        &self.sends[query]
    }

    pub fn displace(&mut self, query: QueryId, isolation: Isolation) {
        self.displaced.push_back(Displaced { query, isolation });
    }

    #[inline]
    pub fn next_displaced(&mut self) -> Option<Displaced> {
        loop {
            let displaced = self.displaced.pop_front()?;
            if self
                .sends
                .get(displaced.query)
                .is_some_and(Sends::is_stranded)
            {
                return Some(displaced);
            }
        }
    }

    /// Sends a query now, or has it wait for a connection.
    #[inline]
    pub fn submit(
        &mut self,
        query: QueryId,
        key: GroupKey,
        isolation: Isolation,
        io: &mut impl Io,
        encoder: &impl Encode,
        now: Time,
    ) {
        let group = *self
            .group_ids
            .entry(key)
            .or_insert_with(|| self.groups.insert(Group::new(key)));
        let connection = if key.is_datagram() {
            Some(self.datagram_socket(group, io, now))
        } else if self.sends[query].was_sent()
            && let Some(proven) = self.connection_for_retry(group, isolation)
        {
            Some(proven)
        } else {
            self.stream_connection(group, isolation, io, now)
        };
        match connection {
            Some(connection) => self.send(query, connection, isolation, io, encoder, now),
            None => self.enqueue(query, group, isolation),
        }
    }

    /// The backends that may still answer a query, each with when it was sent there, oldest first.
    pub fn awaited(&self, query: QueryId) -> impl Iterator<Item = (BackendId, Time)> {
        let sends = self.sends[query].connections().iter();
        sends.map(|(id, sent_at)| (self.connections[*id].backend(), *sent_at))
    }

    /// The backend that a query was last sent to, or else waits for, and its isolation there.
    pub fn last_backend(&self, query: QueryId) -> Option<(BackendId, Isolation)> {
        let sends = &self.sends[query];
        if let Some((last, _)) = sends.connections().last() {
            let connection = &self.connections[*last];
            return Some((connection.backend(), connection.isolation()));
        }
        let group = self.groups.get(sends.waiting_in()?)?;
        Some((group.key.backend(), Isolation::Pipelined))
    }

    pub fn was_last_a_datagram(&self, query: QueryId) -> bool {
        let last = self.sends[query].connections().last();
        last.is_some_and(|(id, _)| self.connections[*id].is_datagram())
    }

    /// The query's backend, if that answers in order and has yet to answer an earlier query on the
    /// same connection.
    pub fn blocked_head_of_line(&self, query: QueryId) -> Option<BackendId> {
        let (connection, sequence) = self.sends[query].only_send()?;
        let connection = &self.connections[connection];
        let is_in_order =
            !self.backends[connection.backend()].reorders() && !connection.is_datagram();
        (is_in_order && sequence > connection.replies()).then_some(connection.backend())
    }

    /// Gives up on the connections, and blames the backends, that have given no reply at all while
    /// this query waited. Gives whether there was such a connection.
    pub fn mark_silent(
        &mut self,
        query: QueryId,
        failed: FailedSend,
        timeout: Duration,
        now: Time,
    ) -> bool {
        // A send from a moment ago proves nothing.
        let is_last_recent = now - self.sends[query].last_sent_at() < timeout / 8;
        if !is_last_recent
            && failed == FailedSend::Query
            && let Some(id) = self.sends[query].mark_last_overdue()
        {
            let backend = &self.backends[self.connections[id].backend()];
            backend.stats().count_unanswered();
        }
        let sends = &self.sends[query];
        let mut judged = sends.connections();
        if is_last_recent {
            judged = judged.split_last().map_or(&[], |(_, earlier)| earlier);
        }
        let lately = now.saturating_sub(timeout / 4);
        let mut is_any_silent = false;
        for (id, _) in judged {
            let connection = &mut self.connections[*id];
            if connection.has_replied_since(lately.min(sends.last_sent_at())) {
                continue;
            }
            is_any_silent = true;
            connection.mark_stalled();
            let backend = &mut self.backends[connection.backend()];
            if !backend.has_replied_since(lately) {
                backend.record_failure(failed, now);
            }
        }
        is_any_silent
    }

    /// Lets a query that now needs another transport have all its sends again.
    pub fn restart_send_count(&mut self, query: QueryId) {
        self.sends[query].restart_count();
    }

    fn datagram_socket(&mut self, group: GroupId, io: &mut impl Io, now: Time) -> ConnectionId {
        let newest = self.groups[group].connections.last().copied();
        let Some(current) = newest.filter(|id| !self.connections[*id].is_draining()) else {
            return self.open(group, io, now);
        };
        if self.connections[current].age(now) < DATAGRAM_SOCKET_LIFE {
            return current;
        }
        // The new one comes first, so that closing the old one does not remove the group.
        let fresh = self.open(group, io, now);
        self.drain(current, io);
        fresh
    }

    /// The first connection that is not blocked, so that queries share writes. Else a new one, else
    /// the least busy.
    #[inline]
    fn stream_connection(
        &mut self,
        group: GroupId,
        isolation: Isolation,
        io: &mut impl Io,
        now: Time,
    ) -> Option<ConnectionId> {
        let backend = self.groups[group].key.backend();
        let reorders = self.backends[backend].reorders();
        for (id, connection) in self.accepting(group, isolation) {
            if !connection.is_blocked(reorders, now) {
                return Some(id);
            }
        }
        let least_busy = self.least_busy(group, isolation)?;
        // Making room closes only an idle connection, and `least_busy` is blocked, so not idle.
        let may_grow = self.wait_queues[backend].is_empty()
            && self.without_reply(group) < MAX_WITHOUT_REPLY
            && self.backends[backend].allow_extra(self.groups[group].key.tenant(), now);
        if may_grow && self.claim_spare(backend, io, now) {
            return Some(self.open(group, io, now));
        }
        Some(least_busy)
    }

    /// A new connection may be one that the backend accepts and never serves, which a retry cannot
    /// afford.
    fn connection_for_retry(&self, group: GroupId, isolation: Isolation) -> Option<ConnectionId> {
        self.least_busy(group, isolation)
            .filter(|id| self.connections[*id].has_replied())
    }

    /// Among those that have replied, if any has.
    fn least_busy(&self, group: GroupId, isolation: Isolation) -> Option<ConnectionId> {
        let accepting = self.accepting(group, isolation);
        let best = accepting.min_by_key(|(_, it)| (!it.has_replied(), it.outstanding()));
        best.map(|(id, _)| id)
    }

    fn accepting(
        &self,
        group: GroupId,
        isolation: Isolation,
    ) -> impl Iterator<Item = (ConnectionId, &Connection)> {
        let all = self.groups[group].connections.iter();
        all.map(|id| (*id, &self.connections[*id]))
            .filter(move |(_, connection)| connection.accepts(isolation))
    }

    /// How many of a group's connections have yet to give a reply.
    fn without_reply(&self, group: GroupId) -> usize {
        let all = self.groups[group].connections.iter();
        all.filter(|id| !self.connections[**id].has_replied())
            .count()
    }

    #[inline]
    fn send(
        &mut self,
        query: QueryId,
        id: ConnectionId,
        isolation: Isolation,
        io: &mut impl Io,
        encoder: &impl Encode,
        now: Time,
    ) {
        let connection = &mut self.connections[id];
        if connection.output().is_empty() {
            io.wake(id);
        }
        let is_datagram = connection.is_datagram();
        let write =
            |message_id, out: &mut _| encoder.write_frame(query, message_id, is_datagram, out);
        let sequence = connection.send(query, isolation, &mut self.random, now, write);
        self.sends[query].record(id, sequence, now);
        self.backends[connection.backend()].record_send();
        self.stats.backend_queries.add(1);
    }

    #[inline]
    fn end_attempt(&mut self, id: ConnectionId, io: &mut impl Io) {
        let connection = &mut self.connections[id];
        let backend = connection.backend();
        connection.end_attempt();
        self.backends[backend].end_attempts(1);
        if !connection.is_idle() {
            return;
        }
        if !self.wait_queues[backend].is_empty() {
            self.to_serve.push(backend);
        }
        if connection.is_draining() {
            self.close(id, Close::Retired, io);
        }
    }
}

/// Connections. The driver may name one that has been closed, and is then ignored.
impl ConnectionPool {
    pub fn output(&self, id: ConnectionId) -> &[u8] {
        self.connections.get(id).map_or(&[], Connection::output)
    }

    pub fn consume_output(&mut self, id: ConnectionId, count: usize) {
        if let Some(connection) = self.connections.get_mut(id) {
            connection.consume_output(count);
        }
    }

    pub fn on_connected(&mut self, id: ConnectionId) {
        if let Some(connection) = self.connections.get_mut(id) {
            connection.mark_connected();
        }
    }

    /// Lends out a stream's partial input, since a reply in it may close the connection.
    pub fn begin_read(&mut self, id: ConnectionId) -> Option<(GroupId, Deframer)> {
        let connection = self.connections.get_mut(id)?;
        Some((connection.group(), std::mem::take(connection.input())))
    }

    /// Takes that input back. Gives whether more replies are expected on the connection.
    pub fn end_read(&mut self, id: ConnectionId, input: Deframer) -> bool {
        let Some(connection) = self.connections.get_mut(id) else {
            return false;
        };
        *connection.input() = input;
        !connection.is_idle()
    }

    /// Finds the send that `message` claims to answer. It changes nothing until the engine has
    /// checked the message and called [`ConnectionPool::accept`].
    #[inline]
    pub fn find_send(&self, id: ConnectionId, message: &[u8]) -> Option<Arrival> {
        let connection = self.connections.get(id)?;
        let is_response = message.len() >= wire::HEADER && get_u16(message, 2) & flag::QR != 0;
        let attempt = if is_response {
            connection.attempt(get_u16(message, 0))
        } else {
            None
        };
        let Some(attempt) = attempt else {
            self.stats.discarded_replies.add(1);
            return None;
        };
        let sends = self.sends.get(attempt.query);
        let is_awaited =
            sends.is_some_and(|sends| sends.connections().iter().any(|(known, _)| *known == id));
        Some(Arrival {
            query: is_awaited.then_some(attempt.query),
            is_truncated: connection.is_datagram() && get_u16(message, 2) & flag::TC != 0,
            backend: connection.backend(),
            connection: id,
            id: get_u16(message, 0),
            attempt,
        })
    }

    /// Frees the reply's ID, and counts it as a sign of life.
    #[inline]
    pub fn accept(&mut self, arrival: &Arrival, now: Time) {
        let connection = &mut self.connections[arrival.connection];
        let backend = &mut self.backends[connection.backend()];
        if connection.is_out_of_order(&arrival.attempt) {
            backend.record_reordering();
        }
        backend.record_reply(now);
        connection.record_reply(arrival.id, &arrival.attempt, now);
    }

    /// Ends the send that an accepted reply answered, for a query that goes on. Gives its backend.
    pub fn end_send(&mut self, arrival: &Arrival, io: &mut impl Io) -> BackendId {
        self.sends[arrival.attempt.query].remove_one(arrival.connection);
        self.end_attempt(arrival.connection, io);
        arrival.backend
    }

    /// The connection failed, or the backend closed it.
    pub fn on_closed(&mut self, id: ConnectionId, io: &mut impl Io, now: Time) -> Option<Lost> {
        let connection = self.connections.get(id)?;
        let backend = connection.backend();
        let isolation = connection.isolation();
        // A UDP socket "closes" when the port is reported unreachable.
        let was_reached = connection.is_connected() && !connection.is_datagram();
        let why = if was_reached {
            Close::Peer
        } else {
            Close::Unreachable
        };
        let queries = self.close(id, why, io);
        if !was_reached {
            self.backends[backend].record_failure(FailedSend::Query, now);
            for query in &queries {
                self.sends[*query].refund();
            }
        }
        Some(Lost {
            backend,
            isolation,
            was_reached,
            queries,
        })
    }

    /// A stream connection must have been claimed first.
    fn open(&mut self, group_id: GroupId, io: &mut impl Io, now: Time) -> ConnectionId {
        let group = &mut self.groups[group_id];
        let key = group.key;
        let id = self.connections.insert(Connection::new(
            group_id,
            key.backend(),
            key.id_policy(),
            now,
        ));
        group.connections.push(id);
        self.descriptors
            .add(id, key.backend(), |id| self.connections.contains_key(*id));
        let backend = &mut self.backends[key.backend()];
        if !key.is_datagram() {
            backend.add_connection(id, key.tenant());
            self.stats.opened.add(1);
        }
        self.next_idle_check = self.next_idle_check.min(now + IDLE_CHECK_INTERVAL);
        let params = ConnectParams {
            backend: backend.shared().clone(),
            datagram: key.is_datagram(),
            header: key.proxy_header(),
        };
        io.open(id, params);
        id
    }

    /// Closes a connection once its queries are done.
    fn drain(&mut self, id: ConnectionId, io: &mut impl Io) {
        let connection = &mut self.connections[id];
        connection.start_draining();
        if connection.is_idle() {
            self.close(id, Close::Retired, io);
        }
    }

    /// Gives the queries that still waited on it, in the order of sending.
    fn close(&mut self, id: ConnectionId, why: Close, io: &mut impl Io) -> Vec<QueryId> {
        let connection = self
            .connections
            .remove(id)
            .expect("a connection closes once");
        let group_id = connection.group();
        let group = &mut self.groups[group_id];
        group.connections.retain(|known| *known != id);
        let backend = &mut self.backends[connection.backend()];
        backend.end_attempts(connection.outstanding());
        self.descriptors.remove(connection.backend());
        if !connection.is_datagram() {
            backend.remove_connection(id, group.key.tenant());
            self.stats.closed[why as usize].add(1);
            self.wait_queues[connection.backend()].end_turn(group.key.tenant());
            self.to_serve.push(connection.backend());
        }
        // A graceful close keeps its port for a minute. Only closes for idleness are rare enough for that.
        let mode = if why == Close::Idle && !backend.is_contended() {
            CloseMode::Graceful
        } else {
            CloseMode::Reset
        };
        io.close(id, mode);
        self.update_group(group_id);

        let mut waiting = Vec::new();
        for query in connection.into_unanswered() {
            if let Some(sends) = self.sends.get_mut(query)
                && sends.remove_all(id)
            {
                waiting.push(query);
            }
        }
        waiting
    }
}

//! Connections to backends: which queries may share one, writing queries to it, and matching its replies.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use hashbrown::HashMap;
use rand::Rng;
use smallvec::SmallVec;

use super::flight::{FlightId, header_addresses, outbound};
use super::{Dial, Engine, HOUSEKEEPING_INTERVAL, Io};
use crate::plan::ServerPlan;
use crate::policy::Policies;
use crate::rules::{BackendTransport, Identity};
use crate::stats::{Close, Retry};
use crate::time::Time;
use crate::wire::{Deframer, HEADER, View, flag, get_u16, proxy, rcode};

slotmap::new_key_type! {
    pub struct LinkId;
    pub(super) struct LaneId;
    pub(super) struct ServerId;
}

/// IDs that one link may have reserved.
const MAX_RESERVED: usize = 4096;
/// A link whose replies take this long may be answering one query at a time.
const SLOW: Duration = Duration::from_millis(20);
/// A slow server that answers out of order still works on at least this many queries of one connection at once.
const CONCURRENT_QUERIES: u32 = 8;
/// A lane stops adding links for speed while this many have yet to give a reply.
const MAX_UNPROVEN: usize = 4;
/// UDP sockets are replaced often, so that their ports cannot be learnt (RFC 5452 §9.2).
const DATAGRAMS_PER_SOCKET: u32 = 256;
const DATAGRAM_SOCKET_LIFE: Duration = Duration::from_secs(1);
const IDLE_LIFE: Duration = Duration::from_secs(20);

/// One worker's view of a backend.
pub(super) struct ServerState {
    pub plan: ServerPlan,
    /// Stream links only: UDP sockets are no connections, and have no cap.
    pub links: Vec<LinkId>,
    /// How many of them each tenant has.
    pub holdings: HashMap<u64, u32>,
    /// Lanes that wait for a link: those whose tenant has none, and the rest.
    pub turns: [VecDeque<LaneId>; 2],
    /// Which of the two goes next.
    pub next_turn: usize,
    /// Until then this worker opens no link, to let another worker have one.
    pub yields_until: Time,
    /// With fewer connections than workers: since when this one has had one, or one after another.
    pub has_turn_since: Option<Time>,
    /// Queries that wait for its reply.
    pub live: u32,
    pub replied_at: Time,
    /// It failed a query just now. This acts well before a health check would.
    pub suspect_until: Time,
    /// It has answered out of order, so a slow query holds no other up.
    pub reorders: bool,
}

impl ServerState {
    pub fn new(plan: ServerPlan) -> Self {
        Self {
            plan,
            links: Vec::new(),
            holdings: HashMap::new(),
            turns: Default::default(),
            next_turn: 0,
            yields_until: Time::default(),
            has_turn_since: None,
            live: 0,
            replied_at: Time::default(),
            suspect_until: Time::default(),
            reorders: false,
        }
    }

    pub fn is_answering(&self, now: Time) -> bool {
        !self.plan.server.liveness().is_down() && now >= self.suspect_until
    }

    pub fn waiting_lanes(&self) -> usize {
        self.turns[0].len() + self.turns[1].len()
    }

    pub fn is_empty(&self) -> bool {
        self.links.is_empty()
            && self.holdings.is_empty()
            && self.live == 0
            && self.waiting_lanes() == 0
    }
}

/// Queries share a link only if all of this is equal, so no header misstates who is asking.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub(super) struct LaneKey {
    pub server: ServerId,
    /// The tenant's slot and serial; zero for lanes that all tenants share.
    pub tenant: (u32, u64),
    header: Option<(SocketAddr, SocketAddr)>,
    pub datagram: bool,
    /// Its queries name their tenant in an option, so one question can have many right answers.
    keyed: bool,
}

pub(super) struct Lane {
    pub key: LaneKey,
    pub links: SmallVec<[LinkId; 2]>,
    /// By class.
    pub waiting: [VecDeque<FlightId>; 3],
    pub awaits_turn: bool,
}

/// Whom a query may share a link with. A link takes the class of the first query that finds it idle.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Class {
    Shared,
    /// Queries whose link was closed. One of them may be the cause, so they stay away from fresh ones.
    Quarantined,
    /// Nobody.
    Solo,
}

pub(super) struct Link {
    pub lane: LaneId,
    pub server: ServerId,
    pub class: Class,
    output: Vec<u8>,
    input: Deframer,
    /// An ID stays reserved until its reply comes, even when its flight has ended.
    pub reserved: HashMap<u16, Attempt>,
    /// How many of those still have a flight.
    pub live: u32,
    sent: u32,
    pub replies: u32,
    latest_answered: u32,
    pub opened_at: Time,
    pub replied_at: Time,
    /// Its last reply, or when it last stopped being idle.
    pub active_at: Time,
    was_slow: bool,
    pub is_connected: bool,
    /// It takes no more queries, and closes once those it has are done.
    pub is_retiring: bool,
    /// It has left a query without a reply for a long time, and answered no other meanwhile.
    pub is_stalled: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Attempt {
    pub flight: FlightId,
    pub sequence: u32,
    sent_at: Time,
}

impl Link {
    fn takes(&self, class: Class) -> bool {
        !self.is_retiring
            && self.reserved.len() < MAX_RESERVED
            && (self.live == 0 || (self.class == class && class != Class::Solo))
    }

    fn is_flowing(&self, server: &ServerState, now: Time) -> bool {
        self.live
            < if server.reorders {
                CONCURRENT_QUERIES
            } else {
                1
            }
            || !(self.was_slow || now - self.active_at > SLOW)
    }
}

impl<I: Io, P: Policies> Engine<I, P> {
    /// Sends a flight to `server` now, or queues it for a link.
    pub(super) fn place(&mut self, id: FlightId, server: ServerId, class: Class, now: Time) {
        let lane = self.lane_for(id, server);
        let link = if self.lanes[lane].key.datagram {
            Some(self.datagram_link(lane, now))
        } else {
            self.stream_link(lane, class, self.flights[id].sends > 0, now)
        };
        match link {
            Some(link) => self.send(id, link, class, now),
            None => self.enqueue(id, lane, class),
        }
    }

    fn lane_for(&mut self, id: FlightId, server: ServerId) -> LaneId {
        let flight = &self.flights[id];
        let pool = &self.snapshot.pools[flight.pool].spec;
        let header = header_addresses(pool.identity, &flight.client);
        let key = LaneKey {
            server,
            tenant: header.map_or((0, 0), |_| {
                (flight.tenant, self.snapshot.tenants[flight.tenant].serial)
            }),
            header,
            datagram: pool.transport == BackendTransport::Udp && !flight.needs_stream,
            keyed: pool.identity == Identity::Edns,
        };
        let new_lane = || Lane {
            key,
            links: SmallVec::new(),
            waiting: Default::default(),
            awaits_turn: false,
        };
        *self
            .lane_ids
            .entry(key)
            .or_insert_with(|| self.lanes.insert(new_lane()))
    }

    fn datagram_link(&mut self, lane: LaneId, now: Time) -> LinkId {
        match self.lanes[lane]
            .links
            .last()
            .copied()
            .filter(|link| !self.links[*link].is_retiring)
        {
            Some(link) if now - self.links[link].opened_at < DATAGRAM_SOCKET_LIFE => link,
            aged => {
                let fresh = self.open_link(lane, now);
                aged.into_iter().for_each(|link| self.retire(link));
                fresh
            }
        }
    }

    /// The first link that is flowing, so that queries share writes. Else a new one, else the least busy.
    pub(super) fn stream_link(
        &mut self,
        lane: LaneId,
        class: Class,
        is_retry: bool,
        now: Time,
    ) -> Option<LinkId> {
        let Lane { key, links, .. } = &self.lanes[lane];
        let (server_id, server) = (key.server, &self.servers[key.server]);
        let usable = || {
            links
                .iter()
                .map(|id| (*id, &self.links[*id]))
                .filter(|(_, link)| link.takes(class))
        };
        let least_busy = || usable().min_by_key(|(_, link)| (link.replies == 0, link.live));
        // A new link may be one that the backend accepts and never serves, which a retry cannot afford.
        let proven = if is_retry {
            least_busy().filter(|(_, link)| link.replies > 0)
        } else {
            None
        };
        if let Some((id, _)) =
            proven.or_else(|| usable().find(|(_, link)| link.is_flowing(server, now)))
        {
            return Some(id);
        }
        let (fallback, _) = least_busy()?;
        let may_grow = server.waiting_lanes() == 0 && self.unproven_links(lane) < MAX_UNPROVEN;
        Some(if may_grow && self.claim_spare(server_id, now) {
            self.open_link(lane, now)
        } else {
            fallback
        })
    }

    pub(super) fn unproven_links(&self, lane: LaneId) -> usize {
        self.lanes[lane]
            .links
            .iter()
            .filter(|link| self.links[**link].replies == 0)
            .count()
    }

    /// A stream link needs a connection claimed first.
    pub(super) fn open_link(&mut self, lane_id: LaneId, now: Time) -> LinkId {
        let lane = &mut self.lanes[lane_id];
        let id = self.links.insert(Link {
            lane: lane_id,
            server: lane.key.server,
            class: Class::Shared,
            output: Vec::new(),
            input: Deframer::default(),
            reserved: HashMap::new(),
            live: 0,
            sent: 0,
            replies: 0,
            latest_answered: 0,
            opened_at: now,
            replied_at: Time::default(),
            active_at: now,
            was_slow: false,
            is_connected: false,
            is_retiring: false,
            is_stalled: false,
        });
        lane.links.push(id);
        let server = &mut self.servers[lane.key.server];
        if !lane.key.datagram {
            server.links.push(id);
            *server.holdings.entry(lane.key.tenant.1).or_default() += 1;
            self.stats.opened.add(1);
        }
        self.housekeeping_due = self.housekeeping_due.min(now + HOUSEKEEPING_INTERVAL);
        let header = lane
            .key
            .header
            .map(|(source, destination)| proxy::header(source, destination))
            .unwrap_or_default();
        self.io.open(
            id,
            Dial {
                server: server.plan.server.clone(),
                datagram: lane.key.datagram,
                header,
            },
        );
        id
    }

    pub(super) fn send(&mut self, id: FlightId, link_id: LinkId, class: Class, now: Time) {
        let (flight, link) = (&mut self.flights[id], &mut self.links[link_id]);
        let key = &self.lanes[link.lane].key;
        let mut wire_id = link.sent as u16;
        while {
            if key.datagram {
                wire_id = self.random.next_u32() as u16;
            }
            link.reserved.contains_key(&wire_id)
        } {
            wire_id = wire_id.wrapping_add(1);
        }
        if link.output.is_empty() {
            self.io.wake(link_id);
        }
        outbound(
            &self.snapshot,
            &self.snapshot.pools[flight.pool],
            flight.query(),
            &flight.client,
        )
        .write_frame(&mut link.output, wire_id);
        link.reserved.insert(
            wire_id,
            Attempt {
                flight: id,
                sequence: link.sent,
                sent_at: now,
            },
        );
        flight.attempts.push(link_id);
        (flight.sends, flight.sent_at, flight.sequence, flight.queued) =
            (flight.sends + 1, now, link.sent, None);
        if link.live == 0 {
            (link.class, link.active_at) = (class, now);
        }
        link.live += 1;
        link.sent += 1;
        // Where tenants share a link and get different answers, no ID is used twice on it. Otherwise a reply that a
        // backend repeats late could match another tenant's query for the same name.
        let lifetime_sends = match key {
            LaneKey { datagram: true, .. } => DATAGRAMS_PER_SOCKET,
            LaneKey { keyed: true, .. } => 1 << 16,
            _ => u32::MAX,
        };
        link.is_retiring |= link.sent == lifetime_sends
            || link.reserved.len() - link.live as usize >= MAX_RESERVED / 2;
        self.servers[link.server].live += 1;
        self.stats.backend_queries.add(1);
    }

    /// Frames for the backend. The caller drains what it has written.
    pub fn output(&mut self, link: LinkId) -> Option<&mut Vec<u8>> {
        Some(&mut self.links.get_mut(link)?.output)
    }

    pub fn on_connected(&mut self, link: LinkId) {
        if let Some(link) = self.links.get_mut(link) {
            link.is_connected = true;
        }
    }

    /// Takes bytes from a stream. Gives whether more replies are expected on it.
    pub fn on_data(&mut self, id: LinkId, bytes: &[u8], now: Time) -> bool {
        let Some(link) = self.links.get_mut(id) else {
            return false;
        };
        let (mut input, lane) = (std::mem::take(&mut link.input), link.lane);
        input.feed(bytes, |message| {
            self.on_reply(id, message, now);
            true
        });
        self.after_progress(lane, now);
        self.links.get_mut(id).is_some_and(|link| {
            link.input = input;
            link.live > 0
        })
    }

    /// Takes one whole message from a backend.
    pub fn on_reply(&mut self, link_id: LinkId, message: &[u8], now: Time) {
        let Some(link) = self.links.get_mut(link_id) else {
            return;
        };
        let is_datagram = self.lanes[link.lane].key.datagram;
        let is_response = message.len() >= HEADER && get_u16(message, 2) & flag::QR != 0;
        let Some(&attempt) = is_response
            .then(|| link.reserved.get(&get_u16(message, 0)))
            .flatten()
        else {
            return self.stats.discarded_replies.add(1);
        };
        let is_truncated = is_datagram && get_u16(message, 2) & flag::TC != 0;
        let flight = self
            .flights
            .get(attempt.flight)
            .filter(|flight| flight.attempts.contains(&link_id));
        let mut reply = None;
        if let Some(flight) = flight {
            let edits = outbound(
                &self.snapshot,
                &self.snapshot.pools[flight.pool],
                flight.query(),
                &flight.client,
            );
            // A truncated datagram may stop anywhere, so only its question is checked.
            let salvage = |malformed: crate::wire::Malformed| {
                is_truncated.then(|| malformed.salvage(message))
            };
            reply = View::parse(message)
                .map_or_else(salvage, Some)
                .filter(|reply| {
                    answers(reply, &edits.query)
                        && edits.accepts(reply)
                        && (is_truncated || bare_form(reply, flight.ask().asker(), &mut self.reply))
                });
            if reply.is_none() {
                return self.stats.discarded_replies.add(1);
            }
        }

        if is_datagram {
            // The ID stays taken for the socket's life, since datagrams are duplicated.
            link.reserved.insert(
                get_u16(message, 0),
                Attempt {
                    flight: FlightId::default(),
                    ..attempt
                },
            );
        } else {
            link.reserved.remove(&get_u16(message, 0));
        }
        let server = &mut self.servers[link.server];
        server.reorders |= !is_datagram && attempt.sequence < link.latest_answered;
        (server.replied_at, server.suspect_until) = (now, Time::default());
        (link.replied_at, link.active_at, link.is_stalled) = (now, now, false);
        link.was_slow = now - attempt.sent_at > SLOW;
        link.latest_answered = link.latest_answered.max(attempt.sequence);
        link.replies = link.replies.saturating_add(1);
        match reply {
            Some(_) if is_truncated => self.retry_over_stream(attempt.flight, link_id, now),
            Some(reply) => self.answer_from_backend(attempt.flight, &reply, now),
            None => {}
        }
    }

    fn retry_over_stream(&mut self, id: FlightId, link: LinkId, now: Time) {
        let server = self.links[link].server;
        self.withdraw_attempt(id, link);
        let flight = &mut self.flights[id];
        if !std::mem::replace(&mut flight.needs_stream, true) {
            flight.sends = 0;
            self.stats.retries[Retry::Truncated as usize].add(1);
            self.place(id, server, Class::Shared, now);
        }
    }

    /// A flight stops waiting for one of its attempts on `link`.
    pub(super) fn withdraw_attempt(&mut self, id: FlightId, link: LinkId) {
        let attempts = &mut self.flights[id].attempts;
        attempts.remove(
            attempts
                .iter()
                .position(|known| *known == link)
                .expect("the flight was sent on this link"),
        );
        self.give_up_attempt(link);
    }

    pub(super) fn give_up_attempt(&mut self, id: LinkId) {
        let link = &mut self.links[id];
        let server = &mut self.servers[link.server];
        link.live -= 1;
        server.live -= 1;
        if link.live == 0 && server.waiting_lanes() > 0 {
            self.to_serve.push(link.server);
        }
        if link.live == 0 && link.is_retiring {
            self.close_link(id, Close::Retired);
        }
    }

    pub(super) fn retire(&mut self, id: LinkId) {
        self.links[id].is_retiring = true;
        if self.links[id].live == 0 {
            self.close_link(id, Close::Retired);
        }
    }

    /// Gives the flights that still waited on it, in the order that they were sent. The caller finds them another way.
    pub(super) fn close_link(&mut self, id: LinkId, why: Close) -> Vec<FlightId> {
        let link = self.links.remove(id).expect("a link closes once");
        let mut attempts: Vec<Attempt> = if link.live > 0 {
            link.reserved.into_values().collect()
        } else {
            Vec::new()
        };
        attempts.sort_unstable_by_key(|attempt| attempt.sequence);
        let mut orphans = Vec::new();
        for Attempt {
            flight: flight_id, ..
        } in attempts
        {
            if let Some(flight) = self
                .flights
                .get_mut(flight_id)
                .filter(|flight| flight.attempts.contains(&id))
            {
                flight.attempts.retain(|known| *known != id);
                orphans.push(flight_id);
            }
        }
        let (lane, server) = (&mut self.lanes[link.lane], &mut self.servers[link.server]);
        lane.links.retain(|known| *known != id);
        server.live -= link.live;
        if !lane.key.datagram {
            server.links.retain(|known| *known != id);
            server.plan.server.release_connection();
            server
                .holdings
                .entry(lane.key.tenant.1)
                .and_replace_entry_with(|_, held| (held > 1).then(|| held - 1));
            self.stats.closed[why as usize].add(1);
            self.to_serve.push(link.server);
        }
        self.io.close(id, why == Close::Evicted || link.is_stalled);
        self.review_lane(link.lane);
        orphans
    }

    pub(super) fn close_idle_links(&mut self, now: Time) {
        let is_idle = |link: &Link| link.live == 0 && now - link.active_at >= IDLE_LIFE;
        let idle: Vec<LinkId> = self
            .links
            .iter()
            .filter(|(_, link)| is_idle(link))
            .map(|(id, _)| id)
            .collect();
        for id in idle {
            self.close_link(id, Close::Idle);
        }
    }
}

/// Whether `reply` is to `query`. Some servers leave the question out of an error.
fn answers(reply: &View<'_>, query: &View<'_>) -> bool {
    let is_error = !rcode::is_answer(reply.rcode()) || reply.flags() & flag::TC != 0;
    (reply.same_question(query) || (reply.question().is_empty() && is_error))
        && reply.opcode() == query.opcode()
        && (query.layout.signed || !reply.layout.signed)
}

/// Writes `reply` without its OPT, and with the question if it had none.
fn bare_form(reply: &View<'_>, asker: crate::wire::Asker<'_>, out: &mut Vec<u8>) -> bool {
    out.clear();
    if reply.question().is_empty() {
        asker.start(out, reply.flags() & (flag::RA | flag::TC));
        return true;
    }
    reply.write_bare(out).is_some()
}

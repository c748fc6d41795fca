//! Shares a backend's `max_connections` among workers, and among the lanes that wait for one.

use std::time::Duration;

use super::flight::FlightId;
use super::links::{Class, LaneId, LinkId, ServerId};
use super::{Engine, Io};
use crate::policy::Policies;
use crate::stats::Close;
use crate::time::Time;

/// How long a busy link keeps its connection once others wait.
const TURN: Duration = Duration::from_millis(50);
/// How often waiting lanes look again, for a turn that has run out or a connection that another worker gave up.
const LOOK_AGAIN: Duration = Duration::from_millis(4);
/// Solo queries stop opening links while this many of their lane's have yet to give a reply.
const MAX_UNPROVEN_SOLO: usize = 16;

const CLASSES: [Class; 3] = [Class::Shared, Class::Quarantined, Class::Solo];
const HAS_NONE: usize = 0;
const HAS_SOME: usize = 1;

impl<I: Io, P: Policies> Engine<I, P> {
    pub(super) fn enqueue(&mut self, id: FlightId, lane: LaneId, class: Class) {
        self.flights[id].queued = Some(lane);
        self.lanes[lane].waiting[class as usize].push_back(id);
        self.review_lane(lane);
    }

    /// Lines a lane up for a turn if it has queries waiting, and forgets it if it has nothing at all.
    pub(super) fn review_lane(&mut self, id: LaneId) {
        let lane = &mut self.lanes[id];
        if lane.awaits_turn {
            return;
        }
        if lane.waiting.iter().any(|queue| !queue.is_empty()) {
            let server = &mut self.servers[lane.key.server];
            server.turns[usize::from(server.holdings.contains_key(&lane.key.tenant.1))]
                .push_back(id);
            lane.awaits_turn = true;
            self.to_serve.push(lane.key.server);
        } else if lane.links.is_empty() {
            self.lane_ids.remove(&lane.key);
            self.lanes.remove(id);
        }
    }

    /// A link of this lane gave replies, so it may have room.
    pub(super) fn after_progress(&mut self, lane: LaneId, now: Time) {
        let Some(state) = self.lanes.get(lane) else {
            return;
        };
        let server = state.key.server;
        if state.waiting.iter().any(|queue| !queue.is_empty()) {
            self.send_waiting(lane, now);
            self.review_lane(lane);
        }
        if self.is_scarce(server) {
            self.turns_due = self.turns_due.min(now + LOOK_AGAIN);
        }
    }

    /// Sends what the lane's links can take. Gives the first class that still has to wait.
    fn send_waiting(&mut self, lane: LaneId, now: Time) -> Option<Class> {
        let mut stuck = None;
        for class in CLASSES {
            while let Some(&id) = self.lanes[lane].waiting[class as usize].front() {
                if self
                    .flights
                    .get(id)
                    .is_some_and(|flight| flight.queued == Some(lane))
                {
                    let Some(link) = self.stream_link(lane, class, false, now) else {
                        stuck = stuck.or(Some(class));
                        break;
                    };
                    self.send(id, link, class, now);
                }
                self.lanes[lane].waiting[class as usize].pop_front();
            }
        }
        stuck
    }

    /// The two queues alternate, so a tenant with a thousand waiting lanes delays one that has none by a single turn.
    pub(super) fn serve_turns(&mut self, server: ServerId, now: Time) {
        let mut blocked_queues = 0;
        while blocked_queues < 2 {
            let Some(state) = self.servers.get_mut(server) else {
                return;
            };
            let queue = state.next_turn;
            state.next_turn ^= 1;
            blocked_queues = if self.serve_turn(server, queue, now) {
                0
            } else {
                blocked_queues + 1
            };
        }
        if self.servers[server].waiting_lanes() > 0 {
            self.turns_due = self.turns_due.min(now + LOOK_AGAIN);
            self.end_a_turn(server, now);
        }
    }

    /// Gives whether the queue moved.
    fn serve_turn(&mut self, server: ServerId, queue: usize, now: Time) -> bool {
        let Some(&lane) = self.servers[server].turns[queue].front() else {
            return false;
        };
        let has_none = !self.servers[server]
            .holdings
            .contains_key(&self.lanes[lane].key.tenant.1);
        let stuck = self.send_waiting(lane, now);
        if stuck == Some(Class::Solo) && self.unproven_links(lane) >= MAX_UNPROVEN_SOLO {
            // It lines up again when one of those links replies or closes.
            self.servers[server].turns[queue].pop_front();
            self.lanes[lane].awaits_turn = false;
            return true;
        }
        if stuck.is_some() && (has_none || queue == HAS_SOME) {
            if !self.claim_spare(server, now)
                && !self.claim_by_force(server, has_none && queue == HAS_NONE, now)
            {
                return false;
            }
            self.open_link(lane, now);
            self.send_waiting(lane, now);
        }
        self.servers[server].turns[queue].pop_front();
        self.lanes[lane].awaits_turn = false;
        self.review_lane(lane);
        true
    }

    /// Claims a connection that is free, or that the least recently used idle link holds.
    pub(super) fn claim_spare(&mut self, server: ServerId, now: Time) -> bool {
        if self.claim_free(server, now) {
            return true;
        }
        let idle = self.links_of(server).filter(|id| self.links[*id].live == 0);
        let Some(oldest) = idle.min_by_key(|id| self.links[*id].active_at) else {
            return false;
        };
        self.close_link(oldest, Close::Evicted);
        self.claim_free(server, now)
    }

    fn claim_free(&mut self, server: ServerId, now: Time) -> bool {
        let (share, is_scarce) = (self.share(server).max(1), self.is_scarce(server));
        if self.servers[server].links.len() >= share || self.yields(server, now) {
            return false;
        }
        let state = &mut self.servers[server];
        let is_claimed = state
            .plan
            .server
            .claim_connection(state.plan.max_connections);
        state.has_turn_since =
            (is_scarce && is_claimed).then(|| state.has_turn_since.unwrap_or(now));
        if is_scarce && !is_claimed {
            state.plan.server.ask_for_connection();
        }
        is_claimed
    }

    /// Whether this worker stands back, because it has had its turn at a scarce connection and another has asked.
    fn yields(&mut self, server: ServerId, now: Time) -> bool {
        let state = &mut self.servers[server];
        if state
            .has_turn_since
            .is_some_and(|since| now - since >= TURN)
            && state.plan.server.take_request()
        {
            (state.has_turn_since, state.yields_until) = (None, now + LOOK_AGAIN * 3);
        }
        now < state.yields_until
    }

    /// Takes a busy link's connection: one that has stalled or, for a tenant that has none, another tenant's extra.
    fn claim_by_force(&mut self, server: ServerId, has_none: bool, now: Time) -> bool {
        let holdings = &self.servers[server].holdings;
        let may_take_extra = has_none && holdings.len() < self.servers[server].links.len();
        let gives_way = |id: &LinkId| {
            let link = &self.links[*id];
            link.is_stalled || (may_take_extra && holdings[&self.lanes[link.lane].key.tenant.1] > 1)
        };
        let victim = self
            .links_of(server)
            .filter(gives_way)
            .min_by_key(|id| (!self.links[*id].is_stalled, self.links[*id].live));
        let Some(victim) = victim else { return false };
        self.evict(victim);
        self.claim_free(server, now)
    }

    /// Closes a link through no fault of its queries, and sends them again.
    pub(super) fn evict(&mut self, link: LinkId) {
        let (class, has_stalled) = (self.links[link].class, self.links[link].is_stalled);
        for id in self.close_link(link, Close::Evicted) {
            let flight = &mut self.flights[id];
            flight.sends -= u8::from(!has_stalled && flight.sends > 0);
            if flight.attempts.is_empty()
                && flight.queued.is_none()
                && flight.sends < super::retry::MAX_SENDS
            {
                self.to_dispatch.push_back((id, class));
            }
        }
    }

    /// Retires the link that has held its connection longest, unless enough are retiring already.
    fn end_a_turn(&mut self, server: ServerId, now: Time) {
        let retiring = self
            .links_of(server)
            .filter(|id| self.links[*id].is_retiring)
            .count();
        let oldest = self
            .links_of(server)
            .find(|id| !self.links[*id].is_retiring);
        if let Some(oldest) = oldest.filter(|id| now - self.links[*id].opened_at >= TURN)
            && retiring < self.servers[server].waiting_lanes()
        {
            self.retire(oldest);
        }
    }

    pub(super) fn review_turns(&mut self, now: Time) {
        self.turns_due = Time::NEVER;
        for server in self.servers.keys().collect::<Vec<_>>() {
            if let (true, Some(&link)) =
                (self.is_scarce(server), self.servers[server].links.first())
            {
                self.share_scarce_link(server, link, now);
            }
            if self.servers[server].waiting_lanes() > 0 {
                self.to_serve.push(server);
            }
        }
    }

    /// With fewer connections than workers, a worker keeps one only while it is busy and no other asks.
    fn share_scarce_link(&mut self, server: ServerId, link: LinkId, now: Time) {
        self.turns_due = now + LOOK_AGAIN;
        // After the cap was lowered, a link may be held without a turn having begun.
        self.servers[server].has_turn_since.get_or_insert(now);
        if self.yields(server, now) {
            self.servers[server].yields_until = now + LOOK_AGAIN * 3;
            self.retire(link);
        } else if self.links[link].live == 0 && now - self.links[link].active_at >= LOOK_AGAIN {
            self.close_link(link, Close::Idle);
        }
    }

    /// Gives up what is over this worker's share, after the cap was lowered.
    pub(super) fn keep_to_share(&mut self, server: ServerId, now: Time) {
        for link in self
            .links_of(server)
            .skip(self.share(server).max(1))
            .collect::<Vec<_>>()
        {
            self.retire(link);
        }
        if self.is_scarce(server) {
            self.turns_due = now;
        }
    }

    /// Oldest first.
    fn links_of(&self, server: ServerId) -> impl Iterator<Item = LinkId> {
        self.servers[server].links.iter().copied()
    }

    fn share(&self, server: ServerId) -> usize {
        let (cap, seat) = (self.servers[server].plan.max_connections, self.seat);
        (cap / seat.workers + u32::from(seat.index < cap % seat.workers)) as usize
    }

    fn is_scarce(&self, server: ServerId) -> bool {
        self.servers[server].plan.max_connections < self.seat.workers
    }
}

//! What happens to a query whose backend is dead, closes, or stays silent.
//!
//! Moving a query from a backend that failed to one that is answering is free: it is the load that failover would
//! bring anyway. Every other retry draws on the pool's budget, so that retries cannot swamp a sick pool.

use std::time::Duration;

use super::flight::{CacheRole, Flight, FlightId};
use super::links::{Class, LinkId, ServerId};
use super::{Engine, Io};
use crate::outcome::Reason;
use crate::policy::Policies;
use crate::stats::{Close, Retry};
use crate::time::Time;

/// RFC 9520 §3.1.
pub(super) const MAX_SENDS: u8 = 3;
const SUSPICION: Duration = Duration::from_secs(1);
/// RFC 8767 §5.
const STALE_AFTER: Duration = Duration::from_millis(1800);
/// Looking over all flights takes time, so it is done no more often than this.
const SCAN_INTERVAL: Duration = Duration::from_millis(4);

#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Stage {
    Deadline,
    /// If it is stuck behind another query on a backend that answers in order, it gets a link of its own.
    Spread,
    /// It is sent again, elsewhere if possible. The first reply to any send counts.
    Hedge,
    Stale,
}

impl<T> Flight<T> {
    pub fn schedule(&mut self, now: Time) {
        let span = self.deadline - self.started;
        let at_percent =
            |percent| self.started + Duration::from_nanos(span.as_nanos() as u64 / 100 * percent);
        let stale_at = if self.cache.is_some() {
            self.started + STALE_AFTER
        } else {
            Time::NEVER
        };
        let stages = [
            (at_percent(25), Stage::Spread),
            (at_percent(45), Stage::Hedge),
            (at_percent(72), Stage::Hedge),
            (stale_at, Stage::Stale),
        ];
        (self.due, self.stage) = stages
            .into_iter()
            .filter(|(at, _)| *at > now)
            .fold((self.deadline, Stage::Deadline), Ord::min);
    }
}

impl<I: Io, P: Policies> Engine<I, P> {
    /// One pass over all flights takes the place of a timer for each. While backends answer, it runs twice a second.
    pub(super) fn review_flights(&mut self, now: Time) {
        let due: Vec<FlightId> = self
            .flights
            .iter()
            .filter(|(_, flight)| flight.due <= now)
            .map(|(id, _)| id)
            .collect();
        for id in due {
            let Some(flight) = self.flights.get_mut(id) else {
                continue;
            };
            let (stage, due) = (flight.stage, flight.due);
            flight.schedule(due);
            match stage {
                _ if now >= flight.deadline => {
                    let waited_for_backend =
                        flight.sends > 0 || matches!(flight.cache, Some(CacheRole::Parked { .. }));
                    self.note_silence(id, now);
                    self.fail(
                        id,
                        if waited_for_backend {
                            Reason::Timeout
                        } else {
                            Reason::NoBackend
                        },
                        now,
                    );
                }
                Stage::Stale => self.serve_stale(id, now),
                _ if matches!(flight.cache, Some(CacheRole::Parked { .. })) => {}
                Stage::Spread => self.spread(id, now),
                Stage::Hedge | Stage::Deadline => self.hedge(id, now),
            }
        }
        let next = self.flights.values().map(|flight| flight.due).min();
        self.flights_due = next.map_or(Time::NEVER, |next| next.max(now + SCAN_INTERVAL));
    }

    fn spread(&mut self, id: FlightId, now: Time) {
        let flight = &self.flights[id];
        let (&[link], 1, None) = (&flight.attempts[..], flight.sends, flight.queued) else {
            return;
        };
        let link = &self.links[link];
        let (server, state) = (link.server, &self.servers[link.server]);
        let is_stuck = !state.reorders
            && !self.lanes[link.lane].key.datagram
            && flight.sequence > link.replies;
        if is_stuck && state.is_answering(now) && self.may_retry(id, Retry::Queued, false, now) {
            self.place(id, server, Class::Solo, now);
        }
    }

    fn hedge(&mut self, id: FlightId, now: Time) {
        let is_link_silent = self.note_silence(id, now);
        let flight = &self.flights[id];
        let queued_at = flight
            .queued
            .and_then(|lane| self.lanes.get(lane))
            .map(|lane| lane.key.server);
        let last_link = flight.attempts.last().map(|link| &self.links[*link]);
        let (last_server, last_class) = last_link.map_or((queued_at, Class::Shared), |link| {
            (Some(link.server), link.class)
        });
        // A query that may be making backends close stays away from fresh ones.
        let class = if last_class == Class::Quarantined {
            Class::Solo
        } else {
            Class::Shared
        };
        let was_sent = !flight.attempts.is_empty();
        if flight.sends >= MAX_SENDS {
            return;
        }
        let Some(server) = self
            .pick(id, last_server, now)
            .filter(|server| was_sent || Some(*server) != queued_at)
        else {
            return;
        };
        let is_free = !was_sent || (is_link_silent && self.servers[server].is_answering(now));
        if self.may_retry(id, Retry::Silent, is_free, now) {
            self.place(id, server, class, now);
        }
    }

    /// Casts suspicion on the links and servers that have given no reply at all while this flight waited. Gives
    /// whether there was such a link.
    fn note_silence(&mut self, id: FlightId, now: Time) -> bool {
        let flight = &self.flights[id];
        let mut is_any_silent = false;
        // A send from a moment ago proves nothing, so only the first is judged then.
        let is_last_young = now - flight.sent_at < (flight.deadline - flight.started) / 8;
        let judged = flight.attempts.len().saturating_sub(is_last_young.into());
        let since = now
            .0
            .saturating_sub(((flight.deadline - flight.started) / 4).as_nanos() as u64);
        for link in &flight.attempts[..judged] {
            let link = &mut self.links[*link];
            if link.replied_at.0 <= since.min(flight.sent_at.0) || link.replies == 0 {
                (link.is_stalled, link.is_retiring, is_any_silent) = (true, true, true);
                let server = &mut self.servers[link.server];
                if server.replied_at.0 <= since {
                    server.suspect_until = now + SUSPICION;
                }
            }
        }
        is_any_silent
    }

    /// The connection failed, or the backend closed it.
    pub fn on_closed(&mut self, id: LinkId, now: Time) {
        let Some(link) = self.links.get(id) else {
            return;
        };
        let server = link.server;
        // A UDP socket "closes" when the port is reported unreachable.
        let was_reached = link.is_connected && !self.lanes[link.lane].key.datagram;
        let class = link.class;
        if !was_reached {
            self.servers[server].suspect_until = now + SUSPICION;
        }
        for flight in self.close_link(
            id,
            if was_reached {
                Close::Peer
            } else {
                Close::Unreachable
            },
        ) {
            if was_reached {
                self.resend(flight, server, now)
            } else {
                self.try_next_server(flight, server, class)
            }
        }
    }

    fn try_next_server(&mut self, id: FlightId, failed: ServerId, class: Class) {
        let flight = &mut self.flights[id];
        let members = self.pools[flight.pool as usize].servers.iter().enumerate();
        flight.unreachable |= members
            .filter(|(_, server)| **server == failed)
            .fold(0, |bits, (at, _)| bits | 1 << at);
        flight.sends = flight.sends.saturating_sub(1);
        if flight.attempts.is_empty() && flight.queued.is_none() {
            self.stats.retries[Retry::Unreachable as usize].add(1);
            self.to_dispatch.push_back((id, class));
        }
    }

    /// Any query of a closed link may be what closed it. Their second send is apart from fresh queries, and their
    /// last is alone, where only the guilty one can fail.
    fn resend(&mut self, id: FlightId, closed_by: ServerId, now: Time) {
        let flight = &self.flights[id];
        if !flight.attempts.is_empty() || flight.queued.is_some() {
            return;
        }
        let class = if flight.sends + 1 >= MAX_SENDS {
            Class::Solo
        } else {
            Class::Quarantined
        };
        let server = if flight.sends < MAX_SENDS {
            self.pick(id, Some(closed_by), now)
        } else {
            None
        };
        match server {
            Some(server)
                if self.may_retry(
                    id,
                    Retry::Closed,
                    self.servers[server].is_answering(now),
                    now,
                ) =>
            {
                self.place(id, server, class, now);
            }
            _ => self.fail(id, Reason::NoBackend, now),
        }
    }

    fn may_retry(&mut self, id: FlightId, why: Retry, is_free: bool, now: Time) -> bool {
        let is_allowed = is_free || self.pools[self.flights[id].pool as usize].take_retry(now);
        self.stats.retries[if is_allowed { why } else { Retry::OverBudget } as usize].add(1);
        is_allowed
    }
}

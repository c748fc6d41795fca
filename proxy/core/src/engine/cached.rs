//! The engine's side of the cache: keys, hits, identical misses that share one fetch, and stale answers.

use std::time::Duration;

use super::flight::{Ask, CacheRole, FlightId, Waiter, header_addresses, outbound};
use super::{Engine, Io};
use crate::cache::{Cache, Fetched, Key, Lookup, Request, Stored};
use crate::net::address_bits;
use crate::outcome::Reason;
use crate::plan::Snapshot;
use crate::policy::Policies;
use crate::rules::Identity;
use crate::stats::CacheEvent;
use crate::time::Time;
use crate::wire::{Outbound, View, edns, flag, get_u16, rcode};

/// A parked query looks again after an eighth of its wait so far, but no sooner than this.
const SHORTEST_PARKING: Duration = Duration::from_millis(1);

/// One query's place in its tenant's cache.
struct Place<'a> {
    cache: &'a Cache,
    key: Key,
    request: Request,
    edits: Outbound<'a>,
}

impl<'a> Place<'a> {
    /// Gives nothing for a query whose answer may depend on more than a key holds.
    fn of(snapshot: &'a Snapshot, ask: &Ask<'a>, now: Time) -> Option<Self> {
        let (query, pool) = (ask.query, &snapshot.pools[ask.pool?]);
        let edits = outbound(snapshot, pool, query, ask.client);
        if query.layout.signed || query.has_other_records() || edits.relays_options() {
            return None;
        }
        let mut key = Key::from_slice(query.question());
        key[..query.name().len()].make_ascii_lowercase();
        key.extend_from_slice(&query.flags().to_ne_bytes());
        key.extend_from_slice(&query.edns_flags().to_ne_bytes());
        key.extend_from_slice(&pool.epoch.to_ne_bytes());
        if pool.spec.identity != Identity::None {
            key.extend_from_slice(&address_bits(ask.client.asked.ip()).to_ne_bytes());
        }
        if let Some((source, destination)) =
            header_addresses(pool.spec.identity, ask.client).filter(|(a, b)| a != b)
        {
            key.extend_from_slice(&address_bits(source.ip()).to_ne_bytes());
            key.extend(
                [source.port(), destination.port()]
                    .into_iter()
                    .flat_map(u16::to_ne_bytes),
            );
        }
        if let Some(subnet) = edits.subnet {
            let mut option = Vec::new();
            subnet.write(&mut option, 0);
            key.extend_from_slice(&option);
            key.push(option.len() as u8);
        }
        let wants_recursion = query.flags() & flag::RD != 0;
        let request = Request {
            now,
            quota: snapshot.cache_quota,
            stale_for: Duration::from_secs(if wants_recursion {
                pool.spec.stale_seconds.0.into()
            } else {
                0
            }),
            timeout: pool.timeout(),
            pool_is_down: pool.is_down(),
        };
        Some(Self {
            cache: &snapshot.tenants[ask.trail.tenant?].state.cache,
            key,
            request,
            edits,
        })
    }

    fn settle(&self, role: Option<CacheRole>, fetched: impl FnOnce() -> Fetched) {
        if let Some(CacheRole::Fetching(lease)) = role {
            self.cache
                .settle(&self.key, lease, fetched(), &self.request);
        }
    }
}

impl<I: Io, P: Policies> Engine<I, P> {
    /// `awaited` is the lease of the fetch that this query has been waiting for.
    pub(super) fn try_cache(
        &mut self,
        ask: &Ask<'_>,
        waiter: Waiter<I::Token>,
        awaited: Option<Time>,
        now: Time,
    ) {
        let snapshot = self.snapshot.clone();
        let Some(place) = Place::of(&snapshot, ask, now) else {
            self.count_cache(CacheEvent::Bypass);
            return self.launch(ask, waiter, None, now);
        };
        let lookup = place
            .cache
            .lookup(&place.key, &place.request, &mut self.reply);
        if awaited.is_none() {
            self.count_cache(match lookup {
                Lookup::Found { stale: true, .. } => CacheEvent::Stale,
                Lookup::Found { .. } | Lookup::Failed(_) => CacheEvent::Hit,
                Lookup::Wait(_) => CacheEvent::Joined,
                Lookup::Fetch => CacheEvent::Miss,
            });
        }
        let fetching = Some(CacheRole::Fetching(place.request.lease()));
        match lookup {
            Lookup::Found { refresh, .. } => {
                self.answer_from_cache(ask, waiter, &place, lookup, now);
                if refresh {
                    self.count_cache(CacheEvent::Refresh);
                    self.launch(
                        &Ask {
                            started: now,
                            ..*ask
                        },
                        Waiter::Nobody,
                        fetching,
                        now,
                    );
                }
            }
            Lookup::Failed(reason) => self.answer_locally(ask, waiter, reason.into(), now),
            // The awaited answer could not be kept. Waiting for the next would serve these queries one at a time.
            Lookup::Wait(lease) if awaited.is_some_and(|awaited| awaited != lease) => {
                self.launch(ask, waiter, None, now)
            }
            Lookup::Wait(lease) => {
                let check_at = now + ((now - ask.started) / 8).max(SHORTEST_PARKING);
                self.launch(
                    ask,
                    waiter,
                    Some(CacheRole::Parked { lease, check_at }),
                    now,
                );
            }
            Lookup::Fetch => self.launch(ask, waiter, fetching, now),
        }
    }

    /// The fetch may be another worker's, so parked queries look for themselves instead of being woken.
    pub(super) fn review_parked(&mut self, now: Time) {
        self.parked_due = Time::NEVER;
        for id in std::mem::take(&mut self.parked) {
            let Some(CacheRole::Parked { lease, check_at }) =
                self.flights.get(id).and_then(|flight| flight.cache)
            else {
                continue;
            };
            if now < check_at {
                self.parked.push(id);
                self.parked_due = self.parked_due.min(check_at);
            } else {
                let mut flight = self.land(id);
                let waiter = flight.take_waiter();
                self.try_cache(&flight.ask(), waiter, Some(lease), now);
            }
        }
    }

    /// Tells the cache of a backend's reply, whose bare form is in `self.reply`. Gives the waiter back unless a stale
    /// answer served it better.
    pub(super) fn feed_cache(
        &mut self,
        ask: &Ask<'_>,
        waiter: Waiter<I::Token>,
        role: Option<CacheRole>,
        reply: &View<'_>,
        now: Time,
    ) -> Option<Waiter<I::Token>> {
        let snapshot = self.snapshot.clone();
        let Some(place) = role.and_then(|_| Place::of(&snapshot, ask, now)) else {
            return Some(waiter);
        };
        if rcode::is_answer(reply.rcode()) {
            let scope = edns::find(reply.options(), edns::SUBNET)
                .and_then(|payload| payload.get(3))
                .map_or(0, |scope| *scope);
            place.settle(role, || {
                Stored::new(&self.reply, scope, now).map_or(Fetched::Uncacheable, Fetched::Answer)
            });
            return Some(waiter);
        }
        let has_stale = place
            .cache
            .last_resort(&place.key, &place.request, &mut Vec::new())
            .is_some();
        if has_stale || reply.rcode() == rcode::SERVFAIL {
            return self.fall_back_on_cache(ask, waiter, role, Reason::BackendFailure, now);
        }
        place.settle(role, || Fetched::Abandoned);
        Some(waiter)
    }

    /// Notes a failed fetch, and answers from what the cache still holds. Gives the waiter back if it holds nothing.
    pub(super) fn fall_back_on_cache(
        &mut self,
        ask: &Ask<'_>,
        waiter: Waiter<I::Token>,
        role: Option<CacheRole>,
        reason: Reason,
        now: Time,
    ) -> Option<Waiter<I::Token>> {
        let snapshot = self.snapshot.clone();
        let Some(place) = role.and_then(|_| Place::of(&snapshot, ask, now)) else {
            return Some(waiter);
        };
        place.settle(role, || Fetched::Failed(reason));
        let Some(found) = place
            .cache
            .last_resort(&place.key, &place.request, &mut self.reply)
        else {
            return Some(waiter);
        };
        self.answer_from_cache(ask, waiter, &place, found, now);
        None
    }

    /// Answers a slow flight's client from the cache if it can. The flight goes on, for the cache's sake.
    pub(super) fn serve_stale(&mut self, id: FlightId, now: Time) {
        let snapshot = self.snapshot.clone();
        let flight = &mut self.flights[id];
        let (bytes, client) = (flight.query().bytes.to_vec(), flight.client);
        let Ask {
            query: View { layout, .. },
            started,
            trail,
            pool,
            ..
        } = flight.ask();
        let ask = Ask {
            query: View {
                bytes: &bytes,
                layout,
            },
            client: &client,
            started,
            trail,
            pool,
        };
        if let Some(place) = Place::of(&snapshot, &ask, now)
            && let Some(found) =
                place
                    .cache
                    .last_resort(&place.key, &place.request, &mut self.reply)
        {
            let waiter = flight.take_waiter();
            self.answer_from_cache(&ask, waiter, &place, found, now);
        }
    }

    pub(super) fn abandon_fetch(&self, ask: &Ask<'_>, role: Option<CacheRole>, now: Time) {
        if let Some(place) = role.and_then(|_| Place::of(&self.snapshot, ask, now)) {
            place.settle(role, || Fetched::Abandoned);
        }
    }

    fn answer_from_cache(
        &mut self,
        ask: &Ask<'_>,
        waiter: Waiter<I::Token>,
        place: &Place<'_>,
        found: Lookup,
        now: Time,
    ) {
        let Lookup::Found {
            stale,
            subnet_scope,
            ..
        } = found
        else {
            unreachable!("only a hit is answered from")
        };
        self.reply_options.clear();
        if let Some(subnet) = place.edits.subnet.filter(|_| place.edits.relays_subnet) {
            subnet.write(&mut self.reply_options, subnet_scope);
        }
        let code = get_u16(&self.reply, 2) & flag::RCODE;
        self.relay(
            ask,
            waiter,
            if stale { Reason::Stale } else { Reason::Cache },
            code,
            None,
            now,
        );
    }

    fn count_cache(&self, event: CacheEvent) {
        self.stats.cache[event as usize].add(1);
    }
}

//! Which of a pool's backends gets a query.

use std::time::Duration;

use smallvec::SmallVec;

use super::flight::FlightId;
use super::links::{Class, ServerId};
use super::{Engine, Io};
use crate::limits::Bucket;
use crate::outcome::Reason;
use crate::plan::Liveness;
use crate::policy::Policies;
use crate::rules::Balance;
use crate::time::Time;

/// The retry budget: this many a second, one more for every five queries, and up to a burst saved up.
const RETRIES_PER_SECOND: u64 = 10;
const QUERIES_PER_RETRY: u64 = 5;
const RETRY_BURST: u64 = 100;

/// One worker's view of a pool.
#[derive(Default)]
pub(super) struct PoolState {
    /// In the order of the plan's members.
    pub servers: Vec<ServerId>,
    /// Smooth weighted round robin: each turn adds its weight to every member, and takes the sum from the richest.
    credits: Vec<i64>,
    turn: usize,
    budget: Bucket,
}

impl PoolState {
    pub fn set_servers(&mut self, servers: Vec<ServerId>) {
        self.credits = vec![0; servers.len()];
        self.servers = servers;
    }

    pub fn earn_retry(&mut self) {
        self.budget
            .earn(1_000_000_000 / RETRIES_PER_SECOND / QUERIES_PER_RETRY);
    }

    pub fn take_retry(&mut self, now: Time) -> bool {
        self.budget.take(now, RETRIES_PER_SECOND, RETRY_BURST)
    }
}

impl<I: Io, P: Policies> Engine<I, P> {
    /// Finds a flight a server and a link, or fails it if no server is left.
    pub(super) fn dispatch(&mut self, id: FlightId, class: Class, now: Time) {
        let Some(flight) = self.flights.get(id) else {
            return;
        };
        let has_attempts = !flight.attempts.is_empty();
        let Some(server) = self.pick(id, None, now) else {
            if !has_attempts {
                self.fail(id, Reason::NoBackend, now);
            }
            return;
        };
        let state = &self.servers[server];
        // A pool that is all down is still tried, but its clients are not kept waiting for long.
        if state.plan.server.liveness() == Liveness::Dead
            && now - state.replied_at > Duration::from_secs(2)
        {
            let flight = &mut self.flights[id];
            flight.deadline = flight
                .deadline
                .min(now + self.snapshot.pools[flight.pool].timeout() / 4);
            flight.schedule(now);
            self.flights_due = self.flights_due.min(flight.due);
        }
        self.place(id, server, class, now);
    }

    /// Backends that are up come first, then those other than `avoid`, then those that have not just failed.
    pub(super) fn pick(
        &mut self,
        id: FlightId,
        avoid: Option<ServerId>,
        now: Time,
    ) -> Option<ServerId> {
        let flight = &self.flights[id];
        let (plan, pool) = (
            &self.snapshot.pools[flight.pool],
            &mut self.pools[flight.pool as usize],
        );
        if let [only] = pool.servers[..] {
            return (flight.unreachable == 0).then_some(only);
        }
        let rank = |member: usize| {
            let (id, state) = (pool.servers[member], &self.servers[pool.servers[member]]);
            (
                state.plan.server.liveness().is_down(),
                Some(id) == avoid,
                now < state.suspect_until,
            )
        };
        let reachable =
            || (0..pool.servers.len()).filter(|member| flight.unreachable >> member & 1 == 0);
        let best_rank = reachable().map(rank).min()?;
        let mut best: SmallVec<[usize; 8]> = reachable()
            .filter(|member| rank(*member) <= best_rank)
            .collect();
        if best.is_empty() {
            // A health check changed its mind between the two passes.
            best.extend(reachable());
        }
        let weight = |member: usize| plan.members[member].weight;
        let member = match plan.spec.balance {
            Balance::Failover => best[0],
            Balance::LeastOutstanding => {
                pool.turn = pool.turn.wrapping_add(1);
                let load = |member: usize| {
                    (u64::from(self.servers[pool.servers[member]].live) << 16)
                        / u64::from(weight(member))
                };
                best.iter()
                    .copied()
                    .cycle()
                    .skip(pool.turn % best.len())
                    .take(best.len())
                    .min_by_key(|member| load(*member))?
            }
            Balance::RoundRobin => {
                best.iter()
                    .for_each(|member| pool.credits[*member] += i64::from(weight(*member)));
                let richest = best
                    .iter()
                    .copied()
                    .max_by_key(|member| pool.credits[*member])?;
                pool.credits[richest] -= best
                    .iter()
                    .map(|member| i64::from(weight(*member)))
                    .sum::<i64>();
                richest
            }
            Balance::Hash => {
                let name = flight
                    .query()
                    .name()
                    .iter()
                    .map(|byte| u64::from(byte.to_ascii_lowercase()))
                    .fold(0, mix);
                let score = |member: usize| {
                    rendezvous(
                        name,
                        plan.members[member].server.key.address,
                        weight(member),
                    )
                };
                best.iter()
                    .copied()
                    .max_by(|a, b| score(*a).total_cmp(&score(*b)))?
            }
        };
        Some(pool.servers[member])
    }
}

/// Rendezvous hashing: a backend that comes or goes moves only its own names. It is unseeded, so that every worker
/// and every node agrees.
fn rendezvous(name: u64, address: std::net::SocketAddr, weight: u32) -> f64 {
    let bits = crate::net::address_bits(address.ip());
    let hash = [bits as u64, (bits >> 64) as u64, address.port().into()]
        .into_iter()
        .fold(name, mix);
    -f64::from(weight) / (((hash >> 11) + 1) as f64 / ((1u64 << 53) + 2) as f64).ln()
}

fn mix(state: u64, word: u64) -> u64 {
    let product = u128::from(state ^ word ^ 0x243f_6a88_85a3_08d3) * 0x9e37_79b9_7f4a_7c15;
    product as u64 ^ (product >> 64) as u64
}

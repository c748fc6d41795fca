//! Moves a worker to another snapshot. Once this returns, nothing more is served under the old one.

use std::rc::Rc;
use std::sync::Arc;

use hashbrown::HashMap;

use super::flight::{Ask, FlightId, Waiter};
use super::links::{LaneKey, LinkId, ServerId, ServerState};
use super::{Engine, Io};
use crate::pipeline::Trail;
use crate::plan::Snapshot;
use crate::policy::Policies;
use crate::stats::Close;
use crate::time::Time;

impl<I: Io, P: Policies> Engine<I, P> {
    /// A query in flight whose tenant, gates or pool changed is decided again, so it gets what a new one would.
    pub fn install(&mut self, next: Arc<Snapshot>, now: Time) {
        self.settle(now);
        let last = self.snapshot.clone();
        let is_affected = |tenant, pool| {
            !(last.tenants.agrees(&next.tenants, tenant)
                && last.pools.agrees(&next.pools, pool)
                && last.gates.get(&tenant) == next.gates.get(&tenant)
                && last.keyed_codes == next.keyed_codes)
        };
        let affected = self
            .flights
            .iter()
            .filter(|(_, flight)| is_affected(flight.tenant, flight.pool));
        let affected: Vec<FlightId> = affected.map(|(id, _)| id).collect();
        let landed: Vec<_> = affected.into_iter().map(|id| self.land(id)).collect();
        landed
            .iter()
            .for_each(|flight| self.abandon_fetch(&flight.ask(), flight.cache, now));

        self.snapshot = Rc::new(next.clone());
        self.policies.install(&next);
        self.flights_of.resize(next.tenants.span(), 0);
        self.adopt_servers(&last, &next, now);

        for mut flight in landed {
            match flight.take_waiter() {
                Waiter::Client(token) => self.admit(
                    Ask {
                        trail: Trail::default(),
                        pool: None,
                        ..flight.ask()
                    },
                    token,
                    false,
                    now,
                ),
                Waiter::Probe(token) => _ = self.io.reply(token, None),
                Waiter::Nobody => {}
            }
        }
        self.settle(now);
    }

    fn adopt_servers(&mut self, last: &Snapshot, next: &Snapshot, now: Time) {
        let mut gone: HashMap<u64, ServerId> = self
            .servers
            .iter()
            .map(|(id, state)| (state.plan.server.serial, id))
            .collect();
        let mut ids = HashMap::with_capacity(next.servers.len());
        for plan in &next.servers {
            let id = gone
                .remove(&plan.server.serial)
                .unwrap_or_else(|| self.servers.insert(ServerState::new(plan.clone())));
            self.servers[id].plan = plan.clone();
            self.keep_to_share(id, now);
            ids.insert(plan.server.serial, id);
        }
        self.pools.resize_with(next.pools.span(), Default::default);
        for pool in next
            .pools
            .iter()
            .filter(|pool| !last.pools.agrees(&next.pools, pool.slot))
        {
            self.pools[pool.slot as usize].set_servers(
                pool.members
                    .iter()
                    .map(|member| ids[&member.server.serial])
                    .collect(),
            );
        }

        // Every flight on these has landed, since its tenant or its pool changed.
        let is_orphan = |servers: &slotmap::SlotMap<ServerId, ServerState>, key: &LaneKey| {
            let (slot, serial) = key.tenant;
            !ids.contains_key(&servers[key.server].plan.server.serial)
                || (serial != 0
                    && next
                        .tenants
                        .get(slot)
                        .is_none_or(|tenant| tenant.serial != serial))
        };
        let orphans = self
            .links
            .iter()
            .filter(|(_, link)| is_orphan(&self.servers, &self.lanes[link.lane].key));
        for link in orphans.map(|(id, _)| id).collect::<Vec<LinkId>>() {
            self.close_link(link, Close::Retired);
        }
        self.servers
            .retain(|_, state| ids.contains_key(&state.plan.server.serial));
        if !gone.is_empty() {
            self.lanes
                .retain(|_, lane| self.servers.contains_key(lane.key.server));
            self.lane_ids
                .retain(|key, _| self.servers.contains_key(key.server));
        }
    }
}

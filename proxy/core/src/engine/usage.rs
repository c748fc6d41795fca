//! What each tenant has in flight on one worker, and what it has spent on retries, for each pool.

use std::time::Duration;

use slotmap::Key;
use smallvec::SmallVec;

use super::query::QueryId;
use crate::ids::{PoolSlot, Slot, TenantSlot};
use crate::limits::Bucket;
use crate::shares::Holdings;
use crate::snapshot::Snapshot;
use crate::time::Time;

/// Tenants are ranked in whole steps of this many queries, so most queries change no rank.
const RANK_STEP: u32 = 16;
/// A tenant's own retry budget: this many a second, one more for every five queries, and up to a
/// burst saved up.
const RETRIES_PER_SECOND: u64 = 1;
const QUERIES_PER_RETRY: u64 = 5;
const RETRY_BURST: u64 = 20;
/// How long a tenant that has run out of retries stays off the connections that tenants share.
const KEPT_APART_FOR: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Usage {
    /// By tenant slot.
    tenants: Vec<TenantUsage>,
    ranks: Holdings<TenantSlot>,
}

#[derive(Default)]
struct TenantUsage {
    in_flight: u32,
    pools: SmallVec<[PoolUsage; 1]>,
}

/// One tenant's use of one pool.
pub(super) struct PoolUsage {
    pool: PoolSlot,
    in_flight: u32,
    /// The ends of the list that its queries in flight form. Null if there are none.
    pub oldest: QueryId,
    pub newest: QueryId,
    retries: Bucket,
    apart_until: Time,
}

impl Usage {
    /// No tenant that changes has a query in flight.
    pub fn install(&mut self, last: &Snapshot, next: &Snapshot) {
        self.tenants
            .resize_with(next.tenants.span(), TenantUsage::default);
        for (index, usage) in self.tenants.iter_mut().enumerate() {
            if !last
                .tenants
                .agrees(&next.tenants, TenantSlot::from_index(index))
            {
                *usage = TenantUsage::default();
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.tenants.iter().all(|usage| usage.in_flight == 0) && self.ranks.total() == 0
    }

    #[inline]
    pub fn in_flight(&self, tenant: TenantSlot) -> u32 {
        self.tenants[tenant.index()].in_flight
    }

    #[inline]
    pub fn add_query(&mut self, tenant: TenantSlot, pool: PoolSlot) -> &mut PoolUsage {
        let usage = &mut self.tenants[tenant.index()];
        usage.in_flight += 1;
        if usage.in_flight.is_multiple_of(RANK_STEP) {
            self.ranks.add(tenant, 1);
        }
        let usage = usage.of(pool);
        usage.in_flight += 1;
        usage
            .retries
            .earn(1_000_000_000 / RETRIES_PER_SECOND / QUERIES_PER_RETRY);
        usage
    }

    #[inline]
    pub fn remove_query(&mut self, tenant: TenantSlot, pool: PoolSlot) -> &mut PoolUsage {
        let usage = &mut self.tenants[tenant.index()];
        if usage.in_flight.is_multiple_of(RANK_STEP) {
            self.ranks.remove(tenant, 1);
        }
        usage.in_flight -= 1;
        let usage = usage.of(pool);
        usage.in_flight -= 1;
        usage
    }

    pub fn of(&mut self, tenant: TenantSlot, pool: PoolSlot) -> &mut PoolUsage {
        self.tenants[tenant.index()].of(pool)
    }

    /// The tenant with most in flight, unless all have only a few.
    pub fn largest_tenant(&self) -> Option<TenantSlot> {
        self.ranks.largest().map(|(tenant, _)| tenant)
    }

    /// The pool for which `tenant` has most in flight.
    pub fn largest_pool(&self, tenant: TenantSlot) -> Option<&PoolUsage> {
        let pools = self.tenants[tenant.index()].pools.iter();
        pools.max_by_key(|usage| usage.in_flight)
    }
}

impl TenantUsage {
    #[inline]
    fn of(&mut self, pool: PoolSlot) -> &mut PoolUsage {
        let known = self.pools.iter().position(|usage| usage.pool == pool);
        let position = known.unwrap_or_else(|| self.add_pool(pool));
        &mut self.pools[position]
    }

    #[cold]
    fn add_pool(&mut self, pool: PoolSlot) -> usize {
        self.pools.push(PoolUsage {
            pool,
            in_flight: 0,
            oldest: QueryId::null(),
            newest: QueryId::null(),
            retries: Bucket::default(),
            apart_until: Time::default(),
        });
        self.pools.len() - 1
    }
}

impl PoolUsage {
    pub fn in_flight(&self) -> u32 {
        self.in_flight
    }

    pub fn take_retry(&mut self, now: Time) -> bool {
        self.retries.take(now, RETRIES_PER_SECOND, RETRY_BURST)
    }

    pub fn keep_apart(&mut self, now: Time) {
        self.apart_until = now + KEPT_APART_FOR;
    }

    pub fn is_kept_apart(&self, now: Time) -> bool {
        now < self.apart_until
    }
}

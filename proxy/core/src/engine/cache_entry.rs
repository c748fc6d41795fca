//! Which cache entry a query reads and fills.

use std::time::Duration;

use super::query::QueryContext;
use crate::cache::{Cache, FetchLock, FetchResult, Held, Hit, Key, Lookup, Request};
use crate::client::Client;
use crate::ids::{PoolSlot, TenantSlot};
use crate::net::address_bits;
use crate::rules::Identity;
use crate::snapshot::Snapshot;
use crate::time::Time;
use crate::upstream::{header_addresses, outbound};
use crate::wire::edns::Subnet;
use crate::wire::{MessageRef, Response, flag, get_u16};

/// What the cache holds for a query that `tenant` sends to `pool`.
pub fn peek_cache(
    snapshot: &Snapshot,
    query: MessageRef<'_>,
    client: &Client,
    tenant: TenantSlot,
    pool: PoolSlot,
    now: Time,
) -> Option<Held> {
    let mut context = QueryContext::new(query, client, now);
    context.matched.tenant = Some(tenant);
    context.pool = Some(pool);
    let entry = CacheEntry::of(snapshot, &context, now)?;
    entry.cache.peek(&entry.key, &entry.request)
}

/// One query's entry in its tenant's cache, which need not exist yet.
pub(super) struct CacheEntry<'a> {
    cache: &'a Cache,
    key: Key,
    request: Request,
    /// The client's own subnet, which a hit must carry back.
    echoed_subnet: Option<Subnet>,
}

impl<'a> CacheEntry<'a> {
    /// The key holds all that the backend is told. Gives nothing for a query that tells it more.
    pub fn of(snapshot: &'a Snapshot, context: &QueryContext<'_>, now: Time) -> Option<Self> {
        let QueryContext { query, client, .. } = *context;
        let pool = &snapshot.pools[context.pool?];
        let edits = outbound(snapshot, pool, query, client);
        if query.layout.signed || query.has_other_records() || edits.relays_options() {
            return None;
        }
        let mut key = Key::from_slice(query.question());
        key[..query.name().len()].make_ascii_lowercase();
        key.extend_from_slice(&query.flags().to_ne_bytes());
        key.extend_from_slice(&query.edns_flags().to_ne_bytes());
        key.extend_from_slice(&pool.epoch.to_bytes());
        if pool.config.identity != Identity::None {
            key.extend_from_slice(&address_bits(client.destination.ip()).to_ne_bytes());
        }
        if let Some((source, destination)) = header_addresses(pool.config.identity, client)
            && source != destination
        {
            key.extend_from_slice(&address_bits(source.ip()).to_ne_bytes());
            key.extend_from_slice(&source.port().to_ne_bytes());
            key.extend_from_slice(&destination.port().to_ne_bytes());
        }
        if let Some(subnet) = edits.subnet {
            let mut option = Vec::new();
            subnet.write(&mut option, 0);
            key.extend_from_slice(&option);
            key.push(option.len() as u8);
        }
        // RFC 8767 §5: a query that asks for no recursion gets nothing stale.
        let stale_seconds = match query.flags() & flag::RD {
            0 => 0,
            _ => pool.config.stale_seconds.0,
        };
        let request = Request {
            now,

            stale_for: Duration::from_secs(stale_seconds.into()),
            timeout: pool.timeout(),
            pool_is_down: false,
        };
        Some(Self {
            cache: &snapshot.tenants[context.matched.tenant?].state.cache,
            key,
            request,
            echoed_subnet: edits.subnet.filter(|_| edits.relays_subnet),
        })
    }

    /// Lets an expired answer serve without waiting for a backend.
    pub fn mark_pool_down(&mut self) {
        self.request.pool_is_down = true;
    }

    /// On a hit, fills `response`.
    #[inline]
    pub fn lookup(&self, response: &mut Response) -> Lookup {
        let lookup = self
            .cache
            .lookup(&self.key, &self.request, &mut response.message);
        if let Lookup::Hit(hit) = lookup {
            self.complete(hit, response);
        }
        lookup
    }

    /// Whatever is held, fresh or stale, for a query whose fetch failed or is slow.
    pub fn lookup_stale(&self) -> Option<(Hit, Response)> {
        let mut response = Response::default();
        let hit = self
            .cache
            .lookup_stale(&self.key, &self.request, &mut response.message)?;
        self.complete(hit, &mut response);
        Some((hit, response))
    }

    pub fn complete_fetch(&self, lock: FetchLock, result: FetchResult) {
        self.cache
            .complete_fetch(&self.key, lock, result, &self.request);
    }

    fn complete(&self, hit: Hit, response: &mut Response) {
        response.rcode = get_u16(&response.message, 2) & flag::RCODE;
        if let Some(subnet) = self.echoed_subnet {
            subnet.write(&mut response.options, hit.subnet_scope);
        }
    }
}

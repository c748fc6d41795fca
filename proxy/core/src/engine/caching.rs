//! The steps of a query to a caching pool: a hit, a miss that is fetched or coalesced, and a stale
//! answer.

use super::Engine;
use super::cache_entry::CacheEntry;
use super::coalescer::CoalescedMiss;
use super::in_flight::CacheRole;
use super::io::Io;
use super::query::{QueryContext, QueryId, ReplyTo};
use crate::cache::{FetchLock, FetchResult, Hit, Lookup, Stored};
use crate::outcome::Reason;
use crate::policy::Policies;
use crate::stats::CacheEvent;
use crate::time::Time;
use crate::wire::{MessageRef, Response, rcode};

impl<I: Io, P: Policies> Engine<I, P> {
    /// `awaited` is the lock of the fetch that this query has been waiting for, if it has.
    pub(super) fn try_cache(
        &mut self,
        context: &QueryContext<'_>,
        reply_to: ReplyTo<I::ReplyTarget>,
        awaited: Option<FetchLock>,
        now: Time,
    ) {
        let snapshot = self.snapshot.clone();
        let Some(mut entry) = CacheEntry::of(&snapshot, context, now) else {
            self.stats.count_cache(CacheEvent::Bypass);
            return self.forward(context, reply_to, CacheRole::Bypass, now);
        };
        if context
            .pool
            .is_some_and(|pool| self.balancer.is_down(pool, &self.connections))
        {
            entry.mark_pool_down();
        }
        let mut response = self.writer.blank();
        let lookup = entry.lookup(&mut response);
        if awaited.is_none() {
            self.stats.count_cache(match lookup {
                Lookup::Hit(hit) if hit.is_stale => CacheEvent::Stale,
                Lookup::Hit(_) | Lookup::Failed(_) => CacheEvent::Hit,
                Lookup::Wait(_) => CacheEvent::Joined,
                Lookup::Fetch(_) => CacheEvent::Miss,
            });
        }
        match lookup {
            Lookup::Hit(hit) => {
                self.relay(context, reply_to, response, hit.reason(), now);
                if let Some(lock) = hit.refresh {
                    self.stats.count_cache(CacheEvent::Refresh);
                    let refresh = QueryContext {
                        started: now,
                        ..*context
                    };
                    self.forward(&refresh, ReplyTo::Cache, CacheRole::Fetch(lock), now);
                }
                return;
            }
            Lookup::Failed(reason) => self.respond_locally(context, reply_to, reason.into(), now),
            Lookup::Fetch(lock) => self.forward(context, reply_to, CacheRole::Fetch(lock), now),
            // The awaited answer could not be kept. Waiting for the next would serve these queries
            // one at a time.
            Lookup::Wait(lock) if awaited.is_some_and(|awaited| awaited != lock) => {
                self.forward(context, reply_to, CacheRole::Bypass, now);
            }
            Lookup::Wait(lock) => {
                if let Some(id) = self.start(context, reply_to, CacheRole::Coalesced, now) {
                    self.coalescer
                        .add(CoalescedMiss::new(id, lock, context.started, now));
                }
            }
        }
        self.writer.recycle(response);
    }

    pub(super) fn retry_coalesced(&mut self, now: Time) {
        for miss in self.coalescer.take_all() {
            if self.in_flight.get(miss.query).is_none() {
                continue;
            }
            if miss.is_due(now) {
                let mut query = self.remove(miss.query);
                let reply_to = query.take_reply_to();
                self.try_cache(&query.context(), reply_to, Some(miss.lock), now);
            } else {
                self.coalescer.add(miss);
            }
        }
    }

    /// Ends a fetch with the backend's reply. Gives a cached answer if that serves the client
    /// better.
    pub(super) fn complete_fetch(
        &self,
        context: &QueryContext<'_>,
        lock: FetchLock,
        response: &Response,
        subnet_scope: u8,
        now: Time,
    ) -> Option<(Hit, Response)> {
        let entry = CacheEntry::of(&self.snapshot, context, now)?;
        if rcode::is_answer(response.rcode) {
            let result = match Stored::new(&response.message, subnet_scope, now) {
                Some(stored) => FetchResult::Answer(stored),
                None => FetchResult::Uncacheable,
            };
            entry.complete_fetch(lock, result);
            return None;
        }
        if response.rcode != rcode::SERVFAIL && entry.lookup_stale().is_none() {
            entry.complete_fetch(lock, FetchResult::Abandoned);
            return None;
        }
        entry.complete_fetch(lock, FetchResult::Failed(Reason::BackendFailure));
        entry.lookup_stale()
    }

    /// Notes that no backend answered. Gives what the cache still holds.
    pub(super) fn fail_fetch(
        &self,
        context: &QueryContext<'_>,
        role: CacheRole,
        reason: Reason,
        now: Time,
    ) -> Option<(Hit, Response)> {
        if role == CacheRole::Bypass {
            return None;
        }
        let entry = CacheEntry::of(&self.snapshot, context, now)?;
        if let CacheRole::Fetch(lock) = role {
            entry.complete_fetch(lock, FetchResult::Failed(reason));
        }
        entry.lookup_stale()
    }

    /// Lets another query fetch in this one's place.
    pub(super) fn abandon_fetch(&self, context: &QueryContext<'_>, role: CacheRole, now: Time) {
        if let CacheRole::Fetch(lock) = role
            && let Some(entry) = CacheEntry::of(&self.snapshot, context, now)
        {
            entry.complete_fetch(lock, FetchResult::Abandoned);
        }
    }

    /// Answers a slow query's client from the cache if it can. The query goes on, for the cache's
    /// sake.
    pub(super) fn serve_stale(&mut self, id: QueryId, now: Time) {
        let context = self.in_flight[id].context();
        let entry = CacheEntry::of(&self.snapshot, &context, now);
        let Some((hit, response)) = entry.and_then(|entry| entry.lookup_stale()) else {
            return;
        };
        // Replying changes the engine, so the query cannot stay borrowed from it.
        let bytes = context.query.bytes.to_vec();
        let client = *context.client;
        let context = QueryContext {
            query: MessageRef {
                bytes: &bytes,
                layout: context.query.layout,
            },
            client: &client,
            started: context.started,
            matched: context.matched,
            pool: context.pool,
        };
        let reply_to = self.in_flight[id].take_reply_to();
        self.relay(&context, reply_to, response, hit.reason(), now);
    }
}

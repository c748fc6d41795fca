//! A query on its way through the engine.

use super::following::PendingRequest;
use crate::client::Client;
use crate::ids::PoolSlot;
use crate::pipeline::MatchResult;
use crate::time::Time;
use crate::wire::{MessageRef, ResponseBuilder};

slotmap::new_key_type! {
    /// A query in flight. It is never reused, so a late reply cannot find a later query by it.
    pub(super) struct QueryId;
}

/// Who wants the answer.
pub(super) enum ReplyTo<T> {
    Client(T),
    /// A client's request, of which this query is one step.
    Request(Box<PendingRequest<T>>),
    /// The proxy's own check of a pool.
    Probe(T),
    /// Only the cache: a refresh, or a query whose client has had a stale answer.
    Cache,
}

impl<T> ReplyTo<T> {
    /// Whether a policy has said that the query must go to a backend, and its reply not be kept.
    #[inline]
    pub fn skips_cache(&self) -> bool {
        matches!(self, Self::Request(pending) if pending.request.skips_cache())
    }
}

/// A query and what has been decided about it, borrowed from a receive buffer or from a query in
/// flight.
#[derive(Clone, Copy)]
pub(super) struct QueryContext<'a> {
    pub query: MessageRef<'a>,
    pub client: &'a Client,
    pub started: Time,
    pub matched: MatchResult,
    pub pool: Option<PoolSlot>,
}

impl<'a> QueryContext<'a> {
    /// A query about which nothing is decided yet.
    pub fn new(query: MessageRef<'a>, client: &'a Client, started: Time) -> Self {
        Self {
            query,
            client,
            started,
            matched: MatchResult::default(),
            pool: None,
        }
    }

    pub fn response_builder(&self) -> ResponseBuilder<'a> {
        ResponseBuilder {
            query: self.query,
            transport: self.client.transport,
        }
    }
}

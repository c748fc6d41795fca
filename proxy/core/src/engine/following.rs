//! The steps of a query that needs follow-ups: each is an exchange of its own, and the client's
//! request travels with whichever is under way.

use super::Engine;
use super::io::Io;
use super::query::{QueryContext, ReplyTo};
use crate::client::Client;
use crate::follow_up::{Env, Next, Request, Step};
use crate::ids::PoolSlot;
use crate::policy::Policies;
use crate::snapshot::Snapshot;
use crate::time::Time;

/// A client's request, while a follow-up is under way for it.
pub(super) struct PendingRequest<T> {
    pub target: T,
    pub request: Request,
    /// When the client asked.
    pub started: Time,
}

impl<T> PendingRequest<T> {
    /// `context` is the client's own query.
    pub fn new(context: &QueryContext<'_>, target: T) -> Box<Self> {
        Box::new(Self {
            target,
            request: Request::new(context.query, context.matched, context.pool),
            started: context.started,
        })
    }

    /// The pools that its steps have been sent to.
    pub fn pools(&self) -> impl Iterator<Item = PoolSlot> {
        self.request.steps().iter().filter_map(|step| step.pool)
    }

    /// All its steps together get the time that the first pool asked allows one query.
    pub fn deadline(&self, snapshot: &Snapshot) -> Time {
        match self.pools().next() {
            Some(first) => self.started + snapshot.pools[first].timeout(),
            None => Time::NEVER,
        }
    }
}

impl<I: Io, P: Policies> Engine<I, P> {
    /// Tells a request what has happened, by `update`, and does what it then asks for.
    #[cold]
    pub(super) fn advance(
        &mut self,
        mut pending: Box<PendingRequest<I::ReplyTarget>>,
        client: &Client,
        now: Time,
        update: impl FnOnce(&mut Request, &mut Env<'_, P>) -> Next,
    ) {
        let mut env = Env {
            snapshot: &self.snapshot,
            client,
            policies: &mut self.policies,
            now,
        };
        let next = update(&mut pending.request, &mut env);
        let Step { matched, pool, .. } = *pending.request.step();
        match next {
            Next::Forward(_) => {
                let query = pending.request.forwarded_query();
                let context = QueryContext {
                    query: query.as_ref(),
                    client,
                    started: now,
                    matched,
                    pool,
                };
                self.ask_pool(&context, ReplyTo::Request(pending), now);
            }
            Next::Respond(reply) => {
                let PendingRequest {
                    target,
                    request,
                    started,
                } = *pending;
                let context = QueryContext {
                    query: request.client_query(),
                    client,
                    started,
                    matched,
                    pool,
                };
                self.reply_to_client(&context, target, reply, request.steps(), now);
            }
        }
    }
}

//! The last step of a query: its reply is built, sent, counted and shown to observers, exactly once.

use std::sync::atomic::Ordering::Relaxed;

use super::Engine;
use super::io::{Event, Io};
use super::query::{QueryContext, ReplyTo};
use super::response_writer::Response;
use crate::outcome::{Outcome, Reason};
use crate::pipeline::{HookResult, LocalResponse, Pipeline};
use crate::policy::Policies;
use crate::snapshot::Snapshot;
use crate::stats::Stats;
use crate::time::Time;

/// How a query ended.
struct Ending<'a> {
    message: &'a [u8],
    reason: Reason,
    rcode: u16,
    at: Time,
}

impl<I: Io, P: Policies> Engine<I, P> {
    pub(super) fn respond_locally(
        &mut self,
        context: &QueryContext<'_>,
        reply_to: ReplyTo<I::ReplyTarget>,
        local: LocalResponse,
        now: Time,
    ) {
        let local = self.writer.slip(local, context.client.transport);
        let ending = Ending {
            reason: local.reason,
            rcode: local.rcode,
            message: self.writer.finish_local(local, context.response_builder()),
            at: now,
        };
        deliver(
            &mut self.io,
            &self.stats,
            &self.snapshot,
            context,
            reply_to,
            ending,
        );
    }

    /// Ends a query with a backend's or the cache's reply, once the tenant's response hooks have
    /// seen it. `signed` is the same reply as it came, for a client that checks its signature.
    pub(super) fn relay(
        &mut self,
        context: &QueryContext<'_>,
        reply_to: ReplyTo<I::ReplyTarget>,
        mut response: Response,
        reason: Reason,
        mut signed: Option<&[u8]>,
        now: Time,
    ) {
        let mut context = *context;
        if let (ReplyTo::Client(_), Some(tenant), Some(pool)) =
            (&reply_to, context.matched.tenant, context.pool)
            && self.snapshot.tenants[tenant].has_response_hook
        {
            let pipeline = Pipeline {
                snapshot: &self.snapshot,
                query: context.query,
                client: context.client,
                now,
            };
            match pipeline.run_response_hooks(
                &mut self.policies,
                pool,
                &response.message,
                response.rcode,
                &mut context.matched,
            ) {
                HookResult::Keep => {}
                HookResult::Replace { message, rcode } => {
                    response.message = message;
                    response.rcode = rcode;
                    signed = None;
                }
                HookResult::Respond(local) => {
                    return self.respond_locally(&context, reply_to, local, now);
                }
            }
        }
        let builder = context.response_builder();
        let rcode = response.rcode;
        let message = match signed {
            Some(signed) if signed.len() <= builder.size_limit() => {
                self.writer.finish_signed(signed, builder)
            }
            _ => self.writer.finish(response, reason, builder),
        };
        let ending = Ending {
            message,
            reason,
            rcode,
            at: now,
        };
        deliver(
            &mut self.io,
            &self.stats,
            &self.snapshot,
            &context,
            reply_to,
            ending,
        );
    }
}

#[inline]
fn deliver<I: Io>(
    io: &mut I,
    stats: &Stats,
    snapshot: &Snapshot,
    context: &QueryContext<'_>,
    reply_to: ReplyTo<I::ReplyTarget>,
    ending: Ending<'_>,
) {
    let mut reason = ending.reason;
    let mut reply = (reason.outcome() != Outcome::Dropped).then_some(ending.message);
    match reply_to {
        ReplyTo::Client(target) => {
            if !io.reply(target, reply) {
                reason = Reason::ClientGone;
                reply = None;
            }
        }
        ReplyTo::Probe(target) => {
            io.reply(target, reply);
            return;
        }
        ReplyTo::Cache => return,
    }
    let took = ending.at - context.started;
    stats.count_query(context.client.transport, reason, took);
    if let Some(slot) = context.matched.tenant
        && snapshot.tenants[slot].config.metrics
    {
        snapshot.tenants[slot].state.queries[reason.outcome() as usize].fetch_add(1, Relaxed);
    }
    if io.is_observed() {
        io.observe(&Event {
            snapshot,
            client: context.client,
            query: context.query,
            reply,
            reason,
            rcode: ending.rcode,
            matched: context.matched,
            pool: context.pool,
            took,
        });
    }
}

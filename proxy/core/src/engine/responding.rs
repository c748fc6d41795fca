//! The end of an exchange. Its result goes to whoever waits for it, and a client's reply is built,
//! sent, counted and shown to observers, exactly once.

use std::sync::atomic::Ordering::Relaxed;

use super::Engine;
use super::following::PendingRequest;
use super::io::{Event, Io};
use super::query::{QueryContext, ReplyTo};
use crate::annotations::Annotations;
use crate::follow_up::{Reply, Step, may_need_follow_up};
use crate::ids::{BackendSerial, PoolSlot};
use crate::outcome::{Outcome, Reason};
use crate::pipeline::{HookResult, LocalResponse, Pipeline, Start};
use crate::policy::Policies;
use crate::snapshot::Snapshot;
use crate::stats::Stats;
use crate::time::Time;
use crate::wire::Response;

/// How a client's query ended.
struct Ending<'a> {
    message: &'a [u8],
    reason: Reason,
    rcode: u16,
    backend: Option<BackendSerial>,
    steps: &'a [Step],
    at: Time,
}

impl<I: Io, P: Policies> Engine<I, P> {
    /// Ends an exchange, or a query that needed none, with a reply of the proxy's own.
    pub(super) fn respond_locally(
        &mut self,
        context: &QueryContext<'_>,
        reply_to: ReplyTo<I::ReplyTarget>,
        local: LocalResponse,
        now: Time,
    ) {
        let is_shown_to_hooks = local.reason.is_pool_failure()
            && (context.matched.tenant)
                .is_some_and(|slot| self.snapshot.tenants[slot].has_hook_for_pool_failures());
        match reply_to {
            ReplyTo::Client(target) if is_shown_to_hooks => {
                let pending = ReplyTo::Request(PendingRequest::new(context, target));
                self.end_exchange(context, pending, Reply::Local(local), now);
            }
            ReplyTo::Client(target) => {
                self.reply_to_client(context, target, Reply::Local(local), &[], now)
            }
            other => self.end_exchange(context, other, Reply::Local(local), now),
        }
    }

    /// Ends an exchange with a backend's or the cache's reply.
    pub(super) fn relay(
        &mut self,
        context: &QueryContext<'_>,
        reply_to: ReplyTo<I::ReplyTarget>,
        response: Response,
        reason: Reason,
        now: Time,
    ) {
        let ReplyTo::Client(target) = reply_to else {
            return self.end_exchange(context, reply_to, Reply::Relayed(response, reason), now);
        };
        let tenant = &self.snapshot.tenants[context.matched.tenant.expect("its tenant was found")];
        if may_need_follow_up(
            tenant,
            &context.matched,
            &context.query,
            &response.message,
            response.rcode,
        ) {
            let pending = ReplyTo::Request(PendingRequest::new(context, target));
            self.end_exchange(context, pending, Reply::Relayed(response, reason), now);
        } else if tenant.has_response_hook {
            self.relay_through_hooks(*context, target, response, reason, now);
        } else {
            self.relay_to_client(context, target, response, reason, &[], now);
        }
    }

    pub(super) fn reply_to_client(
        &mut self,
        context: &QueryContext<'_>,
        target: I::ReplyTarget,
        reply: Reply,
        steps: &[Step],
        now: Time,
    ) {
        let local = match reply {
            Reply::Relayed(response, reason) => {
                return self.relay_to_client(context, target, response, reason, steps, now);
            }
            Reply::Local(local) => self
                .writer
                .truncate_every_other(local, context.client.transport),
        };
        let context = &QueryContext {
            pool: context.pool.or(local.unready_pool()),
            ..*context
        };
        let ending = Ending {
            reason: local.reason,
            rcode: local.rcode,
            backend: local.backend,
            message: self.writer.finish_local(&local, context.response_builder()),
            steps,
            at: now,
        };
        let reason = deliver(
            &mut self.io,
            &self.stats,
            &self.snapshot,
            context,
            target,
            ending,
        );
        if is_optional_pool_failure(&self.snapshot, local.pool.or(context.pool), reason) {
            self.stats.optional_pool_failures.add(1);
        }
    }

    /// For all but a client that gets this exchange's reply.
    fn end_exchange(
        &mut self,
        context: &QueryContext<'_>,
        reply_to: ReplyTo<I::ReplyTarget>,
        reply: Reply,
        now: Time,
    ) {
        match reply_to {
            ReplyTo::Client(target) => self.reply_to_client(context, target, reply, &[], now),
            ReplyTo::Request(pending) => {
                self.advance(pending, context.client, now, |request, env| {
                    request.on_reply(env, reply)
                });
            }
            ReplyTo::Probe(target) => {
                let builder = context.response_builder();
                let message = match reply {
                    Reply::Relayed(response, reason) => {
                        self.writer.finish(response, reason, builder)
                    }
                    Reply::Local(local) => self.writer.finish_local(&local, builder),
                };
                self.io.reply(target, Some(message));
            }
            ReplyTo::Cache => {}
        }
    }

    fn relay_through_hooks(
        &mut self,
        mut context: QueryContext<'_>,
        target: I::ReplyTarget,
        mut response: Response,
        reason: Reason,
        now: Time,
    ) {
        let pipeline = Pipeline::new(&self.snapshot, context.query, context.client, now);
        let start = Start {
            pool: context.pool,
            first_policy: 0,
        };
        let mut annotations = Annotations::default();
        let result = pipeline.run_response_hooks(
            &mut self.policies,
            start,
            &mut response,
            &mut context.matched,
            &mut annotations,
        );
        match result {
            HookResult::Keep if annotations.is_empty() => {
                self.relay_to_client(&context, target, response, reason, &[], now)
            }
            HookResult::Respond(local) if annotations.is_empty() => {
                self.reply_to_client(&context, target, Reply::Local(local), &[], now)
            }
            // What a hook gives may end in an alias.
            result => {
                let mut pending = PendingRequest::new(&context, target);
                pending.request.annotate(annotations);
                self.advance(pending, context.client, now, |request, env| {
                    request.on_hooks(env, response, reason, result)
                });
            }
        }
    }

    #[inline]
    fn relay_to_client(
        &mut self,
        context: &QueryContext<'_>,
        target: I::ReplyTarget,
        response: Response,
        reason: Reason,
        steps: &[Step],
        now: Time,
    ) {
        let ending = Ending {
            reason,
            rcode: response.rcode,
            backend: response.backend,
            message: self
                .writer
                .finish(response, reason, context.response_builder()),
            steps,
            at: now,
        };
        deliver(
            &mut self.io,
            &self.stats,
            &self.snapshot,
            context,
            target,
            ending,
        );
    }
}

fn is_optional_pool_failure(snapshot: &Snapshot, pool: Option<PoolSlot>, reason: Reason) -> bool {
    (reason.is_pool_failure() || matches!(reason, Reason::PoolNotReady | Reason::ForwardingLoop))
        && pool.is_some_and(|slot| !snapshot.pools[slot].config.required)
}

/// Gives the reason that the query was counted under.
#[inline]
fn deliver<I: Io>(
    io: &mut I,
    stats: &Stats,
    snapshot: &Snapshot,
    context: &QueryContext<'_>,
    target: I::ReplyTarget,
    ending: Ending<'_>,
) -> Reason {
    let mut reason = ending.reason;
    let mut reply = (reason.outcome() != Outcome::Dropped).then_some(ending.message);
    if !io.reply(target, reply) {
        reason = Reason::ClientGone;
        reply = None;
    }
    let took = ending.at - context.started;
    stats.count_query(context.client.transport, reason, took);
    if reply.is_some() {
        stats.count_response(reason.outcome(), ending.rcode);
    }
    let mut is_logged = false;
    if let Some(slot) = context.matched.tenant
        && snapshot.tenants[slot].has_metrics_or_log
    {
        let tenant = &snapshot.tenants[slot];
        if tenant.config.metrics {
            tenant.state.queries[reason.outcome() as usize].fetch_add(1, Relaxed);
        }
        is_logged = tenant.config.log;
    }
    if is_logged || io.is_observed() {
        io.observe(&Event {
            snapshot,
            client: context.client,
            query: context.query,
            reply,
            reason,
            rcode: ending.rcode,
            matched: context.matched,
            pool: context.pool,
            backend: ending.backend,
            steps: if ending.steps.len() > 1 {
                ending.steps
            } else {
                &[]
            },
            took,
        });
    }
    reason
}

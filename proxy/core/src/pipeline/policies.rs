//! Runs a tenant's chain of policies, and checks what each one says.

use super::{Decision, LocalResponse, MatchResult, Pipeline, Start, Suspended};
use crate::alias::Chain;
use crate::client::Transport;
use crate::diagnostic::printable;
use crate::ids::PoolSlot;
use crate::outcome::Reason;
use crate::policy::{Policies, PolicyCall};
use crate::rules::{Mode, OnFailure};
use crate::snapshot::CompiledTenant;
use crate::verdict::{FailureKind, PolicyFailure, Verdict};
use crate::wire::{Answer, MessageRef, Record, Response, flag, rcode};

const MAX_REASON_BYTES: usize = 128;
const MAX_POLICY_RECORDS: usize = 512;

/// What the hooks made of a reply.
pub enum HookResult {
    Keep,
    /// The response now holds what a hook gave.
    Replaced,
    /// It is refused or dropped, or a hook failed.
    Respond(LocalResponse),
    /// A hook asked a question. The response holds what the hooks before it made of the reply.
    Ask(Box<Suspended>),
}

/// What a verdict comes to.
enum PolicyAction {
    Continue,
    UsePool(PoolSlot),
    Respond(LocalResponse),
    Ask(Box<Suspended>),
}

/// Which hook gave a verdict, and the reply that it was shown.
#[derive(Clone, Copy)]
enum Hook<'a> {
    Query,
    Response(&'a Answer),
    Joined(&'a Answer),
}

impl<'a> Pipeline<'a> {
    /// Gives the pool that the chain ends on, or the decision that ends it early.
    #[inline]
    pub(super) fn run_query_hooks(
        &self,
        policies: &mut impl Policies,
        tenant: &'a CompiledTenant,
        start: Start,
        matched: &mut MatchResult,
    ) -> Result<Option<PoolSlot>, Decision> {
        let mut pool = start.pool;
        for step in start.first_policy..tenant.chain.len() {
            let call = self.call(tenant, step, pool);
            let verdict = policies.on_query(&call);
            match self.apply_verdict(policies, &call, Hook::Query, &verdict) {
                PolicyAction::Continue => {}
                PolicyAction::UsePool(slot) => {
                    matched.policy = Some(step as u16);
                    pool = Some(slot);
                }
                PolicyAction::Respond(local) => {
                    matched.policy = Some(step as u16);
                    return Err(Decision::Respond(local));
                }
                PolicyAction::Ask(suspended) => return Err(Decision::Ask(suspended)),
            }
        }
        Ok(pool)
    }

    /// Shows a reply from `start.pool`, or from its cache, to each hook that wants it. Each sees
    /// what the hooks before it made of the reply.
    pub fn run_response_hooks(
        &self,
        policies: &mut impl Policies,
        start: Start,
        response: &mut Response,
        matched: &mut MatchResult,
    ) -> HookResult {
        let tenant = self.tenant(matched);
        let mut decoded = None;
        let mut result = HookResult::Keep;
        for (step, policy) in tenant.chain.iter().enumerate().skip(start.first_policy) {
            let Some(interests) = policy.interests() else {
                continue;
            };
            let is_shadow = policy.config.mode == Mode::Shadow;
            let Ok(reply) = MessageRef::parse(&response.message) else {
                if is_shadow {
                    continue;
                }
                return unreadable();
            };
            if !interests.matches(response.rcode, reply.records().map(|it| it.rtype)) {
                continue;
            }
            let Some(shown) = decoded.take().or_else(|| response.decode()) else {
                if is_shadow {
                    continue;
                }
                return unreadable();
            };
            let call = self.call(tenant, step, start.pool);
            let verdict = policies.on_response(&call, &shown);
            let action = self.apply_verdict(policies, &call, Hook::Response(&shown), &verdict);
            match apply_to_reply(action, step, response, matched) {
                HookResult::Keep => decoded = Some(shown),
                HookResult::Replaced => result = HookResult::Replaced,
                end => return end,
            }
        }
        result
    }

    /// Shows a reply that was joined from those of `pools` to each policy that has a hook for that.
    pub fn run_joined_hooks(
        &self,
        policies: &mut impl Policies,
        pools: &[PoolSlot],
        response: &mut Response,
        matched: &mut MatchResult,
    ) -> HookResult {
        let tenant = self.tenant(matched);
        let mut result = HookResult::Keep;
        for (step, policy) in tenant.chain.iter().enumerate() {
            if !policy.has_joined_hook() {
                continue;
            }
            let Some(shown) = response.decode() else {
                if policy.config.mode == Mode::Shadow {
                    continue;
                }
                return unreadable();
            };
            let call = self.call(tenant, step, pools.last().copied());
            let verdict = policies.on_joined(&call, &shown, pools);
            let action = self.apply_verdict(policies, &call, Hook::Joined(&shown), &verdict);
            match apply_to_reply(action, step, response, matched) {
                HookResult::Keep => {}
                HookResult::Replaced => result = HookResult::Replaced,
                end => return end,
            }
        }
        result
    }

    fn tenant(&self, matched: &MatchResult) -> &'a CompiledTenant {
        &self.snapshot.tenants[matched.tenant.expect("only a tenant's query gets a reply")]
    }

    fn call(
        &self,
        tenant: &'a CompiledTenant,
        step: usize,
        pool: Option<PoolSlot>,
    ) -> PolicyCall<'a> {
        PolicyCall {
            snapshot: self.snapshot,
            tenant,
            step,
            query: self.query,
            client: self.client,
            pool,
            history: self.history,
            now: self.now,
        }
    }

    /// Checks and reports a call's result. A shadow policy's is then ignored.
    #[inline]
    fn apply_verdict(
        &self,
        policies: &mut impl Policies,
        call: &PolicyCall<'_>,
        hook: Hook<'_>,
        result: &Result<Verdict, PolicyFailure>,
    ) -> PolicyAction {
        let action = match result {
            Ok(verdict) => match self.check_verdict(call, hook, verdict) {
                Ok(action) => {
                    policies.report(call, Ok(verdict));
                    action
                }
                Err(why) => apply_failure(
                    policies,
                    call,
                    &PolicyFailure::new(FailureKind::Verdict, why),
                ),
            },
            Err(failure) => apply_failure(policies, call, failure),
        };
        match call.policy().config.mode {
            Mode::Enforce => action,
            Mode::Shadow => PolicyAction::Continue,
        }
    }

    /// Fails on a verdict that the policy may not give.
    #[inline]
    fn check_verdict(
        &self,
        call: &PolicyCall<'_>,
        hook: Hook<'_>,
        verdict: &Verdict,
    ) -> Result<PolicyAction, String> {
        let local = match verdict {
            Verdict::Pass => return Ok(PolicyAction::Continue),
            Verdict::Pool(name) => {
                return self
                    .granted_pool(call.tenant, name)
                    .map(PolicyAction::UsePool);
            }
            Verdict::Ask(_) if matches!(hook, Hook::Joined(_)) => {
                return Err("it asked a question about a joined reply".into());
            }
            Verdict::Ask(question) => {
                let pool = question
                    .pool
                    .as_ref()
                    .map(|name| self.granted_pool(call.tenant, name));
                return Ok(PolicyAction::Ask(Box::new(Suspended {
                    question: question.clone(),
                    pool: pool.transpose()?,
                    resume: Start {
                        pool: call.pool,
                        first_policy: call.step,
                    },
                })));
            }
            Verdict::Drop => Reason::PolicyDrop.into(),
            Verdict::Truncate if self.client.transport != Transport::Udp => {
                return Ok(PolicyAction::Continue);
            }
            Verdict::Truncate => Reason::PolicyTruncate.into(),
            Verdict::Refuse { rcode, reason } => self.refusal(*rcode, reason)?,
            Verdict::Answer(answer) => self.answer(answer, hook)?,
        };
        Ok(PolicyAction::Respond(local))
    }

    fn refusal(&self, rcode: u16, reason: &str) -> Result<LocalResponse, String> {
        check_rcode(rcode)?;
        if reason.len() > MAX_REASON_BYTES {
            return Err(format!("its reason is over {MAX_REASON_BYTES} bytes"));
        }
        let text = (!reason.is_empty()).then(|| reason.replace(char::is_control, " "));
        let local = self.denial(Reason::PolicyRefuse, rcode, self.query.name().len());
        Ok(LocalResponse { text, ..local })
    }

    fn answer(&self, answer: &Answer, hook: Hook<'_>) -> Result<LocalResponse, String> {
        check_rcode(answer.rcode)?;
        if answer.records.len() > MAX_POLICY_RECORDS {
            return Err(format!("it gave over {MAX_POLICY_RECORDS} records"));
        }
        let chain_of = |answer| Chain::of(answer, self.query.canonical_name(), self.query.qtype());
        let chain = chain_of(answer);
        let needs_soa = match hook {
            Hook::Query => chain.is_negative_without_soa(),
            // The SOA also keeps the proxy, and any resolver behind it, from following the chain.
            Hook::Response(shown) | Hook::Joined(shown) => {
                chain.is_shortened_from(&chain_of(shown))
            }
        };
        let builder = self.response_builder();
        let message = if needs_soa {
            let mut answer = answer.clone();
            answer
                .records
                .push(Record::own_soa(chain.last(), self.query.qclass()));
            answer.encode(&builder)?
        } else {
            answer.encode(&builder)?
        };
        Ok(LocalResponse {
            rcode: answer.rcode,
            message: Some(message),
            ..Reason::PolicyAnswer.into()
        })
    }

    fn granted_pool(&self, tenant: &CompiledTenant, name: &str) -> Result<PoolSlot, String> {
        let mut granted = tenant.grants.iter().copied();
        granted
            .find(|slot| *self.snapshot.pools[*slot].name == *name)
            .ok_or_else(|| {
                let name = printable(name);
                format!("it chose pool \"{name}\", which this tenant was not granted")
            })
    }
}

/// A hook may be there to block what is in a reply, so one that cannot be shown is not passed on.
fn unreadable() -> HookResult {
    HookResult::Respond(Reason::PolicyFailure.into())
}

fn apply_to_reply(
    action: PolicyAction,
    step: usize,
    response: &mut Response,
    matched: &mut MatchResult,
) -> HookResult {
    let local = match action {
        PolicyAction::Continue | PolicyAction::UsePool(_) => return HookResult::Keep,
        PolicyAction::Ask(suspended) => return HookResult::Ask(suspended),
        PolicyAction::Respond(local) => local,
    };
    matched.policy = Some(step as u16);
    match local {
        LocalResponse {
            reason: Reason::PolicyAnswer,
            message: Some(message),
            rcode,
            ..
        } => {
            response.replace(message, rcode);
            HookResult::Replaced
        }
        local => HookResult::Respond(local),
    }
}

fn apply_failure(
    policies: &mut impl Policies,
    call: &PolicyCall<'_>,
    failure: &PolicyFailure,
) -> PolicyAction {
    policies.report(call, Err(failure));
    let rcode = match call.policy().config.on_failure {
        OnFailure::Servfail => rcode::SERVFAIL,
        OnFailure::Refuse => rcode::REFUSED,
        OnFailure::Pass => return PolicyAction::Continue,
    };
    PolicyAction::Respond(LocalResponse {
        rcode,
        ..Reason::PolicyFailure.into()
    })
}

fn check_rcode(rcode: u16) -> Result<(), String> {
    if rcode > flag::RCODE {
        return Err(format!("it gave response code {rcode}; the highest is 15"));
    }
    Ok(())
}

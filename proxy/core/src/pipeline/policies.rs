//! Runs a tenant's chain of policies, and checks what each one says.

use hashbrown::HashSet;

use super::{Decision, LocalResponse, MatchResult, Pipeline, Start, Suspended};
use crate::alias::Chain;
use crate::annotations::Annotations;
use crate::client::Transport;
use crate::diagnostic::printable;
use crate::history::History;
use crate::ids::PoolSlot;
use crate::outcome::Reason;
use crate::policy::{Policies, PolicyCall};
use crate::rules::{Mode, OnFailure};
use crate::snapshot::CompiledTenant;
use crate::verdict::{FailureKind, PolicyFailure, Verdict, reason_text};
use crate::wire::{Answer, MessageRef, Record, Response, flag, rcode};

/// Beside as many as it was shown.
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

/// A hook, and the reply that it is shown.
#[derive(Clone, Copy)]
enum Hook<'a> {
    Query,
    Response(&'a Answer),
    /// With the pools that it was joined from.
    Joined(&'a Answer, &'a [PoolSlot]),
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
        annotations: &mut Annotations,
    ) -> Result<Option<PoolSlot>, Decision> {
        let mut pool = start.pool;
        for step in start.first_policy..tenant.chain.len() {
            if !tenant.chain[step]
                .config
                .applies_to(self.client.source.ip())
            {
                continue;
            }
            match self.run_hook(policies, tenant, step, pool, Hook::Query, annotations) {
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
        annotations: &mut Annotations,
    ) -> HookResult {
        let tenant = self.tenant(matched);
        let has_pool_failed = self.history.and_then(History::pool_failure).is_some();
        let mut decoded = None;
        let mut result = HookResult::Keep;
        for (step, policy) in tenant.chain.iter().enumerate().skip(start.first_policy) {
            let Some(interests) = policy.interests() else {
                continue;
            };
            if !policy.config.applies_to(self.client.source.ip()) {
                continue;
            }
            let is_shadow = policy.config.mode == Mode::Shadow;
            let Ok(reply) = MessageRef::parse(&response.message) else {
                if is_shadow {
                    continue;
                }
                return unreadable();
            };
            let is_wanted = if has_pool_failed && response.rcode == rcode::SERVFAIL {
                interests.wants_pool_failures()
            } else {
                interests.matches(response.rcode, reply.records().map(|it| it.rtype))
            };
            if !is_wanted {
                continue;
            }
            let Some(shown) = decoded.take().or_else(|| response.decode()) else {
                if is_shadow {
                    continue;
                }
                return unreadable();
            };
            let hook = Hook::Response(&shown);
            let action = self.run_hook(policies, tenant, step, start.pool, hook, annotations);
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
        annotations: &mut Annotations,
    ) -> HookResult {
        let tenant = self.tenant(matched);
        let mut result = HookResult::Keep;
        for (step, policy) in tenant.chain.iter().enumerate() {
            if !policy.has_joined_hook() || !policy.config.applies_to(self.client.source.ip()) {
                continue;
            }
            let Some(shown) = response.decode() else {
                if policy.config.mode == Mode::Shadow {
                    continue;
                }
                return unreadable();
            };
            let hook = Hook::Joined(&shown, pools);
            let pool = pools.last().copied();
            let action = self.run_hook(policies, tenant, step, pool, hook, annotations);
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

    /// Calls a hook, and checks and reports its result. A shadow policy's is then ignored.
    #[inline]
    fn run_hook(
        &self,
        policies: &mut impl Policies,
        tenant: &CompiledTenant,
        step: usize,
        pool: Option<PoolSlot>,
        hook: Hook<'_>,
        annotations: &mut Annotations,
    ) -> PolicyAction {
        let call = PolicyCall {
            snapshot: self.snapshot,
            tenant,
            step,
            query: self.query,
            client: self.client,
            pool,
            history: self.history,
            annotations,
            now: self.now,
        };
        let result = match hook {
            Hook::Query => policies.on_query(&call),
            Hook::Response(shown) => policies.on_response(&call, shown),
            Hook::Joined(shown, pools) => policies.on_joined(&call, shown, pools),
        };
        let mut has_decided = false;
        let action = match &result {
            Ok(verdict) => match self.check_verdict(&call, hook, verdict) {
                Ok(action) => {
                    policies.report(&call, Ok(verdict));
                    has_decided = !matches!(verdict, Verdict::Ask(_));
                    action
                }
                Err(why) => {
                    let failure = PolicyFailure::new(FailureKind::Verdict, why);
                    apply_failure(policies, &call, &failure)
                }
            },
            Err(failure) => apply_failure(policies, &call, failure),
        };
        let changed = policies.take_annotations();
        if call.policy().config.mode == Mode::Shadow {
            return PolicyAction::Continue;
        }
        if let Some(changed) = changed
            && has_decided
        {
            *annotations = changed;
        }
        action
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
            Verdict::Ask(_) if matches!(hook, Hook::Joined(..)) => {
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
        let text = (!reason.is_empty()).then(|| reason_text(reason));
        let local = self.denial(Reason::PolicyRefuse, rcode, self.query.name().len());
        Ok(LocalResponse { text, ..local })
    }

    /// The replies that a hook has seen: the one that it is shown, and those to its questions.
    fn replies_seen<'h>(&self, hook: Hook<'h>) -> Vec<&'h Answer>
    where
        'a: 'h,
    {
        let asked = self.history.map_or(&[][..], History::replies);
        let mut replies = Vec::from_iter(asked.iter().map(|(_, reply)| reply));
        if let Hook::Response(shown) | Hook::Joined(shown, _) = hook {
            replies.push(shown);
        }
        replies
    }

    /// A hook may give back whatever it has seen, however odd. Only what it adds is checked.
    fn answer(&self, answer: &Answer, hook: Hook<'_>) -> Result<LocalResponse, String> {
        let seen = self.replies_seen(hook);
        if !seen.iter().any(|reply| reply.rcode == answer.rcode) {
            check_rcode(answer.rcode)?;
        }
        let seen_records = || seen.iter().flat_map(|reply| &reply.records);
        if answer.records.len() > MAX_POLICY_RECORDS + seen_records().count() {
            return Err(format!(
                "it gave over {MAX_POLICY_RECORDS} records of its own"
            ));
        }
        let seen_data: HashSet<_> = seen_records().map(|it| (it.rtype, &it.data)).collect();
        let was_seen = |record: &Record| seen_data.contains(&(record.rtype, &record.data));
        let chain_of = |answer| Chain::of(answer, self.query.canonical_name(), self.query.qtype());
        let chain = chain_of(answer);
        let needs_soa = match hook {
            Hook::Query => chain.is_negative_without_soa(),
            // The SOA also keeps the proxy, and any resolver behind it, from following the chain.
            Hook::Response(shown) | Hook::Joined(shown, _) => {
                chain.is_shortened_from(&chain_of(shown))
            }
        };
        let message = if needs_soa {
            let mut answer = answer.clone();
            answer
                .records
                .push(Record::own_soa(chain.last(), self.query.qclass()));
            answer.encode_edited(&self.query, was_seen)?
        } else {
            answer.encode_edited(&self.query, was_seen)?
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

//! Runs a tenant's chain of policies, and checks what each one says.

use super::{LocalResponse, MatchResult, Pipeline};
use crate::client::Transport;
use crate::diagnostic::printable;
use crate::ids::PoolSlot;
use crate::outcome::Reason;
use crate::policy::{Policies, PolicyCall};
use crate::rules::{Mode, OnFailure};
use crate::snapshot::CompiledTenant;
use crate::verdict::{FailureKind, PolicyFailure, Verdict};
use crate::wire::{Answer, MessageRef, ResponseBuilder, flag, rcode};

const MAX_REASON_BYTES: usize = 128;
const MAX_POLICY_RECORDS: usize = 512;

/// What the response hooks made of a reply.
pub enum HookResult {
    Keep,
    /// The message lacks only its OPT.
    Replace {
        message: Vec<u8>,
        rcode: u16,
    },
    /// It is refused or dropped, or a hook failed.
    Respond(LocalResponse),
}

/// What a verdict comes to.
enum PolicyAction {
    Continue,
    UsePool(PoolSlot),
    Respond(LocalResponse),
}

impl<'a> Pipeline<'a> {
    /// Gives the pool that the chain ends on, starting from the route's.
    #[inline]
    pub(super) fn run_query_hooks(
        &self,
        policies: &mut impl Policies,
        tenant: &'a CompiledTenant,
        mut pool: Option<PoolSlot>,
        matched: &mut MatchResult,
    ) -> Result<Option<PoolSlot>, LocalResponse> {
        for step in 0..tenant.chain.len() {
            let call = self.call(tenant, step, pool);
            let verdict = policies.on_query(&call);
            match self.apply_verdict(policies, &call, &verdict) {
                PolicyAction::Continue => {}
                PolicyAction::UsePool(slot) => {
                    matched.policy = Some(step as u16);
                    pool = Some(slot);
                }
                PolicyAction::Respond(local) => {
                    matched.policy = Some(step as u16);
                    return Err(local);
                }
            }
        }
        Ok(pool)
    }

    /// Shows a reply from `pool`, or from its cache, to each hook that wants it. Each sees what the
    /// hooks before it made of the reply.
    pub fn run_response_hooks(
        &self,
        policies: &mut impl Policies,
        pool: PoolSlot,
        reply: &[u8],
        rcode: u16,
        matched: &mut MatchResult,
    ) -> HookResult {
        // A hook may be there to block what is in a reply, so one that cannot be shown is not passed on.
        let unreadable = || HookResult::Respond(Reason::PolicyFailure.into());
        let tenant = &self.snapshot.tenants[matched.tenant.expect("it was forwarded for a tenant")];
        let Ok(reply) = MessageRef::parse(reply) else {
            return unreadable();
        };
        let mut decoded: Option<Answer> = None;
        let mut result = HookResult::Keep;
        for (step, policy) in tenant.chain.iter().enumerate() {
            let Some(interests) = policy.interests() else {
                continue;
            };
            let is_wanted = match &decoded {
                Some(answer) => {
                    interests.matches(answer.rcode, answer.records.iter().map(|it| it.rtype))
                }
                None => interests.matches(rcode, reply.records().map(|it| it.rtype)),
            };
            if !is_wanted {
                continue;
            }
            if decoded.is_none() {
                decoded = Answer::read(&reply).map(|answer| Answer { rcode, ..answer });
            }
            let Some(shown) = &decoded else {
                return unreadable();
            };
            let call = self.call(tenant, step, Some(pool));
            let verdict = policies.on_response(&call, shown);
            let PolicyAction::Respond(local) = self.apply_verdict(policies, &call, &verdict) else {
                continue;
            };
            matched.policy = Some(step as u16);
            match (verdict, local) {
                (
                    Ok(Verdict::Answer(answer)),
                    LocalResponse {
                        message: Some(message),
                        rcode,
                        ..
                    },
                ) => {
                    decoded = Some(answer);
                    result = HookResult::Replace { message, rcode };
                }
                (_, local) => return HookResult::Respond(local),
            }
        }
        result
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
            now: self.now,
        }
    }

    /// Checks and reports a call's result. A shadow policy's is then ignored.
    fn apply_verdict(
        &self,
        policies: &mut impl Policies,
        call: &PolicyCall<'_>,
        result: &Result<Verdict, PolicyFailure>,
    ) -> PolicyAction {
        let action = match result {
            Ok(verdict) => match self.check_verdict(call, verdict) {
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
    fn check_verdict(
        &self,
        call: &PolicyCall<'_>,
        verdict: &Verdict,
    ) -> Result<PolicyAction, String> {
        let local = match verdict {
            Verdict::Pass => return Ok(PolicyAction::Continue),
            Verdict::Pool(name) => {
                return self
                    .granted_pool(call.tenant, name)
                    .map(PolicyAction::UsePool);
            }
            Verdict::Drop => Reason::PolicyDrop.into(),
            Verdict::Truncate if self.client.transport != Transport::Udp => {
                return Ok(PolicyAction::Continue);
            }
            Verdict::Truncate => Reason::PolicyTruncate.into(),
            Verdict::Refuse { rcode, reason } => {
                check_rcode(*rcode)?;
                if reason.len() > MAX_REASON_BYTES {
                    return Err(format!("its reason is over {MAX_REASON_BYTES} bytes"));
                }
                let text = (!reason.is_empty()).then(|| reason.replace(char::is_control, " "));
                LocalResponse {
                    rcode: *rcode,
                    text,
                    ..Reason::PolicyRefuse.into()
                }
            }
            Verdict::Answer(answer) => {
                check_rcode(answer.rcode)?;
                if answer.records.len() > MAX_POLICY_RECORDS {
                    return Err(format!("it gave over {MAX_POLICY_RECORDS} records"));
                }
                let builder = ResponseBuilder {
                    query: self.query,
                    transport: self.client.transport,
                };
                LocalResponse {
                    rcode: answer.rcode,
                    message: Some(answer.encode(&builder)?),
                    ..Reason::PolicyAnswer.into()
                }
            }
        };
        Ok(PolicyAction::Respond(local))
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

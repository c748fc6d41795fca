//! Decides a query: validate, find the tenant, admit, route, ask the policies. Every transport comes through here,
//! and so does `namegate explain`.

use hickory_proto::op::Message;

use crate::client::{Client, Transport};
use crate::config::printable;
use crate::name::MAX_NAME;
use crate::outcome::Reason;
use crate::plan::{Gated, Snapshot, TenantPlan};
use crate::policy::{Call, Failure, FailureKind, Policies, Verdict};
use crate::rules::{Access, Action, Mode, OnFailure};
use crate::time::Time;
use crate::wire::{Answer, Asker, HEADER, MAX_QUERY, View, edns, flag, get_u16, rcode, rtype};

const OPCODE_QUERY: u16 = 0;
const OPCODE_NOTIFY: u16 = 4;
const OPCODE_UPDATE: u16 = 5;
const MAX_REASON_BYTES: usize = 128;
const MAX_POLICY_RECORDS: usize = 512;

/// A reply that the proxy makes itself, or its choice to make none.
#[derive(Debug)]
pub struct Local {
    pub reason: Reason,
    pub rcode: u16,
    /// Replaces the reason's own text in the Extended DNS Error.
    pub text: Option<String>,
    /// A message with records, lacking only its OPT.
    pub message: Option<Vec<u8>>,
}

impl From<Reason> for Local {
    fn from(reason: Reason) -> Self {
        Self {
            reason,
            rcode: reason.rcode(),
            text: None,
            message: None,
        }
    }
}

/// What decided a query, as places in its tenant's plan.
#[derive(Clone, Copy, Debug, Default)]
pub struct Trail {
    pub tenant: Option<u32>,
    pub route: Option<u32>,
    /// The last policy that did more than pass.
    pub policy: Option<u16>,
}

pub enum Invalid<'a> {
    /// Too short for a header, or a response. It gets no reply.
    NotAQuery,
    /// The view holds what a reply may echo.
    Refused(View<'a>, Reason),
}

pub fn validate(bytes: &[u8]) -> Result<View<'_>, Invalid<'_>> {
    if bytes.len() < HEADER || get_u16(bytes, 2) & flag::QR != 0 {
        return Err(Invalid::NotAQuery);
    }
    let parsed = View::parse(bytes);
    let query = parsed.unwrap_or_else(|malformed| malformed.salvage(bytes));
    let reason = match query.opcode() {
        code if ![OPCODE_QUERY, OPCODE_NOTIFY, OPCODE_UPDATE].contains(&code) => Reason::Opcode,
        _ if parsed.is_err() => Reason::Malformed,
        _ if query.edns_version() != 0 => Reason::EdnsVersion,
        OPCODE_QUERY if !is_sound(&query) => Reason::Malformed,
        _ => return Ok(query),
    };
    Err(Invalid::Refused(query, reason))
}

/// Whether a backend could close a shared connection over it.
fn is_sound(query: &View<'_>) -> bool {
    let has_sound_records = || {
        let mut bare = Vec::new();
        query.write_bare(&mut bare).is_some()
            && bare.len() <= MAX_QUERY
            && (query.layout.signed || View::parse(&bare).is_ok())
            && Message::from_vec(query.bytes).is_ok()
    };
    query.flags() & flag::TC == 0
        && query.bytes.len() <= MAX_QUERY
        && edns::valid_in_query(query.options())
        && (!(query.has_other_records() || query.layout.signed) || has_sound_records())
}

/// One query, under one snapshot.
#[derive(Clone, Copy)]
pub struct Pipeline<'a> {
    pub snapshot: &'a Snapshot,
    pub query: View<'a>,
    pub client: &'a Client,
    pub now: Time,
}

impl<'a> Pipeline<'a> {
    /// Gives the slot of the pool to ask. `counts` is false when the query was admitted before, or is only explained.
    pub fn decide(
        &self,
        policies: &mut impl Policies,
        counts: bool,
        trail: &mut Trail,
    ) -> Result<u32, Local> {
        let Self {
            snapshot,
            query,
            client,
            now,
        } = *self;
        let tenant = snapshot
            .tenant_at(client.asked.ip())
            .ok_or(Reason::UnknownTenant)?;
        trail.tenant = Some(tenant.slot);
        if client.probe_only || !crate::net::tidy_contains(&tenant.spec.clients, client.source.ip())
        {
            return Err(Reason::ClientDenied.into());
        }
        let gated = snapshot.gates.get(&tenant.slot);
        if gated.is_some_and(|gated| shuts_out(gated, client)) {
            return Err(Reason::Gated.into());
        }
        if counts
            && !tenant
                .state
                .limiter
                .admits(&tenant.spec.limits, client.source.ip(), now)
        {
            return Err(Reason::RateLimit.into());
        }
        if query.opcode() != OPCODE_QUERY || [rtype::AXFR, rtype::IXFR].contains(&query.qtype()) {
            return Err(Reason::Transfer.into());
        }
        if query.question().is_empty() {
            return Err(Reason::NoRoute.into());
        }

        let mut buffer = [0; MAX_NAME];
        let name = &mut buffer[..query.name().len()];
        name.copy_from_slice(query.name());
        name.make_ascii_lowercase();
        let route = tenant.route(name);
        trail.route = route.map(|route| route.index);
        let routed = route
            .map(|route| route.target)
            .transpose()
            .map_err(refusal)?;
        let is_withdrawn = |gated: &Gated, access| gated.withdrawn.binary_search(&access).is_ok();
        if let Some((gated, route)) = gated.zip(route)
            && is_withdrawn(
                gated,
                Access::Zone(tenant.spec.routes[route.index as usize].0.clone()),
            )
        {
            return Err(Reason::Gated.into());
        }

        let slot = self
            .ask_policies(policies, tenant, routed, trail)?
            .ok_or(Reason::NoRoute)?;
        let pool = &snapshot.pools[slot];
        if gated.is_some_and(|gated| {
            routed != Some(slot) && is_withdrawn(gated, Access::Pool(pool.name.clone()))
        }) {
            return Err(Reason::Gated.into());
        }
        if pool.waiting_for.is_some() {
            Err(Reason::PoolNotReady.into())
        } else {
            Ok(slot)
        }
    }

    fn ask_policies(
        &self,
        policies: &mut impl Policies,
        tenant: &'a TenantPlan,
        mut pool: Option<u32>,
        trail: &mut Trail,
    ) -> Result<Option<u32>, Local> {
        for step in 0..tenant.chain.len() {
            let call = self.call(tenant, step, pool);
            let verdict = policies.on_query(&call);
            let Some(effect) = self.weigh(policies, &call, verdict) else {
                continue;
            };
            trail.policy = Some(step as u16);
            pool = Some(effect?);
        }
        Ok(pool)
    }

    /// Shows a backend's or the cache's reply to each response hook. Gives what replaces it, if anything does.
    pub fn review(
        &self,
        policies: &mut impl Policies,
        pool: u32,
        reply: &[u8],
        code: u16,
        trail: &mut Trail,
    ) -> Option<Local> {
        let tenant = &self.snapshot.tenants[trail.tenant?];
        // A hook may be there to block what is in a reply, so one that cannot be shown is not passed on.
        let Ok(view) = View::parse(reply) else {
            return Some(Reason::PolicyFailure.into());
        };
        let (mut response, mut replacement): (Option<Answer>, _) = (None, None);
        for (step, interests) in tenant
            .chain
            .iter()
            .enumerate()
            .filter_map(|(step, it)| Some((step, it.interests()?)))
        {
            let is_wanted = match &response {
                Some(response) => interests.matches(
                    response.rcode,
                    response.records.iter().map(|record| record.rtype),
                ),
                None => interests.matches(code, view.records().map(|record| record.rtype)),
            };
            if !is_wanted {
                continue;
            }
            response = response.or_else(|| {
                Some(Answer {
                    rcode: code,
                    ..Answer::read(&view)?
                })
            });
            let Some(shown) = &response else {
                return Some(Reason::PolicyFailure.into());
            };
            let call = self.call(tenant, step, Some(pool));
            let verdict = policies.on_response(&call, shown);
            let rewritten = if let Ok(Verdict::Answer(answer)) = &verdict {
                Some(answer.clone())
            } else {
                None
            };
            let Some(Err(local)) = self.weigh(policies, &call, verdict) else {
                continue;
            };
            trail.policy = Some(step as u16);
            match rewritten.filter(|_| local.message.is_some()) {
                Some(answer) => (response, replacement) = (Some(answer), Some(local)),
                None => return Some(local),
            }
        }
        replacement
    }

    fn call(&self, tenant: &'a TenantPlan, step: usize, pool: Option<u32>) -> Call<'a> {
        Call {
            snapshot: self.snapshot,
            tenant,
            step,
            query: self.query,
            client: self.client,
            pool,
            now: self.now,
        }
    }

    /// What a policy's word comes to: nothing, another pool, or the end of the query.
    fn weigh(
        &self,
        policies: &mut impl Policies,
        call: &Call<'_>,
        verdict: Result<Verdict, Failure>,
    ) -> Option<Result<u32, Local>> {
        let policy = call.policy();
        let is_shadow = policy.spec.mode == Mode::Shadow;
        let checked = verdict.and_then(|verdict| {
            let effect = self
                .effect(call, &verdict)
                .map_err(|why| Failure::new(FailureKind::Verdict, why))?;
            policies.report(call, Ok(&verdict));
            Ok(effect)
        });
        let effect = checked.unwrap_or_else(|failure| {
            policies.report(call, Err(&failure));
            let rcode = match policy.spec.on_failure {
                OnFailure::Servfail => rcode::SERVFAIL,
                OnFailure::Refuse => rcode::REFUSED,
                OnFailure::Pass => return None,
            };
            Some(Err(Local {
                rcode,
                ..Reason::PolicyFailure.into()
            }))
        });
        effect.filter(|_| !is_shadow)
    }

    /// Fails on a verdict that the policy may not give.
    fn effect(
        &self,
        call: &Call<'_>,
        verdict: &Verdict,
    ) -> Result<Option<Result<u32, Local>>, String> {
        let local = match verdict {
            Verdict::Pass => return Ok(None),
            Verdict::Truncate if self.client.transport != Transport::Udp => return Ok(None),
            Verdict::Pool(name) => {
                let mut granted = call
                    .tenant
                    .grants
                    .iter()
                    .map(|slot| &self.snapshot.pools[*slot]);
                let pool = granted.find(|pool| *pool.name == **name);
                let denied = || {
                    format!(
                        "it chose pool \"{}\", which this tenant was not granted",
                        printable(name)
                    )
                };
                return pool.map(|pool| Some(Ok(pool.slot))).ok_or_else(denied);
            }
            Verdict::Drop => Reason::PolicyDrop.into(),
            Verdict::Truncate => Reason::PolicyTruncate.into(),
            Verdict::Refuse { rcode, .. } | Verdict::Answer(Answer { rcode, .. })
                if *rcode > flag::RCODE =>
            {
                return Err(format!("it gave response code {rcode}; the highest is 15"));
            }
            Verdict::Refuse { reason, .. } if reason.len() > MAX_REASON_BYTES => {
                return Err(format!("its reason is over {MAX_REASON_BYTES} bytes"));
            }
            Verdict::Refuse { rcode, reason } => {
                let text = (!reason.is_empty()).then(|| reason.replace(char::is_control, " "));
                Local {
                    rcode: *rcode,
                    text,
                    ..Reason::PolicyRefuse.into()
                }
            }
            Verdict::Answer(answer) if answer.records.len() > MAX_POLICY_RECORDS => {
                return Err(format!("it gave over {MAX_POLICY_RECORDS} records"));
            }
            Verdict::Answer(answer) => {
                let message = answer.encode(&Asker {
                    query: self.query,
                    transport: self.client.transport,
                })?;
                Local {
                    rcode: answer.rcode,
                    message: Some(message),
                    ..Reason::PolicyAnswer.into()
                }
            }
        };
        Ok(Some(Err(local)))
    }
}

/// Whether the gates stop this client, whatever it asks.
fn shuts_out(gated: &Gated, client: &Client) -> bool {
    let mut before_names = gated
        .withdrawn
        .iter()
        .take_while(|access| !matches!(access, Access::Pool(_) | Access::Zone(_)));
    gated.by_hand
        || before_names.any(|access| match access {
            Access::Address(prefix) => prefix.contains(client.asked.ip()),
            Access::Clients(prefix) => prefix.contains(client.source.ip()),
            _ => true,
        })
}

fn refusal(action: Action) -> Local {
    let rcode = match action {
        Action::Refuse => rcode::REFUSED,
        Action::Nxdomain => rcode::NXDOMAIN,
        Action::Servfail => rcode::SERVFAIL,
    };
    Local {
        rcode,
        ..Reason::RouteAction.into()
    }
}

//! Decides a query: validate, find the tenant, admit, route, ask the policies. Every transport
//! comes through here, and so does `namegate explain`.

mod policies;
mod validate;
mod zone_message;

pub use self::policies::HookResult;
pub use self::validate::{Invalid, validate};
use crate::annotations::Annotations;
use crate::client::Client;
use crate::history::History;
use crate::ids::{BackendSerial, PoolSlot, TenantSlot};
use crate::name::MAX_NAME;
use crate::outcome::Reason;
use crate::policy::Policies;
use crate::rules::Action;
use crate::snapshot::{CompiledTenant, Gated, RouteTarget, Snapshot};
use crate::time::Time;
use crate::verdict::Question;
use crate::wire::{Ede, MessageRef, ResponseBuilder, edns, opcode, rcode, rtype};

/// A reply that the proxy makes itself, or its choice to make none.
#[derive(Clone, Debug)]
pub struct LocalResponse {
    pub reason: Reason,
    pub rcode: u16,
    /// Replaces the reason's own text in the Extended DNS Error.
    pub text: Option<String>,
    /// A message with records, lacking only its OPT.
    pub message: Option<Vec<u8>>,
    /// The EDNS options that policies have set.
    pub options: Vec<u8>,
    /// The backend that was last waited for in vain.
    pub backend: Option<BackendSerial>,
    /// The pool that was not ready, or that a step of the request was sent to.
    pub pool: Option<PoolSlot>,
}

impl From<Reason> for LocalResponse {
    fn from(reason: Reason) -> Self {
        Self {
            reason,
            rcode: reason.rcode(),
            text: None,
            message: None,
            options: Vec::new(),
            backend: None,
            pool: None,
        }
    }
}

impl LocalResponse {
    fn pool_not_ready(pool: PoolSlot) -> Self {
        Self {
            pool: Some(pool),
            ..Reason::PoolNotReady.into()
        }
    }

    pub fn unready_pool(&self) -> Option<PoolSlot> {
        self.pool.filter(|_| self.reason == Reason::PoolNotReady)
    }

    pub fn extended_error(&self) -> Option<Ede<'_>> {
        let (code, text) = self.reason.extended_error()?;
        // A policy may choose the error of a policy's refusal. The proxy's own errors always show.
        if self.reason == Reason::PolicyRefuse
            && edns::find(&self.options, edns::EXTENDED_ERROR).is_some()
        {
            return None;
        }
        Some(Ede {
            code,
            text: self.text.as_deref().unwrap_or(text),
        })
    }
}

pub enum Decision {
    Forward(PoolSlot),
    Respond(LocalResponse),
    /// A policy asked a question. A `follow_up::Request` goes on from here.
    Ask(Box<Suspended>),
    /// One of the others, with what policies attached to the query. A `follow_up::Request` carries
    /// that, so a query without any pays nothing.
    Annotated(Box<(Decision, Annotations)>),
}

impl From<Reason> for Decision {
    fn from(reason: Reason) -> Self {
        Self::Respond(reason.into())
    }
}

/// A hook that waits for the reply to its question.
pub struct Suspended {
    pub question: Question,
    /// The question's pool, which the tenant was granted.
    pub pool: Option<PoolSlot>,
    /// How to call the hook again.
    pub resume: Start,
}

/// Where in a tenant's chain of policies a query starts.
#[derive(Clone, Copy, Default)]
pub struct Start {
    /// The default pool, in place of the route's. The tenant must have been granted it.
    pub pool: Option<PoolSlot>,
    /// The policies before it have had their say.
    pub first_policy: usize,
}

/// What decided a query. Its positions hold only under the snapshot that decided it.
#[derive(Clone, Copy, Debug, Default)]
pub struct MatchResult {
    pub tenant: Option<TenantSlot>,
    /// A position in the tenant's routes.
    pub route: Option<u32>,
    /// The position in the tenant's chain of the last policy that did more than pass.
    pub policy: Option<u16>,
}

/// Whether a query is charged to its tenant's and its client's rate limits.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum RateLimits {
    Apply,
    /// It was admitted before, or is only explained.
    Skip,
}

/// One query, under one snapshot.
#[derive(Clone, Copy)]
pub struct Pipeline<'a> {
    pub snapshot: &'a Snapshot,
    pub query: MessageRef<'a>,
    pub client: &'a Client,
    /// Absent for a client's query that has needed no follow-up.
    pub history: Option<&'a History>,
    pub now: Time,
}

impl<'a> Pipeline<'a> {
    pub fn new(
        snapshot: &'a Snapshot,
        query: MessageRef<'a>,
        client: &'a Client,
        now: Time,
    ) -> Self {
        Self {
            snapshot,
            query,
            client,
            history: None,
            now,
        }
    }

    pub fn with_history(self, history: &'a History) -> Self {
        Self {
            history: Some(history),
            ..self
        }
    }

    /// Notes in `matched` all that it finds on the way.
    pub fn decide(
        &self,
        policies: &mut impl Policies,
        rate_limits: RateLimits,
        matched: &mut MatchResult,
    ) -> Decision {
        let mut annotations = Annotations::default();
        let start = Start::default();
        let decision = self
            .choose_pool(policies, rate_limits, start, matched, &mut annotations)
            .map_or_else(|decision| decision, Decision::Forward);
        if annotations.is_empty() {
            decision
        } else {
            Decision::Annotated(Box::new((decision, annotations)))
        }
    }

    /// Decides a follow-up, or goes on deciding a query whose policy has had its question answered.
    pub fn decide_from(
        &self,
        policies: &mut impl Policies,
        start: Start,
        matched: &mut MatchResult,
        annotations: &mut Annotations,
    ) -> Decision {
        match self.choose_pool(policies, RateLimits::Skip, start, matched, annotations) {
            Ok(pool) => Decision::Forward(pool),
            Err(decision) => decision,
        }
    }

    #[inline]
    fn choose_pool(
        &self,
        policies: &mut impl Policies,
        rate_limits: RateLimits,
        mut start: Start,
        matched: &mut MatchResult,
        annotations: &mut Annotations,
    ) -> Result<PoolSlot, Decision> {
        let tenant = self
            .snapshot
            .tenant_at(self.client.destination.ip())
            .ok_or(Reason::UnknownTenant)?;
        matched.tenant = Some(tenant.slot);
        let gated = self.snapshot.gates.get(&tenant.slot);
        self.admit(tenant, gated, rate_limits)?;
        let routed = self.route(tenant, gated, matched)?;

        start.pool = start.pool.or(routed);
        let slot = self
            .run_query_hooks(policies, tenant, start, matched, annotations)?
            .ok_or(Reason::NoRoute)?;
        let pool = &self.snapshot.pools[slot];
        // A pool that a route leads to is gated by that route's zone.
        if routed != Some(slot) && gated.is_some_and(|gated| gated.stops_pool(&pool.name)) {
            return Err(Reason::Gated.into());
        }
        if pool.waiting_for.is_some() {
            return Err(Decision::Respond(LocalResponse::pool_not_ready(slot)));
        }
        Ok(slot)
    }

    fn response_builder(&self) -> ResponseBuilder<'a> {
        ResponseBuilder {
            query: self.query,
            transport: self.client.transport,
        }
    }

    /// A rule's refusal. One that speaks of the name gets an SOA for the zone that is the name's
    /// last `zone_length` bytes.
    fn denial(&self, reason: Reason, rcode: u16, zone_length: usize) -> LocalResponse {
        let message =
            rcode::is_answer(rcode).then(|| self.response_builder().negative(zone_length));
        LocalResponse {
            rcode,
            message,
            ..reason.into()
        }
    }

    /// The checks that do not depend on the name.
    #[inline]
    fn admit(
        &self,
        tenant: &CompiledTenant,
        gated: Option<&Gated>,
        rate_limits: RateLimits,
    ) -> Result<(), Reason> {
        let Self {
            query, client, now, ..
        } = *self;
        let source = client.source.ip();
        if client.probe_only || !tenant.admits(source) {
            return Err(Reason::ClientDenied);
        }
        if gated.is_some_and(|gated| gated.stops_client(client)) {
            return Err(Reason::Gated);
        }
        if rate_limits == RateLimits::Apply
            && !tenant.state.limiter.admits(&tenant.limits, source, now)
        {
            return Err(Reason::RateLimit);
        }
        // A client's own goes on in `decide_zone_message`. No follow-up may be one.
        if query.opcode() != opcode::QUERY || matches!(query.qtype(), rtype::AXFR | rtype::IXFR) {
            return Err(Reason::Transfer);
        }
        if query.question().is_empty() {
            return Err(Reason::NoRoute);
        }
        Ok(())
    }

    /// The pool of the name's route, if it has one.
    #[inline]
    fn route(
        &self,
        tenant: &CompiledTenant,
        gated: Option<&Gated>,
        matched: &mut MatchResult,
    ) -> Result<Option<PoolSlot>, Decision> {
        let mut buffer = [0; MAX_NAME];
        let name = &mut buffer[..self.query.name().len()];
        name.copy_from_slice(self.query.name());
        name.make_ascii_lowercase();
        let Some(route) = tenant.route(name) else {
            return Ok(None);
        };
        matched.route = Some(route.index);
        let pool = match route.target {
            RouteTarget::Pool(pool) => pool,
            RouteTarget::Action(action) => {
                let rcode = match action {
                    Action::Refuse => rcode::REFUSED,
                    Action::Nxdomain => rcode::NXDOMAIN,
                    Action::Servfail => rcode::SERVFAIL,
                };
                // A prefix stands for many zones, and is itself none.
                let (zone, _) = &tenant.config.routes[route.index as usize];
                let zone = if zone.covers(name) { zone.wire() } else { name };
                let local = self.denial(Reason::RouteAction, rcode, zone.len());
                return Err(Decision::Respond(local));
            }
        };
        if gated
            .is_some_and(|gated| gated.stops_zone(&tenant.config.routes[route.index as usize].0))
        {
            return Err(Reason::Gated.into());
        }
        Ok(Some(pool))
    }
}

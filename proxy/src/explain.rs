//! Takes one query through the real pipeline, with its policies and follow-ups, and sends nothing.

mod cache;
mod reply;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use namegate_core::client::{Client, Transport};
use namegate_core::diagnostic::{ParseError, suggest};
use namegate_core::digest::Digest;
use namegate_core::follow_up::{self, Cause, Env, Next, Reply, Request};
use namegate_core::name::Name;
use namegate_core::outcome::{Outcome, Reason};
use namegate_core::pipeline::{self, LocalResponse, MatchResult, Pipeline};
use namegate_core::policy::Policies;
use namegate_core::rules::{ConfigName, Egress, Identity, ZoneOperation};
use namegate_core::snapshot::{CompiledPool, Snapshot};
use namegate_core::time::Time;
use namegate_core::upstream::header_addresses;
use namegate_core::wire::{self, Answer, Response, build_query, class, flag};
use namegate_sandbox::{Effects, Step, Tracer};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::cache::{CacheState, CacheView};
pub use self::reply::{WrittenRecord, parse_reply, parse_reply_rcode, section_name, to_answer};
use crate::api::PoolStatus;
use crate::clock;

pub struct Question {
    pub name: Name,
    pub qtype: u16,
    pub client: Client,
    /// The query in wire form.
    pub message: Vec<u8>,
}

impl Question {
    /// Without `from`, the client is one that the tenant admits.
    pub fn new(
        snapshot: &Snapshot,
        name: Name,
        qtype: u16,
        to: IpAddr,
        from: Option<IpAddr>,
        transport: Transport,
    ) -> Self {
        let from = from.unwrap_or_else(|| admitted_client(snapshot, to));
        let source = SocketAddr::new(from, 49_152);
        Self {
            message: build_query(0, flag::RD, name.wire(), qtype, class::IN),
            name,
            qtype,
            client: Client::new(transport, source, SocketAddr::new(to, 53)),
        }
    }
}

/// `to`, which must be an address of `tenant` if both are given, or else that tenant's first.
pub fn address_asked(
    snapshot: &Snapshot,
    to: Option<IpAddr>,
    tenant: Option<&str>,
) -> Result<IpAddr, ParseError> {
    let Some(name) = tenant else {
        return to.ok_or_else(|| ParseError::new("to is missing", "add ?to=... or ?tenant=..."));
    };
    let Some(tenant) = snapshot.tenants.named(name) else {
        let known = snapshot.rules.tenants.keys().map(|it| &**it).take(1000);
        let cause = format!("there is no tenant {name:?}");
        return Err(ParseError::new(cause, suggest(name, known)));
    };
    let Some(address) = to.or(tenant.config.addresses.first().map(|prefix| prefix.first())) else {
        let cause = format!("tenant {name} has no address, so nobody can ask as it");
        return Err(ParseError::new(cause, "add one to its `addresses`"));
    };
    if snapshot.tenant_at(address.to_canonical()).map(|it| it.slot) != Some(tenant.slot) {
        let cause = format!("whoever asks {address} is not tenant {name}");
        return Err(ParseError::new(cause, "give --to one of its addresses"));
    }
    Ok(address)
}

/// Loopback, or else the first address of the tenant's first prefix.
fn admitted_client(snapshot: &Snapshot, to: IpAddr) -> IpAddr {
    let loopback = match to {
        IpAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
    };
    let admitted = snapshot
        .tenant_at(to.to_canonical())
        .map_or(&[][..], |tenant| &tenant.config.clients);
    match admitted.first() {
        Some(first) if !admitted.iter().any(|prefix| prefix.contains(loopback)) => first.first(),
        _ => loopback,
    }
}

pub fn parse_type(text: &str) -> Result<u16, ParseError> {
    wire::parse_type(text)
        .ok_or_else(|| ParseError::new("is not a record type", "write it like A, AAAA or TYPE65"))
}

/// What would happen to a query.
#[derive(Debug, Deserialize, JsonSchema, Serialize)]
pub struct Explanation {
    pub digest: Option<Digest>,
    pub name: Name,
    pub qtype: String,
    pub client: IpAddr,
    pub tenant: Option<ConfigName>,
    pub route: Option<RouteTaken>,
    pub policies: Vec<Step>,
    /// The further queries that it causes, up to the first that needs a backend.
    #[serde(default)]
    pub follow_ups: Vec<FollowUp>,
    /// The policies whose response hooks wait for the reply of `pool`.
    #[serde(default)]
    pub response_hooks: Vec<String>,
    /// Absent if the proxy ends the query itself.
    pub pool: Option<ConfigName>,
    /// The pool that is asked next if `pool` says NXDOMAIN.
    pub fallback: Option<ConfigName>,
    pub identity: Option<Identity>,
    pub backends: Vec<SocketAddr>,
    #[serde(flatten)]
    pub egress: Egress,
    pub proxy_header: Option<ProxyHeader>,
    /// How `pool` and its backends are doing. Only a running proxy knows.
    pub health: Option<PoolStatus>,
    /// What the cache holds for the query to `pool`. Only a running proxy knows.
    pub cache: Option<CacheView>,
    /// The pool that would be asked if it were ready. `health` is then of that.
    #[serde(skip)]
    pub unready_pool: Option<ConfigName>,
    /// How the proxy ends the query, if it does.
    pub outcome: Option<Outcome>,
    pub reason: Option<Reason>,
    pub rcode: Option<String>,
    /// The cause of a refusal, where `reason` does not say what to change.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub why: Option<String>,
}

/// A query that the proxy makes on the client's behalf.
#[derive(Debug, Deserialize, JsonSchema, Serialize)]
#[schemars(rename = "ExplainedFollowUp")]
pub struct FollowUp {
    pub name: Name,
    pub qtype: String,
    /// `alias`, `fallback`, or like `policy rename`.
    pub cause: String,
    pub route: Option<RouteTaken>,
    /// Absent if it goes to no backend.
    pub pool: Option<ConfigName>,
    /// How it ends, if that is known without a backend.
    pub reason: Option<Reason>,
    pub rcode: Option<String>,
}

#[derive(Debug, Deserialize, JsonSchema, Serialize)]
pub struct RouteTaken {
    pub zone: Name,
    /// Like `pool private` or `refuse`.
    pub target: String,
}

#[derive(Debug, Deserialize, JsonSchema, Serialize)]
pub struct ProxyHeader {
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

pub struct Explainer {
    snapshot: Arc<Snapshot>,
    tracer: Tracer,
    /// In place of the clock's.
    now: Option<Time>,
}

impl Explainer {
    pub fn new(snapshot: Arc<Snapshot>, effects: Effects) -> Self {
        let mut tracer = Tracer::new(effects);
        tracer.install(&snapshot);
        Self {
            snapshot,
            tracer,
            now: None,
        }
    }

    /// Stops both the wall clock and that of the counters at this time since 1970.
    pub fn set_time(&mut self, time: Duration) {
        self.now = Some(Time(0) + time);
        self.tracer.set_wall_clock(time);
    }

    pub fn snapshot(&self) -> &Arc<Snapshot> {
        &self.snapshot
    }

    /// `reply` is a backend's to the client's own query. It stops at any other step that needs one.
    pub fn explain(
        &mut self,
        question: &Question,
        reply: Option<&Answer>,
    ) -> Result<Explanation, String> {
        self.explain_with(question, |step, _| {
            reply.filter(|_| step.cause == Cause::Client)
        })
    }

    /// `backend` says what a pool would reply to a step. This stops at the first that it does not.
    pub fn explain_with<'r>(
        &mut self,
        question: &Question,
        mut backend: impl FnMut(&follow_up::Step, &CompiledPool) -> Option<&'r Answer>,
    ) -> Result<Explanation, String> {
        let query = pipeline::validate(&question.message).map_err(|_| "the query is not valid")?;
        if let Some(operation) = ZoneOperation::of(&query) {
            let mut matched = MatchResult::default();
            let pipeline = Pipeline::new(&self.snapshot, query, &question.client, clock::now());
            let end = match pipeline.decide_zone_message(operation, &mut matched) {
                Ok(pool) => Next::Forward(pool),
                Err(local) => Next::Respond(Reply::Local(local)),
            };
            return Ok(Explanation {
                // No policy sees a transfer.
                response_hooks: Vec::new(),
                ..self.describe(question, &Request::new(query, matched, None), &end)
            });
        }
        let mut env = Env {
            snapshot: &self.snapshot,
            client: &question.client,
            policies: &mut self.tracer,
            now: self.now.unwrap_or_else(clock::now),
        };
        let mut request = Request::new(query, MatchResult::default(), None);
        let mut next = request.start(&mut env);
        while let Next::Forward(pool) = next
            && let Some(answer) = backend(request.step(), &self.snapshot.pools[pool])
        {
            if let Some(failure) = reply::as_failure(answer) {
                next = request.on_reply(&mut env, failure);
                continue;
            }
            let response = Response {
                message: answer.encode_as_relayed(&request.query())?,
                options: Vec::new(),
                rcode: answer.rcode,
                signed: None,
                backend: None,
            };
            next = request.on_reply(&mut env, Reply::Relayed(response, Reason::Backend));
        }
        Ok(self.describe(question, &request, &next))
    }

    fn describe(&mut self, question: &Question, request: &Request, end: &Next) -> Explanation {
        let snapshot = &*self.snapshot;
        let (first, follow_ups) = request
            .steps()
            .split_first()
            .expect("the client's is a step");
        let mut explanation = Explanation {
            digest: snapshot.digest,
            name: question.name.clone(),
            qtype: wire::type_text(question.qtype),
            client: question.client.source.ip(),
            tenant: first
                .matched
                .tenant
                .map(|slot| snapshot.tenants[slot].name.clone()),
            route: route_taken(snapshot, first),
            policies: self.tracer.take_steps(),
            follow_ups: follow_ups
                .iter()
                .map(|step| FollowUp::new(snapshot, step))
                .collect(),
            response_hooks: Vec::new(),
            pool: None,
            fallback: None,
            identity: None,
            backends: Vec::new(),
            egress: Egress::default(),
            proxy_header: None,
            health: None,
            cache: None,
            unready_pool: None,
            outcome: None,
            reason: None,
            rcode: None,
            why: None,
        };
        match end {
            Next::Forward(slot) => {
                explanation.set_pool(&snapshot.pools[*slot], &question.client);
                explanation.fallback = request.step().fallback(snapshot).cloned();
                explanation.response_hooks =
                    reply::waiting_hooks(snapshot, request.step(), question);
            }
            Next::Respond(reply) => {
                explanation.outcome = Some(reply.reason().outcome());
                explanation.reason = Some(reply.reason());
                explanation.rcode = rcode_sent(reply.reason(), reply.rcode());
                if let Reply::Local(local) = reply {
                    explanation.why = why_refused(local);
                    explanation.unready_pool = local
                        .unready_pool()
                        .map(|slot| snapshot.pools[slot].name.clone());
                }
            }
        }
        explanation
    }
}

impl Explanation {
    fn set_pool(&mut self, pool: &CompiledPool, client: &Client) {
        self.pool = Some(pool.name.clone());
        self.identity = Some(pool.config.identity);
        self.backends = pool
            .backends
            .iter()
            .map(|it| it.backend.key.address)
            .collect();
        self.egress = pool.config.egress();
        self.proxy_header =
            header_addresses(pool.config.identity, client).map(|(source, destination)| {
                ProxyHeader {
                    source,
                    destination,
                }
            });
    }
}

impl FollowUp {
    fn new(snapshot: &Snapshot, step: &follow_up::Step) -> Self {
        Self {
            name: step.name.clone(),
            qtype: wire::type_text(step.qtype),
            cause: step.cause_text(snapshot),
            route: route_taken(snapshot, step),
            pool: step.pool.map(|slot| snapshot.pools[slot].name.clone()),
            reason: step.result.map(|(reason, _)| reason),
            rcode: step
                .result
                .and_then(|(reason, rcode)| rcode_sent(reason, rcode)),
        }
    }
}

fn route_taken(snapshot: &Snapshot, step: &follow_up::Step) -> Option<RouteTaken> {
    let tenant = &snapshot.tenants[step.matched.tenant?];
    let (zone, route) = &tenant.config.routes[step.matched.route? as usize];
    Some(RouteTaken {
        zone: zone.clone(),
        target: route.to_string(),
    })
}

fn why_refused(local: &LocalResponse) -> Option<String> {
    match local.reason {
        // The client's own error is vague on purpose.
        Reason::ClientDenied => Some("this client is not in the tenant's `clients`".into()),
        Reason::Transfer => local.extended_error().map(|error| error.text.into()),
        _ => None,
    }
}

fn rcode_sent(reason: Reason, rcode: u16) -> Option<String> {
    (reason.outcome() != Outcome::Dropped).then(|| wire::rcode_text(rcode))
}

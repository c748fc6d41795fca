//! Runs one query through the real pipeline, with its policies, and sends nothing.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use namegate_core::client::{Client, Transport};
use namegate_core::diagnostic::ParseError;
use namegate_core::digest::Digest;
use namegate_core::name::Name;
use namegate_core::outcome::{Outcome, Reason};
use namegate_core::pipeline::{
    self, Decision, HookResult, Invalid, LocalResponse, MatchResult, Pipeline, RateLimits, Start,
};
use namegate_core::policy::Policies;
use namegate_core::rules::{ConfigName, Identity};
use namegate_core::snapshot::Snapshot;
use namegate_core::upstream::header_addresses;
use namegate_core::wire::{self, Answer, Response, ResponseBuilder, build_query, class, flag};
use namegate_sandbox::{Effects, Step, Tracer};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::clock;

pub struct Question {
    pub name: Name,
    pub qtype: u16,
    pub client: Client,
}

impl Question {
    /// Without `from`, the client is the first that the tenant admits.
    pub fn new(
        snapshot: &Snapshot,
        name: Name,
        qtype: u16,
        to: IpAddr,
        from: Option<IpAddr>,
        transport: Transport,
    ) -> Self {
        let admitted = snapshot
            .tenant_at(to.to_canonical())
            .map_or(&[][..], |tenant| &tenant.config.clients);
        let loopback: IpAddr = if to.is_ipv4() {
            [127, 0, 0, 1].into()
        } else {
            std::net::Ipv6Addr::LOCALHOST.into()
        };
        let first_admitted = admitted
            .first()
            .filter(|_| !admitted.iter().any(|prefix| prefix.contains(loopback)));
        let from = from
            .or(first_admitted.map(|prefix| prefix.first()))
            .unwrap_or(loopback);
        Self {
            name,
            qtype,
            client: Client::new(
                transport,
                SocketAddr::new(from, 49_152),
                SocketAddr::new(to, 53),
            ),
        }
    }

    pub fn to_wire(&self) -> Vec<u8> {
        build_query(0, flag::RD, self.name.wire(), self.qtype, class::IN)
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
    /// Absent if the proxy ends the query itself.
    pub pool: Option<ConfigName>,
    pub identity: Option<Identity>,
    pub backends: Vec<SocketAddr>,
    pub proxy_header: Option<ProxyHeader>,
    /// How the proxy ends the query, if it does.
    pub outcome: Option<Outcome>,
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
}

impl Explainer {
    pub fn new(snapshot: Arc<Snapshot>, effects: Effects) -> Self {
        let mut tracer = Tracer::new(effects);
        tracer.install(&snapshot);
        Self { snapshot, tracer }
    }

    pub fn snapshot(&self) -> &Arc<Snapshot> {
        &self.snapshot
    }

    /// `reply` is what the backend would say, for the response hooks to see.
    pub fn explain(
        &mut self,
        question: &Question,
        reply: Option<&Answer>,
    ) -> Result<Explanation, String> {
        let snapshot = &*self.snapshot;
        let client = &question.client;
        let bytes = question.to_wire();
        let mut matched = MatchResult::default();
        let query =
            pipeline::validate(&bytes).map_err(|_: Invalid<'_>| "the query is not valid")?;
        let pipeline = Pipeline::new(snapshot, query, client, clock::now());
        let decision = pipeline.decide(&mut self.tracer, RateLimits::Skip, &mut matched);
        let (pool, mut local) = match decision {
            Decision::Forward(slot) => (Some(&snapshot.pools[slot]), None),
            Decision::Respond(local) => (None, Some(local)),
            Decision::Ask(_) => (None, None),
        };
        if let Some((pool, reply)) = pool.zip(reply) {
            let message = reply.encode(&ResponseBuilder {
                query,
                transport: client.transport,
            })?;
            let mut response = Response {
                message,
                rcode: reply.rcode,
                ..Response::default()
            };
            let start = Start {
                pool: Some(pool.slot),
                first_policy: 0,
            };
            local = match pipeline.run_response_hooks(
                &mut self.tracer,
                start,
                &mut response,
                &mut matched,
            ) {
                HookResult::Keep | HookResult::Ask(_) => None,
                HookResult::Replaced => Some(LocalResponse {
                    rcode: response.rcode,
                    ..Reason::PolicyAnswer.into()
                }),
                HookResult::Respond(local) => Some(local),
            };
        }
        let tenant = matched.tenant.map(|slot| &snapshot.tenants[slot]);
        let route = tenant
            .zip(matched.route)
            .map(|(tenant, index)| &tenant.config.routes[index as usize]);
        let header = pool.and_then(|pool| header_addresses(pool.config.identity, client));
        Ok(Explanation {
            digest: snapshot.digest,
            name: question.name.clone(),
            qtype: wire::type_text(question.qtype),
            client: client.source.ip(),
            tenant: tenant.map(|tenant| tenant.name.clone()),
            route: route.map(|(zone, route)| RouteTaken {
                zone: zone.clone(),
                target: route.to_string(),
            }),
            policies: self.tracer.take_steps(),
            pool: pool.map(|pool| pool.name.clone()),
            identity: pool.map(|pool| pool.config.identity),
            backends: pool
                .map(|pool| {
                    pool.backends
                        .iter()
                        .map(|member| member.backend.key.address)
                        .collect()
                })
                .unwrap_or_default(),
            proxy_header: header.map(|(source, destination)| ProxyHeader {
                source,
                destination,
            }),
            outcome: local.as_ref().map(|local| local.reason.outcome()),
            reason: local.as_ref().map(|local| local.reason),
            rcode: local
                .filter(|local| local.reason.outcome() != Outcome::Dropped)
                .map(|local| wire::rcode_text(local.rcode)),
        })
    }
}

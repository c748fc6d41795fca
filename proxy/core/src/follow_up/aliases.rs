//! When a reply calls for a follow-up: by a tenant's `follow_cnames`, or by a route's `fallback`.

use super::{Reply, Step};
use crate::alias::{self, Chain, Shape};
use crate::ids::PoolSlot;
use crate::name::Name;
use crate::outcome::Reason;
use crate::pipeline::MatchResult;
use crate::rules::{ConfigName, FollowCnames};
use crate::snapshot::{CompiledTenant, RouteTarget, Snapshot};
use crate::wire::{
    Answer, MessageRef, Record, Response, Section, flag, get_u16, rcode, rtype, set_u16,
};

/// The first part of a chain, and where it leads.
pub(super) struct Alias {
    pub records: Vec<Record>,
    pub target: Name,
}

/// A quick look at a reply to the client's own query. If it gives false, no follow-up is due.
#[inline]
pub fn may_need_follow_up(
    tenant: &CompiledTenant,
    matched: &MatchResult,
    query: &MessageRef<'_>,
    reply: &[u8],
    rcode: u16,
) -> bool {
    match alias::shape(reply, query) {
        Shape::Direct => rcode == rcode::NXDOMAIN && fallback_of(tenant, matched).is_some(),
        Shape::Complete => mode(tenant, query) == FollowCnames::Always,
        Shape::Unknown => mode(tenant, query) != FollowCnames::Never,
    }
}

/// The fallback of the step's route, if `response` is that route's own pool denying the name.
pub(super) fn fallback(snapshot: &Snapshot, step: &Step, response: &Response) -> Option<PoolSlot> {
    let fallback = step.fallback(snapshot)?;
    if !is_plain_nxdomain(response) {
        return None;
    }
    snapshot.pools.slot_of(fallback)
}

/// With answer records, NXDOMAIN is about an alias's target, and the name itself exists (RFC 6604
/// §3).
pub(super) fn is_plain_nxdomain(response: &Response) -> bool {
    response.rcode == rcode::NXDOMAIN
        && get_u16(&response.message, 6) == 0
        && is_whole(&response.message)
}

/// Under `follow_cnames = "always"`, cuts a chain at the first name that the routes send elsewhere
/// or a gate stops. What is left is dangling, and is followed like any other such chain.
pub(super) fn cut(
    snapshot: &Snapshot,
    step: &Step,
    query: MessageRef<'_>,
    response: &mut Response,
) -> Option<()> {
    let tenant = &snapshot.tenants[step.matched.tenant?];
    if mode(tenant, &query) != FollowCnames::Always || get_u16(&response.message, 6) == 0 {
        return None;
    }
    let reply = MessageRef::parse(&response.message).ok()?;
    if !rcode::is_answer(response.rcode) || !is_whole(reply.bytes) {
        return None;
    }
    let answer = Answer::read(&reply)?;
    let chain = Chain::of(&answer, step.name.clone(), step.qtype);
    let gated = snapshot.gates.get(&tenant.slot);
    let is_routed_elsewhere = |name: &Name| {
        let Some(route) = tenant.route(name.wire()) else {
            return false;
        };
        let (zone, _) = &tenant.config.routes[route.index as usize];
        let is_same_pool =
            matches!(route.target, RouteTarget::Pool(pool) if Some(pool) == step.pool);
        !is_same_pool || gated.is_some_and(|gated| gated.stops_zone(zone))
    };
    let position = 1 + chain.names()[1..].iter().position(is_routed_elsewhere)?;
    let first_part = Answer {
        rcode: rcode::NOERROR,
        records: chain.records_up_to(position, &answer),
    };
    let mut message = first_part.encode_as_relayed(&query).ok()?;
    set_u16(&mut message, 2, reply.flags() & !flag::RCODE);
    response.replace(message, rcode::NOERROR);
    Some(())
}

/// The alias that `reply` ends in, if it is to be followed.
pub(super) fn dangling(
    snapshot: &Snapshot,
    step: &Step,
    query: MessageRef<'_>,
    reply: &Reply,
) -> Option<Alias> {
    let is_answer = matches!(reply, Reply::Relayed(..)) || reply.reason() == Reason::PolicyAnswer;
    let tenant = &snapshot.tenants[step.matched.tenant?];
    if !is_answer || mode(tenant, &query) == FollowCnames::Never || !is_whole(reply.message()?) {
        return None;
    }
    let answer = reply.decode()?;
    let chain = Chain::of(&answer, step.name.clone(), step.qtype);
    if !chain.is_dangling() {
        return None;
    }
    let mut records = chain.records_up_to(chain.names().len() - 1, &answer);
    // A CNAME that came from a wildcard validates only with these (RFC 4035 §3.1.3.3).
    let proofs = answer.records.iter().filter(|record| {
        record.section == Section::Authority
            && [rtype::NSEC, rtype::NSEC3].contains(&record.type_covered())
    });
    records.extend(proofs.cloned());
    Some(Alias {
        records,
        target: chain.last().clone(),
    })
}

/// The pool of the route that matched, and its fallback.
pub(super) fn fallback_of<'a>(
    tenant: &'a CompiledTenant,
    matched: &MatchResult,
) -> Option<(&'a ConfigName, &'a ConfigName)> {
    let (_, route) = &tenant.config.routes[matched.route? as usize];
    route.pool().zip(route.fallback())
}

/// A query without RD asks for one server's view, a signed one can take no edit, and the types
/// CNAME and ANY are answered by the alias itself.
fn mode(tenant: &CompiledTenant, query: &MessageRef<'_>) -> FollowCnames {
    let wants_target = query.flags() & flag::RD != 0
        && !query.layout.signed
        && ![rtype::CNAME, rtype::ANY].contains(&query.qtype());
    if wants_target {
        tenant.config.follow_cnames
    } else {
        FollowCnames::Never
    }
}

fn is_whole(message: &[u8]) -> bool {
    get_u16(message, 2) & flag::TC == 0
}

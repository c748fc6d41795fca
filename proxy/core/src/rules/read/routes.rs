//! Reads a tenant's routes.

use super::RulesReader;
use super::names::pool_name;
use super::route_key::why_not_a_zone;
use crate::diagnostic::ParseError;
use crate::document::{Fields, Key, Node, Value};
use crate::name::Name;
use crate::net::Prefix;
use crate::rules::Route;
use crate::rules::reverse::{Scope, key_as_prefix};

/// Sorted by zone, with each zone once.
pub fn routes<'d>(reader: &mut RulesReader<'d, '_>, key: Key<'d>) -> Option<Vec<(Name, Route)>> {
    let Some(node) = key.node() else {
        reader.context.unparsed.routes = key.table.has_unknown_key;
        return Some(Vec::new());
    };
    let Some(entries) = reader.entries(node) else {
        reader.context.unparsed.routes = true;
        return Some(Vec::new());
    };
    let mut written = Vec::new();
    for entry in entries {
        if let Some(route) = written_route(reader, entry) {
            written.push(route);
        }
    }
    written.sort_by(|a, b| a.zone.cmp(&b.zone));

    warn_of_overridden(reader, &written);

    let mut routes = Vec::with_capacity(written.len());
    for same_zone in written.chunk_by(|a, b| a.zone == b.zone) {
        let first = &same_zone[0];
        for other in same_zone.iter().filter(|other| other.route != first.route) {
            let cause = format!(
                "{:?} and {:?} are one zone, with different routes",
                first.node.key, other.node.key
            );
            reader.problem(other.node, cause, "keep one of them");
            reader.context.unparsed.zones.insert(first.zone.clone());
        }
        routes.push((first.zone.clone(), first.route.clone()));
    }
    Some(routes)
}

/// The value of [`Tenant::reverse_routes`](crate::rules::Tenant::reverse_routes).
pub fn index_reverse_routes(routes: &[(Name, Route)]) -> Box<[(Prefix, u32)]> {
    let mut ranked = rank_reverse_keys(routes.iter().map(|(key, _)| key));
    ranked.dedup_by_key(|(prefix, _)| *prefix);
    ranked.into()
}

/// The places of the `keys` that stand for reverse names, sorted by the range of those. Of keys for
/// one range, the one that decides comes first: a zone before a prefix, then the earlier key.
fn rank_reverse_keys<'a>(keys: impl Iterator<Item = &'a Name>) -> Vec<(Prefix, u32)> {
    let mut ranked = Vec::new();
    for (index, key) in (0..).zip(keys) {
        if let Scope::Reverse(prefix) = Scope::of(key) {
            ranked.push((prefix, key_as_prefix(key).is_some(), index));
        }
    }
    ranked.sort_unstable();
    ranked
        .into_iter()
        .map(|(prefix, _, index)| (prefix, index))
        .collect()
}

/// Two keys for one range are no error, since rule sets that are in service may have them.
fn warn_of_overridden(reader: &mut RulesReader<'_, '_>, written: &[WrittenRoute<'_>]) {
    let ranked = rank_reverse_keys(written.iter().map(|it| &it.zone));
    for same_range in ranked.chunk_by(|a, b| a.0 == b.0) {
        let winner = &written[same_range[0].1 as usize];
        for (_, index) in &same_range[1..] {
            let other = &written[*index as usize];
            if other.zone != winner.zone && other.route != winner.route {
                let cause = format!(
                    "route {:?} has no effect: {:?} stands for the same names, and decides them",
                    other.node.key, winner.node.key
                );
                reader.warn(other.node, cause, "keep one of them");
            }
        }
    }
}

struct WrittenRoute<'d> {
    zone: Name,
    route: Route,
    node: &'d Node<'d>,
}

fn written_route<'d>(
    reader: &mut RulesReader<'d, '_>,
    node: &'d Node<'d>,
) -> Option<WrittenRoute<'d>> {
    if let Some(dotted) = unquoted_zone(node) {
        let cause = format!("{dotted} reads as nested tables, not as a zone");
        let fix = format!("put the zone in quotes: {dotted:?} = ...");
        reader.problem(node, cause, fix);
        reader.context.unparsed.routes = true;
        return None;
    }
    let zone = reader.check(node, &node.key, parse_zone(&node.key));
    let route = route(reader, node);
    let Some(zone) = zone else {
        reader.context.unparsed.routes = true;
        return None;
    };
    if let Some(ParseError { cause, fix }) = why_not_a_zone(&zone) {
        let cause = format!(
            "route {:?} {cause}, so only that very name takes it",
            node.key
        );
        reader.warn(node, cause, fix);
    }
    let Some(route) = route else {
        reader.context.unparsed.zones.insert(zone);
        return None;
    };
    Some(WrittenRoute { zone, route, node })
}

fn route<'d>(reader: &mut RulesReader<'d, '_>, node: &'d Node<'d>) -> Option<Route> {
    if !matches!(node.value, Value::Table(_)) {
        return pool_name(reader, node).map(Route::Pool);
    }
    let fields = reader.table(node, "a route", &["action", "pool", "fallback"])?;
    let pool_key = fields.get("pool").or(fields.get("fallback"));
    match (fields.get("action"), pool_key) {
        (Some(_), Some(beside)) => {
            let cause = format!(
                "{:?} cannot stand beside \"action\", which is final",
                beside.key
            );
            reader.problem(beside, cause, "keep either the action or the pools");
            None
        }
        (Some(action), None) => reader.parsed(action).map(|action| Route::Action { action }),
        (None, Some(_)) => pool_route(reader, &fields),
        (None, None) => {
            // An unknown key was reported already, and is most likely one of the two.
            if !fields.has_unknown_key {
                reader.required(&fields, "action", "\"refuse\", or pool = \"NAME\"");
            }
            None
        }
    }
}

fn pool_route<'d>(reader: &mut RulesReader<'d, '_>, fields: &Fields<'d>) -> Option<Route> {
    let pool = reader.required(fields, "pool", "\"NAME\"");
    let pool = pool.and_then(|node| pool_name(reader, node));
    let Some(fallback_node) = fields.get("fallback") else {
        // An unknown key may be a misspelt fallback, which must not count as dropped.
        return pool.filter(|_| !fields.has_unknown_key).map(Route::Pool);
    };
    let fallback = pool_name(reader, fallback_node)?;
    let pool = pool?;
    if fallback == pool {
        let cause = format!("pool {pool:?} cannot be its own fallback");
        reader.problem(
            fallback_node,
            cause,
            "name another pool, or remove `fallback`",
        );
        return None;
    }
    Some(Route::WithFallback { pool, fallback })
}

fn parse_zone(text: &str) -> Result<Name, ParseError> {
    let name: Name = text.trim().parse()?;
    if let Some(parent) = name.wire().strip_prefix(b"\x01*") {
        let zone = crate::name::to_text(parent);
        return Err(ParseError::new(
            "is a wildcard",
            format!("write {zone:?}: a zone covers every name below it"),
        ));
    }
    Ok(name)
}

/// In TOML, `acme.internal = "private"` is a table `acme` with a key `internal`. Gives the zone
/// that was meant.
fn unquoted_zone(node: &Node<'_>) -> Option<String> {
    let inner = node.entries().first()?;
    if is_route_table(node, &inner.key) {
        return None;
    }
    let rest = unquoted_zone(inner).unwrap_or_else(|| inner.key.to_string());
    Some(format!("{}.{rest}", node.key))
}

/// Whether a table's keys were meant as a route's, and not as further labels of a zone.
fn is_route_table(node: &Node<'_>, first_key: &str) -> bool {
    let distance = |key| strsim::osa_distance(first_key, key);
    // Many labels are near "pool", but a key with a dot in it was quoted.
    let is_misspelt_pool = node.key.contains('.') && distance("pool") <= 1;
    let has_pools = node
        .entries()
        .iter()
        .any(|entry| ["pool", "fallback"].contains(&&*entry.key));
    has_pools || is_misspelt_pool || distance("action") <= 2
}

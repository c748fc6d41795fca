//! Reads a tenant's routes.

use super::RulesReader;
use super::names::pool_name;
use crate::diagnostic::ParseError;
use crate::document::{Key, Node, Value};
use crate::name::Name;
use crate::rules::Route;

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
    let fields = reader.table(node, "a route", &["action"])?;
    let action = reader.required(&fields, "action", "\"refuse\"")?;
    let action = reader.parsed(action)?;
    Some(Route::Action { action })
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
    let inner = node
        .entries()
        .first()
        .filter(|inner| strsim::osa_distance(&inner.key, "action") > 2 && inner.key != "pool")?;
    Some(format!(
        "{}.{}",
        node.key,
        unquoted_zone(inner).unwrap_or_else(|| inner.key.to_string())
    ))
}

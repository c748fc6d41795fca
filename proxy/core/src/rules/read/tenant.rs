//! Reads one tenant, and notes which of the keys that grant access were not understood.

use std::sync::Arc;

use super::names::{config_name, pool_name};
use super::routes::index_reverse_routes;
use super::{ParsedRules, RulesReader, UnparsedFields};
use crate::diagnostic::ParseError;
use crate::document::{Fields, Key, Node};
use crate::keyword::Keyword;
use crate::net::{self, Prefix};
use crate::rules::{Allow, ConfigName, Line, Tenant, ZoneOperation, default_clients};

pub fn add_tenant<'d>(
    reader: &mut RulesReader<'d, '_>,
    parsed: &mut ParsedRules,
    written_name: &str,
    node: &'d Node<'d>,
) {
    let name = config_name(reader, node, written_name);
    let (Some(name), Some(fields)) = (name, Tenant::fields(reader, node)) else {
        // A name that is refused may be a known one with a stray space.
        parsed.unparsed.absent.insert(written_name.trim().into());
        return;
    };
    let tenant = Tenant::from_fields(reader, &fields);
    let unparsed = std::mem::take(&mut reader.context.unparsed);
    let Some(mut tenant) = tenant else {
        parsed.unparsed.absent.insert(name);
        return;
    };
    tenant.line = Line(reader.line(fields.place_of("addresses")));
    tenant.reverse_routes = index_reverse_routes(&tenant.routes);
    if !unparsed.clients {
        check_allowed_are_clients(reader, &fields, &tenant);
    }
    if unparsed != UnparsedFields::default() {
        parsed.unparsed.tenants.insert(name.clone(), unparsed);
    }
    parsed.rules.tenants.insert(name, Arc::new(tenant));
}

pub fn id<'d>(reader: &mut RulesReader<'d, '_>, key: Key<'d>) -> Option<Option<ConfigName>> {
    let before = reader.mistakes();
    let id = key.node().and_then(|node| parse_id(reader, node));
    reader.context.unparsed.id = is_unparsed(reader, key, before);
    Some(id)
}

pub fn addresses<'d>(reader: &mut RulesReader<'d, '_>, key: Key<'d>) -> Option<Vec<Prefix>> {
    let before = reader.mistakes();
    reader.required(&key.table, key.name, "[\"192.0.2.1\"]");
    let addresses = prefixes(reader, key);
    reader.context.unparsed.addresses = is_unparsed(reader, key, before);
    Some(addresses.unwrap_or_default())
}

pub fn clients<'d>(reader: &mut RulesReader<'d, '_>, key: Key<'d>) -> Option<Arc<[Prefix]>> {
    let before = reader.mistakes();
    let clients = prefixes(reader, key);
    reader.context.unparsed.clients = is_unparsed(reader, key, before);
    Some(clients.map_or_else(default_clients, Arc::from))
}

pub fn allow<'d>(reader: &mut RulesReader<'d, '_>, key: Key<'d>) -> Option<Allow> {
    if key.node().is_some() || key.table.has_unknown_key {
        // Each key that is then understood takes itself out again.
        reader.context.unparsed.allow.extend(ZoneOperation::ALL);
    }
    Some(reader.value(key).unwrap_or_default())
}

/// One key of `allow`.
pub fn allowed_clients<'d>(reader: &mut RulesReader<'d, '_>, key: Key<'d>) -> Option<Vec<Prefix>> {
    let before = reader.mistakes();
    let clients = prefixes(reader, key);
    if !is_unparsed(reader, key, before) {
        let operations = &mut reader.context.unparsed.allow;
        operations.retain(|operation| operation.as_str() != key.name);
    }
    Some(clients.unwrap_or_default())
}

pub fn granted_pools<'d>(
    reader: &mut RulesReader<'d, '_>,
    key: Key<'d>,
) -> Option<Vec<ConfigName>> {
    let before = reader.mistakes();
    let mut pools = match key.node() {
        Some(node) => reader.list(node, pool_name),
        None => Vec::new(),
    };
    reader.context.unparsed.pools = is_unparsed(reader, key, before);
    pools.sort_unstable();
    pools.dedup();
    Some(pools)
}

fn check_allowed_are_clients<'d>(
    reader: &mut RulesReader<'d, '_>,
    fields: &Fields<'d>,
    tenant: &Tenant,
) {
    for &operation in ZoneOperation::ALL {
        for prefix in tenant.allow.clients(operation) {
            if net::aggregate_overlapping(&tenant.clients, prefix).is_empty() {
                let cause = format!("allow.{operation} has {prefix}, which is not in `clients`");
                let fix = "add it to `clients`, or it will be refused";
                reader.warn(fields.place_of("allow"), cause, fix);
            }
        }
    }
}

/// Whether reading `key` met a mistake, or it is absent beside an unknown key that may mean it.
fn is_unparsed(reader: &RulesReader<'_, '_>, key: Key<'_>, mistakes_before: usize) -> bool {
    reader.mistakes() > mistakes_before || (key.node().is_none() && key.table.has_unknown_key)
}

fn parse_id<'d>(reader: &mut RulesReader<'d, '_>, node: &'d Node<'d>) -> Option<ConfigName> {
    let text = reader.text(node)?;
    if (1..=256).contains(&text.len()) && !text.contains(char::is_control) {
        return Some(text.into());
    }
    let error = ParseError::new("cannot be an id", "use 1 to 256 printable bytes");
    reader.check(node, text, Err(error))
}

fn prefixes<'d>(reader: &mut RulesReader<'d, '_>, key: Key<'d>) -> Option<Vec<Prefix>> {
    let mut prefixes = reader.value(key)?;
    net::aggregate(&mut prefixes);
    Some(prefixes)
}

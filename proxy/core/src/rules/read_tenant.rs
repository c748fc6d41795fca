//! Reads one tenant, and notes which of its parts were not understood.

use std::sync::Arc;

use super::model::{ConfigName, Limits, Line, Route, Tenant, default_clients};
use super::read::{ParsedRules, RulesReader, UnparsedFields, parse_label};
use crate::diagnostic::ParseError;
use crate::document::{Fields, Node, Value};
use crate::name::Name;
use crate::net::{self, Prefix};

const KEYS: [&str; 9] = [
    "id",
    "addresses",
    "clients",
    "labels",
    "pools",
    "limits",
    "metrics",
    "routes",
    "policies",
];

impl<'d> RulesReader<'d, '_> {
    pub(super) fn add_tenant(&mut self, draft: &mut ParsedRules, name: &str, node: &'d Node<'d>) {
        // A name that is refused may be a known one with a stray space.
        let label = self.check(node, name, parse_label(name));
        let Some((label, fields)) = label.zip(self.table(node, "a tenant", &KEYS)) else {
            draft.unparsed.absent.insert(name.trim().into());
            return;
        };
        let mut unparsed = UnparsedFields::default();
        let tenant = self.tenant(&fields, &mut unparsed);
        if unparsed != UnparsedFields::default() {
            draft.unparsed.tenants.insert(label.clone(), unparsed);
        }
        draft.rules.tenants.insert(label, Arc::new(tenant));
    }

    fn tenant(&mut self, fields: &Fields<'d>, unparsed: &mut UnparsedFields) -> Tenant {
        let addresses_node = self.required(fields, "addresses", "[\"192.0.2.1\"]");
        let addresses = self.doubted(fields, "addresses", &mut unparsed.addresses, Self::prefixes);
        unparsed.addresses |= addresses_node.is_none();
        let routes = fields
            .get("routes")
            .map(|node| self.routes(node, unparsed))
            .unwrap_or_default();
        unparsed.routes |= fields.has_unknown_key && fields.get("routes").is_none();
        let pools = self.doubted(fields, "pools", &mut unparsed.pools, |reader, node| {
            reader.list(node, |_, n| Some(n))
        });
        let written = pools.unwrap_or_default();
        let mut pools: Vec<ConfigName> = written
            .iter()
            .filter_map(|node| self.pool_name(node))
            .collect();
        unparsed.pools |= pools.len() < written.len();
        pools.sort_unstable();
        pools.dedup();
        let clients = self.doubted(fields, "clients", &mut unparsed.clients, Self::prefixes);
        Tenant {
            id: self
                .doubted(fields, "id", &mut unparsed.id, Self::id)
                .flatten(),
            addresses: addresses.unwrap_or_default(),
            clients: clients.map_or_else(default_clients, Arc::from),
            labels: fields
                .get("labels")
                .map(|node| self.labels(node))
                .unwrap_or_default(),
            pools,
            limits: fields
                .get("limits")
                .and_then(|node| self.limits(node))
                .unwrap_or_default(),
            metrics: self.flag(fields, "metrics"),
            routes,
            policies: fields
                .get("policies")
                .map(|node| self.policies(node, false))
                .unwrap_or_default(),
            line: Line(self.line(addresses_node.unwrap_or(fields.node))),
        }
    }

    /// Reads a key that grants access. It is in doubt if it has a mistake, or is absent beside an unknown key.
    fn doubted<T>(
        &mut self,
        fields: &Fields<'d>,
        key: &str,
        doubt: &mut bool,
        read: impl FnOnce(&mut Self, &'d Node<'d>) -> T,
    ) -> Option<T> {
        let before = self.mistakes();
        let value = fields.get(key).map(|node| read(self, node));
        *doubt = self.mistakes() > before || (value.is_none() && fields.has_unknown_key);
        value
    }

    fn id(&mut self, node: &'d Node<'d>) -> Option<ConfigName> {
        let text = self.text(node)?;
        let is_valid = (1..=256).contains(&text.len()) && !text.contains(char::is_control);
        let id = is_valid.then(|| text.into());
        self.check(
            node,
            text,
            id.ok_or_else(|| ParseError::new("cannot be an id", "use 1 to 256 printable bytes")),
        )
    }

    fn prefixes(&mut self, node: &'d Node<'d>) -> Vec<Prefix> {
        let mut prefixes = self.list(node, |reader, item| reader.parsed(item));
        net::aggregate(&mut prefixes);
        prefixes
    }

    fn limits(&mut self, node: &'d Node<'d>) -> Option<Limits> {
        let fields = self.table(node, "limits", &["qps", "client_qps", "in_flight"])?;
        let mut rate = |key| {
            fields
                .get(key)
                .and_then(|node| self.integer(node, 1..=100_000_000))
        };
        let (qps, client_qps) = (rate("qps"), rate("client_qps"));
        Some(Limits {
            qps,
            client_qps,
            in_flight: self.number(&fields, "in_flight", 1..=32_768),
        })
    }

    fn routes(&mut self, node: &'d Node<'d>, unparsed: &mut UnparsedFields) -> Vec<(Name, Route)> {
        let entries = self.entries(node);
        unparsed.routes = entries.is_none();
        let mut routes = Vec::new();
        for entry in entries.unwrap_or_default() {
            if let Some(dotted) = unquoted_zone(entry) {
                let fix = format!("put the zone in quotes: {dotted:?} = ...");
                self.problem(
                    entry,
                    format!("{dotted} reads as nested tables, not as a zone"),
                    fix,
                );
                unparsed.routes = true;
                continue;
            }
            let zone = self.check(entry, &entry.key, parse_zone(&entry.key));
            match (zone, self.route(entry)) {
                (Some(zone), Some(route)) => routes.push((zone, route, entry)),
                (Some(zone), None) => unparsed.zones.extend([zone]),
                (None, _) => unparsed.routes = true,
            }
        }
        routes.sort_by(|a, b| a.0.cmp(&b.0));
        routes.dedup_by(|later, earlier| {
            if later.0 == earlier.0 && later.1 != earlier.1 {
                let cause = format!(
                    "{:?} and {:?} are one zone, with different routes",
                    earlier.2.key, later.2.key
                );
                self.problem(later.2, cause, "keep one of them");
                unparsed.zones.insert(later.0.clone());
            }
            later.0 == earlier.0
        });
        let mut routes: Vec<_> = routes
            .into_iter()
            .map(|(zone, route, _)| (zone, route))
            .collect();
        routes.shrink_to_fit();
        routes
    }

    fn route(&mut self, node: &'d Node<'d>) -> Option<Route> {
        if !matches!(node.value, Value::Table(_)) {
            return self.pool_name(node).map(Route::Pool);
        }
        let fields = self.table(node, "a route", &["action"])?;
        let action = self.required(&fields, "action", "\"refuse\"")?;
        Some(Route::Action {
            action: self.parsed(action)?,
        })
    }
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

/// In TOML, `acme.internal = "private"` is a table `acme` with a key `internal`. Gives the zone that was meant.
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

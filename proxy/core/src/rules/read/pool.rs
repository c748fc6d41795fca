//! Reads pools.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::Arc;

use super::names::config_name;
use super::{RulesContext, RulesReader};
use crate::document::{Fields, FromNode, Key, Node, Value};
use crate::rules::{
    BackendConfig, BackendTls, BackendTransport, Balance, ConfigName, Egress, Endpoint, HttpPath,
    Identity, Line, MAX_BACKENDS, Pool, WeightedEndpoint,
};

pub fn pools<'d>(
    reader: &mut RulesReader<'d, '_>,
    key: Key<'d>,
) -> BTreeMap<ConfigName, Arc<Pool>> {
    let nodes = reader.entries_of(key).iter();
    nodes.filter_map(|node| named_pool(reader, node)).collect()
}

/// From here on its name counts as defined, even if it has mistakes.
pub fn named_pool<'d>(
    reader: &mut RulesReader<'d, '_>,
    node: &'d Node<'d>,
) -> Option<(ConfigName, Arc<Pool>)> {
    reader.context.pools.insert(ConfigName::from(&*node.key));
    let name = config_name(reader, node, &node.key);
    name.zip(pool(reader, node).map(Arc::new))
}

pub fn backends<'d>(reader: &mut RulesReader<'d, '_>, key: Key<'d>) -> Option<Vec<BackendConfig>> {
    let mut backends: Vec<BackendConfig> = Vec::new();
    let Some(node) = reader.required(&key.table, key.name, "[\"192.0.2.1:53\"]") else {
        return Some(backends);
    };
    let Some(items) = reader.array(node) else {
        return Some(backends);
    };
    if !(1..=MAX_BACKENDS).contains(&items.len()) {
        let cause = format!("a pool has 1 to {MAX_BACKENDS} backends");
        reader.problem(node, cause, "add one, or split the pool");
        return Some(backends);
    }
    reader.context.default_port = match peek(&key.table, "transport") {
        Some(BackendTransport::Tls) => 853,
        Some(BackendTransport::Https) => 443,
        _ => 53,
    };
    for item in items {
        let Some(backend) = backend(reader, item) else {
            continue;
        };
        let endpoint = backend.endpoint();
        match backends.iter().find(|known| known.endpoint() == endpoint) {
            None => backends.push(backend),
            Some(known) if *known == backend => {}
            Some(_) => {
                let cause = format!("{endpoint} has two weights");
                reader.problem(item, cause, "keep one of them");
            }
        }
    }
    Some(backends)
}

impl FromNode<RulesContext<'_>> for Endpoint {
    fn from_node<'d>(reader: &mut RulesReader<'d, '_>, node: &'d Node<'d>) -> Option<Self> {
        let text = reader.text(node)?;
        let endpoint = Self::parse(text.trim(), reader.context.default_port);
        reader.check(node, text, endpoint)
    }
}

fn pool<'d>(reader: &mut RulesReader<'d, '_>, node: &'d Node<'d>) -> Option<Pool> {
    let before = reader.mistakes();
    let fields = Pool::fields(reader, node)?;
    let mut pool = Pool::from_fields(reader, &fields)?;
    pool.line = Line(reader.line(node));
    if pool.balance != Balance::Failover {
        pool.backends.sort_unstable();
    }
    // A key with a mistake has its default, which might clash with the others.
    if reader.mistakes() == before {
        check_combination(reader, &fields, &pool);
    }
    Some(pool)
}

fn check_combination<'d>(reader: &mut RulesReader<'d, '_>, fields: &Fields<'d>, pool: &Pool) {
    let identity = pool.identity;
    if identity == Identity::Edns && pool.edns.is_none() {
        let cause = "identity \"edns\" needs an option code and a key";
        let fix = "add edns = { code = 65431, key = \"backends\" }";
        reader.problem(fields.place_of("identity"), cause, fix);
    }
    if identity != Identity::Edns && pool.edns.is_some() {
        let cause = "\"edns\" has no effect under this identity";
        let fix = "add identity = \"edns\", or remove it";
        reader.problem(fields.place_of("edns"), cause, fix);
    }
    if !pool.transport.is_encrypted() && pool.tls != BackendTls::default() {
        let cause = "\"tls\" has no effect on this transport";
        let fix = "add transport = \"tls\" or \"https\", or remove it";
        reader.problem(fields.place_of("tls"), cause, fix);
    }
    if pool.transport != BackendTransport::Https && pool.path != HttpPath::default() {
        let cause = "\"path\" has no effect on this transport";
        let fix = "add transport = \"https\", or remove it";
        reader.problem(fields.place_of("path"), cause, fix);
    }
    for backend in &pool.backends {
        check_egress(reader, fields, &pool.egress(), backend.endpoint());
    }
}

fn check_egress<'d>(
    reader: &mut RulesReader<'d, '_>,
    fields: &Fields<'d>,
    egress: &Egress,
    endpoint: &Endpoint,
) {
    let ip = match endpoint {
        Endpoint::Address(address) => address.ip(),
        Endpoint::LinkLocal { ip, .. } => (*ip).into(),
        Endpoint::Host(..) => return,
    };
    if let Some(source) = egress.source
        && !egress.can_reach(ip)
    {
        let cause = format!("source {source} cannot reach {endpoint}");
        let fix = "use IPv4 for both, or IPv6 for both";
        reader.problem(fields.place_of("source"), cause, fix);
    }
    if let Endpoint::LinkLocal { interface, .. } = endpoint
        && let Some(own) = &egress.interface
        && own.as_str() != &**interface
    {
        let cause = format!("interface {own} cannot reach {endpoint}");
        let fix = "name the same interface in both, or remove this key";
        reader.problem(fields.place_of("interface"), cause, fix);
    }
}

fn backend<'d>(reader: &mut RulesReader<'d, '_>, node: &'d Node<'d>) -> Option<BackendConfig> {
    if !matches!(node.value, Value::Table(_)) {
        return Endpoint::from_node(reader, node).map(BackendConfig::Plain);
    }
    let weighted = WeightedEndpoint::from_node(reader, node)?;
    if weighted.weight.0 == 1 {
        Some(BackendConfig::Plain(weighted.address))
    } else {
        Some(BackendConfig::Weighted(weighted))
    }
}

/// The value of another key. Its mistakes are reported when its own turn comes.
fn peek<T: FromStr>(fields: &Fields<'_>, key: &str) -> Option<T> {
    fields.get(key)?.as_text()?.trim().parse().ok()
}

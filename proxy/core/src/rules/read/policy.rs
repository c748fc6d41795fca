//! Reads a chain of policies.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::RulesReader;
use super::names::config_name;
use crate::digest::Digest;
use crate::document::{FromNode, Key, Node};
use crate::net::{self, Prefix};
use crate::rules::{ConfigName, Line, ListSource, Module, Policy, Settings, SettingsLines, router};

const MAX_TENANT_POLICIES: usize = 16;
const MAX_PLATFORM_POLICIES: usize = 256;
/// Leaves room for the tables around them, so that settings which load alone also load in a whole
/// rule set.
const MAX_SETTINGS_DEPTH: usize = 16;
const MAX_SETTINGS_BYTES: usize = 64 << 10;
/// The key that pins `module`. It is checked and not kept, so it is no field of [`Policy`].
const PIN: &str = "sha256";

pub fn platform_policies<'d>(reader: &mut RulesReader<'d, '_>, key: Key<'d>) -> Vec<Arc<Policy>> {
    chain(reader, key, Owner::Platform)
}

pub fn tenant_policies<'d>(
    reader: &mut RulesReader<'d, '_>,
    key: Key<'d>,
) -> Option<Vec<Arc<Policy>>> {
    Some(chain(reader, key, Owner::Tenant))
}

pub fn policy_clients<'d>(
    reader: &mut RulesReader<'d, '_>,
    key: Key<'d>,
) -> Option<Option<Vec<Prefix>>> {
    let mut clients: Option<Vec<Prefix>> = reader.value(key);
    if let Some(clients) = &mut clients {
        net::aggregate(clients);
    }
    Some(clients)
}

pub fn module<'d>(reader: &mut RulesReader<'d, '_>, key: Key<'d>) -> Option<Module> {
    let node = reader.required(&key.table, key.name, "\"builtin:router\"")?;
    let text = reader.text(node)?;
    let module = match text.split_once(':') {
        Some((scheme, name)) if scheme.eq_ignore_ascii_case("builtin") => {
            Module::Builtin(reader.check(node, name, name.parse())?)
        }
        _ => Module::Stored(Digest::from_node(reader, node)?),
    };
    let Some(pin_node) = key.table.get(PIN) else {
        return Some(module);
    };
    let pin: Digest = reader.parsed(pin_node)?;
    match module {
        Module::Stored(actual) if actual == pin => Some(module),
        Module::Stored(actual) => {
            let actual = actual.hex();
            let cause = format!("{text:?} does not match its pin: its digest is {actual}");
            let fix = "restore the pinned file, or pin the new one if you trust it";
            reader.problem(pin_node, cause, fix);
            None
        }
        Module::Builtin(_) => {
            let cause = "a built-in module cannot be pinned";
            reader.problem(pin_node, cause, "remove `sha256`");
            None
        }
    }
}

pub fn settings<'d>(reader: &mut RulesReader<'d, '_>, key: Key<'d>) -> Option<Settings> {
    let Some(node) = key.node() else {
        return Some(Settings::default());
    };
    reader.entries(node)?;
    if node.depth() > MAX_SETTINGS_DEPTH {
        let cause = format!("these settings nest more than {MAX_SETTINGS_DEPTH} deep");
        reader.problem(node, cause, "flatten them");
    }
    let mut json = node.to_json();
    let module = key.table.get("module").and_then(Node::as_text);
    if module.is_some_and(|module| module.eq_ignore_ascii_case("builtin:router")) {
        router::canonicalise(&mut json);
    }
    let settings = Settings::new(&json);
    if settings.json().len() > MAX_SETTINGS_BYTES {
        let fix = "move long sets of names or addresses into `lists`";
        reader.problem(node, "these settings are over 64 KiB", fix);
    }
    Some(settings)
}

pub fn lists<'d>(
    reader: &mut RulesReader<'d, '_>,
    key: Key<'d>,
) -> Option<BTreeMap<ConfigName, ListSource>> {
    let mut lists = BTreeMap::new();
    for entry in reader.entries_of(key) {
        let name = config_name(reader, entry, &entry.key);
        if let (Some(name), Some(file)) = (name, ListSource::from_node(reader, entry)) {
            lists.insert(name, file);
        }
    }
    Some(lists)
}

#[derive(Clone, Copy, PartialEq)]
enum Owner {
    Platform,
    Tenant,
}

impl Owner {
    fn max_policies(self) -> usize {
        match self {
            Self::Platform => MAX_PLATFORM_POLICIES,
            Self::Tenant => MAX_TENANT_POLICIES,
        }
    }

    /// The keys that its policies may have, in the order that a fix lists them.
    fn keys(self) -> Vec<&'static str> {
        let mut keys = Vec::new();
        for &key in Policy::KEYS {
            match key {
                "module" => keys.extend([key, PIN]),
                "select" => {}
                _ => keys.push(key),
            }
        }
        if self == Self::Platform {
            keys.push("select");
        }
        keys
    }
}

fn chain<'d>(reader: &mut RulesReader<'d, '_>, key: Key<'d>, owner: Owner) -> Vec<Arc<Policy>> {
    let Some(items) = key.node().and_then(|node| reader.array(node)) else {
        return Vec::new();
    };
    let most = owner.max_policies();
    if let Some(excess) = items.get(most) {
        let cause = format!("there are more than {most} policies here");
        reader.problem(excess, cause, "merge some of them");
        return Vec::new();
    }
    let keys = owner.keys();
    let mut policies: Vec<Arc<Policy>> = Vec::with_capacity(items.len());
    for item in items {
        let Some(policy) = policy(reader, item, &keys) else {
            continue;
        };
        if policies.iter().any(|known| known.name == policy.name) {
            let cause = format!("two policies are named {:?}", policy.name);
            reader.problem(item, cause, "rename one of them");
        }
        policies.push(Arc::new(policy));
    }
    policies
}

fn policy<'d>(
    reader: &mut RulesReader<'d, '_>,
    node: &'d Node<'d>,
    keys: &[&str],
) -> Option<Policy> {
    let before = reader.mistakes();
    let fields = reader.table(node, Policy::WHAT, keys)?;
    let mut policy = Policy::from_fields(reader, &fields)?;
    // A policy that is only half read would add mistakes of its own when it checks its settings.
    if reader.mistakes() > before {
        return None;
    }
    let inputs = (policy.module, &policy.settings, &policy.lists);
    policy.fingerprint = Digest::of(&serde_json::to_vec(&inputs).expect("plain JSON"));
    let place = fields.get("settings").unwrap_or(fields.place_of("module"));
    policy.line = Line(reader.line(place));
    if let Some(settings) = fields.get("settings") {
        policy.settings_lines = SettingsLines::of(settings, &|node| reader.line(node));
    }
    Some(policy)
}

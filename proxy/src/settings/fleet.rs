//! The `[fleet]` table.

use std::collections::BTreeMap;
use std::path::PathBuf;

use async_nats::ServerAddr;
use namegate_core::diagnostic::ParseError;
use namegate_core::document::{BaseDirectory, Key, Number};
use namegate_core::table;
use schemars::JsonSchema;

use super::read::SettingsReader;

const MAX_LABELS_BYTES: usize = 4096;

table! {
    /// With this table the node takes its rules from a fleet. A publisher needs no other.
    #[derive(Clone, Debug, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct Fleet as "[fleet]" in BaseDirectory {
        /// The NATS servers, such as `nats://127.0.0.1:4222`.
        #[schemars(with = "Vec<String>")]
        pub servers: Vec<ServerAddr> => servers,
        /// Each fleet has one rule set.
        pub name: String => name,
        /// Default: the host's name.
        #[serde(default)]
        pub node: String => node,
        /// The public keys that may sign rule sets.
        #[serde(default)]
        pub trust: Vec<PathBuf>,
        /// For choosing canaries.
        #[serde(default)]
        pub labels: BTreeMap<String, String> => labels,
        /// A NATS `.creds` file, or a file with a user's NKey seed.
        pub credentials: Option<PathBuf>,
        pub tls: Option<FleetTls> => tls,
        /// How often the node reports. It is silent once it has missed three reports.
        #[serde(default)]
        pub heartbeat_seconds: Number<1, 3600, 5>,
    }
}

table! {
    /// With this table, only TLS is spoken to the broker.
    #[derive(Clone, Debug, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct FleetTls as "[fleet.tls]" in BaseDirectory {
        /// Default: the system's roots.
        pub ca: Option<PathBuf>,
        /// A client certificate.
        pub certificate: Option<PathBuf>,
        pub key: Option<PathBuf>,
    }
}

pub(super) fn read<'d>(reader: &mut SettingsReader<'d>, key: Key<'d>) -> Option<Option<Fleet>> {
    let Some(fields) = key.node().and_then(|node| Fleet::fields(reader, node)) else {
        return Some(None);
    };
    if let Some(rules) = key.table.get("rules") {
        let cause = "a fleet's node takes its rules from the fleet";
        let fix = "remove `rules`, and send that file with `namegate fleet publish`";
        reader.problem(rules, cause, fix);
    }
    let fleet = Fleet::from_fields(reader, &fields);
    if let Some(fleet) = fleet.as_ref().filter(|_| key.table.get("listen").is_some()) {
        if fleet.trust.is_empty() {
            let fix = "add trust = [\"publisher.key.pub\"]";
            reader.problem(fields.place_of("trust"), "this node trusts no key", fix);
        }
        if fields.get("node").is_none() && !is_node_name(&fleet.node) {
            let cause = format!("the host's name, {:?}, cannot be a node's", fleet.node);
            reader.problem(fields.node, cause, "add node = \"node-1\"");
        }
    }
    Some(fleet)
}

fn servers<'d>(reader: &mut SettingsReader<'d>, key: Key<'d>) -> Option<Vec<ServerAddr>> {
    let example = "[\"nats://127.0.0.1:4222\"]";
    let node = reader.required(&key.table, key.name, example)?;
    if reader.array(node)?.is_empty() {
        reader.problem(node, "there is no server", format!("write {example}"));
    }
    Some(reader.list(node, |reader, item| {
        let server = reader.text(item)?.trim().parse::<ServerAddr>().ok();
        let server = server.filter(|it| {
            !it.is_websocket()
                && it
                    .clone()
                    .into_inner()
                    .host_str()
                    .is_some_and(|it| !it.is_empty())
        });
        if server.is_none() {
            // The text may hold a password, so it is not repeated.
            let fix = "write it like \"nats://127.0.0.1:4222\", or with tls://";
            reader.problem(item, "this is not a NATS server's address", fix);
        }
        server
    }))
}

/// Names stand in NATS subjects, where other characters have a meaning.
fn is_word(text: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    (1..=64).contains(&text.len()) && text.bytes().all(is_allowed)
}

fn is_node_name(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(is_word)
}

fn name<'d>(reader: &mut SettingsReader<'d>, key: Key<'d>) -> Option<String> {
    let node = reader.required(&key.table, key.name, "\"edge\"")?;
    let text = reader.text(node)?;
    let fix = "use 1 to 64 ASCII letters, digits, - and _";
    let name = is_word(text).then(|| text.to_owned());
    reader.check(
        node,
        text,
        name.ok_or(ParseError::new("cannot be a fleet's name", fix)),
    )
}

fn node<'d>(reader: &mut SettingsReader<'d>, key: Key<'d>) -> Option<String> {
    let Some(node) = key.node() else {
        return Some(host_name());
    };
    let text = reader.text(node)?;
    let fix = "use ASCII letters, digits, - and _, with dots as in a host's name";
    let name = text.strip_suffix('.').unwrap_or(text);
    let name = is_node_name(name).then(|| name.to_owned());
    reader.check(
        node,
        text,
        name.ok_or(ParseError::new("cannot be a node's name", fix)),
    )
}

/// Empty where the system does not tell it this way.
fn host_name() -> String {
    let name = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    name.trim().trim_end_matches('.').into()
}

fn labels<'d>(reader: &mut SettingsReader<'d>, key: Key<'d>) -> Option<BTreeMap<String, String>> {
    let mut labels = BTreeMap::new();
    let mut size = 0;
    for entry in reader.entries_of(key) {
        if let Some(value) = reader.text(entry) {
            size += entry.key.len() + value.len();
            labels.insert(entry.key.to_string(), value.to_owned());
        }
    }
    if size > MAX_LABELS_BYTES {
        let place = key.table.place_of(key.name);
        reader.problem(place, "the labels are over 4 KiB", "shorten them");
    }
    Some(labels)
}

fn tls<'d>(reader: &mut SettingsReader<'d>, key: Key<'d>) -> Option<Option<FleetTls>> {
    let Some(fields) = key.node().and_then(|node| FleetTls::fields(reader, node)) else {
        return Some(None);
    };
    if fields.get("certificate").is_some() != fields.get("key").is_some() {
        let cause = "a client certificate needs both `certificate` and `key`";
        reader.problem(fields.node, cause, "add the other, or remove this one");
    }
    Some(FleetTls::from_fields(reader, &fields))
}

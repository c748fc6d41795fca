//! Reads settings, reporting every mistake at once.
//!
//! Each table's keys are declared with its type. Here are the keys that need more than their type
//! to be read, and the checks that span several keys.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use namegate_core::client::Transport;
use namegate_core::diagnostic::Diagnostic;
use namegate_core::document::{self, BaseDirectory, Document, Key, Node, Reader, Value};
use namegate_core::net::{self, Prefix};

use super::{Dnstap, Listen, Settings, WorkerCount, default_workers};
use crate::fs::read_limited;

const MAX_SETTINGS_BYTES: usize = 1 << 20;

pub(super) type SettingsReader<'d> = Reader<'d, BaseDirectory>;

impl Settings {
    pub fn load(path: &Path) -> Result<Self, Vec<Diagnostic>> {
        let file = path.display().to_string();
        let bytes = read_limited(path, MAX_SETTINGS_BYTES).map_err(|error| {
            let cause = format!("it cannot be read: {error}");
            let fix =
                "name the settings with --config FILE, or write starter files with `namegate init`";
            vec![Diagnostic::new(&file, 0, cause, fix)]
        })?;
        let text = document::decode(&file, &bytes).map_err(|diagnostic| vec![diagnostic])?;
        Self::parse(&file, &text, path.parent().unwrap_or(Path::new("")))
    }

    fn parse(file: &str, text: &str, base: &Path) -> Result<Self, Vec<Diagnostic>> {
        let document = Document::parse(file, text).map_err(|diagnostic| vec![diagnostic])?;
        if document.root.get("tenants").is_some() && document.root.get("listen").is_none() {
            let cause = "this is a rule set, not settings";
            let fix = "name the settings, such as namegate.toml, with --config";
            return Err(vec![Diagnostic::new(file, 0, cause, fix)]);
        }
        let mut reader = Reader::with_context(&document, BaseDirectory(base.into()));
        let settings = settings(&mut reader, &document.root);
        let diagnostics = reader.finish();
        match settings {
            Some(settings) if diagnostics.is_empty() => Ok(settings),
            _ => Err(diagnostics),
        }
    }
}

fn settings<'d>(reader: &mut SettingsReader<'d>, root: &'d Node<'d>) -> Option<Settings> {
    let keys = [Settings::KEYS, &["$schema"]].concat();
    let fields = reader.table(root, Settings::WHAT, &keys)?;
    let mut settings = Settings::from_fields(reader, &fields)?;
    if settings.watch && fields.get("rules").is_none() {
        let cause = "there is no rule file to watch";
        let fix = "add rules = \"rules.toml\", or remove `watch`";
        reader.problem(fields.place_of("watch"), cause, fix);
    }
    // A path that was written is never empty.
    if settings.admin.socket.as_os_str().is_empty() {
        settings.admin.socket = settings.state_dir.join("admin.sock");
    }
    Some(settings)
}

pub(super) fn state_dir<'d>(reader: &mut SettingsReader<'d>, key: Key<'d>) -> Option<PathBuf> {
    let written = reader.value(key);
    Some(written.unwrap_or_else(|| reader.context.0.join("state")))
}

pub(super) fn workers<'d>(reader: &mut SettingsReader<'d>, key: Key<'d>) -> Option<usize> {
    let written: Option<WorkerCount> = reader.value(key);
    Some(written.map_or_else(default_workers, |count| count.0.into()))
}

pub(super) fn keys<'d>(
    reader: &mut SettingsReader<'d>,
    key: Key<'d>,
) -> Option<BTreeMap<String, PathBuf>> {
    let mut keys = BTreeMap::new();
    for entry in reader.entries_of(key) {
        if let Some(path) = reader.text(entry) {
            keys.insert(entry.key.to_string(), reader.context.0.join(path));
        }
    }
    Some(keys)
}

pub(super) fn dnstap<'d>(reader: &mut SettingsReader<'d>, key: Key<'d>) -> Option<Option<Dnstap>> {
    let Some(fields) = key.node().and_then(|node| Dnstap::fields(reader, node)) else {
        return Some(None);
    };
    if fields.get("socket").is_some() == fields.get("file").is_some() {
        let cause = "dnstap needs one place to write to";
        reader.problem(fields.node, cause, "set either `socket` or `file`");
    }
    Some(Dnstap::from_fields(reader, &fields))
}

pub(super) fn listeners<'d>(reader: &mut SettingsReader<'d>, key: Key<'d>) -> Option<Vec<Listen>> {
    let mut listeners = Vec::new();
    if key.node().is_none() && key.table.get("fleet").is_some() {
        return Some(listeners);
    }
    let example = "[{ address = \"127.0.0.1:5353\" }]";
    let Some(node) = reader.required(&key.table, key.name, example) else {
        return Some(listeners);
    };
    let Some(items) = reader.array(node) else {
        return Some(listeners);
    };
    if items.is_empty() {
        let fix = "add a [[listen]] table with an address";
        reader.problem(node, "there is nothing to listen on", fix);
    }
    for item in items {
        let Some(fields) = Listen::fields(reader, item) else {
            continue;
        };
        let Some(listen) = Listen::from_fields(reader, &fields) else {
            continue;
        };
        let place = fields.place_of("protocols");
        if key.table.get("tls").is_none() && listen.protocols.iter().any(|it| it.is_encrypted()) {
            let fix = "add a [tls] table with `certificate` and `key`";
            reader.problem(place, "this listener needs a certificate", fix);
        }
        check_protocols(reader, place, &listen);
        if let Some([first, second]) = clash(&listeners, &listen) {
            let cause = format!("{first} and {second} cannot share {}", listen.address);
            reader.problem(item, cause, "give one another port");
        }
        listeners.push(listen);
    }
    Some(listeners)
}

pub(super) fn protocols<'d>(
    reader: &mut SettingsReader<'d>,
    key: Key<'d>,
) -> Option<Vec<Transport>> {
    let written = reader.value(key);
    let mut protocols = written.unwrap_or_else(|| vec![Transport::Udp, Transport::Tcp]);
    protocols.sort_unstable();
    protocols.dedup();
    Some(protocols)
}

pub(super) fn proxy_from<'d>(
    reader: &mut SettingsReader<'d>,
    key: Key<'d>,
) -> Option<Option<Arc<[Prefix]>>> {
    let Some(mut peers) = reader.value(key) else {
        return Some(None);
    };
    net::aggregate(&mut peers);
    Some(Some(peers.into()))
}

/// `place` is the listener's `protocols`, or its table if it has none.
fn check_protocols(reader: &mut SettingsReader<'_>, place: &Node<'_>, listen: &Listen) {
    if matches!(&place.value, Value::Array(items) if items.is_empty()) {
        let fix = "list some, or remove the key to get udp and tcp";
        reader.problem(place, "this listener has no protocol", fix);
    }
    let has_doq = listen.protocols.contains(&Transport::Doq);
    if has_doq && listen.address.port() == 53 {
        let cause = "DoQ must not use port 53 (RFC 9250 §4.1.1)";
        reader.problem(place, cause, "use port 853");
    }
    if has_doq && listen.proxy_from.is_some() {
        let fix = "give DoQ a listener without `proxy_from`";
        reader.problem(place, "DoQ cannot carry a PROXY header", fix);
    }
}

/// Two protocols that would need the same socket if `new` joined the `earlier` listeners.
fn clash(earlier: &[Listen], new: &Listen) -> Option<[Transport; 2]> {
    let mut protocols: Vec<Transport> = Vec::new();
    for listen in earlier {
        // Each listener on port 0 gets a port of its own.
        if listen.address == new.address && new.address.port() != 0 {
            protocols.extend(&listen.protocols);
        }
    }
    protocols.extend(&new.protocols);
    let (datagram, stream): (Vec<Transport>, Vec<Transport>) =
        protocols.into_iter().partition(|it| it.is_datagram());
    datagram.first_chunk().or(stream.first_chunk()).copied()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_schema_gives_each_number_the_range_that_the_reader_takes() {
        let valid = json!({
            "listen": [{ "address": "127.0.0.1:5353" }],
            "limits": { "policy": {} },
            "history": {},
            "shutdown": {},
            "dnstap": { "file": "tap" },
            "fleet": { "servers": ["127.0.0.1"], "name": "edge", "node": "a", "trust": ["key"] },
        });
        let ranges = document::schema_ranges::<Settings>();
        assert_eq!(ranges["/workers"], 1..=256);
        assert_eq!(ranges["/limits/idle_timeout_ms"], 100..=3_600_000);
        for (path, range) in ranges {
            let (table, key) = path.rsplit_once('/').unwrap();
            for number in [
                range.start() - 1,
                *range.start(),
                *range.end(),
                range.end() + 1,
            ] {
                let mut settings = valid.clone();
                settings.pointer_mut(table).expect(&path)[key] = number.into();
                let read = Settings::parse("test.json", &settings.to_string(), Path::new(""));
                assert_eq!(read.is_ok(), range.contains(&number), "{path} = {number}");
            }
        }
    }
}

//! One spelling for the settings of `builtin:router`, which are part of the rule format.
//!
//! Other policies' settings mean whatever the policy says, so they are kept as written. Anything
//! that is not understood here is left for the router itself to refuse.

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::Value;

use crate::client::Transport;
use crate::name::Name;
use crate::net::Prefix;
use crate::wire::{parse_type, type_text};

type Respell = fn(&str) -> Option<String>;

pub(super) fn canonicalise(settings: &mut Value) {
    if let Some(rules) = settings.get_mut("rules") {
        canonicalise_rules(rules);
    }
}

/// One rule, or an array of them.
fn canonicalise_rules(rules: &mut Value) {
    match rules {
        Value::Array(rules) => rules.iter_mut().for_each(canonicalise_rules),
        Value::Object(rule) => {
            for (key, value) in rule {
                canonicalise_key(key, value);
            }
        }
        _ => {}
    }
}

fn canonicalise_key(key: &str, value: &mut Value) {
    let respell: Respell = match key {
        "suffix" | "names" => |text| {
            let name = text.parse::<Name>().ok()?;
            (!text.starts_with("*.")).then(|| name.to_string())
        },
        "qtypes" => |text| parse_type(text).map(type_text),
        "clients" => |text| Some(text.parse::<Prefix>().ok()?.to_string()),
        "transports" => |text| Some(text.parse::<Transport>().ok()?.to_string()),
        "action" => |text| Some(text.to_ascii_lowercase()),
        "not" => return canonicalise_rules(value),
        _ => return,
    };
    let Value::Array(items) = value else {
        respell_item(value, respell);
        return;
    };
    let mut are_understood = true;
    for item in items.iter_mut() {
        are_understood &= respell_item(item, respell);
    }
    // The router's error names an item by its place. But the router takes a prefix with host bits,
    // and the digest of such rules must not change.
    if !are_understood && !items.iter().all(|it| key == "clients" && is_network(it)) {
        return;
    }
    items.sort_by_key(Value::to_string);
    items.dedup();
    if matches!(key, "suffix" | "names") && items.len() == 1 {
        *value = items.remove(0);
    }
}

fn is_network(item: &Value) -> bool {
    let text = item.as_str().unwrap_or_default();
    text.parse::<IpNet>().is_ok() || text.parse::<IpAddr>().is_ok()
}

/// Gives whether it is understood.
fn respell_item(item: &mut Value, respell: Respell) -> bool {
    let canonical = match item {
        Value::String(text) => respell(text),
        Value::Number(number) if number.is_u64() => respell(&number.to_string()),
        _ => None,
    };
    let Some(canonical) = canonical else {
        return false;
    };
    *item = canonical.into();
    true
}

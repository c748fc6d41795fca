//! One spelling for the settings of `builtin:router`, which are part of the rule format.
//!
//! Other policies' settings mean whatever the policy says, so they are kept as written. Anything
//! that is not understood here is left for the router itself to refuse.

use serde_json::Value;

use crate::name::Name;
use crate::net::Prefix;
use crate::wire::{parse_type, type_text};

type Respell = fn(&str) -> Option<String>;

pub(super) fn canonicalise(settings: &mut Value) {
    let Some(rules) = settings.get_mut("rules").and_then(Value::as_array_mut) else {
        return;
    };
    for rule in rules.iter_mut().filter_map(Value::as_object_mut) {
        for (key, value) in rule {
            canonicalise_key(key, value);
        }
    }
}

fn canonicalise_key(key: &str, value: &mut Value) {
    let respell: Respell = match key {
        "suffix" => |text| Some(text.parse::<Name>().ok()?.to_string()),
        "qtypes" => |text| parse_type(text).map(type_text),
        "clients" => |text| Some(text.parse::<Prefix>().ok()?.to_string()),
        "transports" | "action" => |text| Some(text.to_ascii_lowercase()),
        _ => return,
    };
    let Value::Array(items) = value else {
        respell_item(value, respell);
        return;
    };
    for item in items.iter_mut() {
        respell_item(item, respell);
    }
    items.sort_by_key(Value::to_string);
    items.dedup();
    if key == "suffix" && items.len() == 1 {
        *value = items.remove(0);
    }
}

fn respell_item(item: &mut Value, respell: Respell) {
    let canonical = match item {
        Value::String(text) => respell(text),
        Value::Number(number) if number.is_u64() => respell(&number.to_string()),
        _ => None,
    };
    if let Some(canonical) = canonical {
        *item = canonical.into();
    }
}

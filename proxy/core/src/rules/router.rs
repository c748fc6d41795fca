//! One spelling for the settings of `builtin:router`, which are part of the rule format.
//!
//! Other policies' settings mean whatever the policy says, so they are kept as written. Anything that is not
//! understood here is left for the router itself to refuse.

use serde_json::Value;

use crate::name::Name;
use crate::net::Prefix;
use crate::wire::{parse_type, type_text};

pub(super) fn canonicalise(settings: &mut Value) {
    let rules = settings
        .get_mut("rules")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten();
    for (key, value) in rules.filter_map(Value::as_object_mut).flatten() {
        let respell: fn(&str) -> Option<String> = match key.as_str() {
            "suffix" => |text| Some(text.parse::<Name>().ok()?.to_string()),
            "qtypes" => |text| parse_type(text).map(type_text),
            "clients" => |text| Some(text.parse::<Prefix>().ok()?.to_string()),
            "transports" | "action" => |text| Some(text.to_ascii_lowercase()),
            _ => continue,
        };
        let respell_one = |item: &mut Value| {
            let text = item
                .as_str()
                .map(str::to_owned)
                .or(item.as_u64().map(|number| number.to_string()));
            if let Some(canonical) = text.as_deref().and_then(respell) {
                *item = canonical.into();
            }
        };
        let Value::Array(items) = value else {
            respell_one(value);
            continue;
        };
        items.iter_mut().for_each(respell_one);
        items.sort_by_key(Value::to_string);
        items.dedup();
        if let ("suffix", [only]) = (key.as_str(), items.as_slice()) {
            *value = only.clone();
        }
    }
}

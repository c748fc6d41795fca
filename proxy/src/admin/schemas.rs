//! The JSON Schemas of the rule set and the settings, made from the types that read them.

use std::borrow::Cow;
use std::collections::BTreeMap;

use namegate_core::rules::{Pool, RuleSet, Tenant};
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::{Map, Value, json};

use crate::settings::Settings;

pub fn rules_schema() -> Value {
    let mut generator = SchemaSettings::draft2020_12().into_generator();
    let mut schema = WrittenRuleSet::json_schema(&mut generator).to_value();
    schema["$schema"] = "https://json-schema.org/draft/2020-12/schema".into();
    schema["title"] = "namegate rule set".into();
    schema["$defs"] = definitions(generator).into();
    schema
}

pub fn settings_schema() -> Value {
    let mut schema = schemars::schema_for!(Settings).to_value();
    schema["title"] = "namegate settings".into();
    schema["properties"]["$schema"] = json!({ "type": "string" });
    schema
}

/// The canonical form of a rule set, and the few keys that only its written form has.
pub(super) struct WrittenRuleSet;

impl JsonSchema for WrittenRuleSet {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "WrittenRuleSet".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let mut schema = RuleSet::json_schema(generator).to_value();
        schema["additionalProperties"] = false.into();
        schema["properties"]["$schema"] = json!({ "type": "string" });
        schema["properties"]["version"] = json!({
            "type": "integer",
            "minimum": 0,
            "maximum": namegate_core::rules::MAX_VERSION,
            "description": "Without it, each change counts up from the active version.",
        });
        schema["properties"]["end"] = json!({
            "type": "object",
            "maxProperties": 0,
            "description": "The last table of a TOML rule set. It shows that the file is whole.",
        });
        schema.try_into().expect("an object is a schema")
    }
}

/// Each named entry is replaced whole, or removed if it is null.
#[derive(JsonSchema)]
#[schemars(deny_unknown_fields, inline)]
#[expect(dead_code, reason = "it only describes a request")]
pub(super) struct WrittenPatch {
    tenants: Option<BTreeMap<String, Option<Tenant>>>,
    pools: Option<BTreeMap<String, Option<Pool>>>,
}

/// The named schemas that `generator` has met, with the key that only a written policy has.
pub(super) fn definitions(mut generator: SchemaGenerator) -> Map<String, Value> {
    if let Some(policy) = generator.definitions_mut().get_mut("Policy") {
        policy["properties"]["sha256"] = json!({
            "type": "string",
            "description": "Refuse the module unless it has this digest.",
        });
    }
    generator.take_definitions(true)
}

//! The OpenAPI document and the JSON Schemas, made from the types that the server itself uses.

use namegate_core::rules::{RuleSet, Tenant};
use namegate_core::state::Report;
use schemars::generate::SchemaSettings;
use schemars::{Schema, SchemaGenerator};
use serde_json::{Value, json};

use super::status::Status;
use super::{ErrorBody, Flushed, GateReport, Uploaded};
use crate::control::Bundle;
use crate::explain::Explanation;
use crate::health::Verdict;
use crate::settings::Settings;
use crate::telemetry::live::{TailLine, TopReport};

type Describe = fn(&mut SchemaGenerator) -> Schema;

struct Operation {
    method: &'static str,
    path: &'static str,
    summary: &'static str,
    parameters: &'static [&'static str],
    body: Option<Body>,
    /// The statuses whose body is `reply`. Any other carries an error.
    statuses: &'static [u16],
    reply: Body,
}

#[derive(Clone, Copy)]
enum Body {
    Json(Describe),
    /// TOML is taken too.
    Rules(Describe),
    Lines(Describe),
    Other(&'static str),
}

const fn operation(
    method: &'static str,
    path: &'static str,
    summary: &'static str,
    reply: Body,
) -> Operation {
    Operation {
        method,
        path,
        summary,
        parameters: &[],
        body: None,
        statuses: &[200],
        reply,
    }
}

const fn probe(
    path: &'static str,
    summary: &'static str,
    parameters: &'static [&'static str],
) -> Operation {
    Operation {
        parameters,
        statuses: &[200, 503],
        ..operation(
            "get",
            path,
            summary,
            Body::Json(SchemaGenerator::subschema_for::<Verdict>),
        )
    }
}

const fn change(
    method: &'static str,
    path: &'static str,
    summary: &'static str,
    body: Option<Body>,
    parameters: &'static [&'static str],
) -> Operation {
    Operation {
        method,
        path,
        summary,
        parameters,
        body,
        statuses: &[200, 409, 412, 422],
        reply: Body::Json(SchemaGenerator::subschema_for::<Report>),
    }
}

const WHOLE_SET: &[&str] = &["dry_run", "if_version", "reset_version", "If-Match"];
const ONE_TENANT: &[&str] = &["dry_run", "if_version", "If-Match"];
const GATE: Body = Body::Json(SchemaGenerator::subschema_for::<GateReport>);

const OPERATIONS: [Operation; 19] = [
    operation(
        "get",
        "/metrics",
        "Prometheus metrics",
        Body::Other("text/plain"),
    ),
    probe("/healthz", "Whether the workers are running", &[]),
    probe(
        "/servingz",
        "Whether rules are installed and every listener answers",
        &[],
    ),
    probe(
        "/readyz",
        "Whether it serves, has no gate from a failed apply, and has its required pools verified",
        &["tenant"],
    ),
    operation(
        "get",
        "/v1/openapi.json",
        "This document",
        Body::Other("application/json"),
    ),
    operation(
        "get",
        "/v1/status",
        "What is served now",
        Body::Json(SchemaGenerator::subschema_for::<Status>),
    ),
    operation(
        "get",
        "/v1/rules",
        "The rules in service, with their digest as the ETag",
        Body::Json(rule_set),
    ),
    change(
        "put",
        "/v1/rules",
        "Apply a rule set that names files by digest",
        Some(Body::Rules(rule_set)),
        WHOLE_SET,
    ),
    change(
        "post",
        "/v1/apply",
        "Apply a rule file as written, with the digests of its paths",
        Some(Body::Json(SchemaGenerator::subschema_for::<Bundle>)),
        WHOLE_SET,
    ),
    operation(
        "get",
        "/v1/tenants/{name}",
        "One tenant, with the rule set's digest as the ETag",
        Body::Json(SchemaGenerator::subschema_for::<Tenant>),
    ),
    change(
        "put",
        "/v1/tenants/{name}",
        "Add or replace one tenant",
        Some(Body::Rules(SchemaGenerator::subschema_for::<Tenant>)),
        ONE_TENANT,
    ),
    change(
        "delete",
        "/v1/tenants/{name}",
        "Remove one tenant",
        None,
        ONE_TENANT,
    ),
    operation(
        "put",
        "/v1/tenants/{name}/gate",
        "Stop a tenant until it is ungated",
        GATE,
    ),
    operation(
        "delete",
        "/v1/tenants/{name}/gate",
        "Lift all of a tenant's gates",
        GATE,
    ),
    Operation {
        body: Some(Body::Other("application/octet-stream")),
        ..operation(
            "put",
            "/v1/modules/{sha256}",
            "Upload a module, list or CA file for an apply within ten minutes",
            Body::Json(SchemaGenerator::subschema_for::<Uploaded>),
        )
    },
    Operation {
        parameters: &["name", "type", "to", "from", "transport"],
        ..operation(
            "get",
            "/v1/explain",
            "What would happen to a query",
            Body::Json(SchemaGenerator::subschema_for::<Explanation>),
        )
    },
    Operation {
        parameters: &["tenant", "suffix"],
        ..operation(
            "delete",
            "/v1/cache",
            "Forget cached and stale answers",
            Body::Json(SchemaGenerator::subschema_for::<Flushed>),
        )
    },
    Operation {
        parameters: &["tenant", "suffix", "outcome", "reason"],
        ..operation(
            "get",
            "/v1/tail",
            "Queries as they end, one on each line; empty lines are heartbeats",
            Body::Lines(SchemaGenerator::subschema_for::<TailLine>),
        )
    },
    Operation {
        parameters: &["seconds"],
        ..operation(
            "get",
            "/v1/top",
            "The busiest tenants, names, clients and failures of the next seconds",
            Body::Json(SchemaGenerator::subschema_for::<TopReport>),
        )
    },
];

fn parameter(name: &str) -> Value {
    let (kind, description) = match name {
        "dry_run" => (
            "boolean",
            "Judge the change and list what it would do, but change nothing.",
        ),
        "if_version" => ("integer", "Go ahead only if this is the active version."),
        "reset_version" => (
            "boolean",
            "Take the set's version even if it is lower. Needs if_version.",
        ),
        "If-Match" => ("string", "Go ahead only if this is the active digest."),
        "tenant" => ("string", "Only this tenant."),
        "suffix" => ("string", "Only names in this zone."),
        "outcome" | "reason" => ("string", "As in namegate_queries_total."),
        "seconds" => ("number", "How long to watch: 0.1 to 60. Default: 1."),
        "name" => ("string", "The name to ask for."),
        "type" => ("string", "Default: A."),
        "to" => ("string", "The address asked."),
        "from" => (
            "string",
            "The client's address. Default: one that the tenant admits.",
        ),
        _ => ("string", "udp (the default), tcp, doq, dot or doh."),
    };
    let place = if name == "If-Match" {
        "header"
    } else {
        "query"
    };
    json!({ "name": name, "in": place, "required": name == "name" || name == "to", "description": description, "schema": { "type": kind } })
}

/// The methods that a path takes, as an `Allow` header lists them.
pub(super) fn methods_of(segments: &[&str]) -> Option<String> {
    let fits = |path: &str| {
        let pattern: Vec<&str> = path.split('/').skip(1).collect();
        pattern.len() == segments.len()
            && pattern
                .iter()
                .zip(segments)
                .all(|(wanted, given)| wanted.starts_with('{') || wanted == given)
    };
    let methods: Vec<String> = OPERATIONS
        .iter()
        .filter(|it| fits(it.path))
        .map(|it| it.method.to_uppercase())
        .collect();
    (!methods.is_empty()).then(|| methods.join(", "))
}

pub fn document() -> Value {
    let mut schemas = SchemaSettings::draft2020_12()
        .with(|it| it.definitions_path = "/components/schemas".into())
        .into_generator();
    let mut content = |body: Body| match body {
        Body::Json(describe) => json!({ "application/json": { "schema": describe(&mut schemas) } }),
        Body::Rules(describe) => {
            json!({ "application/json": { "schema": describe(&mut schemas) }, "application/toml": {} })
        }
        Body::Lines(describe) => {
            json!({ "application/x-ndjson": { "schema": describe(&mut schemas) } })
        }
        Body::Other(media_type) => json!({ media_type: {} }),
    };
    let mut paths = json!({});
    for Operation {
        method,
        path,
        summary,
        parameters,
        body,
        statuses,
        reply,
    } in OPERATIONS
    {
        let in_path = path
            .split('/')
            .filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}'));
        let in_path =
            in_path.map(|name| json!({ "name": name, "in": "path", "required": true, "schema": { "type": "string" } }));
        let parameters: Vec<Value> = in_path
            .chain(parameters.iter().copied().map(parameter))
            .collect();
        let errors = json!({ "description": "An error", "content": content(Body::Json(SchemaGenerator::subschema_for::<ErrorBody>)) });
        let mut described = json!({ "summary": summary, "parameters": parameters, "responses": { "default": errors } });
        for status in statuses {
            let description = hyper::StatusCode::from_u16(*status)
                .ok()
                .and_then(|status| status.canonical_reason());
            described["responses"][status.to_string()] =
                json!({ "description": description, "content": content(reply) });
        }
        if let Some(body) = body {
            described["requestBody"] = json!({ "required": true, "content": content(body) });
        }
        paths[path][method] = described;
    }
    let description =
        "Served on the admin socket. The paths outside /v1 are also served on the metrics address.";
    let info = json!({ "title": "namegate admin API", "version": "1", "description": description });
    json!({ "openapi": "3.1.0", "info": info, "paths": paths, "components": { "schemas": schemas.take_definitions(true) } })
}

/// The canonical form, and the few keys that only its written form has.
fn rule_set(generator: &mut SchemaGenerator) -> Schema {
    let mut schema = <RuleSet as schemars::JsonSchema>::json_schema(generator).to_value();
    schema["additionalProperties"] = false.into();
    schema["properties"]["$schema"] = json!({ "type": "string" });
    schema["properties"]["version"] = json!({ "type": "integer", "minimum": 0, "description": "Without it, each change counts up from the active version." });
    schema["properties"]["end"] = json!({ "type": "object", "maxProperties": 0, "description": "The last table of a TOML rule set. It shows that the file is whole." });
    if let Some(policy) = generator.definitions_mut().get_mut("Policy") {
        policy["properties"]["sha256"] = json!({ "type": "string", "description": "Refuse the module unless it has this digest." });
    }
    schema.try_into().expect("an object is a schema")
}

pub fn rules_schema() -> Value {
    let mut generator = SchemaSettings::draft2020_12().into_generator();
    let mut schema = rule_set(&mut generator).to_value();
    schema["$schema"] = "https://json-schema.org/draft/2020-12/schema".into();
    schema["title"] = "namegate rule set".into();
    schema["$defs"] = generator.take_definitions(true).into();
    schema
}

pub fn settings_schema() -> Value {
    let mut schema = schemars::schema_for!(Settings).to_value();
    schema["title"] = "namegate settings".into();
    schema["properties"]["$schema"] = json!({ "type": "string" });
    schema
}

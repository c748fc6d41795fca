//! The OpenAPI document. utoipa gathers the routes, and schemars describes their bodies.
//!
//! utoipa's own schema type cannot hold all that schemars writes. So a body's schema travels
//! through it in an extension, and [`document`] then puts it in its place.

use std::collections::BTreeMap;
use std::marker::PhantomData;

use axum::http::StatusCode;
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};
use utoipa::openapi::extensions::Extensions;
use utoipa::openapi::{Content, Info, ObjectBuilder, RefOr, Response, ResponseBuilder, Schema};
use utoipa::{PartialSchema, ToSchema};

use super::response::{JSON, Json};
use super::{router, schemas};
use crate::api::ErrorBody;

const EXTENSION: &str = "x-schemars";
const DESCRIPTION: &str =
    "Served on the admin socket. The paths outside /v1 are also served on the metrics address.";

pub(super) type Responses = BTreeMap<String, RefOr<Response>>;

pub fn document() -> Value {
    let mut api = router::all_routes().into_openapi();
    api.info = Info::new("namegate admin API", "1");
    api.info.description = Some(DESCRIPTION.into());
    let mut document = json!(api);

    let error = json!(response::<ErrorBody>(JSON, "An error"));
    for path in children(&mut document["paths"]) {
        for operation in children(path) {
            operation["responses"]["default"] = error.clone();
            // utoipa says so only of a body that has a schema.
            if let Some(body) = operation.get_mut("requestBody") {
                body["required"] = true.into();
            }
            if let Some(operation) = operation.as_object_mut() {
                // It is the handler's name, which is no part of the interface.
                operation.remove("operationId");
                operation.entry("parameters").or_insert(json!([]));
            }
        }
    }
    let mut named = Map::new();
    place_schemas(&mut document, &mut named);
    document["components"] = json!({ "schemas": named });
    document
}

/// This document
#[utoipa::path(
    get,
    path = "/v1/openapi.json",
    responses((status = OK, description = "OK", content_type = "application/json")),
)]
pub(super) async fn get_document() -> Json<Value> {
    Json(document())
}

/// Says that each of `statuses` comes with a `T`.
pub(super) fn responses<T: JsonSchema>(media_type: &str, statuses: &[StatusCode]) -> Responses {
    let describe = |status: &StatusCode| {
        let response = response::<T>(media_type, status.canonical_reason().unwrap_or_default());
        (status.as_str().to_owned(), response.into())
    };
    statuses.iter().map(describe).collect()
}

fn response<T: JsonSchema>(media_type: &str, description: &str) -> Response {
    ResponseBuilder::new()
        .description(description)
        .content(media_type, Content::new(Some(SchemaOf::<T>::schema())))
        .build()
}

/// The schema that schemars derives for `T`. In `#[utoipa::path]`, name it by a type alias.
pub(super) struct SchemaOf<T>(PhantomData<T>);

impl<T: JsonSchema> PartialSchema for SchemaOf<T> {
    fn schema() -> RefOr<Schema> {
        let mut generator = SchemaSettings::draft2020_12()
            .with(|it| it.definitions_path = "/components/schemas".into())
            .into_generator();
        let schema = generator.subschema_for::<T>();
        let derived = json!({ "schema": schema, "named": schemas::definitions(generator) });
        let extensions = Extensions::builder().add(EXTENSION, derived).build();
        ObjectBuilder::new().extensions(Some(extensions)).into()
    }
}

impl<T: JsonSchema> ToSchema for SchemaOf<T> {}

/// Replaces each [`SchemaOf`] by its schema, and gathers the schemas that those refer to.
fn place_schemas(value: &mut Value, named: &mut Map<String, Value>) {
    let Some(mut derived) = value.get_mut(EXTENSION).map(Value::take) else {
        for child in children(value) {
            place_schemas(child, named);
        }
        return;
    };
    *value = derived["schema"].take();
    for (name, schema) in derived["named"].as_object().into_iter().flatten() {
        let known = named.entry(name).or_insert_with(|| schema.clone());
        debug_assert_eq!(known, schema, "two types have the schema name {name}");
    }
}

fn children(value: &mut Value) -> impl Iterator<Item = &mut Value> {
    value.as_object_mut().into_iter().flat_map(Map::values_mut)
}

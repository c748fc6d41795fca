//! The paths that read and change the rules.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{FromRequestParts, State};
use axum::http::StatusCode;
use axum::http::header::IF_MATCH;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use namegate_core::digest::Digest;
use namegate_core::reconcile::{GateAction, Paused, SetGateError};
use namegate_core::rules::{MAX_RULES_BYTES, RuleSet, Tenant};
use namegate_core::state::{ApplyOutcome, Options, Report};
use serde::Serialize;
use utoipa::openapi::path::{Parameter, ParameterBuilder, ParameterIn};
use utoipa::openapi::{Object, Type};
use utoipa::{IntoParams, IntoResponses};

use super::error::ApiError;
use super::openapi::{self, Responses, SchemaOf};
use super::parameters::query_parameters;
use super::request::{Segment, read_bytes, read_text};
use super::response::{JSON, Json, with_etag};
use super::schemas::WrittenRuleSet;
use super::{Admin, AdminState, off_thread};
use crate::api::{GateReport, Uploaded};
use crate::control::{Bundle, Change, MAX_FILE_BYTES};

const MAX_TENANT_BYTES: usize = 4 << 20;

type RulesBody = SchemaOf<WrittenRuleSet>;
type BundleBody = SchemaOf<Bundle>;
type TenantBody = SchemaOf<Tenant>;

query_parameters! {
    struct RulesParameters {
        /// Judge the change and list what it would do, but change nothing.
        dry_run: bool,
        /// Go ahead only if this is the active version.
        if_version: Option<u64>,
        /// Take the set's version even if it is lower. Needs if_version.
        reset_version: bool,
    }
}

query_parameters! {
    struct TenantParameters {
        /// Judge the change and list what it would do, but change nothing.
        dry_run: bool,
        /// Go ahead only if this is the active version.
        if_version: Option<u64>,
    }
}

// A gate has no dry run, so one that is asked for must be refused.
query_parameters! {
    struct NoParameters {}
}

/// The rules in service, with their digest as the ETag
#[utoipa::path(get, path = "/v1/rules", responses(Json<WrittenRuleSet>))]
pub(super) async fn get_rules(State(state): Admin) -> Result<Response, ApiError> {
    #[derive(Serialize)]
    struct Versioned<'a> {
        version: u64,
        #[serde(flatten)]
        rules: &'a RuleSet,
    }
    let snapshot = state.rules.load_full();
    if snapshot.digest.is_none() {
        let error = "no rule set is installed";
        return Err(ApiError::new(StatusCode::NOT_FOUND, error, "PUT one here"));
    }
    let serialize = move || {
        let rules = Versioned {
            version: snapshot.version,
            rules: &snapshot.rules,
        };
        with_etag(snapshot.digest, Json(rules))
    };
    Ok(off_thread(serialize).await)
}

/// Apply a rule set that names files by digest
#[utoipa::path(
    put,
    path = "/v1/rules",
    params(RulesParameters, IfMatch),
    request_body(content((inline(RulesBody) = "application/json"), ("application/toml"))),
    responses(ApplyReply),
)]
pub(super) async fn put_rules(
    State(state): Admin,
    parameters: RulesParameters,
    if_match: IfMatch,
    body: Body,
) -> Result<ApplyReply, ApiError> {
    let bundle = Bundle {
        name: "request".into(),
        text: read_text(body, MAX_RULES_BYTES).await?,
        files: Default::default(),
    };
    let change = Change::Pushed(bundle.into());
    apply(&state, change, parameters.options(if_match)).await
}

/// Apply a rule file as written, with the digests of its paths
#[utoipa::path(
    post,
    path = "/v1/apply",
    params(RulesParameters, IfMatch),
    request_body = inline(BundleBody),
    responses(ApplyReply),
)]
pub(super) async fn apply_bundle(
    State(state): Admin,
    parameters: RulesParameters,
    if_match: IfMatch,
    body: Body,
) -> Result<ApplyReply, ApiError> {
    let bundle = serde_json::from_slice(&read_bytes(body, 2 * MAX_RULES_BYTES).await?);
    let bundle: Bundle = bundle.map_err(|error| {
        ApiError::bad_request(error.to_string(), r#"send {"name", "text", "files"}"#)
    })?;
    let change = Change::Pushed(bundle.into());
    apply(&state, change, parameters.options(if_match)).await
}

/// One tenant, with the rule set's digest as the ETag
#[utoipa::path(
    get,
    path = "/v1/tenants/{name}",
    params(("name" = String, Path)),
    responses(Json<Tenant>),
)]
pub(super) async fn get_tenant(
    State(state): Admin,
    Segment(name): Segment,
) -> Result<Response, ApiError> {
    let snapshot = state.rules.load();
    match snapshot.rules.tenants.get(&*name) {
        Some(tenant) => Ok(with_etag(snapshot.digest, Json(tenant))),
        None => Err(ApiError::no_such_tenant(&snapshot, &name)),
    }
}

/// Add or replace one tenant
#[utoipa::path(
    put,
    path = "/v1/tenants/{name}",
    params(("name" = String, Path), TenantParameters, IfMatch),
    request_body(content((inline(TenantBody) = "application/json"), ("application/toml"))),
    responses(ApplyReply),
)]
pub(super) async fn put_tenant(
    State(state): Admin,
    Segment(name): Segment,
    parameters: TenantParameters,
    if_match: IfMatch,
    body: Body,
) -> Result<ApplyReply, ApiError> {
    let text = Some(read_text(body, MAX_TENANT_BYTES).await?);
    let change = Change::Tenant { name, text };
    apply(&state, change, parameters.options(if_match)).await
}

/// Remove one tenant
#[utoipa::path(
    delete,
    path = "/v1/tenants/{name}",
    params(("name" = String, Path), TenantParameters, IfMatch),
    responses(ApplyReply),
)]
pub(super) async fn delete_tenant(
    State(state): Admin,
    Segment(name): Segment,
    parameters: TenantParameters,
    if_match: IfMatch,
) -> Result<ApplyReply, ApiError> {
    // Removing a tenant that is not there is `unchanged`, so a sidecar may repeat it.
    let change = Change::Tenant { name, text: None };
    apply(&state, change, parameters.options(if_match)).await
}

/// Stop a tenant until it is ungated
#[utoipa::path(
    put,
    path = "/v1/tenants/{name}/gate",
    params(("name" = String, Path), NoParameters),
    responses(Json<GateReport>),
)]
pub(super) async fn gate(
    State(state): Admin,
    Segment(name): Segment,
    _: NoParameters,
) -> Result<Json<GateReport>, ApiError> {
    set_gate(&state, &name, GateAction::Gate).await
}

/// Lift all of a tenant's gates
#[utoipa::path(
    delete,
    path = "/v1/tenants/{name}/gate",
    params(("name" = String, Path), NoParameters),
    responses(Json<GateReport>),
)]
pub(super) async fn ungate(
    State(state): Admin,
    Segment(name): Segment,
    _: NoParameters,
) -> Result<Json<GateReport>, ApiError> {
    set_gate(&state, &name, GateAction::Ungate).await
}

/// Upload a module, list or CA file for an apply within ten minutes
#[utoipa::path(
    put,
    path = "/v1/modules/{sha256}",
    params(("sha256" = String, Path)),
    request_body(content(("application/octet-stream"))),
    responses(Json<Uploaded>),
)]
pub(super) async fn upload(
    State(state): Admin,
    Segment(claimed): Segment,
    body: Body,
) -> Result<Json<Uploaded>, ApiError> {
    let claimed: Digest = claimed.parse().map_err(|error| {
        ApiError::bad_request(format!("{claimed:?} {error}"), "correct the path")
    })?;
    let bytes = read_bytes(body, MAX_FILE_BYTES).await?;
    let (digest, bytes) = off_thread(move || (Digest::of(&bytes), Arc::from(&bytes[..]))).await;
    if digest != claimed {
        return Err(ApiError::bad_request(
            format!("the body's digest is {}", digest.hex()),
            "send the file unchanged, as with curl --data-binary",
        ));
    }
    if !state.uploads.add(digest, bytes) {
        return Err(ApiError::new(
            StatusCode::INSUFFICIENT_STORAGE,
            "1 GiB of uploads is waiting for an apply",
            "apply them, or wait ten minutes",
        ));
    }
    Ok(Json(Uploaded { digest }))
}

async fn apply(
    state: &AdminState,
    change: Change,
    options: Options,
) -> Result<ApplyReply, ApiError> {
    let report = state.control.apply(change, options).await;
    let report = report.map_err(|Paused| ApiError::changes_paused())?;
    if report.outcome == ApplyOutcome::Applied && !options.dry_run {
        state.health.first_probes_done().await;
    }
    Ok(ApplyReply { report, options })
}

async fn set_gate(
    state: &AdminState,
    name: &str,
    action: GateAction,
) -> Result<Json<GateReport>, ApiError> {
    match state.control.set_gate(name.into(), action).await {
        Ok(report) => Ok(Json(report)),
        Err(SetGateError::Paused) => Err(ApiError::changes_paused()),
        Err(SetGateError::UnknownTenant) => {
            Err(ApiError::no_such_tenant(&state.rules.load(), name))
        }
        Err(SetGateError::Failed(why)) => Err(ApiError::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            why,
            "mend that, and try again",
        )),
    }
}

impl RulesParameters {
    fn options(self, IfMatch(if_digest): IfMatch) -> Options {
        Options {
            dry_run: self.dry_run,
            if_version: self.if_version,
            if_digest,
            reset_version: self.reset_version,
            ..Options::default()
        }
    }
}

impl TenantParameters {
    fn options(self, IfMatch(if_digest): IfMatch) -> Options {
        Options {
            dry_run: self.dry_run,
            if_version: self.if_version,
            if_digest,
            keep_version: true,
            ..Options::default()
        }
    }
}

/// The digest that must be active, if the request names one.
pub(super) struct IfMatch(Option<Digest>);

impl<S: Sync> FromRequestParts<S> for IfMatch {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        let Some(value) = parts.headers.get(IF_MATCH) else {
            return Ok(Self(None));
        };
        match value.to_str().unwrap_or_default().trim().trim_matches('"') {
            "*" => Ok(Self(None)),
            // A tag that is no digest matches nothing, which is a conflict.
            tag => Ok(Self(Some(tag.parse().unwrap_or_default()))),
        }
    }
}

impl IntoParams for IfMatch {
    fn into_params(_: impl Fn() -> Option<ParameterIn>) -> Vec<Parameter> {
        let header = ParameterBuilder::new()
            .name("If-Match")
            .parameter_in(ParameterIn::Header)
            .description(Some("Go ahead only if this is the active digest."))
            .schema(Some(Object::with_type(Type::String)));
        vec![header.build()]
    }
}

/// An apply's report, whose outcome gives the status.
pub(super) struct ApplyReply {
    report: Report,
    options: Options,
}

impl IntoResponse for ApplyReply {
    fn into_response(self) -> Response {
        let Self { report, options } = self;
        let digest_differs = options.if_digest.is_some() && options.if_digest != report.digest;
        let status = match report.outcome {
            ApplyOutcome::Applied | ApplyOutcome::Unchanged => StatusCode::OK,
            ApplyOutcome::Conflict if digest_differs => StatusCode::PRECONDITION_FAILED,
            ApplyOutcome::Conflict | ApplyOutcome::Stale => StatusCode::CONFLICT,
            ApplyOutcome::Rejected | ApplyOutcome::Gated => StatusCode::UNPROCESSABLE_ENTITY,
        };
        let etag = report.digest.filter(|_| !options.dry_run);
        with_etag(etag, (status, Json(report)))
    }
}

impl IntoResponses for ApplyReply {
    fn responses() -> Responses {
        let statuses = [
            StatusCode::OK,
            StatusCode::CONFLICT,
            StatusCode::PRECONDITION_FAILED,
            StatusCode::UNPROCESSABLE_ENTITY,
        ];
        openapi::responses::<Report>(JSON, &statuses)
    }
}

//! The paths that read and change the rules.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use namegate_core::digest::Digest;
use namegate_core::reconcile::{GateAction, Paused, Request, SetGateError};
use namegate_core::rules::{MAX_RULES_BYTES, RuleSet, Tenant};
use namegate_core::state::{ApplyOutcome, Options, Report};
use serde::Serialize;
use utoipa::IntoResponses;

use super::error::ApiError;
use super::headers::{Conditions, Sender};
use super::openapi::{self, Responses, SchemaOf};
use super::parameters::query_parameters;
use super::request::{Segment, read_bytes, read_text};
use super::response::{JSON, Json, with_etag, with_tenant_digest};
use super::schemas::{WrittenPatch, WrittenRuleSet};
use super::{Admin, AdminState, off_thread};
use crate::api::{GateReport, Uploaded};
use crate::control::{Bundle, Change, MAX_FILE_BYTES};

const MAX_TENANT_BYTES: usize = 4 << 20;

type RulesBody = SchemaOf<WrittenRuleSet>;
type PatchBody = SchemaOf<WrittenPatch>;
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
        /// Reject a change that withdraws from more tenants. Default: the setting limits.withdrawals.
        max_withdrawals: Option<u64>,
    }
}

query_parameters! {
    struct TenantParameters {
        /// Judge the change and list what it would do, but change nothing.
        dry_run: bool,
        /// Go ahead only if this is the active version.
        if_version: Option<u64>,
        /// Reject a change that withdraws from more tenants. Default: the setting limits.withdrawals.
        max_withdrawals: Option<u64>,
    }
}

query_parameters! {
    struct RollbackParameters {
        /// The rule set to go back to.
        digest: Digest,
        /// Go ahead even if it gives back access that was withdrawn since, or lifts a gate.
        regrant: bool,
        /// Judge the change and list what it would do, but change nothing.
        dry_run: bool,
        /// Go ahead only if this is the active version.
        if_version: Option<u64>,
        /// Reject a change that withdraws from more tenants. Default: the setting limits.withdrawals.
        max_withdrawals: Option<u64>,
    }
}

query_parameters! {
    struct UngateParameters {
        /// Lift only the gates that failed changes to single tenants left.
        failed_only: bool,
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
    params(RulesParameters, Conditions, Sender),
    request_body(content((inline(RulesBody) = "application/json"), ("application/toml"))),
    responses(ApplyReply),
)]
pub(super) async fn put_rules(
    State(state): Admin,
    parameters: RulesParameters,
    conditions: Conditions,
    sender: Sender,
    body: Body,
) -> Result<ApplyReply, ApiError> {
    let bundle = Bundle {
        name: "request".into(),
        text: read_text(body, MAX_RULES_BYTES).await?,
        files: Default::default(),
    };
    let change = Change::Pushed(bundle.into());
    apply(&state, change, parameters.options(), conditions, sender).await
}

/// Apply a rule file as written, with the digests of its paths
#[utoipa::path(
    post,
    path = "/v1/apply",
    params(RulesParameters, Conditions, Sender),
    request_body = inline(BundleBody),
    responses(ApplyReply),
)]
pub(super) async fn apply_bundle(
    State(state): Admin,
    parameters: RulesParameters,
    conditions: Conditions,
    sender: Sender,
    body: Body,
) -> Result<ApplyReply, ApiError> {
    let bundle = serde_json::from_slice(&read_bytes(body, 2 * MAX_RULES_BYTES).await?);
    let bundle: Bundle = bundle.map_err(|error| {
        ApiError::bad_request(error.to_string(), r#"send {"name", "text", "files"}"#)
    })?;
    let change = Change::Pushed(bundle.into());
    apply(&state, change, parameters.options(), conditions, sender).await
}

/// Replace or remove some tenants and pools, all at once
#[utoipa::path(
    patch,
    path = "/v1/rules",
    params(TenantParameters, Conditions, Sender),
    request_body = inline(PatchBody),
    responses(ApplyReply),
)]
pub(super) async fn patch_rules(
    State(state): Admin,
    parameters: TenantParameters,
    conditions: Conditions,
    sender: Sender,
    body: Body,
) -> Result<ApplyReply, ApiError> {
    let change = Change::Patch(read_text(body, MAX_RULES_BYTES).await?);
    apply(&state, change, parameters.options(), conditions, sender).await
}

/// Apply an earlier rule set under a new version
#[utoipa::path(
    post,
    path = "/v1/rollback",
    params(RollbackParameters, Conditions, Sender),
    responses(ApplyReply)
)]
pub(super) async fn rollback(
    State(state): Admin,
    parameters: RollbackParameters,
    conditions: Conditions,
    sender: Sender,
) -> Result<ApplyReply, ApiError> {
    let change = Change::Rollback {
        digest: parameters.digest,
        regrant: parameters.regrant,
    };
    apply(&state, change, parameters.options(), conditions, sender).await
}

/// One tenant, with its own digest in Tenant-Digest and the rule set's as the ETag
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
        Some(tenant) => {
            let reply = with_tenant_digest(Some(tenant.digest()), Json(tenant));
            Ok(with_etag(snapshot.digest, reply))
        }
        None => Err(ApiError::no_such_tenant(&snapshot, &name)),
    }
}

/// Add or replace one tenant
#[utoipa::path(
    put,
    path = "/v1/tenants/{name}",
    params(("name" = String, Path), TenantParameters, Conditions, Sender),
    request_body(content((inline(TenantBody) = "application/json"), ("application/toml"))),
    responses(ApplyReply),
)]
pub(super) async fn put_tenant(
    State(state): Admin,
    Segment(name): Segment,
    parameters: TenantParameters,
    conditions: Conditions,
    sender: Sender,
    body: Body,
) -> Result<ApplyReply, ApiError> {
    let text = Some(read_text(body, MAX_TENANT_BYTES).await?);
    let change = Change::Tenant { name, text };
    apply(&state, change, parameters.options(), conditions, sender).await
}

/// Remove one tenant
#[utoipa::path(
    delete,
    path = "/v1/tenants/{name}",
    params(("name" = String, Path), TenantParameters, Conditions, Sender),
    responses(ApplyReply),
)]
pub(super) async fn delete_tenant(
    State(state): Admin,
    Segment(name): Segment,
    parameters: TenantParameters,
    conditions: Conditions,
    sender: Sender,
) -> Result<ApplyReply, ApiError> {
    // Removing a tenant that is not there is `unchanged`, so a sidecar may repeat it.
    let change = Change::Tenant { name, text: None };
    apply(&state, change, parameters.options(), conditions, sender).await
}

/// Stop a tenant until it is ungated
#[utoipa::path(
    put,
    path = "/v1/tenants/{name}/gate",
    params(("name" = String, Path), NoParameters, Sender),
    responses(Json<GateReport>),
)]
pub(super) async fn gate(
    State(state): Admin,
    Segment(name): Segment,
    _: NoParameters,
    sender: Sender,
) -> Result<Json<GateReport>, ApiError> {
    set_gate(&state, &name, GateAction::Gate, sender).await
}

/// Lift a tenant's gates
#[utoipa::path(
    delete,
    path = "/v1/tenants/{name}/gate",
    params(("name" = String, Path), UngateParameters, Sender),
    responses(Json<GateReport>),
)]
pub(super) async fn ungate(
    State(state): Admin,
    Segment(name): Segment,
    parameters: UngateParameters,
    sender: Sender,
) -> Result<Json<GateReport>, ApiError> {
    let action = if parameters.failed_only {
        GateAction::UngateFailed
    } else {
        GateAction::Ungate
    };
    set_gate(&state, &name, action, sender).await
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
    Conditions(precondition): Conditions,
    Sender(author): Sender,
) -> Result<ApplyReply, ApiError> {
    if let Some(fleet) = state.fleet.as_ref().filter(|_| !options.dry_run) {
        return Err(ApiError::new(
            StatusCode::CONFLICT,
            format!(
                "this node takes its rules from the fleet {:?}",
                fleet.status().name
            ),
            "change them with `namegate fleet publish`; `gate` and `ungate` still work here",
        ));
    }
    let report = state
        .control
        .apply(Request {
            change,
            options,
            precondition,
            author,
        })
        .await;
    let report = report.map_err(|Paused| ApiError::changes_paused())?;
    if report.outcome == ApplyOutcome::Applied && !options.dry_run {
        state.health.first_probes_done().await;
    }
    Ok(ApplyReply(report))
}

async fn set_gate(
    state: &AdminState,
    name: &str,
    action: GateAction,
    Sender(author): Sender,
) -> Result<Json<GateReport>, ApiError> {
    match state.control.set_gate(name.into(), action, author).await {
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
    fn options(self) -> Options {
        Options {
            dry_run: self.dry_run,
            if_version: self.if_version,
            max_withdrawals: self.max_withdrawals,
            reset_version: self.reset_version,
            ..Options::default()
        }
    }
}

impl TenantParameters {
    fn options(self) -> Options {
        Options {
            dry_run: self.dry_run,
            if_version: self.if_version,
            max_withdrawals: self.max_withdrawals,
            ..Options::default()
        }
    }
}

impl RollbackParameters {
    fn options(self) -> Options {
        Options {
            dry_run: self.dry_run,
            if_version: self.if_version,
            max_withdrawals: self.max_withdrawals,
            ..Options::default()
        }
    }
}

/// An apply's report, whose outcome gives the status.
pub(super) struct ApplyReply(Report);

impl IntoResponse for ApplyReply {
    fn into_response(self) -> Response {
        let Self(report) = self;
        let status = match report.outcome {
            ApplyOutcome::Applied | ApplyOutcome::Unchanged => StatusCode::OK,
            ApplyOutcome::Conflict if report.is_precondition_unmet => {
                StatusCode::PRECONDITION_FAILED
            }
            ApplyOutcome::Conflict | ApplyOutcome::Stale => StatusCode::CONFLICT,
            ApplyOutcome::Rejected | ApplyOutcome::Gated => StatusCode::UNPROCESSABLE_ENTITY,
        };
        let etag = report.digest.filter(|_| !report.dry_run);
        let tenant_digest = report.tenant_digest;
        with_etag(
            etag,
            with_tenant_digest(tenant_digest, (status, Json(report))),
        )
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

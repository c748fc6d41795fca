//! The paths that read and change the rules.

use std::sync::Arc;

use hyper::StatusCode;
use hyper::header::{ETAG, IF_MATCH};
use namegate_core::digest::Digest;
use namegate_core::reconcile::{GateAction, Paused, SetGateError};
use namegate_core::rules::{MAX_RULES_BYTES, RuleSet};
use namegate_core::state::{ApplyOutcome, Options};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::http::{self, ApiError, Call, Reply};
use crate::control::{Bundle, Change, MAX_FILE_BYTES};

const MAX_TENANT_BYTES: usize = 4 << 20;

#[derive(Debug, Deserialize, JsonSchema, Serialize)]
pub struct Uploaded {
    pub digest: Digest,
}

fn tagged(mut reply: Reply, digest: Option<Digest>) -> Reply {
    reply
        .headers_mut()
        .extend(digest.and_then(|digest| Some((ETAG, format!("\"{digest}\"").try_into().ok()?))));
    reply
}

pub(super) async fn get(call: Call) -> Result<Reply, ApiError> {
    #[derive(Serialize)]
    struct Versioned<'a> {
        version: u64,
        #[serde(flatten)]
        rules: &'a RuleSet,
    }
    let snapshot = call.state.rules.load_full();
    let digest = snapshot.digest.ok_or_else(|| {
        ApiError::new(
            StatusCode::NOT_FOUND,
            "no rule set is installed",
            "PUT one here",
        )
    })?;
    let reply = http::off_thread(move || {
        http::json(
            StatusCode::OK,
            &Versioned {
                version: snapshot.version,
                rules: &snapshot.rules,
            },
        )
    });
    Ok(tagged(reply.await, Some(digest)))
}

pub(super) fn get_tenant(call: &Call, name: &str) -> Result<Reply, ApiError> {
    let snapshot = call.state.rules.load();
    let tenant = snapshot
        .rules
        .tenants
        .get(name)
        .ok_or_else(|| ApiError::no_tenant(&call.state, name))?;
    Ok(tagged(http::json(StatusCode::OK, tenant), snapshot.digest))
}

pub(super) async fn put(mut call: Call) -> Result<Reply, ApiError> {
    let options = options(&call, true)?;
    let bundle = Bundle {
        name: "request".into(),
        text: call.text(MAX_RULES_BYTES).await?,
        files: Default::default(),
    };
    apply(call, Change::Pushed(bundle.into()), options).await
}

pub(super) async fn apply_bundle(mut call: Call) -> Result<Reply, ApiError> {
    let options = options(&call, true)?;
    let bundle = serde_json::from_slice(&call.bytes(2 * MAX_RULES_BYTES).await?);
    let bundle: Bundle = bundle.map_err(|error| {
        ApiError::bad_request(error.to_string(), "send {\"name\", \"text\", \"files\"}")
    })?;
    apply(call, Change::Pushed(bundle.into()), options).await
}

pub(super) async fn put_tenant(mut call: Call, name: &str) -> Result<Reply, ApiError> {
    let (options, text) = (
        options(&call, false)?,
        Some(call.text(MAX_TENANT_BYTES).await?),
    );
    apply(
        call,
        Change::Tenant {
            name: name.into(),
            text,
        },
        options,
    )
    .await
}

/// Removing a tenant that is not there is `unchanged`, so a sidecar may repeat it.
pub(super) async fn delete_tenant(call: Call, name: &str) -> Result<Reply, ApiError> {
    let options = options(&call, false)?;
    apply(
        call,
        Change::Tenant {
            name: name.into(),
            text: None,
        },
        options,
    )
    .await
}

fn options(call: &Call, is_whole_set: bool) -> Result<Options, ApiError> {
    call.allow_only(
        &["dry_run", "if_version", "reset_version"][..if is_whole_set { 3 } else { 2 }],
    )?;
    let if_match = call
        .head
        .headers
        .get(IF_MATCH)
        .map(|value| value.to_str().unwrap_or_default().trim().trim_matches('"'));
    // A tag that is no digest matches nothing, which is a conflict.
    let if_digest = if_match
        .filter(|tag| *tag != "*")
        .map(|tag| tag.parse().unwrap_or_default());
    let (dry_run, reset_version) = (call.flag("dry_run")?, call.flag("reset_version")?);
    Ok(Options {
        dry_run,
        if_version: call.parameter("if_version")?,
        if_digest,
        reset_version,
        keep_version: !is_whole_set,
        is_retry: false,
    })
}

async fn apply(call: Call, change: Change, options: Options) -> Result<Reply, ApiError> {
    let report = call.state.control.apply(change, options).await;
    let report = report.map_err(|Paused| ApiError::taken_over())?;
    if report.outcome == ApplyOutcome::Applied && !options.dry_run {
        call.state.health.first_probes_done().await;
    }
    let status = match report.outcome {
        ApplyOutcome::Applied | ApplyOutcome::Unchanged => StatusCode::OK,
        ApplyOutcome::Conflict
            if options
                .if_digest
                .is_some_and(|expected| Some(expected) != report.digest) =>
        {
            StatusCode::PRECONDITION_FAILED
        }
        ApplyOutcome::Conflict | ApplyOutcome::Stale => StatusCode::CONFLICT,
        ApplyOutcome::Rejected | ApplyOutcome::Gated => StatusCode::UNPROCESSABLE_ENTITY,
    };
    Ok(tagged(
        http::json(status, &report),
        report.digest.filter(|_| !options.dry_run),
    ))
}

pub(super) async fn set_gate(call: Call, name: &str, is_gated: bool) -> Result<Reply, ApiError> {
    call.allow_only(&[])?;
    let action = if is_gated {
        GateAction::Gate
    } else {
        GateAction::Ungate
    };
    match call.state.control.set_gate(name.to_owned(), action).await {
        Ok(report) => Ok(http::json(StatusCode::OK, &report)),
        Err(SetGateError::Paused) => Err(ApiError::taken_over()),
        Err(SetGateError::UnknownTenant) => Err(ApiError::no_tenant(&call.state, name)),
        Err(SetGateError::Failed(why)) => Err(ApiError::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            why,
            "mend that, and try again",
        )),
    }
}

pub(super) async fn upload(mut call: Call, digest: &str) -> Result<Reply, ApiError> {
    let claimed: Digest = digest.parse().map_err(|mistake| {
        ApiError::bad_request(format!("{digest:?} {mistake}"), "correct the path")
    })?;
    let bytes = call.bytes(MAX_FILE_BYTES).await?;
    let (digest, bytes) =
        http::off_thread(move || (Digest::of(&bytes), Arc::from(&bytes[..]))).await;
    if digest != claimed {
        return Err(ApiError::bad_request(
            format!("the body's digest is {}", digest.hex()),
            "send the file unchanged, as with curl --data-binary",
        ));
    }
    if !call.state.uploads.add(digest, bytes) {
        return Err(ApiError::new(
            StatusCode::INSUFFICIENT_STORAGE,
            "1 GiB of uploads is waiting for an apply",
            "apply them, or wait ten minutes",
        ));
    }
    Ok(http::json(StatusCode::OK, &Uploaded { digest }))
}

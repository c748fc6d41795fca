//! The headers of a change: its conditions, and who asks for it and why.

use std::convert::Infallible;

use axum::extract::FromRequestParts;
use axum::http::header::{IF_MATCH, IF_NONE_MATCH};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderName};
use namegate_core::reconcile::{Author, Precondition, Tags};
use utoipa::IntoParams;
use utoipa::openapi::path::{Parameter, ParameterBuilder, ParameterIn};
use utoipa::openapi::{Object, Type};

use super::error::ApiError;
use super::off_thread;
use crate::api::{CHANGE_REASON, MAX_REASON_BYTES};

/// The user at the other end of the admin socket, as the kernel tells it. Each request carries it.
#[derive(Clone, Copy)]
pub(super) struct Peer(pub Option<u32>);

pub(super) struct Conditions(pub Precondition);

impl<S: Sync> FromRequestParts<S> for Conditions {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        Ok(Self(Precondition {
            if_match: tags(&parts.headers, IF_MATCH),
            if_none_match: tags(&parts.headers, IF_NONE_MATCH),
        }))
    }
}

fn tags(headers: &HeaderMap, name: HeaderName) -> Option<Tags> {
    headers.get(&name)?;
    let mut digests = Vec::new();
    for value in headers.get_all(&name) {
        for tag in value.to_str().unwrap_or_default().split(',') {
            match tag.trim().trim_matches('"') {
                "*" => return Some(Tags::Any),
                // A tag that is no digest matches nothing.
                tag => digests.extend(tag.parse::<namegate_core::digest::Digest>()),
            }
        }
    }
    Some(Tags::Digests(digests))
}

impl IntoParams for Conditions {
    fn into_params(_: impl Fn() -> Option<ParameterIn>) -> Vec<Parameter> {
        vec![
            describe(
                "If-Match",
                "Go ahead only if this is the active digest or, for one tenant, its \
                 Tenant-Digest. With *, only replace.",
            ),
            describe("If-None-Match", "With *, only create."),
        ]
    }
}

pub(super) struct Sender(pub Author);

impl<S: Sync> FromRequestParts<S> for Sender {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        let reason = parts.headers.get(CHANGE_REASON).map(|it| it.as_bytes());
        if reason.is_some_and(|bytes| bytes.len() > MAX_REASON_BYTES) {
            let error = format!("the reason is over {MAX_REASON_BYTES} bytes");
            return Err(ApiError::bad_request(error, "shorten it"));
        }
        let reason = reason.map(|bytes| String::from_utf8_lossy(bytes).into_owned());
        let actor = match parts.extensions.get() {
            Some(&Peer(Some(uid))) => {
                // It may ask a directory service, and so block.
                match off_thread(move || uzers::get_user_by_uid(uid)).await {
                    Some(user) => user.name().to_string_lossy().into_owned(),
                    None => format!("uid {uid}"),
                }
            }
            _ => "unknown".into(),
        };
        Ok(Self(Author { actor, reason }))
    }
}

impl IntoParams for Sender {
    fn into_params(_: impl Fn() -> Option<ParameterIn>) -> Vec<Parameter> {
        vec![describe(
            "Change-Reason",
            "Kept with the change in the history.",
        )]
    }
}

fn describe(name: &str, description: &str) -> Parameter {
    ParameterBuilder::new()
        .name(name)
        .parameter_in(ParameterIn::Header)
        .description(Some(description))
        .schema(Some(Object::with_type(Type::String)))
        .build()
}

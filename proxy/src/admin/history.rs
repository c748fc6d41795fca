//! Who changed what.

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use namegate_core::state::HistoryEntry;

use super::parameters::query_parameters;
use super::response::Json;
use super::{Admin, off_thread};
use crate::api::History;

query_parameters! {
    struct HistoryParameters {
        /// At most this many changes. Default: all that are kept.
        limit: Option<u64>,
        /// Only the changes that name this tenant, or whose list of changes is cut short.
        tenant: Option<String>,
    }
}

/// Changes to the rules and the gates, newest first
#[utoipa::path(get, path = "/v1/history", params(HistoryParameters), responses(Json<History>))]
pub(super) async fn get_history(State(state): Admin, parameters: HistoryParameters) -> Response {
    let (text, kept) = state.control.history().await;
    let subject = parameters.tenant.map(|name| format!("tenant {name}"));
    let is_wanted = move |entry: &HistoryEntry| {
        subject.as_ref().is_none_or(|subject| {
            entry.source == *subject
                || entry.more_changes > 0
                || entry.changes.iter().any(|it| it.subject == *subject)
        })
    };
    let limit = parameters.limit.map_or(usize::MAX, |it| it as usize);
    let serialize = move || {
        let changes = text.entries().filter(is_wanted).take(limit).collect();
        Json(History { changes, kept }).into_response()
    };
    off_thread(serialize).await
}

//! Which handlers each socket serves.

use std::sync::Arc;

use axum::Router;
use axum::routing::MethodRouter;
use utoipa::openapi::PathItem;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::error::ApiError;
use super::{AdminState, blocks, history, observe, openapi, probes, rules, status};

type Routes = OpenApiRouter<Arc<AdminState>>;

/// What anyone who reaches the metrics address may ask.
pub(super) fn public_routes() -> Routes {
    Routes::default()
        .routes(routes!(probes::metrics))
        .routes(routes!(probes::healthz))
        .routes(routes!(probes::servingz))
        .routes(routes!(probes::readyz))
}

/// What the admin socket serves. The handlers in one `routes!` share a path.
pub(super) fn all_routes() -> Routes {
    public_routes()
        .routes(routes!(openapi::get_document))
        .routes(routes!(status::get_status))
        .routes(routes!(
            rules::get_rules,
            rules::put_rules,
            rules::patch_rules
        ))
        .routes(routes!(history::get_history))
        .routes(routes!(rules::rollback))
        .routes(routes!(rules::apply_bundle))
        .routes(routes!(
            rules::get_tenant,
            rules::put_tenant,
            rules::delete_tenant
        ))
        .routes(routes!(rules::gate, rules::ungate))
        .routes(routes!(blocks::list_blocks, blocks::lift_blocks))
        .routes(routes!(rules::upload))
        .routes(routes!(observe::explain))
        .routes(routes!(observe::flush_cache))
        .routes(routes!(observe::tail))
        .routes(routes!(observe::top))
}

/// Adds the errors for other methods and other paths.
pub(super) fn build(routes: Routes, state: Arc<AdminState>) -> Router {
    let (mut router, document) = routes.split_for_parts();
    for (path, item) in &document.paths.paths {
        let allowed = allowed_methods(item);
        let refuse = move || async move { ApiError::method_not_allowed(&allowed) };
        router = router.route(path, MethodRouter::new().fallback(refuse));
    }
    router
        .fallback(|| async { ApiError::no_such_path() })
        .with_state(state)
}

/// As an `Allow` header lists them. HEAD goes with GET, and is not listed.
fn allowed_methods(item: &PathItem) -> String {
    let methods = [
        ("GET", &item.get),
        ("PUT", &item.put),
        ("POST", &item.post),
        ("PATCH", &item.patch),
        ("DELETE", &item.delete),
    ];
    let allowed: Vec<&str> = methods
        .iter()
        .filter(|(_, operation)| operation.is_some())
        .map(|(method, _)| *method)
        .collect();
    allowed.join(", ")
}

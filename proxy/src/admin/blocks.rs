//! The blocks that policies have set.

use std::collections::BTreeSet;
use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use namegate_core::blocks::Block;
use namegate_core::diagnostic::suggest;
use namegate_core::net::Prefix;
use namegate_core::rules::Mode;
use namegate_core::snapshot::{CompiledPolicy, CompiledTenant, Snapshot};
use namegate_core::time::Time;

use super::error::{ApiError, MAX_COMPARED};
use super::parameters::query_parameters;
use super::response::Json;
use super::{Admin, off_thread};
use crate::api::{BlockList, BlockStatus, Lifted};
use crate::clock;

const DEFAULT_LIMIT: usize = 1000;

query_parameters! {
    struct ListParameters {
        /// Only this tenant.
        tenant: Option<String>,
        /// Only this policy.
        policy: Option<String>,
        /// Only this key, or the blocks that overlap this address or prefix.
        key: Option<String>,
        /// At most this many. Default: 1000.
        limit: Option<u64>,
    }
}

/// The clients that policies have blocked for a while
#[utoipa::path(get, path = "/v1/blocks", params(ListParameters), responses(Json<BlockList>))]
pub(super) async fn list_blocks(
    State(state): Admin,
    parameters: ListParameters,
) -> Result<Json<BlockList>, ApiError> {
    let snapshot = state.rules.load_full();
    let mut tenants = match &parameters.tenant {
        Some(name) => vec![tenant_named(&snapshot, name)?],
        None => snapshot.tenants.iter().cloned().collect(),
    };
    let limit = parameters.limit.map_or(DEFAULT_LIMIT, |it| it as usize);
    let filter = Filter {
        policy: parameters.policy,
        key: parameters.key,
    };
    filter.check_policy(&tenants)?;
    let list = move || {
        let now = clock::now();
        let mut blocks = Vec::new();
        let mut more = 0;
        tenants.sort_by(|a, b| a.name.cmp(&b.name));
        for tenant in &tenants {
            for (policy, key, block) in filter.blocks_of(tenant, now) {
                if blocks.len() == limit {
                    more += 1;
                    continue;
                }
                blocks.push(BlockStatus {
                    tenant: tenant.name.clone(),
                    policy: policy.config.name.clone(),
                    key: key.into(),
                    reason: block.reason.into(),
                    seconds_left: (block.ends - now).as_millis().div_ceil(1000) as u64,
                    shadow: policy.config.mode == Mode::Shadow,
                });
            }
        }
        BlockList { blocks, more }
    };
    Ok(Json(off_thread(list).await))
}

query_parameters! {
    struct LiftParameters {
        /// The tenant whose blocks are lifted.
        tenant: String,
        /// Only this policy's.
        policy: Option<String>,
        /// Only this key, or the blocks that overlap this address or prefix.
        key: Option<String>,
    }
}

/// Lift a tenant's blocks
#[utoipa::path(delete, path = "/v1/blocks", params(LiftParameters), responses(Json<Lifted>))]
pub(super) async fn lift_blocks(
    State(state): Admin,
    parameters: LiftParameters,
) -> Result<Json<Lifted>, ApiError> {
    let tenant = tenant_named(&state.rules.load_full(), &parameters.tenant)?;
    let filter = Filter {
        policy: parameters.policy,
        key: parameters.key,
    };
    filter.check_policy(std::slice::from_ref(&tenant))?;
    let lift = move || {
        let mut lifted = 0;
        for (policy, key, _) in filter.blocks_of(&tenant, clock::now()) {
            lifted += usize::from(tenant.blocks(policy).lift(&policy.config.name, &key));
        }
        tracing::info!(tenant = %tenant.name, lifted, "blocks lifted");
        Lifted { lifted }
    };
    Ok(Json(off_thread(lift).await))
}

fn tenant_named(snapshot: &Snapshot, name: &str) -> Result<Arc<CompiledTenant>, ApiError> {
    let tenant = snapshot.tenants.named(name).cloned();
    tenant.ok_or_else(|| ApiError::no_such_tenant(snapshot, name))
}

struct Filter {
    policy: Option<String>,
    key: Option<String>,
}

impl Filter {
    /// Otherwise a misspelt policy would look like one that has blocked nobody.
    fn check_policy(&self, tenants: &[Arc<CompiledTenant>]) -> Result<(), ApiError> {
        let Some(wanted) = self.policy.as_deref() else {
            return Ok(());
        };
        let mut known = BTreeSet::new();
        for policy in tenants.iter().flat_map(|tenant| tenant.chain.iter()) {
            let name: &str = &policy.config.name;
            if name == wanted {
                return Ok(());
            }
            if known.len() < MAX_COMPARED {
                known.insert(name);
            }
        }
        let error = match tenants {
            [tenant] => format!("tenant {:?} has no policy {wanted:?}", tenant.name),
            _ => format!("no tenant has a policy {wanted:?}"),
        };
        let fix = suggest(wanted, known);
        Err(ApiError::new(StatusCode::NOT_FOUND, error, fix))
    }

    /// In the order of the chain, and then by key.
    fn blocks_of<'t>(
        &self,
        tenant: &'t CompiledTenant,
        now: Time,
    ) -> Vec<(&'t CompiledPolicy, Box<str>, Block)> {
        let mut found = Vec::new();
        for policy in &tenant.chain {
            let name = &*policy.config.name;
            if self.policy.as_ref().is_some_and(|wanted| wanted != name) {
                continue;
            }
            let mut blocks = tenant.blocks(policy).list(name, now);
            blocks.retain(|(key, _)| self.takes(key));
            blocks.sort_by(|(a, _), (b, _)| a.cmp(b));
            found.extend(blocks.into_iter().map(|(key, it)| (&**policy, key, it)));
        }
        found
    }

    fn takes(&self, key: &str) -> bool {
        let Some(wanted) = &self.key else {
            return true;
        };
        match (key.parse::<Prefix>(), wanted.parse::<Prefix>()) {
            (Ok(blocked), Ok(wanted)) => blocked.covers(&wanted) || wanted.covers(&blocked),
            _ => key == wanted,
        }
    }
}

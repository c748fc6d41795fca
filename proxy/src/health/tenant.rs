//! Asks a tenant's pools as that tenant, for `/readyz?tenant=`.

use std::sync::Arc;
use std::time::Duration;

use namegate_core::readiness::{CheckStep, PoolCheck, PoolResult, TenantCheck, TenantStep};

use super::{Health, pool};
use crate::clock;

/// How long a request waits. Its probe goes on, for the next request.
const ANSWER_LIMIT: Duration = Duration::from_secs(3);

pub(super) async fn why_not_ready(health: &Arc<Health>, tenant: &str) -> Vec<String> {
    let find = async {
        loop {
            // Made before the look, so that no result after it is missed.
            let probed = health.tenant_probed.notified();
            match health.update(|readiness, now| readiness.ask_tenant(tenant, now)) {
                TenantStep::Done(reasons) => return reasons,
                TenantStep::Probe(check, pools) => {
                    tokio::spawn(probe(health.clone(), check, pools));
                }
                TenantStep::Wait => {}
            }
            probed.await;
        }
    };
    let found = tokio::time::timeout(ANSWER_LIMIT, find).await;
    found.unwrap_or_else(|_| vec!["the queries that were asked as it have no answer yet".into()])
}

async fn probe(health: Arc<Health>, check: TenantCheck, pools: Vec<PoolCheck>) {
    let start = |pool| tokio::spawn(check_pool(health.clone(), pool));
    let running: Vec<_> = pools.into_iter().map(start).collect();
    let mut results = Vec::new();
    for task in running {
        // It fails only when the process is ending.
        let Ok(result) = task.await else { return };
        results.push(result);
    }
    health.update(|readiness, now| readiness.on_tenant_probe(check, results, now));
    health.tenant_probed.notify_waiters();
}

async fn check_pool(health: Arc<Health>, mut check: PoolCheck) -> PoolResult {
    loop {
        match check.step() {
            CheckStep::Ask(question) => {
                let time = health.update(|readiness, now| readiness.tenant_query_time(now));
                tokio::time::sleep_until(clock::instant(time)).await;
                let code = pool::ask(&health.workers, check.pool(), &question).await;
                check.on_reply(code);
            }
            CheckStep::Wait => unreachable!("only a check without questions waits"),
            CheckStep::Done(result) => return result,
        }
    }
}

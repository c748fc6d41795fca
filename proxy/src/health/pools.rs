//! Whether each pool is verified: a real query, asked as a tenant, gets NOERROR or NXDOMAIN.

use std::sync::Arc;
use std::time::Duration;

use namegate_core::ids::Slot;
use namegate_core::name::Name;
use namegate_core::rules::ConfigName;
use namegate_core::snapshot::{CompiledPool, Liveness, Snapshot};
use namegate_core::wire::{
    MessageRef, build_query, class, flag, rcode, rcode_text, rtype, type_text,
};
use tokio::time::{sleep, timeout};

use super::Health;
use super::{GRACE, PoolState, probe_interval};

/// One tenant's broken zone must not fail a pool, so several are tried.
const MAX_QUESTIONS: usize = 8;
/// One lost probe does not unverify a pool.
const FAILURES_TO_FALL: u32 = 2;

const NONE_ALIVE: &str = "no backend is alive; check its address, and that `identity` suits it";

#[derive(Clone, PartialEq)]
pub(super) struct Question {
    tenant: ConfigName,
    name: Name,
    qtype: u16,
}

/// What may be asked of each pool, by slot.
pub(super) fn questions(snapshot: &Snapshot) -> Vec<Vec<Question>> {
    let mut all = vec![Vec::new(); snapshot.pools.span()];
    let mut unfilled = snapshot.pools.iter().count();
    // Gated tenants come last: the backend may have forgotten them already.
    let tenants = |is_gated| {
        snapshot
            .tenants
            .iter()
            .filter(move |it| snapshot.gates.contains_key(&it.slot) == is_gated)
    };
    for tenant in tenants(false)
        .chain(tenants(true))
        .filter(|tenant| !tenant.config.addresses.is_empty())
    {
        for pool in tenant.grants.iter().map(|slot| &snapshot.pools[*slot]) {
            let (health, known) = (&pool.config.health, &mut all[pool.slot.index()]);
            if known.len() < MAX_QUESTIONS && health.tenant.is_none() {
                known.extend(
                    asked_as(pool, &tenant.name, snapshot).take(MAX_QUESTIONS - known.len()),
                );
                unfilled -= usize::from(known.len() == MAX_QUESTIONS);
            }
        }
        if unfilled == 0 {
            break;
        }
    }
    for pool in snapshot.pools.iter() {
        all[pool.slot.index()].extend(
            pool.config
                .health
                .tenant
                .iter()
                .flat_map(|tenant| asked_as(pool, tenant, snapshot))
                .take(MAX_QUESTIONS),
        );
    }
    all
}

fn asked_as<'a>(
    pool: &'a CompiledPool,
    tenant: &'a ConfigName,
    snapshot: &'a Snapshot,
) -> impl Iterator<Item = Question> + 'a {
    let routes = snapshot
        .rules
        .tenants
        .get(tenant)
        .into_iter()
        .flat_map(|tenant| tenant.routes.iter().rev());
    let zones = routes
        .filter(|(_, route)| pool.config.health.name.is_none() && route.pool() == Some(&pool.name));
    let names = pool
        .config
        .health
        .name
        .iter()
        .map(|name| (name, rtype::A))
        .chain(zones.map(|(zone, _)| (zone, rtype::SOA)));
    names.map(|(name, qtype)| Question {
        tenant: tenant.clone(),
        name: name.clone(),
        qtype,
    })
}

pub(super) async fn watch(health: Arc<Health>, pool: Arc<CompiledPool>) {
    health.until_started().await;
    let (mut state, mut failures, mut favourite) = (PoolState::Pending, 0, 0);
    loop {
        let Some((questions, pools)) = ({
            let known = health.state.lock();
            known
                .pools
                .get(&pool.name)
                .map(|watch| (watch.questions.clone(), known.pools.len()))
        }) else {
            return;
        };
        let mut check = std::pin::pin!(check(&health, &pool, &questions, &mut favourite));
        let result = match timeout(GRACE, &mut check).await {
            Ok(result) => result,
            Err(_) => {
                // Any grace has run out, and readiness must now say so.
                if state == PoolState::Pending {
                    health.update(|_| ());
                }
                check.await
            }
        };
        failures = if result.is_ok() { 0 } else { failures + 1 };
        let next = match &result {
            Ok(next) => *next,
            Err(_) if state == PoolState::Verified && failures < FAILURES_TO_FALL => state,
            Err(_) => PoolState::Failing,
        };
        if std::mem::replace(&mut state, next) != next {
            health.update(|known| {
                if let Some(watch) = known
                    .pools
                    .get_mut(&pool.name)
                    .filter(|watch| Arc::ptr_eq(&watch.plan, &pool))
                {
                    (watch.state, watch.why) = (next, result.err().unwrap_or_default());
                }
            });
        }
        sleep(probe_interval(pools)).await;
    }
}

/// `favourite` is the question that worked last time.
async fn check(
    health: &Health,
    pool: &CompiledPool,
    questions: &[Question],
    favourite: &mut usize,
) -> Result<PoolState, String> {
    if let Some(missing) = &pool.waiting_for {
        return Err(format!("it is waiting for {missing}"));
    }
    let is_any = |liveness| {
        pool.backends
            .iter()
            .any(|member| member.backend.liveness() == liveness)
    };
    if questions.is_empty() {
        while !is_any(Liveness::Alive) && is_any(Liveness::Unknown) {
            sleep(Duration::from_millis(2)).await;
        }
        return is_any(Liveness::Alive)
            .then_some(PoolState::Unverified)
            .ok_or_else(|| NONE_ALIVE.into());
    }
    let mut why = String::new();
    for (index, question) in questions
        .iter()
        .enumerate()
        .cycle()
        .skip(*favourite)
        .take(questions.len())
    {
        let code = ask(health, pool, question).await;
        if rcode::is_answer(code) {
            *favourite = index;
            return Ok(PoolState::Verified);
        }
        let Question {
            tenant,
            name,
            qtype,
        } = question;
        why = format!(
            "{name} {}, asked as {tenant}, got {}",
            type_text(*qtype),
            rcode_text(code)
        );
        if pool.is_down() || (code == rcode::SERVFAIL && !is_any(Liveness::Alive)) {
            return Err(NONE_ALIVE.into());
        }
    }
    Err(why)
}

async fn ask(health: &Health, pool: &CompiledPool, question: &Question) -> u16 {
    // A swap drops a probe in flight, which says nothing of the pool.
    for _ in 0..20 {
        let query = build_query(0, flag::RD, question.name.wire(), question.qtype, class::IN);
        if let Some(reply) = health
            .workers
            .probe(question.tenant.clone(), pool, query)
            .await
        {
            return MessageRef::parse(&reply).map_or(rcode::SERVFAIL, |view| view.rcode());
        }
    }
    rcode::SERVFAIL
}

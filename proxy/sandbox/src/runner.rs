//! One worker's policy instances, and what each tenant may still spend on them.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;
use lru::LruCache;
use namegate_core::ids::{TenantSerial, TenantSlot};
use namegate_core::limits::Bucket;
use namegate_core::name;
use namegate_core::policy::{Breaker, Budget, Policies, PolicyCall};
use namegate_core::rules::{Mode, Module};
use namegate_core::snapshot::{CompiledPolicy, Snapshot};
use namegate_core::time::Time;
use namegate_core::verdict::{FailureKind, PolicyFailure, Verdict};
use namegate_core::wire::{Answer, edns, type_text};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::ConfiguredPolicy;
use crate::bindings::namegate::policy::types::Query;
use crate::host::Context;
use crate::instance::{Instance, StartError};

const LOGS_PER_SECOND: u64 = 10;
const FUEL_PER_NANOSECOND: u64 = 4;
/// A failure costs a new instance, whatever fuel it burnt.
const FAILURE_FUEL: u64 = 200_000;
/// Fuel misses some costs, such as page faults. After a call this slow, a tenant's calls are charged by CPU time for a
/// while. That call itself is not, since the worker may only have been descheduled.
const SUSPICIOUSLY_SLOW: Duration = Duration::from_micros(200);
const WATCHED_FOR: Duration = Duration::from_secs(10);
/// Linux allows 65,530 memory mappings by default. An instance takes up to four, and a module three.
const MAPPINGS: usize = 60_000;

/// What one call of a policy did.
#[derive(Clone, Debug, Deserialize, JsonSchema, Serialize)]
pub struct Step {
    pub policy: String,
    /// `query` or `response`.
    pub hook: String,
    pub shadow: bool,
    /// Like `pass`, `pool private` or `refuse NXDOMAIN`; `failure` if it gave none that counts.
    pub verdict: String,
    /// A refusal's reason, or what went wrong.
    pub detail: Option<String>,
    pub records: Vec<String>,
    pub fuel: u64,
    pub logs: Vec<String>,
}

/// For the tools: calls are written down in place of being logged, counted and budgeted.
#[derive(Default)]
pub struct Tracing {
    pub steps: Vec<Step>,
    /// Policies see their counters but do not change them.
    pub is_dry: bool,
}

/// The clocks by which a call that takes longer than its fuel explains is noticed and charged.
#[derive(Clone, Copy)]
pub struct Clocks {
    pub monotonic: fn() -> Time,
    /// The CPU time that the calling thread has used.
    pub thread_cpu: fn() -> Duration,
}

pub struct Runner {
    clocks: Clocks,
    pub tracing: Option<Tracing>,
    workers: usize,
    capacity: usize,
    #[expect(
        clippy::redundant_allocation,
        reason = "cloning the `Arc` would write to a count that workers share"
    )]
    snapshot: Rc<Arc<Snapshot>>,
    /// By the blueprint's serial and, for a tenant's own module, the tenant's.
    instances: LruCache<(u64, Option<TenantSerial>), Running>,
    /// By the tenant's serial. Only tenants whose policies have burnt much, failed or logged have one.
    accounts: HashMap<TenantSerial, Account>,
    query: Query,
}

struct Running {
    instance: Instance,
    /// The slot of a tenant that uses it.
    user: TenantSlot,
}

#[derive(Default)]
struct Account {
    slot: Option<TenantSlot>,
    /// The platform's, its own, and shadows': its own cannot make a platform policy fail, nor can a shadow.
    budgets: [Budget; 3],
    /// By the blueprint's serial.
    breakers: HashMap<u64, Breaker>,
    logs: Bucket,
    watched_until: Time,
}

fn blueprint(policy: &CompiledPolicy) -> Option<&ConfiguredPolicy> {
    policy.program.as_ref()?.handle.downcast_ref()
}

fn purse(policy: &CompiledPolicy) -> usize {
    if policy.config.mode == Mode::Shadow {
        2
    } else {
        usize::from(policy.owner.is_some())
    }
}

impl Runner {
    pub fn new(workers: usize, clocks: Clocks) -> Self {
        let query = Query {
            name: String::new(),
            qtype: 0,
            qclass: 0,
            header_flags: 0,
            transport: 0,
        };
        let (snapshot, accounts) = Default::default();
        Self {
            clocks,
            tracing: None,
            workers,
            capacity: 1,
            snapshot,
            instances: LruCache::unbounded(),
            accounts,
            query,
        }
    }

    pub fn instances(&self) -> usize {
        self.instances.len()
    }

    fn run(
        &mut self,
        call: &PolicyCall<'_>,
        response: Option<&Answer>,
    ) -> Result<Verdict, PolicyFailure> {
        let policy = call.policy();
        let serial = blueprint(policy)
            .ok_or(PolicyFailure::new(
                FailureKind::Start,
                "its module is not loaded",
            ))?
            .serial;
        let account = self.accounts.get(&call.tenant.serial);
        if let Some(account) = account {
            if account
                .breakers
                .get(&serial)
                .is_some_and(|breaker| breaker.is_resting(call.now))
            {
                return Err(PolicyFailure::new(
                    FailureKind::BackOff,
                    "it keeps failing, and is resting",
                ));
            } else if account.budgets[purse(policy)].is_spent(call.now) {
                return Err(PolicyFailure::new(
                    FailureKind::Budget,
                    "the tenant's fuel for this second is spent",
                ));
            }
        }
        let is_builtin = matches!(policy.config.module, Module::Builtin(_));
        let clocks = self.clocks;
        let started = (!is_builtin).then(clocks.monotonic);
        let watched_from = account
            .filter(|account| !is_builtin && call.now < account.watched_until)
            .map(|_| (clocks.thread_cpu)());
        let key = (
            serial,
            if is_builtin || policy.owner.is_none() {
                None
            } else {
                Some(call.tenant.serial)
            },
        );
        let (mut fuel, mut start_fuel, mut logs) = (0, 0, Vec::new());
        let result = self.enter(key, call, response, (&mut start_fuel, &mut fuel), &mut logs);
        if result.is_err() {
            self.instances.pop(&key);
        }
        if let Some(tracing) = &mut self.tracing {
            let (hook, shadow) = (
                if response.is_some() {
                    "response"
                } else {
                    "query"
                }
                .into(),
                policy.config.mode == Mode::Shadow,
            );
            let (verdict, detail, records) = Default::default();
            tracing.steps.push(Step {
                policy: policy.config.name.to_string(),
                hook,
                shadow,
                verdict,
                detail,
                records,
                fuel,
                logs,
            });
            return result;
        }
        if result.is_err() {
            fuel = FAILURE_FUEL.max(fuel + start_fuel);
        } else if key.1.is_some() {
            // A start is part of a tenant's own cost, but not of whichever tenant happens to wake a shared instance.
            fuel += start_fuel;
        }
        if started.is_some_and(|started| (clocks.monotonic)() - started > SUSPICIOUSLY_SLOW) {
            self.account(call).watched_until = call.now + WATCHED_FOR;
            let spent = watched_from
                .map(|from| (clocks.thread_cpu)().saturating_sub(from))
                .filter(|spent| *spent > SUSPICIOUSLY_SLOW);
            fuel = fuel.max(spent.map_or(0, |spent| spent.as_nanos() as u64 * FUEL_PER_NANOSECOND));
        }
        if fuel > Budget::FREE_FUEL {
            self.account(call).budgets[purse(policy)].charge(fuel, call.now);
        }
        for message in logs {
            if self.may_log(call) {
                tracing::info!(tenant = %call.tenant.name, policy = %policy.config.name, text = %message, "policy log");
            }
        }
        result
    }

    fn enter(
        &mut self,
        key: (u64, Option<TenantSerial>),
        call: &PolicyCall<'_>,
        response: Option<&Answer>,
        (start_fuel, fuel): (&mut u64, &mut u64),
        logs: &mut Vec<String>,
    ) -> Result<Verdict, PolicyFailure> {
        while self.instances.len() > self.capacity {
            self.instances.pop_lru();
        }
        let Running { instance, user } = self.instances.try_get_or_insert_mut(key, || {
            let handle = call
                .policy()
                .program
                .as_ref()
                .and_then(|program| program.handle.clone().downcast().ok());
            let (instance, _) =
                Instance::start(&handle.expect("its serial was read from it"), start_fuel)
                    .map_err(|error| {
                        let why = match error {
                            StartError::Settings(why) => why,
                            StartError::Failed(failure) => failure.to_string(),
                        };
                        PolicyFailure::new(FailureKind::Start, format!("it failed to start: {why}"))
                    })?;
            Ok::<_, PolicyFailure>(Running {
                instance,
                user: call.tenant.slot,
            })
        })?;
        *user = call.tenant.slot;

        let (view, query) = (call.query, &mut self.query);
        query.name.clear();
        name::write_text(view.name(), &mut query.name);
        (query.qtype, query.qclass, query.header_flags) =
            (view.qtype(), view.qclass(), view.flags());
        query.transport = call.client.transport as u8;
        let state = instance.state();
        view.options().clone_into(&mut state.options);
        state.context = Some(Context {
            snapshot: self.snapshot.clone(),
            tenant: call.tenant.slot,
            step: call.step,
            client: *call.client,
            pool: call.pool,
            edns: view
                .udp_size()
                .map(|size| (size, view.edns_flags() & edns::DNSSEC_OK != 0)),
            now: call.now,
            is_dry: self.tracing.as_ref().is_some_and(|tracing| tracing.is_dry),
        });
        let result = instance.call(query, response, fuel);
        let state = instance.state();
        (state.context, state.panic) = (None, None);
        std::mem::swap(logs, &mut state.logs);
        result
    }

    fn account(&mut self, call: &PolicyCall<'_>) -> &mut Account {
        self.accounts
            .entry(call.tenant.serial)
            .or_insert_with(|| Account {
                slot: Some(call.tenant.slot),
                ..Account::default()
            })
    }

    fn may_log(&mut self, call: &PolicyCall<'_>) -> bool {
        self.account(call)
            .logs
            .take(call.now, LOGS_PER_SECOND, LOGS_PER_SECOND)
    }

    fn note_failure(&mut self, call: &PolicyCall<'_>, failure: &PolicyFailure) {
        let (policy, now) = (call.policy(), call.now);
        policy.stats.count_failure(failure.kind);
        if !matches!(failure.kind, FailureKind::Budget | FailureKind::BackOff) {
            let account = self.account(call);
            account
                .breakers
                .entry(blueprint(policy).map_or(0, |it| it.serial))
                .or_default()
                .failed(now);
            if failure.kind == FailureKind::Verdict {
                // Checking a verdict is work that no fuel paid for.
                account.budgets[purse(policy)].charge(FAILURE_FUEL, now);
            }
        }
        if self.may_log(call) {
            let name = name::to_text(call.query.name());
            tracing::warn!(tenant = %call.tenant.name, policy = %policy.config.name, kind = %failure.kind, %name, error = %failure, "policy failed");
        }
    }
}

impl Policies for Runner {
    fn on_query(&mut self, call: &PolicyCall<'_>) -> Result<Verdict, PolicyFailure> {
        self.run(call, None)
    }

    fn on_response(
        &mut self,
        call: &PolicyCall<'_>,
        response: &Answer,
    ) -> Result<Verdict, PolicyFailure> {
        self.run(call, Some(response))
    }

    fn report(&mut self, call: &PolicyCall<'_>, result: Result<&Verdict, &PolicyFailure>) {
        if let Some(tracing) = &mut self.tracing {
            return tracing
                .steps
                .last_mut()
                .into_iter()
                .for_each(|step| step.describe(result));
        }
        let (policy, verdict) = match result {
            Ok(verdict) => (call.policy(), verdict),
            Err(failure) => return self.note_failure(call, failure),
        };
        if let Some(account) = self.accounts.get_mut(&call.tenant.serial) {
            account
                .breakers
                .remove(&blueprint(policy).map_or(0, |it| it.serial));
        }
        if policy.config.mode == Mode::Shadow {
            policy.stats.count_shadow_verdict(verdict.kind());
            if *verdict != Verdict::Pass && self.may_log(call) {
                let (name, qtype) = (
                    name::to_text(call.query.name()),
                    type_text(call.query.qtype()),
                );
                tracing::info!(tenant = %call.tenant.name, policy = %policy.config.name, %name, %qtype, %verdict, "shadow verdict");
            }
        }
    }

    fn install(&mut self, snapshot: &Arc<Snapshot>) {
        self.snapshot = Rc::new(snapshot.clone());
        self.capacity = (MAPPINGS.saturating_sub(3 * snapshot.modules) / 4 / self.workers).max(64);
        let holds = |chain: &[Arc<CompiledPolicy>], serial| {
            chain
                .iter()
                .any(|it| blueprint(it).is_some_and(|it| it.serial == serial))
        };
        let is_used = |(program, owner): (u64, Option<TenantSerial>), user: TenantSlot| {
            let tenant = snapshot
                .tenants
                .get(user)
                .filter(|tenant| owner.is_none_or(|owner| tenant.serial == owner));
            tenant.is_some_and(|tenant| holds(&tenant.chain, program))
                || (owner.is_none() && holds(&snapshot.platform, program))
        };
        let unused = self
            .instances
            .iter()
            .filter(|(key, running)| !is_used(**key, running.user));
        for key in unused.map(|(key, _)| *key).collect::<Vec<_>>() {
            self.instances.pop(&key);
        }
        self.accounts.retain(|serial, account| {
            let tenant = account
                .slot
                .and_then(|slot| snapshot.tenants.get(slot))
                .filter(|tenant| tenant.serial == *serial);
            tenant
                .inspect(|tenant| {
                    account
                        .breakers
                        .retain(|program, _| holds(&tenant.chain, *program))
                })
                .is_some()
        });
    }
}

impl Step {
    fn describe(&mut self, result: Result<&Verdict, &PolicyFailure>) {
        self.verdict = result.map_or_else(|_| "failure".into(), Verdict::to_string);
        if self.hook == "response" {
            self.verdict = self
                .verdict
                .replacen("pass", "keep", 1)
                .replacen("answer", "replace", 1);
        }
        match result {
            Ok(Verdict::Refuse { reason, .. }) if !reason.is_empty() => {
                self.detail = Some(namegate_core::diagnostic::printable(reason))
            }
            Ok(Verdict::Answer(answer)) => {
                self.records = answer.records.iter().map(ToString::to_string).collect()
            }
            Ok(_) => {}
            Err(failure) => self.detail = Some(failure.to_string()),
        }
    }
}

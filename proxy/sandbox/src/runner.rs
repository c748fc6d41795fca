//! Policies as a worker runs them: each call is admitted, charged, counted and logged.

use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;
use namegate_core::annotations::Annotations;
use namegate_core::history::History;
use namegate_core::ids::{PoolSlot, TenantSerial, TenantSlot};
use namegate_core::limits::Bucket;
use namegate_core::name;
use namegate_core::policy::{BudgetClass, Policies, PolicyCall, Quota, Usage};
use namegate_core::rules::{Mode, Module};
use namegate_core::snapshot::Snapshot;
use namegate_core::time::Time;
use namegate_core::verdict::{PolicyFailure, Verdict};
use namegate_core::wire::{Answer, type_text};

use crate::host::{Effects, Remarks};
use crate::instance::{Hook, HookKind};
use crate::instances::{Instances, pool_names};
use crate::{ConfiguredPolicy, InstanceLimits, Step};

/// The clocks by which a call that takes longer than its fuel explains is noticed and charged.
#[derive(Clone, Copy)]
pub struct Clocks {
    pub monotonic: fn() -> Time,
    /// The CPU time that the calling thread has used.
    pub thread_cpu: fn() -> Duration,
}

pub struct Runner {
    clocks: Clocks,
    instances: Instances,
    /// Only tenants whose policies have burnt much, failed or logged have one. The slot says where
    /// to look for the tenant in the next snapshot.
    quotas: HashMap<TenantSerial, (TenantSlot, Quota)>,
    /// The lines of all tenants together.
    logs: Bucket,
    /// Of the last call, until the pipeline has reported it and taken its annotations.
    hook: HookKind,
    remarks: Option<Box<Remarks>>,
    fuel_per_second: u64,
}

impl Runner {
    pub fn new(limits: InstanceLimits, clocks: Clocks) -> Self {
        Self {
            clocks,
            instances: Instances::new(limits, clocks.thread_cpu, Effects::Apply),
            logs: Bucket::default(),
            quotas: HashMap::new(),
            hook: HookKind::Query,
            remarks: None,
            fuel_per_second: limits.each.fuel_per_second,
        }
    }

    pub fn instances(&self) -> usize {
        self.instances.len()
    }

    fn run(&mut self, call: &PolicyCall<'_>, hook: Hook<'_>) -> Result<Verdict, PolicyFailure> {
        let policy = call.policy();
        self.hook = hook.kind();
        let configured = ConfiguredPolicy::of(policy)?;
        let class = BudgetClass::of(policy);
        // The bundled policies cost what their fuel says, so they are spared the clocks.
        let is_timed = !matches!(policy.config.module, Module::Builtin(_));
        let mut measures_cpu = false;
        if let Some((_, quota)) = self.quotas.get(&call.tenant.serial) {
            quota.admit(configured.serial, class, call.now)?;
            measures_cpu = is_timed && quota.measures_cpu(call.now);
        }
        let mut usage = Usage::default();
        let place = match self.instances.place(configured, call, &mut usage) {
            Ok(place) => place,
            Err(failure) => {
                self.quota(call).charge(class, usage, call.now);
                return Err(failure);
            }
        };
        let cpu_before = measures_cpu.then(self.clocks.thread_cpu);
        let started = is_timed.then(self.clocks.monotonic);
        let run = self.instances.call(place, call, hook);
        usage.fuel += run.fuel + run.restart_fuel;
        usage.has_failed = run.result.is_err();
        if let Some(started) = started {
            usage.elapsed += (self.clocks.monotonic)() - started;
        }
        usage.cpu = match cpu_before {
            Some(before) => usage.cpu + (self.clocks.thread_cpu)().saturating_sub(before),
            None => Duration::ZERO,
        };
        if !usage.is_free() {
            self.quota(call).charge(class, usage, call.now);
        }
        if let Some(mut remarks) = run.remarks {
            self.log(call, std::mem::take(&mut remarks.logs));
            self.remarks = Some(remarks);
        }
        run.result
    }

    fn log(&mut self, call: &PolicyCall<'_>, lines: Vec<String>) {
        for line in lines {
            if self.may_log(call) {
                tracing::info!(
                    tenant = %call.tenant.name,
                    policy = %call.policy().config.name,
                    text = %line,
                    "policy log"
                );
            }
        }
    }

    fn quota(&mut self, call: &PolicyCall<'_>) -> &mut Quota {
        let entry = self.quotas.entry(call.tenant.serial);
        &mut entry
            .or_insert_with(|| (call.tenant.slot, Quota::new(self.fuel_per_second)))
            .1
    }

    fn may_log(&mut self, call: &PolicyCall<'_>) -> bool {
        let mut all = self.logs;
        let is_allowed = self.quota(call).may_log(&mut all, call.now);
        self.logs = all;
        is_allowed
    }

    fn report_verdict(&mut self, call: &PolicyCall<'_>, verdict: &Verdict) {
        let policy = call.policy();
        if let Some((_, quota)) = self.quotas.get_mut(&call.tenant.serial)
            && let Ok(configured) = ConfiguredPolicy::of(policy)
        {
            quota.record_success(configured.serial);
        }
        if policy.config.mode != Mode::Shadow {
            return;
        }
        policy.stats.count_shadow_verdict(verdict.kind());
        let annotates = (self.remarks.as_ref()).is_some_and(|it| it.annotations.is_some());
        if (*verdict != Verdict::Pass || annotates) && self.may_log(call) {
            self.log_shadow_verdict(call, verdict);
        }
    }

    #[cold]
    fn log_shadow_verdict(&self, call: &PolicyCall<'_>, verdict: &Verdict) {
        let mut step = Step::new(call, self.hook);
        if let Some(remarks) = &self.remarks {
            step.set_remarks(call, remarks);
        }
        step.set_verdict(verdict);
        let sets = (!step.annotations.is_empty()).then(|| step.annotations.join(", "));
        let asked = call.history.map(History::client_question);
        let asked = asked.filter(|_| step.follow_up.is_some());
        tracing::info!(
            tenant = %call.tenant.name,
            policy = %step.policy,
            client = %call.client.source.ip(),
            name = %name::to_text(call.query.name()),
            qtype = %type_text(call.query.qtype()),
            client_question = asked.map(|(name, qtype)| format!("{name} {}", type_text(qtype))),
            hook = %step.hook,
            %verdict,
            why = step.why.or(step.detail),
            sets,
            "shadow verdict"
        );
    }

    fn report_failure(&mut self, call: &PolicyCall<'_>, failure: &PolicyFailure) {
        let policy = call.policy();
        policy.stats.count_failure(failure.kind);
        let quota = self.quota(call);
        if let Ok(configured) = ConfiguredPolicy::of(policy) {
            quota.record_failure(
                configured.serial,
                BudgetClass::of(policy),
                failure.kind,
                call.now,
            );
        }
        if self.may_log(call) {
            tracing::warn!(
                tenant = %call.tenant.name,
                policy = %policy.config.name,
                kind = %failure.kind,
                hook = %self.hook,
                client = %call.client.source.ip(),
                name = %name::to_text(call.query.name()),
                error = %failure,
                "policy failed"
            );
        }
    }
}

impl Policies for Runner {
    fn on_query(&mut self, call: &PolicyCall<'_>) -> Result<Verdict, PolicyFailure> {
        self.run(call, Hook::Query)
    }

    fn on_response(
        &mut self,
        call: &PolicyCall<'_>,
        response: &Answer,
    ) -> Result<Verdict, PolicyFailure> {
        self.run(call, Hook::Response(response))
    }

    fn on_joined(
        &mut self,
        call: &PolicyCall<'_>,
        response: &Answer,
        pools: &[PoolSlot],
    ) -> Result<Verdict, PolicyFailure> {
        self.run(call, Hook::Joined(response, &pool_names(call, pools)))
    }

    fn report(&mut self, call: &PolicyCall<'_>, result: Result<&Verdict, &PolicyFailure>) {
        match result {
            Ok(verdict) => self.report_verdict(call, verdict),
            Err(failure) => self.report_failure(call, failure),
        }
    }

    #[inline]
    fn take_annotations(&mut self) -> Option<Annotations> {
        self.remarks.take()?.annotations
    }

    fn install(&mut self, snapshot: &Arc<Snapshot>) {
        self.instances.install(snapshot);
        self.quotas
            .retain(|serial, (slot, quota)| match snapshot.tenants.get(*slot) {
                Some(tenant) if tenant.serial == *serial => {
                    quota.retain_policies(|policy| ConfiguredPolicy::is_in(&tenant.chain, policy));
                    true
                }
                _ => false,
            });
    }
}

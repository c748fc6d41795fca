//! What one tenant's policies may spend on one worker: fuel, failures and log lines.

use std::time::Duration;

use hashbrown::HashMap;

use crate::ids::PolicySerial;
use crate::limits::Bucket;
use crate::rules::Mode;
use crate::snapshot::CompiledPolicy;
use crate::time::{Time, back_off};
use crate::verdict::{FailureKind, PolicyFailure};

/// The default income of each budget: about a twentieth of a worker's time.
pub const FUEL_PER_SECOND: u64 = 200_000_000;
/// Each call's first fuel is free, so the rate of a cheap policy has no limit.
pub const FREE_FUEL: u64 = 8_000;
/// How far ahead of its income a budget may spend.
const BURST: Duration = Duration::from_millis(100);
/// The least that a failure costs: it needs a new instance, whatever fuel it burnt.
const FAILURE_FUEL: u64 = 200_000;
const FAILURES_TO_OPEN_BREAKER: u32 = 16;
const LOGS_PER_SECOND: u64 = 10;
/// For all tenants on one worker, so that the process's own lines find room.
const ALL_LOGS_PER_SECOND: u64 = 200;

/// Fuel misses some costs, such as page faults. After a call this slow, a tenant's calls are
/// charged by CPU time for a while. That call itself is not: the worker may have been descheduled.
const SLOW_CALL: Duration = Duration::from_micros(200);
const MEASURE_CPU_FOR: Duration = Duration::from_secs(10);
const FUEL_PER_NANOSECOND: u64 = 4;

/// A new one allows everything, so a tenant needs none until it has spent, failed or logged.
pub struct Quota {
    fuel_per_second: u64,
    /// By [`BudgetClass`].
    budgets: [Bucket; 3],
    /// Only for policies whose last call failed.
    breakers: HashMap<PolicySerial, Breaker>,
    logs: Bucket,
    measure_cpu_until: Time,
}

/// Each class has a budget of its own, so that neither a tenant's own policy nor a shadow can make
/// a platform policy fail.
#[derive(Clone, Copy, Debug)]
pub enum BudgetClass {
    Platform,
    Own,
    Shadow,
}

/// What one call of a policy used.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub fuel: u64,
    pub has_failed: bool,
    /// By the wall clock. Zero if the call was not timed.
    pub elapsed: Duration,
    /// Zero unless [`Quota::measures_cpu`] asked for it.
    pub cpu: Duration,
}

/// Stops a policy that keeps failing from being called, for longer each time.
#[derive(Clone, Copy, Default)]
struct Breaker {
    failures_in_a_row: u32,
    open_until: Time,
}

/// The fuel that this much CPU time is worth.
pub fn fuel_for(cpu: Duration) -> u64 {
    cpu.as_nanos() as u64 * FUEL_PER_NANOSECOND
}

impl BudgetClass {
    pub fn of(policy: &CompiledPolicy) -> Self {
        match (policy.config.mode, &policy.owner) {
            (Mode::Shadow, _) => Self::Shadow,
            (Mode::Enforce, Some(_)) => Self::Own,
            (Mode::Enforce, None) => Self::Platform,
        }
    }
}

impl Usage {
    /// Whether charging it would leave any quota as it is.
    #[inline]
    pub fn is_free(&self) -> bool {
        self.fuel <= FREE_FUEL && !self.has_failed && self.elapsed <= SLOW_CALL
    }
}

impl Default for Quota {
    fn default() -> Self {
        Self::new(FUEL_PER_SECOND)
    }
}

impl Quota {
    pub fn new(fuel_per_second: u64) -> Self {
        Self {
            fuel_per_second,
            budgets: Default::default(),
            breakers: HashMap::new(),
            logs: Bucket::default(),
            measure_cpu_until: Time::default(),
        }
    }

    /// Fails if the policy may not be called now.
    pub fn admit(
        &self,
        policy: PolicySerial,
        class: BudgetClass,
        now: Time,
    ) -> Result<(), PolicyFailure> {
        if self
            .breakers
            .get(&policy)
            .is_some_and(|breaker| now < breaker.open_until)
        {
            return Err(PolicyFailure::new(
                FailureKind::BackOff,
                "it keeps failing, and is resting",
            ));
        }
        if self.budgets[class as usize].debt(now) > BURST {
            return Err(PolicyFailure::new(
                FailureKind::Budget,
                "the tenant's fuel for this second is spent",
            ));
        }
        Ok(())
    }

    /// Whether the next call's CPU time must be measured, which takes a system call.
    pub fn measures_cpu(&self, now: Time) -> bool {
        now < self.measure_cpu_until
    }

    pub fn charge(&mut self, class: BudgetClass, usage: Usage, now: Time) {
        let mut fuel = usage.fuel;
        if usage.has_failed {
            fuel = fuel.max(FAILURE_FUEL);
        }
        if usage.elapsed > SLOW_CALL {
            self.measure_cpu_until = now + MEASURE_CPU_FOR;
            if usage.cpu > SLOW_CALL {
                fuel = fuel.max(fuel_for(usage.cpu));
            }
        }
        self.spend(class, fuel, now);
    }

    pub fn record_success(&mut self, policy: PolicySerial) {
        self.breakers.remove(&policy);
    }

    pub fn record_failure(
        &mut self,
        policy: PolicySerial,
        class: BudgetClass,
        kind: FailureKind,
        now: Time,
    ) {
        match kind {
            // The policy was not called.
            FailureKind::Budget | FailureKind::BackOff => return,
            // Checking a verdict is work that no fuel paid for.
            FailureKind::Verdict => self.spend(class, FAILURE_FUEL, now),
            FailureKind::Trap | FailureKind::Fuel | FailureKind::Start => {}
        }
        let breaker = self.breakers.entry(policy).or_default();
        breaker.failures_in_a_row = breaker.failures_in_a_row.saturating_add(1);
        if let Some(beyond) = breaker
            .failures_in_a_row
            .checked_sub(FAILURES_TO_OPEN_BREAKER)
        {
            let pause = back_off(Duration::from_millis(50), beyond, Duration::from_secs(5));
            breaker.open_until = now + pause;
        }
    }

    /// Takes one line from the tenant's allowance and from `all`, the worker's. Half of that is kept
    /// for tenants that have not just logged.
    pub fn may_log(&mut self, all: &mut Bucket, now: Time) -> bool {
        let is_quiet = self.logs.debt(now).is_zero();
        let burst = ALL_LOGS_PER_SECOND * if is_quiet { 2 } else { 1 };
        self.logs.take(now, LOGS_PER_SECOND, LOGS_PER_SECOND)
            && all.take(now, ALL_LOGS_PER_SECOND, burst)
    }

    /// Forgets the failures of policies that the tenant no longer has.
    pub fn retain_policies(&mut self, is_kept: impl Fn(PolicySerial) -> bool) {
        self.breakers.retain(|policy, _| is_kept(*policy));
    }

    fn spend(&mut self, class: BudgetClass, fuel: u64, now: Time) {
        if fuel > FREE_FUEL {
            self.budgets[class as usize].spend(now, fuel - FREE_FUEL, self.fuel_per_second);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::BudgetClass::{Own, Platform, Shadow};
    use super::*;

    const START: Time = Time(3_600_000_000_000);

    fn after(millis: u64) -> Time {
        START + Duration::from_millis(millis)
    }

    fn burning(fuel: u64) -> Usage {
        Usage {
            fuel,
            ..Usage::default()
        }
    }

    fn refusal(
        quota: &Quota,
        policy: PolicySerial,
        class: BudgetClass,
        now: Time,
    ) -> Option<FailureKind> {
        quota
            .admit(policy, class, now)
            .err()
            .map(|failure| failure.kind)
    }

    /// How often `spend` can be done at one instant before the tenant's own budget stops it.
    fn calls_until_spent(spend: impl Fn(&mut Quota)) -> Option<usize> {
        let mut quota = Quota::default();
        let policy = PolicySerial::fresh();
        for calls in 1..=10_000 {
            spend(&mut quota);
            if refusal(&quota, policy, Own, START).is_some() {
                return Some(calls);
            }
        }
        None
    }

    #[test]
    fn a_spent_budget_stops_only_its_class_and_refills() {
        let mut quota = Quota::default();
        let policy = PolicySerial::fresh();
        quota.charge(Own, burning(FREE_FUEL + FUEL_PER_SECOND), START);
        assert_eq!(
            refusal(&quota, policy, Own, after(899)),
            Some(FailureKind::Budget)
        );
        assert_eq!(refusal(&quota, policy, Own, after(900)), None);
        assert_eq!(refusal(&quota, policy, Platform, START), None);
        assert_eq!(refusal(&quota, policy, Shadow, START), None);
    }

    #[test]
    fn a_higher_income_pays_a_debt_off_sooner() {
        let mut quota = Quota::new(2 * FUEL_PER_SECOND);
        let policy = PolicySerial::fresh();
        quota.charge(Own, burning(FREE_FUEL + FUEL_PER_SECOND), START);
        assert!(refusal(&quota, policy, Own, after(399)).is_some());
        assert_eq!(refusal(&quota, policy, Own, after(400)), None);
    }

    #[test]
    fn cheap_calls_have_no_limit() {
        assert!(burning(FREE_FUEL).is_free());
        assert!(!burning(FREE_FUEL + 1).is_free());
        assert_eq!(
            calls_until_spent(|quota| quota.charge(Own, burning(FREE_FUEL), START)),
            None
        );
    }

    #[test]
    fn a_failure_and_a_bad_verdict_cost_fuel_that_they_did_not_burn() {
        let failed = Usage {
            has_failed: true,
            ..Usage::default()
        };
        assert!(!failed.is_free());
        assert_eq!(
            calls_until_spent(|quota| quota.charge(Own, failed, START)),
            Some(105)
        );
        let bad_verdict = |quota: &mut Quota| {
            quota.record_failure(PolicySerial::fresh(), Own, FailureKind::Verdict, START);
        };
        assert_eq!(calls_until_spent(bad_verdict), Some(105));
    }

    #[test]
    fn a_slow_call_has_later_ones_charged_by_cpu_time() {
        let mut quota = Quota::default();
        let policy = PolicySerial::fresh();
        let descheduled = Usage {
            elapsed: Duration::from_millis(50),
            ..Usage::default()
        };
        assert!(!descheduled.is_free());
        assert!(!quota.measures_cpu(START));
        quota.charge(Own, descheduled, START);
        assert_eq!(refusal(&quota, policy, Own, START), None);
        assert!(quota.measures_cpu(after(9_999)));
        assert!(!quota.measures_cpu(after(10_000)));

        let busy = Usage {
            cpu: descheduled.elapsed,
            ..descheduled
        };
        quota.charge(Own, busy, START);
        assert_eq!(
            refusal(&quota, policy, Own, START),
            Some(FailureKind::Budget)
        );
    }

    #[test]
    fn the_breaker_opens_for_longer_each_time_until_a_success() {
        let mut quota = Quota::default();
        let policy = PolicySerial::fresh();
        let open = Some(FailureKind::BackOff);
        for _ in 0..16 {
            assert_eq!(refusal(&quota, policy, Own, START), None);
            quota.record_failure(policy, Own, FailureKind::Trap, START);
        }
        assert_eq!(refusal(&quota, PolicySerial::fresh(), Own, START), None);
        assert_eq!(refusal(&quota, policy, Own, after(49)), open);
        // A call that the breaker stopped is not one more failure.
        quota.record_failure(policy, Own, FailureKind::BackOff, after(49));
        assert_eq!(refusal(&quota, policy, Own, after(50)), None);

        quota.record_failure(policy, Own, FailureKind::Fuel, after(50));
        assert_eq!(refusal(&quota, policy, Own, after(149)), open);
        assert_eq!(refusal(&quota, policy, Own, after(150)), None);

        quota.record_success(policy);
        quota.record_failure(policy, Own, FailureKind::Trap, after(150));
        assert_eq!(refusal(&quota, policy, Own, after(150)), None);
    }

    #[test]
    fn a_removed_policy_loses_its_breaker() {
        let mut quota = Quota::default();
        let [kept, removed] = [PolicySerial::fresh(), PolicySerial::fresh()];
        for policy in [kept, removed].repeat(16) {
            quota.record_failure(policy, Own, FailureKind::Trap, START);
        }
        quota.retain_policies(|policy| policy == kept);
        assert_eq!(
            refusal(&quota, kept, Own, START),
            Some(FailureKind::BackOff)
        );
        assert_eq!(refusal(&quota, removed, Own, START), None);
    }

    #[test]
    fn ten_lines_a_second_are_logged() {
        let mut quota = Quota::default();
        let all = &mut Bucket::default();
        for _ in 0..10 {
            assert!(quota.may_log(all, START));
        }
        assert!(!quota.may_log(all, after(99)));
        assert!(quota.may_log(all, after(100)));
    }

    #[test]
    fn many_tenants_that_flood_the_log_are_bounded_together_and_leave_room_for_a_quiet_one() {
        let all = &mut Bucket::default();
        let mut flooding = Vec::from_iter((0..100).map(|_| Quota::default()));
        let mut lines = 0;
        for millis in (0..5000).step_by(50) {
            for quota in &mut flooding {
                for _ in 0..20 {
                    lines += usize::from(quota.may_log(all, after(millis)));
                }
            }
            assert!(Quota::default().may_log(all, after(millis)));
        }
        assert!((1000..1400).contains(&lines), "{lines}");
    }
}

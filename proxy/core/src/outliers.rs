//! Sets aside a backend that fails or lags far more than the others of its pool. All workers share
//! this.
//!
//! A backend is blamed only when another did better with the same query, or is much faster at the
//! same moment. So a name that fails everywhere counts against none. Each tenant has scores of its
//! own, and the pool's scores move only on the failures of many different tenants.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use hashbrown::HashMap;
use parking_lot::Mutex;

use crate::ids::TenantSerial;
use crate::rules::MAX_BACKENDS;
use crate::time::Time;

/// A failure adds this to a score, and a success takes 1 off. So a score grows only while over a
/// fifth of the queries fail.
const FAILURE: u32 = 4;
/// Five failures in a row.
const TENANT_THRESHOLD: u32 = 5 * FAILURE;
/// The failures of ten tenants in a row.
const POOL_THRESHOLD: u32 = 10 * FAILURE;
/// A backend that is set aside gets one real query this often, and more once one has succeeded.
const TRIAL_INTERVAL: Duration = Duration::from_secs(1);
const NEXT_TRIAL_AFTER_SUCCESS: Duration = Duration::from_millis(50);
/// Trials that must succeed in a row. A broken resolver still answers what it has cached.
const TRIALS_TO_RETURN: u32 = 5;
/// Scores that no query has touched for this long are forgotten.
const MEMORY: Duration = Duration::from_secs(300);

crate::keywords! {
    /// Why a backend is set aside.
    pub enum Fault {
        /// It gives SERVFAIL or REFUSED where another backend answers.
        Errors = "errors",
        /// It is much slower than another backend.
        Slow = "slow",
    }
}

/// Some of one pool's backends, by their positions in it.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct BackendSet(u64);

const _: () = assert!(MAX_BACKENDS <= u64::BITS as usize);

impl BackendSet {
    pub fn insert(&mut self, position: usize) {
        self.0 |= 1 << position;
    }

    pub fn contains(self, position: usize) -> bool {
        self.0 >> position & 1 != 0
    }

    pub fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// One backend that is set aside, for people to read.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Ejection {
    /// In the pool's backends.
    pub position: usize,
    pub fault: Fault,
    pub is_for_all_tenants: bool,
    /// How many tenants have set it aside by their own failures.
    pub tenants: usize,
}

#[derive(Default)]
pub struct Outliers {
    /// Whether `scopes` has any entry. While it has none, a query takes no lock.
    is_watching: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// A scope is here only while it has a score that is not 0.
    scopes: HashMap<Scope, Scores>,
    forget_at: Time,
}

#[derive(Clone, Copy, Eq, Hash, PartialEq)]
enum Scope {
    Pool,
    Tenant(TenantSerial),
}

#[derive(Default)]
struct Scores {
    by_position: HashMap<usize, Score>,
    touched_at: Time,
}

enum Score {
    Rising {
        points: u32,
        /// In the pool's scope, the tenants whose failure has been counted.
        counted: Vec<TenantSerial>,
    },
    SetAside {
        fault: Fault,
        next_trial: Time,
        successes: u32,
    },
}

impl Outliers {
    /// The backends that `tenant`'s queries should stay away from.
    #[inline]
    pub fn set_aside(&self, tenant: TenantSerial) -> BackendSet {
        if !self.is_watching.load(Relaxed) {
            return BackendSet::default();
        }
        self.state.lock().set_aside(tenant)
    }

    /// A backend that is set aside for `tenant`, and is due a real query. The caller sends it one.
    pub fn take_trial(&self, tenant: TenantSerial, now: Time) -> Option<usize> {
        let mut state = self.state.lock();
        // A tenant that fails there in any case would keep the backend from all the others.
        let own = state.set_aside_in(Scope::Tenant(tenant));
        for scope in [Scope::Tenant(tenant), Scope::Pool] {
            let Some(scores) = state.scopes.get_mut(&scope) else {
                continue;
            };
            for (&position, score) in &mut scores.by_position {
                if let Score::SetAside { next_trial, .. } = score
                    && now >= *next_trial
                    && (scope != Scope::Pool || !own.contains(position))
                {
                    *next_trial = now + TRIAL_INTERVAL;
                    scores.touched_at = now;
                    return Some(position);
                }
            }
        }
        None
    }

    /// The backend at `position` gave a prompt answer.
    #[inline]
    pub fn record_success(&self, tenant: TenantSerial, position: usize, now: Time) {
        if self.is_watching.load(Relaxed) {
            self.update(now, |state| state.credit(tenant, position, 1, now));
        }
    }

    /// The backend at `position` did worse for `tenant` than the one at `better`.
    pub fn record_failure(
        &self,
        tenant: TenantSerial,
        position: usize,
        better: usize,
        fault: Fault,
        now: Time,
    ) {
        self.update(now, |state| {
            // The better one must stay, so the last backend is never set aside.
            if state.set_aside(tenant).contains(better) {
                return;
            }
            if !state.set_aside_in(Scope::Tenant(tenant)).contains(position) {
                state.blame(Scope::Pool, tenant, position, fault, now);
            }
            state.blame(Scope::Tenant(tenant), tenant, position, fault, now);
            // Backends that are equally unreliable then cancel each other's scores.
            state.credit(tenant, better, FAILURE, now);
        });
    }

    /// In the order of the pool's backends.
    pub fn ejections(&self, now: Time) -> Vec<Ejection> {
        let mut all: Vec<Ejection> = Vec::new();
        self.update(now, |state| {
            for (scope, scores) in &state.scopes {
                for (&position, score) in &scores.by_position {
                    let Score::SetAside { fault, .. } = *score else {
                        continue;
                    };
                    let index = all
                        .binary_search_by_key(&position, |it| it.position)
                        .unwrap_or_else(|index| {
                            all.insert(
                                index,
                                Ejection {
                                    position,
                                    fault,
                                    is_for_all_tenants: false,
                                    tenants: 0,
                                },
                            );
                            index
                        });
                    let ejection = &mut all[index];
                    ejection.fault = ejection.fault.min(fault);
                    match scope {
                        Scope::Pool => ejection.is_for_all_tenants = true,
                        Scope::Tenant(_) => ejection.tenants += 1,
                    }
                }
            }
        });
        all
    }

    fn update(&self, now: Time, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        if now >= state.forget_at {
            state
                .scopes
                .retain(|_, scores| now - scores.touched_at < MEMORY);
            state.forget_at = now + MEMORY / 10;
        }
        change(&mut state);
        self.is_watching.store(!state.scopes.is_empty(), Relaxed);
    }
}

impl State {
    fn set_aside(&self, tenant: TenantSerial) -> BackendSet {
        self.set_aside_in(Scope::Pool)
            .union(self.set_aside_in(Scope::Tenant(tenant)))
    }

    fn set_aside_in(&self, scope: Scope) -> BackendSet {
        let mut set = BackendSet::default();
        for (&position, score) in self
            .scopes
            .get(&scope)
            .iter()
            .flat_map(|it| &it.by_position)
        {
            if matches!(score, Score::SetAside { .. }) {
                set.insert(position);
            }
        }
        set
    }

    fn blame(
        &mut self,
        scope: Scope,
        tenant: TenantSerial,
        position: usize,
        fault: Fault,
        now: Time,
    ) {
        let scores = self.scopes.entry(scope).or_default();
        scores.touched_at = now;
        let score = scores.by_position.entry(position).or_insert(Score::Rising {
            points: 0,
            counted: Vec::new(),
        });
        if let Score::Rising { points, counted } = score {
            let threshold = match scope {
                Scope::Tenant(_) => TENANT_THRESHOLD,
                Scope::Pool if counted.contains(&tenant) => return,
                Scope::Pool => {
                    counted.push(tenant);
                    POOL_THRESHOLD
                }
            };
            *points += FAILURE;
            if *points < threshold {
                return;
            }
        }
        *score = Score::SetAside {
            fault,
            next_trial: now + TRIAL_INTERVAL,
            successes: 0,
        };
    }

    fn credit(&mut self, tenant: TenantSerial, position: usize, amount: u32, now: Time) {
        for scope in [Scope::Pool, Scope::Tenant(tenant)] {
            let Some(scores) = self.scopes.get_mut(&scope) else {
                continue;
            };
            let is_cleared = match scores.by_position.get_mut(&position) {
                None => continue,
                Some(Score::Rising { points, counted }) => {
                    *points = points.saturating_sub(amount);
                    // The oldest failures have been made up for, and their tenants may count again.
                    let still_counted = points.div_ceil(FAILURE) as usize;
                    counted.drain(..counted.len().saturating_sub(still_counted));
                    *points == 0
                }
                Some(Score::SetAside {
                    next_trial,
                    successes,
                    ..
                }) => {
                    *successes += 1;
                    *next_trial = now + NEXT_TRIAL_AFTER_SUCCESS;
                    *successes >= TRIALS_TO_RETURN
                }
            };
            if is_cleared {
                scores.by_position.remove(&position);
            }
            if scores.by_position.is_empty() {
                self.scopes.remove(&scope);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BAD: usize = 0;
    const GOOD: usize = 1;
    const NOW: Time = Time(1 << 40);

    fn fail(outliers: &Outliers, tenant: TenantSerial, times: usize) {
        for _ in 0..times {
            outliers.record_failure(tenant, BAD, GOOD, Fault::Errors, NOW);
        }
    }

    #[test]
    fn one_tenants_failures_set_a_backend_aside_for_that_tenant_only() {
        let outliers = Outliers::default();
        let [noisy, quiet] = [TenantSerial::fresh(), TenantSerial::fresh()];
        fail(&outliers, noisy, 4);
        assert!(!outliers.set_aside(noisy).contains(BAD));
        fail(&outliers, noisy, 1000);
        assert!(outliers.set_aside(noisy).contains(BAD));
        assert_eq!(outliers.set_aside(quiet), BackendSet::default());
    }

    #[test]
    fn the_failures_of_ten_tenants_set_it_aside_for_all() {
        let outliers = Outliers::default();
        for _ in 0..9 {
            fail(&outliers, TenantSerial::fresh(), 1);
        }
        assert_eq!(outliers.ejections(NOW), []);
        fail(&outliers, TenantSerial::fresh(), 1);
        assert!(outliers.set_aside(TenantSerial::fresh()).contains(BAD));
        assert!(outliers.ejections(NOW)[0].is_for_all_tenants);
    }

    #[test]
    fn a_backend_that_fails_one_query_in_ten_or_as_often_as_its_sibling_stays() {
        let outliers = Outliers::default();
        let tenant = TenantSerial::fresh();
        for _ in 0..100 {
            fail(&outliers, tenant, 1);
            for _ in 0..9 {
                outliers.record_success(tenant, BAD, NOW);
            }
        }
        for _ in 0..100 {
            fail(&outliers, tenant, 2);
            outliers.record_failure(tenant, GOOD, BAD, Fault::Errors, NOW);
            outliers.record_failure(tenant, GOOD, BAD, Fault::Errors, NOW);
        }
        assert_eq!(outliers.ejections(NOW), []);
    }

    #[test]
    fn the_last_backend_is_never_set_aside() {
        let outliers = Outliers::default();
        let tenant = TenantSerial::fresh();
        fail(&outliers, tenant, 5);
        for _ in 0..100 {
            outliers.record_failure(tenant, GOOD, BAD, Fault::Errors, NOW);
        }
        assert!(!outliers.set_aside(tenant).contains(GOOD));
    }

    #[test]
    fn it_comes_back_after_five_trials_in_a_row() {
        let outliers = Outliers::default();
        let tenant = TenantSerial::fresh();
        fail(&outliers, tenant, 5);
        assert_eq!(outliers.take_trial(tenant, NOW), None);
        let later = NOW + TRIAL_INTERVAL;
        assert_eq!(outliers.take_trial(tenant, later), Some(BAD));
        assert_eq!(outliers.take_trial(tenant, later), None);

        for _ in 0..4 {
            outliers.record_success(tenant, BAD, later);
        }
        fail(&outliers, tenant, 1);
        for _ in 0..5 {
            assert!(outliers.set_aside(tenant).contains(BAD));
            outliers.record_success(tenant, BAD, later);
        }
        assert_eq!(outliers.ejections(later), []);
    }

    #[test]
    fn what_an_idle_tenant_set_aside_is_forgotten() {
        let outliers = Outliers::default();
        fail(&outliers, TenantSerial::fresh(), 5);
        assert_eq!(outliers.ejections(NOW + MEMORY / 2).len(), 1);
        assert_eq!(outliers.ejections(NOW + MEMORY), []);
    }
}

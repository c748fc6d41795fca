//! What a change may go without. A key, an address or a policy that the rules in service have lost
//! holds up only a change that needs it anew.

use hashbrown::HashSet;

use crate::digest::Digest;
use crate::rules::{ConfigName, Policy, Pool, RuleSet};
use crate::snapshot::Snapshot;

/// By default, nothing is excused.
#[derive(Default)]
pub struct Excused {
    pools: HashSet<ConfigName>,
    /// By owner and fingerprint.
    policies: HashSet<(Option<ConfigName>, Digest)>,
}

impl Excused {
    pub(super) fn new(active: &Snapshot, rules: &RuleSet) -> Self {
        let mut excused = Self::default();
        let mut is_any_waiting = false;
        for old in active.pools.iter() {
            if (rules.pools.get(&old.name)).is_some_and(|new| needs_the_same(&old.config, new)) {
                excused.pools.insert(old.name.clone());
                is_any_waiting |= old.waiting_for.is_some();
            }
        }
        if is_any_waiting {
            excused.leave_out_new_grants(active, rules);
        }
        if active.lacks_programs {
            let chains = active.tenants.iter().flat_map(|tenant| &tenant.chain);
            for policy in active.platform.iter().chain(chains) {
                if policy.program.is_none() {
                    let key = (policy.owner.clone(), policy.config.fingerprint);
                    excused.policies.insert(key);
                }
            }
        }
        excused
    }

    /// Whether this pool may lack its key, its roots or its backends' addresses.
    pub fn pool(&self, name: &str) -> bool {
        self.pools.contains(name)
    }

    /// Whether this policy is in service without having loaded, and so need not load now.
    pub fn policy(&self, owner: Option<&ConfigName>, policy: &Policy) -> bool {
        !self.policies.is_empty() && (self.policies).contains(&(owner.cloned(), policy.fingerprint))
    }

    /// A tenant that is given a pool which cannot serve needs that pool anew.
    fn leave_out_new_grants(&mut self, active: &Snapshot, rules: &RuleSet) {
        for (name, tenant) in &rules.tenants {
            let old = active.tenants.named(name);
            if old.is_some_and(|old| old.config == *tenant) {
                continue;
            }
            for pool in tenant.granted_pools() {
                if let Some(pool) = active.pools.named(pool)
                    && pool.waiting_for.is_some()
                    && old.is_none_or(|old| old.grants.binary_search(&pool.slot).is_err())
                {
                    self.pools.remove(&pool.name);
                }
            }
        }
    }
}

fn needs_the_same(old: &Pool, new: &Pool) -> bool {
    let is_known = |endpoint| old.backends.iter().any(|it| it.endpoint() == endpoint);
    old.edns == new.edns
        && old.transport == new.transport
        && old.tls.ca == new.tls.ca
        && old.egress() == new.egress()
        && new.backends.iter().all(|it| is_known(it.endpoint()))
}

//! Gates: access that was withdrawn, but that the rule set in service still grants.

use std::collections::{BTreeMap, BTreeSet};

use hashbrown::HashMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::digest::Digest;
use crate::ids::TenantSlot;
use crate::rules::{Access, ConfigName, Names, RuleSet, Tenant, Withdrawal};
use crate::snapshot::{Gated, Snapshot};

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Gate {
    #[serde(flatten)]
    pub withdrawal: Withdrawal,
    /// The version of the apply that failed. A gate set by hand has none.
    pub version: Option<u64>,
    /// Only changes to single tenants left it, and no whole rule set did.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub of_tenant_change: bool,
}

/// The changes that left a gate.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Failure {
    version: u64,
    of_tenant_change: bool,
}

/// What must be written even when the disk is full.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GateTable {
    withdrawn: BTreeMap<Withdrawal, Failure>,
    by_hand: BTreeSet<Withdrawal>,
    /// How the `rules` file was when it was last tried, so that a restart does not undo a later
    /// push.
    last_try: Option<Tried>,
}

/// A try of the rule file.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Tried {
    #[serde(flatten)]
    pub hash: Fingerprint,
    /// Set while the file is still owed, except for these names, which were changed after it. A
    /// release that does not know this key takes the file as done with, and so undoes nothing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owed_except: Option<Names>,
}

impl Tried {
    pub fn done(hash: Fingerprint) -> Self {
        Self {
            hash,
            owed_except: None,
        }
    }
}

/// Tells whether a rule file, or a file that it names, has changed.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Fingerprint {
    pub text: Digest,
    /// Of the modules and lists that the text names.
    pub files: Digest,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum Line {
    Tried(Tried),
    Gate(Gate),
}

impl Withdrawal {
    /// Giving a tenant an id does not shake a gate off; only another id makes it another tenant.
    fn concerns(&self, tenant: &Tenant) -> bool {
        self.id.is_none() || self.id == tenant.id || tenant.id.is_none()
    }
}

impl GateTable {
    pub fn add(&mut self, gate: Gate) {
        if let Some(version) = gate.version {
            let new = Failure {
                version,
                of_tenant_change: gate.of_tenant_change,
            };
            let known = self.withdrawn.entry(gate.withdrawal).or_insert(new);
            known.version = known.version.max(version);
            known.of_tenant_change &= new.of_tenant_change;
        } else {
            self.by_hand.insert(gate.withdrawal);
        }
    }

    pub fn last_try(&self) -> Option<&Tried> {
        self.last_try.as_ref()
    }

    pub(super) fn set_last_try(&mut self, tried: Option<Tried>) {
        self.last_try = tried;
    }

    pub fn gates(&self) -> impl Iterator<Item = Gate> {
        let withdrawn = self
            .withdrawn
            .iter()
            .map(|(withdrawal, failure)| (withdrawal, Some(*failure)));
        let all = withdrawn.chain(self.by_hand.iter().map(|withdrawal| (withdrawal, None)));
        all.map(|(withdrawal, failure)| Gate {
            withdrawal: withdrawal.clone(),
            version: failure.map(|it| it.version),
            of_tenant_change: failure.is_some_and(|it| it.of_tenant_change),
        })
    }

    /// A rule set below this version is from before some withdrawal.
    pub fn highest_version(&self) -> u64 {
        self.withdrawn
            .values()
            .map(|it| it.version)
            .max()
            .unwrap_or(0)
    }

    /// The highest version among the withdrawals that `rules` carries out.
    pub fn highest_carried_out(&self, rules: &RuleSet) -> u64 {
        let carried_out = self
            .withdrawn
            .iter()
            .filter(|(withdrawal, _)| !is_still_granted(withdrawal, rules));
        carried_out.map(|(_, it)| it.version).max().unwrap_or(0)
    }

    /// The withdrawals of failed applies that `rules` does not carry out.
    pub fn granted_by(&self, rules: &RuleSet) -> impl Iterator<Item = &Withdrawal> {
        (self.withdrawn.keys()).filter(|withdrawal| is_still_granted(withdrawal, rules))
    }

    /// Lifts the gates that `rules` carries out, and those below the last version that an apply
    /// stated. Both come from the retained file, so a crash cannot part a rule set from the lifting
    /// of its gates.
    pub fn lift(&mut self, rules: &RuleSet, last_explicit: u64) {
        self.withdrawn.retain(|withdrawal, failure| {
            last_explicit <= failure.version && is_still_granted(withdrawal, rules)
        });
    }

    /// One gate for each tenant that has any, which stops all of it.
    pub fn by_whole_tenants(&self) -> Self {
        let mut coarse = Self {
            last_try: self.last_try.clone(),
            ..Self::default()
        };
        for mut gate in self.gates() {
            gate.withdrawal.access = Access::Tenant;
            coarse.add(gate);
        }
        coarse
    }

    pub fn reset_versions(&mut self, version: u64) {
        for known in self.withdrawn.values_mut() {
            known.version = version;
        }
    }

    /// Lifts the gates that failed changes to this tenant left. One that was set by hand stays, and
    /// so does one of a whole rule set, which someone else may have sent.
    pub fn ungate_failed(&mut self, tenant: &str) {
        self.withdrawn.retain(|withdrawal, failure| {
            &*withdrawal.tenant != tenant || !failure.of_tenant_change
        });
    }

    pub fn ungate(&mut self, tenant: &str) {
        self.withdrawn
            .retain(|withdrawal, _| &*withdrawal.tenant != tenant);
        self.by_hand
            .retain(|withdrawal| &*withdrawal.tenant != tenant);
    }

    pub fn gate_by_hand(&mut self, tenant: ConfigName, id: Option<ConfigName>) {
        self.by_hand.insert(Withdrawal {
            tenant,
            id,
            access: Access::Tenant,
        });
    }

    /// The gates of each of a snapshot's tenants, by slot.
    pub fn for_snapshot(&self, snapshot: &Snapshot) -> HashMap<TenantSlot, Gated> {
        let mut all: HashMap<TenantSlot, Gated> = HashMap::new();
        for gate in self.gates() {
            let Some(tenant) = snapshot.tenants.named(&gate.withdrawal.tenant) else {
                continue;
            };
            if !gate.withdrawal.concerns(&tenant.config) {
                continue;
            }
            let gated = all.entry(tenant.slot).or_default();
            match gate.version {
                Some(_) => gated.withdrawn.push(gate.withdrawal.access),
                None => gated.by_hand = true,
            }
        }
        for gated in all.values_mut() {
            gated.withdrawn.sort_unstable();
        }
        all
    }

    /// One JSON value on each line, so that the whole ones can be read out of a damaged file.
    pub fn to_lines(&self) -> Vec<u8> {
        let mut text = Vec::new();
        let tried = self.last_try.clone().map(Line::Tried);
        for line in tried.into_iter().chain(self.gates().map(Line::Gate)) {
            serde_json::to_writer(&mut text, &line).expect("a gate is plain JSON");
            text.push(b'\n');
        }
        text
    }

    /// Gives what it could read, and whether that was all.
    pub fn from_lines(text: &[u8]) -> (Self, bool) {
        let mut gates = Self::default();
        let mut is_whole = true;
        for line in text
            .trim_ascii()
            .split(|byte| *byte == b'\n')
            .filter(|line| !line.is_empty())
        {
            match serde_json::from_slice(line) {
                Ok(Line::Tried(tried)) => gates.last_try = Some(tried),
                Ok(Line::Gate(gate)) => gates.add(gate),
                Err(_) => is_whole = false,
            }
        }
        (gates, is_whole)
    }
}

fn is_still_granted(withdrawal: &Withdrawal, rules: &RuleSet) -> bool {
    rules
        .tenants
        .get(&withdrawal.tenant)
        .is_some_and(|it| withdrawal.concerns(it) && withdrawal.access.is_held_by(it))
}

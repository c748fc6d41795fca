//! Gates: access that was withdrawn, but that the rule set in service still grants.

use std::collections::{BTreeMap, BTreeSet};

use hashbrown::HashMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::digest::Digest;
use crate::ids::TenantSlot;
use crate::rules::{Access, ConfigName, RuleSet, Tenant, Withdrawal};
use crate::snapshot::{Gated, Snapshot};

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Gate {
    #[serde(flatten)]
    pub withdrawal: Withdrawal,
    /// The version of the apply that failed. A gate set by hand has none.
    pub version: Option<u64>,
}

/// What must be written even when the disk is full.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GateTable {
    withdrawn: BTreeMap<Withdrawal, u64>,
    by_hand: BTreeSet<Withdrawal>,
    /// The fingerprint of the `rules` file when it was last tried, so that a restart does not undo a later push.
    pub tried: Option<Fingerprint>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Fingerprint {
    pub text: Digest,
    /// Of the modules and lists that the text names.
    pub files: Digest,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum Line {
    Tried(Fingerprint),
    Gate(Gate),
}

impl Withdrawal {
    /// Giving a tenant an id does not shake a gate off; only another id makes it another tenant.
    fn concerns(&self, tenant: &Tenant) -> bool {
        self.id.is_none() || self.id == tenant.id || tenant.id.is_none()
    }
}

impl GateTable {
    pub fn add(
        &mut self,
        Gate {
            withdrawal,
            version,
        }: Gate,
    ) {
        match version {
            Some(version) => {
                _ = self
                    .withdrawn
                    .entry(withdrawal)
                    .and_modify(|known| *known = version.max(*known))
                    .or_insert(version)
            }
            None => _ = self.by_hand.insert(withdrawal),
        }
    }

    pub fn gates(&self) -> impl Iterator<Item = Gate> {
        let withdrawn = self
            .withdrawn
            .iter()
            .map(|(withdrawal, version)| (withdrawal, Some(*version)));
        let all = withdrawn.chain(self.by_hand.iter().map(|withdrawal| (withdrawal, None)));
        all.map(|(withdrawal, version)| Gate {
            withdrawal: withdrawal.clone(),
            version,
        })
    }

    /// A rule set below this version is from before some withdrawal.
    pub fn highest_version(&self) -> u64 {
        self.withdrawn.values().copied().max().unwrap_or(0)
    }

    /// The highest version among the withdrawals that `rules` carries out.
    pub fn highest_carried_out(&self, rules: &RuleSet) -> u64 {
        let carried_out = self
            .withdrawn
            .iter()
            .filter(|(withdrawal, _)| !is_still_granted(withdrawal, rules));
        carried_out.map(|(_, version)| *version).max().unwrap_or(0)
    }

    /// Lifts the gates that `rules` carries out, and those below `granted`, the last version that was stated outright.
    /// Both come from the retained file, so a crash cannot part a rule set from the lifting of its gates.
    pub fn lift(&mut self, rules: &RuleSet, granted: u64) {
        self.withdrawn.retain(|withdrawal, version| {
            granted <= *version && is_still_granted(withdrawal, rules)
        });
    }

    /// One gate for each tenant that has any, which stops all of it.
    pub fn by_whole_tenants(&self) -> Self {
        let mut coarse = Self {
            tried: self.tried,
            ..Self::default()
        };
        self.gates().for_each(|gate| {
            coarse.add(Gate {
                withdrawal: Withdrawal {
                    access: Access::Tenant,
                    ..gate.withdrawal
                },
                ..gate
            })
        });
        coarse
    }

    pub fn reset_versions(&mut self, version: u64) {
        self.withdrawn
            .values_mut()
            .for_each(|known| *known = version);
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
        for Gate {
            withdrawal,
            version,
        } in self.gates()
        {
            let Some(tenant) = snapshot
                .tenants
                .named(&withdrawal.tenant)
                .filter(|it| withdrawal.concerns(&it.config))
            else {
                continue;
            };
            let gated = all.entry(tenant.slot).or_default();
            gated.by_hand |= version.is_none();
            gated.withdrawn.extend(version.map(|_| withdrawal.access));
        }
        all.values_mut()
            .for_each(|gated| gated.withdrawn.sort_unstable());
        all
    }

    /// One JSON value on each line, so that the whole ones can be read out of a damaged file.
    pub fn to_lines(&self) -> Vec<u8> {
        let mut text = Vec::new();
        for line in self
            .tried
            .map(Line::Tried)
            .into_iter()
            .chain(self.gates().map(Line::Gate))
        {
            serde_json::to_writer(&mut text, &line).expect("a gate is plain JSON");
            text.push(b'\n');
        }
        text
    }

    /// Gives what it could read, and whether that was all.
    pub fn from_lines(text: &[u8]) -> (Self, bool) {
        let (mut ledger, mut is_whole) = (Self::default(), true);
        for line in text
            .trim_ascii()
            .split(|byte| *byte == b'\n')
            .filter(|line| !line.is_empty())
        {
            match serde_json::from_slice(line) {
                Ok(Line::Tried(fingerprint)) => ledger.tried = Some(fingerprint),
                Ok(Line::Gate(gate)) => ledger.add(gate),
                Err(_) => is_whole = false,
            }
        }
        (ledger, is_whole)
    }
}

fn is_still_granted(withdrawal: &Withdrawal, rules: &RuleSet) -> bool {
    rules
        .tenants
        .get(&withdrawal.tenant)
        .is_some_and(|it| withdrawal.concerns(it) && withdrawal.access.is_held_by(it))
}

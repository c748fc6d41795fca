//! What a process can serve, so that a takeover never makes things worse.

use std::collections::BTreeMap;
use std::io::ErrorKind;

use namegate_core::digest::Digest;
use namegate_core::snapshot::Snapshot;
use serde::{Deserialize, Serialize};

use crate::egress;
use crate::error::FixableError;
use crate::tls::Certificates;

const MAX_NAMED: usize = 5;

/// Its default stands for a release that does not say: it is taken to lack nothing.
#[derive(Default, Deserialize, Serialize)]
pub struct Service {
    digest: Option<Digest>,
    /// What it cannot serve, and why. Another release compares the keys, so they never change.
    lacks: BTreeMap<String, String>,
}

impl Service {
    pub fn new(snapshot: &Snapshot, certificates: Option<&Certificates>) -> Self {
        let mut lacks = BTreeMap::new();
        for policy in snapshot.unloaded_policies() {
            let name = &policy.config.name;
            let key = match &policy.owner {
                Some(tenant) => format!("policy {name} of tenant {tenant}"),
                None => format!("policy {name}"),
            };
            lacks.insert(key, "did not load".into());
        }
        for pool in snapshot.pools.iter() {
            let why = match (&pool.waiting_for, egress::check(&pool.config.egress())) {
                (Some(missing), _) => format!("is waiting for {missing}"),
                // An interface or address that is missing is missing for both processes.
                (_, Err(error)) if error.kind() == ErrorKind::PermissionDenied => {
                    format!("cannot send: {error}")
                }
                _ => continue,
            };
            lacks.insert(format!("pool {}", pool.name), why);
        }
        for (file, why) in certificates.into_iter().flat_map(Certificates::out_of_date) {
            let file = std::path::absolute(file).unwrap_or_else(|_| file.into());
            lacks.insert(format!("certificate {}", file.display()), why);
        }
        Self {
            digest: snapshot.digest,
            lacks,
        }
    }

    /// Fails unless this serves all that `old` does.
    pub(super) fn check_covers(&self, old: &Self) -> Result<(), FixableError> {
        if old.digest.is_some() && old.digest != self.digest {
            return Err(FixableError::new(
                "the state directory does not hold the rules that the running proxy serves, so that one goes on",
                "apply a change to the running proxy, so that it saves its rules again",
            ));
        }
        let lost = self
            .lacks
            .iter()
            .filter(|(key, _)| !old.lacks.contains_key(*key));
        let named: Vec<_> = lost
            .take(MAX_NAMED)
            .map(|(key, why)| format!("{key} {why}"))
            .collect();
        if named.is_empty() {
            return Ok(());
        }
        Err(FixableError::new(
            format!(
                "this process cannot serve all that the running proxy does, so that one goes on: {}",
                named.join("; ")
            ),
            "mend that, or take it out of the running proxy's rules, and try again",
        ))
    }
}

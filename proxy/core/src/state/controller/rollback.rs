//! Going back to an earlier rule set, without giving back by accident what was withdrawn since.

use std::collections::BTreeSet;
use std::sync::Arc;

use hashbrown::HashMap;

use super::Controller;
use super::apply::dropped_ids;
use crate::diagnostic::Diagnostic;
use crate::digest::Digest;
use crate::rules::{self, MAX_VERSION, ParsedRules, Withdrawal};
use crate::state::runtime::Runtime;
use crate::state::store::{Disk, Kept};

const MAX_LISTED: usize = 200;

/// A kept rule set, ready to apply.
pub struct Rollback {
    pub parsed: ParsedRules,
    /// Those of its files that are no longer in use.
    pub files: HashMap<Digest, Arc<[u8]>>,
}

impl<D: Disk, R: Runtime> Controller<D, R> {
    /// Reads the set that has `digest`, and changes nothing. Unless `regrant` is set, it fails if
    /// that set gives back any access.
    pub fn rollback(
        &self,
        file: &str,
        digest: Digest,
        regrant: bool,
    ) -> Result<Rollback, Vec<Diagnostic>> {
        let refuse = |cause: String, fix: &str| Diagnostic::new(file, 0, cause, fix);
        let is_active = self.snapshot.digest == Some(digest);
        let kept = if is_active {
            Kept {
                rules: (*self.snapshot.rules).clone(),
                files: HashMap::new(),
                withdrawn: BTreeSet::new(),
            }
        } else {
            self.store.load_kept(digest).map_err(|why| {
                let fix = "choose a digest that `namegate history` shows as kept";
                vec![refuse(format!("that rule set {why}"), fix)]
            })?
        };

        let lifted: Vec<Withdrawal> = self.gates.granted_by(&kept.rules).cloned().collect();
        let given_back = rules::given_back(&kept.rules, &self.snapshot.rules, &kept.withdrawn);
        let mut causes: Vec<String> = given_back.iter().map(Withdrawal::giving_back).collect();
        for Withdrawal { tenant, access, .. } in &lifted {
            causes.push(format!(
                "it would lift the gate of tenant {tenant:?} on {access}"
            ));
        }
        if !regrant && !causes.is_empty() {
            if causes.len() > MAX_LISTED {
                let more = causes.split_off(MAX_LISTED).len();
                causes.push(format!("it would give back {more} more"));
            }
            let fix = "add --regrant if that is meant; otherwise edit the rules, and apply them";
            return Err(causes.into_iter().map(|it| refuse(it, fix)).collect());
        }

        // A stated version lifts the gates below it.
        let version = self.versions.above_all(&self.gates);
        if version > MAX_VERSION {
            let fix = "lower it with `apply --reset-version`";
            return Err(vec![refuse("there is no higher version".into(), fix)]);
        }
        let parsed = ParsedRules {
            file: file.into(),
            version: (!is_active || !lifted.is_empty()).then_some(version),
            rules: kept.rules,
            ..ParsedRules::default()
        };
        // As an apply this would fail, and so gate those tenants.
        let active = &self.snapshot.rules;
        let errors = dropped_ids(
            &parsed,
            &rules::withdrawals(active, &parsed.rules, &parsed.unparsed),
        );
        if !errors.is_empty() {
            return Err(errors);
        }
        Ok(Rollback {
            parsed,
            files: kept.files,
        })
    }
}

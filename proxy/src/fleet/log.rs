//! A fleet's history, and the rule sets that a rollback can go to. The head leads to it, so it is
//! signed, and changes in the same step as the rules.

use namegate_core::digest::Digest;
use namegate_core::rules::{Access, Withdrawal};
use namegate_core::state::HistoryEntry;
use serde::{Deserialize, Serialize};

use super::head::Release;
use crate::api::History;

const MAX_ENTRIES: usize = 500;
const MAX_LINES_OF_DIFF: usize = 100;

/// Both lists have the oldest first.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Log {
    changes: Vec<HistoryEntry>,
    kept: Vec<Kept>,
}

#[derive(Clone, Deserialize, Serialize)]
struct Kept {
    release: Release,
    /// The tenants and pools that the next set withdrew.
    withdrawn: Vec<Withdrawal>,
}

impl Log {
    pub fn record(&mut self, mut entry: HistoryEntry) {
        entry.more_changes += entry.changes.len().saturating_sub(MAX_LINES_OF_DIFF);
        entry.changes.truncate(MAX_LINES_OF_DIFF);
        self.changes.push(entry);
        keep_last(&mut self.changes, MAX_ENTRIES);
    }

    /// `release` was replaced by a set that makes these `withdrawals`.
    pub fn keep(&mut self, release: Release, withdrawals: &[Withdrawal], most: usize) {
        let withdrawn = (withdrawals.iter())
            .filter(|it| matches!(it.access, Access::Tenant | Access::Pool(_)))
            .cloned()
            .collect();
        self.kept.push(Kept { release, withdrawn });
        keep_last(&mut self.kept, most);
    }

    /// For when it is not known what a change withdraws, and so what a rollback would give back.
    pub fn drop_kept(&mut self) {
        self.kept.clear();
    }

    pub fn kept(&self) -> impl DoubleEndedIterator<Item = &Release> {
        self.kept.iter().map(|it| &it.release)
    }

    /// A kept release, and the tenants and pools that were withdrawn since it served.
    pub fn find(&self, digest: Digest) -> Option<(Release, Vec<Withdrawal>)> {
        let place = (self.kept.iter()).rposition(|it| it.release.digest == digest)?;
        let since = self.kept[place..].iter().flat_map(|it| &it.withdrawn);
        Some((self.kept[place].release, since.cloned().collect()))
    }

    pub fn history(&self, tenant: Option<&str>, limit: usize) -> History {
        let subject = tenant.map(|name| format!("tenant {name}"));
        let is_wanted = |entry: &&HistoryEntry| match &subject {
            Some(subject) => entry.changes.iter().any(|it| it.subject == *subject),
            None => true,
        };
        let changes = self.changes.iter().rev().filter(is_wanted);
        History {
            changes: changes.take(limit).cloned().collect(),
            kept: self.kept().rev().map(|it| it.digest).collect(),
        }
    }
}

fn keep_last<T>(items: &mut Vec<T>, count: usize) {
    items.drain(..items.len().saturating_sub(count));
}

#[cfg(test)]
mod tests {
    use super::super::head::tests::release;
    use super::*;

    #[test]
    fn a_kept_set_knows_all_that_was_withdrawn_after_it_and_the_oldest_goes_first() {
        let mut log = Log::default();
        for name in ["a", "b", "c"] {
            let withdrawal = Withdrawal {
                tenant: name.into(),
                id: None,
                access: Access::Tenant,
            };
            log.keep(release(1, name), &[withdrawal], 2);
        }
        let withdrawn = |content: &[u8]| Some(log.find(Digest::of(content))?.1.len());
        assert_eq!(
            [b"a", b"b", b"c"].map(|it| withdrawn(it)),
            [None, Some(2), Some(1)]
        );
    }
}

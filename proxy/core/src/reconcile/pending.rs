//! The jobs that failed for a reason that may pass.
//!
//! A later change replaces them only as far as it is about the same things. A whole set replaces
//! all of them. A change to some tenants takes just those tenants out of them, and the rest of each
//! job is still owed.

use std::collections::VecDeque;

use super::job::{Job, Whole, Work};
use crate::rules::Names;
use crate::state::Fingerprint;

const MAX_PARTS: usize = 256;

/// At most one is a whole set. That one was offered before the others, and no two of the others
/// share a name. So they may succeed in any order, as far as their locks allow.
#[derive(Default)]
pub(super) struct PendingJobs {
    /// In the order of their next tries.
    jobs: VecDeque<Job>,
    /// How many at the front have yet to be tried in this round.
    due: usize,
}

impl PendingJobs {
    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Job> {
        self.jobs.iter()
    }

    /// Whether a change to `names` could be added, once it has replaced what it replaces.
    pub fn has_room_for(&self, names: &Names) -> bool {
        let is_replaced = |job: &Job| {
            job.names().is_some_and(|own| {
                own.tenants.is_subset(&names.tenants) && own.pools.is_subset(&names.pools)
            })
        };
        let parts = self.jobs.len() - usize::from(self.whole().is_some());
        parts < MAX_PARTS || self.jobs.iter().any(is_replaced)
    }

    pub fn whole(&self) -> Option<&Whole> {
        self.jobs.iter().find_map(|job| match &job.work {
            Work::Whole(whole) => Some(whole),
            Work::Part(_) => None,
        })
    }

    /// The hash of the rule file, if a try of it is waiting.
    pub fn file_hash(&self) -> Option<Fingerprint> {
        self.jobs.iter().find_map(|job| job.file_hash)
    }

    pub fn add(&mut self, mut job: Job) {
        job.options.is_retry = true;
        self.jobs.push_back(job);
    }

    /// Makes every job due.
    pub fn start_round(&mut self) {
        self.due = self.jobs.len();
    }

    pub fn is_any_due(&self) -> bool {
        self.due > 0
    }

    /// Takes a job out to retry it.
    pub fn take_due(&mut self) -> Option<Job> {
        self.due = self.due.checked_sub(1)?;
        self.jobs.pop_front()
    }

    pub fn cancel_all(&mut self) {
        self.keep(|_| false);
    }

    pub fn cancel_whole(&mut self) {
        self.keep(|job| matches!(job.work, Work::Part(_)));
    }

    pub fn cancel_rule_file(&mut self) {
        self.keep(|job| job.file_hash.is_none());
    }

    /// The rule file has other text now. Its earlier text is still owed, but is no try of the file.
    pub fn detach_from_rule_file(&mut self) {
        for job in &mut self.jobs {
            job.file_hash = None;
        }
    }

    /// A later change to `names` was judged, so earlier changes to them alone are no longer wanted.
    pub fn cancel_parts(&mut self, names: &Names) {
        self.keep(|job| match &mut job.work {
            Work::Whole(_) => true,
            Work::Part(patch) => {
                patch.leave_out(names);
                !patch.is_empty()
            }
        });
    }

    /// A later change to `names` has succeeded, so the whole set must not undo it.
    pub fn overtake(&mut self, names: &Names) {
        for job in &mut self.jobs {
            if let Work::Whole(whole) = &mut job.work {
                whole.overtaken.add(names);
            }
        }
    }

    fn keep(&mut self, is_wanted: impl FnMut(&mut Job) -> bool) {
        self.jobs.retain_mut(is_wanted);
        self.due = self.due.min(self.jobs.len());
    }
}

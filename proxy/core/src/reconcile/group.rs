//! Commits waiting changes to different tenants together, so that they share one write.
//!
//! A group succeeds as a whole or leaves no trace. After a failure each of its changes is tried
//! alone, so none ever gets another's errors or gates.

use super::environment::Environment;
use super::job::{Job, Work};
use super::request::{Change, Request};
use super::source::Contents;
use super::{Reconciler, record};
use crate::rules::{self, Names, ParsedRules, Patch};
use crate::state::{ApplyOutcome, Diff, Disk, Options, Report, Runtime};

#[derive(Default)]
pub(super) struct Group {
    members: Vec<Member>,
    patch: Patch,
    names: Names,
    contents: Contents,
}

struct Member {
    job: Job,
    names: Names,
    diff: Diff,
    warnings: Vec<String>,
}

impl Group {
    pub fn len(&self) -> usize {
        self.members.len()
    }
}

impl Member {
    /// Its own part of the group's report.
    fn report(&self, whole: &Report) -> Report {
        let mut report = Report {
            outcome: if self.diff.is_empty() {
                ApplyOutcome::Unchanged
            } else {
                ApplyOutcome::Applied
            },
            warnings: [&self.warnings[..], &whole.warnings].concat(),
            ..whole.clone()
        };
        self.diff.clone().add_to(&mut report);
        report
    }
}

impl<D: Disk, R: Runtime, E: Environment> Reconciler<D, R, E> {
    /// As many from the start of `waiting` as may go together.
    pub(super) fn group(&self, waiting: &[&Request]) -> Group {
        let mut group = Group::default();
        for request in waiting {
            let Some((member, patch)) = self.member(request) else {
                break;
            };
            if !member.names.tenants.is_disjoint(&group.names.tenants) {
                break;
            }
            group.patch.merge(&patch);
            group.names.add(&member.names);
            group.contents.extend(member.job.contents.clone());
            group.members.push(member);
        }
        group
    }

    /// Gives nothing unless the request is sound, and is so whatever happens to other tenants.
    fn member(&self, request: &Request) -> Option<(Member, Patch)> {
        let active = self.controller.snapshot();
        let Request {
            change,
            options,
            precondition,
            ..
        } = request;
        let may_join = matches!(change, Change::Tenant { .. } | Change::Patch(_))
            && !options.dry_run
            && options.if_version.is_none_or(|it| it == active.version)
            && !precondition.names_whole_set(active)
            && precondition.check(active, change.tenant()).is_ok();
        if !may_join {
            return None;
        }
        let mut job = self.job_for(request).ok()?;
        job.collect_uploads(&self.environment);
        let Work::Part(patch) = &job.work else {
            return None;
        };
        let patch = patch.clone();
        let names = patch.names();
        if patch.has_mistakes() || !names.pools.is_empty() {
            return None;
        }
        let before = Patch::copied_from(&active.rules, &names).written();
        let after = ParsedRules {
            rules: patch.written(),
            ..ParsedRules::default()
        };
        let withdrawals = rules::withdrawals(&before, &after.rules, &after.unparsed);
        let diff = Diff::new(&before, &after, &withdrawals);
        if diff.exceeds(job.options) {
            return None;
        }
        let member = Member {
            job,
            names,
            diff,
            warnings: patch.warnings().into(),
        };
        Some((member, patch))
    }

    /// Gives each member's report, or nothing if the group failed.
    pub(super) fn commit_group(&mut self, group: Group) -> Option<Vec<Report>> {
        let active = self.controller.snapshot();
        let version = active.version;
        let parsed = group.patch.applied_to(&active.rules);
        let options = Options {
            keep_version: true,
            is_trial: true,
            ..Options::default()
        };
        let time = self.environment.timestamp();
        let describe = |whole: &Report| {
            let entries = group.members.iter().filter_map(|member| {
                let Job { name, author, .. } = &member.job;
                record::entry(&time, name, author, &member.report(whole), options, version)
            });
            entries.collect()
        };
        let whole = self.carry_out(
            parsed,
            Some(&group.names),
            &group.contents,
            options,
            &describe,
        );
        if !whole.outcome.is_success() {
            self.write_history(Vec::new());
            return None;
        }
        self.write_history(describe(&whole));
        self.pending.cancel_parts(&group.names);
        self.free_unused(None);

        let mut reports = Vec::new();
        for member in &group.members {
            let mut report = member.report(&whole);
            self.warn_of_gates(&member.names, &mut report);
            self.announce(&member.job.name, &member.job.author, options, &report);
            reports.push(report);
        }
        Some(reports)
    }
}

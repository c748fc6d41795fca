//! Decides on the next head: for a rule file, for a rollback, or for the end of a canary.

use std::time::SystemTime;

use namegate_core::diagnostic::{Diagnostic, printable};
use namegate_core::digest::Digest;
use namegate_core::reconcile::{Contents, MAX_FILE_BYTES};
use namegate_core::rules::{self, ParsedRules, RuleSet, Unparsed, Withdrawal};
use namegate_core::state::{ApplyOutcome, HistoryEntry};

use super::super::chunks::{Blob, Chunks};
use super::super::head::{Canary, FORMAT, Head, Release};
use super::super::log::Log;
use super::super::versions::Offer;
use super::store::Placed;
use super::survey::Base;
use super::{Change, MAX_LISTED_CHANGES, Options, Package, Published, Publisher};
use crate::clock;

const MAX_LISTED_ERRORS: usize = 200;

/// A head that is ready to be signed, and the chunks that it brings.
pub(super) struct Draft {
    pub head: Head,
    pub log: Log,
    pub chunks: Chunks,
    /// What the history is told of the change.
    pub entry: HistoryEntry,
}

impl Publisher {
    /// Fills in `report`. Gives nothing if the change is refused. `first_seen` keeps the stable
    /// rules of the first try for those that follow a lost race.
    pub(super) async fn draft(
        &self,
        base: &mut Base<'_>,
        change: &Change,
        first_seen: &mut Option<RuleSet>,
        options: &Options<'_>,
        report: &mut Published,
    ) -> anyhow::Result<Option<Draft>> {
        let stable = base.stable();
        let previous = match (&stable, change) {
            (None, _) => Some(RuleSet::default()),
            (Some(stable), Change::Rules(package)) if stable.digest == package.digest => {
                Some(package.parsed.rules.clone())
            }
            (Some(stable), _) => base.rules_of(stable).await?.map(|(_, rules)| rules),
        };
        let restored;
        let package = match change {
            Change::Rules(package) => Ok(&**package),
            Change::Rollback { digest, regrant } => {
                restored = restore(base, *digest, previous.as_ref(), *regrant).await?;
                restored.as_ref().map_err(Vec::clone)
            }
        };
        report.status.warnings.append(&mut base.survey.warnings);
        let draft = package.and_then(|package| {
            if let Some((first, current)) = first_seen.as_ref().zip(previous.as_ref()) {
                let errors = undone_withdrawals(&package.parsed, first, current);
                if !errors.is_empty() {
                    report.outcome = ApplyOutcome::Conflict;
                    return Err(errors);
                }
            }
            self.judge(base, package, previous.as_ref(), options, report)
        });
        if first_seen.is_none() {
            *first_seen = previous;
        }
        Ok(draft.map_err(|errors| report.errors = errors).ok())
    }

    /// `previous` is the stable rule set, unless the broker has lost it.
    fn judge(
        &self,
        base: &Base<'_>,
        package: &Package,
        previous: Option<&RuleSet>,
        options: &Options<'_>,
        report: &mut Published,
    ) -> Result<Draft, Vec<Diagnostic>> {
        let parsed = &package.parsed;
        let refuse = |cause: &str, fix: &str| vec![Diagnostic::new(&parsed.file, 0, cause, fix)];
        let stable = base.stable();
        let is_same = stable.is_some_and(|it| it.digest == package.digest);
        let plan = options.canary.as_ref().filter(|_| !is_same);
        let offer = Offer {
            digest: package.digest,
            version: parsed.version,
            if_version: options.if_version,
            is_canary: plan.is_some(),
        };
        let versions = (base.survey.heads.versions_for(&offer)).map_err(|(outcome, error)| {
            report.outcome = outcome;
            refuse(&error.cause, &error.fix)
        })?;

        let withdrawals = report.compare(previous, parsed, stable);
        let count = report.withdraws_from;
        if let Some(most) = options.max_withdrawals.filter(|most| count as u64 > *most) {
            let verb = previous.map_or("may withdraw", |_| "withdraws");
            return Err(refuse(
                &format!("it {verb} from {count} of the tenants, and the limit is {most}"),
                &format!("if that is meant, publish it with --max-withdrawals {count}"),
            ));
        }

        let release = package.release(versions.offered);
        let mut head = self.next_head(base, release, options);
        let mut log = base.log.clone();
        if let Some(plan) = plan {
            let fix = "publish it without --canary";
            let current = base.survey.heads.current();
            let Some(current) = current.filter(|_| previous.is_some()) else {
                return Err(refuse(
                    "the broker has no rules for canaries to go back to",
                    fix,
                ));
            };
            if !withdrawals.is_empty() {
                let cause = "it withdraws something, and a withdrawal goes to every node at once";
                return Err(refuse(
                    cause,
                    "publish the withdrawal first, without --canary",
                ));
            }
            let nodes = plan.choose(base.survey.roster.nodes(), current);
            if nodes.len() < plan.count {
                let (fit, count) = (nodes.len(), plan.count);
                return Err(refuse(
                    &format!("{fit} of the selected nodes are serving, and --canary needs {count}"),
                    "see `namegate fleet status`, and change --canary or --select",
                ));
            }
            head.canary = Some(Canary { nodes, release });
            head.stable = Release {
                version: versions.others,
                ..current.head.stable
            };
        } else if previous.is_none() {
            log.drop_kept();
        } else if let Some(stable) = stable.filter(|_| !is_same) {
            log.keep(stable, &withdrawals, options.kept_rule_sets);
        }

        report.outcome = match is_same {
            true => ApplyOutcome::Unchanged,
            false => ApplyOutcome::Applied,
        };
        let entry = HistoryEntry {
            time: clock::timestamp(),
            actor: head.actor.clone(),
            reason: head.reason.clone(),
            source: printable(&parsed.file),
            outcome: plan.map_or(report.outcome.to_string(), |_| "canary".into()),
            version: release.version,
            digest: Some(release.digest),
            changes: report.changes.clone(),
            more_changes: report.more_changes,
            withdraws_from: count,
            errors: Vec::new(),
        };
        if stable != Some(release) {
            log.record(entry.clone());
        }
        Ok(Draft::new(head, log, package.chunks.clone(), entry))
    }

    /// Sends the canary's rules to all nodes or, after a `failure`, the old ones under a higher
    /// version. Gives nothing if the canary's head is no longer the current one: what came after it
    /// may have withdrawn something.
    pub(super) async fn end_canary(
        &self,
        canary: &Placed,
        draft: &Draft,
        failure: Option<&str>,
        options: &Options<'_>,
    ) -> anyhow::Result<Option<Placed>> {
        let survey = self.survey().await?;
        let current = survey.heads.current().map(|it| it.id);
        if !survey.is_intact || current != Some(canary.head.id) {
            return Ok(None);
        }
        let mut base = self.base(survey).await?;
        let mut log = canary.log.clone();
        let old = canary.head.head.stable;
        let mut entry = HistoryEntry {
            time: clock::timestamp(),
            ..draft.entry.clone()
        };
        let (release, chunks) = match failure {
            None => {
                log.keep(old, &[], options.kept_rule_sets);
                entry.outcome = ApplyOutcome::Applied.to_string();
                (*canary.head.head.newest_release(), draft.chunks.clone())
            }
            Some(cause) => {
                let version = base.survey.heads.highest_version() + 1;
                entry.outcome = ApplyOutcome::Rejected.to_string();
                entry.version = version;
                entry.digest = Some(old.digest);
                entry.errors = vec![Diagnostic::new(&entry.source, 0, cause, "mend the rules")];
                (Release { version, ..old }, Chunks::default())
            }
        };
        log.record(entry.clone());
        let last = Draft::new(self.next_head(&base, release, options), log, chunks, entry);
        self.place(&mut base, &last, &options.key).await
    }

    fn next_head(&self, base: &Base<'_>, stable: Release, options: &Options<'_>) -> Head {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let roster = &base.survey.roster;
        let missing = match options.forget_missing {
            true => 0,
            false => base.survey.missing_nodes(),
        };
        Head {
            format: FORMAT,
            fleet: self.fleet.clone(),
            signed_at: base.survey.heads.next_time(now.as_millis() as u64),
            actor: options.author.actor.clone(),
            reason: options.author.reason.clone(),
            stable,
            canary: None,
            log: Blob::default(),
            nodes: roster.len() + missing,
            roster: (missing == 0).then_some(roster.id),
        }
    }
}

impl Draft {
    fn new(mut head: Head, log: Log, mut chunks: Chunks, entry: HistoryEntry) -> Self {
        head.log = chunks.add_json(&log);
        Self {
            head,
            log,
            chunks,
            entry,
        }
    }
}

impl Published {
    /// Takes in the diff. Without the `previous` rules, any of their tenants may lose something.
    fn compare(
        &mut self,
        previous: Option<&RuleSet>,
        next: &ParsedRules,
        stable: Option<Release>,
    ) -> Vec<Withdrawal> {
        let Some(previous) = previous else {
            self.withdraws_from = stable.map_or(0, |it| it.tenants);
            return Vec::new();
        };
        let withdrawals = rules::withdrawals(previous, &next.rules, &Unparsed::default());
        self.withdraws_from = withdrawals.chunk_by(|a, b| a.tenant == b.tenant).count();
        self.changes = rules::changes(previous, next, &withdrawals);
        self.more_changes = self.changes.len().saturating_sub(MAX_LISTED_CHANGES);
        self.changes.truncate(MAX_LISTED_CHANGES);
        withdrawals
    }
}

/// An error for each withdrawal between `first` and `current` that `next` would undo. Its author
/// cannot have known of those. A stated `version` decides the order by itself.
fn undone_withdrawals(next: &ParsedRules, first: &RuleSet, current: &RuleSet) -> Vec<Diagnostic> {
    if next.version.is_some() {
        return Vec::new();
    }
    let mut withdrawals = rules::withdrawals(first, current, &Unparsed::default());
    withdrawals.retain(|withdrawal| {
        let tenant = next.rules.tenants.get(&withdrawal.tenant);
        tenant.is_some_and(|it| it.id == withdrawal.id && withdrawal.access.is_held_by(it))
    });
    let error = |withdrawal: &Withdrawal| {
        let cause = format!(
            "{}, which another publish has just withdrawn",
            withdrawal.giving_back()
        );
        let fix = "see `namegate fleet history`, and redo the change on the current rules";
        Diagnostic::new(&next.file, 0, cause, fix)
    };
    let listed = withdrawals.iter().take(MAX_LISTED_ERRORS);
    listed.map(error).collect()
}

/// Reads a kept rule set back from the broker. The inner error is a refusal.
async fn restore(
    base: &mut Base<'_>,
    digest: Digest,
    active: Option<&RuleSet>,
    regrant: bool,
) -> anyhow::Result<Result<Package, Vec<Diagnostic>>> {
    let file = format!("rollback to {digest}");
    let refusal = |cause: &str, fix: &str| Diagnostic::new(&file, 0, cause, fix);
    let stable = base.stable().filter(|it| it.digest == digest);
    let found = stable
        .map(|it| (it, Vec::new()))
        .or_else(|| base.log.find(digest));
    let Some((release, withdrawn)) = found else {
        let fix = "choose a digest that `namegate fleet history` shows as kept";
        return Ok(Err(vec![refusal("that rule set is not kept", fix)]));
    };
    let lost = || {
        vec![refusal(
            "the broker has lost chunks that this needs",
            "publish a rule file",
        )]
    };
    let Some(((manifest, kept), active)) = base.rules_of(&release).await?.zip(active) else {
        return Ok(Err(lost()));
    };
    let given_back = rules::given_back(&kept, active, &withdrawn);
    if !regrant && !given_back.is_empty() {
        let fix = "add --regrant if that is meant; otherwise edit the rules, and publish them";
        let listed = given_back.iter().take(MAX_LISTED_ERRORS);
        return Ok(Err(listed
            .map(|it| refusal(&it.giving_back(), fix))
            .collect()));
    }
    let mut contents = Contents::new();
    for blob in manifest.files.into_values() {
        let read = base.fetcher.read(blob, MAX_FILE_BYTES).await;
        let Some(bytes) = base.unless_damaged(read, "module or list")? else {
            return Ok(Err(lost()));
        };
        contents.insert(Digest::of(&bytes), bytes.into());
    }
    let parsed = ParsedRules {
        file,
        rules: kept,
        ..ParsedRules::default()
    };
    Ok(Package::new(parsed, &contents))
}

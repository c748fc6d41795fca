//! What the `namegate fleet` commands do.
//!
//! A publish reads how things stand, decides on the next head, uploads the chunks that are new, and
//! moves the head by compare-and-swap. Only that last step changes what nodes serve, so a publisher
//! may end at any point.

mod draft;
mod package;
mod roster;
mod store;
mod survey;

use std::time::Duration;

use anyhow::bail;
use namegate_core::diagnostic::Diagnostic;
use namegate_core::digest::Digest;
use namegate_core::reconcile::Author;
use namegate_core::rules;
use namegate_core::state::ApplyOutcome;
use serde::Serialize;

use self::draft::Draft;
pub use self::package::Package;
use self::roster::Roster;
use self::store::Placed;
use super::ack::{Failure, Heard, NodeState, NodeStatus};
use super::broker::Broker;
use super::canary::{CanaryPlan, Trial, Verdict};
use super::head::Verified;
use super::keys::{SigningKey, Trust};
use crate::api::History;
use crate::clock;
use crate::error::FixableError;

/// How often a publisher starts again because another has moved the head.
const MAX_TRIES: usize = 20;
/// Without `--wait`: how long canaries have to take the rules, and to go back.
const ACKNOWLEDGE_LIMIT: Duration = Duration::from_secs(30);
const RETURN_LIMIT: Duration = Duration::from_secs(10);
const LOOK_EVERY: Duration = Duration::from_millis(10);
const MAX_LISTED_CHANGES: usize = 1000;

pub struct Publisher {
    pub broker: Broker,
    pub fleet: String,
    pub trust: Trust,
}

pub enum Change {
    Rules(Box<Package>),
    Rollback { digest: Digest, regrant: bool },
}

pub struct Options<'a> {
    pub key: SigningKey,
    pub author: Author,
    pub dry_run: bool,
    pub if_version: Option<u64>,
    pub max_withdrawals: Option<u64>,
    pub kept_rule_sets: usize,
    pub wait: Option<Duration>,
    /// The nodes that a lost roster still lacks count no longer.
    pub forget_missing: bool,
    pub canary: Option<CanaryPlan>,
    /// Is told, again and again, what is being waited for.
    pub progress: &'a dyn Fn(&str),
}

/// The JSON of `fleet status`. Its fields are a released interface, as are those of [`Published`].
#[derive(Default, Serialize)]
pub struct FleetStatus {
    pub fleet: String,
    /// What every node but the canaries is to serve.
    pub version: u64,
    pub digest: Option<Digest>,
    pub canary: Option<CanaryStatus>,
    pub nodes: Vec<NodeStatus>,
    pub warnings: Vec<String>,
}

#[derive(Serialize)]
pub struct CanaryStatus {
    pub version: u64,
    pub digest: Digest,
    pub nodes: Vec<String>,
}

#[derive(Serialize)]
pub struct Published {
    pub outcome: ApplyOutcome,
    pub dry_run: bool,
    /// How things stand afterwards. In a dry run, the version and digest that would be published.
    #[serde(flatten)]
    pub status: FleetStatus,
    pub errors: Vec<Diagnostic>,
    pub changes: Vec<rules::Change>,
    pub more_changes: usize,
    pub withdraws_from: usize,
    pub sent_bytes: u64,
    /// The head was moved, but a canary failed or the wait did.
    #[serde(skip)]
    pub is_incomplete: bool,
}

impl Publisher {
    pub async fn status(&self) -> anyhow::Result<FleetStatus> {
        let survey = self.survey().await?;
        let status = self.describe(survey.heads.current(), &survey.roster);
        let missing = survey.missing_nodes();
        let mut warnings = survey.warnings;
        warnings.extend((missing > 0).then(|| missing_nodes_warning(missing)));
        Ok(FleetStatus { warnings, ..status })
    }

    pub async fn history(&self, tenant: Option<&str>, limit: usize) -> anyhow::Result<History> {
        let survey = self.survey().await?;
        Ok(self.base(survey).await?.log.history(tenant, limit))
    }

    pub async fn publish(
        &self,
        change: &Change,
        options: &Options<'_>,
    ) -> anyhow::Result<Published> {
        let mut first_seen = None;
        for _ in 0..MAX_TRIES {
            let survey = self
                .survey_once_nodes_have_reported(options.progress)
                .await?;
            let missing = survey.missing_nodes();
            let mut base = self.base(survey).await?;
            let mut report = Published {
                outcome: ApplyOutcome::Rejected,
                dry_run: options.dry_run,
                status: self.describe(base.survey.heads.current(), &base.survey.roster),
                errors: Vec::new(),
                changes: Vec::new(),
                more_changes: 0,
                withdraws_from: 0,
                sent_bytes: 0,
                is_incomplete: false,
            };
            report.status.warnings = std::mem::take(&mut base.survey.warnings);
            if missing > 0 && !options.forget_missing {
                report.status.warnings.push(missing_nodes_warning(missing));
            }
            let draft = self.draft(&mut base, change, &mut first_seen, options, &mut report);
            let Some(draft) = draft.await? else {
                return Ok(report);
            };
            if options.dry_run {
                let release = draft.head.newest_release();
                report.status.version = release.version;
                report.status.digest = Some(release.digest);
                return Ok(report);
            }
            base.survey.roster.listen(&self.broker).await?;
            if let Some(placed) = self.place(&mut base, &draft, &options.key).await? {
                self.follow(placed, &draft, base.survey.roster, options, &mut report)
                    .await?;
                return Ok(report);
            }
            tokio::time::sleep(Duration::from_millis(fastrand::u64(10..200))).await;
        }
        bail!(FixableError::new(
            format!("other publishers moved the head {MAX_TRIES} times, and nothing was published"),
            "try again",
        ))
    }

    /// All that comes after the head has moved.
    async fn follow(
        &self,
        mut placed: Placed,
        draft: &Draft,
        mut roster: Roster,
        options: &Options<'_>,
        report: &mut Published,
    ) -> anyhow::Result<()> {
        let canaries = placed.head.head.canary.as_ref().map(|it| it.nodes.clone());
        if let Some((plan, canaries)) = options.canary.as_ref().zip(canaries) {
            let failure = watch_canaries(&mut roster, &canaries, &placed.head, plan, options).await;
            let ended = self.end_canary(&placed, draft, failure.as_deref(), options);
            let Some(next) = ended.await? else {
                let cause = "another publish has ended this canary";
                let fix = "see `namegate fleet history`, and publish again if need be";
                report.fail(Diagnostic::new(&draft.entry.source, 0, cause, fix));
                report.status = self.status().await?;
                return Ok(());
            };
            placed = next;
            if let Some(cause) = failure {
                let fix = "the canaries go back to the old rules; mend the new ones";
                report.fail(Diagnostic::new(&draft.entry.source, 0, cause, fix));
                if options.wait.is_none() {
                    let is_canary = |node: &str| canaries.iter().any(|it| it == node);
                    wait(&mut roster, &is_canary, &placed.head, RETURN_LIMIT, options).await;
                }
            }
        }
        if let Some(limit) = options.wait {
            wait(&mut roster, &|_| true, &placed.head, limit, options).await;
        }
        let mut warnings = std::mem::take(&mut report.status.warnings);
        if roster.nodes().any(|it| it.has_moved_past(&placed.head)) {
            warnings.push("a later publish has replaced these rules".into());
        }
        let status = self.describe(Some(&placed.head), &roster);
        if options.wait.is_some() {
            let is_done = status.nodes.iter().all(|it| it.state == NodeState::Serving);
            // A fleet from which nothing is heard is not known to serve anything.
            report.is_incomplete |= !is_done || status.nodes.is_empty();
            // Nor is a node that the broker has lost from its roster.
            report.is_incomplete |= draft.head.roster.is_none();
        }
        report.sent_bytes = self.broker.bytes_moved()[1];
        if let Err(why) = self.sweep(&placed).await {
            warnings.push(format!(
                "old chunks stay until the next publish: {}",
                why.cause
            ));
        }
        report.status = FleetStatus { warnings, ..status };
        Ok(())
    }

    fn describe(&self, head: Option<&Verified>, roster: &Roster) -> FleetStatus {
        let stable = head.map(|it| it.head.stable);
        let canary = head.and_then(|it| it.head.canary.clone());
        FleetStatus {
            fleet: self.fleet.clone(),
            version: stable.map_or(0, |it| it.version),
            digest: stable.map(|it| it.digest),
            canary: canary.map(|canary| CanaryStatus {
                version: canary.release.version,
                digest: canary.release.digest,
                nodes: canary.nodes,
            }),
            nodes: roster.nodes().map(|it| it.status(head)).collect(),
            warnings: Vec::new(),
        }
    }
}

impl Published {
    fn fail(&mut self, error: Diagnostic) {
        self.outcome = ApplyOutcome::Rejected;
        self.is_incomplete = true;
        self.errors.push(error);
    }
}

fn missing_nodes_warning(count: usize) -> String {
    format!(
        "the broker has lost its roster, and {count} of the nodes have not reported since. They may \
         serve older rules, so every wait fails. If they serve no more, publish with --forget-missing."
    )
}

/// Until every awaited node serves `head` or never will, or `limit` has passed.
async fn wait(
    roster: &mut Roster,
    is_awaited: &dyn Fn(&str) -> bool,
    head: &Verified,
    limit: Duration,
    options: &Options<'_>,
) {
    let give_up_at = clock::now() + limit;
    loop {
        roster.take_in_reports();
        let (mut all, mut serving, mut lost) = (0, 0, 0);
        for node in roster.nodes().filter(|it| is_awaited(it.node)) {
            all += 1;
            if node.state(Some(head)) == NodeState::Serving {
                serving += 1;
            } else if node.failure(head) == Some(Failure::Lasting) || node.has_moved_past(head) {
                lost += 1;
            }
        }
        let version = head.head.stable.version;
        (options.progress)(&format!(
            "version {version}: {serving} of {all} nodes serve it"
        ));
        if serving + lost == all || clock::now() >= give_up_at {
            return;
        }
        tokio::time::sleep(LOOK_EVERY).await;
    }
}

/// Gives why the canary has failed, or nothing if it has passed.
async fn watch_canaries(
    roster: &mut Roster,
    names: &[String],
    head: &Verified,
    plan: &CanaryPlan,
    options: &Options<'_>,
) -> Option<String> {
    let limit = options.wait.unwrap_or(ACKNOWLEDGE_LIMIT);
    let mut trial = Trial::new(plan.watch, clock::now() + limit);
    loop {
        roster.take_in_reports();
        let now = clock::now();
        let canaries: Vec<Heard<'_>> = names.iter().filter_map(|it| roster.node(it)).collect();
        match trial.judge(&canaries, head, now) {
            Verdict::Passed => return None,
            Verdict::Failed(why) => return Some(why),
            Verdict::Undecided => {}
        }
        (options.progress)(&match trial.watch_ends() {
            Some(ends) => format!("watching the canaries for {} s", (ends - now).as_secs()),
            None => "waiting for the canaries to serve it".into(),
        });
        tokio::time::sleep(LOOK_EVERY).await;
    }
}

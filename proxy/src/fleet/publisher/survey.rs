//! How a fleet stands, by the broker's head and by the heads in the nodes' reports.

use std::time::{Duration, Instant};

use hashbrown::HashSet;
use namegate_core::digest::Digest;
use namegate_core::rules::{ParsedRules, RuleSet};

use super::super::broker::HEAD;
use super::super::fetch::{FetchError, Fetcher};
use super::super::head::{Manifest, Release, SignedHead, Verified};
use super::super::log::Log;
use super::super::versions::KnownHeads;
use super::Publisher;
use super::roster::Roster;

/// A running node writes to a new bucket within this time, since it tries every second.
const FIRST_REPORTS: Duration = Duration::from_secs(3);
/// How long the nodes that the last head counted are waited for.
const ALL_REPORTS: Duration = Duration::from_secs(15);

pub(super) struct Survey {
    /// Of the broker's head, whatever that holds. It is 0 if there is none.
    pub revision: u64,
    /// The broker's head is the current one.
    pub is_intact: bool,
    pub heads: KnownHeads,
    pub roster: Roster,
    pub warnings: Vec<String>,
}

/// What the next head builds on.
pub(super) struct Base<'b> {
    pub survey: Survey,
    pub fetcher: Fetcher<'b>,
    pub log: Log,
    /// Some chunk has been found missing or altered.
    pub is_damaged: bool,
}

impl Publisher {
    pub(super) async fn survey(&self) -> anyhow::Result<Survey> {
        let roster = Roster::read(&self.broker).await?;
        // After the reports, so that none of them can have a head that was written since.
        let entry = self.broker.rules.get_latest(HEAD).await?;
        let verify = |signed: SignedHead| signed.verify(&self.trust, &self.fleet);
        let stored = (entry.as_ref()).map(|entry| verify(SignedHead::parse(&entry.value)?));

        let acks = roster.nodes().map(|it| it.ack);
        let reported: HashSet<&SignedHead> = acks
            .flat_map(|ack| ack.head.iter().chain(&ack.newer_head))
            .collect();
        let verified = reported
            .into_iter()
            .filter_map(|it| verify(it.clone()).ok());
        let mut heads = KnownHeads(verified.collect());
        heads.0.extend(stored.clone().and_then(Result::ok));

        let current = heads.current();
        let fault = match (&stored, current) {
            (Some(Err(why)), _) => Some(format!("the broker's head is refused: {}", why.cause)),
            (Some(Ok(stored)), Some(current)) if stored.id != current.id => {
                Some("the broker's head is older than one that nodes have".into())
            }
            (None, Some(_)) => Some("the broker has lost the head".into()),
            _ => None,
        };
        Ok(Survey {
            revision: entry.map_or(0, |entry| entry.revision),
            is_intact: stored.is_some() && fault.is_none(),
            warnings: Vec::from_iter(fault.map(|fault| format!("{fault}; a publish replaces it"))),
            heads,
            roster,
        })
    }

    /// When the broker has lost its store, only the nodes know the version.
    pub(super) async fn survey_once_nodes_have_reported(
        &self,
        progress: &dyn Fn(&str),
    ) -> anyhow::Result<Survey> {
        let started_at = Instant::now();
        loop {
            let survey = self.survey().await?;
            let limit = match (survey.missing_nodes(), survey.revision) {
                (0, 0) => FIRST_REPORTS,
                (0, _) => Duration::ZERO,
                _ => ALL_REPORTS,
            };
            // The broker's clock may stand still, or go back.
            if survey.roster.bucket_age.max(started_at.elapsed()) >= limit {
                return Ok(survey);
            }
            progress("the buckets are new; waiting for running nodes to report");
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }

    pub(super) async fn base(&self, survey: Survey) -> anyhow::Result<Base<'_>> {
        let is_damaged = survey.roster.nodes().any(|it| it.ack.lacks_chunks);
        let mut base = Base {
            fetcher: Fetcher::new(&self.broker.rules),
            log: Log::default(),
            is_damaged,
            survey,
        };
        if let Some(blob) = base.survey.heads.current().map(|it| it.head.log) {
            let log = base.fetcher.read_json(blob).await;
            base.log = base.unless_damaged(log, "history")?.unwrap_or_default();
        }
        Ok(base)
    }
}

impl Survey {
    /// How many nodes the broker has lost from its roster. On a roster that it has kept, a lower
    /// count comes only from `forget`.
    pub fn missing_nodes(&self) -> usize {
        let is_kept = |it: &Verified| self.is_intact && it.head.roster == Some(self.roster.id);
        let current = self.heads.current().filter(|it| !is_kept(it));
        current.map_or(0, |it| it.head.nodes.saturating_sub(self.roster.len()))
    }
}

impl Base<'_> {
    pub fn stable(&self) -> Option<Release> {
        self.survey.heads.current().map(|it| it.head.stable)
    }

    /// Gives nothing if the broker no longer has them.
    pub async fn rules_of(
        &mut self,
        release: &Release,
    ) -> anyhow::Result<Option<(Manifest, RuleSet)>> {
        let read = self.fetcher.read_rules(release).await;
        let parsed =
            read.and_then(
                |(manifest, json)| match ParsedRules::read_retained("", &json) {
                    Ok(parsed) if parsed.diagnostics.is_empty() => Ok((manifest, parsed.rules)),
                    _ => Err(FetchError::Damaged(
                        "another release of namegate wrote it".into(),
                    )),
                },
            );
        self.unless_damaged(parsed, &format!("rule set of version {}", release.version))
    }

    /// The chunks that the current head leads to, other than by way of kept rule sets.
    pub async fn chunks_in_service(&mut self) -> Result<HashSet<Digest>, FetchError> {
        let mut all = HashSet::new();
        if let Some(current) = self.survey.heads.current() {
            let head = &current.head;
            self.fetcher.descend(head.log, &mut all).await?;
            for release in [&head.stable, head.newest_release()] {
                self.fetcher.list_release(release, &mut all).await?;
            }
        }
        Ok(all)
    }

    /// Lost data is worked around with a warning. A broker that does not answer is an error.
    pub fn unless_damaged<T>(
        &mut self,
        result: Result<T, FetchError>,
        what: &str,
    ) -> anyhow::Result<Option<T>> {
        match result {
            Ok(read) => Ok(Some(read)),
            Err(FetchError::Broker(error)) => Err(error),
            Err(FetchError::Damaged(why)) => {
                self.is_damaged = true;
                (self.survey.warnings).push(format!("the {what} cannot be read: {why}"));
                Ok(None)
            }
        }
    }
}

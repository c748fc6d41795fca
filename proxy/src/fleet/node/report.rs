//! Writes this node's report whenever it changes, and at every heartbeat.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use namegate_core::keyword::Keyword;
use namegate_core::outcome::{Outcome, Reason};

use super::super::ack::{Ack, Failure, Queries, Traffic};
use super::super::broker::{Broker, retry_delay};
use super::writer::ReportWriter;
use super::{Member, broker_problem};
use crate::clock;

/// How often it looks for a change of readiness.
const TICK: Duration = Duration::from_secs(1);
const TICK_WHILE_UNREADY: Duration = Duration::from_millis(100);
/// A canary's failures are compared with those of this long before its new rules.
const BASELINE: Duration = Duration::from_secs(60);
const MAX_ERRORS: usize = 5;
const SHARED_NAME: &str = "another node has this name; give each its own `node` under [fleet]";

#[derive(Default)]
pub(super) struct QueryCounts {
    /// The totals at each tick of the last minute.
    samples: VecDeque<(Instant, Queries)>,
    /// The queries in the minute before the last apply, and the totals at that apply.
    mark: Option<(Queries, Queries)>,
    /// When a canary's rules were last replaced.
    canary_ended_at: Option<Instant>,
}

impl QueryCounts {
    /// Gives the queries of the last minute.
    fn sample(&mut self, totals: Queries) -> Queries {
        if self.samples.back().is_none_or(|it| it.0.elapsed() >= TICK) {
            self.samples.push_back((Instant::now(), totals));
        }
        while self.samples.len() > 1 && self.samples[0].0.elapsed() > BASELINE {
            self.samples.pop_front();
        }
        totals.since(self.samples[0].1)
    }

    /// While the last minute has a canary's queries, the baseline from before that canary stays.
    /// Otherwise bad rules that are tried again would be compared with their own failures.
    fn mark_apply(&mut self, totals: Queries, ends_canary: bool) {
        if ends_canary {
            self.canary_ended_at = Some(Instant::now());
        }
        let has_canary = (self.canary_ended_at).is_some_and(|it| it.elapsed() < BASELINE);
        let before = match self.mark {
            Some((before, _)) if has_canary => before,
            _ => self.sample(totals),
        };
        self.mark = Some((before, totals));
    }
}

impl Member {
    pub(super) async fn keep_reporting(&self, broker: &Broker) {
        let mut roll_calls = loop {
            match broker.roll_calls().await {
                Ok(subscriber) => break subscriber,
                Err(_) => tokio::time::sleep(retry_delay()).await,
            }
        };
        let mut last = Ack::default();
        let mut due_at = Instant::now();
        let mut writer = ReportWriter::new(self.heartbeat());
        loop {
            let mut ack = self.ack();
            let is_awaited = !ack.is_ready && ack.digest.is_some();
            // One report cannot speak for two nodes, so no wait may count it.
            if writer.is_name_shared() {
                ack.is_ready = false;
                ack.reasons.insert(0, SHARED_NAME.into());
            }
            if Instant::now() >= due_at || self.is_news(&ack, &mut last) {
                let result = self.put(broker, &mut writer, &ack).await;
                let wait = match (&result, ack.traffic) {
                    (Err(_), _) => retry_delay(),
                    // A publisher that watches a canary is waiting for each report.
                    (Ok(()), Some(_)) => TICK,
                    (Ok(()), None) => self.heartbeat(),
                };
                due_at = Instant::now() + wait;
                self.set_connection(result.map_err(broker_problem));
                last = ack;
            }
            self.progress.lock().bytes_moved = broker.bytes_moved();
            let tick = if is_awaited { TICK_WHILE_UNREADY } else { TICK };
            tokio::select! {
                () = tokio::time::sleep_until(due_at.min(Instant::now() + tick).into()) => {}
                () = self.changed.notified() => {}
                () = self.report_now.notified() => due_at = Instant::now(),
                Some(_) = roll_calls.next() => due_at = Instant::now(),
            }
        }
    }

    /// Only the end of an apply is news, so that a publish costs one report from each node.
    fn is_news(&self, ack: &Ack, last: &mut Ack) -> bool {
        let is_fetching = ack.newer_head.is_some() && ack.errors.is_empty();
        last.recent_queries = ack.recent_queries;
        ack != last && !is_fetching && !self.progress.lock().is_applying
    }

    pub(super) async fn report_stop(&self, broker: &Broker) {
        let ack = Ack {
            has_stopped: true,
            ..self.ack()
        };
        let mut writer = ReportWriter::new(self.heartbeat());
        let _ = self.put(broker, &mut writer, &ack).await;
    }

    async fn put(
        &self,
        broker: &Broker,
        writer: &mut ReportWriter,
        ack: &Ack,
    ) -> anyhow::Result<()> {
        let node = &self.context.settings.node;
        let report = serde_json::to_vec(ack)?;
        writer.write(&broker.acks, node, report.into()).await
    }

    /// Call it just before an apply.
    pub(super) fn mark_traffic(&self) {
        let totals = self.query_totals();
        let served = self.progress.lock().served.clone();
        let node = &self.context.settings.node;
        let ends_canary = served.is_some_and(|it| it.head.canary_of(node).is_some());
        self.counts.lock().mark_apply(totals, ends_canary);
    }

    fn query_totals(&self) -> Queries {
        let mut totals = Queries::default();
        for worker in self.context.workers.handles() {
            totals.failed += worker.stats.answered_with_servfail();
            for by_reason in &worker.stats.queries {
                for (reason, count) in Reason::ALL.iter().zip(by_reason) {
                    totals.all += count.get();
                    if reason.outcome() == Outcome::Failed {
                        totals.failed += count.get();
                    }
                }
            }
        }
        totals
    }

    fn ack(&self) -> Ack {
        let context = &self.context;
        let settings = &context.settings;
        // In this order, since a failure stands in the summary until its retry has wholly succeeded.
        let snapshot = context.rules.load_full();
        let summary = context.control.summary();
        let ready = context.health.ready();
        let is_probed = (context.health).read(|it| it.are_first_probes_done(clock::now()));
        let totals = self.query_totals();
        let mut counts = self.counts.lock();
        let mut progress = self.progress.lock();
        let mut ack = Ack {
            labels: settings.labels.clone(),
            release: env!("CARGO_PKG_VERSION").into(),
            started_at: context.started_at.clone(),
            heartbeat_seconds: settings.heartbeat_seconds.0,
            version: snapshot.version,
            digest: snapshot.digest,
            handled: progress.handled,
            refused: progress.refusal.as_ref().map(|(id, _)| *id),
            lacks_chunks: progress.lacks_chunks,
            errors: progress.refusal.iter().map(|it| it.1.clone()).collect(),
            is_saved: summary.is_saved && !progress.is_applying,
            is_gated: snapshot.gates.values().any(|it| !it.withdrawn.is_empty()),
            is_ready: ready.ok && is_probed,
            reasons: ready.reasons,
            recent_queries: counts.sample(totals).all,
            ..Ack::default()
        };
        let Some(newest) = self.newest.borrow().clone() else {
            return ack;
        };
        let release = newest.head.release_for(&settings.node);
        if newest.head.canary_of(&settings.node).is_some() {
            ack.traffic = counts.mark.map(|(before, at_apply)| Traffic {
                before,
                since: totals.since(at_apply),
            });
        }
        if let Some(error) = &progress.fetch_error {
            ack.failure = Some(Failure::Retrying);
            ack.errors.push(error.clone());
        }
        let source = self.source_name(release.version);
        if let Some(last) = summary.last_apply
            && last.source == source
            && !last.outcome.is_success()
        {
            ack.failure = Some(match summary.is_retrying {
                true => Failure::Retrying,
                false => Failure::Lasting,
            });
            ack.errors.extend(last.errors.into_iter().take(MAX_ERRORS));
        }
        if release.is((ack.version, ack.digest)) {
            progress.served = Some(newest);
        } else {
            ack.newer_head = Some(newest.signed);
        }
        ack.head = progress.served.as_ref().map(|it| it.signed.clone());
        ack
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_canarys_failures_are_no_part_of_the_next_ones_baseline() {
        let queries = |all, failed| Queries { all, failed };
        let mut counts = QueryCounts::default();
        counts.sample(queries(0, 0));
        counts.mark_apply(queries(100, 1), false);
        // It fails 500 queries, goes back, and is tried again.
        counts.mark_apply(queries(1100, 501), true);
        counts.mark_apply(queries(1110, 501), false);
        assert_eq!(counts.mark, Some((queries(100, 1), queries(1110, 501))));

        counts.canary_ended_at = None;
        counts.mark_apply(queries(2000, 501), false);
        assert_eq!(counts.mark.unwrap().0, queries(2000, 501));
    }
}

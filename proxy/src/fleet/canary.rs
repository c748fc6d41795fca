//! Which nodes get a rule set first, and whether the others may follow.

use std::cmp::Reverse;
use std::time::Duration;

use hashbrown::HashMap;
use namegate_core::time::Time;

use super::ack::{Heard, NodeState, Traffic};
use super::head::Verified;

/// Their names are in the head, and so in every node's report.
pub const MAX_CANARIES: usize = 100;
/// In percentage points of a node's queries.
const MAX_RISE: f64 = 1.0;
/// Such a rise, over at least so many queries, does not wait for the end of the watch.
const PLAIN_RISE: f64 = 10.0;
const PLAIN_QUERIES: u64 = 100;
/// How long a node that has the rules may take to verify their pools.
const READY_LIMIT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct CanaryPlan {
    pub count: usize,
    /// A canary has all of these labels.
    pub select: Vec<(String, String)>,
    pub watch: Duration,
}

impl CanaryPlan {
    /// Up to `count` of the nodes that serve `head`. The busiest come first, since they show most.
    pub fn choose<'a>(
        &self,
        nodes: impl Iterator<Item = Heard<'a>>,
        head: &Verified,
    ) -> Vec<String> {
        let is_selected = |it: &Heard<'_>| {
            let mut wanted = self.select.iter();
            wanted.all(|(key, value)| it.ack.labels.get(key) == Some(value))
        };
        let mut fit: Vec<Heard<'_>> = nodes
            .filter(|it| it.state(Some(head)) == NodeState::Serving && is_selected(it))
            .collect();
        fit.sort_by_key(|it| (Reverse(it.ack.recent_queries), it.node));
        fit.truncate(self.count);
        fit.iter().map(|it| it.node.into()).collect()
    }
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Undecided,
    Passed,
    Failed(String),
}

/// First every canary must come to serve the rules. Then all are watched for a time.
pub struct Trial {
    watch: Duration,
    acknowledge_by: Time,
    /// For each canary that has the rules: when that was first heard, and when its process started.
    acknowledged: HashMap<String, (Time, String)>,
    watch_ends: Option<Time>,
}

impl Trial {
    pub fn new(watch: Duration, acknowledge_by: Time) -> Self {
        Self {
            watch,
            acknowledge_by,
            acknowledged: HashMap::new(),
            watch_ends: None,
        }
    }

    pub fn watch_ends(&self) -> Option<Time> {
        self.watch_ends
    }

    pub fn judge(&mut self, canaries: &[Heard<'_>], head: &Verified, now: Time) -> Verdict {
        for canary in canaries {
            if let Err(why) = self.check(*canary, head, now) {
                return Verdict::Failed(format!("canary {} {why}", canary.node));
            }
        }
        let are_serving = (canaries.iter()).all(|it| it.state(Some(head)) == NodeState::Serving);
        if are_serving && self.watch_ends.is_none() {
            self.watch_ends = Some(now + self.watch);
        }
        // Only a report from after the end speaks for the whole time.
        let is_over = |ends: Time| canaries.iter().all(|it| ends + it.age <= now);
        if !self.watch_ends.is_some_and(is_over) {
            return Verdict::Undecided;
        }
        for canary in canaries {
            if let Err(why) = check_traffic(canary.ack.traffic, MAX_RISE) {
                return Verdict::Failed(format!("canary {} {why}", canary.node));
            }
        }
        Verdict::Passed
    }

    fn check(&mut self, canary: Heard<'_>, head: &Verified, now: Time) -> Result<(), String> {
        let ack = canary.ack;
        if canary.has_moved_past(head) {
            return Err("has taken a later head".into());
        }
        let state = canary.state(Some(head));
        match state {
            NodeState::Silent => return Err("is silent".into()),
            NodeState::Gated | NodeState::Rejected => {
                let cause = ack.errors.first().map_or("", |error| &error.cause);
                return Err(format!("did not take the rules: {cause}"));
            }
            NodeState::Behind | NodeState::Serving => {}
        }
        if canary.has_rules_of(head) {
            let first = || (now, ack.started_at.clone());
            self.acknowledged
                .entry_ref(canary.node)
                .or_insert_with(first);
        }
        let Some((acknowledged_at, started_at)) = self.acknowledged.get(canary.node) else {
            if now >= self.acknowledge_by {
                return Err("did not acknowledge in time".into());
            }
            return Ok(());
        };
        if *started_at != ack.started_at {
            return Err("has restarted".into());
        }
        let must_be_ready = self.watch_ends.is_some() || now >= *acknowledged_at + READY_LIMIT;
        if state != NodeState::Serving && must_be_ready {
            return Err(format!("is not ready: {}", ack.reasons.join("; ")));
        }
        match ack.traffic {
            Some(traffic) if traffic.since.all >= PLAIN_QUERIES => {
                check_traffic(ack.traffic, PLAIN_RISE)
            }
            _ => Ok(()),
        }
    }
}

fn check_traffic(traffic: Option<Traffic>, max_rise: f64) -> Result<(), String> {
    let traffic = traffic.ok_or("has no count of its queries from before the change")?;
    let before = traffic.before.failed_percent();
    let since = traffic.since.failed_percent();
    if since > before + max_rise {
        return Err(format!(
            "fails {since:.1}% of its queries, up from {before:.1}%"
        ));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::super::ack::tests::{heard, serving};
    use super::super::ack::{Ack, Failure, Queries};
    use super::super::head::tests::{head, key, with_canary};
    use super::*;

    type Edit<'a> = &'a dyn Fn(&mut Ack);

    fn at(seconds: u64) -> Time {
        Time(0) + Duration::from_secs(seconds)
    }

    /// Each step is a time, the age of the canary's report then, and how it differs from a good one.
    fn verdict(steps: &[(u64, u64, Edit<'_>)]) -> String {
        let head = with_canary(head(50, 5, "x"), "y").sign(&key());
        let mut trial = Trial::new(Duration::from_secs(10), at(30));
        let mut verdict = Verdict::Undecided;
        for (now, age, change) in steps {
            assert_eq!(verdict, Verdict::Undecided, "before second {now}");
            let mut ack = serving(&head, "a");
            ack.traffic = Some(Traffic::default());
            change(&mut ack);
            verdict = trial.judge(&[heard("a", &ack, *age)], &head, at(*now));
        }
        match verdict {
            Verdict::Failed(why) => why,
            other => format!("{other:?}"),
        }
    }

    fn good(_: &mut Ack) {}

    /// Of 1,000 queries each.
    fn failing(before: u64, since: u64) -> impl Fn(&mut Ack) {
        let queries = |failed| Queries { all: 1000, failed };
        move |ack| {
            ack.traffic = Some(Traffic {
                before: queries(before),
                since: queries(since),
            });
        }
    }

    #[test]
    fn it_passes_only_on_a_report_from_after_the_watch() {
        let waiting = |ack: &mut Ack| ack.handled = 0;
        let steps: [(_, _, Edit<'_>); 5] = [
            (0, 0, &waiting),
            (4, 0, &good),
            (13, 0, &good),
            (15, 2, &good),
            (16, 0, &good),
        ];
        assert_eq!(verdict(&steps), "Passed");
    }

    #[test]
    fn the_share_of_failures_may_rise_by_one_point() {
        let after_watch = |change: &dyn Fn(&mut Ack)| verdict(&[(0, 0, change), (10, 0, change)]);
        assert_eq!(after_watch(&failing(200, 210)), "Passed");
        assert_eq!(
            after_watch(&failing(200, 211)),
            "canary a fails 21.1% of its queries, up from 20.0%"
        );
        assert!(verdict(&[(0, 0, &failing(0, 500))]).contains("fails 50.0%"));
        assert!(after_watch(&|ack| ack.traffic = None).contains("no count"));
    }

    #[test]
    fn every_other_fault_fails_it() {
        let unready = |ack: &mut Ack| ack.is_ready = false;
        let waiting = |ack: &mut Ack| ack.handled = 0;
        let rejecting = |ack: &mut Ack| ack.failure = Some(Failure::Retrying);
        let restarted = |ack: &mut Ack| ack.started_at = "later".into();
        for (verdict, why) in [
            (verdict(&[(0, 0, &rejecting)]), "did not take"),
            (verdict(&[(29, 0, &waiting), (30, 0, &waiting)]), "in time"),
            (
                verdict(&[(1, 0, &unready), (5, 0, &unready), (6, 0, &unready)]),
                "not ready",
            ),
            (verdict(&[(0, 0, &good), (1, 0, &unready)]), "not ready"),
            (verdict(&[(0, 0, &good), (15, 15, &good)]), "silent"),
            (verdict(&[(0, 0, &good), (1, 0, &restarted)]), "restarted"),
        ] {
            assert!(verdict.contains(why), "{verdict}");
        }
    }

    #[test]
    fn the_busiest_of_the_selected_nodes_that_serve_are_chosen() {
        let head = head(50, 5, "x").sign(&key());
        let node = |zone: &str, recent_queries| Ack {
            labels: [("zone".into(), zone.into())].into(),
            recent_queries,
            ..serving(&head, "")
        };
        let acks = [node("a", 1), node("a", 5), node("b", 9), node("a", 9)];
        let nodes = [("quiet", 0), ("busy", 0), ("elsewhere", 0), ("silent", 60)];
        let choose = |count| {
            let plan = CanaryPlan {
                count,
                select: vec![("zone".into(), "a".into())],
                watch: Duration::ZERO,
            };
            let nodes = nodes.iter().zip(&acks);
            plan.choose(
                nodes.map(|((name, age), ack)| heard(name, ack, *age)),
                &head,
            )
        };
        assert_eq!(choose(1), ["busy"]);
        assert_eq!(choose(4), ["busy", "quiet"]);
    }
}

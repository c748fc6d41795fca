//! What a node reports, and the state that follows from it.
//!
//! Nodes and publishers of different releases read a report, so it may only gain fields.

use std::collections::BTreeMap;
use std::time::Duration;

use namegate_core::diagnostic::Diagnostic;
use namegate_core::digest::Digest;
use serde::{Deserialize, Serialize};

use super::head::{SignedHead, Verified};

const MISSED_HEARTBEATS: u32 = 3;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Ack {
    pub labels: BTreeMap<String, String>,
    /// The version of namegate.
    pub release: String,
    pub started_at: String,
    pub heartbeat_seconds: u32,
    /// The process is ending, and this is its last report.
    pub has_stopped: bool,
    /// These two are of the rules in service.
    pub version: u64,
    pub digest: Option<Digest>,
    /// The head that brought those rules.
    pub head: Option<SignedHead>,
    /// The newest head that it has taken, if that is another.
    pub newer_head: Option<SignedHead>,
    /// The `signed_at` of the newest head that it has applied, or failed to.
    pub handled: u64,
    /// How applying that head has failed.
    pub failure: Option<Failure>,
    /// The digest of the broker's head, if the node will not take it.
    pub refused: Option<Digest>,
    /// Some chunks were missing or damaged, so the next publisher sends all of its own.
    pub lacks_chunks: bool,
    pub errors: Vec<Diagnostic>,
    /// The disk and every worker have all that it serves.
    pub is_saved: bool,
    /// A failed apply has left a gate.
    pub is_gated: bool,
    pub is_ready: bool,
    /// Why it is not ready.
    pub reasons: Vec<String>,
    /// In about the last minute.
    pub recent_queries: u64,
    /// Only while it is a canary.
    pub traffic: Option<Traffic>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Failure {
    Retrying,
    Lasting,
}

/// A canary's queries in the minute before its new rules, and since.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Traffic {
    pub before: Queries,
    pub since: Queries,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Queries {
    pub all: u64,
    pub failed: u64,
}

impl Queries {
    pub fn since(self, earlier: Self) -> Self {
        Self {
            all: self.all.saturating_sub(earlier.all),
            failed: self.failed.saturating_sub(earlier.failed),
        }
    }

    pub fn failed_percent(self) -> f64 {
        100.0 * self.failed as f64 / self.all.max(1) as f64
    }
}

namegate_core::keywords! {
    /// In the order of a table's rows, with the nodes that need a look first.
    pub enum NodeState {
        Gated = "gated",
        Rejected = "rejected",
        Silent = "silent",
        Behind = "behind",
        Serving = "serving",
    }
}

/// A node's last report, as a publisher has it.
#[derive(Clone, Copy)]
pub struct Heard<'a> {
    pub node: &'a str,
    pub ack: &'a Ack,
    pub age: Duration,
}

/// One of the `nodes` that the commands print. Its fields are a released interface.
#[derive(Serialize)]
pub struct NodeStatus {
    pub node: String,
    pub state: NodeState,
    pub version: u64,
    pub digest: Option<Digest>,
    pub ready: bool,
    pub errors: Vec<Diagnostic>,
    /// Why it is not ready.
    pub reasons: Vec<String>,
    pub canary: bool,
    /// How old its last report is.
    pub age_seconds: u64,
    pub labels: BTreeMap<String, String>,
    pub release: String,
}

impl Heard<'_> {
    /// Without a `head`, nothing has been published.
    pub fn state(self, head: Option<&Verified>) -> NodeState {
        let ack = self.ack;
        if self.is_silent() {
            NodeState::Silent
        } else if ack.is_gated {
            NodeState::Gated
        } else if head.is_some_and(|head| self.failure(head).is_some()) {
            NodeState::Rejected
        } else if head.is_some_and(|head| self.has_rules_of(head)) && ack.is_ready && ack.is_saved {
            NodeState::Serving
        } else {
            NodeState::Behind
        }
    }

    fn is_silent(self) -> bool {
        let heartbeat = Duration::from_secs(self.ack.heartbeat_seconds.into());
        self.ack.has_stopped || self.age >= heartbeat * MISSED_HEARTBEATS
    }

    /// A report from before `head` does not count, even of the same rules: the node may have ended
    /// since.
    pub fn has_rules_of(self, head: &Verified) -> bool {
        let release = head.head.release_for(self.node);
        self.ack.handled >= head.head.signed_at && release.is((self.ack.version, self.ack.digest))
    }

    pub fn failure(self, head: &Verified) -> Option<Failure> {
        if self.ack.refused == Some(head.id) {
            return Some(Failure::Lasting);
        }
        (self.ack.failure).filter(|_| self.ack.handled >= head.head.signed_at)
    }

    /// Whether a later head has given it other rules, so that it will never serve those of `head`.
    pub fn has_moved_past(self, head: &Verified) -> bool {
        self.ack.handled > head.head.signed_at
            && self.ack.version > head.head.release_for(self.node).version
    }

    pub fn status(self, head: Option<&Verified>) -> NodeStatus {
        let state = self.state(head);
        NodeStatus {
            node: self.node.into(),
            state,
            version: self.ack.version,
            digest: self.ack.digest,
            ready: self.ack.is_ready && state != NodeState::Silent,
            errors: self.ack.errors.clone(),
            reasons: self.ack.reasons.clone(),
            canary: head.is_some_and(|it| it.head.canary_of(self.node).is_some()),
            age_seconds: self.age.as_secs(),
            labels: self.ack.labels.clone(),
            release: self.ack.release.clone(),
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::super::head::tests::{head, key, with_canary};
    use super::NodeState::*;
    use super::*;

    /// The report of a node that serves what `head` gives it.
    pub fn serving(head: &Verified, node: &str) -> Ack {
        let release = head.head.release_for(node);
        Ack {
            heartbeat_seconds: 5,
            version: release.version,
            digest: Some(release.digest),
            handled: head.head.signed_at,
            is_saved: true,
            is_ready: true,
            ..Ack::default()
        }
    }

    pub fn heard<'a>(node: &'a str, ack: &'a Ack, seconds: u64) -> Heard<'a> {
        let age = Duration::from_secs(seconds);
        Heard { node, ack, age }
    }

    #[test]
    fn a_node_is_serving_only_if_all_of_its_report_says_so() {
        let head = head(50, 5, "x").sign(&key());
        let state = |change: &dyn Fn(&mut Ack)| {
            let mut ack = serving(&head, "a");
            change(&mut ack);
            heard("a", &ack, 0).state(Some(&head))
        };
        assert_eq!(state(&|_| {}), Serving);
        assert_eq!(state(&|ack| ack.version = 4), Behind);
        assert_eq!(state(&|ack| ack.digest = Some(Digest::of(b"y"))), Behind);
        assert_eq!(state(&|ack| ack.handled = 49), Behind);
        assert_eq!(state(&|ack| ack.is_ready = false), Behind);
        assert_eq!(state(&|ack| ack.is_saved = false), Behind);
        assert_eq!(
            state(&|ack| ack.failure = Some(Failure::Retrying)),
            Rejected
        );
        assert_eq!(state(&|ack| ack.refused = Some(head.id)), Rejected);
        assert_eq!(state(&|ack| ack.is_gated = true), Gated);
        assert_eq!(state(&|ack| ack.has_stopped = true), Silent);
        // It has turned a forged head away, and serves the true one.
        assert_eq!(state(&|ack| ack.refused = Some(Digest::of(b""))), Serving);
    }

    #[test]
    fn three_missed_heartbeats_or_an_empty_report_make_a_node_silent() {
        let head = head(50, 5, "x").sign(&key());
        let ack = serving(&head, "a");
        assert_eq!(heard("a", &ack, 14).state(Some(&head)), Serving);
        assert_eq!(heard("a", &ack, 15).state(Some(&head)), Silent);
        assert!(!heard("a", &ack, 15).status(Some(&head)).ready);
        assert_eq!(heard("a", &Ack::default(), 0).state(Some(&head)), Silent);
        assert_eq!(heard("a", &ack, 0).state(None), Behind);
    }

    #[test]
    fn the_failure_of_an_earlier_head_is_not_held_against_the_next() {
        let ack = Ack {
            failure: Some(Failure::Lasting),
            ..serving(&head(50, 5, "x").sign(&key()), "a")
        };
        let next = head(60, 6, "y").sign(&key());
        assert_eq!(heard("a", &ack, 0).state(Some(&next)), Behind);
    }

    #[test]
    fn during_a_canary_each_node_is_held_to_its_own_rules() {
        let head = with_canary(head(50, 5, "x"), "y").sign(&key());
        for (node, other) in [("a", "b"), ("b", "a")] {
            let ack = serving(&head, node);
            assert_eq!(heard(node, &ack, 0).state(Some(&head)), Serving);
            assert_eq!(heard(other, &ack, 0).state(Some(&head)), Behind);
        }
    }
}

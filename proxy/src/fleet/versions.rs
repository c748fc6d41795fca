//! The version and the time of the next head, from all the heads that a publisher can verify.

use namegate_core::diagnostic::ParseError;
use namegate_core::digest::Digest;
use namegate_core::rules::MAX_VERSION;
use namegate_core::state::ApplyOutcome::{self, Conflict, Rejected, Stale};

use super::head::{Release, Verified};

/// The broker's head, and those in the nodes' reports.
#[derive(Default)]
pub struct KnownHeads(pub Vec<Verified>);

pub struct Offer {
    pub digest: Digest,
    /// The one that the rule file states.
    pub version: Option<u64>,
    pub if_version: Option<u64>,
    pub is_canary: bool,
}

#[derive(Debug, PartialEq)]
pub struct Versions {
    pub offered: u64,
    /// For the other nodes, if the offer is a canary.
    pub others: u64,
}

impl KnownHeads {
    /// What was last published, whether or not the broker still has it.
    pub fn current(&self) -> Option<&Verified> {
        let order = |it: &&Verified| (it.head.signed_at, it.head.newest_release().version);
        self.0.iter().max_by_key(order)
    }

    pub fn highest_version(&self) -> u64 {
        let versions = self.0.iter().map(|it| it.head.newest_release().version);
        versions.max().unwrap_or(0)
    }

    /// `now` is in milliseconds since 1970. A clock that is behind does no harm.
    pub fn next_time(&self, now: u64) -> u64 {
        now.max(self.current().map_or(0, |it| it.head.signed_at + 1))
    }

    /// The current stable release, unless a node may have gone past it and so needs a new version.
    fn reusable(&self) -> Option<&Release> {
        let stable = &self.current()?.head.stable;
        let mut releases = self.0.iter().map(|it| it.head.newest_release());
        let is_highest = releases
            .all(|it| it.version < stable.version || it.is((stable.version, Some(stable.digest))));
        is_highest.then_some(stable)
    }

    pub fn versions_for(&self, offer: &Offer) -> Result<Versions, (ApplyOutcome, ParseError)> {
        let active = self.current().map_or(0, |it| it.head.stable.version);
        if let Some(expected) = offer.if_version.filter(|it| *it != active) {
            let cause = format!("the fleet's version is {active}, not {expected}");
            let fix = "read the rules again, and redo the change on them";
            return Err((Conflict, ParseError::new(cause, fix)));
        }
        let reusable = self.reusable();
        let highest = self.highest_version();
        let others = reusable.map_or(highest + 1, |it| it.version);
        let taken = if offer.is_canary { others } else { highest };
        let is_repeat = reusable.is_some_and(|it| it.digest == offer.digest);
        let fix = format!("use a version above {taken}, or leave `version` out");
        let offered = match offer.version {
            None if is_repeat => highest,
            None => taken + 1,
            Some(version) if version > taken || self.0.is_empty() => version,
            Some(version) if version == highest && is_repeat => version,
            Some(version) if version < highest => {
                let cause = format!("version {version} is below the fleet's {highest}");
                return Err((Stale, ParseError::new(cause, fix)));
            }
            Some(version) => {
                let cause = format!("version {version} is in use already");
                return Err((Conflict, ParseError::new(cause, fix)));
            }
        };
        // A canary needs one more, to go back under.
        if offered + u64::from(offer.is_canary) > MAX_VERSION {
            let fix = "move the nodes to a new fleet, with new state directories";
            return Err((Rejected, ParseError::new("there is no higher version", fix)));
        }
        Ok(Versions { offered, others })
    }
}

#[cfg(test)]
mod tests {
    use super::super::head::Head;
    use super::super::head::tests::{head, key, with_canary};
    use super::*;

    fn known<const N: usize>(heads: [Head; N]) -> KnownHeads {
        KnownHeads(heads.map(|head| head.sign(&key())).into())
    }

    fn offer(content: &str, version: Option<u64>) -> Offer {
        Offer {
            digest: Digest::of(content.as_bytes()),
            version,
            if_version: None,
            is_canary: false,
        }
    }

    fn version(heads: &KnownHeads, offer: Offer) -> Result<u64, ApplyOutcome> {
        let versions = heads.versions_for(&offer);
        versions.map(|it| it.offered).map_err(|it| it.0)
    }

    #[test]
    fn versions_are_ordered_as_on_one_node() {
        assert_eq!(version(&known([]), offer("x", None)), Ok(1));
        let heads = known([head(50, 5, "x")]);
        for (content, stated, result) in [
            ("x", None, Ok(5)),
            ("x", Some(5), Ok(5)),
            ("x", Some(8), Ok(8)),
            ("y", None, Ok(6)),
            ("y", Some(5), Err(Conflict)),
            ("x", Some(4), Err(Stale)),
        ] {
            assert_eq!(version(&heads, offer(content, stated)), result);
        }
        for (expected, result) in [(5, Ok(6)), (4, Err(Conflict))] {
            let offer = Offer {
                if_version: Some(expected),
                ..offer("y", None)
            };
            assert_eq!(version(&heads, offer), result);
        }
        let last = known([head(50, MAX_VERSION, "x")]);
        assert_eq!(version(&last, offer("y", None)), Err(Rejected));
    }

    #[test]
    fn after_a_lost_store_it_counts_up_from_what_nodes_have() {
        // Version 1 was published before any node had reported again.
        let heads = known([head(90, 1, "y"), head(70, 7, "x")]);
        assert_eq!(heads.current().unwrap().head.stable.version, 1);
        assert_eq!(version(&heads, offer("y", None)), Ok(8));
        assert_eq!((heads.next_time(10), heads.next_time(200)), (91, 200));
        let reused = known([head(90, 7, "y"), head(70, 7, "x")]);
        assert_eq!(version(&reused, offer("y", None)), Ok(8));
    }

    #[test]
    fn what_ends_a_canary_is_above_it_for_every_node() {
        let canary = || Offer {
            is_canary: true,
            ..offer("z", None)
        };
        let pair = |heads: &KnownHeads| {
            let versions = heads.versions_for(&canary()).unwrap();
            (versions.others, versions.offered)
        };
        assert_eq!(pair(&known([head(50, 5, "x")])), (5, 6));
        let running = known([with_canary(head(50, 5, "x"), "y")]);
        assert_eq!(pair(&running), (7, 8));
        assert_eq!(version(&running, offer("x", None)), Ok(7));
        assert_eq!(version(&running, offer("x", Some(5))), Err(Stale));
    }
}

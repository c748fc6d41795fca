//! The head: one signed value that says what every node of a fleet is to serve.
//!
//! Nodes and publishers of different releases read it, so it may only gain fields.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use namegate_core::diagnostic::Diagnostic;
use namegate_core::digest::Digest;
use serde::{Deserialize, Serialize};

use super::chunks::Blob;
use super::keys::{SigningKey, Trust};

pub const FORMAT: u32 = 1;
const MAX_HEAD_BYTES: usize = 64 << 10;
/// Signed with the body, so that nothing else which the key has signed can pass for a head.
const CONTEXT: &str = "namegate fleet head\n";
const PUBLISH_AGAIN: &str = "publish the current rules again";

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Head {
    pub format: u32,
    pub fleet: String,
    /// Milliseconds since 1970, and later than in every head that its publisher could see.
    pub signed_at: u64,
    pub actor: String,
    pub reason: Option<String>,
    /// For every node that is not a canary.
    pub stable: Release,
    pub canary: Option<Canary>,
    pub log: Blob,
    /// How many nodes were on the roster, or missing from it.
    pub nodes: usize,
    /// Tells the bucket that held those nodes from a later one. It is absent while some are missing.
    pub roster: Option<u64>,
}

/// A rule set under a version.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Release {
    pub version: u64,
    pub digest: Digest,
    pub tenants: usize,
    pub manifest: Blob,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Canary {
    pub nodes: Vec<String>,
    pub release: Release,
}

/// Where a rule set's canonical JSON and its modules, lists and certificates are.
#[derive(Deserialize, Serialize)]
pub struct Manifest {
    pub rules: Blob,
    pub files: BTreeMap<Digest, Blob>,
}

/// A head as it travels. The body is JSON too, kept as the text that was signed.
#[derive(Clone, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
pub struct SignedHead {
    body: String,
    signature: String,
}

/// A head of this fleet, signed by a trusted key.
#[derive(Clone, Debug)]
pub struct Verified {
    pub head: Head,
    pub signed: SignedHead,
    /// The digest of the value that the broker holds for it.
    pub id: Digest,
}

/// The version and the digest of the rules that a node serves.
pub type Active = (u64, Option<Digest>);

impl Head {
    pub fn canary_of(&self, node: &str) -> Option<&Canary> {
        let canary = self.canary.as_ref();
        canary.filter(|canary| canary.nodes.iter().any(|it| it == node))
    }

    pub fn release_for(&self, node: &str) -> &Release {
        self.canary_of(node).map_or(&self.stable, |it| &it.release)
    }

    /// The release with the highest version.
    pub fn newest_release(&self) -> &Release {
        self.canary.as_ref().map_or(&self.stable, |it| &it.release)
    }

    pub fn sign(self, key: &SigningKey) -> Verified {
        let body = serde_json::to_string(&self).expect("a head is plain JSON");
        let signature = key.sign(format!("{CONTEXT}{body}").as_bytes());
        let signature = BASE64_STANDARD.encode(signature);
        Verified::new(self, SignedHead { body, signature })
    }

    /// Whether `node` may take this head, when it has taken `held` and serves `active`.
    ///
    /// Versions alone would do, except that a publisher may use one again after the broker has lost
    /// its store. The time of signing keeps the heads from before that loss out.
    pub fn check_order(
        &self,
        node: &str,
        held: Option<&Self>,
        (active_version, active_digest): Active,
    ) -> Result<(), Diagnostic> {
        let release = self.release_for(node);
        let version = release.version;
        let taken = held.map_or(0, |held| held.release_for(node).version);
        let least = taken.max(active_version);
        let fix = format!("{PUBLISH_AGAIN}, under a version above {least}");
        let cause = if version < least {
            format!("its version {version} is older than this node's {least}")
        } else if held.is_some_and(|held| self.signed_at <= held.signed_at) {
            format!("its version {version} was signed before the head that this node has")
        } else if version == active_version && active_digest.is_some_and(|it| it != release.digest)
        {
            format!("its version {version} is active on this node, with other content")
        } else {
            return Ok(());
        };
        Err(refusal(cause, &fix))
    }
}

impl Release {
    pub fn is(&self, active: Active) -> bool {
        active == (self.version, Some(self.digest))
    }
}

impl SignedHead {
    pub fn parse(bytes: &[u8]) -> Result<Self, Diagnostic> {
        if bytes.len() > MAX_HEAD_BYTES {
            return Err(refusal("it is over 64 KiB", PUBLISH_AGAIN));
        }
        serde_json::from_slice(bytes).map_err(|_| refusal("it is not a signed head", PUBLISH_AGAIN))
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("two strings are plain JSON")
    }

    pub fn verify(self, trust: &Trust, fleet: &str) -> Result<Verified, Diagnostic> {
        let signature = BASE64_STANDARD.decode(&self.signature).unwrap_or_default();
        if !trust.verifies(format!("{CONTEXT}{}", self.body).as_bytes(), &signature) {
            let fix = "publish with a key that `trust` lists, or add its public key there";
            return Err(refusal("it has no signature by a trusted key", fix));
        }
        let head = serde_json::from_str::<Head>(&self.body).ok();
        let Some(head) = head.filter(|head| head.format == FORMAT) else {
            let fix = "run the release of namegate that the publisher has";
            return Err(refusal("it is in a format that is not known here", fix));
        };
        if head.fleet != fleet {
            let cause = format!("it is for the fleet {:?}, not {fleet:?}", head.fleet);
            return Err(refusal(cause, PUBLISH_AGAIN));
        }
        Ok(Verified::new(head, self))
    }
}

impl Verified {
    fn new(head: Head, signed: SignedHead) -> Self {
        Self {
            id: Digest::of(&signed.to_bytes()),
            head,
            signed,
        }
    }
}

fn refusal(cause: impl AsRef<str>, fix: &str) -> Diagnostic {
    Diagnostic::new("head", 0, cause, fix)
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn release(version: u64, content: &str) -> Release {
        Release {
            version,
            digest: Digest::of(content.as_bytes()),
            ..Release::default()
        }
    }

    pub fn head(signed_at: u64, version: u64, content: &str) -> Head {
        Head {
            format: FORMAT,
            fleet: "edge".into(),
            signed_at,
            stable: release(version, content),
            ..Head::default()
        }
    }

    /// With the node `a` on the next version.
    pub fn with_canary(head: Head, content: &str) -> Head {
        let canary = Canary {
            nodes: vec!["a".into()],
            release: release(head.stable.version + 1, content),
        };
        Head {
            canary: Some(canary),
            ..head
        }
    }

    pub fn key() -> SigningKey {
        SigningKey::from_seed(&[1; 32])
    }

    #[test]
    fn only_an_unaltered_head_of_this_fleet_by_a_trusted_key_verifies() {
        let verify = |bytes: &[u8]| SignedHead::parse(bytes)?.verify(&Trust::only(&key()), "edge");
        let signed = |head: Head, key| head.sign(&key).signed.to_bytes();
        let good = signed(head(1, 7, "x"), key());
        assert_eq!(verify(&good).unwrap().head, head(1, 7, "x"));
        assert_eq!(verify(&good).unwrap().id, Digest::of(&good));

        let text = String::from_utf8(good).unwrap();
        let other_fleet = Head {
            fleet: "core".into(),
            ..head(1, 7, "x")
        };
        let newer_format = Head {
            format: FORMAT + 1,
            ..head(1, 7, "x")
        };
        for (bytes, cause) in [
            (text.replace(r#"n\":7"#, r#"n\":8"#).into(), "no signature"),
            (
                serde_json::to_vec(&head(1, 7, "x")).unwrap(),
                "not a signed",
            ),
            (
                signed(head(1, 7, "x"), SigningKey::from_seed(&[2; 32])),
                "no signature",
            ),
            (signed(other_fleet, key()), "for the fleet \"core\""),
            (signed(newer_format, key()), "format"),
            ((text + &" ".repeat(MAX_HEAD_BYTES)).into(), "over 64 KiB"),
        ] {
            let error = verify(&bytes).unwrap_err();
            assert!(error.cause.contains(cause), "{error}");
        }
    }

    #[test]
    fn a_node_skips_ahead_but_never_goes_back() {
        let held = head(50, 5, "x");
        let active = (5, Some(held.stable.digest));
        let takes = |next: Head, held| next.check_order("a", held, active).is_ok();
        assert!(takes(head(60, 9, "y"), Some(&held)));
        assert!(takes(head(60, 5, "x"), Some(&held)));
        assert!(!takes(head(40, 4, "y"), Some(&held)));
        assert!(!takes(head(60, 4, "y"), Some(&held)));
        assert!(!takes(head(60, 5, "y"), Some(&held)));
        // From before the broker lost its store, and never seen by the publisher of `held`.
        assert!(!takes(head(40, 9, "y"), Some(&held)));
        // The rules in service are a guard of their own.
        assert!(!takes(head(40, 4, "y"), None));
        assert!(!takes(head(60, 5, "y"), None));
    }

    #[test]
    fn a_head_that_could_not_be_applied_still_keeps_earlier_ones_out() {
        let held = head(70, 7, "withdraws");
        let active = (5, Some(Digest::of(b"x")));
        for replayed in [head(60, 6, "y"), head(80, 6, "y")] {
            assert!(replayed.check_order("a", Some(&held), active).is_err());
        }
    }

    #[test]
    fn a_canary_that_has_gone_back_cannot_be_replayed() {
        let canary = with_canary(head(60, 5, "old"), "new");
        assert_eq!(*canary.release_for("a"), release(6, "new"));
        assert_eq!(*canary.release_for("b"), release(5, "old"));
        let back = head(70, 7, "old");
        let on_canary = (6, Some(Digest::of(b"new")));
        assert!(back.check_order("a", Some(&canary), on_canary).is_ok());
        assert!(canary.check_order("a", Some(&back), on_canary).is_err());
    }
}

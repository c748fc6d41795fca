//! A rule set's canonical JSON, kept so that the next set writes and hashes little more than what
//! differs.

use std::ops::Range;
use std::sync::Arc;

use itertools::{EitherOrBoth, Itertools};
use sha2::{Digest as _, Sha256};

use super::file_header::header_for;
use crate::digest::Digest;
use crate::rules::{RuleSet, compare_names};

/// A hash can be taken up again after each stretch of this many bytes.
const STRETCH: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Canonical {
    /// The same bytes as [`RuleSet::canonical_json`] gives.
    json: Vec<u8>,
    /// Where each tenant's name and table are in it.
    tenants: Vec<Range<usize>>,
    /// How many stretches at its start are as in the last set.
    same_stretches: usize,
    digest: ResumableHash,
    /// Of the state file, which has a line before the JSON. It is empty until that is written.
    checksum: ResumableHash,
}

impl Canonical {
    /// The form of `rules`. `self` is that of `last`, or else the default.
    pub fn next(&self, last: &RuleSet, rules: &RuleSet) -> Self {
        let head = RuleSet {
            pools: rules.pools.clone(),
            policies: rules.policies.clone(),
            ..RuleSet::default()
        };
        let mut json = head.canonical_json();
        // `tenants` is the last key.
        json.truncate(json.len() - b"}}".len());
        json.reserve(self.json.len() + STRETCH);

        let mut tenants = Vec::with_capacity(rules.tenants.len());
        let known = last.tenants.iter().zip(&self.tenants);
        let pairs =
            known.merge_join_by(&rules.tenants, |(old, _), new| compare_names(old.0, new.0));
        for pair in pairs {
            let (written, (name, tenant)) = match pair {
                EitherOrBoth::Both((old, place), new) => {
                    (Arc::ptr_eq(old.1, new.1).then_some(place), new)
                }
                EitherOrBoth::Right(new) => (None, new),
                EitherOrBoth::Left(_) => continue,
            };
            if !tenants.is_empty() {
                json.push(b',');
            }
            let start = json.len();
            if let Some(place) = written {
                json.extend_from_slice(&self.json[place.clone()]);
            } else {
                serde_json::to_writer(&mut json, name).expect("a name is text");
                json.push(b':');
                serde_json::to_writer(&mut json, tenant).expect("a tenant has only string keys");
            }
            tenants.push(start..json.len());
        }
        json.extend_from_slice(b"}}");
        json.shrink_to_fit();

        let stretches = json.chunks(STRETCH).zip(self.json.chunks(STRETCH));
        let same_stretches = stretches.take_while(|(new, old)| new == old).count();
        Self {
            digest: self.digest.next(b"", &json, same_stretches),
            checksum: ResumableHash::default(),
            same_stretches,
            json,
            tenants,
        }
    }

    pub fn size(&self) -> usize {
        self.json.len()
    }

    pub fn digest(&self) -> Digest {
        self.digest.result
    }

    /// The whole state file: its header, `first_line` and the JSON. `self` came from `last`.
    pub fn file(&mut self, first_line: &[u8], last: &Self) -> Vec<u8> {
        self.checksum = (last.checksum).next(first_line, &self.json, self.same_stretches);
        let length = first_line.len() + self.json.len();
        let header = header_for("rules", length, self.checksum.result);
        [header.as_bytes(), first_line, &self.json].concat()
    }

    /// Takes the place of `last`, whose checksum still serves if nothing was written.
    pub fn replace(self, last: &mut Self) {
        if self.digest() != last.digest() || !self.checksum.states.is_empty() {
            *last = self;
        }
    }
}

/// SHA-256 of a short prefix and a long text.
#[derive(Default)]
struct ResumableHash {
    prefix: Vec<u8>,
    /// After each stretch of the text.
    states: Vec<Sha256>,
    result: Digest,
}

impl ResumableHash {
    /// The hash of a text whose first `same_stretches` are as in this one's.
    fn next(&self, prefix: &[u8], text: &[u8], same_stretches: usize) -> Self {
        let usable = if prefix == self.prefix {
            same_stretches.min(self.states.len())
        } else {
            0
        };
        let mut states = self.states[..usable].to_vec();
        let mut hasher = match states.last() {
            Some(state) => state.clone(),
            None => Sha256::new_with_prefix(prefix),
        };
        for stretch in text.chunks(STRETCH).skip(usable) {
            hasher.update(stretch);
            states.push(hasher.clone());
        }
        Self {
            prefix: prefix.into(),
            states,
            result: Digest(hasher.finalize().into()),
        }
    }
}

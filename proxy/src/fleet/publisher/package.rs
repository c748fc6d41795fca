//! A rule set with its files, cut into chunks.

use std::collections::BTreeMap;

use bytes::Bytes;
use namegate_core::diagnostic::Diagnostic;
use namegate_core::digest::Digest;
use namegate_core::reconcile::Contents;
use namegate_core::rules::{NoFiles, ParsedRules};

use super::super::chunks::{Blob, Chunks};
use super::super::head::{Manifest, Release};

const MAX_LISTED_IDS: usize = 200;

pub struct Package {
    pub(super) parsed: ParsedRules,
    pub(super) digest: Digest,
    pub(super) chunks: Chunks,
    manifest: Blob,
}

impl Package {
    /// `parsed` has been checked, and `contents` has all the files that it names.
    pub fn new(parsed: ParsedRules, contents: &Contents) -> Result<Self, Vec<Diagnostic>> {
        let without_id = parsed.rules.tenants.iter().filter(|it| it.1.id.is_none());
        let errors: Vec<Diagnostic> = (without_id.take(MAX_LISTED_IDS))
            .map(|(name, tenant)| {
                let cause = format!("tenant {name:?} has no id, and in a fleet each needs one");
                let fix =
                    "add id = \"...\", with a value that no later tenant of this name will have";
                Diagnostic::new(&parsed.file, tenant.line.0, cause, fix)
            })
            .collect();
        if !errors.is_empty() {
            return Err(errors);
        }
        let json = parsed.rules.canonical_json();
        // Written out in full, it must be within the limits under which nodes read it.
        ParsedRules::read(&parsed.file, &String::from_utf8_lossy(&json), &mut NoFiles)?;

        let digest = Digest::of(&json);
        let mut chunks = Chunks::default();
        let mut files = BTreeMap::new();
        for file in parsed.rules.files() {
            let Some(bytes) = contents.get(&file) else {
                let cause = format!("{file} is not here");
                return Err(vec![Diagnostic::new(
                    &parsed.file,
                    0,
                    cause,
                    "name it by its path",
                )]);
            };
            files.insert(file, chunks.add(Bytes::from_owner(bytes.clone())));
        }
        let rules = chunks.add(json.into());
        Ok(Self {
            manifest: chunks.add_json(&Manifest { rules, files }),
            parsed,
            digest,
            chunks,
        })
    }

    pub(super) fn release(&self, version: u64) -> Release {
        Release {
            version,
            digest: self.digest,
            tenants: self.parsed.rules.tenants.len(),
            manifest: self.manifest,
        }
    }
}

//! A change to the rules, with all that is needed to try it more than once.

use std::borrow::Cow;
use std::path::PathBuf;

use super::environment::Environment;
use super::request::{Author, TenantLock};
use super::source::{Contents, Source};
use crate::diagnostic::Diagnostic;
use crate::rules::{Names, ParsedRules, Patch, RuleSet};
use crate::state::{Fingerprint, Options};

pub(super) struct Job {
    /// What to call it in logs and errors.
    pub name: String,
    pub work: Work,
    pub options: Options,
    pub author: Author,
    /// Set if it was sent to one tenant on a condition.
    pub lock: Option<TenantLock>,
    /// Its files. Uploads expire, so a job keeps its own hold on them.
    pub contents: Contents,
    /// Set if this job counts as a try of the rule file. A push of that file does too.
    pub file_hash: Option<Fingerprint>,
}

pub(super) enum Work {
    Whole(Whole),
    /// Some tenants and pools.
    Part(Patch),
}

pub(super) struct Whole {
    pub parsed: ParsedRules,
    /// The path and text of the settings' `rules`. What it names is read again at each retry.
    pub rule_file: Option<(PathBuf, String)>,
    /// What has been changed since this set was offered, and so stays as it serves.
    pub overtaken: Names,
}

impl Work {
    pub fn whole(parsed: ParsedRules) -> Self {
        Self::Whole(Whole {
            parsed,
            rule_file: None,
            overtaken: Names::default(),
        })
    }
}

impl Job {
    /// The tenants and pools that it is about, unless that is all of them.
    pub fn names(&self) -> Option<Names> {
        match &self.work {
            Work::Whole(_) => None,
            Work::Part(patch) => Some(patch.names()),
        }
    }

    /// The rules that it brings.
    pub fn written(&self) -> Cow<'_, RuleSet> {
        match &self.work {
            Work::Whole(whole) => Cow::Borrowed(&whole.parsed.rules),
            Work::Part(patch) => Cow::Owned(patch.written()),
        }
    }

    /// The whole rule set that it asks for, given what serves.
    pub fn rules(&self, active: &RuleSet) -> ParsedRules {
        match &self.work {
            Work::Part(patch) => patch.applied_to(active),
            Work::Whole(whole) => {
                let mut parsed = whole.parsed.clone();
                let later = Patch::copied_from(active, &whole.overtaken);
                if !later.is_empty() {
                    later.lay_over(&mut parsed);
                }
                parsed
            }
        }
    }

    pub fn collect_uploads(&mut self, environment: &impl Environment) {
        for digest in self.written().files() {
            if let Some(bytes) = environment.upload(&digest) {
                self.contents.insert(digest, bytes);
            }
        }
    }

    pub fn read_named_files(
        &mut self,
        environment: &impl Environment,
    ) -> Result<(), Vec<Diagnostic>> {
        if let Work::Whole(whole) = &mut self.work
            && let Some((path, text)) = &whole.rule_file
        {
            let source = Source::from_text(environment.files(), path, text.clone());
            self.contents = source.contents;
            self.file_hash = self.file_hash.map(|_| source.written.fingerprint());
            whole.parsed = source.parsed?;
        }
        Ok(())
    }
}

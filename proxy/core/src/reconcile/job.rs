//! A change to the rules, with all that is needed to try it more than once.

use std::path::PathBuf;

use super::environment::Environment;
use super::source::{Contents, Source, WrittenRules};
use crate::diagnostic::Diagnostic;
use crate::rules::ParsedRules;
use crate::snapshot::Snapshot;
use crate::state::{Fingerprint, Options};

/// A change that a client of the admin API asks for.
#[derive(Clone, Debug)]
pub enum Change {
    /// A whole rule set.
    Pushed(WrittenRules),
    /// One tenant's table; `None` removes the tenant.
    Tenant { name: String, text: Option<String> },
}

pub(super) enum Origin {
    Api(Change),
    /// The settings' `rules`, as it was read. What it names is read again at each try.
    RuleFile {
        path: PathBuf,
        text: String,
    },
}

pub(super) struct Job {
    pub origin: Origin,
    pub options: Options,
    /// Its files. Uploads expire, so a job keeps its own hold on them.
    pub contents: Contents,
    /// Set if this job counts as a try of the rule file. A push of that file does too.
    pub file_hash: Option<Fingerprint>,
}

impl Job {
    /// What to call it in logs and errors.
    pub fn name(&self) -> String {
        match &self.origin {
            Origin::Api(Change::Pushed(written)) => written.name.clone(),
            Origin::Api(Change::Tenant { name, .. }) => format!("tenant {name}"),
            Origin::RuleFile { path, .. } => path.display().to_string(),
        }
    }

    /// The whole rule set that it asks for, given what serves and the files as they are now.
    pub fn parse(
        &mut self,
        active: &Snapshot,
        environment: &impl Environment,
    ) -> Result<ParsedRules, Vec<Diagnostic>> {
        let parsed = match &self.origin {
            Origin::Api(Change::Pushed(written)) => written.parse()?,
            Origin::Api(Change::Tenant { .. }) if active.digest.is_none() => {
                let cause = "there is no rule set to change";
                let fix = "apply a whole one first";
                return Err(vec![Diagnostic::new(&self.name(), 0, cause, fix)]);
            }
            Origin::Api(Change::Tenant { name, text }) => {
                ParsedRules::with_tenant(&active.rules, name, text.as_deref())?
            }
            Origin::RuleFile { path, text } => {
                let source = Source::from_text(environment.files(), path, text.clone());
                self.contents = source.contents;
                self.file_hash = Some(source.written.fingerprint());
                source.parsed?
            }
        };
        for digest in parsed.rules.files() {
            if let Some(bytes) = environment.upload(&digest) {
                self.contents.insert(digest, bytes);
            }
        }
        Ok(parsed)
    }
}

/// The jobs that failed for a reason that may pass. There is at most one, since each change
/// replaces whatever was waiting before it.
#[derive(Default)]
pub(super) struct PendingJobs(Option<Job>);

impl PendingJobs {
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// The hash of the rule file, if a try of it is waiting.
    pub fn file_hash(&self) -> Option<Fingerprint> {
        self.0.as_ref()?.file_hash
    }

    pub fn add(&mut self, mut job: Job) {
        job.options.is_retry = true;
        self.0 = Some(job);
    }

    /// Takes a job out to retry it.
    pub fn take(&mut self) -> Option<Job> {
        self.0.take()
    }

    /// A later change has been made, so these are no longer wanted.
    pub fn cancel_all(&mut self) {
        self.0 = None;
    }

    pub fn cancel_rule_file(&mut self) {
        if self.file_hash().is_some() {
            self.0 = None;
        }
    }
}

//! The settings' `rules` file, which is applied only if it has changed since it was last tried.
//!
//! That is what keeps a restart or a reload from undoing a later push. The file counts as tried
//! once its job has ended: it was applied, it failed for good, or a later change replaced it. Its
//! hash is then saved with the gates. While the job is only pending, a restart tries it again.
//! Changes to single tenants do not replace it. They are saved as exceptions to it.

use super::Reconciler;
use super::environment::{Environment, Event};
use super::job::{Job, Whole, Work};
use super::request::Author;
use super::source::{Source, WrittenRules, read_text};
use crate::diagnostic::Diagnostic;
use crate::rules::Names;
use crate::state::{ApplyOutcome, Disk, Fingerprint, Options, Report, Runtime, Tried};

impl<D: Disk, R: Runtime, E: Environment> Reconciler<D, R, E> {
    /// Gives nothing if there is no rule file, or it is as it was when it was last tried.
    pub(super) fn apply_rule_file(&mut self) -> Option<Report> {
        let path = self.config.rule_file.clone()?;
        let name = path.display().to_string();
        self.watcher.mark_seen(self.environment.files(), &path);
        let source = match Source::read(self.environment.files(), &path) {
            Ok(source) => source,
            Err(errors) => return Some(self.refuse_unreadable(&name, errors)),
        };
        let written = source.written;
        self.watcher.follow(&path, &written);
        let hash = written.fingerprint();
        if self.pending.file_hash() == Some(hash) {
            return None;
        }
        if self.was_tried(&written, hash) {
            for missing in written.missing() {
                self.environment.log(Event::NamedFileMissing(missing));
            }
            // The file was put back, so what it held in between is no longer wanted.
            self.pending.cancel_rule_file();
            return None;
        }
        let parsed = match source.parsed {
            Ok(parsed) => parsed,
            Err(errors) => return Some(self.refuse_unreadable(&name, errors)),
        };
        // The same text goes on from where it was, after a restart or when a file that it names
        // arrives.
        let last_try = self.controller.gates().last_try();
        let owed_except = last_try
            .filter(|tried| tried.hash.text == hash.text && self.controller.has_rules())
            .and_then(|tried| tried.owed_except.clone());
        let is_pending = (self.pending.file_hash()).is_some_and(|it| it.text == hash.text);
        let options = Options {
            is_retry: is_pending || owed_except.is_some(),
            max_withdrawals: self.config.max_withdrawals,
            ..Options::default()
        };
        let job = Job {
            name,
            work: Work::Whole(Whole {
                parsed,
                rule_file: Some((path, written.text)),
                overtaken: owed_except.unwrap_or_default(),
            }),
            options,
            author: Author::rule_file(),
            lock: None,
            contents: source.contents,
            file_hash: Some(hash),
        };
        Some(self.first_attempt(job))
    }

    fn refuse_unreadable(&mut self, name: &str, errors: Vec<Diagnostic>) -> Report {
        let author = Author::rule_file();
        self.refuse(
            name,
            &author,
            ApplyOutcome::Rejected,
            errors,
            Options::default(),
        )
    }

    /// Call it before `names` are changed. In the other order, a crash could leave the rule file
    /// owed without exceptions, and the restart would undo the change with it.
    pub(super) fn spare_from_rule_file(&mut self, names: &Names) {
        let mut tried = match self.pending.file_hash().zip(self.pending.whole()) {
            Some((hash, whole)) => Some(Tried {
                hash,
                owed_except: Some(whole.overtaken.clone()),
            }),
            None => self.controller.gates().last_try().cloned(),
        };
        if let Some(exceptions) = tried.as_mut().and_then(|it| it.owed_except.as_mut()) {
            exceptions.add(names);
            self.controller.set_last_try(tried);
        }
    }

    /// The rule file's hash, if `pushed` is that very file and it has not been tried. The push then
    /// counts as its try; otherwise the next restart would undo later pushes with it.
    pub(super) fn hash_if_untried_rule_file(&self, pushed: &WrittenRules) -> Option<Fingerprint> {
        let path = self.config.rule_file.as_ref()?;
        let text = read_text(self.environment.files(), path).ok()?;
        if text != pushed.text {
            return None;
        }
        let hash = pushed.fingerprint();
        if self.was_tried(pushed, hash) {
            return None;
        }
        let on_disk = Source::from_text(self.environment.files(), path, text);
        (on_disk.written.fingerprint() == hash).then_some(hash)
    }

    /// Whether a path in the rule file leads nowhere, which is most often a misspelling.
    pub(super) fn names_missing_file(&self) -> bool {
        let path = self.config.rule_file.as_ref();
        let source = path.and_then(|path| Source::read(self.environment.files(), path).ok());
        source.is_some_and(|source| source.written.missing().next().is_some())
    }

    fn was_tried(&self, written: &WrittenRules, hash: Fingerprint) -> bool {
        let last_try = self.controller.gates().last_try();
        let Some(Tried {
            hash: last,
            owed_except: None,
        }) = last_try
        else {
            return false;
        };
        // A named file that has gone is no change: the state directory has its own copy.
        let has_same_files = hash.files == last.files || written.missing().next().is_some();
        // With nothing in service there is nothing to undo, so the file is always tried.
        self.controller.has_rules() && hash.text == last.text && has_same_files
    }
}

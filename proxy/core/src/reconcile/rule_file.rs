//! The settings' `rules` file, which is applied only if it has changed since it was last tried.
//!
//! That is what keeps a restart or a reload from undoing a later push. The file counts as tried
//! once its job has ended: it was applied, it failed for good, or a later change replaced it. Its
//! hash is then saved with the gates. While the job is only pending, a restart tries it again.

use super::Reconciler;
use super::environment::{Environment, Event};
use super::job::{Job, Origin};
use super::source::{Contents, Source, WrittenRules, read_text};
use crate::state::{Disk, Fingerprint, Options, Report, Runtime};

impl<D: Disk, R: Runtime, E: Environment> Reconciler<D, R, E> {
    /// Gives nothing if there is no rule file, or it is as it was when it was last tried.
    pub(super) fn apply_rule_file(&mut self) -> Option<Report> {
        let path = self.config.rule_file.clone()?;
        self.watcher.mark_seen(self.environment.files(), &path);
        let source = match Source::read(self.environment.files(), &path) {
            Ok(source) => source,
            Err(errors) => {
                let name = path.display().to_string();
                let options = Options::default();
                return Some(self.attempt(&name, Err(errors), &Contents::new(), options));
            }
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
        let text = written.text;
        let job = Job {
            origin: Origin::RuleFile { path, text },
            options: Options::default(),
            contents: source.contents,
            file_hash: Some(hash),
        };
        Some(self.first_attempt(job, source.parsed))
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

    fn was_tried(&self, written: &WrittenRules, hash: Fingerprint) -> bool {
        let Some(last) = self.controller.gates().last_file_hash() else {
            return false;
        };
        // A named file that has gone is no change: the state directory has its own copy.
        let has_same_files = hash.files == last.files || written.missing().next().is_some();
        // With nothing in service there is nothing to undo, so the file is always tried.
        self.controller.has_rules() && hash.text == last.text && has_same_files
    }
}

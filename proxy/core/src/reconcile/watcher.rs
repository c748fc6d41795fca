//! Notices changes to the rule file, and to the files that it names.
//!
//! It looks at paths, not open files, so it follows a ConfigMap's symlink swap as well as an edit.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::environment::{FileStamp, FileSystem};
use super::source::{WrittenRules, named_path};

#[derive(Default)]
pub(super) struct Watcher {
    stamps: BTreeMap<PathBuf, Option<FileStamp>>,
}

impl Watcher {
    /// Takes the files as they are now. Call it before reading them, so that no change is missed.
    pub fn mark_seen(&mut self, file_system: &dyn FileSystem, rule_file: &Path) {
        self.stamps.entry(rule_file.into()).or_default();
        for (path, stamp) in &mut self.stamps {
            *stamp = file_system.stamp(path);
        }
    }

    /// Watches the files that `rules` names, and no others but the rule file. One that is new here
    /// was read without a stamp, so it counts as changed and is read once more.
    pub fn follow(&mut self, rule_file: &Path, rules: &WrittenRules) {
        let known = std::mem::take(&mut self.stamps);
        let named = rules.files.keys().map(|name| named_path(rule_file, name));
        for path in named.chain([rule_file.into()]) {
            let stamp = known.get(&path).copied().flatten();
            self.stamps.insert(path, stamp);
        }
    }

    pub fn has_changed(&self, file_system: &dyn FileSystem) -> bool {
        self.stamps
            .iter()
            .any(|(path, stamp)| file_system.stamp(path) != *stamp)
    }
}

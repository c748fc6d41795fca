//! The history of changes, on disk. Nothing waits for it: what the disk refuses stays in memory,
//! and is written later.
//!
//! Each line holds the entries of one commit, so that a torn write loses all of them or none.

use std::collections::VecDeque;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Disk, Store};
use crate::diagnostic::Diagnostic;
use crate::digest::Digest;
use crate::rules::Change;

const LOG: &str = "history/log";
const OLDER_LOG: &str = "history/log.older";
/// The line for the commit that is under way, in case the process ends before it is in the log.
const NEXT_LINE: &str = "history/next";
/// For each of the two logs, and for what waits in memory.
const MAX_LOG_BYTES: usize = 4 << 20;
/// A history that is smaller than this is not what fills a disk, and is never given up.
const PROTECTED_BYTES: usize = 64 << 10;

/// One change to the rules or to a gate.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct HistoryEntry {
    /// RFC 3339, in UTC.
    pub time: String,
    /// The user at the other end of the admin socket, or `rule file`.
    pub actor: String,
    pub reason: Option<String>,
    /// A rule file's path, `request`, `patch`, `tenant NAME`, `rollback to DIGEST`, `gate` or
    /// `ungate`.
    pub source: String,
    /// As in an apply's report. A gate that is set by hand is `gated`, and one that is lifted is
    /// `ungated`.
    pub outcome: String,
    /// The version that served afterwards.
    pub version: u64,
    /// The digest that served afterwards.
    pub digest: Option<Digest>,
    /// Withdrawals come first.
    pub changes: Vec<Change>,
    /// How many changes there are beyond those listed.
    pub more_changes: usize,
    /// How many tenants it takes something from.
    pub withdraws_from: usize,
    /// The first few.
    pub errors: Vec<Diagnostic>,
}

/// The history as it is stored, oldest first. Reading it takes long enough to do elsewhere.
pub struct HistoryText(Vec<u8>);

impl HistoryText {
    /// Newest first. A damaged line is passed over.
    pub fn entries(&self) -> impl Iterator<Item = HistoryEntry> {
        self.0.rsplit(|byte| *byte == b'\n').flat_map(|line| {
            let entries: Vec<HistoryEntry> = serde_json::from_slice(line).unwrap_or_default();
            entries.into_iter().rev()
        })
    }
}

#[derive(Default)]
pub(super) struct Journal {
    /// The lines that the disk has yet to take, oldest first.
    unsaved: VecDeque<Vec<u8>>,
    has_next_line: bool,
}

/// It starts with the line break, which also ends whatever a torn write left before it.
fn to_line(entries: &[HistoryEntry]) -> Vec<u8> {
    let mut line = vec![b'\n'];
    serde_json::to_writer(&mut line, entries).expect("an entry is plain JSON");
    line
}

impl<D: Disk> Store<D> {
    /// Finds the entries of a commit that the last process made, and did not live to record.
    pub(in crate::state) fn recover_history(&mut self, version: u64, digest: Digest) {
        let Ok(Some(line)) = self.disk.read(NEXT_LINE) else {
            return;
        };
        self.journal.has_next_line = true;
        let entries: Vec<HistoryEntry> = serde_json::from_slice(&line).unwrap_or_default();
        let was_committed = (entries.last())
            .is_some_and(|entry| entry.version == version && entry.digest == Some(digest));
        if !was_committed {
            return;
        }
        let HistoryText(text) = self.history();
        if !text.split(|byte| *byte == b'\n').any(|it| *it == line[1..]) {
            self.journal.unsaved.push_back(line);
        }
    }

    /// Call it before a commit, with what [`Store::record`] will be given if that succeeds.
    pub(in crate::state) fn announce(&mut self, entries: &[HistoryEntry]) {
        if !entries.is_empty() {
            self.save_history();
            self.journal.has_next_line = true;
            let _ = self.disk.write(NEXT_LINE, &to_line(entries));
        }
    }

    pub(in crate::state) fn record(&mut self, entries: &[HistoryEntry]) {
        if !entries.is_empty() {
            self.journal.unsaved.push_back(to_line(entries));
        }
        self.save_history();
        if self.journal.has_next_line {
            self.journal.has_next_line = self.disk.remove(NEXT_LINE).is_err();
        }
        let unsaved = &mut self.journal.unsaved;
        let mut bytes: usize = unsaved.iter().map(Vec::len).sum();
        while bytes > MAX_LOG_BYTES
            && let Some(oldest) = unsaved.pop_front()
        {
            bytes -= oldest.len();
        }
    }

    /// Gives up the older part of the history, if all of it has the `bytes` that are needed. Gives
    /// whether it did.
    pub(in crate::state) fn drop_oldest_log(&mut self, bytes: usize) -> bool {
        let mut logs = self.disk.list_history().unwrap_or_default();
        logs.retain(|(name, _)| name == LOG || name == OLDER_LOG);
        let has_enough =
            logs.iter().map(|(_, size)| size).sum::<usize>() >= bytes.max(PROTECTED_BYTES);
        let oldest = logs
            .iter()
            .map(|(name, _)| name)
            .max_by_key(|name| *name == OLDER_LOG);
        has_enough && oldest.is_some_and(|name| self.disk.remove(name).is_ok())
    }

    pub(in crate::state) fn is_history_saved(&self) -> bool {
        self.journal.unsaved.is_empty()
    }

    pub(in crate::state) fn save_history(&mut self) {
        while let Some(line) = self.journal.unsaved.front() {
            let Ok(size) = self.disk.append(LOG, line) else {
                return;
            };
            let is_new_file = size == line.len();
            self.journal.unsaved.pop_front();
            let _ = self.disk.sync(LOG);
            if size > MAX_LOG_BYTES && self.disk.remove(OLDER_LOG).is_ok() {
                let _ = self.disk.swap(LOG, OLDER_LOG);
            }
            if is_new_file {
                let _ = self.disk.sync_names();
            }
        }
    }

    pub(in crate::state) fn history(&self) -> HistoryText {
        let read = |name| self.disk.read(name).ok().flatten().unwrap_or_default();
        let mut text = [OLDER_LOG, LOG].map(read).concat();
        text.extend(self.journal.unsaved.iter().flatten());
        HistoryText(text)
    }
}

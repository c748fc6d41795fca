//! The state directory. Every change to it is one rename, so a crash leaves the old state or the
//! new one.

mod gate_space;
mod journal;
mod kept;

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use self::journal::Journal;
pub use self::journal::{HistoryEntry, HistoryText};
pub(super) use self::kept::Kept;
use super::file_header::{add_header, check_header};
use super::gates::GateTable;
use super::runtime::FileSource;
use super::versions::Versions;
use crate::digest::Digest;
use crate::rules::{ParsedRules, RuleSet};

pub const RULES: &str = "rules.retained";
pub const GATES: &str = "gates";
pub const MODULES: &str = "modules";
pub const HISTORY: &str = "history";
/// An empty file, which shows that this directory has held rules.
const RULES_EXPECTED: &str = "rules.expected";
/// Gates that were set by hand during a long apply, and may not be in `gates` yet.
const EARLY_GATES: &str = "gates.early";
const NEXT_EARLY_GATES: &str = "gates.early.next";
const NEXT_RULES: &str = "rules.next";
/// As large as `gates`. New gates are written over it and the two change places, which takes no
/// free space.
const SPARE_GATES: &str = "gates.spare";

/// Files by their names inside the state directory. Nothing is durable until it is synced.
pub trait Disk {
    fn read(&self, name: &str) -> io::Result<Option<Vec<u8>>>;
    /// False also if that cannot be told.
    fn has(&self, name: &str) -> bool {
        matches!(self.read(name), Ok(Some(_)))
    }
    /// Creates the file, or overwrites it in place so that it keeps its blocks.
    fn write(&mut self, name: &str, bytes: &[u8]) -> io::Result<()>;
    /// Creates the file if need be. Gives its size afterwards.
    fn append(&mut self, name: &str, bytes: &[u8]) -> io::Result<usize>;
    /// Creates or grows the file, so that writing this much over it needs no free space.
    fn allocate(&mut self, name: &str, size: usize) -> io::Result<()>;
    /// Gives a file that will never be written again a second name, which must be free.
    fn link(&mut self, from: &str, to: &str) -> io::Result<()>;
    fn sync(&mut self, name: &str) -> io::Result<()>;
    /// Syncs each of them, in any order.
    fn sync_each(&mut self, names: &[String]) -> io::Result<()> {
        names.iter().try_for_each(|name| self.sync(name))
    }
    /// Makes all creations, renames and removals durable.
    fn sync_names(&mut self) -> io::Result<()>;
    /// Gives the file `from` the name `to`, in one step. A file that had that name takes `from`,
    /// where the system can.
    fn swap(&mut self, from: &str, to: &str) -> io::Result<()>;
    /// Succeeds if there is no such file.
    fn remove(&mut self, name: &str) -> io::Result<()>;
    /// The names of the files in `modules/`, with that prefix.
    fn list_modules(&self) -> io::Result<Vec<String>>;
    /// The names of the files in `history/`, with that prefix, and their sizes.
    fn list_history(&self) -> io::Result<Vec<(String, usize)>>;
}

/// A state file that cannot be trusted.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{file} {cause}")]
pub struct CorruptState {
    pub file: String,
    pub cause: String,
}

pub(super) struct Retained {
    pub versions: Versions,
    pub digest: Digest,
    pub rules: RuleSet,
}

/// What [`Store::reset`] did.
pub struct Reset {
    /// The new names of the files that it moved aside.
    pub moved: Vec<String>,
    pub gates: GateTable,
    /// Whether anything was wrong. If so, the directory now holds no rules.
    pub was_damaged: bool,
    /// The gates themselves were damaged or missing, so `gates` may lack some.
    pub may_have_lost_gates: bool,
}

pub struct Store<D> {
    disk: D,
    /// The files in `modules/` that were checked or written by this process.
    stored: BTreeSet<Digest>,
    /// The payload size that both `gates` and its spare already have room for.
    gate_space: usize,
    /// The payload size that this process has set aside beyond those two files.
    reserved: usize,
    are_rules_expected: bool,
    /// How many earlier rule sets to keep.
    kept_count: usize,
    journal: Journal,
}

fn module_name(digest: &Digest) -> String {
    format!("{MODULES}/{}", digest.hex())
}

pub(super) fn is_disk_full(error: &io::Error) -> bool {
    use io::ErrorKind::{QuotaExceeded, StorageFull};
    matches!(error.kind(), StorageFull | QuotaExceeded)
}

fn corrupt(file: &str, cause: impl Into<String>) -> CorruptState {
    CorruptState {
        file: file.into(),
        cause: cause.into(),
    }
}

/// Also gives the size of the payload.
fn read_gates(name: &str, file: &[u8]) -> Result<(GateTable, usize), CorruptState> {
    let payload = check_header("gates", file).map_err(|cause| corrupt(name, cause))?;
    match GateTable::from_lines(payload) {
        (gates, true) => Ok((gates, payload.len())),
        (_, false) => Err(corrupt(name, "holds gates that this namegate cannot read")),
    }
}

impl<D: Disk> Store<D> {
    pub fn new(disk: D) -> Self {
        Self {
            disk,
            stored: BTreeSet::new(),
            gate_space: 0,
            reserved: 0,
            are_rules_expected: false,
            kept_count: 0,
            journal: Journal::default(),
        }
    }

    fn read(&self, name: &str) -> Result<Option<Vec<u8>>, CorruptState> {
        self.disk
            .read(name)
            .map_err(|error| corrupt(name, format!("cannot be read: {error}")))
    }

    /// Reads and checks everything, and writes nothing.
    pub(super) fn load(&mut self) -> Result<(Option<Retained>, GateTable), CorruptState> {
        let retained = self.load_rules()?;
        Ok((retained, self.load_gates()?))
    }

    /// Writes the gates that cannot wait for the thread that owns `gates`. It is the one write that
    /// may go on beside another [`Store`] of the same directory.
    pub fn save_early_gates(&mut self, gates: &GateTable) -> io::Result<()> {
        self.disk.remove(NEXT_EARLY_GATES)?;
        (self.disk).write(NEXT_EARLY_GATES, &add_header("gates", &gates.to_lines()))?;
        self.disk.sync(NEXT_EARLY_GATES)?;
        self.disk.swap(NEXT_EARLY_GATES, EARLY_GATES)?;
        self.disk.sync_names()
    }

    /// Call it once `gates` holds them.
    pub fn remove_early_gates(&mut self) -> io::Result<()> {
        if self.disk.read(EARLY_GATES)?.is_none() {
            return Ok(());
        }
        self.disk.remove(NEXT_EARLY_GATES)?;
        self.disk.remove(EARLY_GATES)?;
        self.disk.sync_names()
    }

    pub fn load_early_gates(&self) -> Result<GateTable, CorruptState> {
        match self.read(EARLY_GATES)? {
            Some(file) => Ok(read_gates(EARLY_GATES, &file)?.0),
            None => Ok(GateTable::default()),
        }
    }

    fn read_rules(&self, name: &str) -> Result<Option<Retained>, CorruptState> {
        let Some(file) = self.read(name)? else {
            return Ok(None);
        };
        let payload = check_header("rules", &file).map_err(|cause| corrupt(name, cause))?;
        let unusable = |why: &str| {
            corrupt(
                name,
                format!("holds rules that this namegate cannot use: {why}"),
            )
        };
        let (versions, json) = str::from_utf8(payload)
            .ok()
            .and_then(|text| text.split_once('\n'))
            .ok_or_else(|| unusable("no text"))?;
        let versions =
            serde_json::from_str(versions).map_err(|error| unusable(&error.to_string()))?;
        let parsed = ParsedRules::read_retained(RULES, json)
            .map_err(|diagnostics| unusable(&diagnostics[0].cause))?;
        if let Some(error) = parsed.diagnostics.first() {
            return Err(unusable(&error.cause));
        }
        Ok(Some(Retained {
            versions,
            digest: Digest::of(json.as_bytes()),
            rules: parsed.rules,
        }))
    }

    fn load_rules(&mut self) -> Result<Option<Retained>, CorruptState> {
        self.are_rules_expected = self.read(RULES_EXPECTED)?.is_some();
        let Some(retained) = self.read_rules(RULES)? else {
            return if self.are_rules_expected {
                Err(corrupt(
                    RULES,
                    "is missing, and this directory has held rules",
                ))
            } else {
                Ok(None)
            };
        };
        for digest in retained.rules.files() {
            let name = module_name(&digest);
            match self.read(&name)? {
                Some(bytes) if Digest::of(&bytes) == digest => self.stored.insert(digest),
                Some(_) => return Err(corrupt(&name, "was altered: it does not match its name")),
                None => return Err(corrupt(&name, "is missing, and the retained rules use it")),
            };
        }
        Ok(Some(retained))
    }

    fn load_gates(&mut self) -> Result<GateTable, CorruptState> {
        let Some(file) = self.read(GATES)? else {
            // The gates are written before the first rules are, so rules without them have lost
            // something.
            return if self.read(RULES)?.is_some() {
                Err(corrupt(GATES, "is missing"))
            } else {
                Ok(GateTable::default())
            };
        };
        let (gates, space) = read_gates(GATES, &file)?;
        let spare = self
            .disk
            .read(SPARE_GATES)
            .ok()
            .flatten()
            .unwrap_or_default();
        self.gate_space = if spare.len() >= file.len() { space } else { 0 };
        Ok(gates)
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.disk.has(name)
    }

    /// Whether a restart would read exactly these gates.
    pub(super) fn holds_gates(&self, gates: &GateTable) -> bool {
        let file = self.disk.read(GATES).ok().flatten().unwrap_or_default();
        read_gates(GATES, &file).is_ok_and(|(stored, _)| stored == *gates)
    }

    pub fn file(&self, digest: &Digest) -> Option<Arc<[u8]>> {
        if !self.has_file(digest) {
            return None;
        }
        let bytes = self.disk.read(&module_name(digest)).ok()??;
        Some(bytes.into())
    }

    pub fn has_file(&self, digest: &Digest) -> bool {
        self.stored.contains(digest)
    }

    pub(super) fn files_other_than(&self, in_use: &BTreeSet<Digest>) -> Vec<Digest> {
        self.stored.difference(in_use).copied().collect()
    }

    /// Saves the files that it lacks. All are written before any is synced, so that many small ones
    /// share the disk's flushes. [`Self::remove_unused`] clears up after a failure.
    pub(super) fn save_files(
        &mut self,
        wanted: &BTreeSet<Digest>,
        files: FileSource<'_>,
    ) -> io::Result<()> {
        let lacking: Vec<Digest> = wanted.difference(&self.stored).copied().collect();
        let staged: Vec<String> = lacking.iter().map(|it| module_name(it) + ".next").collect();
        for (digest, name) in lacking.iter().zip(&staged) {
            let Some(bytes) = files(digest) else {
                return Err(io::Error::other(format!("{digest} was not uploaded")));
            };
            // As in `write_new`.
            self.disk.remove(name)?;
            self.write_making_room(name, &bytes)?;
        }
        self.disk.sync_each(&staged)?;
        for (digest, name) in lacking.into_iter().zip(&staged) {
            self.disk.swap(name, &module_name(&digest))?;
            self.stored.insert(digest);
        }
        Ok(())
    }

    fn write_new(&mut self, name: &str, bytes: &[u8]) -> io::Result<()> {
        // After a crash, an old file of this name may still be what the disk knows by another.
        self.disk.remove(name)?;
        let written = self
            .write_making_room(name, bytes)
            .and_then(|()| self.disk.sync(name));
        if written.is_err() {
            let _ = self.disk.remove(name);
        }
        written
    }

    /// Writes the next rules beside the retained ones. A restart does not see them yet.
    pub(super) fn stage_rules(&mut self, file: &[u8]) -> io::Result<()> {
        self.write_new(NEXT_RULES, file)?;
        // The modules that they use must be durable before they are.
        self.disk.sync_names()
    }

    /// Makes the staged rules the retained ones. Called again, it undoes that.
    pub(super) fn swap_rules(&mut self) -> io::Result<()> {
        self.disk.swap(NEXT_RULES, RULES)
    }

    /// From now on, missing rules are damage, and no longer a new node. Call it once rules are
    /// durable. If the disk refuses, the next commit tries again.
    pub(super) fn expect_rules(&mut self) {
        if !self.are_rules_expected {
            self.are_rules_expected = (self.write_making_room(RULES_EXPECTED, b""))
                .and_then(|()| self.disk.sync_names())
                .is_ok();
        }
    }

    pub(super) fn remove_rules(&mut self) -> io::Result<()> {
        self.disk.remove(RULES)
    }

    pub(super) fn sync_names(&mut self) -> io::Result<()> {
        self.disk.sync_names()
    }

    /// Removes all but what the retained rules use. What it cannot remove now goes after the next
    /// apply.
    pub(super) fn remove_unused(&mut self, in_use: &BTreeSet<Digest>) {
        self.stored.retain(|digest| in_use.contains(digest));
        let kept: BTreeSet<String> = in_use.iter().map(module_name).collect();
        for name in self.disk.list_modules().unwrap_or_default() {
            if !kept.contains(&name) {
                let _ = self.disk.remove(&name);
            }
        }
        let _ = self.disk.remove(NEXT_RULES);
    }

    /// Moves damaged files aside, as `NAME.damaged-SUFFIX`, and keeps the gates that can be read.
    ///
    /// Damaged gates take the rules with them: those rules may grant what a lost gate had stopped.
    pub fn reset(&mut self, suffix: &str) -> io::Result<Reset> {
        let mut suspect = Vec::new();
        let mut salvage = |name: &str, disk: &D| {
            suspect.push(name.to_owned());
            GateTable::from_lines(&disk.read(name).ok().flatten().unwrap_or_default()).0
        };
        let mut gates = (self.load_gates()).unwrap_or_else(|_| salvage(GATES, &self.disk));
        let early = (self.load_early_gates()).unwrap_or_else(|_| salvage(EARLY_GATES, &self.disk));
        early.gates().for_each(|gate| gates.add(gate));
        let may_have_lost_gates = !suspect.is_empty();
        match self.load_rules() {
            Ok(_) if suspect.is_empty() => {
                return Ok(Reset {
                    moved: Vec::new(),
                    gates,
                    was_damaged: false,
                    may_have_lost_gates,
                });
            }
            Err(corrupt) if corrupt.file != RULES => suspect.insert(0, corrupt.file),
            _ => {}
        }
        suspect.insert(0, RULES.into());
        gates.set_last_try(None);
        let mut moved = Vec::new();
        for name in suspect {
            if !matches!(self.disk.read(&name), Ok(None)) {
                let aside = format!("{}.damaged-{suffix}", name.replace('/', "-"));
                self.disk.swap(&name, &aside)?;
                moved.push(aside);
            }
        }
        self.save_gates(&gates)?;
        self.disk.remove(RULES_EXPECTED)?;
        self.disk.sync_names()?;
        Ok(Reset {
            moved,
            gates,
            was_damaged: true,
            may_have_lost_gates,
        })
    }
}

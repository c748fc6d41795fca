//! The state directory. Every change to it is one rename, so a crash leaves the old state or the
//! new one.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use super::file_header::{add_header, check_header};
use super::gates::GateTable;
use super::versions::Versions;
use crate::digest::Digest;
use crate::rules::{NoFiles, ParsedRules, RuleSet};

pub const RULES: &str = "rules.retained";
pub const GATES: &str = "gates";
pub const MODULES: &str = "modules";
const NEXT_RULES: &str = "rules.next";
/// As large as `gates`. New gates are written over it and the two change places, which takes no
/// free space.
const SPARE_GATES: &str = "gates.spare";
const LEAST_GATE_SPACE: usize = 32 << 10;

/// Files by their names inside the state directory. Nothing is durable until it is synced.
pub trait Disk {
    fn read(&self, name: &str) -> io::Result<Option<Vec<u8>>>;
    /// Creates the file, or overwrites it in place so that it keeps its blocks.
    fn write(&mut self, name: &str, bytes: &[u8]) -> io::Result<()>;
    fn sync(&mut self, name: &str) -> io::Result<()>;
    /// Makes all creations, renames and removals durable.
    fn sync_names(&mut self) -> io::Result<()>;
    /// Gives the file `from` the name `to`, in one step. A file that had that name takes `from`,
    /// where the system can.
    fn swap(&mut self, from: &str, to: &str) -> io::Result<()>;
    /// Succeeds if there is no such file.
    fn remove(&mut self, name: &str) -> io::Result<()>;
    /// The names of the files in `modules/`, with that prefix.
    fn list_modules(&self) -> io::Result<Vec<String>>;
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

pub struct Store<D> {
    disk: D,
    /// The files in `modules/` that were checked or written by this process.
    stored: BTreeSet<Digest>,
    /// The payload size that both `gates` and its spare already have room for.
    gate_space: usize,
}

fn module_name(digest: &Digest) -> String {
    format!("{MODULES}/{}", digest.hex())
}

fn corrupt(file: &str, cause: impl Into<String>) -> CorruptState {
    CorruptState {
        file: file.into(),
        cause: cause.into(),
    }
}

impl<D: Disk> Store<D> {
    pub fn new(disk: D) -> Self {
        Self {
            disk,
            stored: BTreeSet::new(),
            gate_space: 0,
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

    fn load_rules(&mut self) -> Result<Option<Retained>, CorruptState> {
        let Some(file) = self.read(RULES)? else {
            return Ok(None);
        };
        let payload = check_header("rules", &file).map_err(|cause| corrupt(RULES, cause))?;
        let unusable = |why: &str| {
            corrupt(
                RULES,
                format!("holds rules that this namegate cannot use: {why}"),
            )
        };
        let (versions, json) = str::from_utf8(payload)
            .ok()
            .and_then(|text| text.split_once('\n'))
            .ok_or_else(|| unusable("no text"))?;
        let versions =
            serde_json::from_str(versions).map_err(|error| unusable(&error.to_string()))?;
        let parsed = ParsedRules::read(RULES, json, &mut NoFiles)
            .map_err(|diagnostics| unusable(&diagnostics[0].cause))?;
        if let Some(error) = parsed.diagnostics.first() {
            return Err(unusable(&error.cause));
        }
        for digest in parsed.rules.files() {
            let name = module_name(&digest);
            match self.read(&name)? {
                Some(bytes) if Digest::of(&bytes) == digest => self.stored.insert(digest),
                Some(_) => return Err(corrupt(&name, "was altered: it does not match its name")),
                None => return Err(corrupt(&name, "is missing, and the retained rules use it")),
            };
        }
        Ok(Some(Retained {
            versions,
            digest: Digest::of(json.as_bytes()),
            rules: parsed.rules,
        }))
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
        let payload = check_header("gates", &file).map_err(|cause| corrupt(GATES, cause))?;
        let spare = self
            .disk
            .read(SPARE_GATES)
            .ok()
            .flatten()
            .unwrap_or_default();
        self.gate_space = if spare.len() >= file.len() {
            payload.len()
        } else {
            0
        };
        match GateTable::from_lines(payload) {
            (gates, true) => Ok(gates),
            (_, false) => Err(corrupt(GATES, "holds gates that this namegate cannot read")),
        }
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

    pub(super) fn save_file(&mut self, digest: Digest, bytes: &[u8]) -> io::Result<()> {
        let next = format!("{MODULES}/next");
        self.write_new(&next, bytes)?;
        self.disk.swap(&next, &module_name(&digest))?;
        self.stored.insert(digest);
        Ok(())
    }

    fn write_new(&mut self, name: &str, bytes: &[u8]) -> io::Result<()> {
        // After a crash, an old file of this name may still be what the disk knows by another.
        self.disk.remove(name)?;
        let written = self
            .disk
            .write(name, bytes)
            .and_then(|()| self.disk.sync(name));
        if written.is_err() {
            let _ = self.disk.remove(name);
        }
        written
    }

    pub(super) fn save_gates(&mut self, gates: &GateTable) -> io::Result<()> {
        let written = self.write_gates(gates, self.gate_space);
        if written.is_err() && gates.to_lines().len() > self.gate_space {
            // Narrowing a prefix can take dozens of gates. Until they fit, a crash gates too much,
            // not too little.
            let _ = self.write_gates(&gates.by_whole_tenants(), self.gate_space);
        }
        written
    }

    fn write_gates(&mut self, gates: &GateTable, space: usize) -> io::Result<()> {
        let mut payload = gates.to_lines();
        payload.resize(payload.len().max(space), b' ');
        // Until the last change of places is durable, the spare may be the gates.
        self.disk.sync_names()?;
        self.disk
            .write(SPARE_GATES, &add_header("gates", &payload))?;
        self.disk.sync(SPARE_GATES)?;
        self.disk.swap(SPARE_GATES, GATES)?;
        self.disk.sync_names()
    }

    /// Sets aside the space to gate all of `rules`, beside the gates that there are.
    pub(super) fn reserve_gate_space(
        &mut self,
        gates: &GateTable,
        rules: &RuleSet,
    ) -> io::Result<()> {
        let needed = rules.tenants.iter().map(|(name, tenant)| {
            let per_gate = 128 + name.len() + tenant.id.as_ref().map_or(0, |id| id.len());
            let fallbacks = tenant
                .routes
                .iter()
                .filter_map(|(_, route)| route.fallback());
            let pools = tenant.pools.len() + fallbacks.count();
            per_gate * (1 + tenant.addresses.len() + 2 * tenant.routes.len() + pools)
        });
        let needed = (needed.sum::<usize>() + gates.to_lines().len()).max(LEAST_GATE_SPACE);
        if needed > self.gate_space {
            let space = (needed + needed / 4).next_multiple_of(4096);
            // Twice, since each write grows one of the two files.
            self.write_gates(gates, space)?;
            self.write_gates(gates, space)?;
            self.gate_space = space;
        }
        Ok(())
    }

    /// Writes the next rules beside the retained ones. A restart does not see them yet.
    pub(super) fn stage_rules(&mut self, versions: Versions, json: &[u8]) -> io::Result<()> {
        let payload = [&serde_json::to_vec(&versions)?, &b"\n"[..], json].concat();
        self.write_new(NEXT_RULES, &add_header("rules", &payload))?;
        // The modules that they use must be durable before they are.
        self.disk.sync_names()
    }

    /// Makes the staged rules the retained ones. Called again, it undoes that.
    pub(super) fn swap_rules(&mut self) -> io::Result<()> {
        self.disk.swap(NEXT_RULES, RULES)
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
    /// Gives the new names.
    ///
    /// Damaged gates take the rules with them: those rules may grant what a lost gate had stopped.
    pub fn reset(&mut self, suffix: &str) -> io::Result<(Vec<String>, GateTable)> {
        let loaded_gates = self.load_gates();
        let mut suspect = vec![RULES.to_owned()];
        match (self.load_rules(), &loaded_gates) {
            (Ok(_), Ok(gates)) => return Ok((Vec::new(), gates.clone())),
            (Err(corrupt), _) if corrupt.file != RULES => suspect.push(corrupt.file),
            _ => {}
        }
        let mut gates = match loaded_gates {
            Ok(gates) => gates,
            Err(_) => {
                suspect.push(GATES.into());
                let file = self.disk.read(GATES).ok().flatten().unwrap_or_default();
                GateTable::from_lines(&file).0
            }
        };
        gates.set_last_file_hash(None);
        let mut moved = Vec::new();
        for name in suspect {
            if !matches!(self.disk.read(&name), Ok(None)) {
                let aside = format!("{}.damaged-{suffix}", name.replace('/', "-"));
                self.disk.swap(&name, &aside)?;
                moved.push(aside);
            }
        }
        self.save_gates(&gates)?;
        Ok((moved, gates))
    }
}

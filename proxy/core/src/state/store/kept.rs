//! Earlier rule sets, kept for a rollback. They are links to files that were on disk already, and
//! they are the first to go when the disk is full.
//!
//! Each has a number, and up to three kinds of file in `history/`:
//!
//! | name | holds |
//! |---|---|
//! | `NUMBER-rules-DIGEST` | the set, as `rules.retained` held it |
//! | `NUMBER-file-DIGEST` | a module, list or CA file that the next set did not use |
//! | `NUMBER-withdrawn` | the tenants and pools that the next set withdrew |
//!
//! The oldest always goes first. So all that a set needs is under its own number or a higher one,
//! or is in use.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use hashbrown::HashMap;

use super::{Disk, HISTORY, RULES, Store, is_disk_full, module_name};
use crate::digest::Digest;
use crate::rules::{Access, RuleSet, Withdrawal};

/// For all kept sets together. The newest is kept whatever its size.
const MAX_KEPT_BYTES: usize = 1 << 30;

/// An earlier rule set, read back.
pub(in crate::state) struct Kept {
    pub rules: RuleSet,
    pub files: HashMap<Digest, Arc<[u8]>>,
    /// The tenants and pools that were withdrawn since it served.
    pub withdrawn: BTreeSet<Withdrawal>,
}

/// The files that have one number.
#[derive(Default)]
struct Listed {
    digest: Option<Digest>,
    /// The rules come first, so that no set outlasts a part of itself.
    names: Vec<String>,
    bytes: usize,
}

fn kept_name(number: u64, kind: &str, digest: &Digest) -> String {
    format!("{HISTORY}/{number}-{kind}-{}", digest.hex())
}

fn withdrawn_name(number: u64) -> String {
    format!("{HISTORY}/{number}-withdrawn")
}

impl<D: Disk> Store<D> {
    pub(in crate::state) fn set_kept_count(&mut self, count: usize) {
        self.kept_count = count;
    }

    /// Keeps the retained rules, whose digest is `digest`, before others replace them. `retired`
    /// are the files that those do not use.
    pub(in crate::state) fn keep_retained(
        &mut self,
        digest: Digest,
        retired: &[Digest],
        withdrawals: &[Withdrawal],
    ) {
        if self.kept_count > 0 && self.try_to_keep(digest, retired, withdrawals).is_err() {
            // Past a gap, a rollback could not tell what it gives back.
            while self.drop_oldest_kept() {}
        }
    }

    fn try_to_keep(
        &mut self,
        digest: Digest,
        retired: &[Digest],
        withdrawals: &[Withdrawal],
    ) -> io::Result<()> {
        let number = match self.list_kept()?.pop_last() {
            // It is from a commit that failed.
            Some((number, newest)) if newest.digest == Some(digest) => {
                self.remove_all(&newest)?;
                number
            }
            Some((number, _)) => number.saturating_add(1),
            None => 1,
        };
        self.disk
            .link(RULES, &kept_name(number, "rules", &digest))?;
        for file in retired {
            let name = kept_name(number, "file", file);
            self.disk.link(&module_name(file), &name)?;
        }
        // Any other kind shows in a comparison of the two sets.
        let withdrawn: Vec<&Withdrawal> = withdrawals
            .iter()
            .filter(|it| matches!(it.access, Access::Tenant | Access::Pool(_)))
            .collect();
        if !withdrawn.is_empty() {
            let name = withdrawn_name(number);
            self.disk.write(&name, &serde_json::to_vec(&withdrawn)?)?;
            self.disk.sync(&name)?;
        }
        Ok(())
    }

    /// Removes the oldest sets that are too many or too large.
    pub(in crate::state) fn trim_kept(&mut self) {
        let mut listed = self.list_kept().unwrap_or_default();
        let mut bytes: usize = listed.values().map(|set| set.bytes).sum();
        while (listed.len() > self.kept_count || (listed.len() > 1 && bytes > MAX_KEPT_BYTES))
            && let Some((_, oldest)) = listed.pop_first()
            && self.remove_all(&oldest).is_ok()
        {
            bytes -= oldest.bytes;
        }
    }

    /// Writes a file, and gives up kept sets for as long as the disk is too full for it.
    pub(super) fn write_making_room(&mut self, name: &str, bytes: &[u8]) -> io::Result<()> {
        self.making_room(|disk| disk.write(name, bytes))
    }

    pub(super) fn making_room(
        &mut self,
        step: impl Fn(&mut D) -> io::Result<()>,
    ) -> io::Result<()> {
        loop {
            let result = step(&mut self.disk);
            if !result.as_ref().is_err_and(is_disk_full) || !self.drop_oldest_kept() {
                return result;
            }
        }
    }

    /// Newest first.
    pub(in crate::state) fn kept_digests(&self) -> Vec<Digest> {
        let listed = self.list_kept().unwrap_or_default();
        listed.values().rev().filter_map(|set| set.digest).collect()
    }

    /// Fails with what is wrong, in words that follow "the rule set".
    pub(in crate::state) fn load_kept(&self, digest: Digest) -> Result<Kept, String> {
        let listed = (self.list_kept()).map_err(|error| format!("cannot be read: {error}"))?;
        let newest = listed.iter().rfind(|(_, set)| set.digest == Some(digest));
        let (&number, _) = newest.ok_or("is not kept")?;
        let name = kept_name(number, "rules", &digest);
        let retained = match self.read_rules(&name) {
            Ok(Some(retained)) if retained.digest == digest => retained,
            Ok(_) => return Err(format!("is not what {name} holds")),
            Err(corrupt) => return Err(format!("is damaged: {corrupt}")),
        };

        let later = || listed.range(number..).map(|(number, _)| *number);
        let mut files = HashMap::new();
        for file in retained.rules.files() {
            if self.has_file(&file) {
                continue;
            }
            let names = later().map(|number| kept_name(number, "file", &file));
            let bytes = (names.chain([module_name(&file)]))
                .filter_map(|name| self.disk.read(&name).ok()?)
                .find(|bytes| Digest::of(bytes) == file)
                .ok_or_else(|| format!("uses the file {file}, which is not kept"))?;
            files.insert(file, bytes.into());
        }
        let mut withdrawn = BTreeSet::new();
        for name in later().map(withdrawn_name) {
            if let Some(json) = self.read(&name).map_err(|it| format!("is damaged: {it}"))? {
                let list: Vec<Withdrawal> = serde_json::from_slice(&json)
                    .map_err(|error| format!("is damaged: {name}: {error}"))?;
                withdrawn.extend(list);
            }
        }
        Ok(Kept {
            rules: retained.rules,
            files,
            withdrawn,
        })
    }

    /// Gives whether one went.
    fn drop_oldest_kept(&mut self) -> bool {
        let oldest = self.list_kept().unwrap_or_default().pop_first();
        oldest.is_some_and(|(_, oldest)| self.remove_all(&oldest).is_ok())
    }

    fn remove_all(&mut self, set: &Listed) -> io::Result<()> {
        set.names.iter().try_for_each(|name| self.disk.remove(name))
    }

    fn list_kept(&self) -> io::Result<BTreeMap<u64, Listed>> {
        let mut all: BTreeMap<u64, Listed> = BTreeMap::new();
        for (name, bytes) in self.disk.list_history()? {
            let Some((number, rest)) = name[HISTORY.len() + 1..].split_once('-') else {
                continue;
            };
            let Ok(number) = number.parse() else { continue };
            let set = all.entry(number).or_default();
            set.bytes += bytes;
            match rest.strip_prefix("rules-") {
                Some(hex) => {
                    set.digest = hex.parse().ok();
                    set.names.insert(0, name);
                }
                None => set.names.push(name),
            }
        }
        Ok(all)
    }
}

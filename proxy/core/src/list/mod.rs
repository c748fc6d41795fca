//! Large lists of names and addresses that policies look in. Each is loaded once, for all workers
//! and tenants.

mod entry;
mod names;
mod notes;
mod read;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::net::IpAddr;

use hashbrown::HashMap;

pub use self::entry::{Action, Entry, LocalRecord};
use self::entry::{Entries, EntryId, Precedence};
use self::names::{Names, Scope};
use crate::diagnostic::ParseError;
use crate::name;
use crate::net::Prefix;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Listing {
    Absent,
    Listed,
    Excepted,
}

crate::keywords! {
    /// Whether `*.ads.example` also covers `ads.example`.
    pub enum Wildcards { BelowOnly = "below-only", CoverName = "cover-name" }
}

/// What the rules say about how a list is to be read.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq)]
pub struct Options {
    pub wildcards: Option<Wildcards>,
    /// Whether the rest of a line, after its name or prefix, is a value.
    pub values: bool,
}

#[derive(Default)]
pub struct List {
    entries: Entries,
    names: Names,
    addresses: HashMap<Prefix, EntryId>,
    /// Of the prefixes in `addresses`: whether they are IPv6, and their length.
    prefix_lengths: BTreeSet<(bool, u8)>,
    /// The highest of any entry for a name.
    top_rank: u8,
    warnings: Vec<ParseError>,
}

impl List {
    /// The most specific entry that covers `name`, which is in lower-cased wire form. An Adblock
    /// exception or `$important` rule also beats entries that are more specific than it.
    pub fn find(&self, name: &[u8]) -> Option<&Entry> {
        let mut best: Option<&Entry> = None;
        let mut scope = Scope::Itself;
        for suffix in name::suffixes(name) {
            if let Some(id) = self.names.get(suffix, scope) {
                let entry = self.entries.get(id);
                if entry.rank() == self.top_rank {
                    return Some(entry);
                }
                if best.is_none_or(|best| entry.rank() > best.rank()) {
                    best = Some(entry);
                }
            }
            scope = Scope::Below;
        }
        best
    }

    /// The entry of the longest prefix that holds `address`.
    pub fn find_address(&self, address: IpAddr) -> Option<&Entry> {
        let address = address.to_canonical();
        let family = address.is_ipv6();
        let lengths = self.prefix_lengths.range((family, 0)..=(family, u8::MAX));
        let id = lengths
            .rev()
            .find_map(|(_, length)| self.addresses.get(&Prefix::containing(address, *length)))?;
        Some(self.entries.get(*id))
    }

    pub fn lookup(&self, name: &[u8]) -> Listing {
        self.find(name).map_or(Listing::Absent, Entry::listing)
    }

    pub fn has_address(&self, address: IpAddr) -> bool {
        self.find_address(address).map(Entry::listing) == Some(Listing::Listed)
    }

    /// How many different names and prefixes it has entries for.
    pub fn len(&self) -> usize {
        self.names.len() + self.addresses.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// About its skipped and doubtful lines. Each cause reads on from the list's name.
    pub fn warnings(&self) -> &[ParseError] {
        &self.warnings
    }

    fn add_name(&mut self, name: &[u8], scopes: &[Scope], entry: &Entry) {
        self.top_rank = self.top_rank.max(entry.rank());
        let place = self.names.place(name);
        for &scope in scopes {
            let id = self.entries.merge(self.names.at(place, scope), entry);
            self.names.set(place, scope, id);
        }
    }

    fn add_prefix(&mut self, prefix: Prefix, entry: &Entry) {
        let known = self.addresses.get(&prefix).copied();
        let id = self.entries.merge(known, entry);
        self.addresses.insert(prefix, id);
        self.prefix_lengths
            .insert((prefix.first().is_ipv6(), prefix.length()));
    }
}

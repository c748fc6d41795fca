//! A compact table from names to entries.

use std::hash::BuildHasher;

use hashbrown::{HashMap, HashTable};

use super::EntryId;

/// In place of an entry's number.
const NONE: u8 = u8::MAX;
const LARGE: u8 = u8::MAX - 1;
/// A byte for each scope, and one for the name's length.
const HEAD: usize = 3;

/// Which names an entry stands for.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Scope {
    Itself,
    Below,
}

/// Where a name's row starts.
#[derive(Clone, Copy)]
pub(super) struct Place(u32);

#[derive(Default)]
pub(super) struct Names {
    /// Each row is the numbers of two entries, a length and a name in wire form.
    rows: Vec<u8>,
    index: HashTable<Place>,
    hasher: foldhash::fast::RandomState,
    /// The numbers that do not fit in their byte of `rows`, by its offset.
    large: HashMap<u32, EntryId>,
}

impl Names {
    /// With room for the names in a text of this size.
    pub fn for_text(bytes: usize, lines: usize) -> Self {
        let names = lines.min(bytes / 8);
        Self {
            rows: Vec::with_capacity(bytes + (HEAD + 1) * names),
            index: HashTable::with_capacity(names),
            ..Self::default()
        }
    }

    pub fn len(&self) -> usize {
        self.index.len()
    }

    pub fn get(&self, name: &[u8], scope: Scope) -> Option<EntryId> {
        self.at(self.find(name)?, scope)
    }

    pub fn at(&self, place: Place, scope: Scope) -> Option<EntryId> {
        let offset = place.0 + scope as u32;
        match self.rows[offset as usize] {
            NONE => None,
            LARGE => Some(self.large[&offset]),
            id => Some(id.into()),
        }
    }

    pub fn set(&mut self, place: Place, scope: Scope, id: EntryId) {
        let offset = place.0 + scope as u32;
        if id < LARGE.into() {
            self.rows[offset as usize] = id as u8;
        } else {
            self.rows[offset as usize] = LARGE;
            self.large.insert(offset, id);
        }
    }

    /// Adds a row if the name has none.
    pub fn place(&mut self, name: &[u8]) -> Place {
        if let Some(place) = self.find(name) {
            return place;
        }
        let place = Place(self.rows.len() as u32);
        self.rows.extend_from_slice(&[NONE, NONE, name.len() as u8]);
        self.rows.extend_from_slice(name);
        let rehash = |place: &Place| self.hasher.hash_one(name_at(&self.rows, *place));
        self.index
            .insert_unique(self.hasher.hash_one(name), place, rehash);
        place
    }

    pub fn finish(&mut self) {
        self.rows.shrink_to_fit();
    }

    fn find(&self, name: &[u8]) -> Option<Place> {
        let is_it = |place: &Place| name_at(&self.rows, *place) == name;
        self.index.find(self.hasher.hash_one(name), is_it).copied()
    }
}

fn name_at(rows: &[u8], place: Place) -> &[u8] {
    let row = &rows[place.0 as usize..];
    &row[HEAD..][..usize::from(row[HEAD - 1])]
}

//! What a list says of a name or a prefix.

use hashbrown::HashMap;

use super::Listing;
use crate::name::{self, MAX_NAME};
use crate::wire::{Record, Section, class, rtype};

/// The most records of an RPZ that one name keeps.
const MAX_LOCAL_RECORDS: usize = 256;
/// Entries with this many records or fewer are shared, since a sinkhole's A and AAAA recur.
const MAX_SHARED_RECORDS: usize = 2;
const WILDCARD_LABEL: &[u8] = b"\x01*";

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Entry {
    /// What follows the name or prefix in a list with `values = true`, or the address in a
    /// hosts line, unless that is a sinkhole.
    pub value: Option<Box<str>>,
    /// Only an RPZ's rules have one.
    pub action: Option<Action>,
    pub(super) precedence: Precedence,
}

/// What an RPZ's rule asks for.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub enum Action {
    Nxdomain,
    Nodata,
    /// The entry is an exception.
    Passthru,
    Drop,
    TcpOnly,
    /// Answer with [`Action::records`].
    LocalData(Vec<LocalRecord>),
}

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct LocalRecord {
    pub rtype: u16,
    pub ttl: u32,
    pub data: Vec<u8>,
}

/// Of two entries for the same names, the later variant wins.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(super) enum Precedence {
    /// Unbound's zone type: an exception, but not to the zone's own data.
    Transparent,
    Listed,
    Exception,
    AdblockException,
    Important,
    ImportantException,
}

impl Entry {
    pub fn listing(&self) -> Listing {
        match self.precedence {
            Precedence::Listed | Precedence::Important => Listing::Listed,
            _ => Listing::Excepted,
        }
    }

    pub(super) const fn plain(precedence: Precedence) -> Self {
        Self {
            value: None,
            action: None,
            precedence,
        }
    }

    /// A higher rank beats a more specific entry.
    pub(super) fn rank(&self) -> u8 {
        (self.precedence as u8).saturating_sub(Precedence::Exception as u8)
    }

    fn local_records(&self) -> &[LocalRecord] {
        match &self.action {
            Some(Action::LocalData(records)) => records,
            _ => &[],
        }
    }
}

impl Action {
    /// The local data, of every type.
    pub fn records(&self, name: &[u8]) -> Vec<Record> {
        self.answer(name, rtype::ANY).collect()
    }

    /// The local data that answers `qtype`, with `name` (in wire form) as its owner. A CNAME to
    /// `*.garden.example` leads to `name` under `garden.example`, unless that is too long.
    pub fn answer(&self, name: &[u8], qtype: u16) -> impl Iterator<Item = Record> {
        let local = match self {
            Self::LocalData(local) => &local[..],
            _ => &[],
        };
        let wanted = local
            .iter()
            .filter(move |it| qtype == rtype::ANY || [qtype, rtype::CNAME].contains(&it.rtype));
        wanted.filter_map(move |record| {
            let mut data = record.data.clone();
            if record.rtype == rtype::CNAME
                && let Some(parent) = record.data.strip_prefix(WILDCARD_LABEL)
            {
                data = [&name[..name.len() - 1], parent].concat();
                if data.len() > MAX_NAME {
                    return None;
                }
            }
            Some(Record {
                section: Section::Answer,
                name: name::to_text(name),
                rtype: record.rtype,
                class: class::IN,
                ttl: record.ttl,
                data,
            })
        })
    }
}

pub(super) type EntryId = u32;

/// A list's entries. Most names have the same one, so each is kept once.
#[derive(Default)]
pub(super) struct Entries {
    all: Vec<Entry>,
    shared: HashMap<Entry, EntryId>,
}

impl Entries {
    pub fn get(&self, id: EntryId) -> &Entry {
        &self.all[id as usize]
    }

    /// The entry of a name that had `known`, and now also has `new`. Local data adds up. Otherwise
    /// the first stays, unless the new one takes precedence.
    pub fn merge(&mut self, known: Option<EntryId>, new: &Entry) -> EntryId {
        let Some(id) = known.filter(|id| self.get(*id).precedence >= new.precedence) else {
            return self.share(new);
        };
        let records = self.get(id).local_records();
        let count = records.len();
        let [record] = new.local_records() else {
            return id;
        };
        let is_alias = |record: &LocalRecord| record.rtype == rtype::CNAME;
        let conflicts = |other: &LocalRecord| {
            is_alias(other) || (other.rtype == record.rtype && other.data == record.data)
        };
        if count == 0 || count == MAX_LOCAL_RECORDS {
            return id;
        }
        if is_alias(record) || records.iter().any(conflicts) {
            return id;
        }
        let merged = Entry {
            action: Some(Action::LocalData(
                records.iter().chain([record]).cloned().collect(),
            )),
            ..new.clone()
        };
        if count < MAX_SHARED_RECORDS {
            self.share(&merged)
        } else if count == MAX_SHARED_RECORDS {
            self.push(merged)
        } else {
            self.all[id as usize] = merged;
            id
        }
    }

    /// Frees what only [`Entries::merge`] needs.
    pub fn finish(&mut self) {
        self.shared = HashMap::new();
        self.all.shrink_to_fit();
    }

    fn share(&mut self, entry: &Entry) -> EntryId {
        if let Some(id) = self.shared.get(entry) {
            return *id;
        }
        let id = self.push(entry.clone());
        self.shared.insert(entry.clone(), id);
        id
    }

    fn push(&mut self, entry: Entry) -> EntryId {
        self.all.push(entry);
        (self.all.len() - 1) as EntryId
    }
}

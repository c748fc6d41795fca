//! TOML's rules for which table a later header or dotted key may add to.

use std::borrow::Cow;
use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

use super::{Mistake, MistakeKind};
use crate::document::budget::Budget;
use crate::document::{MAX_NESTING, Node, Value};

/// A table with more keys than this gets an index.
const MAX_SEARCHED: usize = 16;
/// The memory of an open table, in values, beside its own entry.
const OPEN_TABLE_COST: usize = 2;

/// `a.b.name`, each part with its offset.
pub(super) struct Key<'a> {
    pub parents: Vec<(Cow<'a, str>, u32)>,
    pub name: Cow<'a, str>,
    pub at: u32,
}

/// A table that may still gain keys.
pub(super) struct OpenTable<'a> {
    entries: Vec<Node<'a>>,
    index: Option<Box<Index>>,
    /// The open tables inside it, by their places in `entries`, where they go when they close. Of
    /// an array of tables, only the last is open. Sorted.
    children: Vec<(usize, OpenTable<'a>)>,
    origin: Origin,
    depth: usize,
}

#[derive(Default)]
struct Index {
    places: HashTable<u32>,
    hasher: RandomState,
}

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    /// `a` in `[a.b]`. It may get a header of its own later.
    ParentInHeader,
    /// `a` in `a.b = 1`.
    ParentInKey,
    /// `[a]`, or braces.
    Written,
    /// `[[a]]`.
    ArrayItem,
}

impl<'a> OpenTable<'a> {
    pub fn new(depth: usize) -> Self {
        Self {
            entries: Vec::new(),
            index: None,
            children: Vec::new(),
            origin: Origin::Written,
            depth,
        }
    }

    pub fn depth(&self) -> usize {
        self.depth
    }

    /// Takes a header that starts at `at`. Gives the way to its table, for [`Self::section`].
    pub fn open_section(
        &mut self,
        key: Key<'a>,
        at: u32,
        is_array: bool,
        budget: &Budget,
    ) -> Result<Vec<usize>, Mistake> {
        let mut way = Vec::new();
        let mut table = self;
        for (name, at) in key.parents {
            let child = table.find_or_add(name, at, Origin::ParentInHeader, budget)?;
            way.push(child);
            table = &mut table.children[child].1;
        }
        let is_new = table.find(&key.name).is_none();
        let origin = if is_array {
            Origin::ArrayItem
        } else {
            Origin::Written
        };
        let child = table.find_or_add(key.name, at, origin, budget)?;
        way.push(child);
        let (place, open) = &mut table.children[child];
        let node = &mut table.entries[*place];
        match open.origin {
            _ if is_new => {}
            Origin::ParentInHeader if !is_array => {
                open.origin = origin;
                node.at = at;
            }
            Origin::ArrayItem if is_array => {
                let next = Self {
                    origin,
                    ..Self::new(open.depth)
                };
                std::mem::replace(open, next).close_into(node);
            }
            _ => return Err(MistakeKind::DuplicateKey.at(key.at)),
        }
        if let Value::Array(items) = &mut node.value {
            let item = Node {
                key: node.key.clone(),
                at,
                value: Value::Null,
            };
            let pushed = budget.push_item(items, item);
            pushed.map_err(|why| MistakeKind::TooLarge(why).at(at))?;
        }
        Ok(way)
    }

    pub fn section(&mut self, way: &[usize]) -> &mut Self {
        let mut table = self;
        for child in way {
            table = &mut table.children[*child].1;
        }
        table
    }

    /// The table that the value of `key` goes in, and its name there, which is free.
    pub fn place_for(
        &mut self,
        key: Key<'a>,
        budget: &Budget,
    ) -> Result<(&mut Self, Cow<'a, str>), Mistake> {
        let duplicate = || MistakeKind::DuplicateKey.at(key.at);
        let is_dotted = !key.parents.is_empty();
        let mut table = self;
        for (name, at) in key.parents {
            let child = table.find_or_add(name, at, Origin::ParentInKey, budget)?;
            table = &mut table.children[child].1;
            match table.origin {
                Origin::ParentInHeader => table.origin = Origin::ParentInKey,
                Origin::Written => return Err(duplicate()),
                Origin::ParentInKey | Origin::ArrayItem => {}
            }
        }
        if (is_dotted && table.origin == Origin::ArrayItem) || table.find(&key.name).is_some() {
            return Err(duplicate());
        }
        Ok((table, key.name))
    }

    /// Its key must be free.
    pub fn push(&mut self, node: Node<'a>, budget: &Budget) -> Result<(), Mistake> {
        let at = node.at;
        let pushed = budget.push_entry(&mut self.entries, node);
        pushed.map_err(|why| MistakeKind::TooLarge(why).at(at))?;
        if self.entries.len() > MAX_SEARCHED {
            let Index { places, hasher } = &mut **self.index.get_or_insert_default();
            let hash = |place: &u32| hasher.hash_one(&*self.entries[*place as usize].key);
            for place in places.len() as u32..self.entries.len() as u32 {
                places.insert_unique(hash(&place), place, hash);
            }
        }
        Ok(())
    }

    pub fn close(mut self) -> Value<'a> {
        for (place, child) in self.children {
            child.close_into(&mut self.entries[place]);
        }
        self.entries.shrink_to_fit();
        Value::Table(self.entries)
    }

    fn close_into(self, node: &mut Node<'a>) {
        match &mut node.value {
            Value::Array(items) => {
                items.last_mut().expect("its header added one").value = self.close();
            }
            value => *value = self.close(),
        }
    }

    fn find(&self, name: &str) -> Option<usize> {
        let Some(index) = &self.index else {
            return self.entries.iter().position(|entry| entry.key == name);
        };
        let is_it = |place: &u32| self.entries[*place as usize].key == name;
        let place = index.places.find(index.hasher.hash_one(name), is_it)?;
        Some(*place as usize)
    }

    /// The place in `children` of the table `name`.
    fn find_or_add(
        &mut self,
        name: Cow<'a, str>,
        at: u32,
        origin: Origin,
        budget: &Budget,
    ) -> Result<usize, Mistake> {
        if let Some(place) = self.find(&name) {
            let child = self.children.binary_search_by_key(&place, |it| it.0);
            return child.map_err(|_| MistakeKind::DuplicateKey.at(at));
        }
        let (value, depth) = match origin {
            Origin::ArrayItem => (Value::Array(Vec::new()), self.depth + 2),
            _ => (Value::Null, self.depth + 1),
        };
        if depth > MAX_NESTING {
            return Err(MistakeKind::TooDeep.at(at));
        }
        let spent = budget.spend(OPEN_TABLE_COST);
        spent.map_err(|why| MistakeKind::TooLarge(why).at(at))?;
        let key = name;
        self.push(Node { key, at, value }, budget)?;
        let child = Self {
            origin,
            ..Self::new(depth)
        };
        if self.children.is_empty() {
            self.children.reserve_exact(1);
        }
        self.children.push((self.entries.len() - 1, child));
        Ok(self.children.len() - 1)
    }
}

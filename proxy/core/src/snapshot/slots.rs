//! Named values in numbered places that last across applies.

use std::collections::BTreeMap;
use std::ops::Index;
use std::sync::Arc;

use hashbrown::HashMap;

use crate::ids::Slot;
use crate::rules::ConfigName;

pub struct Slots<S, T> {
    values: Vec<Option<Arc<T>>>,
    by_name: Arc<HashMap<ConfigName, S>>,
}

impl<S: Slot, T> Slots<S, T> {
    pub fn get(&self, slot: S) -> Option<&Arc<T>> {
        self.values.get(slot.index())?.as_ref()
    }

    pub fn slot_of(&self, name: &str) -> Option<S> {
        self.by_name.get(name).copied()
    }

    pub fn named(&self, name: &str) -> Option<&Arc<T>> {
        self.get(self.slot_of(name)?)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<T>> {
        self.values.iter().flatten()
    }

    /// One more than the highest slot.
    pub fn span(&self) -> usize {
        self.values.len()
    }

    /// Whether `slot` holds the very same value in both.
    pub fn agrees(&self, other: &Self, slot: S) -> bool {
        match (self.get(slot), other.get(slot)) {
            (Some(ours), Some(theirs)) => Arc::ptr_eq(ours, theirs),
            _ => false,
        }
    }

    /// The table for `configs`. A name that is still there keeps its slot, and `compile` is shown
    /// what that held. New names take the lowest free slots.
    pub(super) fn next<C>(
        &self,
        configs: &BTreeMap<ConfigName, C>,
        mut compile: impl FnMut(&ConfigName, S, &C, Option<&Arc<T>>) -> Arc<T>,
    ) -> Self {
        let mut values = vec![None; self.values.len().max(configs.len())];
        let mut added = Vec::new();
        for (name, config) in configs {
            match self.slot_of(name) {
                Some(slot) => {
                    values[slot.index()] = Some(compile(name, slot, config, self.get(slot)))
                }
                None => added.push((name, config)),
            }
        }
        if added.is_empty() && configs.len() == self.by_name.len() {
            let by_name = self.by_name.clone();
            return Self { values, by_name };
        }

        let mut by_name = HashMap::with_capacity(configs.len());
        for (name, slot) in self.by_name.iter() {
            if values[slot.index()].is_some() {
                by_name.insert(name.clone(), *slot);
            }
        }
        let mut free = 0;
        for (name, config) in added {
            while values[free].is_some() {
                free += 1;
            }
            let slot = S::from_index(free);
            values[free] = Some(compile(name, slot, config, None));
            by_name.insert(name.clone(), slot);
        }
        while values.last().is_some_and(Option::is_none) {
            values.pop();
        }
        let by_name = Arc::new(by_name);
        Self { values, by_name }
    }
}

impl<S: Slot, T> Index<S> for Slots<S, T> {
    type Output = T;

    fn index(&self, slot: S) -> &T {
        self.get(slot).expect("slots come from this snapshot")
    }
}

impl<S, T> Default for Slots<S, T> {
    fn default() -> Self {
        Self {
            values: Vec::new(),
            by_name: Arc::default(),
        }
    }
}

impl<S, T> Clone for Slots<S, T> {
    fn clone(&self) -> Self {
        Self {
            values: self.values.clone(),
            by_name: self.by_name.clone(),
        }
    }
}

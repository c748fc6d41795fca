//! Bounds the memory that one document's tree takes, whatever its text holds.

use std::borrow::Cow;
use std::cell::Cell;

use super::{Node, Value};

/// A value takes 64 bytes. 64 MiB of tenants or of addresses has fewer.
pub const MAX_VALUES: usize = 6_000_000;
/// Only lists of names and addresses are ever longer.
const MAX_OTHER_ITEMS: usize = 100_000;

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(super) enum TooLarge {
    #[error("it holds more than {MAX_VALUES} values")]
    Values,
    #[error("this array has more than {MAX_OTHER_ITEMS} items, and they are not strings")]
    Items,
    #[error("there is not enough memory to read it")]
    Memory,
}

impl TooLarge {
    pub const FIX: &str = "check that this is the right file, and move long lists into list files";
}

/// How many more values a document may have.
pub(super) struct Budget(Cell<usize>);

impl Budget {
    pub fn new(values: usize) -> Self {
        Self(Cell::new(values))
    }

    pub fn spend(&self, values: usize) -> Result<(), TooLarge> {
        let left = self.0.get().checked_sub(values).ok_or(TooLarge::Values)?;
        self.0.set(left);
        Ok(())
    }

    pub fn push_entry<'a>(&self, all: &mut Vec<Node<'a>>, node: Node<'a>) -> Result<(), TooLarge> {
        // A key with escapes is copied into each item of its array.
        let copied = match &node.key {
            Cow::Owned(key) => key.len().div_ceil(size_of::<Node<'_>>()),
            Cow::Borrowed(_) => 0,
        };
        self.spend(1 + copied)?;
        // Most arrays, and all the tables of a dotted key, hold one value.
        let reserved = if all.is_empty() {
            all.try_reserve_exact(1)
        } else {
            all.try_reserve(1)
        };
        reserved.map_err(|_| TooLarge::Memory)?;
        all.push(node);
        Ok(())
    }

    pub fn push_item<'a>(&self, all: &mut Vec<Node<'a>>, node: Node<'a>) -> Result<(), TooLarge> {
        if all.len() >= MAX_OTHER_ITEMS && !matches!(node.value, Value::Text(_)) {
            return Err(TooLarge::Items);
        }
        self.push_entry(all, node)
    }
}

//! The files that people write: one tree for TOML and JSON, and a reader that turns it into typed
//! values. Each table of keys is declared once, with [`table!`](crate::table).

mod budget;
mod json;
mod number;
mod reader;
mod table;
mod toml;
mod tree;

pub use budget::MAX_VALUES;
pub use number::{Bounded, Number, schema_ranges};
pub use reader::{Fields, Reader};
pub(crate) use table::read_by_parsing;
pub use table::{BaseDirectory, FromNode, Key, optional, or_default, required};
pub use tree::{Document, MAX_NESTING, Node, Value, decode};

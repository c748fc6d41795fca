//! The files that people write: one tree for TOML and JSON, and a reader that turns it into typed values.

mod reader;
mod tree;

pub use reader::{Fields, Reader};
use schemars::JsonSchema;
use serde::Serialize;
pub use tree::{Document, MAX_NESTING, Node, Value, decode};

/// A number and its default.
#[derive(Clone, Copy, Debug, Eq, JsonSchema, PartialEq, Serialize)]
#[schemars(inline, description = "", extend("default" = DEFAULT))]
pub struct Number<const DEFAULT: u32>(pub u32);

impl<const DEFAULT: u32> Default for Number<DEFAULT> {
    fn default() -> Self {
        Self(DEFAULT)
    }
}

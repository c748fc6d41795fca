//! Reading the files that people write: one tree for TOML and JSON, and errors that say where and how to fix them.

mod document;
mod macros;
mod reader;

use std::fmt;

pub use document::{Document, MAX_NESTING, Node, Value, decode};
pub use macros::Keyword;
pub use reader::{Fields, Reader, suggest};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What is wrong with a piece of text, wherever it stands. `cause` reads on from the text: "is not a name".
#[derive(Clone, Debug, Eq, PartialEq, thiserror::Error)]
#[error("{cause}; {fix}")]
pub struct Mistake {
    pub cause: String,
    pub fix: String,
}

impl Mistake {
    pub fn new(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            cause: cause.into(),
            fix: fix.into(),
        }
    }
}

/// A mistake and its place.
#[derive(Clone, Debug, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub struct Problem {
    pub file: String,
    /// From 1; 0 when the problem is with the file as a whole.
    pub line: u32,
    pub cause: String,
    pub fix: String,
}

impl Problem {
    pub fn new(file: &str, line: u32, cause: impl AsRef<str>, fix: impl AsRef<str>) -> Self {
        Self {
            file: printable(file),
            line,
            cause: printable(cause.as_ref()),
            fix: printable(fix.as_ref()),
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = if self.line == 0 {
            String::new()
        } else {
            format!(":{}", self.line)
        };
        write!(
            f,
            "{}{line}: {}\n  fix: {}",
            self.file, self.cause, self.fix
        )
    }
}

/// Text from outside, made safe for one line of a terminal or a log: escaped, and cut to a readable length.
pub fn printable(text: &str) -> String {
    const LONGEST: usize = 600;
    let mut safe = String::with_capacity(text.len().min(LONGEST));
    for character in text.chars() {
        match character {
            _ if safe.len() >= LONGEST => return safe + "...",
            '"' | '\'' | '\\' => safe.push(character),
            _ => safe.extend(character.escape_debug()),
        }
    }
    safe
}

/// A number and its default.
#[derive(Clone, Copy, Debug, Eq, JsonSchema, PartialEq, Serialize)]
#[schemars(inline, description = "", extend("default" = DEFAULT))]
pub struct Number<const DEFAULT: u32>(pub u32);

impl<const DEFAULT: u32> Default for Number<DEFAULT> {
    fn default() -> Self {
        Self(DEFAULT)
    }
}

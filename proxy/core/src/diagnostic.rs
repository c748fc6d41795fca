//! Errors in what people write: what is wrong, where it stands, and how to fix it.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What is wrong with a piece of text, wherever it stands. `cause` reads on from the text: "is not
/// a name".
#[derive(Clone, Debug, Eq, Hash, PartialEq, thiserror::Error)]
#[error("{cause}; {fix}")]
pub struct ParseError {
    pub cause: String,
    pub fix: String,
}

impl ParseError {
    pub fn new(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            cause: cause.into(),
            fix: fix.into(),
        }
    }
}

/// A mistake and its place.
#[derive(Clone, Debug, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
#[schemars(rename = "Problem")]
pub struct Diagnostic {
    pub file: String,
    /// From 1; 0 when the problem is with the file as a whole.
    pub line: u32,
    pub cause: String,
    pub fix: String,
    /// Whether another try may succeed with no change to the rules, as when a file is yet to come.
    #[serde(skip)]
    pub is_transient: bool,
}

impl Diagnostic {
    pub fn new(file: &str, line: u32, cause: impl AsRef<str>, fix: impl AsRef<str>) -> Self {
        Self {
            file: printable(file),
            line,
            cause: printable(cause.as_ref()),
            fix: printable(fix.as_ref()),
            is_transient: false,
        }
    }

    #[must_use]
    pub fn transient(self) -> Self {
        Self {
            is_transient: true,
            ..self
        }
    }
}

impl fmt::Display for Diagnostic {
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

/// Text from outside, made safe for one line of a terminal or a log: escaped, and cut to a readable
/// length.
pub fn printable(text: &str) -> String {
    const LONGEST: usize = 600;
    let mut safe = String::with_capacity(text.len().min(LONGEST));
    for character in text.chars() {
        if safe.len() >= LONGEST {
            return safe + "...";
        }
        match character {
            '"' | '\'' | '\\' => safe.push(character),
            _ => safe.extend(character.escape_debug()),
        }
    }
    safe
}

fn distance(written: &str, known: &str) -> usize {
    if written.len() > 128 {
        usize::MAX
    } else {
        strsim::osa_distance(&written.to_lowercase(), &known.to_lowercase())
    }
}

pub(crate) fn is_near(written: &str, known: &str) -> bool {
    distance(written, known) <= known.len().div_ceil(3)
}

/// A fix for a word that is none of `known`.
pub fn suggest<'k>(written: &str, known: impl IntoIterator<Item = &'k str>) -> String {
    let known: Vec<&str> = known.into_iter().collect();
    match known.iter().min_by_key(|word| distance(written, word)) {
        Some(nearest) if is_near(written, nearest) => format!("did you mean {nearest:?}?"),
        Some(_) => format!("use one of: {}", known[..known.len().min(20)].join(", ")),
        None => "remove it".into(),
    }
}

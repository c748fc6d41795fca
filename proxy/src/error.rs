//! An error that says how to mend it.

use std::fmt;

/// The commands find it in an `anyhow` chain by its type, and give the fix a field of its own.
#[derive(Debug)]
pub struct FixableError {
    pub cause: String,
    pub fix: String,
}

impl FixableError {
    pub fn new(cause: impl fmt::Display, fix: impl fmt::Display) -> Self {
        Self {
            cause: cause.to_string(),
            fix: fix.to_string(),
        }
    }
}

impl fmt::Display for FixableError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n  fix: {}", self.cause, self.fix)
    }
}

impl std::error::Error for FixableError {}

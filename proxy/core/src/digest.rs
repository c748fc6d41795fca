//! SHA-256, which names rule sets, modules and lists.

use std::fmt;
use std::str::FromStr;

use sha2::{Digest as _, Sha256};

use crate::diagnostic::ParseError;

#[derive(Clone, Copy, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Digest(pub [u8; 32]);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    /// The bare hex digits, as in file names and URLs.
    pub fn hex(&self) -> String {
        hex::encode(self.0)
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", self.hex())
    }
}

impl FromStr for Digest {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let mut bytes = [0; 32];
        hex::decode_to_slice(text.strip_prefix("sha256:").unwrap_or(text), &mut bytes).map_err(
            |_| {
                ParseError::new(
                    "is not a SHA-256 digest",
                    "write the 64 hex digits that `sha256sum` prints",
                )
            },
        )?;
        Ok(Self(bytes))
    }
}

crate::as_text!(
    Digest,
    "A SHA-256 digest: 64 hex digits, with or without `sha256:` before them."
);

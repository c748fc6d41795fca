//! The words of a zone file, and the strings, names and times that they spell.

use smallvec::SmallVec;

use super::not_a_record;
use crate::diagnostic::ParseError;
use crate::name::{self, MAX_NAME};

/// RFC 2181 §8.
const MAX_TTL: u32 = i32::MAX as u32;

/// A record's words, with their quotes and escapes, and without comments and parentheses.
#[derive(Clone, Default)]
pub struct Words<'a> {
    words: SmallVec<[&'a str; 6]>,
    open_parentheses: usize,
}

impl<'a> Words<'a> {
    pub fn split(text: &'a str) -> Result<Self, ParseError> {
        let mut words = Self::default();
        words.add(text)?;
        Ok(words)
    }

    pub fn add(&mut self, text: &'a str) -> Result<(), ParseError> {
        let mut rest = text.trim_start();
        let mut has_ended = false;
        while let Some(first) = rest.bytes().next() {
            let length = match first {
                b';' => rest.find('\n').unwrap_or(rest.len()),
                b'(' => {
                    self.open_parentheses += 1;
                    1
                }
                b')' if self.open_parentheses > 0 => {
                    self.open_parentheses -= 1;
                    1
                }
                b')' => return Err(not_a_record("it has a \")\" without a \"(\"")),
                _ if has_ended => {
                    return Err(ParseError::new(
                        "goes on after the end of its line",
                        "give each record a string of its own, or put a long one in parentheses",
                    ));
                }
                _ => {
                    let length = word_length(rest)?;
                    self.words.push(&rest[..length]);
                    length
                }
            };
            let next = rest[length..].trim_start();
            let is_line_end = rest[length..rest.len() - next.len()].contains('\n');
            has_ended |= is_line_end && !self.is_open() && !self.words.is_empty();
            rest = next;
        }
        Ok(())
    }

    /// Whether the record goes on in the next line.
    pub fn is_open(&self) -> bool {
        self.open_parentheses > 0
    }

    pub fn closed(&self) -> Result<&[&'a str], ParseError> {
        if self.is_open() {
            return Err(ParseError::new(
                "has a \"(\" that is not closed",
                "add \")\" where the record ends",
            ));
        }
        Ok(&self.words)
    }
}

/// Quotes may open in the middle of a word, as in `alpn="h2,h3"`.
fn word_length(text: &str) -> Result<usize, ParseError> {
    let mut is_quoted = false;
    let mut characters = text.char_indices();
    while let Some((at, character)) = characters.next() {
        match character {
            '\\' => {
                characters.next();
            }
            '"' if is_quoted => return Ok(at + 1),
            '"' => is_quoted = true,
            _ if is_quoted => {}
            '(' | ')' | ';' => return Ok(at),
            _ if character.is_whitespace() => return Ok(at),
            _ => {}
        }
    }
    if is_quoted {
        return Err(not_a_record("a quote is not closed"));
    }
    Ok(text.len())
}

/// The bytes of a word, quoted or not.
pub(super) fn unescape(word: &str) -> Result<Vec<u8>, ParseError> {
    let quoted = word.strip_prefix('"').and_then(|it| it.strip_suffix('"'));
    let mut bytes = quoted.unwrap_or(word).bytes();
    let mut plain = Vec::with_capacity(word.len());
    while let Some(byte) = bytes.next() {
        plain.push(match byte {
            b'\\' => name::unescape(&mut bytes)?,
            b'"' => {
                return Err(ParseError::new(
                    "has a quote inside a word",
                    "quote the whole string, and write \\\" for a quote inside it",
                ));
            }
            _ => byte,
        });
    }
    Ok(plain)
}

/// Replaces the contents of `wire` with the name that `word` spells, and says whether it has a final
/// dot. One without lies under `origin`, or else under the root.
pub fn write_name(
    word: &str,
    origin: Option<&[u8]>,
    wire: &mut Vec<u8>,
) -> Result<bool, ParseError> {
    if word == "@" {
        let origin = origin.ok_or_else(|| {
            ParseError::new(
                "has \"@\", but no origin for it to stand for",
                "write the name in full, or put \"$ORIGIN lab.example.\" before the record",
            )
        })?;
        origin.clone_into(wire);
        return Ok(false);
    }
    let bad = |why: &str| not_a_record(format_args!("the name {word:?} {why}"));
    if word.starts_with('"') {
        return Err(bad("is in quotes"));
    }
    name::parse_into(word, wire).map_err(|error| bad(&error.cause))?;
    let is_absolute = word.strip_suffix('.').is_some_and(|rest| {
        let backslashes = rest.len() - rest.trim_end_matches('\\').len();
        backslashes % 2 == 0
    });
    if let (false, Some(origin)) = (is_absolute, origin) {
        wire.pop();
        wire.extend_from_slice(origin);
    }
    if wire.len() > MAX_NAME {
        return Err(bad("is over 255 bytes long with its origin"));
    }
    Ok(is_absolute)
}

pub fn parse_ttl(word: &str) -> Result<u32, ParseError> {
    let ttl = parse_seconds(word).filter(|ttl| *ttl <= MAX_TTL);
    ttl.ok_or_else(|| {
        ParseError::new(
            format!("has {word:?} for a TTL"),
            format!("write at most {MAX_TTL} seconds, like 300 or 1h30m"),
        )
    })
}

/// A number, or numbers that each have a unit, as in `1h30m`.
pub(super) fn parse_seconds(word: &str) -> Option<u32> {
    if word.bytes().all(|byte| byte.is_ascii_digit()) {
        return word.parse().ok();
    }
    let mut total: u32 = 0;
    for part in word.split_inclusive(|character: char| !character.is_ascii_digit()) {
        let (count, unit) = part.split_at_checked(part.len() - 1)?;
        let seconds = match unit {
            "s" | "S" => 1,
            "m" | "M" => 60,
            "h" | "H" => 3600,
            "d" | "D" => 86_400,
            "w" | "W" => 604_800,
            _ => return None,
        };
        total = total.checked_add(count.parse::<u32>().ok()?.checked_mul(seconds)?)?;
    }
    Some(total)
}

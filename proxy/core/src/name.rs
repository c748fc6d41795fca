//! Domain names in their one canonical form.

use std::borrow::Borrow;
use std::fmt;
use std::str::FromStr;

use crate::diagnostic::ParseError;

pub const MAX_NAME: usize = 255;
const MAX_LABEL: usize = 63;

/// Uncompressed wire form, ASCII lower-cased. A key for rules and lists; replies keep the client's
/// own spelling.
#[derive(Clone, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Name(Box<[u8]>);

impl Name {
    /// Gives nothing unless `wire` is exactly one uncompressed name.
    pub fn from_wire(wire: &[u8]) -> Option<Self> {
        let mut at = 0;
        loop {
            match usize::from(*wire.get(at)?) {
                0 => break,
                length @ ..=MAX_LABEL => at += 1 + length,
                _ => return None,
            }
        }
        let is_whole = at + 1 == wire.len() && wire.len() <= MAX_NAME;
        is_whole.then(|| Self(wire.to_ascii_lowercase().into()))
    }

    pub fn wire(&self) -> &[u8] {
        &self.0
    }

    pub fn is_root(&self) -> bool {
        self.0.len() == 1
    }

    /// Whether `name`, in lower-cased wire form, is this name or lies below it.
    pub fn covers(&self, name: &[u8]) -> bool {
        suffixes(name).any(|suffix| suffix == self.wire())
    }
}

impl Borrow<[u8]> for Name {
    fn borrow(&self) -> &[u8] {
        &self.0
    }
}

impl FromStr for Name {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let mut wire = Vec::with_capacity(text.len() + 2);
        parse_into(text, &mut wire)?;
        Ok(Self(wire.into()))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&to_text(&self.0))
    }
}

crate::as_text!(
    Name,
    "A domain name. Case and a final dot do not matter, and Unicode becomes A-labels."
);

/// A valid uncompressed name, then each of its parents, ending with the root.
pub fn suffixes(name: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::successors(Some(name), |rest| {
        (rest[0] != 0).then(|| &rest[1 + usize::from(rest[0])..])
    })
}

/// The labels of a valid uncompressed name.
pub fn labels(name: &[u8]) -> impl Iterator<Item = &[u8]> {
    suffixes(name)
        .take_while(|rest| rest[0] != 0)
        .map(|rest| &rest[1..=usize::from(rest[0])])
}

pub fn to_text(name: &[u8]) -> String {
    let mut text = String::with_capacity(name.len());
    write_text(name, &mut text);
    text
}

/// Appends a name as lower-case printable ASCII with no final dot; the root is `.`.
///
/// A dot inside a label is written `\046`, so every dot in the text separates labels and a plain
/// suffix test is safe.
pub fn write_text(name: &[u8], text: &mut String) {
    /// Each byte in lower case, or 0 if it needs an escape.
    static PLAIN: [u8; 256] = {
        let mut table = [0; 256];
        let mut byte = b'!';
        while byte <= b'~' {
            table[byte as usize] = if byte == b'.' || byte == b'\\' {
                0
            } else {
                byte.to_ascii_lowercase()
            };
            byte += 1;
        }
        table
    };
    if name.len() == 1 {
        text.push('.');
    }
    for (position, label) in labels(name).enumerate() {
        if position > 0 {
            text.push('.');
        }
        for &byte in label {
            if let plain @ 1.. = PLAIN[usize::from(byte)] {
                text.push(char::from(plain & 0x7f));
            } else {
                text.push('\\');
                text.extend(
                    [byte / 100, byte / 10 % 10, byte % 10].map(|digit| char::from(b'0' + digit)),
                );
            }
        }
    }
}

/// What [`write_text`] writes and its length, if it fits in `N` bytes and needs no escape. The bytes
/// after it mean nothing.
#[inline]
pub fn short_text<const N: usize>(name: &[u8]) -> Option<([u8; N], usize)> {
    let inner = name.get(1..name.len() - 1)?;
    let mut text = [b'a'; N];
    text.get_mut(..inner.len())?.copy_from_slice(inner);
    let set_separators = |text: &mut [u8; N], byte| {
        let mut at = usize::from(name[0]);
        while at < inner.len() {
            text[at] = byte;
            at += 1 + usize::from(inner[at]);
        }
    };
    // With letters between the labels, all of it can be checked and lowered without a branch.
    set_separators(&mut text, b'a');
    let mut is_plain = true;
    for byte in &mut text {
        is_plain &= byte.is_ascii_graphic() & (*byte != b'.') & (*byte != b'\\');
        byte.make_ascii_lowercase();
    }
    set_separators(&mut text, b'.');
    is_plain.then_some((text, inner.len()))
}

/// Replaces the contents of `wire` with the canonical form of `text`.
pub fn parse_into(text: &str, wire: &mut Vec<u8>) -> Result<(), ParseError> {
    if !text.is_ascii() {
        let ascii = idna::domain_to_ascii(text).map_err(|_| {
            ParseError::new("is not a valid international name", "write its xn-- form")
        })?;
        return parse_into(&ascii, wire);
    }
    wire.clear();
    wire.push(0);
    if text == "." {
        return Ok(());
    }
    let empty_label = || {
        ParseError::new(
            "has an empty label",
            "remove the stray dot; the root zone is \".\"",
        )
    };
    let mut length_at = 0;
    let mut bytes = text.bytes();
    while let Some(byte) = bytes.next() {
        let byte = match byte {
            b'.' if wire[length_at] == 0 => return Err(empty_label()),
            b'.' => {
                length_at = wire.len();
                wire.push(0);
                continue;
            }
            b'\\' => unescape(&mut bytes)?,
            _ if byte.is_ascii_graphic() => byte,
            _ => {
                return Err(ParseError::new(
                    "has a space or a control character",
                    "remove it, or write it as \\DDD",
                ));
            }
        };
        if usize::from(wire[length_at]) == MAX_LABEL {
            return Err(ParseError::new(
                "has a label over 63 bytes",
                "shorten the label",
            ));
        }
        wire[length_at] += 1;
        wire.push(byte.to_ascii_lowercase());
    }
    if wire[length_at] != 0 {
        wire.push(0);
    }
    match wire.len() {
        1 => Err(empty_label()),
        2..=MAX_NAME => Ok(()),
        _ => Err(ParseError::new(
            "is over 255 bytes long",
            "shorten the name",
        )),
    }
}

/// The byte that the text after a backslash stands for.
pub(crate) fn unescape(bytes: &mut impl Iterator<Item = u8>) -> Result<u8, ParseError> {
    let broken = || {
        ParseError::new(
            "has a broken escape",
            "write \\DDD with three decimal digits, from 000 to 255",
        )
    };
    let first = bytes.next().ok_or_else(broken)?;
    if !first.is_ascii_digit() {
        return Ok(first);
    }
    let mut value = u32::from(first - b'0');
    for _ in 0..2 {
        value = value * 10
            + bytes
                .next()
                .and_then(|digit| char::from(digit).to_digit(10))
                .ok_or_else(broken)?;
    }
    u8::try_from(value).map_err(|_| broken())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(text: &str) -> Name {
        text.parse().unwrap()
    }

    #[test]
    fn spellings_agree() {
        assert_eq!(name("WWW.Example.COM."), name("www.ex\\097mple.com"));
        assert_eq!(name("Bücher.example").to_string(), "xn--bcher-kva.example");
        assert_eq!(name("a\\.b\\000.c").to_string(), "a\\046b\\000.c");
        assert_ne!(name("\\221"), name("\\253"), "only ASCII letters fold");
    }

    #[test]
    fn zones_match_on_labels() {
        let zone = name("example.com");
        assert!(zone.covers(name("a.example.com").wire()) && zone.covers(zone.wire()));
        assert!(!zone.covers(name("badexample.com").wire()));
        assert!(!zone.covers(name("a\\.example.com").wire()));
        assert!(!zone.covers(name("a\\007example.com").wire()));
    }

    #[test]
    fn bad_names_are_refused() {
        let too_long = ["a"; 128].join(".");
        for text in [
            "",
            "..",
            ".a",
            "a..b",
            "a b",
            "a\\",
            "a\\25",
            "a\\256",
            &"a".repeat(64),
            &too_long,
        ] {
            assert!(text.parse::<Name>().is_err(), "{text}");
        }
        assert_eq!(name(&["a"; 127].join(".")).wire().len(), MAX_NAME);
    }
}

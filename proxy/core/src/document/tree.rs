//! TOML and JSON, parsed into one tree that remembers where each value stood.

use std::borrow::Cow;

use super::budget::{Budget, MAX_VALUES, TooLarge};
use super::toml::{Mistake, MistakeKind};
use crate::diagnostic::Diagnostic;

pub const MAX_NESTING: usize = 32;
/// Lines are counted in blocks of this many bytes, so a text of empty lines needs no large index.
const BLOCK_BYTES: usize = 128;

pub struct Document<'a> {
    pub file: &'a str,
    pub root: Node<'a>,
    pub is_toml: bool,
    text: &'a str,
    /// The line that each block of the text starts on.
    block_lines: Vec<u32>,
}

pub struct Node<'a> {
    /// The key that holds it, or that holds its array.
    pub key: Cow<'a, str>,
    /// A byte offset into the text.
    pub at: u32,
    pub value: Value<'a>,
}

pub enum Value<'a> {
    Null,
    Bool(bool),
    Integer(i128),
    Float(f64),
    Text(Cow<'a, str>),
    Array(Vec<Node<'a>>),
    Table(Vec<Node<'a>>),
}

/// The text of a file as editors save it: UTF-8 with or without a BOM, or UTF-16 with one; any kind
/// of line end.
pub fn decode<'a>(file: &str, bytes: &'a [u8]) -> Result<Cow<'a, str>, Diagnostic> {
    let not_text = |line| {
        Diagnostic::new(
            file,
            line,
            "this is not UTF-8 text",
            "save the file as UTF-8",
        )
    };
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = rest.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16(&units)
            .map(Cow::Owned)
            .map_err(|_| not_text(0))
    };
    let text: Cow<'a, str> = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => match std::str::from_utf8(bytes) {
            Ok(text) => Ok(text.trim_start_matches('\u{feff}').into()),
            Err(error) => Err(not_text(
                bytes[..error.valid_up_to()]
                    .split(|byte| *byte == b'\n')
                    .count() as u32,
            )),
        },
    }?;
    Ok(if text.contains('\r') && !text.contains('\n') {
        text.replace('\r', "\n").into()
    } else {
        text
    })
}

impl<'a> Document<'a> {
    /// Text that starts with `{`, or whose file ends in `.json`, is JSON. All else is TOML.
    pub fn parse(file: &'a str, text: &'a str) -> Result<Self, Diagnostic> {
        Self::parse_within(file, text, MAX_VALUES)
    }

    /// The same, with another limit than [`MAX_VALUES`].
    pub fn parse_within(file: &'a str, text: &'a str, values: usize) -> Result<Self, Diagnostic> {
        let is_toml =
            !text.trim_start().starts_with('{') && !file.to_ascii_lowercase().ends_with(".json");
        let mut block_lines = vec![1];
        let mut line = 1;
        for block in text.as_bytes().chunks(BLOCK_BYTES) {
            line += line_ends(block);
            block_lines.push(line);
        }
        let root = Node {
            key: "".into(),
            at: 0,
            value: Value::Null,
        };
        let mut document = Self {
            file,
            root,
            is_toml,
            text,
            block_lines,
        };
        let budget = Budget::new(values);
        document.root = if is_toml {
            super::toml::parse(text, &budget).map_err(|mistake| document.describe(mistake))?
        } else {
            super::json::parse(file, text, &budget)?
        };
        Ok(document)
    }

    pub fn line(&self, at: u32) -> u32 {
        let at = self.text.len().min(at as usize);
        let block = at / BLOCK_BYTES;
        self.block_lines[block] + line_ends(&self.text.as_bytes()[block * BLOCK_BYTES..at])
    }

    pub fn last_line(&self) -> u32 {
        (self.line(u32::MAX) - 1).max(1)
    }

    fn describe(&self, Mistake { at, kind }: Mistake) -> Diagnostic {
        let line = self.line(at);
        let near = self.text.lines().nth(line as usize - 1).unwrap_or_default();
        let (cause, fix) = match kind {
            MistakeKind::Syntax(why) => {
                let fix = if near.contains(['“', '”', '‘', '’']) {
                    "use straight quotes (\")"
                } else if near.contains('\u{a0}') {
                    "replace the no-break space with a plain one"
                } else {
                    "look on this line for a missing quote, bracket, comma or equals sign"
                };
                (format!("this is not valid TOML: {why}"), fix)
            }
            MistakeKind::DuplicateKey => (
                "this is not valid TOML: duplicate key".into(),
                "keep one of the two, or rename it",
            ),
            MistakeKind::TooDeep => (
                format!("this is not valid TOML: values nest more than {MAX_NESTING} deep"),
                "flatten them",
            ),
            MistakeKind::NumberOutOfRange => (
                "this number is out of range".into(),
                "use a smaller, finite one",
            ),
            MistakeKind::TooLarge(why) => (why.to_string(), TooLarge::FIX),
        };
        Diagnostic::new(self.file, line, cause, fix)
    }
}

fn line_ends(bytes: &[u8]) -> u32 {
    bytes.iter().filter(|byte| **byte == b'\n').count() as u32
}

impl<'a> Node<'a> {
    /// The entries of a table; none for any other value.
    pub fn entries(&self) -> &[Node<'a>] {
        if let Value::Table(entries) = &self.value {
            entries
        } else {
            &[]
        }
    }

    pub fn get(&self, key: &str) -> Option<&Node<'a>> {
        self.entries()
            .iter()
            .find(|entry| entry.key == key && !matches!(entry.value, Value::Null))
    }

    pub fn as_text(&self) -> Option<&str> {
        match &self.value {
            Value::Text(text) => Some(text),
            _ => None,
        }
    }

    /// The offset of the last thing written inside it.
    pub fn last_offset(&self) -> u32 {
        match &self.value {
            Value::Array(inner) | Value::Table(inner) => {
                inner.iter().map(Node::last_offset).fold(self.at, u32::max)
            }
            _ => self.at,
        }
    }

    pub fn depth(&self) -> usize {
        match &self.value {
            Value::Array(inner) | Value::Table(inner) => {
                1 + inner.iter().map(Node::depth).max().unwrap_or(0)
            }
            _ => 0,
        }
    }

    /// The value as JSON, with its keys sorted and one spelling for each number.
    pub fn to_json(&self) -> serde_json::Value {
        use serde_json::Value as Json;
        match &self.value {
            Value::Null => Json::Null,
            Value::Bool(value) => Json::Bool(*value),
            Value::Integer(number) => {
                serde_json::Number::from_i128(*number).map_or(Json::Null, Json::Number)
            }
            Value::Float(number) if number.fract() == 0.0 && number.abs() < 1e15 => {
                Json::from(*number as i64)
            }
            Value::Float(number) => Json::from(*number),
            Value::Text(text) => Json::from(&**text),
            Value::Array(items) => items.iter().map(Node::to_json).collect(),
            Value::Table(entries) => {
                let mut json: Json = entries
                    .iter()
                    .map(|entry| (entry.key.to_string(), entry.to_json()))
                    .collect();
                json.sort_all_objects();
                json
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_toml_mistake_gets_the_fix_for_its_kind() {
        for (text, fix) in [
            ("a = 1\na = 2", "keep one of the two"),
            ("[a]\n[a]", "keep one of the two"),
            ("a = 1\nb = “x”", "use straight quotes"),
            ("a = 1\nb =\u{a0}1", "no-break space"),
            ("a = 1\nb = \"x", "missing quote"),
        ] {
            let diagnostic = Document::parse("test.toml", text).err().unwrap();
            assert_eq!(diagnostic.line, 2, "{diagnostic}");
            assert!(diagnostic.fix.contains(fix), "{diagnostic}");
        }
    }
}

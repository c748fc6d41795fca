//! TOML and JSON, parsed into one tree that remembers where each value stood.

use std::borrow::Cow;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::diagnostic::Diagnostic;

pub const MAX_NESTING: usize = 32;

pub struct Document<'a> {
    pub file: &'a str,
    pub root: Node<'a>,
    pub is_toml: bool,
    line_starts: Vec<u32>,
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
        let is_toml =
            !text.trim_start().starts_with('{') && !file.to_ascii_lowercase().ends_with(".json");
        let line_starts = text
            .match_indices('\n')
            .map(|(at, _)| at as u32 + 1)
            .collect();
        let root = Node {
            key: "".into(),
            at: 0,
            value: Value::Null,
        };
        let mut document = Self {
            file,
            root,
            is_toml,
            line_starts,
        };
        document.root = if is_toml {
            document.parse_toml(text)?
        } else {
            super::json::parse(file, text)?
        };
        Ok(document)
    }

    pub fn line(&self, at: u32) -> u32 {
        self.line_starts.partition_point(|start| *start <= at) as u32 + 1
    }

    pub fn last_line(&self) -> u32 {
        self.line_starts.len().max(1) as u32
    }

    fn parse_toml(&self, text: &'a str) -> Result<Node<'a>, Diagnostic> {
        let table = DeTable::parse(text).map_err(|error| {
            let line = error.span().map_or(0, |span| self.line(span.start as u32));
            let near = text
                .lines()
                .nth((line as usize).saturating_sub(1))
                .unwrap_or_default();
            // The `toml` crate gives its errors no kind. Only the hint rests on its wording, and a
            // test holds it to that.
            let fix = if error.message().contains("duplicate") {
                "keep one of the two, or rename it"
            } else if near.contains(['“', '”', '‘', '’']) {
                "use straight quotes (\")"
            } else if near.contains('\u{a0}') {
                "replace the no-break space with a plain one"
            } else {
                "look on this line for a missing quote, bracket, comma or equals sign"
            };
            Diagnostic::new(
                self.file,
                line,
                format!("this is not valid TOML: {}", error.message()),
                fix,
            )
        })?;
        self.convert(
            "".into(),
            Spanned::new(0..0, DeValue::Table(table.into_inner())),
            0,
        )
    }

    fn convert(
        &self,
        key: Cow<'a, str>,
        value: Spanned<DeValue<'a>>,
        depth: usize,
    ) -> Result<Node<'a>, Diagnostic> {
        let at = value.span().start as u32;
        let problem = |cause: &str, fix| Diagnostic::new(self.file, self.line(at), cause, fix);
        if depth > MAX_NESTING {
            return Err(problem(
                &format!("values nest more than {MAX_NESTING} deep"),
                "flatten them",
            ));
        }
        let bad_number = || problem("this number is out of range", "use a smaller, finite one");
        let value = match value.into_inner() {
            DeValue::String(text) => Value::Text(text),
            DeValue::Boolean(value) => Value::Bool(value),
            DeValue::Datetime(moment) => Value::Text(moment.to_string().into()),
            DeValue::Integer(number) => Value::Integer(
                i64::from_str_radix(number.as_str(), number.radix())
                    .map_err(|_| bad_number())?
                    .into(),
            ),
            DeValue::Float(number) => Value::Float(
                number
                    .as_str()
                    .parse()
                    .ok()
                    .filter(|n: &f64| n.is_finite())
                    .ok_or_else(bad_number)?,
            ),
            DeValue::Array(items) => {
                let items = items
                    .into_iter()
                    .map(|item| self.convert(key.clone(), item, depth + 1));
                Value::Array(items.collect::<Result<_, _>>()?)
            }
            DeValue::Table(table) => {
                let mut entries = Vec::with_capacity(table.len());
                for (key, value) in table {
                    entries.push(self.convert(key.into_inner(), value, depth + 1)?);
                }
                Value::Table(entries)
            }
        };
        Ok(Node { key, at, value })
    }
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

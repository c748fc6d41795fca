//! Parses JSON into the document tree.

use std::borrow::Cow;
use std::cell::Cell;
use std::fmt;

use hashbrown::HashSet;
use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde_json::error::Category;

use super::budget::{Budget, TooLarge};
use super::{MAX_NESTING, Node, Value};
use crate::diagnostic::Diagnostic;

pub(super) fn parse<'a>(
    file: &str,
    text: &'a str,
    budget: &Budget,
) -> Result<Node<'a>, Diagnostic> {
    let source = Source {
        text,
        budget,
        too_large: Cell::new(None),
    };
    parse_root(&source).map_err(|error| {
        if let Some(why) = source.too_large.get() {
            return Diagnostic::new(file, error.line() as u32, why.to_string(), TooLarge::FIX);
        }
        let fix = match error.classify() {
            Category::Eof => "the text is cut short: write or send it again, whole",
            Category::Data => "remove what is repeated or too deep",
            Category::Syntax | Category::Io => {
                "look on this line for a missing or stray quote, bracket or comma; \
                 JSON has no comments"
            }
        };
        let cause = format!("this is not valid JSON: {error}");
        Diagnostic::new(file, error.line() as u32, cause, fix)
    })
}

struct Source<'a, 'b> {
    text: &'a str,
    budget: &'b Budget,
    /// serde's errors carry only text.
    too_large: Cell<Option<TooLarge>>,
}

impl Source<'_, '_> {
    fn refuse<E: de::Error>(&self, why: TooLarge) -> E {
        self.too_large.set(Some(why));
        E::custom(why)
    }
}

fn parse_root<'a>(source: &Source<'a, '_>) -> serde_json::Result<Node<'a>> {
    let mut json = serde_json::Deserializer::from_str(source.text);
    let seed = JsonSeed {
        source,
        key: "".into(),
        at: 0,
        depth: 0,
    };
    let root = seed.deserialize(&mut json)?;
    json.end()?;
    Ok(root)
}

/// serde_json gives no positions, but a string that it borrows shows its own. Other values take
/// their key's.
struct JsonSeed<'a, 'b> {
    source: &'b Source<'a, 'b>,
    key: Cow<'a, str>,
    at: u32,
    depth: usize,
}

impl<'a> JsonSeed<'a, '_> {
    fn node<E>(self, value: Value<'a>) -> Result<Node<'a>, E> {
        Ok(Node {
            key: self.key,
            at: self.at,
            value,
        })
    }

    fn child(&self, key: Cow<'a, str>, at: u32) -> Self {
        Self {
            source: self.source,
            key,
            at,
            depth: self.depth + 1,
        }
    }
}

impl<'a> DeserializeSeed<'a> for JsonSeed<'a, '_> {
    type Value = Node<'a>;

    fn deserialize<D: de::Deserializer<'a>>(self, json: D) -> Result<Node<'a>, D::Error> {
        if self.depth > MAX_NESTING {
            return Err(de::Error::custom(format!(
                "values nest more than {MAX_NESTING} deep"
            )));
        }
        json.deserialize_any(self)
    }
}

impl<'a> Visitor<'a> for JsonSeed<'a, '_> {
    type Value = Node<'a>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Node<'a>, E> {
        self.node(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Node<'a>, E> {
        self.node(Value::Bool(value))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Node<'a>, E> {
        self.node(Value::Integer(number.into()))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Node<'a>, E> {
        self.node(Value::Integer(number.into()))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Node<'a>, E> {
        self.node(Value::Float(number))
    }

    fn visit_str<E>(self, text: &str) -> Result<Node<'a>, E> {
        self.node(Value::Text(text.to_owned().into()))
    }

    fn visit_borrowed_str<E>(self, text: &'a str) -> Result<Node<'a>, E> {
        let at = (text.as_ptr().addr() - self.source.text.as_ptr().addr()) as u32;
        Self { at, ..self }.node(Value::Text(text.into()))
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut array: A) -> Result<Node<'a>, A::Error> {
        let mut items: Vec<Node<'a>> = Vec::new();
        while let Some(mut item) = array.next_element_seed(self.child(self.key.clone(), self.at))? {
            item.at = item.entries().first().map_or(item.at, |first| first.at);
            let pushed = self.source.budget.push_item(&mut items, item);
            pushed.map_err(|why| self.source.refuse(why))?;
        }
        items.shrink_to_fit();
        self.node(Value::Array(items))
    }

    fn visit_map<A: MapAccess<'a>>(self, mut object: A) -> Result<Node<'a>, A::Error> {
        let mut entries = Vec::new();
        let mut seen = HashSet::new();
        while let Some(key) = object.next_key_seed(self.child("".into(), self.at))? {
            let Value::Text(name) = key.value else {
                return Err(de::Error::custom("a key must be a string"));
            };
            if !seen.insert(name.clone()) {
                return Err(de::Error::custom(format!("duplicate key {name:?}")));
            }
            let entry = object.next_value_seed(self.child(name, key.at))?;
            let pushed = self.source.budget.push_entry(&mut entries, entry);
            pushed.map_err(|why| self.source.refuse(why))?;
        }
        entries.shrink_to_fit();
        self.node(Value::Table(entries))
    }
}

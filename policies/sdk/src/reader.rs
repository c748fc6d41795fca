//! Reads a policy's settings into its own type, and reports every mistake with its place.
//!
//! Serde stops at the first mistake. So the value at fault is noted and left out, and the rest is
//! read again.

use std::cell::{Cell, RefCell};
use std::fmt;

use serde::de::value::{BytesDeserializer, MapAccessDeserializer, StrDeserializer};
use serde::de::{
    self, Deserialize, DeserializeOwned, DeserializeSeed, Deserializer, Expected, MapAccess,
    SeqAccess, Unexpected, Visitor,
};

const MAX_MISTAKES: usize = 100;
/// No new pass starts once this many values have been read again, since `configure` has only so
/// much fuel.
const MAX_REREAD: usize = 3000;

thread_local! {
    /// Whether anything has objected to a [`State::Probed`] value, even if that was then forgiven.
    static WAS_PROBE_READ: Cell<bool> = const { Cell::new(false) };
}

/// The error has one line for each mistake, as the contract's `configure` takes them.
pub(crate) fn read<T: DeserializeOwned>(json: &str) -> Result<T, String> {
    // The proxy writes the JSON. Showing the error would add tables to every instance's memory.
    let root: Node = serde_json::from_str(json).or(Err("they are not JSON"))?;
    let run = Run::default();
    let reader = Reader {
        node: &root,
        parent: None,
        index: 0,
        is_field: true,
        is_key: false,
        run: &run,
    };
    let pass = || reader.read(|reader| T::deserialize(reader));
    let mut result = pass();
    run.visits.set(0);
    while let Err(error) = result {
        if !error.is_consequence {
            run.report(&error.path.unwrap_or_default(), &error.message);
        }
        if root.state.get() == State::LeftOut || !run.may_go_on() {
            return Err(run.mistakes.take().join("\n"));
        }
        result = pass();
    }
    if run.has_buffered.get() && run.mistakes.borrow().is_empty() {
        run.is_probing.set(true);
        reader.report_unread_keys(&|| pass().is_ok());
    }
    match run.mistakes.take() {
        mistakes if mistakes.is_empty() => result.map_err(|error| error.message),
        mistakes => Err(mistakes.join("\n")),
    }
}

struct Node {
    /// Empty in an array.
    key: String,
    value: Value,
    state: Cell<State>,
    /// In an array, how many items an earlier pass found sound.
    checked: Cell<usize>,
    /// In an array, the only item that a probe shows.
    focus: Cell<Option<usize>>,
}

enum Value {
    Null,
    Bool(bool),
    Unsigned(u64),
    Signed(i64),
    Float(f64),
    Text(String),
    Array(Vec<Node>),
    Table(Vec<Node>),
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Plain,
    /// Serde copied it without saying what for, as it does in a tagged enum or a flattened struct.
    Buffered,
    /// It is shown as a value that no type takes. If nothing objects, nothing reads its key.
    Probed,
    /// It has been reported.
    LeftOut,
}

/// What all passes share.
#[derive(Default)]
struct Run {
    mistakes: RefCell<Vec<String>>,
    visits: Cell<usize>,
    /// Counts the times that something was left out.
    omissions: Cell<usize>,
    has_buffered: Cell<bool>,
    is_probing: Cell<bool>,
}

impl Run {
    fn report(&self, path: &str, message: &str) {
        let line = format!("{path}: {message}").replace(['\n', '\r'], " ");
        self.mistakes.borrow_mut().push(line);
    }

    fn may_go_on(&self) -> bool {
        self.visits.get() < MAX_REREAD && self.mistakes.borrow().len() < MAX_MISTAKES
    }

    fn note_omission(&self) {
        self.omissions.set(self.omissions.get() + 1);
    }
}

#[derive(Clone, Copy)]
struct Reader<'a> {
    node: &'a Node,
    parent: Option<&'a Reader<'a>>,
    /// Its place in an array.
    index: usize,
    /// A struct said that it has this key.
    is_field: bool,
    /// The node is a table's key, which is text even if it stands for a number.
    is_key: bool,
    run: &'a Run,
}

impl Reader<'_> {
    fn child(&self, index: usize) -> Reader<'_> {
        Reader {
            node: &self.node.children()[index],
            parent: Some(self),
            index,
            is_field: matches!(self.node.value, Value::Array(_)),
            ..*self
        }
    }

    fn path(&self) -> String {
        match self.parent {
            None => "settings".into(),
            Some(parent) => match parent.node.value {
                Value::Array(_) => format!("{}[{}]", parent.path(), self.index),
                _ => format!("{}.{}", parent.path(), self.node.key),
            },
        }
    }

    fn leave_out(&self) -> String {
        self.node.state.set(State::LeftOut);
        self.run.note_omission();
        self.path()
    }

    /// Gives an error its place, unless a value within this one has.
    #[inline]
    fn read<T>(self, read: impl FnOnce(Self) -> Result<T, Error>) -> Result<T, Error> {
        self.run.visits.set(self.run.visits.get() + 1);
        let omissions = self.run.omissions.get();
        read(self).map_err(|error| self.locate(error, omissions))
    }

    #[cold]
    fn locate(&self, mut error: Error, omissions_before: usize) -> Error {
        if error.path.is_some() || self.run.is_probing.get() {
            return error;
        }
        let mut suspects = Vec::new();
        if let Some(found) = &error.found {
            self.find(found, &mut |it| suspects.push(it.node as *const Node));
        }
        if let (Some(found), [_]) = (&error.found, &suspects[..]) {
            self.find(found, &mut |it| error.path = Some(it.leave_out()));
        } else {
            error.is_consequence =
                suspects.is_empty() && self.run.omissions.get() > omissions_before;
            error.path = Some(self.leave_out());
        }
        error
    }

    /// Serde reads buffered values out of sight. One that is wrong is known by what it holds.
    fn find(&self, found: &str, visit: &mut dyn FnMut(&Reader<'_>)) {
        if self.node.state.get() == State::LeftOut {
            return;
        }
        if describe(self.node.as_unexpected()) == found {
            return visit(self);
        }
        for index in 0..self.node.children().len() {
            self.child(index).find(found, visit);
        }
    }

    /// `is_accepted` makes a pass.
    fn report_unread_keys(&self, is_accepted: &dyn Fn() -> bool) {
        for index in 0..self.node.children().len() {
            let child = self.child(index);
            self.node.focus.set(Some(index));
            if child.node.state.get() == State::Buffered && self.run.may_go_on() {
                child.node.state.set(State::Probed);
                WAS_PROBE_READ.set(false);
                if is_accepted() && !WAS_PROBE_READ.get() {
                    self.run.report(&child.leave_out(), &unknown_key("", &[]));
                    continue;
                }
                child.node.state.set(State::Buffered);
            }
            child.report_unread_keys(is_accepted);
        }
        self.node.focus.set(None);
    }

    fn items(&self) -> Children<'_> {
        let count = self.node.children().len();
        let (next, end) = match (self.run.is_probing.get(), self.node.focus.get()) {
            (true, Some(only)) => (only, only + 1),
            (true, None) => (0, count),
            (false, _) => (self.node.checked.get(), count),
        };
        if next > 0 {
            self.run.note_omission();
        }
        Children {
            of: self,
            next,
            end,
            fields: None,
        }
    }

    fn entries(&self, fields: Option<&'static [&'static str]>) -> Children<'_> {
        Children {
            of: self,
            next: 0,
            end: self.node.children().len(),
            fields,
        }
    }

    fn visit<'de, V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.is_key {
            return visitor.visit_str(&self.node.key);
        }
        match &self.node.value {
            Value::Null => visitor.visit_unit(),
            Value::Bool(value) => visitor.visit_bool(*value),
            Value::Unsigned(number) => visitor.visit_u64(*number),
            Value::Signed(number) => visitor.visit_i64(*number),
            Value::Float(number) => visitor.visit_f64(*number),
            Value::Text(text) => visitor.visit_str(text),
            Value::Array(_) => {
                let mut items = self.items();
                let value = visitor.visit_seq(&mut items)?;
                match items.advance() {
                    Some(_) => Err(de::Error::custom("it has too many items; remove some")),
                    None => Ok(value),
                }
            }
            Value::Table(_) => visitor.visit_map(self.entries(None)),
        }
    }

    fn visit_number<'de, V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.is_key {
            if let Ok(number) = self.node.key.parse() {
                return visitor.visit_u64(number);
            } else if let Ok(number) = self.node.key.parse() {
                return visitor.visit_i64(number);
            }
        }
        self.visit(visitor)
    }
}

macro_rules! forward {
    ($to:ident: $($method:ident($($unused:ty),*))*) => {
        $(fn $method<V: Visitor<'de>>(self, $(_: $unused,)* visitor: V) -> Result<V::Value, Error> {
            self.$to(visitor)
        })*
    };
}

impl<'de> Deserializer<'de> for Reader<'_> {
    type Error = Error;

    forward!(visit_number:
        deserialize_u8() deserialize_u16() deserialize_u32() deserialize_u64() deserialize_u128()
        deserialize_i8() deserialize_i16() deserialize_i32() deserialize_i64() deserialize_i128()
        deserialize_f32() deserialize_f64());
    forward!(visit:
        deserialize_bool() deserialize_char() deserialize_str() deserialize_string()
        deserialize_bytes() deserialize_byte_buf() deserialize_unit() deserialize_seq()
        deserialize_map() deserialize_identifier() deserialize_unit_struct(&'static str)
        deserialize_tuple(usize) deserialize_tuple_struct(&'static str, usize));

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if !self.is_field && !self.is_key {
            if self.node.state.get() == State::Probed {
                return visitor.visit_newtype_struct(BytesDeserializer::new(&[0xff]));
            }
            self.node.state.set(State::Buffered);
            self.run.has_buffered.set(true);
        }
        self.visit(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.node.value {
            Value::Null if !self.is_key => visitor.visit_none(),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        match self.node.value {
            Value::Table(_) if !self.is_key => visitor.visit_map(self.entries(Some(fields))),
            _ => Err(de::Error::invalid_type(self.node.as_unexpected(), &visitor)),
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        match &self.node.value {
            _ if self.is_key => visitor.visit_enum(StrDeserializer::new(&self.node.key)),
            Value::Text(text) => visitor.visit_enum(StrDeserializer::new(text)),
            Value::Table(entries) if entries.len() == 1 => {
                visitor.visit_enum(MapAccessDeserializer::new(self.entries(None)))
            }
            _ => Err(de::Error::invalid_type(self.node.as_unexpected(), &visitor)),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if !self.is_field {
            self.run.report(&self.leave_out(), &unknown_key("", &[]));
        }
        visitor.visit_unit()
    }
}

/// The items of an array, or the entries of a table.
struct Children<'a> {
    of: &'a Reader<'a>,
    next: usize,
    end: usize,
    /// The keys that are known, if the table is read as a struct.
    fields: Option<&'static [&'static str]>,
}

impl<'a> Children<'a> {
    fn advance(&mut self) -> Option<Reader<'a>> {
        while self.next < self.end {
            let child = self.of.child(self.next);
            let key = &*child.node.key;
            self.next += 1;
            if child.node.state.get() == State::LeftOut {
                child.run.note_omission();
            } else if let Some(fields) = self.fields.filter(|fields| !fields.contains(&key)) {
                child
                    .run
                    .report(&child.leave_out(), &unknown_key(key, fields));
            } else {
                return Some(child);
            }
        }
        None
    }
}

impl<'de> SeqAccess<'de> for Children<'_> {
    type Error = Error;

    fn next_element_seed<T: DeserializeSeed<'de>>(
        &mut self,
        seed: T,
    ) -> Result<Option<T::Value>, Error> {
        let Some(item) = self.advance() else {
            return Ok(None);
        };
        let value = item.read(|item| seed.deserialize(item))?;
        self.of.node.checked.set(self.next);
        Ok(Some(value))
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.end - self.next)
    }
}

impl<'de> MapAccess<'de> for Children<'_> {
    type Error = Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, Error> {
        let Some(entry) = self.advance() else {
            return Ok(None);
        };
        let is_key = true;
        let key = entry.read(|entry| seed.deserialize(Reader { is_key, ..entry }))?;
        Ok(Some(key))
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, Error> {
        let entry = Reader {
            is_field: self.fields.is_some(),
            ..self.of.child(self.next - 1)
        };
        entry.read(|entry| seed.deserialize(entry))
    }
}

#[derive(Debug)]
struct Error {
    /// "CAUSE; FIX".
    message: String,
    /// The value that is wrong, as [`describe`] gives it.
    found: Option<String>,
    path: Option<String>,
    /// It may be due only to what was left out.
    is_consequence: bool,
}

impl Error {
    fn new(message: String, found: Option<String>) -> Self {
        Self {
            message,
            found,
            path: None,
            is_consequence: false,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl de::Error for Error {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self::new(message.to_string(), None)
    }

    fn invalid_type(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        if matches!(found, Unexpected::NewtypeStruct | Unexpected::Bytes(_)) {
            WAS_PROBE_READ.set(true);
        }
        let found = describe(found);
        let expected = in_plain_words(&expected.to_string());
        let message = format!("it cannot be {found}; write {expected}");
        Self::new(message, Some(found))
    }

    fn invalid_value(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        Self::invalid_type(found, expected)
    }

    fn unknown_variant(written: &str, known: &'static [&'static str]) -> Self {
        let found = describe(Unexpected::Str(written));
        let message = format!("{found} is not a known value; {}", suggest(written, known));
        Self::new(message, Some(found))
    }

    fn unknown_field(written: &str, known: &'static [&'static str]) -> Self {
        Self::new(unknown_key(written, known), None)
    }

    fn missing_field(key: &'static str) -> Self {
        Self::new(format!("`{key}` is missing; add it"), None)
    }
}

fn unknown_key(written: &str, known: &[&str]) -> String {
    match written {
        "" => "unknown setting; correct its spelling, or remove it".into(),
        _ => format!("unknown setting `{written}`; {}", suggest(written, known)),
    }
}

fn suggest(written: &str, known: &[&str]) -> String {
    let distance = |word: &str| match written.len() {
        0..=32 => strsim::osa_distance(written, word),
        _ => usize::MAX,
    };
    // Only a word of about the same length can be near, and each comparison costs much fuel.
    let near = known.iter().find(|word| {
        let most = word.len().div_ceil(4);
        word.len().abs_diff(written.len()) <= most && distance(word) <= most
    });
    match near {
        Some(word) => format!("did you mean \"{word}\"?"),
        None if known.is_empty() => "remove it".into(),
        None => format!("use one of: {}", known.join(", ")),
    }
}

fn describe(value: Unexpected<'_>) -> String {
    match value {
        Unexpected::Bool(value) => value.to_string(),
        Unexpected::Unsigned(number) => number.to_string(),
        Unexpected::Signed(number) => number.to_string(),
        Unexpected::Str(text) => format!("\"{text}\""),
        Unexpected::Unit => "null".into(),
        Unexpected::Seq => "an array".into(),
        Unexpected::Map => "a table".into(),
        // Writing a float would add tables to every instance's memory.
        Unexpected::Float(_) => "a number with a decimal point".into(),
        Unexpected::Other(what) => what.into(),
        _ => "this kind of value".into(),
    }
}

/// Serde describes what it expects in Rust's terms.
fn in_plain_words(expected: &str) -> String {
    match expected {
        "u8" => "a whole number from 0 to 255",
        "u16" => "a whole number from 0 to 65535",
        "u32" | "usize" => "a whole number from 0 to 4294967295",
        "u64" => "a whole number that is not negative",
        "i8" | "i16" | "i32" | "i64" => "a whole number",
        "f32" | "f64" => "a number",
        "a boolean" => "true or false",
        "a sequence" => "an array",
        "a map" => "a table",
        _ if expected.starts_with("a nonzero u") => "a whole number above 0",
        _ if expected.starts_with("struct ") => "a table",
        _ if expected.starts_with("enum ") => "a string",
        _ => expected,
    }
    .into()
}

impl Node {
    fn new(value: Value) -> Self {
        Self {
            key: String::new(),
            value,
            state: Cell::new(State::Plain),
            checked: Cell::new(0),
            focus: Cell::new(None),
        }
    }

    fn children(&self) -> &[Node] {
        match &self.value {
            Value::Array(children) | Value::Table(children) => children,
            _ => &[],
        }
    }

    fn as_unexpected(&self) -> Unexpected<'_> {
        match &self.value {
            Value::Null => Unexpected::Unit,
            Value::Bool(value) => Unexpected::Bool(*value),
            Value::Unsigned(number) => Unexpected::Unsigned(*number),
            Value::Signed(number) => Unexpected::Signed(*number),
            Value::Float(number) => Unexpected::Float(*number),
            Value::Text(text) => Unexpected::Str(text),
            Value::Array(_) => Unexpected::Seq,
            Value::Table(_) => Unexpected::Map,
        }
    }
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        json.deserialize_any(ValueVisitor).map(Self::new)
    }
}

struct ValueVisitor;

impl<'de> Visitor<'de> for ValueVisitor {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(Value::Bool(value))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Value, E> {
        Ok(Value::Unsigned(number))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Value, E> {
        Ok(Value::Signed(number))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Value, E> {
        Ok(Value::Float(number))
    }

    fn visit_str<E>(self, text: &str) -> Result<Value, E> {
        Ok(Value::Text(text.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let mut nodes = Vec::new();
        while let Some(node) = items.next_element()? {
            nodes.push(node);
        }
        Ok(Value::Array(nodes))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut nodes = Vec::new();
        while let Some((key, node)) = entries.next_entry()? {
            nodes.push(Node { key, ..node });
        }
        Ok(Value::Table(nodes))
    }
}

#[cfg(test)]
mod tests {
    #![expect(dead_code, reason = "the fields are only read into")]

    use std::collections::BTreeMap;

    use serde::Deserialize;

    use super::read;

    #[derive(Debug, Default, Deserialize)]
    #[serde(default)]
    struct Settings {
        limit: u8,
        modes: Vec<Mode>,
        pairs: Vec<Pair>,
        by_code: BTreeMap<u16, Side>,
        free: serde_json::Value,
        either: Option<Either>,
        merged: Option<Merged>,
    }

    #[derive(Debug, Deserialize)]
    #[serde(tag = "kind", rename_all = "lowercase")]
    enum Mode {
        Block { after: Option<u32> },
        Allow,
    }

    #[derive(Debug, Deserialize)]
    struct Pair {
        from: String,
        to: (u8, u8),
    }

    #[derive(Debug, Deserialize)]
    #[serde(rename_all = "lowercase")]
    enum Side {
        Left,
        Right { by: Option<u8> },
    }

    #[derive(Debug, Deserialize)]
    #[serde(untagged)]
    enum Either {
        One { a: u8 },
        Other { b: Option<u8> },
    }

    #[derive(Debug, Deserialize)]
    struct Merged {
        #[serde(flatten)]
        pair: Pair,
    }

    fn mistakes(json: &str) -> Vec<String> {
        let error = read::<Settings>(json).unwrap_err();
        error.lines().map(String::from).collect()
    }

    #[test]
    fn sound_settings_of_every_shape_are_read_whole() {
        let settings: Settings = read(
            r#"{"modes": [{"after": 3, "kind": "block"}, {"kind": "allow"}], "either": {"a": 1},
            "by_code": {"1": "left", "2": {"right": {"by": 1}}}, "free": {"x": {"y": [null]}},
            "merged": {"from": "a", "to": [1, 2]}}"#,
        )
        .unwrap();
        assert!(matches!(
            settings.modes[..],
            [Mode::Block { after: Some(3) }, Mode::Allow]
        ));
        assert_eq!(settings.merged.unwrap().pair.to, (1, 2));
        assert_eq!(settings.by_code.len(), 2);
    }

    #[test]
    fn every_mistake_is_reported_once_and_causes_no_other() {
        assert_eq!(
            mistakes(
                r#"{"by_code": {"1": "lefft", "2": {"right": {"bi": 1}}}, "limit": 300, "limt": 1,
                "pairs": [{"from": 1, "to": [1, "2"]}, {"from": "a", "to": [1, 2]}, {"to": [1, 2]},
                {"form": "a", "to": [1, 2]}]}"#
            ),
            [
                r#"settings.by_code.1: "lefft" is not a known value; did you mean "left"?"#,
                "settings.by_code.2.right.bi: unknown setting; correct its spelling, or remove it",
                "settings.limit: it cannot be 300; write a whole number from 0 to 255",
                r#"settings.limt: unknown setting `limt`; did you mean "limit"?"#,
                "settings.pairs[0].from: it cannot be 1; write a string",
                r#"settings.pairs[0].to[1]: it cannot be "2"; write a whole number from 0 to 255"#,
                "settings.pairs[2]: `from` is missing; add it",
                r#"settings.pairs[3].form: unknown setting `form`; did you mean "from"?"#,
            ]
        );
    }

    #[test]
    fn keys_within_a_tagged_enum_or_a_flattened_struct_are_checked_too() {
        let places = |json| -> Vec<String> {
            let place = |line: String| line.split(':').next().unwrap().into();
            mistakes(json).into_iter().map(place).collect()
        };
        assert_eq!(
            places(
                r#"{"merged": {"from": "a", "to": [1, 2], "x": 1},
                "modes": [{"kind": "allow"}, {"aftre": 3, "kind": "block"}]}"#
            ),
            ["settings.merged.x", "settings.modes[1].aftre"]
        );
        assert_eq!(
            places(r#"{"modes": [{"after": "3", "kind": "block"}, {"kind": "blok"}]}"#),
            ["settings.modes[0].after", "settings.modes[1].kind"]
        );
    }
}

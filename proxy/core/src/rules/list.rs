//! A policy's list, as the rules name it.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Serialize;

use super::is_default;
use super::read::{RulesContext, RulesReader};
use crate::digest::Digest;
use crate::document::{FromNode, Node, Number, Value, required};
use crate::list::{Options, Wildcards};

crate::table! {
    /// A list, and how it is read.
    #[derive(Clone, Debug, JsonSchema, PartialEq, Serialize)]
    #[serde(deny_unknown_fields)]
    pub struct ListTable as "a list" in RulesContext<'_> {
        /// A path, or `sha256:HEX`.
        #[schemars(with = "String")]
        pub file: Digest => required("\"ads.txt\""),
        /// Without it, `*.x` does not cover `x`, and a list of only such entries gets a warning.
        #[serde(default, skip_serializing_if = "is_default")]
        pub wildcards: Option<Wildcards>,
        /// A file with fewer names and prefixes is refused, as one that was not downloaded whole.
        #[serde(default, skip_serializing_if = "is_default")]
        pub min_entries: Number<0, 100_000_000, 0>,
        /// Whether the rest of each line, after a name or a prefix, is a value for the policy.
        #[serde(default, skip_serializing_if = "is_default")]
        pub values: bool,
    }
}

/// A table that has only `file` is written as that file alone, and so has the same digest.
#[derive(Clone, Debug, PartialEq)]
pub struct ListSource(pub ListTable);

impl ListSource {
    pub fn file(&self) -> Digest {
        self.0.file
    }

    pub fn options(&self) -> Options {
        Options {
            wildcards: self.0.wildcards,
            values: self.0.values,
        }
    }

    pub fn min_entries(&self) -> usize {
        self.0.min_entries.0 as usize
    }

    fn plain(file: Digest) -> Self {
        Self(ListTable {
            file,
            wildcards: None,
            min_entries: Number::default(),
            values: false,
        })
    }
}

impl FromNode<RulesContext<'_>> for ListSource {
    fn from_node<'d>(reader: &mut RulesReader<'d, '_>, node: &'d Node<'d>) -> Option<Self> {
        match node.value {
            Value::Table(_) => ListTable::from_node(reader, node).map(Self),
            _ => Digest::from_node(reader, node).map(Self::plain),
        }
    }
}

impl Serialize for ListSource {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if *self == Self::plain(self.file()) {
            self.file().serialize(serializer)
        } else {
            self.0.serialize(serializer)
        }
    }
}

impl JsonSchema for ListSource {
    fn schema_name() -> Cow<'static, str> {
        "List".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "description": "A list's path or digest, or a table that also says how to read it.",
            "anyOf": [{ "type": "string" }, generator.subschema_for::<ListTable>()],
        })
    }
}

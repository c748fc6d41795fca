//! Whole numbers whose type holds their range, so that the reader and the schema share it.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Serialize;

use super::{FromNode, Node, Reader};

/// A number from `MIN` to `MAX`, which is `DEFAULT` unless it is written.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Number<const MIN: u32, const MAX: u32, const DEFAULT: u32>(pub u32);

/// A number from `MIN` to `MAX` that has no default.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
pub struct Bounded<T, const MIN: u32, const MAX: u32>(pub T);

impl<const MIN: u32, const MAX: u32, const DEFAULT: u32> Default for Number<MIN, MAX, DEFAULT> {
    fn default() -> Self {
        const { assert!(MIN <= DEFAULT && DEFAULT <= MAX) };
        Self(DEFAULT)
    }
}

impl<C, const MIN: u32, const MAX: u32, const DEFAULT: u32> FromNode<C>
    for Number<MIN, MAX, DEFAULT>
{
    fn from_node<'d>(reader: &mut Reader<'d, C>, node: &'d Node<'d>) -> Option<Self> {
        reader.integer(node, MIN..=MAX).map(Self)
    }
}

impl<C, T: TryFrom<u32>, const MIN: u32, const MAX: u32> FromNode<C> for Bounded<T, MIN, MAX> {
    fn from_node<'d>(reader: &mut Reader<'d, C>, node: &'d Node<'d>) -> Option<Self> {
        const { assert!((MAX as u128) >> (8 * size_of::<T>()) == 0) };
        let number = reader.integer(node, MIN..=MAX)?;
        T::try_from(number).ok().map(Self)
    }
}

impl<const MIN: u32, const MAX: u32, const DEFAULT: u32> JsonSchema for Number<MIN, MAX, DEFAULT> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        format!("Number_{MIN}_{MAX}_{DEFAULT}").into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let mut schema = Bounded::<u32, MIN, MAX>::json_schema(generator);
        schema.insert("default".into(), DEFAULT.into());
        schema
    }
}

impl<T: JsonSchema, const MIN: u32, const MAX: u32> JsonSchema for Bounded<T, MIN, MAX> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        format!("{}_{MIN}_{MAX}", T::schema_name()).into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let mut schema = T::json_schema(generator);
        schema.insert("minimum".into(), MIN.into());
        schema.insert("maximum".into(), MAX.into());
        schema
    }
}

/// The range of each whole number in the schema of `T`, by its JSON pointer in a document. Every
/// array has the one item `0`, and every map the one key `x`. A missing bound is `i64`'s own.
pub fn schema_ranges<T: JsonSchema>() -> BTreeMap<String, RangeInclusive<i64>> {
    let root = schemars::schema_for!(T).to_value();
    let mut ranges = BTreeMap::new();
    let mut pending = vec![(String::new(), &root)];
    while let Some((path, schema)) = pending.pop() {
        if schema["type"] == "integer" || schema["type"][0] == "integer" {
            let low = schema["minimum"].as_i64().unwrap_or(i64::MIN);
            let high = schema["maximum"].as_i64().unwrap_or(i64::MAX);
            ranges.insert(path.clone(), low..=high);
        }
        if let Some(target) = schema["$ref"]
            .as_str()
            .and_then(|it| root.pointer(&it[1..]))
        {
            pending.push((path.clone(), target));
        }
        for choice in schema["anyOf"].as_array().into_iter().flatten() {
            pending.push((path.clone(), choice));
        }
        for (key, inner) in schema["properties"].as_object().into_iter().flatten() {
            pending.push((format!("{path}/{key}"), inner));
        }
        for (keyword, step) in [("items", "0"), ("additionalProperties", "x")] {
            if let Some(inner) = schema.get(keyword) {
                pending.push((format!("{path}/{step}"), inner));
            }
        }
    }
    ranges
}

//! Declares a table of keys once: its struct, the keys that are known, and how each is read.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::str::FromStr;

use super::{Fields, Node, Reader};
use crate::diagnostic::ParseError;
use crate::keyword::Keyword;
use crate::name::Name;
use crate::net::Prefix;

/// Declares a struct whose fields are the keys of a table.
///
/// ```text
/// table! {
///     pub struct Dnstap as "[dnstap]" in BaseDirectory {
///         pub sample: Number<1, 1_000_000, 1>,
///         pub file: PathBuf => required("\"queries.dnstap\""),
///     }
/// }
/// ```
///
/// The text after `as` names the table in errors, and the type after `in` is the [`Reader`]'s
/// context. A key is read by its type's [`FromNode`], and has the type's default if it is absent or
/// wrong. After `=>` stands another way to read it: a function from the reader and the [`Key`] to
/// an `Option`, where `None` makes the whole table unusable. Either way every key is read, so one
/// run reports every mistake.
///
/// Fields in a second block, after `derived`, are not keys. They start at their default.
#[macro_export]
macro_rules! table {
    (
        $(#[$meta:meta])*
        pub struct $name:ident as $what:literal in $context:ty {
            $($(#[$key_meta:meta])* pub $key:ident: $type:ty $(=> $read:expr)?,)+
        }
        $(derived {
            $($(#[$derived_meta:meta])* pub $derived:ident: $derived_type:ty,)+
        })?
    ) => {
        $(#[$meta])*
        pub struct $name {
            $($(#[$key_meta])* pub $key: $type,)+
            $($($(#[$derived_meta])* pub $derived: $derived_type,)+)?
        }

        impl $name {
            pub(crate) const WHAT: &str = $what;
            pub(crate) const KEYS: &[&str] = &[$(stringify!($key)),+];

            /// Reports the table's unknown keys.
            pub(crate) fn fields<'d>(
                reader: &mut $crate::document::Reader<'d, $context>,
                node: &'d $crate::document::Node<'d>,
            ) -> Option<$crate::document::Fields<'d>> {
                reader.table(node, Self::WHAT, Self::KEYS)
            }

            pub(crate) fn from_fields<'d>(
                reader: &mut $crate::document::Reader<'d, $context>,
                fields: &$crate::document::Fields<'d>,
            ) -> Option<Self> {
                $(
                    let read = $crate::table!(@read $($read)?);
                    let $key: Option<$type> = read(reader, fields.key(stringify!($key)));
                )+
                Some(Self {
                    $($key: $key?,)+
                    $($($derived: Default::default(),)+)?
                })
            }
        }

        impl $crate::document::FromNode<$context> for $name {
            fn from_node<'d>(
                reader: &mut $crate::document::Reader<'d, $context>,
                node: &'d $crate::document::Node<'d>,
            ) -> Option<Self> {
                let fields = Self::fields(reader, node)?;
                Self::from_fields(reader, &fields)
            }
        }
    };
    (@read) => { $crate::document::optional };
    (@read $read:expr) => { $read };
}

/// A value that a reader with context `C` can read.
pub trait FromNode<C>: Sized {
    /// Gives `None` if the value is unusable, and reports why.
    fn from_node<'d>(reader: &mut Reader<'d, C>, node: &'d Node<'d>) -> Option<Self>;
}

/// One key of a table, whether or not it is written there.
#[derive(Clone, Copy)]
pub struct Key<'d> {
    pub table: Fields<'d>,
    pub name: &'static str,
}

impl<'d> Key<'d> {
    pub fn node(&self) -> Option<&'d Node<'d>> {
        self.table.get(self.name)
    }
}

/// Reads a key that has its type's default.
pub fn optional<'d, C, T: FromNode<C> + Default>(
    reader: &mut Reader<'d, C>,
    key: Key<'d>,
) -> Option<T> {
    Some(reader.value(key).unwrap_or_default())
}

/// Reads a key whose default is not its type's.
pub fn or_default<'d, C, T: FromNode<C>>(
    default: T,
) -> impl FnOnce(&mut Reader<'d, C>, Key<'d>) -> Option<T> {
    move |reader, key| Some(reader.value(key).unwrap_or(default))
}

/// Reads a key that must be there. If it is not, the fix shows `example` as its value.
pub fn required<'d, C, T: FromNode<C>>(
    example: &'static str,
) -> impl FnOnce(&mut Reader<'d, C>, Key<'d>) -> Option<T> {
    move |reader, key| {
        let node = reader.required(&key.table, key.name, example)?;
        T::from_node(reader, node)
    }
}

/// The context of a file that holds paths: where the relative ones start.
pub struct BaseDirectory(pub PathBuf);

impl FromNode<BaseDirectory> for PathBuf {
    fn from_node<'d>(reader: &mut Reader<'d, BaseDirectory>, node: &'d Node<'d>) -> Option<Self> {
        let text = reader.text(node)?;
        if text.is_empty() {
            let error = ParseError::new("is not a path", "write one, or remove the key");
            return reader.check(node, text, Err(error));
        }
        Some(reader.context.0.join(text))
    }
}

impl<C> FromNode<C> for bool {
    fn from_node<'d>(reader: &mut Reader<'d, C>, node: &'d Node<'d>) -> Option<Self> {
        reader.boolean(node)
    }
}

impl<C> FromNode<C> for String {
    fn from_node<'d>(reader: &mut Reader<'d, C>, node: &'d Node<'d>) -> Option<Self> {
        reader.text(node).map(Self::from)
    }
}

impl<C, T: Keyword + FromStr<Err = ParseError>> FromNode<C> for T {
    fn from_node<'d>(reader: &mut Reader<'d, C>, node: &'d Node<'d>) -> Option<Self> {
        reader.parsed(node)
    }
}

/// Reads a type from a string, by its `FromStr`.
macro_rules! read_by_parsing {
    ($name:ty) => {
        impl<C> $crate::document::FromNode<C> for $name {
            fn from_node<'d>(
                reader: &mut $crate::document::Reader<'d, C>,
                node: &'d $crate::document::Node<'d>,
            ) -> Option<Self> {
                reader.parsed(node)
            }
        }
    };
}
pub(crate) use read_by_parsing;

read_by_parsing!(Name);
read_by_parsing!(Prefix);

impl<C> FromNode<C> for SocketAddr {
    fn from_node<'d>(reader: &mut Reader<'d, C>, node: &'d Node<'d>) -> Option<Self> {
        let text = reader.text(node)?;
        let address = text.trim().parse().map_err(|_| {
            let fix = "write it like \"0.0.0.0:53\" or \"[::]:53\"";
            ParseError::new("is not an address with a port", fix)
        });
        reader.check(node, text, address)
    }
}

impl<C, T: FromNode<C>> FromNode<C> for Option<T> {
    fn from_node<'d>(reader: &mut Reader<'d, C>, node: &'d Node<'d>) -> Option<Self> {
        T::from_node(reader, node).map(Some)
    }
}

/// Holds the items that were understood.
impl<C, T: FromNode<C>> FromNode<C> for Vec<T> {
    fn from_node<'d>(reader: &mut Reader<'d, C>, node: &'d Node<'d>) -> Option<Self> {
        Some(reader.list(node, T::from_node))
    }
}

//! Turns a document's nodes into typed values. It notes every mistake, and stops at none.

use std::cell::Cell;
use std::ops::RangeInclusive;
use std::str::FromStr;

use super::{Document, FromNode, Key, Node, Value};
use crate::diagnostic::{Diagnostic, ParseError, is_near, suggest};

/// Beyond this, mistakes are counted but not described.
const MAX_DIAGNOSTICS: usize = 200;
/// How many known words one reading compares with misspelt ones. After that each mistake is
/// compared with only the first few.
const MAX_COMPARISONS: usize = 200_000;
const FEW_COMPARISONS: usize = 64;

/// `C` is whatever the kind of file needs beside its own text, such as where its paths start.
pub struct Reader<'d, C = ()> {
    pub document: &'d Document<'d>,
    pub context: C,
    diagnostics: Vec<Diagnostic>,
    warnings: Vec<Diagnostic>,
    mistakes: usize,
    /// Whether a mistake that was left undescribed is not transient.
    omitted_lasting: bool,
    comparisons_left: Cell<usize>,
}

/// A table whose keys were checked.
#[derive(Clone, Copy)]
pub struct Fields<'d> {
    pub node: &'d Node<'d>,
    pub has_unknown_key: bool,
}

impl<'d> Fields<'d> {
    pub fn get(&self, key: &str) -> Option<&'d Node<'d>> {
        self.node.get(key)
    }

    pub fn key(&self, name: &'static str) -> Key<'d> {
        Key { table: *self, name }
    }

    /// Where to report a mistake that concerns `key`: at it, or at the table if it is absent.
    pub fn place_of(&self, key: &str) -> &'d Node<'d> {
        self.get(key).unwrap_or(self.node)
    }
}

impl<'d> Reader<'d> {
    pub fn new(document: &'d Document<'d>) -> Self {
        Self::with_context(document, ())
    }
}

impl<'d, C> Reader<'d, C> {
    pub fn with_context(document: &'d Document<'d>, context: C) -> Self {
        Self {
            document,
            context,
            diagnostics: Vec::new(),
            warnings: Vec::new(),
            mistakes: 0,
            omitted_lasting: false,
            comparisons_left: Cell::new(MAX_COMPARISONS),
        }
    }

    /// How many mistakes it has met. Compare two readings to learn whether a part was understood.
    pub fn mistakes(&self) -> usize {
        self.mistakes
    }

    pub fn finish(mut self) -> Vec<Diagnostic> {
        self.diagnostics.sort_by_key(|diagnostic| diagnostic.line);
        if self.mistakes > self.diagnostics.len() {
            let cause = format!(
                "{} more mistakes are not shown",
                self.mistakes - self.diagnostics.len()
            );
            let fix = "fix those above, then check again";
            self.diagnostics.push(Diagnostic {
                is_transient: !self.omitted_lasting,
                ..Diagnostic::new(self.document.file, 0, cause, fix)
            });
        }
        self.diagnostics
    }

    pub fn line(&self, node: &Node<'_>) -> u32 {
        self.document.line(node.at)
    }

    pub fn report(&mut self, diagnostic: Diagnostic) {
        self.mistakes += 1;
        if self.diagnostics.len() < MAX_DIAGNOSTICS {
            self.diagnostics.push(diagnostic);
        } else if !diagnostic.is_transient {
            self.omitted_lasting = true;
        }
    }

    pub fn problem_at(&mut self, line: u32, cause: impl AsRef<str>, fix: impl AsRef<str>) {
        self.report(Diagnostic::new(self.document.file, line, cause, fix));
    }

    pub fn problem(&mut self, node: &Node<'_>, cause: impl AsRef<str>, fix: impl AsRef<str>) {
        self.problem_at(self.line(node), cause, fix);
    }

    /// Notes something that is accepted, but cannot be what was meant.
    pub fn warn(&mut self, node: &Node<'_>, cause: impl AsRef<str>, fix: impl AsRef<str>) {
        if self.warnings.len() < MAX_DIAGNOSTICS {
            let line = self.line(node);
            self.warnings
                .push(Diagnostic::new(self.document.file, line, cause, fix));
        }
    }

    pub fn take_warnings(&mut self) -> Vec<Diagnostic> {
        self.warnings.sort_by_key(|warning| warning.line);
        std::mem::take(&mut self.warnings)
    }

    /// A fix that names the nearest of `known`. It is empty once mistakes are only counted.
    pub fn suggest<'k>(&self, written: &str, known: impl IntoIterator<Item = &'k str>) -> String {
        if self.diagnostics.len() >= MAX_DIAGNOSTICS {
            return String::new();
        }
        let left = self.comparisons_left.get();
        let known: Vec<&str> = known.into_iter().take(left.max(FEW_COMPARISONS)).collect();
        self.comparisons_left.set(left.saturating_sub(known.len()));
        suggest(written, known)
    }

    fn wrong_type<T>(&mut self, node: &Node<'_>, wanted: &str, fix: &str) -> Option<T> {
        let found = match node.value {
            Value::Null => "null",
            Value::Bool(_) => "true or false",
            Value::Integer(_) => "a whole number",
            Value::Float(_) => "a fraction",
            Value::Text(_) => "a string",
            Value::Array(_) => "an array",
            Value::Table(_) => "a table",
        };
        self.problem(
            node,
            format!("{:?} must be {wanted}, but it is {found}", node.key),
            fix,
        );
        None
    }

    /// A table whose keys are the user's own.
    pub fn entries(&mut self, node: &'d Node<'d>) -> Option<&'d [Node<'d>]> {
        match &node.value {
            Value::Table(entries) => Some(entries),
            _ => self.wrong_type(
                node,
                "a table",
                "write it as { key = value }, or under a [header]",
            ),
        }
    }

    /// A table that may hold only the `known` keys. `what` names it in errors.
    pub fn table(&mut self, node: &'d Node<'d>, what: &str, known: &[&str]) -> Option<Fields<'d>> {
        let before = self.mistakes;
        for entry in self.entries(node)? {
            if known.contains(&&*entry.key) {
                continue;
            }
            let fix = self.suggest(&entry.key, known.iter().copied());
            self.problem(entry, format!("unknown key {:?} in {what}", entry.key), fix);
        }
        Some(Fields {
            node,
            has_unknown_key: self.mistakes > before,
        })
    }

    pub fn required(
        &mut self,
        fields: &Fields<'d>,
        key: &str,
        example: &str,
    ) -> Option<&'d Node<'d>> {
        let found = fields.get(key);
        // A misspelt key was reported already, with the right spelling as its fix.
        let is_misspelt = || {
            fields
                .node
                .entries()
                .iter()
                .any(|entry| entry.key != key && is_near(&entry.key, key))
        };
        if found.is_none() && !(fields.has_unknown_key && is_misspelt()) {
            let owner = if fields.node.key.is_empty() {
                "this".into()
            } else {
                format!("{:?}", fields.node.key)
            };
            self.problem(
                fields.node,
                format!("{owner} lacks {key:?}"),
                format!("add {key} = {example}"),
            );
        }
        found
    }

    pub fn array(&mut self, node: &'d Node<'d>) -> Option<&'d [Node<'d>]> {
        match &node.value {
            Value::Array(items) => Some(items),
            Value::Table(_) => self.wrong_type(
                node,
                "an array",
                "write its header with [[double brackets]]",
            ),
            _ => self.wrong_type(node, "an array", "put it in [square brackets]"),
        }
    }

    /// The items that `read` understands.
    pub fn list<T>(
        &mut self,
        node: &'d Node<'d>,
        mut read: impl FnMut(&mut Self, &'d Node<'d>) -> Option<T>,
    ) -> Vec<T> {
        let items = self.array(node).unwrap_or_default();
        let mut values = Vec::with_capacity(items.len());
        values.extend(items.iter().filter_map(|item| read(self, item)));
        values
    }

    pub fn text(&mut self, node: &'d Node<'d>) -> Option<&'d str> {
        match &node.value {
            Value::Text(text) => Some(text),
            _ => self.wrong_type(node, "a string", "put it in \"quotes\""),
        }
    }

    pub fn boolean(&mut self, node: &Node<'_>) -> Option<bool> {
        match node.value {
            Value::Bool(value) => Some(value),
            _ => self.wrong_type(node, "true or false", "write true or false, without quotes"),
        }
    }

    pub fn integer<T: Copy + Into<i128> + TryFrom<i128>>(
        &mut self,
        node: &Node<'_>,
        range: RangeInclusive<T>,
    ) -> Option<T> {
        let low = (*range.start()).into();
        let high = (*range.end()).into();
        let number = match node.value {
            Value::Integer(number) => number,
            Value::Float(number) if number.fract() == 0.0 => number as i128,
            _ => {
                return self.wrong_type(
                    node,
                    "a whole number",
                    "write digits only, without quotes or a unit",
                );
            }
        };
        if !(low..=high).contains(&number) {
            let fix = format!("use a number from {low} to {high}");
            self.problem(node, format!("{:?} cannot be {number}", node.key), fix);
            return None;
        }
        T::try_from(number).ok()
    }

    /// A string that spells a `T`.
    pub fn parsed<T: FromStr<Err = ParseError>>(&mut self, node: &'d Node<'d>) -> Option<T> {
        let text = self.text(node)?;
        self.check(node, text, text.trim().parse())
    }

    /// The value of a key, if it is there and has no mistake.
    pub fn value<T: FromNode<C>>(&mut self, key: Key<'d>) -> Option<T> {
        T::from_node(self, key.node()?)
    }

    /// The entries of a key whose value is a table of the user's own keys; none if it is absent.
    pub fn entries_of(&mut self, key: Key<'d>) -> &'d [Node<'d>] {
        key.node()
            .and_then(|node| self.entries(node))
            .unwrap_or_default()
    }

    /// Reports a mistake in `text`, which stands at `node`.
    pub fn check<T>(
        &mut self,
        node: &Node<'_>,
        text: &str,
        result: Result<T, ParseError>,
    ) -> Option<T> {
        match result {
            Ok(value) => Some(value),
            Err(error) => {
                self.problem(node, format!("{text:?} {}", error.cause), error.fix);
                None
            }
        }
    }
}

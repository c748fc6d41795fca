//! Reads a list's text. Its lines may mix the syntaxes that lists are published in.
//!
//! A line has one of four ends. It is obeyed; or obeyed with a warning, if it may not mean what it
//! does; or skipped and counted, if it is a rule that a DNS server cannot obey; or it is a mistake,
//! and fails the list. No line that a release accepted is a mistake.

mod adblock;
mod plain;
mod resolvers;
mod rpz;

use std::borrow::Cow;

use self::adblock::Adblock;
use self::rpz::Zone;
use super::notes::{Note, Notes};
use super::{Entry, List, Names, Options, Precedence, Scope, Wildcards};
use crate::diagnostic::ParseError;
use crate::document;
use crate::name;

const ITSELF: &[Scope] = &[Scope::Itself];
const BELOW: &[Scope] = &[Scope::Below];
const ZONE: &[Scope] = &[Scope::Itself, Scope::Below];
const LISTED: Entry = Entry::plain(Precedence::Listed);
const EXCEPTION: Entry = Entry::plain(Precedence::Exception);

impl List {
    /// Fails with the number of the first line that makes no sense.
    pub fn parse(bytes: &[u8], options: Options) -> Result<Self, (u32, ParseError)> {
        let text = decode(bytes);
        let count = text.bytes().filter(|byte| *byte == b'\n').count();
        let mut reader = Reader {
            list: List {
                names: Names::for_text(text.len(), count + 1),
                ..List::default()
            },
            options,
            adblock: Adblock::detect(&text),
            zone: Zone::default(),
            lines: text.lines(),
            line: "",
            number: 0,
            is_after_parenthesis: false,
            has_wildcards: false,
            has_other_names: false,
            notes: Notes::default(),
            wire: Vec::new(),
        };
        while let Some(line) = reader.lines.next() {
            reader.number += 1;
            reader.line = line.trim_start_matches('\u{feff}');
            if let Err(error) = reader.read_leniently() {
                let cause = format!("{} {}", super::notes::quote(line), error.cause);
                return Err((reader.number, ParseError::new(cause, error.fix)));
            }
        }
        Ok(reader.finish())
    }
}

fn decode(bytes: &[u8]) -> Cow<'_, str> {
    document::decode("", bytes).unwrap_or_else(|_| {
        // Comments in public lists are not always UTF-8; a name that is not will still be refused.
        String::from_utf8_lossy(bytes)
    })
}

struct Reader<'a> {
    list: List,
    options: Options,
    /// Only in a file that has an Adblock header or rule.
    adblock: Option<Adblock<'a>>,
    zone: Zone,
    /// Those after `line`.
    lines: std::str::Lines<'a>,
    line: &'a str,
    number: u32,
    /// Whether an earlier line had a `(` that nothing has closed.
    is_after_parenthesis: bool,
    has_wildcards: bool,
    /// Whether it lists any name without `*.`.
    has_other_names: bool,
    notes: Notes,
    /// Scratch space for a name.
    wire: Vec<u8>,
}

impl Reader<'_> {
    /// Releases read nothing from a `(` to the next `)`, so a mistake there cannot fail the list.
    fn read_leniently(&mut self) -> Result<(), ParseError> {
        let number = self.number;
        let was_after_parenthesis = self.is_after_parenthesis;
        let result = self.read_line();
        let is_single_line = self.number == number;
        if is_single_line && (was_after_parenthesis || self.line.contains('(')) {
            let code = without_comment(self.line);
            self.is_after_parenthesis =
                (was_after_parenthesis || code.contains('(')) && !code.contains(')');
        }
        if result.is_err() && was_after_parenthesis {
            self.note(Note::AfterParenthesis);
            return Ok(());
        }
        result
    }

    fn read_line(&mut self) -> Result<(), ParseError> {
        let line = self.line.trim();
        if line.is_empty() || self.read_adblock(line) || self.read_resolver_setting(line)? {
            return Ok(());
        }
        self.read_plain(line)
    }

    fn note(&mut self, note: Note) {
        self.notes.add(note, self.number, self.line);
    }

    /// Adds a name as people write it. With `*.` before it, it stands for the names below it.
    fn add(&mut self, text: &str, scopes: &[Scope], entry: &Entry) -> Result<(), ParseError> {
        let parent = text.strip_prefix("*.");
        let text = parent.unwrap_or(text);
        let text = text.strip_prefix('.').unwrap_or(text);
        let is_usual = is_host_name(text);
        if !is_usual {
            let is_expression = text.contains(['^', '|']) && !text.contains(['"', '<']);
            if !is_expression && text.contains([',', '"', '<', ':']) {
                return Err(ParseError::new(
                    "is not a plain domain name",
                    "write one name on each line, without a URL's scheme, quotes or commas",
                ));
            }
            if is_expression || text.contains(['/', '*']) {
                self.note(Note::Skipped);
                return Ok(());
            }
        }
        name::parse_into(text, &mut self.wire)?;
        if self.wire.len() == 1 {
            self.note(Note::Skipped);
            return Ok(());
        }
        if !is_usual && !text.split('\\').all(is_host_name) {
            self.note(Note::OddName);
        }
        self.add_wire(if parent.is_some() { BELOW } else { scopes }, entry);
        Ok(())
    }

    /// Adds the name in `self.wire`.
    fn add_wire(&mut self, mut scopes: &[Scope], entry: &Entry) {
        if scopes == BELOW {
            self.has_wildcards = true;
            if self.options.wildcards == Some(Wildcards::CoverName) {
                scopes = ZONE;
            }
        } else if entry.listing() == super::Listing::Listed {
            self.has_other_names = true;
        }
        self.list.add_name(&self.wire, scopes, entry);
    }

    fn finish(self) -> List {
        let mut list = self.list;
        list.names.finish();
        list.entries.finish();
        list.warnings = self.notes.into_warnings();
        if self.has_wildcards && !self.has_other_names && self.options.wildcards.is_none() {
            list.warnings.push(ParseError::new(
                "has only \"*.\" entries, which cover the names below a name but not that name",
                "write it as { file = \"FILE\", wildcards = \"cover-name\" } to cover both, \
                 or with wildcards = \"below-only\" to keep this",
            ));
        }
        if list.is_empty() {
            list.warnings.push(ParseError::new(
                "is empty, so nothing is on it",
                "check how it was downloaded; with min_entries = 1, an empty list is refused",
            ));
        }
        list
    }
}

fn without_comment(line: &str) -> &str {
    let end = line.bytes().position(|byte| byte == b'#' || byte == b';');
    &line[..end.unwrap_or(line.len())]
}

/// Whether it has only letters, digits, `-`, `_` and dots.
fn is_host_name(text: &str) -> bool {
    let is_usual = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_' | b'.');
    text.bytes().all(|byte| is_usual(byte) || !byte.is_ascii())
}

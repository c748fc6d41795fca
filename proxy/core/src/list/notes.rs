//! The lines of a list that are skipped or doubtful. Each kind makes one warning, with a count and
//! an example.

use std::collections::BTreeMap;

use crate::diagnostic::ParseError;

const MAX_QUOTED_CHARACTERS: usize = 120;

#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Note {
    Skipped,
    RealAddress,
    PrefixWithValue,
    OddName,
    FaultyAddress,
    JoinedAddress,
    ElementRule,
    SpacedException,
    OpenParenthesis,
    AfterParenthesis,
    FaultyHeader,
    FaultyRule,
    OutsideZone,
    AliasOfItself,
}

impl Note {
    /// What the lines have in common, what becomes of them, and the fix.
    fn texts(self) -> [&'static str; 3] {
        match self {
            Self::Skipped => [
                "that a DNS server cannot obey",
                "skipped",
                "none is needed, but the publisher may have an edition for DNS servers",
            ],
            Self::RealAddress => [
                "with an address that is no sinkhole",
                "the name is listed, so a blocklist blocks it",
                "to answer with that address, use builtin:records; to block, write 0.0.0.0",
            ],
            Self::PrefixWithValue => [
                "with words after a prefix",
                "they are its value, and no name is listed",
                "give the list values = true, or put # before the words",
            ],
            Self::OddName => [
                "with a character that no host name has",
                "only a name with that very character matches",
                "remove the character, or write it as \\DDD",
            ],
            Self::FaultyAddress => [
                "with a faulty address or a range of addresses",
                "it is read as a name, and no address matches",
                "write one address or prefix on each line, like 192.0.2.7 or 192.0.2.0/24",
            ],
            Self::JoinedAddress => [
                "with no space between an address and a name",
                "the two are read as one name, so the name itself is not listed",
                "put a space after the address",
            ],
            Self::ElementRule => [
                "like an Adblock rule for a part of a page",
                "the whole site is listed",
                "start the file with [Adblock Plus], or put a space before the comment",
            ],
            Self::SpacedException => [
                "with a space between \"!\" and a name",
                "read as a comment",
                "remove the space for an exception, or start a comment with #",
            ],
            Self::OpenParenthesis => [
                "with a \"(\" that is not closed where its record ends",
                "the lines after it are read one by one",
                "correct the record, and end it with \")\"",
            ],
            Self::AfterParenthesis => [
                "with a mistake, after a \"(\" that is not closed",
                "skipped",
                "close or remove the \"(\", and check the list again",
            ],
            Self::FaultyHeader => [
                "with a faulty SOA, NS, $ORIGIN or $TTL",
                "it lists nothing",
                "check the zone with named-checkzone",
            ],
            Self::FaultyRule => [
                "with a faulty RPZ rule",
                "its first word is listed, without an action",
                "write it like \"ads.example CNAME .\"",
            ],
            Self::OutsideZone => [
                "with an owner outside the RPZ's zone",
                "it is listed as it is written, though BIND would ignore it",
                "remove the owner's final dot, or correct $ORIGIN",
            ],
            Self::AliasOfItself => [
                "with a CNAME to the name itself",
                "it is an exception, as in BIND",
                "write \"CNAME rpz-passthru.\" to except it, or \"CNAME .\" to block it",
            ],
        }
    }
}

#[derive(Default)]
pub(super) struct Notes(BTreeMap<Note, Lines>);

struct Lines {
    count: usize,
    first: u32,
    last: u32,
    example: String,
}

impl Notes {
    pub fn add(&mut self, note: Note, number: u32, line: &str) {
        let lines = self.0.entry(note).or_insert_with(|| Lines {
            count: 1,
            first: number,
            last: number,
            example: quote(line),
        });
        if lines.last != number {
            lines.count += 1;
            lines.last = number;
        }
    }

    pub fn into_warnings(self) -> Vec<ParseError> {
        let mut warnings = Vec::new();
        for (note, lines) in self.0 {
            let Lines {
                count,
                first,
                example,
                ..
            } = lines;
            let [what, effect, fix] = note.texts();
            let noun = if count == 1 { "line" } else { "lines" };
            let cause = format!("has {count} {noun} {what} (line {first} is {example}): {effect}");
            warnings.push(ParseError::new(cause, fix));
        }
        warnings
    }
}

/// Short enough to leave room for the rest of a message.
pub(super) fn quote(line: &str) -> String {
    let line = line.trim();
    match line.char_indices().nth(MAX_QUOTED_CHARACTERS) {
        Some((end, _)) => format!("{:?}...", &line[..end]),
        None => format!("{line:?}"),
    }
}

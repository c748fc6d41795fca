//! Adblock and AdGuard rules. Those that cover whole host names are obeyed, and the rest skipped.

use hashbrown::HashSet;

use super::{ITSELF, Note, Reader, ZONE, is_host_name};
use crate::list::{Entry, Precedence, Scope};
use crate::net::Prefix;

/// What stands between a site and the part of its pages to hide or change.
const ELEMENT_MARKS: [&str; 9] = [
    "##", "#@#", "#?#", "#$#", "#%#", "#@?#", "#@$#", "#@%#", "#$?#",
];

pub(super) struct Adblock<'a> {
    /// The rules that another one switches off with `$badfilter`.
    disabled: HashSet<Rule<'a>>,
}

#[derive(Eq, Hash, PartialEq)]
struct Rule<'a> {
    pattern: &'a str,
    precedence: Precedence,
}

impl<'a> Adblock<'a> {
    pub fn detect(text: &'a str) -> Option<Self> {
        if !text.contains("||") && !text.contains('[') {
            return None;
        }
        let lines = || {
            text.lines()
                .map(|it| it.trim_start_matches('\u{feff}').trim())
        };
        let is_rule = |line: &str| line.trim_start_matches("@@").starts_with("||");
        if !lines().any(|line| is_rule(line) || is_header(line)) {
            return None;
        }
        let disabled = lines()
            .filter(|line| line.contains("badfilter"))
            .filter_map(Rule::read)
            .filter_map(|(rule, is_badfilter)| is_badfilter.then_some(rule));
        Some(Self {
            disabled: disabled.collect(),
        })
    }
}

impl<'a> Rule<'a> {
    /// Also says whether it has `$badfilter`. Gives nothing if a modifier narrows it.
    fn read(line: &'a str) -> Option<(Self, bool)> {
        let (word, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        if !rest.is_empty() && !rest.trim_start().starts_with(['#', ';', '!']) {
            return None;
        }
        let excepted = word.strip_prefix("@@");
        let mut parts = excepted.unwrap_or(word).splitn(2, '$');
        let pattern = parts.next()?;
        let mut is_important = false;
        let mut is_badfilter = false;
        for modifier in parts.flat_map(|modifiers| modifiers.split(',')) {
            match modifier {
                "important" => is_important = true,
                "badfilter" => is_badfilter = true,
                _ => return None,
            }
        }
        let precedence = match (is_important, excepted.is_some()) {
            (false, false) => Precedence::Listed,
            (false, true) => Precedence::AdblockException,
            (true, false) => Precedence::Important,
            (true, true) => Precedence::ImportantException,
        };
        let rule = Self {
            pattern,
            precedence,
        };
        Some((rule, is_badfilter))
    }

    /// The host that it is about, which may start with `*.`, and the names that it covers.
    fn host(&self) -> Option<(&'a str, &'static [Scope])> {
        let (rest, scopes) = match self.pattern.strip_prefix("||") {
            Some(rest) => (rest, ZONE),
            None => match self.pattern.strip_prefix('|') {
                Some(rest) => (rest, ITSELF),
                None => (self.pattern, ZONE),
            },
        };
        let host = rest.trim_end_matches(['^', '|']);
        let name = host.strip_prefix("*.").unwrap_or(host);
        // Without an anchor at each end, it may be a piece of any URL, such as `-banner.` or `ads`.
        let is_anchored = rest != self.pattern && host != rest;
        let is_whole = name.contains('.')
            && name.starts_with(char::is_alphanumeric)
            && name.ends_with(char::is_alphanumeric);
        let is_host = is_host_name(name) && !name.starts_with('.') && (is_anchored || is_whole);
        // After an anchor, a "/" starts a path, and not a prefix's length.
        let has_path = rest != self.pattern && host.contains('/');
        (is_host || (!has_path && host.parse::<Prefix>().is_ok())).then_some((host, scopes))
    }
}

impl Reader<'_> {
    /// Whether it has dealt with the line. In an Adblock file, no line is a mistake.
    pub(super) fn read_adblock(&mut self, line: &str) -> bool {
        if self.adblock.is_none() {
            return false;
        }
        let after_hashes = line.trim_start_matches('#');
        let is_comment = line.starts_with(['!', ';'])
            || (line.starts_with('#') && !hides_elements(line))
            || after_hashes.is_empty()
            || after_hashes.starts_with(char::is_whitespace);
        if is_comment || is_header(line) {
            return true;
        }
        if hides_elements(line) || !(self.obey(line) || self.read_other_syntax(line)) {
            self.note(Note::Skipped);
        }
        true
    }

    fn obey(&mut self, line: &str) -> bool {
        let Some((rule, is_badfilter)) = Rule::read(line) else {
            return false;
        };
        let is_disabled = |adblock: &Adblock<'_>| adblock.disabled.contains(&rule);
        if is_badfilter || self.adblock.as_ref().is_some_and(is_disabled) {
            return true;
        }
        let Some((host, scopes)) = rule.host() else {
            return false;
        };
        let entry = Entry::plain(rule.precedence);
        if !host.ends_with(|last: char| last > 'f')
            && let Ok(prefix) = host.parse()
        {
            self.list.add_prefix(prefix, &entry);
            return true;
        }
        self.add(host, scopes, &entry).is_ok()
    }

    /// A list that was joined from several may also have hosts lines, settings or records.
    fn read_other_syntax(&mut self, line: &str) -> bool {
        if line.starts_with(['|', '@', '/']) && !line.starts_with("@ ") {
            return false;
        }
        if line.contains("=/") || line.starts_with("local-") || line == "server:" {
            return self.read_resolver_setting(line).unwrap_or(false);
        }
        let has_several_words = super::without_comment(line)
            .trim()
            .contains(char::is_whitespace);
        has_several_words && self.read_plain(line).is_ok()
    }
}

fn is_header(line: &str) -> bool {
    let start = line.get(.."[Adblock".len());
    start.is_some_and(|start| start.eq_ignore_ascii_case("[Adblock"))
}

pub(super) fn hides_elements(line: &str) -> bool {
    line.contains('#') && ELEMENT_MARKS.iter().any(|mark| line.contains(mark))
}

//! Large lists of names and addresses that policies look in. Each is loaded once, for all workers
//! and tenants.
//!
//! The lines of a list may mix the usual formats: a plain name, a hosts line, an RPZ record, or an
//! address or prefix.

use std::hash::BuildHasher;
use std::net::IpAddr;

use hashbrown::HashTable;

use crate::diagnostic::ParseError;
use crate::document;
use crate::name;
use crate::net::{self, Prefix};

/// Which names an entry stands for, and what it says of them.
const ITSELF: u8 = 1;
const BELOW: u8 = 2;
/// Shifts the two bits above to say "excepted" in place of "listed".
const EXCEPTED_SHIFT: u8 = 2;

/// Hosts files begin by naming the machine itself.
const HOSTS_PREAMBLE: [&str; 5] = [
    "localhost",
    "localhost.localdomain",
    "local",
    "broadcasthost",
    "0.0.0.0",
];

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Listing {
    Absent,
    Listed,
    Excepted,
}

#[derive(Default)]
pub struct List {
    /// Each entry is a byte of flags, a length and a name in wire form. A million names fit in
    /// about 35 MiB.
    entries: Vec<u8>,
    index: HashTable<u32>,
    hasher: foldhash::fast::RandomState,
    addresses: Vec<Prefix>,
}

impl List {
    /// Fails with the number of the first line that makes no sense.
    pub fn parse(bytes: &[u8]) -> Result<Self, (u32, ParseError)> {
        // Comments in public lists are not always UTF-8; a name that is not will still be refused.
        let text = document::decode("", bytes).unwrap_or_else(|_| String::from_utf8_lossy(bytes));
        let lines = text.bytes().filter(|byte| *byte == b'\n').count();
        let mut parser = Parser::default();
        parser.list.index = HashTable::with_capacity(lines.min(text.len() / 8));
        parser.list.entries.reserve(text.len() + 3 * lines);
        for (number, line) in (1..).zip(text.lines()) {
            if let Err(error) = parser.line(line) {
                let cause = format!("{:?} {}", line.trim(), error.cause);
                return Err((number, ParseError::new(cause, error.fix)));
            }
        }
        let mut list = parser.list;
        list.entries.shrink_to_fit();
        net::aggregate(&mut list.addresses);
        Ok(list)
    }

    /// What the most specific entry says of `name`, which is in lower-cased wire form. An exception
    /// wins a tie.
    pub fn lookup(&self, name: &[u8]) -> Listing {
        for suffix in name::suffixes(name).filter(|suffix| suffix.len() > 1) {
            let Some(at) = self.find(suffix) else {
                continue;
            };
            let scope = if suffix.len() == name.len() {
                ITSELF
            } else {
                BELOW
            };
            if self.entries[at] & scope << EXCEPTED_SHIFT != 0 {
                return Listing::Excepted;
            } else if self.entries[at] & scope != 0 {
                return Listing::Listed;
            }
        }
        Listing::Absent
    }

    pub fn has_address(&self, address: IpAddr) -> bool {
        net::aggregate_contains(&self.addresses, address.to_canonical())
    }

    fn find(&self, name: &[u8]) -> Option<usize> {
        let found = self.index.find(self.hasher.hash_one(name), |at| {
            name_at(&self.entries, *at) == name
        });
        found.map(|at| *at as usize)
    }

    fn insert(&mut self, name: &[u8], flags: u8) {
        if let Some(at) = self.find(name) {
            self.entries[at] |= flags;
            return;
        }
        let at = self.entries.len() as u32;
        self.entries.extend_from_slice(&[flags, name.len() as u8]);
        self.entries.extend_from_slice(name);
        let rehash = |at: &u32| self.hasher.hash_one(name_at(&self.entries, *at));
        self.index
            .insert_unique(self.hasher.hash_one(name), at, rehash);
    }
}

fn name_at(entries: &[u8], at: u32) -> &[u8] {
    let at = at as usize;
    &entries[at + 2..][..usize::from(entries[at + 1])]
}

enum Entry {
    Listed,
    Exception,
}

#[derive(Default)]
struct Parser {
    list: List,
    /// The RPZ's own name, with a dot before and after it. Absolute owners end with it.
    origin: String,
    in_parentheses: bool,
    wire: Vec<u8>,
}

impl Parser {
    fn line(&mut self, line: &str) -> Result<(), ParseError> {
        let line = line
            .split(['#', ';'])
            .next()
            .unwrap_or_default()
            .trim_start_matches('\u{feff}');
        // Only an RPZ's SOA runs over several lines.
        let is_continued = self.in_parentheses;
        self.in_parentheses = (is_continued || line.contains('(')) && !line.contains(')');
        let words: smallvec::SmallVec<[&str; 6]> = line.split_whitespace().collect();
        let position = |wanted: &str| {
            words
                .iter()
                .position(|word| word.eq_ignore_ascii_case(wanted))
        };
        if is_continued {
            return Ok(());
        }
        match words[..] {
            [] => Ok(()),
            [only] if is_address(only) => {
                self.list.addresses.push(only.parse()?);
                Ok(())
            }
            [only] => match only.strip_prefix('!') {
                Some(excepted) => self.add(excepted, ITSELF | BELOW, Entry::Exception),
                None => self.add(only, ITSELF | BELOW, Entry::Listed),
            },
            [first, ref names @ ..] if is_address(first) && position("CNAME").is_none() => {
                for name in names {
                    if !HOSTS_PREAMBLE.contains(name) && !name.starts_with("ip6-") {
                        self.add(name, ITSELF, Entry::Listed)?;
                    }
                }
                Ok(())
            }
            [first, origin, ..]
                if first.eq_ignore_ascii_case("$ORIGIN") || position("SOA").is_some() =>
            {
                let origin = if first.starts_with('$') {
                    origin
                } else {
                    first
                };
                if origin.ends_with('.') && self.origin.is_empty() {
                    self.origin = format!(".{}", origin.to_ascii_lowercase());
                }
                Ok(())
            }
            [first, ..] if first.eq_ignore_ascii_case("$TTL") || position("NS").is_some() => Ok(()),
            [owner, .., target]
                if ["CNAME", "A", "AAAA"]
                    .into_iter()
                    .any(|kind| position(kind) == Some(words.len() - 2)) =>
            {
                self.rpz_rule(owner, target)
            }
            _ => Err(ParseError::new(
                "is not a name, an address, a hosts line or an RPZ rule",
                "remove it, or put # before it",
            )),
        }
    }

    fn rpz_rule(&mut self, owner: &str, target: &str) -> Result<(), ParseError> {
        let owner = owner.to_ascii_lowercase();
        let owner = owner.strip_suffix(&self.origin).unwrap_or(&owner);
        if owner
            .rsplit('.')
            .next()
            .is_some_and(|last| last.starts_with("rpz-"))
        {
            return Err(ParseError::new(
                "is an RPZ trigger other than the query name",
                "remove it; list addresses as prefixes",
            ));
        }
        let entry = if target.eq_ignore_ascii_case("rpz-passthru.") {
            Entry::Exception
        } else {
            Entry::Listed
        };
        self.add(owner, ITSELF, entry)
    }

    fn add(&mut self, text: &str, scope: u8, entry: Entry) -> Result<(), ParseError> {
        let (text, scope) = text
            .strip_prefix("*.")
            .map_or((text, scope), |parent| (parent, BELOW));
        let text = text.strip_prefix('.').unwrap_or(text);
        if text.contains(['/', '|', '^', ',', '"', '<', '*', ':']) {
            return Err(ParseError::new(
                "is not a plain domain name",
                "write one name on each line, without a URL or filter marks",
            ));
        }
        name::parse_into(text, &mut self.wire)?;
        let flags = match entry {
            Entry::Listed => scope,
            Entry::Exception => scope << EXCEPTED_SHIFT,
        };
        self.list.insert(&self.wire, flags);
        Ok(())
    }
}

fn is_address(word: &str) -> bool {
    word.split(['/', '%'])
        .next()
        .is_some_and(|address| address.parse::<IpAddr>().is_ok())
}

#[cfg(test)]
mod tests {
    use super::Listing::{Absent, Excepted, Listed};
    use super::*;
    use crate::name::Name;

    #[test]
    fn every_format_means_what_its_users_expect() {
        let text = "\u{feff}# plain\r\nAds.Example.\r\n!ok.ads.example\r\n*.wild.example\r\n\
            127.0.0.1 localhost\r\nfe80::1%lo0 localhost\r\n0.0.0.0\thost.example other.example # hosts\r\n\
            $TTL 60\n$ORIGIN rpz.test.\n@ IN SOA ns h (\n 1 2 3\n 4 5 )\n  NS localhost.\n\
            rpz.example CNAME .\n*.zone.example.rpz.test. 60 IN CNAME .\nfine.zone.example CNAME rpz-passthru.\n\
            192.0.2.0/24\n2001:db8::1";
        let list = List::parse(text.as_bytes()).unwrap();
        for (name, expected) in [
            ("ads.example", Listed),
            ("x.y.ads.example", Listed),
            ("badads.example", Absent),
            ("x.ok.ads.example", Excepted),
            ("wild.example", Absent),
            ("a.wild.example", Listed),
            ("localhost", Absent),
            ("other.example", Listed),
            ("a.host.example", Absent),
            ("rpz.example", Listed),
            ("a.rpz.example", Absent),
            ("a.zone.example", Listed),
            ("fine.zone.example", Excepted),
        ] {
            assert_eq!(
                list.lookup(name.parse::<Name>().unwrap().wire()),
                expected,
                "{name}"
            );
        }
        let with_bare_returns = List::parse(b"# old\rads.example\r").unwrap();
        assert_eq!(with_bare_returns.lookup(b"\x03ads\x07example\x00"), Listed);
        assert!(
            list.has_address("192.0.2.9".parse().unwrap())
                && !list.has_address("2001:db8::2".parse().unwrap())
        );
    }

    #[test]
    fn a_line_that_makes_no_sense_is_named() {
        for bad in [
            "https://ads.example/x",
            "||ads.example^",
            "two words",
            "a..b",
            "32.1.2.0.192.rpz-ip CNAME .",
        ] {
            assert_eq!(
                List::parse(format!("ok.example\n{bad}\n").as_bytes())
                    .err()
                    .map(|e| e.0),
                Some(2),
                "{bad}"
            );
        }
    }
}

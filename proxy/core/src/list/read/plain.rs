//! Names, addresses, hosts lines and values. Any other line of words is taken for an RPZ's.

use std::net::IpAddr;

use smallvec::SmallVec;

use super::{EXCEPTION, ITSELF, LISTED, Note, Reader, ZONE, without_comment};
use crate::diagnostic::ParseError;
use crate::list::Entry;
use crate::name::Name;
use crate::net::Prefix;

const MAX_VALUE_BYTES: usize = 255;

/// Hosts files begin by naming the machine itself.
const HOSTS_PREAMBLE: [&str; 5] = [
    "localhost",
    "localhost.localdomain",
    "local",
    "broadcasthost",
    "0.0.0.0",
];

impl Reader<'_> {
    pub(super) fn read_plain(&mut self, line: &str) -> Result<(), ParseError> {
        let code = without_comment(line);
        let words: SmallVec<[&str; 6]> = code.split_whitespace().collect();
        match words[..] {
            [] => Ok(()),
            ["!", name] if name.contains('.') && name.parse::<Name>().is_ok() => {
                self.note(Note::SpacedException);
                Ok(())
            }
            [first, ..] if is_comment(first) => Ok(()),
            _ if self.is_after_parenthesis && super::rpz::is_rest_of_soa(&words) => Ok(()),
            [only] => {
                if line[only.len()..].starts_with('#') && super::adblock::hides_elements(line) {
                    self.note(Note::ElementRule);
                }
                self.add_key(only, &LISTED)
            }
            [key, ..] if self.options.values => self.add_value(key, code[key.len()..].trim()),
            [first, ref rest @ ..] if address_in(first).is_some() && !has_cname(rest) => {
                if first.contains('/') && first.parse::<Prefix>().is_ok() {
                    let value = code[first.len()..].trim();
                    self.note(Note::PrefixWithValue);
                    return self.add_key(first, &with_value(value));
                }
                self.add_hosts(first, rest)
            }
            _ => self.read_zone_line(&words),
        }
    }

    /// Lists a name that the line gives an address, which is the entry's value.
    pub(super) fn add_host(
        &mut self,
        address: &str,
        name: &str,
        scopes: &[super::Scope],
    ) -> Result<(), ParseError> {
        let is_sinkhole = |address: IpAddr| address.is_unspecified() || address.is_loopback();
        if address == "0.0.0.0" || address_in(address).is_some_and(is_sinkhole) {
            return self.add(name, scopes, &LISTED);
        }
        self.note(Note::RealAddress);
        self.add(name, scopes, &with_value(address))
    }

    fn add_hosts(&mut self, address: &str, names: &[&str]) -> Result<(), ParseError> {
        for name in names {
            let is_preamble = HOSTS_PREAMBLE
                .iter()
                .any(|it| it.eq_ignore_ascii_case(name));
            if !is_preamble && !name.starts_with("ip6-") {
                self.add_host(address, name, ITSELF)?;
            }
        }
        Ok(())
    }

    fn add_value(&mut self, key: &str, value: &str) -> Result<(), ParseError> {
        if value.len() > MAX_VALUE_BYTES {
            let cause = format!("has a value of over {MAX_VALUE_BYTES} bytes");
            return Err(ParseError::new(cause, "shorten it"));
        }
        self.add_key(key, &with_value(value))
    }

    /// A name or a prefix. After `!`, it is an exception.
    fn add_key(&mut self, key: &str, entry: &Entry) -> Result<(), ParseError> {
        let (key, entry) = match key.strip_prefix('!') {
            Some(excepted) => (excepted, &EXCEPTION),
            None => (key, entry),
        };
        if address_in(key).is_none() {
            if looks_like_address(key) {
                self.note(Note::FaultyAddress);
            } else if is_joined_to_sinkhole(key) {
                self.note(Note::JoinedAddress);
            }
            return self.add(key, ZONE, entry);
        }
        match key.parse() {
            Ok(prefix) => self.list.add_prefix(prefix, entry),
            // Releases took this for a name.
            Err(_) if *entry == EXCEPTION && !key.contains(['/', ':']) => self.note(Note::Skipped),
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

fn with_value(value: &str) -> Entry {
    Entry {
        value: Some(value.into()),
        ..LISTED
    }
}

/// As in `! Ads` or `!Title: Ads`.
fn is_comment(first_word: &str) -> bool {
    first_word == "!" || (first_word.starts_with('!') && first_word.ends_with(':'))
}

fn has_cname(words: &[&str]) -> bool {
    words.iter().any(|word| word.eq_ignore_ascii_case("CNAME"))
}

/// As `192.0.2.256`, `192.0.02.1` and `192.0.2.1-192.0.2.9` do. No top-level domain is a number.
fn looks_like_address(word: &str) -> bool {
    let is_part = |byte: u8| byte.is_ascii_digit() || matches!(byte, b'.' | b'-');
    word.bytes().all(is_part) && word.contains('.') && word.bytes().any(|it| it.is_ascii_digit())
}

/// As `0.0.0.0ads.example` is. Names such as `127.0.0.10.example` are real.
fn is_joined_to_sinkhole(word: &str) -> bool {
    let rest = word.strip_prefix("0.0.0.0");
    let rest = rest.or_else(|| word.strip_prefix("127.0.0.1"));
    let label = rest.and_then(|rest| rest.split('.').next());
    label.is_some_and(|label| label.contains(char::is_alphabetic))
}

/// Before any prefix length or zone.
fn address_in(word: &str) -> Option<IpAddr> {
    word.split(['/', '%']).next()?.parse().ok()
}

//! Response policy zones: zone files whose owners are the names to act on.

use std::net::{IpAddr, Ipv6Addr};

use super::{BELOW, EXCEPTION, ITSELF, LISTED, Note, Reader};
use crate::diagnostic::ParseError;
use crate::list::{Action, Entry, LocalRecord};
use crate::name;
use crate::net::Prefix;
use crate::wire::rtype;
use crate::wire::zone::{Body, DEFAULT_TTL, Words, parse_ttl, write_name};

/// How far a record in parentheses may run.
const MAX_RECORD_LINES: u32 = 64;
const ROOT: &[u8] = &[0];
const DNSKEY: u16 = 48;
const NSEC3PARAM: u16 = 51;
const ZONEMD: u16 = 63;
/// These belong to the zone, and are not rules.
const ZONE_TYPES: [u16; 7] = [
    rtype::NS,
    rtype::RRSIG,
    rtype::NSEC,
    rtype::NSEC3,
    NSEC3PARAM,
    DNSKEY,
    ZONEMD,
];

/// Names are in wire form. Many files leave the zone's name to the server's settings, and until a
/// line gives it, the root stands for it.
pub(super) struct Zone {
    apex: Vec<u8>,
    is_apex_known: bool,
    origin: Vec<u8>,
    /// Until an `$ORIGIN`, the origin is the apex.
    has_origin: bool,
    has_soa: bool,
    /// The last record's, in full, for a record that leaves its own out.
    owner: Vec<u8>,
    default_ttl: Option<u32>,
    last_ttl: Option<u32>,
}

impl Default for Zone {
    fn default() -> Self {
        Self {
            apex: ROOT.into(),
            is_apex_known: false,
            origin: ROOT.into(),
            has_origin: false,
            has_soa: false,
            owner: ROOT.into(),
            default_ttl: None,
            last_ttl: None,
        }
    }
}

impl Reader<'_> {
    /// `plain_words` are the line's, split at white space alone.
    pub(super) fn read_zone_line(&mut self, plain_words: &[&str]) -> Result<(), ParseError> {
        let Err(error) = self.read_zone_entry() else {
            return Ok(());
        };
        // Releases went by a few words of a line, so these lines must still load.
        let is =
            |word: &str, wanted: &[&str]| wanted.iter().any(|it| it.eq_ignore_ascii_case(word));
        let is_header = is(plain_words[0], &["$ORIGIN", "$TTL"])
            || plain_words.iter().any(|word| is(word, &["SOA", "NS"]));
        match plain_words {
            _ if is_header && self.line.contains('(') && !self.line.contains(')') => {
                self.note(Note::OpenParenthesis);
            }
            _ if is_header => self.note(Note::FaultyHeader),
            [owner, .., kind, _] | [owner @ kind, _] if is(kind, &["CNAME", "A", "AAAA"]) => {
                self.note(Note::FaultyRule);
                let is_passthru = is(plain_words[plain_words.len() - 1], &["rpz-passthru."]);
                let entry = if is_passthru { EXCEPTION } else { LISTED };
                let mut full = Vec::new();
                if write_name(owner, Some(&self.zone.origin), &mut full).is_err() {
                    return self.add(owner, ITSELF, &entry);
                }
                self.zone.owner = full;
                self.add_rule(Some(owner), &entry)?;
            }
            _ => return Err(explain(error, plain_words)),
        }
        if is(plain_words[0], &["$ORIGIN"]) {
            let _ = self.set_origin(plain_words[1]);
        } else if plain_words.iter().any(|word| is(word, &["SOA"])) {
            let is_indented = self.line.starts_with(char::is_whitespace);
            let has_owner = !is_indented || plain_words[0].ends_with('.');
            let _ = self.set_apex(has_owner.then_some(plain_words[0]));
        }
        Ok(())
    }

    /// Takes the lines that continue the record only if all goes well.
    fn read_zone_entry(&mut self) -> Result<(), ParseError> {
        let mut words = Words::split(without_hash_comment(self.line))?;
        let mut lines = self.lines.clone();
        let mut taken = 0;
        while words.is_open()
            && taken < MAX_RECORD_LINES
            && let Some(line) = lines.next()
        {
            words.add(without_hash_comment(line))?;
            taken += 1;
        }
        match words.closed()? {
            [directive, name] if directive.eq_ignore_ascii_case("$ORIGIN") => {
                self.set_origin(name)?
            }
            [directive, ttl] if directive.eq_ignore_ascii_case("$TTL") => {
                self.zone.default_ttl = Some(parse_ttl(ttl)?);
            }
            words => {
                // An indented record has the last one's owner, but people also indent whole rules.
                let is_indented = self.line.starts_with(char::is_whitespace);
                if !is_indented || self.read_record(None, words).is_err() {
                    let (owner, rest) = words.split_first().unwrap_or((&"", &[]));
                    self.read_record(Some(owner), rest)?;
                }
            }
        }
        self.lines = lines;
        self.number += taken;
        Ok(())
    }

    fn set_origin(&mut self, word: &str) -> Result<(), ParseError> {
        let zone = &mut self.zone;
        let is_absolute = write_name(word, Some(&zone.origin), &mut self.wire)?;
        zone.origin.clone_from(&self.wire);
        zone.has_origin = true;
        if (is_absolute || !zone.has_soa) && !zone.is_apex_known && zone.origin != ROOT {
            zone.apex.clone_from(&zone.origin);
            zone.is_apex_known = true;
        }
        Ok(())
    }

    /// To an SOA's owner.
    fn set_apex(&mut self, owner: Option<&str>) -> Result<(), ParseError> {
        let zone = &mut self.zone;
        write_name(owner.unwrap_or("@"), Some(&zone.origin), &mut self.wire)?;
        if !zone.has_origin {
            zone.origin.clone_from(&self.wire);
        }
        zone.apex.clone_from(&self.wire);
        zone.owner.clone_from(&self.wire);
        zone.is_apex_known = zone.apex != ROOT;
        zone.has_soa = true;
        Ok(())
    }

    fn read_record(&mut self, owner: Option<&str>, words: &[&str]) -> Result<(), ParseError> {
        if owner.is_some_and(|owner| owner.starts_with('$')) {
            return Err(ParseError::new(
                "has a directive other than $ORIGIN NAME or $TTL TIME",
                "expand the zone with named-compilezone",
            ));
        }
        let body = Body::read(words)?;
        let origin = Some(&self.zone.origin[..]);
        let known_ttl = body.ttl.or(self.zone.default_ttl).or(self.zone.last_ttl);
        let ttl = known_ttl.unwrap_or(DEFAULT_TTL);
        let action = match (body.rtype, body.data) {
            (rtype::SOA, _) => {
                body.to_record(ROOT, origin, ttl)?;
                // In a zone that gives no TTL, the SOA's last field stands for $TTL.
                if known_ttl.is_none() {
                    self.zone.default_ttl = body.data.last().and_then(|it| parse_ttl(it).ok());
                }
                self.zone.last_ttl = known_ttl;
                return self.set_apex(owner);
            }
            (rtype::NS, data) if data.len() != 1 => return Err(unknown_line()),
            (code, _) if ZONE_TYPES.contains(&code) => None,
            (rtype::CNAME, ["."]) => Some(Action::Nxdomain),
            (rtype::CNAME, [target]) if !self.zone.is_apex_known && !target.ends_with('.') => {
                return Err(ParseError::new(
                    "has a target under the zone's name, which the file does not give",
                    "end the target with a dot",
                ));
            }
            _ => {
                let record = body.to_record(ROOT, origin, ttl)?;
                Some(action_of(body.rtype, ttl, record.data))
            }
        };
        if let Some(owner) = owner {
            write_name(owner, origin, &mut self.wire)?;
            std::mem::swap(&mut self.zone.owner, &mut self.wire);
        }
        self.zone.last_ttl = known_ttl;
        let Some(action) = action else {
            return Ok(());
        };
        let mut entry = match action {
            Action::Passthru => EXCEPTION,
            _ => LISTED,
        };
        entry.action = Some(action);
        self.add_rule(owner, &entry)
    }

    /// For the zone's current owner, which the line may spell as `written`.
    fn add_rule(&mut self, written: Option<&str>, entry: &Entry) -> Result<(), ParseError> {
        let Zone { owner, apex, .. } = &self.zone;
        self.wire.clear();
        if name::suffixes(owner).any(|suffix| suffix == apex) {
            self.wire.extend(&owner[..owner.len() - apex.len()]);
            self.wire.push(0);
        } else {
            match written {
                Some(written) => _ = write_name(written, Some(ROOT), &mut self.wire)?,
                None => self.wire.extend(owner),
            }
            self.note(Note::OutsideZone);
        }
        match name::labels(&self.wire).last() {
            // The apex has the zone's own records.
            None => {}
            Some(b"rpz-ip") => match address_trigger(&self.wire) {
                Some(prefix) => self.list.add_prefix(prefix, entry),
                None => self.note(Note::Skipped),
            },
            Some(last) if last.starts_with(b"rpz-") => self.note(Note::Skipped),
            Some(_) => self.add_name_trigger(entry),
        }
        Ok(())
    }

    fn add_name_trigger(&mut self, entry: &Entry) {
        let is_wildcard = self.wire.starts_with(b"\x01*");
        if is_wildcard {
            self.wire.drain(..2);
        }
        if name::labels(&self.wire).any(|label| label.contains(&b'*')) {
            return self.note(Note::Skipped);
        }
        let scopes = if is_wildcard { BELOW } else { ITSELF };
        // Before `rpz-passthru.` existed, a CNAME to the name itself meant that.
        if let Some(Action::LocalData(records)) = &entry.action
            && records[0].rtype == rtype::CNAME
            && records[0].data == self.wire
            && !is_wildcard
        {
            self.note(Note::AliasOfItself);
            let mut entry = EXCEPTION;
            entry.action = Some(Action::Passthru);
            return self.add_wire(scopes, &entry);
        }
        self.add_wire(scopes, entry);
    }
}

fn action_of(code: u16, ttl: u32, data: Vec<u8>) -> Action {
    match (code, &data[..]) {
        (rtype::CNAME, ROOT) => Action::Nxdomain,
        (rtype::CNAME, b"\x01*\0") => Action::Nodata,
        (rtype::CNAME, b"\x0crpz-passthru\0") => Action::Passthru,
        (rtype::CNAME, b"\x08rpz-drop\0") => Action::Drop,
        (rtype::CNAME, b"\x0crpz-tcp-only\0") => Action::TcpOnly,
        _ => Action::LocalData(vec![LocalRecord {
            rtype: code,
            ttl,
            data,
        }]),
    }
}

/// `24.0.2.0.192.rpz-ip` is 192.0.2.0/24, and `48.zz.db8.2001.rpz-ip` is 2001:db8::/48.
fn address_trigger(trigger: &[u8]) -> Option<Prefix> {
    let text = name::to_text(trigger);
    let (length, reversed) = text.strip_suffix(".rpz-ip")?.split_once('.')?;
    let parts: Vec<&str> = reversed.rsplit('.').collect();
    let address: IpAddr = match parts.join(".").parse() {
        Ok(address) => address,
        Err(_) => {
            let words = parts.join(":");
            let words = match words.split_once("zz") {
                Some((head, tail)) => {
                    format!("{}::{}", head.trim_matches(':'), tail.trim_matches(':'))
                }
                None => words,
            };
            words.parse::<Ipv6Addr>().ok()?.into()
        }
    };
    format!("{address}/{length}").parse().ok()
}

/// Lists have always had `#` comments, which zone files do not.
fn without_hash_comment(line: &str) -> &str {
    let mut is_quoted = false;
    let mut bytes = line.bytes().enumerate();
    while let Some((at, byte)) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => is_quoted = !is_quoted,
            b'#' if !is_quoted => return &line[..at],
            _ => {}
        }
    }
    line
}

/// Whether the words are only numbers and times, such as an SOA ends with.
pub(super) fn is_rest_of_soa(words: &[&str]) -> bool {
    let mut words = words.iter().map(|word| word.trim_matches(['(', ')']));
    words.all(|word| word.bytes().all(|byte| byte.is_ascii_digit()) || parse_ttl(word).is_ok())
}

/// A line without a record's type in it was hardly meant as a record.
fn explain(error: ParseError, words: &[&str]) -> ParseError {
    if words[0].starts_with('$') || Body::read(&words[1..]).is_ok() {
        return error;
    }
    unknown_line()
}

fn unknown_line() -> ParseError {
    ParseError::new(
        "is not a name, an address, or a rule in a known syntax",
        "remove it, or put # before it; if its second word is a value, give the list values = true",
    )
}

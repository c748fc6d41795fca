//! Block lists in the configuration syntax of dnsmasq and of Unbound.

use std::net::IpAddr;

use super::{EXCEPTION, ITSELF, LISTED, Note, Reader, ZONE, without_comment};
use crate::diagnostic::ParseError;
use crate::list::{Entry, Precedence};
use crate::wire::rtype;
use crate::wire::zone::Body;

/// Unbound's zone types that keep a query from being resolved.
const BLOCKING_ZONES: [&str; 11] = [
    "always_deny",
    "always_nodata",
    "always_null",
    "always_nxdomain",
    "always_refuse",
    "deny",
    "inform_deny",
    "inform_redirect",
    "redirect",
    "refuse",
    "static",
];

impl Reader<'_> {
    /// Whether the line is such a setting.
    pub(super) fn read_resolver_setting(&mut self, line: &str) -> Result<bool, ParseError> {
        let is_in_key = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-';
        let (key, rest) = line.split_at(line.bytes().take_while(|it| is_in_key(*it)).count());
        if let Some(value) = rest.strip_prefix("=/") {
            self.read_dnsmasq(key, value)?;
            return Ok(true);
        }
        let Some(value) = rest.strip_prefix(':').map(str::trim_start) else {
            return Ok(false);
        };
        match &*key.to_ascii_lowercase() {
            "server" if without_comment(value).is_empty() => {}
            "server" if value.starts_with("local-") => return self.read_resolver_setting(value),
            "local-zone" => self.read_local_zone(value)?,
            "local-data" => self.read_local_data(value)?,
            "local-data-ptr" => self.note(Note::Skipped),
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// `value` is `NAME/NAME/TARGET`, where `#` is a target and not a comment.
    fn read_dnsmasq(&mut self, key: &str, value: &str) -> Result<(), ParseError> {
        let value = value.split(char::is_whitespace).next().unwrap_or_default();
        let Some((names, target)) = value.rsplit_once('/') else {
            return Err(ParseError::new(
                "has no \"/\" after its name",
                "write it like address=/ads.example/#",
            ));
        };
        let key = key.to_ascii_lowercase();
        for name in names.split('/') {
            match (&*key, target) {
                // These stand for every name, and for every name without a dot.
                _ if matches!(name, "#" | "." | "") => self.note(Note::Skipped),
                ("address", "" | "#") | ("server" | "local", "") => {
                    self.add(name, ZONE, &LISTED)?
                }
                ("server" | "local", "#") => self.add(name, ZONE, &EXCEPTION)?,
                ("address", _) if target.parse::<IpAddr>().is_ok() => {
                    self.add_host(target, name, ZONE)?;
                }
                _ => self.note(Note::Skipped),
            }
        }
        Ok(())
    }

    fn read_local_zone(&mut self, value: &str) -> Result<(), ParseError> {
        let mut words = without_comment(value).split_whitespace().map(unquote);
        let (Some(name), Some(kind), None) = (words.next(), words.next(), words.next()) else {
            return Err(ParseError::new(
                "is not a name and a type of zone",
                "write it like local-zone: \"ads.example.\" always_nxdomain",
            ));
        };
        let precedence = match &*kind.to_ascii_lowercase() {
            kind if BLOCKING_ZONES.contains(&kind) => Some(Precedence::Listed),
            "always_transparent" => Some(Precedence::Exception),
            "transparent" | "typetransparent" | "inform" => Some(Precedence::Transparent),
            _ => None,
        };
        match precedence {
            Some(precedence) if name != "." => {
                return self.add(name, ZONE, &Entry::plain(precedence));
            }
            _ => self.note(Note::Skipped),
        }
        Ok(())
    }

    fn read_local_data(&mut self, value: &str) -> Result<(), ParseError> {
        let words: Vec<&str> = unquote(without_comment(value).trim())
            .split_whitespace()
            .collect();
        if let [name, rest @ ..] = &words[..]
            && let Ok(body) = Body::read(rest)
            && let (rtype::A | rtype::AAAA, [address]) = (body.rtype, body.data)
            && address.parse::<IpAddr>().is_ok()
        {
            return self.add_host(address, name, ITSELF);
        }
        self.note(Note::Skipped);
        Ok(())
    }
}

fn unquote(text: &str) -> &str {
    text.trim_matches(['"', '\''])
}

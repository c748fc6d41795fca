//! What a scenario can say of a reply, a backend's query or an apply. Each fact has a name and a
//! value in text, so one set of patterns serves both to select and to expect.

use std::time::Duration;

use namegate_core::name;
use namegate_core::state::Report;
use namegate_core::time::Time;
use namegate_core::wire::{MessageRef, edns, flag, get_u16, rcode_text, rtype, type_text};
use namegate_model::{BackendQuery, ClientQuery, Decision, START};

use crate::messages::{FLAGS, address_text};
use crate::syntax::{self, Arguments, Result};

/// Something that has facts.
pub trait Subject {
    /// A fact's value, which is `none` if it does not apply. Gives nothing for an unknown name.
    fn fact(&self, name: &str) -> Option<String>;
}

/// `FACT=PATTERN` pairs, all of which must hold.
pub struct Conditions(Vec<(String, String)>);

impl Conditions {
    /// Takes all the pairs that are left. `known` is the names of the subject's facts.
    pub fn read(arguments: &mut Arguments, known: &[&[&str]]) -> Result<Self> {
        let known = known.concat();
        let pairs = arguments.take_pairs();
        match pairs
            .iter()
            .find(|(name, _)| !known.contains(&name.as_str()))
        {
            Some((name, _)) => Err(syntax::unknown(name, known)),
            None => Ok(Self(pairs)),
        }
    }

    pub fn hold_for(&self, subject: &impl Subject) -> bool {
        self.0
            .iter()
            .all(|(name, pattern)| matches(pattern, &value(subject, name)))
    }

    pub fn check(&self, subject: &impl Subject) -> Result {
        for (name, pattern) in &self.0 {
            check(name, pattern, &value(subject, name))?;
        }
        Ok(())
    }
}

pub fn check(name: &str, pattern: &str, value: &str) -> Result {
    if matches(pattern, value) {
        return Ok(());
    }
    Err(format!("expected {name}={pattern}, got {name}={value}"))
}

/// The values of some facts, for a failure's message.
pub fn describe(subject: &impl Subject, names: &[&str]) -> String {
    let pairs = names
        .iter()
        .map(|name| format!("{name}={}", value(subject, name)));
    pairs.collect::<Vec<_>>().join(" ")
}

fn value(subject: &impl Subject, name: &str) -> String {
    subject
        .fact(name)
        .unwrap_or_else(|| panic!("the fact {name} is listed, but has no value"))
}

/// A pattern is a range `LOW..HIGH` with both ends included, or text in which `*` is anything.
fn matches(pattern: &str, value: &str) -> bool {
    let Some((low, high)) = pattern.split_once("..") else {
        return matches_text(pattern, value);
    };
    let bound = |text: &str, open: u128| {
        if text.is_empty() {
            Some(open)
        } else {
            number(text)
        }
    };
    match (bound(low, 0), number(value), bound(high, u128::MAX)) {
        (Some(low), Some(value), Some(high)) => (low..=high).contains(&value),
        _ => false,
    }
}

fn matches_text(pattern: &str, value: &str) -> bool {
    let Some((start, pattern)) = pattern.split_once('*') else {
        return pattern == value || number(pattern).is_some_and(|it| number(value) == Some(it));
    };
    let Some(rest) = value.strip_prefix(start) else {
        return false;
    };
    (0..=rest.len()).any(|at| {
        rest.get(at..)
            .is_some_and(|tail| matches_text(pattern, tail))
    })
}

/// A span of time counts as its milliseconds. Hex that begins with a zero is not a number.
fn number(text: &str) -> Option<u128> {
    match syntax::duration(text) {
        Ok(span) => Some(span.as_millis()),
        Err(_) => text.parse().ok().filter(|it: &u128| it.to_string() == text),
    }
}

pub const MESSAGE: &[&str] = &[
    "name", "spelling", "type", "class", "id", "flags", "tc", "rcode", "answers", "records", "ttl",
    "edns", "do", "options", "ede", "ede-text", "size", "hex",
];

impl Subject for MessageRef<'_> {
    fn fact(&self, fact: &str) -> Option<String> {
        let has_question = !self.question().is_empty();
        let ede = || edns::find(self.options(), edns::EXTENDED_ERROR);
        let records = || self.records().filter(|record| record.rtype != rtype::OPT);
        Some(match fact {
            "name" => or_none(has_question.then(|| name::to_text(self.name()))),
            "spelling" => {
                or_none(has_question.then(|| list(name::labels(self.name()).map(text), ".")))
            }
            "type" => or_none(has_question.then(|| type_text(self.qtype()))),
            "class" => or_none(has_question.then(|| self.qclass())),
            "id" => self.id().to_string(),
            "flags" => {
                let set = FLAGS.iter().filter(|(_, bit)| self.flags() & bit != 0);
                list(set.map(|(name, _)| name), ",")
            }
            "tc" => yes_or_no(self.flags() & flag::TC != 0),
            "rcode" => rcode_text(self.rcode()),
            "answers" => self.counts()[0].to_string(),
            "records" => records().count().to_string(),
            "ttl" => or_none(records().next().map(|record| self.ttl(&record))),
            "edns" => or_none(self.udp_size()),
            "do" => yes_or_no(self.edns_flags() & edns::DNSSEC_OK != 0),
            "options" => {
                let options = edns::options(self.options());
                list(
                    options.map(|(code, data)| format!("{code}:{}", hex::encode(data))),
                    ",",
                )
            }
            "ede" => or_none(ede().map(|data| get_u16(data, 0))),
            "ede-text" => or_none(ede().map(|data| text(&data[2..]))),
            "size" => self.bytes.len().to_string(),
            "hex" => hex::encode(self.bytes),
            _ => return None,
        })
    }
}

pub const REPLY: &[&str] = &[
    "label", "state", "took", "reason", "rule", "pool", "backend", "told", "worker",
];

/// A client's query, whose message facts are those of its reply.
pub struct Reply<'a> {
    pub query: &'a ClientQuery,
    pub label: Option<&'a str>,
}

impl Reply<'_> {
    pub fn message(&self) -> Option<MessageRef<'_>> {
        let bytes = self.query.ending.as_ref()?.reply.as_ref()?;
        Some(MessageRef::parse(bytes).expect("the proxy's reply is well-formed"))
    }

    fn decision(&self) -> Option<&Decision> {
        self.query.ending.as_ref()?.decision.as_ref()
    }

    /// One word of a backend's usual answer, which is `BACKEND TOLD`.
    fn answer_word(&self, index: usize) -> Option<String> {
        let message = self.message()?;
        let record = message
            .records()
            .next()
            .filter(|it| it.rtype == rtype::TXT)?;
        let mut data = Vec::new();
        message.write_data(&record, &mut data)?;
        text(&data[1..]).split(' ').nth(index).map(String::from)
    }
}

impl Subject for Reply<'_> {
    fn fact(&self, fact: &str) -> Option<String> {
        let ending = self.query.ending.as_ref();
        Some(match fact {
            "label" => or_none(self.label),
            "state" => match ending {
                None => "waiting".into(),
                Some(ending) if ending.reply.is_none() => "dropped".into(),
                Some(_) => "replied".into(),
            },
            "took" => or_none(ending.map(|ending| millis(ending.at - self.query.at))),
            "reason" => or_none(self.decision().map(|it| it.reason)),
            "rule" => or_none(self.decision().and_then(|it| it.rule.as_ref())),
            "pool" => or_none(self.decision().and_then(|it| it.pool.as_ref())),
            "backend" => or_none(self.answer_word(0)),
            "told" => or_none(self.answer_word(1)),
            "worker" => self.query.worker.to_string(),
            // Not `none`, or `ede=none` would hold for a query that got no reply.
            _ => {
                return self
                    .message()
                    .map_or(Some("(no reply)".into()), |it| it.fact(fact));
            }
        })
    }
}

pub const SEND: &[&str] = &[
    "backend",
    "over",
    "send",
    "connection",
    "told",
    "source",
    "at",
    "worker",
];

/// A query as a backend got it.
pub struct Send<'a> {
    pub query: &'a BackendQuery,
    /// 1 for the first send of this name and type to any backend.
    pub number: usize,
}

impl Subject for Send<'_> {
    fn fact(&self, fact: &str) -> Option<String> {
        let connection = &self.query.connection;
        Some(match fact {
            "backend" => address_text(connection.backend),
            "over" => if connection.is_udp { "udp" } else { "tcp" }.into(),
            "send" => self.number.to_string(),
            "connection" => (connection.index + 1).to_string(),
            "told" => or_none(self.query.told()),
            "source" => or_none(self.query.addresses().map(|(source, _)| source.ip())),
            "at" => since_start(self.query.at),
            "worker" => connection.worker.to_string(),
            _ => return self.query.view().fact(fact),
        })
    }
}

pub const REPORT: &[&str] = &["outcome", "version", "gated", "withdrawals", "errors"];

impl Subject for Report {
    fn fact(&self, fact: &str) -> Option<String> {
        Some(match fact {
            "outcome" => self.outcome.to_string(),
            "version" => self.version.to_string(),
            "gated" => list(self.gated.iter(), ","),
            "withdrawals" => self
                .changes
                .iter()
                .filter(|it| it.withdrawal)
                .count()
                .to_string(),
            "errors" => list(self.errors.iter().map(|error| &error.cause), "; "),
            _ => return None,
        })
    }
}

pub fn list(items: impl Iterator<Item = impl ToString>, separator: &str) -> String {
    let items: Vec<String> = items.map(|item| item.to_string()).collect();
    or_none((!items.is_empty()).then(|| items.join(separator)))
}

pub fn or_none(value: Option<impl ToString>) -> String {
    value.map_or("none".into(), |value| value.to_string())
}

fn yes_or_no(holds: bool) -> String {
    if holds { "yes" } else { "no" }.into()
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

fn since_start(time: Time) -> String {
    millis(time - START)
}

fn millis(span: Duration) -> String {
    format!("{}ms", span.as_millis())
}

//! A reply that the operator makes up, to see what the response hooks would do with it.

use namegate_core::diagnostic::ParseError;
use namegate_core::follow_up::{Reply, Step};
use namegate_core::outcome::Reason;
use namegate_core::snapshot::Snapshot;
use namegate_core::verdict::Interests;
use namegate_core::wire::{Answer, Record, Section, parse_rcode, rcode, rtype};

use super::Question;

/// A zone line, which may start with its section, as in `authority: example NS ns.example.`.
#[derive(Clone)]
pub struct WrittenRecord {
    pub section: Option<Section>,
    pub record: Record,
    pub warning: Option<ParseError>,
}

impl std::str::FromStr for WrittenRecord {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let (first, rest) = text.split_once(':').unwrap_or_default();
        let mut sections = [Section::Answer, Section::Authority, Section::Additional].into_iter();
        let section = sections.find(|it| section_name(*it).eq_ignore_ascii_case(first.trim()));
        let (record, warning) = Record::read(if section.is_some() { rest } else { text })?;
        Ok(Self {
            section,
            record,
            warning,
        })
    }
}

pub fn section_name(section: Section) -> &'static str {
    match section {
        Section::Answer => "answer",
        Section::Authority => "authority",
        Section::Additional => "additional",
    }
}

/// An SOA that names no section goes where a negative answer has it.
pub fn to_answer(code: Option<u16>, written: impl IntoIterator<Item = WrittenRecord>) -> Answer {
    let place = |WrittenRecord {
                     section, record, ..
                 }| {
        let usual = match record.rtype {
            rtype::SOA => Section::Authority,
            _ => Section::Answer,
        };
        Record {
            section: section.unwrap_or(usual),
            ..record
        }
    };
    Answer {
        rcode: code.unwrap_or(rcode::NOERROR),
        records: written.into_iter().map(place).collect(),
    }
}

/// A response code, or `timeout` for no reply at all.
pub fn parse_reply_rcode(text: &str) -> Result<u16, ParseError> {
    if text.eq_ignore_ascii_case("timeout") {
        return Ok(Interests::POOL_FAILED);
    }
    parse_rcode(text).ok_or_else(|| {
        ParseError::new(
            "is not a response code",
            "write it like NXDOMAIN, or write timeout",
        )
    })
}

/// `records` has one on each line.
pub fn parse_reply(
    records: Option<&str>,
    code: Option<&str>,
) -> Result<Option<Answer>, ParseError> {
    let about = |text: &str, error: ParseError| {
        ParseError::new(format!("{text:?} {}", error.cause), error.fix)
    };
    let rcode = match code {
        None if records.is_none() => return Ok(None),
        None => rcode::NOERROR,
        Some(code) => parse_reply_rcode(code).map_err(|error| about(code, error))?,
    };
    let mut written: Vec<WrittenRecord> = Vec::new();
    for line in records.unwrap_or_default().lines() {
        written.push(line.parse().map_err(|error| about(line, error))?);
    }
    Ok(Some(to_answer(Some(rcode), written)))
}

/// What the engine would make of `answer`, if it stands for a pool that did not reply.
pub(super) fn as_failure(answer: &Answer) -> Option<Reply> {
    (answer.rcode == Interests::POOL_FAILED).then(|| Reply::Local(Reason::Timeout.into()))
}

/// The policies whose response hooks may be shown the reply to `step`.
pub(super) fn waiting_hooks(snapshot: &Snapshot, step: &Step, question: &Question) -> Vec<String> {
    let chain = step
        .matched
        .tenant
        .map(|slot| &snapshot.tenants[slot].chain);
    let hooks = chain.into_iter().flatten().filter(|policy| {
        policy.interests().is_some() && policy.config.applies_to(question.client.source.ip())
    });
    hooks.map(|policy| policy.config.name.to_string()).collect()
}

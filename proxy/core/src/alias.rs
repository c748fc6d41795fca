//! Chains of CNAME records in a reply: where one leads, and whether the reply says what is there.

use crate::name::Name;
use crate::wire::{Answer, HEADER, MessageRef, Record, Section, get_u16, rcode, rtype};

/// A longer chain within one reply counts as a loop.
const MAX_NAMES: usize = 32;

/// The names that a reply leads through, from the name that was asked.
pub struct Chain {
    /// Never empty. Each but the last has a CNAME to the next.
    names: Vec<Name>,
    end: End,
    rcode: u16,
}

/// What a reply says of the last name of its chain.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
enum End {
    /// It has records of the type that was asked.
    Data,
    /// An SOA at or above it says that it has none.
    Denied,
    /// NS records say whom to ask instead.
    Referred,
    Nothing,
    Loop,
}

impl Chain {
    pub fn of(answer: &Answer, name: Name, qtype: u16) -> Self {
        let owned = |section| {
            let records = answer
                .records
                .iter()
                .filter(move |it| it.section == section);
            records.filter_map(|record| Some((record.name.parse::<Name>().ok()?, record)))
        };
        let answers: Vec<_> = owned(Section::Answer).collect();
        let mut names = vec![name];
        let end = loop {
            let last = &names[names.len() - 1];
            let mut here = answers.iter().filter(|(owner, _)| owner == last);
            if here
                .clone()
                .any(|(_, it)| it.rtype == qtype || qtype == rtype::ANY)
            {
                break End::Data;
            }
            let cname = here.find(|(_, it)| it.rtype == rtype::CNAME);
            match cname.and_then(|(_, it)| Name::from_wire(&it.data)) {
                Some(target) if names.contains(&target) || names.len() == MAX_NAMES => {
                    break End::Loop;
                }
                Some(target) => names.push(target),
                None => {
                    let has_above = |wanted| {
                        owned(Section::Authority)
                            .any(|(zone, it)| it.rtype == wanted && zone.covers(last.wire()))
                    };
                    break if has_above(rtype::SOA) {
                        End::Denied
                    } else if has_above(rtype::NS) {
                        End::Referred
                    } else {
                        End::Nothing
                    };
                }
            }
        };
        Self {
            names,
            end,
            rcode: answer.rcode,
        }
    }

    /// The name that was asked, and then each CNAME's target.
    pub fn names(&self) -> &[Name] {
        &self.names
    }

    pub fn last(&self) -> &Name {
        &self.names[self.names.len() - 1]
    }

    /// Whether it ends in a CNAME with neither data nor an SOA for its target.
    pub fn is_dangling(&self) -> bool {
        self.rcode == rcode::NOERROR
            && self.names.len() > 1
            && matches!(self.end, End::Nothing | End::Referred)
    }

    /// Whether it is NXDOMAIN or NODATA, without the SOA that lets a client cache that (RFC 2308
    /// §5).
    pub fn is_negative_without_soa(&self) -> bool {
        match self.rcode {
            rcode::NXDOMAIN => matches!(self.end, End::Nothing | End::Referred),
            rcode::NOERROR => self.end == End::Nothing && self.names.len() == 1,
            _ => false,
        }
    }

    /// Whether it now stops, without saying why, at a name of which `original` had more to say.
    pub fn is_shortened_from(&self, original: &Chain) -> bool {
        let had_more = match original.names.iter().position(|name| name == self.last()) {
            Some(position) if position + 1 < original.names.len() => true,
            Some(_) => {
                matches!(original.end, End::Data | End::Denied) || original.rcode != rcode::NOERROR
            }
            None => false,
        };
        had_more
            && (self.is_dangling() || (self.end == End::Nothing && self.is_negative_without_soa()))
    }

    /// The records of `answer` that lead from the name asked to the name at `position`: CNAMEs, the
    /// DNAMEs that they were made from, and their signatures.
    pub fn records_up_to(&self, position: usize, answer: &Answer) -> Vec<Record> {
        let aliases = &self.names[..position];
        let is_on_the_way = |record: &&Record| {
            let Ok(owner) = record.name.parse::<Name>() else {
                return false;
            };
            match record.type_covered() {
                rtype::CNAME => aliases.contains(&owner),
                rtype::DNAME => aliases
                    .iter()
                    .any(|alias| *alias != owner && owner.covers(alias.wire())),
                _ => false,
            }
        };
        let answers = answer
            .records
            .iter()
            .filter(|it| it.section == Section::Answer);
        answers.filter(is_on_the_way).cloned().collect()
    }
}

/// How a reply's answer section leads to its data, as far as can be told without decoding a name.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Shape {
    /// It has no alias of the name that was asked.
    Direct,
    /// Aliases lead to data of the type that was asked.
    Complete,
    /// Only a [`Chain`] can tell.
    Unknown,
}

/// Reads the usual layout, in which each owner is a pointer to the question or to the last CNAME's
/// target. `reply` has passed [`MessageRef::parse`], and has `query`'s question.
#[inline]
pub fn shape(reply: &[u8], query: &MessageRef<'_>) -> Shape {
    let answers = get_u16(reply, 6);
    let mut at = HEADER + query.question().len();
    let mut owner = HEADER;
    for index in 0..answers {
        let Some(head) = reply.get(at..).and_then(<[u8]>::first_chunk::<12>) else {
            return Shape::Unknown;
        };
        if usize::from(get_u16(head, 0)) != 0xc000 + owner {
            return Shape::Unknown;
        }
        match get_u16(head, 2) {
            found if found == query.qtype() => {
                return if index == 0 {
                    Shape::Direct
                } else {
                    Shape::Complete
                };
            }
            rtype::CNAME => owner = at + 12,
            _ => return Shape::Unknown,
        }
        at += 12 + usize::from(get_u16(head, 10));
    }
    if answers == 0 {
        Shape::Direct
    } else {
        Shape::Unknown
    }
}

//! Decoded records, for policies and tools. The relay path never builds these.

use std::fmt;
use std::str::FromStr;

use hickory_proto::ProtoError;
use hickory_proto::op::Query;
use hickory_proto::rr::rdata::NULL;
use hickory_proto::rr::{self, RData, RecordType};
use hickory_proto::serialize::binary::{BinDecodable, BinDecoder, BinEncodable, BinEncoder};

use super::response::{OWN_SOA_DATA, OWN_SOA_TTL};
use super::{HEADER, MessageRef, ResponseBuilder, Section, flag, get_u16, rtype, set_u16};
use crate::name::{self, Name};

const RCODES: [&str; 6] = [
    "NOERROR", "FORMERR", "SERVFAIL", "NXDOMAIN", "NOTIMP", "REFUSED",
];
/// Types that policy authors may name and hickory does not know.
const MORE_TYPES: [(&str, u16); 6] = [
    ("LOC", 29),
    ("DNAME", 39),
    ("ZONEMD", 63),
    ("SPF", 99),
    ("IXFR", 251),
    ("URI", 256),
];

#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Record {
    pub section: Section,
    /// In the text form of [`name::write_text`].
    pub name: String,
    pub rtype: u16,
    pub class: u16,
    pub ttl: u32,
    /// Wire form, with no compression.
    pub data: Vec<u8>,
}

/// A response code and its records, without OPT or TSIG.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Answer {
    pub rcode: u16,
    pub records: Vec<Record>,
}

impl Answer {
    pub fn read(message: &MessageRef<'_>) -> Option<Self> {
        let mut records = Vec::new();
        for (section, raw) in message.records_by_section() {
            if is_hop_by_hop(raw.rtype) {
                continue;
            }
            let mut owner = Vec::new();
            message.write_name(raw.start, &mut owner)?;
            let mut data = Vec::new();
            message.write_data(&raw, &mut data)?;
            records.push(Record {
                section,
                name: name::to_text(&owner),
                rtype: raw.rtype,
                class: get_u16(message.bytes, raw.fields + 2),
                ttl: message.ttl(&raw),
                data,
            });
        }
        Some(Self {
            rcode: message.rcode(),
            records,
        })
    }

    /// The reply to `builder`'s query, ready for [`ResponseBuilder::finish`]. Fails unless every
    /// record is well-formed.
    pub fn encode(&self, builder: &ResponseBuilder<'_>) -> Result<Vec<u8>, String> {
        self.encode_with(&builder.query, Record::decode)
    }

    /// Like [`Answer::encode`], for records that came from backends. Their data is passed on as it
    /// is, unless it has names that are worth compressing.
    pub fn encode_as_relayed(&self, query: &MessageRef<'_>) -> Result<Vec<u8>, String> {
        self.encode_with(query, Record::as_relayed)
    }

    /// Like [`Answer::encode`], but a record is not checked if a backend gave the same data.
    pub fn encode_edited(
        &self,
        query: &MessageRef<'_>,
        is_from_backend: impl Fn(&Record) -> bool,
    ) -> Result<Vec<u8>, String> {
        self.encode_with(query, |record| {
            if is_from_backend(record) {
                record.as_relayed().or_else(|_| record.opaque())
            } else {
                record.decode()
            }
        })
    }

    fn encode_with(
        &self,
        query: &MessageRef<'_>,
        convert: impl Fn(&Record) -> Result<rr::Record, String>,
    ) -> Result<Vec<u8>, String> {
        // In lower case, as the owners are, so that they are compressed. The client's own spelling
        // is put back later.
        let mut question = query.question().to_vec();
        question[..query.name().len()].make_ascii_lowercase();
        let question = Query::from_bytes(&question).map_err(|error| error.to_string())?;
        let mut sections = [Vec::new(), Vec::new(), Vec::new()];
        for record in &self.records {
            sections[record.section as usize].push(convert(record)?);
        }
        let mut bytes = write_message(&question, &sections).map_err(|error| error.to_string())?;
        let flags = flag::QR | flag::RA | query.flags() & (flag::RD | flag::CD);
        set_u16(&mut bytes, 2, flags);
        Ok(bytes)
    }
}

/// With no flags. hickory stops compressing after 120 names, and cuts a message that then outgrows
/// 64 KiB. So the records of one owner point to that name here, and too large a message is an error.
fn write_message(question: &Query, sections: &[Vec<rr::Record>; 3]) -> Result<Vec<u8>, ProtoError> {
    const POINTER: u16 = 0xc000;
    let mut bytes = Vec::new();
    let mut encoder = BinEncoder::new(&mut bytes);
    encoder.emit_vec(&[0, 0, 0, 0, 0, 1])?;
    for section in sections {
        encoder.emit_u16(section.len() as u16)?;
    }
    question.emit(&mut encoder)?;
    let (mut owner, mut owner_at) = (&question.name, HEADER);
    for record in sections.iter().flatten() {
        if record.name == *owner && !owner.is_root() && owner_at <= usize::from(!POINTER) {
            encoder.emit_u16(POINTER | owner_at as u16)?;
        } else {
            (owner, owner_at) = (&record.name, encoder.offset());
            owner.emit(&mut encoder)?;
        }
        record.record_type().emit(&mut encoder)?;
        record.dns_class.emit(&mut encoder)?;
        encoder.emit_u32(record.ttl)?;
        let length = encoder.place::<u16>()?;
        record.data.emit(&mut encoder)?;
        let written = encoder.len_since_place(&length);
        length.replace(&mut encoder, written as u16)?;
    }
    Ok(bytes)
}

fn is_hop_by_hop(code: u16) -> bool {
    code == rtype::OPT || code == rtype::TSIG
}

impl Record {
    /// The SOA of a negative answer that the proxy makes itself.
    pub fn own_soa(zone: &Name, class: u16) -> Self {
        Self {
            section: Section::Authority,
            name: zone.to_string(),
            rtype: rtype::SOA,
            class,
            ttl: OWN_SOA_TTL,
            data: OWN_SOA_DATA.into(),
        }
    }

    /// For an RRSIG, the type that it signs. For any other record, its own.
    pub fn type_covered(&self) -> u16 {
        super::message::type_covered(self.rtype, &self.data)
    }

    fn as_relayed(&self) -> Result<rr::Record, String> {
        match self.rtype {
            rtype::NS | rtype::CNAME | rtype::SOA | rtype::PTR | rtype::MX => self.decode(),
            _ => self.opaque(),
        }
    }

    fn opaque(&self) -> Result<rr::Record, String> {
        let owner = self
            .name
            .parse::<Name>()
            .map_err(|error| error.to_string())?;
        let owner = rr::Name::from_bytes(owner.wire()).map_err(|error| error.to_string())?;
        let mut rdata = NULL::new();
        rdata.anything.clone_from(&self.data);
        let data = RData::Unknown {
            code: self.rtype.into(),
            rdata,
        };
        let mut record = rr::Record::from_rdata(owner, self.ttl, data);
        record.dns_class = self.class.into();
        Ok(record)
    }

    pub(super) fn decode(&self) -> Result<rr::Record, String> {
        let broken = |why: &dyn fmt::Display| {
            format!("a {} record is malformed: {why}", type_text(self.rtype))
        };
        if is_hop_by_hop(self.rtype) {
            return Err(broken(&"only the proxy may write that type"));
        }
        let owner: Name = self
            .name
            .parse()
            .map_err(|mistake| broken(&format!("its name {mistake}")))?;
        let length = u16::try_from(self.data.len()).map_err(|_| broken(&"its data is too long"))?;
        let [rtype, class, length] = [self.rtype, self.class, length].map(u16::to_be_bytes);
        let wire = [
            owner.wire(),
            &rtype,
            &class,
            &self.ttl.to_be_bytes(),
            &length,
            &self.data,
        ]
        .concat();
        let mut decoder = BinDecoder::new(&wire);
        match rr::Record::read(&mut decoder).map_err(|error| broken(&error))? {
            record if decoder.is_empty() && !self.data.is_empty() => Ok(record),
            _ => Err(broken(&"its data has the wrong length")),
        }
    }
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {} ", self.name, self.ttl, type_text(self.rtype))?;
        match self.decode() {
            Ok(record) => f.write_str(&crate::diagnostic::printable(&record.data.to_string())),
            Err(_) => write!(f, "\\# {} {}", self.data.len(), hex::encode(&self.data)),
        }
    }
}

/// A mnemonic such as `AAAA`, `TYPE65` or a plain number, in any case.
pub fn parse_type(text: &str) -> Option<u16> {
    if let Some(code) = super::zone::type_named(text) {
        return Some(code);
    }
    let text = text.to_ascii_uppercase();
    let known = || RecordType::from_str(&text).ok().map(u16::from);
    let more = || {
        MORE_TYPES
            .iter()
            .find(|(name, _)| *name == text)
            .map(|(_, code)| *code)
    };
    text.strip_prefix("TYPE")
        .unwrap_or(&text)
        .parse()
        .ok()
        .or_else(more)
        .or_else(known)
}

pub fn type_text(code: u16) -> String {
    match (
        MORE_TYPES.iter().find(|(_, known)| *known == code),
        RecordType::from(code),
    ) {
        (Some((name, _)), _) => (*name).into(),
        (None, RecordType::Unknown(_)) => format!("TYPE{code}"),
        (None, known) => known.to_string(),
    }
}

pub fn parse_rcode(text: &str) -> Option<u16> {
    RCODES
        .iter()
        .position(|name| name.eq_ignore_ascii_case(text))
        .map(|code| code as u16)
}

pub fn rcode_text(code: u16) -> String {
    RCODES
        .get(usize::from(code))
        .map_or_else(|| format!("RCODE{code}"), |name| (*name).into())
}

//! A checked, borrowed view of a DNS message.

use super::edns::{self, OPT_SIZE};
use super::{HEADER, MAX_MESSAGE, flag, get_u16, get_u32, rtype, set_u16};
use crate::name::{MAX_NAME, Name};

/// A message whose structure is sound: names, counts, lengths, OPT and TSIG placement.
#[derive(Clone, Copy)]
pub struct MessageRef<'a> {
    pub bytes: &'a [u8],
    pub layout: Layout,
}

/// A checked message that outlives the buffer that it came in.
#[derive(Clone)]
pub struct OwnedMessage {
    bytes: Box<[u8]>,
    layout: Layout,
}

impl OwnedMessage {
    pub fn as_ref(&self) -> MessageRef<'_> {
        MessageRef {
            bytes: &self.bytes,
            layout: self.layout,
        }
    }
}

/// Where the parts of a checked message are. Kept beside stored bytes, it saves a second parse.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// `HEADER` when there is no question.
    question_end: u16,
    /// Where the OPT's fixed fields start, just after its owner name; 0 without an OPT.
    opt_fields: u16,
    opt_start: u16,
    opt_end: u16,
    pub signed: bool,
}

/// What could be read of a broken message, which is what its FORMERR echoes.
#[derive(Clone, Copy, Debug)]
pub struct Malformed(Layout);

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Section {
    Answer,
    Authority,
    Additional,
}

/// Offsets of one record.
#[derive(Clone, Copy)]
pub struct RawRecord {
    pub start: usize,
    /// Type, class, TTL and data length, in ten bytes.
    pub fields: usize,
    pub end: usize,
    pub rtype: u16,
}

impl RawRecord {
    pub fn ttl_at(&self) -> usize {
        self.fields + 4
    }

    pub fn data_at(&self) -> usize {
        self.fields + 10
    }
}

impl<'a> MessageRef<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let mut layout = Layout {
            question_end: HEADER as u16,
            opt_fields: 0,
            opt_start: 0,
            opt_end: 0,
            signed: false,
        };
        match check(bytes, &mut layout) {
            Some(()) => Ok(Self { bytes, layout }),
            None => Err(Malformed(layout)),
        }
    }

    pub fn to_owned(self) -> OwnedMessage {
        OwnedMessage {
            bytes: self.bytes.into(),
            layout: self.layout,
        }
    }

    /// A query with this one's flags, class and EDNS, for another name or type. It has no other
    /// records, and so no signature.
    pub fn with_question(&self, name: &Name, qtype: u16) -> OwnedMessage {
        let mut bytes = Vec::new();
        for field in [self.id(), self.flags(), 1, 0, 0, self.has_opt().into()] {
            bytes.extend_from_slice(&field.to_be_bytes());
        }
        bytes.extend_from_slice(name.wire());
        bytes.extend_from_slice(&qtype.to_be_bytes());
        bytes.extend_from_slice(&self.qclass().to_be_bytes());
        if let Some(size) = self.udp_size() {
            edns::write_opt(&mut bytes, size, 0, self.edns_flags(), |out| {
                out.extend_from_slice(self.options())
            });
        }
        let query = MessageRef::parse(&bytes).expect("it was made of checked parts");
        query.to_owned()
    }

    pub fn id(&self) -> u16 {
        get_u16(self.bytes, 0)
    }

    pub fn flags(&self) -> u16 {
        get_u16(self.bytes, 2)
    }

    pub fn opcode(&self) -> u16 {
        (self.flags() & flag::OPCODE) >> 11
    }

    /// All twelve bits.
    pub fn rcode(&self) -> u16 {
        let high = self.opt_fields().map_or(0, |fields| u16::from(fields[4]));
        high << 4 | self.flags() & flag::RCODE
    }

    /// How many records the answer, authority and additional sections hold.
    pub fn counts(&self) -> [u16; 3] {
        let count = |at| get_u16(self.bytes, at);
        [count(6), count(8), count(10)]
    }

    /// Whether it holds records beside an OPT and a TSIG.
    pub fn has_other_records(&self) -> bool {
        let opt_and_tsig = u16::from(self.has_opt()) + u16::from(self.layout.signed);
        self.counts() != [0, 0, opt_and_tsig]
    }

    /// Name, type and class; empty if there is no question.
    pub fn question(&self) -> &'a [u8] {
        &self.bytes[HEADER..usize::from(self.layout.question_end)]
    }

    /// The uncompressed name in the sender's own case; the root if there is no question.
    pub fn name(&self) -> &'a [u8] {
        self.question()
            .split_last_chunk::<4>()
            .map_or(&[0], |(name, _)| name)
    }

    pub fn canonical_name(&self) -> Name {
        Name::from_wire(self.name())
            .expect("a question's name is checked, and has nothing to point to")
    }

    #[inline]
    pub fn qtype(&self) -> u16 {
        self.question()
            .last_chunk::<4>()
            .map_or(0, |tail| get_u16(tail, 0))
    }

    #[inline]
    pub fn qclass(&self) -> u16 {
        self.question()
            .last_chunk::<4>()
            .map_or(0, |tail| get_u16(tail, 2))
    }

    pub fn same_question(&self, other: &MessageRef<'_>) -> bool {
        self.question() == other.question()
            || (self.name().eq_ignore_ascii_case(other.name())
                && self.question().last_chunk::<4>() == other.question().last_chunk::<4>())
    }

    pub fn has_opt(&self) -> bool {
        self.layout.opt_fields != 0
    }

    fn opt_fields(&self) -> Option<&'a [u8]> {
        self.has_opt()
            .then(|| &self.bytes[usize::from(self.layout.opt_fields)..][..10])
    }

    pub fn udp_size(&self) -> Option<u16> {
        self.opt_fields().map(|fields| get_u16(fields, 2))
    }

    pub fn edns_version(&self) -> u8 {
        self.opt_fields().map_or(0, |fields| fields[5])
    }

    pub fn edns_flags(&self) -> u16 {
        self.opt_fields().map_or(0, |fields| get_u16(fields, 6))
    }

    /// The OPT's data; empty without one.
    pub fn options(&self) -> &'a [u8] {
        let Layout {
            opt_start, opt_end, ..
        } = self.layout;
        self.bytes
            .get(usize::from(opt_start) + OPT_SIZE..usize::from(opt_end))
            .unwrap_or_default()
    }

    pub fn records(&self) -> impl Iterator<Item = RawRecord> + use<'a> {
        let bytes = self.bytes;
        std::iter::successors(
            record_at(bytes, self.layout.question_end.into()),
            move |last| record_at(bytes, last.end),
        )
    }

    pub fn records_by_section(&self) -> impl Iterator<Item = (Section, RawRecord)> + use<'a> {
        let [answers, authorities, _] = self.counts().map(usize::from);
        self.records().enumerate().map(move |(index, record)| {
            let section = if index < answers {
                Section::Answer
            } else if index < answers + authorities {
                Section::Authority
            } else {
                Section::Additional
            };
            (section, record)
        })
    }

    pub fn ttl(&self, record: &RawRecord) -> u32 {
        get_u32(self.bytes, record.ttl_at())
    }

    /// For an RRSIG, the type that it signs. For any other record, its own.
    pub fn type_covered(&self, record: &RawRecord) -> u16 {
        type_covered(record.rtype, &self.bytes[record.data_at()..record.end])
    }

    /// If `record` is an SOA, how long a negative answer that carries it lives (RFC 2308 §5).
    pub fn negative_ttl(&self, record: &RawRecord) -> Option<u32> {
        /// Two names and five numbers, the last of which is MINIMUM.
        const SHORTEST_SOA: usize = 22;
        let is_soa = record.rtype == rtype::SOA && record.end - record.data_at() >= SHORTEST_SOA;
        is_soa.then(|| self.ttl(record).min(get_u32(self.bytes, record.end - 4)))
    }

    /// Appends the message without its OPT. Records after the OPT move, so their names are written
    /// out in full.
    pub fn write_without_opt(&self, out: &mut Vec<u8>) -> Option<()> {
        if !self.has_opt() {
            out.extend_from_slice(self.bytes);
            return Some(());
        }
        let start = out.len();
        let opt_start = usize::from(self.layout.opt_start);
        out.extend_from_slice(&self.bytes[..opt_start]);
        set_u16(out, start + 10, get_u16(self.bytes, 10) - 1);
        if usize::from(self.layout.opt_end) == self.bytes.len() {
            return Some(());
        }
        for record in self.records().filter(|record| record.start > opt_start) {
            self.write_name(record.start, out)?;
            out.extend_from_slice(&self.bytes[record.fields..record.fields + 10]);
            let data_at = out.len();
            self.write_data(&record, out)?;
            let length = u16::try_from(out.len() - data_at).ok()?;
            set_u16(out, data_at - 2, length);
            if out.len() - start > MAX_MESSAGE {
                return None;
            }
        }
        Some(())
    }

    /// Appends the name at `at`, uncompressed, and gives the offset after it.
    pub fn write_name(&self, at: usize, out: &mut Vec<u8>) -> Option<usize> {
        walk_name(self.bytes, at, |label| out.extend_from_slice(label))
    }

    /// Appends a record's data, with names uncompressed in the types that may compress them (RFC
    /// 3597 §4).
    pub fn write_data(&self, record: &RawRecord, out: &mut Vec<u8>) -> Option<()> {
        let mut at = record.fields + 10;
        let (skipped, names) = match record.rtype {
            // NS, MD, MF, CNAME, MB, MG, MR, PTR, NXT, DNAME
            2..=5 | 7..=9 | 12 | 30 | 39 => (0, 1),
            6 | 14 | 17 => (0, 2),       // SOA, MINFO, RP
            15 | 18 | 21 | 36 => (2, 1), // MX, AFSDB, RT, KX
            26 => (2, 2),                // PX
            33 => (6, 1),                // SRV
            24 => (18, 1),               // SIG
            35 => {
                // NAPTR: two numbers and three strings come first.
                let mut size = 4;
                for _ in 0..3 {
                    size += 1 + usize::from(*self.bytes.get(at + size)?);
                }
                (size, 1)
            }
            _ => (0, 0),
        };
        out.extend_from_slice(self.bytes.get(at..at + skipped)?);
        at += skipped;
        for _ in 0..names {
            at = self.write_name(at, out)?;
        }
        out.extend_from_slice(self.bytes.get(at..record.end)?);
        Some(())
    }
}

impl Malformed {
    /// Only the header, question and OPT fields of this view may be read. `bytes` must hold a
    /// header.
    pub(crate) fn partial(self, bytes: &[u8]) -> MessageRef<'_> {
        MessageRef {
            bytes,
            layout: Layout {
                opt_start: 0,
                opt_end: 0,
                ..self.0
            },
        }
    }
}

pub(super) fn type_covered(rtype: u16, data: &[u8]) -> u16 {
    match data.first_chunk() {
        Some(covered) if rtype == rtype::RRSIG => u16::from_be_bytes(*covered),
        _ => rtype,
    }
}

fn check(bytes: &[u8], layout: &mut Layout) -> Option<()> {
    if !(HEADER..=MAX_MESSAGE).contains(&bytes.len()) {
        return None;
    }
    let questions = get_u16(bytes, 4);
    let mut at = HEADER;
    for _ in 0..questions {
        at = walk_name(bytes, at, |_| ())? + 4;
        if at > bytes.len() {
            return None;
        }
    }
    if questions == 1 {
        layout.question_end = at as u16;
    }
    let before_additional = u32::from(get_u16(bytes, 6)) + u32::from(get_u16(bytes, 8));
    let total = before_additional + u32::from(get_u16(bytes, 10));
    for index in 0..total {
        let fields = walk_name(bytes, at, |_| ())?;
        let head = bytes.get(fields..fields + 10)?;
        let end = fields + 10 + usize::from(get_u16(head, 8));
        match get_u16(head, 0) {
            rtype::OPT => {
                let is_second = std::mem::replace(&mut layout.opt_fields, fields as u16) != 0;
                let data = bytes.get(fields + 10..end)?;
                let has_whole_options = edns::options(data)
                    .map(|(_, payload)| 4 + payload.len())
                    .sum::<usize>()
                    == data.len();
                let is_owned_by_root = fields == at + 1;
                if is_second || index < before_additional || !is_owned_by_root || !has_whole_options
                {
                    return None;
                }
                layout.opt_start = at as u16;
                layout.opt_end = end as u16;
            }
            rtype::TSIG if index + 1 == total && index >= before_additional => layout.signed = true,
            rtype::TSIG => return None,
            _ => {}
        }
        at = end;
    }
    (at == bytes.len() && questions <= 1).then_some(())
}

fn record_at(bytes: &[u8], start: usize) -> Option<RawRecord> {
    let fields = walk_name(bytes, start, |_| ())?;
    let head = bytes.get(fields..fields + 10)?;
    Some(RawRecord {
        start,
        fields,
        end: fields + 10 + usize::from(get_u16(head, 8)),
        rtype: get_u16(head, 0),
    })
}

/// Shows each label, length byte included, to `visit`, and gives the offset after the name.
fn walk_name(mut bytes: &[u8], start: usize, mut visit: impl FnMut(&[u8])) -> Option<usize> {
    const MAX_POINTERS: u8 = 127;
    let mut at = start;
    // Where the labels that are being read began: at `start`, or at the last pointer's target.
    let mut run_start = start;
    let mut length = 0;
    let mut pointers = 0;
    let mut end = None;
    loop {
        let first = usize::from(*bytes.get(at)?);
        match first {
            0..=63 => {
                length += 1 + first;
                if length > MAX_NAME {
                    return None;
                }
                visit(bytes.get(at..=at + first)?);
                at += 1 + first;
                if first == 0 {
                    return end.or(Some(at));
                }
            }
            0xc0.. => {
                let target = (first & 0x3f) << 8 | usize::from(*bytes.get(at + 1)?);
                pointers += 1;
                // The header is edited on the way, so no name may lean on it.
                if target < HEADER || pointers > MAX_POINTERS {
                    return None;
                }
                end = end.or(Some(at + 2));
                // What a pointer names lies wholly before the labels that led to it, so no name can
                // loop.
                bytes = &bytes[..run_start];
                at = target;
                run_start = target;
            }
            _ => return None,
        }
    }
}

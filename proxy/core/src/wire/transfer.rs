//! Finds the last message of a zone transfer. Only its SOA records show which that is (RFC 5936
//! §2.2, RFC 1995 §4).

use super::{MessageRef, RawRecord, Section, get_u32, rcode, rtype};

/// The serial that an IXFR query says its client has.
pub fn client_serial(query: &MessageRef<'_>) -> Option<u32> {
    let mut records = query.records_by_section();
    let (_, record) = records.find(|(section, _)| *section == Section::Authority)?;
    serial(query, &record)
}

/// A transfer opens with the zone's SOA, and closes with it. Between the two, each difference of an
/// IXFR has a pair of SOAs: the old one and the new one.
pub struct TransferProgress {
    /// `None` for an AXFR.
    client_serial: Option<u32>,
    opening_serial: Option<u32>,
    is_inside_pair: bool,
}

impl TransferProgress {
    pub fn new(query: &MessageRef<'_>) -> Self {
        Self {
            client_serial: client_serial(query).filter(|_| query.qtype() == rtype::IXFR),
            opening_serial: None,
            is_inside_pair: false,
        }
    }

    /// Takes the next message of the reply, and gives whether it is the last.
    pub fn ends_with(&mut self, message: &MessageRef<'_>) -> bool {
        if message.rcode() != rcode::NOERROR {
            return true;
        }
        let [count, ..] = message.counts();
        let mut answers = message.records().take(count.into());
        if self.opening_serial.is_none() {
            self.opening_serial = answers.next().and_then(|first| serial(message, &first));
            let Some(opening) = self.opening_serial else {
                return true;
            };
            // RFC 1982: serials wrap.
            let is_current = |client: u32| opening.wrapping_sub(client).cast_signed() <= 0;
            if count == 1 && self.client_serial.is_some_and(is_current) {
                return true;
            }
        }
        for serial in answers.filter_map(|record| serial(message, &record)) {
            let is_closing = !self.is_inside_pair && Some(serial) == self.opening_serial;
            if is_closing || self.client_serial.is_none() {
                return true;
            }
            self.is_inside_pair = !self.is_inside_pair;
        }
        false
    }
}

/// Gives nothing unless `record` is an SOA.
fn serial(message: &MessageRef<'_>, record: &RawRecord) -> Option<u32> {
    /// The serial and four more numbers, which follow two names.
    const NUMBERS: usize = 20;
    let is_soa = record.rtype == rtype::SOA && record.end - record.data_at() >= 2 + NUMBERS;
    is_soa.then(|| get_u32(message.bytes, record.end - NUMBERS))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::set_u16;

    /// Each word of `records` is an SOA's serial, or `a` for an address.
    fn message(qtype: u16, count_at: usize, records: &str) -> Vec<u8> {
        let mut bytes = vec![0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, qtype as u8, 0, 1];
        set_u16(
            &mut bytes,
            count_at,
            records.split_whitespace().count() as u16,
        );
        for word in records.split_whitespace() {
            let (kind, data) = match word.parse::<u32>() {
                Ok(serial) => (6, [&[0, 0][..], &serial.to_be_bytes(), &[0; 16]].concat()),
                Err(_) => (1, vec![192, 0, 2, 1]),
            };
            bytes.extend([0, 0, kind, 0, 1, 0, 0, 0, 0, 0, data.len() as u8]);
            bytes.extend(data);
        }
        bytes
    }

    #[test]
    fn a_transfer_ends_with_its_last_message_and_no_earlier() {
        for (qtype, client, replies) in [
            (rtype::AXFR, "", "5 a a 5"),
            (rtype::AXFR, "", "5 | a | | a | 5"),
            (rtype::AXFR, "9", "5 | 5"),
            (rtype::AXFR, "", ""),
            (rtype::AXFR, "", "a"),
            (rtype::IXFR, "5", "5"),
            (rtype::IXFR, "6", "5"),
            (rtype::IXFR, "3", "5 | a | 5"),
            (rtype::IXFR, "3", "5 | 5"),
            (rtype::IXFR, "3", "5 | 3 | a | 4 | 4 | 5 | a | 5"),
            (rtype::IXFR, "4", "5 4 a 5 | 5"),
            (rtype::IXFR, "4294967295", "1 | 4294967295 1 | a 1"),
        ] {
            let query = message(qtype, 8, client);
            let mut progress = TransferProgress::new(&MessageRef::parse(&query).unwrap());
            let parts: Vec<&str> = replies.split('|').collect();
            for (index, part) in parts.iter().enumerate() {
                let reply = message(qtype, 6, part);
                let ends = progress.ends_with(&MessageRef::parse(&reply).unwrap());
                assert_eq!(ends, index + 1 == parts.len(), "{replies}, part {index}");
            }
        }
    }
}

//! The fuzz targets' checks, on seeded changes to valid input.

use std::net::{IpAddr, SocketAddr};

use fastrand::Rng;
use hickory_proto::op::{Edns, Message, Query as Question};
use hickory_proto::rr::{RData, Record, RecordType};
use namegate_core::wire::proxy::{self, Origin};
use namegate_core::wire::{MessageRef, set_u16, write_frame};
use namegate_model::{for_seeds, mutated, pick, read, repository};

use crate::checks;

fn random_message(random: &mut Rng) -> Vec<u8> {
    let name = |random: &mut Rng| {
        pick(random, &[".", "Example.", "a.example.", "b.a.example."])
            .parse()
            .unwrap()
    };
    let mut message = Message::query();
    message.metadata.id = random.u16(..);
    message.add_query(Question::query(name(random), RecordType::A));
    for _ in 0..pick(random, &[0, 0, 3, 40]) {
        let (rtype, data) = pick(
            random,
            &[
                (RecordType::A, "192.0.2.1"),
                (RecordType::CNAME, "c.a.example."),
                (RecordType::MX, "10 a.example."),
                (RecordType::SOA, "a.example. b.a.example. 1 2 3 4 5"),
            ],
        );
        let record =
            Record::from_rdata(name(random), 60, RData::try_from_str(rtype, data).unwrap());
        [
            &mut message.answers,
            &mut message.authorities,
            &mut message.additionals,
        ][random.usize(..3)]
        .push(record);
    }
    message.edns = random.bool().then(Edns::new);
    message.to_vec().unwrap()
}

#[test]
fn the_view_agrees_with_hickory() {
    for_seeds(20_000, |random| {
        let valid = random_message(random);
        assert!(MessageRef::parse(&valid).is_ok());
        checks::message(&valid);
        checks::message(&mutated(valid, random));
    });
}

#[test]
fn a_stream_gives_the_same_messages_however_it_is_cut() {
    for_seeds(2000, |random| {
        let mut stream = vec![random.u8(..), random.u8(..)];
        for _ in 0..5 {
            write_frame(&mut stream, &vec![random.u8(..); random.usize(..40)]);
        }
        checks::framing(&stream);
        checks::framing(&mutated(stream, random));
    });
}

#[test]
fn a_state_file_reads_back_as_it_was_written_or_not_at_all() {
    let files = ["rules.retained", "gates"]
        .map(|name| read(repository(&format!("tests/fixtures/state-format-1/{name}"))));
    for_seeds(3000, |random| {
        let file = pick(random, &files);
        let tail = file.trim().splitn(random.usize(1..4), '\n').last().unwrap();
        checks::retained(&mutated(tail.into(), random));
    });
}

#[test]
fn a_proxy_header_is_read_as_its_specification_says_or_not_at_all() {
    for_seeds(20_000, |random| {
        let is_ipv4 = random.bool();
        let mut address = || {
            let ip = if is_ipv4 {
                IpAddr::V4(random.u32(..).into())
            } else {
                IpAddr::V6(random.u128(..).into())
            };
            SocketAddr::new(ip, random.u16(..))
        };
        let source = address();
        let destination = address();
        let (mut header, origin) = match random.u8(..4) {
            0 => (proxy::local_header(), Origin::Local),
            _ => (
                proxy::header(source, destination),
                Origin::Client {
                    source,
                    destination,
                },
            ),
        };
        if random.bool() {
            // A NOOP TLV.
            header.extend([4, 0, 3, 0, 0, 0]);
            let length = header.len() - proxy::FIXED_SIZE;
            set_u16(&mut header, 14, length as u16);
        }
        assert_eq!(proxy::header_size(&header), Some(header.len()));
        assert_eq!(proxy::parse(&header), Some(origin));
        checks::proxy_header(&header);
        checks::proxy_header(&mutated(header, random));
    });
}

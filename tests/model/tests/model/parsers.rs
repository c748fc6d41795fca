//! The fuzz targets' checks, on seeded changes to sound input.

use fastrand::Rng;
use hickory_proto::op::{Edns, Message, Query as Question};
use hickory_proto::rr::{RData, Record, RecordType};
use namegate_core::wire::{MessageRef, write_frame};
use namegate_model::{for_seeds, pick, read, repository};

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

fn mutated(mut bytes: Vec<u8>, random: &mut Rng) -> Vec<u8> {
    for _ in 0..random.usize(1..4) {
        let at = random.usize(..bytes.len());
        match random.u8(..8) {
            0 => bytes.truncate(at + 1),
            1 => bytes.insert(at, random.u8(..)),
            2 | 3 => bytes[at] = pick(random, &[0, 1, 12, 41, 0xc0, 250]),
            _ => bytes[at] ^= 1 << random.u8(..8),
        }
    }
    bytes
}

#[test]
fn the_view_agrees_with_hickory() {
    for_seeds(20_000, |random| {
        let sound = random_message(random);
        assert!(MessageRef::parse(&sound).is_ok());
        checks::message(&sound);
        checks::message(&mutated(sound, random));
    });
}

#[test]
fn a_stream_gives_the_same_messages_however_it_is_cut() {
    for_seeds(2000, |random| {
        let mut stream = vec![random.u8(..), random.u8(..)];
        (0..5).for_each(|_| write_frame(&mut stream, &vec![random.u8(..); random.usize(..40)]));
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

//! Searches in sorted prefixes, against a look at every address.

use std::net::IpAddr;

use fastrand::Rng;
use namegate_core::net::{Prefix, aggregate, aggregate_overlapping};
use namegate_model::*;

const STARTS: [(&str, u8); 2] = [("10.0.0.", 24), ("fd00::", 120)];

fn address(start: &str, last: u8) -> String {
    match start.ends_with('.') {
        true => format!("{start}{last}"),
        false => format!("{start}{last:x}"),
    }
}

fn prefix(random: &mut Rng) -> Prefix {
    let (start, length) = pick(random, &STARTS);
    let bits = random.u8(..=8);
    let last = random.u8(..) & (0xff00u16 >> bits) as u8;
    format!("{}/{}", address(start, last), length + bits)
        .parse()
        .unwrap()
}

#[test]
fn what_is_left_of_a_prefix_and_what_overlaps_it() {
    let mut addresses: Vec<IpAddr> = Vec::new();
    for (start, _) in STARTS {
        addresses.extend((0..=255).map(|last| address(start, last).parse::<IpAddr>().unwrap()));
    }
    for_seeds(500, |random| {
        let mut others: Vec<Prefix> = (0..random.usize(..12)).map(|_| prefix(random)).collect();
        aggregate(&mut others);
        let whole = prefix(random);
        let left = whole.minus(&others);
        for address in &addresses {
            let count = |all: &[Prefix]| all.iter().filter(|it| it.contains(*address)).count();
            let is_left = whole.contains(*address) && count(&others) == 0;
            assert_eq!(count(&left), usize::from(is_left), "{address}");
        }
        let mut overlapping = others.clone();
        overlapping.retain(|it| it.covers(&whole) || whole.covers(it));
        assert!(aggregate_overlapping(&others, &whole) == overlapping);
    });
}

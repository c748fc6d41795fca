//! Lists, zone lines and verdicts come from tenants, so any bytes must do no harm.

use std::net::IpAddr;

use fastrand::Rng;
use namegate_core::client::Client;
use namegate_core::list::{self, List, Listing};
use namegate_core::name::Name;
use namegate_core::outcome::Reason;
use namegate_core::state::Options;
use namegate_core::verdict::Verdict;
use namegate_core::wire::{Answer, MessageRef, Record, Section, flag};
use namegate_model::*;

use crate::checks;

/// One list in each paragraph.
const LISTS: &str = include_str!("../../../fuzz/seeds/lists.txt");
const RECORDS: &str = include_str!("../../../fuzz/seeds/records.txt");

const ZONE_LINES: [&str; 9] = [
    "a.example 60 IN A 192.0.2.1",
    "a.example AAAA 2001:db8::1",
    "A.example. 5 CNAME b.example.",
    "a.example MX 10 mail.example.",
    "a.example TXT \"one two\" three",
    "_x._tcp.example SRV 1 2 443 a.example.",
    "example SOA ns.example. admin.example. 1 2 3 4 5",
    "example CAA 0 issue \"ca.example\"",
    "a.example HTTPS 1 . alpn=h2 port=443",
];

fn mutated_text(text: &str, random: &mut Rng) -> Vec<u8> {
    let pieces = [
        " ",
        "\n",
        "\r\n",
        ".",
        "..",
        "*",
        "!",
        "(",
        ")",
        "\\",
        "\\999",
        "\"",
        "/",
        ":",
        ";",
        "=",
        "#",
        "|",
        "$",
        "@",
        "\u{feff}",
        "\u{130}",
        "\0",
        "4294967296",
        "-1",
    ];
    let mut bytes = Vec::from(text);
    for _ in 0..random.usize(1..4) {
        let at = random.usize(..=bytes.len());
        let end = bytes.len().min(at + random.usize(..4));
        let piece = match random.u8(..8) {
            0 => vec![random.u8(..)],
            1 => vec![b'a'; pick(random, &[64, 300])],
            2 => Vec::new(),
            _ => pick(random, &pieces).into(),
        };
        bytes.splice(at..end, piece);
    }
    bytes
}

fn listing(list: &List, name: &str) -> Listing {
    list.lookup(name.parse::<Name>().unwrap().wire())
}

#[test]
fn a_damaged_list_loads_or_names_a_line_and_keeps_the_lines_before_the_damage() {
    let lists: Vec<&str> = LISTS.split("\n\n").collect();
    for text in &lists {
        let intact = List::parse(text.as_bytes(), list::Options::default());
        assert!(intact.is_ok_and(|list| !list.is_empty()), "{text}");
    }
    for_seeds(5000, |random| {
        let mut bytes = Vec::from("first.test\n198.51.100.0/24\n");
        bytes.extend(mutated_text(pick(random, &lists), random));
        checks::list(&bytes);
        match List::parse(&bytes, list::Options::default()) {
            Ok(list) => {
                assert_eq!(listing(&list, "a.first.test"), Listing::Listed);
                let has_wildcard_for_all = bytes.windows(2).any(|it| it == b"* " || it == b"*(");
                assert!(listing(&list, "absent.test") == Listing::Absent || has_wildcard_for_all);
                assert!(list.has_address([198, 51, 100, 7].into()));
            }
            Err((line, error)) => {
                let lines = bytes.split(|byte| *byte == b'\n').count();
                assert!((3..=lines).contains(&(line as usize)), "{line}");
                assert!(!error.cause.is_empty() && !error.fix.is_empty());
            }
        }
    });
}

const LIST_WORDS: &str = "a.example *.b.example .c.example !d.example e.rpz. rpz. @ . *. ns \
    0.0.0.0 ::1 10.0.0.0/8 $ORIGIN $TTL 60 IN SOA NS CNAME A AAAA TXT rpz-passthru. ( ) f( \"g\" \
    # ; ! ";

/// Whether releases took a line of these words, which are from [`LIST_WORDS`].
fn releases_accepted(words: &[&str]) -> bool {
    let is_address = |word: &str| word.split('/').next().unwrap().parse::<IpAddr>().is_ok();
    let is_name = |word: &str| {
        let word = word.strip_prefix("*.").unwrap_or(word);
        let word = word.strip_prefix('.').unwrap_or(word);
        !word.contains(['/', '"', '*', ':']) && word.parse::<Name>().is_ok()
    };
    let place = |wanted: &str| words.iter().position(|it| it.eq_ignore_ascii_case(wanted));
    match *words {
        [] => true,
        [only] => is_address(only) || is_name(only.strip_prefix('!').unwrap_or(only)),
        [first, ref names @ ..] if is_address(first) && place("CNAME").is_none() => {
            names.iter().copied().all(is_name)
        }
        ["$ORIGIN" | "$TTL", ..] => true,
        _ if place("SOA").or(place("NS")).is_some() => true,
        [owner, ..] => {
            let types = ["CNAME", "A", "AAAA"].map(place);
            types.contains(&Some(words.len() - 2)) && is_name(owner)
        }
    }
}

#[test]
fn a_list_that_a_release_accepted_still_loads() {
    let choices: Vec<&str> = LIST_WORDS.split(' ').collect();
    for_seeds(2000, |random| {
        let mut lines = Vec::new();
        let mut is_in_parentheses = false;
        while lines.len() < 20 {
            let count = random.usize(1..5);
            let line = Vec::from_iter((0..count).map(|_| pick(random, &choices))).join(" ");
            let code = line.split(['#', ';']).next().unwrap();
            if is_in_parentheses || releases_accepted(&Vec::from_iter(code.split_whitespace())) {
                is_in_parentheses =
                    (is_in_parentheses || code.contains('(')) && !code.contains(')');
                lines.push(line);
            }
        }
        let text = lines.join("\n");
        let parsed = List::parse(text.as_bytes(), list::Options::default());
        assert_eq!(parsed.err(), None, "{text}");
    });
}

#[test]
fn a_damaged_zone_line_is_refused_or_makes_a_record_that_prints_as_plain_text() {
    let lines: Vec<&str> = RECORDS.lines().collect();
    for line in &lines {
        assert!(matches!(Record::read(line), Ok((_, None))), "{line}");
    }
    for_seeds(20_000, |random| {
        checks::record(&mutated_text(pick(random, &lines), random));
    });
}

fn random_record(random: &mut Rng) -> Record {
    let mut record: Record = pick(random, &ZONE_LINES).parse().unwrap();
    record.section = pick(
        random,
        &[Section::Answer, Section::Authority, Section::Additional],
    );
    match random.u8(..12) {
        0 => record.name = String::from_utf8_lossy(&mutated_text("a.example", random)).into(),
        1 => record.rtype = pick(random, &[0, 1, 2, 6, 41, 46, 250, 255, 65_280]),
        2 => record.class = pick(random, &[0, 3, 254, 255]),
        3 => record.data = mutated(record.data, random),
        4 => record.data = vec![pick(random, &[0, 0xc0]); pick(random, &[0, 2, 40_000, 70_000])],
        _ => {}
    }
    record
}

fn random_verdict(random: &mut Rng) -> Verdict {
    let rcode = pick(random, &[0, 0, 0, 3, 15, 16, 4095, u16::MAX]);
    match random.u8(..8) {
        0 => Verdict::Pool(pick(random, &["theirs", "THEIRS", "", "mine\0"]).into()),
        1 => {
            let reason =
                pick(random, &["a", "\n", "\u{85}", "\u{20ac}"]).repeat(random.usize(..140));
            Verdict::Refuse { rcode, reason }
        }
        _ => {
            let mut records: Vec<Record> = (0..random.usize(..4))
                .map(|_| random_record(random))
                .collect();
            if let Some(record) = records.last().filter(|it| it.data.len() < 100) {
                records.extend(vec![
                    record.clone();
                    pick(random, &[0, 0, 0, 0, 0, 0, 60, 520])
                ]);
            }
            Verdict::Answer(Answer { rcode, records })
        }
    }
}

struct NoBackends;

impl Backends for NoBackends {
    fn connect(&mut self, _: &Connection) -> Option<(std::time::Duration, Delivery)> {
        panic!("a verdict led to a pool that the tenant was not granted")
    }

    fn serve(&mut self, _: &BackendQuery) -> Vec<(std::time::Duration, Delivery)> {
        unreachable!("there is no connection")
    }
}

#[test]
fn any_verdict_gives_a_well_formed_reply_or_counts_as_a_failure() {
    let policy = json!({ "name": "own", "module": "builtin:split" });
    let pool = json!({ "backends": ["192.0.2.1"] });
    let rules = json!({
        "pools": { "mine": pool, "theirs": pool },
        "tenants": {
            "acme": {
                "addresses": ["10.0.0.1"],
                "pools": ["mine"],
                "policies": [policy],
                "follow_cnames": "never",
            },
        },
    });
    for_seeds(50, |random| {
        let mut world = World::new(NoBackends, 1, 0, random.fork());
        let rules = valid_rules(&rules.to_string());
        world
            .controller
            .apply(Ok(rules), &|_| None, Options::default());
        world.install_published();
        for _ in 0..100 {
            let verdict = random_verdict(random);
            let given = verdict.clone();
            world.policies.add(move |_, _| Some(Ok(given.clone())));
            let transport = pick(random, &TRANSPORTS);
            let client = Client::new(
                transport,
                ([10, 9, 0, 1], 1).into(),
                ([10, 0, 0, 1], 53).into(),
            );
            let query = Query::from("A.example")
                .id(7)
                .opt(pick(random, &[None, Some((4096, 0))]));
            let index = world.send(0, client, query.bytes());
            check_reply(&world.queries()[index], &verdict);
        }
    });
}

fn check_reply(query: &ClientQuery, verdict: &Verdict) {
    let ending = query.ending.as_ref().expect("it ended at once");
    let reply = Reply::new(ending.reply.clone().unwrap());
    let asked = MessageRef::parse(&query.bytes).unwrap();
    assert_eq!(reply.view().id(), asked.id());
    assert_eq!(reply.view().question(), asked.question());
    assert_eq!(reply.view().has_opt(), asked.has_opt());
    if query.client.transport == Transport::Udp {
        assert!(reply.bytes.len() <= if asked.has_opt() { 1232 } else { 512 });
    }
    match (ending.decision.as_ref().unwrap().reason, verdict) {
        (Reason::PolicyFailure, _) => assert_eq!(reply.rcode(), SERVFAIL),
        (Reason::PolicyRefuse, Verdict::Refuse { rcode, .. }) => {
            assert_eq!(reply.rcode(), *rcode);
            let text = reply.option(15).map_or(&[][..], |data| &data[2..]);
            assert!(!str::from_utf8(text).unwrap().contains(char::is_control));
        }
        (Reason::PolicyAnswer, Verdict::Answer(answer)) => {
            assert_eq!(reply.rcode(), answer.rcode);
            let given = answer.records.iter();
            let answers = given.filter(|it| it.section == Section::Answer).count();
            assert!(reply.message.answers.len() == answers || reply.has(flag::TC));
            let size: usize = answer.records.iter().map(|it| it.data.len()).sum();
            if query.client.transport != Transport::Udp && size < 50_000 {
                let records = reply.message.all_sections().map(|it| it.data.to_string());
                let relayed = records.filter(|data| !data.starts_with("namegate.invalid."));
                assert_eq!(relayed.count(), answer.records.len());
            }
        }
        (reason, _) => panic!("{reason} for {verdict}"),
    }
}

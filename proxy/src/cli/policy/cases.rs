//! Reads a file of cases.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use namegate_core::client::Transport;
use namegate_core::diagnostic::ParseError;
use namegate_core::document::{Document, Fields, Node, Number, Reader};
use namegate_core::name::Name;

use super::harness::Fixture;
use super::replies::{Replies, parse_follow_up, parse_question};
use super::traffic::parse_time;
use crate::cli::output::{self, Failure};
use crate::control::read_text;
use crate::explain::{WrittenRecord, parse_reply_rcode, to_answer};

pub const DEFAULT_FILE: &str = "cases.toml";
const FIXTURE_KEYS: &[&str] = &["settings", "lists", "labels", "pools", "tenant"];
const CASE_KEYS: &[&str] = &[
    "name",
    "query",
    "client",
    "transport",
    "class",
    "flags",
    "edns",
    "time",
    "repeat",
    "reply",
    "reply_rcode",
    "expect",
    "expect_reply",
    "expect_joined",
    "follow_ups",
    "records",
    "log",
];
const FOLLOW_UP_KEYS: &[&str] = &["query", "reply", "reply_rcode"];

pub struct Cases {
    pub fixture: Fixture,
    pub cases: Vec<Case>,
}

pub struct Case {
    pub line: u32,
    pub title: String,
    /// A case with a fixture of its own starts with fresh counters. The others share the file's.
    pub fixture: Option<Fixture>,
    pub name: Name,
    pub qtype: u16,
    /// The query in wire form.
    pub message: Vec<u8>,
    /// Since 1970: its own, or else the last that the file gave.
    pub time: Option<Duration>,
    pub client: Option<IpAddr>,
    pub transport: Transport,
    pub repeat: u32,
    pub replies: Replies,
    pub expect: String,
    pub expect_reply: Option<String>,
    pub expect_joined: Option<String>,
    pub records: Option<Vec<WrittenRecord>>,
    pub log: Option<String>,
}

impl Cases {
    pub fn read(path: &Path) -> Result<Self, Failure> {
        let file = path.display().to_string();
        let text = read_text(path).map_err(Failure::Diagnostics)?;
        let document = Document::parse(&file, &text)
            .map_err(|diagnostic| Failure::Diagnostics(vec![diagnostic]))?;
        let mut reader = Reader::new(&document);
        let cases = read_file(&mut reader, &document.root, path);
        let warnings: Vec<String> = reader
            .take_warnings()
            .iter()
            .map(ToString::to_string)
            .collect();
        output::print_warnings(&warnings);
        let diagnostics = reader.finish();
        match cases {
            Some(cases) if diagnostics.is_empty() => Ok(cases),
            _ => Err(Failure::Diagnostics(diagnostics)),
        }
    }
}

fn read_file<'d>(reader: &mut Reader<'d>, root: &'d Node<'d>, path: &Path) -> Option<Cases> {
    let fields = reader.table(
        root,
        "the cases",
        &[FIXTURE_KEYS, &["module", "time", "case"]].concat(),
    )?;
    let mut fixture = Fixture {
        file: path.into(),
        line: 1,
        ..Fixture::default()
    };
    if let Some(module) = read_string(reader, &fields, "module") {
        fixture.module = module;
    }
    read_fixture(reader, &fields, &mut fixture);
    let mut cases = match fields.get("case") {
        Some(node) => reader.list(node, |reader, item| read_case(reader, item, &fixture)),
        None => Vec::new(),
    };
    let mut time = read_time(reader, &fields);
    for case in &mut cases {
        time = case.time.or(time);
        case.time = time;
    }
    Some(Cases { fixture, cases })
}

/// Changes only what `fields` names.
fn read_fixture<'d>(reader: &mut Reader<'d>, fields: &Fields<'d>, fixture: &mut Fixture) {
    if let Some(lists) = fields.get("lists").and_then(|node| reader.entries(node)) {
        let as_written = |list: &Node<'_>| (list.key.to_string(), list.to_json());
        fixture.lists = lists.iter().map(as_written).collect();
    }
    if let Some(labels) = read_strings(reader, fields, "labels") {
        fixture.labels = labels;
    }
    if let Some(node) = fields.get("settings")
        && reader.entries(node).is_some()
    {
        fixture.settings = node.to_json();
        fixture.line = reader.line(node);
    }
    if let Some(node) = fields.get("pools") {
        fixture.pools = reader.list(node, |reader, item| reader.text(item).map(String::from));
    }
    if let Some(tenant) = read_string(reader, fields, "tenant") {
        fixture.tenant = tenant;
    }
}

fn read_case<'d>(reader: &mut Reader<'d>, node: &'d Node<'d>, shared: &Fixture) -> Option<Case> {
    let fields = reader.table(node, "a case", &[FIXTURE_KEYS, CASE_KEYS].concat())?;
    let mut fixture = None;
    if FIXTURE_KEYS.iter().any(|key| fields.get(key).is_some()) {
        read_fixture(reader, &fields, fixture.insert(shared.clone()));
    }
    let title = read_string(reader, &fields, "name");
    let expect = read_string(reader, &fields, "expect");
    let expect_reply = read_string(reader, &fields, "expect_reply");
    let expect_joined = read_string(reader, &fields, "expect_joined");
    let log = read_string(reader, &fields, "log");
    let replies = read_replies(reader, &fields);
    let records = read_records(reader, &fields, "records");
    let client = read_with(reader, &fields, "client", |text| {
        text.parse()
            .map_err(|_| ParseError::new("is not an address", "write it like 10.0.0.1"))
    });
    if expect_reply.is_none() && expect_joined.is_none() {
        reader.required(&fields, "expect", "\"pass\"");
    } else if expect_reply.is_some() && replies.to_query.is_none() {
        reader.problem(
            node,
            "this case expects something of a reply, but has none",
            "add reply = [\"NAME 60 A 192.0.2.1\"]",
        );
    }
    let transport = read_with(reader, &fields, "transport", str::parse);
    let time = read_time(reader, &fields);
    let repeat = reader.value::<Number<1, 100_000, 1>>(fields.key("repeat"));
    let query = reader.required(&fields, "query", "\"www.example A\"")?;
    let query_text = reader.text(query)?;
    let (name, qtype) = reader.check(query, query_text, parse_question(query_text))?;
    Some(Case {
        line: reader.line(query),
        title: title.unwrap_or_else(|| query_text.into()),
        fixture,
        message: super::query::read(reader, &fields, &name, qtype),
        time,
        name,
        qtype,
        client,
        transport: transport.unwrap_or(Transport::Udp),
        repeat: repeat.unwrap_or_default().0,
        replies,
        expect: expect.unwrap_or_else(|| "pass".into()),
        expect_reply,
        expect_joined,
        records,
        log,
    })
}

fn read_replies<'d>(reader: &mut Reader<'d>, fields: &Fields<'d>) -> Replies {
    let mut replies = Replies::default();
    let records = read_records(reader, fields, "reply");
    let rcode = read_rcode(reader, fields);
    if records.is_some() || rcode.is_some() {
        replies.to_query = Some(to_answer(rcode, records.unwrap_or_default()));
    }
    let items = fields.get("follow_ups").and_then(|node| reader.array(node));
    for item in items.unwrap_or_default() {
        let Some(fields) = reader.table(item, "a follow-up", FOLLOW_UP_KEYS) else {
            continue;
        };
        reader.required(&fields, "query", "\"www.example A\"");
        let records = read_records(reader, &fields, "reply");
        let rcode = read_rcode(reader, &fields);
        if let Some(question) = read_with(reader, &fields, "query", parse_follow_up) {
            replies.add_follow_up(question, rcode, records.unwrap_or_default());
        }
    }
    replies
}

fn read_rcode<'d>(reader: &mut Reader<'d>, fields: &Fields<'d>) -> Option<u16> {
    read_with(reader, fields, "reply_rcode", parse_reply_rcode)
}

fn read_time<'d>(reader: &mut Reader<'d>, fields: &Fields<'d>) -> Option<Duration> {
    read_with(reader, fields, "time", |text| {
        parse_time(text).ok_or_else(|| {
            ParseError::new(
                "is not a date with a time",
                "write it like 2030-01-31T09:30:00Z",
            )
        })
    })
}

fn read_records<'d>(
    reader: &mut Reader<'d>,
    fields: &Fields<'d>,
    key: &str,
) -> Option<Vec<WrittenRecord>> {
    Some(reader.list(fields.get(key)?, |reader, item| {
        let written: WrittenRecord = reader.parsed(item)?;
        if let Some(ParseError { cause, fix }) = &written.warning {
            reader.warn(item, format!("this record {cause}"), fix);
        }
        Some(written)
    }))
}

fn read_string<'d>(reader: &mut Reader<'d>, fields: &Fields<'d>, key: &str) -> Option<String> {
    reader.text(fields.get(key)?).map(String::from)
}

fn read_strings<'d>(
    reader: &mut Reader<'d>,
    fields: &Fields<'d>,
    key: &str,
) -> Option<BTreeMap<String, String>> {
    let mut strings = BTreeMap::new();
    for entry in reader.entries(fields.get(key)?)? {
        if let Some(text) = reader.text(entry) {
            strings.insert(entry.key.to_string(), text.into());
        }
    }
    Some(strings)
}

fn read_with<'d, T>(
    reader: &mut Reader<'d>,
    fields: &Fields<'d>,
    key: &str,
    parse: impl FnOnce(&str) -> Result<T, ParseError>,
) -> Option<T> {
    let node = fields.get(key)?;
    let text = reader.text(node)?;
    reader.check(node, text, parse(text.trim()))
}

//! `namegate policy test`: cases in a text file.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;

use namegate_core::client::Transport;
use namegate_core::diagnostic::ParseError;
use namegate_core::document::{Document, Fields, Node, Number, Reader, Value};
use namegate_core::name::Name;
use namegate_core::wire::{Answer, Record, parse_rcode};
use serde_json::json;

use super::rig::{self, Rig, Scene};
use crate::cli::Outcome;
use crate::cli::output::{Exit, Failure, Output};
use crate::control::read_text;
use crate::explain::parse_type;
use namegate_sandbox::Step;

pub const DEFAULT_FILE: &str = "cases.toml";
const SCENE_KEYS: [&str; 5] = ["settings", "lists", "labels", "pools", "tenant"];
const CASE_KEYS: [&str; 11] = [
    "name",
    "query",
    "client",
    "transport",
    "repeat",
    "reply",
    "reply_rcode",
    "expect",
    "expect_reply",
    "records",
    "log",
];

pub struct Cases {
    pub scene: Scene,
    cases: Vec<Case>,
}

struct Case {
    line: u32,
    title: String,
    /// A case that changes the scene starts with fresh counters. The others share the file's, in order.
    scene: Option<Scene>,
    name: Name,
    qtype: u16,
    client: Option<IpAddr>,
    transport: Transport,
    repeat: u32,
    reply: Option<Answer>,
    expect: String,
    expect_reply: Option<String>,
    records: Option<Vec<Record>>,
    log: Option<String>,
}

impl Cases {
    pub fn read(path: &Path) -> Result<Self, Failure> {
        let (file, text) = (
            path.display().to_string(),
            read_text(path).map_err(Failure::Diagnostics)?,
        );
        let document =
            Document::parse(&file, &text).map_err(|problem| Failure::Diagnostics(vec![problem]))?;
        let mut reader = Reader::new(&document);
        let cases = reader
            .table(
                &document.root,
                "the cases",
                &[&SCENE_KEYS[..], &["module", "case"]].concat(),
            )
            .map(|top| {
                let module = top
                    .get("module")
                    .and_then(|node| reader.text(node))
                    .unwrap_or(rig::DEFAULT_MODULE)
                    .into();
                let scene = read_scene(
                    &mut reader,
                    &top,
                    Scene {
                        origin: (path.into(), 1),
                        module,
                        ..Scene::default()
                    },
                );
                let cases = top
                    .get("case")
                    .map(|node| reader.list(node, |reader, item| read_case(reader, item, &scene)));
                Self {
                    scene,
                    cases: cases.unwrap_or_default(),
                }
            });
        let diagnostics = reader.finish();
        cases
            .filter(|_| diagnostics.is_empty())
            .ok_or(Failure::Diagnostics(diagnostics))
    }
}

fn read_scene<'d>(reader: &mut Reader<'d>, fields: &Fields<'d>, mut scene: Scene) -> Scene {
    let mut strings = |key| -> Option<BTreeMap<String, String>> {
        let entries = reader.entries(fields.get(key)?)?;
        Some(
            entries
                .iter()
                .filter_map(|entry| Some((entry.key.to_string(), reader.text(entry)?.into())))
                .collect(),
        )
    };
    (scene.lists, scene.labels) = (
        strings("lists").unwrap_or(scene.lists),
        strings("labels").unwrap_or(scene.labels),
    );
    if let Some(node) = fields
        .get("settings")
        .filter(|node| reader.entries(node).is_some())
    {
        (scene.settings, scene.origin.1) = (node.to_json(), reader.line(node));
    }
    scene.pools = fields.get("pools").map_or(scene.pools, |node| {
        reader.list(node, |reader, item| reader.text(item).map(String::from))
    });
    scene.tenant = fields
        .get("tenant")
        .and_then(|node| reader.text(node))
        .map_or(scene.tenant, String::from);
    scene
}

fn read_case<'d>(reader: &mut Reader<'d>, node: &'d Node<'d>, shared: &Scene) -> Option<Case> {
    let fields = reader.table(node, "a case", &[&SCENE_KEYS[..], &CASE_KEYS].concat())?;
    let scene = SCENE_KEYS
        .iter()
        .any(|key| fields.get(key).is_some())
        .then(|| read_scene(reader, &fields, shared.clone()));
    let mut text = |key| {
        fields
            .get(key)
            .and_then(|node| reader.text(node))
            .map(String::from)
    };
    let (title, expect, expect_reply, log) = (
        text("name"),
        text("expect"),
        text("expect_reply"),
        text("log"),
    );
    let mut records = |key| {
        fields
            .get(key)
            .map(|node| reader.list(node, Reader::parsed::<Record>))
    };
    let (reply, expected_records) = (records("reply"), records("records"));
    let rcode = read_with(reader, &fields, "reply_rcode", |text| {
        parse_rcode(text)
            .ok_or_else(|| ParseError::new("is not a response code", "write it like NXDOMAIN"))
    });
    let client = read_with(reader, &fields, "client", |text| {
        text.parse()
            .map_err(|_| ParseError::new("is not an address", "write it like 10.0.0.1"))
    });
    let has_reply = reply.is_some() || rcode.is_some();
    if expect_reply.is_none() {
        reader.required(&fields, "expect", "\"pass\"");
    } else if !has_reply {
        reader.problem(
            node,
            "this case expects something of a reply, but has none",
            "add reply = [\"NAME 60 A 192.0.2.1\"]",
        );
    }
    let (transport, repeat) = (
        read_with(reader, &fields, "transport", str::parse),
        reader
            .value::<Number<1, 100_000, 1>>(fields.key("repeat"))
            .unwrap_or_default()
            .0,
    );
    let query = reader.required(&fields, "query", "\"www.example A\"")?;
    let (name, qtype) = read_with(reader, &fields, "query", |text| {
        let (name, qtype) = text.split_once(char::is_whitespace).unwrap_or((text, "A"));
        Ok((name.parse()?, parse_type(qtype.trim())?))
    })?;
    Some(Case {
        line: reader.line(query),
        title: title.unwrap_or_else(|| {
            if let Value::Text(text) = &query.value {
                text.to_string()
            } else {
                String::new()
            }
        }),
        scene,
        name,
        qtype,
        client,
        transport: transport.unwrap_or(Transport::Udp),
        repeat,
        reply: has_reply.then(|| Answer {
            rcode: rcode.unwrap_or(0),
            records: reply.unwrap_or_default(),
        }),
        expect: expect.unwrap_or_else(|| "pass".into()),
        expect_reply,
        records: expected_records,
        log,
    })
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

impl Case {
    /// Gives how the last try fell short, if it did.
    fn run(&self, rig: &mut Rig) -> Result<Option<String>, Failure> {
        let question = rig.question(self.name.clone(), self.qtype, self.client, self.transport);
        let mut steps = Vec::new();
        for _ in 0..self.repeat {
            steps = rig.ask(&question, self.reply.as_ref())?;
        }
        let said = |step: Option<&Step>| match step {
            Some(Step {
                verdict,
                detail: Some(detail),
                ..
            }) => format!("{verdict}: {detail}"),
            Some(step) => step.verdict.clone(),
            None => "pass".into(),
        };
        // An expectation may stop early: "refuse" fits "refuse NXDOMAIN".
        let fits = |expected: &str, said: &str| {
            let words = |text: &str| {
                text.split([' ', ':'])
                    .filter(|word| !word.is_empty())
                    .map(str::to_lowercase)
                    .collect::<Vec<_>>()
            };
            !expected.trim().is_empty() && words(said).starts_with(&words(expected))
        };
        let on_query = said(steps.first());
        let on_reply = steps.get(1).map_or("keep".into(), |step| said(Some(step)));
        let records = steps.last().map_or(&[][..], |step| &step.records);
        let expected_records: Option<Vec<String>> = self
            .records
            .as_ref()
            .map(|records| records.iter().map(ToString::to_string).collect());
        let logs: Vec<&String> = steps.iter().flat_map(|step| &step.logs).collect();
        Ok(if !fits(&self.expect, &on_query) {
            Some(format!("expected {}, got {on_query}", self.expect))
        } else if let Some(expected) = self
            .expect_reply
            .as_ref()
            .filter(|expected| !fits(expected, &on_reply))
        {
            Some(format!("expected {expected} for the reply, got {on_reply}"))
        } else if let Some(expected) = expected_records.filter(|expected| expected != records) {
            Some(format!(
                "expected the records {expected:?}, got {records:?}"
            ))
        } else {
            self.log
                .as_ref()
                .filter(|wanted| !logs.iter().any(|line| line.contains(*wanted)))
                .map(|wanted| format!("expected a log with {wanted:?}, got {logs:?}"))
        })
    }
}

pub fn test(path: &Path, module: Option<String>, output: Output) -> Outcome {
    let path = if path.is_dir() {
        path.join(DEFAULT_FILE)
    } else {
        path.into()
    };
    let Cases { scene, cases } = Cases::read(&path)?;
    if cases.is_empty() {
        return Err(Failure::bad_input(
            format!("{} has no cases", path.display()),
            "add a [[case]] with `query` and `expect`",
        ));
    }
    // A module on the command line is relative to here, not to the file.
    let module = module.map(|it| {
        if it.starts_with("builtin:") {
            Ok(it)
        } else {
            std::path::absolute(it).map(|it| it.display().to_string())
        }
    });
    let module = module.transpose()?.unwrap_or_else(|| scene.module.clone());
    let mut loader = rig::loader()?;
    let mut load = |scene: &Scene| {
        Rig::new(
            &mut loader,
            &Scene {
                module: module.clone(),
                ..scene.clone()
            },
        )
    };
    let (mut shared, mut results) = (load(&scene)?, Vec::new());
    for case in &cases {
        let mut own = case.scene.as_ref().map(&mut load).transpose()?;
        results.push((case, case.run(own.as_mut().unwrap_or(&mut shared))?));
    }
    let failed = results
        .iter()
        .filter(|(_, shortfall)| shortfall.is_some())
        .count();
    let rows: Vec<_> = results
        .iter()
        .map(|(case, shortfall)| json!({ "name": case.title, "line": case.line, "failure": shortfall }))
        .collect();
    output.show(
        &json!({ "passed": results.len() - failed, "failed": failed, "cases": rows }),
        || {
            let lines = results.iter().map(|(case, shortfall)| match shortfall {
                None => format!("ok    {}", case.title),
                Some(why) => format!(
                    "FAIL  {}:{}: {}: {why}",
                    path.display(),
                    case.line,
                    case.title
                ),
            });
            lines
                .map(|line| namegate_core::diagnostic::printable(&line))
                .chain([format!(
                    "{} passed, {failed} failed",
                    results.len() - failed
                )])
                .collect()
        },
    );
    Ok(if failed == 0 {
        Exit::Done
    } else {
        Exit::Failed
    })
}

//! `namegate policy replay`: recorded queries, through two versions of a policy.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::PathBuf;

use clap::Args;
use namegate_core::diagnostic::{printable, suggest};
use namegate_core::name::Name;
use namegate_core::rules::is_config_name;
use namegate_core::wire::{Record, Section, type_text};
use namegate_sandbox::{HookKind, ModuleCache, Step};
use serde::Serialize;
use serde_json::json;

use super::harness::{Fixture, Harness};
use super::loader::Loader;
use super::replies::Replies;
use super::traffic::{Recorded, Traffic};
use super::trial::{FixtureArguments, parse_settings};
use crate::cli::Outcome;
use crate::cli::output::{self, Exit, Failure, Output, counted};
use crate::explain::section_name;

/// Each has two instances, and counters of its own.
const MAX_TENANTS: usize = 500;
/// Beyond this many kinds of change, differences are only counted.
const MAX_CHANGES: usize = 100;

#[derive(Args)]
pub struct Replay {
    /// A dnstap file, the output of `tail --json`, or a query log; - is standard input
    traffic: PathBuf,
    /// The old version: a .wasm file, or builtin:NAME
    #[arg(long, value_name = "OLD")]
    against: String,
    /// The old version's settings [default: the new one's]
    #[arg(long, value_name = "SETTINGS")]
    against_settings: Option<String>,
    /// A list that the old version has in place of the new one's; may be repeated
    #[arg(long, value_name = "NAME=FILE", value_parser = super::trial::pair)]
    against_list: Vec<(String, String)>,
    #[command(flatten)]
    fixture: FixtureArguments,
    /// Only this tenant's queries
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    /// How many queries to show for each kind of change
    #[arg(long, value_name = "N", default_value_t = 5)]
    examples: usize,
    /// Exit with 1 if any query is decided differently
    #[arg(long)]
    exit_code: bool,
}

/// The queries whose verdicts changed in one way.
#[derive(Serialize)]
struct Change {
    old: String,
    new: String,
    queries: usize,
    examples: Vec<Example>,
}

#[derive(Serialize)]
struct Example {
    tenant: Option<String>,
    client: Option<IpAddr>,
    name: Name,
    qtype: String,
    old: Vec<Decision>,
    new: Vec<Decision>,
}

/// What one call of a hook did to a query.
#[derive(Serialize)]
struct Decision {
    hook: HookKind,
    verdict: String,
    detail: Option<String>,
    /// It is shown, but no client gets it, so it is not compared.
    why: Option<String>,
    annotations: Vec<String>,
    records: Vec<String>,
    /// Different records can print alike.
    #[serde(skip)]
    given_records: Vec<Record>,
}

/// One version of the policy, for each tenant that has come up.
struct Version {
    fixture: Fixture,
    tenants: BTreeMap<String, Harness>,
}

#[derive(Default)]
struct Comparison {
    queries: usize,
    different: usize,
    changes: Vec<Change>,
}

pub fn replay(arguments: Replay, loader: &Loader, output: Output) -> Outcome {
    let file = arguments.traffic.display();
    let unreadable =
        |error| Failure::bad_input(format!("{file} cannot be read: {error}"), "check the path");
    let mut traffic = Traffic::open(&arguments.traffic).map_err(unreadable)?;
    let fixture = arguments.fixture.into_fixture()?;
    let mut old_fixture = Fixture {
        module: arguments.against,
        line: 0,
        ..fixture.clone()
    };
    if let Some(text) = &arguments.against_settings {
        old_fixture.settings = parse_settings(text)?;
    }
    old_fixture.add_lists(arguments.against_list);
    let mut modules = loader.module_cache()?;
    let mut new = Version::load(&mut modules, fixture)?;
    let mut old = Version::load(&mut modules, old_fixture)?;

    let mut comparison = Comparison::default();
    let mut other_tenants = BTreeSet::new();
    let mut has_chosen_query = false;
    while let Some(mut query) = traffic.next_query().map_err(unreadable)? {
        if arguments.tenant.is_some() && query.tenant != arguments.tenant {
            if other_tenants.len() < MAX_TENANTS {
                other_tenants.insert(query.tenant.filter(|name| is_config_name(name)));
            }
            continue;
        }
        has_chosen_query = true;
        let replies = Replies {
            to_query: query.reply.take(),
            ..Replies::default()
        };
        let before = old.harness(&mut modules, &query)?;
        let before = decide(before, &query, &replies);
        let after = decide(new.harness(&mut modules, &query)?, &query, &replies);
        match (before, after) {
            (Ok(before), Ok(after)) => comparison.add(query, before, after, arguments.examples),
            (Err(why), _) | (_, Err(why)) => traffic.skip(why),
        }
    }

    if let Some(wanted) = &arguments.tenant
        && !has_chosen_query
        && !other_tenants.is_empty()
    {
        let known = Vec::from_iter(other_tenants.iter().flatten().map(String::as_str));
        let fix = if known.is_empty() {
            "leave --tenant out, as its queries name no tenant".into()
        } else {
            suggest(wanted, known)
        };
        return Err(Failure::bad_input(
            format!("{file} has no queries of tenant {wanted:?}"),
            fix,
        ));
    }
    let skipped = traffic.skipped;
    let first_skipped = skipped.first.as_deref().map(printable);
    if comparison.queries == 0 {
        let why = first_skipped
            .map(|why| format!(" ({why})"))
            .unwrap_or_default();
        let whose = arguments.tenant.map(|name| format!(" of tenant {name:?}"));
        return Err(Failure::bad_input(
            format!("{file} has no queries{}{why}", whose.unwrap_or_default()),
            "give it dnstap, or the UTF-8 lines of `namegate tail --json` or of the query log",
        ));
    }
    if let Some(why) = first_skipped {
        let count = counted(skipped.count, "entry");
        output::print_warnings(&[format!("skipped {count} of {file}, first {why}")]);
    }
    (comparison.changes).sort_by_key(|change| std::cmp::Reverse(change.queries));
    let result = json!({
        "queries": comparison.queries,
        "different": comparison.different,
        "skipped": skipped.count,
        "changes": comparison.changes,
    });
    output.show(&result, || comparison.lines());
    if arguments.exit_code && comparison.different > 0 {
        return Ok(Exit::Failed);
    }
    Ok(Exit::Done)
}

impl Version {
    fn load(modules: &mut ModuleCache, fixture: Fixture) -> Result<Self, Failure> {
        let harness = Harness::new(modules, &fixture)?;
        output::print_warnings(harness.warnings());
        Ok(Self {
            tenants: [(fixture.tenant.clone(), harness)].into(),
            fixture,
        })
    }

    /// Other servers put other things in dnstap's `extra`, so a name that no tenant could have
    /// stands for the fixture's.
    fn harness(
        &mut self,
        modules: &mut ModuleCache,
        query: &Recorded,
    ) -> Result<&mut Harness, Failure> {
        let recorded = query.tenant.as_ref().filter(|name| is_config_name(name));
        let tenant = recorded.unwrap_or(&self.fixture.tenant);
        if !self.tenants.contains_key(tenant) {
            if self.tenants.len() > MAX_TENANTS {
                return Err(Failure::bad_input(
                    format!("the traffic has over {MAX_TENANTS} tenants"),
                    "choose one with --tenant, or split the file",
                ));
            }
            let fixture = Fixture {
                tenant: tenant.clone(),
                ..self.fixture.clone()
            };
            let harness = Harness::new(modules, &fixture)?;
            self.tenants.insert(fixture.tenant, harness);
        }
        Ok(self.tenants.get_mut(tenant).expect("it was loaded"))
    }
}

/// A reply that is kept, with nothing set on it, counts the same as one that no hook was shown.
fn decide(
    harness: &mut Harness,
    query: &Recorded,
    replies: &Replies,
) -> Result<Vec<Decision>, String> {
    let mut question = harness.question(
        query.name.clone(),
        query.qtype,
        query.client,
        query.transport,
    );
    question.message.clone_from(&query.message);
    harness.set_time(query.time);
    let steps = harness.trace(&question, replies)?.explanation.policies;
    let steps = steps
        .into_iter()
        .filter(|step| step.verdict != "keep" || !step.annotations.is_empty());
    Ok(steps.map(Decision::from).collect())
}

impl From<Step> for Decision {
    fn from(mut step: Step) -> Self {
        let show = |record: &Record| match record.section {
            Section::Answer => record.to_string(),
            section => format!("{}: {record}", section_name(section)),
        };
        step.annotations.sort();
        Self {
            hook: step.hook,
            verdict: step.verdict,
            detail: step.detail,
            why: step.why,
            annotations: step.annotations,
            records: step.given_records.iter().map(show).collect(),
            given_records: step.given_records,
        }
    }
}

impl PartialEq for Decision {
    fn eq(&self, other: &Self) -> bool {
        self.hook == other.hook
            && self.verdict == other.verdict
            && self.detail == other.detail
            && self.annotations == other.annotations
            && self.given_records == other.given_records
    }
}

impl Comparison {
    fn add(&mut self, query: Recorded, old: Vec<Decision>, new: Vec<Decision>, examples: usize) {
        self.queries += 1;
        if old == new {
            return;
        }
        self.different += 1;
        let old_verdicts = verdicts(&old);
        let new_verdicts = verdicts(&new);
        let is_its_kind =
            |change: &Change| change.old == old_verdicts && change.new == new_verdicts;
        let place = self.changes.iter().position(is_its_kind);
        let place = place.unwrap_or(self.changes.len());
        if place == MAX_CHANGES {
            return;
        }
        if place == self.changes.len() {
            self.changes.push(Change {
                old: old_verdicts,
                new: new_verdicts,
                queries: 0,
                examples: Vec::new(),
            });
        }
        let change = &mut self.changes[place];
        change.queries += 1;
        let qtype = type_text(query.qtype);
        let is_same = |known: &Example| known.name == query.name && known.qtype == qtype;
        if change.examples.len() < examples && !change.examples.iter().any(is_same) {
            change.examples.push(Example {
                tenant: query.tenant,
                client: query.client,
                name: query.name,
                qtype,
                old,
                new,
            });
        }
    }

    fn lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for change in &self.changes {
            let count = counted(change.queries, "query");
            lines.push(format!("{} -> {}: {count}", change.old, change.new));
            for example in &change.examples {
                lines.extend(example.lines().iter().map(|line| printable(line)));
            }
        }
        let total = counted(self.queries, "query");
        lines.push(format!("{} of {total} decided differently", self.different));
        lines
    }
}

impl Example {
    fn lines(&self) -> Vec<String> {
        let mut title = format!("  {} {}", self.name, self.qtype);
        if let Some(client) = self.client {
            title += &format!(" from {client}");
        }
        if let Some(tenant) = &self.tenant {
            title += &format!(", tenant {tenant}");
        }
        let mut lines = vec![title];
        for (version, decisions) in [("old", &self.old), ("new", &self.new)] {
            for decision in decisions {
                let reasons = decision.detail.iter().chain(&decision.why);
                let details = reasons
                    .chain(&decision.annotations)
                    .chain(&decision.records);
                lines.extend(details.map(|detail| format!("    {version}: {detail}")));
            }
        }
        lines
    }
}

/// Without the questions of `ask`, which would make each name a kind of its own.
fn verdicts(decisions: &[Decision]) -> String {
    let mut verdicts = Vec::new();
    for Decision { verdict, .. } in decisions {
        verdicts.push(if verdict.starts_with("ask ") {
            "ask"
        } else {
            verdict
        });
    }
    verdicts.join(", then ")
}

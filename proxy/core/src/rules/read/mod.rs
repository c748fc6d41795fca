//! Reads a rule set. A readable one is parsed as far as possible even when it has mistakes, since
//! what it withdraws still counts.
//!
//! Each table's keys are declared with its type. Here are the keys that need more than their type
//! to be read, and the checks that span several keys.

mod files;
mod names;
mod patch;
mod policy;
mod pool;
mod route_key;
mod routes;
mod tenant;

use std::collections::{BTreeMap, BTreeSet};

pub use files::{FileError, Files, NoFiles};
pub(super) use names::labels;
pub use patch::{Names, Patch};
pub(super) use policy::{lists, module, policy_clients, settings, tenant_policies};
pub(super) use pool::backends;
pub(super) use routes::routes;
pub(super) use tenant::{addresses, allow, allowed_clients, clients, granted_pools, id};

use super::{ConfigName, RuleSet, ZoneOperation};
use crate::diagnostic::Diagnostic;
use crate::document::{Document, Fields, Node, Reader, Value};
use crate::name::Name;
use crate::net::Prefix;

pub const MAX_RULES_BYTES: usize = 64 << 20;
/// The largest whole number that every JSON reader holds exactly.
pub const MAX_VERSION: u64 = (1 << 53) - 1;
const OVERLAP_FIX: &str = "give each tenant addresses of its own";
const TOP_KEYS: [&str; 6] = ["version", "pools", "policies", "tenants", "end", "$schema"];

/// A rule set as far as it could be understood. It may be served only if `diagnostics` is empty.
#[derive(Clone, Debug, Default)]
pub struct ParsedRules {
    pub file: String,
    pub version: Option<u64>,
    pub rules: RuleSet,
    pub unparsed: Unparsed,
    pub diagnostics: Vec<Diagnostic>,
    /// What was accepted but cannot have been meant, each as one line with its place and a fix.
    pub warnings: Vec<String>,
}

/// The parts of a rule set that were not understood. They count as unchanged, so a misspelling
/// withdraws nothing.
#[derive(Clone, Debug, Default)]
pub struct Unparsed {
    /// Tenants that may have been meant, though the parsed rules lack them.
    pub absent: BTreeSet<ConfigName>,
    pub tenants: BTreeMap<ConfigName, UnparsedFields>,
}

/// The keys of one tenant that grant access and were not understood.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct UnparsedFields {
    pub id: bool,
    pub addresses: bool,
    pub clients: bool,
    /// The keys of `allow`.
    pub allow: BTreeSet<ZoneOperation>,
    pub pools: bool,
    /// Any zone that the parsed tenant lacks may have been meant.
    pub routes: bool,
    /// Zones whose route was not understood.
    pub zones: BTreeSet<Name>,
}

impl ParsedRules {
    /// Fails only if the text is unreadable: it does not parse, or lacks `tenants` or `[end]`.
    pub fn read(file: &str, text: &str, files: &mut dyn Files) -> Result<Self, Vec<Diagnostic>> {
        Self::from_document(parse(file, text)?, files)
    }

    /// For a set that was accepted once, and so is read however many values it has.
    pub fn read_retained(file: &str, json: &str) -> Result<Self, Vec<Diagnostic>> {
        let document = Document::parse_within(file, json, usize::MAX);
        Self::from_document(document.map_err(|error| vec![error])?, &mut NoFiles)
    }

    fn from_document(
        document: Document<'_>,
        files: &mut dyn Files,
    ) -> Result<Self, Vec<Diagnostic>> {
        let file = document.file;
        if document.root.get("listen").is_some() && document.root.get("tenants").is_none() {
            let cause = "these are settings, not a rule set";
            let fix = "name the rule file here, and the settings with --config";
            return Err(vec![Diagnostic::new(file, 0, cause, fix)]);
        }
        let mut reader = Reader::with_context(&document, RulesContext::new(files));
        let Some(top) = reader.table(&document.root, "the rule set", &TOP_KEYS) else {
            return Err(reader.finish());
        };
        let ending = check_end(&mut reader, &top);
        let tenants = reader.required(&top, "tenants", "{}, or a [tenants.NAME] table");
        let tenants = tenants.and_then(|node| reader.entries(node));

        let mut parsed = Self::default();
        if let Some(node) = top.get("version") {
            parsed.version = reader.integer(node, 0..=MAX_VERSION);
        }
        parsed.rules.pools = pool::pools(&mut reader, top.key("pools"));
        parsed.rules.policies = policy::platform_policies(&mut reader, top.key("policies"));
        for node in tenants.unwrap_or_default() {
            tenant::add_tenant(&mut reader, &mut parsed, &node.key, node);
        }
        parsed.unparsed.absent.extend(misplaced_tenants(top.node));
        check_health_tenants(&mut reader, &parsed.rules);
        let line_of = |tenant: &str| parsed.rules.tenants[tenant].line.0;
        for (line, cause) in overlaps(&parsed.rules, |_| true, line_of) {
            reader.problem_at(line, cause, OVERLAP_FIX);
        }
        let parsed = parsed.finish(reader);
        match (ending, tenants) {
            (Ending::Complete, Some(_)) => Ok(parsed),
            _ => Err(parsed.diagnostics),
        }
    }

    fn finish(mut self, mut reader: RulesReader<'_, '_>) -> Self {
        self.file = reader.document.file.into();
        for warning in reader.take_warnings() {
            let Diagnostic {
                file,
                line,
                cause,
                fix,
                ..
            } = warning;
            self.warnings
                .push(format!("{file}:{line}: {cause}; fix: {fix}"));
        }
        self.diagnostics = reader.finish();
        self
    }
}

pub(super) type RulesReader<'d, 'f> = Reader<'d, RulesContext<'f>>;

/// What reading one part of a rule set needs to know of the rest.
pub(crate) struct RulesContext<'f> {
    files: &'f mut dyn Files,
    /// Every pool that is defined, even with mistakes.
    pools: BTreeSet<ConfigName>,
    /// Of the pool that is being read.
    default_port: u16,
    /// Of the tenant that is being read.
    unparsed: UnparsedFields,
}

impl<'f> RulesContext<'f> {
    fn new(files: &'f mut dyn Files) -> Self {
        Self {
            files,
            pools: BTreeSet::new(),
            default_port: 0,
            unparsed: UnparsedFields::default(),
        }
    }
}

enum Ending {
    Complete,
    MaybeCutShort,
}

fn parse<'a>(file: &'a str, text: &'a str) -> Result<Document<'a>, Vec<Diagnostic>> {
    if text.len() > MAX_RULES_BYTES {
        let cause = "the rule set is over 64 MiB";
        let fix = "move long lists into list files";
        return Err(vec![Diagnostic::new(file, 0, cause, fix)]);
    }
    Document::parse(file, text).map_err(|diagnostic| vec![diagnostic])
}

/// TOML that was cut at a line is still TOML, so only its last table shows that all of it is here.
fn check_end<'d>(reader: &mut RulesReader<'d, '_>, top: &Fields<'d>) -> Ending {
    if !reader.document.is_toml {
        return Ending::Complete;
    }
    let Some(end) = top.get("end") else {
        let cause = "there is no [end], so the file may have been cut short";
        let fix = "if the file is complete, add [end] as its last line";
        reader.problem_at(reader.document.last_line(), cause, fix);
        return Ending::MaybeCutShort;
    };
    if !end.entries().is_empty() || end.at != top.node.last_offset() {
        let cause = "[end] is not the last thing in the file";
        reader.problem(end, cause, "move it to the last line");
        return Ending::MaybeCutShort;
    }
    Ending::Complete
}

/// `[tenant.acme]` and `[acme]` are misspellings of `[tenants.acme]`, not its removal.
fn misplaced_tenants(root: &Node<'_>) -> Vec<ConfigName> {
    let mut names = Vec::new();
    for stray in root.entries() {
        if ["pools", "tenants", "end"].contains(&&*stray.key) {
            continue;
        }
        for node in stray.entries().iter().chain([stray]) {
            if matches!(node.value, Value::Table(_)) {
                names.push(ConfigName::from(&*node.key));
            }
        }
    }
    names
}

/// The line and the cause of each overlap among the addresses that are suspect.
fn overlaps(
    rules: &RuleSet,
    is_suspect: impl Fn(&Prefix) -> bool,
    line_of: impl Fn(&str) -> u32,
) -> impl Iterator<Item = (u32, String)> {
    let mut owned: Vec<(Prefix, &ConfigName)> = Vec::new();
    for (name, tenant) in &rules.tenants {
        let suspects = tenant.addresses.iter().filter(|prefix| is_suspect(prefix));
        owned.extend(suspects.map(|prefix| (*prefix, name)));
    }
    // A prefix sorts just before all that it covers.
    owned.sort_unstable();
    let mut outer: Option<(Prefix, &ConfigName)> = None;
    owned.into_iter().filter_map(move |inner| {
        let Some(outer) = outer.filter(|outer| outer.0.covers(&inner.0)) else {
            outer = Some(inner);
            return None;
        };
        let mut pair = [outer, inner];
        pair.sort_by_key(|(_, tenant)| line_of(tenant));
        let [(first, owner), (second, name)] = pair;
        let cause =
            format!("address {second} of tenant {name:?} overlaps {first} of tenant {owner:?}");
        Some((line_of(name), cause))
    })
}

fn check_health_tenants(reader: &mut RulesReader<'_, '_>, rules: &RuleSet) {
    for (name, pool) in &rules.pools {
        if let Some(tenant) = &pool.health.tenant
            && !rules.tenants.contains_key(tenant)
        {
            let fix = reader.suggest(tenant, rules.tenants.keys().map(|name| &**name));
            reader.problem_at(pool.line.0, unknown_health_tenant(name, tenant), fix);
        }
    }
}

fn unknown_health_tenant(pool: &str, tenant: &str) -> String {
    format!("pool {pool:?} is verified as tenant {tenant:?}, which is not defined")
}

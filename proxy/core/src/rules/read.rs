//! Reads a rule set. A readable one yields a draft even when it has mistakes, since what it withdraws still counts.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use hashbrown::HashSet;

use super::model::{ConfigName, Labels, RuleSet};
use crate::diagnostic::{Diagnostic, ParseError};
use crate::digest::Digest;
use crate::document::{Document, Fields, Node, Reader, Value};
use crate::name::Name;
use crate::net::Prefix;

pub const MAX_RULES_BYTES: usize = 64 << 20;
/// The largest whole number that every JSON reader holds exactly.
const MAX_VERSION: u64 = (1 << 53) - 1;

/// Finds the modules, lists and certificates that a rule set names by path.
pub trait Files {
    fn digest(&mut self, path: &str) -> Result<Digest, FileError>;
}

#[derive(Clone, Debug)]
pub enum FileError {
    /// The file cannot be read now, but may be found at another try.
    Transient(ParseError),
    Lasting(ParseError),
}

/// For rule sets that may name files only by digest.
pub struct NoFiles;

impl Files for NoFiles {
    fn digest(&mut self, _: &str) -> Result<Digest, FileError> {
        let fix = "upload the file with PUT /v1/modules/SHA256 and write \"sha256:HEX\", or use `namegate apply`";
        let cause = "is a path, and the proxy opens no path that is sent to it";
        Err(FileError::Lasting(ParseError::new(cause, fix)))
    }
}

/// A rule set as far as it could be understood. It may be served only if `problems` is empty.
#[derive(Clone, Debug, Default)]
pub struct ParsedRules {
    pub file: String,
    pub version: Option<u64>,
    pub rules: RuleSet,
    pub unparsed: Unparsed,
    pub diagnostics: Vec<Diagnostic>,
}

/// The parts of a draft that were not understood. They count as unchanged, so a misspelling withdraws nothing.
#[derive(Clone, Debug, Default)]
pub struct Unparsed {
    /// Tenants that may have been meant, though the draft lacks them.
    pub absent: BTreeSet<ConfigName>,
    pub tenants: BTreeMap<ConfigName, UnparsedFields>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct UnparsedFields {
    pub id: bool,
    pub addresses: bool,
    pub clients: bool,
    pub pools: bool,
    /// Any zone that the draft lacks may have been meant.
    pub routes: bool,
    pub zones: BTreeSet<Name>,
}

impl ParsedRules {
    /// Fails only if the text is unreadable: it does not parse, or lacks `tenants` or `[end]`.
    pub fn read(file: &str, text: &str, files: &mut dyn Files) -> Result<Self, Vec<Diagnostic>> {
        let document = parse(file, text)?;
        if document.root.get("listen").is_some() && document.root.get("tenants").is_none() {
            let fix = "name the rule file here, and the settings with --config";
            return Err(vec![Diagnostic::new(
                file,
                0,
                "these are settings, not a rule set",
                fix,
            )]);
        }
        let mut reader = RulesReader::new(&document, files);
        let Some(top) = reader.table(
            &document.root,
            "the rule set",
            &["version", "pools", "policies", "tenants", "end", "$schema"],
        ) else {
            return Err(reader.reader.finish());
        };
        let is_whole = reader.check_end(&top);
        let tenants = reader.required(&top, "tenants", "{}, or a [tenants.NAME] table");
        let tenants = tenants.and_then(|node| reader.entries(node));

        let mut draft = ParsedRules {
            version: top
                .get("version")
                .and_then(|n| reader.integer(n, 0..=MAX_VERSION)),
            ..ParsedRules::default()
        };
        let pools = top
            .get("pools")
            .and_then(|node| reader.entries(node))
            .unwrap_or_default();
        reader.pools = pools
            .iter()
            .map(|node| ConfigName::from(&*node.key))
            .collect();
        for node in pools {
            draft
                .rules
                .pools
                .extend(reader.key(node).zip(reader.pool(node).map(Arc::new)));
        }
        draft.rules.policies = top
            .get("policies")
            .map(|node| reader.policies(node, true))
            .unwrap_or_default();
        for node in tenants.unwrap_or_default() {
            reader.add_tenant(&mut draft, &node.key, node);
        }
        // [tenant.acme] and [acme] are misspellings of [tenants.acme], not its removal.
        for stray in top
            .node
            .entries()
            .iter()
            .filter(|node| !["pools", "tenants", "end"].contains(&&*node.key))
        {
            let named = stray
                .entries()
                .iter()
                .chain([stray])
                .filter(|node| matches!(node.value, Value::Table(_)));
            draft
                .unparsed
                .absent
                .extend(named.map(|node| ConfigName::from(&*node.key)));
        }
        reader.check_health_tenants(&draft.rules);
        let draft = reader.finish(draft);
        if is_whole && tenants.is_some() {
            Ok(draft)
        } else {
            Err(draft.diagnostics)
        }
    }

    /// `base`, with one tenant replaced by `text`, or removed if there is none.
    pub fn with_tenant(
        base: &RuleSet,
        name: &str,
        text: Option<&str>,
    ) -> Result<Self, Vec<Diagnostic>> {
        let file = format!("tenant {name}");
        let document = parse(&file, text.unwrap_or_default())?;
        let mut files = NoFiles;
        let mut reader = RulesReader::new(&document, &mut files);
        reader.pools = base.pools.keys().cloned().collect();
        let mut draft = ParsedRules {
            rules: base.clone(),
            ..ParsedRules::default()
        };
        draft.rules.tenants.remove(name);
        if text.is_some() {
            reader.add_tenant(&mut draft, name, &document.root);
        }
        // What is retained must read back without a mistake, so a pool forgets a health tenant that has left.
        for pool in draft
            .rules
            .pools
            .values_mut()
            .filter(|pool| text.is_none() && pool.health.tenant.as_deref() == Some(name))
        {
            let health = &mut Arc::make_mut(pool).health;
            (health.tenant, health.name) = (None, None);
        }
        // Without its addresses, a body may be anything, an empty or cut-off one included.
        let is_readable = text.is_none() || document.root.get("addresses").is_some();
        let draft = reader.finish(draft);
        if is_readable {
            Ok(draft)
        } else {
            Err(draft.diagnostics)
        }
    }
}

fn parse<'a>(file: &'a str, text: &'a str) -> Result<Document<'a>, Vec<Diagnostic>> {
    if text.len() > MAX_RULES_BYTES {
        return Err(vec![Diagnostic::new(
            file,
            0,
            "the rule set is over 64 MiB",
            "move long lists into list files",
        )]);
    }
    Document::parse(file, text).map_err(|problem| vec![problem])
}

pub(super) struct RulesReader<'d, 'f> {
    reader: Reader<'d>,
    files: &'f mut dyn Files,
    /// Every pool that is defined, even with mistakes.
    pub pools: HashSet<ConfigName>,
}

impl<'d> Deref for RulesReader<'d, '_> {
    type Target = Reader<'d>;

    fn deref(&self) -> &Reader<'d> {
        &self.reader
    }
}

impl DerefMut for RulesReader<'_, '_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.reader
    }
}

impl<'d, 'f> RulesReader<'d, 'f> {
    fn new(document: &'d Document<'d>, files: &'f mut dyn Files) -> Self {
        Self {
            reader: Reader::new(document),
            files,
            pools: HashSet::new(),
        }
    }

    fn finish(mut self, draft: ParsedRules) -> ParsedRules {
        self.check_overlaps(&draft.rules);

        ParsedRules {
            file: self.document.file.into(),
            diagnostics: self.reader.finish(),
            ..draft
        }
    }

    /// TOML that was cut at a line is still TOML, so only its last table shows that all of it is here.
    fn check_end(&mut self, top: &Fields<'d>) -> bool {
        match top.get("end") {
            _ if !self.document.is_toml => true,
            Some(end) if end.entries().is_empty() && end.at == top.node.last_offset() => true,
            Some(end) => {
                self.problem(
                    end,
                    "[end] is not the last thing in the file",
                    "move it to the last line",
                );
                false
            }
            None => {
                let fix = "if the file is complete, add [end] as its last line";
                let line = self.document.last_line();
                self.problem_at(
                    line,
                    "there is no [end], so the file may have been cut short",
                    fix,
                );
                false
            }
        }
    }

    fn check_overlaps(&mut self, rules: &RuleSet) {
        let owned = rules
            .tenants
            .iter()
            .flat_map(|(name, tenant)| tenant.addresses.iter().map(move |at| (at, name)));
        let mut owned: Vec<(&Prefix, &ConfigName)> = owned.collect();
        owned.sort_unstable();
        owned.dedup_by(|inner, outer| {
            let overlaps = outer.0.covers(inner.0);
            if overlaps {
                let (a, b) = (&*outer, &*inner);
                let ((first, owner), (second, name)) =
                    if self.address_line(rules, a.1) <= self.address_line(rules, b.1) {
                        (a, b)
                    } else {
                        (b, a)
                    };
                let cause = format!(
                    "address {second} of tenant {name:?} overlaps {first} of tenant {owner:?}"
                );
                let line = self.address_line(rules, name);
                self.problem_at(line, cause, "give each tenant addresses of its own");
            }
            overlaps
        });
    }

    /// Tenants that come from the active set, not from this text, have no line in it.
    fn address_line(&self, rules: &RuleSet, tenant: &str) -> u32 {
        let is_here = self.document.root.get("tenants").is_some()
            || self.document.file.ends_with(&format!(" {tenant}"));
        if is_here {
            rules.tenants[tenant].line.0
        } else {
            0
        }
    }

    fn check_health_tenants(&mut self, rules: &RuleSet) {
        for (name, pool) in &rules.pools {
            if let Some(tenant) = pool
                .health
                .tenant
                .as_ref()
                .filter(|tenant| !rules.tenants.contains_key(*tenant))
            {
                let fix = self.suggest(tenant, rules.tenants.keys().map(|name| &**name));
                let cause =
                    format!("pool {name:?} is verified as tenant {tenant:?}, which is not defined");
                self.problem_at(pool.line.0, cause, fix);
            }
        }
    }

    /// A node's key, as the name of a tenant, pool or list.
    pub fn key(&mut self, node: &Node<'_>) -> Option<ConfigName> {
        self.check(node, &node.key, parse_label(&node.key))
    }

    pub fn label(&mut self, node: &'d Node<'d>) -> Option<ConfigName> {
        let text = self.text(node)?;
        self.check(node, text, parse_label(text))
    }

    pub fn labels(&mut self, node: &'d Node<'d>) -> Labels {
        let entries = self.entries(node).unwrap_or_default();
        let mut labels: Labels = entries
            .iter()
            .filter_map(|entry| Some(((&*entry.key).into(), self.text(entry)?.into())))
            .collect();
        labels.sort_unstable();
        labels.shrink_to_fit();
        labels
    }

    pub fn pool_name(&mut self, node: &'d Node<'d>) -> Option<ConfigName> {
        let name = self.text(node)?;
        let found = self.pools.get(name).cloned();
        if found.is_none() {
            let mut known: Vec<&str> = self.pools.iter().map(|pool| &**pool).collect();
            known.sort_unstable();
            let fix = match self.suggest(name, known) {
                _ if ["refuse", "nxdomain", "servfail"].contains(&name) => {
                    format!("write {{ action = {name:?} }}")
                }
                nearest if self.pools.is_empty() || nearest.is_empty() => {
                    format!("add a [pools.{name}] table")
                }
                nearest => format!("{nearest} (or add a [pools.{name}] table)"),
            };
            self.problem(node, format!("pool {name:?} is not defined"), fix);
        }
        found
    }

    /// A file, named by path or by digest.
    pub fn file(&mut self, node: &'d Node<'d>) -> Option<Digest> {
        let text = self.text(node)?;
        if text.starts_with("sha256:") {
            return self.parsed(node);
        }
        match self.files.digest(text) {
            Ok(digest) => Some(digest),
            Err(FileError::Lasting(error)) => self.check(node, text, Err(error)),
            Err(FileError::Transient(error)) => {
                let cause = format!("{text:?} {}", error.cause);
                let diagnostic =
                    Diagnostic::new(self.document.file, self.line(node), cause, error.fix);
                self.report(diagnostic.transient());
                None
            }
        }
    }
}

pub(super) fn parse_label(text: &str) -> Result<ConfigName, ParseError> {
    let is_valid = (1..=128).contains(&text.len())
        && text
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_.:@".contains(&byte))
        && text.bytes().any(|byte| byte != b'.');
    let fix = "use 1 to 128 ASCII letters, digits and the marks - _ . : @";
    if is_valid {
        Ok(text.into())
    } else {
        Err(ParseError::new("cannot be a name", fix))
    }
}

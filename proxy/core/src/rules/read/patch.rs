//! Reads a change to some tenants and pools, and lays it over a rule set.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{
    NoFiles, ParsedRules, RulesContext, RulesReader, overlaps, parse, pool, tenant,
    unknown_health_tenant,
};
use crate::diagnostic::Diagnostic;
use crate::document::{Node, Reader, Value};
use crate::net::{self, Prefix};
use crate::rules::{ConfigName, Pool, RuleSet, Tenant};

/// For each of the checks that need the whole set.
const MAX_MISTAKES: usize = 200;

/// Entries that replace those of their names. `None` removes one.
type Entries<T> = BTreeMap<ConfigName, Option<Arc<T>>>;

/// A change to some tenants and pools. Each is replaced whole, or removed.
#[derive(Clone, Debug, Default)]
pub struct Patch {
    tenants: Entries<Tenant>,
    pools: Entries<Pool>,
    /// What the reader said. Its `rules` are empty.
    notes: ParsedRules,
}

/// The tenants and pools that a change is about.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Names {
    pub tenants: BTreeSet<ConfigName>,
    pub pools: BTreeSet<ConfigName>,
}

impl Names {
    pub fn add(&mut self, other: &Self) {
        self.tenants.extend(other.tenants.iter().cloned());
        self.pools.extend(other.pools.iter().cloned());
    }
}

impl Patch {
    /// Replaces one tenant of `base` by `text`, or removes it if there is none.
    pub fn of_tenant(
        base: &RuleSet,
        name: &str,
        text: Option<&str>,
    ) -> Result<Self, Vec<Diagnostic>> {
        let file = format!("tenant {name}");
        // The parser goes by a file's extension, and the end of a tenant's name is none.
        let mut document = parse("tenant", text.unwrap_or_default()).map_err(|errors| {
            let rename = |it: Diagnostic| Diagnostic::new(&file, it.line, it.cause, it.fix);
            errors.into_iter().map(rename).collect::<Vec<_>>()
        })?;
        document.file = &file;
        let mut files = NoFiles;
        let mut reader = Reader::with_context(&document, RulesContext::new(&mut files));
        reader.context.pools = base.pools.keys().cloned().collect();
        let mut patch = Self::default();
        let node = text.map(|_| &document.root);
        patch.read_tenant(&mut reader, name, node);
        patch.notes = patch.notes.finish(reader);
        if node.is_some_and(is_no_tenant) {
            return Err(patch.notes.diagnostics);
        }
        Ok(patch)
    }

    /// Reads `{"tenants": {NAME: object or null}, "pools": {NAME: object or null}}`.
    pub fn read(base: &RuleSet, file: &str, text: &str) -> Result<Self, Vec<Diagnostic>> {
        if !text.trim_start().starts_with('{') {
            let fix = r#"send {"tenants": {NAME: object or null}, "pools": {...}}"#;
            return Err(vec![Diagnostic::new(
                file,
                0,
                "this is no JSON object",
                fix,
            )]);
        }
        let document = parse(file, text)?;
        let mut files = NoFiles;
        let mut reader = Reader::with_context(&document, RulesContext::new(&mut files));
        reader.context.pools = base.pools.keys().cloned().collect();
        let Some(top) = reader.table(&document.root, "a patch", &["tenants", "pools"]) else {
            return Err(reader.finish());
        };
        let mut patch = Self::default();
        for node in reader.entries_of(top.key("pools")) {
            if matches!(node.value, Value::Null) {
                reader.context.pools.remove(&*node.key);
                patch.pools.insert((&*node.key).into(), None);
            } else if let Some((name, pool)) = pool::named_pool(&mut reader, node) {
                patch.pools.insert(name, Some(pool));
            }
        }
        for node in reader.entries_of(top.key("tenants")) {
            let table = (!matches!(node.value, Value::Null)).then_some(node);
            patch.read_tenant(&mut reader, &node.key, table);
        }
        patch.notes = patch.notes.finish(reader);
        Ok(patch)
    }

    /// A tenant that is not understood is left out, and so stays as it is.
    fn read_tenant<'d>(
        &mut self,
        reader: &mut RulesReader<'d, '_>,
        name: &str,
        node: Option<&'d Node<'d>>,
    ) {
        let Some(node) = node else {
            self.tenants.insert(name.into(), None);
            return;
        };
        tenant::add_tenant(reader, &mut self.notes, name, node);
        if let Some((name, tenant)) = self.notes.rules.tenants.pop_first()
            && !is_no_tenant(node)
        {
            self.tenants.insert(name, Some(tenant));
        }
    }

    /// The patch that makes `names` as they are in `rules`.
    pub fn copied_from(rules: &RuleSet, names: &Names) -> Self {
        fn copy<T>(
            from: &BTreeMap<ConfigName, Arc<T>>,
            names: &BTreeSet<ConfigName>,
        ) -> Entries<T> {
            let entry = |name: &ConfigName| (name.clone(), from.get(name).cloned());
            names.iter().map(entry).collect()
        }
        Self {
            tenants: copy(&rules.tenants, &names.tenants),
            pools: copy(&rules.pools, &names.pools),
            notes: ParsedRules::default(),
        }
    }

    pub fn names(&self) -> Names {
        Names {
            tenants: self.tenants.keys().cloned().collect(),
            pools: self.pools.keys().cloned().collect(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.tenants.is_empty() && self.pools.is_empty()
    }

    pub fn has_mistakes(&self) -> bool {
        !self.notes.diagnostics.is_empty()
    }

    pub fn warnings(&self) -> &[String] {
        &self.notes.warnings
    }

    /// Only the tenants and pools that it adds or replaces.
    pub fn written(&self) -> RuleSet {
        let mut rules = RuleSet::default();
        replace(&mut rules.tenants, &self.tenants);
        replace(&mut rules.pools, &self.pools);
        rules
    }

    /// Takes in the entries of `later`, and nothing that its reader said.
    pub fn merge(&mut self, later: &Self) {
        self.tenants.extend(later.tenants.clone());
        self.pools.extend(later.pools.clone());
    }

    pub fn leave_out(&mut self, names: &Names) {
        self.tenants.retain(|name, _| !names.tenants.contains(name));
        self.pools.retain(|name, _| !names.pools.contains(name));
    }

    /// `base`, which has no mistake, with this patch laid over it.
    pub fn applied_to(&self, base: &RuleSet) -> ParsedRules {
        let mut parsed = ParsedRules {
            rules: base.clone(),
            ..self.notes.clone()
        };
        self.lay_over(&mut parsed);
        parsed
    }

    /// Changes `parsed`, and adds to its diagnostics whatever no longer fits together.
    pub fn lay_over(&self, parsed: &mut ParsedRules) {
        let rules = &mut parsed.rules;
        let claimed = self.new_addresses(rules);
        replace(&mut rules.tenants, &self.tenants);
        replace(&mut rules.pools, &self.pools);

        let mut report = |line, cause: String, fix: &str| {
            let diagnostic = Diagnostic::new(&parsed.file, line, cause, fix);
            parsed.diagnostics.push(diagnostic);
        };
        // The other tenants have no line in the patch.
        let line_of = |name: &str| match self.tenants.get(name) {
            Some(Some(tenant)) => tenant.line.0,
            _ => 0,
        };
        if !claimed.is_empty() {
            let is_claimed =
                |prefix: &Prefix| !net::aggregate_overlapping(&claimed, prefix).is_empty();
            for (line, cause) in overlaps(rules, is_claimed, line_of).take(MAX_MISTAKES) {
                report(line, cause, super::OVERLAP_FIX);
            }
        }
        for (name, pool) in &mut rules.pools {
            let Some(tenant) = &pool.health.tenant else {
                continue;
            };
            if rules.tenants.contains_key(tenant) {
                continue;
            }
            if self.pools.contains_key(name) {
                let cause = unknown_health_tenant(name, tenant);
                report(pool.line.0, cause, "name a tenant that is there");
            } else {
                // What is retained must read back without a mistake, so a pool forgets a tenant
                // that has left.
                let health = &mut Arc::make_mut(pool).health;
                health.tenant = None;
                health.name = None;
            }
        }
        if self.has_mistakes() {
            return;
        }
        for (tenant, pool) in self.undefined_pools(rules).take(MAX_MISTAKES) {
            let cause = format!("tenant {tenant:?} uses pool {pool:?}, which would not be defined");
            report(
                line_of(tenant),
                cause,
                "keep the pool, or change the tenant too",
            );
        }
    }

    /// The addresses of the tenants whose addresses it changes. Only these can overlap anything.
    fn new_addresses(&self, base: &RuleSet) -> Vec<Prefix> {
        let mut claimed = Vec::new();
        for (name, tenant) in &self.tenants {
            if let Some(tenant) = tenant
                && (base.tenants.get(name)).is_none_or(|old| old.addresses != tenant.addresses)
            {
                claimed.extend(&tenant.addresses);
            }
        }
        net::aggregate(&mut claimed);
        claimed
    }

    /// Each tenant that is granted a pool which `rules` lacks, with one such pool.
    fn undefined_pools<'a>(
        &'a self,
        rules: &'a RuleSet,
    ) -> impl Iterator<Item = (&'a ConfigName, &'a ConfigName)> {
        let suspects: Vec<&ConfigName> = if self.pools.values().any(Option::is_none) {
            rules.tenants.keys().collect()
        } else {
            self.tenants.keys().collect()
        };
        suspects.into_iter().filter_map(|name| {
            let mut granted = rules.tenants.get(name)?.granted_pools();
            Some((name, granted.find(|it| !rules.pools.contains_key(*it))?))
        })
    }
}

/// Without its addresses, a table may be anything, an empty or cut-off one included.
fn is_no_tenant(node: &Node<'_>) -> bool {
    node.get("addresses").is_none()
}

fn replace<T>(map: &mut BTreeMap<ConfigName, Arc<T>>, entries: &Entries<T>) {
    for (name, entry) in entries {
        match entry {
            Some(value) => map.insert(name.clone(), value.clone()),
            None => map.remove(name),
        };
    }
}

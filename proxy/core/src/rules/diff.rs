//! What one rule set takes away from another, and all that it changes.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::reverse::Scope;
use super::{
    ConfigName, ParsedRules, Policy, Route, RuleSet, Tenant, Unparsed, UnparsedFields,
    ZoneOperation, compare_names,
};
use crate::keyword::Keyword;
use crate::name::Name;
use crate::net::{Prefix, aggregate_overlapping};

/// Something that a tenant can lose.
#[derive(Clone, Debug, Deserialize, Eq, JsonSchema, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Access {
    Tenant,
    Address(Prefix),
    Clients(Prefix),
    /// The right of its policies to choose this pool.
    Pool(ConfigName),
    /// The names that this zone's route decides.
    Zone(Name),
    /// A range in `allow.update`.
    Update(Prefix),
    /// A range in `allow.transfer`.
    Transfer(Prefix),
    /// A range in `allow.notify`.
    Notify(Prefix),
}

impl Access {
    pub fn allowed(operation: ZoneOperation, clients: Prefix) -> Self {
        match operation {
            ZoneOperation::Update => Self::Update(clients),
            ZoneOperation::Transfer => Self::Transfer(clients),
            ZoneOperation::Notify => Self::Notify(clients),
        }
    }

    /// Whether `tenant` has any of it.
    pub fn is_held_by(&self, tenant: &Tenant) -> bool {
        match self {
            Self::Tenant => true,
            Self::Address(lost) => !aggregate_overlapping(&tenant.addresses, lost).is_empty(),
            Self::Clients(lost) => !aggregate_overlapping(&tenant.clients, lost).is_empty(),
            Self::Pool(pool) => tenant.is_granted(pool),
            Self::Zone(zone) => tenant.route(zone).and_then(Route::pool).is_some(),
            Self::Update(lost) => !aggregate_overlapping(&tenant.allow.update, lost).is_empty(),
            Self::Transfer(lost) => !aggregate_overlapping(&tenant.allow.transfer, lost).is_empty(),
            Self::Notify(lost) => !aggregate_overlapping(&tenant.allow.notify, lost).is_empty(),
        }
    }
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tenant => f.write_str("everything"),
            Self::Address(prefix) => write!(f, "address {prefix}"),
            Self::Clients(prefix) => write!(f, "clients {prefix}"),
            Self::Pool(pool) => write!(f, "pool {pool}"),
            Self::Zone(zone) => write!(f, "zone {zone}"),
            Self::Update(prefix) => write!(f, "updates from {prefix}"),
            Self::Transfer(prefix) => write!(f, "transfers to {prefix}"),
            Self::Notify(prefix) => write!(f, "NOTIFY from {prefix}"),
        }
    }
}

#[derive(Clone, Debug, Deserialize, Eq, JsonSchema, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Withdrawal {
    pub tenant: ConfigName,
    pub id: Option<ConfigName>,
    pub access: Access,
}

impl Withdrawal {
    /// What to tell someone whose change would undo it.
    pub fn giving_back(&self) -> String {
        let tenant = &self.tenant;
        match &self.access {
            Access::Tenant => format!("it would bring back tenant {tenant:?}"),
            access => format!("it would give tenant {tenant:?} back {access}"),
        }
    }
}

/// What a return to `kept` grants that has been withdrawn since. `withdrawn` are the tenants and
/// pools that the sets in between withdrew.
pub fn given_back<'a>(
    kept: &RuleSet,
    active: &RuleSet,
    withdrawn: impl IntoIterator<Item = &'a Withdrawal>,
) -> BTreeSet<Withdrawal> {
    let mut all = BTreeSet::from_iter(withdrawals(kept, active, &Unparsed::default()));
    // A pool that was withdrawn in one step and replaced in the next looks like a route that was
    // only re-pointed.
    for Withdrawal { tenant, access, .. } in withdrawn {
        let (Some(then), Some(now)) = (kept.tenants.get(tenant), active.tenants.get(tenant)) else {
            continue;
        };
        let granted: BTreeSet<_> = now.granted_pools().collect();
        for pool in then.granted_pools().filter(|it| !granted.contains(it)) {
            let pool = Access::Pool(pool.clone());
            if *access == Access::Tenant || *access == pool {
                all.insert(Withdrawal {
                    tenant: tenant.clone(),
                    id: then.id.clone(),
                    access: pool,
                });
            }
        }
    }
    all
}

pub fn withdrawals(old: &RuleSet, new: &RuleSet, unparsed: &Unparsed) -> Vec<Withdrawal> {
    let mut all = Vec::new();
    for (name, before, after) in differing(&old.tenants, &new.tenants) {
        let Some(before) = before else { continue };
        let lost = lost_access(name, before, after, unparsed);
        all.extend(lost.into_iter().map(|access| Withdrawal {
            tenant: name.clone(),
            id: before.id.clone(),
            access,
        }));
    }
    all
}

fn lost_access(
    name: &str,
    before: &Tenant,
    after: Option<&Tenant>,
    unparsed: &Unparsed,
) -> Vec<Access> {
    let mut unsure = unparsed.tenants.get(name).cloned().unwrap_or_default();
    let Some(after) = after else {
        return if unparsed.absent.contains(name) {
            Vec::new()
        } else {
            vec![Access::Tenant]
        };
    };
    if unparsed.absent.contains(name) {
        // Some of this tenant's tables are under a misspelt header, which most often holds its
        // routes.
        unsure.routes = true;
    }
    if before.id.is_some() && before.id != after.id && !unsure.id {
        return vec![Access::Tenant];
    }
    let mut lost = Vec::new();
    if !unsure.addresses {
        lost.extend(lost_prefixes(&before.addresses, &after.addresses).map(Access::Address));
    }
    if !unsure.clients {
        lost.extend(lost_prefixes(&before.clients, &after.clients).map(Access::Clients));
    }
    lost.extend(lost_routes(before, after, &unsure));
    for &operation in ZoneOperation::ALL {
        if !unsure.allow.contains(&operation) {
            let old = before.allow.clients(operation);
            let prefixes = lost_prefixes(old, after.allow.clients(operation));
            lost.extend(prefixes.map(|prefix| Access::allowed(operation, prefix)));
        }
    }
    lost
}

/// The parts of `old` that `new` does not cover.
fn lost_prefixes(old: &[Prefix], new: &[Prefix]) -> impl Iterator<Item = Prefix> {
    old.iter().flat_map(|prefix| prefix.minus(new))
}

fn lost_routes(before: &Tenant, after: &Tenant, unsure: &UnparsedFields) -> BTreeSet<Access> {
    let mut lost = BTreeSet::new();
    // A pool that only a re-pointed route or fallback led to is not withdrawn, so it is never put
    // in `removed`.
    let mut removed: BTreeSet<&ConfigName> = before.pools.iter().collect();
    let mut kept: BTreeSet<&ConfigName> = after.granted_pools().collect();
    let unsure_scopes: BTreeSet<Scope<'_>> = unsure.zones.iter().map(Scope::of).collect();
    for (index, (zone, route)) in before.routes.iter().enumerate() {
        let now = after.route(zone);
        if unsure_scopes.contains(&Scope::of(zone)) || (unsure.routes && now.is_none()) {
            kept.extend(route.pools());
            continue;
        }
        if before.route_index(zone) != Some(index) {
            // Another key overrides this route, so all that it gave was its pools.
            removed.extend(route.pools());
            continue;
        }
        if let Some(pool) = route.pool()
            && now.and_then(Route::pool).is_none()
        {
            lost.insert(Access::Zone(zone.clone()));
            removed.insert(pool);
        }
        if let Some(fallback) = route.fallback()
            && now.and_then(Route::fallback).is_none()
        {
            removed.insert(fallback);
        }
    }
    if !unsure.pools {
        lost.extend(
            removed
                .difference(&kept)
                .map(|pool| Access::Pool((*pool).clone())),
        );
    }
    lost
}

/// One line of a diff.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Change {
    /// `tenant acme`, `pool private` or `platform`.
    pub subject: String,
    pub description: String,
    pub withdrawal: bool,
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mark = if self.withdrawal { "WITHDRAWN" } else { "" };
        write!(f, "{mark:>9}  {}: {}", self.subject, self.description)
    }
}

/// Withdrawals first, then every other change.
pub fn changes(old: &RuleSet, parsed: &ParsedRules, withdrawals: &[Withdrawal]) -> Vec<Change> {
    let new = &parsed.rules;
    let mut all = Vec::new();
    for Withdrawal { tenant, access, .. } in withdrawals {
        let description = match (access, new.tenants.get(tenant)) {
            (Access::Tenant, None) => "removed".into(),
            (Access::Tenant, Some(after)) if after.id.is_none() => "its id is dropped".into(),
            (Access::Tenant, Some(_)) => "replaced by a tenant with another id".into(),
            _ => format!("loses {access}"),
        };
        all.push(Change {
            subject: format!("tenant {tenant}"),
            description,
            withdrawal: true,
        });
    }
    // What a set with mistakes seems to change is mostly the mistakes.
    if !parsed.diagnostics.is_empty() {
        return all;
    }
    let mut note = |subject: String, descriptions: Vec<String>| {
        let change = |description| Change {
            subject: subject.clone(),
            description,
            withdrawal: false,
        };
        all.extend(descriptions.into_iter().map(change));
    };
    for (name, before, after) in differing(&old.pools, &new.pools) {
        let descriptions = match (before, after) {
            (Some(before), Some(after)) => changed_fields(before, after, &[]),
            (None, _) => vec!["added".into()],
            (_, None) => vec!["removed".into()],
        };
        note(format!("pool {name}"), descriptions);
    }
    note(
        "platform".into(),
        changed_policies(&old.policies, &new.policies),
    );
    for (name, before, after) in differing(&old.tenants, &new.tenants) {
        let descriptions = match (before, after) {
            (Some(before), Some(after)) => changed_tenant(before, after),
            (None, _) => vec!["added".into()],
            (_, None) => continue,
        };
        note(format!("tenant {name}"), descriptions);
    }
    all
}

fn changed_tenant(before: &Tenant, after: &Tenant) -> Vec<String> {
    let mut lines = changed_fields(before, after, &["routes", "policies"]);
    for (zone, route) in &after.routes {
        match before
            .index_of_key(zone)
            .map(|index| &before.routes[index].1)
        {
            Some(old) if old == route => {}
            Some(old) => lines.push(format!("route {zone}: {old} -> {route}")),
            None => lines.push(format!("route {zone} added: {route}")),
        }
    }
    for (zone, route) in &before.routes {
        // A withdrawal has a line of its own.
        let is_withdrawn =
            route.pool().is_some() && after.route(zone).and_then(Route::pool).is_none();
        if after.index_of_key(zone).is_none() && !is_withdrawn {
            lines.push(format!("route {zone} removed: {route}"));
        }
    }
    lines.extend(changed_policies(&before.policies, &after.policies));
    lines
}

fn changed_policies(before: &[Arc<Policy>], after: &[Arc<Policy>]) -> Vec<String> {
    let by_name = |chain: &[Arc<Policy>]| {
        chain
            .iter()
            .map(|policy| (policy.name.clone(), policy.clone()))
            .collect()
    };
    let mut lines = Vec::new();
    for (name, old, new) in differing(&by_name(before), &by_name(after)) {
        match (old, new) {
            (Some(old), Some(new)) => {
                lines.extend(
                    changed_fields(old, new, &[])
                        .iter()
                        .map(|line| format!("policy {name}: {line}")),
                );
            }
            (None, _) => lines.push(format!("policy {name} added")),
            (_, None) => lines.push(format!("policy {name} removed")),
        }
    }
    if lines.is_empty() && before != after {
        lines.push("policies reordered".into());
    }
    lines
}

fn changed_fields<T: Serialize>(before: &T, after: &T, skipped: &[&str]) -> Vec<String> {
    let [before, after] =
        [before, after].map(|value| serde_json::to_value(value).unwrap_or_default());
    let keys: BTreeSet<&String> = [&before, &after]
        .into_iter()
        .filter_map(Value::as_object)
        .flat_map(|o| o.keys())
        .collect();
    let show = |value: &Value| {
        if value.is_null() {
            "default".into()
        } else {
            crate::diagnostic::printable(&value.to_string())
        }
    };
    let changed = keys
        .into_iter()
        .filter(|key| !skipped.contains(&key.as_str()) && before[*key] != after[*key]);
    changed
        .map(|key| format!("{key}: {} -> {}", show(&before[key]), show(&after[key])))
        .collect()
}

/// The entries that were added, removed or changed, in one pass over both maps.
fn differing<'a, T: PartialEq>(
    old: &'a BTreeMap<ConfigName, Arc<T>>,
    new: &'a BTreeMap<ConfigName, Arc<T>>,
) -> impl Iterator<Item = (&'a ConfigName, Option<&'a T>, Option<&'a T>)> {
    use itertools::{EitherOrBoth, Itertools};
    old.iter()
        .merge_join_by(new, |a, b| compare_names(a.0, b.0))
        .filter_map(|pair| match pair {
            EitherOrBoth::Both((_, before), (_, after))
                if Arc::ptr_eq(before, after) || before == after =>
            {
                None
            }
            EitherOrBoth::Both((name, before), (_, after)) => {
                Some((name, Some(&**before), Some(&**after)))
            }
            EitherOrBoth::Left((name, before)) => Some((name, Some(&**before), None)),
            EitherOrBoth::Right((name, after)) => Some((name, None, Some(&**after))),
        })
}

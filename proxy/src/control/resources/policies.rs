//! Compiles and configures a rule set's policies.

use hashbrown::{HashMap, HashSet};
use namegate_core::diagnostic::{ParseError, suggest};
use namegate_core::rules::{ConfigName, Policy, RuleSet, Tenant};
use namegate_core::state::Interrupted;
use namegate_sandbox::{LoadError, ModuleCache, SettingsMistake};

use super::{Load, ResourceError};

const MAX_MODULES: usize = 4096;
/// How many pools' names are searched for one like a misspelt name.
const MAX_SUGGESTED_FROM: usize = 1000;

/// The tenant that a policy belongs to. A platform policy has none.
type Owner<'a> = Option<(&'a ConfigName, &'a Tenant)>;

/// What loading says of policies. Many tenants may share a list or a module, so each thing is said
/// once, with the first policy that it is true of.
#[derive(Default)]
struct Findings {
    all: Vec<Finding>,
    places: HashMap<ParseError, usize>,
}

struct Finding {
    kind: FindingKind,
    text: ParseError,
    line: u32,
    subject: String,
    others: usize,
}

#[derive(Clone, Copy)]
enum FindingKind {
    Warning,
    Transient,
    Lasting,
}

impl Findings {
    fn add(&mut self, kind: FindingKind, text: &ParseError, policy: &Policy, owner: Owner<'_>) {
        self.add_at(policy.line.0, kind, text, policy, owner);
    }

    fn add_at(
        &mut self,
        line: u32,
        kind: FindingKind,
        text: &ParseError,
        policy: &Policy,
        owner: Owner<'_>,
    ) {
        if let Some(place) = self.places.get(text) {
            self.all[*place].others += 1;
            return;
        }
        self.places.insert(text.clone(), self.all.len());
        self.all.push(Finding {
            kind,
            text: text.clone(),
            line,
            subject: describe(policy, owner),
            others: 0,
        });
    }

    fn report(self, load: &mut Load<'_>) {
        for finding in self.all {
            let Finding { text, line, .. } = finding;
            let subject = match finding.others {
                0 => finding.subject,
                others => format!("{}, and {others} more like it", finding.subject),
            };
            match finding.kind {
                FindingKind::Warning => {
                    load.warn(&format!("{subject}: {}; fix: {}", text.cause, text.fix));
                }
                FindingKind::Transient => {
                    load.report(line, &subject, ResourceError::Transient(text))
                }
                FindingKind::Lasting => load.report(line, &subject, ResourceError::Lasting(text)),
            }
        }
    }
}

pub(super) fn load_all(
    modules: &mut ModuleCache,
    load: &mut Load<'_>,
    keep_going: &dyn Fn() -> bool,
) -> Result<(), Interrupted> {
    let policies = Vec::from_iter(with_owners(load.rules));
    let distinct: HashSet<_> = policies.iter().map(|(policy, _)| policy.module).collect();
    if distinct.len() > MAX_MODULES {
        let error = ResourceError::lasting(
            format!("it has over {MAX_MODULES} distinct modules"),
            "let tenants share modules, with settings of their own",
        );
        load.report(0, "the rule set", error);
        return Ok(());
    }
    let needed = policies
        .iter()
        .filter(|(policy, owner)| !load.excused.policy(owner.map(|(name, _)| name), policy))
        .map(|(policy, _)| policy.module);
    modules.compile_all(needed.collect(), load.files, keep_going);
    let result = load_each(modules, load, policies, keep_going);
    modules.end_pass();
    result
}

fn load_each(
    modules: &mut ModuleCache,
    load: &mut Load<'_>,
    policies: Vec<(&Policy, Owner<'_>)>,
    keep_going: &dyn Fn() -> bool,
) -> Result<(), Interrupted> {
    let mut findings = Findings::default();
    for (policy, owner) in policies {
        load_one(modules, load, &mut findings, policy, owner, keep_going)?;
    }
    findings.report(load);
    Ok(())
}

fn with_owners(rules: &RuleSet) -> impl Iterator<Item = (&Policy, Owner<'_>)> {
    let own = rules.tenants.iter().flat_map(|(name, tenant)| {
        (tenant.policies.iter()).map(move |policy| (&**policy, Some((name, &**tenant))))
    });
    rules
        .policies
        .iter()
        .map(|policy| (&**policy, None))
        .chain(own)
}

fn load_one(
    modules: &mut ModuleCache,
    load: &mut Load<'_>,
    findings: &mut Findings,
    policy: &Policy,
    owner: Owner<'_>,
    keep_going: &dyn Fn() -> bool,
) -> Result<(), Interrupted> {
    if load.excused.policy(owner.map(|(name, _)| name), policy) {
        let subject = describe(policy, owner);
        load.warn(&format!(
            "{subject} is in service, but has not loaded; the log says why"
        ));
        return Ok(());
    }
    match modules.load(policy, load.files, keep_going) {
        Ok(loaded) => {
            for warning in &loaded.warnings {
                findings.add(FindingKind::Warning, warning, policy, owner);
            }
            for pool in &loaded.pools {
                check_named_pool(load, policy, owner, pool);
            }
            let programs = &mut load.prepared.resources.programs;
            programs
                .entry(policy.fingerprint)
                .or_insert_with(|| loaded.program.clone());
        }
        Err(LoadError::Interrupted) => return Err(Interrupted),
        Err(LoadError::Settings(mut mistakes)) => {
            let line_of = |path: &str| policy.settings_lines.find(path).unwrap_or(policy.line.0);
            mistakes.sort_by_key(|mistake| line_of(&mistake.path));
            for SettingsMistake { path, error } in mistakes {
                findings.add_at(line_of(&path), FindingKind::Lasting, &error, policy, owner);
            }
        }
        Err(LoadError::Invalid(error)) => findings.add(FindingKind::Lasting, &error, policy, owner),
        Err(LoadError::Transient(error)) => {
            findings.add(FindingKind::Transient, &error, policy, owner);
        }
    }
    Ok(())
}

/// Checks a pool that the policy says it may send queries to.
fn check_named_pool(load: &mut Load<'_>, policy: &Policy, owner: Owner<'_>, pool: &str) {
    if !load.rules.pools.contains_key(pool) {
        let known = load.rules.pools.keys().map(|name| &**name);
        let error = ResourceError::lasting(
            format!("it names pool {pool:?}, which is not defined"),
            suggest(pool, known.take(MAX_SUGGESTED_FROM)),
        );
        load.report(policy.line.0, &describe(policy, owner), error);
    } else if let Some((_, tenant)) = owner
        && !tenant.is_granted(pool)
    {
        load.warn(&format!(
            "{} names pool {pool:?}, which is not granted: queries that it sends there fail. \
             Add it to `pools`.",
            describe(policy, owner)
        ));
    }
}

fn describe(policy: &Policy, owner: Owner<'_>) -> String {
    match owner {
        Some((tenant, _)) => format!("policy {:?} of tenant {tenant:?}", policy.name),
        None => format!("policy {:?}", policy.name),
    }
}

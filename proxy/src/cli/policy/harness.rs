//! One policy, set in a rule set of one tenant and loaded by the proxy's own loader.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use namegate_core::client::Transport;
use namegate_core::diagnostic::{Diagnostic, ParseError};
use namegate_core::digest::Digest;
use namegate_core::name::Name;
use namegate_core::rules::Builtin;
use namegate_core::snapshot::{Resources, Snapshot};
use namegate_sandbox::{Effects, HookKind, LoadError, ModuleCache, Step, builtin_bytes};
use serde_json::{Value, json};

use super::replies::Replies;
use super::stale;
use crate::cli::output::Failure;
use crate::control::{LocalFiles, MAX_FILE_BYTES, Source};
use crate::explain::{Explainer, Explanation, Question};
use crate::fs::read_limited;

pub const DEFAULT_MODULE: &str = "policy.wasm";
/// The address of the one tenant.
const TENANT_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 53));

/// A policy and what surrounds it.
#[derive(Clone)]
pub struct Fixture {
    /// The file that describes it, where its paths start. Empty for the command line.
    pub file: PathBuf,
    /// The line that errors name; 0 for the command line.
    pub line: u32,
    pub module: String,
    pub settings: Value,
    /// Each is a path, or a table as in the rules.
    pub lists: BTreeMap<String, Value>,
    pub labels: BTreeMap<String, String>,
    /// The first is the default.
    pub pools: Vec<String>,
    pub tenant: String,
}

pub struct Harness {
    explainer: Explainer,
    warnings: Vec<String>,
    /// Since 1970. Without it, the clock runs.
    time: Option<Duration>,
}

/// What became of one query.
pub struct Trace {
    pub explanation: Explanation,
    /// The follow-ups that were given a reply, but never reached a backend.
    pub unused: Vec<String>,
}

impl Default for Fixture {
    fn default() -> Self {
        Self {
            file: PathBuf::new(),
            line: 0,
            module: DEFAULT_MODULE.into(),
            settings: json!({}),
            lists: BTreeMap::new(),
            labels: BTreeMap::new(),
            pools: vec!["default".into()],
            tenant: "acme".into(),
        }
    }
}

impl Fixture {
    /// A list that is there already keeps its other keys.
    pub fn add_lists(&mut self, lists: Vec<(String, String)>) {
        for (name, file) in lists {
            match self.lists.entry(name).or_default() {
                Value::Object(table) => _ = table.insert("file".into(), file.into()),
                other => *other = file.into(),
            }
        }
    }

    /// Says so if the project's own module is older than its sources.
    pub fn staleness(&self) -> Option<String> {
        if self.module.trim_start_matches("./") != DEFAULT_MODULE {
            return None;
        }
        let source = stale::newer_source(&self.default_module_path())?;
        Some(format!(
            "{DEFAULT_MODULE} is stale: it is older than {source:?}"
        ))
    }

    fn default_module_path(&self) -> PathBuf {
        let folder = self.file.parent().unwrap_or(&self.file);
        folder.join(DEFAULT_MODULE)
    }

    fn to_rules(&self) -> Value {
        let mut pools = json!({});
        for name in &self.pools {
            pools[name] = json!({ "backends": ["192.0.2.1"] });
        }
        let mut routes = json!({});
        if let Some(default) = self.pools.first() {
            routes["."] = json!(default);
        }
        let policy = json!({
            "name": "under-test",
            "module": self.module,
            "settings": self.settings,
            "lists": self.lists,
        });
        let tenant = json!({
            "addresses": [TENANT_ADDRESS],
            "clients": ["0.0.0.0/0", "::/0"],
            "labels": self.labels,
            "pools": self.pools,
            "routes": routes,
            "policies": [policy],
        });
        json!({ "pools": pools, "tenants": { &self.tenant: tenant } })
    }

    fn load(
        &self,
        modules: &mut ModuleCache,
        warnings: &mut Vec<String>,
    ) -> Result<Snapshot, Vec<ParseError>> {
        self.check_default_module().map_err(|error| vec![error])?;
        let without_places = |diagnostics: Vec<Diagnostic>| -> Vec<ParseError> {
            diagnostics
                .into_iter()
                .map(|it| ParseError::new(it.cause, it.fix))
                .collect()
        };
        let source = Source::from_text(&LocalFiles, &self.file, self.to_rules().to_string());
        let parsed = source.parsed.map_err(without_places)?;
        let mut errors = without_places(parsed.diagnostics);
        let mut resources = Resources::default();
        let files = |digest: &Digest| source.contents.get(digest).cloned();
        for policy in parsed.rules.all_policies() {
            match modules.load(policy, &files, &|| true) {
                Ok(loaded) => {
                    let describe = |it: &ParseError| self.locate(it).to_string();
                    warnings.extend(loaded.warnings.iter().map(describe));
                    errors.extend(self.undefined_pools(&loaded.pools));
                    resources
                        .programs
                        .insert(policy.fingerprint, loaded.program.clone());
                }
                Err(LoadError::Settings(mistakes)) => {
                    errors.extend(mistakes.into_iter().map(|mistake| mistake.error));
                }
                Err(error) => errors.push(describe(error)),
            }
        }
        modules.end_pass();
        if !errors.is_empty() {
            return Err(errors);
        }
        let digest = Digest::of(&parsed.rules.canonical_json());
        Ok(Snapshot::default().next(0, digest, parsed.rules.into(), &resources, 0))
    }

    /// If the default module is missing, it has most likely not been built yet.
    fn check_default_module(&self) -> Result<(), ParseError> {
        if self.module == DEFAULT_MODULE
            && let Err(error) = std::fs::File::open(self.default_module_path())
        {
            return Err(ParseError::new(
                format!("{DEFAULT_MODULE:?} cannot be read: {error}"),
                "run `namegate policy build` first, or give --module",
            ));
        }
        Ok(())
    }

    fn undefined_pools(&self, named: &[String]) -> impl Iterator<Item = ParseError> {
        let undefined = named.iter().filter(|pool| !self.pools.contains(pool));
        undefined.map(|pool| {
            ParseError::new(
                format!("it names pool {pool:?}, which is not defined"),
                "grant it with `pools = [...]` in the cases, or with --pool",
            )
        })
    }

    /// The author never saw the rule set, so an error points at what they did write.
    fn locate(&self, error: &ParseError) -> Diagnostic {
        let place = match self.line {
            0 => self.module.clone(),
            _ => self.file.display().to_string(),
        };
        Diagnostic::new(&place, self.line, &error.cause, &error.fix)
    }
}

impl Harness {
    pub fn new(modules: &mut ModuleCache, fixture: &Fixture) -> Result<Self, Failure> {
        let mut warnings = Vec::new();
        let snapshot = fixture.load(modules, &mut warnings).map_err(|errors| {
            Failure::Diagnostics(errors.iter().map(|error| fixture.locate(error)).collect())
        })?;
        Ok(Self {
            explainer: Explainer::new(snapshot.into(), Effects::Apply),
            warnings,
            time: None,
        })
    }

    /// About the policy's lists and records.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Stops the clock at this time since 1970, or lets it run.
    pub fn set_time(&mut self, time: Option<Duration>) {
        self.time = time;
    }

    pub fn has_response_hook(&self) -> bool {
        let tenants = self.snapshot().tenants.iter();
        let mut policies = tenants.flat_map(|tenant| &tenant.chain);
        policies.any(|policy| policy.interests().is_some() || policy.has_joined_hook())
    }

    pub fn snapshot(&self) -> &Arc<Snapshot> {
        self.explainer.snapshot()
    }

    pub fn question(
        &self,
        name: Name,
        qtype: u16,
        from: Option<IpAddr>,
        transport: Transport,
    ) -> Question {
        Question::new(
            self.snapshot(),
            name,
            qtype,
            TENANT_ADDRESS,
            from,
            transport,
        )
    }

    /// Goes as far as `replies` allow.
    pub fn ask(&mut self, question: &Question, replies: &Replies) -> Result<Trace, Failure> {
        if replies.to_query.is_some() && !self.has_response_hook() {
            return Err(Failure::bad_input(
                "there is a reply, but the policy has no response hook to show it to",
                "export one (Rust: `export_policy!(MyPolicy, responses)`; JavaScript and Python: \
                 include `responses` in wit/world.wit), and see that it asks for some replies",
            ));
        }
        self.trace(question, replies)
            .map_err(|why| Failure::bad_input(why, "correct the reply"))
    }

    /// Like [`Harness::ask`], whether or not the policy has a use for `replies`.
    pub fn trace(&mut self, question: &Question, replies: &Replies) -> Result<Trace, String> {
        let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        self.explainer.set_time(self.time.unwrap_or_else(now));
        let mut unused: Vec<_> = replies
            .to_follow_ups
            .iter()
            .map(|(asked, _)| asked)
            .collect();
        let explained = self.explainer.explain_with(question, |step, pool| {
            let (asked, reply) = replies.find(step, &pool.name)?;
            unused.retain(|other| Some(*other) != asked);
            Some(reply)
        });
        Ok(Trace {
            explanation: explained?,
            unused: unused.iter().map(ToString::to_string).collect(),
        })
    }
}

impl Trace {
    /// The calls of one hook for the client's own query. All but the last ended in a question.
    pub fn calls(&self, hook: HookKind) -> impl Iterator<Item = &Step> {
        self.own_calls().filter(move |step| step.hook == hook)
    }

    /// The calls of all hooks, without those for follow-ups.
    pub fn own_calls(&self) -> impl Iterator<Item = &Step> {
        self.explanation
            .policies
            .iter()
            .filter(|step| step.follow_up.is_none())
    }
}

/// `module` is a path or `builtin:NAME`.
pub fn read_module(module: &str) -> Result<Vec<u8>, Failure> {
    match module.strip_prefix("builtin:") {
        Some(name) => match name.parse::<Builtin>() {
            Ok(builtin) => Ok(builtin_bytes(builtin).into()),
            Err(error) => Err(bad_module(module, &error)),
        },
        None => read_limited(Path::new(module), MAX_FILE_BYTES).map_err(|error| {
            Failure::bad_input(
                format!("{module} cannot be read: {error}"),
                "check the path, or run `namegate policy build`",
            )
        }),
    }
}

pub fn bad_module(module: &str, error: &ParseError) -> Failure {
    Failure::bad_input(format!("{module} {}", error.cause), &error.fix)
}

pub fn describe(error: LoadError) -> ParseError {
    match error {
        LoadError::Invalid(error) | LoadError::Transient(error) => error,
        LoadError::Settings(mut mistakes) => mistakes.swap_remove(0).error,
        LoadError::Interrupted => unreachable!("the kit never asks to stop"),
    }
}

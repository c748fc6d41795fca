//! Loads the policies of a rule set. Each module is compiled once and each list parsed once, however often it is named.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hashbrown::{HashMap, HashSet};
use namegate_core::diagnostic::ParseError;
use namegate_core::digest::Digest;
use namegate_core::list::List;
use namegate_core::rules::{Module, Policy, RuleSet};
use namegate_core::snapshot::Program;
use namegate_core::state::FileSource;

use crate::compile::Compiler;
use crate::instance::{Instance, StartError};
use crate::{CompiledModule, ConfiguredPolicy, Sandbox, builtin_bytes};

#[derive(Clone, Debug)]
pub enum LoadError {
    Invalid(ParseError),
    /// Trying again may work.
    Transient(ParseError),
    /// The caller asked to stop.
    Interrupted,
}

impl LoadError {
    /// Puts words before the cause.
    fn about(self, subject: &str) -> Self {
        let reword = |ParseError { cause, fix }| ParseError {
            cause: format!("{subject} {cause}"),
            fix,
        };
        match self {
            Self::Invalid(mistake) => Self::Invalid(reword(mistake)),
            Self::Transient(mistake) => Self::Transient(reword(mistake)),
            Self::Interrupted => Self::Interrupted,
        }
    }
}

/// A policy that is ready to run, and the pools that its settings name.
pub struct LoadedPolicy {
    pub program: Program,
    pub pools: Vec<String>,
}

pub struct ModuleCache {
    pub sandbox: Sandbox,
    pub compiler: Compiler,
    modules: HashMap<Module, Arc<CompiledModule>>,
    lists: HashMap<Digest, Arc<List>>,
    /// By fingerprint.
    loaded: HashMap<Digest, LoadedPolicy>,
    /// Modules that failed in this pass, so that a slow one is not compiled again for each tenant that names it.
    failed: HashMap<Module, LoadError>,
    /// A bundled policy can be configured again and again, so one instance checks any number of settings.
    checkers: HashMap<Module, Instance>,
}

impl ModuleCache {
    pub fn new(compiler: Compiler) -> anyhow::Result<Self> {
        let (modules, lists, loaded, failed, checkers) = Default::default();
        Ok(Self {
            sandbox: Sandbox::new()?,
            compiler,
            modules,
            lists,
            loaded,
            failed,
            checkers,
        })
    }

    pub fn load(
        &mut self,
        policy: &Policy,
        files: FileSource<'_>,
        keep_going: &dyn Fn() -> bool,
    ) -> Result<&LoadedPolicy, LoadError> {
        if !self.loaded.contains_key(&policy.fingerprint) {
            if !keep_going() {
                return Err(LoadError::Interrupted);
            }
            static LAST_SERIAL: AtomicU64 = AtomicU64::new(0);
            let compiled = self
                .module(policy.module, files, keep_going)
                .map_err(|error| error.about("its module"))?;
            let mut lists = Vec::new();
            for (name, digest) in &policy.lists {
                lists.push((
                    name.clone(),
                    self.list(digest, files)
                        .map_err(|error| error.about(&format!("its list {name:?}")))?,
                ));
            }
            let serial = LAST_SERIAL.fetch_add(1, Relaxed) + 1;
            let loaded = self.check(
                policy.module,
                Arc::new(ConfiguredPolicy {
                    serial,
                    compiled,
                    settings: policy.settings.clone(),
                    lists,
                }),
            )?;
            self.loaded.insert(policy.fingerprint, loaded);
        }
        Ok(&self.loaded[&policy.fingerprint])
    }

    fn module(
        &mut self,
        module: Module,
        files: FileSource<'_>,
        keep_going: &dyn Fn() -> bool,
    ) -> Result<Arc<CompiledModule>, LoadError> {
        if let Some(compiled) = self.modules.get(&module) {
            return Ok(compiled.clone());
        } else if let Some(error) = self.failed.get(&module) {
            return Err(error.clone());
        }
        let compiled = match module {
            Module::Builtin(name) => {
                self.compiler
                    .compile(&self.sandbox, builtin_bytes(name), keep_going)
            }
            Module::Stored(digest) => {
                self.compiler
                    .compile(&self.sandbox, &fetch(&digest, files)?, keep_going)
            }
        };
        let compiled =
            Arc::new(compiled.inspect_err(|error| _ = self.failed.insert(module, error.clone()))?);
        self.modules.insert(module, compiled.clone());
        Ok(compiled)
    }

    fn list(&mut self, digest: &Digest, files: FileSource<'_>) -> Result<Arc<List>, LoadError> {
        if !self.lists.contains_key(digest) {
            let list = List::parse(&fetch(digest, files)?).map_err(
                |(line, ParseError { cause, fix })| {
                    LoadError::Invalid(ParseError {
                        cause: format!("has a mistake on line {line}: {cause}"),
                        fix,
                    })
                },
            )?;
            self.lists.insert(*digest, Arc::new(list));
        }
        Ok(self.lists[digest].clone())
    }

    fn check(
        &mut self,
        module: Module,
        blueprint: Arc<ConfiguredPolicy>,
    ) -> Result<LoadedPolicy, LoadError> {
        let started = match self.checkers.remove(&module) {
            Some(mut instance) => instance
                .configure(&blueprint, &mut 0)
                .map(|declaration| (instance, declaration)),
            None => Instance::start(&blueprint, &mut 0),
        };
        let (instance, declaration) = started.map_err(|error| {
            LoadError::Invalid(match error {
                StartError::Settings(why) => match why.split_once("; ") {
                    Some((cause, fix)) => {
                        ParseError::new(format!("it refuses its settings: {cause}"), fix)
                    }
                    None => ParseError::new(
                        format!("it refuses its settings: {why}"),
                        "correct its `settings`",
                    ),
                },
                StartError::Failed(failure) => ParseError::new(
                    format!("it fails to start: {failure}"),
                    "try it with `namegate policy run`, and mend it",
                ),
            })
        })?;
        if matches!(module, Module::Builtin(_)) {
            self.checkers.insert(module, instance);
        }
        Ok(LoadedPolicy {
            program: Program {
                handle: blueprint,
                interests: declaration.interests,
            },
            pools: declaration.pools,
        })
    }

    /// Ends a pass over a rule set.
    pub fn end_pass(&mut self) {
        self.failed.clear();
        self.checkers.clear();
    }

    /// Forgets all that none of these rule sets uses, in memory and on disk.
    pub fn keep_only(&mut self, rule_sets: &[&RuleSet]) {
        let policies = || rule_sets.iter().flat_map(|rules| rules.all_policies());
        let fingerprints: HashSet<Digest> = policies().map(|policy| policy.fingerprint).collect();
        let modules: HashSet<Module> = policies().map(|policy| policy.module).collect();
        let lists: HashSet<&Digest> = policies()
            .flat_map(|policy| policy.lists.values())
            .collect();
        self.loaded
            .retain(|fingerprint, _| fingerprints.contains(fingerprint));
        self.modules.retain(|module, _| modules.contains(module));
        self.lists.retain(|digest, _| lists.contains(digest));
        let digests = modules.into_iter().map(|module| match module {
            Module::Builtin(name) => Digest::of(builtin_bytes(name)),
            Module::Stored(digest) => digest,
        });
        self.compiler.sweep(&self.sandbox, digests);
    }
}

fn fetch(digest: &Digest, files: FileSource<'_>) -> Result<Arc<[u8]>, LoadError> {
    let fix = format!(
        "upload it with PUT /v1/modules/{}, or name the file by its path",
        digest.hex()
    );
    files(digest)
        .ok_or_else(|| LoadError::Transient(ParseError::new(format!("{digest} is not here"), fix)))
}

//! Loads the policies of a rule set. Each module is compiled once and each list parsed once,
//! however often it is named.

use std::sync::Arc;

use hashbrown::{HashMap, HashSet};
use namegate_core::diagnostic::ParseError;
use namegate_core::digest::Digest;
use namegate_core::ids::PolicySerial;
use namegate_core::rules::{Module, Policy, RuleSet};
use namegate_core::snapshot::Program;
use namegate_core::state::FileSource;

use crate::compile::Compiler;
use crate::instance::{Instance, StartError};
use crate::list_cache::ListCache;
use crate::{
    CompiledModule, ConfiguredPolicy, Sandbox, SettingsMistake, builtin_bytes, settings_errors,
};

#[derive(Clone, Debug)]
pub enum LoadError {
    Invalid(ParseError),
    /// The policy refuses its settings.
    Settings(Vec<SettingsMistake>),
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
            Self::Invalid(error) => Self::Invalid(reword(error)),
            Self::Transient(error) => Self::Transient(reword(error)),
            Self::Settings(_) | Self::Interrupted => self,
        }
    }
}

impl From<StartError> for LoadError {
    fn from(error: StartError) -> Self {
        match error {
            StartError::Settings(message) => Self::Settings(settings_errors::parse(&message)),
            StartError::Failed(failure) => Self::Invalid(ParseError::new(
                format!("it fails to start: {failure}"),
                "try it with `namegate policy run`, and mend it",
            )),
        }
    }
}

/// A policy that is ready to run, and the pools that its settings name.
pub struct LoadedPolicy {
    pub program: Program,
    pub pools: Vec<String>,
    /// What is in its lists or settings that loads, but may not do what was meant.
    pub warnings: Vec<ParseError>,
}

pub struct ModuleCache {
    sandbox: Sandbox,
    compiler: Compiler,
    modules: HashMap<Module, Arc<CompiledModule>>,
    lists: ListCache,
    /// By fingerprint.
    loaded: HashMap<Digest, LoadedPolicy>,
    /// Modules that failed in this pass.
    failed: HashMap<Module, LoadError>,
    /// A bundled policy can be configured again and again, so one instance checks any number of
    /// settings.
    checkers: HashMap<Module, Instance>,
}

impl ModuleCache {
    pub fn new(compiler: Compiler) -> anyhow::Result<Self> {
        Ok(Self {
            sandbox: Sandbox::new(compiler.limits)?,
            compiler,
            modules: HashMap::new(),
            lists: ListCache::default(),
            loaded: HashMap::new(),
            failed: HashMap::new(),
            checkers: HashMap::new(),
        })
    }

    /// Compiles those of `modules` that are not known yet, several at a time. What goes
    /// wrong is kept for [`ModuleCache::load`] to report.
    pub fn compile_all(
        &mut self,
        mut modules: HashSet<Module>,
        files: FileSource<'_>,
        keep_going: &dyn Fn() -> bool,
    ) {
        modules.retain(|module| {
            !self.modules.contains_key(module) && !self.failed.contains_key(module)
        });
        let sources = modules
            .into_iter()
            .filter_map(|module| Some((module, source_of(module, files).ok()?)));
        for (module, result) in self
            .compiler
            .compile_many(&self.sandbox, sources, keep_going)
        {
            match result {
                Ok(compiled) => {
                    self.modules.insert(module, Arc::new(compiled));
                }
                Err(error) => {
                    self.failed.insert(module, error);
                }
            }
        }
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
            let module = self
                .module(policy.module, files, keep_going)
                .map_err(|error| error.about("its module"))?;
            let mut lists = Vec::new();
            let mut warnings = Vec::new();
            for (name, source) in &policy.lists {
                let list = self
                    .lists
                    .load(source, files)
                    .map_err(|error| error.about(&format!("its list {name:?}")))?;
                for ParseError { cause, fix } in list.warnings() {
                    warnings.push(ParseError::new(format!("its list {name:?} {cause}"), fix));
                }
                lists.push((name.clone(), list));
            }
            let configured = ConfiguredPolicy {
                serial: PolicySerial::fresh(),
                module,
                settings: policy.settings.clone(),
                lists: lists.into(),
                patterns: Default::default(),
            };
            let mut loaded = self.check(policy.module, configured)?;
            loaded.warnings.extend(warnings);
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
        if !self.modules.contains_key(&module) {
            self.compile_all([module].into(), files, keep_going);
        }
        if let Some(compiled) = self.modules.get(&module) {
            return Ok(compiled.clone());
        }
        if let Some(error) = self.failed.get(&module) {
            return Err(error.clone());
        }
        // It was not compiled because its file is missing, or because time ran out.
        source_of(module, files).and(Err(LoadError::Interrupted))
    }

    /// Lets the policy read its settings.
    fn check(
        &mut self,
        module: Module,
        policy: ConfiguredPolicy,
    ) -> Result<LoadedPolicy, LoadError> {
        let (mut instance, declaration) = match self.checkers.remove(&module) {
            Some(mut instance) => {
                let declaration = instance.configure(0, &policy, &mut 0)?;
                (instance, declaration)
            }
            None => Instance::start(&policy, None, &mut 0)?,
        };
        let warnings = instance.host().take_warnings();
        if matches!(module, Module::Builtin(_)) {
            self.checkers.insert(module, instance);
        }
        Ok(LoadedPolicy {
            program: Program {
                has_joined_hook: policy.module.alias_hook.is_some(),
                handle: Arc::new(policy),
                interests: declaration.interests,
            },
            pools: declaration.pools,
            warnings,
        })
    }

    /// Ends a pass over a rule set.
    pub fn end_pass(&mut self) {
        self.failed.clear();
        self.checkers.clear();
    }

    /// Forgets all that none of these rule sets uses, in memory and on disk.
    pub fn keep_only(&mut self, rule_sets: &[&RuleSet]) {
        // Finding them goes through every tenant, so it is done once.
        let all = Vec::from_iter(rule_sets.iter().flat_map(|rules| rules.all_policies()));
        let policies = || all.iter();
        let fingerprints: HashSet<Digest> = policies().map(|policy| policy.fingerprint).collect();
        let modules: HashSet<Module> = policies().map(|policy| policy.module).collect();
        self.loaded
            .retain(|fingerprint, _| fingerprints.contains(fingerprint));
        self.modules.retain(|module, _| modules.contains(module));
        self.lists
            .keep_only(policies().flat_map(|policy| policy.lists.values()));
        let digests = modules.into_iter().map(|module| match module {
            Module::Builtin(name) => Digest::of(builtin_bytes(name)),
            Module::Stored(digest) => digest,
        });
        self.compiler.sweep(&self.sandbox, digests);
    }
}

fn source_of(module: Module, files: FileSource<'_>) -> Result<Arc<[u8]>, LoadError> {
    match module {
        Module::Builtin(name) => Ok(builtin_bytes(name).into()),
        Module::Stored(digest) => fetch(&digest, files),
    }
}

pub(crate) fn fetch(digest: &Digest, files: FileSource<'_>) -> Result<Arc<[u8]>, LoadError> {
    let fix = format!(
        "upload it with PUT /v1/modules/{}, or name the file by its path",
        digest.hex()
    );
    files(digest)
        .ok_or_else(|| LoadError::Transient(ParseError::new(format!("{digest} is not here"), fix)))
}

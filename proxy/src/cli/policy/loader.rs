//! Compiles modules for the kit, under an operator's limits, and keeps the result for the next
//! command.

use std::cmp::Reverse;
use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use namegate_sandbox::compile::Compiler;
use namegate_sandbox::{CompiledModule, ModuleCache, ModuleLimits, Sandbox};

use super::harness::{bad_module, describe};
use crate::cli::files::{Config, DEFAULT_CONFIG};
use crate::cli::output::Failure;

const MAX_CACHE_BYTES: u64 = 256 << 20;

pub struct Loader {
    pub limits: ModuleLimits,
}

impl Loader {
    /// Takes the limits from the named settings, or else from those in `project`, if it has any.
    pub fn new(config: &Config, project: &Path) -> Result<Self, Failure> {
        let own = Some(project.join(DEFAULT_CONFIG)).filter(|path| path.exists());
        let limits = match config.0.clone().or(own) {
            Some(path) => Config(Some(path)).load()?.module_limits(),
            None => ModuleLimits::default(),
        };
        Ok(Self { limits })
    }

    pub fn module_cache(&self) -> anyhow::Result<ModuleCache> {
        ModuleCache::new(self.compiler())
    }

    /// Compiles a module and starts it once. Gives the memory that it took. Errors call it `name`.
    pub fn start(&self, name: &str, wasm: &[u8]) -> Result<(Arc<CompiledModule>, usize), Failure> {
        let compiled = self
            .compiler()
            .compile(&Sandbox::new(self.limits)?, wasm, &|| true)
            .map_err(|error| bad_module(name, &describe(error)))?;
        let compiled = Arc::new(compiled);
        let memory_bytes = compiled.try_start().map_err(|failure| {
            Failure::bad_input(
                format!("{name} cannot start: {failure}"),
                "mend the code that runs at its start, or raise `memory_mb` or `start_fuel` under \
                 [limits.policy] in the settings",
            )
        })?;
        Ok((compiled, memory_bytes))
    }

    fn compiler(&self) -> Compiler {
        Compiler::new(crate::sys::own_program(), cache_directory()).with_limits(self.limits)
    }
}

/// The cache holds machine code, so it is used only if nobody else can write to it.
fn cache_directory() -> Option<PathBuf> {
    let named = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let caches = named
        .filter(|path| path.is_absolute())
        .or_else(|| Some(std::env::home_dir()?.join(".cache")))?;
    let directory = caches.join("namegate/compiled");
    let mut builder = DirBuilder::new();
    builder
        .recursive(true)
        .mode(0o700)
        .create(&directory)
        .ok()?;
    let own_id = rustix::process::geteuid().as_raw();
    let is_private = |path: &Path| {
        let metadata = path.metadata();
        metadata.is_ok_and(|it| it.uid() == own_id && it.mode() & 0o022 == 0)
    };
    if !directory.ancestors().take(3).all(is_private) {
        return None;
    }
    remove_oldest(&directory);
    Some(directory)
}

fn remove_oldest(directory: &Path) {
    let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
    let mut files: Vec<_> = entries
        .filter_map(|entry| Some((entry.metadata().ok()?, entry.path())))
        .collect();
    files.sort_by_key(|(metadata, _)| Reverse(metadata.mtime()));
    let mut total = 0;
    for (metadata, path) in files {
        total += metadata.len();
        if total > MAX_CACHE_BYTES {
            let _ = std::fs::remove_file(path);
        }
    }
}

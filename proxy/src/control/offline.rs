//! Loads a rule set as the proxy would, for tools that serve nothing.

use std::path::Path;
use std::sync::Arc;

use namegate_core::diagnostic::Diagnostic;
use namegate_core::digest::Digest;
use namegate_core::reconcile::Source;
use namegate_core::snapshot::Snapshot;
use namegate_core::state::Excused;
use namegate_sandbox::ModuleCache;
use namegate_sandbox::compile::Compiler;

use super::resources::ResourceLoader;
use crate::fs::LocalFiles;
use crate::settings::Settings;

const CACHE_BYTES: usize = 64 << 20;

pub struct Offline {
    loader: ResourceLoader,
}

pub struct Checked {
    pub snapshot: Arc<Snapshot>,
    /// The version that the text states.
    pub version: Option<u64>,
    pub warnings: Vec<String>,
}

impl Offline {
    pub fn new(compiler: Compiler, settings: Option<Settings>) -> anyhow::Result<Self> {
        let limits = settings.as_ref().map(Settings::module_limits);
        let modules = ModuleCache::new(compiler.with_limits(limits.unwrap_or_default()))?;
        let loader = ResourceLoader::new(modules, settings.map(Arc::new));
        Ok(Self { loader })
    }

    pub fn load_file(&mut self, path: &Path) -> Result<Checked, Vec<Diagnostic>> {
        self.load(Source::read(&LocalFiles, path)?)
    }

    pub fn load(&mut self, source: Source) -> Result<Checked, Vec<Diagnostic>> {
        let parsed = source.parsed?;
        let files = |digest: &_| source.contents.get(digest).cloned();
        let mut prepared = self
            .loader
            .load(
                &parsed.file,
                &parsed.rules,
                &Excused::default(),
                &files,
                &|| true,
            )
            .expect("nothing interrupts it");
        prepared.diagnostics.extend(parsed.diagnostics);
        prepared.diagnostics.sort_by_key(|error| error.line);
        if !prepared.diagnostics.is_empty() {
            return Err(prepared.diagnostics);
        }
        let digest = Digest::of(&parsed.rules.canonical_json());
        let snapshot = Snapshot::default().next(
            parsed.version.unwrap_or(0),
            digest,
            parsed.rules.into(),
            &prepared.resources,
            CACHE_BYTES,
        );
        Ok(Checked {
            snapshot: snapshot.into(),
            version: parsed.version,
            warnings: [parsed.warnings, prepared.warnings].concat(),
        })
    }
}

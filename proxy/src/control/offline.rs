//! Loads a rule set as the proxy would, for tools that serve nothing.

use std::path::Path;
use std::sync::Arc;

use namegate_core::diagnostic::Diagnostic;
use namegate_core::digest::Digest;
use namegate_core::snapshot::Snapshot;

use super::resources::Gatherer;
use super::source::Source;
use crate::settings::Settings;
use namegate_sandbox::ModuleCache;
use namegate_sandbox::compile::Compiler;

pub struct Offline(Gatherer);

pub struct Checked {
    pub snapshot: Arc<Snapshot>,
    /// The version that the text states.
    pub version: Option<u64>,
    pub warnings: Vec<String>,
}

impl Offline {
    pub fn new(compiler: Compiler, settings: Option<Settings>) -> anyhow::Result<Self> {
        Ok(Self(Gatherer::new(
            ModuleCache::new(compiler)?,
            settings.map(Arc::new),
        )))
    }

    pub fn load_file(&mut self, path: &Path) -> Result<Checked, Vec<Diagnostic>> {
        self.load(Source::read(path)?)
    }

    pub fn load(
        &mut self,
        Source {
            contents, draft, ..
        }: Source,
    ) -> Result<Checked, Vec<Diagnostic>> {
        let draft = draft?;
        let prepared = self.0.gather(
            &draft.file,
            &draft.rules,
            &|digest| contents.get(digest).cloned(),
            &|| true,
        );
        let mut prepared = prepared.expect("nothing interrupts it");
        prepared.diagnostics.extend(draft.diagnostics);
        prepared.diagnostics.sort_by_key(|problem| problem.line);
        if !prepared.diagnostics.is_empty() {
            return Err(prepared.diagnostics);
        }
        let digest = Digest::of(&draft.rules.canonical_json());
        let snapshot = Snapshot::default().next(
            draft.version.unwrap_or(0),
            digest,
            draft.rules.into(),
            &prepared.resources,
            64 << 20,
        );
        Ok(Checked {
            snapshot: snapshot.into(),
            version: draft.version,
            warnings: prepared.warnings,
        })
    }
}

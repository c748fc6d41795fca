//! Loads what a rule set needs from outside itself: compiled policies, keys, backends' addresses
//! and TLS roots.

mod policies;
mod pools;

use std::sync::Arc;

use namegate_core::diagnostic::{Diagnostic, ParseError, printable};
use namegate_core::rules::RuleSet;
use namegate_core::state::{Excused, FileSource, Interrupted, Prepared};
use namegate_sandbox::ModuleCache;

use self::pools::PoolLoader;
use crate::resolver::Resolver;
use crate::settings::Settings;

/// How many errors, and how many warnings, one load reports.
const MAX_REPORTED: usize = 200;

pub(super) struct ResourceLoader {
    modules: ModuleCache,
    pools: PoolLoader,
    lacks_query_log: bool,
}

impl ResourceLoader {
    /// Without `settings`, as in some offline tools, keys go unchecked.
    pub fn new(modules: ModuleCache, settings: Option<Arc<Settings>>) -> Self {
        Self {
            modules,
            lacks_query_log: (settings.as_ref())
                .is_some_and(|it| it.query_log.is_none() && it.dnstap.is_none()),
            pools: PoolLoader::new(settings),
        }
    }

    /// Without this, as in all offline tools, no backend's name is looked up.
    pub fn with_resolver(
        mut self,
        resolver: Arc<Resolver>,
        runtime: tokio::runtime::Handle,
    ) -> Self {
        self.pools.set_resolver(resolver, runtime);
        self
    }

    /// Stops with [`Interrupted`] once `keep_going` says so. What was compiled by then is kept.
    pub fn load(
        &mut self,
        file: &str,
        rules: &RuleSet,
        excused: &Excused,
        files: FileSource<'_>,
        keep_going: &dyn Fn() -> bool,
    ) -> Result<Prepared, Interrupted> {
        let mut load = Load {
            file,
            rules,
            excused,
            files,
            prepared: Prepared::default(),
        };
        if self.lacks_query_log
            && let Some((name, _)) = rules.tenants.iter().find(|(_, tenant)| tenant.log)
        {
            load.warn(&format!(
                "tenant {name:?} sets `log`, but nothing is logged; fix: add [query_log] or \
                 [dnstap] to the settings"
            ));
        }
        self.pools.load_all(&mut load);
        policies::load_all(&mut self.modules, &mut load, keep_going)?;
        Ok(load.prepared)
    }

    /// Forgets all that none of these rule sets uses.
    pub fn keep_only(&mut self, rule_sets: &[&RuleSet]) {
        self.modules.keep_only(rule_sets);
        self.pools.keep_only(rule_sets);
    }
}

/// Why a resource could not be loaded.
#[derive(Clone)]
enum ResourceError {
    /// Another try may succeed with no change to the rules.
    Transient(ParseError),
    Lasting(ParseError),
}

impl ResourceError {
    fn transient(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::Transient(ParseError::new(cause, fix))
    }

    fn lasting(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::Lasting(ParseError::new(cause, fix))
    }
}

/// The rule set that is being loaded, and the result so far.
struct Load<'a> {
    file: &'a str,
    rules: &'a RuleSet,
    excused: &'a Excused,
    files: FileSource<'a>,
    prepared: Prepared,
}

impl Load<'_> {
    fn report(&mut self, line: u32, subject: &str, error: ResourceError) {
        if self.prepared.diagnostics.len() >= MAX_REPORTED {
            return;
        }
        let locate = |error: ParseError| {
            let cause = format!("{subject}: {}", error.cause);
            Diagnostic::new(self.file, line, cause, error.fix)
        };
        let diagnostic = match error {
            ResourceError::Transient(error) => locate(error).transient(),
            ResourceError::Lasting(error) => locate(error),
        };
        self.prepared.diagnostics.push(diagnostic);
    }

    /// For something that the rules in service lack too.
    fn excuse(&mut self, subject: &str, error: ResourceError) {
        let (ResourceError::Transient(error) | ResourceError::Lasting(error)) = error;
        self.warn(&format!("{subject}: {}; fix: {}", error.cause, error.fix));
    }

    fn warn(&mut self, warning: &str) {
        if self.prepared.warnings.len() < MAX_REPORTED {
            self.prepared.warnings.push(printable(warning));
        }
    }
}

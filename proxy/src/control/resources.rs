//! Gathers what a rule set needs from outside itself: compiled policies, keys, backends' addresses and TLS roots.

use std::net::SocketAddr;
use std::sync::Arc;

use hashbrown::HashMap;
use namegate_core::diagnostic::{Diagnostic, ParseError, suggest};
use namegate_core::digest::Digest;
use namegate_core::document;
use namegate_core::rules::{
    BackendTransport, ConfigName, Endpoint, Identity, Policy, Pool, RuleSet, Tenant,
};
use namegate_core::snapshot::Opaque;
use namegate_core::state::{FileSource, Interrupted, Prepared};

use crate::fs::read_limited;
use crate::resolver::{self, Resolver};
use crate::settings::Settings;
use crate::tls;
use namegate_sandbox::{LoadError, ModuleCache};

const MAX_KEY_BYTES: usize = 1024;
const MAX_MODULES: usize = 4096;
const MAX_REPORTED: usize = 200;

pub struct Gatherer {
    pub library: ModuleCache,
    /// `None` for offline tools that have no settings. Keys then go unchecked.
    pub settings: Option<Arc<Settings>>,
    /// `None` for offline tools, which look no name up.
    pub hosts: Option<(Arc<Resolver>, tokio::runtime::Handle)>,
    /// The last good value of each key, for rules that are already serving.
    keys: HashMap<ConfigName, Arc<[u8]>>,
    trust: HashMap<Option<Digest>, Opaque>,
}

/// One pass over a rule set.
struct Pass<'a> {
    file: &'a str,
    rules: &'a RuleSet,
    prepared: Prepared,
}

impl Pass<'_> {
    fn problem(&mut self, line: u32, subject: &str, mistake: &ParseError, is_transient: bool) {
        if self.prepared.diagnostics.len() < MAX_REPORTED {
            let cause = format!("{subject}: {}", mistake.cause);
            self.prepared.diagnostics.push(Diagnostic {
                is_transient,
                ..Diagnostic::new(self.file, line, cause, &mistake.fix)
            });
        }
    }

    fn warn(&mut self, warning: String) {
        if self.prepared.warnings.len() < MAX_REPORTED {
            self.prepared
                .warnings
                .push(namegate_core::diagnostic::printable(&warning));
        }
    }
}

impl Gatherer {
    pub fn new(library: ModuleCache, settings: Option<Arc<Settings>>) -> Self {
        Self {
            library,
            settings,
            hosts: None,
            keys: HashMap::new(),
            trust: HashMap::new(),
        }
    }

    /// Stops with [`Interrupted`] once `keep_going` says so. What was compiled by then is kept.
    pub fn gather(
        &mut self,
        file: &str,
        rules: &RuleSet,
        files: FileSource<'_>,
        keep_going: &dyn Fn() -> bool,
    ) -> Result<Prepared, Interrupted> {
        let mut pass = Pass {
            file,
            rules,
            prepared: Prepared::default(),
        };
        if let Some((hosts, runtime)) = &self.hosts {
            let mut unknown = resolver::names_in(rules);
            unknown.retain(|name| hosts.addresses(name).is_none());
            if !unknown.is_empty() {
                runtime.block_on(hosts.look_up(unknown));
            }
        }
        for (name, pool) in &rules.pools {
            let subject = format!("pool {name:?}");
            for (mistake, is_transient) in self.pool(&mut pass.prepared, pool, files) {
                pass.problem(pool.line.0, &subject, &mistake, is_transient);
            }
        }
        self.warn_of_connections(&mut pass);

        let modules: hashbrown::HashSet<_> =
            rules.all_policies().map(|policy| policy.module).collect();
        if modules.len() > MAX_MODULES {
            let mistake = ParseError::new(
                format!("it has over {MAX_MODULES} distinct modules"),
                "let tenants share modules, with settings of their own",
            );
            pass.problem(0, "the rule set", &mistake, false);
            return Ok(pass.prepared);
        }
        let platform = rules.policies.iter().map(|policy| (policy, None));
        let own = rules.tenants.iter().flat_map(|(name, tenant)| {
            tenant
                .policies
                .iter()
                .map(move |policy| (policy, Some((name, &**tenant))))
        });
        let loaded = platform.chain(own).try_for_each(|(policy, owner)| {
            self.policy(&mut pass, policy, owner, files, keep_going)
        });
        self.library.end_pass();
        loaded.map(|()| pass.prepared)
    }

    fn policy(
        &mut self,
        pass: &mut Pass<'_>,
        policy: &Policy,
        owner: Option<(&ConfigName, &Tenant)>,
        files: FileSource<'_>,
        keep_going: &dyn Fn() -> bool,
    ) -> Result<(), Interrupted> {
        let subject = || {
            format!(
                "policy {:?}{}",
                policy.name,
                owner
                    .map(|(name, _)| format!(" of tenant {name:?}"))
                    .unwrap_or_default()
            )
        };
        let loaded = match self.library.load(policy, files, keep_going) {
            Ok(loaded) => loaded,
            Err(LoadError::Interrupted) => return Err(Interrupted),
            Err(
                ref error @ (LoadError::Invalid(ref mistake) | LoadError::Transient(ref mistake)),
            ) => {
                pass.problem(
                    policy.line.0,
                    &subject(),
                    mistake,
                    matches!(error, LoadError::Transient(_)),
                );
                return Ok(());
            }
        };
        for pool in &loaded.pools {
            if !pass.rules.pools.contains_key(pool.as_str()) {
                let fix = suggest(pool, pass.rules.pools.keys().map(|name| &**name).take(1000));
                pass.problem(
                    policy.line.0,
                    &subject(),
                    &ParseError::new(format!("it names pool {pool:?}, which is not defined"), fix),
                    false,
                );
            } else if owner.is_some_and(|(_, tenant)| !tenant.is_granted(pool)) {
                pass.warn(format!("{} names pool {pool:?}, which is not granted: queries that it sends there fail. Add it to `pools`.", subject()));
            }
        }
        pass.prepared
            .resources
            .programs
            .entry(policy.fingerprint)
            .or_insert_with(|| loaded.program.clone());
        Ok(())
    }

    /// Gives its mistakes, each with whether it is transient.
    fn pool(
        &mut self,
        prepared: &mut Prepared,
        pool: &Pool,
        files: FileSource<'_>,
    ) -> Vec<(ParseError, bool)> {
        let (resources, mut mistakes) = (&mut prepared.resources, Vec::new());
        if let Some(option) = &pool.edns {
            mistakes.extend(self.read_key(&option.key).err());
            resources.keys.extend(
                self.keys
                    .get(&option.key)
                    .map(|key| (option.key.clone(), key.clone())),
            );
        }
        if pool.transport == BackendTransport::Tls {
            match self.trust(pool.tls.ca, files) {
                Ok(trust) => _ = resources.trust.insert(pool.tls.ca, trust),
                Err(mistake) => mistakes.push(mistake),
            }
        }
        for endpoint in pool.backends.iter().map(|backend| backend.endpoint()) {
            let addresses = match (endpoint, &self.hosts) {
                (Endpoint::Address(address), _) => vec![*address],
                (Endpoint::Host(name, _), None) => {
                    // Offline, a pool must still count as ready. Nothing is sent to this documentation address.
                    resources
                        .hosts
                        .insert(name.clone(), vec![[192, 0, 2, 0].into()]);
                    continue;
                }
                (Endpoint::Host(name, port), Some((hosts, _))) => {
                    let Some(found) = hosts.addresses(name) else {
                        let fix = "check the name, and `[resolver] servers` in the settings";
                        mistakes.push((
                            ParseError::new(format!("the name {name} does not resolve"), fix),
                            true,
                        ));
                        continue;
                    };
                    resources.hosts.insert(name.clone(), found.clone());
                    found
                        .into_iter()
                        .map(|ip| SocketAddr::new(ip, *port))
                        .collect()
                }
            };
            if self.settings.as_ref().is_some_and(|settings| {
                addresses
                    .iter()
                    .any(|address| settings.listens_on(*address))
            }) {
                mistakes.push((
                    ParseError::new(
                        format!("backend {endpoint} is this proxy itself"),
                        "name the server behind it",
                    ),
                    false,
                ));
            }
        }
        mistakes
    }

    /// The key itself is never part of a message.
    fn read_key(&mut self, name: &ConfigName) -> Result<(), (ParseError, bool)> {
        let Some(settings) = &self.settings else {
            self.keys.insert(name.clone(), Arc::default());
            return Ok(());
        };
        let Some(path) = settings.keys.get(&**name) else {
            let fix = format!("add {name} = \"FILE\" under [keys] in the settings, and restart");
            return Err((
                ParseError::new(format!("the settings have no key {name:?}"), fix),
                false,
            ));
        };
        let unusable = |why: String| {
            (
                ParseError::new(
                    format!("key {name:?} in {} is unusable: {why}", path.display()),
                    "put the key in that file",
                ),
                true,
            )
        };
        let bytes =
            read_limited(path, MAX_KEY_BYTES).map_err(|error| unusable(error.to_string()))?;
        let text = document::decode("", &bytes).map_err(|problem| unusable(problem.cause))?;
        if text.trim().is_empty() {
            return Err(unusable("it is empty".into()));
        }
        self.keys
            .insert(name.clone(), text.trim().as_bytes().into());
        Ok(())
    }

    fn trust(
        &mut self,
        ca: Option<Digest>,
        files: FileSource<'_>,
    ) -> Result<Opaque, (ParseError, bool)> {
        if let Some(known) = self.trust.get(&ca) {
            return Ok(known.clone());
        }
        let absent = |digest| {
            (
                ParseError::new(
                    format!("its `ca` {digest} is not here"),
                    "upload it, or name it by its path",
                ),
                true,
            )
        };
        let pem = ca
            .map(|digest| files(&digest).ok_or_else(|| absent(digest)))
            .transpose()?;
        let fix = "set tls = { ca = \"FILE\" } to a PEM file of root certificates";
        let config = tls::trusting(pem.as_deref()).map_err(|error| {
            (
                ParseError::new(format!("it has no roots to trust: {error}"), fix),
                ca.is_none(),
            )
        })?;
        Ok(self.trust.entry(ca).or_insert(Arc::new(config)).clone())
    }

    fn warn_of_connections(&self, pass: &mut Pass<'_>) {
        let workers = self
            .settings
            .as_ref()
            .map_or_else(crate::settings::default_workers, |it| it.workers);
        let mut addresses: HashMap<&str, (usize, Option<&ConfigName>)> = HashMap::new();
        for (name, tenant) in &pass.rules.tenants {
            for pool in tenant.granted_pools() {
                let (count, last_tenant) = addresses.entry(pool).or_default();
                *count += if last_tenant.replace(name) == Some(name) {
                    0
                } else {
                    tenant.addresses.len()
                };
            }
        }
        for (name, pool) in pass
            .rules
            .pools
            .iter()
            .filter(|(_, pool)| pool.identity.uses_header())
        {
            let (count, cap) = (
                addresses.get(&**name).map_or(0, |it| it.0),
                pool.max_connections.0,
            );
            if count * workers > cap as usize {
                pass.warn(format!(
                    "pool {name:?}: {count} addresses times {workers} workers exceed max_connections ({cap}), so tenants will take turns. \
                     Raise it, or use identity \"{}\".",
                    Identity::Edns
                ));
            }
        }
    }

    /// Forgets all that none of these rule sets uses.
    pub fn keep_only(&mut self, rule_sets: &[&RuleSet]) {
        self.library.keep_only(rule_sets);
        let pools = || rule_sets.iter().flat_map(|rules| rules.pools.values());
        self.trust
            .retain(|ca, _| pools().any(|pool| pool.tls.ca == *ca));
        if let Some((hosts, _)) = &self.hosts {
            hosts.keep_only(
                &rule_sets
                    .iter()
                    .flat_map(|rules| resolver::names_in(rules))
                    .collect(),
            );
        }
    }
}

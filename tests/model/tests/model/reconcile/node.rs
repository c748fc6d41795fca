//! A reconciler with simulated files, keys, compiler, workers, disk and clock.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use namegate_core::diagnostic::Diagnostic;
use namegate_core::digest::Digest;
use namegate_core::reconcile::{
    Author, Change, Config, Environment, Event, FileStamp, FileSystem, Precondition, Reconciler,
    Request, Source, Start, WrittenRules,
};
use namegate_core::rules::RuleSet;
use namegate_core::snapshot::{Program, Snapshot};
use namegate_core::state::{
    CompileDeadline, Controller, Excused, FileSource, Interrupted, Options, Prepared, Report,
    Runtime,
};
use namegate_core::time::Time;
use namegate_model::{SimulatedDisk, Value, json, patched};

pub const RULE_FILE: &str = "etc/rules.json";
/// The rule file calls it `own.wasm`.
pub const MODULE_FILE: &str = "etc/own.wasm";

/// A rule set that tells by acme's label which one it is.
pub fn rules(revision: u64, patch: Value) -> Value {
    let base = json!({
        "tenants": { "acme": acme(revision), "globex": { "addresses": ["10.0.0.2"] } },
    });
    patched(&base, patch)
}

pub fn acme(revision: u64) -> Value {
    json!({ "addresses": ["10.0.0.1"], "labels": { "revision": revision.to_string() } })
}

/// A tenant that no whole set has.
pub fn own_tenant(number: u8, revision: u64) -> Value {
    patched(
        &acme(revision),
        json!({ "addresses": [format!("10.0.1.{number}")] }),
    )
}

/// With a policy whose compile is interrupted while [`Outside::is_slow`].
pub fn slow(tenant: Value) -> Value {
    patched(
        &tenant,
        json!({ "policies": [{ "name": "slow", "module": "builtin:split" }] }),
    )
}

pub fn put(name: &str, tenant: Value) -> Change {
    Change::Tenant {
        name: name.into(),
        text: Some(tenant.to_string()),
    }
}

pub fn remove(name: &str) -> Change {
    Change::Tenant {
        name: name.into(),
        text: None,
    }
}

pub fn request(change: Change) -> Request {
    request_with(change, Options::default())
}

pub fn request_with(change: Change, options: Options) -> Request {
    Request {
        change,
        options,
        precondition: Precondition::default(),
        author: Author::default(),
    }
}

pub fn needs_key() -> Value {
    let edns = json!({ "code": 65431, "key": "k" });
    let pool = json!({ "backends": ["192.0.2.1:53"], "identity": "edns", "edns": edns });
    json!({ "pools": { "keyed": pool } })
}

pub fn with_module(module: impl ToString) -> Value {
    json!({ "policies": [{ "name": "own", "module": module.to_string() }] })
}

pub fn without_globex(rules: Value) -> Value {
    patched(&rules, json!({ "tenants": { "globex": null } }))
}

pub fn pushed(rules: &Value) -> Change {
    Change::Pushed(WrittenRules {
        name: "request".into(),
        text: rules.to_string(),
        files: BTreeMap::new(),
    })
}

#[derive(Clone, Debug)]
pub enum Logged {
    Attempt(Box<Attempt>),
    NamedFileMissing,
    ResourceMissing,
}

#[derive(Clone, Debug)]
pub struct Attempt {
    pub source: String,
    pub is_retry: bool,
    pub report: Report,
}

/// All that lies outside the reconciler and outlives it, except the state directory.
#[derive(Default)]
pub struct Outside {
    /// Each with a number that changes when it does.
    files: BTreeMap<PathBuf, (Vec<u8>, u64)>,
    writes: u64,
    pub uploads: BTreeMap<Digest, Arc<[u8]>>,
    pub lacks_key: bool,
    /// No policy loads, as when the compiler cannot be started.
    pub lacks_compiler: bool,
    /// Every compile that may be interrupted is.
    pub interrupts_compiles: bool,
    /// Only the compile of a tenant's new policy is interrupted.
    pub is_slow: bool,
    /// What the workers were last given.
    pub serving: Arc<Snapshot>,
    /// How many rule sets' resources are being kept.
    pub kept_rule_sets: usize,
    pub log: Vec<Logged>,
}

#[derive(Clone, Default)]
pub struct Machine(Rc<RefCell<Outside>>);

impl Machine {
    pub fn get(&self) -> std::cell::RefMut<'_, Outside> {
        self.0.borrow_mut()
    }

    pub fn write(&self, path: &str, text: impl ToString) {
        let mut outside = self.get();
        outside.writes += 1;
        let file = (text.to_string().into_bytes(), outside.writes);
        outside.files.insert(path.into(), file);
    }

    pub fn remove(&self, path: &str) {
        self.get().files.remove(Path::new(path));
    }

    pub fn take_log(&self) -> Vec<Logged> {
        std::mem::take(&mut self.get().log)
    }

    /// What `namegate apply` of the rule file sends, after uploading the files that it names.
    pub fn send_rule_file(&self) -> Change {
        let source = Source::read(self, Path::new(RULE_FILE)).unwrap();
        self.get().uploads.extend(source.contents);
        Change::Pushed(source.written)
    }
}

impl FileSystem for Machine {
    fn read(&self, path: &Path, _: usize) -> io::Result<Vec<u8>> {
        match self.get().files.get(path) {
            Some((bytes, _)) => Ok(bytes.clone()),
            None => Err(io::ErrorKind::NotFound.into()),
        }
    }

    fn stamp(&self, path: &Path) -> Option<FileStamp> {
        Some(FileStamp {
            device: 0,
            inode: self.get().files.get(path)?.1,
            size: 0,
            changed_at: (0, 0),
        })
    }
}

impl Environment for Machine {
    fn files(&self) -> &dyn FileSystem {
        self
    }

    fn upload(&self, digest: &Digest) -> Option<Arc<[u8]>> {
        self.get().uploads.get(digest).cloned()
    }

    fn forget_upload(&mut self, digest: &Digest) {
        self.get().uploads.remove(digest);
    }

    /// It moves on by a second with each line of the log.
    fn wall_time(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(self.get().log.len() as u64)
    }

    fn timestamp(&self) -> String {
        self.get().log.len().to_string()
    }

    fn log(&mut self, event: Event<'_>) {
        let logged = match event {
            Event::Attempted {
                source,
                is_retry,
                report,
                ..
            } => Logged::Attempt(Box::new(Attempt {
                source: source.into(),
                is_retry,
                report: report.clone(),
            })),
            Event::NamedFileMissing(_) => Logged::NamedFileMissing,
            Event::ResourceMissing(_) => Logged::ResourceMissing,
        };
        self.get().log.push(logged);
    }
}

impl Runtime for Machine {
    fn prepare(
        &mut self,
        file: &str,
        rules: &RuleSet,
        excused: &Excused,
        files: FileSource<'_>,
        deadline: CompileDeadline,
    ) -> Result<Prepared, Interrupted> {
        let outside = self.get();
        let has_policy = |rules: &RuleSet, name| {
            rules
                .tenants
                .get(name)
                .is_some_and(|it| !it.policies.is_empty())
        };
        let is_slow = outside.is_slow
            && (rules.tenants.keys())
                .any(|it| has_policy(rules, it) && !has_policy(&outside.serving.rules, it));
        if (outside.interrupts_compiles || is_slow) && deadline != CompileDeadline::Restore {
            return Err(Interrupted);
        }
        let missing = |what| Diagnostic::new(file, 1, what, "").transient();
        let mut prepared = Prepared::default();
        for (name, pool) in &rules.pools {
            let Some(option) = &pool.edns else { continue };
            if outside.lacks_key {
                if !excused.pool(name) {
                    prepared.diagnostics.push(missing("no key"));
                }
            } else {
                let keys = &mut prepared.resources.keys;
                keys.insert(option.key.clone(), Arc::default());
            }
        }
        for policy in rules.all_policies() {
            if excused.policy(None, policy) {
                continue;
            }
            let is_here = rules.files().iter().all(|digest| files(digest).is_some());
            if outside.lacks_compiler || !is_here {
                prepared.diagnostics.push(missing("no policy"));
            } else {
                let program = Program {
                    handle: Arc::new(()),
                    interests: None,
                    has_joined_hook: false,
                };
                let programs = &mut prepared.resources.programs;
                programs.insert(policy.fingerprint, program);
            }
        }
        Ok(prepared)
    }

    fn publish(&mut self, snapshot: Arc<Snapshot>) -> Result<(), String> {
        self.get().serving = snapshot;
        Ok(())
    }

    fn keep_only(&mut self, rule_sets: &[&RuleSet]) {
        self.get().kept_rule_sets = rule_sets.len();
    }
}

pub struct Node {
    pub reconciler: Reconciler<SimulatedDisk, Machine, Machine>,
    pub machine: Machine,
    pub disk: SimulatedDisk,
    pub config: Config,
    pub now: Time,
}

pub fn config() -> Config {
    Config {
        rule_file: Some(RULE_FILE.into()),
        kept_rule_sets: 3,
        ..Config::default()
    }
}

impl Node {
    /// Starts on an empty disk, with `rules` in the rule file.
    pub fn new(rules: &Value, config: Config) -> Self {
        let machine = Machine::default();
        machine.write(RULE_FILE, rules);
        machine.write(MODULE_FILE, "first");
        Self::start(machine, SimulatedDisk::default(), config, Start::Fresh).unwrap()
    }

    pub fn start(
        machine: Machine,
        disk: SimulatedDisk,
        config: Config,
        start: Start,
    ) -> Result<Self, Vec<Diagnostic>> {
        machine.get().uploads.clear();
        let controller = Controller::restore(disk.clone(), machine.clone(), 0).unwrap();
        Ok(Self {
            reconciler: Reconciler::start(controller, machine.clone(), config.clone(), start)?,
            machine,
            disk,
            config,
            now: Time(0),
        })
    }

    pub fn restart_on(&mut self, disk: SimulatedDisk, start: Start) {
        *self = Self::start(self.machine.clone(), disk, self.config.clone(), start).unwrap();
    }

    pub fn restart(&mut self) {
        self.restart_on(self.disk.clone(), Start::Fresh);
    }

    pub fn push(&mut self, rules: &Value) -> Report {
        self.send(pushed(rules))
    }

    pub fn send(&mut self, change: Change) -> Report {
        self.reconciler.apply(&request(change)).unwrap()
    }

    /// The sources of the changes that were made, newest first.
    pub fn history(&self) -> Vec<String> {
        let (text, _) = self.reconciler.history();
        let made = text.entries().filter(|entry| entry.errors.is_empty());
        made.map(|entry| entry.source).collect()
    }

    /// Moves the clock to the next wake-up and polls. Gives false if there is none by `limit`.
    pub fn wake_by(&mut self, limit: Time) -> bool {
        let wake_at = self.reconciler.schedule(self.now);
        if wake_at > limit {
            return false;
        }
        self.now = self.now.max(wake_at);
        let has_worked = self.reconciler.poll(self.now);
        let next = self.reconciler.schedule(self.now);
        assert!(has_worked || next > self.now, "the driver would spin");
        true
    }

    pub fn wait(&mut self, millis: u64) {
        let end = self.now + Duration::from_millis(millis);
        while self.wake_by(end) {}
        self.now = end;
    }

    pub fn serving(&self) -> Arc<Snapshot> {
        self.machine.get().serving.clone()
    }

    pub fn revision(&self) -> u64 {
        self.revision_of("acme").unwrap()
    }

    pub fn revision_of(&self, tenant: &str) -> Option<u64> {
        let serving = self.serving();
        let (_, revision) = &serving.rules.tenants.get(tenant)?.labels[0];
        Some(revision.parse().unwrap())
    }

    pub fn is_gated(&self, tenant: &str) -> bool {
        self.serving().gated_names().contains(&tenant.into())
    }

    /// Whether the workers have every key and policy that their rules need.
    pub fn is_complete(&self) -> bool {
        let serving = self.serving();
        serving.pools.iter().all(|pool| pool.waiting_for.is_none())
            && serving.platform.iter().all(|it| it.program.is_some())
    }
}

//! Compiles modules in a child process, where a slow or greedy one can be killed, and caches the
//! result on disk.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStderr, ChildStdin, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{fs, thread};

use hashbrown::HashSet;
use namegate_core::diagnostic::ParseError;
use namegate_core::digest::Digest;
use namegate_core::state::{add_header, check_header};
use rustix::process::{Resource, Rlimit, Signal, setrlimit};
use wasmtime::component::Component;

use crate::background::Background;
use crate::contract::check_outline;
use crate::{CompiledModule, LoadError, ModuleLimits, Sandbox};

/// The hidden command that runs [`serve_parent`].
pub const COMMAND: &str = "compile-module";
/// On a busy machine, a compile may last this many times its limit of CPU time.
const WALL_TIME_FACTOR: u64 = 6;
/// How often to ask whether a module is still wanted.
const CHECK_INTERVAL: Duration = Duration::from_millis(20);
const MAX_CHILDREN: usize = 4;
const CHILD_MEMORY: u64 = 2 << 30;
/// The machine code may be this many times the largest module.
const CODE_FACTOR: u64 = 16;
const MAX_ERROR_BYTES: u64 = 4096;

pub struct Compiler {
    /// A namegate binary of this very version.
    pub program: PathBuf,
    pub cache: Option<PathBuf>,
    pub limits: ModuleLimits,
    background: Background,
}

/// What the child wrote.
#[derive(Default)]
struct ChildOutput {
    code: Vec<u8>,
    errors: String,
}

/// The child's side: a component on standard input, its machine code on standard output.
pub fn serve_parent(cpu_seconds: u64, memory_bytes: usize) -> anyhow::Result<()> {
    let limit = |value| Rlimit {
        current: Some(value),
        maximum: Some(value),
    };
    // These fail only where stricter limits hold already.
    let cpu = Rlimit {
        current: Some(cpu_seconds),
        // So that it ends by SIGXCPU. A SIGKILL could be anyone's.
        maximum: Some(cpu_seconds + 5),
    };
    let _ = setrlimit(Resource::Cpu, cpu);
    let _ = setrlimit(Resource::As, limit(CHILD_MEMORY));
    let _ = setrlimit(Resource::Core, limit(0));
    let _ = rustix::process::nice(10);
    let mut wasm = Vec::new();
    io::stdin().read_to_end(&mut wasm)?;
    // The code is compiled for the size that its memories may reach.
    let limits = ModuleLimits {
        memory_bytes,
        ..ModuleLimits::default()
    };
    let code = Sandbox::new(limits)?
        .engine
        .precompile_component(&wasm)
        .map_err(|error| anyhow::anyhow!("{error:#}"))?;
    Ok(io::stdout().write_all(&code)?)
}

impl Compiler {
    pub fn new(program: PathBuf, cache: Option<PathBuf>) -> Self {
        Self {
            program,
            cache,
            limits: ModuleLimits::default(),
            background: Background::default(),
        }
    }

    pub fn with_limits(self, limits: ModuleLimits) -> Self {
        Self { limits, ..self }
    }

    /// `keep_going` is asked now and then while the child runs.
    pub fn compile(
        &self,
        sandbox: &Sandbox,
        wasm: &[u8],
        keep_going: &dyn Fn() -> bool,
    ) -> Result<CompiledModule, LoadError> {
        check_outline(wasm, &self.limits).map_err(LoadError::Invalid)?;
        let component = self.component(sandbox, wasm, keep_going)?;
        CompiledModule::link(sandbox, wasm, &component).map_err(LoadError::Invalid)
    }

    /// Compiles on every CPU. The children have a low priority, so they take little of the time
    /// that the workers want. Once `keep_going` says no, the rest of `sources` is left out.
    pub(crate) fn compile_many<K: Send>(
        &self,
        sandbox: &Sandbox,
        mut sources: impl Iterator<Item = (K, Arc<[u8]>)>,
        keep_going: &dyn Fn() -> bool,
    ) -> Vec<(K, Result<CompiledModule, LoadError>)> {
        let at_once =
            thread::available_parallelism().map_or(1, |cpus| cpus.get().min(MAX_CHILDREN));
        let is_wanted = &AtomicBool::new(true);
        let (sender, finished) = mpsc::channel();
        let mut results = Vec::new();
        thread::scope(|scope| {
            let mut started = 0;
            loop {
                is_wanted.fetch_and(keep_going(), Relaxed);
                if started - results.len() < at_once
                    && is_wanted.load(Relaxed)
                    && let Some((key, wasm)) = sources.next()
                {
                    let sender = sender.clone();
                    scope.spawn(move || {
                        let result = self.compile(sandbox, &wasm, &|| is_wanted.load(Relaxed));
                        let _ = sender.send((key, result));
                    });
                    started += 1;
                } else if started == results.len() {
                    break;
                } else if let Ok(result) = finished.recv_timeout(CHECK_INTERVAL) {
                    results.push(result);
                }
            }
        });
        results
    }

    /// Removes the cached code of all other modules and engine versions.
    pub(crate) fn sweep(&self, sandbox: &Sandbox, in_use: impl Iterator<Item = Digest>) {
        let in_use: HashSet<Digest> = in_use.collect();
        self.background.keep_only(&in_use);
        let Some(Ok(entries)) = self.cache.as_ref().map(fs::read_dir) else {
            return;
        };
        let kept: HashSet<PathBuf> = in_use
            .iter()
            .map(|digest| cache_name(sandbox, digest).into())
            .collect();
        for entry in entries.flatten() {
            if !kept.contains(Path::new(&entry.file_name())) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }

    fn component(
        &self,
        sandbox: &Sandbox,
        wasm: &[u8],
        keep_going: &dyn Fn() -> bool,
    ) -> Result<Component, LoadError> {
        let cached = self
            .cache
            .as_ref()
            .map(|dir| dir.join(cache_name(sandbox, &Digest::of(wasm))));
        if let Some(path) = &cached
            && let Ok(file) = fs::read(path)
            && let Ok(code) = check_header("code", &file)
            && let Ok(component) = load_code(sandbox, code)
        {
            return Ok(component);
        }
        let (program, limits, source) = (self.program.clone(), self.limits, wasm.to_vec());
        let compile = move |is_wanted: &dyn Fn() -> bool| {
            Self::run_child(&program, &limits, &source, is_wanted)
        };
        let code = (self.background.run(Digest::of(wasm), compile, keep_going))
            .map_err(|error| transient(format!("could not be compiled: {error}")))??;
        // The cache only saves time, so a full disk is no failure.
        if let Some(path) = cached
            && fs::write(&path, add_header("code", &code)).is_err()
        {
            let _ = fs::remove_file(path);
        }
        load_code(sandbox, &code)
            .map_err(|error| transient(format!("could not be loaded: {error}")))
    }

    fn run_child(
        program: &Path,
        limits: &ModuleLimits,
        wasm: &[u8],
        keep_going: &dyn Fn() -> bool,
    ) -> Result<Vec<u8>, LoadError> {
        let not_compiled = |error| transient(format!("could not be compiled: {error}"));
        let mut child = Command::new(program)
            .arg(COMMAND)
            .arg(limits.compile_seconds.to_string())
            .arg(limits.memory_bytes.to_string())
            .env_clear()
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .map_err(not_compiled)?;
        let output = supervise(&mut child, limits, wasm, keep_going);
        let status = child.wait().map_err(not_compiled)?;
        let output = output?;
        let error = match status.code() {
            Some(0) => return Ok(output.code),
            Some(_) => {
                let why = output
                    .errors
                    .trim()
                    .trim_start_matches("error: ")
                    .replace('\n', " ");
                ParseError::new(
                    format!("is not a valid component: {why}"),
                    "build it again with `namegate policy build`",
                )
            }
            None if !is_own_fault(status) => {
                let cause = format!("was not compiled: the compiler was ended by {status}");
                return Err(transient(cause));
            }
            None => ParseError::new(
                format!(
                    "takes over {} s or 2 GiB to compile",
                    limits.compile_seconds
                ),
                "make it smaller, split its largest functions, or raise \
                 `limits.policy.compile_seconds` in the settings",
            ),
        };
        Err(LoadError::Invalid(error))
    }
}

/// Whether the child ended by a signal that it brings on itself, as it does at either limit.
fn is_own_fault(status: ExitStatus) -> bool {
    let own = [Signal::XCPU, Signal::ABORT, Signal::SEGV, Signal::ILL];
    own.iter()
        .any(|signal| status.signal() == Some(signal.as_raw()))
}

/// Waits for the child's output, and kills it if that is no longer wanted.
fn supervise(
    child: &mut Child,
    limits: &ModuleLimits,
    wasm: &[u8],
    keep_going: &dyn Fn() -> bool,
) -> Result<ChildOutput, LoadError> {
    let stdin = child.stdin.take().expect("it was piped");
    let stdout = child.stdout.take().expect("it was piped");
    let stderr = child.stderr.take().expect("it was piped");
    let started = Instant::now();
    let wall_seconds = WALL_TIME_FACTOR * limits.compile_seconds;
    let max_code_bytes = CODE_FACTOR * limits.module_bytes as u64;
    let (sender, receiver) = mpsc::channel();
    thread::scope(|scope| {
        let reader = thread::Builder::new().spawn_scoped(scope, move || {
            let _ = sender.send(exchange(wasm, max_code_bytes, stdin, stdout, stderr));
        });
        let error = loop {
            if reader.is_err() {
                break transient("could not be compiled: no thread could be started".into());
            }
            if let Ok(output) = receiver.recv_timeout(CHECK_INTERVAL) {
                return Ok(output);
            }
            if !keep_going() {
                break LoadError::Interrupted;
            }
            if started.elapsed() > Duration::from_secs(wall_seconds) {
                break transient(format!("was not compiled within {wall_seconds} s"));
            }
        };
        // This closes its pipes, which ends the reader that the scope waits for.
        let _ = child.kill();
        Err(error)
    })
}

/// A pipe fails only if the child has died, which its exit status tells.
fn exchange(
    wasm: &[u8],
    max_code_bytes: u64,
    mut stdin: ChildStdin,
    stdout: ChildStdout,
    stderr: ChildStderr,
) -> ChildOutput {
    let mut output = ChildOutput::default();
    let _ = stdin.write_all(wasm);
    drop(stdin);
    let _ = stdout.take(max_code_bytes).read_to_end(&mut output.code);
    let _ = stderr
        .take(MAX_ERROR_BYTES)
        .read_to_string(&mut output.errors);
    output
}

fn transient(cause: String) -> LoadError {
    LoadError::Transient(ParseError::new(
        cause,
        "see whether the machine is short of CPU, memory or descriptors",
    ))
}

fn cache_name(sandbox: &Sandbox, digest: &Digest) -> String {
    let engine = BuildHasherDefault::<DefaultHasher>::default()
        .hash_one(sandbox.engine.precompile_compatibility_hash());
    format!("{}-{engine:016x}", digest.hex())
}

#[expect(unsafe_code)]
fn load_code(sandbox: &Sandbox, code: &[u8]) -> wasmtime::Result<Component> {
    // SAFETY: `code` is what this binary's own compiler wrote: straight from the child, or
    // checksummed in a cache directory that only this process's user can write. Nothing that is
    // uploaded ever comes here.
    unsafe { Component::deserialize(&sandbox.engine, code) }
}

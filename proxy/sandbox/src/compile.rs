//! Compiles modules in a child process, where a slow or greedy one can be killed, and caches the result on disk.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use namegate_core::diagnostic::ParseError;
use namegate_core::digest::Digest;
use namegate_core::state::{add_header, check_header};
use rustix::process::{Resource, Rlimit, setrlimit};
use wasmtime::component::Component;

use crate::{
    CONTRACT_VERSION, CompiledModule, LoadError, MAX_MODULE_BYTES, Sandbox, query_hook,
    response_hook,
};

/// The hidden command that runs [`serve_parent`].
pub const COMMAND: &str = "compile-module";
const CPU_SECONDS: u64 = 10;
const WALL_TIME: Duration = Duration::from_secs(60);
const CHILD_MEMORY: u64 = 2 << 30;
const MAX_CODE_BYTES: u64 = 64 << 20;

pub struct Compiler {
    /// A namegate binary of this very version.
    pub program: PathBuf,
    pub cache: Option<PathBuf>,
}

/// The child's side: a component on standard input, its machine code on standard output.
pub fn serve_parent() -> anyhow::Result<()> {
    let limit = |value| Rlimit {
        current: Some(value),
        maximum: Some(value),
    };
    // These fail only where stricter limits hold already.
    let _ = setrlimit(Resource::Cpu, limit(CPU_SECONDS));
    let _ = setrlimit(Resource::As, limit(CHILD_MEMORY));
    let _ = setrlimit(Resource::Core, limit(0));
    let _ = rustix::process::nice(10);
    let mut wasm = Vec::new();
    io::stdin().read_to_end(&mut wasm)?;
    let code = Sandbox::new()?
        .engine
        .precompile_component(&wasm)
        .map_err(|error| anyhow::anyhow!("{error:#}"))?;
    Ok(io::stdout().write_all(&code)?)
}

impl Compiler {
    pub fn new(program: PathBuf, cache: Option<PathBuf>) -> Self {
        Self { program, cache }
    }

    /// `keep_going` is asked now and then while the child runs.
    pub fn compile(
        &self,
        sandbox: &Sandbox,
        wasm: &[u8],
        keep_going: &dyn Fn() -> bool,
    ) -> Result<CompiledModule, LoadError> {
        link(sandbox, &self.component(sandbox, wasm, keep_going)?).map_err(LoadError::Invalid)
    }

    pub fn component(
        &self,
        sandbox: &Sandbox,
        wasm: &[u8],
        keep_going: &dyn Fn() -> bool,
    ) -> Result<Component, LoadError> {
        check_outline(wasm).map_err(LoadError::Invalid)?;
        let cached = self
            .cache
            .as_ref()
            .map(|dir| dir.join(cache_name(sandbox, &Digest::of(wasm))));
        let sealed = cached
            .as_ref()
            .and_then(|path| fs::read(path).ok())
            .unwrap_or_default();
        if let Some(component) = check_header("code", &sealed)
            .ok()
            .and_then(|code| load_code(sandbox, code).ok())
        {
            return Ok(component);
        }
        let code = self.run_child(wasm, keep_going)?;
        // The cache only saves time, so a full disk is no failure.
        if let Some(path) = cached
            && fs::write(&path, add_header("code", &code)).is_err()
        {
            let _ = fs::remove_file(path);
        }
        load_code(sandbox, &code)
            .map_err(|error| transient(format!("could not be loaded: {error}")))
    }

    /// Removes the cached code of all other modules and engine versions.
    pub fn sweep(&self, sandbox: &Sandbox, in_use: impl Iterator<Item = Digest>) {
        let kept: hashbrown::HashSet<PathBuf> = in_use
            .map(|digest| cache_name(sandbox, &digest).into())
            .collect();
        for entry in self.cache.iter().flat_map(fs::read_dir).flatten().flatten() {
            if !kept.contains(Path::new(&entry.file_name())) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }

    fn run_child(&self, wasm: &[u8], keep_going: &dyn Fn() -> bool) -> Result<Vec<u8>, LoadError> {
        let mut command = Command::new(&self.program);
        command
            .arg(COMMAND)
            .env_clear()
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = command
            .spawn()
            .map_err(|error| transient(format!("could not be compiled: {error}")))?;
        let (Some(mut input), Some(output), Some(errors)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            unreachable!("all three were piped")
        };
        let (started, (done, finished)) = (Instant::now(), mpsc::channel());
        let streams = thread::scope(|scope| {
            let reader = thread::Builder::new().spawn_scoped(scope, move || {
                let (mut code, mut complaint) = (Vec::new(), String::new());
                let _ = input.write_all(wasm);
                drop(input);
                let _ = output.take(MAX_CODE_BYTES).read_to_end(&mut code);
                let _ = errors.take(4096).read_to_string(&mut complaint);
                let _ = done.send((code, complaint));
            });
            loop {
                let failure = match finished.recv_timeout(Duration::from_millis(20)) {
                    Ok(streams) => return Ok(streams),
                    Err(_) if reader.is_err() => {
                        transient("could not be compiled: no thread could be started".into())
                    }
                    Err(_) if !keep_going() => LoadError::Interrupted,
                    Err(_) if started.elapsed() > WALL_TIME => {
                        transient("was not compiled within a minute".into())
                    }
                    Err(_) => continue,
                };
                let _ = child.kill();
                return Err(failure);
            }
        });
        let status = child
            .wait()
            .map_err(|error| transient(format!("could not be compiled: {error}")))?;
        let (code, complaint) = streams?;
        let (cause, fix) = match status.code() {
            Some(0) => return Ok(code),
            Some(_) => {
                let why = complaint
                    .trim()
                    .trim_start_matches("error: ")
                    .replace('\n', " ");
                (
                    format!("is not a valid component: {why}"),
                    "build it again with `namegate policy build`",
                )
            }
            None => (
                format!("takes over {CPU_SECONDS} s or 2 GiB to compile"),
                "make it smaller, or split its largest functions",
            ),
        };
        Err(LoadError::Invalid(ParseError::new(cause, fix)))
    }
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
    // SAFETY: `code` is what this binary's own compiler wrote: straight from the child, or checksummed in the state
    // directory, which only the proxy's user can write. Nothing that is uploaded ever comes here.
    unsafe { Component::deserialize(&sandbox.engine, code) }
}

/// What can be told without a compiler.
fn check_outline(wasm: &[u8]) -> Result<(), ParseError> {
    match wasm {
        _ if wasm.len() > MAX_MODULE_BYTES => Err(ParseError::new(
            "is over 4 MiB",
            "build it in release mode, and move large data into `lists`",
        )),
        [0, b'a', b's', b'm', 1, 0, 0, 0, ..] => Err(ParseError::new(
            "is a core module, not a component",
            "turn it into one with `namegate policy build FILE.wasm`",
        )),
        [0, b'a', b's', b'm', ..] => Ok(()),
        _ => Err(ParseError::new(
            "is not WebAssembly",
            "name the .wasm file that `namegate policy build` wrote",
        )),
    }
}

/// The names of a component's imports, and of its exports.
pub fn interfaces(component: &Component) -> (Vec<String>, Vec<String>) {
    let (engine, outline) = (component.engine(), component.component_type());
    (
        outline
            .imports(engine)
            .map(|(name, _)| name.into())
            .collect(),
        outline
            .exports(engine)
            .map(|(name, _)| name.into())
            .collect(),
    )
}

/// Why a policy may not import or export `name`, if it may not.
pub fn check_interface(name: &str, is_import: bool) -> Result<(), ParseError> {
    let rebuild = format!(
        "build it against contract {CONTRACT_VERSION}, which `namegate policy new` writes out"
    );
    let release = |version: &str| {
        version
            .split('.')
            .take(2)
            .map(|part| part.parse().unwrap_or(u32::MAX))
            .collect::<Vec<u32>>()
    };
    match name
        .strip_prefix("namegate:policy/")
        .map(|rest| rest.split_once('@').map_or("none", |(_, version)| version))
    {
        Some(version)
            if release(version)[0] == 1 && release(version) <= release(CONTRACT_VERSION) =>
        {
            Ok(())
        }
        Some(version) => Err(ParseError::new(
            format!("was built for contract version {version}"),
            rebuild + ", or upgrade namegate",
        )),
        None if !is_import => Ok(()),
        None if name.starts_with("wasi") => Err(ParseError::new(
            format!("imports {name}, but a policy has no WASI"),
            "build it for wasm32-unknown-unknown, as `namegate policy build` does, and take time and randomness from the host",
        )),
        None => Err(ParseError::new(
            format!("imports {name}, which the proxy does not offer"),
            rebuild,
        )),
    }
}

pub fn link(sandbox: &Sandbox, component: &Component) -> Result<CompiledModule, ParseError> {
    let (imports, exports) = interfaces(component);
    imports
        .iter()
        .try_for_each(|name| check_interface(name, true))?;
    exports
        .iter()
        .try_for_each(|name| check_interface(name, false))?;
    let misfit = |error: wasmtime::Error| {
        let fix = "name the policy in `export_policy!`, and build it against the contract that `namegate policy new` writes out";
        ParseError::new(format!("does not fit the policy contract: {error:#}"), fix)
    };
    let linked = sandbox.linker.instantiate_pre(component).map_err(misfit)?;
    let has_response_hook = exports
        .iter()
        .any(|name| name.starts_with("namegate:policy/response-hook@"));
    let responses = has_response_hook
        .then(|| response_hook::GuestIndices::new(&linked))
        .transpose()
        .map_err(misfit)?;
    Ok(CompiledModule {
        queries: query_hook::GuestIndices::new(&linked).map_err(misfit)?,
        responses,
        linked,
    })
}

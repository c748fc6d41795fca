//! Runs each language's own tools on a project.

mod rust;

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, anyhow};
use clap::ValueEnum;

use crate::cli::output::{Failure, print_error};
use crate::error::FixableError;

/// The world in a project's `wit/world.wit`.
const WORLD: &str = "my-policy";
/// Where a project's generated types go. Each build writes them anew.
const TYPES: &str = "generated";

#[derive(Clone, Copy, Eq, PartialEq, ValueEnum)]
pub enum Language {
    Rust,
    #[value(alias = "javascript")]
    Js,
    Python,
    Go,
}

impl Language {
    pub fn of(project: &Path) -> Result<Self, Failure> {
        let manifests = [
            ("Cargo.toml", Self::Rust),
            ("go.mod", Self::Go),
            ("pyproject.toml", Self::Python),
            ("package.json", Self::Js),
        ];
        let found = manifests.iter().find(|(it, _)| project.join(it).exists());
        found.map(|(_, language)| *language).ok_or_else(|| {
            Failure::bad_input(
                format!(
                    "{} has no Cargo.toml, go.mod, pyproject.toml or package.json",
                    project.display()
                ),
                "start a project with `namegate policy new DIR --lang rust|js|python|go`",
            )
        })
    }

    /// Gives the path of a core module or a component, which may lie in `scratch`.
    pub fn build(self, project: &Path, scratch: &Path) -> Result<PathBuf, Failure> {
        let built = std::path::absolute(scratch.join("built.wasm"))?;
        let whole = &std::path::absolute(project)?;
        match self {
            Self::Rust => return rust::build(project),
            Self::Js => build_js(whole, &built)?,
            Self::Python => build_python(whole, &built)?,
            Self::Go => build_go(whole, &built)?,
        }
        Ok(built)
    }

    pub fn how_to_export(self) -> &'static str {
        match self {
            Self::Rust => "call `export_policy!`, with each hook that the policy has",
            Self::Js => "export an object, such as `queryHook`, for each hook in wit/world.wit",
            Self::Python => "define a class, such as `QueryHook`, for each hook in wit/world.wit",
            Self::Go => "call `namegate.Export` from an `init` function",
        }
    }
}

fn build_js(project: &Path, built: &Path) -> anyhow::Result<()> {
    let own = project.join("node_modules/.bin/jco");
    let jco = find_or_install(own, || {
        let mut npm = Command::new("npm");
        npm.args(["install", "--no-audit", "--no-fund"]);
        run(&mut npm, project, "install Node.js 20 or later, with npm")
    })?;
    let jco = |verb| {
        let mut command = Command::new(&jco);
        command.args([verb, "--world-name", WORLD]);
        command
    };
    let mend = "run `npm install` in the project";
    let mut types = jco("guest-types");
    types.args(["wit", "--quiet", "--out-dir", TYPES]);
    run(&mut types, project, mend)?;

    let mut build = jco("componentize");
    build
        .args(["policy.js", "--wit", "wit", "--backend", "quickjs"])
        .args(["--backend-qjs-disable-async", "--out"])
        .arg(built);
    run(&mut build, project, mend)
}

fn build_python(project: &Path, built: &Path) -> anyhow::Result<()> {
    let environment = project.join(".venv");
    let own = environment.join("bin/componentize-py");
    let tool = find_or_install(own, || {
        let install = "install Python 3.11 or later, with venv";
        run(
            Command::new("python3").args(["-m", "venv", ".venv"]),
            project,
            install,
        )?;
        let mut pip = Command::new(environment.join("bin/python"));
        pip.args(["-m", "pip", "install", "--quiet", "-r", "requirements.txt"]);
        run(&mut pip, project, install)
    })?;
    let tool = |verb| {
        let mut command = Command::new(&tool);
        command.args(["--quiet", "--wit-path", "wit", "--world", WORLD, verb]);
        if environment.is_dir() {
            command.env("VIRTUAL_ENV", &environment);
        }
        command
    };
    let mend = "remove .venv, and build again";
    // The tool writes over nothing.
    let types = project.join(TYPES).join("python");
    if types.exists() {
        std::fs::remove_dir_all(&types)
            .with_context(|| format!("{} cannot be replaced", types.display()))?;
    }
    run(tool("bindings").arg(types), project, mend)?;
    let mut build = tool("componentize");
    run(build.args(["policy", "--output"]).arg(built), project, mend)
}

fn build_go(project: &Path, built: &Path) -> anyhow::Result<()> {
    let mut go = Command::new("go");
    go.args([
        "build",
        "-buildmode=c-shared",
        "-buildvcs=false",
        "-trimpath",
    ])
    .args(["-ldflags=-s", "-o"])
    .arg(built)
    .envs([("GOOS", "wasip1"), ("GOARCH", "wasm"), ("CGO_ENABLED", "0")]);
    run(&mut go, project, "install Go 1.24 or later")
}

/// The project's `own` copy of a tool, or else the one on the path. If there is neither, `install`
/// makes the first.
fn find_or_install(
    own: PathBuf,
    install: impl FnOnce() -> anyhow::Result<()>,
) -> anyhow::Result<PathBuf> {
    if own.exists() {
        return Ok(own);
    }
    let name = own.file_name().unwrap_or_default();
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut candidates = std::env::split_paths(&path).map(|directory| directory.join(name));
    if let Some(found) = candidates.find(|candidate| candidate.is_file()) {
        return Ok(std::path::absolute(found)?);
    }
    print_error(format_args!("installing {}", own.display()));
    install()?;
    Ok(own)
}

/// All that the tool prints goes to standard error, which leaves standard output to `--json`.
fn run(command: &mut Command, project: &Path, if_missing: &str) -> anyhow::Result<()> {
    let program = Path::new(command.get_program()).file_name();
    let name = program.unwrap_or_default().display().to_string();
    let command = command.current_dir(project).stdout(std::io::stderr());
    // A tool's own stack trace would bury the mistake that it reports.
    match command.env("RUST_BACKTRACE", "0").status() {
        Ok(status) if status.success() => Ok(()),
        Ok(_) => Err(anyhow!("the build failed; {name}'s errors are above")),
        Err(error) if error.kind() == ErrorKind::NotFound => {
            Err(FixableError::new(format!("{name} is not installed"), if_missing).into())
        }
        Err(error) => Err(error).context(format!("{name} cannot be run")),
    }
}

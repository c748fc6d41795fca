//! Rust, built by cargo.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, anyhow};
use serde_json::{Value, json};

use crate::cli::output::Failure;
use crate::error::FixableError;

const TARGET: &str = "wasm32-unknown-unknown";

/// Gives the path of the core module.
pub fn build(project: &Path) -> Result<PathBuf, Failure> {
    ensure_target(project)?;
    let rustflags = format!("target.{TARGET}.rustflags={}", json!(path_remaps()));
    let built = Command::new("cargo")
        .args(["build", "--release", "--target", TARGET])
        .arg("--message-format=json-render-diagnostics")
        .args(["--config", &rustflags])
        .current_dir(project)
        .stderr(Stdio::inherit())
        .output()
        .context("cargo cannot be run")?;
    if !built.status.success() {
        return Err(anyhow!("the build failed; cargo's errors are above").into());
    }
    let messages = serde_json::Deserializer::from_slice(&built.stdout)
        .into_iter::<Value>()
        .flatten();
    let files = messages.flat_map(|mut message| {
        serde_json::from_value::<Vec<PathBuf>>(message["filenames"].take()).unwrap_or_default()
    });
    let module = files
        .filter(|file| {
            file.extension()
                .is_some_and(|extension| extension == "wasm")
        })
        .last();
    module.ok_or_else(|| {
        Failure::bad_input(
            "the build made no .wasm file",
            "set crate-type = [\"cdylib\"] under [lib]",
        )
    })
}

fn ensure_target(project: &Path) -> Result<(), Failure> {
    let run = |program: &str, arguments: &[&str]| {
        Command::new(program)
            .args(arguments)
            .current_dir(project)
            .stderr(Stdio::inherit())
            .output()
    };
    let library = run("rustc", &["--print", "target-libdir", "--target", TARGET])
        .map_err(|_| FixableError::new("Rust is not installed", "see https://rustup.rs"))?;
    let is_there = Path::new(String::from_utf8_lossy(&library.stdout).trim()).is_dir()
        || run("rustup", &["target", "add", TARGET]).is_ok_and(|added| added.status.success());
    if !is_there {
        let fix = format!("rustup target add {TARGET}");
        return Err(FixableError::new(format!("this Rust cannot build for {TARGET}"), fix).into());
    }
    Ok(())
}

/// Panic messages hold source paths, which must not tell whoever gets the module where its author
/// keeps things.
fn path_remaps() -> Vec<String> {
    let cargo_home = std::env::var_os("CARGO_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(std::env::home_dir()?.join(".cargo")));
    let Some(cargo_home) = cargo_home else {
        return Vec::new();
    };
    let remap = |place: &Path| format!("--remap-path-prefix={}=crates", place.display());
    let mut remaps = vec![remap(&cargo_home)];
    if let Ok(registries) = std::fs::read_dir(cargo_home.join("registry/src")) {
        remaps.extend(registries.flatten().map(|registry| remap(&registry.path())));
    }
    remaps
}

//! `namegate policy new` and `namegate policy build`.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, anyhow};
use namegate_core::digest::Digest;
use namegate_sandbox::{CONTRACT, CONTRACT_VERSION};
use serde_json::{Value, json};
use wit_component::{ComponentEncoder, StringEncoding};

use super::harness;
use crate::cli::output::{Exit, Failure, Output};
use crate::cli::{Outcome, files};
use crate::error::FixableError;

const TARGET: &str = "wasm32-unknown-unknown";
const EARLIER_VERSIONS: [&str; 1] = ["1.0.0"];

macro_rules! asset {
    ($path:literal) => {
        include_str!(concat!("../../../assets/", $path))
    };
}

pub fn new_project(directory: &Path, output: Output) -> Outcome {
    let folder = std::path::absolute(directory)?
        .file_name()
        .map(|name| name.to_string_lossy().to_lowercase())
        .unwrap_or_default();
    let name = folder.replace(|character: char| !character.is_ascii_alphanumeric(), "-");
    let manifest =
        asset!("new-policy/manifest.toml").replace("POLICY_NAME", &format!("policy-{name}"));
    let all = [
        ("Cargo.toml", &*manifest),
        ("src/lib.rs", asset!("new-policy/lib.rs")),
        ("cases.toml", asset!("new-policy/cases.toml")),
        (".gitignore", "/target\n/policy.wasm\n"),
        ("sdk/Cargo.toml", asset!("sdk.toml")),
        ("sdk/src/lib.rs", asset!("sdk/lib.rs")),
        ("sdk/src/dns.rs", asset!("sdk/dns.rs")),
        ("sdk/src/glue.rs", asset!("sdk/glue.rs")),
        ("sdk/src/host.rs", asset!("sdk/host.rs")),
        ("sdk/src/name.rs", asset!("sdk/name.rs")),
        ("sdk/src/reader.rs", asset!("sdk/reader.rs")),
        ("sdk/src/settings.rs", asset!("sdk/settings.rs")),
        ("sdk/wit/policy.wit", CONTRACT),
    ];
    let written = files::write_new(directory, &all)?;
    output.show(&json!({ "written": written }), || {
        let directory = directory.display();
        vec![
            format!(
                "The policy is {directory}/src/lib.rs, and its cases are \
                 {directory}/cases.toml. Next:\n"
            ),
            format!("  cd {directory}\n  namegate policy build\n  namegate policy test"),
        ]
    });
    Ok(Exit::Done)
}

pub fn build(source: &Path, target: Option<PathBuf>, output: Output) -> Outcome {
    let (core_path, home) = if source.is_dir() {
        (cargo_build(source)?, source)
    } else {
        (source.into(), source.parent().unwrap_or(source))
    };
    let shown = core_path.display().to_string();
    let target = target.unwrap_or_else(|| home.join(harness::DEFAULT_MODULE));
    if is_same_file(&target, &core_path) {
        return Err(Failure::bad_input(
            format!("the component would overwrite {shown}"),
            "name another file with --output",
        ));
    }
    let module = harness::read_module(&shown)?;
    let fix = if mentions(&module, "wasi_snapshot") || mentions(&module, "wasi:") {
        "a policy has no WASI: build for wasm32-unknown-unknown"
    } else {
        "export what wit/policy.wit asks for; in Rust, call `export_policy!`"
    };
    let component = componentise(module).map_err(|error| {
        Failure::bad_input(format!("{shown} cannot be made a policy: {error:#}"), fix)
    })?;
    harness::compile(&shown, &component)?;
    // A proxy that watches the file never sees half of it.
    let beside = target.with_extension("wasm.new");
    std::fs::write(&beside, &component)
        .and_then(|()| std::fs::rename(&beside, &target))
        .with_context(|| format!("{} cannot be written", target.display()))?;
    let digest = Digest::of(&component);
    let result = json!({ "module": target, "bytes": component.len(), "digest": digest });
    output.show(&result, || {
        let size = component.len().div_ceil(1024);
        vec![format!("built {} ({size} KiB, {digest})", target.display())]
    });
    Ok(Exit::Done)
}

fn is_same_file(a: &Path, b: &Path) -> bool {
    match (a.canonicalize(), b.canonicalize()) {
        (Ok(a), Ok(b)) => a == b,
        _ => false,
    }
}

/// Whether `name` is among a module's bytes, as those of its imports, exports and sections are.
fn mentions(module: &[u8], name: &str) -> bool {
    module
        .windows(name.len())
        .any(|window| window == name.as_bytes())
}

fn componentise(mut module: Vec<u8>) -> anyhow::Result<Vec<u8>> {
    // A module from a toolchain that knows nothing of components does not name its world.
    if !mentions(&module, "component-type") {
        embed_worlds(&mut module)?;
    }
    ComponentEncoder::default()
        .validate(true)
        .module(&module)?
        .encode()
}

/// Tells the version of the contract, and the hooks, from the names that the module exports.
fn embed_worlds(module: &mut Vec<u8>) -> anyhow::Result<()> {
    // The contract only grows, so under an earlier version's name it still describes that version.
    let version = EARLIER_VERSIONS
        .into_iter()
        .find(|version| mentions(module, &format!("namegate:policy/query-hook@{version}#")))
        .unwrap_or(CONTRACT_VERSION);
    let text = CONTRACT.replace(&format!("@{CONTRACT_VERSION};"), &format!("@{version};"));
    let mut worlds = vec!["policy"];
    for (hook, world) in [("response-hook", "responses"), ("alias-hook", "aliases")] {
        if mentions(module, &format!("namegate:policy/{hook}@")) {
            worlds.push(world);
        }
    }
    let mut contract = wit_parser::Resolve::default();
    let package = contract.push_str("policy.wit", &text)?;
    for world in worlds {
        let world = contract.select_world(&[package], Some(world))?;
        wit_component::embed_component_metadata(module, &contract, world, StringEncoding::UTF8)?;
    }
    Ok(())
}

/// Gives the path of the core module.
fn cargo_build(project: &Path) -> Result<PathBuf, Failure> {
    if !project.join("Cargo.toml").exists() {
        return Err(Failure::bad_input(
            format!("{} has no Cargo.toml", project.display()),
            "start a project with `namegate policy new DIR`",
        ));
    }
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

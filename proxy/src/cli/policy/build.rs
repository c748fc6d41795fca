//! `namegate policy build`.

use std::path::{Path, PathBuf};

use anyhow::Context;
use namegate_core::digest::Digest;
use namegate_sandbox::{CONTRACT, CONTRACT_VERSION};
use serde_json::json;
use wasi_preview1_component_adapter_provider::{
    WASI_SNAPSHOT_PREVIEW1_ADAPTER_NAME, WASI_SNAPSHOT_PREVIEW1_REACTOR_ADAPTER,
};
use wit_component::{ComponentEncoder, StringEncoding};

use super::loader::Loader;
use super::toolchains::Language;
use super::{harness, stubs};
use crate::cli::Outcome;
use crate::cli::output::{self, Exit, Failure, Output};

const EARLIER_VERSIONS: [&str; 1] = ["1.0.0"];
const CORE_MODULE_HEADER: &[u8] = b"\0asm\x01\0\0\0";

/// The folder that holds what belongs to `source`, which is a folder or a file.
pub fn home_of(source: &Path) -> &Path {
    if source.is_dir() {
        return source;
    }
    source.parent().unwrap_or(source)
}

pub fn build(source: &Path, target: Option<PathBuf>, loader: &Loader, output: Output) -> Outcome {
    let target = target.unwrap_or_else(|| home_of(source).join(harness::DEFAULT_MODULE));
    let scratch = tempfile::tempdir()?;
    let language = source.is_dir().then(|| Language::of(source)).transpose()?;
    let (built, shown) = match language {
        Some(language) => (language.build(source, scratch.path())?, "the policy".into()),
        None => (source.into(), source.display().to_string()),
    };
    if is_same_file(&target, &built) {
        return Err(Failure::bad_input(
            format!("the component would overwrite {}", built.display()),
            "name another file with --output",
        ));
    }
    let module = harness::read_module(&built.display().to_string())?;
    let (component, stubbed) = componentise(module).and_then(stubs::add).map_err(|error| {
        let fix = language.map_or(
            "export what wit/policy.wit asks for, and import nothing but the contract and WASI",
            Language::how_to_export,
        );
        Failure::bad_input(format!("{shown} cannot be made a policy: {error:#}"), fix)
    })?;
    loader.start(&shown, &component)?;
    save(&target, &component)?;
    // These are no news in a project: every runtime imports them.
    if language.is_none() && !stubbed.is_empty() {
        output::print_warnings(&[format!(
            "a policy has no files, network or environment, so these are now stubs: {}",
            stubbed.join(", ")
        )]);
    }
    let digest = Digest::of(&component);
    let result = json!({
        "module": target,
        "bytes": component.len(),
        "digest": digest,
        "stubbed": stubbed,
    });
    output.show(&result, || {
        let size = component.len().div_ceil(1024);
        vec![format!("built {} ({size} KiB, {digest})", target.display())]
    });
    Ok(Exit::Done)
}

/// A proxy that watches the file never sees half of it.
pub fn save(target: &Path, component: &[u8]) -> anyhow::Result<()> {
    let beside = target.with_extension("wasm.new");
    std::fs::write(&beside, component)
        .and_then(|()| std::fs::rename(&beside, target))
        .with_context(|| format!("{} cannot be written", target.display()))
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
    anyhow::ensure!(module.starts_with(b"\0asm"), "it is not WebAssembly");
    if !module.starts_with(CORE_MODULE_HEADER) {
        return Ok(module);
    }
    // A module from a toolchain that knows nothing of components does not name its world.
    if !mentions(&module, "component-type") {
        embed_worlds(&mut module)?;
    }
    let mut encoder = ComponentEncoder::default().validate(true).module(&module)?;
    if mentions(&module, WASI_SNAPSHOT_PREVIEW1_ADAPTER_NAME) {
        encoder = encoder.adapter(
            WASI_SNAPSHOT_PREVIEW1_ADAPTER_NAME,
            WASI_SNAPSHOT_PREVIEW1_REACTOR_ADAPTER,
        )?;
    }
    encoder.encode()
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

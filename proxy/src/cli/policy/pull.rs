//! `namegate policy pull`: a module from an OCI registry. The digest that was asked for covers the
//! manifest, and the manifest covers the module, so the registry need not be trusted.

use std::path::PathBuf;

use anyhow::anyhow;
use namegate_core::diagnostic::printable;
use namegate_core::digest::Digest;
use serde::Deserialize;
use serde_json::json;

use super::build;
use super::loader::Loader;
use super::registry::{Reference, Registry};
use crate::cli::Outcome;
use crate::cli::output::{Exit, Failure, Output};

const MAX_MANIFEST_BYTES: usize = 1 << 20;

#[derive(Deserialize)]
struct Manifest {
    layers: Vec<Layer>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Layer {
    media_type: String,
    digest: String,
    size: usize,
}

pub async fn pull(
    reference: &Reference,
    target: Option<PathBuf>,
    loader: &Loader,
    output: Output,
) -> Outcome {
    let mut registry = Registry::new(reference);
    let Some(pin) = reference.digest else {
        let manifest = registry.get("manifests", &reference.tag, MAX_MANIFEST_BYTES);
        let digest = Digest::of(&manifest.await?);
        return Err(Failure::bad_input(
            format!("{reference} is not pinned, and a tag can be moved"),
            format!("if what it names now is what you want, pull {reference}@{digest}"),
        ));
    };
    let manifest = fetch(&mut registry, "manifests", pin, MAX_MANIFEST_BYTES).await?;
    let (digest, size) = find_module(&manifest).map_err(|cause| {
        Failure::bad_input(
            format!("{reference} {cause}"),
            "name an artifact that has one layer of the type application/wasm",
        )
    })?;
    let limit = loader.limits.module_bytes;
    if size > limit {
        return Err(Failure::bad_input(
            format!("{reference} is over {} MiB", limit >> 20),
            "raise `limits.policy.module_mb` in the settings",
        ));
    }
    let module = fetch(&mut registry, "blobs", digest, size).await?;
    loader.start(&reference.to_string(), &module)?;

    let name = reference.repository.rsplit('/').next().unwrap_or_default();
    let target = target.unwrap_or_else(|| format!("{name}.wasm").into());
    build::save(&target, &module)?;
    let result = json!({ "module": target, "bytes": size, "digest": digest, "manifest": pin });
    output.show(&result, || {
        vec![
            format!("pulled {} KiB. In a rule set:\n", size.div_ceil(1024)),
            format!("  module = {}", json!(target)),
            format!("  sha256 = \"{}\"", digest.hex()),
        ]
    });
    Ok(Exit::Done)
}

async fn fetch(
    registry: &mut Registry<'_>,
    kind: &str,
    digest: Digest,
    limit: usize,
) -> anyhow::Result<Vec<u8>> {
    let bytes = registry.get(kind, &digest.to_string(), limit).await?;
    match Digest::of(&bytes) {
        actual if actual == digest => Ok(bytes),
        actual => Err(anyhow!(
            "the registry was asked for {digest} and sent {actual}, so nothing was written"
        )),
    }
}

/// The digest and the size of the one layer that is WebAssembly.
fn find_module(manifest: &[u8]) -> Result<(Digest, usize), String> {
    let manifest: Manifest = serde_json::from_slice(manifest)
        .map_err(|error| printable(&format!("is not an artifact's manifest: {error}")))?;
    let is_wasm = |layer: &&Layer| {
        layer.media_type == "application/wasm" || layer.media_type.ends_with("+wasm")
    };
    let modules: Vec<&Layer> = manifest.layers.iter().filter(is_wasm).collect();
    let [layer] = modules[..] else {
        return Err(format!("has {} layers of WebAssembly", modules.len()));
    };
    match layer.digest.parse() {
        Ok(digest) => Ok((digest, layer.size)),
        Err(_) => Err("names its layer by something other than SHA-256".into()),
    }
}

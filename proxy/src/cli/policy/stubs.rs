//! Language runtimes import files, sockets and the environment whether or not a policy uses them,
//! and the proxy refuses such imports. This satisfies them inside the component instead.

use std::fmt::Write;

use anyhow::bail;
use namegate_sandbox::offers_wasi;
use wasm_compose::composer::ComponentComposer;
use wasm_compose::config::Config;
use wit_component::{ComponentEncoder, DecodedWasm, StringEncoding};
use wit_parser::abi::{AbiVariant, WasmType};
use wit_parser::{Function, Resolve, Type, TypeDefKind, WorldId, WorldItem};

/// Gives the component, and the names of the interfaces that it no longer imports.
pub fn add(component: Vec<u8>) -> anyhow::Result<(Vec<u8>, Vec<String>)> {
    let DecodedWasm::Component(mut resolve, world) = wit_component::decode(&component)? else {
        bail!("it holds only WIT, and no code");
    };
    let mut stubbed = resolve.worlds[world].imports.clone();
    stubbed.retain(|key, _| {
        let name = resolve.name_world_key(key);
        name.starts_with("wasi:") && !offers_wasi(&name)
    });
    if stubbed.is_empty() {
        return Ok((component, Vec::new()));
    }
    let names = stubbed.keys().map(|key| resolve.name_world_key(key));
    let names = names.collect();

    // The stubs' world exports those interfaces, and imports the rest for their types.
    let outline = &mut resolve.worlds[world];
    outline.imports.retain(|key, _| !stubbed.contains_key(key));
    outline.exports = stubbed;
    let stubs = implement(&resolve, world)?;
    Ok((compose(&component, &stubs)?, names))
}

fn implement(resolve: &Resolve, world: WorldId) -> anyhow::Result<Vec<u8>> {
    let mut text = String::from(
        r#"(module (memory (export "memory") 1)
           (func (export "cabi_realloc") (param i32 i32 i32 i32) (result i32) unreachable)"#,
    );
    for (key, item) in &resolve.worlds[world].exports {
        let WorldItem::Interface { id, .. } = item else {
            continue;
        };
        for (name, function) in &resolve.interfaces[*id].functions {
            let signature = resolve.wasm_signature(AbiVariant::GuestExport, function);
            // Address 0 holds zeros, which read as an empty list or as `none`.
            let body = if may_give_nothing(resolve, function) {
                "i32.const 0"
            } else {
                "unreachable"
            };
            write!(
                text,
                r#"(func (export "{}#{name}") (param {}) (result {}) {body})"#,
                resolve.name_world_key(key),
                core_types(&signature.params),
                core_types(&signature.results),
            )?;
        }
    }
    let mut module = wat::parse_str(text + ")")?;
    wit_component::embed_component_metadata(&mut module, resolve, world, StringEncoding::UTF8)?;
    ComponentEncoder::default().module(&module)?.encode()
}

/// As those that give the environment, the open folders and the terminal do.
fn may_give_nothing(resolve: &Resolve, function: &Function) -> bool {
    let Some(Type::Id(result)) = function.result else {
        return false;
    };
    matches!(
        resolve.types[result].kind,
        TypeDefKind::List(_) | TypeDefKind::Option(_)
    )
}

fn core_types(types: &[WasmType]) -> String {
    let name = |it: &WasmType| match it {
        WasmType::I32 | WasmType::Pointer | WasmType::Length => "i32",
        WasmType::I64 | WasmType::PointerOrI64 => "i64",
        WasmType::F32 => "f32",
        WasmType::F64 => "f64",
    };
    types.iter().map(name).collect::<Vec<_>>().join(" ")
}

fn compose(component: &[u8], stubs: &[u8]) -> anyhow::Result<Vec<u8>> {
    // The composer reads only files.
    let directory = tempfile::tempdir()?;
    let root = directory.path().join("policy.wasm");
    std::fs::write(&root, component)?;
    std::fs::write(directory.path().join("stubs.wasm"), stubs)?;
    let config = Config {
        dir: directory.path().into(),
        definitions: vec!["stubs.wasm".into()],
        ..Config::default()
    };
    ComponentComposer::new(&root, &config).compose()
}

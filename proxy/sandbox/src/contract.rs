//! Checks that a component fits the contract, and links it to the host.

use namegate_core::diagnostic::ParseError;
use wasmtime::component::types::ComponentItem;
use wasmtime::component::{Component, InstancePre};

use crate::compact;
use crate::host::HostState;
use crate::{Sandbox, alias_hook, query_hook, response_hook};

pub const CONTRACT: &str = include_str!("../assets/wit/policy.wit");
pub const CONTRACT_VERSION: &str = "1.1.0";
pub const MAX_MODULE_BYTES: usize = 4 << 20;

/// A component that compiled, and that fits the contract.
pub struct CompiledModule {
    pub interfaces: Interfaces,
    pub(crate) linked: InstancePre<HostState>,
    pub(crate) query_hook: query_hook::GuestIndices,
    pub(crate) response_hook: Option<response_hook::GuestIndices>,
    pub(crate) alias_hook: Option<alias_hook::GuestIndices>,
    pub(crate) compact: Option<compact::Indices>,
}

/// The full names of what a component imports and exports.
pub struct Interfaces {
    pub imports: Vec<String>,
    pub exports: Vec<String>,
    /// Whether it imports the host's `ask`.
    pub can_ask: bool,
    /// Whether it imports the host's `client-question`.
    pub can_see_question: bool,
}

impl CompiledModule {
    pub(crate) fn link(sandbox: &Sandbox, component: &Component) -> Result<Self, ParseError> {
        let interfaces = Interfaces::of(component);
        interfaces.check()?;
        Self::link_checked(sandbox, component, interfaces).map_err(|error| {
            ParseError::new(
                format!("does not fit the policy contract: {error:#}"),
                "name the policy in `export_policy!`, and build it against the contract that \
                 `namegate policy new` writes out",
            )
        })
    }

    fn link_checked(
        sandbox: &Sandbox,
        component: &Component,
        interfaces: Interfaces,
    ) -> wasmtime::Result<Self> {
        let linked = sandbox.linker.instantiate_pre(component)?;
        let mut response_hook = None;
        if interfaces.hooks().contains(&"response") {
            response_hook = Some(response_hook::GuestIndices::new(&linked)?);
        }
        let mut alias_hook = None;
        if interfaces.hooks().contains(&"alias") {
            alias_hook = Some(alias_hook::GuestIndices::new(&linked)?);
        }
        let is_compact =
            |name: &&String| split_name(name).is_some_and(|(it, _)| it == "compact-calls");
        let compact = interfaces.exports.iter().find(is_compact);
        Ok(Self {
            compact: compact
                .map(|name| compact::Indices::new(component, name))
                .transpose()?,
            interfaces,
            alias_hook,
            query_hook: query_hook::GuestIndices::new(&linked)?,
            response_hook,
            linked,
        })
    }
}

impl Interfaces {
    /// Like `query` for the export `namegate:policy/query-hook@1.0.0`.
    pub fn hooks(&self) -> Vec<&str> {
        self.exports
            .iter()
            .filter_map(|name| split_name(name)?.0.strip_suffix("-hook"))
            .collect()
    }

    /// The version of the contract that the component was built against.
    pub fn contract_version(&self) -> Option<&str> {
        self.exports
            .iter()
            .filter_map(|name| split_name(name))
            .find(|(interface, _)| *interface == "query-hook")
            .map(|(_, version)| version)
    }

    fn of(component: &Component) -> Self {
        let engine = component.engine();
        let outline = component.component_type();
        let imports = |function| {
            outline.imports(engine).any(|(_, import)| match import.ty {
                ComponentItem::ComponentInstance(it) => it.get_export(engine, function).is_some(),
                _ => false,
            })
        };
        Self {
            can_ask: imports("ask"),
            can_see_question: imports("client-question"),
            imports: outline
                .imports(engine)
                .map(|(name, _)| name.into())
                .collect(),
            exports: outline
                .exports(engine)
                .map(|(name, _)| name.into())
                .collect(),
        }
    }

    fn check(&self) -> Result<(), ParseError> {
        for name in &self.imports {
            match split_name(name) {
                Some((_, version)) => check_version(version)?,
                None => return Err(unknown_import(name)),
            }
        }
        for (_, version) in self.exports.iter().filter_map(|name| split_name(name)) {
            check_version(version)?;
        }
        Ok(())
    }
}

/// What can be told without a compiler.
pub(crate) fn check_outline(wasm: &[u8]) -> Result<(), ParseError> {
    if wasm.len() > MAX_MODULE_BYTES {
        return Err(ParseError::new(
            "is over 4 MiB",
            "build it in release mode, and move large data into `lists`",
        ));
    }
    match wasm {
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

/// The interface and the version in a full name. `None` if it is not of the contract's package.
fn split_name(name: &str) -> Option<(&str, &str)> {
    let rest = name.strip_prefix("namegate:policy/")?;
    Some(rest.split_once('@').unwrap_or((rest, "none")))
}

/// Every earlier 1.x is a subset of this contract.
fn check_version(version: &str) -> Result<(), ParseError> {
    let major_and_minor = |version: &str| -> Vec<u32> {
        let parts = version.split('.').take(2);
        parts.map(|part| part.parse().unwrap_or(u32::MAX)).collect()
    };
    let built_for = major_and_minor(version);
    if built_for[0] == 1 && built_for <= major_and_minor(CONTRACT_VERSION) {
        return Ok(());
    }
    Err(ParseError::new(
        format!("was built for contract version {version}"),
        format!("{}, or upgrade namegate", how_to_rebuild()),
    ))
}

fn unknown_import(name: &str) -> ParseError {
    if name.starts_with("wasi") {
        return ParseError::new(
            format!("imports {name}, but a policy has no WASI"),
            "build it for wasm32-unknown-unknown, as `namegate policy build` does, and take time \
             and randomness from the host",
        );
    }
    ParseError::new(
        format!("imports {name}, which the proxy does not offer"),
        how_to_rebuild(),
    )
}

fn how_to_rebuild() -> String {
    format!("build it against contract {CONTRACT_VERSION}, which `namegate policy new` writes out")
}

//! Checks that a component fits the contract, and links it to the host.

use namegate_core::diagnostic::ParseError;
use wasmtime::component::types::ComponentItem;
use wasmtime::component::{Component, InstancePre};

use crate::compact;
use crate::host::HostState;
use crate::limits::{self, Limiter};
use crate::{ModuleLimits, Sandbox, alias_hook, offers_wasi, query_hook, response_hook};

pub const CONTRACT: &str = include_str!("../assets/wit/policy.wit");
pub const CONTRACT_VERSION: &str = "1.1.0";

/// A component that compiled, and that fits the contract.
pub struct CompiledModule {
    pub interfaces: Interfaces,
    pub(crate) limits: ModuleLimits,
    pub(crate) memories: usize,
    max_core_instances: usize,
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
    pub(crate) fn link(
        sandbox: &Sandbox,
        wasm: &[u8],
        component: &Component,
    ) -> Result<Self, ParseError> {
        let interfaces = Interfaces::of(component);
        interfaces.check()?;
        Self::link_checked(sandbox, wasm, component, interfaces).map_err(|error| {
            ParseError::new(
                format!("does not fit the policy contract: {error:#}"),
                "export its hooks as a project from `namegate policy new` does (in Rust, with \
                 `export_policy!`), and build it against that project's contract",
            )
        })
    }

    pub(crate) fn limiter(&self) -> Limiter {
        Limiter::new(&self.limits, self.max_core_instances)
    }

    fn link_checked(
        sandbox: &Sandbox,
        wasm: &[u8],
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
            limits: sandbox.limits,
            memories: limits::count_memories(component),
            max_core_instances: limits::max_core_instances(wasm, &sandbox.limits),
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
                None if offers_wasi(name) => {}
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
pub(crate) fn check_outline(wasm: &[u8], limits: &ModuleLimits) -> Result<(), ParseError> {
    if wasm.len() > limits.module_bytes {
        return Err(ParseError::new(
            format!("is over {} MiB", limits.module_bytes >> 20),
            format!(
                "make it smaller and move large data into `lists`, or raise \
                 `limits.policy.module_mb` in the settings to {}",
                wasm.len().div_ceil(1 << 20)
            ),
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
            format!(
                "imports {name}, but a policy has no WASI beyond the clocks, random numbers and \
                 output of 0.2: no files, network or environment"
            ),
            "if it is only the language's runtime that imports it, remove that with \
             `namegate policy build FILE.wasm --output policy.wasm`",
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

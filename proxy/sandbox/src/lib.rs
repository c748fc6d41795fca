//! Runs policies in WebAssembly, under limits on fuel, memory and stack.

pub mod compile;
mod host;
mod instance;
mod module_cache;
mod runner;

use std::sync::Arc;

use namegate_core::list::List;
use namegate_core::rules::{Builtin, ConfigName, Settings};
use wasmtime::component::{HasSelf, InstancePre, Linker};
use wasmtime::{Config, Engine, OperatorCost};

use self::bindings::exports::namegate::policy::{query_hook, response_hook};
use self::host::HostState;
pub use self::module_cache::{LoadError, ModuleCache};
pub use self::runner::{Clocks, Runner, Step, Tracing};

mod bindings {
    wasmtime::component::bindgen!({ path: "assets/wit", world: "policy-with-responses", imports: { default: trappable } });
}

pub const CONTRACT: &str = include_str!("../assets/wit/policy.wit");
pub const CONTRACT_VERSION: &str = "1.0.0";

pub const MAX_MODULE_BYTES: usize = 4 << 20;
/// About 50 µs.
pub const QUERY_FUEL: u64 = 200_000;
const FUEL_PER_RECORD: u64 = 4_000;
const START_FUEL: u64 = 20_000_000;
const MEMORY_BYTES: usize = 16 << 20;
const STACK_BYTES: usize = 256 << 10;
/// The most that one verdict or one call to the host may copy out of a policy.
const TRANSFER_BYTES: usize = 128 << 10;

pub struct Sandbox {
    engine: Engine,
    linker: Linker<HostState>,
}

impl Sandbox {
    pub fn new() -> anyhow::Result<Self> {
        Self::build().map_err(|error| anyhow::anyhow!("the sandbox cannot start: {error:#}"))
    }

    fn build() -> wasmtime::Result<Self> {
        let mut config = Config::new();
        config
            .consume_fuel(true)
            .operator_cost(operator_cost())
            .max_wasm_stack(STACK_BYTES)
            .wasm_backtrace_max_frames(None);
        // The default reserves 4 GiB of addresses for each instance, and there may be ten thousand.
        config
            .memory_reservation(MEMORY_BYTES as u64)
            .memory_guard_size(64 << 10)
            .memory_may_move(false);
        config
            .guard_before_linear_memory(false)
            .native_unwind_info(false)
            .generate_address_map(false);
        let engine = Engine::new(&config)?;
        let mut linker = Linker::new(&engine);
        bindings::PolicyWithResponses::add_to_linker::<_, HasSelf<_>>(&mut linker, |state| state)?;
        Ok(Self { engine, linker })
    }
}

/// These leave the compiled code for the runtime, and take hundreds of times as long as other instructions.
fn operator_cost() -> OperatorCost {
    let mut cost = OperatorCost::new();
    [
        cost.RefFunc,
        cost.MemoryGrow,
        cost.MemoryInit,
        cost.DataDrop,
        cost.variable.memory_grow_per_page,
    ] = [u8::MAX; _];
    [
        cost.TableGrow,
        cost.TableCopy,
        cost.TableFill,
        cost.TableInit,
        cost.ElemDrop,
    ] = [u8::MAX; _];
    [
        cost.MemoryCopy,
        cost.MemoryFill,
        cost.variable.table_copy_per_element,
        cost.variable.table_init_per_element,
    ] = [32; _];
    cost
}

/// A component that compiled, and that fits the contract.
pub struct CompiledModule {
    linked: InstancePre<HostState>,
    queries: query_hook::GuestIndices,
    responses: Option<response_hook::GuestIndices>,
}

/// All that an instance is made from. A [`namegate_core::snapshot::Program`]'s handle holds one.
struct ConfiguredPolicy {
    /// Never reused.
    serial: u64,
    compiled: Arc<CompiledModule>,
    settings: Settings,
    lists: Vec<(ConfigName, Arc<List>)>,
}

pub fn builtin_bytes(module: Builtin) -> &'static [u8] {
    match module {
        Builtin::Router => include_bytes!("../assets/built/router.wasm"),
        Builtin::Blocklist => include_bytes!("../assets/built/blocklist.wasm"),
        Builtin::Records => include_bytes!("../assets/built/records.wasm"),
        Builtin::RateLimit => include_bytes!("../assets/built/rate-limit.wasm"),
        Builtin::Split => include_bytes!("../assets/built/split.wasm"),
        Builtin::RebindGuard => include_bytes!("../assets/built/rebind-guard.wasm"),
    }
}

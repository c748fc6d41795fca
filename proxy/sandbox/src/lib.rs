//! Runs namegate's policies in WebAssembly, under limits on fuel, memory and stack.
//!
//! [`ModuleCache`] loads the policies of a rule set. Workers call them through a [`Runner`], and
//! the tools through a [`Tracer`].
//!
//! This library exists for the `namegate` binary. It is not a stable interface.

mod background;
mod compact;
pub mod compile;
mod contract;
mod convert;
mod host;
mod instance;
mod instances;
mod limits;
mod list_cache;
mod module_cache;
mod patterns;
mod runner;
mod running;
mod settings_errors;
mod tracer;
mod wasi;

use std::sync::Arc;

use namegate_core::ids::PolicySerial;
use namegate_core::list::List;
use namegate_core::rules::{Builtin, ConfigName, Settings};
use namegate_core::snapshot::CompiledPolicy;
use namegate_core::verdict::{FailureKind, PolicyFailure};
use wasmtime::component::{HasSelf, Linker};
use wasmtime::{Config, Engine, OperatorCost};

use self::bindings::exports::namegate::policy::{alias_hook, query_hook, response_hook};
pub use self::contract::{CONTRACT, CONTRACT_VERSION, CompiledModule, Interfaces};
pub use self::host::Effects;
use self::host::HostState;
pub use self::instance::HookKind;
pub use self::limits::ModuleLimits;
pub use self::module_cache::{LoadError, LoadedPolicy, ModuleCache};
use self::patterns::Patterns;
pub use self::runner::{Clocks, Runner};
pub use self::running::InstanceLimits;
pub use self::settings_errors::SettingsMistake;
pub use self::tracer::{Step, Tracer};
pub use self::wasi::offers_wasi;

mod bindings {
    wasmtime::component::bindgen!({
        path: "assets/wit",
        world: "policy-with-all-hooks",
        imports: { default: trappable },
    });
}

/// JavaScript and Python take over 40,000 to read a record and to give it back.
const FUEL_PER_RECORD: u64 = 64_000;
/// A policy that asks usually edits the reply's records, and longer ones take more work.
const FUEL_PER_REPLY_BYTE: u64 = 200;
/// The most that the reply which a hook is shown adds to its call, and likewise the replies to its
/// questions: about 2 ms.
const MAX_REPLY_FUEL: u64 = 8_000_000;
/// Lets a call go through its settings once, however long they are.
const FUEL_PER_SETTINGS_KIB: u64 = 16_000;
/// Lets `configure` read settings of any allowed size, such as thousands of records.
const START_FUEL_PER_SETTINGS_KIB: u64 = 250_000;
/// What an instance's calls may burn beyond their allowance, all together. Libraries build tables
/// on first use, and without this each new instance would fail on its first query.
const WARM_UP_FUEL: u64 = 4_000_000;
const GUARD_BYTES: usize = 64 << 10;
const STACK_BYTES: usize = 256 << 10;
/// The most that one verdict or one call to the host may copy out of a policy.
const TRANSFER_BYTES: usize = 128 << 10;

pub struct Sandbox {
    engine: Engine,
    linker: Linker<HostState>,
    limits: ModuleLimits,
}

impl Sandbox {
    pub fn new(limits: ModuleLimits) -> anyhow::Result<Self> {
        Self::build(limits).map_err(|error| anyhow::anyhow!("the sandbox cannot start: {error:#}"))
    }

    fn build(limits: ModuleLimits) -> wasmtime::Result<Self> {
        let mut config = Config::new();
        config
            .consume_fuel(true)
            .operator_cost(operator_cost())
            .max_wasm_stack(STACK_BYTES)
            .wasm_backtrace_max_frames(None);
        // The default reserves 4 GiB of addresses for each instance, and there may be ten thousand.
        config
            .memory_reservation(limits.memory_bytes as u64)
            .memory_guard_size(GUARD_BYTES as u64)
            .memory_may_move(false);
        config
            .guard_before_linear_memory(false)
            .native_unwind_info(false)
            .generate_address_map(false);
        let engine = Engine::new(&config)?;
        let mut linker = Linker::new(&engine);
        bindings::PolicyWithAllHooks::add_to_linker::<_, HasSelf<_>>(&mut linker, |state| state)?;
        wasi::add_to_linker(&mut linker)?;
        Ok(Self {
            engine,
            linker,
            limits,
        })
    }
}

/// These leave the compiled code for the runtime, and take hundreds of times as long as other
/// instructions.
fn operator_cost() -> OperatorCost {
    let mut cost = OperatorCost::new();
    cost.RefFunc = u8::MAX;
    cost.MemoryGrow = u8::MAX;
    cost.MemoryInit = u8::MAX;
    cost.DataDrop = u8::MAX;
    cost.TableGrow = u8::MAX;
    cost.TableCopy = u8::MAX;
    cost.TableFill = u8::MAX;
    cost.TableInit = u8::MAX;
    cost.ElemDrop = u8::MAX;
    cost.MemoryCopy = 32;
    cost.MemoryFill = 32;
    cost.variable.memory_grow_per_page = u8::MAX;
    cost.variable.table_copy_per_element = 32;
    cost.variable.table_init_per_element = 32;
    cost
}

/// A policy's lists, in the order of their names.
type Lists = Arc<[(ConfigName, Arc<List>)]>;

/// All that an instance is made from. The handle of a snapshot's `Program` holds one.
struct ConfiguredPolicy {
    serial: PolicySerial,
    module: Arc<CompiledModule>,
    settings: Settings,
    lists: Lists,
    patterns: Patterns,
}

impl ConfiguredPolicy {
    #[inline]
    fn of(policy: &CompiledPolicy) -> Result<&Self, PolicyFailure> {
        let program = policy.program.as_ref();
        program
            .and_then(|program| program.handle.downcast_ref())
            .ok_or_else(|| PolicyFailure::new(FailureKind::Start, "its module is not loaded"))
    }

    fn is_in(chain: &[Arc<CompiledPolicy>], serial: PolicySerial) -> bool {
        chain
            .iter()
            .any(|policy| Self::of(policy).is_ok_and(|known| known.serial == serial))
    }
}

pub fn builtin_bytes(module: Builtin) -> &'static [u8] {
    match module {
        Builtin::Router => include_bytes!("../assets/built/router.wasm"),
        Builtin::Blocklist => include_bytes!("../assets/built/blocklist.wasm"),
        Builtin::Records => include_bytes!("../assets/built/records.wasm"),
        Builtin::RateLimit => include_bytes!("../assets/built/rate-limit.wasm"),
        Builtin::Split => include_bytes!("../assets/built/split.wasm"),
        Builtin::RebindGuard => include_bytes!("../assets/built/rebind-guard.wasm"),
        Builtin::Rewrite => include_bytes!("../assets/built/rewrite.wasm"),
        Builtin::Dns64 => include_bytes!("../assets/built/dns64.wasm"),
        Builtin::ReplyFilter => include_bytes!("../assets/built/reply-filter.wasm"),
    }
}

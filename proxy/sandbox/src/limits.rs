//! What one module may take. Only the operator's settings raise these limits.

use wasmtime::{ResourceLimiter, Result, bail};

const MIB: usize = 1 << 20;
/// Each memory takes address space and mappings, however small it is.
const MAX_MEMORIES: usize = 16;
const MAX_TABLES: usize = 32;
/// In all of an instance's tables together.
const MAX_TABLE_ELEMENTS: usize = 80_000;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct ModuleLimits {
    pub module_bytes: usize,
    /// Of CPU time.
    pub compile_seconds: u64,
    /// For all of an instance's memories together.
    pub memory_bytes: usize,
    /// For one call of a hook, before what it earns for the records that it is shown.
    pub fuel: u64,
    /// To make an instance, and as much again for `configure`.
    pub start_fuel: u64,
    /// For one tenant on one worker.
    pub fuel_per_second: u64,
}

impl Default for ModuleLimits {
    fn default() -> Self {
        Self {
            module_bytes: 4 * MIB,
            compile_seconds: 10,
            memory_bytes: 16 * MIB,
            // About 50 µs.
            fuel: 200_000,
            start_fuel: 20_000_000,
            fuel_per_second: namegate_core::policy::FUEL_PER_SECOND,
        }
    }
}

/// Holds one instance's memories and tables to their totals. Growing past one is a trap.
pub(crate) struct Limiter {
    memory_bytes: usize,
    max_memory_bytes: usize,
    table_elements: usize,
    max_core_instances: usize,
}

impl Limiter {
    pub fn new(limits: &ModuleLimits, max_core_instances: usize) -> Self {
        Self {
            memory_bytes: 0,
            max_memory_bytes: limits.memory_bytes,
            table_elements: 0,
            max_core_instances,
        }
    }

    pub fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }
}

impl ResourceLimiter for Limiter {
    fn memory_growing(&mut self, current: usize, desired: usize, _: Option<usize>) -> Result<bool> {
        let total = self.memory_bytes.saturating_add(desired - current);
        if total > self.max_memory_bytes {
            let limit = self.max_memory_bytes / MIB;
            bail!("it needs more than its {limit} MiB of memory");
        }
        self.memory_bytes = total;
        Ok(true)
    }

    fn memory_grow_failed(&mut self, error: wasmtime::Error) -> Result<()> {
        Err(error)
    }

    fn table_growing(&mut self, current: usize, desired: usize, _: Option<usize>) -> Result<bool> {
        self.table_elements = self.table_elements.saturating_add(desired - current);
        if self.table_elements > MAX_TABLE_ELEMENTS {
            bail!("it needs more than {MAX_TABLE_ELEMENTS} table elements");
        }
        Ok(true)
    }

    fn table_grow_failed(&mut self, error: wasmtime::Error) -> Result<()> {
        Err(error)
    }

    fn instances(&self) -> usize {
        self.max_core_instances
    }

    fn tables(&self) -> usize {
        MAX_TABLES
    }

    fn memories(&self) -> usize {
        MAX_MEMORIES
    }
}

/// How many memories an instance of `component` has.
pub(crate) fn count_memories(component: &wasmtime::component::Component) -> usize {
    let required = component.resources_required();
    required.map_or(MAX_MEMORIES, |it| {
        (it.num_memories as usize).clamp(1, MAX_MEMORIES)
    })
}

/// Language runtimes link dozens of core instances. Each takes room outside any memory for the
/// functions, globals and elements that its module declares, so the more that one of the modules in
/// `wasm` declares, the fewer are allowed.
pub(crate) fn max_core_instances(wasm: &[u8], limits: &ModuleLimits) -> usize {
    use wasmparser::Payload::*;
    let mut declared = 0;
    let mut most_declared = 1;
    for payload in wasmparser::Parser::new(0).parse_all(wasm).flatten() {
        match payload {
            ModuleSection { .. } => declared = 0,
            ImportSection(_) | FunctionSection(_) | GlobalSection(_) | ElementSection(_) => {
                declared += payload.as_section().map_or(0, |(_, range)| range.len());
                most_declared = most_declared.max(declared);
            }
            _ => {}
        }
    }
    (limits.module_bytes / most_declared).clamp(8, 128)
}

//! `[limits.policy]`: what one policy may take.

use namegate_core::document::{BaseDirectory, Number};
use namegate_core::table;
use namegate_sandbox::ModuleLimits;
use schemars::JsonSchema;

table! {
    /// The contract promises each default to every policy, so they can only be raised.
    #[derive(Clone, Debug, Default, JsonSchema)]
    #[serde(default, deny_unknown_fields)]
    pub struct PolicyLimits as "[limits.policy]" in BaseDirectory {
        /// The size of a module's file.
        pub module_mb: Number<4, 128, 4>,
        /// The CPU time to compile one module.
        pub compile_seconds: Number<10, 600, 10>,
        /// All the memories of one instance together.
        pub memory_mb: Number<16, 1024, 16>,
        /// For one call of a hook. The records that it is shown add to this.
        pub fuel: Number<200_000, 100_000_000, 200_000>,
        /// To make an instance, and as much again to give it its settings.
        pub start_fuel: Number<20_000_000, 1_000_000_000, 20_000_000>,
        /// For one tenant on one worker. A worker burns about 4,000,000,000 in a second.
        pub fuel_per_second: Number<200_000_000, 4_000_000_000, 200_000_000>,
    }
}

impl From<&PolicyLimits> for ModuleLimits {
    fn from(limits: &PolicyLimits) -> Self {
        Self {
            module_bytes: (limits.module_mb.0 as usize) << 20,
            compile_seconds: limits.compile_seconds.0.into(),
            memory_bytes: (limits.memory_mb.0 as usize) << 20,
            fuel: limits.fuel.0.into(),
            start_fuel: limits.start_fuel.0.into(),
            fuel_per_second: limits.fuel_per_second.0.into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_defaults_are_the_sandboxs() {
        let limits = ModuleLimits::from(&PolicyLimits::default());
        assert_eq!(limits, ModuleLimits::default());
    }
}

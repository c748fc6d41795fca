//! The core alone: simulations and properties, all seeded.
//! `NAMEGATE_SEED=N tests/run quick FILTER` replays one seed.

mod applies;
mod cache;
mod chains;
#[path = "../../../fuzz/src/lib.rs"]
mod checks;
mod limits;
mod parsers;
mod readiness;
mod policy_inputs;
mod relay;
mod rules;

//! The core alone: simulations and properties, all seeded.
//! `NAMEGATE_SEED=N tests/run quick FILTER` replays one seed.

mod applies;
#[path = "../../../fuzz/src/lib.rs"]
mod checks;
mod parsers;
mod readiness;
mod relay;
mod rules;
mod world;

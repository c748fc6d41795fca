//! The core alone: simulations and properties, all seeded.
//! `NAMEGATE_SEED=N tests/run quick FILTER` replays one seed.

mod applies;
mod cache;
mod chains;
#[path = "../../../fuzz/src/lib.rs"]
mod checks;
mod documents;
mod layers;
mod limits;
mod neighbours;
mod parsers;
mod policy_inputs;
mod prefixes;
mod readiness;
mod reconcile;
mod relay;
mod rules;

//! The core alone: simulations and properties, all seeded. `NAMEGATE_SEED=N tests/run` replays one seed.

mod applies;
#[path = "../fuzz/src/lib.rs"]
mod checks;
mod disk;
mod parsers;
mod relay;
mod rules;
mod world;

use fastrand::Rng;
use namegate_core::rules::{NoFiles, ParsedRules};

fn for_seeds(count: u64, check: impl Fn(&mut Rng) + std::panic::RefUnwindSafe) {
    let chosen = std::env::var("NAMEGATE_SEED")
        .ok()
        .map(|seed| seed.parse::<u64>().unwrap());
    for seed in chosen.map_or(0..count, |seed| seed..seed + 1) {
        let result = std::panic::catch_unwind(|| check(&mut Rng::with_seed(seed)));
        assert!(result.is_ok(), "replay it with NAMEGATE_SEED={seed}");
    }
}

fn pick<T: Clone>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())].clone()
}

#[track_caller]
fn sound_draft(text: &str) -> ParsedRules {
    let draft = ParsedRules::read("rules", text, &mut NoFiles)
        .unwrap_or_else(|diagnostics| panic!("{diagnostics:?}\n{text}"));
    assert_eq!(draft.diagnostics, [], "{text}");
    draft
}

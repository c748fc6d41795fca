//! The counter that keeps one lost probe, or one lucky one, from changing a state.

/// How many results in a row bring a thing up, and how many take it down.
#[derive(Clone, Copy)]
pub(super) struct Thresholds {
    pub rise: u32,
    pub fall: u32,
}

/// What one result did to the state.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Effect {
    /// It agrees with the state.
    Confirmed,
    /// It disagrees, but too few in a row have.
    Outweighed,
    Changed,
}

/// Until a thing has passed once it has no record to protect, so each result counts at once.
#[derive(Default)]
pub(super) struct RiseFall {
    /// `None` until the first result.
    is_up: Option<bool>,
    has_passed: bool,
    /// Results in a row that disagree with `is_up`.
    disagreements: u32,
}

impl RiseFall {
    pub fn record<T, E>(&mut self, result: &Result<T, E>, thresholds: Thresholds) -> Effect {
        let passes = result.is_ok();
        let needed = if !self.has_passed {
            1
        } else if passes {
            thresholds.rise
        } else {
            thresholds.fall
        };
        self.has_passed |= passes;
        if self.is_up == Some(passes) {
            self.disagreements = 0;
            return Effect::Confirmed;
        }
        self.disagreements += 1;
        if self.disagreements < needed {
            return Effect::Outweighed;
        }
        self.is_up = Some(passes);
        self.disagreements = 0;
        Effect::Changed
    }
}

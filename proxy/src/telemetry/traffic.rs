//! Each backend's recent traffic, for `status`, and the choice of those that get series of their
//! own in `/metrics`. Both are worked out from the workers' counters, away from the workers.

use std::collections::BTreeMap;
use std::time::Duration;

use hashbrown::HashMap;
use namegate_core::ids::BackendSerial;
use namegate_core::snapshot::{Backend, Snapshot};
use namegate_core::stats::BackendTotals;
use namegate_core::time::Time;
use parking_lot::Mutex;

use crate::api::BackendTraffic;

/// Readings are at least this far apart, and "recent" reaches back to the one before the last.
const READING_INTERVAL: Duration = Duration::from_secs(5);
/// The rest are summed as [`OTHER`].
const MAX_NAMED: usize = 15;
const OTHER: &str = "other";

pub struct Traffic(Mutex<State>);

struct State {
    /// When the last two readings were taken, the earlier first.
    read_at: [Time; 2],
    backends: HashMap<BackendSerial, History>,
    /// By the value of the label.
    series: BTreeMap<String, BackendTotals>,
}

#[derive(Default)]
struct History {
    readings: [BackendTotals; 2],
    /// Its queries up to the last reading. Each reading takes a tenth off the earlier ones.
    weight: u64,
    /// How much of it the series hold.
    exported: BackendTotals,
}

impl Traffic {
    pub fn new(now: Time) -> Self {
        Self(Mutex::new(State {
            read_at: [now; 2],
            backends: HashMap::new(),
            series: BTreeMap::new(),
        }))
    }

    /// Takes a reading if one is due, and forgets the backends that have gone.
    pub fn update(&self, snapshot: &Snapshot, now: Time) {
        let mut state = self.0.lock();
        if now - state.read_at[1] < READING_INTERVAL {
            return;
        }
        state.read_at = [state.read_at[1], now];
        (state.backends).retain(|serial, _| snapshot.backend(*serial).is_some());
        for backend in snapshot.backends.iter().map(|it| &it.backend) {
            let history = state.backends.entry(backend.serial).or_default();
            let [_, last] = history.readings;
            let totals = backend.totals();
            history.weight = history.weight * 9 / 10 + (totals - last).queries();
            history.readings = [last, totals];
        }
    }

    pub fn recent(&self, backend: &Backend, now: Time) -> BackendTraffic {
        let state = self.0.lock();
        let history = state.backends.get(&backend.serial);
        let recent = backend.totals() - history.map(|it| it.readings[0]).unwrap_or_default();
        BackendTraffic {
            seconds: (now - state.read_at[0]).as_secs_f64(),
            queries: recent.queries(),
            failures: recent.failures(),
            mean_micros: recent.mean_latency().map(|mean| mean.as_micros() as u64),
        }
    }

    /// Adds what each backend has done since the last call to its own series or to [`OTHER`]. So no
    /// series ever falls, however the busiest backends change.
    pub fn series(&self, snapshot: &Snapshot) -> BTreeMap<String, BackendTotals> {
        let mut state = self.0.lock();
        let mut usages = BTreeMap::<String, Usage>::new();
        for backend in snapshot.backends.iter().map(|it| &it.backend) {
            let totals = backend.totals();
            if totals.queries() == 0 {
                continue;
            }
            let history = state.backends.entry(backend.serial).or_default();
            // Backends that differ only in their transport have one name.
            let usage = usages.entry(backend.key.name()).or_default();
            usage.weight += history.weight + (totals - history.readings[1]).queries();
            usage.unexported += totals - history.exported;
            history.exported = totals;
        }
        state.series = next_series(&state.series, usages);
        state.series.clone()
    }
}

#[derive(Default)]
struct Usage {
    weight: u64,
    unexported: BackendTotals,
}

fn next_series(
    last: &BTreeMap<String, BackendTotals>,
    usages: BTreeMap<String, Usage>,
) -> BTreeMap<String, BackendTotals> {
    let mut ranked = Vec::from_iter(usages);
    // A backend loses its series only to a much busier one, so that equals do not take turns.
    ranked.sort_by_cached_key(|(name, usage)| {
        let advantage = if last.contains_key(name) { 2 } else { 1 };
        std::cmp::Reverse((usage.weight + 1) * advantage)
    });
    let mut series = BTreeMap::new();
    if let Some(other) = last.get(OTHER) {
        series.insert(OTHER.to_owned(), *other);
    }
    for (rank, (name, usage)) in ranked.into_iter().enumerate() {
        let label = if rank < MAX_NAMED { name } else { OTHER.into() };
        let so_far = last.get(&label).copied().unwrap_or_default();
        *series.entry(label).or_insert(so_far) += usage.unexported;
    }
    series
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Twenty backends with ten new queries each, and equal weights but for the last.
    fn usages(last_weight: u64) -> BTreeMap<String, Usage> {
        let usage = |number| Usage {
            weight: if number == 19 { last_weight } else { 100 },
            unexported: BackendTotals {
                unanswered: 10,
                ..BackendTotals::default()
            },
        };
        (0..20).map(|n| (format!("{n:02}"), usage(n))).collect()
    }

    #[test]
    fn only_a_much_busier_backend_takes_a_series_and_the_rest_never_fall() {
        let first = next_series(&BTreeMap::new(), usages(100));
        assert_eq!((first.len(), first[OTHER].queries()), (16, 50));
        let second = next_series(&first, usages(150));
        assert!(second.keys().eq(first.keys()));
        let third = next_series(&second, usages(300));
        assert_eq!(third.len(), 16);
        let queries = ["00", "19", OTHER].map(|label| third[label].queries());
        assert_eq!(queries, [30, 10, 150]);
    }
}

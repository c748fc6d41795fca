//! Which cache lines two workers both leave changed. Two cores cannot show scaling, but they can
//! show some of what would stop it.
//!
//! Bursts of queries go to one worker at a time, and the process's memory is compared before and
//! after each. A line counts as a worker's if most of its bursts changed it, which leaves out the
//! once-a-second health checks. A word that is changed and changed back, such as a lock or a
//! reference count, is not seen. So a count above 0 shows sharing, but 0 does not prove that there
//! is none, and no target rests on it.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use anyhow::ensure;
use namegate_core::client::Transport::Udp;
use serde_json::json;

use super::{Suite, checked, warmed};
use crate::load::{Pace, Plan};
use crate::{harness, machine};

const LINE: usize = 64;
const BURSTS: usize = 10;

pub fn run(
    Suite {
        harness,
        results,
        is_first_round,
        ..
    }: &mut Suite<'_>,
) -> anyhow::Result<()> {
    let backend = harness.backend()?;
    // The second case shares a rate limit on purpose, to show that the method finds a shared line.
    for (id, title, limits) in [
        ("sharing", "the plain path", json!({})),
        (
            "sharing-limit",
            "with a rate limit",
            json!({ "qps": 100_000_000 }),
        ),
    ] {
        if !*is_first_round {
            break;
        }
        let mut rules = harness::rules(backend.address, 1, json!({}));
        rules["tenants"]["t0"]["limits"] = limits;
        let subject = harness.namegate(Udp, 2, &rules)?;
        let plan = harness.plan(&subject, 1);
        // One socket has one port, so all of its queries reach one worker.
        let pace = Pace::Closed { in_flight: 4 };
        let burst = Plan {
            connections: 1,
            pace,
            duration: Duration::from_millis(10),
            ..warmed(&plan)?.clone()
        };

        let mut changes: [Vec<BTreeSet<u64>>; 2] = Default::default();
        for _ in 0..20 * BURSTS {
            let memory = writable_memory(subject.id())?;
            let wakes = wake_ups(subject.id())?;
            checked(burst.run()?)?;
            let later = writable_memory(subject.id())?;
            let later_wakes = wake_ups(subject.id())?;
            let worker = usize::from(later_wakes[1] - wakes[1] > later_wakes[0] - wakes[0]);
            changes[worker].push(changed_lines(&memory, &later));
            if changes.iter().all(|bursts| bursts.len() >= BURSTS) {
                break;
            }
        }
        ensure!(
            changes.iter().all(|bursts| bursts.len() >= BURSTS),
            "one worker got too few bursts"
        );
        let [first, second] = changes.map(|bursts| {
            let is_usual = |line: &u64| {
                3 * bursts.iter().filter(|burst| burst.contains(line)).count() > 2 * bursts.len()
            };
            bursts
                .iter()
                .flatten()
                .copied()
                .filter(is_usual)
                .collect::<BTreeSet<u64>>()
        });
        let mut row = results.row("Cache lines that queries leave changed", id, title.into());
        row.add("worker 0", first.len() as f64)
            .add("worker 1", second.len() as f64);
        row.add("both", first.intersection(&second).count() as f64);
    }
    Ok(())
}

fn wake_ups(process: u32) -> anyhow::Result<[f64; 2]> {
    let mut counts = [0.0; 2];
    for entry in std::fs::read_dir(format!("/proc/{process}/task"))? {
        let task = format!("{process}/task/{}", entry?.file_name().display());
        if let Some(index) = std::fs::read_to_string(format!("/proc/{task}/comm"))?
            .trim()
            .strip_prefix("worker-")
        {
            counts[index.parse::<usize>()?] = machine::status(&task, "voluntary_ctxt_switches")?;
        }
    }
    Ok(counts)
}

fn writable_memory(process: u32) -> anyhow::Result<BTreeMap<u64, Vec<u8>>> {
    let memory = std::fs::File::open(format!("/proc/{process}/mem"))?;
    let mut regions = BTreeMap::new();
    for line in std::fs::read_to_string(format!("/proc/{process}/maps"))?
        .lines()
        .filter(|line| line.contains(" rw-"))
    {
        let bounds: Vec<u64> = line
            .split(['-', ' '])
            .take(2)
            .flat_map(|hex| u64::from_str_radix(hex, 16))
            .collect();
        let mut bytes = vec![0; (bounds[1] - bounds[0]) as usize];
        if memory.read_exact_at(&mut bytes, bounds[0]).is_ok() {
            regions.insert(bounds[0], bytes);
        }
    }
    Ok(regions)
}

fn changed_lines(before: &BTreeMap<u64, Vec<u8>>, after: &BTreeMap<u64, Vec<u8>>) -> BTreeSet<u64> {
    let pairs = before
        .iter()
        .filter_map(|(start, old)| Some((*start, old, after.get(start)?)));
    let lines = pairs.flat_map(|(start, old, new)| {
        (start..)
            .step_by(LINE)
            .zip(old.chunks(LINE).zip(new.chunks(LINE)))
    });
    lines
        .filter(|(_, (old, new))| old != new)
        .map(|(address, _)| address)
        .collect()
}

//! The controller, with a fault at each step of an apply, and then a restart.

use std::ops::Range;
use std::sync::Arc;

use namegate_core::digest::Digest;
use namegate_core::rules::{NoFiles, ParsedRules, Patch};
use namegate_core::snapshot::Snapshot;
use namegate_core::state::{ApplyOutcome, Controller, Options, Report};
use namegate_model::{
    Compile, Rename, SimulatedDisk, SimulatedRuntime, Value, for_seeds, json, patched, pick,
    valid_rules,
};

const RENAMES: [Rename; 2] = [Rename::Exchanges, Rename::Replaces];

type Node = Controller<SimulatedDisk, SimulatedRuntime>;

fn serving(node: &Node) -> &Snapshot {
    node.runtime().published.back().expect("something serves")
}

#[track_caller]
fn start(disk: &SimulatedDisk) -> Node {
    let mut node = Controller::restore(disk.clone(), SimulatedRuntime::default(), 0).unwrap();
    node.refresh();
    node
}

fn apply(node: &mut Node, rules: &Value) -> Report {
    let files = |digest: &Digest| {
        [b"old", b"new"]
            .into_iter()
            .find(|it| Digest::of(*it) == *digest)
            .map(|it| Arc::from(&it[..]))
    };
    node.apply(
        ParsedRules::read("rules", &rules.to_string(), &mut NoFiles),
        &files,
        Options::default(),
    )
}

fn old() -> Value {
    json!({
        "version": 1,
        "policies": [{ "name": "own", "module": Digest::of(b"old") }],
        "tenants": {
            "acme": { "addresses": ["10.0.0.1"] },
            "globex": { "addresses": ["10.0.0.2"] },
        },
    })
}

fn new(withdraws: bool) -> Value {
    let tenants = if withdraws {
        json!({ "globex": null })
    } else {
        json!({})
    };
    patched(
        &old(),
        json!({
            "version": 2,
            "policies": [{ "name": "own", "module": Digest::of(b"new") }],
            "tenants": tenants,
        }),
    )
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Serves {
    Old,
    OldGated,
    New,
}

#[track_caller]
fn serves(node: &Node, withdraws: bool) -> Serves {
    let snapshot = serving(node);
    let is = |rules: Value| {
        *snapshot.rules == valid_rules(&rules.to_string()).rules
            && rules["version"] == snapshot.version
    };
    match &snapshot.gated_names()[..] {
        [] if is(old()) => Serves::Old,
        [] if is(new(withdraws)) => Serves::New,
        [name] if is(old()) && &**name == "globex" => Serves::OldGated,
        _ => panic!("it serves a mix"),
    }
}

/// One apply, and what goes wrong in it.
#[derive(Debug)]
struct Case {
    rename: Rename,
    failing_steps: Range<usize>,
    compile: Compile,
    fails_to_swap: bool,
    withdraws: bool,
}

#[test]
fn after_a_fault_at_any_step_exactly_what_was_promised_serves() {
    check_each_fault(Rename::Exchanges);
}

#[test]
fn what_was_promised_also_serves_where_a_rename_cannot_exchange() {
    check_each_fault(Rename::Replaces);
}

fn check_each_fault(rename: Rename) {
    let other_faults = [
        (Compile::Quick, false),
        (Compile::Quick, true),
        (Compile::Slow, false),
        (Compile::Interrupted, false),
        (Compile::Fails, false),
    ];
    for step in 0..30 {
        // A fault that lasts is also a crash: nothing reaches the disk after it.
        for end in [step + 1, step + 2, usize::MAX] {
            for (compile, fails_to_swap) in other_faults {
                for withdraws in [false, true] {
                    check_apply(&Case {
                        rename,
                        failing_steps: step..end,
                        compile,
                        fails_to_swap,
                        withdraws,
                    });
                }
            }
        }
    }
}

fn check_apply(case: &Case) {
    let withdraws = case.withdraws;
    let disk = SimulatedDisk::new(case.rename);
    let mut node = start(&disk);
    apply(&mut node, &old());
    disk.fail(case.failing_steps.clone());
    node.runtime_mut().published.clear();
    node.runtime_mut().compile = case.compile;
    node.runtime_mut().fails_to_swap = case.fails_to_swap;
    let report = apply(&mut node, &new(withdraws));
    assert!(
        case.failing_steps.start < 29 || !disk.has_failed(),
        "an apply has more steps than are tried here"
    );

    let first = &node.runtime().published[0];
    let is_slow = [Compile::Slow, Compile::Interrupted].contains(&case.compile);
    assert_eq!(first.is_provisional, is_slow && withdraws, "{case:?}");
    if first.is_provisional {
        assert_eq!(first.gated_names(), ["globex".into()], "{case:?}");
    }
    assert!(!serving(&node).is_provisional, "{case:?}");

    let compiles = [Compile::Quick, Compile::Slow].contains(&case.compile);
    let promised = match report.outcome {
        ApplyOutcome::Applied if compiles && !case.fails_to_swap => Serves::New,
        ApplyOutcome::Gated if withdraws => Serves::OldGated,
        ApplyOutcome::Rejected if !withdraws => Serves::Old,
        other => panic!("{other} in {case:?}"),
    };
    assert_eq!(serves(&node, withdraws), promised, "{case:?}");
    assert!(report.durable || disk.has_failed(), "{case:?}");
    for image in disk.after_crashes() {
        let restarted = serves(&start(&image), withdraws);
        assert!(
            restarted == promised || !report.durable,
            "{restarted:?}, not {promised:?}, in {case:?}"
        );
    }

    disk.fail(0..0);
    assert!(node.save());
    for image in disk.after_crashes() {
        assert_eq!(
            serves(&start(&image), withdraws),
            promised,
            "once the disk is well, in {case:?}"
        );
    }
}

#[test]
fn a_power_cut_during_the_very_first_apply_leaves_nothing_or_all() {
    for rename in RENAMES {
        for step in 0..40 {
            let disk = SimulatedDisk::new(rename);
            disk.fail(step..usize::MAX);
            let report = apply(&mut start(&disk), &old());
            for node in disk.after_crashes().iter().map(start) {
                let is_empty = node.snapshot().digest.is_none() && !report.outcome.is_success();
                assert!(
                    is_empty || serves(&node, false) == Serves::Old,
                    "{rename:?} {step}"
                );
            }
        }
    }
}

#[test]
fn no_replay_restart_or_change_to_another_tenant_lifts_a_gate() {
    for_seeds(300, |random| {
        let mut disk = SimulatedDisk::new(pick(random, &RENAMES));
        let mut node = start(&disk);
        apply(&mut node, &old());
        let taken = pick(
            random,
            &[
                json!(null),
                json!({ "addresses": [] }),
                json!({ "clients": ["10.0.0.0/8"] }),
            ],
        );
        let failed = json!({
            "version": pick(random, &[None, Some(2), Some(5)]),
            "oops": 1,
            "tenants": { "globex": taken },
        });
        assert_eq!(
            apply(&mut node, &patched(&old(), failed.clone())).outcome,
            ApplyOutcome::Gated
        );

        let mut history = vec![
            old(),
            patched(&old(), json!({ "version": failed["version"] })),
            patched(&old(), failed),
        ];
        for _ in 0..30 {
            let acme = json!({ "addresses": [format!("10.0.1.{}", random.u8(..3))] });
            match random.u8(..5) {
                0 => {
                    disk = pick(random, &disk.after_crashes());
                    node = start(&disk);
                }
                1 => {
                    let active = &node.snapshot().rules;
                    let patch = Patch::of_tenant(active, "acme", Some(&acme.to_string()));
                    let draft = patch.map(|patch| patch.applied_to(active));
                    node.apply(
                        draft,
                        &|_| None,
                        Options {
                            keep_version: true,
                            ..Options::default()
                        },
                    );
                }
                2 => history.push(patched(
                    &old(),
                    json!({ "version": null, "tenants": { "acme": acme } }),
                )),
                _ => drop(apply(&mut node, &pick(random, &history))),
            }
            assert!(serving(&node).gated_names().contains(&"globex".into()));
        }
        apply(&mut node, &patched(&old(), json!({ "version": 100 })));
        assert_eq!(serving(&node).gated_names(), [], "a higher version does");
    });
}

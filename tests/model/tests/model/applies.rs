//! The controller, with a fault at each step of an apply, and then a restart.

use std::sync::Arc;

use namegate_core::diagnostic::Diagnostic;
use namegate_core::digest::Digest;
use namegate_core::rules::{NoFiles, ParsedRules, RuleSet};
use namegate_core::snapshot::Snapshot;
use namegate_core::state::{
    ApplyOutcome, CompileDeadline, Controller, FileSource, Interrupted, Options, Prepared, Report,
    Runtime,
};
use namegate_model::{SimulatedDisk, Value, for_seeds, json, patched, pick, valid_rules};

#[derive(Default)]
struct Workers {
    serving: Arc<Snapshot>,
    fails_to_compile: bool,
    /// The next swap reaches the workers, but is not acknowledged.
    fails_to_swap: bool,
}

impl Runtime for Workers {
    fn prepare(
        &mut self,
        file: &str,
        _: &RuleSet,
        _: FileSource<'_>,
        _: CompileDeadline,
    ) -> Result<Prepared, Interrupted> {
        let diagnostics = Vec::from_iter(
            self.fails_to_compile
                .then(|| Diagnostic::new(file, 1, "it does not compile", "")),
        );
        Ok(Prepared {
            diagnostics,
            ..Prepared::default()
        })
    }

    fn publish(&mut self, snapshot: Arc<Snapshot>) -> Result<(), String> {
        self.serving = snapshot;
        if std::mem::take(&mut self.fails_to_swap) {
            Err("a worker is stuck".into())
        } else {
            Ok(())
        }
    }
}

type Node = Controller<SimulatedDisk, Workers>;

#[track_caller]
fn start(disk: &SimulatedDisk) -> Node {
    let mut node = Controller::restore(disk.clone(), Workers::default(), 0).unwrap();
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
        "tenants": { "acme": { "addresses": ["10.0.0.1"] }, "globex": { "addresses": ["10.0.0.2"] } },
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
        json!({ "version": 2, "policies": [{ "name": "own", "module": Digest::of(b"new") }], "tenants": tenants }),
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
    let snapshot = &node.runtime().serving;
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

#[test]
fn after_a_fault_at_any_step_exactly_what_was_promised_serves() {
    // A fault that lasts is also a crash: nothing reaches the disk after it.
    let disk_faults = (0..30).flat_map(|step| [step..step + 1, step..step + 2, step..usize::MAX]);
    let faults = disk_faults.flat_map(|steps| {
        [
            (steps.clone(), false, false),
            (steps.clone(), true, false),
            (steps, false, true),
        ]
    });
    for ((steps, fails_to_compile, fails_to_swap), withdraws) in
        faults.flat_map(|it| [(it.clone(), false), (it, true)])
    {
        let (disk, case) = (
            SimulatedDisk::default(),
            format!("{steps:?} {fails_to_compile} {fails_to_swap} {withdraws}"),
        );
        let mut node = start(&disk);
        apply(&mut node, &old());
        disk.fail(steps.clone());
        node.runtime_mut().fails_to_compile = fails_to_compile;
        node.runtime_mut().fails_to_swap = fails_to_swap;
        let report = apply(&mut node, &new(withdraws));
        assert!(
            steps.start < 29 || !disk.has_failed(),
            "an apply has more steps than are tried here"
        );

        let promised = match report.outcome {
            ApplyOutcome::Applied if !fails_to_compile && !fails_to_swap => Serves::New,
            ApplyOutcome::Gated if withdraws => Serves::OldGated,
            ApplyOutcome::Rejected if !withdraws => Serves::Old,
            other => panic!("{other} in {case}"),
        };
        assert_eq!(serves(&node, withdraws), promised, "{case}");
        assert!(report.durable || disk.has_failed());
        for image in disk.after_crashes() {
            let restarted = serves(&start(&image), withdraws);
            assert!(
                restarted == promised || !report.durable,
                "{restarted:?}, not {promised:?}, in {case}"
            );
        }

        disk.fail(0..0);
        assert!(node.save());
        for image in disk.after_crashes() {
            assert_eq!(
                serves(&start(&image), withdraws),
                promised,
                "once the disk is well, in {case}"
            );
        }
    }
}

#[test]
fn a_power_cut_during_the_very_first_apply_leaves_nothing_or_all() {
    for step in 0..40 {
        let disk = SimulatedDisk::default();
        disk.fail(step..usize::MAX);
        let report = apply(&mut start(&disk), &old());
        for node in disk.after_crashes().iter().map(start) {
            let is_empty = node.snapshot().digest.is_none() && !report.outcome.is_success();
            assert!(is_empty || serves(&node, false) == Serves::Old, "{step}");
        }
    }
}

#[test]
fn no_replay_restart_or_change_to_another_tenant_lifts_a_gate() {
    for_seeds(300, |random| {
        let mut disk = SimulatedDisk::default();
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
        let failed = json!({ "version": pick(random, &[None, Some(2), Some(5)]), "oops": 1, "tenants": { "globex": taken } });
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
                    let draft = ParsedRules::with_tenant(
                        &node.snapshot().rules,
                        "acme",
                        Some(&acme.to_string()),
                    );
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
            assert!(
                node.runtime()
                    .serving
                    .gated_names()
                    .contains(&"globex".into())
            );
        }
        apply(&mut node, &patched(&old(), json!({ "version": 100 })));
        assert_eq!(
            node.runtime().serving.gated_names(),
            [],
            "a higher version does"
        );
    });
}

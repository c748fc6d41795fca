//! The history, kept rule sets, and the guard on mass removal.

use namegate_core::digest::Digest;
use namegate_core::reconcile::{Author, Change, Config, GateAction, Start};
use namegate_core::rules::RuleSet;
use namegate_core::state::ApplyOutcome::{Applied, Gated, Rejected, Unchanged};
use namegate_core::state::{Disk, Report};
use namegate_model::{Value, for_seeds, json, patched};

use super::node::{
    MODULE_FILE, Node, RULE_FILE, config, needs_key, own_tenant, put, remove, rules, with_module,
    without_globex,
};

fn plain(revision: u64) -> Value {
    rules(revision, json!({}))
}

fn digest(node: &Node) -> Digest {
    node.serving().digest.unwrap()
}

fn roll_back(node: &mut Node, digest: Digest, regrant: bool) -> Report {
    node.send(Change::Rollback { digest, regrant })
}

#[test]
fn a_change_serves_after_a_kill_exactly_if_the_history_lists_it() {
    for step in 0..40 {
        let mut node = Node::new(&plain(1), config());
        node.disk.fail(step..usize::MAX);
        node.send(put("t0", own_tenant(0, 1)));
        let [killed, ..] = node.disk.after_crashes();
        node.restart_on(killed, Start::Fresh);
        for _ in ["at once", "after another restart"] {
            let listed = node
                .history()
                .iter()
                .filter(|it| *it == "tenant t0")
                .count();
            assert_eq!(listed, node.revision_of("t0").iter().count(), "{step}");
            node.wait(1000);
            node.restart();
        }
    }
}

#[test]
fn what_the_disk_refused_is_listed_and_is_written_later() {
    let mut node = Node::new(&plain(1), config());
    node.disk.fail(0..usize::MAX);
    let author = Author::default();
    node.reconciler
        .set_gate("acme", GateAction::Gate, &author)
        .unwrap();
    assert!(node.is_gated("acme") && node.history() == ["gate", RULE_FILE]);
    node.disk.fail(0..0);
    node.wait(1000);
    node.restart();
    assert_eq!(node.history(), ["gate", RULE_FILE]);
}

#[test]
fn replays_and_retries_push_nothing_out_of_the_history() {
    let mut node = Node::new(&plain(1), config());
    node.machine.get().lacks_key = true;
    for _ in 0..3 {
        node.push(&plain(1));
        node.push(&rules(2, needs_key()));
        node.wait(30_000);
    }
    node.machine.get().lacks_key = false;
    node.wait(10_000);
    let outcomes = node.reconciler.history().0;
    let outcomes: Vec<String> = outcomes.entries().map(|it| it.outcome).collect();
    assert_eq!(outcomes, ["applied", "rejected", "applied"]);
}

#[test]
fn the_history_and_the_kept_sets_are_bounded() {
    let mut node = Node::new(&plain(0), config());
    let mut digests = Vec::new();
    for revision in 1..150 {
        digests.insert(0, digest(&node));
        let tenant = |n| (format!("{n:0>100}"), own_tenant(n, revision));
        let tenants: Value = (0..=255).map(tenant).collect();
        let labels = json!({ "labels": { "long": revision.to_string().repeat(200) } });
        let tenants = tenants.as_object().unwrap().iter();
        let tenants: Value = tenants
            .map(|(name, it)| (name, patched(it, labels.clone())))
            .collect();
        assert_eq!(
            node.push(&rules(revision, json!({ "tenants": tenants })))
                .outcome,
            Applied
        );
    }
    let (text, kept) = node.reconciler.history();
    assert_eq!(kept, digests[..3]);
    let versions: Vec<u64> = text.entries().map(|it| it.version).collect();
    assert!((10..100).contains(&versions.len()), "{}", versions.len());
    assert!(
        versions
            .iter()
            .copied()
            .eq((0..=150).rev().take(versions.len()))
    );
    assert!(
        roll_back(&mut node, digests[3], true).errors[0]
            .cause
            .contains("not kept")
    );

    node.config.kept_rule_sets = 0;
    node.restart();
    node.push(&plain(1));
    let files = node.disk.list_history().unwrap();
    assert!(
        files.iter().all(|(name, _)| name.contains("log")),
        "{files:?}"
    );
}

#[test]
fn a_rollback_brings_back_a_module_that_is_no_longer_in_use() {
    let mut node = Node::new(&rules(1, with_module("own.wasm")), config());
    let first = digest(&node);
    node.machine.remove(MODULE_FILE);
    node.push(&rules(2, with_module(Digest::of(b"first"))));
    node.push(&plain(3));
    assert_eq!(node.disk.list_modules().unwrap(), [""; 0]);
    node.restart();
    let report = roll_back(&mut node, first, false);
    assert_eq!((report.outcome, report.version), (Applied, 4));
    node.restart();
    assert!(digest(&node) == first && node.is_complete());
    assert_eq!(roll_back(&mut node, first, false).outcome, Unchanged);
}

#[test]
fn a_rollback_gives_back_nothing_that_was_withdrawn_by_any_steps() {
    let pool = json!({ "backends": ["192.0.2.1:53"] });
    let globex = |route: Value| json!({ "addresses": ["10.0.0.2"], "routes": route });
    let first = json!({
        "pools": { "a": pool, "b": pool },
        "tenants": { "globex": globex(json!({ ".": "a" })) },
    });
    let to_b = || put("globex", globex(json!({ ".": "b" })));
    let unrouted = || put("globex", globex(json!({})));
    let cases = [
        (vec![to_b()], None),
        (vec![remove("globex")], Some("bring back tenant \"globex\"")),
        (vec![unrouted()], Some("back pool a")),
        (vec![unrouted(), to_b()], Some("back pool a")),
        (vec![remove("globex"), to_b()], Some("back pool a")),
        (
            vec![put("globex", json!({ "addresses": [], "oops": 1 }))],
            Some("lift the gate"),
        ),
    ];
    for (steps, refusal) in cases {
        let mut node = Node::new(&rules(1, first.clone()), config());
        let first = digest(&node);
        for step in steps {
            node.send(step);
        }
        node.restart();
        let before = (digest(&node), node.serving().gated_names());
        let report = roll_back(&mut node, first, false);
        if let Some(cause) = refusal {
            assert_eq!(report.outcome, Rejected);
            assert!(report.errors[0].cause.contains(cause), "{report:?}");
            assert_eq!((digest(&node), node.serving().gated_names()), before);
            roll_back(&mut node, first, true);
        }
        assert!(digest(&node) == first && !node.is_gated("globex"));
    }
}

#[test]
fn a_rollback_lifts_no_gate_set_by_hand_and_drops_no_id() {
    let mut node = Node::new(&plain(1), config());
    let first = digest(&node);
    node.push(&plain(2));
    let author = Author::default();
    node.reconciler
        .set_gate("acme", GateAction::Gate, &author)
        .unwrap();
    assert_eq!(roll_back(&mut node, first, true).outcome, Applied);
    assert!(node.is_gated("acme"));

    node.push(&rules(3, json!({ "tenants": { "globex": { "id": "1" } } })));
    assert_eq!(roll_back(&mut node, first, true).outcome, Rejected);
    assert!(!node.is_gated("globex"));
}

#[test]
fn a_change_that_withdraws_too_much_gates_nothing_and_replaces_nothing() {
    let limited = Config {
        max_withdrawals: Some(1),
        ..config()
    };
    let mut node = Node::new(&plain(1), limited);
    node.machine.get().lacks_key = true;
    assert_eq!(
        node.push(&without_globex(rules(2, needs_key()))).outcome,
        Gated
    );
    for emptied in [
        json!({ "tenants": {} }),
        json!({ "tenants": {}, "oops": 1 }),
    ] {
        let report = node.push(&emptied);
        assert_eq!((report.outcome, report.withdraws_from), (Rejected, 2));
        assert!(!node.is_gated("acme"));
    }
    node.machine.get().lacks_key = false;
    node.wait(10_000);
    assert_eq!(node.revision(), 2);
}

#[test]
fn a_digest_is_the_same_however_the_set_came_about() {
    for_seeds(10, |random| {
        let mut node = Node::new(&json!({ "tenants": {} }), config());
        for _ in 0..60 {
            let number = random.u8(..12);
            let name = format!("t{number}");
            let label = "x".repeat(random.usize(..60_000));
            let tenant = patched(
                &own_tenant(number, 0),
                json!({ "labels": { "long": label } }),
            );
            match random.u8(..8) {
                0 => node.restart(),
                1 => drop(node.send(Change::Patch(needs_key().to_string()))),
                2..=3 => drop(node.send(remove(&name))),
                4 => {
                    let mut same = json!(*node.serving().rules);
                    same["version"] = json!(node.serving().version + random.u64(..2));
                    assert_eq!(node.push(&same).outcome, Unchanged);
                }
                _ => assert_eq!(node.send(put(&name, tenant)).outcome, Applied),
            }
            let rules: &RuleSet = &node.serving().rules;
            assert_eq!(digest(&node), Digest::of(&rules.canonical_json()));
            let file = node
                .disk
                .read(namegate_core::state::RULES)
                .unwrap()
                .unwrap();
            let payload = namegate_core::state::check_header("rules", &file).unwrap();
            assert!(payload.ends_with(&rules.canonical_json()));
        }
    });
}

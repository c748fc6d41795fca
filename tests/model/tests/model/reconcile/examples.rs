//! One case for each of the reconciler's rules, and for the order of versions.

use std::time::Duration;

use namegate_core::digest::Digest;
use namegate_core::reconcile::{
    Author, Change, Config, GateAction, RuleFileState, SetGateError, Start, Tags,
};
use namegate_core::state::ApplyOutcome::{Applied, Conflict, Gated, Rejected, Stale, Unchanged};
use namegate_core::state::{Options, Report};
use namegate_core::time::Time;
use namegate_model::{SimulatedDisk, Value, json, patched};

use super::node::{
    Logged, MODULE_FILE, Machine, Node, RULE_FILE, acme, config, needs_key, pushed, request,
    request_with, rules, with_module, without_globex,
};

fn plain(revision: u64) -> Value {
    rules(revision, json!({}))
}

fn versioned(revision: u64, version: u64) -> Value {
    rules(revision, json!({ "version": version }))
}

fn broken(rules: Value) -> Value {
    patched(&rules, json!({ "oops": 1 }))
}

/// It serves revision 1, and the key is missing.
fn node_without_key() -> Node {
    let node = Node::new(&plain(1), config());
    node.machine.get().lacks_key = true;
    node
}

/// It serves revision 1, while revision 2 in the rule file waits for the key.
fn node_with_pending_file() -> Node {
    let mut node = node_without_key();
    node.machine.write(RULE_FILE, rules(2, needs_key()));
    assert_eq!(node.reconciler.reload(), Ok(RuleFileState::Changed));
    assert!(node.reconciler.summary().is_retrying);
    node
}

fn bring_key_back(node: &mut Node) {
    node.machine.get().lacks_key = false;
    node.wait(10_000);
}

fn push_with(node: &mut Node, rules: &Value, options: Options) -> Report {
    node.reconciler
        .apply(&request_with(pushed(rules), options))
        .unwrap()
}

fn next_delay(node: &mut Node) -> Duration {
    node.reconciler.schedule(node.now) - node.now
}

#[test]
fn retries_back_off_to_ten_seconds_and_a_new_change_starts_afresh() {
    let mut node = node_without_key();
    for revision in [2, 3] {
        assert!(node.push(&rules(revision, needs_key())).retrying);
        for longest in [250, 500, 1000, 2000, 4000, 8000, 10_000, 10_000] {
            let longest = Duration::from_millis(longest);
            let delay = next_delay(&mut node);
            assert!(longest / 2 <= delay && delay <= longest, "{delay:?}");
            let early = node.now + delay / 2;
            assert!(!node.reconciler.poll(early));
            assert_eq!(node.reconciler.schedule(early), node.now + delay);
            node.wake_by(Time::NEVER);
        }
    }
    bring_key_back(&mut node);
    assert_eq!(node.revision(), 3);

    node.disk.fail(0..usize::MAX);
    node.reconciler
        .set_gate("acme", GateAction::Gate, &Author::default())
        .unwrap();
    assert!(next_delay(&mut node) <= Duration::from_millis(250));
}

#[test]
fn nodes_that_fail_together_do_not_retry_together() {
    let delays = [1, 2].map(|seed| {
        let mut node = Node::new(&plain(1), Config { seed, ..config() });
        node.machine.get().lacks_key = true;
        node.push(&rules(2, needs_key()));
        next_delay(&mut node)
    });
    assert_ne!(delays[0], delays[1]);
}

#[test]
fn a_mistake_is_not_retried_even_beside_a_missing_key() {
    let mut node = node_without_key();
    assert!(!node.push(&broken(rules(2, needs_key()))).retrying);
    assert_eq!(node.reconciler.schedule(node.now), Time::NEVER);
}

#[test]
fn a_retry_does_not_set_a_gate_that_was_lifted_by_hand() {
    let mut node = node_without_key();
    let report = node.push(&without_globex(rules(2, needs_key())));
    assert_eq!(report.outcome, Gated);
    assert!(node.is_gated("globex"));
    let lifted = node
        .reconciler
        .set_gate("globex", GateAction::Ungate, &Author::default());
    assert_eq!(lifted, Ok(()));
    node.wait(10_000);
    assert!(node.reconciler.summary().is_retrying && !node.is_gated("globex"));
}

#[test]
fn a_pending_file_is_tried_again_after_a_restart_but_not_by_a_reload() {
    let mut node = node_with_pending_file();
    assert_eq!(node.reconciler.reload(), Ok(RuleFileState::Unchanged));
    node.restart();
    bring_key_back(&mut node);
    assert_eq!(node.revision(), 2);
    node.push(&plain(3));
    node.restart();
    assert_eq!(node.revision(), 3);
}

#[test]
fn a_push_replaces_a_pending_file_for_good_wherever_it_crashes() {
    for step in 0..30 {
        let mut node = node_with_pending_file();
        node.disk.fail(step..usize::MAX);
        let report = node.push(&plain(3));
        node.machine.get().lacks_key = false;
        for disk in node.disk.after_crashes() {
            node.restart_on(disk, Start::Fresh);
            assert!(node.revision() == 3 || report.outcome != Applied, "{step}");
        }
    }
}

#[test]
fn a_dry_run_an_unreadable_push_and_a_conflict_replace_nothing() {
    let mut node = node_with_pending_file();
    let dry_run = Options {
        dry_run: true,
        ..Options::default()
    };
    assert_eq!(push_with(&mut node, &plain(3), dry_run).outcome, Applied);
    assert_eq!(node.push(&json!({})).outcome, Rejected);
    assert_eq!(node.push(&versioned(3, 1)).outcome, Conflict);
    assert!(node.reconciler.summary().is_retrying);
    node.restart();
    bring_key_back(&mut node);
    assert_eq!(node.revision(), 2);
}

#[test]
fn putting_the_file_back_cancels_its_retry_but_not_that_of_a_push() {
    let mut node = node_with_pending_file();
    node.machine.write(RULE_FILE, plain(1));
    assert_eq!(node.reconciler.reload(), Ok(RuleFileState::Unchanged));
    assert!(!node.reconciler.summary().is_retrying);

    node.push(&rules(3, needs_key()));
    assert_eq!(node.reconciler.reload(), Ok(RuleFileState::Unchanged));
    bring_key_back(&mut node);
    assert_eq!(node.revision(), 3);
}

#[test]
fn a_file_that_is_stale_or_broken_is_tried_once() {
    for rules in [versioned(2, 0), broken(plain(2))] {
        let mut node = Node::new(&plain(1), config());
        node.machine.write(RULE_FILE, rules);
        assert_eq!(node.reconciler.reload(), Ok(RuleFileState::Changed));
        assert_eq!(node.reconciler.reload(), Ok(RuleFileState::Unchanged));
    }
}

#[test]
fn pushing_the_rule_file_counts_as_its_try() {
    let mut node = Node::new(&plain(1), config());
    node.machine
        .write(RULE_FILE, rules(2, with_module("own.wasm")));
    let change = node.machine.send_rule_file();
    node.send(change);
    assert!(node.machine.get().uploads.is_empty());
    node.push(&plain(3));
    node.restart();
    assert_eq!(node.revision(), 3);
}

#[test]
fn pushing_the_same_text_with_another_module_is_no_try_of_the_file() {
    let mut node = Node::new(&rules(1, with_module("own.wasm")), config());
    node.machine.write(MODULE_FILE, "the sender's");
    let change = node.machine.send_rule_file();
    node.machine.write(MODULE_FILE, "first");
    node.send(change);
    assert_eq!(node.reconciler.reload(), Ok(RuleFileState::Unchanged));
}

#[test]
fn a_module_that_has_gone_is_no_change_and_one_that_differs_is() {
    let mut node = Node::new(&rules(1, with_module("own.wasm")), config());
    node.machine.remove(MODULE_FILE);
    node.machine.take_log();
    node.restart();
    let log = node.machine.take_log();
    assert!(matches!(log[..], [Logged::NamedFileMissing]), "{log:?}");
    assert!(node.is_complete());

    node.machine.write(MODULE_FILE, "second");
    assert_eq!(node.reconciler.reload(), Ok(RuleFileState::Changed));
    assert!(
        node.serving()
            .rules
            .files()
            .contains(&Digest::of(b"second"))
    );
}

#[test]
fn a_file_waits_for_the_module_that_it_names() {
    let mut node = Node::new(&plain(1), config());
    node.machine.remove(MODULE_FILE);
    node.machine
        .write(RULE_FILE, rules(2, with_module("own.wasm")));
    node.reconciler.reload().unwrap();
    node.machine.write(MODULE_FILE, "late");
    node.wait(250);
    assert_eq!(node.revision(), 2);
    assert_eq!(node.reconciler.reload(), Ok(RuleFileState::Unchanged));
}

#[test]
fn a_pending_file_is_not_lost_when_its_module_goes_and_comes_back() {
    let mut node = node_without_key();
    let needs = patched(&needs_key(), with_module("own.wasm"));
    node.machine.write(RULE_FILE, rules(2, needs));
    node.reconciler.reload().unwrap();
    node.machine.remove(MODULE_FILE);
    node.reconciler.reload().unwrap();
    node.machine.write(MODULE_FILE, "first");
    node.reconciler.reload().unwrap();
    bring_key_back(&mut node);
    assert_eq!(node.revision(), 2);
}

#[test]
fn a_pending_push_keeps_its_uploads() {
    let mut node = node_without_key();
    let digest = Digest::of(b"uploaded");
    let bytes = b"uploaded"[..].into();
    node.machine.get().uploads.insert(digest, bytes);
    node.push(&rules(2, patched(&needs_key(), with_module(digest))));
    assert_eq!(node.machine.get().uploads.len(), 1);
    assert_eq!(node.machine.get().kept_rule_sets, 2);
    node.machine.get().uploads.clear();
    bring_key_back(&mut node);
    assert_eq!(node.revision(), 2);
    assert_eq!(node.machine.get().kept_rule_sets, 1);
}

#[test]
fn files_are_followed_within_half_a_second_if_they_are_watched() {
    for watch in [true, false] {
        let mut node = Node::new(&plain(1), Config { watch, ..config() });
        node.machine
            .write(RULE_FILE, rules(2, with_module("own.wasm")));
        node.wait(500);
        node.reconciler.poll(node.now);
        assert_eq!(node.revision() == 2, watch);
        node.wait(500);
        assert!(!node.reconciler.poll(node.now), "nothing has changed");
        node.machine.write(MODULE_FILE, "second");
        node.wait(500);
        let modules = node.serving().rules.files();
        assert_eq!(modules.contains(&Digest::of(b"second")), watch);
    }
}

#[test]
fn retained_rules_get_their_key_and_their_policy_when_those_come_back() {
    for needs in [needs_key(), with_module("own.wasm")] {
        let mut node = Node::new(&rules(1, needs), config());
        node.machine.get().lacks_key = true;
        node.machine.get().lacks_compiler = true;
        node.restart();
        let log = node.machine.take_log();
        assert!(matches!(log.last(), Some(Logged::ResourceMissing)));
        node.wait(60_000);
        assert!(!node.is_complete());
        node.machine.get().lacks_compiler = false;
        bring_key_back(&mut node);
        assert!(node.is_complete());
    }
}

#[test]
fn a_reload_reads_keys_again() {
    let mut node = Node::new(&rules(1, needs_key()), config());
    node.machine.get().lacks_key = true;
    node.reconciler.reload().unwrap();
    assert!(!node.is_complete());
    node.push(&plain(2));
    assert_eq!(node.reconciler.schedule(node.now), Time::NEVER);
}

#[test]
fn with_nothing_retained_a_bad_file_fails_every_start() {
    let machine = Machine::default();
    let disk = SimulatedDisk::default();
    machine.write(RULE_FILE, broken(plain(1)));
    for _ in 0..2 {
        assert!(Node::start(machine.clone(), disk.clone(), config(), Start::Fresh).is_err());
    }

    let mut node = Node::start(machine, disk, Config::default(), Start::Fresh).unwrap();
    let change = Change::Tenant {
        name: "acme".into(),
        text: Some(acme(1).to_string()),
    };
    let report = node.send(change);
    assert_eq!(report.errors[0].cause, "there is no rule set to change");
}

#[test]
fn a_new_process_saves_inherited_gates_and_applies_the_file_once_it_is_alone() {
    let mut node = Node::new(&plain(1), config());
    node.disk.fail(0..usize::MAX);
    node.reconciler
        .set_gate("acme", GateAction::Gate, &Author::default())
        .unwrap();
    let gates = node.reconciler.pause();
    node.disk.fail(0..0);
    node.machine.write(RULE_FILE, plain(2));
    node.restart_on(node.disk.clone(), Start::Takeover(gates));
    assert!(node.is_gated("acme") && node.revision() == 1);
    assert!(!node.reconciler.summary().is_saved);
    node.reconciler.finish_takeover();
    assert_eq!(node.revision(), 2);
    node.restart();
    assert!(node.is_gated("acme"));
}

#[test]
fn a_pause_saves_what_the_disk_had_refused() {
    let mut node = Node::new(&plain(1), config());
    node.disk.fail(0..1);
    node.reconciler
        .set_gate("acme", GateAction::Gate, &Author::default())
        .unwrap();
    assert!(!node.reconciler.summary().is_saved);
    node.reconciler.pause();
    node.restart();
    assert!(node.is_gated("acme"));
}

#[test]
fn a_gate_needs_a_tenant_and_lifting_it_needs_the_disk() {
    let mut node = Node::new(&plain(1), config());
    for action in [GateAction::Gate, GateAction::Ungate] {
        let result = node
            .reconciler
            .set_gate("nobody", action, &Author::default());
        assert_eq!(result, Err(SetGateError::UnknownTenant));
    }
    for step in 0..5 {
        node.reconciler
            .set_gate("acme", GateAction::Gate, &Author::default())
            .unwrap();
        node.disk.fail(step..step + 1);
        let result = node
            .reconciler
            .set_gate("acme", GateAction::Ungate, &Author::default());
        assert!(matches!(result, Err(SetGateError::Failed(_))), "{step}");
        node.wait(250);
        node.restart();
        assert!(node.is_gated("acme"), "{step}");
    }
}

#[test]
fn the_summary_counts_every_attempt_but_dry_runs() {
    let mut node = Node::new(&plain(1), config());
    let applied_at = node.reconciler.summary().applied_at;
    node.push(&plain(1));
    node.push(&broken(without_globex(plain(2))));
    let dry_run = Options {
        dry_run: true,
        ..Options::default()
    };
    push_with(&mut node, &plain(3), dry_run);

    let summary = node.reconciler.summary();
    assert_eq!(summary.outcomes.iter().sum::<u64>(), 3);
    for outcome in [Applied, Unchanged, Gated] {
        assert_eq!(summary.outcomes[outcome as usize], 1);
    }
    assert!(applied_at.is_some() && summary.applied_at == applied_at);
    assert_eq!(summary.gates.len(), 1);
    let last = summary.last_apply.unwrap();
    assert_eq!((&*last.source, last.outcome), ("request", Gated));
    assert_eq!(last.errors.len(), 1);
}

#[test]
fn versions_and_preconditions_decide_as_the_outcome_table_says() {
    let mut node = Node::new(&versioned(1, 5), config());
    for (digest, outcome) in [
        (Digest::of(b""), Conflict),
        (node.serving().digest.unwrap(), Unchanged),
    ] {
        let mut request = request(pushed(&plain(1)));
        request.precondition.if_match = Some(Tags::Digests(vec![digest]));
        assert_eq!(node.reconciler.apply(&request).unwrap().outcome, outcome);
    }
    let none = Options::default();
    let if_version = |version| Options {
        if_version: Some(version),
        ..none
    };
    let reset = |options| Options {
        reset_version: true,
        ..options
    };
    let keep_version = Options {
        keep_version: true,
        ..none
    };
    let rows = [
        (plain(2), if_version(4), Conflict, 5),
        (versioned(2, 4), none, Stale, 5),
        (versioned(2, 5), none, Conflict, 5),
        (versioned(1, 5), none, Unchanged, 5),
        (plain(1), if_version(5), Unchanged, 5),
        (versioned(1, 6), none, Unchanged, 6),
        (plain(2), none, Applied, 7),
        (plain(3), keep_version, Applied, 7),
        (versioned(4, 2), reset(none), Rejected, 7),
        (versioned(4, 2), reset(if_version(7)), Applied, 2),
        // A gate keeps lower versions out, even after it was carried out.
        (broken(without_globex(versioned(5, 9))), none, Gated, 2),
        (versioned(5, 8), none, Stale, 2),
        (without_globex(plain(5)), keep_version, Applied, 2),
        (versioned(6, 8), none, Stale, 2),
        (versioned(6, 9), none, Stale, 2),
        (plain(6), none, Applied, 9),
    ];
    for (row, (rules, options, outcome, version)) in rows.into_iter().enumerate() {
        let report = push_with(&mut node, &rules, options);
        assert_eq!(
            (report.outcome, report.version),
            (outcome, version),
            "{row}"
        );
        node.restart();
        assert_eq!(node.serving().version, version, "{row}");
    }
}

#[test]
fn a_gate_lifts_only_under_a_version_above_its_own() {
    let mut node = Node::new(&versioned(1, 3), config());
    node.push(&broken(without_globex(plain(2))));
    assert_eq!(node.reconciler.summary().gates[0].version, Some(4));
    node.push(&versioned(1, 4));
    assert!(node.is_gated("globex"));

    let reset = Options {
        reset_version: true,
        if_version: Some(4),
        ..Options::default()
    };
    push_with(&mut node, &versioned(1, 1), reset);
    assert!(node.is_gated("globex"));
    node.push(&versioned(1, 2));
    assert!(!node.is_gated("globex"));
}

#[test]
fn a_tenant_that_had_an_id_must_keep_one() {
    let with_id = json!({ "tenants": { "globex": { "id": "first" } } });
    let mut node = Node::new(&rules(1, with_id), config());
    let report = node.push(&plain(2));
    assert_eq!(report.outcome, Gated);
    assert!(report.errors[0].cause.contains("had an id"));
}

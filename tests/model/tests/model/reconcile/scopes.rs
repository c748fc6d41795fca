//! Changes to different tenants keep out of each other's way, and share commits.

use namegate_core::reconcile::{Author, Change, Config, GateAction, Request, Start, Tags};
use namegate_core::state::ApplyOutcome::{Applied, Conflict, Gated, Rejected, Unchanged};
use namegate_core::state::Report;
use namegate_model::{Value, json, patched};

use super::node::{
    MODULE_FILE, Node, RULE_FILE, acme, config, needs_key, own_tenant, put, remove, request, rules,
    slow, with_module, without_globex,
};

fn plain(revision: u64) -> Value {
    rules(revision, json!({}))
}

/// It serves revision 1, while `next` in the rule file waits for the key.
fn with_pending_file(next: &Value) -> Node {
    let mut node = Node::new(&plain(1), config());
    node.machine.get().lacks_key = true;
    node.machine.write(RULE_FILE, patched(next, needs_key()));
    node.reconciler.reload().unwrap();
    node
}

fn mend(node: &mut Node) {
    node.machine.get().lacks_key = false;
    node.machine.get().is_slow = false;
    node.wait(10_000);
    assert!(!node.reconciler.summary().is_retrying);
}

fn has(node: &Node, tenant: &str) -> bool {
    node.serving().rules.tenants.contains_key(tenant)
}

/// Sends them all before the reconciler looks. Gives the reports of each commit.
fn together(node: &mut Node, requests: &[Request]) -> Vec<Vec<Report>> {
    let mut waiting: Vec<&Request> = requests.iter().collect();
    let mut commits = Vec::new();
    while !waiting.is_empty() {
        let reports = node.reconciler.apply_next(&waiting).unwrap();
        waiting.drain(..reports.len());
        commits.push(reports);
    }
    commits
}

#[test]
fn a_pending_file_outlasts_a_tenants_removal_and_never_undoes_it_wherever_it_crashes() {
    for step in 0..60 {
        let mut node = with_pending_file(&plain(2));
        node.disk.fail(step..usize::MAX);
        let report = node.send(remove("globex"));
        assert!(step < 59 || report.outcome == Applied);
        node.machine.get().lacks_key = false;
        for disk in node.disk.after_crashes() {
            node.restart_on(disk, Start::Fresh);
            assert_eq!(node.revision(), 2, "{step}");
            assert!(!has(&node, "globex") || report.outcome != Applied, "{step}");
        }
    }
}

#[test]
fn a_file_whose_module_arrives_undoes_no_later_change_and_cancels_none() {
    let mut node = Node::new(&plain(1), config());
    node.machine.remove(MODULE_FILE);
    node.machine
        .write(RULE_FILE, rules(2, with_module("own.wasm")));
    node.reconciler.reload().unwrap();
    node.send(remove("globex"));
    node.machine.get().is_slow = true;
    assert!(node.send(put("t0", slow(own_tenant(0, 7)))).retrying);
    node.machine.write(MODULE_FILE, "late");
    node.reconciler.reload().unwrap();
    assert!(node.revision() == 2 && !has(&node, "globex"));
    mend(&mut node);
    assert_eq!(node.revision_of("t0"), Some(7));
}

#[test]
fn carrying_out_a_pending_sets_withdrawal_does_not_make_it_stale() {
    let mut node = with_pending_file(&without_globex(rules(2, json!({ "version": 7 }))));
    assert_eq!(node.send(remove("globex")).outcome, Applied);
    mend(&mut node);
    assert_eq!((node.revision(), node.serving().version), (2, 7));
}

#[test]
fn a_pending_sets_version_lifts_no_gate_that_came_after_it() {
    let mut node = with_pending_file(&rules(2, json!({ "version": 7 })));
    let narrowed = json!({ "addresses": [], "limits": { "qps": 0 } });
    assert_eq!(node.send(put("globex", narrowed)).outcome, Gated);
    mend(&mut node);
    assert!(node.revision() == 2 && node.is_gated("globex"));
}

#[test]
fn a_pending_set_that_no_longer_fits_ends_with_an_error() {
    let mut node = with_pending_file(&plain(2));
    node.send(remove("globex"));
    let takes_acmes = json!({ "tenants": { "acme": { "addresses": ["10.0.0.9"] } } });
    node.push(&rules(3, patched(&needs_key(), takes_acmes)));
    node.send(put("new", json!({ "addresses": ["10.0.0.9"] })));
    mend(&mut node);
    let last = node.reconciler.summary().last_apply.unwrap();
    assert!(last.errors[0].cause.contains("overlaps"), "{last:?}");
    assert!(node.revision() == 1 && has(&node, "new"));
}

#[test]
fn a_stream_of_other_changes_starves_no_retry() {
    let mut node = Node::new(&plain(1), config());
    node.machine.get().lacks_key = true;
    node.machine.get().is_slow = true;
    assert!(node.push(&rules(2, needs_key())).retrying);
    node.machine.get().lacks_key = false;
    for revision in 0..10 {
        assert_eq!(
            node.send(put("t0", own_tenant(0, revision))).outcome,
            Applied
        );
        assert!(node.send(put("t1", slow(own_tenant(1, revision)))).retrying);
        node.wait(50);
    }
    assert_eq!((node.revision(), node.revision_of("t0")), (2, Some(9)));
}

#[test]
fn a_later_change_takes_only_its_own_tenant_out_of_a_pending_patch() {
    let mut node = Node::new(&plain(1), config());
    node.machine.get().is_slow = true;
    let tenants = json!({ "t0": slow(own_tenant(0, 1)), "t1": own_tenant(1, 1) });
    let patch = Change::Patch(json!({ "tenants": tenants }).to_string());
    assert!(node.send(patch).retrying);
    node.send(put("t1", own_tenant(1, 2)));
    mend(&mut node);
    assert_eq!(
        ["t0", "t1"].map(|it| node.revision_of(it)),
        [Some(1), Some(2)]
    );
}

#[test]
fn only_so_many_changes_wait_and_the_next_is_told_so() {
    let mut node = Node::new(&plain(1), config());
    node.machine.get().is_slow = true;
    let mut send = |n: u16| {
        let tenant = slow(json!({ "addresses": [format!("fd00::{n}")] }));
        node.send(put(&format!("n{n}"), tenant)).retrying
    };
    assert!((0..256).all(&mut send));
    assert!(!send(256) && send(0));
    mend(&mut node);
    assert!(has(&node, "n0") && has(&node, "n255") && !has(&node, "n256"));
}

#[test]
fn what_has_gone_missing_holds_up_only_what_needs_it_anew() {
    let mut node = Node::new(
        &rules(1, patched(&needs_key(), with_module("own.wasm"))),
        config(),
    );
    node.machine.get().lacks_key = true;
    node.machine.get().lacks_compiler = true;
    node.restart();
    assert_eq!(node.send(put("acme", acme(2))).outcome, Applied);
    let tuned = json!({ "pools": { "keyed": { "timeout_ms": 500 } } });
    let tuned = Change::Patch(patched(&needs_key(), tuned).to_string());
    assert_eq!(node.send(tuned).outcome, Applied);

    let routed = patched(&own_tenant(0, 3), json!({ "routes": { ".": "keyed" } }));
    assert!(node.send(put("t0", routed)).retrying);
    let second = json!({ "pools": { "second": needs_key()["pools"]["keyed"] } });
    assert!(node.send(Change::Patch(second.to_string())).retrying);
    node.machine.get().lacks_compiler = false;
    mend(&mut node);
    assert!(node.is_complete() && has(&node, "t0"));
    assert_eq!(node.serving().rules.pools.len(), 2);
}

#[test]
fn waiting_changes_share_a_commit_and_each_gets_its_own_report() {
    let mut node = Node::new(&plain(1), config());
    let changes = [
        put("t0", own_tenant(0, 1)),
        remove("nobody"),
        remove("globex"),
    ];
    let [reports] = &together(&mut node, &changes.map(request))[..] else {
        panic!("they took several commits");
    };
    let told = reports
        .iter()
        .map(|it| (it.outcome, it.changes.len(), it.withdraws_from));
    assert!(told.eq([(Applied, 1, 0), (Unchanged, 0, 0), (Applied, 1, 1)]));
    assert!(reports.iter().all(|it| it.digest == node.serving().digest));
    let digest = node.serving().rules.tenants["t0"].digest();
    assert_eq!(reports[0].tenant_digest, Some(digest));
    assert_eq!(node.history()[..2], ["tenant globex", "tenant t0"]);
}

#[test]
fn waiting_changes_end_as_they_would_one_by_one() {
    let limited = Config {
        max_withdrawals: Some(1),
        ..config()
    };
    let node = || Node::new(&plain(1), limited.clone());
    let locked = |change| {
        let mut request = request(change);
        let digest = node().serving().digest.unwrap();
        request.precondition.if_match = Some(Tags::Digests(vec![digest]));
        request
    };
    let created = |change| {
        let mut request = request(change);
        request.precondition.if_none_match = Some(Tags::Any);
        request
    };
    let t0 = || put("t0", own_tenant(0, 1));
    let t1 = || put("t1", own_tenant(1, 1));
    let both = json!({ "tenants": { "acme": null, "globex": null } });
    let cases = [
        (
            [t0(), put("t1", own_tenant(0, 1))].map(request),
            [Applied, Rejected],
        ),
        (
            [put("acme", slow(own_tenant(2, 1))), t0()].map(request),
            [Gated, Applied],
        ),
        (
            [t0(), Change::Patch(both.to_string())].map(request),
            [Applied, Rejected],
        ),
        (
            [remove("acme"), remove("globex")].map(request),
            [Applied, Applied],
        ),
        ([t0(), t1()].map(locked), [Applied, Conflict]),
        ([t0(), t0()].map(created), [Applied, Conflict]),
    ];
    for (requests, outcomes) in cases {
        let [mut grouped, mut alone] = [node(), node()];
        grouped.machine.get().is_slow = true;
        alone.machine.get().is_slow = true;
        let reports = together(&mut grouped, &requests).concat();
        for ((request, report), outcome) in requests.iter().zip(reports).zip(outcomes) {
            let own = alone.reconciler.apply(request).unwrap();
            assert_eq!(
                (report.outcome, own.outcome),
                (outcome, outcome),
                "{request:?}"
            );
            assert_eq!((report.errors, report.changes), (own.errors, own.changes));
        }
        assert_eq!(grouped.serving().digest, alone.serving().digest);
        assert_eq!(
            grouped.serving().gated_names(),
            alone.serving().gated_names()
        );
    }
}

#[test]
fn a_tenants_writer_cannot_lift_the_gate_of_a_whole_set() {
    let mut node = with_pending_file(&without_globex(plain(2)));
    let report = node.send(put("globex", json!({ "addresses": ["10.0.0.2"] })));
    assert!(
        report.warnings[0].contains("a whole rule set"),
        "{report:?}"
    );
    node.restart();
    (node.reconciler)
        .set_gate("globex", GateAction::UngateFailed, &Author::default())
        .unwrap();
    mend(&mut node);
    assert!(node.is_gated("globex"));
}

#[test]
fn a_change_that_only_replaces_does_not_bring_back_a_tenant_that_went_while_it_waited() {
    let mut node = with_pending_file(&without_globex(plain(2)));
    node.machine.get().is_slow = true;
    let mut replace = request(put("globex", slow(json!({ "addresses": ["10.0.0.2"] }))));
    replace.precondition.if_match = Some(Tags::Any);
    assert!(node.reconciler.apply(&replace).unwrap().retrying);
    node.machine.get().lacks_key = false;
    node.wait(10_000);
    mend(&mut node);
    assert!(!has(&node, "globex"));
}

#[test]
fn a_file_that_was_over_the_limit_stays_tried_when_its_earlier_text_applies() {
    let mut node = with_pending_file(&plain(2));
    node.config.max_withdrawals = Some(0);
    node.restart();
    node.machine.write(RULE_FILE, without_globex(plain(3)));
    node.reconciler.reload().unwrap();
    mend(&mut node);
    assert_eq!(node.revision(), 2);
    node.config.max_withdrawals = None;
    node.restart();
    assert_eq!(node.revision(), 2);
}

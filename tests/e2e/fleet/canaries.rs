//! Rules that go to some nodes first.

use namegate_core::wire::rtype;

use super::*;

fn with_initech(fleet: &Fleet) -> Value {
    let tenant = json!({ "id": "i", "addresses": [INITECH], "routes": { ".": "main" } });
    fleet.rules(json!({ "tenants": { "initech": tenant } }))
}

fn wait_for_canary(fleet: &Fleet, node: usize) {
    fleet.wait_until("the canary serves", |status| {
        status["canary"]["digest"] == status["nodes"][node]["digest"]
            && states(status).iter().all(|it| *it == "serving")
    });
}

#[test]
fn a_good_canary_goes_first_and_then_to_all() {
    let fleet = Fleet::serving(2);
    for (rules, flags, cause) in [
        (fleet.without_globex(), "--canary 1", "withdraws"),
        (
            fleet.marked(2),
            "--canary 2 --select zone=1",
            "--canary needs 2",
        ),
    ] {
        assert_has(
            &fleet.publish(&rules, flags, 2)["errors"].to_string(),
            &[cause],
        );
    }
    let load = fleet.load(&[0, 1]);
    // The publisher is held at the write that would end the canary.
    let relay = Relay::to(&fleet.servers[0]);
    relay.hold_after(1, &["HPUB $KV.namegate-edge-rules.head"]);
    fleet.configure("relayed.toml", &fleet.table_for(&[relay.url()], ""));
    let flags = "--canary 1 --select zone=1 --canary-seconds 1 --wait 30 -c relayed.toml";
    let mut publisher = fleet.start_publish(&with_initech(&fleet), flags);
    eventually("the canary has passed", || relay.is_holding());
    assert_eq!(fleet.codes(INITECH), [REFUSED, NOERROR]);
    let is_canary = |node: &Proxy| node.metric("fleet_canary", "");
    assert_eq!(
        fleet.nodes.iter().map(is_canary).collect::<Vec<_>>(),
        [0, 1]
    );
    relay.release();
    assert_eq!(publisher.wait(), 0, "{}", publisher.log());
    assert_eq!(fleet.codes(INITECH), [NOERROR; 2]);
    let status = fleet.converge();
    assert_eq!(
        (&status["version"], &status["canary"]),
        (&json!(2), &Value::Null)
    );
    assert_no_query_failed(load);
}

#[test]
fn a_bad_canary_goes_back_and_never_reaches_the_others() {
    let fleet = Fleet::serving(2);
    let good = fleet.status()["digest"].clone();
    let others = fleet.load(&[1]);
    let _traffic = fleet.load(&[0]);
    // It passes its probes, and fails clients' queries.
    let sick = Backend::start("sick");
    sick.behave(|seen| match seen.view().qtype() {
        rtype::SOA => seen.as_named(),
        _ => seen.code(SERVFAIL),
    });
    let pool = |pool: Value| fleet.rules(json!({ "pools": { "main": pool } }));
    for (rules, cause) in [
        (
            pool(json!({ "backends": [sick.address] })),
            "of its queries",
        ),
        (
            pool(json!({ "backends": [format!("127.0.0.1:{}", free_port())] })),
            "canary n0",
        ),
        (
            pool(json!({ "identity": "edns", "edns": { "code": 65431, "key": "absent" } })),
            "did not take",
        ),
    ] {
        let before = fleet.status()["version"].as_u64().unwrap();
        let report = fleet.publish(
            &rules,
            "--canary 1 --select zone=0 --canary-seconds 3 --wait 30",
            6,
        );
        assert_has(&report["errors"].to_string(), &[cause]);
        assert_eq!(served(&report), [&json!(before + 2), &good]);
        assert_eq!(served(&fleet.converge()), served(&report));
    }
    let history = fleet.nodes[1].get("/v1/history");
    assert!(
        history["changes"]
            .as_array()
            .unwrap()
            .iter()
            .all(|it| it["digest"] == good)
    );
    assert_no_query_failed(others);
}

#[test]
fn neither_end_of_a_canary_undoes_a_withdrawal_that_came_meanwhile() {
    let fleet = Fleet::serving(2);
    let keyed = json!({ "pools": { "main": { "identity": "edns", "edns": { "code": 65431, "key": "absent" } } } });
    for canary in [with_initech(&fleet), fleet.rules(keyed)] {
        fleet.publish_everywhere(&fleet.rules(json!({})));
        // The publisher has decided to go on, or to go back, and its write is under way.
        let relay = Relay::to(&fleet.servers[0]);
        relay.hold_after(1, &["HPUB $KV.namegate-edge-rules.head"]);
        fleet.configure("relayed.toml", &fleet.table_for(&[relay.url()], ""));
        let mut publisher =
            fleet.start_publish(&canary, "--canary 1 --canary-seconds 0 -c relayed.toml");
        eventually("the canary is judged", || relay.is_holding());
        let withdrawal = fleet.publish_everywhere(&fleet.without_globex());
        relay.release();
        assert_ne!(publisher.wait(), 0);
        assert_has(&publisher.log(), &["another publish"]);
        assert_eq!(served(&fleet.converge()), served(&withdrawal));
        assert_eq!(fleet.codes(GLOBEX), [REFUSED; 2]);
    }
}

#[test]
fn a_canary_whose_publisher_has_died_is_ended_by_the_next() {
    let fleet = Fleet::serving(2);
    let flags = "--canary 1 --select zone=0 --canary-seconds 600";
    let publisher = fleet.start_publish(&with_initech(&fleet), flags);
    wait_for_canary(&fleet, 0);
    drop(publisher);
    assert_has(&fleet.cli("status").ok(), &["canary on n0: version 2"]);

    let flags = "--canary 1 --select zone=1 --canary-seconds 600";
    let mut second = fleet.start_publish(&fleet.marked(2), flags);
    wait_for_canary(&fleet, 1);
    assert_eq!(fleet.codes(INITECH), [REFUSED; 2]);
    assert_eq!(
        fleet.publish_everywhere(&fleet.rules(json!({})))["version"],
        5
    );
    assert_eq!(second.wait(), 6);
    assert_eq!(fleet.converge()["version"], 5);
}

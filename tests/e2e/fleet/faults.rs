//! Under query load, no fault of the broker, a node or a publisher fails a query or undoes a change.

use super::*;

#[test]
fn the_brokers_leader_is_killed() {
    let mut fleet = Fleet::with_servers(3).and_serving(2);
    let load = fleet.load(&[0, 1]);
    let info = fleet.bucket(RULES).0.stream.cached_info().clone();
    assert_eq!(info.config.num_replicas, 3);
    let leader = info.cluster.unwrap().leader.unwrap();
    fleet
        .servers
        .iter_mut()
        .find(|it| it.name == leader)
        .unwrap()
        .kill();
    fleet.publish_everywhere(&fleet.without_globex());
    assert_eq!(fleet.codes(GLOBEX), [REFUSED; 2]);
    fleet.converge();
    assert_no_query_failed(load);
}

#[test]
fn a_node_is_cut_off_and_skips_versions() {
    let mut fleet = Fleet::with_servers(1);
    let relay = Relay::to(&fleet.servers[0]);
    fleet.add_node(&fleet.table_for(&[relay.url()], ""));
    let fleet = fleet.and_serving(2);
    let load = fleet.load(&[0, 1]);
    relay.hold();
    let report = fleet.publish(&fleet.without_globex(), "--wait 1", 6);
    assert_ne!(report["nodes"][0]["state"], "serving");
    fleet.wait_for_states(&["silent", "serving"]);
    assert_eq!(fleet.codes(GLOBEX), [NOERROR, REFUSED]);
    eventually("it knows", || {
        fleet.nodes[0].metric("fleet_connected", "") == 0
    });

    // Another tenant gets the name and the address.
    let successor = json!({ "tenants": { "globex": { "id": "another" } } });
    fleet.publish(&fleet.rules(successor), "", 0);
    relay.release();
    assert_eq!(fleet.converge()["version"], 3);
    assert_has(
        &fleet.nodes[0].cli("history -n 1").ok(),
        &["replaced by a tenant with another id"],
    );
    assert_no_query_failed(load);
}

#[test]
fn a_node_is_killed_in_mid_apply_and_restarts_without_the_broker() {
    let mut fleet = Fleet::serving(2);
    let load = fleet.load(&[1]);
    std::fs::write(fleet.path("ads.txt"), "ads.test\n").unwrap();
    // The first of these has a policy to compile, which takes longest.
    for (version, millis) in [(2, 30), (3, 0), (4, 5)] {
        let rules = patched(&fleet.marked(version), blocking("ads.txt"));
        let mut publisher = fleet.start_publish(&rules, "--wait 30");
        let node = &mut fleet.nodes[0];
        eventually("it has the head", || {
            node.get("/v1/status")["fleet"]["version"] == version
        });
        pause(millis);
        node.restart();
        assert!(node.get("/v1/status")["version"].as_u64() >= Some(version - 1));
        assert_eq!(publisher.wait(), 0, "{}", publisher.log());
        assert_eq!(fleet.converge()["version"], version);
    }
    fleet.servers[0].kill();
    fleet.nodes[0].restart();
    assert_eq!(fleet.codes(ACME), [NOERROR; 2]);
    assert_eq!(fleet.nodes[0].ask(ACME, "ads.test").rcode(), NXDOMAIN);
    eventually("it is ready", || fleet.nodes[0].is_ok("/readyz"));
    assert_has(&fleet.nodes[0].cli("status").ok(), &["NOT CONNECTED"]);
    fleet.servers[0].restart();
    fleet.publish_everywhere(&fleet.marked(5));
    assert_no_query_failed(load);
}

#[test]
fn the_publisher_is_killed_before_each_of_its_writes() {
    let mut fleet = Fleet::serving(1);
    let load = fleet.load(&[0]);
    let mut outcomes = Vec::new();
    for writes in 0.. {
        let before = fleet.status()["version"].as_u64().unwrap();
        let relay = Relay::to(&fleet.servers[0]);
        relay.hold_after(writes, &["PUB $KV.", "STREAM.PURGE"]);
        fleet.configure("relayed.toml", &fleet.table_for(&[relay.url()], ""));
        let mut publisher = fleet.start_publish(&fleet.marked(writes), "-c relayed.toml");
        eventually("it is held, or done", || {
            relay.is_holding() || publisher.exit_code().is_some()
        });
        let exit = publisher.exit_code();
        drop(publisher);
        outcomes.push(fleet.converge()["version"].as_u64().unwrap() - before);
        if let Some(code) = exit {
            assert_eq!(code, 0);
            break;
        }
    }
    // First the chunks, which change nothing; then the head; then the sweep.
    assert!(
        outcomes.starts_with(&[0, 0, 0, 0, 1, 1]) && outcomes.is_sorted(),
        "{outcomes:?}"
    );
    // No chunk that is needed has gone.
    fleet.add_node(&fleet.table(""));
    fleet.converge();
    assert_no_query_failed(load);
}

#[test]
fn two_publishers_race() {
    let mut fleet = Fleet::serving(1);
    let load = fleet.load(&[0]);
    // The loser has uploaded its chunks when the winner's sweep takes them.
    for (flags, exit, version) in [("--if-version 1", 2, 2), ("", 0, 4)] {
        let relay = Relay::to(&fleet.servers[0]);
        relay.hold_after(0, &["HPUB $KV.namegate-edge-rules.head"]);
        fleet.configure("relayed.toml", &fleet.table_for(&[relay.url()], ""));
        let mut loser =
            fleet.start_publish(&fleet.marked("loser"), &format!("-c relayed.toml {flags}"));
        eventually("it is about to move the head", || relay.is_holding());
        fleet.publish_everywhere(&fleet.marked(version));
        relay.release();
        assert_eq!(loser.wait(), exit, "{}", loser.log());
        assert_eq!(fleet.converge()["version"], version);
    }
    let mut publishers = [1, 2, 3, 4].map(|it| fleet.start_publish(&fleet.marked(it * 100), ""));
    assert_eq!(publishers.each_mut().map(Process::wait), [0; 4]);
    fleet.add_node(&fleet.table(""));
    assert_eq!(fleet.converge()["version"], 8);
    assert_no_query_failed(load);
}

#[test]
fn the_loser_of_a_race_does_not_undo_the_winners_withdrawal() {
    let fleet = Fleet::serving(1);
    let relay = Relay::to(&fleet.servers[0]);
    relay.hold_after(0, &["HPUB $KV.namegate-edge-rules.head"]);
    fleet.configure("relayed.toml", &fleet.table_for(&[relay.url()], ""));
    let mut loser = fleet.start_publish(&fleet.marked("loser"), "-c relayed.toml");
    eventually("it is about to move the head", || relay.is_holding());
    let withdrawal = fleet.publish_everywhere(&fleet.without_globex());
    relay.release();
    assert_eq!(loser.wait(), 2, "{}", loser.log());
    assert_has(&loser.log(), &["bring back tenant", "just withdrawn"]);
    assert_eq!(served(&fleet.converge()), served(&withdrawal));
    assert_eq!(fleet.codes(GLOBEX), [REFUSED]);
}

#[test]
fn the_brokers_store_is_wiped() {
    let mut fleet = Fleet::serving(2);
    let old_head = fleet.bucket(RULES).get("head");
    let withdrawn = fleet.publish_everywhere(&fleet.without_globex());
    fleet.nodes.pop();
    let load = fleet.load(&[0]);
    fleet.servers[0].wipe();
    fleet.cli("init --key publisher.key").ok();
    let status = fleet.wait_for_states(&["serving"]);
    assert_eq!(served(&status), served(&withdrawn));
    assert_has(
        &status["warnings"].to_string(),
        &["lost the head", "1 of the nodes"],
    );
    assert_no_query_failed(load);

    fleet.nodes[0].restart();
    fleet.add_node(&fleet.table(""));
    // A first report that is lost with the broker is retried later than a publisher waits.
    eventually("both have reported", || {
        let has_reported = |node: &Proxy| node.metric("fleet_connected", "") == 1;
        fleet.nodes.iter().all(has_reported)
    });
    let load = fleet.load(&[0]);
    fleet.servers[0].wipe();
    fleet.cli("init --key publisher.key").ok();
    let stated = patched(&fleet.rules(json!({})), json!({ "version": 1 }));
    fleet.publish(&stated, "", 5);
    let next = patched(&fleet.marked(3), json!({ "tenants": { "globex": null } }));
    for (flags, cause) in [
        ("--canary 1", "go back to"),
        ("--max-withdrawals 0", "may withdraw"),
    ] {
        assert_has(
            &fleet.publish(&next, flags, 2)["errors"].to_string(),
            &[cause],
        );
    }
    assert_eq!(fleet.publish_everywhere(&next)["version"], 3);

    fleet.bucket(RULES).put("head", &old_head);
    fleet.wait_until("the replay is reported", |it| {
        it["nodes"][1]["errors"] != json!([])
    });
    assert_eq!(fleet.converge()["version"], 3);
    assert_eq!(fleet.codes(GLOBEX), [REFUSED; 2]);
    assert_no_query_failed(load);
}

#[test]
fn the_buckets_are_deleted_between_a_nodes_heartbeats() {
    let mut fleet = Fleet::with_servers(1);
    fleet.add_node(&fleet.table("heartbeat_seconds = 600"));
    let fleet = fleet.and_serving(1);
    block_on(async {
        let jetstream = jetstream::new(async_nats::connect(fleet.servers[0].url()).await.unwrap());
        for bucket in [RULES, "namegate-edge-acks"] {
            jetstream.delete_key_value(bucket).await.unwrap();
        }
    });
    fleet.cli("init --key publisher.key").ok();
    assert_eq!(fleet.publish_everywhere(&fleet.marked(2))["version"], 2);
}

#[test]
fn no_wait_ends_well_while_a_lost_roster_lacks_a_node() {
    let mut fleet = Fleet::with_servers(1);
    let relay = Relay::to(&fleet.servers[0]);
    fleet.add_node(&fleet.table_for(&[relay.url()], ""));
    let mut fleet = fleet.and_serving(2);
    relay.hold();
    // The rules and their head stay, so only the roster shows the loss.
    block_on(async {
        let jetstream = jetstream::new(async_nats::connect(fleet.servers[0].url()).await.unwrap());
        let deleted = jetstream.delete_key_value("namegate-edge-acks");
        deleted.await.unwrap();
    });
    fleet.cli("init --key publisher.key").ok();
    fleet.wait_for_states(&["serving"]);
    // The second builds on a head that was signed after the loss.
    for _ in 0..2 {
        let report = fleet.publish(&fleet.without_globex(), "--wait 30", 6);
        assert_has(&report["warnings"].to_string(), &["1 of the nodes"]);
        assert_eq!(fleet.codes(GLOBEX), [NOERROR, REFUSED]);
    }

    fleet.nodes.remove(0);
    fleet.publish(&fleet.without_globex(), "--wait 30 --forget-missing", 0);
    let report = fleet.publish_everywhere(&fleet.without_globex());
    assert_eq!(report["warnings"], json!([]));
}

#[test]
fn no_wait_ends_well_while_two_nodes_share_a_name() {
    let mut fleet = Fleet::serving(1);
    let settings = format!(
        "# rules\nworkers = 1\nlisten = [{{ address = '[::]:{}' }}]\n\
         [fleet]\nnode = 'n0'\nheartbeat_seconds = 2\n{}",
        free_port(),
        fleet.table("")
    );
    fleet.nodes.push(Proxy::start_with(&settings, &json!({})));
    eventually("both have noticed", || {
        let has_noticed = |node: &Proxy| node.log().contains("has this name");
        fleet.nodes.iter().all(has_noticed)
    });
    let report = fleet.publish(&fleet.without_globex(), "--wait 2", 6);
    assert_has(
        &report["nodes"][0]["reasons"].to_string(),
        &["another node has this name"],
    );

    fleet.nodes.pop();
    fleet.publish_everywhere(&fleet.without_globex());
}

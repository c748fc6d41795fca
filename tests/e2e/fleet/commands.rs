//! What the commands do when all is well, and what they refuse.

use super::*;

#[test]
fn a_publish_reaches_every_node_and_keeps_the_order_of_versions() {
    let mut fleet = Fleet::with_servers(1);
    let key = read(fleet.path("publisher.key"));
    fleet.cli("init --key publisher.key").ok();
    assert_eq!(read(fleet.path("publisher.key")), key);
    let public = run(Command::new("openssl")
        .args(["pkey", "-pubout", "-in"])
        .arg(fleet.path("publisher.key")));
    assert_eq!(public.ok(), read(fleet.path("publisher.key.pub")));

    fleet.add_node(&fleet.table(""));
    let status = fleet.wait_for_states(&["behind"]);
    let node = &status["nodes"][0];
    assert_eq!(served(node), [&json!(0), &Value::Null]);
    assert_eq!(
        (&node["node"], &node["ready"], &node["errors"]),
        (&json!("n0"), &json!(false), &json!([]))
    );
    let fleet = fleet.and_serving(2);
    assert_eq!(fleet.codes(GLOBEX), [NOERROR; 2]);
    assert_has(
        &fleet.cli("status").ok(),
        &["fleet edge: version 1", "2 nodes: 2 serving"],
    );

    let same = fleet.publish_everywhere(&fleet.rules(json!({})));
    assert_eq!(
        (&same["outcome"], &same["version"]),
        (&json!("unchanged"), &json!(1))
    );
    let smaller = fleet.without_globex();
    let dry = fleet.publish(&smaller, "--dry-run", 0);
    assert_eq!(
        (&dry["version"], &dry["changes"][0]["withdrawal"]),
        (&json!(2), &json!(true))
    );
    let without_id = fleet.rules(json!({ "tenants": { "acme": { "id": null } } }));
    let misspelt =
        fleet.rules(json!({ "tenants": { "globex": null, "acme": { "adresses": [] } } }));
    for (rules, flags, exit, outcome, cause) in [
        (
            &smaller,
            "--if-version 7",
            2,
            "conflict",
            "version is 1, not 7",
        ),
        (
            &smaller,
            "--max-withdrawals 0",
            2,
            "rejected",
            "withdraws from 1",
        ),
        (
            &patched(&smaller, json!({ "version": 1 })),
            "",
            2,
            "conflict",
            "in use",
        ),
        (
            &patched(&smaller, json!({ "version": 0 })),
            "",
            5,
            "stale",
            "below",
        ),
        (&without_id, "", 2, "rejected", "has no id"),
        (&misspelt, "", 2, "rejected", "adresses"),
    ] {
        let report = fleet.publish(rules, flags, exit);
        assert_eq!(report["outcome"], outcome);
        assert_has(&report["errors"].to_string(), &[cause]);
    }
    assert_eq!(fleet.converge()["version"], 1);

    // The nodes' own limit on withdrawals is 0, and plays no part.
    let report = fleet.publish_everywhere(&patched(&smaller, json!({ "version": 10 })));
    assert_eq!(report["version"], 10);
    assert_eq!(fleet.codes(GLOBEX), [REFUSED; 2]);
}

#[test]
fn a_rollback_gives_nothing_back_unless_it_is_told_to() {
    let fleet = Fleet::serving(1);
    let first = fleet.status()["digest"].as_str().unwrap().to_owned();
    let rollback = |flags: &str| {
        fleet.cli(&format!(
            "rollback {first} --key publisher.key --wait 30 --json {flags}"
        ))
    };
    fleet.publish(&fleet.marked(2), "--reason tidying", 0);
    let report = rollback("").exits(0).json();
    assert_eq!(served(&report), [&json!(3), &json!(first)]);

    fleet.publish_everywhere(&fleet.without_globex());
    assert_has(
        &rollback("").exits(2).stderr,
        &["bring back tenant \"globex\"", "--regrant"],
    );
    assert_eq!(fleet.codes(GLOBEX), [REFUSED]);
    rollback("--regrant --reason mistaken").exits(0);
    assert_eq!(fleet.codes(GLOBEX), [NOERROR]);
    let unknown = format!("rollback {} --key publisher.key", "0".repeat(64));
    assert_has(&fleet.cli(&unknown).exits(2).stderr, &["not kept"]);
    let short = fleet.cli("rollback 0123456789ab --key publisher.key");
    assert_has(&short.exits(2).stderr, &["all 64", "fleet history"]);

    let history = fleet.cli("history --json").json();
    let changes = history["changes"].as_array().unwrap();
    let versions: Vec<&Value> = changes.iter().map(|it| &it["version"]).collect();
    assert_eq!(versions, [5, 4, 3, 2, 1]);
    assert_eq!(changes[3]["reason"], "tidying");
    assert_has(
        &fleet.cli("history --tenant globex -n 2").ok(),
        &["WITHDRAWN", "mistaken"],
    );
    assert_eq!(
        fleet.nodes[0].get("/v1/history")["changes"][0]["reason"],
        "mistaken"
    );
}

#[test]
fn taking_a_range_out_of_allow_is_a_withdrawal() {
    let fleet = Fleet::serving(1);
    let allow = json!({ "transfer": ["10.1.0.7"] });
    fleet.publish_everywhere(&fleet.rules(json!({ "tenants": { "acme": { "allow": allow } } })));
    let allowing = fleet.status()["digest"].as_str().unwrap().to_owned();
    let without = fleet.rules(json!({}));
    for (flags, cause) in [
        ("--max-withdrawals 0", "withdraws from 1"),
        ("--canary 1", "it withdraws something"),
    ] {
        let report = fleet.publish(&without, flags, 2);
        assert_has(&report["errors"].to_string(), &[cause]);
    }
    fleet.publish_everywhere(&without);
    let rollback = fleet.cli(&format!("rollback {allowing} --key publisher.key --json"));
    assert_has(&rollback.exits(2).stderr, &["back transfers to 10.1.0.7"]);
}

#[test]
fn a_node_refuses_local_changes_and_takes_gates_and_a_takeover() {
    let mut fleet = Fleet::serving(1);
    let node = &fleet.nodes[0];
    node.write("local.json", fleet.marked("local").to_string());
    assert_has(
        &node.cli("apply local.json").exits(2).stderr,
        &["namegate fleet publish"],
    );
    assert_eq!(node.http("DELETE", "/v1/tenants/globex", "").0, 409);
    node.cli("apply local.json --dry-run").ok();
    node.cli("gate globex").ok();
    fleet.publish_everywhere(&fleet.marked(2));
    assert_eq!(fleet.codes(GLOBEX), [SERVFAIL]);
    node.cli("ungate globex").ok();
    assert_eq!(fleet.codes(GLOBEX), [NOERROR]);
    assert_has(&node.cli("status").ok(), &["fleet      edge, as node n0"]);

    let load = fleet.load(&[0]);
    let old = fleet.nodes[0].launch(Command::new(binary()).args(["run", "--takeover"]));
    assert_eq!(old.unwrap().wait(), 0);
    fleet.publish_everywhere(&fleet.marked(3));
    assert_no_query_failed(load);
}

#[test]
fn a_wait_names_each_node_that_does_not_serve() {
    let mut fleet = Fleet::serving(2);
    // Only a node can tell that it lacks this key.
    let keyed = json!({ "pools": { "main": { "identity": "edns", "edns": { "code": 65431, "key": "absent" } } } });
    let report = fleet.publish(&fleet.rules(keyed.clone()), "--wait 30", 6);
    assert_eq!(states(&report), ["rejected"; 2]);
    assert_has(&report["nodes"][0]["errors"].to_string(), &["absent"]);
    let report = fleet.publish(&patched(&fleet.without_globex(), keyed), "--wait 30", 6);
    assert_eq!(states(&report), ["gated"; 2]);
    assert_eq!(fleet.codes(GLOBEX), [SERVFAIL; 2]);

    let dead =
        json!({ "pools": { "main": { "backends": [format!("127.0.0.1:{}", free_port())] } } });
    let report = fleet.publish(&patched(&fleet.without_globex(), dead), "--wait 2", 6);
    assert!(!states(&report).contains(&"serving"), "{report:#}");
    fleet.wait_until("the node says why", |it| {
        it["nodes"][0]["reasons"]
            .to_string()
            .contains("not verified")
    });

    // It has only just gone, so its last report is fresh, and of these very rules.
    fleet.publish_everywhere(&fleet.without_globex());
    fleet.nodes.pop();
    std::fs::write(fleet.path("same.json"), fleet.without_globex().to_string()).unwrap();
    let waited = fleet
        .cli("publish same.json --key publisher.key --wait 1")
        .exits(6);
    assert_has(&waited.stdout, &["\nn1 "]);
    fleet.wait_for_states(&["serving", "silent"]);
    assert!(
        fleet
            .cli("status")
            .ok()
            .lines()
            .nth(2)
            .unwrap()
            .starts_with("n1    SILENT")
    );
    fleet.cli("forget n7").exits(2);
    fleet.cli("forget n1").ok();
    fleet.publish_everywhere(&fleet.marked(9));

    fleet.nodes[0].process().signal(Signal::TERM);
    assert_eq!(fleet.nodes[0].process().wait(), 0);
    fleet.wait_for_states(&["silent"]);
    fleet.cli("forget n0").ok();
    assert_eq!(
        fleet.publish(&fleet.marked(10), "--wait 1", 6)["nodes"],
        json!([])
    );
}

#[test]
fn a_wait_shows_its_progress_only_on_a_terminal() {
    let fleet = Fleet::serving(1);
    std::fs::write(fleet.path("next.json"), fleet.marked(2).to_string()).unwrap();
    let arguments = "publish next.json --key publisher.key --wait 30";
    let mut script = Command::new("script");
    script.args(["--quiet", "--return", "--command"]);
    script.arg(format!("\"$PROGRAM\" fleet {arguments}"));
    script.arg("typescript").env("PROGRAM", binary());
    let shown = run(script.current_dir(fleet.home.path())).ok();
    assert_has(&shown, &["version 2: 1 of 1 nodes serve it"]);
    let piped = fleet.cli(arguments).exits(0).stderr;
    assert!(!piped.contains("nodes serve it"), "{piped}");
}

#[test]
fn a_small_change_moves_little_and_old_chunks_are_swept() {
    let fleet = Fleet::serving(1);
    let settings = format!(
        "history.rule_sets = 1\n{}",
        read(fleet.path("namegate.toml"))
    );
    std::fs::write(fleet.path("namegate.toml"), settings).unwrap();
    let mut rules = fleet.rules(blocking("ads.txt"));
    for number in 0..1000 {
        let address = format!("127.1.{}.{}", number / 250, number % 250 + 1);
        let tenant = json!({ "id": format!("id-{number}"), "addresses": [address], "routes": { ".": "main" } });
        rules["tenants"][format!("tenant-{number}")] = tenant;
    }
    let list: String = (0..60_000)
        .map(|it| format!("host-{it}.ads.test\n"))
        .collect();
    let bucket = fleet.bucket(RULES);
    let received = || fleet.nodes[0].metric("fleet_bytes_total", "received");
    // Gives the bytes that the publisher sent, and those that the node received.
    let publish = |rules: &Value, list: &str| {
        std::fs::write(fleet.path("ads.txt"), list).unwrap();
        let before = received();
        let sent = fleet.publish_everywhere(rules)["sent_bytes"]
            .as_u64()
            .unwrap();
        // The count is taken after the report that ended the wait.
        let counted = received();
        eventually("the node counts again", || received() > counted);
        [sent, received() - before]
    };
    let whole = publish(&rules, &list);
    assert!(
        whole.iter().all(|bytes| *bytes > list.len() as u64),
        "{whole:?}"
    );
    let first_chunks = bucket.chunks();

    rules["tenants"]["tenant-500"]["labels"] = json!({ "tier": "gold" });
    let longer = list.replace("host-30000.", "new.test\nhost-30000.");
    let small = publish(&rules, &longer);
    assert!(
        small[0] < whole[0] / 10 && small[1] < whole[1] / 10,
        "{small:?} of {whole:?}"
    );
    assert_eq!(fleet.nodes[0].ask(ACME, "new.test").rcode(), NXDOMAIN);

    // The set before the last is kept, with its list.
    let large = fleet.status()["digest"].as_str().unwrap().to_owned();
    let smaller = fleet.publish_everywhere(&fleet.marked(1));
    fleet
        .cli(&format!(
            "rollback {large} --key publisher.key --regrant --wait 30"
        ))
        .ok();
    assert_eq!(fleet.nodes[0].ask(ACME, "new.test").rcode(), NXDOMAIN);
    assert_eq!(
        fleet.publish_everywhere(&fleet.marked(1))["digest"],
        smaller["digest"]
    );
    fleet.publish_everywhere(&fleet.marked(2));
    let last_chunks = bucket.chunks();
    assert!(
        first_chunks.len() > 100 && last_chunks.len() < 20,
        "{last_chunks:?}"
    );
}

#[test]
fn mistakes_in_the_table_and_a_missing_broker_are_explained() {
    let home = tempfile::tempdir().unwrap();
    let with = |settings: &str, arguments: &[&str]| {
        std::fs::write(home.path().join("namegate.toml"), settings).unwrap();
        namegate(home.path(), arguments)
    };
    let bad = "rules = 'r'\n[fleet]\nservers = ['http://user:secret@127.0.0.1']\nname = 'a.b'\nnode = '>'\ntls.key = 'k'";
    let errors = with(bad, &["check"]).exits(2).stderr;
    assert_has(
        &errors,
        &[
            ":1: a fleet's node",
            ":3: this is not",
            "fleet's name",
            "node's name",
            "needs both",
        ],
    );
    assert!(!errors.contains("secret"));

    let table = format!(
        "[fleet]\nservers = ['127.0.0.1:{}']\nname = 'edge'\n",
        free_port()
    );
    let node = format!("listen = [{{ address = '127.0.0.1:0' }}]\n{table}node = 'n'\n");
    let trusting = format!("{node}trust = ['key']");
    assert_has(
        &with(&table, &["run"]).exits(2).stderr,
        &["nothing to listen on"],
    );
    assert_has(&with(&node, &["run"]).exits(2).stderr, &["trusts no key"]);
    assert_has(
        &with(&table, &["fleet", "init", "--key", "key"])
            .exits(1)
            .stderr,
        &["no broker"],
    );
    assert_has(
        &with(&trusting, &["run"]).exits(2).stderr,
        &["holds no public key"],
    );

    let fleet = Fleet::uninitialised(home, 1, &[]);
    fleet.configure(
        "namegate.toml",
        &fleet.table("").replace("publisher.key", "key"),
    );
    assert_has(
        &fleet.cli("status").exits(1).stderr,
        &["namegate fleet init"],
    );
}

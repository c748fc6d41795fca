//! What a node will not take from its broker, and who may connect to that broker.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use nkeys::KeyPair;

use super::*;

fn wait_for_error(fleet: &Fleet, cause: &str) -> Value {
    fleet.wait_until(cause, |it| {
        it["nodes"][0]["errors"].to_string().contains(cause)
    })
}

#[test]
fn a_head_that_is_unsigned_foreign_or_replayed_changes_nothing_and_is_reported() {
    let mut fleet = Fleet::serving(1);
    let bucket = fleet.bucket(RULES);
    let replayed = bucket.get("head");
    let good = fleet.publish_everywhere(&fleet.without_globex());
    let regrant = patched(&fleet.rules(json!({})), json!({ "version": 50 }));

    fleet.configure("core.toml", &fleet.table("").replace("'edge'", "'core'"));
    fleet.cli("init --key publisher.key -c core.toml").ok();
    fleet.publish(&regrant, "-c core.toml", 0);
    let foreign = fleet.bucket("namegate-core-rules").get("head");
    let mut signed: Value = serde_json::from_slice(&bucket.get("head")).unwrap();
    let body = signed["body"]
        .as_str()
        .unwrap()
        .replace("\"version\":2", "\"version\":50");
    signed["body"] = json!(body);
    for (head, cause) in [
        (body.into_bytes(), "not a signed head"),
        (signed.to_string().into(), "no signature"),
        (foreign, "for the fleet"),
        (vec![b' '; 500_000], "over 64 KiB"),
        (replayed, "older than"),
    ] {
        bucket.put("head", &head);
        let status = wait_for_error(&fleet, cause);
        assert_eq!(served(&status), served(&good));
        assert_ne!(status["warnings"], json!([]));
        fleet.assert_nodes_serve(&good);
    }
    fleet.nodes[0].restart();
    eventually("the replay is refused again", || {
        fleet.nodes[0].metric("fleet_head_refused", "") == 1
    });

    fleet.configure(
        "other.toml",
        &fleet.table("").replace("publisher.key", "other.key"),
    );
    fleet.cli("init --key other.key -c other.toml").ok();
    assert_has(
        &fleet.publish(&regrant, "--key other.key", 2)["error"].to_string(),
        &["`trust`"],
    );
    let report = fleet.publish(&regrant, "--key other.key -c other.toml --wait 30", 6);
    assert_eq!(states(&report), ["rejected"]);
    assert_eq!(fleet.codes(GLOBEX), [REFUSED]);

    let mended = fleet.publish_everywhere(&fleet.without_globex());
    assert_eq!(served(&mended), served(&good));
    fleet.wait_until("no error is left", |it| {
        it["nodes"][0]["errors"] == json!([])
    });
}

#[test]
fn the_signing_key_is_replaced_while_a_node_runs() {
    let mut fleet = Fleet::with_servers(1);
    let spare = fleet.path("spare.pub");
    std::fs::write(&spare, UNUSED_PUBLIC_KEY).unwrap();
    let table = fleet
        .table("")
        .replace("trust = [", &format!("trust = [{spare:?}, "));
    fleet.configure("namegate.toml", &table);
    fleet.add_node(&table);
    let fleet = fleet.and_serving(1);
    fleet.cli("init --key next.key").ok();
    std::fs::copy(fleet.path("next.key.pub"), &spare).unwrap();
    let report = fleet.publish(&fleet.marked(2), "--key next.key --wait 30", 0);
    assert_eq!(report["version"], 2);

    std::fs::rename(fleet.path("publisher.key.pub"), fleet.path("old.pub")).unwrap();
    // Taking its file away does not revoke a key, and the node says so.
    fleet.configure("old.toml", &table.replace("publisher.key.pub", "old.pub"));
    fleet.publish(&fleet.marked(2), "-c old.toml --wait 30", 0);
    eventually("it is logged", || {
        fleet.nodes[0]
            .log()
            .contains("earlier keys are still trusted")
    });
    std::fs::write(fleet.path("publisher.key.pub"), UNUSED_PUBLIC_KEY).unwrap();
    assert_eq!(
        states(&fleet.publish(&fleet.marked(3), "-c old.toml --wait 30", 6)),
        ["rejected"]
    );
    fleet.assert_nodes_serve(&report);
}

#[test]
fn a_damaged_chunk_changes_nothing_but_withdrawals_still_gate() {
    let mut fleet = Fleet::serving(1);
    let good = fleet.status();
    let bucket = fleet.bucket(RULES);
    let chunk_with = |text: &str| {
        let has_text = |key: &String| String::from_utf8_lossy(&bucket.get(key)).contains(text);
        bucket.chunks().into_iter().find(has_text).unwrap()
    };
    fleet.nodes[0].kill();
    fleet.publish(&fleet.marked("second"), "", 0);
    let chunk = chunk_with("{\"mark\":\"second\"}");
    let altered = String::from_utf8(bucket.get(&chunk))
        .unwrap()
        .replace(ACME, NOBODY);
    bucket.put(&chunk, altered.as_bytes());
    fleet.nodes[0].restart();
    // Until its first probes are done, a node reports the error and is still behind.
    fleet.wait_until("it rejects the altered chunk", |it| {
        let errors = it["nodes"][0]["errors"].to_string();
        errors.contains("has been altered") && states(it) == ["rejected"]
    });
    bucket.put(&chunk, &vec![0; 900_000]);
    wait_for_error(&fleet, "over 256 KiB");
    fleet.assert_nodes_serve(&good);
    fleet.publish_everywhere(&fleet.marked("second"));

    fleet.nodes[0].kill();
    std::fs::write(fleet.path("ads.txt"), "blocked.test\n").unwrap();
    let rules = patched(&fleet.without_globex(), blocking("ads.txt"));
    fleet.publish(&rules, "", 0);
    let chunk = chunk_with("blocked.test\n");
    bucket.put(&chunk, b"www.test\n");
    fleet.nodes[0].restart();
    fleet.wait_for_states(&["gated"]);
    assert_eq!(
        [fleet.codes(ACME), fleet.codes(GLOBEX)],
        [[NOERROR], [SERVFAIL]]
    );
    bucket.put(&chunk, b"blocked.test\n");
    assert_eq!(fleet.converge()["version"], 3);
    assert_eq!(fleet.codes(GLOBEX), [REFUSED]);
}

#[test]
fn a_withdrawal_does_not_wait_for_a_list_that_is_slow_to_come() {
    let mut fleet = Fleet::with_servers(1);
    let relay = Relay::to(&fleet.servers[0]);
    fleet.add_node(&fleet.table_for(&[relay.url()], ""));
    let fleet = fleet.and_serving(1);
    std::fs::write(fleet.path("ads.txt"), "blocked.test\n").unwrap();
    // The manifest and the rules pass.
    relay.hold_after(2, &["-rules.chunk."]);
    fleet.publish(
        &patched(&fleet.without_globex(), blocking("ads.txt")),
        "",
        0,
    );
    eventually("globex is gated", || fleet.codes(GLOBEX) == [SERVFAIL]);
    relay.release();
    fleet.converge();
    assert_eq!(fleet.codes(GLOBEX), [REFUSED]);
}

#[test]
fn the_shipped_broker_lets_a_node_write_only_its_own_report() {
    let home = tempfile::tempdir().unwrap();
    let script = "
        for name in deployer n0 n1 stranger; do $0/certificate ca $name; done
        $0/certificate ca broker IP:127.0.0.1
        $0/certificate route-ca route IP:127.0.0.1
        $0/users edge deployer n0 n1 >users.conf
        for server in nats-0 nats-1 nats-2; do
            mkdir $server
            cp $0/*.conf users.conf ca.pem route-ca.pem broker.* route.* $server
        done";
    let mut bash = Command::new("bash");
    run(bash
        .args(["-ec", script])
        .arg(repository("config/nats"))
        .current_dir(&home))
    .ok();
    let mut fleet = Fleet::uninitialised(home, 3, &["-c", "cluster.conf"]);
    let table_of = |fleet: &Fleet, name: &str| {
        let [ca, certificate, key] =
            ["ca.pem", &format!("{name}.pem"), &format!("{name}.key")].map(|it| fleet.path(it));
        fleet.table(&format!(
            "tls = {{ ca = {ca:?}, certificate = {certificate:?}, key = {key:?} }}"
        ))
    };
    fleet.configure("namegate.toml", &table_of(&fleet, "deployer"));
    fleet.cli("init --key publisher.key --replicas 3").ok();
    fleet.add_node(&table_of(&fleet, "n0"));
    let mut fleet = fleet.and_serving(1);
    let first = fleet.status()["digest"].as_str().unwrap().to_owned();
    fleet.publish(
        &fleet.marked(2),
        "--canary 1 --canary-seconds 0 --wait 30",
        0,
    );
    let back = fleet.cli(&format!("rollback {first} --key publisher.key --wait 30"));
    assert_eq!(back.exits(0).stderr, "");

    // The node n1 has been given the certificate of n0.
    fleet.add_node(&table_of(&fleet, "n0"));
    eventually("the broker refuses its report", || {
        let log = fleet.nodes[1].log().to_lowercase();
        log.contains("permissions violation") && log.contains("namegate-edge-acks.n1")
    });
    fleet.nodes.pop();
    assert_eq!(states(&fleet.status()).len(), 1);

    let stored = |subject: &'static str, header: Option<(&str, &str)>| {
        block_on(async {
            let client = async_nats::ConnectOptions::new()
                .add_root_certificates(fleet.path("ca.pem"))
                .add_client_certificate(fleet.path("n1.pem"), fleet.path("n1.key"))
                .custom_inbox_prefix("_INBOX.n1")
                .connect(fleet.servers[0].url());
            let mut message = jetstream::message::PublishMessage::build().payload("{}".into());
            if let Some((name, value)) = header {
                message = message.header(name, value);
            }
            let jetstream = jetstream::new(client.await.unwrap());
            let sent = jetstream.send_publish(subject, message).await.unwrap();
            sent.await.is_ok()
        })
    };
    assert!(stored("$KV.namegate-edge-acks.n1", None));
    std::thread::scope(|scope| {
        for (subject, header) in [
            ("$KV.namegate-edge-acks.n0", None),
            ("$KV.namegate-edge-rules.head", None),
            ("$KV.namegate-edge-acks.n1", Some(("Nats-Rollup", "all"))),
        ] {
            scope.spawn(move || assert!(!stored(subject, header), "{subject}"));
        }
    });
    fleet.wait_for_states(&["serving", "silent"]);
    fleet.cli("forget n1").ok();

    let misspelt = table_of(&fleet, "deployer").replace("'edge'", "'egde'");
    fleet.configure("misspelt.toml", &misspelt);
    assert_has(
        &fleet.cli("status -c misspelt.toml").exits(1).stderr,
        &["refuses this user", "namegate-egde-acks"],
    );

    let anonymous = fleet.table(&format!("tls.ca = {:?}", fleet.path("ca.pem")));
    let wrong_ca = table_of(&fleet, "deployer").replace("/ca.pem", "/route-ca.pem");
    for table in [table_of(&fleet, "stranger"), anonymous, wrong_ca] {
        fleet.configure("refused.toml", &table);
        assert_has(
            &fleet.cli("status -c refused.toml").exits(1).stderr,
            &["no broker takes"],
        );
    }
}

/// A NATS JSON web token for `subject`.
fn token(issuer: &KeyPair, subject: &KeyPair, kind: &str, claims: Value) -> String {
    let encode = |value: Value| BASE64_URL_SAFE_NO_PAD.encode(value.to_string());
    let header = encode(json!({ "typ": "JWT", "alg": "ed25519-nkey" }));
    let nats = patched(&claims, json!({ "type": kind, "version": 2 }));
    let body = encode(
        json!({ "iat": 1, "iss": issuer.public_key(), "sub": subject.public_key(), "nats": nats }),
    );
    let signed = format!("{header}.{body}");
    let signature = issuer.sign(signed.as_bytes()).unwrap();
    format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
}

#[test]
fn each_kind_of_credentials_opens_a_broker_that_is_closed_without() {
    let [operator, system, account, user] = [
        KeyPair::new_operator(),
        KeyPair::new_account(),
        KeyPair::new_account(),
        KeyPair::new_user(),
    ];
    let unlimited = json!({ "subs": -1, "data": -1, "payload": -1 });
    let limits = json!({ "conn": -1, "disk_storage": -1, "streams": -1, "consumer": -1 });
    let limits = json!({ "limits": patched(&unlimited, limits) });
    let seed = user.seed().unwrap();
    let creds = format!(
        "-----BEGIN NATS USER JWT-----\n{}\n------END NATS USER JWT------\n\n\
         -----BEGIN USER NKEY SEED-----\n{seed}\n------END USER NKEY SEED------\n",
        token(&account, &user, "user", unlimited)
    );
    let by_token = json!({
        "operator": token(&operator, &operator, "operator", json!({})),
        "system_account": system.public_key(),
        "resolver": "MEMORY",
        "resolver_preload": {
            system.public_key(): token(&operator, &system, "account", json!({})),
            account.public_key(): token(&operator, &account, "account", limits),
        },
    });
    let users = |user: Value| json!({ "authorization": { "users": [user] } });
    for (config, credentials) in [
        (by_token, Some(creds.replace('\n', "\r\n"))),
        (
            users(json!({ "nkey": user.public_key() })),
            Some(format!("\u{feff}{seed}\n")),
        ),
        (users(json!({ "user": "ops", "password": "p@ss" })), None),
    ] {
        let home = tempfile::tempdir().unwrap();
        let config = patched(&config, json!({ "jetstream": { "store_dir": "store" } }));
        std::fs::write(home.path().join("nats.conf"), format!("{config:#}")).unwrap();
        let fleet = Fleet::uninitialised(home, 1, &["-c", "../nats.conf"]);
        fleet.configure("namegate.toml", &fleet.table(""));
        fleet.cli("init --key publisher.key").exits(1);
        let table = match credentials {
            Some(text) => {
                std::fs::write(fleet.path("user.creds"), text).unwrap();
                fleet.table("credentials = 'user.creds'")
            }
            None => fleet.table("").replace("nats://", "nats://ops:p%40ss@"),
        };
        fleet.configure("namegate.toml", &table);
        fleet.cli("init --key publisher.key").ok();
        // A broker that offers no TLS is not spoken to in the clear.
        fleet.configure("namegate.toml", &format!("{table}tls = {{}}"));
        fleet.cli("status").exits(1);
    }
}

#[test]
fn a_broker_that_lists_keys_without_end_is_refused() {
    use std::io::{BufRead, BufReader, Write};

    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("nats://{}", listener.local_addr().unwrap());
    let time = "2020-01-01T00:00:00Z";
    let state = json!({ "subjects": { "$KV.namegate-edge-acks.n0": 1 } });
    let page =
        json!({ "created": time, "ts": time, "total": u32::MAX, "state": state }).to_string();
    // It gives that page in reply to every request.
    std::thread::spawn(move || {
        let mut client = listener.accept().unwrap().0;
        let info = json!({ "max_payload": 1 << 20, "headers": true, "proto": 1 });
        write!(client, "INFO {info}\r\n").unwrap();
        let lines = BufReader::new(client.try_clone().unwrap()).lines();
        let mut id = String::new();
        for line in lines.map_while(Result::ok) {
            let words: Vec<&str> = line.split_whitespace().collect();
            let reply = match words[..] {
                ["PING"] => "PONG\r\n".to_owned(),
                ["SUB", _, subscription] => {
                    id = subscription.to_owned();
                    continue;
                }
                ["PUB", _, inbox, _] | ["HPUB", _, inbox, _, _] => {
                    format!("MSG {inbox} {id} {}\r\n{page}\r\n", page.len())
                }
                _ => continue,
            };
            let _ = client.write_all(reply.as_bytes());
        }
    });
    let fleet = Fleet::uninitialised(tempfile::tempdir().unwrap(), 0, &[]);
    fleet.configure("namegate.toml", &fleet.table_for(&[url], ""));
    let mut forget = Process::spawn(&mut fleet.command("forget n0"), fleet.path("log"));
    assert_eq!(forget.wait(), 1);
    assert_has(&forget.log(), &["over 1000000 keys"]);
}

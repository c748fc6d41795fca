//! Many clients of the admin API, each with tenants of its own.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use namegate_tests::*;

fn start(settings: &str) -> (Backend, Proxy, Value) {
    let backend = Backend::start("main");
    let rules = two_tenants(&backend);
    let proxy = Proxy::start_with(settings, &rules);
    (backend, proxy, rules)
}

fn tenant(address: &str) -> Value {
    json!({ "addresses": [address], "routes": { ".": "main" } })
}

fn keyed_pool(backend: &Backend) -> Value {
    json!({ "backends": [backend.address], "identity": "edns", "edns": { "code": 65431, "key": "k" } })
}

struct Answer {
    status: u16,
    tenant_digest: Option<String>,
    body: Value,
}

/// Gives nothing if the proxy is away, or goes before it has answered. `headers` are whole lines.
fn call(socket: &Path, request: &str, headers: &str, body: &str) -> Option<Answer> {
    let mut stream = UnixStream::connect(socket).ok()?;
    let length = body.len();
    let head = format!("{request} HTTP/1.1\r\nconnection: close\r\ncontent-length: {length}\r\n");
    stream
        .write_all(format!("{head}{headers}\r\n{body}").as_bytes())
        .ok()?;
    let mut text = String::new();
    stream.read_to_string(&mut text).ok()?;
    let (head, body) = text.split_once("\r\n\r\n")?;
    let digest = head
        .lines()
        .find_map(|line| line.strip_prefix("tenant-digest: "));
    Some(Answer {
        status: head.split(' ').nth(1)?.parse().ok()?,
        tenant_digest: digest.map(Into::into),
        body: serde_json::from_str(body).ok()?,
    })
}

#[test]
fn preconditions_speak_of_one_tenant() {
    let (_backend, proxy, _) = start("");
    let socket = proxy.path("state/admin.sock");
    let send = |request: &str, header: &str, address| {
        call(
            &socket,
            request,
            &format!("{header}\r\n"),
            &tenant(address).to_string(),
        )
        .unwrap()
    };
    let (acme, new) = ("PUT /v1/tenants/acme", "PUT /v1/tenants/new");
    let lock = call(&socket, "GET /v1/tenants/acme", "", "")
        .unwrap()
        .tenant_digest;
    let lock = format!("if-match: \"{}\"", lock.unwrap());
    for (request, header, status) in [
        (acme, "if-none-match: *", 412),
        (new, "if-match: *", 412),
        (new, &lock, 412),
        ("DELETE /v1/tenants/new", "if-match: *", 412),
        (new, "if-none-match: *", 200),
        (new, "if-none-match: *", 412),
        (new, "if-match: *", 200),
    ] {
        assert_eq!(
            send(request, header, NOBODY).status,
            status,
            "{request}, {header}"
        );
    }
    assert_eq!(proxy.ask(ACME, "a.test").tenant(), ACME);

    let moved = send(acme, &lock, "127.0.1.5");
    assert_eq!(moved.status, 200, "another tenant's change spoils no lock");
    assert_eq!(send(acme, &lock, ACME).status, 412);
    let either = format!("{lock}, {}", moved.tenant_digest.unwrap());
    assert_eq!(send(acme, &either, ACME).status, 200);
}

#[test]
fn a_patch_changes_tenants_and_pools_all_at_once_or_not_at_all() {
    let (_backend, proxy, _) = start("");
    let other = Backend::start("other");
    let patch = |body: Value| proxy.http("PATCH", "/v1/rules", body.to_string());
    let pool = json!({ "backends": [other.address] });
    let moved = |address| patched(&tenant(address), json!({ "routes": { ".": "other" } }));
    let before = proxy.get("/v1/rules");
    for (body, cause) in [
        (
            json!({ "pools": { "main": null } }),
            "uses pool \\\"main\\\"",
        ),
        (
            json!({ "pools": { "other": pool }, "tenants": { "new": moved(ACME) } }),
            "overlaps",
        ),
        (
            json!({ "tenants": { "new": tenant("127.0.0.0/16") } }),
            "overlaps",
        ),
        (
            json!({ "tenants": { "new": tenant(NOBODY), "acme": {} } }),
            "lacks",
        ),
        (json!({ "tenant": { "acme": null } }), "did you mean"),
        (json!({ "version": 9 }), "unknown key"),
        (json!([]), "no JSON object"),
    ] {
        let (status, report) = patch(body);
        assert_eq!(
            (status, &report["outcome"]),
            (422, &json!("rejected")),
            "{report}"
        );
        assert_has(&report["errors"].to_string(), &[cause]);
        assert_eq!(proxy.get("/v1/rules"), before);
    }
    let failed = json!({ "tenants": { "globex": null, "new": moved(NOBODY) } });
    assert_eq!(patch(failed).1["gated"], json!(["globex"]));

    let (_, report) = patch(json!({
        "pools": { "main": null, "other": pool },
        "tenants": { "acme": moved(GLOBEX), "globex": null, "new": moved(ACME) },
    }));
    assert_eq!(
        (&report["outcome"], &report["version"]),
        (&json!("applied"), &json!(1))
    );
    assert_eq!(proxy.ask(GLOBEX, "moved.test").tenant(), GLOBEX);
    assert!(!other.seen("moved.test").is_empty());
    proxy.write("same.json", proxy.get("/v1/rules").to_string());
    assert_eq!(
        proxy.cli("check same.json --json").json()["digest"],
        report["digest"]
    );
}

#[test]
fn a_sidecar_is_told_how_to_lift_its_own_gate_and_cannot_so_lift_one_set_by_hand() {
    let (_backend, proxy, _) = start("");
    let put = |body: Value| proxy.http("PUT", "/v1/tenants/acme", body.to_string()).1;
    let lift = "/v1/tenants/acme/gate?failed_only=true";
    for (by_hand, rcode) in [(false, NOERROR), (true, SERVFAIL)] {
        assert_eq!(
            put(json!({ "addresses": [ACME], "limits": { "qps": 0 } }))["outcome"],
            "gated"
        );
        if by_hand {
            proxy.cli("gate acme").ok();
        }
        assert_has(
            &put(tenant(ACME))["warnings"].to_string(),
            &["still gated", lift],
        );
        assert_eq!(proxy.ask(ACME, "a.test").rcode(), SERVFAIL);
        assert_eq!(proxy.http("DELETE", lift, "").0, 200);
        assert_eq!(proxy.ask(ACME, "a.test").rcode(), rcode);
    }
    assert_has(
        &proxy.cli("ungate acme --failed-only").ok(),
        &["still gated by hand"],
    );
}

#[test]
fn the_end_of_a_tenants_name_is_no_file_extension() {
    let (_backend, proxy, _) = start("");
    let path = "/v1/tenants/x.json";
    assert_eq!(proxy.http("PUT", path, tenant(NOBODY).to_string()).0, 200);
    assert_eq!(proxy.http("DELETE", path, "").0, 200);
    assert_eq!(proxy.ask(NOBODY, "a.test").rcode(), REFUSED);
    assert_eq!(proxy.http("PUT", path, "addresses = ['127.0.1.7']").0, 200);
    assert_eq!(
        proxy.http("PUT", path, "addresses =").1["errors"][0]["file"],
        "tenant x.json"
    );
}

#[test]
fn a_rule_file_that_waits_for_a_key_outlasts_changes_to_tenants_and_undoes_none() {
    for restarts in [false, true] {
        let (backend, mut proxy, rules) = start("keys = { k = 'edns.key' }");
        let keyed = json!({ "pools": { "main": keyed_pool(&backend) } });
        proxy.write("rules.json", patched(&rules, keyed).to_string());
        proxy.process().signal(Signal::HUP);
        eventually("it is retrying", || {
            proxy.get("/v1/status")["retrying"] == true
        });
        for name in ["nobody", "globex"] {
            assert_eq!(
                proxy.http("DELETE", &format!("/v1/tenants/{name}"), "").0,
                200
            );
        }
        if restarts {
            proxy.restart();
        }
        proxy.write("edns.key", "secret");
        eventually("the file is applied", || {
            proxy.ask(ACME, "a.test").tenant() == "secret127.0.1.1"
        });
        assert_eq!(proxy.ask(GLOBEX, "a.test").rcode(), REFUSED);
    }
}

#[test]
fn a_key_that_has_gone_holds_up_only_what_needs_it_anew() {
    let (backend, mut proxy, rules) = start("keys = { k = 'edns.key' }");
    proxy.write("edns.key", "secret");
    let rules = patched(
        &rules,
        json!({ "pools": { "keyed": keyed_pool(&backend) } }),
    );
    proxy.apply(&rules, "applied");
    std::fs::remove_file(proxy.path("edns.key")).unwrap();
    for _ in ["before a restart", "after it"] {
        let (status, report) = proxy.http("PUT", "/v1/tenants/new", tenant(NOBODY).to_string());
        assert_eq!(status, 200, "{report}");
        assert_has(&report["warnings"].to_string(), &["edns.key"]);
        proxy.apply(&rules, "applied");
        let second = json!({ "pools": { "second": keyed_pool(&backend) } });
        assert_eq!(
            proxy.apply(&patched(&rules, second), "rejected")["retrying"],
            true
        );
        proxy.restart();
    }
}

/// The rule file is a pipe, so the apply lasts for as long as the test wants.
#[test]
fn a_gate_does_not_wait_for_an_apply_and_outlasts_its_end_or_a_kill() {
    for is_killed in [false, true] {
        let (_backend, mut proxy, rules) = start("");
        run(Command::new("sh")
            .args(["-c", "rm rules.json; mkfifo rules.json"])
            .current_dir(proxy.path("")))
        .ok();
        proxy.process().signal(Signal::HUP);
        let mut pipe = std::fs::File::create(proxy.path("rules.json")).unwrap();
        let (status, report) = proxy.http("PUT", "/v1/tenants/acme/gate", "");
        assert_eq!((status, &report["durable"]), (200, &json!(true)));
        assert_eq!(proxy.ask(ACME, "a.test").rcode(), SERVFAIL);

        let next = patched(&rules, json!({ "tenants": { "new": tenant(NOBODY) } })).to_string();
        proxy.write("rules.json", &next);
        if is_killed {
            proxy.restart();
        } else {
            pipe.write_all(next.as_bytes()).unwrap();
            drop(pipe);
        }
        assert_has(&proxy.get("/v1/history").to_string(), &["gated by hand"]);
        assert_eq!(
            [ACME, NOBODY].map(|it| proxy.ask(it, "a.test").rcode()),
            [SERVFAIL, NOERROR]
        );
        proxy.cli("ungate acme").ok();
        proxy.restart();
        assert_eq!(proxy.ask(ACME, "a.test").rcode(), NOERROR);
    }
}

/// Counts up in its own tenant, under that tenant's lock. `acknowledged` is the last count that the
/// proxy took.
fn count_up(socket: &Path, writer: usize, acknowledged: &AtomicU64, is_over: &AtomicBool) {
    let path = format!("/v1/tenants/w{writer}");
    while !is_over.load(SeqCst) {
        let Some(read) = call(socket, &format!("GET {path}"), "", "") else {
            pause(5);
            continue;
        };
        let count = read.body["labels"]["count"]
            .as_str()
            .map_or(0, |it| it.parse().unwrap());
        // The last change may have been made though its answer was lost.
        let known = acknowledged.load(SeqCst);
        assert!([known, known + 1].contains(&count), "{count} after {known}");
        acknowledged.store(count, SeqCst);

        let count = count + 1;
        let lock = match read.tenant_digest {
            Some(digest) => format!("if-match: {digest}"),
            None => "if-none-match: *".into(),
        };
        let headers = format!("{lock}\r\nchange-reason: w{writer} {count}\r\n");
        let labels = json!({ "labels": { "count": count.to_string() } });
        let body = patched(&tenant(&format!("127.0.2.{writer}")), labels).to_string();
        match call(socket, &format!("PUT {path}"), &headers, &body) {
            None | Some(Answer { status: 503, .. }) => {}
            Some(Answer { body, .. }) => {
                assert_eq!(body["outcome"], "applied", "{body}");
                acknowledged.store(count, SeqCst);
            }
        }
        // Few enough for the history to hold them all.
        pause(if count > 500 { 200 } else { 5 });
    }
}

#[test]
fn eight_writers_lose_nothing_through_kills_and_takeovers_and_the_history_lists_each_change() {
    /// Stops the writers even if the test fails.
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }

    let (_backend, mut proxy, _) = start("workers = 1");
    let socket = proxy.path("state/admin.sock");
    let counts: [AtomicU64; 8] = Default::default();
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let _stop = Stop(&is_over);
        for (writer, count) in counts.iter().enumerate() {
            let (socket, is_over) = (&socket, &is_over);
            scope.spawn(move || count_up(socket, writer, count, is_over));
        }
        for round in 0..25 {
            let before = counts.each_ref().map(|count| count.load(SeqCst));
            eventually("every writer gets on", || {
                counts
                    .iter()
                    .zip(before)
                    .all(|(now, before)| now.load(SeqCst) > before + 1)
            });
            if round % 5 == 4 {
                let old = proxy.launch(Command::new(binary()).args(["run", "--takeover"]));
                assert_eq!(old.unwrap().wait(), 0);
            } else {
                proxy.restart();
            }
        }
    });

    proxy.restart();
    let history = proxy.get("/v1/history");
    let entries = history["changes"].as_array().unwrap();
    for (writer, count) in counts.iter().enumerate() {
        let served = proxy.get(&format!("/v1/tenants/w{writer}"));
        let served: u64 = served["labels"]["count"].as_str().unwrap().parse().unwrap();
        assert!(served >= count.load(SeqCst));
        let own = entries
            .iter()
            .filter(|it| it["source"] == format!("tenant w{writer}"));
        let listed: Vec<&str> = own.map(|it| it["reason"].as_str().unwrap()).collect();
        let made: Vec<String> = (1..=served)
            .rev()
            .map(|it| format!("w{writer} {it}"))
            .collect();
        assert_eq!(listed, made);
    }
    let commits: BTreeSet<_> = entries.iter().map(|it| it["digest"].as_str()).collect();
    assert!(
        commits.len() < entries.len(),
        "no two changes shared a commit"
    );
}

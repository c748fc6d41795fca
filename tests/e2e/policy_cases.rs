//! What a case can set, what makes it fail, and `policy bench` and `policy replay`.

use std::path::Path;
use std::time::{Duration, SystemTime};

use namegate_tests::*;

fn kit(directory: &Path, arguments: &str) -> Ran {
    let arguments: Vec<&str> = ["policy"].into_iter().chain(arguments.split('|')).collect();
    namegate(directory, &arguments)
}

fn test_cases(cases: &str) -> Ran {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("cases.toml"), cases).unwrap();
    kit(directory.path(), "test")
}

/// Builds a policy whose query hook has this body, and whose response hook traps. At address 0 is
/// the verdict `pass`.
fn build_policy(directory: &Path, query_hook: &str) {
    let module = format!(
        r#"(module
        (import "namegate:policy/host@1.1.0" "now-ms" (func $now (result i64)))
        (import "namegate:policy/host@1.1.0" "query-edns" (func $edns (param i32)))
        (memory (export "memory") 1)
        (data (i32.const 256) "\01")
        (func (export "cabi_realloc") (param i32 i32 i32 i32) (result i32) (i32.const 1024))
        (func $refuse (param $rcode i32) (result i32)
            (i32.store (i32.const 128) (i32.const 2))
            (i32.store (i32.const 132) (local.get $rcode))
            (i32.const 128))
        (func (export "namegate:policy/query-hook@1.1.0#configure") (param i32 i32) (result i32)
            (i32.const 0))
        (func (export "namegate:policy/query-hook@1.1.0#on-query")
            (param i32 i32 i32) (param $class i32) (param $flags i32) (param i32) (result i32)
            {query_hook})
        (func (export "namegate:policy/response-hook@1.1.0#wanted") (result i32) (i32.const 256))
        (func (export "namegate:policy/response-hook@1.1.0#on-response")
            (param i32 i32 i32 i32 i32 i32 i32 i32 i32) (result i32) unreachable))"#
    );
    std::fs::write(directory.join("core.wasm"), wat::parse_str(module).unwrap()).unwrap();
    kit(directory, "build|core.wasm").ok();
}

#[test]
fn a_case_tells_apart_records_that_print_alike() {
    let expecting = |data: &str| {
        test_cases(&format!(
            "module = 'builtin:records'\nsettings.records = ['a.test TXT a b']\n\
            [[case]]\nquery = 'a.test TXT'\nexpect = 'answer'\nrecords = ['a.test TXT {data}']"
        ))
    };
    expecting(r#""a" "b""#).ok();
    assert_has(&expecting("ab").exits(1).stdout, &["026162, got 01610162"]);
}

#[test]
fn a_case_sets_what_the_policy_sees() {
    let edns = |value: &str| format!("(call $edns (i32.const 512)) {value}");
    for (rcode, cases) in [
        (
            "(i32.wrap_i64 (i64.div_u (call $now) (i64.const 1000)))".into(),
            &[
                ("time = 1970-01-01T00:00:03Z", "NXDOMAIN"),
                ("", "NXDOMAIN"),
                ("time = 1970-01-01T05:30:02+05:30", "SERVFAIL"),
                ("time = '1970-01-01 00:00:05'", "REFUSED"),
            ][..],
        ),
        (
            edns("(i32.add (i32.load8_u (i32.const 512)) (i32.load8_u (i32.const 518)))"),
            &[
                ("edns = false", "NOERROR"),
                ("", "FORMERR"),
                ("edns = { dnssec_ok = true }", "SERVFAIL"),
            ],
        ),
        (
            "(i32.add (local.get $class) (i32.shr_u (local.get $flags) (i32.const 4)))".into(),
            &[
                ("flags = []", "FORMERR"),
                ("class = 'hs'\nflags = ['CD']", "REFUSED"),
            ],
        ),
    ] {
        let directory = tempfile::tempdir().unwrap();
        build_policy(directory.path(), &format!("{rcode} (call $refuse)"));
        let case = |(keys, rcode): &(&str, &str)| {
            format!("[[case]]\nquery = 'a.test'\n{keys}\nexpect = 'refuse {rcode}'\n")
        };
        let text: String = cases.iter().map(case).collect();
        std::fs::write(directory.path().join("cases.toml"), text).unwrap();
        kit(directory.path(), "test").ok();
    }

    let module = provided("NAMEGATE_MISBEHAVING");
    let options = format!(
        "module = '{module}'\n[[case]]\nquery = 'context.test'\nexpect = 'answer'\nrecords = []\n\
        edns = {{ subnet = '192.0.2.0/24', options = {{ 65001 = 'c0ffee' }} }}"
    );
    assert_has(&test_cases(&options).exits(1).stdout, &["[8, 65001]"]);
}

#[test]
fn a_case_s_time_also_ends_the_windows_of_counters() {
    let case = |time: &str, expect: &str| {
        format!("[[case]]\nquery = 'a.test'\ntime = 2030-01-01T{time}Z\nexpect = '{expect}'\n")
    };
    let head = "module = 'builtin:rate-limit'\n\
        settings.rules = [{ queries = 1, window_ms = 60000 }]\n";
    let cases = [
        case("10:00:00", "pass"),
        case("10:00:59", "refuse"),
        case("10:01:01", "pass"),
    ];
    test_cases(&(head.to_owned() + &cases.concat())).ok();
}

#[test]
fn a_record_may_name_its_section() {
    let case = |section: &str| {
        format!(
            "module = 'builtin:rebind-guard'\nsettings.pools = ['default']\n\
            [[case]]\nquery = 'a.test'\nexpect_reply = 'replace'\n\
            reply = ['a.test A 10.0.0.1', 'Additional: ns.test A 8.8.8.8']\n\
            records = ['{section}ns.test A 8.8.8.8']"
        )
    };
    test_cases(&case("")).ok();
    test_cases(&case("additional: ")).ok();
    assert_has(
        &test_cases(&case("answer: ")).exits(1).stdout,
        &["got [\"additional: ns.test"],
    );
}

#[test]
fn a_hook_that_fails_or_never_runs_and_a_stale_module_do_not_pass() {
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    build_policy(directory, "(i32.const 0)");
    let test = |expectation: &str| {
        let case = format!("[[case]]\nquery = 'a.test'\nreply = []\n{expectation}");
        std::fs::write(directory.join("cases.toml"), case).unwrap();
        kit(directory, "test")
    };
    assert_has(
        &test("expect = 'pass'").exits(1).stdout,
        &["the response hook ended in failure"],
    );
    test("expect_reply = 'failure'").ok();

    std::fs::create_dir(directory.join("src")).unwrap();
    let source = std::fs::File::create(directory.join("src/lib.rs")).unwrap();
    source
        .set_modified(SystemTime::now() + Duration::from_secs(60))
        .unwrap();
    assert_has(
        &kit(directory, "test").exits(2).stderr,
        &["older than \"src/lib.rs\"", "namegate policy build"],
    );
    kit(directory, "test|--module|policy.wasm").ok();
    assert_has(
        &kit(directory, "run|a.test|--module|./policy.wasm")
            .exits(0)
            .stderr,
        &["is stale"],
    );
    assert_has(&kit(directory, "run|a.test").exits(0).stderr, &["is stale"]);

    let unseen = |expected: &str| {
        test_cases(&format!(
            "module = 'builtin:rebind-guard'\nsettings.pools = ['default']\n\
            [[case]]\nquery = 'a.test'\nreply = ['a.test TXT x']\nexpect_reply = '{expected}'"
        ))
    };
    assert_has(&unseen("keep").exits(1).stdout, &["got not called"]);
    unseen("not called").ok();
}

#[test]
fn a_failure_before_the_last_repeat_fails_the_case() {
    let directory = tempfile::tempdir().unwrap();
    let traps_in_its_second_call = "
        (if (i32.load (i32.const 600)) (then unreachable))
        (i32.store (i32.const 600) (i32.const 1))
        (i32.const 0)";
    build_policy(directory.path(), traps_in_its_second_call);
    let case = "[[case]]\nquery = 'a.test'\nrepeat = 3\nexpect = 'pass'";
    std::fs::write(directory.path().join("cases.toml"), case).unwrap();
    assert_has(
        &kit(directory.path(), "test").exits(1).stdout,
        &["in repeat 2, the query hook ended in failure"],
    );
}

#[test]
fn bench_measures_the_response_hook() {
    let directory = tempfile::tempdir().unwrap();
    let bench = |reply: &str| {
        let policy = "--module|builtin:rebind-guard|--settings|{ pools = ['default'] }";
        kit(
            directory.path(),
            &format!("bench|a.test|--json|{policy}|--reply|{reply}"),
        )
    };
    let response = bench("a.test A 10.0.0.1").exits(0).json()["response"].take();
    assert_eq!(response["verdict"], "replace NOERROR");
    assert!(response["fuel"].as_u64() > Some(0) && response["nanoseconds"].as_f64() > Some(0.0));
    assert_has(
        &bench("a.test A 10.0.0.1 junk").exits(0).stderr,
        &["after the end of its data"],
    );
    assert_has(&bench("a.test TXT x").exits(2).stderr, &["was not called"]);
}

#[test]
fn replay_shows_where_two_versions_differ_on_what_the_proxy_recorded() {
    let backend = Backend::start("main");
    let mut rules = two_tenants(&backend);
    let records = json!({ "records": ["shop.test CNAME ads.test."] });
    rules["policies"] = json!([crate::policies::builtin("records", records)]);
    let mut proxy = Proxy::start_with("dnstap = { file = 'queries.tap' }", &rules);
    let mut tail = std::process::Command::new(binary());
    tail.args(["tail", "--json", "--count", "3", "--name", "ads.test"]);
    let mut tail = Process::spawn(tail.current_dir(proxy.path("")), proxy.path("tail.json"));
    let mut sent = 0;
    eventually("tail has its lines", || {
        proxy.ask(ACME, "x.ads.test");
        sent += 1;
        tail.exit_code().is_some()
    });
    proxy.ask(GLOBEX, "shop.test");
    proxy.ask(GLOBEX, "fine.test");
    eventually("dnstap has every query and reply", || {
        let bytes = std::fs::read(proxy.path("queries.tap")).unwrap_or_default();
        let frames = bytes.windows(6).filter(|it| it == b"globex");
        let has_last = bytes.windows(4).filter(|it| it == b"fine").count() >= 2;
        let firsts = bytes.windows(6).filter(|it| it == b"\x01x\x03ads").count();
        frames.count() >= 4 && has_last && firsts >= 2 * sent
    });
    proxy.kill();
    proxy.write("old", "old.test");
    proxy.write("new", "old.test\nads.test");
    let replay = |arguments: &str| {
        proxy.cli(&format!(
            "policy replay {arguments} --module builtin:blocklist --list ads=new \
            --against builtin:blocklist --against-list ads=old"
        ))
    };

    let result = replay("queries.tap --json --tenant globex").exits(0).json();
    assert_eq!([&result["queries"], &result["different"]], [2, 1]);
    let change = &result["changes"][0];
    assert_eq!(change["new"], "pass, then refuse NXDOMAIN", "by its reply");
    assert_eq!(change["examples"][0]["name"], "shop.test");
    assert_eq!(replay("queries.tap --json").json()["different"], sent + 1);
    assert_has(
        &replay("tail.json --exit-code").exits(1).stdout,
        &[
            "pass -> refuse NXDOMAIN: 3 queries",
            "new: x.ads.test is in list ads",
            "tenant acme",
        ],
    );

    let whole = std::fs::read(proxy.path("queries.tap")).unwrap();
    proxy.write("cut.tap", &whole[..whole.len() - 20]);
    assert_has(&replay("cut.tap").exits(0).stderr, &["ends in the middle"]);
    assert_has(
        &replay("new").exits(2).stderr,
        &["has no queries", "line 1"],
    );
    proxy.write("text.log", b"2030-01-31 a.test A");
    assert_has(
        &replay("text.log").exits(2).stderr,
        &["line 1: it is not a JSON object"],
    );
}

#[test]
fn replay_keeps_each_tenant_s_counters_apart_and_goes_by_the_recorded_time() {
    let directory = tempfile::tempdir().unwrap();
    let line = |(tenant, time): (&str, &str)| {
        let time = format!("2030-01-01T10:00:{time}Z");
        let entry = json!({
            "time": time, "tenant": tenant, "client": "10.0.0.1", "name": "a.test", "type": "A",
        });
        format!("{entry}\r\n")
    };
    let log = [("a", "00.1"), ("b", "00.2"), ("a", "00.3"), ("a", "02")].map(line);
    std::fs::write(
        directory.path().join("log"),
        format!("\u{feff}{}", log.concat()),
    )
    .unwrap();
    let result = kit(
        directory.path(),
        "replay|log|--json|--module|builtin:rate-limit|--against|builtin:rate-limit|\
        --settings|{ rules = [{ queries = 1 }] }|--against-settings|{ rules = [{ queries = 9 }] }",
    );
    let result = result.exits(0).json();
    assert_eq!([&result["queries"], &result["different"]], [4, 1]);
    assert_eq!(result["changes"][0]["examples"][0]["tenant"], "a");
}

#[test]
fn replay_skips_what_manages_a_zone_and_corrects_a_misspelt_tenant() {
    let directory = tempfile::tempdir().unwrap();
    let query = json!({ "tenant": "acme", "name": "a.test", "type": "SOA" });
    let update = patched(&query, json!({ "operation": "update" }));
    let notify = patched(&query, json!({ "operation": "notify" }));
    let log = format!("{query}\n{update}\n{notify}\n");
    std::fs::write(directory.path().join("log"), log).unwrap();
    let replay = |tenant: &str| {
        let arguments = format!(
            "replay|log|--json|--module|builtin:rate-limit|--against|builtin:rate-limit|\
            --settings|rules = [{{ queries = 9 }}]|--tenant|{tenant}"
        );
        kit(directory.path(), &arguments)
    };
    let result = replay("acme").exits(0).json();
    assert_eq!([&result["queries"], &result["skipped"]], [1, 2]);
    let misspelt = replay("acne").exits(2);
    let said = format!("{}{}", misspelt.stdout, misspelt.stderr);
    assert_has(&said, &["no queries of tenant", "did you mean", "acme"]);
}

#[test]
fn replay_sees_what_a_hook_sets_and_records_that_print_alike() {
    let directory = tempfile::tempdir().unwrap();
    let entry = json!({ "tenant": "not a name", "name": "a.test", "type": "TXT" });
    std::fs::write(directory.path().join("log"), entry.to_string()).unwrap();
    let replay = |module: &str, old: &str, new: &str| {
        let arguments = format!(
            "replay|log|--exit-code|--module|builtin:{module}|--against|builtin:{module}|\
            --against-settings|{old}|--settings|{new}"
        );
        kit(directory.path(), &arguments)
    };
    let tagging = |plan: &str| format!("rules = [{{ set_tags = {{ plan = '{plan}' }} }}]");
    replay("router", &tagging("free"), &tagging("free")).ok();
    assert_has(
        &replay("router", &tagging("free"), &tagging("paid"))
            .exits(1)
            .stdout,
        &["old: tag plan = free", "new: tag plan = paid"],
    );
    let [one, two] = ["ab", "a b"].map(|data| format!("records = ['a.test TXT {data}']"));
    assert_has(
        &replay("records", &one, &two).exits(1).stdout,
        &["1 of 1 query decided differently"],
    );
}

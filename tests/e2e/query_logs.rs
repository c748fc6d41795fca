//! Each tenant's query log, as JSON lines and as dnstap.

use std::io::{BufRead, BufReader};
use std::process::Command;

use namegate_tests::*;

const JSON: &str = "query_log = { file = 'queries.log' }";

fn logging(backend: &Backend, tenants: &[&str]) -> Value {
    let mut rules = two_tenants(backend);
    for tenant in tenants {
        rules["tenants"][tenant]["log"] = true.into();
    }
    rules
}

/// Waits until `file` has that many lines.
#[track_caller]
fn lines(proxy: &Proxy, file: &str, count: usize) -> Vec<Value> {
    let text = || std::fs::read_to_string(proxy.path(file)).unwrap_or_default();
    eventually("all is written", || text().matches('\n').count() == count);
    text()
        .lines()
        .map(|it| it.parse().unwrap_or_default())
        .collect()
}

fn stop(proxy: &mut Proxy) {
    proxy.process().signal(Signal::TERM);
    assert_eq!(proxy.process().wait(), 0);
}

#[test]
fn the_rules_switch_one_tenants_log_on_and_off_and_a_name_stays_text() {
    let backend = Backend::start("main");
    let mut proxy = Proxy::start_with(JSON, &two_tenants(&backend));
    proxy.ask(ACME, "before.test");
    proxy.apply(&logging(&backend, &["acme"]), "applied");
    proxy.ask(GLOBEX, "other.test");
    proxy.ask(ACME, "nx.\"\n\x1b[2J.Test");
    let mut line = lines(&proxy, "queries.log", 1).remove(0);
    assert!(line["time"].take().as_str().unwrap().ends_with('Z'));
    assert!(line["micros"].take().is_u64());
    assert_eq!(
        line,
        json!({
            "time": null,
            "tenant": "acme",
            "client": "127.0.0.1",
            "asked": ACME,
            "transport": "udp",
            "name": r#"nx."\010\027[2j.test"#,
            "type": "TXT",
            "rcode": "NXDOMAIN",
            "outcome": "answered",
            "reason": "backend",
            "rule": "route .",
            "pool": "main",
            "backend": backend.address,
            "micros": null,
        })
    );

    proxy.apply(&logging(&backend, &["globex"]), "applied");
    proxy.ask(ACME, "after.test");
    proxy.cli("gate globex").ok();
    proxy.ask(GLOBEX, "last.test");
    stop(&mut proxy);
    let last = &lines(&proxy, "queries.log", 2)[1];
    assert_eq!([&last["name"], &last["reason"]], ["last.test", "gated"]);
    assert!(last["backend"].is_null());
}

#[test]
fn sighup_starts_new_files_where_the_old_ones_were_moved_away() {
    let backend = Backend::start("main");
    let settings = format!("{JSON}\ndnstap = {{ file = 'queries.tap', only_logged = true }}");
    let mut proxy = Proxy::start_with(&settings, &logging(&backend, &["acme"]));
    let ask = |proxy: &Proxy, name: &str, total: u64| {
        proxy.ask(GLOBEX, "other.test");
        proxy.ask(ACME, name);
        eventually("both have it", || {
            ["query_log_entries_total", "dnstap_queries_total"]
                .map(|it| proxy.metric(it, "written"))
                == [total; 2]
        });
    };
    ask(&proxy, "first.test", 1);
    // This one finds the files in place, and leaves them.
    proxy.process().signal(Signal::HUP);
    eventually("it reloads", || proxy.log().contains("new settings need"));
    ask(&proxy, "second.test", 2);
    let files = ["queries.log", "queries.tap"];
    for file in files {
        std::fs::rename(proxy.path(file), proxy.path(&format!("{file}.1"))).unwrap();
    }
    proxy.process().signal(Signal::HUP);
    eventually("it reopens", || {
        files.iter().all(|it| proxy.path(it).exists())
    });
    ask(&proxy, "third.test", 3);
    stop(&mut proxy);

    for (suffix, names) in [
        (".1", &["first.test", "second.test"][..]),
        ("", &["third.test"]),
    ] {
        let logged = lines(&proxy, &format!("queries.log{suffix}"), names.len());
        assert_eq!(
            Vec::from_iter(logged.iter().map(|it| it["name"].as_str().unwrap())),
            names
        );
        let tap =
            run(Command::new("dnstap-read").arg(proxy.path(&format!("queries.tap{suffix}")))).ok();
        assert_has(&tap, names);
        assert_eq!(tap.lines().count(), 2 * names.len(), "{tap}");
    }
}

#[test]
fn a_stalled_file_costs_the_flooding_tenant_counted_entries_and_nobody_a_query() {
    let backend = Backend::start("main");
    let blocked =
        json!({ "tenants": { "acme": { "routes": { "test": { "action": "nxdomain" } } } } });
    let proxy = Proxy::prepare(
        JSON,
        &patched(&logging(&backend, &["acme", "globex"]), blocked),
    );
    // Nothing can be written to it until it has a reader.
    run(Command::new("mkfifo").arg(proxy.path("queries.log"))).ok();
    let proxy = proxy.started();

    // Its escapes make a line of over 1 KiB.
    let long_name = format!("{}.", "\x01".repeat(60)).repeat(4) + "test";
    let burst = Query::from(&*long_name).frame().repeat(100);
    let mut flood = Stream::connect(&proxy.target(Transport::Tcp, ACME));
    for _ in 0..50 {
        assert_eq!(proxy.ask(GLOBEX, "quiet.test").rcode(), NOERROR);
        flood.write(&burst);
        for _ in 0..100 {
            assert_eq!(flood.reply().unwrap().rcode(), NXDOMAIN);
        }
    }
    let count = |result| proxy.metric("query_log_entries_total", result);
    assert!(count("dropped") > 0);
    let warnings = || proxy.log().matches("query-log is behind").count();
    eventually("it warns", || warnings() > 0);

    let file = BufReader::new(std::fs::File::open(proxy.path("queries.log")).unwrap());
    let reader = std::thread::spawn(|| {
        let tenant = |line: String| line.parse::<Value>().unwrap()["tenant"].take();
        Vec::from_iter(file.lines().map(Result::unwrap).map(tenant))
    });
    eventually("each query is counted", || count("") == 5050);
    let written = count("written");
    drop(proxy);
    let tenants = reader.join().unwrap();
    assert_eq!(tenants.len() as u64, written);
    assert_eq!(tenants.iter().filter(|it| *it == "globex").count(), 50);
}

#[test]
fn a_pipe_with_no_reader_is_warned_of_and_can_be_replaced() {
    let backend = Backend::start("main");
    let proxy = Proxy::prepare(JSON, &logging(&backend, &["acme"]));
    run(Command::new("mkfifo").arg(proxy.path("queries.log"))).ok();
    let proxy = proxy.started();
    assert_eq!(proxy.ask(ACME, "a.test").rcode(), NOERROR);
    eventually("it warns", || proxy.log().contains("cannot be written"));

    std::fs::remove_file(proxy.path("queries.log")).unwrap();
    assert_eq!(lines(&proxy, "queries.log", 1)[0]["name"], "a.test");
}

#[test]
fn a_log_with_no_place_is_warned_of_and_one_that_comes_late_loses_nothing() {
    let backend = Backend::start("main");
    let proxy = Proxy::prepare("", &logging(&backend, &["acme"]));
    assert_has(
        &proxy.cli("check").exits(0).stderr,
        &["\"acme\" sets `log`", "[query_log]"],
    );
    proxy.configure("query_log = { file = 'logs/queries.log' }");
    let proxy = proxy.started();
    assert_eq!(proxy.ask(ACME, "a.test").rcode(), NOERROR);
    eventually("it warns", || proxy.log().contains("logs/queries.log"));

    std::fs::create_dir(proxy.path("new")).unwrap();
    proxy.write("new/queries.log", r#"{"name":"cut sho"#);
    std::fs::rename(proxy.path("new"), proxy.path("logs")).unwrap();
    assert_eq!(lines(&proxy, "logs/queries.log", 2)[1]["name"], "a.test");
}

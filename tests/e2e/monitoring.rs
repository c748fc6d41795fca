//! Metrics, alerts and dnstap, read by the real tools.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::process::Command;

use namegate_tests::*;

pub struct Prometheus {
    _process: Process,
    port: u16,
}

impl Prometheus {
    /// It has the alerts of config/monitoring, without their waiting times, and with rates over ten
    /// seconds.
    pub fn scraping(nodes: &[Proxy]) -> Self {
        let home = &nodes[0];
        let port = free_port();
        let rules = read(repository("config/monitoring/rules.yaml")).replace("[5m]", "[10s]");
        home.write(
            "alerts.yaml",
            rules
                .lines()
                .filter(|line| !line.contains(" for: "))
                .collect::<Vec<_>>()
                .join("\n"),
        );
        let targets: Vec<&str> = nodes.iter().map(Proxy::metrics_address).collect();
        let config = json!({
            "global": { "scrape_interval": "1s", "evaluation_interval": "1s" },
            "rule_files": ["alerts.yaml"],
            "scrape_configs": [{ "job_name": "namegate", "static_configs": [{ "targets": targets }] }],
        });
        home.write("prometheus.json", config.to_string());
        let mut command = Command::new("prometheus");
        command.args([
            "--config.file=prometheus.json",
            "--storage.tsdb.path=series",
            &format!("--web.listen-address=127.0.0.1:{port}"),
        ]);
        Self {
            _process: Process::spawn(
                command.current_dir(home.path("")),
                home.path("prometheus.log"),
            ),
            port,
        }
    }

    pub fn query(&self, expression: &str) -> Vec<Value> {
        let url = format!("http://127.0.0.1:{}/api/v1/query", self.port);
        let ran = run(Command::new("curl").args([
            "-s",
            "--noproxy",
            "*",
            &url,
            "--data-urlencode",
            &format!("query={expression}"),
        ]));
        let reply: Value = serde_json::from_str(&ran.stdout).unwrap_or_default();
        assert_ne!(reply["status"], "error", "{expression}: {reply}");
        reply["data"]["result"]
            .as_array()
            .cloned()
            .unwrap_or_default()
    }
}

fn metric_names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|it: char| !(it.is_ascii_alphanumeric() || "_:".contains(it)));
    words.filter(|word| word.starts_with("namegate_")).collect()
}

#[test]
fn every_alert_and_panel_reads_real_series_and_every_series_is_documented() {
    let backend = Backend::start("main");
    let shadow = patched(&misbehaving("shadow"), json!({ "mode": "shadow" }));
    let acme = json!({ "tenants": { "acme": { "metrics": true, "log": true, "policies": [shadow, misbehaving("own")] } } });
    let spare = json!({ "backends": [backend.address], "required": false });
    let rules = patched(
        &two_tenants(&backend),
        json!({ "pools": { "spare": spare } }),
    );
    let mut nodes = [Proxy::start_with(
        "dnstap = { file = 'queries.tap' }\nquery_log = { file = 'queries.log' }",
        &patched(&rules, acme),
    )];
    // Only a process that has applied a change says when.
    let before_restart = nodes[0].metrics();
    // It keeps its rules, in a fleet whose broker is down.
    nodes[0].write("key.pub", UNUSED_PUBLIC_KEY);
    nodes[0].configure(&format!(
        "# rules\ndnstap = {{ file = 'queries.tap' }}\nquery_log = {{ file = 'queries.log' }}\n\
         fleet = {{ servers = ['127.0.0.1:{}'], name = 'edge', node = 'n', trust = ['key.pub'] }}",
        free_port()
    ));
    nodes[0].restart();
    let _loads = ["panic.test", "metrics.test"]
        .map(|name| Load::start([nodes[0].target(Transport::Udp, ACME)], name));
    let prometheus = Prometheus::scraping(&nodes);

    let dashboard: Value =
        serde_json::from_str(&read(repository("config/monitoring/dashboard.json"))).unwrap();
    for target in dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap())
    {
        let expression = target["expr"]
            .as_str()
            .unwrap()
            .replace("$instance", ".*")
            .replace("$__rate_interval", "1m");
        eventually(&expression, || !prometheus.query(&expression).is_empty());
    }
    let rules = read(repository("config/monitoring/rules.yaml"));
    let recorded = rules
        .lines()
        .filter_map(|line| line.split("record: ").nth(1));
    for name in metric_names(&rules).into_iter().chain(recorded).chain([
        "ALERTS{alertname='NamegatePolicyFailing'}",
        "ALERTS{alertname='NamegateBrokerLost'}",
    ]) {
        eventually(name, || !prometheus.query(name).is_empty());
    }
    run(Command::new("promtool")
        .args(["test", "rules", "rules-test.yaml"])
        .current_dir(repository("config/monitoring")))
    .ok();

    let text = nodes[0].metrics();
    let manual = read(repository("docs/metrics.md"));
    assert_has(
        &text,
        &[
            "namegate_pool_ready{pool=\"spare\"} ",
            "namegate_pool_optional{pool=\"spare\"} 1",
        ],
    );
    assert_eq!(nodes[0].metric("pool_optional", ""), 1);
    nodes[0].write("scraped", &text);
    run(Command::new("sh")
        .args(["-c", "promtool check metrics <scraped"])
        .current_dir(nodes[0].path("")))
    .ok();
    let families = (text.lines().chain(before_restart.lines()))
        .filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next());
    assert_eq!(families.collect::<BTreeSet<_>>(), metric_names(&manual));
    let alerts: Vec<&str> = rules
        .lines()
        .filter_map(|line| line.split("alert: ").nth(1))
        .collect();
    assert_has(&read(repository("docs/troubleshooting.md")), &alerts);
}

#[test]
fn the_default_stays_under_a_thousand_series() {
    let pool = |n| {
        (
            format!("p{n}"),
            json!({ "backends": [format!("127.0.3.{n}:1")] }),
        )
    };
    let tenant = |n: u16| {
        (
            format!("t{n}"),
            json!({ "addresses": [format!("fd53::{n}")], "routes": { ".": "p1" } }),
        )
    };
    let proxy = Proxy::start(
        &json!({ "pools": (1..250).map(pool).collect::<Value>(), "tenants": (0..3000).map(tenant).collect::<Value>() }),
    );
    let series = proxy
        .metrics()
        .lines()
        .filter(|line| line.starts_with("namegate_"))
        .count();
    // Policies may add 200.
    assert!((300..800).contains(&series), "{series}");
}

#[test]
fn the_busiest_backends_have_series_and_the_cap_holds_when_all_kinds_are_full() {
    let backends: Vec<Backend> = (0..18).map(|_| Backend::start("main")).collect();
    let mut rules = json!({ "tenants": { "acme": { "addresses": [ACME] } } });
    for n in 0..120 {
        let address = backends
            .get(n)
            .map_or(format!("127.0.3.{n}:1"), |it| it.address.to_string());
        rules["pools"][format!("p{n}")] = json!({ "backends": [address], "required": n < 18 });
        rules["tenants"]["acme"]["routes"][format!("z{n}")] = json!(format!("p{n}"));
    }
    // Each has a policy that fails, and so gets a series.
    let failing = |n: u8| format!("127.0.4.{n}");
    for n in 1..=200 {
        rules["tenants"][format!("t{n}")] =
            json!({ "addresses": [failing(n)], "policies": [misbehaving("own")] });
    }
    let proxy = Proxy::start(&rules);
    for n in 1..=200 {
        assert_eq!(proxy.ask(&failing(n), "panic.test").rcode(), SERVFAIL);
    }
    for n in 0..18 {
        for _ in 0..if n < 3 { 1 } else { 5 } {
            assert_eq!(proxy.ask(ACME, &*format!("nx.z{n}")).rcode(), NXDOMAIN);
        }
    }
    let text = proxy.metrics();
    let count = |name: &str| text.lines().filter(|line| line.starts_with(name)).count();
    assert_eq!(count("namegate_policy_failures_total"), 200);
    assert!((990..1000).contains(&count("namegate_")), "{text}");
    let replies = |backend: &str| proxy.metric("backend_response_duration_seconds_count", backend);
    let [quiet, busy] = [0, 17].map(|n| replies(&backends[n].address.to_string()));
    assert_eq!([quiet, busy, replies("other")], [0, 5, 3]);
    assert_eq!(proxy.metric("backend_responses_total", "NXDOMAIN"), 78);
    eventually(
        "the room that is left goes to backends that are down",
        || {
            let text = proxy.metrics();
            let is_shown = |line: &&str| line.starts_with("namegate_backend_up");
            let shown: Vec<&str> = text.lines().filter(is_shown).collect();
            !shown.is_empty() && shown.iter().all(|line| line.contains("127.0.3."))
        },
    );
}

#[test]
fn clients_and_backends_response_codes_are_counted_apart_and_probes_are_not() {
    let [good, bad] = ["good", "bad"].map(Backend::start);
    bad.behave(|seen| match &*seen.name {
        "a.test" => seen.code(REFUSED),
        "b.test" => Act::Ignore,
        _ => seen.as_named(),
    });
    let pool = json!({ "backends": [bad.address, good.address], "balance": "failover" });
    let proxy = Proxy::start(&patched(
        &two_tenants(&good),
        json!({ "pools": { "main": pool } }),
    ));
    assert_eq!(proxy.ask(ACME, "a.test").backend(), "good");
    assert_eq!(proxy.ask(ACME, "b.test").backend(), "good");
    assert_eq!(proxy.ask(NOBODY, "a.test").rcode(), REFUSED);
    let [bad, good] = [bad.address, good.address];
    assert_has(
        &proxy.metrics(),
        &[
            "namegate_responses_total{rcode=\"NOERROR\"} 2\n",
            "namegate_responses_total{rcode=\"REFUSED\"} 1\n",
            &format!("responses_total{{backend=\"{bad}\",rcode=\"REFUSED\"}} 1\n"),
            &format!("responses_total{{backend=\"{bad}\",rcode=\"NOERROR\"}} 0\n"),
            &format!("responses_total{{backend=\"{good}\",rcode=\"NOERROR\"}} 2\n"),
            &format!("unanswered_total{{backend=\"{bad}\"}} 1\n"),
        ],
    );
}

#[test]
fn an_optional_pool_that_waits_for_its_key_is_named_and_fails_apart_from_the_node() {
    let backend = Backend::start("main");
    let edns = json!({ "code": 65431, "key": "backends" });
    let keyed = json!({ "backends": [backend.address], "identity": "edns", "edns": edns, "required": false });
    let routes = json!({ "keyed.test": "keyed", "test": { "pool": "main", "fallback": "keyed" } });
    let change = json!({
        "pools": { "keyed": keyed },
        "tenants": { "acme": { "routes": routes, "log": true } },
    });
    let proxy = Proxy::prepare(
        "keys = { backends = 'edns.key' }\nquery_log = { file = 'queries.log' }",
        &patched(&two_tenants(&backend), change),
    );
    proxy.write("edns.key", "key");
    let mut proxy = proxy.started();
    proxy.write("edns.key", "");
    proxy.restart();
    for name in ["a.keyed.test", "nx.test"] {
        assert_eq!(proxy.ask(ACME, name).why(), (SERVFAIL, Some(14)));
    }
    eventually("both are counted and written", || {
        proxy.metric("optional_pool_failures_total", "") == 2
            && proxy.metric("query_log_entries_total", "written") == 2
    });
    assert_eq!(proxy.metric("queries_total", "pool_not_ready"), 2);
    let log = read(proxy.path("queries.log"));
    assert_eq!(log.matches(r#""pool":"keyed""#).count(), 2, "{log}");
    let explained = proxy
        .cli("explain a.keyed.test --tenant acme --json")
        .json();
    assert_eq!(explained["reason"], "pool_not_ready");
    assert_eq!(explained["health"]["name"], "keyed");
}

#[test]
fn an_optional_pools_failures_are_just_those_that_count_as_failed() {
    let backend = Backend::start("main");
    let settings = json!({ "rules": [{ "from": "old", "to": "test" }] });
    let rewrite = json!({ "name": "rename", "module": "builtin:rewrite", "settings": settings });
    let change = json!({
        "pools": { "main": { "required": false, "timeout_ms": 1000 } },
        "tenants": { "acme": { "policies": [rewrite] } },
    });
    let proxy = Proxy::start_with("workers = 1", &patched(&two_tenants(&backend), change));

    // The alert subtracts them from the failed queries, so one too many would hide a real one.
    let mut stream = Stream::connect(&proxy.target(Transport::Tcp, ACME));
    stream.write(&Query::from("silent.test").frame());
    eventually("it is sent", || !backend.seen("silent.test").is_empty());
    socket2::SockRef::from(&stream.0)
        .set_linger(Some(std::time::Duration::ZERO))
        .unwrap();
    drop(stream);
    eventually("it ends", || proxy.metric("queries_total", "") == 1);
    let failures = || proxy.metric("optional_pool_failures_total", "");
    assert_eq!(proxy.metric("queries_total", "client_gone"), 1);
    assert_eq!(failures(), 0);

    // Only the policy's question is sent to the pool.
    assert_eq!(proxy.ask(ACME, "silent.old").rcode(), SERVFAIL);
    eventually("it is counted", || failures() == 1);
    assert_eq!(proxy.metric("queries_total", "failed"), 1);
}

#[test]
fn only_a_whole_rule_set_sets_and_clears_the_nodes_failure() {
    let backend = Backend::start("main");
    let rules = two_tenants(&backend);
    let proxy = Proxy::start(&rules);
    let put = |body: &str| proxy.http("PUT", "/v1/tenants/extra", body).0;
    let failures = || ["last_apply_failed", "patches_failed_total"].map(|it| proxy.metric(it, ""));
    assert_ne!(put(r#"{ "adresses": [] }"#), 200);
    assert_ne!(put("{"), 200);
    assert_eq!(failures(), [0, 2]);

    proxy.apply(&patched(&rules, json!({ "verison": 2 })), "rejected");
    assert_eq!(put(r#"{ "addresses": ["127.0.1.7"] }"#), 200);
    assert_eq!(failures(), [1, 2]);
    assert_has(
        &proxy.cli("status").stdout,
        &["whole set  rejected", "verison"],
    );
    proxy.apply(&rules, "applied");
    assert_eq!(failures(), [0, 2]);
}

#[test]
fn twenty_nodes_follow_one_file_and_alerts_name_those_that_do_not() {
    let backend = Backend::start("main");
    let volume = tempfile::tempdir().unwrap();
    let publish = |rules: &Value| {
        let script = "cd \"$0\"; mkdir ..$1; echo \"$2\" >..$1/rules.json; ln -s ..$1 ..new; mv -T ..new ..data; ln -sf ..data/rules.json .";
        run(Command::new("sh")
            .args(["-ec", script])
            .arg(volume.path())
            .arg(rules["version"].to_string())
            .arg(rules.to_string()))
        .ok();
    };
    let first = patched(&two_tenants(&backend), json!({ "version": 1 }));
    publish(&first);
    let stale = 3;
    let gated = 7;
    let other = 11;
    let start = |index| {
        let rules = volume.path().join("rules.json");
        let settings = format!(
            "workers = 1\nrules = {rules:?}\nwatch = {}\nkeys = {{ backends = 'edns.key' }}",
            index != stale
        );
        let node = Proxy::prepare(&settings, &json!({}));
        node.write("edns.key", if index == gated { "" } else { "key" });
        node.started()
    };
    let mut nodes: Vec<Proxy> = (0..20).map(start).collect();
    let prometheus = Prometheus::scraping(&nodes);

    let keyed = json!({ "identity": "edns", "edns": { "code": 65431, "key": "backends" } });
    publish(&patched(
        &first,
        json!({ "version": 2, "pools": { "main": keyed }, "tenants": { "globex": null } }),
    ));
    eventually("the others follow", || {
        nodes
            .iter()
            .filter(|node| node.metric("rules_version", "") == 2)
            .count()
            == 18
    });
    assert_eq!(
        nodes[other]
            .http(
                "PUT",
                "/v1/tenants/extra",
                r#"{ "addresses": ["127.0.1.7"] }"#
            )
            .0,
        200
    );
    for (alert, named) in [
        ("Gated", &[gated][..]),
        ("RulesStale", &[stale, gated]),
        ("DigestDiffers", &[stale, gated, other]),
    ] {
        let expected: BTreeSet<String> = named
            .iter()
            .map(|index| nodes[*index].metrics_address().into())
            .collect();
        eventually(alert, || {
            let firing = prometheus.query(&format!("ALERTS{{alertname='Namegate{alert}'}}"));
            firing
                .iter()
                .map(|it| it["metric"]["instance"].as_str().unwrap().into())
                .collect::<BTreeSet<_>>()
                == expected
        });
    }

    volume.close().unwrap();
    for (index, node) in nodes.iter_mut().enumerate() {
        let digest = node.get("/v1/status")["digest"].clone();
        node.restart();
        let globex = [(stale, NOERROR), (gated, SERVFAIL)]
            .into_iter()
            .find(|it| it.0 == index)
            .map_or(REFUSED, |it| it.1);
        assert_eq!(
            [ACME, GLOBEX].map(|tenant| node.ask(tenant, "a.test").rcode()),
            [NOERROR, globex]
        );
        assert_eq!(node.get("/v1/status")["digest"], digest);
    }
}

#[test]
fn a_dnstap_reader_that_stalls_costs_counted_entries_and_no_query() {
    let backend = Backend::start("main");
    let proxy = Proxy::prepare(
        "dnstap = { socket = 'tap.sock', sample = 2 }",
        &two_tenants(&backend),
    );
    let listener = std::os::unix::net::UnixListener::bind(proxy.path("tap.sock")).unwrap();
    let (proxy, (mut reader, _)) = (proxy.started(), listener.accept().unwrap());
    let mut frame = [0; 42];
    reader.read_exact(&mut frame).unwrap();
    assert_eq!(
        (frame[11], &frame[20..]),
        (4, &b"protobuf:dnstap.Dnstap"[..]),
        "READY"
    );
    frame[11] = 1;
    reader.write_all(&frame).unwrap();

    let mut stream = Stream::connect(&proxy.target(Transport::Tcp, ACME));
    for _ in 0..300 {
        stream.write(&Query::from("a.test").frame().repeat(100));
        for _ in 0..100 {
            assert_eq!(stream.reply().unwrap().tenant(), ACME);
        }
    }
    assert!(proxy.metric("dnstap_queries_total", "dropped") > 0);
    std::thread::spawn(move || std::io::copy(&mut reader, &mut std::io::sink()));
    eventually("about half were chosen", || {
        (14_000..16_000).contains(&proxy.metric("dnstap_queries_total", ""))
    });
}

#[test]
fn every_reason_is_documented() {
    use namegate_core::keyword::Keyword;
    let reasons = namegate_core::outcome::Reason::ALL.iter();
    let words: Vec<String> = reasons.map(|reason| format!("`{reason}`")).collect();
    let words: Vec<&str> = words.iter().map(String::as_str).collect();
    assert_has(&read(repository("docs/metrics.md")), &words);
}

#[test]
fn tail_shows_the_steps_of_a_query_with_a_follow_up() {
    let private = Backend::start("private");
    let public = Backend::start("public");
    private.behave(|seen| seen.code(NXDOMAIN));
    let route = json!({ "pool": "main", "fallback": "public" });
    let mut proxy = Proxy::start(&json!({
        "pools": {
            "main": { "backends": [private.address] },
            "public": { "backends": [public.address] },
        },
        "tenants": { "acme": { "addresses": [ACME], "routes": { "test": route } } },
    }));
    let mut tail = |flags: &[&str]| {
        let mut command = Command::new(binary());
        let mut process = proxy.spawn(command.args(["tail", "-n", "1"]).args(flags));
        eventually("it waits", || process.log().contains("waiting for queries"));
        assert_eq!(proxy.ask(ACME, "a.test").rcode(), NOERROR);
        assert_eq!(process.wait(), 0);
        process.log()
    };
    let [first, second] = [&private, &public].map(|it| format!("backend {}\n", it.address));
    assert_has(
        &tail(&["--pool", "main"]),
        &[
            &format!(
                "    client: a.test TXT -> NXDOMAIN (backend)  route test, pool main, {first}"
            ),
            &format!(
                "    fallback: a.test TXT -> NOERROR (backend)  route test, pool public, {second}"
            ),
        ],
    );
    let line: Value = tail(&["--json"]).lines().last().unwrap().parse().unwrap();
    assert_eq!(line["steps"].as_array().unwrap().len(), 2);
    assert_eq!(
        line["steps"][1],
        json!({
            "cause": "fallback",
            "name": "a.test",
            "qtype": "TXT",
            "rule": "route test",
            "pool": "public",
            "backend": public.address,
            "reason": "backend",
            "rcode": "NOERROR",
        })
    );
}

//! A policy that misbehaves costs only its own tenant's queries.

use namegate_tests::*;

fn start(policy: Value) -> (Backend, Proxy, Value) {
    start_with("", policy)
}

fn start_with(settings: &str, policy: Value) -> (Backend, Proxy, Value) {
    let backend = Backend::start("main");
    let change = json!({
        "pools": { "theirs": { "backends": [backend.address] } },
        "tenants": { "acme": { "policies": [patched(&misbehaving("own"), policy)] }, "globex": { "pools": ["theirs"], "policies": [misbehaving("own")] } },
    });
    let rules = patched(&two_tenants(&backend), change);
    let proxy = Proxy::start_with(&format!("workers = 1\n{settings}"), &rules);
    (backend, proxy, rules)
}

fn neighbour(proxy: &Proxy) -> Load {
    Load::start([proxy.target(Transport::Udp, GLOBEX)], "a.test")
}

const UNHARMED: [&str; 1] = ["127.0.1.2: main 127.0.1.2 127.0.1.2"];

#[test]
fn each_fault_costs_the_one_query() {
    let (_backend, proxy, _) = start_with(AMPLE_BUDGET, json!({}));
    let neighbour = neighbour(&proxy);
    for (name, kind) in [
        ("loop", "fuel"),
        ("recurse", "trap"),
        ("eat", "trap"),
        ("panic", "trap"),
        ("huge", "trap"),
        ("rcode", "verdict"),
        ("malformed", "verdict"),
        ("opt", "verdict"),
        ("pool.theirs", "verdict"),
    ] {
        let before = proxy.metric("policy_failures_total", kind);
        assert_eq!(
            proxy.ask(ACME, format!("{name}.test")).why(),
            (SERVFAIL, Some(0)),
            "{name}"
        );
        assert_eq!(
            proxy.metric("policy_failures_total", kind),
            before + 1,
            "{name}"
        );
        eventually("its next query is answered", || {
            proxy.ask(ACME, "a.test").tenant() == ACME
        });
    }
    assert_eq!(neighbour.results(), UNHARMED);
    eventually("the panic is logged", || {
        proxy.log().contains("asked to, for panic.test")
    });
    assert_has(
        &proxy.log(),
        &[
            "panicked at misbehaving/src/lib.rs:",
            "asked to, for panic.test",
        ],
    );
}

#[test]
fn on_failure_chooses_what_the_query_gets() {
    for (choice, code) in [("refuse", REFUSED), ("pass", NOERROR)] {
        assert_eq!(
            start(json!({ "on_failure": choice }))
                .1
                .ask(ACME, "panic.test")
                .rcode(),
            code
        );
    }
}

#[test]
fn one_that_keeps_failing_or_burning_is_held_back_for_its_tenant_alone() {
    for (name, kind) in [("pool.theirs.test", "back_off"), ("burn.test", "budget")] {
        let (_backend, proxy, _) = start(json!({}));
        assert_eq!(
            proxy.ask(ACME, "burn.test").tenant(),
            ACME,
            "it is just under the limit"
        );
        let neighbour = neighbour(&proxy);
        let mut stream = Stream::connect(&proxy.target(Transport::Tcp, ACME));
        eventually(kind, || {
            stream.write(&Query::from(name).frame().repeat(250));
            for _ in 0..250 {
                drop(stream.reply().unwrap());
            }
            proxy.metric("policy_failures_total", kind) > 0
        });
        assert_eq!(neighbour.results(), UNHARMED);
        eventually("it is tried again", || {
            proxy.ask(ACME, "a.test").tenant() == ACME
        });
    }
}

#[test]
fn logs_and_metrics_are_capped_and_stay_text() {
    let (_backend, proxy, _) = start_with(AMPLE_BUDGET, json!({}));
    let started = std::time::Instant::now();
    for _ in 0..200 {
        drop(proxy.ask(ACME, "log.test"));
    }
    proxy.ask(ACME, "metrics.test");
    eventually("something is logged", || proxy.log().contains("flood"));
    let log = proxy.log();
    assert!(log.matches("flood").count() as f64 <= 11.0 + 10.0 * started.elapsed().as_secs_f64());
    assert!(!log.contains('\x1b') && !log.contains("\nforged"));
    assert_eq!(
        proxy
            .metrics()
            .lines()
            .filter(|line| line.starts_with("namegate_policy_events_total"))
            .count(),
        16
    );
}

#[test]
fn one_that_hangs_while_starting_is_refused_or_fails_alone() {
    let (_backend, proxy, rules) = start(json!({}));
    let neighbour = neighbour(&proxy);
    let hanging = patched(
        &misbehaving("own"),
        json!({ "settings": { "hang_at_start": true } }),
    );
    let report = proxy.apply(
        &patched(&rules, json!({ "policies": [hanging] })),
        "rejected",
    );
    assert_has(
        &report["errors"].to_string(),
        &["fails to start", "ran out of"],
    );

    // This one starts well until a set time. If that comes before the apply is done, the apply is
    // rejected, and the next try allows twice as long.
    let mut allowed_ms = 250;
    eventually("it is applied before it begins to hang", || {
        allowed_ms *= 2;
        let now_ms = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
        let settings = json!({ "settings": { "hang_after_ms": now_ms + allowed_ms } });
        let acme = json!({ "policies": [patched(&misbehaving("own"), settings)] });
        let next = patched(&rules, json!({ "tenants": { "acme": acme } }));
        proxy.write("next.json", next.to_string());
        proxy.cli("apply next.json --json").json()["outcome"] == "applied"
    });
    eventually("it hangs on each start", || {
        proxy.ask(ACME, "panic.test");
        proxy.metric("policy_failures_total", "start") > 0
    });
    assert_eq!(neighbour.results(), UNHARMED);
}

#[test]
fn a_module_that_is_too_large_or_slow_to_compile_holds_up_no_query_and_no_withdrawal() {
    let (_backend, proxy, rules) = start(json!({}));
    eventually("it is ready", || proxy.is_ok("/readyz"));
    let neighbour = neighbour(&proxy);
    let with_module = |file| {
        patched(
            &rules,
            json!({ "policies": [{ "name": "heavy", "module": file }] }),
        )
    };
    proxy.write("large.wasm", vec![0; (4 << 20) + 1]);
    assert_has(
        &proxy.apply(&with_module("large.wasm"), "rejected")["errors"].to_string(),
        &["is over 4 MiB"],
    );

    // Very many branches, with very many values alive across them.
    let branches: String = (0..60_000)
        .map(|n| {
            format!(
                "(if (local.get {}) (then (local.set {} (i32.load (local.get 0)))))",
                n % 3000,
                (n * 7) % 3000
            )
        })
        .collect();
    let slow = format!(
        "(component (core module (memory 1) (func (export \"f\") (param i32) (local {}) {branches})))",
        "i32 ".repeat(3000)
    );
    proxy.write("slow.wasm", wat::parse_str(slow).unwrap());
    std::thread::scope(|scope| {
        let applying = scope.spawn(|| {
            proxy.apply(
                &patched(
                    &with_module("slow.wasm"),
                    json!({ "tenants": { "acme": null } }),
                ),
                "gated",
            )
        });
        eventually("the withdrawal holds", || {
            proxy.ask(ACME, "a.test").why() == (SERVFAIL, Some(14))
        });
        assert!(proxy.is_ok("/readyz"), "no apply has failed yet");
        assert!(!applying.is_finished(), "it did not wait for the compiler");
        assert_has(
            &applying.join().unwrap()["errors"].to_string(),
            &["its module", "compile"],
        );
    });
    assert_eq!(neighbour.results(), UNHARMED);
}

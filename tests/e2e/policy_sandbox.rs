//! What a module may import from WASI, and the limits that only the operator raises.

use namegate_tests::*;
use wit_component::{ComponentEncoder, StringEncoding};

/// As much of WASI as the modules here import.
const WASI: &str = r#"
package test:hostile;
world hostile {
    include namegate:policy/policy@1.1.0;
    import wasi:cli/stdout@0.2.3;
    import wasi:cli/stderr@0.2.3;
    import wasi:clocks/monotonic-clock@0.2.3;
    import wasi:clocks/wall-clock@0.2.3;
    import wasi:random/random@0.2.3;
}
package wasi:io@0.2.3 {
    interface error { resource error; }
    interface poll { resource pollable { block: func(); } }
    interface streams {
        use error.{error};
        variant stream-error { last-operation-failed(error), closed }
        resource output-stream { write: func(contents: list<u8>) -> result<_, stream-error>; }
    }
}
package wasi:cli@0.2.3 {
    interface stdout { use wasi:io/streams@0.2.3.{output-stream}; get-stdout: func() -> output-stream; }
    interface stderr { use wasi:io/streams@0.2.3.{output-stream}; get-stderr: func() -> output-stream; }
}
package wasi:clocks@0.2.3 {
    interface wall-clock {
        record datetime { seconds: u64, nanoseconds: u32 }
        now: func() -> datetime;
    }
    interface monotonic-clock {
        use wasi:io/poll@0.2.3.{pollable};
        now: func() -> u64;
        subscribe-duration: func(when: u64) -> pollable;
    }
}
package wasi:random@0.2.3 {
    interface random { get-random-bytes: func(len: u64) -> list<u8>; }
}"#;

const WASI_IMPORTS: &str = r#"
    (import "wasi:cli/stdout@0.2.3" "get-stdout" (func $stdout (result i32)))
    (import "wasi:cli/stderr@0.2.3" "get-stderr" (func $stderr (result i32)))
    (import "wasi:io/streams@0.2.3" "[method]output-stream.write" (func $write (param i32 i32 i32 i32)))
    (import "wasi:io/streams@0.2.3" "[resource-drop]output-stream" (func $close (param i32)))
    (import "wasi:io/poll@0.2.3" "[method]pollable.block" (func $block (param i32)))
    (import "wasi:clocks/monotonic-clock@0.2.3" "now" (func $now (result i64)))
    (import "wasi:clocks/monotonic-clock@0.2.3" "subscribe-duration" (func $timer (param i64) (result i32)))
    (import "wasi:random/random@0.2.3" "get-random-bytes" (func $random (param i64 i32)))"#;

/// A core module that runs `body` for each query, and then passes it. Address 100 holds some text.
fn core_module(imports: &str, more: &str, body: &str) -> Vec<u8> {
    wat::parse_str(format!(
        r#"(module {imports} (memory (export "memory") 4) {more}
            (data (i32.const 100) "last words \1b[31m\ff\nforged\n")
            (global $free (mut i32) (i32.const 65536))
            (func (export "cabi_realloc") (param i32 i32 i32 i32) (result i32)
                (if (i32.lt_u (local.get 3) (i32.const 60000)) (then (return (i32.const 1024))))
                (global.get $free)
                (global.set $free (i32.add (global.get $free) (i32.const 65536))))
            (func (export "namegate:policy/query-hook@1.1.0#configure") (param i32 i32) (result i32) (i32.const 0))
            (func (export "namegate:policy/query-hook@1.1.0#on-query") (param i32 i32 i32 i32 i32 i32) (result i32)
                {body} (i32.const 0)))"#
    ))
    .unwrap()
}

/// Made without `policy build`, which would refuse some of these.
fn component(imports: &str, more: &str, body: &str) -> Vec<u8> {
    let mut module = core_module(imports, more, body);
    let mut resolve = wit_parser::Resolve::default();
    resolve.push_path(repository("wit/policy.wit")).unwrap();
    let package = resolve.push_str("hostile.wit", WASI).unwrap();
    let world = resolve.select_world(&[package], None).unwrap();
    wit_component::embed_component_metadata(&mut module, &resolve, world, StringEncoding::UTF8)
        .unwrap();
    let mut encoder = ComponentEncoder::default().module(&module).unwrap();
    encoder.encode().unwrap()
}

fn with_own_policy(backend: &Backend) -> Value {
    let acme = json!({ "policies": [{ "name": "own", "module": "policy.wasm" }] });
    patched(
        &two_tenants(backend),
        json!({ "tenants": { "acme": acme } }),
    )
}

#[test]
fn a_module_that_imports_files_sockets_or_the_environment_is_refused() {
    let backend = Backend::start("main");
    let proxy = Proxy::start(&two_tenants(&backend));
    for import in [
        "wasi:filesystem/types@0.2.3",
        "wasi:filesystem/preopens@0.2.3",
        "wasi:sockets/udp@0.2.3",
        "wasi:sockets/ip-name-lookup@0.2.3",
        "wasi:http/outgoing-handler@0.2.3",
        "wasi:cli/environment@0.2.3",
        "wasi:random/random@0.3.0",
    ] {
        let text = format!(r#"(component (import "{import}" (instance)))"#);
        proxy.write("policy.wasm", wat::parse_str(text).unwrap());
        assert_has(
            &proxy.apply(&with_own_policy(&backend), "rejected")["errors"].to_string(),
            &[import, "no files, network or environment"],
        );
    }
}

#[test]
fn build_gives_a_module_stubs_that_hold_no_file_and_no_variable() {
    let imports = r#"
        (import "wasi_snapshot_preview1" "environ_sizes_get" (func $variables (param i32 i32) (result i32)))
        (import "wasi_snapshot_preview1" "path_open" (func $open (param i32 i32 i32 i32 i32 i64 i64 i32 i32) (result i32)))"#;
    // It traps unless there are 0 variables, and opening a file gives EBADF.
    let body = "(i32.store (i32.const 200) (i32.const 7))
        (drop (call $variables (i32.const 200) (i32.const 204)))
        (if (i32.load (i32.const 200)) (then unreachable))
        (call $open (i32.const 3) (i32.const 0) (i32.const 100) (i32.const 4) (i32.const 0)
            (i64.const 2) (i64.const 0) (i32.const 0) (i32.const 200))
        (if (i32.ne (i32.const 8)) (then unreachable))";
    let proxy = Proxy::prepare("", &json!({}));
    proxy.write("core.wasm", core_module(imports, "", body));
    assert_has(
        &proxy.cli("policy build core.wasm").exits(0).stderr,
        &["stubs", "wasi:filesystem/types", "wasi:cli/environment"],
    );
    let imports = proxy.cli("policy inspect --json").json()["imports"].to_string();
    assert!(!imports.contains("filesystem") && !imports.contains("environment"));
    assert_has(&proxy.cli("policy run a.test").ok(), &["pass"]);
}

#[test]
fn each_misuse_of_wasi_costs_the_one_query() {
    let write = |stream: &str, length: u32| {
        format!("(call $write {stream} (i32.const 100) (i32.const {length}) (i32.const 200))")
    };
    let open = "(local.set 5 (call $stdout))";
    let print = format!(
        "{open} {} (call $close (local.get 5))",
        write("(local.get 5)", 25)
    );
    let misuses = [
        (
            format!("{open} (loop {} (br 0))", write("(local.get 5)", 4000)),
            "fuel",
        ),
        (
            format!("(loop {open} (call $close (local.get 5)) (br 0))"),
            "fuel",
        ),
        ("(loop (drop (call $now)) (br 0))".into(), "fuel"),
        (
            "(loop (call $random (i64.const 1000) (i32.const 200)) (br 0))".into(),
            "fuel",
        ),
        (write("(call $stdout)", 200_000), "trap"),
        (write("(i32.const 9)", 1), "trap"),
        (format!("(loop {open} (br 0))"), "trap"),
        (
            "(call $random (i64.const -1) (i32.const 200))".into(),
            "trap",
        ),
        (
            "(local.set 5 (call $timer (i64.const 3600000000000))) (loop (call $block (local.get 5)) (br 0))".into(), "fuel",
        ),
        (
            format!("{} unreachable", write("(call $stderr)", 10)),
            "trap",
        ),
    ];
    // The query's type chooses the misuse.
    let case = |qtype: usize, code: &str| {
        format!("(if (i32.eq (local.get 2) (i32.const {qtype})) (then {code}))")
    };
    let cases = (1000..).zip(&misuses).map(|(qtype, it)| case(qtype, &it.0));
    let body = cases.collect::<String>() + &case(999, &print);

    let backend = Backend::start("main");
    let settings = format!("workers = 1\n{AMPLE_BUDGET}");
    let proxy = Proxy::prepare(&settings, &with_own_policy(&backend));
    proxy.write("policy.wasm", component(WASI_IMPORTS, "", &body));
    let proxy = proxy.started();
    let neighbour = Load::start([proxy.target(Transport::Udp, GLOBEX)], "a.test");
    for (qtype, (code, kind)) in (1000..).zip(&misuses) {
        let before = proxy.metric("policy_failures_total", kind);
        let reply = proxy.ask(ACME, format!("a.test TYPE{qtype}"));
        assert_eq!(reply.why(), (SERVFAIL, Some(0)), "{code}");
        assert_eq!(
            proxy.metric("policy_failures_total", kind),
            before + 1,
            "{code}"
        );
        eventually("its next query is answered", || {
            proxy.ask(ACME, "a.test").tenant() == ACME
        });
    }
    assert_eq!(neighbour.results(), ["127.0.1.2: main 127.0.1.2 127.0.1.2"]);

    let started = std::time::Instant::now();
    let printed = || proxy.log().matches("[31m").count();
    let before = printed();
    for _ in 0..200 {
        proxy.ask(ACME, "a.test TYPE999");
    }
    eventually("what it prints is logged", || {
        proxy.ask(ACME, "a.test TYPE999");
        printed() > before
    });
    assert!(printed() as f64 <= 21.0 + 10.0 * started.elapsed().as_secs_f64());
    assert!(!proxy.log().contains('\x1b') && !proxy.log().contains("\nforged"));
    let run = |qtype| proxy.cli(&format!("policy run a.test TYPE{qtype}")).stdout;
    assert_has(&run(1009), &["failure: last words"]);
}

#[test]
fn a_long_printed_line_fails_no_query() {
    let body = "(local.set 5 (call $stdout))
        (call $write (local.get 5) (i32.const 100) (i32.const 100000) (i32.const 200))
        (call $close (local.get 5))";
    let proxy = Proxy::prepare("", &json!({}));
    proxy.write("policy.wasm", component(WASI_IMPORTS, "", body));
    // More calls than the fuel for warming up would pay for.
    let case = "[[case]]\nquery = 'a.test'\nexpect = 'pass'\nlog = 'last words'\n";
    proxy.write("cases.toml", case.repeat(20));
    assert_has(&proxy.cli("policy test").ok(), &["20 passed, 0 failed"]);
}

#[test]
fn both_clocks_follow_a_case_s_time_from_the_start() {
    let wall = r#"(import "wasi:clocks/wall-clock@0.2.3" "now" (func $wall (param i32)))"#;
    let start = r#"(func (export "_initialize") (call $wall (i32.const 304)))"#;
    // It traps unless it started at 1000 s, the query's type is the time, and the clocks agree.
    let body = "(call $wall (i32.const 320))
        (if (i32.ne (i32.load (i32.const 304)) (i32.const 1000)) (then unreachable))
        (if (i32.ne (i32.load (i32.const 320)) (local.get 2)) (then unreachable))
        (i32.wrap_i64 (i64.div_u (call $now) (i64.const 1000000000)))
        (if (i32.ne (i32.sub (local.get 2) (i32.const 1000))) (then unreachable))";
    let proxy = Proxy::prepare("", &json!({}));
    let imports = [WASI_IMPORTS, wall].concat();
    proxy.write("policy.wasm", component(&imports, start, body));
    let cases = [(1000, "16:40"), (1060, "17:40")].map(|(seconds, time)| {
        format!(
            "[[case]]\nquery = 'a.test TYPE{seconds}'\ntime = 1970-01-01T00:{time}Z\nexpect = 'pass'\n"
        )
    });
    proxy.write("cases.toml", cases.concat());
    assert_has(&proxy.cli("policy test").ok(), &["2 passed, 0 failed"]);
}

#[test]
fn memory_is_capped_in_total_and_inspect_starts_the_module() {
    let proxy = Proxy::prepare("", &json!({}));
    // With the first memory's four pages, these come to 16 MiB.
    let grow = "(drop (memory.grow $b (i32.const 1)))";
    proxy.write(
        "policy.wasm",
        component("", "(memory $a 126) (memory $b 126)", grow),
    );
    assert_eq!(
        proxy.cli("policy inspect --json").json()["memory_bytes"],
        16 << 20
    );
    assert_has(
        &proxy.cli("policy run a.test").exits(1).stdout,
        &["its 16 MiB of memory"],
    );

    for (more, why) in [
        ("(memory 126) (memory 127)", "its 16 MiB of memory"),
        (&"(memory 0)".repeat(16), "memory count too high"),
        (
            "(table 50000 funcref) (table 50000 funcref)",
            "table elements",
        ),
        ("(func $start (loop (br 0))) (start $start)", "ran out"),
    ] {
        proxy.write("policy.wasm", component("", more, ""));
        assert_has(
            &proxy.cli("policy inspect").exits(2).stderr,
            &["cannot start", why],
        );
    }
}

#[test]
fn the_settings_raise_each_limit_and_a_rule_set_cannot() {
    let count_down = |from: u32| {
        format!(
            "(local.set 0 (i32.const {from}))
             (loop (br_if 0 (local.tee 0 (i32.sub (local.get 0) (i32.const 1)))))"
        )
    };
    let slow_start = format!(
        "(func $start (local i32) {}) (start $start)",
        count_down(5_000_000)
    );
    let padding = format!(r#"(@custom "padding" "{}")"#, "x".repeat(4 << 20));
    let backend = Backend::start("main");
    let rules = with_own_policy(&backend);
    let plain = Proxy::start_with("workers = 1", &two_tenants(&backend));
    let raised = Proxy::start_with(
        "limits.policy = { module_mb = 5, memory_mb = 32, fuel = 1_000_000, \
         start_fuel = 50_000_000, fuel_per_second = 4_000_000_000 }",
        &two_tenants(&backend),
    );
    for (more, why) in [
        (&*padding, "limits.policy.module_mb"),
        ("(memory 300)", "its 16 MiB of memory"),
        (&*slow_start, "ran out of its 20000000"),
    ] {
        for proxy in [&plain, &raised] {
            proxy.write("policy.wasm", component("", more, ""));
        }
        assert_has(
            &plain.apply(&rules, "rejected")["errors"].to_string(),
            &[why],
        );
        raised.apply(&rules, "applied");
        assert_eq!(raised.ask(ACME, "a.test").tenant(), ACME);
    }
    for (proxy, rcode) in [(&plain, SERVFAIL), (&raised, NOERROR)] {
        proxy.write("policy.wasm", component("", "", &count_down(150_000)));
        proxy.apply(&rules, "applied");
        // An instance's first calls may draw on its fuel for warming up.
        let rcodes = [(); 20].map(|()| proxy.ask(ACME, "a.test").rcode());
        assert_eq!(rcodes.into_iter().max(), Some(rcode));
    }
    let own_limits =
        json!({ "tenants": { "acme": { "limits": { "policy": { "fuel": 1_000_000 } } } } });
    plain.apply(&patched(&rules, own_limits), "rejected");

    plain.configure("limits.policy.fuel = 1000");
    assert_has(
        &plain.cli("check").exits(2).stderr,
        &["namegate.toml:", "200000"],
    );
}

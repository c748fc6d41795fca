//! What any policy may do beside giving a verdict, and what the operator sees of it.

use std::process::Command;

use namegate_core::wire::{edns, rtype};
use namegate_tests::*;

use crate::common_rules::{alias_to, router, with_policies};
use crate::policies::builtin;

#[test]
fn a_tenant_s_policy_can_neither_forge_nor_undo_the_platform_s_annotations() {
    let backend = Backend::start("main");
    let platform = json!([
        router(json!([{
            "query_options": [{ "code": 65001, "text": "platform" }],
            "set_tags": { "plan": "free" },
        }])),
        builtin(
            "reply-filter",
            json!({ "max_ttl": 7, "tags": { "plan": "free" } })
        ),
    ]);
    let own = router(json!([{
        "tags": { "plan": "free" },
        "set_tags": { "plan": "paid" },
        "query_options": [
            { "code": 65001, "text": "tenant" },
            { "code": 65002, "text": "tenant" },
            { "code": 65431, "text": "forged" },
            { "code": 8, "hex": "00011800c00002" },
        ],
    }]));
    let change = json!({
        "pools": { "main": { "identity": "edns", "edns": { "code": 65431, "key": "backends" } } },
        "tenants": { "acme": { "policies": [own] } },
    });
    let rules = patched(&with_policies(&backend, platform), change);
    let proxy = Proxy::prepare("keys = { backends = 'edns.key' }", &rules);
    proxy.write("edns.key", "key");
    let proxy = proxy.started();

    let reply = proxy.ask(ACME, Query::from("a.test").option(65001, b"client"));
    let seen = backend.last("a.test");
    assert_eq!(
        Vec::from_iter(edns::options(seen.view().options())),
        [
            (65001, &b"platform"[..]),
            (65002, b"tenant"),
            (65431, b"key127.0.1.1")
        ]
    );
    assert_eq!(reply.ttl(), 7);
    assert_eq!(
        reply.view().options(),
        b"",
        "the backend's echoes are removed"
    );

    let reply = proxy.ask(ACME, Query::from("plain.test").opt(None));
    assert!(backend.last("plain.test").option(65001).is_some() && !reply.view().has_opt());
}

#[test]
fn a_signed_query_cannot_get_round_an_option_that_a_policy_sets() {
    let backend = Backend::start("main");
    let rule = json!({ "suffix": "set.test", "query_options": [{ "code": 65001, "text": "x" }] });
    let proxy = Proxy::start(&with_policies(&backend, json!([router(json!([rule]))])));
    let fields = [&[0][..], &rtype::TSIG.to_be_bytes(), &[0, 255, 0, 0, 0, 0]].concat();
    let tsig = [&fields[..], &[0, 17], &[0; 17]].concat();
    let reply = proxy.ask(ACME, Query::from("set.test").record(&tsig));
    assert_eq!(reply.why(), (REFUSED, Some(21)));
    assert!(backend.seen("set.test").is_empty());
}

#[test]
fn tags_last_along_an_alias_but_a_query_s_options_do_not() {
    let backend = Backend::start("main");
    backend.behave(|seen| match &*seen.name {
        "first.test" => Act::Reply(seen.reply(NOERROR, [&[alias_to("last.test")], &[]], &[])),
        _ => seen.as_named(),
    });
    let rules = json!([
        {
            "names": "first.test",
            "set_tags": { "via": "first" },
            "query_options": [{ "code": 65001, "text": "x" }],
        },
        { "names": "last.test", "tags": { "via": "first" }, "extended_error": { "code": 4 } },
    ]);
    let proxy = Proxy::start(&with_policies(&backend, json!([router(rules)])));
    assert_eq!(proxy.ask(ACME, "first.test").why(), (NOERROR, Some(4)));
    let options =
        ["first.test", "last.test"].map(|name| backend.last(name).option(65001).is_some());
    assert_eq!(options, [true, false]);
    assert_eq!(proxy.ask(ACME, "last.test").why(), (NOERROR, None));
}

#[test]
fn a_hook_may_give_back_whatever_it_was_shown() {
    let backend = Backend::start("main");
    let odd = |name: &str| -> (u16, Vec<(u16, Vec<u8>)>) {
        let addresses = |count: u32| {
            (0..count)
                .map(|n| (rtype::A, n.to_be_bytes().into()))
                .collect()
        };
        match name.split('.').next().unwrap() {
            "apl" => (NOERROR, vec![(42, vec![])]),
            "null" => (NOERROR, vec![(10, vec![])]),
            "csync" => (NOERROR, vec![(62, vec![0, 0, 0, 1, 0x80, 0, 0, 1, 0x40])]),
            "badcookie" => (23, addresses(1)),
            "many" => (NOERROR, addresses(513)),
            _ => (NOERROR, addresses(3000)),
        }
    };
    backend.behave(move |seen| {
        let (code, records) = odd(&seen.name);
        let records = Vec::from_iter(
            records
                .iter()
                .map(|(kind, data)| Seen::record(*kind, 300, data)),
        );
        Act::Reply(seen.reply(code, [&records, &[]], &[]))
    });
    let capped = patched(&misbehaving("cap"), json!({ "settings": { "max_ttl": 7 } }));
    let rename = builtin(
        "rewrite",
        json!({ "rules": [{ "from": "old", "to": "test" }] }),
    );
    let proxy = Proxy::start_with(
        AMPLE_BUDGET,
        &with_policies(&backend, json!([capped, rename])),
    );
    for name in [
        "apl.test",
        "null.old",
        "csync.old",
        "badcookie.test",
        "many.test",
        "most.test",
    ] {
        // The usual client's reader refuses some of these records.
        let mut stream = Stream::connect(&proxy.target(Transport::Tcp, ACME));
        stream.write(&Query::from(format!("{name} ANY")).frame());
        stream.0.shutdown(std::net::Shutdown::Write).unwrap();
        let frame = stream.ends();
        let reply = namegate_core::wire::MessageRef::parse(&frame[2..]).unwrap();
        let records = namegate_core::wire::Answer::read(&reply).unwrap().records;
        assert!(records.iter().all(|record| record.ttl == 7), "{name}");
        let data = Vec::from_iter(records.into_iter().map(|it| (it.rtype, it.data)));
        assert!(
            (reply.rcode(), data) == odd(name),
            "{name}: {}",
            proxy.log()
        );
    }
}

#[test]
fn a_long_reason_or_log_line_is_cut_and_the_refusal_stands() {
    let backend = Backend::start("main");
    let lenient = |policy| patched(&policy, json!({ "on_failure": "pass" }));
    let old = repository("tests/fixtures/contract-1.0.0/misbehaving.wasm");
    let change = json!({ "tenants": {
        "acme": { "policies": [lenient(misbehaving("own"))] },
        "globex": { "policies": [lenient(json!({ "name": "old", "module": old }))] },
    } });
    let proxy = Proxy::start(&patched(&two_tenants(&backend), change));
    for (tenant, text) in [
        (ACME, format!("x{}", "é".repeat(63))),
        (GLOBEX, "x".repeat(128)),
    ] {
        let reply = proxy.ask(tenant, "reason.test");
        assert_eq!(reply.rcode(), REFUSED);
        assert_eq!(
            &reply.option(edns::EXTENDED_ERROR).unwrap()[2..],
            text.as_bytes()
        );
    }
    let line = format!("\"{}...\"", "x".repeat(600));
    eventually("the line is logged", || proxy.log().contains(&line));
}

#[test]
fn a_policy_s_metrics_outlast_a_change_of_its_settings_or_lists() {
    let backend = Backend::start("main");
    let rules = |names: Value| {
        let policy = builtin("blocklist", json!({ "names": names }));
        let policy = patched(&policy, json!({ "lists": { "ads": "ads.txt" } }));
        let own = json!({ "tenants": { "acme": { "policies": [patched(&policy, json!({ "name": "own", "settings": { "names": "own.test" } }))] } } });
        patched(&with_policies(&backend, json!([policy])), own)
    };
    let proxy = Proxy::prepare("", &rules(json!("a.test")));
    proxy.write("ads.txt", "ads.test\n");
    let proxy = proxy.started();
    let blocked = || {
        proxy.ask(ACME, "ads.test");
        proxy.ask(ACME, "own.test");
        proxy.metric("policy_events_total", "blocked")
    };
    assert_eq!(blocked(), 2);
    proxy.apply(&rules(json!("b.test")), "applied");
    assert_eq!(blocked(), 4);
    proxy.write("ads.txt", "ads.test\nmore.test\n");
    proxy.write("pushed.json", rules(json!("c.test")).to_string());
    proxy.cli("apply pushed.json").ok();
    assert_eq!(blocked(), 6);
}

#[test]
fn a_shadow_s_log_and_explain_say_who_asked_which_hook_decided_and_why() {
    let backend = Backend::start("main");
    backend.behave(|seen| match &*seen.name {
        "cloak.test" => {
            let records = [alias_to("x.ads.test")];
            Act::Reply(seen.reply(NXDOMAIN, [&records, &[Seen::soa(60, 60)]], &[]))
        }
        _ => seen.as_named(),
    });
    let shadow = |policy| patched(&policy, json!({ "mode": "shadow" }));
    let policies = json!([
        shadow(builtin(
            "blocklist",
            json!({ "names": "ads.test", "action": "drop" })
        )),
        shadow(router(
            json!([{ "names": "note.test", "extended_error": { "code": 17 } }])
        )),
    ]);
    let proxy = Proxy::start(&with_policies(&backend, policies));
    proxy
        .client_from("127.0.9.9", Transport::Udp, ACME)
        .ask("cloak.test");
    assert_eq!(proxy.ask(ACME, "note.test").why(), (NOERROR, None));
    let line_about = |name: &str| {
        eventually("it is logged", || proxy.log().contains(name));
        proxy
            .log()
            .lines()
            .find(|line| line.contains(name))
            .unwrap()
            .to_owned()
    };
    assert_has(
        &line_about("cloak.test"),
        &[
            r#""client":"127.0.9.9""#,
            r#""hook":"response""#,
            r#""verdict":"drop""#,
            r#""why":"x.ads.test is under `names`""#,
        ],
    );
    assert_has(
        &line_about("note.test"),
        &[r#""hook":"query""#, "extended error 17"],
    );

    for source in [&[][..], &["--rules", "rules.json"]] {
        let explain = |more: &[&str]| {
            let start = ["explain", "cloak.test", "--to", ACME];
            namegate(&proxy.path(""), &[&start, source, more].concat())
        };
        assert_has(&explain(&[]).ok(), &["blocklist may change the reply"]);
        let reply = [
            "--reply",
            "cloak.test CNAME x.ads.test.",
            "--reply",
            "x.ads.test A 192.0.2.1",
            "--reply",
            "additional: mail.test AAAA 2001:db8::1",
        ];
        assert_has(
            &explain(&reply).ok(),
            &[
                "blocklist, response hook: drop",
                "x.ads.test is under",
                "NOERROR (backend)",
            ],
        );
        assert_has(
            &explain(&["--reply", "x"]).exits(2).stderr,
            &["is not a record"],
        );
    }
}

/// The crate builds its automaton as names come, which takes more fuel than one call has.
#[test]
fn a_policy_that_uses_the_regex_crate_serves() {
    let directory = tempfile::tempdir().unwrap();
    let module = directory.path().join("regex.wasm");
    run(Command::new(binary())
        .args(["policy", "build"])
        .arg(repository("policies/example-regex"))
        .arg("--output")
        .arg(&module)
        .env("PATH", path_with_binary())
        .env("CARGO_TARGET_DIR", repository("policies/target")))
    .ok();
    let backend = Backend::start("main");
    let patterns = [
        r"^(\w+\.)*ads?\d*\.",
        r"[a-z0-9]{32,}\.",
        r"(?i)track(er|ing)s?[-.]",
    ];
    let policy = json!({ "name": "own", "module": module, "settings": { "patterns": patterns } });
    let proxy = Proxy::start_with(AMPLE_BUDGET, &with_policies(&backend, json!([policy])));
    for number in 0..200_u64 {
        let label = format!("{:x}", number.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let names = [
            format!("{label}.www.test"),
            format!("{label}.ads{number}.test"),
        ];
        let codes = names.map(|name| proxy.ask(ACME, name).rcode());
        assert_eq!(codes, [NOERROR, NXDOMAIN], "{}", proxy.log());
    }
}

#[test]
fn a_policy_that_goes_on_without_a_bad_pattern_starts_on_the_workers_too() {
    let backend = Backend::start("main");
    let patterns = json!(["(", "a.{30}$", "x".repeat(2000), "^ads"]);
    let settings = json!({ "settings": { "patterns": patterns } });
    let policy = patched(&misbehaving("own"), settings);
    let proxy = Proxy::start(&with_policies(&backend, json!([policy])));
    assert_eq!(
        ["ads.test", "a.test"].map(|name| proxy.ask(ACME, name).rcode()),
        [NXDOMAIN, NOERROR]
    );
}

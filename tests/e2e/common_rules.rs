//! What the bundled policies do with no code of the operator's.

use namegate_core::wire::{flag, rtype};
use namegate_tests::*;

use crate::policies::builtin;

pub fn with_policies(backend: &Backend, policies: Value) -> Value {
    patched(&two_tenants(backend), json!({ "policies": policies }))
}

pub fn router(rules: Value) -> Value {
    builtin("router", json!({ "rules": rules }))
}

pub fn alias_to(target: &str) -> Vec<u8> {
    let name: namegate_core::name::Name = target.parse().unwrap();
    Seen::record(rtype::CNAME, 300, name.wire())
}

fn ask_from(proxy: &Proxy, client: &str, tenant: &str, query: &str) -> Reply {
    proxy.client_from(client, Transport::Udp, tenant).ask(query)
}

#[test]
fn a_policy_with_clients_sees_neither_the_queries_nor_the_replies_of_others() {
    let backend = Backend::start("main");
    let only = |policy| patched(&policy, json!({ "clients": ["127.0.9.0/24"] }));
    let policies = json!([
        only(builtin("blocklist", json!({ "names": "ads.test" }))),
        only(builtin("reply-filter", json!({ "max_ttl": 7 }))),
    ]);
    let proxy = Proxy::start(&with_policies(&backend, policies));
    let seen_by = |client| {
        let blocked = ask_from(&proxy, client, ACME, "ads.test");
        (
            blocked.rcode(),
            ask_from(&proxy, client, ACME, "a.test").ttl(),
        )
    };
    assert_eq!(seen_by("127.0.9.1"), (NXDOMAIN, 7));
    assert_eq!(seen_by("127.0.8.1"), (NOERROR, 300));
}

#[test]
fn a_block_covers_all_of_a_client_s_queries_until_it_is_lifted() {
    let backend = Backend::start("main");
    let rule = json!({
        "suffix": "flood.test", "per_client": true, "ipv4_prefix": 24,
        "queries": 2, "window_ms": 600_000, "block_ms": 600_000,
    });
    let limit = builtin("rate-limit", json!({ "rules": [rule] }));
    let rules = with_policies(&backend, json!([limit]));
    let proxy = Proxy::start(&rules);
    let code = |client, tenant, name| ask_from(&proxy, client, tenant, name).rcode();
    assert_has(&proxy.cli("blocks list").ok(), &["nothing is blocked"]);
    assert_eq!(
        [(); 2].map(|()| code("127.0.9.1", ACME, "flood.test")),
        [NOERROR; 2]
    );

    let explained = proxy.cli("explain flood.test --to 127.0.1.1 --from 127.0.9.1");
    assert_has(
        &explained.ok(),
        &["refuse REFUSED", "rules[0]: over 2 queries"],
    );
    assert_eq!(
        code("127.0.9.1", ACME, "a.test"),
        NOERROR,
        "explain blocks nobody"
    );

    assert_eq!(code("127.0.9.1", ACME, "flood.test"), REFUSED);
    proxy.apply(
        &patched(
            &rules,
            json!({ "tenants": { "acme": { "metrics": true } } }),
        ),
        "applied",
    );
    assert_eq!(code("127.0.9.2", ACME, "a.test"), REFUSED);
    assert_eq!(code("127.0.8.1", ACME, "a.test"), NOERROR);
    assert_eq!(code("127.0.9.1", GLOBEX, "a.test"), NOERROR);

    let listed = proxy.cli("blocks list --json").json();
    assert_eq!(listed["blocks"].as_array().unwrap().len(), 1, "{listed}");
    assert!((500..=600).contains(&listed["blocks"][0]["seconds_left"].as_u64().unwrap()));
    assert_has(
        &proxy.cli("blocks list 127.0.9.7").ok(),
        &[
            "acme",
            "rate-limit",
            "127.0.9.0/24",
            "over 2 queries in 600000 ms",
        ],
    );
    assert_has(&proxy.cli("blocks list -n 0").ok(), &["and 1 more"]);
    proxy.cli("blocks lift --tenant acme").exits(2);
    assert_has(
        &proxy.cli("blocks lift --all --tenant acne").exits(2).stderr,
        &["acme"],
    );
    for other in ["127.0.9.1 --tenant globex", "127.0.8.1 --tenant acme"] {
        assert_has(
            &proxy.cli(&format!("blocks lift {other}")).ok(),
            &["lifted 0"],
        );
    }
    assert_has(
        &proxy.cli("blocks lift 127.0.9.1 --tenant acme").ok(),
        &["lifted 1 block"],
    );
    assert_eq!(
        code("127.0.9.1", ACME, "flood.test"),
        NOERROR,
        "it starts afresh"
    );
}

#[test]
fn a_prefix_lifts_the_blocks_within_it_and_a_misspelt_policy_is_an_error() {
    let backend = Backend::start("main");
    let rule = json!({
        "suffix": "flood.test", "per_client": true, "ipv4_prefix": 32,
        "queries": 0, "block_ms": 600_000,
    });
    let limit = builtin("rate-limit", json!({ "rules": [rule] }));
    let proxy = Proxy::start(&with_policies(&backend, json!([limit])));
    let clients = ["127.0.9.1", "127.0.9.2", "127.0.8.1"];
    let codes = |name| clients.map(|client| ask_from(&proxy, client, ACME, name).rcode());
    assert_eq!(codes("flood.test"), [REFUSED; 3]);

    for command in ["list", "lift --all --tenant acme"] {
        let ran = proxy.cli(&format!("blocks {command} --policy rate-limt"));
        assert_has(&ran.exits(2).stderr, &["did you mean \"rate-limit\""]);
    }
    let lifted = proxy.cli("blocks lift 127.0.9.0/24 --tenant acme --policy rate-limit");
    assert_has(&lifted.ok(), &["lifted 2 blocks"]);
    assert_eq!(codes("a.test"), [NOERROR, NOERROR, REFUSED]);
}

#[test]
fn a_block_does_not_come_back_with_a_policy_that_was_removed() {
    let backend = Backend::start("main");
    let rule = json!({
        "suffix": "flood.test", "per_client": true, "queries": 0, "block_ms": 600_000,
    });
    let limit = builtin("rate-limit", json!({ "rules": [rule] }));
    let rules = with_policies(&backend, json!([limit]));
    let proxy = Proxy::start(&rules);
    let code = |name| ask_from(&proxy, "127.0.9.1", ACME, name).rcode();
    for other in [
        builtin("blocklist", json!({ "names": "ads.test" })),
        patched(&limit, json!({ "name": "renamed" })),
        patched(&limit, json!({ "mode": "shadow" })),
    ] {
        assert_eq!(code("flood.test"), REFUSED);
        assert_eq!(code("a.test"), REFUSED);
        proxy.apply(&with_policies(&backend, json!([other])), "applied");
        proxy.apply(&rules, "applied");
        assert_has(&proxy.cli("blocks list").ok(), &["nothing is blocked"]);
        assert_eq!(code("a.test"), NOERROR, "{other}");
    }
}

#[test]
fn a_block_ends_by_itself_and_a_bucket_fills_again() {
    let backend = Backend::start("main");
    let rules = json!([
        { "suffix": "block.test", "per_client": true, "queries": 0, "block_ms": 1500 },
        { "suffix": "burst.test", "queries": 1, "window_ms": 500, "burst": 3 },
    ]);
    let limit = builtin("rate-limit", json!({ "rules": rules }));
    let proxy = Proxy::start(&with_policies(&backend, json!([limit])));
    let code = |name| proxy.ask(ACME, name).rcode();
    assert_eq!([(); 3].map(|()| code("burst.test")), [NOERROR; 3]);
    eventually("the bucket is empty", || code("burst.test") == REFUSED);
    eventually("it gains a token", || code("burst.test") == NOERROR);
    eventually("the client is blocked", || {
        code("block.test") == REFUSED && code("a.test") == REFUSED
    });
    eventually("the block ends", || code("a.test") == NOERROR);
}

#[test]
fn a_sinkhole_answers_for_blocked_names_and_for_their_aliases() {
    let backend = Backend::start("main");
    backend.behave(|seen| {
        let address = Seen::record(rtype::A, 300, &[192, 0, 2, 80]);
        let records = match &*seen.name {
            "cloak.test" => [alias_to("x.ads.test")],
            _ => [address],
        };
        Act::Reply(seen.reply(NOERROR, [&records, &[]], &[]))
    });
    let own = |sinkhole| {
        let settings = json!({ "names": "ads.test", "sinkhole": sinkhole, "sinkhole_ttl": 9 });
        json!({ "policies": [builtin("blocklist", settings)] })
    };
    let tenants =
        json!({ "acme": own(json!(["192.0.2.9"])), "globex": own(json!("page.ads.test")) });
    let proxy = Proxy::start(&patched(
        &two_tenants(&backend),
        json!({ "tenants": tenants }),
    ));
    for name in ["x.ads.test A", "cloak.test A"] {
        let reply = proxy.ask(ACME, name);
        assert_eq!((&*reply.text(), reply.ttl()), ("192.0.2.9", 9), "{name}");
        assert_eq!(reply.why(), (NOERROR, Some(15)));
        let followed = proxy.ask(GLOBEX, name).message.answers;
        let data = Vec::from_iter(followed.iter().map(|it| it.data.to_string()));
        assert_eq!(data, ["page.ads.test.", "192.0.2.80"], "{name}");
    }
    for name in ["x.ads.test AAAA", "cloak.test AAAA"] {
        let reply = proxy.ask(ACME, name);
        assert_eq!(
            (reply.rcode(), &reply.view().counts()[..2]),
            (NOERROR, &[0, 1][..])
        );
    }
    assert!(backend.seen("x.ads.test").is_empty());
}

#[test]
fn an_rpz_s_own_actions_are_obeyed_only_if_the_settings_say_so() {
    let backend = Backend::start("main");
    let own = |obeys: bool| {
        let policy = builtin(
            "blocklist",
            json!({ "rpz_actions": obeys, "action": "refuse" }),
        );
        let lists = json!({ "lists": { "a": "zone.rpz", "b": "plain.txt" } });
        json!({ "policies": [patched(&policy, lists)] })
    };
    let tenants = json!({ "tenants": { "acme": own(true), "globex": own(false) } });
    let proxy = Proxy::prepare("", &patched(&two_tenants(&backend), tenants));
    proxy.write(
        "zone.rpz",
        "$TTL 30\ngone.test CNAME .\nempty.test CNAME *.\nquiet.test CNAME rpz-drop.\n\
         slow.test CNAME rpz-tcp-only.\nboth.test CNAME rpz-tcp-only.\n\
         garden.test A 192.0.2.7\nok.test CNAME rpz-passthru.\n",
    );
    proxy.write("plain.txt", "both.test\nok.test\n");
    let proxy = proxy.started();
    let over_tcp = |name| proxy.client(Transport::Tcp, ACME).ask(name);
    assert_eq!(
        [
            "gone.test",
            "empty.test",
            "garden.test A",
            "garden.test MX",
            "both.test"
        ]
        .map(|name| over_tcp(name).text()),
        ["NXDOMAIN", "NOERROR", "192.0.2.7", "NOERROR", "REFUSED"]
    );
    assert!(proxy.ask(ACME, "slow.test").has(flag::TC));
    assert_eq!(
        ["slow.test", "ok.test"].map(|name| over_tcp(name).backend()),
        ["main"; 2]
    );
    let quiet = Query::from("quiet.test").bytes();
    assert!(proxy.client(Transport::Udp, ACME).gets_no_reply(&quiet));
    for name in ["gone.test", "quiet.test", "slow.test", "garden.test A"] {
        assert_eq!(proxy.ask(GLOBEX, name).rcode(), REFUSED, "{name}");
    }
}

#[test]
fn a_name_with_a_megabyte_of_local_data_is_answered_with_what_fits() {
    let backend = Backend::start("main");
    let policy = builtin("blocklist", json!({ "rpz_actions": true }));
    let policy = patched(&policy, json!({ "lists": { "a": "zone.rpz" } }));
    let proxy = Proxy::prepare("", &with_policies(&backend, json!([policy])));
    let text = format!(" \"{}\"", "x".repeat(255)).repeat(16);
    let large = String::from_iter((0..250).map(|n| format!("big.test TXT \"{n}\"{text}\n")));
    proxy.write(
        "zone.rpz",
        format!("$TTL 30\nbig.test A 192.0.2.7\n{large}"),
    );
    let proxy = proxy.started();
    assert_eq!(proxy.ask(ACME, "big.test A").text(), "192.0.2.7");
    let reply = proxy.client(Transport::Tcp, ACME).ask("big.test TXT");
    assert_eq!(reply.message.answers.len(), 14);
}

#[test]
fn standby_records_answer_only_when_the_pool_fails() {
    let backend = Backend::start("main");
    let records = ["db.test", "silent.test", "fail.test"].map(|name| format!("{name} TXT spare"));
    let policies = json!([
        builtin("records", json!({ "records": records, "standby": true })),
        builtin("reply-filter", json!({ "max_ttl": 7 })),
    ]);
    let quick = json!({ "pools": { "main": { "timeout_ms": 1000, "cache": true } } });
    let proxy = Proxy::start(&patched(&with_policies(&backend, policies), quick));
    assert_eq!(proxy.ask(ACME, "db.test").backend(), "main");
    // The second time, the cache remembers the failure.
    for name in ["silent.test", "silent.test", "fail.test", "fail.test"] {
        let reply = proxy.ask(ACME, name);
        assert_eq!((&*reply.text(), reply.ttl()), ("spare", 7), "{name}");
    }
    assert_eq!(
        proxy.ask(ACME, "silent.other.test").why(),
        (SERVFAIL, Some(22))
    );
    backend.stop();
    assert_eq!(proxy.ask(GLOBEX, "db.test").text(), "spare");
    assert_eq!(proxy.ask(GLOBEX, "db.test MX").rcode(), SERVFAIL);
    assert_has(
        &proxy
            .cli("explain db.test TXT --to 127.0.1.1 --reply-rcode timeout")
            .ok(),
        &[
            "records, response hook: replace NOERROR",
            "timeout",
            "(policy_answer)",
        ],
    );
}

#[test]
fn the_largest_settings_cost_no_query_its_fuel() {
    let backend = Backend::start("main");
    let names = Vec::from_iter((0..4000).map(|n| format!("n{n}.ad.test")));
    let rules = (0..1300).map(|n| json!({ "suffix": format!("r{n}.ad.test"), "action": "refuse" }));
    let policies = json!([
        builtin("blocklist", json!({ "names": names })),
        router(rules.collect())
    ]);
    let proxy = Proxy::start(&with_policies(&backend, policies));
    assert_eq!(
        [
            "n0.ad.test",
            "x.n3999.ad.test",
            "r1299.ad.test",
            "xn3999.ad.test",
            "ad.test"
        ]
        .map(|name| proxy.ask(ACME, name).rcode()),
        [NXDOMAIN, NXDOMAIN, REFUSED, NOERROR, NOERROR]
    );
    let explained = proxy.get("/v1/explain?name=www.n4000.ad.test&to=127.0.1.1");
    let fuel = explained["policies"][0]["fuel"].as_u64().unwrap();
    assert!(fuel < namegate_core::policy::FREE_FUEL, "{fuel}");
}

#[test]
fn check_names_every_mistake_in_the_settings_with_its_line() {
    let directory = tempfile::tempdir().unwrap();
    let rules = r#"[[policies]]
name = "steer"
module = "builtin:router"
settings.rules = [
    { sufix = "a.test", action = "refuse" },
    { qtypes = ["TXT", "AAAB", "A"], action = "block" },
    { suffix = "fine.test", action = "drop" },
    { suffix = "b.test" },
    { regex = '(', not = { cliens = ["10.0.0.1"] }, action = "drop" },
    { action = "drop", names = [
        "z.test",
        "a..test",
    ] },
    { regex = 'a.{30}$', action = "drop" },
]
[[policies]]
name = "limit"
module = "builtin:rate-limit"
[[policies.settings.rules]]
queries = "many"
ipv4_prefix = 33
[[policies.settings.rules]]
queries = 5
block_ms = 1000
[tenants]
[end]
"#;
    std::fs::write(directory.path().join("rules.toml"), rules).unwrap();
    let ran = namegate(directory.path(), &["check", "rules.toml", "--json"]);
    let errors = ran.json()["errors"].clone();
    let found = errors.as_array().unwrap().iter().map(|error| {
        let place = error["cause"].as_str().unwrap().split(": ").nth(1).unwrap();
        format!("{} {place}", error["line"])
    });
    assert_eq!(
        Vec::from_iter(found),
        [
            "5 settings.rules[0].sufix",
            "6 settings.rules[1].action",
            "6 settings.rules[1].qtypes[1]",
            "8 settings.rules[3]",
            "9 settings.rules[4].not.cliens",
            "9 settings.rules[4].regex",
            "12 settings.rules[5].names[1]",
            "14 settings.rules[6].regex",
            "20 settings.rules[0].queries",
            "21 settings.rules[0].ipv4_prefix",
            "22 settings.rules[1]",
        ],
        "{errors:#}"
    );
    assert_has(
        &ran.exits(2).stderr,
        &[
            "fix: did you mean \"suffix\"?",
            "unclosed group",
            "too complex",
            "cannot be \"many\"",
        ],
    );
}

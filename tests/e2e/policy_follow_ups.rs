//! Policies that ask questions of their own, or that see where a chain of aliases led.

use namegate_core::name::Name;
use namegate_core::wire::{Answer, Record, Section, edns, flag, rtype};
use namegate_tests::*;

use crate::policies::builtin;

/// An authoritative server that follows no alias. Its negative answers have its first SOA.
fn serving(name: &'static str, lines: &[impl AsRef<str>]) -> Backend {
    let zone: Vec<Record> = lines
        .iter()
        .map(|it| it.as_ref().parse().unwrap())
        .collect();
    let backend = Backend::start(name);
    backend.behave(move |seen| {
        let wanted = [seen.view().qtype(), rtype::CNAME];
        let here = || zone.iter().filter(|record| record.name == seen.name);
        let answers: Vec<_> = here()
            .filter(|it| wanted.contains(&it.rtype))
            .map(to_wire)
            .collect();
        let mut authority = Vec::new();
        if answers.is_empty() {
            authority.extend(zone.iter().find(|it| it.rtype == rtype::SOA).map(to_wire));
        }
        let code = if here().next().is_some() {
            NOERROR
        } else {
            NXDOMAIN
        };
        Act::Reply(seen.reply(code, [&answers, &authority], &[]))
    });
    backend
}

fn to_wire(record: &Record) -> Vec<u8> {
    let owner: Name = record.name.parse().unwrap();
    [
        owner.wire(),
        &Seen::record(record.rtype, record.ttl, &record.data)[2..],
    ]
    .concat()
}

fn records(reply: &Reply, section: Section) -> Vec<String> {
    let answer = Answer::read(&reply.view()).unwrap();
    let found = answer.records.iter().filter(|it| it.section == section);
    found.map(ToString::to_string).collect()
}

fn answers(proxy: &Proxy, query: impl Into<Query>) -> Vec<String> {
    records(&proxy.ask(ACME, query), Section::Answer)
}

/// `public` gets every name but those under `internal`. `globex` is granted only `public`.
fn rules(public: &Backend, private: &Backend, policies: Value) -> Value {
    json!({
        "pools": {
            "public": { "backends": [public.address] },
            "private": { "backends": [private.address] },
        },
        "policies": policies,
        "tenants": {
            "acme": { "addresses": [ACME], "routes": { ".": "public", "internal": "private" } },
            "globex": { "addresses": [GLOBEX], "routes": { ".": "public" } },
        },
    })
}

fn rewrite(from: &str, to: &str) -> Value {
    builtin("rewrite", json!({ "rules": [{ "from": from, "to": to }] }))
}

fn signed(query: &str) -> Query {
    let fields = [&[0][..], &rtype::TSIG.to_be_bytes(), &[0, 255, 0, 0, 0, 0]].concat();
    Query::from(query).record(&[&fields[..], &[0, 17], &[0; 17]].concat())
}

#[test]
fn a_client_of_rewrite_sees_only_its_own_names() {
    let public = serving("public", &["cdn.example 50 A 192.0.2.1"]);
    let private = serving(
        "private",
        &[
            "internal 90 SOA ns.internal. admin.new.internal. 1 2 3 4 5",
            "www.new.internal 30 CNAME web.new.internal.",
            "web.new.internal 40 CNAME cdn.example.",
            "a\\046b.new.internal 60 MX 1 a\\046b.new.internal.",
        ],
    );
    let policies = json!([rewrite("old.corp", "new.internal")]);
    let proxy = Proxy::start(&rules(&public, &private, policies));
    let alias = "www.old.corp 30 CNAME web.old.corp.";
    assert_eq!(
        answers(&proxy, "WWW.old.corp A"),
        [
            alias,
            "web.old.corp 40 CNAME cdn.example.",
            "cdn.example 50 A 192.0.2.1"
        ]
    );
    for unfollowed in [
        Query::from("www.old.corp A").flags(0),
        Query::from("www.old.corp CNAME"),
        Query::from("www.old.corp ANY"),
    ] {
        assert_eq!(answers(&proxy, unfollowed), [alias]);
    }
    let mail = proxy.ask(ACME, "a\\046b.old.corp MX");
    assert_eq!(
        Answer::read(&mail.view()).unwrap().records[0].data,
        b"\0\x01\x03a.b\x03old\x04corp\0"
    );

    let missing = proxy.ask(ACME, "gone.old.corp A");
    assert_eq!(missing.rcode(), NXDOMAIN);
    assert_eq!(
        records(&missing, Section::Authority),
        ["old.corp 90 SOA ns.internal. admin.old.corp. 1 2 3 4 5"]
    );
    assert_eq!(proxy.ask(ACME, signed("www.old.corp A")).rcode(), REFUSED);
    assert!(public.seen("corp").is_empty() && private.seen("corp").is_empty());
}

#[test]
fn rewrite_drops_signatures_and_a_dname_that_no_longer_fits() {
    let backend = Backend::start("main");
    backend.behave(|seen| {
        let dname = [
            b"\x07example\0",
            &Seen::record(rtype::DNAME, 60, b"\x04test\0")[2..],
        ]
        .concat();
        let signature = [&[0, 5, 13, 3][..], &[0; 14], b"\x07example\0", &[1; 64]].concat();
        let records = [
            dname,
            Seen::record(rtype::CNAME, 60, b"\x01a\x03new\x04test\0"),
            Seen::record(rtype::RRSIG, 60, &signature),
            to_wire(&"a.new.test 60 A 192.0.2.1".parse().unwrap()),
        ];
        let mut reply = seen.reply(NOERROR, [&records, &[]], &[]);
        reply[3] |= flag::AD as u8;
        Act::Reply(reply)
    });
    let policies = json!([rewrite("old.corp", "new.example")]);
    let proxy = Proxy::start(&rules(&backend, &backend, policies));
    let ask = |name| proxy.ask(ACME, Query::from(name).opt(Some((1232, edns::DNSSEC_OK))));
    assert!(ask("a.new.example A").has(flag::AD));
    let rewritten = ask("a.old.corp A");
    assert!(!rewritten.has(flag::AD));
    assert_eq!(
        records(&rewritten, Section::Answer),
        [
            "a.old.corp 60 CNAME a.new.test.",
            "a.new.test 60 A 192.0.2.1"
        ]
    );
}

#[test]
fn rewrite_and_dns64_have_fuel_for_a_large_reply() {
    let mut lines = Vec::new();
    for index in 0..250 {
        let target = format!("replica-{index}.database.new.internal.");
        lines.push(format!(
            "_sql._tcp.database.new.internal SRV 1 1 5432 {target}"
        ));
        lines.push(format!("database.new.internal A 10.0.0.{index}"));
    }
    let backend = serving("main", &lines);
    let policies = json!([
        rewrite("old.corp", "new.internal"),
        builtin("dns64", json!({}))
    ]);
    let proxy = Proxy::start(&rules(&backend, &backend, policies));
    for (query, last) in [
        (
            "_sql._tcp.database.old.corp SRV",
            "1 1 5432 replica-249.database.old.corp.",
        ),
        ("database.old.corp AAAA", "64:ff9b::a00:f9"),
    ] {
        let found = records(
            &proxy.client(Transport::Tcp, ACME).ask(query),
            Section::Answer,
        );
        assert_eq!(found.len(), 250, "{}", proxy.log());
        assert_has(&found[249], &[last]);
    }
}

#[test]
fn settings_that_cannot_work_reject_the_apply() {
    let backend = Backend::start("main");
    let proxy = Proxy::start(&rules(&backend, &backend, json!([])));
    let twice = json!({ "rules": [{ "from": "a", "to": "b" }, { "from": "A.", "to": "c" }] });
    let dns64 = |prefix| builtin("dns64", json!({ "prefix": prefix }));
    for (policy, cause) in [
        (rewrite(".", "corp"), "names the root"),
        (rewrite("corp", "."), "names the root"),
        (rewrite("corp", "Corp."), "the same `from` and `to`"),
        (builtin("rewrite", twice), "two rules"),
        (dns64("2001:db8::/80"), "/64 or /96"),
        (dns64("10.0.0.0/32"), "not IPv6"),
        (dns64("2001:db8:0:0:100::/96"), "bits 64 to 71"),
    ] {
        let report = proxy.apply(&rules(&backend, &backend, json!([policy])), "rejected");
        assert_has(&report["errors"].to_string(), &[cause]);
    }
}

#[test]
fn dns64_synthesises_at_the_end_of_a_chain_across_pools() {
    let public = serving(
        "public",
        &[
            "www.example 70 CNAME db.internal.",
            "both.example 60 A 192.0.2.1",
            "both.example 60 AAAA 2001:db8::1",
            "5.0.0.10.in-addr.arpa 80 PTR db.internal.",
        ],
    );
    let private = serving(
        "private",
        &[
            "internal 90 SOA ns.internal. a.internal. 1 2 3 4 45",
            "db.internal 300 A 10.0.0.5",
        ],
    );
    let policies = json!([builtin("dns64", json!({}))]);
    let proxy = Proxy::start(&rules(&public, &private, policies));
    let synthesised = "db.internal 45 AAAA 64:ff9b::a00:5";
    assert_eq!(
        answers(&proxy, "www.example AAAA"),
        ["www.example 70 CNAME db.internal.", synthesised]
    );
    assert_eq!(
        answers(&proxy, "both.example AAAA"),
        ["both.example 60 AAAA 2001:db8::1"]
    );
    assert_eq!(proxy.ask(ACME, "gone.example AAAA").rcode(), NXDOMAIN);
    for name in ["www.example", "both.example", "gone.example"] {
        assert_eq!(public.seen(name).len(), 1, "{name} needs no A query");
    }

    let query = |flags, edns_flags| {
        Query::from("db.internal AAAA")
            .flags(flag::RD | flags)
            .opt(Some((1232, edns_flags)))
    };
    assert_eq!(answers(&proxy, query(flag::CD, 0)), [synthesised]);
    assert_eq!(answers(&proxy, query(0, edns::DNSSEC_OK)), [synthesised]);
    assert_eq!(answers(&proxy, query(flag::CD, edns::DNSSEC_OK)), [""; 0]);

    let reverse = "5.0.0.0.0.0.a.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.b.9.f.f.4.6.0.0.ip6.arpa";
    assert_eq!(
        answers(&proxy, format!("{reverse} PTR")),
        [
            &format!("{reverse} 80 CNAME 5.0.0.10.in-addr.arpa."),
            "5.0.0.10.in-addr.arpa 80 PTR db.internal."
        ]
    );
}

#[test]
fn no_alias_leads_a_guarded_name_to_a_private_address() {
    let public = serving(
        "public",
        &[
            "pool.example CNAME db.internal.",
            "records.example CNAME nas.home.",
            "trusted.example CNAME db.internal.",
        ],
    );
    let private = serving(
        "private",
        &["db.internal A 10.0.0.5", "www.internal CNAME nas.home."],
    );
    let guard = json!({ "pools": ["public"], "except": ["trusted.example"] });
    let policies = json!([
        builtin("rebind-guard", guard),
        builtin("records", json!({ "records": ["nas.home A 10.0.0.6"] })),
        builtin("dns64", json!({})),
    ]);
    let rules = rules(&public, &private, policies);
    let proxy = Proxy::start(&rules);
    for mode in ["always", "never", "dangling"] {
        let change = json!({ "tenants": { "acme": { "follow_cnames": mode } } });
        proxy.apply(&patched(&rules, change), "applied");
        for query in ["pool.example A", "pool.example AAAA", "records.example A"] {
            let found = answers(&proxy, query);
            assert!(
                matches!(&found[..], [alias] if alias.contains("CNAME")),
                "{mode}, {query}: {found:?}"
            );
        }
        assert_eq!(
            answers(&proxy, "db.internal A"),
            ["db.internal 60 A 10.0.0.5"]
        );
        let followed = if mode == "never" { 1 } else { 2 };
        for query in [
            "trusted.example A",
            "trusted.example AAAA",
            "www.internal A",
        ] {
            assert_eq!(answers(&proxy, query).len(), followed, "{mode}, {query}");
        }
    }
}

#[test]
fn a_policy_may_ask_only_a_granted_pool_and_not_for_ever() {
    let public = Backend::start("public");
    let private = Backend::start("private");
    let proxy = Proxy::start(&rules(&public, &private, json!([misbehaving("own")])));
    assert_eq!(
        proxy.ask(ACME, "ask-pool.private.test").backend(),
        "private"
    );
    assert_eq!(proxy.ask(GLOBEX, "ask-pool.private.test").rcode(), SERVFAIL);
    assert_eq!(private.seen("ask-pool.private.test").len(), 1);
    assert_eq!(
        proxy.ask(ACME, "ask-origin.test A").text(),
        "ask-origin.test 1"
    );
    assert_eq!(proxy.ask(ACME, "ask-nonsense.test").rcode(), SERVFAIL);

    let looping = proxy.ask(ACME, "ask-itself.test");
    assert_eq!(looping.rcode(), SERVFAIL);
    let why = looping.option(edns::EXTENDED_ERROR).unwrap();
    assert_has(&String::from_utf8_lossy(why), &["follow-up"]);
    assert!(public.seen(".test").is_empty());
}

#[test]
fn a_shadow_policy_s_question_is_counted_and_never_sent() {
    let backend = Backend::start("main");
    let shadow = patched(
        &rewrite("old.corp", "new.internal"),
        json!({ "mode": "shadow" }),
    );
    let proxy = Proxy::start(&rules(&backend, &backend, json!([shadow])));
    assert_eq!(proxy.ask(ACME, "a.old.corp").backend(), "main");
    assert!(backend.seen("new.internal").is_empty());
    assert_eq!(proxy.metric("policy_shadow_verdicts_total", "ask"), 1);
}

#[test]
fn explain_shows_each_step_up_to_the_first_backend() {
    let backend = Backend::start("main");
    let records = json!({ "records": ["www.lab CNAME db.internal."] });
    let policies = json!([rewrite("old.corp", "lab"), builtin("records", records)]);
    let routes = json!({ "internal": { "pool": "private", "fallback": "public" } });
    let change = json!({ "tenants": { "acme": { "routes": routes } } });
    let proxy = Proxy::start(&patched(&rules(&backend, &backend, policies), change));
    let explained = proxy.get(&format!("/v1/explain?name=www.old.corp&to={ACME}"));
    let steps = explained["follow_ups"].as_array().unwrap().iter();
    let steps: Vec<_> = steps
        .map(|it| json!([it["name"], it["cause"], it["reason"], it["pool"]]))
        .collect();
    assert_eq!(
        steps,
        [
            json!(["www.lab", "policy rewrite", "policy_answer", null]),
            json!(["db.internal", "alias", null, "private"])
        ]
    );
    assert_eq!(explained["pool"], "private");
    assert_eq!(explained["fallback"], "public");
    assert_has(
        &proxy.cli(&format!("explain www.old.corp --to {ACME}")).ok(),
        &[
            "rewrite: ask www.lab A",
            "records, for www.lab A: answer NOERROR",
            "follow-up  db.internal A (alias), route internal, pool private",
            "fallback   public",
        ],
    );
    assert!(backend.seen("db.internal").is_empty());
}

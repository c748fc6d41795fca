//! `docs/from-dnsdist.md` names each of dnsdist's selectors and actions, and each equivalent that
//! it gives works.

use std::collections::BTreeSet;

use namegate_core::wire::{edns, flag, rtype};
use namegate_tests::*;

use crate::common_rules::router;
use crate::policies::builtin;

/// Those whose equivalent has tests of its own, with one of these tests.
const TESTED_ELSEWHERE: [(&str, &str, &str); 4] = [
    (
        "LogAction LogResponseAction",
        "cli",
        "tail_and_top_show_live_queries_as_text",
    ),
    (
        "DnstapLogAction DnstapLogResponseAction",
        "peers",
        "haproxy_in_front_and_dnstap_behind",
    ),
    (
        "LuaRule LuaFFIRule LuaFFIPerThreadRule LuaAction LuaFFIAction LuaFFIPerThreadAction",
        "manual",
        "the_policy_tutorial_works_as_written",
    ),
    (
        "LuaResponseAction LuaFFIResponseAction LuaFFIPerThreadResponseAction",
        "policy_contract",
        "a_hook_may_give_back_whatever_it_was_shown",
    ),
];

/// A tenant of its own, whose names go to `main`. It is also granted `other`, `dead` and `cached`.
struct Case {
    names: &'static str,
    policies: Vec<Value>,
    check: Box<dyn Fn(&Tenant<'_>)>,
}

struct Tenant<'a> {
    proxy: &'a Proxy,
    address: String,
    main: &'a Backend,
}

impl Tenant<'_> {
    fn ask(&self, query: impl Into<Query>) -> Reply {
        self.proxy.ask(&self.address, query)
    }

    fn ask_from(&self, client: &str, transport: Transport) -> Reply {
        self.proxy
            .client_from(client, transport, &self.address)
            .ask("a.test")
    }

    fn codes<const N: usize>(&self, names: [&str; N]) -> [u16; N] {
        names.map(|name| self.ask(name).rcode())
    }

    fn drops(&self, name: &str) -> bool {
        let mut client = self.proxy.client(Transport::Udp, &self.address);
        client.gets_no_reply(&Query::from(name).bytes())
    }
}

fn case(names: &'static str, policy: Value, check: impl Fn(&Tenant<'_>) + 'static) -> Case {
    Case {
        names,
        policies: match policy {
            Value::Array(policies) => policies,
            policy => vec![policy],
        },
        check: Box::new(check),
    }
}

fn refusing(conditions: Value) -> Value {
    let rule = patched(&conditions, json!({ "action": "refuse" }));
    let lists = json!({ "lists": { "values": { "file": "values.txt", "values": true } } });
    patched(&router(json!([rule])), lists)
}

/// The conditions hold for the first query, and not for the second.
fn selector(
    names: &'static str,
    conditions: Value,
    yes: impl Into<Query>,
    no: impl Into<Query>,
) -> Case {
    let queries = [yes.into(), no.into()];
    case(names, refusing(conditions), move |tenant| {
        let codes = queries.clone().map(|query| tenant.ask(query).rcode());
        assert_eq!(codes, [REFUSED, NOERROR]);
    })
}

/// The conditions hold for the client 127.0.9.1, and not for 127.0.9.129.
fn by_client(names: &'static str, conditions: Value) -> Case {
    case(names, refusing(conditions), |tenant| {
        let code = |client| tenant.ask_from(client, Transport::Udp).rcode();
        assert_eq!(["127.0.9.1", "127.0.9.129"].map(code), [REFUSED, NOERROR]);
    })
}

fn limit(rule: Value) -> Value {
    let rule = patched(&rule, json!({ "window_ms": 600_000 }));
    builtin("rate-limit", json!({ "rules": [rule] }))
}

fn selectors() -> Vec<Case> {
    let plain = || Query::from("a.test");
    let down = |pool| json!({ "pool_down": pool, "suffix": pool, "action": "refuse" });
    vec![
        case("AllRule", refusing(json!({})), |it| {
            assert_eq!(it.codes(["a.test"]), [REFUSED])
        }),
        selector(
            "QNameSuffixRule SuffixMatchNodeRule",
            json!({ "suffix": "a.test" }),
            "x.a.test",
            "xa.test",
        ),
        selector(
            "QNameRule QNameSetRule",
            json!({ "names": ["A.test.", "b.test"] }),
            "a.test",
            "x.a.test",
        ),
        selector(
            "RegexRule RE2Rule",
            json!({ "regex": r"^ADS[0-9]+\." }),
            "ads12.test",
            "x.ads12.test",
        ),
        selector(
            "QNameLabelsCountRule",
            json!({ "regex": r"(\.[^.]+){4}" }),
            "a.b.c.d.e",
            "a.b.c.d",
        ),
        selector(
            "QNameWireLengthRule",
            json!({ "regex": "^.{11}" }),
            "abcdef.test",
            "abcde.test",
        ),
        selector(
            "QTypeRule",
            json!({ "qtypes": ["MX"] }),
            "a.test MX",
            "a.test",
        ),
        selector(
            "QClassRule",
            json!({ "qclasses": ["CH"] }),
            plain().class(3),
            plain(),
        ),
        selector(
            "RDRule",
            json!({ "flags": ["rd"] }),
            plain(),
            plain().flags(0),
        ),
        selector(
            "DNSSECRule",
            json!({ "flags": ["do"] }),
            plain().opt(Some((1232, edns::DNSSEC_OK))),
            plain(),
        ),
        selector(
            "EDNSOptionRule",
            json!({ "edns_options": [65001] }),
            plain().option(65001, b""),
            plain().option(65002, b""),
        ),
        selector(
            "AndRule",
            json!({ "suffix": "test", "qtypes": ["MX"] }),
            "a.test MX",
            "a.example MX",
        ),
        selector(
            "NotRule",
            json!({ "not": [{ "suffix": "b.test" }, { "qtypes": ["MX"] }] }),
            "a.test",
            "a.test MX",
        ),
        selector(
            "KeyValueStoreLookupRule",
            json!({ "name_in": { "list": "values", "values": "games" } }),
            "x.play.test",
            "x.news.play.test",
        ),
        by_client("NetmaskGroupRule", json!({ "clients": ["127.0.9.0/25"] })),
        by_client(
            "KeyValueStoreRangeLookupRule",
            json!({ "client_in": { "list": "values", "values": ["eu"] } }),
        ),
        case(
            "TCPRule",
            refusing(json!({ "transports": ["tcp"] })),
            |it| {
                let code = |transport| it.ask_from("127.0.0.1", transport).rcode();
                assert_eq!(
                    [Transport::Tcp, Transport::Udp].map(code),
                    [REFUSED, NOERROR]
                );
            },
        ),
        case(
            "PoolAvailableRule",
            router(json!([down("dead"), down("other")])),
            |it| {
                eventually("it is seen to be down", || {
                    it.codes(["dead", "other"]) == [REFUSED, NOERROR]
                });
            },
        ),
        case(
            "ProbaRule",
            builtin("split", json!({ "weights": { "main": 1, "other": 1 } })),
            |it| {
                let pools = BTreeSet::from_iter((0..60).map(|_| it.ask("a.test").backend()));
                assert_eq!(Vec::from_iter(pools), ["main", "other"]);
            },
        ),
        case(
            "MaxQPSRule QPSAction",
            limit(json!({ "queries": 1, "burst": 2 })),
            |it| {
                assert_eq!(it.codes(["a.test"; 3]), [NOERROR, NOERROR, REFUSED]);
            },
        ),
        case(
            "MaxQPSIPRule",
            limit(json!({ "queries": 1, "per_client": true })),
            |it| {
                let code = |client| it.ask_from(client, Transport::Udp).rcode();
                assert_eq!(
                    ["127.0.9.1", "127.0.9.2", "127.0.9.1"].map(code),
                    [NOERROR, NOERROR, REFUSED]
                );
            },
        ),
        case(
            "TimedIPSetRule",
            limit(
                json!({ "nxdomains": 1, "suffix": "nx.test", "per_client": true, "block_ms": 600_000 }),
            ),
            |it| {
                assert_eq!(
                    it.codes(["a.test", "nx.test", "nx.test", "a.test"]),
                    [NOERROR, NXDOMAIN, REFUSED, REFUSED]
                );
            },
        ),
    ]
}

fn actions() -> Vec<Case> {
    let acting = |action| json!({ "suffix": action, "action": action });
    let sending = |option| router(json!([{ "query_options": [option], "pool": "cached" }]));
    let subnet = |names, hex, sent: &'static [u8]| {
        case(
            names,
            sending(json!({ "code": 8, "hex": hex })),
            move |it| {
                assert_eq!(it.ask("subnet.test").option(edns::SUBNET), None);
                assert_eq!(it.main.last("subnet.test").option(edns::SUBNET), Some(sent));
            },
        )
    };
    let records = [
        "a.test A 192.0.2.1",
        "b.test CNAME a.test.",
        "a.test MX 1 b.test.",
        "a.test HTTPS 1 . alpn=h2",
    ];
    vec![
        case(
            "OrRule PoolAction",
            router(
                json!([{ "suffix": "a.test", "pool": "other" }, { "qtypes": ["MX"], "pool": "other" }]),
            ),
            |it| {
                assert_eq!(
                    ["a.test", "b.test MX", "b.test"].map(|name| it.ask(name).backend()),
                    ["other", "other", "main"]
                );
            },
        ),
        case(
            "AllowAction NoneAction",
            router(json!([acting("pass"), { "action": "refuse" }])),
            |it| {
                assert_eq!(it.codes(["pass", "a.test"]), [NOERROR, REFUSED]);
            },
        ),
        case(
            "RCodeAction NegativeAndSOAAction",
            router(json!(
                ["refuse", "servfail", "nxdomain", "nodata"].map(acting)
            )),
            |it| {
                assert_eq!(
                    it.codes(["refuse", "servfail", "nxdomain", "nodata"]),
                    [REFUSED, SERVFAIL, NXDOMAIN, NOERROR]
                );
                assert_eq!(
                    ["nxdomain", "nodata"].map(|name| it.ask(name).view().counts()),
                    [[0, 1, 1]; 2]
                );
            },
        ),
        case(
            "DropAction TCAction",
            router(json!([acting("drop"), acting("truncate")])),
            |it| {
                assert!(it.ask("truncate").has(flag::TC) && it.drops("drop"));
            },
        ),
        case(
            "SpoofAction SpoofCNAMEAction SpoofRawAction SpoofSVCAction",
            builtin("records", json!({ "records": records })),
            |it| {
                assert_eq!(
                    ["a.test A", "b.test A", "a.test MX"].map(|name| it.ask(name).text()),
                    ["192.0.2.1", "a.test.", "1 b.test."]
                );
                assert_has(&it.ask("a.test HTTPS").text(), &["alpn=h2"]);
            },
        ),
        case(
            "QPSPoolAction",
            limit(json!({ "queries": 1, "pool": "other", "bound_for": "main" })),
            |it| {
                assert_eq!(
                    [(); 2].map(|()| it.ask("a.test").backend()),
                    ["main", "other"]
                );
            },
        ),
        case(
            "SetTagAction TagRule ContinueAction",
            json!([
                patched(
                    &router(
                        json!([{ "suffix": "a.test", "set_tags": { "k": "v" } }, { "pool": "other" }])
                    ),
                    json!({ "name": "first" })
                ),
                router(json!([{ "tags": { "k": "v" }, "bound_for": "other", "action": "refuse" }])),
            ]),
            |it| {
                assert_eq!(
                    ["a.test", "b.test"].map(|name| it.ask(name).backend()),
                    ["REFUSED", "other"]
                )
            },
        ),
        case(
            "SetSkipCacheAction",
            router(json!([{ "names": "fresh.skip", "skip_cache": true }, { "pool": "cached" }])),
            |it| {
                it.codes(["fresh.skip", "fresh.skip", "kept.skip", "kept.skip"]);
                assert_eq!(
                    ["fresh.skip", "kept.skip"].map(|name| it.main.seen(name).len()),
                    [2, 1]
                );
            },
        ),
        case(
            "SetEDNSOptionAction",
            sending(json!({ "code": 65001, "text": "device-7" })),
            |it| {
                it.ask("option.test");
                assert_eq!(
                    it.main.last("option.test").option(65001),
                    Some(&b"device-7"[..])
                );
            },
        ),
        subnet(
            "SetECSAction SetECSOverrideAction",
            "00011800c00002",
            &[0, 1, 24, 0, 192, 0, 2],
        ),
        subnet("SetDisableECSAction", "00010000", &[0, 1, 0, 0]),
        case(
            "SetEDNSOptionResponseAction",
            router(json!([{ "reply_options": [{ "code": 65001, "hex": "00Ff" }] }])),
            |it| {
                assert_eq!(it.ask("a.test").option(65001), Some(&[0, 255][..]));
            },
        ),
        case(
            "SetExtendedDNSErrorAction",
            router(json!([{ "extended_error": { "code": 17, "text": "why" } }, acting("refuse")])),
            |it| {
                assert_eq!(
                    ["a.test", "refuse"].map(|name| it.ask(name).why()),
                    [(NOERROR, Some(17)), (REFUSED, Some(17))]
                );
                assert_eq!(it.ask("refuse").view().options(), b"\0\x0f\0\x05\0\x11why");
            },
        ),
        case(
            "LimitTTLResponseAction SetMinTTLResponseAction SetMaxTTLResponseAction SetMaxReturnedTTLAction SetMaxReturnedTTLResponseAction",
            builtin("reply-filter", json!({ "min_ttl": 10, "max_ttl": 20 })),
            |it| {
                assert_eq!(
                    ["ttl-1.test", "ttl-15.test", "ttl-99.test"].map(|name| it.ask(name).ttl()),
                    [10, 15, 20]
                )
            },
        ),
        case(
            "ClearRecordTypesResponseAction",
            builtin("reply-filter", json!({ "drop_types": ["TXT"] })),
            |it| {
                let reply = it.ask("a.test");
                let types = Vec::from_iter(reply.view().records().map(|record| record.rtype));
                assert_eq!(
                    (reply.rcode(), types),
                    (NOERROR, vec![rtype::SOA, rtype::OPT])
                );
            },
        ),
    ]
}

/// The selectors and actions that the page gives an equivalent for, and those that it says lack one.
fn documented() -> [BTreeSet<String>; 2] {
    let page = read(repository("docs/from-dnsdist.md"));
    let (present, lacking) = page.split_once("## What namegate lacks").unwrap();
    [present, lacking].map(|part| {
        let quoted = part.split('`').skip(1).step_by(2);
        let names = quoted.filter(|word| {
            word.chars().all(char::is_alphanumeric)
                && (word.ends_with("Rule") || word.ends_with("Action"))
        });
        names.map(String::from).collect()
    })
}

#[test]
fn each_equivalent_of_a_dnsdist_selector_or_action_works() {
    let main = Backend::start("main");
    let other = Backend::start("other");
    let dead = Backend::start("dead");
    dead.stop();
    let cases = Vec::from_iter(selectors().into_iter().chain(actions()));
    let address = |index: usize| format!("127.0.2.{}", index + 1);
    let mut rules = json!({ "pools": {
        "main": { "backends": [main.address] },
        "cached": { "backends": [main.address], "cache": true, "ecs": "pass" },
        "other": { "backends": [other.address] },
        "dead": { "backends": [dead.address], "required": false },
    } });
    for (index, case) in cases.iter().enumerate() {
        rules["tenants"][format!("case-{index}")] = json!({
            "addresses": [address(index)],
            "pools": ["other", "dead", "cached"],
            "routes": { ".": "main" },
            "policies": case.policies,
        });
    }
    let proxy = Proxy::prepare("", &rules);
    proxy.write(
        "values.txt",
        "play.test games\nnews.play.test news\n127.0.9.0/24 eu\n127.0.9.128/25 us\n",
    );
    let proxy = proxy.started();
    let mut tested = BTreeSet::new();
    for (index, case) in cases.iter().enumerate() {
        println!("{}", case.names);
        (case.check)(&Tenant {
            proxy: &proxy,
            address: address(index),
            main: &main,
        });
        tested.extend(case.names.split(' ').map(String::from));
    }
    for (names, file, test) in TESTED_ELSEWHERE {
        let tests = read(repository(&format!("tests/e2e/{file}.rs")));
        assert!(tests.contains(&format!("#[test]\nfn {test}()")), "{test}");
        tested.extend(names.split(' ').map(String::from));
    }
    let [present, _] = documented();
    let differences = Vec::from_iter(tested.symmetric_difference(&present));
    assert!(differences.is_empty(), "{differences:?}");
}

#[test]
fn the_page_names_every_selector_and_action_that_dnsdist_has() {
    let directory = tempfile::tempdir().unwrap();
    let script = "setSecurityPollSuffix('')\nfor name, value in pairs(_G) do\n\
        if type(value) == 'function' then print(name) end\nend\n";
    std::fs::write(directory.path().join("names.lua"), script).unwrap();
    let root = provided("NAMEGATE_TRIXIE");
    let printed = Namespace::new(directory.path(), "").run(&format!(
        "mount --bind . {root}/mnt; chroot {root} dnsdist --check-config -C /mnt/names.lua"
    ));
    let names = Vec::from_iter(printed.lines().filter(|name| {
        name.starts_with(char::is_uppercase) && (name.ends_with("Rule") || name.ends_with("Action"))
    }));
    assert!(names.len() > 100, "{printed}");
    let [present, lacking] = documented();
    let is_named_once = |name: &str| present.contains(name) != lacking.contains(name);
    let missing = Vec::from_iter(names.into_iter().filter(|name| !is_named_once(name)));
    assert!(missing.is_empty(), "{missing:?}");
}

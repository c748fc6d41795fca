//! One tenant's excess is its own problem.

use std::time::Instant;

use namegate_core::wire::flag;
use namegate_tests::*;

fn start(limits: Value) -> (Backend, Proxy) {
    let backend = Backend::start("main");
    let proxy = Proxy::start(&patched(
        &two_tenants(&backend),
        json!({ "tenants": { "acme": { "limits": limits } } }),
    ));
    (backend, proxy)
}

#[test]
fn a_rate_limit_holds_across_workers_and_some_of_the_excess_gets_tc() {
    let (_backend, proxy) = start(json!({ "qps": 50 }));
    let started = Instant::now();
    // Each query has its own port, so they spread over both workers.
    let replies: Vec<Reply> = (0..400).map(|_| proxy.ask(ACME, "a.test")).collect();
    let allowed = 51.0 + 50.0 * started.elapsed().as_secs_f64();
    let answered = replies
        .iter()
        .filter(|reply| reply.tenant() == ACME)
        .count();
    assert!(
        (50..=allowed as usize).contains(&answered),
        "{answered} of {allowed}"
    );
    let cut = replies.iter().filter(|reply| reply.has(flag::TC)).count();
    assert!(
        cut.abs_diff(
            replies
                .iter()
                .filter(|reply| reply.rcode() == REFUSED)
                .count()
        ) <= 2
            && cut > 0
    );
    (0..100).for_each(|_| assert_eq!(proxy.ask(GLOBEX, "a.test").tenant(), GLOBEX));
}

#[test]
fn a_client_over_its_limit_costs_its_tenant_nothing() {
    let (_backend, proxy) = start(json!({ "qps": 20, "client_qps": 5 }));
    let answered = |source, count| {
        let mut client = proxy.client_from(source, Transport::Tcp, ACME);
        (0..count)
            .filter(|_| client.ask("a.test").rcode() == NOERROR)
            .count()
    };
    assert!(answered("127.0.9.1", 100) < 50);
    assert_eq!(answered("127.0.9.2", 5), 5);
}

#[test]
fn a_tenant_whose_backend_hangs_fills_only_its_own_share() {
    let backend = Backend::start("main");
    let patch = json!({ "pools": { "main": { "max_connections": 3 } }, "tenants": { "acme": { "limits": { "in_flight": 40 } } } });
    let proxy = Proxy::start_with("workers = 1", &patched(&two_tenants(&backend), patch));
    let mut stream = Stream::connect(&proxy.target(Transport::Tcp, ACME));
    for _ in 0..4 {
        stream.write(&Query::from("silent.test").frame().repeat(10));
        pause(40);
    }
    assert_eq!(
        stream
            .write(&Query::from("a.test").frame())
            .reply()
            .unwrap()
            .why(),
        (SERVFAIL, Some(0))
    );
    assert_eq!(
        proxy.metric("backend_connections", ""),
        3,
        "it has taken every connection"
    );
    assert_eq!(proxy.ask(GLOBEX, "a.test").tenant(), GLOBEX);
    assert_eq!(
        proxy.metric("queries_total", "timeout"),
        0,
        "the neighbour did not wait for them to time out"
    );
}

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use super::{Gated, Resources, Snapshot};
use crate::digest::Digest;
use crate::name::Name;
use crate::net::Prefix;
use crate::rules::{Access, NoFiles, ParsedRules};

fn read(pools: &str, tenants: &str) -> ParsedRules {
    let text = format!("[pools]\n{pools}\n[tenants]\n{tenants}\n[end]");
    ParsedRules::read("rules.toml", &text, &mut NoFiles).unwrap()
}

fn pool(name: &str, keys: &str) -> String {
    format!("{name} = {{ backends = ['192.0.2.1'], {keys} }}\n")
}

fn with_routes(routes: &str) -> ParsedRules {
    let pools = pool("a", "cache = false") + &pool("b", "cache = false");
    read(
        &pools,
        &format!("t = {{ addresses = ['10.0.0.1'], routes = {{ {routes} }} }}"),
    )
}

fn next(snapshot: &Snapshot, pools: &str, resources: &Resources) -> Snapshot {
    let parsed = read(pools, "");
    assert_eq!(parsed.diagnostics, []);
    snapshot.next(1, Digest::of(b""), Arc::new(parsed.rules), resources, 0)
}

/// The key of the route that a name takes.
fn router(routes: &str) -> impl Fn(&str) -> String + use<> {
    let parsed = with_routes(routes);
    assert_eq!(parsed.diagnostics, []);
    let rules = parsed.rules.into();
    let snapshot = Snapshot::default().next(1, Default::default(), rules, &Default::default(), 0);
    move |name| {
        let tenant = snapshot.tenants.named("t").unwrap();
        match tenant.route(name.parse::<Name>().unwrap().wire()) {
            Some(route) => tenant.config.routes[route.index as usize].0.to_string(),
            None => "none".into(),
        }
    }
}

fn reverse_name(address: IpAddr) -> String {
    hickory_proto::rr::Name::from(address).to_string()
}

#[test]
fn a_prefix_of_any_length_holds_the_reverse_names_of_just_its_addresses() {
    let v4 = |bits: u128| IpAddr::from(Ipv4Addr::from_bits(bits as u32));
    let v6 = |bits: u128| IpAddr::from(Ipv6Addr::from_bits(bits));
    type Address = fn(u128) -> IpAddr;
    let families: [(u32, Address); 2] = [(32, v4), (128, v6)];
    let sample = 0xfd12_3456_789a_bcde_f012_3456_c0a8_07b5_u128;
    for (width, address) in families {
        for length in 0..=width {
            let prefix = Prefix::containing(address(sample), length as u8);
            let key = format!("{}/{length}", prefix.first());
            let route = router(&format!("'{key}' = 'a', '.' = 'b'"));
            assert_eq!(route(&reverse_name(address(sample))), key);
            for bit in 0..width {
                let other = address(sample ^ 1 << (width - 1 - bit));
                let expected = if bit < length { "." } else { &key };
                assert_eq!(route(&reverse_name(other)), expected, "{other} in {key}");
            }
        }
    }
}

#[test]
fn the_longest_match_decides_among_prefixes_and_zones() {
    let route = router(
        "'10.0.0.0/8' = 'a', '20.10.in-addr.arpa' = 'a', '10.20.16.0/20' = 'a', \
         '10.20.16.0/22' = 'a', '17.20.10.in-addr.arpa' = 'a', '10.20.17.0/26' = 'a', \
         '10.20.17.5' = 'a', '0/26.16.20.10.in-addr.arpa' = 'a', '::/0' = 'a'",
    );
    for (name, key) in [
        ("10", "10.0.0.0/8"),
        ("1.1.21.10", "10.0.0.0/8"),
        ("20.10", "20.10.in-addr.arpa"),
        ("1.32.20.10", "20.10.in-addr.arpa"),
        ("1.016.20.10", "20.10.in-addr.arpa"),
        ("31.20.10", "10.20.16.0/20"),
        ("1.19.20.10", "10.20.16.0/22"),
        ("b._dns-sd._udp.0.16.20.10", "10.20.16.0/22"),
        ("1.0/26.16.20.10", "0/26.16.20.10.in-addr.arpa"),
        ("17.20.10", "17.20.10.in-addr.arpa"),
        ("64.17.20.10", "17.20.10.in-addr.arpa"),
        ("63.17.20.10", "10.20.17.0/26"),
        ("5.17.20.10", "10.20.17.5"),
        ("1.1.1.11", "none"),
    ] {
        assert_eq!(route(&format!("{name}.in-addr.arpa")), key, "{name}");
    }
    assert_eq!(route("ip6.arpa"), "::/0");
    assert_eq!(route("x\\003ip6.arpa"), "none");
    assert_eq!(route("10.20.17.5"), "10.20.17.5");
}

#[test]
fn of_two_keys_for_one_range_one_decides_and_the_other_gets_a_warning() {
    for (winner, other, address) in [
        ("20.10.in-addr.arpa", "10.20.0.0/16", "10.20.0.1"),
        ("10.0.0.1", "10.0.0.1/32", "10.0.0.1"),
        ("fd00::/8", "fd00:0::/8", "fd00::1"),
    ] {
        for [first, second] in [[winner, other], [other, winner]] {
            let routes = format!("'{first}' = 'a', '{second}' = 'b'");
            assert_eq!(
                router(&routes)(&reverse_name(address.parse().unwrap())),
                winner
            );
            let warnings = with_routes(&routes).warnings;
            assert_eq!(warnings.len(), 1);
            assert!(warnings[0].contains(&format!("route {other:?} has no effect")));
        }
        assert!(
            with_routes(&format!("'{winner}' = 'a', '{other}' = 'a'"))
                .warnings
                .is_empty()
        );
    }
}

#[test]
fn a_gate_stops_a_prefix_in_any_spelling() {
    let gated = Gated {
        by_hand: false,
        withdrawn: vec![Access::Zone("10.20.0.0/16".parse().unwrap())],
    };
    assert!(gated.stops_zone(&"20.10.in-addr.arpa".parse().unwrap()));
    assert!(!gated.stops_zone(&"10.20.0.0/17".parse().unwrap()));
}

#[test]
fn each_key_makes_another_backend_and_another_cache() {
    let none = Resources::default();
    let plain = next(&Snapshot::default(), &pool("a", "mark = 0"), &none);
    let epoch = |snapshot: &Snapshot| snapshot.pools.named("a").unwrap().epoch;
    for keys in ["source = '10.0.0.1'", "interface = 'a0'", "mark = 1"] {
        let pools = pool("a", keys) + &pool("b", keys) + &pool("c", "mark = 0");
        let changed = next(&plain, &pools, &none);
        assert_ne!(epoch(&changed), epoch(&plain), "{keys}");
        let names = changed.backends.iter().map(|it| it.backend.key.name());
        let other = format!("192.0.2.1:53 {}", keys.replace([' ', '\''], ""));
        assert_eq!(Vec::from_iter(names), ["192.0.2.1:53", &other]);
    }
}

#[test]
fn a_host_name_gives_only_the_addresses_that_the_source_reaches() {
    let mut resources = Resources::default();
    let addresses = ["192.0.2.1", "fd00::1"].map(|ip| ip.parse().unwrap());
    resources.hosts.insert("dns.test".into(), addresses.into());
    let pools = "a = { backends = ['dns.test'], source = 'fd00::2' }";
    let snapshot = next(&Snapshot::default(), pools, &resources);
    assert_eq!(snapshot.backends.len(), 1);
    assert!(snapshot.backends[0].backend.key.address.is_ipv6());
}

#[test]
fn every_address_leads_to_its_present_owner() {
    let mut snapshot = Snapshot::default();
    // Each letter is a tenant, whose address ends in the letter's place.
    for owners in [
        "ab-", "ab-", "ba-", "b--", "-b-", "-c-", "-ca", "dca", "--a",
    ] {
        let places = || owners.chars().zip(1..);
        let tenant = |(name, last)| format!("[tenants.{name}]\naddresses = ['10.0.0.{last}']\n");
        let tenants: String = places().filter(|it| it.0 != '-').map(tenant).collect();
        let rules = Arc::new(read("", &tenants).rules);
        snapshot = snapshot.next(1, Digest::default(), rules, &Resources::default(), 0);

        for (name, last) in places() {
            let owner = snapshot.tenant_at([10, 0, 0, last].into());
            assert_eq!(
                owner.map_or("-", |it| &it.name),
                name.to_string(),
                "{owners}"
            );
        }
    }
}

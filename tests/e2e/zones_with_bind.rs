//! Real `nsupdate`, `dig` and a BIND secondary, through the proxy to a BIND primary. Both tenants
//! have the same zone and the same TSIG key, so only the proxy keeps them apart.

use std::fmt::Write;

use namegate_tests::*;

const RECORDS: usize = 100_000;
/// The long timeout leaves only a withdrawal to end a transfer that is not being read.
const SETTINGS: &str = "limits = { idle_timeout_ms = 60000 }
listen = [
    { address = '[::]:53' },
    { address = '[::]:853', protocols = ['dot'] },
]";
const OPTIONS: &str = "listen-on-v6 { none; }; recursion no; notify no; dnssec-validation no;
    pid-file none; session-keyfile none; max-ixfr-ratio unlimited; max-journal-size unlimited;";

/// Tenant N is at 127.0.1.N, its tools are at 127.0.7.N, and its records are in 10.N.0.0/16.
struct Site {
    proxy: Proxy,
    network: Namespace,
    primary: Process,
    rules: Value,
}

impl Site {
    fn start(records: usize) -> Self {
        let tenant = |n| {
            let tools = [format!("127.0.7.{n}")];
            json!({
                "addresses": [format!("127.0.1.{n}")],
                "routes": { "internal": "primary" },
                "allow": { "update": tools, "transfer": tools, "notify": tools },
            })
        };
        let rules = json!({
            "pools": { "primary": { "backends": ["127.0.0.1:5301"], "cache": true, "timeout_ms": 20_000 } },
            "tenants": { "acme": tenant(1), "globex": tenant(2) },
        });
        let mut proxy = Proxy::prepare(SETTINGS, &rules);
        for n in [1, 2] {
            let mut zone = "@ 60 SOA ns h 1 3600 3600 86400 60\n@ 60 NS ns.invalid.\n".to_owned();
            for host in 0..records {
                writeln!(zone, "host{host} 60 A 10.{n}.0.1").unwrap();
            }
            proxy.write(&format!("{n}.zone"), zone);
        }
        let listen = "listen-on port 5301 proxy plain { 127.0.0.1; }; allow-proxy { 127.0.0.1; };";
        let view = "match-destinations { 127.0.1.N; };
            zone internal { type primary; file \"N.zone\"; allow-update { key tools; }; allow-transfer { key tools; }; };";
        proxy.write("primary.conf", named_conf(listen, view));

        let keygen =
            Namespace::with_bind("tsig-keygen tools >tools.key; tsig-keygen tools >wrong.key");
        let network = Namespace::new(&proxy.path(""), &keygen);
        let primary = network.spawn_named("primary.conf");
        proxy.launch(&mut network.command("exec namegate run"));
        eventually("it is ready", || proxy.is_ok("/readyz"));
        Self {
            proxy,
            network,
            primary,
            rules,
        }
    }

    fn nsupdate(&self, from: u8, to: u8, options: &str, lines: &str) -> Ran {
        let head = format!("local 127.0.7.{from}\nserver 127.0.1.{to}\nzone internal\n");
        self.proxy.write("update.txt", head + lines);
        run(&mut self
            .network
            .command(&format!("nsupdate {options} update.txt")))
    }

    fn address(&self, tenant: u8, name: &str) -> String {
        let dig = format!("dig +short @127.0.1.{tenant} {name}.internal");
        self.network.run(&dig).trim().into()
    }
}

/// `N` in `view` stands for the tenant's number.
fn named_conf(options: &str, view: &str) -> String {
    let views = ["1", "2"].map(|n| format!("view t{n} {{ {} }};\n", view.replace('N', n)));
    format!(
        "include \"tools.key\"; options {{ {options} {OPTIONS} }}; controls {{ }};\n{}",
        views.concat()
    )
}

#[test]
fn nsupdate_with_tsig_changes_only_its_own_tenants_view() {
    let site = Site::start(3);
    for (options, name) in [("-k tools.key", "udp"), ("-v -k tools.key", "tcp")] {
        // The cache now holds NXDOMAIN.
        assert_eq!(site.address(1, name), "");
        let add = format!("update add {name}.internal 60 A 10.1.0.9\nsend\n");
        site.nsupdate(1, 1, options, &add).ok();
        assert_eq!(site.address(1, name), "10.1.0.9");
        assert_eq!(site.address(2, name), "");
    }

    let add = "update add intruder.internal 60 A 10.1.0.9\nsend\n";
    for (to, options, error) in [
        (2, "-k tools.key", "REFUSED"),
        (1, "-k wrong.key", "BADSIG"),
        (1, "-v", "REFUSED"),
    ] {
        let ran = site.nsupdate(1, to, options, add).exits(2);
        assert_has(&(ran.stdout + &ran.stderr), &[error]);
        assert_eq!(site.address(to, "intruder"), "");
    }

    let dig = |words: &str| {
        let line = format!("dig -k tools.key -b 127.0.7.1 internal {words}");
        let output = site.network.run(&line);
        assert!(!output.contains("verify"), "{output}");
        output
    };
    assert_has(
        &dig("@127.0.1.1 AXFR +tls"),
        &["10.1.0.9", "XFR size: 8 records"],
    );
    assert_has(
        &dig("@127.0.1.1 IXFR=1 +notcp"),
        &["(TCP)", "XFR size: 8 records"],
    );
    assert_has(&dig("@127.0.1.1 IXFR=3"), &["XFR size: 1 records"]);
    assert_has(&dig("@127.0.1.1 SOA +opcode=notify"), &["status: NOERROR"]);
    assert_has(
        &site.primary.log(),
        &["view t1: received notify for zone 'internal'"],
    );
    // Prerequisites and deletions are records without data, which no query has.
    let delete = "prereq yxdomain tcp.internal\nupdate delete tcp.internal CNAME\n\
        update delete tcp.internal\nsend\n";
    assert_eq!(site.address(1, "tcp"), "10.1.0.9");
    site.nsupdate(1, 1, "-k tools.key", delete).ok();
    assert_eq!(site.address(1, "tcp"), "");
    let theirs = site
        .network
        .run("dig -k tools.key -b 127.0.7.1 @127.0.1.2 internal AXFR");
    assert_has(&theirs, &["Transfer failed"]);
    assert!(!site.primary.log().contains("view t2: transfer"));
}

#[test]
fn a_secondary_gets_100_000_records_by_axfr_and_as_many_by_ixfr() {
    let site = Site::start(RECORDS);
    let view = "match-clients { 127.0.7.N; }; zone internal { type secondary; file \"copy-N.zone\";
        primaries { 127.0.1.N key tools; }; transfer-source 127.0.7.N; allow-notify { any; }; allow-transfer { any; }; };";
    let listen = "listen-on port 5302 { 127.0.0.1; };";
    site.proxy.write("secondary.conf", named_conf(listen, view));
    let secondary = site.network.spawn_named("secondary.conf");
    let await_transfers = |count| {
        eventually("the secondary has the zone", || {
            secondary.log().matches("Transfer status: success").count() == count
        });
    };
    let ask_secondary = |n, words| {
        let dig = format!("dig -b 127.0.7.{n} -p 5302 @127.0.0.1 internal {words}");
        site.network.run(&dig)
    };
    // How many of a copy's addresses are acme's, and how many are globex's.
    let count = |n| {
        let copy = ask_secondary(n, "AXFR +short");
        ["10.1.", "10.2."].map(|net| copy.lines().filter(|it| it.starts_with(net)).count())
    };
    await_transfers(2);
    assert_eq!(count(1), [RECORDS, 0]);

    let mut lines = String::new();
    for host in 1..=RECORDS {
        writeln!(lines, "update add new{host}.internal 60 A 10.1.0.2").unwrap();
        if host % 2000 == 0 {
            lines.push_str("send\n");
        }
    }
    site.nsupdate(1, 1, "-v -k tools.key", &lines).ok();
    for n in [1, 2] {
        ask_secondary(n, "SOA +opcode=notify");
    }
    await_transfers(3);
    assert_has(
        &site.primary.log(),
        &["view t1: transfer of 'internal/IN': IXFR ended"],
    );
    // Each of the 50 updates is a pair of SOAs, and two more enclose them all.
    assert_has(&secondary.log(), &["100102 records"]);
    assert_eq!(count(1), [2 * RECORDS, 0]);
    assert_eq!(count(2), [0, RECORDS]);
}

#[test]
fn withdrawing_allow_cuts_off_a_transfer_from_bind() {
    let site = Site::start(RECORDS);
    // Left to grow, a reader's kernel buffer may take the whole zone before the withdrawal.
    site.network
        .run("echo 4096 65536 65536 >/proc/sys/net/ipv4/tcp_rmem");
    let axfr = |n: u8| {
        format!("dig -k tools.key -b 127.0.7.{n} +time=60 +tries=1 @127.0.1.{n} internal AXFR")
    };
    // Once the pipe is full, `dig` reads no more of the zone until `resume` exists.
    let pause = "timeout 60 sh -c 'until [ -e resume ]; do sleep 0.1; done'";
    let mut readers = [1, 2].map(|n| {
        let program = format!("{} 2>&1 | {{ {pause}; cat; }}", axfr(n));
        site.network.spawn(&format!("reader-{n}"), &program)
    });
    let primary_says = |n: u8, what: &str| {
        let line = format!("view t{n}: transfer of 'internal/IN': {what}");
        site.primary.log().contains(&line)
    };
    eventually("both have begun, and a reader is behind", || {
        primary_says(1, "AXFR started")
            && primary_says(2, "AXFR started")
            && site.proxy.metric("unsent_bytes", "") > 0
    });

    let mut rules = site.rules.clone();
    rules["tenants"]["acme"]["allow"]["transfer"] = json!([]);
    site.proxy.apply(&rules, "applied");
    eventually("acme's has ended, though its client reads nothing", || {
        site.proxy.metric("queries_total", "transfer") == 1
    });

    site.proxy.write("resume", "");
    for reader in &mut readers {
        reader.wait();
    }
    let [acme, globex] = readers.map(|reader| reader.log());
    assert!(acme.contains("connection reset"));
    assert!(acme.matches("10.1.0.1").count() < RECORDS / 2);
    assert_eq!(globex.matches("10.2.0.1").count(), RECORDS);
    assert_has(&site.network.run(&axfr(1)), &["Transfer failed"]);
    assert_eq!(site.address(1, "host0"), "10.1.0.1");
}

#[test]
fn the_guide_works_as_written() {
    let directory = tempfile::tempdir().unwrap();
    let network = Namespace::new(directory.path(), "");
    network.run(&Namespace::with_bind(&crate::manual::script(
        "docs/zones.md",
    )));
    assert_has(&read(directory.path().join("output")), &["Transfer failed"]);
}

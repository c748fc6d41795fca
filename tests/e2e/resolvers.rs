//! Real stub resolvers look names up through the proxy and real servers, in a network of their own.
//!
//! Unbound, PowerDNS and BIND each serve the same private zones behind a PROXY header. Another
//! Unbound is the public resolver, and holds the whole public tree itself.

use namegate_tests::*;

const UNBOUND: &str = "127.0.0.1:5301";
const POWERDNS: &str = "127.0.0.1:5302";
const BIND: &str = "127.0.0.1:5303";
const PUBLIC: &str = "127.0.0.1:5304";

const PRIVATE_ZONES: [(&str, &str); 4] = [
    (
        "acme.internal",
        "db A 10.20.0.5
files CNAME bucket.cdn.example.
api CNAME api.platform.example.",
    ),
    ("platform.example", "api A 10.0.0.80"),
    ("split.example", "inside A 10.20.0.6"),
    ("20.10.in-addr.arpa", "5.0 PTR db.acme.internal."),
];

const PUBLIC_ZONE: &str = "www.example. A 192.0.2.80
bucket.cdn.example. A 192.0.2.81
inside.split.example. A 192.0.2.82
outside.split.example. A 192.0.2.83
portal.example. CNAME db.acme.internal.
80.2.0.192.in-addr.arpa. PTR www.example.";

struct Node {
    proxy: Proxy,
    _servers: [Process; 4],
    network: Namespace,
}

impl Node {
    fn start(rules: &Value) -> Self {
        let listeners = "listen = [{ address = '0.0.0.0:53' }, \
                         { address = '0.0.0.0:853', protocols = ['doq'] }]";
        let mut proxy = Proxy::prepare(listeners, rules);
        write_server_files(&proxy);
        let network = Namespace::new(
            &proxy.path(""),
            &format!(
                "echo 'nameserver {ACME}' >resolv.conf; echo 'hosts: dns' >nsswitch.conf
                 mount --bind resolv.conf /etc/resolv.conf
                 mount --bind nsswitch.conf /etc/nsswitch.conf"
            ),
        );
        let root = provided("NAMEGATE_TRIXIE");
        let bind = format!(
            "sh -ec 'mount --bind . {root}/mnt; \
             exec chroot {root} env -C /mnt named -g -n 1 -c named.conf'"
        );
        let servers = [
            network.spawn("unbound", "unbound -d -c unbound.conf"),
            network.spawn("powerdns", "pdns_server --config-dir=."),
            network.spawn("bind", &bind),
            network.spawn("public", "unbound -d -c public.conf"),
        ];
        proxy.launch(&mut network.command("exec namegate run"));
        eventually("it is ready", || proxy.is_ok("/readyz"));
        Self {
            proxy,
            _servers: servers,
            network,
        }
    }

    /// A line for each name: the name and what it resolved to.
    fn python(&self, client: &str, names: &[&str]) -> String {
        let python = provided("NAMEGATE_PYTHON");
        let script = repository("tests/clients.py");
        let script = script.display();
        let names = names.join(" ");
        self.network
            .run(&format!("{python} {script} {client} {ACME} {names}"))
    }

    /// As [`Node::python`], with glibc.
    fn getent(&self, names: &[&str]) -> String {
        let mut lines = String::new();
        for name in names {
            let entry = self.network.run(&format!("getent hosts {name} || true"));
            // An entry is an address and then its names.
            let is_reverse = name.parse::<std::net::IpAddr>().is_ok();
            let value = entry.split_whitespace().nth(is_reverse.into());
            lines += &format!("{name} {}\n", value.unwrap_or("nothing"));
        }
        lines
    }
}

fn write_server_files(proxy: &Proxy) {
    let write_zone = |file: &str, records: &str| {
        let apex = "$TTL 60\n@ SOA ns.invalid. h.invalid. 1 60 60 60 60\n@ NS ns.invalid.";
        proxy.write(file, format!("{apex}\n{records}\n"));
    };
    let mut unbound_zones = String::new();
    let mut bind_zones = String::new();
    for (zone, records) in PRIVATE_ZONES {
        write_zone(zone, records);
        unbound_zones += &format!("auth-zone: name: {zone} zonefile: {zone}\n");
        bind_zones += &format!("zone \"{zone}\" {{ type master; file \"{zone}\"; }};\n");
    }
    write_zone("root", PUBLIC_ZONE);
    proxy.write("zones.conf", bind_zones);

    let unbound = r#"server: directory: "" username: "" chroot: "" pidfile: "" use-syslog: no
        module-config: iterator incoming-num-tcp: 300 unblock-lan-zones: yes
        local-zone: 2.0.192.in-addr.arpa. nodefault"#;
    proxy.write(
        "unbound.conf",
        format!(
            "{unbound}
             interface: 127.0.0.1@5301 proxy-protocol-port: 5301
             access-control: 127.0.0.0/8 allow_snoop
             {unbound_zones}"
        ) + "auth-zone: name: . zonefile: empty\n",
    );
    write_zone("empty", "");
    proxy.write(
        "public.conf",
        format!(
            "{unbound}
             interface: 127.0.0.1@5304
             auth-zone: name: . zonefile: root for-downstream: no for-upstream: yes\n"
        ),
    );
    proxy.write(
        "pdns.conf",
        "local-address=127.0.0.1:5302
proxy-protocol-from=127.0.0.1
launch=bind
bind-config=zones.conf
max-tcp-connections=200
socket-dir=.
security-poll-suffix=
",
    );
    proxy.write(
        "named.conf",
        r#"options {
            listen-on port 5303 proxy plain { 127.0.0.1; };
            listen-on-v6 { none; };
            allow-proxy { 127.0.0.1; };
            recursion no; notify no; dnssec-validation no; pid-file none; session-keyfile none;
        };
        controls { };
        include "zones.conf";"#,
    );
}

fn every_client_resolves_every_kind_of_name(private: &str, platform: &str) {
    let records = json!({ "records": ["logo.acme.internal CNAME bucket.cdn.example"] });
    let node = Node::start(&json!({
        "pools": {
            "private": { "backends": [private] },
            "platform": { "backends": [platform] },
            "public": { "backends": [PUBLIC], "identity": "none", "cache": true },
        },
        "tenants": { "acme": {
            "addresses": [ACME],
            "follow_cnames": "always",
            "policies": [{ "name": "local", "module": "builtin:records", "settings": records }],
            "routes": {
                "acme.internal": "private",
                "10.20.0.0/16": "private",
                "split.example": { "pool": "private", "fallback": "public" },
                "platform.example": "platform",
                ".": "public",
            },
        } },
    }));
    let table = [
        ("db.acme.internal", "10.20.0.5"),
        ("api.platform.example", "10.0.0.80"),
        ("www.example", "192.0.2.80"),
        ("10.20.0.5", "db.acme.internal"),
        ("192.0.2.80", "www.example"),
        // Aliases: private to public and to platform, a policy's to public, public to private.
        ("files.acme.internal", "192.0.2.81"),
        ("api.acme.internal", "10.0.0.80"),
        ("logo.acme.internal", "192.0.2.81"),
        ("portal.example", "10.20.0.5"),
        // The fallback is only for names that the private zone lacks.
        ("inside.split.example", "10.20.0.6"),
        ("outside.split.example", "192.0.2.83"),
    ];
    let names = table.map(|(name, _)| name);
    let expected = table
        .map(|(name, value)| format!("{name} {value}\n"))
        .concat();
    assert_eq!(node.getent(&names), expected, "glibc");
    assert_eq!(node.python("c-ares", &names), expected, "c-ares");
    assert_eq!(node.python("doq", &names), expected, "aioquic");
}

#[test]
fn private_names_on_unbound_and_platform_names_on_powerdns() {
    every_client_resolves_every_kind_of_name(UNBOUND, POWERDNS);
}

#[test]
fn private_names_on_powerdns_and_platform_names_on_bind() {
    every_client_resolves_every_kind_of_name(POWERDNS, BIND);
}

#[test]
fn private_names_on_bind_and_platform_names_on_unbound() {
    every_client_resolves_every_kind_of_name(BIND, UNBOUND);
}

/// BIND sends cookies. Had c-ares seen one, it would discard the later replies, which have none.
#[test]
fn c_ares_gets_cached_and_blocked_names_after_an_answer_from_bind() {
    let node = Node::start(&json!({
        "pools": {
            "private": { "backends": [BIND] },
            "public": { "backends": [PUBLIC], "identity": "none", "cache": true },
        },
        "tenants": { "acme": {
            "addresses": [ACME],
            "routes": {
                "acme.internal": "private",
                "ads.example": { "action": "nxdomain" },
                ".": "public",
            },
        } },
    }));
    let fills_cache = node.python("c-ares", &["www.example"]);
    assert_eq!(fills_cache, "www.example 192.0.2.80\n");
    let names = ["db.acme.internal", "www.example", "ads.example"];
    assert_eq!(
        node.python("c-ares", &names),
        "db.acme.internal 10.20.0.5\nwww.example 192.0.2.80\nads.example ARES_ENOTFOUND\n"
    );
    assert_eq!(node.proxy.metric("queries_total", "cache"), 1);
}

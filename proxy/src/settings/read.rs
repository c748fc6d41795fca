//! Reads settings, reporting every mistake at once.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use namegate_core::client::Transport;
use namegate_core::diagnostic::{Diagnostic, ParseError};
use namegate_core::document::{self, Document, Fields, Node, Reader};
use namegate_core::net;

use super::{
    Admin, Certificate, Dnstap, Limits, Listen, Log, Metrics, Resolver, Settings, Shutdown, Tls,
};
use crate::fs::read_limited;

const MAX_SETTINGS_BYTES: usize = 1 << 20;
const KEYS: [&str; 15] = [
    "state_dir",
    "rules",
    "watch",
    "workers",
    "listen",
    "tls",
    "admin",
    "metrics",
    "keys",
    "limits",
    "shutdown",
    "log",
    "resolver",
    "dnstap",
    "$schema",
];

impl Settings {
    pub fn load(path: &Path) -> Result<Self, Vec<Diagnostic>> {
        let file = path.display().to_string();
        let bytes = read_limited(path, MAX_SETTINGS_BYTES).map_err(|error| {
            let fix =
                "name the settings with --config FILE, or write starter files with `namegate init`";
            vec![Diagnostic::new(
                &file,
                0,
                format!("it cannot be read: {error}"),
                fix,
            )]
        })?;
        let text = document::decode(&file, &bytes).map_err(|problem| vec![problem])?;
        let document = Document::parse(&file, &text).map_err(|problem| vec![problem])?;
        if document.root.get("tenants").is_some() && document.root.get("listen").is_none() {
            let fix = "name the settings, such as namegate.toml, with --config";
            return Err(vec![Diagnostic::new(
                &file,
                0,
                "this is a rule set, not settings",
                fix,
            )]);
        }
        let mut reader = SettingsReader {
            reader: Reader::new(&document),
            base: path.parent().unwrap_or(Path::new("")),
        };
        let settings = reader.settings(&document.root);
        let diagnostics = reader.reader.finish();
        settings
            .filter(|_| diagnostics.is_empty())
            .ok_or(diagnostics)
    }
}

struct SettingsReader<'d> {
    reader: Reader<'d>,
    base: &'d Path,
}

impl<'d> SettingsReader<'d> {
    fn settings(&mut self, root: &'d Node<'d>) -> Option<Settings> {
        let top = self.reader.table(root, "the settings", &KEYS)?;
        let state_dir = self
            .path(&top, "state_dir")
            .unwrap_or_else(|| self.base.join("state"));
        let socket = self
            .section(&top, "admin", &["socket"])
            .and_then(|admin| self.path(&admin, "socket"));
        let keys = top
            .get("keys")
            .and_then(|node| self.reader.entries(node))
            .unwrap_or_default();
        let workers = top
            .get("workers")
            .and_then(|node| self.reader.integer(node, 1..=256u16));
        let watch = self.reader.flag(&top, "watch");
        if let (true, Some(node), None) = (watch, top.get("watch"), top.get("rules")) {
            self.reader.problem(
                node,
                "there is no rule file to watch",
                "add rules = \"rules.toml\", or remove `watch`",
            );
        }
        Some(Settings {
            rules: self.path(&top, "rules"),
            watch,
            workers: workers.map_or_else(super::default_workers, usize::from),
            listen: self.listeners(&top),
            tls: self.tls(&top),
            admin: Admin {
                socket: socket.unwrap_or_else(|| state_dir.join("admin.sock")),
            },
            metrics: self.metrics(&top),
            keys: keys
                .iter()
                .filter_map(|key| {
                    Some((key.key.to_string(), self.base.join(self.reader.text(key)?)))
                })
                .collect(),
            limits: self.limits(&top).unwrap_or_default(),
            shutdown: self.shutdown(&top).unwrap_or_default(),
            log: self.log(&top).unwrap_or_default(),
            resolver: self.resolver(&top).unwrap_or_default(),
            dnstap: self.dnstap(&top),
            state_dir,
        })
    }

    fn section(&mut self, top: &Fields<'d>, key: &str, known: &[&str]) -> Option<Fields<'d>> {
        self.reader.table(top.get(key)?, &format!("[{key}]"), known)
    }

    fn path(&mut self, fields: &Fields<'d>, key: &str) -> Option<PathBuf> {
        let node = fields.get(key)?;
        let text = self.reader.text(node)?;
        let path = (!text.is_empty()).then(|| self.base.join(text));
        self.reader.check(
            node,
            text,
            path.ok_or_else(|| ParseError::new("is not a path", "write one, or remove the key")),
        )
    }

    fn listeners(&mut self, top: &Fields<'d>) -> Vec<Listen> {
        let Some(node) = self
            .reader
            .required(top, "listen", "[{ address = \"127.0.0.1:5353\" }]")
        else {
            return Vec::new();
        };
        let items = self.reader.array(node);
        if items.is_some_and(<[_]>::is_empty) {
            self.reader.problem(
                node,
                "there is nothing to listen on",
                "add a [[listen]] table with an address",
            );
        }
        let mut listeners: Vec<Listen> = Vec::new();
        for item in items.unwrap_or_default() {
            let Some(listen) = self.listener(item, top.get("tls").is_some()) else {
                continue;
            };
            let sharing = listeners.iter().chain([&listen]).filter(|it| {
                it.address == listen.address
                    && (it.address.port() != 0 || std::ptr::eq(*it, &listen))
            });
            let (datagram, stream): (Vec<Transport>, Vec<_>) = sharing
                .flat_map(|it| &it.protocols)
                .partition(|it| it.is_datagram());
            if let Some([first, second, ..]) = [&datagram[..], &stream[..]]
                .into_iter()
                .find(|same_kind| same_kind.len() > 1)
            {
                self.reader.problem(
                    item,
                    format!("{first} and {second} cannot share {}", listen.address),
                    "give one another port",
                );
            }
            listeners.push(listen);
        }
        listeners
    }

    fn listener(&mut self, node: &'d Node<'d>, has_tls: bool) -> Option<Listen> {
        let fields =
            self.reader
                .table(node, "a listener", &["address", "protocols", "proxy_from"])?;
        let written = fields
            .get("protocols")
            .map(|node| self.reader.list(node, Reader::parsed));
        let mut protocols = written.unwrap_or_else(|| vec![Transport::Udp, Transport::Tcp]);
        protocols.sort_unstable();
        protocols.dedup();
        let proxy_from = fields.get("proxy_from").map(|node| {
            let mut peers = self.reader.list(node, Reader::parsed);
            net::aggregate(&mut peers);
            peers.into()
        });
        let address = self
            .reader
            .required(&fields, "address", "\"0.0.0.0:53\"")
            .and_then(|node| address(&mut self.reader, node))?;
        let has_doq = protocols.contains(&Transport::Doq);
        let is_empty = fields.get("protocols").is_some_and(
            |node| matches!(&node.value, document::Value::Array(items) if items.is_empty()),
        );
        for (is_wrong, cause, fix) in [
            (
                is_empty,
                "this listener has no protocol",
                "list some, or remove the key to get udp and tcp",
            ),
            (
                !has_tls && protocols.iter().any(|it| it.is_encrypted()),
                "this listener needs a certificate",
                "add a [tls] table with `certificate` and `key`",
            ),
            (
                has_doq && address.port() == 53,
                "DoQ must not use port 53 (RFC 9250 §4.1.1)",
                "use port 853",
            ),
            (
                has_doq && proxy_from.is_some(),
                "DoQ cannot carry a PROXY header",
                "give DoQ a listener without `proxy_from`",
            ),
        ] {
            if is_wrong {
                self.reader
                    .problem(fields.get("protocols").unwrap_or(node), cause, fix);
            }
        }
        Some(Listen {
            address,
            protocols,
            proxy_from,
        })
    }

    fn tls(&mut self, top: &Fields<'d>) -> Option<Tls> {
        let fields = self.section(top, "tls", &["certificate", "key", "more"])?;
        let mut more = Vec::new();
        for item in fields
            .get("more")
            .and_then(|node| self.reader.array(node))
            .unwrap_or_default()
        {
            more.extend(
                self.reader
                    .table(item, "a certificate", &["certificate", "key"])
                    .and_then(|it| self.certificate(&it)),
            );
        }
        Some(Tls {
            default: self.certificate(&fields)?,
            more,
        })
    }

    fn certificate(&mut self, fields: &Fields<'d>) -> Option<Certificate> {
        self.reader.required(fields, "certificate", "\"cert.pem\"");
        self.reader.required(fields, "key", "\"key.pem\"");
        let (certificate, key) = (self.path(fields, "certificate"), self.path(fields, "key"));
        Some(Certificate {
            certificate: certificate?,
            key: key?,
        })
    }

    fn metrics(&mut self, top: &Fields<'d>) -> Option<Metrics> {
        let node = self.section(top, "metrics", &["address"])?.get("address")?;
        Some(Metrics {
            address: address(&mut self.reader, node)?,
        })
    }

    fn limits(&mut self, top: &Fields<'d>) -> Option<Limits> {
        let known = [
            "connections",
            "connections_per_tenant",
            "connections_per_client",
            "streams",
            "idle_timeout_ms",
            "handshake_timeout_ms",
            "cache_mb",
            "quic_retry",
        ];
        let (fields, reader) = (self.section(top, "limits", &known)?, &mut self.reader);
        Some(Limits {
            connections: reader.number(&fields, "connections", 1..=10_000_000),
            connections_per_tenant: reader.number(
                &fields,
                "connections_per_tenant",
                1..=10_000_000,
            ),
            connections_per_client: reader.number(
                &fields,
                "connections_per_client",
                1..=10_000_000,
            ),
            streams: reader.number(&fields, "streams", 1..=10_000),
            idle_timeout_ms: reader.number(&fields, "idle_timeout_ms", 100..=3_600_000),
            handshake_timeout_ms: reader.number(&fields, "handshake_timeout_ms", 100..=60_000),
            cache_mb: reader.number(&fields, "cache_mb", 1..=1_000_000),
            quic_retry: reader.flag(&fields, "quic_retry"),
        })
    }

    fn shutdown(&mut self, top: &Fields<'d>) -> Option<Shutdown> {
        let (fields, reader) = (
            self.section(top, "shutdown", &["delay_ms", "timeout_ms"])?,
            &mut self.reader,
        );
        let delay_ms = reader.number(&fields, "delay_ms", 0..=600_000);
        Some(Shutdown {
            delay_ms,
            timeout_ms: reader.number(&fields, "timeout_ms", 0..=600_000),
        })
    }

    fn log(&mut self, top: &Fields<'d>) -> Option<Log> {
        let fields = self.section(top, "log", &["format", "level"])?;
        Some(Log {
            format: self.reader.choice(&fields, "format"),
            level: self.reader.choice(&fields, "level"),
        })
    }

    fn resolver(&mut self, top: &Fields<'d>) -> Option<Resolver> {
        let node = self
            .section(top, "resolver", &["servers"])?
            .get("servers")?;
        Some(Resolver {
            servers: self.reader.list(node, address),
        })
    }

    fn dnstap(&mut self, top: &Fields<'d>) -> Option<Dnstap> {
        let fields = self.section(top, "dnstap", &["socket", "file", "sample", "tenants"])?;
        if fields.get("socket").is_some() == fields.get("file").is_some() {
            self.reader.problem(
                fields.node,
                "dnstap needs one place to write to",
                "set either `socket` or `file`",
            );
        }
        let tenants = fields.get("tenants").map(|node| {
            self.reader
                .list(node, |reader, item| reader.text(item).map(String::from))
        });
        Some(Dnstap {
            socket: self.path(&fields, "socket"),
            file: self.path(&fields, "file"),
            sample: self.reader.number(&fields, "sample", 1..=1_000_000),
            tenants: tenants.unwrap_or_default(),
        })
    }
}

fn address<'d>(reader: &mut Reader<'d>, node: &'d Node<'d>) -> Option<SocketAddr> {
    let text = reader.text(node)?;
    let mistake = |_| {
        ParseError::new(
            "is not an address with a port",
            "write it like \"0.0.0.0:53\" or \"[::]:53\"",
        )
    };
    reader.check(node, text, text.trim().parse().map_err(mistake))
}

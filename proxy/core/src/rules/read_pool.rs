//! Reads one pool.

use super::model::{
    BackendConfig, BackendTls, BackendTransport, Balance, Endpoint, Health, Identity, Line, Pool,
    TenantOption,
};
use super::read::RulesReader;
use crate::document::{Fields, Node, Value};

const KEYS: [&str; 13] = [
    "backends",
    "transport",
    "identity",
    "balance",
    "timeout_ms",
    "max_connections",
    "cache",
    "stale_seconds",
    "required",
    "ecs",
    "edns",
    "tls",
    "health",
];
/// A query remembers which backends failed it in one 64-bit word.
pub const MAX_BACKENDS: usize = 64;

impl<'d> RulesReader<'d, '_> {
    pub(super) fn pool(&mut self, node: &'d Node<'d>) -> Option<Pool> {
        let before = self.mistakes();
        let fields = self.table(node, "a pool", &KEYS)?;
        let transport = self.choice(&fields, "transport");
        let balance = self.choice(&fields, "balance");
        let backends = self.required(&fields, "backends", "[\"192.0.2.1:53\"]");
        let pool = Pool {
            backends: backends
                .map(|node| self.backends(node, transport, balance))
                .unwrap_or_default(),
            transport,
            identity: self.choice(&fields, "identity"),
            balance,
            timeout_ms: self.number(&fields, "timeout_ms", 10..=60_000),
            max_connections: self.number(&fields, "max_connections", 1..=1_000_000),
            cache: self.flag(&fields, "cache"),
            stale_seconds: self.number(&fields, "stale_seconds", 0..=604_800),
            required: fields
                .get("required")
                .and_then(|node| self.boolean(node))
                .unwrap_or(true),
            ecs: self.choice(&fields, "ecs"),
            edns: fields.get("edns").and_then(|node| self.tenant_option(node)),
            tls: fields
                .get("tls")
                .and_then(|node| self.backend_tls(node))
                .unwrap_or_default(),
            health: fields
                .get("health")
                .and_then(|node| self.health(node))
                .unwrap_or_default(),
            line: Line(self.line(node)),
        };
        if self.mistakes() == before {
            self.check_combination(&fields, &pool);
        }
        Some(pool)
    }

    fn check_combination(&mut self, fields: &Fields<'d>, pool: &Pool) {
        let mut refuse_if = |is_wrong: bool, key: &str, cause: &str, fix: &str| {
            if is_wrong {
                self.problem(fields.get(key).unwrap_or(fields.node), cause, fix);
            }
        };
        refuse_if(
            pool.transport == BackendTransport::Udp && pool.identity.uses_header(),
            "transport",
            &format!(
                "identity \"{}\" sends a PROXY header, which needs a stream",
                pool.identity
            ),
            "use transport = \"tcp\", or set identity to \"edns\" or \"none\"",
        );
        refuse_if(
            pool.identity == Identity::Edns && pool.edns.is_none(),
            "identity",
            "identity \"edns\" needs an option code and a key",
            "add edns = { code = 65431, key = \"backends\" }",
        );
        refuse_if(
            pool.identity != Identity::Edns && pool.edns.is_some(),
            "edns",
            "\"edns\" has no effect under this identity",
            "add identity = \"edns\", or remove it",
        );
        refuse_if(
            pool.transport != BackendTransport::Tls && pool.tls != BackendTls::default(),
            "tls",
            "\"tls\" has no effect on this transport",
            "add transport = \"tls\", or remove it",
        );
    }

    fn backends(
        &mut self,
        node: &'d Node<'d>,
        transport: BackendTransport,
        balance: Balance,
    ) -> Vec<BackendConfig> {
        let default_port = if transport == BackendTransport::Tls {
            853
        } else {
            53
        };
        let Some(items) = self.array(node) else {
            return Vec::new();
        };
        if !(1..=MAX_BACKENDS).contains(&items.len()) {
            self.problem(
                node,
                format!("a pool has 1 to {MAX_BACKENDS} backends"),
                "add one, or split the pool",
            );
            return Vec::new();
        }
        let mut backends: Vec<BackendConfig> = Vec::new();
        for item in items {
            let Some(backend) = self.backend(item, default_port) else {
                continue;
            };
            match backends
                .iter()
                .find(|known| known.endpoint() == backend.endpoint())
            {
                None => backends.push(backend),
                Some(known) if *known == backend => {}
                Some(_) => self.problem(
                    item,
                    format!("{} has two weights", backend.endpoint()),
                    "keep one of them",
                ),
            }
        }
        if balance != Balance::Failover {
            backends.sort_unstable();
        }
        backends
    }

    fn backend(&mut self, node: &'d Node<'d>, default_port: u16) -> Option<BackendConfig> {
        let (mut address, mut weight) = (node, 1);
        if matches!(node.value, Value::Table(_)) {
            let fields = self.table(node, "a backend", &["address", "weight"])?;
            weight = self.number::<1>(&fields, "weight", 1..=1000).0;
            address = self.required(&fields, "address", "\"192.0.2.1:53\"")?;
        }
        let text = self.text(address)?;
        let address = self.check(address, text, Endpoint::parse(text.trim(), default_port))?;
        Some(if weight == 1 {
            BackendConfig::Plain(address)
        } else {
            BackendConfig::Weighted { address, weight }
        })
    }

    fn tenant_option(&mut self, node: &'d Node<'d>) -> Option<TenantOption> {
        let fields = self.table(node, "edns", &["code", "key"])?;
        // Low codes belong to standard options, which the proxy edits itself.
        let code = self
            .required(&fields, "code", "65431")
            .and_then(|node| self.integer(node, 256..=65_534));
        let key = self
            .required(&fields, "key", "\"backends\"")
            .and_then(|node| self.label(node));
        Some(TenantOption {
            code: code?,
            key: key?,
        })
    }

    fn backend_tls(&mut self, node: &'d Node<'d>) -> Option<BackendTls> {
        let fields = self.table(node, "tls", &["name", "ca"])?;
        let name = fields.get("name").and_then(|node| self.parsed(node));
        Some(BackendTls {
            name,
            ca: fields.get("ca").and_then(|node| self.file(node)),
        })
    }

    fn health(&mut self, node: &'d Node<'d>) -> Option<Health> {
        let fields = self.table(node, "health", &["name", "tenant", "rise", "fall"])?;
        Some(Health {
            name: fields.get("name").and_then(|node| self.parsed(node)),
            tenant: fields.get("tenant").and_then(|node| self.label(node)),
            rise: self.number(&fields, "rise", 1..=100),
            fall: self.number(&fields, "fall", 1..=100),
        })
    }
}

//! `namegate policy pull`, against a mock registry on loopback.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::process::Command;
use std::sync::Arc;

use namegate_core::digest::Digest;
use namegate_tests::*;
use parking_lot::Mutex;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use tempfile::TempDir;

/// `ada:secret`
const LOGIN: &str = "Basic YWRhOnNlY3JldA==";

/// A status line and headers, and a body.
type Page = (String, Vec<u8>);

/// Serves fixed pages, and notes each request's `Authorization`.
#[derive(Clone)]
struct Server {
    address: SocketAddr,
    pages: Arc<Mutex<HashMap<String, Page>>>,
    /// If set, paths under /v2 need a token, and /token needs `LOGIN`.
    is_private: bool,
    authorizations: Arc<Mutex<Vec<String>>>,
}

impl Server {
    fn start(is_private: bool, tls: Option<Arc<ServerConfig>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self {
            address: listener.local_addr().unwrap(),
            pages: Arc::default(),
            is_private,
            authorizations: Arc::default(),
        };
        let serving = server.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let _ = match tls.clone().map(|it| ServerConnection::new(it).unwrap()) {
                    Some(tls) => serving.serve(StreamOwned::new(tls, stream)),
                    None => serving.serve(stream),
                };
            }
        });
        server
    }

    fn serve(&self, mut stream: impl Read + Write) -> std::io::Result<()> {
        let lines = BufReader::new(&mut stream).lines().map_while(Result::ok);
        let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        let path = head.first().and_then(|line| line.split(' ').nth(1));
        let shown = head
            .iter()
            .find_map(|it| it.strip_prefix("authorization: "));
        self.authorizations.lock().extend(shown.map(String::from));
        let (status, body) = self.page(path.unwrap_or_default(), shown);
        let length = body.len();
        write!(
            stream,
            "HTTP/1.1 {status}\r\ncontent-length: {length}\r\n\r\n"
        )?;
        stream.write_all(&body)?;
        stream.flush()
    }

    fn page(&self, path: &str, shown: Option<&str>) -> Page {
        if path == "/token?service=mock&scope=repository%3Ateam%2Fsteer%3Apull"
            && shown == Some(LOGIN)
        {
            return ("200 OK".into(), br#"{"token":"t0ken"}"#.into());
        }
        if self.is_private && shown != Some("Bearer t0ken") {
            let realm = format!("http://{}/token", self.address);
            let header = format!("www-authenticate: Bearer realm=\"{realm}\",service=\"mock\"");
            return (format!("401 Unauthorized\r\n{header}"), Vec::new());
        }
        let page = self.pages.lock().get(path).cloned();
        page.unwrap_or(("404 Not Found".into(), Vec::new()))
    }

    fn put(&self, path: String, status: &str, body: &[u8]) {
        let page = (status.into(), body.into());
        self.pages
            .lock()
            .insert(format!("/v2/team/steer/{path}"), page);
    }

    /// Tags it `v1`, and gives its pinned reference.
    fn publish(&self, media_type: &str, layer: &[u8]) -> String {
        let layers =
            [json!({ "mediaType": media_type, "digest": Digest::of(layer), "size": layer.len() })];
        let manifest = json!({ "schemaVersion": 2, "layers": layers }).to_string();
        let pin = Digest::of(manifest.as_bytes());
        self.put(format!("manifests/{pin}"), "200 OK", manifest.as_bytes());
        self.put("manifests/v1".into(), "200 OK", manifest.as_bytes());
        self.put(format!("blobs/{}", Digest::of(layer)), "200 OK", layer);
        format!("{}/team/steer@{pin}", self.address)
    }
}

fn module() -> Vec<u8> {
    std::fs::read(repository("policies/built/split.wasm")).unwrap()
}

fn pull(directory: &TempDir, reference: &str, variables: &[(&str, &str)]) -> Ran {
    run(Command::new(binary())
        .args(["policy", "pull", reference])
        .env_remove("NAMEGATE_REGISTRY_USER")
        .envs(variables.iter().copied())
        .current_dir(directory))
}

fn pulled(directory: &TempDir) -> Option<Vec<u8>> {
    std::fs::read(directory.path().join("steer.wasm")).ok()
}

#[test]
fn a_pulled_module_serves_and_a_tag_is_told_its_digest() {
    let registry = Server::start(false, None);
    let module = std::fs::read(provided("NAMEGATE_MISBEHAVING")).unwrap();
    let reference = registry.publish("application/wasm", &module);
    let backend = Backend::start("main");
    let proxy = Proxy::start(&two_tenants(&backend));

    let tagged = proxy.cli(&format!("policy pull {}/team/steer:v1", registry.address));
    let pinned = reference.replace('@', ":v1@");
    assert_has(&tagged.exits(2).stderr, &["is not pinned", &pinned]);
    assert!(!proxy.path("steer.wasm").exists());

    let result = proxy
        .cli(&format!("policy pull oci://{pinned} --json"))
        .exits(0)
        .json();
    let policy =
        json!({ "name": "pulled", "module": result["module"], "sha256": result["digest"] });
    let rules = patched(&two_tenants(&backend), json!({ "policies": [policy] }));
    proxy.apply(&rules, "applied");
    assert_eq!(proxy.ask(ACME, "a.test").tenant(), ACME);
    assert_eq!(proxy.ask(ACME, "panic.test").rcode(), SERVFAIL);
}

#[test]
fn a_login_is_shown_to_the_registry_and_not_to_where_it_redirects() {
    let (registry, storage) = (Server::start(true, None), Server::start(false, None));
    let reference = registry.publish("application/vnd.wasm.content.layer.v1+wasm", &module());
    storage.put("stored".into(), "200 OK", &module());
    let elsewhere = format!(
        "307 Moved\r\nlocation: http://{}/v2/team/steer/stored",
        storage.address
    );
    registry.put(format!("blobs/{}", Digest::of(&module())), &elsewhere, b"");

    let directory = tempfile::tempdir().unwrap();
    assert_has(
        &pull(&directory, &reference, &[]).exits(1).stderr,
        &["401", "NAMEGATE_REGISTRY_USER"],
    );
    let login = [
        ("NAMEGATE_REGISTRY_USER", "ada"),
        ("NAMEGATE_REGISTRY_PASSWORD", "secret"),
    ];
    assert_has(
        &pull(&directory, &reference, &login).ok(),
        &[&Digest::of(&module()).hex()],
    );
    assert!(pulled(&directory) == Some(module()));
    assert!(storage.authorizations.lock().is_empty());

    let asking = Server::start(true, None);
    let elsewhere = format!("307 Moved\r\nlocation: http://{}/stored", asking.address);
    registry.put(format!("blobs/{}", Digest::of(&module())), &elsewhere, b"");
    assert_has(
        &pull(&directory, &reference, &login).exits(1).stderr,
        &["401"],
    );
    assert!(asking.authorizations.lock().is_empty());
}

#[test]
fn whatever_else_the_registry_sends_is_refused_and_the_old_file_stays() {
    let registry = Server::start(false, None);
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("steer.wasm"), "old").unwrap();
    let refuses = |reference: &str, exit, why: &str| {
        assert_has(&pull(&directory, reference, &[]).exits(exit).stderr, &[why]);
        assert_eq!(pulled(&directory).unwrap(), b"old");
    };
    let wasm = "application/wasm";
    refuses(
        &registry.publish("application/x-tar", b"tar"),
        2,
        "has 0 layers of WebAssembly",
    );
    refuses(&registry.publish(wasm, b"text"), 2, "is not WebAssembly");
    refuses(
        &registry.publish(wasm, &vec![0; 5 << 20]),
        2,
        "is over 4 MiB",
    );

    let reference = registry.publish(wasm, &module());
    let (repository, pin) = reference.split_once('@').unwrap();
    let blob = format!("blobs/{}", Digest::of(&module()));
    registry.put(blob.clone(), "200 OK", &module()[1..]);
    refuses(&reference, 1, "and sent sha256:");
    registry.put(blob.clone(), "200 OK", &module().repeat(2));
    refuses(&reference, 1, "limit exceeded");
    registry.put(
        blob.clone(),
        &format!("302 Found\r\nlocation: /v2/team/steer/{blob}"),
        b"",
    );
    refuses(&reference, 1, "redirected over 5 times");
    registry.put(format!("manifests/{pin}"), "200 OK", b"{}");
    refuses(&reference, 1, "and sent sha256:");
    refuses(&format!("{repository}@{}", Digest::of(b"")), 1, "404");
    refuses(&format!("{repository}/../x@{pin}"), 2, "write it like");
    refuses(&format!("{repository}@sha256:12"), 2, "write it like");
}

#[test]
#[expect(deprecated, reason = "ring is the provider that the project builds")]
fn over_https_the_certificate_is_checked_and_no_redirect_leaves_tls() {
    let (certificate, key) = namegate::tls::self_signed(&["127.0.0.1"]).unwrap();
    let tls = ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(
            vec![CertificateDer::from_pem_slice(certificate.as_bytes()).unwrap()],
            PrivateKeyDer::from_pem_slice(key.as_bytes()).unwrap(),
        )
        .unwrap();
    let registry = Server::start(false, Some(tls.into()));
    let reference = format!(
        "https://{}",
        registry.publish("application/wasm", &module())
    );
    let directory = tempfile::tempdir().unwrap();
    let trusting = |pem: &str| {
        std::fs::write(directory.path().join("ca.pem"), pem).unwrap();
        pull(&directory, &reference, &[("SSL_CERT_FILE", "ca.pem")])
    };
    let (other, _) = namegate::tls::self_signed(&["127.0.0.1"]).unwrap();
    assert_has(&trusting(&other).exits(1).stderr, &["certificate"]);
    trusting(&certificate).ok();
    assert!(pulled(&directory) == Some(module()));

    let plain = Server::start(false, None);
    let moved = format!("302 Found\r\nlocation: http://{}/", plain.address);
    registry.put(format!("blobs/{}", Digest::of(&module())), &moved, b"");
    assert_has(&trusting(&certificate).exits(1).stderr, &["is not HTTPS"]);
}

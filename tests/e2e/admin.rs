//! The admin API, held against its OpenAPI document.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::process::Command;

use namegate_core::digest::Digest;
use namegate_tests::*;

/// Gives what is wrong with `value`, by the schema at `pointer` in a file of config/schemas.
pub fn violations(file: &str, pointer: &str, value: &Value) -> Option<String> {
    let mut compiler = boon::Compiler::new();
    let mut schemas = boon::Schemas::new();
    let document =
        serde_json::from_str(&read(repository(&format!("config/schemas/{file}.json")))).unwrap();
    compiler.add_resource("urn:schema", document).unwrap();
    let schema = compiler
        .compile(&format!("urn:schema#{pointer}"), &mut schemas)
        .unwrap();
    schemas
        .validate(value, schema)
        .err()
        .map(|error| format!("{error:#}"))
}

#[test]
fn every_operation_answers_as_the_openapi_file_says() {
    let backend = Backend::start("main");
    let rules = two_tenants(&backend);
    let proxy = Proxy::start(&rules);
    let document: Value =
        serde_json::from_str(&read(repository("config/schemas/openapi.json"))).unwrap();
    assert_eq!(proxy.get("/v1/openapi.json"), document);
    eventually("it is ready", || proxy.is_ok("/readyz"));

    let text = rules.to_string();
    let upload = format!("/v1/modules/{}", Digest::of(b"list").hex());
    let bundle = json!({ "name": "sent.json", "text": text }).to_string();
    let rollback = format!("/v1/rollback?digest={}", Digest::of(b"").hex());
    let calls = [
        ("GET", "/metrics", "", 200),
        ("GET", "/healthz", "", 200),
        ("GET", "/servingz", "", 200),
        ("GET", "/readyz", "", 200),
        ("GET", "/readyz?tenant=nobody", "", 503),
        ("GET", "/v1/openapi.json", "", 200),
        ("GET", "/v1/rules", "", 200),
        ("PUT", "/v1/rules", &text, 200),
        ("PUT", "/v1/rules?if_version=9", &text, 409),
        ("PUT", "/v1/rules?dryrun=1", &text, 400),
        ("PUT", "/v1/rules", "{", 422),
        ("POST", "/v1/apply", &bundle, 200),
        ("PATCH", "/v1/rules", r#"{"tenants": {"none": null}}"#, 200),
        ("POST", &rollback, "", 422),
        ("GET", "/v1/tenants/acme", "", 200),
        ("GET", "/v1/tenants/nobody", "", 404),
        ("PUT", "/v1/tenants/new", "addresses = ['127.0.1.7']", 200),
        ("PUT", "/v1/tenants/new/gate", "", 200),
        ("GET", "/v1/status", "", 200),
        ("DELETE", "/v1/tenants/new/gate", "", 200),
        ("DELETE", "/v1/tenants/new", "", 200),
        ("GET", "/v1/history", "", 200),
        ("PUT", &upload, "list", 200),
        ("PUT", &upload, "other", 400),
        ("GET", "/v1/explain?name=a.test&to=127.0.1.1", "", 200),
        ("GET", "/v1/blocks", "", 200),
        ("DELETE", "/v1/blocks?tenant=acme&key=10.0.0.1", "", 200),
        ("DELETE", "/v1/blocks", "", 400),
        ("DELETE", "/v1/cache", "", 200),
        ("GET", "/v1/tail?outcome=lost", "", 400),
        ("GET", "/v1/top?seconds=0.1", "", 200),
    ];
    let paths = document["paths"].as_object().unwrap();
    let mut untried: BTreeSet<(&String, String)> = paths
        .iter()
        .flat_map(|(path, item)| {
            item.as_object()
                .unwrap()
                .keys()
                .map(move |it| (path, it.clone()))
        })
        .collect();
    for (method, path, body, expected) in calls {
        let (status, reply) = proxy.http(method, path, body);
        assert_eq!(status, expected, "{method} {path}: {reply}");
        let segments: Vec<&str> = path.split('?').next().unwrap().split('/').collect();
        let fits = |pattern: &&String| {
            pattern.split('/').count() == segments.len()
                && pattern
                    .split('/')
                    .zip(&segments)
                    .all(|(wanted, given)| wanted == *given || wanted.starts_with('{'))
        };
        let pattern = paths.keys().find(fits).unwrap();
        let method = method.to_lowercase();
        let is_listed = paths[pattern][&method]["responses"]
            .get(status.to_string())
            .is_some();
        let escaped = pattern
            .replace('/', "~1")
            .replace('{', "%7B")
            .replace('}', "%7D");
        let status = if is_listed {
            status.to_string()
        } else {
            "default".into()
        };
        if !["/metrics", "/v1/openapi.json"].contains(&path) {
            let pointer = format!(
                "/paths/{escaped}/{method}/responses/{status}/content/application~1json/schema"
            );
            assert_eq!(
                violations("openapi", &pointer, &reply),
                None,
                "{method} {path}"
            );
        }
        untried.remove(&(pattern, method));
    }
    assert_eq!(untried, BTreeSet::new());
    assert_eq!(
        [
            proxy.http("POST", "/v1/status", "").0,
            proxy.http("GET", "/v2", "").0
        ],
        [405, 404]
    );
}

#[test]
fn what_get_gives_put_takes_back_and_one_tenant_changes_under_a_lock() {
    let backend = Backend::start("main");
    let proxy = Proxy::start(&patched(
        &two_tenants(&backend),
        json!({ "version": 3, "policies": [misbehaving("own")] }),
    ));
    assert_eq!(
        proxy
            .http("PUT", "/v1/rules", proxy.get("/v1/rules").to_string())
            .1["outcome"],
        "unchanged"
    );

    let digest = format!(
        "\"{}\"",
        proxy.get("/v1/status")["digest"].as_str().unwrap()
    );
    let tenant = json!({ "addresses": [NOBODY], "routes": { ".": "main" } }).to_string();
    let put = |name| {
        proxy
            .try_http(
                "PUT",
                &format!("/v1/tenants/{name}"),
                &[("if-match", &digest)],
                &tenant,
            )
            .unwrap()
    };
    assert_eq!(put("new").1["version"], 3);
    assert_eq!(proxy.ask(NOBODY, "a.test").tenant(), NOBODY);
    assert_eq!(put("newer").0, 412);
    assert_eq!(
        proxy.http("PUT", "/v1/tenants/new", "").1["outcome"],
        "rejected",
        "an empty body withdraws nothing"
    );
}

#[test]
fn the_socket_is_private_and_takes_no_path_nor_too_much() {
    let backend = Backend::start("main");
    let rules = two_tenants(&backend);
    let proxy = Proxy::start(&rules);
    assert_eq!(
        std::fs::metadata(proxy.path("state/admin.sock"))
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o600
    );
    let refusal = |body: String| proxy.http("PUT", "/v1/rules", body).1["errors"].to_string();
    assert_has(
        &refusal(patched(&rules, json!({ "policies": [misbehaving("own")] })).to_string()),
        &["opens no path"],
    );
    assert_has(
        &refusal(format!("{{\"tenants\":{}", "[".repeat(100_000))),
        &["nest more than 32"],
    );
    assert_has(
        &refusal(format!("tenants = {}", "[".repeat(100_000))),
        &["not valid TOML"],
    );

    let curl = |arguments: &str| {
        let mut command = Command::new("curl");
        run(command
            .current_dir(proxy.path(""))
            .args(["-s", "--noproxy", "*", "-w", "%{http_code}"])
            .args(arguments.split(' ')))
        .stdout
    };
    proxy.write("large", vec![b' '; 5 << 20]);
    assert_has(
        &curl("--unix-socket state/admin.sock -T large http://namegate/v1/tenants/acme"),
        &["over 4 MiB", "413"],
    );
    assert_has(
        &curl(&format!("http://{}/healthz", proxy.metrics_address())),
        &["200"],
    );
    assert_has(
        &curl(&format!(
            "-X DELETE http://{}/v1/tenants/acme",
            proxy.metrics_address()
        )),
        &["404"],
    );
}

/// Sends `request` on a connection whose writing half then closes. Gives all that comes back.
fn raw(proxy: &Proxy, request: &str) -> String {
    let mut stream = UnixStream::connect(proxy.path("state/admin.sock")).unwrap();
    write!(stream, "{request} HTTP/1.1\r\nhost: namegate\r\n\r\n").unwrap();
    stream.shutdown(Shutdown::Write).unwrap();
    std::io::read_to_string(stream).unwrap()
}

#[test]
fn odd_methods_paths_and_parameters_get_the_released_replies() {
    let backend = Backend::start("main");
    let proxy = Proxy::start(&two_tenants(&backend));
    let cases: [(&str, &[&str]); 19] = [
        (
            "POST /v1/tenants/acme",
            &[" 405 ", "allow: GET, PUT, DELETE\r"],
        ),
        ("HEAD /v1/cache", &[" 405 ", "allow: DELETE\r"]),
        ("PUT /metrics", &[" 405 ", r#""fix":"use GET"}"#]),
        ("GET /v1/status/", &[" 404 ", "there is no such path"]),
        ("OPTIONS *", &[" 404 ", "there is no such path"]),
        ("GET /%761/tenants/%61cme", &[" 200 ", "etag: \"sha256:"]),
        ("GET /v1%2Fstatus", &[" 404 ", "there is no such path"]),
        ("GET /v1/tenants/a%2Fb", &[" 404 ", r#"no tenant \"a/b\""#]),
        ("GET /v1/tenants/%2561cme", &[r#"no tenant \"%61cme\""#]),
        ("GET /v1/tenants/%ff", &["no tenant \\\"\u{fffd}\\\""]),
        ("PUT /v1/tenants//gate", &[" 404 ", r#"no tenant \"\""#]),
        ("GET /healthz?any=thing", &[" 200 "]),
        ("GET /readyz?tenat=acme", &[" 400 ", r#"mean \"tenant\"?"#]),
        ("PUT /v1/tenants/acme/gate?dry_run", &[" 400 ", "remove it"]),
        ("DELETE /v1/tenants/acme?reset_version", &[" 400 "]),
        (
            "DELETE /v1/tenants/acme?dry_run=no",
            &[" 400 ", "true or false"],
        ),
        (
            "DELETE /v1/tenants/acme?dry_run&dry_run=0",
            &[r#""dry_run":true"#],
        ),
        (
            "GET /v1/explain?name=a.test&type=MX",
            &[" 400 ", "to is missing"],
        ),
        (
            "GET /v1/top?seconds=x",
            &[" 400 ", "correct that parameter"],
        ),
    ];
    for (request, expected) in cases {
        assert_has(&raw(&proxy, request), expected);
    }
    for path in ["/v1/status", "/v1/tail"] {
        let head = raw(&proxy, &format!("HEAD {path}"));
        assert!(
            head.contains(" 200 ") && head.ends_with("\r\n\r\n"),
            "{head}"
        );
        assert!(!head.contains("content-length: 0"), "{head}");
    }
    assert_eq!(proxy.ask(ACME, "a.test").tenant(), ACME);
}

#[test]
fn the_socket_takes_256_connections_at_once() {
    let backend = Backend::start("main");
    let proxy = Proxy::start(&two_tenants(&backend));
    let connect = || UnixStream::connect(proxy.path("state/admin.sock")).unwrap();
    let is_served = |mut stream: &UnixStream| {
        let sent = stream.write_all(b"GET /servingz HTTP/1.1\r\n\r\n");
        sent.is_ok() && stream.read(&mut [0; 1000]).is_ok_and(|count| count > 0)
    };
    let mut open = Vec::new();
    eventually("256 are served", || {
        open.retain(|stream| is_served(stream));
        let served = open.len();
        open.resize_with(256, connect);
        served == 256
    });
    assert!(!is_served(&connect()));
    open.pop();
    eventually("there is room again", || is_served(&connect()));
}

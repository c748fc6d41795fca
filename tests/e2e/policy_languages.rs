//! Policies in JavaScript, Python and Go, built by their own toolchains. `tests/setup` has built
//! the project that `policy new` starts in each.

use std::path::{Path, PathBuf};
use std::process::Command;

use namegate_tests::*;
use tempfile::TempDir;

fn starter(language: &str) -> PathBuf {
    Path::new(&provided("NAMEGATE_LANGUAGES")).join(language)
}

/// Runs the kit with the toolchains that the starters were built by.
fn kit(project: &Path, arguments: &str) -> Ran {
    let tools = ["js/node_modules/.bin", "python/.venv/bin", "toolchain/bin"];
    let tools = tools.map(|it| starter(it).display().to_string()).join(":");
    run(Command::new(binary())
        .arg("policy")
        .args(arguments.split(' '))
        .env("PATH", format!("{tools}:{}", path_with_binary()))
        .current_dir(project))
}

/// A proxy with the limits that the project asks for, and with its policy as acme's.
fn serve(project: &Path, backend: &Backend, settings: Value) -> Proxy {
    let own = std::fs::read_to_string(project.join("namegate.toml")).unwrap_or_default();
    let limits = own.find("[limits.policy]").map_or("", |at| &own[at..]);
    let rules = patched(
        &two_tenants(backend),
        json!({
            "pools": { "other": { "backends": [backend.address] } },
            "tenants": { "acme": { "pools": ["other"] } },
        }),
    );
    let proxy = Proxy::start_with(&format!("workers = 1\n{limits}"), &rules);
    let policy =
        json!({ "name": "own", "module": project.join("policy.wasm"), "settings": settings });
    let acme = json!({ "tenants": { "acme": { "policies": [policy] } } });
    proxy.apply(&patched(&rules, acme), "applied");
    proxy
}

/// Asks until a query is not held back by the tenant's budget, which a slow machine can use up.
fn ask(proxy: &Proxy, query: impl Into<Query> + Clone) -> Reply {
    let mut reply = None;
    eventually("the policy is called", || {
        let before = proxy.metric("policy_failures_total", "budget");
        reply = Some(proxy.ask(ACME, query.clone()));
        proxy.metric("policy_failures_total", "budget") == before
    });
    reply.unwrap()
}

fn check_starter(language: &str, source: &str) {
    let project = starter(language);
    let shown = format!("\n{}```", read(project.join(source)));
    assert_has(&read(repository("docs/policy-languages.md")), &[&shown]);
    assert_has(&kit(&project, "test").ok(), &["2 passed, 0 failed"]);
    for (settings, why) in [("blokked=[]", "blokked"), ("blocked=['a..b']", "a..b")] {
        let ran = kit(&project, &format!("run a.test --settings {settings}"));
        assert_has(&ran.exits(2).stderr, &["refuses its settings", why]);
    }

    let backend = Backend::start("main");
    let proxy = serve(&project, &backend, json!({ "blocked": ["Ads.Example."] }));
    assert_eq!(ask(&proxy, "x.ads.example").rcode(), NXDOMAIN);
    assert_eq!(ask(&proxy, "bads.example").tenant(), ACME);
    assert_eq!(proxy.ask(GLOBEX, "x.ads.example").tenant(), GLOBEX);
    eventually("it logs", || {
        proxy.log().contains("blocked x.ads.example for acme")
    });
}

#[test]
fn the_javascript_starter_serves_at_the_default_limits() {
    assert!(!starter("js").join("namegate.toml").exists());
    check_starter("js", "policy.js");
}

#[test]
fn the_python_starter_serves() {
    check_starter("python", "policy.py");
}

#[test]
fn the_go_starter_serves() {
    check_starter("go", "policy.go");
}

/// A new project with a response hook, whose source is from tests/probes, after it passed the
/// cases there and `more_cases`.
fn check_probe(language: &str, source: &str, more_cases: &str) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    let project = directory.path();
    kit(project, &format!("new . --lang {language}")).ok();
    let probes = repository("tests/probes");
    std::fs::copy(probes.join(source), project.join(source)).unwrap();
    std::fs::write(
        project.join("cases.toml"),
        read(probes.join("cases.toml")) + more_cases,
    )
    .unwrap();
    for (name, text) in [
        ("list.txt", "ads.example\n10.0.0.0/8\n2001:db8::/32\n"),
        ("values.txt", "ads.example ads\n10.0.0.0/8 eu\n"),
        ("zone.rpz", "$TTL 30\nentries.test A 192.0.2.7\n"),
    ] {
        std::fs::write(project.join(name), text).unwrap();
    }
    let world = project.join("wit/world.wit");
    if world.exists() {
        std::fs::write(&world, read(&world).replacen("// include", "include", 1)).unwrap();
    }
    assert!(kit(project, "build --json").exits(0).json()["stubbed"][0].is_string());
    kit(project, "test").ok();
    assert_has(
        &kit(project, "run panic.test").exits(1).stdout,
        &["failure", "asked to"],
    );
    directory
}

const NOTHING_OUTSIDE: &str = "
[[case]]
query = 'outside.test'
expect = 'pass'
log = 'outside 0 true'
";

#[test]
fn javascript_has_the_contract_a_clock_and_random_numbers() {
    let project = check_probe("js", "policy.js", "");
    let records = (0..100).map(|host| format!("--reply=ttl.test\t60\tA\t10.0.0.{host}"));
    let command = format!("run ttl.test A {}", records.collect::<Vec<_>>().join(" "));
    assert_has(
        &kit(project.path(), &command).ok(),
        &["ttl.test 30 A 10.0.0.99"],
    );
}

#[test]
fn python_has_the_contract_a_clock_random_numbers_and_print() {
    let garbage = "[[case]]\nquery = 'garbage.test'\nexpect = 'pass'\n";
    check_probe("python", "policy.py", &[NOTHING_OUTSIDE, garbage].concat());
}

#[test]
fn go_has_the_whole_contract_and_collects_its_garbage() {
    let cases = NOTHING_OUTSIDE.to_owned() + &read(repository("tests/probes/go-cases.toml"));
    let project = check_probe("go", "policy.go", &cases);
    let backend = Backend::start("main");
    let proxy = serve(project.path(), &backend, json!({}));
    let query = Query::from("edns.test").opt(Some((1400, 0x8000)));
    let reply = ask(&proxy, query.option(65001, &[1, 2]));
    assert_eq!(reply.text(), "{1400 true [{65001 [1 2]}]}");

    let reply = ask(&proxy, Query::from("options.test").option(65002, b"x"));
    let seen = backend.last("options.test");
    assert_eq!(seen.option(65001).unwrap(), [0xff]);
    assert!(seen.option(65002).is_none());
    assert_eq!(reply.option(65003).unwrap(), [0xfe]);
    assert_eq!(reply.why(), (NOERROR, Some(17)));
    assert_has(
        &kit(project.path(), "run options.test --json").ok(),
        &["no reply option 65004", "skip the cache", "it has options"],
    );

    // Twice its memory in all.
    for _ in 0..1600 {
        proxy.ask(ACME, "garbage.test");
    }
    assert_eq!(ask(&proxy, "a.test").tenant(), ACME);
    for kind in ["fuel", "trap", "start"] {
        assert_eq!(
            proxy.metric("policy_failures_total", kind),
            0,
            "{}",
            proxy.log()
        );
    }
}

#[test]
fn a_project_that_does_not_build_is_told_why_in_its_own_language() {
    for (language, source, tool, advice) in [
        ("js", "policy.js", "jco", "install Node.js"),
        ("python", "policy.py", "", "install Python"),
        ("go", "policy.go", "go", "install Go"),
    ] {
        let directory = tempfile::tempdir().unwrap();
        let project = directory.path();
        assert_has(
            &kit(project, "build").exits(2).stderr,
            &["--lang rust|js|python|go"],
        );
        assert_has(
            &kit(project, &format!("new . --lang {language}")).ok(),
            &[source],
        );
        let mut without_tools = Command::new(binary());
        without_tools.args(["policy", "build"]).env("PATH", project);
        let ran = run(without_tools.current_dir(project));
        assert_has(&ran.exits(1).stderr, &["is not installed", advice]);
        // Python's tool takes ten seconds to reach the source.
        if !tool.is_empty() {
            std::fs::write(project.join(source), "not ( a program").unwrap();
            let errors = format!("{tool}'s errors are above");
            assert_has(&kit(project, "build").exits(1).stderr, &[source, &errors]);
        }
        assert!(!project.join("policy.wasm").exists());
    }
}

/// JavaScript and Python have generated bindings, but those of Go are written by hand.
#[test]
fn the_go_sdk_imports_every_function_of_the_host() {
    let contract = read(repository("wit/policy.wit"));
    let host = contract
        .split("\ninterface ")
        .find(|it| it.starts_with("host "))
        .unwrap();
    let sdk = read(repository("proxy/assets/new-policy/go/namegate/host.go"));
    let functions = host
        .lines()
        .filter_map(|line| Some(line.split_once(": func(")?.0.trim()));
    let lacking = functions.filter(|name| !sdk.contains(&format!("host@1.1.0 {name}\n")));
    // Go's own library does these, through WASI.
    assert_eq!(
        Vec::from_iter(lacking),
        ["now-ms", "random", "report-panic"]
    );
}

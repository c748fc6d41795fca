//! The manual and the files in config/ say what the product does.

use std::path::{Path, PathBuf};
use std::process::Command;

use namegate_tests::*;

use crate::admin::violations;

fn pages() -> Vec<PathBuf> {
    let docs = std::fs::read_dir(repository("docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    docs.filter(|path| path.extension().is_some_and(|it| it == "md"))
        .chain([repository("README.md")])
        .collect()
}

/// Each fenced block, after the words that open it.
fn blocks(page: &Path) -> Vec<(String, String)> {
    blocks_in(&read(page))
}

pub fn blocks_in(text: &str) -> Vec<(String, String)> {
    let fenced = text
        .split("\n```")
        .skip(1)
        .step_by(2)
        .map(|block| block.split_once('\n').unwrap());
    fenced
        .map(|(words, body)| (words.into(), format!("{body}\n")))
        .collect()
}

/// A page as a script: its commands, its files, and a check that the output holds each line that the page shows.
pub fn script(page: &str) -> String {
    let step = |(words, body): (String, String)| match words.split_once(' ') {
        None if words == "sh" => format!("{{\n{body}}} >\"$OUTPUT\"\n"),
        None if words == "text" => {
            let lines = body
                .lines()
                .map(|line| line.split("...").next().unwrap().trim())
                .filter(|line| !line.is_empty());
            lines
                .map(|line| {
                    format!(
                        "grep -qF -- '{line}' \"$OUTPUT\" || {{ cat \"$OUTPUT\"; echo 'lacks: {line}'; exit 1; }}\n"
                    )
                })
                .collect()
        }
        Some((_, file)) if file.contains('.') => format!("cat >{file} <<'FILE'\n{body}FILE\n"),
        _ => String::new(),
    };
    let steps: String = blocks(&repository(page)).into_iter().map(step).collect();
    format!("OUTPUT=$PWD/output\ntrap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n{steps}")
}

/// Runs a guide in a network of its own, beside a copy of config/. Gives its last command's output.
fn follow(page: &str) -> String {
    let directory = tempfile::tempdir().unwrap();
    let setup = format!("cp -r {} .", repository("config").display());
    Namespace::new(directory.path(), &setup).run(&script(page));
    read(directory.path().join("output"))
}

#[test]
fn getting_started_works_as_written() {
    assert_has(&follow("docs/getting-started.md"), &["SERVFAIL"]);
}

#[test]
fn the_guide_to_overlapping_networks_works_as_written() {
    let directory = tempfile::tempdir().unwrap();
    // `ip netns` needs a /run that it can write to. The guide's `unshare` line mounts one too.
    let setup = format!(
        "cp -r {} .; mount -t tmpfs none /run",
        repository("config").display()
    );
    Namespace::new(directory.path(), &setup).run(&script("docs/networks.md"));
    assert_has(&read(directory.path().join("output")), &["timed out"]);
}

#[test]
fn the_sidecar_guide_works_as_written() {
    assert_has(&follow("docs/sidecar.md"), &["REFUSED"]);
}

#[test]
fn the_rollout_guide_works_as_written() {
    assert_has(&follow("docs/rollout.md"), &["10.2.0.5"]);
}

#[test]
fn the_move_from_dnsdist_works_as_written() {
    assert_has(&follow("docs/from-dnsdist.md"), &["any: truncate"]);
}

#[test]
fn the_move_from_coredns_works_as_written() {
    assert_has(&follow("docs/from-coredns.md"), &["192.0.2.80"]);
}

#[test]
fn the_fleet_walk_through_works_as_written() {
    let directory = tempfile::tempdir().unwrap();
    let setup = format!(
        "cp -r {} .; mkdir bin; ln -s {} bin",
        repository("config").display(),
        nats_server().display()
    );
    let network = Namespace::new(directory.path(), &setup);
    network.run(&format!("PATH=$PWD/bin:$PATH\n{}", script("docs/fleet.md")));
    assert_has(&read(directory.path().join("output")), &["REFUSED"]);
}

#[test]
fn the_policy_tutorial_works_as_written() {
    let directory = tempfile::tempdir().unwrap();
    let mut bash = Command::new("bash");
    bash.args(["-ec", &script("docs/policy-tutorial.md")])
        .current_dir(&directory)
        .env("PATH", path_with_binary());
    run(bash.env("CARGO_TARGET_DIR", repository("policies/target"))).ok();
    assert_has(&read(directory.path().join("output")), &["tunnels: refuse"]);
}

/// Loads settings or rules with the binary, and holds them against the published schema.
#[track_caller]
fn load(kind: &str, text: &str) {
    let proxy = Proxy::prepare("", &json!({ "tenants": {} }));
    for list in ["ads.txt", "allow.txt"] {
        proxy.write(list, "ads.example\n");
    }
    proxy.write("ca.pem", read(proxy.path("cert.pem")));
    proxy.write("publisher.key.pub", UNUSED_PUBLIC_KEY);
    proxy.write("rules.toml", "tenants = {}\n[end]");
    proxy.write("example.toml", text);
    let ran = proxy.cli(if kind == "rules" {
        "check example.toml"
    } else {
        "check --config example.toml"
    });
    assert_eq!((ran.code, &*ran.stderr), (0, ""), "{text}");
    let value = namegate_core::document::Document::parse("", text)
        .unwrap()
        .root
        .to_json();
    assert_eq!(
        violations(&format!("{kind}-schema"), "", &value),
        None,
        "{text}"
    );
}

#[test]
fn every_example_in_the_manual_loads() {
    let examples: Vec<_> = pages()
        .iter()
        .flat_map(|page| blocks(page))
        .filter(|(words, _)| words.starts_with("toml"))
        .collect();
    assert!(examples.len() >= 10);
    for (words, body) in examples {
        match &*words {
            "toml settings" => load("settings", &body),
            "toml rules" if body.contains("[end]") => load("rules", &body),
            // A part of a rule set gets the pools that it may name, and a tenant.
            "toml rules" => {
                let headers = ["public", "private", "canary"].map(|pool| format!("[pools.{pool}]"));
                let pools = headers
                    .iter()
                    .filter(|it| !body.contains(*it))
                    .map(|it| format!("{it}\nbackends = ['192.0.2.1']\n"));
                load(
                    "rules",
                    &format!(
                        "{body}{}[tenants.other]\naddresses = []\n[end]\n",
                        pools.collect::<String>()
                    ),
                );
            }
            _ => assert!(
                words.contains('.'),
                "mark this block as settings, rules or a file:\n{body}"
            ),
        }
    }
}

#[test]
fn the_files_in_config_load_and_the_schemas_are_current() {
    for file in [
        "config/backends/rules.toml",
        "config/network/rules.toml",
        "proxy/assets/starter/rules.toml",
    ] {
        load("rules", &read(repository(file)));
    }
    for file in [
        "config/deb/namegate.toml",
        "proxy/assets/starter/namegate.toml",
    ] {
        load("settings", &read(repository(file)));
    }
    for manifest in ["daemonset", "sidecar-pod"]
        .map(|name| read(repository(&format!("config/kubernetes/{name}.yaml"))))
    {
        for (kind, key) in [
            ("settings", "namegate.toml: |\n"),
            ("rules", "rules.toml: |\n"),
        ] {
            let lines = manifest
                .split_once(key)
                .unwrap()
                .1
                .lines()
                .take_while(|line| line.is_empty() || line.starts_with("    "));
            load(kind, &lines.collect::<Vec<_>>().join("\n"));
        }
    }
    for name in ["rules-schema", "settings-schema", "openapi"] {
        let file = format!("config/schemas/{name}.json");
        assert!(
            namegate(&repository(""), &["generate", name]).ok() == read(repository(&file)),
            "run: namegate generate {name} >{file}"
        );
    }
    assert!(
        violations(
            "rules-schema",
            "",
            &json!({ "tenants": { "acme": { "adresses": [] } } })
        )
        .is_some()
    );
}

/// What follows the `#` in a link to each heading of a page.
fn anchors(page: &Path) -> Vec<String> {
    let text = read(page);
    let prose = text.split("\n```").step_by(2).flat_map(str::lines);
    let headings = prose.filter(|line| line.starts_with('#'));
    let anchor = |heading: &str| {
        let mut words = heading.trim_start_matches(['#', ' ']).to_lowercase();
        words.retain(|it| it.is_alphanumeric() || " -_".contains(it));
        words.replace(' ', "-")
    };
    headings.map(anchor).collect()
}

#[test]
fn every_link_leads_somewhere() {
    for page in pages() {
        let text = read(&page);
        let links = text.split("](").skip(1);
        for link in links.map(|rest| rest.split(')').next().unwrap()) {
            if link.starts_with("https:") {
                continue;
            }
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = match file {
                "" => page.clone(),
                _ => page.with_file_name(file),
            };
            assert!(
                target.exists()
                    && (anchor.is_empty() || anchors(&target).iter().any(|it| it == anchor)),
                "{}: {link}",
                page.display()
            );
        }
    }
}

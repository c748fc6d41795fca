//! `namegate policy new`.

use std::path::Path;

use namegate_sandbox::CONTRACT;
use serde_json::json;

use super::toolchains::Language;
use crate::cli::output::{Exit, Output};
use crate::cli::{Outcome, files};

macro_rules! asset {
    ($($path:literal),+) => {
        include_str!(concat!("../../../assets/", $($path),+))
    };
}

/// Files that keep their names, from a folder of the assets.
macro_rules! copied {
    ($folder:literal: $($name:literal),+) => {
        vec![$(($name, asset!($folder, $name))),+]
    };
}

pub fn create(directory: &Path, language: Language, output: Output) -> Outcome {
    let folder = std::path::absolute(directory)?
        .file_name()
        .map(|name| name.to_string_lossy().to_lowercase())
        .unwrap_or_default();
    let name = folder.replace(|character: char| !character.is_ascii_alphanumeric(), "-");
    let manifest =
        asset!("new-policy/manifest.toml").replace("POLICY_NAME", &format!("policy-{name}"));
    let wit = [
        ("wit/world.wit", asset!("new-policy/world.wit")),
        ("wit/deps/namegate/policy.wit", CONTRACT),
    ];
    // The policy's own source comes first.
    let mut all = match language {
        Language::Rust => vec![
            ("src/lib.rs", asset!("new-policy/lib.rs")),
            ("Cargo.toml", &*manifest),
            (".gitignore", "/target\n/policy.wasm\n"),
            ("sdk/Cargo.toml", asset!("sdk.toml")),
            ("sdk/src/lib.rs", asset!("sdk/lib.rs")),
            ("sdk/src/dns.rs", asset!("sdk/dns.rs")),
            ("sdk/src/glue.rs", asset!("sdk/glue.rs")),
            ("sdk/src/host.rs", asset!("sdk/host.rs")),
            ("sdk/src/name.rs", asset!("sdk/name.rs")),
            ("sdk/src/reader.rs", asset!("sdk/reader.rs")),
            ("sdk/src/settings.rs", asset!("sdk/settings.rs")),
            ("sdk/wit/policy.wit", CONTRACT),
        ],
        Language::Js => {
            let mut all = copied!("new-policy/js/": "policy.js", "package.json", "tsconfig.json");
            all.push((".gitignore", "/generated\n/node_modules\n/policy.wasm\n"));
            all.extend(wit);
            all
        }
        Language::Python => {
            let mut all = copied!("new-policy/python/":
                "policy.py", "pyproject.toml", "requirements.txt", "namegate.toml");
            all.push((
                ".gitignore",
                "/.venv\n/generated\n/policy.wasm\n__pycache__\n",
            ));
            all.extend(wit);
            all
        }
        Language::Go => {
            let mut all = copied!("new-policy/go/":
                "policy.go", "go.mod", "namegate.toml",
                "namegate/abi.go", "namegate/hooks.go", "namegate/host.go", "namegate/types.go");
            all.push((".gitignore", "/policy.wasm\n"));
            all.push(("namegate/policy.wit", CONTRACT));
            all
        }
    };
    all.push(("cases.toml", asset!("new-policy/cases.toml")));
    let written = files::write_new(directory, &all)?;
    output.show(&json!({ "written": written }), || {
        let (directory, source) = (directory.display(), all[0].0);
        vec![
            format!(
                "The policy is {directory}/{source}, and its cases are \
                 {directory}/cases.toml. Next:\n"
            ),
            format!("  cd {directory}\n  namegate policy build\n  namegate policy test"),
        ]
    });
    Ok(Exit::Done)
}

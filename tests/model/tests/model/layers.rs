//! Imports go one way: in the order of the tables in `docs/architecture.md`.

use std::path::Path;

use namegate_model::{read, repository};
use proc_macro2::{Delimiter, TokenStream, TokenTree};
use walkdir::WalkDir;

#[test]
fn a_module_of_the_core_imports_only_those_before_it() {
    check_order("proxy/core/src");
}

#[test]
fn a_module_of_the_binary_imports_only_those_before_it() {
    check_order("proxy/src");
}

#[test]
fn only_the_sandbox_depends_on_wasmtime() {
    let lock: toml::Table = read(repository("Cargo.lock")).parse().unwrap();
    let mut dependents = Vec::new();
    for package in lock["package"].as_array().unwrap() {
        let is_ours = package.get("source").is_none();
        let dependencies = package.get("dependencies").map(toml::Value::to_string);
        if is_ours && dependencies.is_some_and(|names| names.contains("\"wasmtime")) {
            dependents.push(package["name"].as_str().unwrap());
        }
    }
    assert_eq!(dependents, ["namegate-sandbox"]);
}

fn check_order(folder: &str) {
    let order = documented_order(folder);
    let root = repository(folder);
    let mut faults = Vec::new();
    let mut found = Vec::new();
    for entry in WalkDir::new(&root) {
        let file = entry.unwrap().into_path();
        let path = module_path(file.strip_prefix(&root).unwrap());
        if !file.is_file() || ["lib", "main"].contains(&&*path[0]) {
            continue;
        }
        let Some(position) = order.iter().position(|it| *it == path[0]) else {
            panic!("add `{}` to the table in docs/architecture.md", path[0]);
        };
        let mut imports = Vec::new();
        find_imports(read(&file).parse().unwrap(), path.len(), &mut imports);
        for later in &order[position + 1..] {
            if imports.contains(later) {
                faults.push(format!("{} imports `{later}`", file.display()));
            }
        }
        found.push(path[0].clone());
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    for module in &order {
        assert!(found.contains(module), "{folder} has no `{module}`");
    }
}

/// The modules in the first column of the table whose heading is `folder`.
fn documented_order(folder: &str) -> Vec<String> {
    let page = read(repository("docs/architecture.md"));
    let heading = format!("| `{folder}` |");
    let table = page.lines().skip_while(|it| !it.starts_with(&heading));
    let mut modules = Vec::new();
    for row in table.skip(2).take_while(|it| it.starts_with('|')) {
        let cell = row.split('|').nth(1).unwrap();
        modules.extend(cell.split('`').skip(1).step_by(2).map(String::from));
    }
    modules
}

fn module_path(file: &Path) -> Vec<String> {
    let file = file.with_extension("");
    let names = file.to_str().unwrap().split('/');
    names.filter(|it| *it != "mod").map(String::from).collect()
}

/// Finds each name that a path takes from the crate's root. `depth` is how many times `super`
/// leads there.
fn find_imports(tokens: TokenStream, depth: usize, imports: &mut Vec<String>) {
    let mut words: Vec<String> = Vec::new();
    for token in tokens {
        let is_at_root = match words.strip_suffix(&[":".to_string(), ":".to_string()]) {
            Some(before) => {
                let names = before.iter().rev().filter(|it| *it != ":");
                let supers = names.take_while(|it| *it == "super").count();
                supers == depth || before.last().is_some_and(|it| it == "crate")
            }
            None => false,
        };
        match &token {
            TokenTree::Ident(name) if is_at_root => imports.push(name.to_string()),
            TokenTree::Group(list) if is_at_root => {
                let list = list.stream().into_iter().collect::<Vec<_>>();
                let paths = list.split(|it| it.to_string() == ",");
                imports.extend(paths.filter_map(|path| Some(path.first()?.to_string())));
            }
            TokenTree::Group(group) => {
                let is_module = group.delimiter() == Delimiter::Brace
                    && words.iter().nth_back(1).is_some_and(|it| it == "mod");
                find_imports(group.stream(), depth + usize::from(is_module), imports);
            }
            _ => {}
        }
        words.push(match token {
            TokenTree::Group(_) => String::new(),
            other => other.to_string(),
        });
    }
}

//! Notices a `policy.wasm` that is older than the sources beside it.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

const SOURCE_EXTENSIONS: [&str; 9] = ["rs", "js", "mjs", "ts", "py", "go", "c", "h", "wit"];
const MANIFESTS: [&str; 3] = ["Cargo.toml", "go.mod", "package.json"];
/// What toolchains write, and tests, which no module is built from.
const OTHER_FOLDERS: [&str; 6] = [
    "target",
    "generated",
    "node_modules",
    "venv",
    "tests",
    "__pycache__",
];
const MAX_DEPTH: usize = 4;

/// A source file that has changed since `module` was built.
pub fn newer_source(module: &Path) -> Option<PathBuf> {
    let built = module.metadata().ok()?.modified().ok()?;
    let project = std::path::absolute(module).ok()?.parent()?.to_owned();
    let found = search(&project, built, MAX_DEPTH)?;
    Some(found.strip_prefix(&project).ok()?.into())
}

fn search(folder: &Path, built: SystemTime, depth: usize) -> Option<PathBuf> {
    for entry in folder.read_dir().ok()?.flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let Ok(metadata) = entry.metadata() else {
            continue;
        };
        if name.starts_with('.') || OTHER_FOLDERS.contains(&&*name) {
            continue;
        }
        if metadata.is_dir() {
            if depth > 0
                && let Some(found) = search(&entry.path(), built, depth - 1)
            {
                return Some(found);
            }
        } else if is_source(&name) && metadata.modified().is_ok_and(|changed| changed > built) {
            return Some(entry.path());
        }
    }
    None
}

fn is_source(name: &str) -> bool {
    let extension = name.rsplit_once('.').map_or("", |(_, extension)| extension);
    SOURCE_EXTENSIONS.contains(&extension) || MANIFESTS.contains(&name)
}

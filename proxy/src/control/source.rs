//! A rule set in a file, and the files that it names.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hashbrown::HashMap;
use namegate_core::diagnostic::{Diagnostic, ParseError};
use namegate_core::digest::Digest;
use namegate_core::document;
use namegate_core::rules::{FileError, Files, MAX_RULES_BYTES, ParsedRules};
use namegate_core::state::Fingerprint;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::fs::read_limited;

/// For one module, list or certificate file.
pub const MAX_FILE_BYTES: usize = 128 << 20;

/// A rule set as it was written, with what its paths came to on the sender's side.
#[derive(Clone, Debug, Deserialize, JsonSchema, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Bundle {
    /// What to call it in errors.
    pub name: String,
    /// TOML or JSON.
    pub text: String,
    #[serde(default)]
    pub files: BTreeMap<String, Found>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Found {
    Digest(Digest),
    /// Why the sender could not read it.
    Error(String),
}

pub type Contents = HashMap<Digest, Arc<[u8]>>;

impl Found {
    fn to_result(&self) -> Result<Digest, ParseError> {
        match self {
            Self::Digest(digest) => Ok(*digest),
            Self::Error(why) => Err(ParseError::new(
                format!("cannot be read: {why}"),
                "check the path; a relative one starts at the rule file",
            )),
        }
    }
}

impl Files for &Bundle {
    fn digest(&mut self, path: &str) -> Result<Digest, FileError> {
        self.files.get(path).map_or_else(
            || namegate_core::rules::NoFiles.digest(path),
            |found| found.to_result().map_err(FileError::Lasting),
        )
    }
}

impl Bundle {
    pub fn draft(&self) -> Result<ParsedRules, Vec<Diagnostic>> {
        ParsedRules::read(
            &self.name,
            self.text.trim_start_matches('\u{feff}'),
            &mut &*self,
        )
    }

    pub fn fingerprint(&self) -> Fingerprint {
        let files = Digest::of(&serde_json::to_vec(&self.files).expect("plain JSON"));
        Fingerprint {
            text: Digest::of(self.text.as_bytes()),
            files,
        }
    }

    /// The paths that the sender could not read.
    pub fn missing(&self) -> impl Iterator<Item = &String> {
        self.files
            .iter()
            .filter(|(_, found)| matches!(found, Found::Error(_)))
            .map(|(path, _)| path)
    }
}

/// A rule file that has been read, with all that it names.
pub struct Source {
    pub bundle: Bundle,
    pub contents: Contents,
    pub draft: Result<ParsedRules, Vec<Diagnostic>>,
}

struct Reading<'a> {
    base: &'a Path,
    files: BTreeMap<String, Found>,
    contents: Contents,
}

impl Files for Reading<'_> {
    fn digest(&mut self, path: &str) -> Result<Digest, FileError> {
        let found = self.files.entry(path.into()).or_insert_with(|| {
            match read_limited(&self.base.join(path), MAX_FILE_BYTES) {
                Ok(bytes) => {
                    let digest = Digest::of(&bytes);
                    self.contents.insert(digest, bytes.into());
                    Found::Digest(digest)
                }
                Err(error) => Found::Error(error.to_string()),
            }
        });
        found.to_result().map_err(FileError::Transient)
    }
}

pub fn base_of(path: &Path) -> &Path {
    path.parent().unwrap_or(Path::new(""))
}

/// The text of a file that a user wrote.
pub fn read_text(path: &Path) -> Result<String, Vec<Diagnostic>> {
    let name = path.display().to_string();
    let unreadable = |error| {
        vec![Diagnostic::new(
            &name,
            0,
            format!("it cannot be read: {error}"),
            "check the path",
        )]
    };
    let bytes = read_limited(path, MAX_RULES_BYTES).map_err(unreadable)?;
    document::decode(&name, &bytes)
        .map(String::from)
        .map_err(|problem| vec![problem])
}

impl Source {
    pub fn read(path: &Path) -> Result<Self, Vec<Diagnostic>> {
        Ok(Self::from_text(path, read_text(path)?))
    }

    pub fn from_text(path: &Path, text: String) -> Self {
        let name = path.display().to_string();
        let mut reading = Reading {
            base: base_of(path),
            files: BTreeMap::new(),
            contents: Contents::new(),
        };
        let draft = ParsedRules::read(&name, &text, &mut reading);
        Self {
            bundle: Bundle {
                name,
                text,
                files: reading.files,
            },
            contents: reading.contents,
            draft,
        }
    }
}

/// Notices changes by looking at paths, so it follows a ConfigMap's symlink swap as well as an edit.
#[derive(Default)]
pub struct Watcher(Vec<(PathBuf, Option<[i64; 5]>)>);

fn stamp(path: &Path) -> Option<[i64; 5]> {
    let file = std::fs::metadata(path).ok()?;
    Some([
        file.dev() as i64,
        file.ino() as i64,
        file.size() as i64,
        file.ctime(),
        file.ctime_nsec(),
    ])
}

impl Watcher {
    /// Watches the paths as they are now. Call it before reading them, so that no change slips between.
    pub fn restamp(&mut self, rules: &Path) {
        self.watch([rules.into()]);
        self.0
            .iter_mut()
            .for_each(|(path, seen)| *seen = stamp(path));
    }

    /// Adds the files that the rules name. One that is new here counts as changed, and so is looked at once more.
    pub fn follow(&mut self, rules: &Path, bundle: &Bundle) {
        let named: Vec<PathBuf> = bundle
            .files
            .keys()
            .map(|name| base_of(rules).join(name))
            .collect();
        self.0
            .retain(|(path, _)| path == rules || named.contains(path));
        self.watch(named);
    }

    fn watch(&mut self, paths: impl IntoIterator<Item = PathBuf>) {
        for path in paths {
            if !self.0.iter().any(|(known, _)| *known == path) {
                self.0.push((path, None));
            }
        }
    }

    pub fn has_changed(&self) -> bool {
        self.0.iter().any(|(path, seen)| stamp(path) != *seen)
    }
}

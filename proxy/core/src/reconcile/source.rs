//! A rule set as it was written, and the files that it names.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hashbrown::HashMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::environment::FileSystem;
use crate::diagnostic::{Diagnostic, ParseError};
use crate::digest::Digest;
use crate::document;
use crate::rules::{FileError, Files, MAX_RULES_BYTES, NoFiles, ParsedRules};
use crate::state::Fingerprint;

/// For one module, list or certificate file.
pub const MAX_FILE_BYTES: usize = 128 << 20;

/// The bytes of modules, lists and certificates.
pub type Contents = HashMap<Digest, Arc<[u8]>>;

/// A rule set's text, with what each path in it came to where it was read.
#[derive(Clone, Debug)]
pub struct WrittenRules {
    /// What to call it in errors.
    pub name: String,
    /// TOML or JSON.
    pub text: String,
    pub files: BTreeMap<String, Found>,
}

// Its JSON is hashed into the state directory, and is part of the admin API.
#[derive(Clone, Debug, Deserialize, JsonSchema, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Found {
    Digest(Digest),
    /// Why the sender could not read it.
    Error(String),
}

/// A rule file that has been read, with all that it names.
pub struct Source {
    pub written: WrittenRules,
    pub contents: Contents,
    /// An error if the text is unreadable.
    pub parsed: Result<ParsedRules, Vec<Diagnostic>>,
}

/// The text of a file that a user wrote.
pub fn read_text(file_system: &dyn FileSystem, path: &Path) -> Result<String, Vec<Diagnostic>> {
    let name = path.display().to_string();
    let bytes = file_system.read(path, MAX_RULES_BYTES).map_err(|error| {
        let cause = format!("it cannot be read: {error}");
        vec![Diagnostic::new(&name, 0, cause, "check the path")]
    })?;
    match document::decode(&name, &bytes) {
        Ok(text) => Ok(text.into()),
        Err(error) => Err(vec![error]),
    }
}

impl Source {
    pub fn read(file_system: &dyn FileSystem, path: &Path) -> Result<Self, Vec<Diagnostic>> {
        let text = read_text(file_system, path)?;
        Ok(Self::from_text(file_system, path, text))
    }

    /// Reads the files that `text` names, as if it were at `path`.
    pub fn from_text(file_system: &dyn FileSystem, path: &Path, text: String) -> Self {
        let name = path.display().to_string();
        let mut reader = NamedFileReader {
            file_system,
            rule_file: path,
            files: BTreeMap::new(),
            contents: Contents::new(),
        };
        let parsed = ParsedRules::read(&name, &text, &mut reader);
        let files = reader.files;
        Self {
            written: WrittenRules { name, text, files },
            contents: reader.contents,
            parsed,
        }
    }
}

impl WrittenRules {
    /// Opens no file: a path means what it came to for the sender.
    pub(super) fn parse(&self) -> Result<ParsedRules, Vec<Diagnostic>> {
        let text = self.text.trim_start_matches('\u{feff}');
        ParsedRules::read(&self.name, text, &mut &*self)
    }

    pub(super) fn fingerprint(&self) -> Fingerprint {
        let files = serde_json::to_vec(&self.files).expect("plain JSON");
        Fingerprint {
            text: Digest::of(self.text.as_bytes()),
            files: Digest::of(&files),
        }
    }

    /// The paths that could not be read.
    pub(super) fn missing(&self) -> impl Iterator<Item = &str> {
        self.files
            .iter()
            .filter(|(_, found)| matches!(found, Found::Error(_)))
            .map(|(path, _)| path.as_str())
    }
}

impl Files for &WrittenRules {
    fn digest(&mut self, path: &str) -> Result<Digest, FileError> {
        match self.files.get(path) {
            // The sender will not read it again, so another try cannot help.
            Some(found) => found.to_result().map_err(FileError::Lasting),
            None => NoFiles.digest(path),
        }
    }
}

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

/// Where a path in `rule_file` leads.
pub(super) fn named_path(rule_file: &Path, named: &str) -> PathBuf {
    rule_file.parent().unwrap_or(Path::new("")).join(named)
}

/// Reads each file once, however often the rules name it.
struct NamedFileReader<'a> {
    file_system: &'a dyn FileSystem,
    rule_file: &'a Path,
    files: BTreeMap<String, Found>,
    contents: Contents,
}

impl NamedFileReader<'_> {
    fn read(&mut self, named: &str) -> Found {
        let path = named_path(self.rule_file, named);
        match self.file_system.read(&path, MAX_FILE_BYTES) {
            Ok(bytes) => {
                let digest = Digest::of(&bytes);
                self.contents.insert(digest, bytes.into());
                Found::Digest(digest)
            }
            Err(error) => Found::Error(error.to_string()),
        }
    }
}

impl Files for NamedFileReader<'_> {
    fn digest(&mut self, path: &str) -> Result<Digest, FileError> {
        if !self.files.contains_key(path) {
            let found = self.read(path);
            self.files.insert(path.into(), found);
        }
        self.files[path].to_result().map_err(FileError::Transient)
    }
}

//! How the reader finds the files that a rule set names.

use super::{RulesContext, RulesReader};
use crate::diagnostic::{Diagnostic, ParseError};
use crate::digest::Digest;
use crate::document::{FromNode, Node};

/// Finds the modules, lists and certificates that a rule set names by path.
pub trait Files {
    fn digest(&mut self, path: &str) -> Result<Digest, FileError>;
}

#[derive(Clone, Debug)]
pub enum FileError {
    /// The file cannot be read now, but may be found at another try.
    Transient(ParseError),
    Lasting(ParseError),
}

/// For rule sets that may name files only by digest.
pub struct NoFiles;

impl Files for NoFiles {
    fn digest(&mut self, _: &str) -> Result<Digest, FileError> {
        let fix = "upload the file with PUT /v1/modules/SHA256 and write \"sha256:HEX\", \
                   or use `namegate apply`";
        let cause = "is a path, and the proxy opens no path that is sent to it";
        Err(FileError::Lasting(ParseError::new(cause, fix)))
    }
}

/// A file, named by path or by digest.
impl FromNode<RulesContext<'_>> for Digest {
    fn from_node<'d>(reader: &mut RulesReader<'d, '_>, node: &'d Node<'d>) -> Option<Self> {
        let text = reader.text(node)?;
        if text.starts_with("sha256:") {
            return reader.parsed(node);
        }
        match reader.context.files.digest(text) {
            Ok(digest) => Some(digest),
            Err(FileError::Lasting(error)) => reader.check(node, text, Err(error)),
            Err(FileError::Transient(error)) => {
                let file = reader.document.file;
                let cause = format!("{text:?} {}", error.cause);
                let diagnostic = Diagnostic::new(file, reader.line(node), cause, error.fix);
                reader.report(diagnostic.transient());
                None
            }
        }
    }
}

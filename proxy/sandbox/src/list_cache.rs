//! Parses each list once, however many policies name it, and whether or not it has a mistake.

use std::sync::Arc;

use hashbrown::{HashMap, HashSet};
use namegate_core::diagnostic::ParseError;
use namegate_core::digest::Digest;
use namegate_core::list::{List, Options};
use namegate_core::rules::ListSource;
use namegate_core::state::FileSource;

use crate::module_cache::{LoadError, fetch};

#[derive(Default)]
pub(crate) struct ListCache {
    parsed: HashMap<(Digest, Options), Result<Arc<List>, ParseError>>,
}

impl ListCache {
    /// An error's cause reads on from the list's name.
    pub fn load(
        &mut self,
        source: &ListSource,
        files: FileSource<'_>,
    ) -> Result<Arc<List>, LoadError> {
        let key = (source.file(), source.options());
        if !self.parsed.contains_key(&key) {
            let parsed = match List::parse(&fetch(&source.file(), files)?, source.options()) {
                Ok(list) => Ok(Arc::new(list)),
                Err((line, ParseError { cause, fix })) => {
                    let cause = format!("has a mistake on line {line}: {cause}");
                    Err(ParseError { cause, fix })
                }
            };
            self.parsed.insert(key, parsed);
        }
        let list = self.parsed[&key].clone().map_err(LoadError::Invalid)?;
        let least = source.min_entries();
        if list.len() < least {
            return Err(LoadError::Invalid(ParseError::new(
                format!(
                    "has too few entries: {}, and min_entries is {least}",
                    list.len()
                ),
                "download it again, or lower min_entries",
            )));
        }
        Ok(list)
    }

    pub fn keep_only<'a>(&mut self, sources: impl Iterator<Item = &'a ListSource>) {
        let used: HashSet<_> = sources.map(|it| (it.file(), it.options())).collect();
        self.parsed.retain(|key, _| used.contains(key));
    }
}

//! Regular expressions, which the host runs for policies.
//!
//! Each is a complete automaton, so a match takes one step for each byte, whatever the pattern and
//! the text. They are compiled when the rules are applied, and never on a worker.

use std::sync::{Arc, OnceLock};

use regex_automata::Input;
use regex_automata::dfa::{Automaton, StartKind, dense};
use regex_automata::nfa::thompson::{self, WhichCaptures};
use regex_automata::util::syntax;

const MAX_AUTOMATON_BYTES: usize = 128 << 10;
pub(crate) const MAX_PATTERN_BYTES: usize = 1024;

/// One configured policy's, for all its instances. The first `configure` that succeeds sets them.
pub(crate) type Patterns = Arc<OnceLock<Vec<Pattern>>>;

type Dfa = dense::DFA<Vec<u32>>;

/// One that did not compile is kept too: a policy may go on without it, and will name it again on
/// each worker.
pub(crate) struct Pattern {
    pub text: String,
    automaton: Result<Box<Dfa>, PatternError>,
}

pub(crate) enum PatternError {
    Syntax(String),
    TooComplex,
}

impl Pattern {
    pub fn compile(text: &str) -> Self {
        Self {
            text: text.into(),
            automaton: Self::build(text).map(Box::new),
        }
    }

    fn build(text: &str) -> Result<Dfa, PatternError> {
        let dialect = syntax::Config::new()
            .case_insensitive(true)
            .unicode(false)
            .utf8(false)
            .nest_limit(32);
        let parsed = syntax::parse_with(text, &dialect).map_err(|error| {
            // The lines before the last repeat the pattern.
            let message = error.to_string();
            let why = message.lines().last().unwrap_or_default();
            PatternError::Syntax(why.trim_start_matches("error: ").into())
        })?;
        let nfa_config = thompson::Config::new()
            .utf8(false)
            .which_captures(WhichCaptures::None)
            .nfa_size_limit(Some(MAX_AUTOMATON_BYTES));
        let nfa = thompson::Compiler::new()
            .configure(nfa_config)
            .build_from_hir(&parsed)
            .map_err(|_| PatternError::TooComplex)?;
        let dfa_config = dense::Config::new()
            .start_kind(StartKind::Unanchored)
            .dfa_size_limit(Some(MAX_AUTOMATON_BYTES))
            .determinize_size_limit(Some(2 * MAX_AUTOMATON_BYTES));
        dense::Builder::new()
            .configure(dfa_config)
            .build_from_nfa(&nfa)
            .map_err(|_| PatternError::TooComplex)
    }

    pub fn error(&self) -> Option<&PatternError> {
        self.automaton.as_ref().err()
    }

    pub fn bytes_built(&self) -> usize {
        match &self.automaton {
            Ok(automaton) => automaton.memory_usage(),
            Err(PatternError::Syntax(_)) => 0,
            Err(PatternError::TooComplex) => MAX_AUTOMATON_BYTES,
        }
    }

    /// `None` if it did not compile.
    pub fn is_match(&self, text: &str) -> Option<bool> {
        let automaton = self.automaton.as_ref().ok()?;
        let input = Input::new(text).earliest(true);
        Some(matches!(automaton.try_search_fwd(&input), Ok(Some(_))))
    }
}

impl PatternError {
    /// As "CAUSE; FIX".
    pub fn describe(&self, pattern: &str) -> String {
        match self {
            Self::Syntax(why) => format!(
                "{pattern:?} is not a regular expression: {why}; write it like '^ads[0-9]+\\.'"
            ),
            Self::TooComplex => format!(
                "{pattern:?} is too complex; anchor it with ^, shorten its counted repeats, or \
                 split it"
            ),
        }
    }
}

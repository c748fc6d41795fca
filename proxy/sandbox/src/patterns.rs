//! Regular expressions, which the host runs for policies.
//!
//! Each is a complete automaton, so a match takes one step for each byte, whatever the pattern and
//! the text. They are compiled when the rules are applied, and never on a worker.

use std::sync::{Arc, OnceLock};

use regex_automata::Input;
use regex_automata::dfa::{Automaton, StartKind, dense};
use regex_automata::nfa::thompson::{self, WhichCaptures};
use regex_automata::util::syntax;

pub(crate) const MAX_AUTOMATON_BYTES: usize = 128 << 10;
const MAX_PATTERN_BYTES: usize = 1024;

/// One configured policy's, for all its instances. The first `configure` that succeeds sets them.
pub(crate) type Patterns = Arc<OnceLock<Vec<Pattern>>>;

pub(crate) struct Pattern {
    pub text: String,
    automaton: dense::DFA<Vec<u32>>,
}

pub(crate) enum PatternError {
    Syntax(String),
    TooComplex,
}

impl Pattern {
    pub fn compile(text: &str) -> Result<Self, PatternError> {
        if text.len() > MAX_PATTERN_BYTES {
            return Err(PatternError::TooComplex);
        }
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
        let automaton = dense::Builder::new()
            .configure(dfa_config)
            .build_from_nfa(&nfa)
            .map_err(|_| PatternError::TooComplex)?;
        Ok(Self {
            text: text.into(),
            automaton,
        })
    }

    pub fn bytes(&self) -> usize {
        self.automaton.memory_usage()
    }

    pub fn is_match(&self, text: &str) -> bool {
        let input = Input::new(text).earliest(true);
        matches!(self.automaton.try_search_fwd(&input), Ok(Some(_)))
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

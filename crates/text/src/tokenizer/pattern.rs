//! What a step looks for in a text: a string, a class of characters, or a regular expression.

use fancy_regex::Expr;
use regex_automata::{Anchored, Input, meta, util::syntax};
use std::ops::Range;
use tensorite_base::{Error, Result};

/// How most expressions end: white space, less its last character if a word follows. Look-ahead needs a backtracking
/// engine, which gives up on long runs, so this is cut off and done by hand in linear time.
const SPACES: &str = r"|\s+(?!\S)|\s+";

pub(super) struct Pattern {
    source: String,
    engine: Engine,
}

enum Engine {
    Literal,
    Class(fn(char) -> bool),
    /// A second alternative, if there is one, stands for [`SPACES`].
    Linear(meta::Regex),
    Backtracking(fancy_regex::Regex),
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.source == other.source && std::mem::discriminant(&self.engine) == std::mem::discriminant(&other.engine)
    }
}

impl Pattern {
    pub(super) fn literal(text: impl Into<String>) -> Self {
        Self { source: text.into(), engine: Engine::Literal }
    }

    /// Each character of the class is a match.
    pub(super) fn class(name: &str, holds: fn(char) -> bool) -> Self {
        Self { source: name.into(), engine: Engine::Class(holds) }
    }

    /// `^` and `$` match at every line, as in Oniguruma, which `tokenizer.json` is written for.
    pub(super) fn regex(source: &str) -> Result<Self> {
        let parts = source.strip_suffix(SPACES).map_or(vec![source], |words| vec![words, r"\s+"]);
        // The linear engine accepts `a++`, but means something else by it.
        let agrees = Expr::parse_tree(parts[0]).is_ok_and(|tree| !is_possessive(&tree.expr));
        let linear = meta::Builder::new().syntax(syntax::Config::new().multi_line(true)).build_many(&parts);
        let engine = match linear {
            Ok(regex) if agrees => Engine::Linear(regex),
            _ => {
                let built = fancy_regex::RegexBuilder::new(source).multi_line(true).oniguruma_mode(true).build();
                Engine::Backtracking(built.map_err(|error| {
                    Error::unsupported(format!("the pattern {source:.200?} cannot be compiled: {error}"))
                })?)
            }
        };
        Ok(Self { source: source.into(), engine })
    }

    pub(super) fn source(&self) -> &str {
        &self.source
    }

    /// Whether this is that expression, but for how its characters and classes are spelt.
    pub(super) fn means(&self, source: &str) -> bool {
        let meaning = |source: &str| {
            let words = source.strip_suffix(SPACES);
            regex_syntax::parse(words.unwrap_or(source)).ok().map(|tree| (tree, words.is_some()))
        };
        self.source == source
            || matches!(self.engine, Engine::Linear(_))
                && meaning(&self.source).is_some_and(|own| Some(own) == meaning(source))
    }

    pub(super) fn backtracks(&self) -> bool {
        matches!(self.engine, Engine::Backtracking(_))
    }

    /// Whether every match is one character, so that a text may be searched in parts.
    pub(super) fn is_one_character(&self) -> bool {
        matches!(self.engine, Engine::Literal) && self.source.chars().count() == 1
    }

    /// Hands over the matches and the gaps between them, in order, and says which are matches.
    pub(super) fn cut(&self, text: &str, mut each: impl FnMut(Range<usize>, bool) -> Result<()>) -> Result<()> {
        let (mut from, mut last_end) = (0, None);
        while let Some(found) = self.find(text, from)? {
            from = if found.is_empty() { text.ceil_char_boundary(found.end + 1) } else { found.end };
            let is_last = found.start == text.len();
            // An empty match does not count right after another.
            if last_end != Some(found.end) {
                let done = last_end.replace(found.end).unwrap_or(0);
                if done < found.start {
                    each(done..found.start, false)?;
                }
                each(found, true)?;
            }
            if is_last {
                break;
            }
        }
        let done = last_end.unwrap_or(0);
        if done < text.len() { each(done..text.len(), false) } else { Ok(()) }
    }

    fn find(&self, text: &str, from: usize) -> Result<Option<Range<usize>>> {
        let at = |start: usize, len: usize| from + start..from + start + len;
        Ok(match &self.engine {
            Engine::Literal => text[from..].find(&self.source).map(|start| at(start, self.source.len())),
            Engine::Class(holds) => text[from..].match_indices(holds).next().map(|(start, c)| at(start, c.len())),
            Engine::Linear(regex) => {
                // Most matches follow each other, and an anchored search need not run backwards to find the start.
                let input = Input::new(text).range(from..);
                regex.search(&input.clone().anchored(Anchored::Yes)).or_else(|| regex.search(&input)).map(|found| {
                    let last = text.floor_char_boundary(found.end().saturating_sub(1));
                    let leaves_last = found.pattern().as_usize() == 1 && found.end() < text.len();
                    found.start()..if leaves_last && last > found.start() { last } else { found.end() }
                })
            }
            Engine::Backtracking(regex) => {
                let found = regex.find_from_pos(text, from).map_err(|_| {
                    let source = &self.source;
                    Error::unsupported(format!("the pattern {source:.200?} needs over a million steps for one match"))
                })?;
                found.map(|found| found.range())
            }
        })
    }
}

fn is_possessive(expr: &Expr) -> bool {
    match expr {
        Expr::AtomicGroup(_) => true,
        Expr::Concat(parts) | Expr::Alt(parts) => parts.iter().any(is_possessive),
        Expr::Group(child) | Expr::Repeat { child, .. } => is_possessive(child),
        _ => false,
    }
}

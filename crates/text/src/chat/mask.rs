//! Keeps messages from forming control tokens.
//!
//! A template may trim, cut, edit and join messages, and the interpreter says which bytes of the prompt stem from them.
//! A control token that touches a run of such bytes either starts in the run, or covers the run's start. So there the
//! characters that start control tokens are replaced by stand-ins, and a barrier is put in front. Both are undone only
//! after the prompt's control tokens have been found.

use std::collections::{BTreeSet, HashSet};
use tensorite_base::{Error, Result};
use tensorite_jinja::Rendered;

/// Stand-ins come from Unicode's last two planes, which are for private use.
const FIRST_STAND_IN: char = '\u{F0000}';

pub(super) struct Mask {
    barrier: char,
    /// Both are sorted, and each opener's stand-in has its index.
    openers: Vec<char>,
    stand_ins: Vec<char>,
}

impl Mask {
    pub(super) fn new(openers: &BTreeSet<char>, prompt: &str) -> Result<Self> {
        let taken: HashSet<_> = prompt.chars().filter(|&c| c >= FIRST_STAND_IN).collect();
        let mut free = (FIRST_STAND_IN..=char::MAX).filter(|c| !taken.contains(c) && !openers.contains(c));
        let stand_ins = Vec::from_iter(free.by_ref().take(openers.len()));
        let full = || Error::unsupported("the conversation uses every private-use character; some must be free");
        Ok(Self { barrier: free.next().ok_or_else(full)?, openers: openers.iter().copied().collect(), stand_ins })
    }

    pub(super) fn hide(&self, prompt: &Rendered, roles: &HashSet<&str>) -> String {
        let (mut hidden, mut rest) = (String::with_capacity(prompt.text.len()), &prompt.text[..]);
        for run in prompt.from_input.chunk_by(bool::eq) {
            let text;
            (text, rest) = rest.split_at(run.len());
            if !run[0] {
                hidden += text;
                continue;
            }
            // A token may swallow the white space after it, and templates build tokens such as `<|user|>` from roles.
            let start = text.find(|c: char| !c.is_whitespace()).filter(|_| !roles.contains(text));
            for (at, c) in text.char_indices() {
                hidden.extend((Some(at) == start).then_some(self.barrier));
                hidden.push(swap(c, &self.openers, &self.stand_ins));
            }
        }
        hidden
    }

    pub(super) fn restore(&self, text: &str) -> String {
        text.chars().filter(|&c| c != self.barrier).map(|c| swap(c, &self.stand_ins, &self.openers)).collect()
    }
}

fn swap(c: char, from: &[char], to: &[char]) -> char {
    from.binary_search(&c).map_or(c, |at| to[at])
}

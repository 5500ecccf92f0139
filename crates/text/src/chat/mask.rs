//! Keeps messages from forming control tokens.
//!
//! A template may trim, cut, edit and join messages, so neither their places in the prompt nor the control tokens that
//! they will spell can be known beforehand. But every control token has a first character, usually `<`. While the
//! template runs, each such character in a message is replaced by a stand-in, and it is put back only after the
//! prompt's control tokens have been found.

use super::Message;
use crate::Tokenizer;
use std::collections::{BTreeSet, HashMap, HashSet};
use tensorite_base::{Error, Result};

/// Stand-ins come from Unicode's last two planes, which are for private use.
const FIRST_STAND_IN: char = '\u{F0000}';

/// The longest tag that templates are expected to look for.
const LONGEST_TAG: usize = 32;

pub(super) struct Mask<'a> {
    stand_ins: HashMap<char, char>,
    originals: HashMap<char, char>,
    /// Tags such as `</think>` that the template may look for in a message, and that are no control token.
    visible: HashSet<&'a str>,
}

impl<'a> Mask<'a> {
    pub(super) fn new(tokenizer: &Tokenizer, template: &'a str, messages: &[Message]) -> Result<Self> {
        let texts = messages.iter().flat_map(|turn| [turn.role.as_str(), &turn.content]).chain([template]);
        let taken: HashSet<_> = texts.flat_map(str::chars).filter(|&c| c >= FIRST_STAND_IN).collect();
        let openers: BTreeSet<_> = tokenizer.control_tokens().filter_map(|token| token.chars().next()).collect();
        let free = (FIRST_STAND_IN..=char::MAX).filter(|c| !taken.contains(c));
        let stand_ins: HashMap<_, _> = openers.iter().copied().zip(free).collect();
        if stand_ins.len() < openers.len() {
            return Err(Error::unsupported("the conversation uses every private-use character; some must be free"));
        }
        let tags = template.match_indices('<').filter_map(|(at, _)| tag(&template[at..]));
        Ok(Self {
            originals: stand_ins.iter().map(|(&original, &stand_in)| (stand_in, original)).collect(),
            stand_ins,
            visible: tags.filter(|tag| !tokenizer.has_control_token(tag)).collect(),
        })
    }

    pub(super) fn hide(&self, text: &str) -> String {
        let is_visible = |at| tag(&text[at..]).is_some_and(|tag| self.visible.contains(tag));
        text.char_indices().map(|(at, c)| *self.stand_ins.get(&c).filter(|_| !is_visible(at)).unwrap_or(&c)).collect()
    }

    pub(super) fn restore(&self, text: &str) -> String {
        text.chars().map(|c| *self.originals.get(&c).unwrap_or(&c)).collect()
    }
}

/// The `<name>` or `</name>` that a text starts with.
fn tag(text: &str) -> Option<&str> {
    let name = text.strip_prefix('<')?.bytes().take(LONGEST_TAG);
    let len = name.take_while(|byte| byte.is_ascii_alphanumeric() || b"/_:".contains(byte)).count();
    text.get(..len + 2).filter(|tag| tag.ends_with('>'))
}

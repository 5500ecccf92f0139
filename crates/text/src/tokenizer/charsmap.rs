//! SentencePiece's table of respellings, such as NFKC's. It is the length of a trie in bytes, that trie as a double array
//! of 32-bit nodes, and the new spellings, each ended by a zero.

use std::{collections::BTreeSet, ops::Bound};
use tensorite_base::{Error, Result};
use unicode_segmentation::UnicodeSegmentation;

/// The most bytes on either side of a rule. NFKC's longest has 33.
const LONGEST: usize = 128;
/// The Tokenizers library looks up a grapheme as a whole only if it has fewer bytes.
const GRAPHEME: usize = 6;

#[derive(PartialEq)]
pub(super) struct Charsmap {
    nodes: Vec<u32>,
    spellings: String,
    /// If the table is read as SentencePiece reads it: the model's own symbols, which stay as they are.
    symbols: Option<BTreeSet<String>>,
}

impl Charsmap {
    pub(super) fn from_base64(base64: &str, symbols: Option<BTreeSet<String>>) -> Result<Self> {
        use base64::{Engine, prelude::BASE64_STANDARD};
        Self::new(&BASE64_STANDARD.decode(base64).map_err(|_| damaged())?, symbols)
    }

    pub(super) fn new(bytes: &[u8], symbols: Option<BTreeSet<String>>) -> Result<Self> {
        let parts = bytes
            .split_first_chunk()
            .and_then(|(size, rest)| rest.split_at_checked(u32::from_le_bytes(*size) as usize));
        let (trie, spellings) = parts.ok_or_else(damaged)?;
        let nodes = trie.as_chunks().0.iter().map(|&node| u32::from_le_bytes(node)).collect();
        Ok(Self { nodes, spellings: String::from_utf8(spellings.into()).map_err(|_| damaged())?, symbols })
    }

    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let words = [size_of_val(&self.nodes[..]) as u32].into_iter().chain(self.nodes.iter().copied());
        words.flat_map(u32::to_le_bytes).chain(self.spellings.bytes()).collect()
    }

    pub(super) fn apply(&self, text: &str) -> Result<String> {
        self.symbols
            .as_ref()
            .map_or_else(|| self.by_graphemes(text), |kept| self.by_longest(text, kept))
            .ok_or_else(damaged)
    }

    /// SentencePiece's way: the longest rule at each place.
    fn by_longest(&self, mut text: &str, symbols: &BTreeSet<String>) -> Option<String> {
        let mut respelt = String::with_capacity(text.len());
        while !text.is_empty() {
            let same = |length| (length, &text[..length]);
            let (length, spelling) = match (longest_prefix(symbols, text), self.rules(text)?) {
                (Some(length), _) => same(length),
                (None, rules) => rules.map_or_else(|| same(text.ceil_char_boundary(1)), |[_, longest]| longest),
            };
            respelt += spelling;
            text = text.get(length..)?;
        }
        Some(respelt)
    }

    /// The Tokenizers library's way: the shortest rule that fits the start of a grapheme replaces all of it.
    fn by_graphemes(&self, text: &str) -> Option<String> {
        let mut respelt = String::with_capacity(text.len());
        for grapheme in text.graphemes(true) {
            match self.rules(grapheme)?.filter(|_| grapheme.len() < GRAPHEME) {
                Some([(_, spelling), _]) => respelt += spelling,
                None => {
                    for letter in grapheme.split_inclusive(|_| true) {
                        respelt += self.rules(letter)?.map_or(letter, |[(_, spelling), _]| spelling);
                    }
                }
            }
        }
        Some(respelt)
    }

    /// The shortest and the longest rule that fit the start of a text, if any does. Fails if the table is damaged.
    fn rules(&self, text: &str) -> Option<Option<[Rule<'_>; 2]>> {
        const IS_LEAF: u32 = 1 << 31;
        const HAS_LEAF: u32 = 1 << 8;
        const IS_FAR: u32 = 1 << 9;
        // A node's child for a byte is at this place XOR that byte, and its leaf is at this place itself.
        let children = |at: usize, node: u32| at ^ ((node >> 10) << if node & IS_FAR == 0 { 0 } else { 8 }) as usize;
        let (mut base, mut found) = (children(0, *self.nodes.first()?), None::<[Rule; 2]>);
        for (length, byte) in (1..=LONGEST).zip(text.bytes().take_while(|&byte| byte != 0)) {
            let at = base ^ usize::from(byte);
            let node = *self.nodes.get(at)?;
            if node & (IS_LEAF | 0xFF) != u32::from(byte) {
                break;
            }
            base = children(at, node);
            if node & HAS_LEAF != 0 {
                let rest = self.spellings.get((self.nodes.get(base)? & !IS_LEAF) as usize..)?;
                let rule = (length, &rest[..rest.bytes().take(LONGEST + 1).position(|byte| byte == 0)?]);
                found = Some([found.map_or(rule, |[shortest, _]| shortest), rule]);
            }
        }
        Some(found)
    }
}

/// How many bytes are replaced, and by what.
type Rule<'a> = (usize, &'a str);

/// The length of the longest of these words that starts the text.
fn longest_prefix(words: &BTreeSet<String>, text: &str) -> Option<usize> {
    let starts = text.char_indices().map(|(at, c)| &text[..at + c.len_utf8()]);
    let next = |start| words.range::<str, _>((Bound::Included(start), Bound::Unbounded)).next();
    let open = starts.take_while(|&start| next(start).is_some_and(|word| word.starts_with(start)));
    open.filter(|&start| words.contains(start)).last().map(str::len)
}

fn damaged() -> Error {
    Error::malformed("the normalizer's precompiled_charsmap is damaged")
}

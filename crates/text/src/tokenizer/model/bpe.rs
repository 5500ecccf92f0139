//! Byte-pair encoding: a word is spelt in letters, and neighbours merge, the best pair first and then the leftmost.
//!
//! A long word is merged in overlapping windows, so that memory does not grow with it. That is exact: tokens are a
//! word's encoding if each two neighbours are the encoding of their own letters, since the first merge across any
//! boundary would happen among those two alone as well. So each window starts with the last token that the one before
//! it is trusted for, and must make that token again. If it does not, the word is done anew with wider windows.

use super::{Fallback, Ids, owned};
use crate::tokenizer::vocabulary::check_lengths;
use foldhash::HashMap;
use std::{cmp::Reverse, collections::BinaryHeap};
use tensorite_base::Result;

/// How many letters at the end of a window are left for the next one.
const MARGIN: usize = 256;
/// How many margins long a window is.
const WINDOW: usize = 16;

#[derive(Default, PartialEq)]
pub(in crate::tokenizer) struct BpeOptions {
    /// Whether a word that is a token is taken as it is, whatever the merges would make of it.
    pub(in crate::tokenizer) whole_words: bool,
    /// What stands before each letter but a word's first, and after its last.
    pub(in crate::tokenizer) affixes: [String; 2],
    pub(in crate::tokenizer) byte_fallback: bool,
    /// What stands for a letter with no token. Without it, such a letter is dropped.
    pub(in crate::tokenizer) unknown: Option<u32>,
    /// Whether one unknown token stands for a run of such letters.
    pub(in crate::tokenizer) fuses_unknown: bool,
}

#[derive(PartialEq)]
pub(in crate::tokenizer) struct Bpe {
    letters: HashMap<char, u32>,
    /// Every token, if whole words or letters with affixes are looked up.
    tokens: HashMap<String, u32>,
    merges: HashMap<(u32, u32), Merge>,
    fallback: Fallback,
    options: BpeOptions,
}

#[derive(Clone, Copy, PartialEq)]
struct Merge {
    rank: u32,
    id: u32,
}

/// A token of a window, at the place of its first letter.
#[derive(Clone, Copy)]
struct Node {
    id: u32,
    previous: usize,
    next: usize,
    /// With the next token.
    merge: Option<Merge>,
}

/// Memory that the words of a text share.
#[derive(Default)]
pub(in crate::tokenizer) struct Scratch {
    letters: Vec<u32>,
    nodes: Vec<Node>,
    /// A rank in the high half, and a place in the low one.
    queue: BinaryHeap<Reverse<u64>>,
}

impl Bpe {
    /// `merges` has two halves and a rank. One that leads outside `ids`, as to a control token, never applies.
    pub(in crate::tokenizer) fn new<'a>(
        ids: &Ids,
        merges: impl ExactSizeIterator<Item = (&'a str, &'a str, u32)>,
        options: BpeOptions,
    ) -> Self {
        let (mut table, mut joined) = (HashMap::default(), String::new());
        table.reserve(merges.len());
        for (left, right, rank) in merges {
            joined.clear();
            joined.extend([left, right.strip_prefix(&options.affixes[0]).unwrap_or(right)]);
            if let (Some(&left), Some(&right), Some(&id)) = (ids.get(left), ids.get(right), ids.get(joined.as_str())) {
                table.insert((left, right), Merge { rank, id });
            }
        }
        let needs_all = options.whole_words || options.affixes.iter().any(|affix| !affix.is_empty());
        Self {
            letters: ids.iter().filter_map(|(token, &id)| Some((token.parse().ok()?, id))).collect(),
            tokens: if needs_all { owned(ids) } else { HashMap::default() },
            merges: table,
            fallback: Fallback::new(ids, options.byte_fallback),
            options,
        }
    }

    pub(super) fn encode(&self, word: &str, scratch: &mut Scratch, ids: &mut Vec<u32>) {
        match self.options.whole_words.then(|| self.tokens.get(word)).flatten() {
            Some(&id) => ids.push(id),
            None => self.encode_from(MARGIN, word, scratch, ids),
        }
    }

    fn encode_from(&self, mut margin: usize, word: &str, scratch: &mut Scratch, ids: &mut Vec<u32>) {
        let before = ids.len();
        loop {
            let (mut seam, mut holds) = (None, true);
            scratch.letters.clear();
            self.spell(word, |letter| {
                if holds {
                    scratch.letters.push(letter);
                    holds = scratch.letters.len() < WINDOW * margin || self.settle(margin, &mut seam, scratch, ids);
                }
            });
            if holds && self.settle(0, &mut seam, scratch, ids) {
                return;
            }
            ids.truncate(before);
            margin *= 4;
        }
    }

    /// Merges a window, and moves its tokens to `ids`, but for the last before the margin and those after it. `seam` is
    /// that token's id and length. Says whether the window starts with the seam of the one before, and got further.
    fn settle(
        &self,
        margin: usize,
        seam: &mut Option<(u32, usize)>,
        scratch: &mut Scratch,
        ids: &mut Vec<u32>,
    ) -> bool {
        self.merge(scratch);
        let (nodes, mut at) = (&scratch.nodes, 0);
        if seam.is_some_and(|seam| seam != (nodes[0].id, nodes[0].next)) {
            return false;
        }
        let is_settled = |node: &Node| nodes.get(node.next).is_some_and(|next| next.next + margin <= nodes.len());
        while let Some(node) = nodes.get(at).filter(|node| margin == 0 || is_settled(node)) {
            ids.push(node.id);
            at = node.next;
        }
        *seam = nodes.get(at).map(|node| (node.id, node.next - at));
        scratch.letters.drain(..at);
        margin == 0 || at > 0
    }

    fn merge(&self, Scratch { letters, nodes, queue }: &mut Scratch) {
        let offer = |nodes: &mut [Node], queue: &mut BinaryHeap<_>, at: usize| {
            let Some(&Node { id, next, .. }) = nodes.get(at) else { return };
            nodes[at].merge = nodes.get(next).and_then(|next| self.merges.get(&(id, next.id))).copied();
            if let Some(merge) = nodes[at].merge {
                queue.push(Reverse(u64::from(merge.rank) << 32 | at as u64));
            }
        };
        nodes.clear();
        let node = |(at, &id): (usize, _)| Node { id, previous: at.wrapping_sub(1), next: at + 1, merge: None };
        nodes.extend(letters.iter().enumerate().map(node));
        (0..nodes.len()).for_each(|at| offer(nodes, queue, at));
        while let Some(Reverse(entry)) = queue.pop() {
            let at = entry as u32 as usize;
            let Some(merge) = nodes[at].merge.filter(|merge| u64::from(merge.rank) == entry >> 32) else { continue };
            let Node { previous, next: gone, .. } = nodes[at];
            let next = nodes[gone].next;
            (nodes[at].id, nodes[at].next, nodes[gone].merge) = (merge.id, next, None);
            if let Some(next) = nodes.get_mut(next) {
                next.previous = at;
            }
            offer(nodes, queue, previous);
            offer(nodes, queue, at);
        }
    }

    /// Hands over the tokens of a word before any merge.
    fn spell(&self, word: &str, mut each: impl FnMut(u32)) {
        let BpeOptions { affixes: [prefix, suffix], unknown, fuses_unknown, .. } = &self.options;
        // The Tokenizers library gives an unknown token only before the next known letter, even after later bytes.
        let mut owed = None;
        for (at, letter) in word.char_indices() {
            let (end, affixed) = (at + letter.len_utf8(), &mut String::new());
            let (prefix, suffix) = (if at > 0 { prefix } else { "" }, if end == word.len() { suffix } else { "" });
            let (text, id) = if prefix.is_empty() && suffix.is_empty() {
                (&word[at..end], self.letters.get(&letter))
            } else {
                affixed.extend([prefix, &word[at..end], suffix]);
                (affixed.as_str(), self.tokens.get(affixed.as_str()))
            };
            if let Some(&id) = id {
                if let Some(unknown) = owed.take() {
                    each(unknown);
                }
                each(id);
            } else if let Some(bytes) = self.fallback.spell(text) {
                bytes.for_each(&mut each);
            } else {
                owed.filter(|_| !fuses_unknown).into_iter().for_each(&mut each);
                owed = *unknown;
            }
        }
        owed.into_iter().for_each(each);
    }
}

/// SentencePiece's merges, each as two halves and a rank, best first. Any two pieces that spell a third may merge, and
/// the third's score ranks them.
pub fn merges_by_score<'a>(pieces: &[(&'a str, f32)]) -> Result<Vec<(&'a str, &'a str, u32)>> {
    check_lengths(pieces.iter().map(|piece| piece.0))?;
    let known: foldhash::HashSet<_> = pieces.iter().map(|piece| piece.0).collect();
    let mut pairs = Vec::new();
    for &(piece, score) in pieces {
        let halves = piece.char_indices().skip(1).map(|(at, _)| piece.split_at(at));
        let halves = halves.filter(|(left, right)| known.contains(left) && known.contains(right));
        pairs.extend(halves.map(|(left, right)| (score + 0.0, left, right)));
    }
    // For readers that go by the order alone: among equals, the leftmost pair's left half has usually grown most.
    pairs.sort_by(|a, b| b.0.total_cmp(&a.0).then(b.1.len().cmp(&a.1.len())));
    let equals = pairs.chunk_by(|a, b| a.0 == b.0).zip(0..);
    Ok(equals.flat_map(|(pairs, rank)| pairs.iter().map(move |&(_, left, right)| (left, right, rank))).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn narrow_windows_give_the_tokens_of_one_wide_window_in_little_memory() {
        let (mut random, mut widened) = (fastrand::Rng::with_seed(3), 0);
        for _ in 0..200 {
            let mut tokens = vec!["a".to_owned(), "b".to_owned()];
            for _ in 0..random.usize(..30) {
                tokens.push([(); 2].map(|()| random.choice(&tokens).unwrap().as_str()).concat());
                tokens.retain(|token| token.len() < 12);
            }
            let pieces: Vec<_> = tokens.iter().map(|token| (token.as_str(), f32::from(random.u8(..8)))).collect();
            let ids = tokens.iter().map(String::as_str).zip(0..).collect();
            let model = Bpe::new(&ids, merges_by_score(&pieces).unwrap().into_iter(), BpeOptions::default());
            let word: String = (0..100).map(|_| random.choice(&tokens).unwrap().as_str()).collect();
            let [narrow, wide] = [1, word.len()].map(|margin| {
                let (mut scratch, mut ids) = (Scratch::default(), vec![7]);
                model.encode_from(margin, &word, &mut scratch, &mut ids);
                (ids, scratch.nodes.capacity())
            });
            assert_eq!(narrow.0, wide.0);
            assert!(narrow.1 <= 2 * 16 * WINDOW);
            widened += usize::from(narrow.1 > WINDOW);
        }
        assert!((1..200).contains(&widened), "{widened}");
    }
}

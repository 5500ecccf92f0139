//! SentencePiece's unigram model: a word is cut into the pieces whose scores have the highest sum.

use super::{Fallback, Ids, no_token, owned};
use foldhash::HashMap;
use tensorite_base::Result;

/// How far below the worst piece a character scores that has none.
const UNKNOWN_PENALTY: f64 = 10.0;

#[derive(PartialEq)]
pub(in crate::tokenizer) struct Unigram {
    pieces: HashMap<String, u32>,
    scores: Vec<f64>,
    /// The bytes of the longest piece or character.
    longest: usize,
    unknown_score: f64,
    unknown: Option<u32>,
    fallback: Fallback,
}

impl Unigram {
    /// `scores` is indexed by id.
    pub(in crate::tokenizer) fn new(ids: &Ids, scores: Vec<f64>, unknown: Option<u32>, byte_fallback: bool) -> Self {
        Self {
            pieces: owned(ids),
            longest: ids.keys().map(|piece| piece.len()).fold(4, usize::max),
            unknown_score: scores.iter().copied().fold(f64::INFINITY, f64::min) - UNKNOWN_PENALTY,
            scores,
            unknown,
            fallback: Fallback::new(ids, byte_fallback),
        }
    }

    pub(super) fn encode(&self, word: &str, ids: &mut Vec<u32>) -> Result<()> {
        let (lengths, first) = (self.last_lengths(word), ids.len());
        // The best path is known from its end, so the tokens come backwards.
        let piece_before = |end: usize| &word[end - usize::from(lengths[end])..end];
        let mut end = word.len();
        while end > 0 {
            if let Some(&id) = self.pieces.get(piece_before(end)) {
                ids.push(id);
                end -= piece_before(end).len();
                continue;
            }
            let unknown_end = end;
            while end > 0 && !self.pieces.contains_key(piece_before(end)) {
                end -= piece_before(end).len();
            }
            let (unknown, at) = (&word[end..unknown_end], ids.len());
            match (self.pieces.get(unknown), self.fallback.spell(unknown)) {
                (Some(&id), _) => ids.push(id),
                (None, Some(bytes)) => ids.extend(bytes),
                (None, None) => ids.push(self.unknown.ok_or_else(|| no_token(unknown))?),
            }
            ids[at..].reverse();
        }
        ids[first..].reverse();
        Ok(())
    }

    /// For each end of a character, the bytes of the last piece on the best path to it.
    fn last_lengths(&self, word: &str) -> Vec<u16> {
        let mut lengths = vec![0; word.len() + 1];
        // Only the scores within a piece's reach are kept.
        let ring = self.longest.min(word.len()) + 1;
        let mut best = vec![0.0; ring];
        for (start, letter) in word.char_indices() {
            for end in start + letter.len_utf8()..word.len().min(start + self.longest) + 1 {
                let score = match word.get(start..end).and_then(|piece| self.pieces.get(piece)) {
                    Some(&id) => self.scores[id as usize],
                    None if end == start + letter.len_utf8() => self.unknown_score,
                    None => continue,
                };
                let sum = best[start % ring] + score;
                if lengths[end] == 0 || sum > best[end % ring] {
                    (lengths[end], best[end % ring]) = ((end - start) as u16, sum);
                }
            }
        }
        lengths
    }
}

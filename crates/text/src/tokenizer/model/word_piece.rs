//! BERT's WordPiece: a word is cut from the left into the longest pieces that there are.

use foldhash::HashMap;

#[derive(PartialEq)]
pub(in crate::tokenizer) struct WordPiece {
    /// The pieces that start a word, and those that continue one.
    pieces: [HashMap<String, u32>; 2],
    /// The bytes of the longest piece.
    longest: usize,
    /// A word of more characters is unknown.
    longest_word: usize,
    unknown: u32,
}

impl WordPiece {
    pub(in crate::tokenizer) const LONGEST_WORD: usize = 100;

    pub(in crate::tokenizer) fn new(pieces: [HashMap<String, u32>; 2], longest_word: usize, unknown: u32) -> Self {
        let longest = pieces.iter().flat_map(HashMap::keys).map(String::len).max().unwrap_or(0);
        Self { pieces, longest, longest_word, unknown }
    }

    pub(super) fn encode(&self, word: &str, ids: &mut Vec<u32>) {
        let before = ids.len();
        if word.chars().nth(self.longest_word).is_some() || self.spell(word, ids).is_none() {
            ids.truncate(before);
            ids.push(self.unknown);
        }
    }

    /// Appends a word's pieces, and gives `None` if they do not reach its end.
    fn spell(&self, word: &str, ids: &mut Vec<u32>) -> Option<()> {
        let mut rest = word;
        while !rest.is_empty() {
            let pieces = &self.pieces[usize::from(rest.len() < word.len())];
            let mut ends = (1..=rest.len().min(self.longest)).rev();
            let (end, &id) = ends.find_map(|end| Some((end, pieces.get(rest.get(..end)?)?)))?;
            ids.push(id);
            rest = &rest[end..];
        }
        Some(())
    }
}

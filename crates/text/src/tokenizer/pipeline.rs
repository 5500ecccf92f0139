//! The way from text to tokens: added tokens, normalizers, normalized added tokens, splits, and a model for each word.
//!
//! The stages are those of Hugging Face's Tokenizers library, and give its ids. That library keeps each byte's origin
//! and all of a text's words at once, which takes a hundred times the text. Here a word is done before the next is cut.

use super::{
    added::{Added, Finder, Part},
    model::{Model, Scratch},
    step::{Budget, Piece, Step, run},
};
use tensorite_base::Result;

/// The tokens that a model expects around a text.
#[derive(Default, PartialEq)]
pub struct Frame {
    /// Those before it.
    pub before: Vec<u32>,
    /// Those after it.
    pub after: Vec<u32>,
}

#[derive(PartialEq)]
pub(super) struct Pipeline {
    /// The control tokens, as they are spelt before any normalizer.
    pub(super) controls: Finder,
    raw: Finder,
    pub(super) normalizers: Vec<Step>,
    pub(super) normalized: Finder,
    pub(super) splits: Vec<Step>,
    model: Model,
}

impl Pipeline {
    pub(super) fn new(mut added: Vec<Added>, normalizers: Vec<Step>, splits: Vec<Step>, model: Model) -> Result<Self> {
        // Then it is all one when the tokens are looked for, and GGUF's keys can describe them.
        if normalizers.is_empty() && added.iter().all(|token| token.normalized) {
            added.iter_mut().for_each(|token| token.normalized = false);
        }
        let controls = Finder::new(added.iter().filter(|token| token.special).cloned())?;
        let (mut normalized, raw): (Vec<_>, _) = added.into_iter().partition(|token| token.normalized);
        let budget = Budget::new(normalized.iter().map(|token| token.content.len()).sum());
        for token in &mut normalized {
            let content = std::mem::take(&mut token.content);
            run(&normalizers, Piece::whole(&content), &budget, &mut |piece| {
                token.content += piece.text;
                Ok(())
            })?;
        }
        Ok(Self { controls, raw: Finder::new(raw)?, normalizers, normalized: Finder::new(normalized)?, splits, model })
    }

    /// Appends a text's tokens.
    pub(super) fn encode(&self, piece: Piece, reads_controls: bool, ids: &mut Vec<u32>) -> Result<()> {
        let (budget, mut scratch) = (Budget::new(piece.text.len()), Scratch::default());
        let mut spell = |part: Part| match part {
            Part::Token(id) => {
                ids.push(id);
                Ok(())
            }
            Part::Text(text) => {
                run(&self.splits, text, &budget, &mut |word| self.model.encode(word.text, &mut scratch, ids))
            }
        };
        self.raw.cut(piece, reads_controls, |part| match part {
            Part::Token(_) => spell(part),
            Part::Text(text) => {
                run(&self.normalizers, text, &budget, &mut |text| self.normalized.cut(text, reads_controls, &mut spell))
            }
        })
    }
}

//! From tokens to text.

use anyhow::{Context, Result};
use std::collections::HashMap;

/// The bytes of each token that is text.
pub(crate) struct Vocabulary(HashMap<usize, Vec<u8>>);

impl Vocabulary {
    /// From `vocab.json`. Tokens from `end_of_text` on are not text.
    pub(crate) fn new(tokens: HashMap<String, usize>, end_of_text: usize) -> Result<Self> {
        // The file spells a visible byte as its Latin-1 letter, and the others in order from U+0100.
        let (visible, others): (Vec<u8>, _) = (0..=255).partition(|byte| matches!(byte, 33..=126 | 161..=172 | 174..));
        let bytes: HashMap<_, _> = visible.iter().map(|&byte| (byte.into(), byte)).chain(('Ā'..).zip(others)).collect();
        let decode = |(spelling, id): (String, usize)| {
            let decoded: Option<_> = spelling.chars().map(|letter| bytes.get(&letter).copied()).collect();
            Ok((id, decoded.with_context(|| format!("the token {spelling:?} in vocab.json is not spelled in bytes"))?))
        };
        tokens.into_iter().filter(|&(_, id)| id < end_of_text).map(decode).collect::<Result<_>>().map(Self)
    }

    pub(crate) fn text(&self, tokens: &[usize]) -> String {
        let bytes: Vec<_> = tokens.iter().filter_map(|token| self.0.get(token)).flatten().copied().collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_letter_may_span_tokens_and_special_ones_are_silent() -> Result<()> {
        let tokens = serde_json::from_str(r#"{"ĠcafÃ": 0, "©": 1, "<|endoftext|>": 2}"#)?;
        assert_eq!(Vocabulary::new(tokens, 2)?.text(&[7, 0, 1, 2]), " café");
        Ok(())
    }
}

//! From tokens back to text, as they arrive.

use super::Tokenizer;

/// Turns tokens into text one at a time, and holds back a character until its last byte has come.
///
/// Control tokens, and ids beyond the vocabulary, have no text. Bytes that are not UTF-8 become U+FFFD.
pub struct Decoder<'a> {
    tokenizer: &'a Tokenizer,
    pending: Vec<u8>,
}

impl<'a> Decoder<'a> {
    pub(super) fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, pending: Vec::new() }
    }

    /// The text that this token completes, which may be none.
    pub fn push(&mut self, token: u32) -> String {
        let Tokenizer { vocabulary, scheme, .. } = self.tokenizer;
        if let Some(text) = vocabulary.tokens.get(token as usize) {
            scheme.spell(text, vocabulary.kinds[token as usize], &mut self.pending);
        }
        let tail = self.pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_continue = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let ready = self.pending.len() - if may_continue { tail.len() } else { 0 };
        String::from_utf8_lossy(self.pending.drain(..ready).as_slice()).into_owned()
    }

    /// What was held back: nothing, or U+FFFD for a character that never ended.
    pub fn finish(self) -> String {
        String::from_utf8_lossy(&self.pending).into_owned()
    }
}

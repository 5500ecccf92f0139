//! A tokenizer as `tokenizer.json` describes it, the file of Hugging Face's Tokenizers library.

mod model;
mod oniguruma;
mod stages;

pub(super) use model::{ModelKind, halves};

use super::{
    Tokenizer,
    added::{Added, number_added},
    pipeline::Pipeline,
    roles::{Roles, is_control},
    vocabulary::{Kind, Vocabulary},
};
use serde::Deserialize;
use serde_json::Value;
use tensorite_base::{Error, Result};
use tensorite_gguf::{Metadata, Strings};

/// How many ids below the highest may have no token. Each takes memory.
const MOST_GAPS: usize = 1 << 20;

#[derive(Deserialize)]
pub(super) struct File<'a> {
    #[serde(default)]
    added_tokens: Vec<Added>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
    #[serde(default)]
    decoder: Value,
    #[serde(borrow)]
    pub(super) model: model::Description<'a>,
}

impl<'a> File<'a> {
    pub(super) fn parse(text: &'a str) -> Result<Self> {
        let problem = |error: &serde_json::Error| if error.is_data() { "" } else { "this is not valid JSON: " };
        serde_json::from_str(text).map_err(|error| Error::malformed(format!("{}{error}", problem(&error))))
    }

    /// `metadata` is that of the model's GGUF file, if there is one. It names the end tokens.
    pub(super) fn tokenizer(&self, metadata: &Metadata) -> Result<Tokenizer> {
        let mut ids = self.model.ids();
        let mut added = number_added(self.added_tokens.clone(), ids.len(), |token| ids.get(token).copied());
        for token in &mut added {
            token.special |= is_control(&token.content, true);
            // Plain text never yields a control token, but it must not lose a letter.
            if token.special && token.content.chars().nth(1).is_some() {
                ids.remove(token.content.as_str());
            }
        }
        let rows = metadata.optional::<&Strings>("tokenizer.ggml.tokens")?.map(Strings::len);
        let mut vocabulary = self.vocabulary(&added, rows)?;
        let (frame, pair_frame) = stages::frames(&self.post_processor)?;
        if let Some(id) = frame.before.iter().chain(&frame.after).find(|&&id| id as usize >= vocabulary.tokens.len()) {
            return Err(Error::malformed(format!("the post_processor adds the token {id}, which does not exist")));
        }
        let (normalizers, splits) = (stages::normalizers(&self.normalizer)?, stages::splits(&self.pre_tokenizer)?);
        let pipeline = Pipeline::new(added, normalizers, splits, self.model.build(&ids)?)?;
        vocabulary.respelt = pipeline.normalized.tokens.iter().map(|token| (token.id, token.content.clone())).collect();
        let roles = Roles::read(metadata, &vocabulary, &frame)?;
        Ok(Tokenizer { vocabulary, roles, pipeline, frame, pair_frame, decodings: stages::decodings(&self.decoder)? })
    }

    fn vocabulary(&self, added: &[Added], rows: Option<usize>) -> Result<Vocabulary> {
        let pieces = &self.model.vocab.pieces;
        let ids = pieces.iter().map(|piece| piece.1).chain(added.iter().map(|token| token.id));
        let (needed, most) = (ids.max().map_or(0, |id| id as usize + 1), pieces.len() + added.len() + MOST_GAPS);
        if needed > rows.unwrap_or(most) {
            let count = rows.unwrap_or(pieces.len() + added.len());
            return Err(Error::malformed(format!("there is a token {}, among only {count}", needed - 1)));
        }
        let size = rows.unwrap_or(needed);
        let (mut tokens, mut kinds) = (vec![String::new(); size], vec![Kind::Unused; size]);
        let pieces = pieces.iter().map(|(token, id)| (*id, &*token.0, Kind::Normal));
        let kind = |token: &Added| if token.special { Kind::Control } else { Kind::UserDefined };
        for (id, token, kind) in pieces.chain(added.iter().map(|token| (token.id, &*token.content, kind(token)))) {
            let at = id as usize;
            if kinds[at] != Kind::Unused && tokens[at] != token {
                return Err(Error::malformed(format!("two tokens have the id {id}")));
            }
            (tokens[at], kinds[at]) = (token.into(), kind);
        }
        Vocabulary::new(tokens, kinds)
    }
}

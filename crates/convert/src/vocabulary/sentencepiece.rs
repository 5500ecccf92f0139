//! SentencePiece's `tokenizer.model`: the fields that we need of its protocol buffer.

use super::{Scheme, Token, Vocabulary, kind};
use prost::Message;
use tensorite_base::{Error, Result};

#[derive(Message)]
struct Model {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
    #[prost(message, optional, tag = "2")]
    trainer: Option<Trainer>,
    #[prost(message, optional, tag = "3")]
    normalizer: Option<Normalizer>,
}

#[derive(Message)]
struct Piece {
    #[prost(string, tag = "1")]
    text: String,
    #[prost(float, tag = "2")]
    score: f32,
    #[prost(int32, optional, tag = "3")]
    kind: Option<i32>,
}

#[derive(Message)]
struct Trainer {
    #[prost(int32, optional, tag = "3")]
    algorithm: Option<i32>,
}

#[derive(Message)]
struct Normalizer {
    #[prost(bool, optional, tag = "3")]
    space_prefix: Option<bool>,
}

const BPE: i32 = 2;

/// `space_prefix` overrules the file's own setting.
pub(super) fn read(bytes: &[u8], space_prefix: Option<bool>) -> Result<Vocabulary> {
    let model =
        Model::decode(bytes).map_err(|error| Error::malformed(format!("not a SentencePiece model: {error}")))?;
    if model.trainer.and_then(|trainer| trainer.algorithm) != Some(BPE) {
        return Err(Error::unsupported("only SentencePiece's BPE models can be converted, and this is not one"));
    }
    let space_prefix = space_prefix.or(model.normalizer.and_then(|normalizer| normalizer.space_prefix));
    let token = |Piece { text, score, kind }| Token { text, score, kind: kind.unwrap_or(kind::NORMAL) };
    Ok(Vocabulary {
        tokens: (0..).zip(model.pieces.into_iter().map(token)).collect(),
        scheme: Scheme::SentencePiece { space_prefix: space_prefix.unwrap_or(true) },
    })
}

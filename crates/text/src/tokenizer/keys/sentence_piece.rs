//! The kinds of vocabulary that stem from SentencePiece. A text is one word of characters, with `▁` for each space, and
//! a character that has no token falls back to its bytes.

use super::{PREPEND_SCHEME, Scheme, column, merges};
use crate::tokenizer::{
    charsmap::Charsmap,
    decoder::Decoding,
    letters::{SPACE, Spelling},
    model::{Bpe, BpeOptions, Model, Unigram, merges_by_score},
    pattern::Pattern,
    roles::{Roles, token_id},
    step::{Step, When},
    vocabulary::{Kind, Vocabulary},
};
use tensorite_base::{Error, Result};
use tensorite_gguf::{Array, FromValue, Metadata};

pub(super) const CHARSMAP: &str = "tokenizer.ggml.precompiled_charsmap";
pub(super) const SQUEEZES: &str = "tokenizer.ggml.remove_extra_whitespaces";
pub(super) const PREFIX: &str = "tokenizer.ggml.add_space_prefix";

/// Llama 2's BPE.
pub(super) fn by_scores(metadata: &Metadata, vocabulary: &mut Vocabulary, _: &Roles) -> Result<Scheme> {
    let scores = scores(metadata, vocabulary)?;
    let pieces = Vec::from_iter(vocabulary.of_kind(Kind::Normal).map(|(id, token)| (token, scores[id as usize])));
    let model = bpe(vocabulary, merges_by_score(&pieces)?);
    Ok(Scheme { adds_start: true, ..scheme(Vec::from_iter(prefix(metadata, true)?), model) })
}

/// Gemma 4's BPE.
pub(super) fn by_merges(metadata: &Metadata, vocabulary: &mut Vocabulary, _: &Roles) -> Result<Scheme> {
    let mut scheme = scheme(Vec::new(), bpe(vocabulary, merges(metadata)?));
    match metadata.optional(PREPEND_SCHEME)? {
        None | Some("never") => {}
        Some("first") => scheme.normalizers.push(Step::Prepend(SPACE.into(), When::First)),
        Some(other) => {
            return Err(Error::unsupported(format!("{PREPEND_SCHEME} is {other:.80?}, not \"never\" or \"first\"")));
        }
    }
    Ok(scheme)
}

/// T5's and XLM-RoBERTa's Unigram.
pub(super) fn unigram(metadata: &Metadata, vocabulary: &mut Vocabulary, _: &Roles) -> Result<Scheme> {
    let mut steps = Vec::from_iter(charsmap(metadata)?.map(|table| Step::Respell(Spelling::Table(table.into()))));
    if metadata.optional(SQUEEZES)? == Some(true) {
        steps.push(Step::Replace(Pattern::regex(r"\A +| +\z")?, String::new()));
        steps.push(Step::Replace(Pattern::regex(" {2,}")?, " ".into()));
    }
    steps.extend(prefix(metadata, false)?);
    // The worst score sets that of an unknown character, and converters give fillers a far worse one.
    let scores = scores(metadata, vocabulary)?.into_iter().zip(&vocabulary.kinds);
    let scores = scores.map(|(score, &kind)| if kind == Kind::Normal { score.into() } else { 0.0 }).collect();
    let unknown = token_id(metadata, "unknown", vocabulary.tokens.len())?.or(unknown(vocabulary));
    Ok(scheme(steps, Model::Unigram(Unigram::new(&vocabulary.mergeable(), scores, unknown, true))))
}

fn scheme(mut normalizers: Vec<Step>, model: Model) -> Scheme {
    normalizers.push(Step::Replace(Pattern::literal(" "), SPACE.into()));
    let decodings = vec![Decoding::Replace(Pattern::literal(SPACE), " ".into()), Decoding::ByteFallback];
    Scheme { normalizers, splits: Vec::new(), model, decodings, adds_start: false }
}

fn bpe(vocabulary: &Vocabulary, merges: Vec<(&str, &str, u32)>) -> Model {
    let options = BpeOptions { byte_fallback: true, unknown: unknown(vocabulary), ..BpeOptions::default() };
    Model::Bpe(Bpe::new(&vocabulary.mergeable(), merges.into_iter(), options))
}

fn unknown(vocabulary: &Vocabulary) -> Option<u32> {
    vocabulary.of_kind(Kind::Unknown).next().map(|(id, _)| id)
}

fn scores(metadata: &Metadata, vocabulary: &Vocabulary) -> Result<Vec<f32>> {
    column(metadata, "tokenizer.ggml.scores", vocabulary.tokens.len(), 0.0)
}

fn prefix(metadata: &Metadata, is_usual: bool) -> Result<Option<Step>> {
    Ok(metadata.optional(PREFIX)?.unwrap_or(is_usual).then(|| Step::Prepend(SPACE.into(), When::Always)))
}

/// The table's bytes may be signed.
fn charsmap(metadata: &Metadata) -> Result<Option<Charsmap>> {
    let Some(array) = metadata.optional::<&Array>(CHARSMAP)?.filter(|array| !array.is_empty()) else { return Ok(None) };
    let byte = |value| u8::from_value(&value).or_else(|| i8::from_value(&value).map(i8::cast_unsigned));
    let bytes = array.iter().map(byte).collect::<Option<Vec<_>>>();
    let bytes = bytes.ok_or_else(|| Error::malformed(format!("{CHARSMAP} should be an array of bytes")))?;
    Charsmap::new(&bytes, Some([].into())).map(Some)
}

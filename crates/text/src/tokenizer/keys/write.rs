//! From a `tokenizer.json` to the keys that come nearest to it. They are all that llama.cpp reads.

use super::sentence_piece::{CHARSMAP, PREFIX, SQUEEZES};
use super::{ORIGINAL, from_keys, from_original};
use crate::tokenizer::{
    Tokenizer,
    json::{File, ModelKind},
    letters::{SPACE, Spelling, spelt_byte},
    pair::PairFrame,
    pipeline::{Frame, Pipeline},
    pre_tokenizers::PreTokenizer,
    step::{Budget, Piece, Step, run},
    vocabulary::{Kind, Vocabulary},
};
use foldhash::{HashMap, HashSet};
use tensorite_base::{Error, Result};
use tensorite_gguf::{Metadata, Strings};

/// The score of a token that only fills a row.
const FILLER_SCORE: f32 = -1000.0;

/// Adds the vocabulary's keys for a model whose embedding has `size` rows. Gives each row's token as the file spells
/// it, and the tokens that go around a text.
pub fn write_keys(json: &str, size: usize, metadata: &mut Metadata) -> Result<(Vec<String>, Frame)> {
    let file = File::parse(json)?;
    let Tokenizer { mut vocabulary, pipeline, frame, pair_frame, .. } = file.tokenizer(&Metadata::new())?;
    if let Some(id) = vocabulary.tokens.len().checked_sub(1).filter(|&id| id >= size) {
        return Err(Error::malformed(format!("there is a token {id}, and config.json's vocab_size is {size}")));
    }
    // Embeddings are often padded to a round number of rows.
    vocabulary.tokens.resize(size, String::new());
    vocabulary.kinds.resize(size, Kind::Unused);

    let Pipeline { normalizers, splits, .. } = &pipeline;
    let has =
        |spelling| normalizers.iter().chain(splits).any(|step| matches!(step, Step::Respell(it) if *it == spelling));
    let mut spellings = vocabulary.tokens.clone();
    match file.model.kind()? {
        ModelKind::WordPiece => {
            metadata.insert("tokenizer.ggml.model", "bert");
            metadata.insert("tokenizer.ggml.normalizer.lowercase", has(Spelling::Lowercase));
            metadata
                .insert("tokenizer.ggml.normalizer.strip_accents", has(Spelling::NoAccents) || has(Spelling::NoMarks));
            spellings = vocabulary.iter().map(|(_, token, kind)| marked(token, kind, file.model.prefix())).collect();
        }
        ModelKind::Bpe if has(Spelling::Bytes) => {
            metadata.insert("tokenizer.ggml.model", "gpt2");
            let name = PreTokenizer::nearest(splits, has(Spelling::Nfc), file.model.ignore_merges);
            metadata.insert("tokenizer.ggml.pre", name);
            metadata.insert("tokenizer.ggml.normalizer.nfc", has(Spelling::Nfc));
            metadata.insert("tokenizer.ggml.merges", merges(&file)?);
        }
        kind => {
            if kind == ModelKind::Unigram {
                metadata.insert("tokenizer.ggml.model", "t5");
                write_normalizer(&pipeline, metadata)?;
            } else if kind == ModelKind::Bpe && metadata.optional("general.architecture")? == Some("gemma4") {
                metadata.insert("tokenizer.ggml.model", "gemma4");
                metadata.insert("tokenizer.ggml.merges", merges(&file)?);
            } else {
                metadata.insert("tokenizer.ggml.model", "llama");
            }
            metadata.insert("tokenizer.ggml.pre", "default");
            let has_prefix = normalizers.iter().chain(splits).any(|step| matches!(step, Step::Prepend(..)));
            metadata.insert(PREFIX, has_prefix);
            metadata.insert("tokenizer.ggml.scores", scores(&file, &vocabulary)?);
            for (id, kind) in vocabulary.kinds.iter_mut().enumerate() {
                if *kind == Kind::Normal && spelt_byte(&spellings[id]).is_some() {
                    *kind = Kind::Byte;
                }
            }
            if let Some(id) = file.model.unknown() {
                vocabulary.kinds[id as usize] = Kind::Unknown;
            }
        }
    }
    if is_encoder(metadata) && file.model.kind()? != ModelKind::WordPiece {
        let between = pair_frame.as_ref().map_or(0, PairFrame::marks_between);
        metadata.insert("tokenizer.ggml.add_sep_token", between > frame.after.len());
    }
    if let Some(id) = file.model.unknown() {
        metadata.insert("tokenizer.ggml.unknown_token_id", id);
    }
    // llama.cpp loads no file in which two tokens are spelt alike, and it reads a token only up to a zero byte.
    let mut seen = HashSet::default();
    for (id, token) in spellings.iter_mut().enumerate().rev() {
        while token.is_empty() || token.len() > 1 && token.contains('\0') || !seen.insert(token.clone()) {
            (*token, vocabulary.kinds[id]) = (format!("{}[PAD{id}]", token.replace('\0', "")), Kind::Unused);
        }
    }
    metadata.insert("tokenizer.ggml.tokens", spellings);
    metadata.insert("tokenizer.ggml.token_type", Vec::from_iter(vocabulary.kinds.iter().map(|&kind| kind as i32)));
    Ok((vocabulary.tokens, frame))
}

/// Stores the file itself as well, unless the keys make the very same tokenizer.
pub fn keep_original(json: String, metadata: &mut Metadata) -> Result<()> {
    let original = from_original(&json, metadata)?;
    let is_same = |keys: Tokenizer| {
        let mut ids = 0..original.vocabulary_size() as u32;
        (&keys.pipeline, &keys.frame, &keys.decodings) == (&original.pipeline, &original.frame, &original.decodings)
            && (!is_encoder(metadata) || keys.pair_frame.as_ref().ok() == original.pair_frame.as_ref().ok())
            && ids.all(|id| keys.vocabulary.printed(id) == original.vocabulary.printed(id))
    };
    if !from_keys(metadata).is_ok_and(is_same) {
        metadata.insert(ORIGINAL, json);
    }
    Ok(())
}

/// Whether the model's own keys say that its tokens all see each other.
pub fn is_encoder(metadata: &Metadata) -> bool {
    let name = metadata.require::<&str>("general.architecture").unwrap_or_default();
    metadata.require(&format!("{name}.attention.causal")).is_ok_and(|causal: bool| !causal)
}

fn merges(file: &File) -> Result<Strings> {
    let merges = file.model.merges()?.into_iter().filter(|merge| !merge.0.contains(' ') && !merge.1.contains(' '));
    Ok(merges.map(|(left, right, _)| format!("{left} {right}")).collect())
}

/// SentencePiece's table, and whether a run of spaces counts as one. Files say that in several ways, so it is tried.
fn write_normalizer(Pipeline { normalizers, splits, .. }: &Pipeline, metadata: &mut Metadata) -> Result<()> {
    for step in normalizers {
        if let Step::Respell(Spelling::Table(table)) = step {
            metadata.insert(CHARSMAP, table.to_bytes());
        }
    }
    let spelt = |text: &str| {
        let (mut spelt, budget) = (String::new(), Budget::new(text.len()));
        let mut keep = |word: Piece| {
            spelt += word.text;
            Ok(())
        };
        run(normalizers, Piece::whole(text), &budget, &mut |text| run(splits, text, &budget, &mut keep)).map(|()| spelt)
    };
    metadata.insert(SQUEEZES, spelt("a   b")? == spelt("a b")?);
    Ok(())
}

/// GGUF marks the pieces that start a word, not those that continue one.
fn marked(token: &str, kind: Kind, continues: &str) -> String {
    match (kind, token.strip_prefix(continues)) {
        (Kind::Control | Kind::Unused, _) => token.into(),
        (Kind::Normal, Some(rest)) if !rest.is_empty() => rest.into(),
        _ => format!("{SPACE}{token}"),
    }
}

/// SentencePiece first merges the pair that makes the token of highest score, so a token's score is minus the rank of the
/// first merge that makes it.
fn scores(file: &File, vocabulary: &Vocabulary) -> Result<Vec<f32>> {
    let merges = file.model.merges()?;
    let ranks: HashMap<_, _> = merges.iter().rev().map(|&(left, right, rank)| ([left, right].concat(), rank)).collect();
    let score = |(id, token, kind): (u32, &str, _)| match (kind, file.model.vocab.scores.get(id as usize)) {
        (_, Some(&score)) => score as f32,
        (Kind::Unused, _) => FILLER_SCORE,
        (Kind::Normal, _) => -(ranks.get(token).map_or(merges.len() as f32, |&rank| rank as f32)),
        _ => 0.0,
    };
    Ok(vocabulary.iter().map(score).collect())
}

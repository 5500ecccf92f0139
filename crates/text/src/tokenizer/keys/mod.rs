//! A tokenizer as GGUF's `tokenizer.*` keys describe it.
//!
//! `gpt2` is byte-level BPE, with a list of merges and a named pre-tokenizer. `llama` is SentencePiece's BPE, where a
//! score for each token takes the place of the merges, and `gemma4` is that with a list of merges. `t5` is
//! SentencePiece's Unigram, and `bert` is WordPiece. What these cannot say is in [`ORIGINAL`].

mod sentence_piece;
mod write;

pub use write::{is_encoder, keep_original, write_keys};

use super::{
    Tokenizer,
    added::Added,
    decoder::Decoding,
    json,
    letters::{SPACE, Spelling, printable, spelt_byte},
    model::{Bpe, BpeOptions, Model, WordPiece},
    pair::PairFrame,
    pattern::Pattern,
    pipeline::{Frame, Pipeline},
    pre_tokenizers::PreTokenizer,
    roles::{Roles, is_control, token_id},
    step::{Matches, Step},
    vocabulary::{Kind, Vocabulary},
};
use tensorite_base::{Error, Result};
use tensorite_gguf::{Array, FromValue, Metadata, Strings};

/// The key of the model's whole `tokenizer.json`.
const ORIGINAL: &str = "tokenizer.huggingface.json";

/// Where the space goes that SentencePiece puts before a text, for the kinds that have merges.
const PREPEND_SCHEME: &str = "tokenizer.ggml.metaspace.prepend_scheme";

/// What differs between the kinds of vocabulary.
struct Scheme {
    normalizers: Vec<Step>,
    splits: Vec<Step>,
    model: Model,
    decodings: Vec<Decoding>,
    /// Whether prompts begin with the start token, where the file does not say.
    adds_start: bool,
}

pub(super) fn read(metadata: &Metadata) -> Result<Tokenizer> {
    let Some(original) = metadata.optional(ORIGINAL)? else { return from_keys(metadata) };
    from_original(original, metadata).map_err(|error| error.context(ORIGINAL))
}

fn from_original(original: &str, metadata: &Metadata) -> Result<Tokenizer> {
    let tokenizer = json::File::parse(original)?.tokenizer(metadata)?;
    match tokenizer.frame.before.len() {
        0 | 1 => Ok(tokenizer),
        count => Err(Error::unsupported(format!("the post_processor has {count} start tokens; a model may have one"))),
    }
}

fn from_keys(metadata: &Metadata) -> Result<Tokenizer> {
    let name = metadata.optional("tokenizer.ggml.model")?;
    let pre = metadata.optional("tokenizer.ggml.pre")?;
    // Gemma 4's first files deny the start token that it needs. llama.cpp overrules them too.
    let is_gemma4 =
        name == Some("gemma4") || name == Some("gpt2") && matches!(pre, Some("gemma4" | "granite-embed-multi-311m"));
    let build = match name {
        _ if is_gemma4 => sentence_piece::by_merges,
        Some("gpt2") if matches!(pre, Some("sarvam-moe" | "domyn-small")) => sentence_piece::by_merges,
        Some("gpt2") => byte_level,
        Some("llama") => sentence_piece::by_scores,
        Some("t5") => sentence_piece::unigram,
        Some("bert") => word_piece,
        None | Some("none" | "no_vocab") => {
            return Err(Error::unsupported("the model has no vocabulary, so it takes token ids but not text"));
        }
        Some(other) => {
            return Err(Error::unsupported(format!(
                "the tokenizer {other:?} is not supported; these are: gpt2 (byte-level BPE), llama (SentencePiece), \
                 gemma4, t5 (Unigram), bert (WordPiece)"
            )));
        }
    };
    let mut vocabulary = vocabulary(metadata)?;
    let roles = Roles::read(metadata, &vocabulary, &Frame::default())?;
    for id in roles.start.into_iter().chain(roles.end).filter(|&id| vocabulary.tokens[id as usize].len() > 2) {
        vocabulary.kinds[id as usize] = Kind::Control;
    }
    let Scheme { normalizers, splits, model, decodings, adds_start } = build(metadata, &mut vocabulary, &roles)?;
    // BERT always has its two marks, and its files' flags do not speak of them.
    let is_bert = name == Some("bert");
    let adds_start = is_bert || is_gemma4 || metadata.optional("tokenizer.ggml.add_bos_token")?.unwrap_or(adds_start);
    let adds_end = is_bert || metadata.optional("tokenizer.ggml.add_eos_token")?.unwrap_or(name == Some("t5"));
    let frame = Frame {
        before: Vec::from_iter(roles.start.filter(|_| adds_start)),
        after: Vec::from_iter(roles.end.filter(|_| adds_end)),
    };
    let pair_frame = Ok(match (roles.start, roles.end) {
        (Some(start), Some(end)) if is_bert => PairFrame::bert(start, end),
        _ => PairFrame::untyped(&frame, separator(metadata, &vocabulary, &frame)?),
    });
    let pipeline = Pipeline::new(added(metadata, &vocabulary, is_bert), normalizers, splits, model)?;
    Ok(Tokenizer { vocabulary, roles, pipeline, frame, pair_frame, decodings })
}

/// What follows the first text of a pair, after its end. Files without the flag are RoBERTa's, which has one.
fn separator(metadata: &Metadata, vocabulary: &Vocabulary, frame: &Frame) -> Result<Option<u32>> {
    let named = token_id(metadata, "seperator", vocabulary.tokens.len())?.or(frame.after.last().copied());
    let is_added = metadata.optional("tokenizer.ggml.add_sep_token")?.unwrap_or(true);
    Ok(named.filter(|_| is_added))
}

fn merges(metadata: &Metadata) -> Result<Vec<(&str, &str, u32)>> {
    let merges = metadata.require::<&Strings>("tokenizer.ggml.merges")?;
    merges.iter().zip(0..).map(|(merge, rank)| json::halves(merge, rank)).collect()
}

fn vocabulary(metadata: &Metadata) -> Result<Vocabulary> {
    let tokens = metadata.require::<&Strings>("tokenizer.ggml.tokens")?;
    let codes = column(metadata, "tokenizer.ggml.token_type", tokens.len(), 1)?;
    let kinds = tokens.iter().zip(codes).map(|(token, code): (_, i32)| match code {
        _ if is_control(token, code == 4) => Kind::Control,
        _ if token.is_empty() => Kind::Unused,
        2 => Kind::Unknown,
        3 => Kind::Control,
        4 => Kind::UserDefined,
        5 => Kind::Unused,
        // Older files give bytes the normal type, or have no types.
        _ if spelt_byte(token).is_some() => Kind::Byte,
        6 => Kind::Unused,
        _ => Kind::Normal,
    });
    let mut vocabulary = Vocabulary::new(tokens.iter().map(String::from).collect(), kinds.collect())?;
    vocabulary.respelt = vocabulary.of_kind(Kind::Unknown).map(|(id, _)| (id, "\u{FFFD}".into())).collect();
    Ok(vocabulary)
}

/// An array with a number for each token. Writers differ in the type that they give it.
fn column<T: Clone + for<'a> FromValue<'a>>(metadata: &Metadata, key: &str, count: usize, usual: T) -> Result<Vec<T>> {
    let Some(array) = metadata.optional::<&Array>(key)? else { return Ok(vec![usual; count]) };
    if array.len() != count {
        return Err(Error::malformed(format!("{key} has {} entries for {count} tokens", array.len())));
    }
    let number = |value| T::from_value(&value).ok_or_else(|| Error::malformed(format!("{key} cannot hold {value}")));
    array.iter().map(number).collect()
}

fn added(metadata: &Metadata, vocabulary: &Vocabulary, is_bert: bool) -> Vec<Added> {
    // No key says that Phi-3's markers swallow the white space after them. llama.cpp goes by the model's name too.
    let name = metadata.require("general.name").map_or(String::new(), str::to_lowercase);
    let is_phi3 = name.contains("phi-3") || name.contains("phi3");
    let added = vocabulary.iter().filter(|token| matches!(token.2, Kind::Control | Kind::UserDefined));
    let describe = |(id, token, kind): (_, &str, _)| {
        let (special, rstrip) = (kind == Kind::Control, is_phi3 && !["<unk>", "<s>", "<|endoftext|>"].contains(&token));
        let normalized = is_bert && !special;
        let content = token.strip_prefix(SPACE).filter(|_| normalized).unwrap_or(token).into();
        Added { id, content, special, normalized, rstrip, ..Added::default() }
    };
    added.map(describe).collect()
}

/// GPT-2's: text is cut into words, and each byte is spelt as a printable character.
fn byte_level(metadata: &Metadata, vocabulary: &mut Vocabulary, roles: &Roles) -> Result<Scheme> {
    if let Some(scheme) = metadata.optional::<&str>(PREPEND_SCHEME)?.filter(|&scheme| scheme != "never") {
        let problem = format!("{PREPEND_SCHEME} is {scheme:.80?}; byte-level BPE supports only \"never\"");
        return Err(Error::unsupported(problem));
    }
    let pre = match metadata.optional("tokenizer.ggml.pre")? {
        None | Some("") => PreTokenizer::named(likely_pre_tokenizer(metadata, vocabulary, roles))?,
        Some(name) => PreTokenizer::named(name)?,
    };
    let options = BpeOptions { whole_words: pre.whole_words, ..BpeOptions::default() };
    let model = Model::Bpe(Bpe::new(&vocabulary.mergeable(), merges(metadata)?.into_iter(), options));

    let respelt = vocabulary.iter().filter_map(|(id, token, kind)| match kind {
        Kind::Byte => Some((id, printable(spelt_byte(token)?).into())),
        Kind::UserDefined if !token.is_ascii() => Some((id, token.bytes().map(printable).collect())),
        _ => None,
    });
    let respelt: Vec<_> = respelt.collect();
    vocabulary.respelt.extend(respelt);
    let composes = metadata.optional("tokenizer.ggml.normalizer.nfc")?.unwrap_or(pre.composes);
    Ok(Scheme {
        normalizers: Vec::from_iter(composes.then_some(Step::Respell(Spelling::Nfc))),
        splits: pre.steps()?,
        model,
        decodings: vec![Decoding::ByteLevel],
        adds_start: pre.adds_start,
    })
}

/// Files from before May 2024 name no pre-tokenizer. Most are of Qwen 1.5 or Llama 3, whose own are known.
fn likely_pre_tokenizer(metadata: &Metadata, vocabulary: &Vocabulary, roles: &Roles) -> &'static str {
    let name = match metadata.require("general.architecture") {
        Ok("qwen2") => "qwen2",
        _ if roles.start.is_some_and(|id| vocabulary.tokens[id as usize] == "<|begin_of_text|>") => "llama-bpe",
        _ => "default",
    };
    tracing::warn!("the file names no pre-tokenizer, so {name:?} is assumed; a newer conversion may answer better");
    name
}

/// BERT's. GGUF spells a piece that starts a word with `▁` before it, where BERT's own files put `##` before the others.
fn word_piece(metadata: &Metadata, vocabulary: &mut Vocabulary, roles: &Roles) -> Result<Scheme> {
    let usual = || vocabulary.iter().find(|token| token.1 == "[UNK]").map(|token| token.0);
    let unknown = token_id(metadata, "unknown", vocabulary.tokens.len())?.or_else(usual);
    let (Some(_), Some(_), Some(unknown)) = (roles.start, roles.end, unknown) else {
        return Err(Error::malformed("the WordPiece vocabulary lacks one of [CLS], [SEP] and [UNK]"));
    };
    let lowercases = metadata.optional("tokenizer.ggml.normalizer.lowercase")?.unwrap_or(true);
    let strips_accents = metadata.optional("tokenizer.ggml.normalizer.strip_accents")?.unwrap_or(lowercases);
    let mut pieces: [foldhash::HashMap<_, _>; 2] = Default::default();
    for (id, token) in vocabulary.of_kind(Kind::Normal) {
        let start = token.strip_prefix(SPACE).filter(|rest| !rest.is_empty());
        pieces[usize::from(start.is_none())].insert(start.unwrap_or(token).to_owned(), id);
    }
    Ok(Scheme {
        normalizers: Step::bert(true, true, strips_accents, lowercases),
        splits: vec![Step::at_spaces(), Step::at_punctuation(Matches::Isolated)],
        model: Model::WordPiece(WordPiece::new(pieces, WordPiece::LONGEST_WORD, unknown)),
        decodings: vec![Decoding::Replace(Pattern::literal(SPACE), " ".into())],
        adds_start: true,
    })
}

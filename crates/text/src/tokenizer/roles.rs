//! The tokens that start a text and that end a turn. Many files name only the end of a document, so spellings count too.
//!
//! The spellings are those at which llama.cpp stops.

use super::{
    pipeline::Frame,
    vocabulary::{Kind, Vocabulary},
};
use std::collections::BTreeMap;
use tensorite_base::{Error, Result};
use tensorite_gguf::{Array, Metadata};

/// Every token that ends a reply, for models with more of them than GGUF has keys for.
pub const MORE_ENDS: &str = "tokenizer.ggml.eos_token_ids";

/// Where a template's names differ from the keys' roles: a JSON object of spellings, with null for an undefined name.
pub const TEMPLATE_TOKENS: &str = "tokenizer.huggingface.template_tokens";

/// Control tokens that end a turn, whatever type a file gives them.
const TURN_ENDS: [&str; 8] = [
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<end_of_turn>",
    "<｜end▁of▁sentence｜>",
];

/// These end a turn unless they are ordinary tokens, as `</s>` is for Qwen. The last rows end a file of code.
const OTHER_ENDS: [&str; 4] = [
    "</s> <eos> [EOS] <EOT> _<EOT> [EOT] <|eot|> <turn|> <end_of_utterance> [e~[ <|ifm|im_end|>",
    "<|return|> <|call|> <|calls|> <|flush|> <|tool_response>",
    "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD] <|file_sep|> <|plamo:file_separator|>",
    "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
];

/// In a vocabulary with one of these pairs, `<|end|>` parts the messages of one turn.
const LATER_ENDS: [[&str; 2]; 2] = [["<|return|>", "<|call|>"], ["<|flush|>", "<|calls|>"]];

/// Gemma 4's marks around its reasoning. llama.cpp's files make them text, which a user could then write.
pub(crate) const THOUGHT_MARKS: [&str; 2] = ["<|channel>", "<channel|>"];

pub(super) struct Roles {
    pub(super) start: Option<u32>,
    pub(super) end: Option<u32>,
    pub(super) turn_ends: Vec<u32>,
    /// The spellings, by the names that chat templates use.
    pub(super) named: BTreeMap<String, Option<String>>,
}

impl Roles {
    /// `frame` stands in for keys that are missing.
    pub(super) fn read(metadata: &Metadata, vocabulary: &Vocabulary, frame: &Frame) -> Result<Self> {
        let tokens = &vocabulary.tokens;
        let id = |name| token_id(metadata, name, tokens.len());
        // SentencePiece's own start and end, which a file need not name, and a chat model may use beside its own.
        let usual = |id: u32, spelling| tokens.get(id as usize).is_some_and(|token| token == spelling).then_some(id);
        let spelt = |spelling| (0..).zip(tokens).find(|(_, token)| *token == spelling).map(|(id, _)| id);
        let (first, last) = (frame.before.first().copied(), frame.after.last().copied());
        let [start, end] = match metadata.optional("tokenizer.ggml.model")? {
            // Converters of different ages use different keys. llama.cpp misspells the specification's.
            Some("bert") => [
                id("cls")?.or(id("bos")?).or_else(|| spelt("[CLS]")),
                id("seperator")?.or(id("separator")?).or(id("eos")?).or_else(|| spelt("[SEP]")),
            ],
            Some("t5") => [id("bos")?.or(first), id("eos")?.or(last).or_else(|| spelt("</s>"))],
            _ => [id("bos")?.or(first).or(usual(1, "<s>")), id("eos")?.or(last).or(usual(2, "</s>"))],
        };

        let others = Vec::from_iter(OTHER_ENDS.iter().flat_map(|row| row.split(' ')));
        let ends = |token, kind| TURN_ENDS.contains(&token) || kind != Kind::Normal && others.contains(&token);
        let mut named = Vec::from_iter(vocabulary.iter().filter(|&(_, token, kind)| ends(token, kind)));
        if LATER_ENDS.iter().any(|pair| pair.iter().all(|end| named.iter().any(|token| token.1 == *end))) {
            named.retain(|token| token.1 != "<|end|>");
        }
        let mut turn_ends = Vec::from_iter(named.iter().map(|token| token.0).chain(end).chain(usual(2, "</s>")));
        for name in ["eot", "eom", "fim_pad", "fim_rep", "fim_sep"] {
            turn_ends.extend(id(name)?);
        }
        if let Some(more) = metadata.optional::<&Array>(MORE_ENDS)? {
            turn_ends.extend(more.iter().filter_map(|id| tensorite_gguf::FromValue::from_value(&id) as Option<u32>));
        }
        let named = [
            ("bos_token", start),
            ("eos_token", end),
            ("unk_token", id("unknown")?.or(usual(0, "<unk>"))),
            ("sep_token", id("seperator")?.or(id("separator")?)),
            ("pad_token", id("padding")?),
            ("cls_token", id("cls")?),
            ("mask_token", id("mask")?),
        ];
        let mut named =
            BTreeMap::from(named.map(|(name, id)| (name.into(), id.and_then(|id| tokens.get(id as usize).cloned()))));
        if let Some(own) = metadata.optional(TEMPLATE_TOKENS)? {
            let fault = |error| Error::malformed(format!("the key {TEMPLATE_TOKENS}: {error}"));
            named.append(&mut serde_json::from_str(own).map_err(fault)?);
        }
        Ok(Self { start, end, turn_ends, named })
    }
}

/// The token that a key such as `tokenizer.ggml.bos_token_id` names, among `count`.
pub(super) fn token_id(metadata: &Metadata, name: &str, count: usize) -> Result<Option<u32>> {
    let key = format!("tokenizer.ggml.{name}_token_id");
    let Some(listed) = metadata.optional::<i64>(&key)? else { return Ok(None) };
    // Converters pass on the -1, or the vocabulary's size, that configurations write for "none".
    let id = u32::try_from(listed).ok().filter(|&id| (id as usize) < count);
    if id.is_none() {
        tracing::warn!("{key} is ignored: it is {listed}, and there are {count} tokens");
    }
    Ok(id)
}

/// Whether a token is a control token by its spelling. Files often mistype those that fine-tuning added, and a user must
/// not be able to write them either.
pub(super) fn is_control(token: &str, is_added: bool) -> bool {
    let is_marker = || [("<|", "|>"), ("<｜", "｜>")].iter().any(|(a, b)| token.starts_with(a) && token.ends_with(b));
    TURN_ENDS.contains(&token) || is_added && (is_marker() || THOUGHT_MARKS.contains(&token))
}

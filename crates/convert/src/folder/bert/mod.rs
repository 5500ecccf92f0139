//! The sizes of BERT and its variants from `config.json`, as GGUF's keys.

mod nomic;
mod tensors;

use super::sentence::Pipeline;
use crate::json::Object;
use tensorite_base::Result;
use tensorite_families::MAX_VOCABULARY;
use tensorite_gguf::Metadata;

/// The values of `model_type`.
pub(super) const NAMES: [&str; 4] = ["bert", "roberta", "xlm-roberta", "nomic_bert"];

#[derive(Clone, Copy, PartialEq)]
enum Family {
    Bert,
    /// It counts positions from `first`, which follows the padding token's id.
    Roberta {
        first: u32,
    },
    /// It has rope in place of a table of positions, and SwiGLU.
    Nomic {
        rope_base: f32,
        has_limit: bool,
    },
}

pub(super) struct Bert {
    family: Family,
    /// Whether it has a head that gives a pair of texts a score.
    pub(super) is_reranker: bool,
    layers: u32,
    width: u32,
    feed_forward: u32,
    heads: u32,
    positions: u32,
    pub(super) vocabulary: u32,
    token_types: u32,
    norm_eps: f32,
}

impl Bert {
    pub(super) fn new(json: &Object) -> Result<Self> {
        json.refuse(&[("is_causal", "BERT is an encoder")])?;
        let bert = match json.require("model_type")? {
            "bert" => Self::plain(json, Family::Bert)?,
            "nomic_bert" => nomic::read(json)?,
            _ => Self::roberta(json)?,
        };
        if !bert.width.is_multiple_of(bert.heads) {
            return Err(json.fault("num_attention_heads", format_args!("does not divide a width of {}", bert.width)));
        }
        if bert.vocabulary > MAX_VOCABULARY {
            return Err(json.unsupported("vocab_size", &format!("the limit is {MAX_VOCABULARY}")));
        }
        Ok(bert)
    }

    fn plain(json: &Object, family: Family) -> Result<Self> {
        require_usual(json, &[("hidden_act", &["gelu"]), ("position_embedding_type", &["absolute"])])?;
        json.refuse(&[("is_decoder", "BERT is an encoder")])?;
        Ok(Self {
            family,
            is_reranker: is_reranker(json)?,
            layers: json.size("num_hidden_layers", None)?,
            width: json.size("hidden_size", None)?,
            feed_forward: json.size("intermediate_size", None)?,
            heads: json.size("num_attention_heads", None)?,
            positions: json.size("max_position_embeddings", Some(512))?,
            vocabulary: json.size("vocab_size", None)?,
            token_types: json.size("type_vocab_size", Some(2))?,
            norm_eps: json.non_negative("layer_norm_eps")?.unwrap_or(1e-12),
        })
    }

    fn roberta(json: &Object) -> Result<Self> {
        let first = json.count("pad_token_id")?.unwrap_or(1).saturating_add(1);
        let bert = Self::plain(json, Family::Roberta { first })?;
        if bert.positions <= first {
            return Err(json.fault("max_position_embeddings", "leaves no position after pad_token_id"));
        }
        Ok(Self { positions: bert.positions - first, ..bert })
    }

    /// RoBERTa gives no position to the token that `pad_token_id` names, so no text may have it.
    pub(super) fn check_padding(&self, json: &Object, metadata: &Metadata) -> Result<()> {
        match (self.family, metadata.optional::<u32>("tokenizer.ggml.padding_token_id")?) {
            (Family::Roberta { first }, Some(own)) if own != first - 1 => {
                Err(json.unsupported("pad_token_id", &format!("the tokenizer pads with {own}")))
            }
            _ => Ok(()),
        }
    }

    /// The value of `general.architecture`.
    pub(super) fn architecture(&self) -> &'static str {
        if matches!(self.family, Family::Nomic { .. }) { "nomic-bert" } else { "bert" }
    }

    /// How many rows of the table of token types can be used. A reranker whose tokenizer gives no types reads one.
    pub(super) fn token_types(&self, pipeline: &Pipeline) -> u32 {
        if self.is_reranker && !pipeline.gives_types { 1 } else { self.token_types }
    }

    /// GGUF's keys, without the architecture's name before them.
    pub(super) fn keys(&self, pipeline: &Pipeline) -> Metadata {
        let positions = match (self.family, pipeline.length) {
            // Nothing ends rope's positions, and Nomic's own models are used beyond those that they state.
            (Family::Nomic { has_limit: false, .. }, Some(length)) => self.positions.max(length),
            _ => self.positions,
        };
        let numbers = [
            ("block_count", self.layers),
            ("context_length", positions),
            ("embedding_length", self.width),
            ("feed_forward_length", self.feed_forward),
            ("vocab_size", self.vocabulary),
            ("attention.head_count", self.heads),
        ];
        let mut keys: Metadata = numbers.into_iter().map(|(key, number)| (key, number.into())).collect();
        pipeline.describe(positions, self.width, &mut keys);
        if let Family::Nomic { rope_base, .. } = self.family {
            keys.insert("rope.freq_base", rope_base);
        }
        keys.insert("attention.layer_norm_epsilon", self.norm_eps);
        keys.insert("attention.causal", false);
        keys
    }
}

/// Fails if one of these keys has another value than those listed.
fn require_usual(json: &Object, keys: &[(&str, &[&str])]) -> Result<()> {
    for &(key, usual) in keys {
        if json.optional::<&str>(key)?.is_some_and(|found| !usual.contains(&found)) {
            return Err(json.unsupported(key, &format!("this family's is {}", usual[0])));
        }
    }
    Ok(())
}

/// A classifier of whole sequences is a reranker if it has one label.
fn is_reranker(json: &Object) -> Result<bool> {
    let classes = json.optional::<Vec<&str>>("architectures")?.unwrap_or_default();
    if !classes.iter().any(|class| class.ends_with("ForSequenceClassification")) {
        return Ok(false);
    }
    let listed = json.object("id2label")?.map(|labels| labels.keys().count() as u32);
    match json.count("num_labels")?.or(listed).unwrap_or(2) {
        1 => Ok(true),
        labels => Err(json.unsupported(
            "architectures",
            &format!(
                "classifiers are not supported: a reranker has one label, and id2label or num_labels gives {labels}"
            ),
        )),
    }
}

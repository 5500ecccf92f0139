//! BERT's tokenizer: the plain list in `vocab.txt`, and the settings of its normalizer.

use super::{sequence, settings::Class, settings::Settings};
use crate::json::Object;
use serde_json::{Map, Value, json};
use tensorite_base::{Error, Result};

pub(super) const NAME: &str = "vocab.txt";

/// What the list stands for as a `tokenizer.json`, before the settings apply.
pub(super) fn tokenizer(list: &str, settings: &Settings) -> Result<Value> {
    if settings.class != Class::Bert {
        return Err(Error::unsupported(format!("{NAME} alone is enough only for BertTokenizer; add tokenizer.json")));
    }
    // A piece that is listed twice has its last id.
    let pieces = list.trim_end_matches(['\r', '\n']).lines().zip(0u32..);
    let vocab: Map<_, _> = pieces.map(|(piece, id)| (piece.trim_end().into(), id.into())).collect();
    for role in ["cls", "sep", "unk"] {
        if let Some(token) = settings.spelling(role)?.filter(|token| !vocab.contains_key(token)) {
            return Err(Error::malformed(format!("{NAME} lacks its {role}_token {token:.80?}")));
        }
    }
    Ok(json!({
        "normalizer": {"type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true, "lowercase": true},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
        "model": {
            "type": "WordPiece", "vocab": vocab, "unk_token": settings.spelling("unk")?,
            "continuing_subword_prefix": "##", "max_input_chars_per_word": 100,
        },
    }))
}

pub(super) fn overrule(normalizer: &mut Value, settings: &Object) -> Result<()> {
    let flags = [
        ("do_lower_case", "lowercase"),
        ("strip_accents", "strip_accents"),
        ("tokenize_chinese_chars", "handle_chinese_chars"),
    ];
    for (key, field) in flags {
        if let Some(flag) = settings.optional::<bool>(key)?.filter(|_| normalizer["type"] == "BertNormalizer") {
            normalizer[field] = flag.into();
        }
    }
    Ok(())
}

/// Puts text in lower case before all else.
pub(super) fn lowercase(normalizer: &mut Value) {
    let others = Some(normalizer.take()).filter(|others| !others.is_null());
    *normalizer = sequence("normalizers", [json!({"type": "Lowercase"})].into_iter().chain(others));
}

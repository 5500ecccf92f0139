//! The model's own defaults for sampling, as the `general.sampling.*` keys that llama.cpp defines.

use crate::json::Object;
use serde_json::Value;
use std::path::Path;
use tensorite_base::Result;
use tensorite_gguf::Metadata;
use tensorite_text::{BANNED_TOKENS, OTHER_SAMPLING, Tokenizer};

const FILE: &str = "generation_config.json";

/// Each setting's name in the file and in GGUF. Of two for one key, the later holds.
const NUMBERS: [(&str, &str); 9] = [
    ("temperature", "temp"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("repetition_penalty", "penalty_repeat"),
    ("penalty_repeat", "penalty_repeat"),
    ("xtc_probability", "xtc_probability"),
    ("xtc_threshold", "xtc_threshold"),
    ("mirostat_tau", "mirostat_tau"),
    ("mirostat_eta", "mirostat_eta"),
];
const COUNTS: [&str; 3] = ["top_k", "penalty_last_n", "mirostat"];

/// Transformers' other ways to choose a token, which GGUF has no key for. Each is off if it is empty, 0 or this number.
const OTHERS: &[(&str, f64)] = &[
    ("num_beams", 1.0),
    ("penalty_alpha", 0.0),
    ("dola_layers", 0.0),
    ("guidance_scale", 1.0),
    // It counts the prompt too.
    ("min_length", 1.0),
    ("min_new_tokens", 0.0),
    ("no_repeat_ngram_size", 0.0),
    ("encoder_no_repeat_ngram_size", 0.0),
    ("encoder_repetition_penalty", 1.0),
    ("exponential_decay_length_penalty", 0.0),
    ("bad_words_ids", 0.0),
    ("force_words_ids", 0.0),
    ("sequence_bias", 0.0),
    (STOPS, 0.0),
    ("token_healing", 0.0),
    ("begin_suppress_tokens", 0.0),
    ("watermarking_config", 0.0),
];
/// The same, for those that act only with `do_sample`.
const OTHER_FILTERS: [(&str, f64); 4] =
    [("typical_p", 1.0), ("epsilon_cutoff", 0.0), ("eta_cutoff", 0.0), ("top_h", 1.0)];
/// A token's id, so 0 does not leave it off.
const FORCED: &str = "forced_bos_token_id";

const STOPS: &str = "stop_strings";

/// `context` is the model's length. `metadata` has its tokenizer.
pub(super) fn describe(folder: &Path, config: &Object, context: u32, metadata: &mut Metadata) -> Result<()> {
    // Before they had a file of their own, these settings were in `config.json`.
    let own = folder.join(FILE).symlink_metadata().is_ok().then(|| Object::read(folder, FILE)).transpose()?;
    let settings = own.as_ref().unwrap_or(config);
    record_others(settings, metadata)?;
    let key = |name| format!("general.sampling.{name}");
    for (name, gguf) in NUMBERS {
        if let Some(number) = settings.non_negative(name)? {
            metadata.insert(key(gguf), number);
        }
    }
    if settings.non_negative("repetition_penalty")?.is_some_and(|penalty| penalty != 1.0) {
        // Transformers' penalty looks back over the whole sequence.
        metadata.insert(key("penalty_last_n"), i32::try_from(context).unwrap_or(i32::MAX));
    }
    for name in COUNTS {
        if let Some(count) = settings.number(name)? {
            metadata.insert(key(name), count as i32);
        }
    }
    if let Some(banned) = settings.optional::<Vec<i32>>("suppress_tokens")?.filter(|banned| !banned.is_empty()) {
        metadata.insert(BANNED_TOKENS, banned);
    }
    if let Some(order) = settings.optional::<&str>("sequence")? {
        metadata.insert(key("sequence"), order);
    }
    if settings.optional("do_sample")? == Some(false) {
        metadata.insert(key("temp"), 0.0f32);
    }
    Ok(())
}

/// They change no logit, so the model converts, and is refused only by whoever samples with its defaults.
fn record_others(settings: &Object, metadata: &mut Metadata) -> Result<()> {
    let filters = if settings.is_on("do_sample") { &OTHER_FILTERS[..] } else { &[] };
    let acts = |&&(key, off): &&(&str, f64)| settings.is_on(key) && settings.number(key).ok() != Some(Some(off));
    let forced = settings.number(FORCED)?.map(|_| FORCED);
    for key in OTHERS.iter().chain(filters).filter(acts).map(|(key, _)| *key).chain(forced) {
        let value: Value = settings.require(key)?;
        if key != STOPS || !end_turns(&value, metadata) {
            metadata.insert(format!("{OTHER_SAMPLING}{key}"), value.to_string());
        }
    }
    Ok(())
}

/// Whether each string spells a token at which a reply ends anyway.
fn end_turns(strings: &Value, metadata: &Metadata) -> bool {
    let Ok(tokenizer) = Tokenizer::from_gguf(metadata) else { return false };
    let is_end = |string: &Value| {
        let tokens = string.as_str().and_then(|string| tokenizer.encode_prompt(string).ok()).unwrap_or_default();
        let own = tokens.strip_prefix(tokenizer.start_token().as_slice()).unwrap_or(&tokens);
        matches!(own, [token] if tokenizer.ends_turn(*token))
    };
    strings.as_array().map_or(std::slice::from_ref(strings), Vec::as_slice).iter().all(is_end)
}

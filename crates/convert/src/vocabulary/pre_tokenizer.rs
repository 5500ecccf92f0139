//! Names the way that a byte-level vocabulary splits text into words.
//!
//! GGUF stores only a name, and readers have the patterns built in. So the steps of `tokenizer.json` are reduced to the
//! patterns that they split by, and looked up. An unknown list is an error: a wrong name would silently change the ids.

use serde_json::Value;
use tensorite_base::{Error, Result};
use tensorite_gguf::patterns::{GPT2, GPT4O, LLAMA3, QWEN2, QWEN35, TEKKEN};

const DIGIT: &str = r"\p{N}";

/// `whole_words` says that a word which is itself a token skips the merges.
pub(super) fn name(normalizers: &[&Value], steps: &[&Value], whole_words: bool) -> Result<&'static str> {
    if let Some(other) = normalizers.iter().find(|step| step["type"] != "NFC") {
        return Err(Error::unsupported(format!("GGUF has no name for the normalizer {other}")));
    }
    let unknown = || {
        let steps = Value::from_iter(steps.iter().copied().cloned());
        Error::unsupported(format!("no GGUF name is known for the pre-tokenizer {:.2000}", steps.to_string()))
    };
    let (last, splits) = steps.split_last().ok_or_else(unknown)?;
    if last["type"] != "ByteLevel" || last["add_prefix_space"] == true {
        return Err(unknown());
    }
    let mut patterns = splits.iter().map(|step| pattern(step)).collect::<Option<Vec<_>>>().ok_or_else(unknown)?;
    if last["use_regex"] != false {
        patterns.push(GPT2);
    }
    Ok(match patterns[..] {
        [GPT2] => "gpt-2",
        [DIGIT, GPT2] => "smollm",
        [LLAMA3] if whole_words => "llama-bpe",
        [LLAMA3] => "smaug-bpe",
        [QWEN2] if normalizers.is_empty() => "megrez",
        [QWEN2] => "qwen2",
        [QWEN35] => "qwen35",
        [TEKKEN] => "tekken",
        [GPT4O] => "gpt-4o",
        _ => return Err(unknown()),
    })
}

/// The pattern whose matches a step makes into words of their own.
fn pattern(step: &Value) -> Option<&str> {
    match (step["type"].as_str()?, step["behavior"].as_str(), step["invert"] == true) {
        ("Digits", ..) if step["individual_digits"] == true => Some(DIGIT),
        // Removing what does not match is the same for the known patterns, which match everything.
        ("Split", Some("Isolated"), _) | ("Split", Some("Removed"), true) => step["pattern"]["Regex"].as_str(),
        _ => None,
    }
}

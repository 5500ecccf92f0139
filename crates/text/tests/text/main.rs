//! The crate as an application uses it, on small vocabularies written here.

mod channels;
mod chat;
mod grammar;
mod pairs;
mod sampler;
mod sentence_piece;
mod stop;
mod tokenizer;
mod tokenizer_json;
mod tools;
mod transcripts;
mod word_piece;

use tensorite_gguf::{Metadata, Value};
use tensorite_text::Tokenizer;

const CONTROL: [&str; 4] = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"];
const START: u32 = 0;
const IM_START: u32 = 2;
const IM_END: u32 = 3;

fn strings<T: ToString>(items: impl IntoIterator<Item = T>) -> Value {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().into()
}

/// Control tokens, `<think>`, all bytes, and the results of `merges`.
fn byte_level(pre: &str, merges: &[&str]) -> Metadata {
    let visible = ('!'..='~').chain('¡'..='¬').chain('®'..='ÿ');
    let mut tokens: Vec<_> = CONTROL.iter().chain(&["<think>"]).map(|token| token.to_string()).collect();
    tokens.extend(visible.chain('\u{100}'..='\u{143}').map(String::from));
    tokens.extend(merges.iter().map(|merge| merge.replace(' ', "")));
    let types: Vec<i32> = [3, 3, 3, 3, 4].into_iter().chain(std::iter::repeat(1)).take(tokens.len()).collect();
    let mut metadata = Metadata::default();
    metadata.insert("tokenizer.ggml.model", "gpt2");
    metadata.insert("tokenizer.ggml.pre", pre);
    metadata.insert("tokenizer.ggml.tokens", tokens);
    metadata.insert("tokenizer.ggml.token_type", types);
    metadata.insert("tokenizer.ggml.merges", strings(merges));
    metadata.insert("tokenizer.ggml.bos_token_id", START);
    metadata.insert("tokenizer.ggml.eos_token_id", 1u32);
    metadata
}

/// Control tokens, all bytes, and `pieces` with their scores.
fn sentence_piece(pieces: &[(&str, f32)]) -> Metadata {
    let bytes = (0..=255).map(|byte| (format!("<0x{byte:02X}>"), 6, 0.0));
    let control = CONTROL.iter().map(|token| (token.to_string(), 3, 0.0));
    let all = control.chain(bytes).chain(pieces.iter().map(|&(piece, score)| (piece.to_owned(), 1, score)));
    let (tokens, types, scores): (Vec<String>, Vec<i32>, Vec<f32>) = all.collect();
    let mut metadata = Metadata::default();
    metadata.insert("tokenizer.ggml.model", "llama");
    metadata.insert("tokenizer.ggml.tokens", tokens);
    metadata.insert("tokenizer.ggml.token_type", types);
    metadata.insert("tokenizer.ggml.scores", scores);
    metadata.insert("tokenizer.ggml.bos_token_id", START);
    metadata.insert("tokenizer.ggml.eos_token_id", 1u32);
    metadata
}

fn with(mut metadata: Metadata, key: &str, value: impl Into<Value>) -> Metadata {
    metadata.insert(format!("tokenizer.ggml.{key}"), value);
    metadata
}

fn tokenizer(metadata: &Metadata) -> Tokenizer {
    Tokenizer::from_gguf(metadata).unwrap()
}

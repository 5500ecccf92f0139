//! Replies with channels.

use crate::{strings, tokenizer, with};
use tensorite_gguf::Metadata;
use tensorite_text::{Channel, Channel::*, ReplyDecoder, Tokenizer};

const HARMONY: &str = "<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|return|> <|call|>";
const GEMMA4: &str = "<|channel> <channel|> <turn|>";

/// Bytes, and marks of the type that llama.cpp's converter gives some of them, which is text.
fn with_marks(marks: &str) -> Tokenizer {
    let bytes = (0..=255).map(|byte| (format!("<0x{byte:02X}>"), 6)).chain([("▁".into(), 1)]);
    let (tokens, types): (Vec<_>, Vec<i32>) = bytes.chain(marks.split(' ').map(|mark| (mark.into(), 4))).unzip();
    let metadata = with(with(Metadata::default(), "model", "llama"), "add_space_prefix", false);
    tokenizer(&with(with(metadata, "tokens", strings(tokens)), "token_type", types))
}

#[track_caller]
fn assert_parts(marks: &str, prompt: &str, reply: &str, expected: &[(Channel, &str)]) {
    let tokenizer = with_marks(marks);
    let mut decoder = ReplyDecoder::new(&tokenizer, &tokenizer.encode_prompt(prompt).unwrap());
    let mut pieces = Vec::from_iter(tokenizer.encode_prompt(reply).unwrap().into_iter().map(|id| decoder.push(id)));
    pieces.push(decoder.finish());
    pieces.retain(|piece| !piece.1.is_empty());
    let joined = |run: &[(Channel, String)]| (run[0].0.clone(), String::from_iter(run.iter().map(|piece| &*piece.1)));
    let expected = Vec::from_iter(expected.iter().map(|(channel, text)| (channel.clone(), text.to_string())));
    assert_eq!(Vec::from_iter(pieces.chunk_by(|a, b| a.0 == b.0).map(joined)), expected);
}

#[test]
fn harmony_has_reasoning_answers_and_calls() {
    let prompt = "<|start|>user<|message|>analysis to=x<|end|><|start|>assistant";
    let thought = "<|channel|>analysis<|message|>Hé<|end|><|start|>assistant";
    let reply = format!("{thought}<|channel|>final<|message|>analysis\n€");
    assert_parts(HARMONY, prompt, &reply, &[(Reasoning, "Hé"), (Answer, "analysis\n€")]);
    for header in [" to=functions.f<|channel|>commentary json", "<|channel|>commentary to=functions.f<|constrain|>json"]
    {
        let reply = format!("<|channel|>commentary<|message|>Wait<|end|><|start|>assistant{header}<|message|>{{}}");
        assert_parts(HARMONY, prompt, &reply, &[(Answer, "Wait"), (Tool("functions.f".into()), "{}")]);
    }
    assert_parts(HARMONY, &format!("{prompt}<|channel|>final<|message|>"), "4", &[(Answer, "4")]);
    assert_parts(HARMONY, prompt, " forgot its header", &[(Answer, " forgot its header")]);
}

#[test]
fn a_harmony_turn_outlasts_its_messages() {
    let tokenizer = with_marks(HARMONY);
    let ends = |mark| tokenizer.ends_turn(tokenizer.encode_prompt(mark).unwrap()[0]);
    assert_eq!(["<|end|>", "<|return|>", "<|call|>"].map(ends), [false, true, true]);
}

#[test]
fn gemma4_has_reasoning_that_a_user_cannot_write() {
    assert_parts(GEMMA4, "Hi", "<|channel>thought\nA\nB<channel|>4", &[(Reasoning, "A\nB"), (Answer, "4")]);
    assert_parts(GEMMA4, "<|channel>thought\n", "A<channel|>4", &[(Reasoning, "A"), (Answer, "4")]);
    assert_parts(GEMMA4, "<|channel>thought\nCut short<turn|>", "4", &[(Answer, "4")]);
    assert_eq!(with_marks(GEMMA4).encode("<|channel>").unwrap().len(), "<|channel>".len());
}

#[test]
fn without_channels_all_is_the_answer() {
    assert_parts("<|start|> <think>", "<|start|>", "<think>a<|start|>b", &[(Answer, "<think>ab")]);
}

//! Gemma 4's BPE and Unigram, from GGUF's keys. `tests/peer` checks both on published vocabularies.

use crate::{START, sentence_piece, strings, tokenizer, with};
use serde_json::json;
use tensorite_gguf::Metadata;
use tensorite_text::describe::write_keys;

/// The id of the first piece, after the control tokens and the bytes.
const FIRST: u32 = 260;

#[test]
fn gemma4_merges_characters_in_the_listed_order_and_always_starts() {
    let pieces = ["a", "b", "▁", "ab", "▁a", "\n", "\n\n"].map(|piece| (piece, 0.0));
    let listed = with(sentence_piece(&pieces), "merges", strings(["▁ a", "a b", "\n \n"]));
    let gemma = tokenizer(&with(with(listed.clone(), "model", "gemma4"), "add_bos_token", false));
    let ids = gemma.encode_prompt("ab ab\n\né").unwrap();
    assert_eq!(ids, [START, FIRST + 3, FIRST + 4, FIRST + 1, FIRST + 6, 4 + 0xC3, 4 + 0xA9]);
    assert_eq!(gemma.decode(&ids), "ab ab\n\né");

    let named = with(with(listed, "model", "gpt2"), "pre", "domyn-small");
    let prefixed = tokenizer(&with(named, "metaspace.prepend_scheme", "first"));
    assert_eq!(prefixed.encode_prompt("a</s>a").unwrap(), [FIRST + 4, 1, FIRST]);
}

#[test]
fn a_converted_gemma4_has_its_merges_in_the_keys() {
    let file = json!({
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "model": {"vocab": {"a": 0, "▁": 1, "aa": 2, "▁a": 3}, "merges": [["▁", "a"], ["a", "a"]], "byte_fallback": true},
    });
    let mut metadata = Metadata::default();
    metadata.insert("general.architecture", "gemma4");
    write_keys(&file.to_string(), 4, &mut metadata).unwrap();
    assert_eq!(metadata.require::<&str>("tokenizer.ggml.model").unwrap(), "gemma4");
    assert_eq!(tokenizer(&metadata).encode("aa aa").unwrap(), [2, 3, 0]);
}

#[test]
fn unigram_takes_the_best_sum_and_follows_the_keys_on_spaces() {
    // The longest piece first would give "abc" and "d".
    let pieces = [("▁", -1.0), ("ab", -1.0), ("cd", -1.0), ("abc", -1.0), ("d", -5.0)];
    let plain = with(sentence_piece(&pieces), "model", "t5");
    let ids =
        |metadata, text| Vec::from_iter(tokenizer(metadata).encode(text).unwrap().into_iter().map(|id| id - FIRST));
    assert_eq!(ids(&plain, "abcd  ab "), [1, 2, 0, 0, 1, 0]);
    let squeezed = with(with(plain.clone(), "add_space_prefix", true), "remove_extra_whitespaces", true);
    assert_eq!(ids(&squeezed, " abcd  ab "), [0, 1, 2, 0, 1]);
    assert!(ids(&squeezed, "  ").is_empty());
    assert_eq!(tokenizer(&plain).encode_sequence("ab", 9).unwrap().tokens, [FIRST + 1, 1]);
}

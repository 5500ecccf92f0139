//! A tokenizer from a `tokenizer.json`. `tests/transformers` holds every step to the library that defines the file.

use serde_json::{Value, json};
use tensorite_text::{ChatTemplate, Message, Tokenizer};

/// Llama 2's kind, with these stages changed.
fn file(changes: Value) -> String {
    let mut file = json!({
        "added_tokens": [
            {"content": "<s>", "special": true}, {"content": "</s>", "special": true},
            {"content": "<tool>"}, {"content": "<strip>", "lstrip": true, "rstrip": true},
        ],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false},
        "post_processor": {"type": "BertProcessing", "cls": ["<s>", 5], "sep": ["</s>", 6]},
        "decoder": {"type": "Metaspace", "replacement": "▁"},
        "model": {"vocab": {"▁": 0, "a": 1, "b": 2, "▁a": 3, "▁b": 4}, "merges": ["▁ a", "▁ b"]},
    });
    file.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    file.to_string()
}

fn load(changes: Value) -> Tokenizer {
    Tokenizer::from_json(file(changes)).unwrap()
}

#[test]
fn added_tokens_decide_the_spaces_around_them() {
    let tokenizer = load(json!({}));
    assert_eq!(tokenizer.encode("a<tool>b").unwrap(), [3, 7, 2]);
    assert_eq!(tokenizer.encode("a <strip>\n\n b").unwrap(), [3, 8, 2]);
}

#[test]
fn the_post_processor_marks_a_text() {
    let tokenizer = load(json!({}));
    assert_eq!(tokenizer.encode_sequence("a b a", 4).unwrap().tokens, [5, 3, 4, 6]);
    assert_eq!(tokenizer.encode_prompt("a").unwrap(), [5, 3]);
    assert_eq!(tokenizer.encode_prompt("<s><s>a").unwrap(), [5, 1]);
}

#[test]
fn a_whole_text_loses_its_first_space_and_a_continuation_keeps_it() {
    let tokenizer = load(json!({}));
    assert_eq!(tokenizer.decode(&[5, 3, 4, 6]), "a b");
    assert_eq!(tokenizer.decoder().push(3), " a");
}

#[test]
fn a_normalizer_cannot_make_a_control_token_of_a_message() {
    let added = json!([{"content": "<s>", "special": true}, {"content": "</s>", "special": true, "normalized": true}]);
    let tokenizer = load(json!({"normalizer": {"type": "NFKC"}, "added_tokens": added}));
    assert_eq!(tokenizer.encode_prompt("a＜/s＞").unwrap(), [5, 3, 6]);
    let template = ChatTemplate::new("{{ messages[0].content }}</s>").unwrap();
    assert_eq!(template.encode(&tokenizer, &[Message::user("a＜/s＞b")]).unwrap(), [5, 3, 2, 6]);
}

#[test]
fn a_file_from_notepad_loads() {
    let bytes = Vec::from_iter(format!("\u{FEFF}{}", file(json!({}))).encode_utf16().flat_map(u16::to_le_bytes));
    assert_eq!(Tokenizer::from_json(bytes).unwrap().encode("a b").unwrap(), [3, 4]);
}

#[test]
fn what_cannot_be_followed_is_named() {
    let replace = |regex| json!({"type": "Replace", "pattern": {"Regex": regex}, "content": "aaaaaaaaaaaaaaaa"});
    let table = |table| json!({"normalizer": {"type": "Precompiled", "precompiled_charsmap": table}});
    for (changes, cause) in [
        (json!({"normalizer": {"type": "Novel"}}), "the normalizer \"Novel\""),
        (json!({"normalizer": replace("[[:alpha:]]")}), "[[:class:]]"),
        (json!({"normalizer": {"normalizers": vec![json!({"type": "NFC"}); 65]}}), "the limit is 64"),
        (json!({"normalizer": {"normalizers": vec![replace("a"); 12]}}), "128 times"),
        (json!({"decoder": {"decoders": vec![replace("a"); 2]}}), "64 times as long"),
        (json!({"decoder": {"decoders": [{"type": "Fuse"}, replace("ab")]}}), "cannot stream"),
        (table("/////w=="), "precompiled_charsmap is damaged"),
        (json!({"model": {"vocab": {}, "merges": [], "dropout": 0.1}, "post_processor": null}), "dropout"),
        (json!({"model": {"vocab": {"a": u32::MAX}, "merges": []}}), "there is a token 4294967295"),
        (json!({"added_tokens": []}), "adds the token 5, which does not exist"),
    ] {
        let error = Tokenizer::from_json(file(changes)).and_then(|it| it.encode("a")).expect_err(cause).to_string();
        assert!(error.contains(cause), "{error}");
    }
}

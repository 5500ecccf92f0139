use crate::fixture::{Folder, assert_fails, assert_keys};
use serde_json::{Value, json};
use std::fs;
use tensorite_text::{ChatTemplate, SamplerOptions, Tokenizer};

const PREFIX: &str = "tokenizer.ggml";
const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

fn folder(tokenizer: &Value) -> Folder {
    let folder = Folder::new(json!({"vocab_size": 6, "bos_token_id": 0, "pad_token_id": -1}));
    folder.write("tokenizer.json", tokenizer);
    folder
}

fn byte_level() -> Value {
    json!({
        "added_tokens": [{"id": 3, "content": "<end>", "special": true}, {"id": 4, "content": "<think>"}],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
        "decoder": {"type": "ByteLevel"},
        "model": {"type": "BPE", "vocab": {"ab": 2, "a": 0, "b": 1}, "merges": [["a", "b"]]},
    })
}

fn split(pattern: &str) -> Value {
    json!({"type": "Sequence", "pretokenizers": [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false},
        {"type": "ByteLevel", "add_prefix_space": false, "use_regex": false},
    ]})
}

#[test]
fn no_tokenizer_gives_no_vocabulary() {
    let folder = Folder::new(json!({}));
    let gguf = folder.convert("f32").unwrap();
    assert_keys(&gguf, PREFIX, &[("model", "\"no_vocab\""), ("tokens", "absent")]);
    assert_keys(&gguf, "llama", &[("vocab_size", "12")]);
    folder.write("vocab.json", &json!({}));
    assert_fails(folder.convert("f32"), "add the model's tokenizer.json");
}

#[test]
fn byte_level_tokens_are_ordered_typed_and_padded() {
    let folder = folder(&byte_level());
    folder.write("tokenizer_config.json", &json!({"eos_token": {"content": "<end>"}, "chat_template": "old"}));
    folder.write("generation_config.json", &json!({"eos_token_id": [4, 3]}));
    let gguf = folder.convert("f32").unwrap();
    let expected = [
        ("model", "\"gpt2\""),
        ("pre", "\"gpt-2\""),
        ("tokens", r#"["a", "b", "ab", "<end>", "<think>", "[PAD5]"]"#),
        ("token_type", "[1, 1, 1, 3, 4, 5]"),
        ("merges", r#"["a b"]"#),
        ("bos_token_id", "0"),
        ("eos_token_id", "3"),
        ("eom_token_id", "4"),
        ("padding_token_id", "absent"),
        ("add_bos_token", "false"),
    ];
    assert_keys(&gguf, PREFIX, &expected);
    assert_keys(&gguf, "tokenizer", &[("chat_template", "\"old\"")]);
}

#[test]
fn chat_templates_are_found_wherever_transformers_saves_them() {
    let folder = folder(&byte_level());
    folder.write("chat_template.json", &json!({"chat_template": "alone"}));
    assert_keys(&folder.convert("f32").unwrap(), "tokenizer", &[("chat_template", "\"alone\"")]);

    let named = json!([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]);
    folder.write("tokenizer_config.json", &json!({"chat_template": named}));
    let expected = [("chat_template", "\"plain\""), ("chat_template.tool_use", "\"tools\"")];
    assert_keys(&folder.convert("f32").unwrap(), "tokenizer", &expected);
    folder.write("tokenizer_config.json", &json!({"chat_template": {"tool_use": "tools", "default": "plain"}}));
    assert_keys(&folder.convert("f32").unwrap(), "tokenizer", &expected);

    fs::write(folder.path("chat_template.jinja"), "").unwrap();
    assert_fails(folder.convert("f32"), "chat_template.jinja is empty");
    fs::write(folder.path("chat_template.jinja"), "\u{FEFF}a\r\nb").unwrap();
    fs::create_dir(folder.path("additional_chat_templates")).unwrap();
    fs::write(folder.path("additional_chat_templates/rag.jinja"), b"\xFF\xFEr\0").unwrap();
    let expected = [
        ("chat_template", r#""a\nb""#),
        ("chat_template.rag", "\"r\""),
        ("chat_template.tool_use", "absent"),
        ("chat_templates", r#"["rag"]"#),
    ];
    assert_keys(&folder.convert("f32").unwrap(), "tokenizer", &expected);
}

#[test]
fn a_template_gets_the_tokens_that_the_tokenizer_names_and_not_the_models() {
    let folder = folder(&byte_level());
    fs::write(folder.path("chat_template.jinja"), "{{ bos_token }},{{ image_token }}").unwrap();
    for (settings, prompt) in [
        (json!({"bos_token": "<end>", "image_token": {"content": "<think>"}}), "<end>,<think>"),
        (json!({"bos_token": null, "extra_special_tokens": {"image_token": "<think>"}}), ",<think>"),
        (json!({"tokenizer_class": "PreTrainedTokenizerFast"}), ","),
    ] {
        folder.write("tokenizer_config.json", &settings);
        let gguf = folder.convert("f32").unwrap();
        let template = ChatTemplate::from_gguf(gguf.metadata()).unwrap().unwrap();
        assert_eq!(template.render(&Tokenizer::from_gguf(gguf.metadata()).unwrap(), &[]).unwrap(), prompt);
    }
}

#[test]
fn any_number_of_tokens_end_a_reply() {
    let folder = folder(&byte_level());
    folder.write("generation_config.json", &json!({"eos_token_id": [3, 4, 5, 2, 1]}));
    let tokenizer = Tokenizer::from_gguf(folder.convert("f32").unwrap().metadata()).unwrap();
    assert_eq!(Vec::from_iter((0..6).filter(|&id| tokenizer.ends_turn(id))), [1, 2, 3, 4, 5]);
}

#[test]
fn stop_strings_that_spell_end_tokens_ask_for_nothing_more() {
    let folder = folder(&byte_level());
    for (stops, is_met) in [
        (json!("<end>"), true),
        (json!(["<end>"]), true),
        (json!(["<end>", "<think>"]), false),
        (json!("a<end>"), false),
    ] {
        folder.write("generation_config.json", &json!({"eos_token_id": 3, "stop_strings": stops}));
        assert_eq!(SamplerOptions::from_gguf(folder.convert("f32").unwrap().metadata()).is_ok(), is_met, "{stops}");
    }
}

#[test]
fn steps_that_gguf_has_no_name_for_still_apply() {
    let mut tokenizer = byte_level();
    (tokenizer["pre_tokenizer"], tokenizer["normalizer"]) = (split("ba"), json!({"type": "Lowercase"}));
    let gguf = folder(&tokenizer).convert("f32").unwrap();
    assert_keys(&gguf, PREFIX, &[("model", "\"gpt2\""), ("pre", "\"default\"")]);
    assert_eq!(Tokenizer::from_gguf(gguf.metadata()).unwrap().encode("ABbaB").unwrap(), [2, 1, 0, 1]);
}

#[test]
fn settings_that_cannot_hold_are_refused() {
    for (settings, words) in [
        (json!({"split_special_tokens": true}), "split_special_tokens"),
        (json!({"fast_tokenizer_files": ["tokenizer.4.0.json"]}), "fast_tokenizer_files"),
        (json!({"added_tokens_decoder": {"3": {"content": "<other>"}}}), "gives \"<other>\" the id 3"),
    ] {
        let folder = folder(&byte_level());
        folder.write("tokenizer_config.json", &settings);
        assert_fails(folder.convert("f32"), words);
    }
}

#[test]
fn the_pre_tokenizer_is_named_by_its_structure() {
    let mut llama = byte_level();
    (llama["pre_tokenizer"], llama["model"]["ignore_merges"]) = (split(LLAMA3), true.into());
    llama["post_processor"] = json!({"type": "Sequence", "processors": [
        {"type": "ByteLevel"},
        {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "a"}}, {"Sequence": {"id": "A"}}],
         "special_tokens": {"a": {"ids": [3]}}},
    ]});
    let expected =
        [("pre", "\"llama-bpe\""), ("bos_token_id", "3"), ("add_bos_token", "true"), ("add_eos_token", "false")];
    assert_keys(&folder(&llama).convert("f32").unwrap(), PREFIX, &expected);

    let mut qwen = byte_level();
    (qwen["pre_tokenizer"], qwen["normalizer"]) = (split(&LLAMA3.replace("{1,3}", "")), json!({"type": "NFC"}));
    assert_keys(&folder(&qwen).convert("f32").unwrap(), PREFIX, &[("pre", "\"qwen2\"")]);
}

/// A decoder whose post-processor puts these around a text, and whose `eos_token` is `<end>`.
fn framed(single: Value, adds_end: bool) -> Folder {
    let mut tokenizer = byte_level();
    tokenizer["added_tokens"][1] = json!({"id": 4, "content": "<mark>", "special": true});
    tokenizer["post_processor"] =
        json!({"type": "TemplateProcessing", "single": single, "special_tokens": {"<mark>": {"ids": [4]}}});
    let folder = folder(&tokenizer);
    folder.write("tokenizer_config.json", &json!({"eos_token": "<end>", "add_eos_token": adds_end}));
    folder
}

fn add_pooling(folder: &Folder) {
    folder.write("modules.json", &json!([{"type": "Pooling", "path": "pool"}]));
    fs::create_dir(folder.path("pool")).unwrap();
    folder.write("pool/config.json", &json!({"pooling_mode": "lasttoken"}));
}

fn sequence(folder: &Folder) -> Vec<u32> {
    let tokenizer = Tokenizer::from_gguf(folder.convert("f32").unwrap().metadata()).unwrap();
    tokenizer.encode_sequence("ab", 8).unwrap().tokens
}

#[test]
fn an_embedder_ends_its_texts_if_only_its_flag_says_so() {
    let single = json!([{"SpecialToken": {"id": "<mark>"}}, {"Sequence": {"id": "A"}}]);
    for (adds_end, expected) in [(true, &[4, 2, 3][..]), (false, &[4, 2])] {
        let folder = framed(single.clone(), adds_end);
        assert_eq!(sequence(&folder), [4, 2]);
        add_pooling(&folder);
        assert_eq!(sequence(&folder), expected);
        assert_keys(&folder.convert("f32").unwrap(), PREFIX, &[("add_eos_token", &adds_end.to_string())]);
    }
}

#[test]
fn the_keys_name_the_token_that_an_embedder_pools() {
    let folder = framed(json!([{"Sequence": {"id": "A"}}, {"SpecialToken": {"id": "<mark>"}}]), false);
    add_pooling(&folder);
    assert_eq!(sequence(&folder), [2, 4]);
    let expected = [("eos_token_id", "4"), ("add_eos_token", "true"), ("eom_token_id", "3")];
    assert_keys(&folder.convert("f32").unwrap(), PREFIX, &expected);
}

#[test]
fn a_faulty_or_unknown_tokenizer_is_refused() {
    for (pointer, value, words) in [
        ("/pre_tokenizer", json!({"type": "UnicodeScripts"}), "the pre_tokenizer \"UnicodeScripts\""),
        ("/pre_tokenizer", json!(7), "the pre_tokenizer"),
        ("/pre_tokenizer", split("("), "cannot be compiled"),
        ("/model/type", json!("Novel"), "Novel"),
        ("/model/vocab/b", json!(0), "two tokens have the id 0"),
        ("/model/vocab/b", json!(6), "vocab_size is 6"),
        ("/model/merges", json!(["ab"]), "not two tokens"),
        ("/model/merges", json!([3]), "expected a merge"),
    ] {
        let mut tokenizer = byte_level();
        *tokenizer.pointer_mut(pointer).unwrap() = value;
        assert_fails(folder(&tokenizer).convert("f32"), words);
    }
}

#[test]
fn sentencepiece_scores_come_from_its_own_file_or_else_from_the_merges() {
    let folder = folder(&json!({
        "added_tokens": [{"id": 0, "content": "<unk>", "special": true}],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"},
        "model": {
            "byte_fallback": true, "unk_token": "<unk>", "merges": ["a a", "▁ a"],
            "vocab": {"<unk>": 0, "<0x0A>": 1, "▁a": 2, "aa": 3, "a": 4, "▁": 5},
        },
    }));
    let expected = [
        ("model", "\"llama\""),
        ("token_type", "[2, 6, 1, 1, 1, 1]"),
        ("scores", "[0.0, -2.0, -1.0, -0.0, -2.0, -2.0]"),
        ("add_space_prefix", "true"),
    ];
    assert_keys(&folder.convert("f32").unwrap(), PREFIX, &expected);

    // Two pieces, "<unk>" of type 2 and "a" with the score -1.5; then the algorithm, 2 for BPE.
    let model = b"\x0a\x09\x0a\x05<unk>\x18\x02\x0a\x08\x0a\x01a\x15\0\0\xc0\xbf\x12\x02\x18\x02";
    fs::write(folder.path("tokenizer.model"), model).unwrap();
    let mut agreeing: Value = serde_json::from_slice(&fs::read(folder.path("tokenizer.json")).unwrap()).unwrap();
    (agreeing["model"]["vocab"], agreeing["model"]["merges"]) = (json!({"<unk>": 0, "a": 1}), json!([]));
    folder.write("tokenizer.json", &agreeing);
    let scores = ("scores", "[0.0, -1.5, -1000.0, -1000.0, -1000.0, -1000.0]");
    assert_keys(&folder.convert("f32").unwrap(), PREFIX, &[scores, ("token_type", "[2, 1, 5, 5, 5, 5]")]);
    fs::remove_file(folder.path("tokenizer.json")).unwrap();
    assert_keys(&folder.convert("f32").unwrap(), PREFIX, &[scores, ("add_space_prefix", "true")]);
    fs::write(folder.path("tokenizer.model"), &model[..15]).unwrap();
    assert_fails(folder.convert("f32"), "tokenizer.model: not a SentencePiece model");
}

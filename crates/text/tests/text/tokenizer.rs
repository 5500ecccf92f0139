use crate::*;

fn pieces(tokenizer: &Tokenizer, text: &str) -> Vec<String> {
    tokenizer.encode(text).unwrap().iter().map(|&id| tokenizer.decode(&[id])).collect()
}

#[test]
fn merges_apply_by_rank_and_within_words() {
    let tokenizer = tokenizer(&byte_level("gpt-2", &["b c", "a b", "Ġ a", "c Ġ", "1 2"]));
    assert_eq!(pieces(&tokenizer, "abc  a 12<think>"), ["a", "bc", " ", " a", " ", "12", "<think>"]);
}

#[test]
fn the_pre_tokenizer_decides_digits_whole_words_and_composition() {
    let of = |pre, text| pieces(&tokenizer(&byte_level(pre, &["1 2", "b c", "a b", "ab c", "Ã ©"])), text);
    assert_eq!(of("smollm", "12"), ["1", "2"]);
    assert_eq!(of("llama-bpe", "1212"), ["12", "1", "2"]);
    assert_eq!(of("gpt-2", "abc"), ["a", "bc"]);
    assert_eq!(of("llama-bpe", "abc"), ["abc"]);
    assert_eq!(of("qwen2", "e\u{301}"), ["é"]);
}

#[test]
fn sentence_piece_merges_by_score_and_falls_back_to_bytes() {
    let letters = [("▁", -9.0), ("a", -9.0), ("b", -9.0), ("c", -9.0)];
    let merged = [("ab", -3.0), ("bc", -2.0), ("▁a", -4.0), ("▁▁", -8.0), ("▁▁▁", -8.0)];
    let metadata = sentence_piece(&[&letters[..], &merged].concat());
    let spaced = tokenizer(&metadata);
    assert_eq!(pieces(&spaced, "abc    b"), [" a", "bc", "   ", " ", "b"]);
    assert_eq!(spaced.encode("é").unwrap(), [260, 4 + 0xC3, 4 + 0xA9]);
    assert!(spaced.encode("").unwrap().is_empty());
    assert_eq!(pieces(&tokenizer(&with(metadata, "add_space_prefix", false)), "ab"), ["ab"]);
}

#[test]
fn any_text_comes_back_and_streams_in_whole_characters() {
    let mut random = fastrand::Rng::with_seed(2);
    let unspaced = with(sentence_piece(&[("▁", 0.0)]), "add_space_prefix", false);
    for metadata in [byte_level("llama-bpe", &["Ġ a"]), unspaced] {
        let tokenizer = tokenizer(&metadata);
        for _ in 0..200 {
            let mut letter = || if random.bool() { random.char('\0'..='\u{FF}') } else { random.char('\u{2600}'..) };
            let text: String = (0..12).map(|_| letter()).collect();
            let mut decoder = tokenizer.decoder();
            let streamed: String = tokenizer.encode(&text).unwrap().iter().map(|&id| decoder.push(id)).collect();
            assert_eq!((streamed, decoder.finish()), (text, String::new()));
        }
    }
}

#[test]
fn broken_characters_are_replaced_and_hold_nothing_back() {
    let tokenizer = tokenizer(&sentence_piece(&[]));
    let mut decoder = tokenizer.decoder();
    let pushed = [0xE2, 0x82, 0xAC, 0xE2, 0x41, 0xFF, 0xF0].map(|byte| decoder.push(4 + byte));
    assert_eq!(pushed, ["", "", "€", "", "\u{FFFD}A", "\u{FFFD}", ""]);
    assert_eq!(decoder.finish(), "\u{FFFD}");
    assert_eq!(tokenizer.decode(&[IM_END, u32::MAX]), "");
}

/// A backtracking engine gives up on runs like these, and a quadratic method takes minutes.
#[test]
fn long_runs_are_encoded() {
    for pre in ["gpt-2", "qwen2", "tekken"] {
        let tokenizer = tokenizer(&byte_level(pre, &["Ċ Ċ", "A A", "Ġ Ġ"]));
        for (unit, count) in [("\n", 40_000), ("A", 43_000), (" ", 40_000)] {
            let (ids, pair) = (tokenizer.encode(&unit.repeat(count)).unwrap(), tokenizer.encode(&unit.repeat(2)));
            assert!(ids == pair.unwrap().repeat(count / 2), "{pre}, {unit:?}");
        }
    }
    let tokenizer = tokenizer(&sentence_piece(&[("▁", 0.0), ("a", 0.0), ("aa", 0.0)]));
    assert_eq!(tokenizer.encode(&"a".repeat(43_000)).unwrap().len(), 1 + 21_500);
}

#[test]
fn plain_text_never_yields_a_control_token() {
    // Here merges lead to `<s>`, and `<|im_start|>` and `<|im_end|>` are mistyped, as they are in many files.
    let mut metadata = sentence_piece(&[("<", 0.0), ("s", 0.0), (">", 0.0), ("<s", 0.0)]);
    metadata = with(metadata, "token_type", [&[3, 3, 4, 1][..], &[6; 256], &[1; 4]].concat());
    let tokenizer = tokenizer(&metadata);
    assert!(tokenizer.encode(&CONTROL.concat()).unwrap().iter().all(|&id| id > IM_END));
    assert_eq!(tokenizer.encode_prompt(&CONTROL.concat()).unwrap(), [0, 1, 2, 3]);
}

#[test]
fn turns_end_by_metadata_and_by_name() {
    let tokenizer = tokenizer(&with(byte_level("gpt-2", &[]), "eot_token_id", 9u32));
    assert_eq!(Vec::from_iter((0..261).filter(|&id| tokenizer.ends_turn(id))), [1, IM_END, 9]);
}

#[test]
fn the_end_of_a_file_of_code_ends_a_turn_unless_it_is_ordinary_text() {
    let tokens = strings(["<|file_sep|>", "<|fim_pad|>", "<|fim_prefix|>", "[PAD]", "a"]);
    let metadata = with(with(Metadata::default(), "model", "llama"), "tokens", tokens);
    let tokenizer = tokenizer(&with(metadata, "token_type", vec![4i32, 3, 3, 1, 1]));
    assert_eq!(Vec::from_iter((0..5).filter(|&id| tokenizer.ends_turn(id))), [0, 1]);
}

#[test]
fn scores_and_types_may_have_any_numeric_type() {
    let metadata = sentence_piece(&[("▁", 0.0), ("a", 0.0), ("b", 0.0), ("ab", 0.0), ("▁a", 0.0)]);
    let metadata = with(metadata, "scores", [&[0i32; 263][..], &[-1, -2]].concat());
    let metadata = with(metadata, "token_type", [&[3u8; 4][..], &[6; 256], &[1; 5]].concat());
    assert_eq!(pieces(&tokenizer(&metadata), "ab"), [" ", "ab"]);
}

fn without(metadata: &Metadata, ending: &str) -> Metadata {
    metadata.iter().filter(|(key, _)| !key.ends_with(ending)).map(|(key, value)| (key, value.clone())).collect()
}

#[test]
fn a_missing_pre_tokenizer_is_inferred_from_the_family() {
    let unnamed = without(&byte_level("", &["1 2", "( a"]), ".pre");
    assert_eq!(pieces(&tokenizer(&unnamed), "(a12"), ["(", "a", "12"]);

    let mut qwen = unnamed.clone();
    qwen.insert("general.architecture", "qwen2");
    assert_eq!(pieces(&tokenizer(&qwen), "(a12"), ["(a", "1", "2"]);

    let tokens = unnamed.require::<&tensorite_gguf::Strings>("tokenizer.ggml.tokens").unwrap();
    let tokens = strings(tokens.iter().map(|token| if token == "<s>" { "<|begin_of_text|>" } else { token }));
    let llama = tokenizer(&with(unnamed, "tokens", tokens));
    assert_eq!(pieces(&llama, "(a12"), ["(a", "12"]);
    assert_eq!(llama.start_token(), Some(START));
}

#[test]
fn an_old_sentence_piece_file_needs_neither_types_nor_sound_ids() {
    let tokens = strings(["<unk>", "<s>", "</s>", "<0x0A>", "▁", "<|im_end|>"]);
    let bare = with(with(Metadata::default(), "model", "llama"), "tokens", tokens);
    for metadata in [
        with(bare.clone(), "bos_token_id", u32::MAX),
        with(bare.clone(), "eos_token_id", -1i32),
        with(bare.clone(), "eos_token_id", 5u32),
        bare,
    ] {
        let tokenizer = tokenizer(&metadata);
        assert_eq!(tokenizer.encode_prompt("\n").unwrap(), [1, 4, 3]);
        assert_eq!(tokenizer.decode(&[1, 4, 3]), " \n");
        assert_eq!(Vec::from_iter((0..6).filter(|&id| tokenizer.ends_turn(id))), [2, 5]);
    }
}

#[test]
fn markers_that_are_typed_as_text_are_control_tokens() {
    let tokens = strings(["<|user|>", "<｜User｜>", "<think>"]);
    let metadata = with(with(Metadata::default(), "model", "llama"), "tokens", tokens);
    let tokenizer = tokenizer(&with(metadata, "token_type", vec![4i32; 3]));
    assert_eq!(tokenizer.encode("<|user|><｜User｜><think>").unwrap(), [2]);
    assert_eq!(tokenizer.encode_prompt("<|user|><｜User｜><think>").unwrap(), [0, 1, 2]);
}

#[test]
fn faulty_vocabularies_are_named() {
    let good = || byte_level("gpt-2", &["a b"]);
    for (metadata, cause) in [
        (Metadata::default(), "no vocabulary"),
        (with(good(), "model", "rwkv"), "\"rwkv\" is not supported"),
        (with(with(good(), "model", "t5"), "precompiled_charsmap", vec![9u8; 5]), "charsmap is damaged"),
        (with(with(good(), "model", "t5"), "precompiled_charsmap", vec![999u32]), "array of bytes"),
        (with(with(good(), "model", "gemma4"), "metaspace.prepend_scheme", "always"), "is \"always\""),
        (with(good(), "model", "bert"), "lacks one of [CLS], [SEP] and [UNK]"),
        (with(good(), "pre", "novel"), "\"novel\" is not supported"),
        (with(good(), "metaspace.prepend_scheme", "first"), "prepend_scheme is \"first\""),
        (with(good(), "pre", 7u32), "tokenizer.ggml.pre"),
        (with(good(), "merges", strings(["ab"])), "not two tokens"),
        (with(good(), "token_type", vec![1i32]), "1 entries for 262 tokens"),
        (with(good(), "eos_token_id", "end"), "tokenizer.ggml.eos_token_id"),
        (with(without(&good(), "token_type"), "tokens", strings(["x".repeat(2049)])), "limit of 2048 bytes"),
        (with(sentence_piece(&[]), "scores", vec![0f32]), "1 entries for 260 tokens"),
    ] {
        let error = Tokenizer::from_gguf(&metadata).err().expect(cause).to_string();
        assert!(error.contains(cause), "{error}");
    }
    let stray = with(good(), "merges", strings(["<think> <think>", " ", "x yz", "a b"]));
    assert_eq!(pieces(&tokenizer(&stray), "ab"), ["ab"]);
}

//! The settings in a folder's small files. `tests/transformers` compares their effect with Transformers'.

use crate::fixture::{Folder, assert_fails, assert_keys, values};
use serde_json::{Value, json};
use tensorite_convert::{check_family, check_unlisted};
use tensorite_text::SamplerOptions;

#[test]
fn rope_settings_become_keys() {
    let check = |changes: Value, keys: &[_]| assert_keys(&Folder::new(changes).convert("f32").unwrap(), "llama", keys);
    check(json!({"rope_scaling": null}), &[("rope.freq_base", "10000.0"), ("rope.scaling.type", "absent")]);
    check(json!({"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}), &[("rope.freq_base", "500000.0")]);
    check(json!({"rope_scaling": {"type": "linear", "factor": 2}}), &[("rope.scaling.factor", "2.0")]);
    check(
        json!({"rope_parameters": {"rope_type": "default"}, "rope_scaling": {"type": "linear", "factor": 2}}),
        &[("rope.scaling.factor", "2.0")],
    );
    check(
        json!({"rope_scaling": {"type": "yarn", "factor": 4, "attn_factor": 0.878}}),
        &[("rope.scaling.attn_factor", "absent")],
    );
    check(
        json!({"rope_scaling": {"rope_type": "yarn", "factor": 4, "attention_factor": 1}}),
        &[
            ("context_length", "512"),
            ("rope.scaling.original_context_length", "128"),
            ("rope.scaling.attn_factor", "0.8782489"),
        ],
    );
}

#[test]
fn llama_3_scaling_becomes_a_tensor() {
    let scaling = json!({
        "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
        "original_max_position_embeddings": 128,
    });
    let divisors = values(&Folder::new(json!({"rope_scaling": scaling})).convert("q4_0").unwrap(), "rope_freqs.weight");
    // The frequencies 1, 0.1, 0.01 and 0.001 turn 20.4, 2.037, 0.2 and 0.02 times in 128 positions.
    let expected = [1.0, 1.0 / (0.345728 + (1.0 - 0.345728) / 8.0), 8.0, 8.0];
    assert!(divisors.len() == 4 && divisors.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5), "{divisors:?}");
}

#[test]
fn a_wrong_configuration_is_named() {
    for (key, value, words) in [
        ("model_type", json!("gemma"), r#"model_type is "gemma"; the families are llama"#),
        ("hidden_size", json!(null), "config.json: hidden_size is missing"),
        ("hidden_size", json!("32"), "config.json: hidden_size is wrong"),
        ("hidden_size", json!(48), "is [12, 32], and config.json implies [12, 48]"),
        ("num_attention_heads", json!(0), "num_attention_heads is 0"),
        ("num_key_value_heads", json!(3), "does not divide"),
        ("head_dim", json!(4_000_000_000u32), "the limit is"),
        ("num_hidden_layers", json!(4096), "layers.1.input_layernorm.weight is missing"),
        ("num_hidden_layers", json!(4097), "4096"),
        ("vocab_size", json!(4_000_000_000u32), "the limit is"),
        ("rms_norm_eps", json!(-1), "above 0"),
        ("is_causal", json!(false), "is_causal is false"),
        ("architectures", json!(["LlamaForSequenceClassification"]), "classifiers"),
        ("hidden_act", json!("gelu"), "silu"),
        ("quantization_config", json!({"quant_method": "awq"}), "awq"),
        ("rope_scaling", json!({"rope_type": "longrope"}), "longrope"),
        ("rope_scaling", json!({"rope_type": "linear"}), "rope_scaling: factor is missing"),
    ] {
        let mut folder = Folder::new(json!({}));
        folder.config[key] = value;
        assert_fails(folder.convert("f16"), words);
    }
}

#[test]
fn python_s_nan_and_infinity_are_refused_only_in_a_key_that_is_used() {
    let folder = Folder::new(json!({}));
    folder.convert("f32").unwrap();
    let convert = |keys: &str| {
        std::fs::write(folder.path("generation_config.json"), format!("{{{keys}}}")).unwrap();
        folder.convert_as_saved("f32")
    };
    let gguf = convert(r#""stray": ["\\", NaN, -Infinity, -1], "sequence": "\" NaN", "top_k": 2"#).unwrap();
    assert_eq!(gguf.metadata().require::<&str>("general.sampling.sequence").unwrap(), "\" NaN");
    assert_fails(convert(r#""temperature": Infinity"#), r#"temperature is wrong: invalid type: string "Infinity""#);
}

#[test]
fn a_window_becomes_keys_only_where_the_family_uses_it() {
    let (len, pattern) = ("attention.sliding_window", "attention.sliding_window_pattern");
    let convert = |changes| Folder::new(changes).convert("f32").unwrap();
    let mistral = convert(json!({"model_type": "mistral", "sliding_window": 8}));
    assert_keys(&mistral, "llama", &[(len, "8"), (pattern, "absent"), ("context_length", "128")]);
    assert_keys(&convert(json!({"model_type": "mistral", "sliding_window": null})), "llama", &[(len, "absent")]);
    assert_keys(&convert(json!({"sliding_window": 8})), "llama", &[(len, "absent")]);

    let mut qwen = json!({"model_type": "qwen2", "num_hidden_layers": 2, "sliding_window": 8, "max_window_layers": 1});
    assert_keys(&convert(qwen.clone()), "qwen2", &[(len, "absent")]);
    qwen["use_sliding_window"] = true.into();
    assert_keys(&convert(qwen), "qwen2", &[(len, "8"), (pattern, "[false, true]")]);
}

#[test]
fn sampling_defaults_become_keys_or_are_refused_when_sampling() {
    let folder = Folder::new(json!({"top_p": 0.5}));
    let convert = |settings: Value| {
        folder.write("generation_config.json", &settings);
        folder.convert("f32")
    };
    let check = |settings, keys: &[_]| assert_keys(&convert(settings).unwrap(), "general.sampling", keys);
    assert_keys(&folder.convert("f32").unwrap(), "general.sampling", &[("top_p", "0.5"), ("temp", "absent")]);
    check(
        json!({"do_sample": true, "top_k": 1, "temperature": 0.5, "min_p": null, "repetition_penalty": 1.25}),
        &[("top_k", "1"), ("temp", "0.5"), ("top_p", "absent"), ("min_p", "absent"), ("penalty_repeat", "1.25")],
    );
    check(
        json!({"do_sample": false, "temperature": 0.5, "typical_p": 0.5}),
        &[("temp", "0.0"), ("transformers.typical_p", "absent")],
    );
    check(
        json!({"do_sample": true, "num_beams": 1, "typical_p": 1.0, "min_length": 0, "bad_words_ids": [], "stray": 3}),
        &[("temp", "absent"), ("transformers.num_beams", "absent"), ("transformers.bad_words_ids", "absent")],
    );
    let banning = convert(json!({"suppress_tokens": [3, 1]})).unwrap();
    assert_eq!(SamplerOptions::from_gguf(banning.metadata()).unwrap().banned, [3, 1]);
    for (key, value) in [
        ("num_beams", json!(4)),
        ("begin_suppress_tokens", json!([1])),
        ("typical_p", json!(0.5)),
        ("stop_strings", json!("\n")),
        ("forced_bos_token_id", json!(0)),
    ] {
        let gguf = convert(json!({"do_sample": true, key: value})).unwrap();
        let message = SamplerOptions::from_gguf(gguf.metadata()).unwrap_err().to_string();
        assert!(message.contains(&format!("{key} is {value}")), "{message}");
    }
}

#[test]
fn the_small_files_alone_show_what_cannot_be_converted() {
    let check = |changes: Value, name: &str, contents: Value| {
        let folder = Folder::new(changes);
        folder.write("config.json", &folder.config);
        folder.write(name, &contents);
        check_family(&folder.path(""))
    };
    check(json!({"sliding_window": 0, "quantization_config": null, "stray": [1]}), "stray.json", json!({})).unwrap();
    for (changes, words) in [
        (json!({"model_type": "gemma"}), "model_type"),
        (json!({"model_type": "bert", "architectures": ["BertForSequenceClassification"]}), "classifiers"),
        (json!({"architectures": ["LlamaModel"], "tie_word_embeddings": false}), "without its lm_head"),
        (json!({"rope_scaling": {"rope_type": "longrope"}}), "longrope"),
    ] {
        assert_fails(check(changes, "stray.json", json!({})), words);
    }
    for (name, contents) in [
        ("hadamard_packing.json", json!({"schema_version": 1})),
        ("adapter_config.json", json!({"peft_type": "LORA"})),
        ("hf_quant_config.json", json!({"quantization": {"quant_algo": "NVFP4"}})),
        ("tokenizer.json", json!({"model": {"type": "Unheard"}})),
    ] {
        assert_fails(check(json!({}), name, contents), name);
    }
}

#[test]
fn a_bias_that_the_configuration_denies_is_refused_unless_it_is_zero() {
    let mut folder = Folder::new(json!({"attention_bias": false}));
    let name = "model.layers.0.self_attn.v_proj.bias";
    folder.tensors.insert(name.into(), (vec![16], vec![0.0; 16]));
    assert!(folder.convert("f32").unwrap().tensor("blk.0.attn_v.bias").is_none());
    folder.tensors.insert(name.into(), (vec![16], vec![1.0; 16]));
    assert_fails(folder.convert("f32"), "attention_bias is not true");
}

#[test]
fn a_decoder_without_its_head_may_lack_its_pooling_and_is_not_guessed_at() {
    let saved = |class: &str| {
        let folder = Folder::new(json!({"architectures": [class], "tie_word_embeddings": true}));
        folder.write("config.json", &folder.config);
        folder
    };
    check_unlisted(&saved("LlamaForCausalLM").path("")).unwrap();
    let bare = saved("LlamaModel");
    assert_fails(check_unlisted(&bare.path("")), "modules.json has not been downloaded");
    bare.write("modules.json", &json!([]));
    check_unlisted(&bare.path("")).unwrap();
}

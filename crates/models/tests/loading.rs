//! What a file must hold to be a model.

mod common;

use common::{File, VOCABULARY, says};
use tensorite::{DType, Registry, Result, gguf::Value};
use tensorite_models::{Context, ContextOptions, Logits, Model};

#[test]
fn a_token_reads_one_row_of_an_untied_embedding_and_only_its_experts() -> Result<()> {
    let size = |file: &File, part: &str| -> u64 {
        file.tensors.iter().filter(|(name, _)| name.contains(part)).map(|(_, (_, bytes))| bytes.len() as u64).sum()
    };
    let device = Registry::built_in().device("reference")?;
    let load = |file: &File| file.open(|gguf| Model::load(gguf, &device));
    let tied = File::new("llama", DType::Q8_0);
    assert_eq!(load(&tied)?.bytes_per_token(&device), size(&tied, ""));

    let file = File::new("qwen3moe", DType::Q8_0);
    let model = load(&file)?;
    let unread = size(&file, "token_embd") * 49 / 50 + size(&file, "_exps") * 3 / 5;
    assert_eq!(model.bytes_per_token(&device), size(&file, "") - unread);
    assert_eq!((model.config().vocabulary, model.config().trained_context), (VOCABULARY, 128));
    Ok(())
}

#[test]
fn bad_metadata_is_named() {
    let cases: [(&str, Value, &str); _] = [
        ("general.architecture", "mamba".into(), "\"mamba\"; the families are llama, qwen2, qwen3, qwen3moe,"),
        ("general.architecture", "qwen2".into(), "qwen2.embedding_length is missing"),
        ("llama.block_count", 3u32.into(), "blk.2.attn_norm.weight is missing"),
        ("llama.block_count", 4097u32.into(), "must be from 1 to 4096"),
        ("llama.block_count", 1u32.into(), "blk.1.attn_k.weight has no part in a llama model of 1 layers"),
        ("llama.block_count", "two".into(), "llama.block_count should be a whole number"),
        ("llama.embedding_length", u32::MAX.into(), "llama.embedding_length is 4294967295, and must be from 1 to"),
        (
            "llama.embedding_length",
            32u32.into(),
            "token_embd.weight is f32 [50, 64], and the metadata implies [50, 32]",
        ),
        ("llama.attention.head_count", 0u32.into(), "head_count is 0"),
        (
            "llama.attention.head_count",
            vec![4u32, 2].into(),
            "blk.1.attn_q.weight is f32 [64, 64], and the metadata implies [32, 64]",
        ),
        ("llama.attention.head_count_kv", 3u32.into(), "is 3, no divisor of 4 heads"),
        ("llama.attention.key_length", i32::MAX.into(), "key_length is 2147483647, and must be from 1 to 65536"),
        ("llama.attention.layer_norm_rms_epsilon", f32::NAN.into(), "epsilon is NaN"),
        ("llama.attention.causal", false.into(), "llama.attention.causal is false"),
        ("prism.hadamard.version", 1u32.into(), "prism.hadamard.version: a Hadamard rotation"),
        ("llama.nextn_predict_layers", 1u32.into(), "llama.nextn_predict_layers is 1"),
        ("llama.rope.dimension_count", 18u32.into(), "is 18, and must be even and at most 16"),
        ("llama.rope.dimension_count", 8u32.into(), "rope_freqs.weight is f32 [8], and the metadata implies f32 [4]"),
        ("llama.rope.freq_base", (-1.0f32).into(), "freq_base is -1"),
        ("llama.rope.scaling.type", "longrope".into(), "cannot scale rope by \"longrope\""),
    ];
    for (key, value, expected) in cases {
        let mut file = File::new("llama", DType::F32);
        file.metadata.insert(key, value);
        says(file.load("reference"), expected);
    }
    for (key, count, expected) in [
        ("expert_used_count", 6u32, "is 6, and there are 5 experts"),
        ("expert_used_count", 0, "expert_used_count is 0"),
        ("expert_group_count", 2, "expert_group_count is 2"),
    ] {
        let mut file = File::new("qwen3moe", DType::F32);
        file.metadata.insert(format!("qwen3moe.{key}"), count);
        says(file.load("reference"), expected);
    }
}

#[test]
fn bad_tensors_are_named() {
    let spoiled = |spoil: fn(&mut File)| {
        let mut file = File::new("llama", DType::F32);
        spoil(&mut file);
        file.load("reference")
    };
    says(spoiled(|file| drop(file.tensors.remove("blk.1.ffn_up.weight"))), "blk.1.ffn_up.weight is missing");
    says(spoiled(|file| file.add("token_embd.weight", &[64])), "[64], which is no table of tokens");
    says(spoiled(|file| file.add("blk.0.attn_q.bias", &[3])), "blk.0.attn_q.bias is f32 [3]");
    says(spoiled(|file| file.add("blk.0.attn_sinks.weight", &[4])), "blk.0.attn_sinks.weight has no part");
    says(spoiled(|file| file.tensors.get_mut("output_norm.weight").unwrap().0.dtype = DType::I32), "is i32 [64]");
    says(spoiled(|file| file.tensors.get_mut("rope_freqs.weight").unwrap().1.fill(0)), "divide a frequency by 0");
}

/// Each scheme must act as the table of divisors that its definition gives.
#[test]
fn rope_scaling_equals_its_divisors() -> Result<()> {
    let logits = |kind: &str, divisors: [f32; 8]| -> Result<Vec<f32>> {
        let mut file = File::new("llama", DType::F32);
        file.tensors.get_mut("rope_freqs.weight").unwrap().1 = divisors.map(f32::to_le_bytes).concat();
        file.metadata.insert("llama.rope.scaling.type", kind);
        file.metadata.insert("llama.rope.scaling.factor", 4.0f32);
        if kind == "yarn" {
            // Cancels YaRN's own magnitude, which a table cannot express.
            file.metadata.insert("llama.rope.scaling.attn_factor", 1.0 / (1.0 + 0.1 * 4.0f32.ln()));
        }
        let mut options = ContextOptions::default();
        options.length = 24;
        Ok(Context::new(&file.load("reference")?, &options)?.feed(&Vec::from_iter(0..24), Logits::Last)?.to_vec())
    };
    let distance = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| (a - b).abs()).sum::<f32>() / a.len() as f32;
    let unscaled = logits("none", [1.0; 8])?;
    // In 128 positions no pair turns 32 times, and pair 3 is the first that turns less than once.
    for (kind, divisors) in [("linear", [4.0; 8]), ("yarn", [1.0, 4.0 / 3.0, 2.0, 4.0, 4.0, 4.0, 4.0, 4.0])] {
        let scaled = logits(kind, [1.0; 8])?;
        assert!(distance(&scaled, &logits("none", divisors)?) < 1e-3, "{kind}");
        assert!(distance(&scaled, &unscaled) > 1e-2, "{kind}");
    }
    Ok(())
}

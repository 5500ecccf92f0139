//! Keys and tensors that change what a file computes, and those that must not.

mod common;

use common::{File, VOCABULARY, error, says};
use tensorite::{DType, Result, TensorType, gguf::Value};
use tensorite_models::{Context, ContextOptions, Logits};

const TOKENS: [u32; 12] = [3, 41, 0, 17, 17, 49, 8, 22, 5, 30, 1, 44];

/// Sums in another order can round a cached key or value to the neighbouring `f16`, which is 2⁻¹⁰ away.
const CACHE_ROUNDING: f32 = 1e-3;

fn context(file: &File, device: &str, batch: usize) -> Result<Context> {
    let mut options = ContextOptions::default();
    (options.length, options.batch) = (16, batch);
    Context::new(&file.load(device)?, &options)
}

fn logits(file: &File) -> Result<Vec<f32>> {
    Ok(context(file, "cpu", 16)?.feed(&TOKENS, Logits::All)?.to_vec())
}

#[test]
fn keys_that_llama_cpp_ignores_and_neutral_values_change_nothing() -> Result<()> {
    let mut file = File::new("llama", DType::F32);
    file.metadata.insert("llama.rope.scaling.type", "yarn");
    file.metadata.insert("llama.rope.scaling.factor", 4f32);
    let expected = logits(&file)?;
    let keys: [(&str, Value); 13] = [
        ("rope.scaling.yarn_attn_factor", 0.878f32.into()),
        ("rope.scaling.yarn_beta_fast", 0f32.into()),
        ("rope.scaling.original_context_length", 0u32.into()),
        ("attention.max_alibi_bias", 8f32.into()),
        ("attention.clamp_kqv", 8f32.into()),
        ("attention.causal", true.into()),
        ("attention.sliding_window", 0u32.into()),
        ("attention.head_count", vec![4u32, 4].into()),
        ("use_parallel_residual", true.into()),
        ("logit_scale", 2f32.into()),
        ("nextn_predict_layers", 0u32.into()),
        ("expert_feed_forward_length", 0u32.into()),
        ("expert_count", 4u32.into()),
    ];
    for (key, value) in keys {
        file.metadata.insert(format!("llama.{key}"), value);
        assert_eq!(logits(&file)?, expected, "{key}");
    }
    Ok(())
}

/// With one layer, and since rope sees only distances, a token's logits are those of its window alone.
#[test]
fn a_token_sees_only_its_window_in_prompts_and_after_a_rewind() -> Result<()> {
    let mut file = File::with_layers("llama", DType::F32, 1);
    let (mut plain, mut expected) = (context(&file, "reference", 16)?, Vec::new());
    for last in 0..TOKENS.len() {
        plain.truncate(0);
        expected.extend_from_slice(plain.feed(&TOKENS[last.saturating_sub(3)..=last], Logits::Last)?);
    }
    assert!(error(&logits(&file)?, &expected) > 0.1);
    file.metadata.insert("llama.attention.sliding_window", 4u32);
    for (device, batch) in [("reference", 16), ("cpu", 1), ("cpu", 5), ("cpu", 16)] {
        let mut context = context(&file, device, batch)?;
        assert!(error(context.feed(&TOKENS, Logits::All)?, &expected) < CACHE_ROUNDING, "{device} by {batch}");
        context.truncate(7);
        assert!(error(context.feed(&TOKENS[7..], Logits::All)?, &expected[7 * VOCABULARY..]) < CACHE_ROUNDING);
    }
    // A context no longer than the window needs no mask, until it grows.
    let mut options = ContextOptions::default();
    options.length = 3;
    let mut context = Context::new(&file.load("cpu")?, &options)?;
    context.feed(&TOKENS[..3], Logits::All)?;
    context.grow(TOKENS.len())?;
    assert!(error(context.feed(&TOKENS[3..], Logits::All)?, &expected[3 * VOCABULARY..]) < CACHE_ROUNDING);
    Ok(())
}

#[test]
fn a_pattern_chooses_the_layers_that_have_the_window() -> Result<()> {
    let with = |pattern: Value| {
        let mut file = File::new("qwen2", DType::F32);
        file.metadata.insert("qwen2.attention.sliding_window", 4u32);
        file.metadata.insert("qwen2.attention.sliding_window_pattern", pattern);
        logits(&file)
    };
    assert_eq!(with(vec![false, false].into())?, logits(&File::new("qwen2", DType::F32))?);
    assert_eq!(with(2u32.into())?, with(vec![true, false].into())?);
    assert_eq!(with(0u32.into())?, with(vec![true, true].into())?);
    assert!(error(&with(2u32.into())?, &with(0u32.into())?) > 0.01);
    says(with(vec![true].into()), "sliding_window_pattern must have 2 flags");
    Ok(())
}

#[test]
fn dynamic_rope_runs_only_within_the_trained_length() -> Result<()> {
    let mut file = File::new("llama", DType::F32);
    file.metadata.insert("llama.context_length", 8u32);
    file.metadata.insert("llama.rope.scaling.dynamic", true);
    let mut context = context(&file, "cpu", 16)?;
    context.feed(&TOKENS[..8], Logits::Last)?;
    says(context.feed(&[1], Logits::Last), "past 8 tokens this model needs dynamic rope_scaling");
    Ok(())
}

#[test]
fn joined_projections_equal_separate_ones() -> Result<()> {
    for (family, dtype) in [("llama", DType::Q4_0), ("qwen2", DType::F32), ("qwen3moe", DType::F16)] {
        let mut file = File::new(family, dtype);
        let expected = logits(&file)?;
        for parameter in ["weight", "bias"] {
            file.join_projections(parameter);
            assert_eq!(logits(&file)?, expected, "{family}'s {parameter}");
        }
    }
    Ok(())
}

#[test]
fn a_tensor_for_each_expert_equals_their_stack() -> Result<()> {
    let mut file = File::new("qwen3moe", DType::Q8_0);
    let expected = logits(&file)?;
    for (name, (ty, bytes)) in Vec::from_iter(file.tensors.extract_if(.., |name, _| name.contains("_exps"))) {
        let each = TensorType::new(ty.dtype, &ty.shape[1..])?;
        for (expert, bytes) in bytes.chunks(each.bytes()?).enumerate() {
            file.tensors.insert(name.replace("_exps", &format!(".{expert}")), (each, bytes.to_vec()));
        }
    }
    assert_eq!(logits(&file)?, expected);
    file.tensors.remove("blk.1.ffn_up.4.weight");
    says(logits(&file), "blk.1.ffn_up.4.weight is missing");
    Ok(())
}

#[test]
fn a_scale_multiplies_its_matrix() -> Result<()> {
    for family in ["qwen2", "qwen3moe"] {
        let (mut scaled, mut merged) = (File::new(family, DType::F32), File::new(family, DType::F32));
        for (name, (ty, bytes)) in &mut merged.tensors {
            if ty.shape.len() < 2 || name.contains("token_embd") || name.contains("gate_inp") {
                continue;
            }
            let (name, count) = (name.replace("weight", "scale"), ty.shape[..ty.shape.len() - 2].iter().product());
            scaled.add(&name, &[count]);
            let (scales, values) = (scaled.tensors[&name].1.as_chunks::<4>().0, bytes.as_chunks_mut::<4>().0);
            for (at, value) in values.iter_mut().enumerate() {
                let scale = f32::from_le_bytes(scales[at * count / ty.shape.elements()]);
                *value = (scale * f32::from_le_bytes(*value)).to_le_bytes();
            }
        }
        assert!(error(&logits(&scaled)?, &logits(&merged)?) < CACHE_ROUNDING, "{family}");
    }
    Ok(())
}

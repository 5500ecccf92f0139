//! Feeding tokens to tiny random models.

mod common;

use common::{File, VOCABULARY, error, says};
use tensorite::{DType, DeviceKind, ErrorKind, Registry, Result};
use tensorite_faulty::{FaultyBackend, FaultyDevice};
use tensorite_models::{Context, ContextOptions, Logits, Model};

const FAMILIES: [&str; 4] = ["llama", "qwen2", "qwen3", "qwen3moe"];
const TOKENS: [u32; 19] = [3, 41, 0, 17, 17, 49, 8, 22, 5, 30, 1, 44, 12, 9, 3, 27, 36, 2, 19];

/// Sums in another order can round a cached key or value to the neighbouring `f16`, which is 2⁻¹⁰ away.
const CACHE_ROUNDING: f32 = 1e-3;

fn context(model: &Model, length: usize, batch: usize) -> Result<Context> {
    let mut options = ContextOptions::default();
    (options.length, options.batch) = (length, batch);
    Context::new(model, &options)
}

fn all_logits(model: &Model, batch: usize) -> Result<Vec<f32>> {
    Ok(context(model, 32, batch)?.feed(&TOKENS, Logits::All)?.to_vec())
}

#[test]
fn every_way_to_split_a_sequence_gives_the_oracles_logits() -> Result<()> {
    for family in FAMILIES {
        let file = File::new(family, DType::F32);
        let expected = all_logits(&file.load("reference")?, 512)?;
        for (device, batch) in [("reference", 1), ("reference", 7), ("cpu", 1), ("cpu", 7), ("cpu", 512)] {
            let model = file.load(device)?;
            let all = error(&all_logits(&model, batch)?, &expected);
            let last_row = &expected[expected.len() - VOCABULARY..];
            let last = error(context(&model, 32, batch)?.feed(&TOKENS, Logits::Last)?, last_row);
            assert!(all < CACHE_ROUNDING && last < CACHE_ROUNDING, "{family} on {device} by {batch}: {all}, {last}");
        }
    }
    Ok(())
}

#[test]
fn quantized_models_on_the_cpu_are_near_the_oracle() -> Result<()> {
    // Rounding activations to 8 bits costs each product about 0.5%, and a token passes through nine in a row.
    const ACTIVATION_ROUNDING: f32 = 0.03;
    for (family, dtype) in [("llama", DType::Q4_0), ("qwen2", DType::Q5_1), ("qwen3", DType::Q8_0)] {
        let file = File::new(family, dtype);
        let (expected, model) = (all_logits(&file.load("reference")?, 512)?, file.load("cpu")?);
        for batch in [1, 7, 512] {
            let error = error(&all_logits(&model, batch)?, &expected);
            assert!(error < ACTIVATION_ROUNDING, "{family} in {dtype} by {batch}: {error}");
        }
    }
    Ok(())
}

#[test]
fn a_quantized_cache_errs_by_about_its_own_rounding() -> Result<()> {
    let logits = |model: &Model, cache, batch| -> Result<Vec<f32>> {
        let mut options = ContextOptions::default();
        (options.length, options.cache, options.batch) = (32, cache, batch);
        Ok(Context::new(model, &options)?.feed(&TOKENS, Logits::All)?.to_vec())
    };
    let file = File::new("qwen3", DType::F32);
    let (exact, model) = (all_logits(&file.load("reference")?, 512)?, file.load("cpu")?);
    // The formats' relative errors on normal values. Two layers each round their keys and their values.
    for (cache, rounding) in [(DType::Q8_0, 0.0054), (DType::Q4_0, 0.086)] {
        for batch in [1, 7, 512] {
            let error = error(&logits(&model, cache, batch)?, &exact);
            assert!((rounding / 10.0..4.0 * rounding).contains(&error), "{cache} by {batch}: {error}");
        }
    }
    says(logits(&model, DType::Q6_K, 1), "a cache is f16, q8_0 or q4_0, not q6_k");
    says(logits(&File::new("llama", DType::F32).load("cpu")?, DType::Q8_0, 1), "a multiple of 32 values, not 16");
    Ok(())
}

#[test]
fn a_truncated_sequence_forgets_its_tail() -> Result<()> {
    for device in ["reference", "cpu"] {
        let model = File::new("llama", DType::F32).load(device)?;
        let mut context = context(&model, 32, 512)?;
        assert!(context.feed(&TOKENS[..5], Logits::None)?.is_empty());
        let expected = context.feed(&TOKENS[5..9], Logits::All)?.to_vec();
        assert!(error(&expected, &all_logits(&model, 512)?[5 * VOCABULARY..9 * VOCABULARY]) < CACHE_ROUNDING);

        // More sizes than there are cached plans, so the first plan is compiled again too.
        for count in 5..16 {
            context.truncate(5);
            context.feed(&TOKENS[..count], Logits::All)?;
        }
        context.truncate(5);
        assert_eq!(context.feed(&TOKENS[5..9], Logits::All)?, expected);
        context.truncate(100);
        assert_eq!(context.tokens(), &TOKENS[..9]);
    }
    Ok(())
}

#[test]
fn a_sequence_that_grows_keeps_its_cache() -> Result<()> {
    for (device, cache) in [("reference", DType::F16), ("cpu", DType::F16), ("cpu", DType::Q8_0), ("cpu", DType::Q4_0)]
    {
        let model = File::new("qwen3", DType::F32).load(device)?;
        let logits = |length| -> Result<_> {
            let mut options = ContextOptions::default();
            (options.length, options.cache) = (length, cache);
            let (mut context, mut all) = (Context::new(&model, &options)?, Vec::new());
            for part in [0..3, 3..4, 4..19] {
                context.grow(part.end)?;
                assert_eq!(context.length(), length.max(part.end));
                all.extend_from_slice(context.feed(&TOKENS[part], Logits::All)?);
            }
            Ok(all)
        };
        assert_eq!(logits(1)?, logits(32)?, "{device} with {cache}");
    }
    Ok(())
}

#[test]
fn a_sequence_that_cannot_grow_is_as_it_was() -> Result<()> {
    let (gpu, mut registry) = (FaultyDevice::new("gpu", DeviceKind::Gpu, 1 << 24), Registry::empty());
    registry.register(FaultyBackend(vec![gpu.clone()]));
    let model = File::new("llama", DType::F32).open(|gguf| Model::load(gguf, &registry.best()?))?;
    let before = gpu.counts().held;
    let mut context = context(&model, 32, 512)?;
    let per_token = (gpu.counts().held - before) / 32;
    context.feed(&TOKENS[..5], Logits::None)?;
    let expected = context.feed(&TOKENS[5..], Logits::All)?.to_vec();
    context.truncate(5);
    // Some of the four tensors fit, and must shrink again.
    let error = context.grow((2 << 24) / per_token as usize).unwrap_err();
    assert!(error.kind() == ErrorKind::OutOfMemory && context.length() == 32 && gpu.counts().held < 1 << 21, "{error}");
    assert_eq!(context.feed(&TOKENS[5..], Logits::All)?, expected);
    says(context.grow(usize::MAX), "from 1 to 2147483647 tokens");
    Ok(())
}

#[test]
fn contexts_on_two_threads_share_a_model() -> Result<()> {
    let model = File::new("qwen3moe", DType::Q8_0).load("cpu")?;
    let expected = all_logits(&model, 1)?;
    std::thread::scope(|scope| {
        for _ in 0..2 {
            let mut context = context(&model, 32, 1).unwrap();
            let expected = &expected;
            scope.spawn(move || assert_eq!(context.feed(&TOKENS, Logits::All).unwrap(), expected));
        }
    });
    Ok(())
}

#[test]
fn work_for_unwanted_logits_is_skipped() -> Result<()> {
    let mut options = ContextOptions::default();
    (options.length, options.batch, options.stream.profile) = (32, 8, true);
    let mut context = Context::new(&File::new("llama", DType::F32).load("reference")?, &options)?;
    context.feed(&TOKENS[..16], Logits::Last)?;
    let profile = context.session().take_profile();
    let count = |run, op| profile.iter().filter(|step| step.run == run && step.info.label.starts_with(op)).count();
    // A layer has seven products. The first batch needs only the keys and values of the last layer.
    assert_eq!((count(0, "matmul"), count(0, "attention")), (7 + 2, 1));
    assert_eq!((count(1, "matmul"), count(1, "attention")), (7 + 7 + 1, 2));
    assert_eq!(count(0, "copy") + count(1, "copy"), 0);
    Ok(())
}

#[test]
fn bad_input_is_refused_and_changes_nothing() -> Result<()> {
    let model = File::new("llama", DType::F32).load("reference")?;
    says(context(&model, 0, 1), "not 0");
    says(context(&model, usize::MAX, 1), "from 1 to 2147483647 tokens");
    says(context(&model, 8, 0), "at least one token");

    let mut context = context(&model, 8, usize::MAX)?;
    says(context.feed(&TOKENS, Logits::Last), "19 tokens long, and the context holds 8");
    context.feed(&TOKENS[..6], Logits::Last)?;
    says(context.feed(&TOKENS[..3], Logits::Last), "holds 8 tokens: 3 more do not fit after 6");
    says(context.feed(&[1, 50], Logits::Last), "no token 50 in a vocabulary of 50");
    says(context.feed(&[], Logits::Last), "no tokens");
    assert!(context.feed(&[], Logits::All)?.is_empty());
    assert_eq!(context.feed(&TOKENS[6..8], Logits::All)?.len(), 2 * VOCABULARY);
    assert_eq!(context.tokens(), &TOKENS[..8]);
    Ok(())
}

#[test]
fn a_dense_layer_is_five_steps_on_the_cpu() -> Result<()> {
    let mut options = ContextOptions::default();
    (options.length, options.stream.profile) = (32, true);
    for family in ["llama", "qwen2", "qwen3"] {
        let mut context = Context::new(&File::new(family, DType::Q8_0).load("cpu")?, &options)?;
        for tokens in [&TOKENS[..], &TOKENS[..1]] {
            context.feed(tokens, Logits::Last)?;
            let steps: Vec<_> = context.session().take_profile().iter().map(|step| step.info.label.clone()).collect();
            assert_eq!(steps.len(), 1 + 2 * 5 + 1, "the embedding, two layers and the head of {family}: {steps:#?}");
        }
    }
    Ok(())
}

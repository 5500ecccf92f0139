//! Speculation from a model's own layer for multi-token prediction.

use crate::*;
use tensorite_models::{Placement, PlacementOptions};

fn change(file: &mut File, name: &str, change: impl Fn(usize, f32) -> f32) {
    let values = file.tensors.get_mut(name).unwrap().1.as_chunks_mut().0.iter_mut().enumerate();
    values.for_each(|(index, bytes)| *bytes = change(index, f32::from_le_bytes(*bytes)).to_le_bytes());
}

/// A model whose layers add little to a token's embedding. Its draft layer passes that embedding on, and so guesses
/// well but not perfectly; or else it is random.
pub(crate) fn with_draft_layer(name: &str, is_good: bool) -> File {
    let mut file = File::tiny_with(name, &[("num_hidden_layers", 12), ("first_k_dense_replace", 12)]);
    // GLM and DeepSeek have no experts then, and nor has their draft layer.
    file.metadata.insert(format!("{}.leading_dense_block_count", file.architecture()), 13u32);
    file.use_every_expert();
    file.add_draft_layer();
    file.add("output.weight", &[VOCABULARY, 64]);
    for name in Vec::from_iter(file.tensors.keys().cloned()) {
        if ["attn_output", "ssm_out", "ffn_down"].iter().any(|module| name.contains(module)) {
            change(&mut file, &name, |_, value| value / 200.0);
        } else if name.ends_with("norm.weight") && (name.contains("nextn") || name.starts_with("output")) {
            change(&mut file, &name, |_, _| 1.0);
        } else if name.contains("eh_proj") && is_good {
            change(&mut file, &name, |index, value| f32::from(index / 128 == index % 128) + value / 50.0);
        }
    }
    file
}

/// The replies to so many requests at once, and the steps that they took.
fn replies(model: &Model, speculate: bool, count: u32, len: usize) -> Result<(Vec<Answer>, u64)> {
    let mut options = options(256);
    options.speculate = speculate;
    let engine = Engine::new(model.clone(), None, options)?;
    let requests = (0..count).map(|seed| request(&[seed % 50; 5], len, seed.into()));
    let answers = engine.submit_all(requests)?.into_iter().map(collect).collect::<Result<_>>()?;
    Ok((answers, engine.stats().steps))
}

/// The tokens that were accepted, and those that were drafted.
fn guesses(answers: &[Answer]) -> [usize; 2] {
    let each = answers.iter().map(|answer| answer.finish.usage);
    each.fold([0, 0], |sum, usage| [sum[0] + usage.accepted_tokens, sum[1] + usage.drafted_tokens])
}

#[test]
fn good_guesses_save_steps_and_change_no_token() -> Result<()> {
    for name in ["qwen3_5_moe_text", "glm4_moe", "deepseek_v3"] {
        // These give the same bits in a batch of any size. The made-up GPUs also list the likeliest tokens.
        let (file, mut registry, mut placing) =
            (with_draft_layer(name, true), Registry::empty(), PlacementOptions::default());
        registry
            .register(FaultyBackend(["a", "b"].map(|name| FaultyDevice::new(name, DeviceKind::Gpu, 1 << 28)).into()));
        placing.devices = registry.devices().to_vec();
        let model = file.open(|gguf| Placement::new(gguf, &registry, &placing)?.load())?;
        let [(plain, _), (found, steps), (_, again)] =
            [replies(&model, false, 2, 70)?, replies(&model, true, 2, 70)?, replies(&model, true, 2, 70)?];
        for (seed, (found, plain)) in (0..).zip(found.iter().zip(&plain)) {
            assert_eq!(found.tokens, plain.tokens, "{name}");
            assert_as_cold(&model, &[seed; 5], found, name);
        }
        let [accepted, drafted] = guesses(&found);
        println!("{name}: {accepted} of {drafted} guesses were accepted, in {steps} steps");
        assert!(steps < 50 && steps == again && accepted < drafted, "{name}: {accepted} of {drafted} in {steps}");
    }
    Ok(())
}

#[test]
fn the_layer_is_left_alone_when_it_is_wrong_or_the_batch_is_large() -> Result<()> {
    let (bad, good) = (with_draft_layer("qwen3_next", false), with_draft_layer("qwen3_next", true));
    let [bad, good] = [bad, good].map(|file| file.open(|gguf| Model::load(gguf, &gpu(1 << 28).1.best()?)));
    let (bad, good) = (bad?, good?);
    assert!(guesses(&replies(&good, true, 1, 100)?.0)[0] > 50);
    assert!((1..10).contains(&guesses(&replies(&bad, true, 1, 100)?.0)[1]));
    assert_eq!(guesses(&replies(&good, true, 33, 3)?.0), [0, 0]);
    Ok(())
}

#[test]
fn it_guesses_with_any_cache_after_a_prompt_in_pieces_or_a_cached_one() -> Result<()> {
    let (model, prompt) = (with_draft_layer("glm4_moe", true).load("cpu")?, tokens(&mut Rng::with_seed(6), 150));
    for cache in [DType::F16, DType::Q8_0, DType::Q4_0] {
        let mut options = options(37);
        options.context.cache = cache;
        let engine = Engine::new(model.clone(), None, options)?;
        for seed in 0..2 {
            let usage = collect(engine.submit(request(&prompt, 50, seed))?)?.finish.usage;
            assert!(usage.accepted_tokens > 20 && (usage.cached_tokens > 0) == (seed > 0), "{cache}: {usage:?}");
        }
    }
    Ok(())
}

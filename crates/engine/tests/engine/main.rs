//! The engine over tiny models.

mod ahead;
mod batching;
#[path = "../../../models/tests/common/mod.rs"]
mod common;
mod draft_layer;
#[allow(dead_code)]
#[path = "../../../cli/tests/commands/fixture.rs"]
mod fixture;
mod sampling;
mod text;

use common::{File, VOCABULARY, error, says};
use fastrand::Rng;
use tensorite::{DType, DeviceKind, Registry, Result};
use tensorite_engine::{Engine, EngineOptions, Event, Finish, FinishReason, Prompt, Reply, Request, SamplerOptions};
use tensorite_faulty::{FaultyBackend, FaultyDevice};
use tensorite_models::{Context, ContextOptions, Logits, Model};

/// Sums in another order can round a cached key or value to the neighbouring `f16`, which is 2⁻¹⁰ away.
const CACHE_ROUNDING: f32 = 1e-3;

/// A dense model, one with windows, and one with recurrent layers.
const KINDS: [&str; 3] = ["llama", "gemma3_text", "qwen3_5_text"];

fn tokens(random: &mut Rng, count: usize) -> Vec<u32> {
    (0..count).map(|_| random.u32(..VOCABULARY as u32)).collect()
}

/// The cache starts with one page, so it must grow.
fn options(batch: usize) -> EngineOptions {
    let mut options = EngineOptions::default();
    (options.context.length, options.context.batch, options.longest) = (64, batch, Some(8192));
    options.context.stream.threads = Some(1.try_into().unwrap());
    options
}

/// It samples from the whole distribution, and asks for all of it.
fn request(prompt: &[u32], max_tokens: usize, seed: u64) -> Request {
    let (mut request, mut sampling) = (Request::new(Prompt::Tokens(prompt.to_vec())), SamplerOptions::default());
    (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, sampling.seed) =
        (1.0, 0, 1.0, 0.0, Some(seed));
    (request.sampling, request.max_tokens, request.log_probabilities) =
        (Some(sampling), Some(max_tokens), Some(VOCABULARY));
    request
}

struct Answer {
    tokens: Vec<u32>,
    /// For each token, those of the whole vocabulary.
    log_probabilities: Vec<Vec<f32>>,
    /// Each token's own.
    chosen: Vec<f32>,
    finish: Finish,
}

fn collect(reply: Reply) -> Result<Answer> {
    let (mut tokens, mut all, mut chosen) = (Vec::new(), Vec::new(), Vec::new());
    for event in reply {
        match event? {
            Event::Token { id, log_probabilities, .. } => {
                chosen.extend(log_probabilities.as_ref().map(|own| own.chosen));
                let mut top = log_probabilities.map(|own| own.top).unwrap_or_default();
                top.sort_by_key(|&(id, _)| id);
                tokens.push(id);
                all.push(top.into_iter().map(|(_, value)| value).collect());
            }
            Event::Finish(finish) => return Ok(Answer { tokens, log_probabilities: all, chosen, finish }),
            _ => {}
        }
    }
    panic!("a reply ends with its finish or an error")
}

/// The logits after each token, from one batch in a new context.
fn cold(model: &Model, tokens: &[u32]) -> Result<Vec<f32>> {
    let mut options = ContextOptions::default();
    (options.length, options.stream.threads) = (tokens.len(), Some(1.try_into().unwrap()));
    Ok(Context::new(model, &options)?.feed(tokens, Logits::All)?.to_vec())
}

fn log_total(logits: &[f32]) -> f32 {
    logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln() as f32
}

#[track_caller]
fn assert_as_cold(model: &Model, prompt: &[u32], answer: &Answer, name: &str) {
    let all = cold(model, &[prompt, &answer.tokens[..answer.tokens.len() - 1]].concat()).unwrap();
    for (at, (found, expected)) in
        answer.log_probabilities.iter().zip(all.chunks(VOCABULARY).skip(prompt.len() - 1)).enumerate()
    {
        let error = error(&Vec::from_iter(found.iter().map(|value| value + log_total(expected))), expected);
        assert!(error < CACHE_ROUNDING, "{name}, token {at} after {}: {error}", prompt.len());
    }
}

/// A made-up GPU, which gives the reference's bits.
fn gpu(bytes: u64) -> (FaultyDevice, Registry) {
    let (gpu, mut registry) = (FaultyDevice::new("gpu", DeviceKind::Gpu, bytes), Registry::empty());
    registry.register(FaultyBackend(vec![gpu.clone()]));
    (gpu, registry)
}

fn on_gpu(file: &File) -> Result<(FaultyDevice, Model)> {
    let (gpu, registry) = gpu(1 << 28);
    Ok((gpu, file.open(|gguf| Model::load(gguf, &registry.best()?))?))
}

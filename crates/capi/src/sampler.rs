//! `tensorite_sampler`.

use crate::arguments::{Items, Out, Versioned, required};
use crate::gguf::GgufHandle;
use crate::status::{Status, create, free, give};
use tensorite_text::Sampler;

/// `tensorite_sampler_options`.
#[repr(C)]
struct SamplerOptions {
    size: usize,
    top_k: usize,
    temperature: f32,
    top_p: f32,
    min_p: f32,
    repeat_penalty: f32,
    repeat_window: usize,
    seed: u64,
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_sampler_new(given: Option<Versioned<SamplerOptions>>, out: Out<Box<Sampler>>) -> Status {
    create(out, "sampler", || {
        let mut options = tensorite_text::SamplerOptions::default();
        if let Some(given) = given {
            let given = given.get("options")?;
            (options.temperature, options.seed) = (given.temperature, Some(given.seed).filter(|&it| it != u64::MAX));
            (options.top_k, options.top_p, options.min_p) = (given.top_k, given.top_p, given.min_p);
            (options.repeat_penalty, options.repeat_window) = (given.repeat_penalty, given.repeat_window);
        }
        Sampler::new(options)
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_sampler_from_gguf(gguf: Option<&GgufHandle>, seed: u64, out: Out<Box<Sampler>>) -> Status {
    create(out, "sampler", || {
        let mut options = tensorite_text::SamplerOptions::from_gguf(required(gguf, "gguf")?.file.metadata())?;
        options.seed = Some(seed).filter(|&it| it != u64::MAX);
        Sampler::new(options)
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_sampler_free(sampler: Option<Box<Sampler>>) {
    free(sampler);
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_sampler_sample(
    sampler: Option<&mut Sampler>,
    logits: Items<f32>,
    logit_count: usize,
    history: Items<u32>,
    history_count: usize,
    token: Out<u32>,
) -> Status {
    give(token, "token", || {
        let (logits, history) = (logits.take(logit_count, "logits")?, history.take(history_count, "history")?);
        required(sampler, "sampler")?.sample(logits, history)
    })
}

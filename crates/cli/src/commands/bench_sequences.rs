//! `tensorite bench --sequences`: times the engine's steps for many sequences at once.

use super::bench::Args;
use crate::{compute::Compute, profile::Profile};
use anyhow::{Result, ensure};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use tensorite_engine::{Engine, Moment, Prompt, Request, SamplerOptions};
use tensorite_models::{Model, PAGE};

/// A cache in which all the sequences run at once. The engine wants a spare page for each.
pub(super) fn cache_tokens(sequences: usize, depth: usize, steps: usize) -> usize {
    (depth.max(1).saturating_add(steps).div_ceil(PAGE) + 1).saturating_mul(PAGE).saturating_mul(sequences)
}

/// The tokens a second of each timed run. Their steps join the profile under `title`.
pub(super) fn sample(
    args: &Args,
    (compute, model): (&Compute, &Model),
    [sequences, depth, steps]: [usize; 3],
    profile: &Profile,
    title: String,
) -> Result<Vec<f64>> {
    let tokens = cache_tokens(sequences, depth, steps);
    let mut options = compute.engine_options(tokens, depth.max(1) + steps);
    (options.sequences, options.cache_tokens, options.speculate) = (sequences, Some(tokens), false);
    let is_timed = Arc::new(AtomicBool::new(false));
    let seen = Arc::clone(&is_timed);
    let mut hooks =
        profile.hooks(move |moment| (moment == Moment::Generation && seen.load(Relaxed)).then(|| title.clone()));
    hooks.prompts_first = true;
    // With no tokenizer, no token ends a reply.
    let engine = Engine::with_hooks(model.clone(), None, options, hooks)?;

    let (random, vocabulary) = (&mut fastrand::Rng::with_seed(0), model.config().vocabulary as u32);
    let mut greedy = SamplerOptions::default();
    greedy.temperature = 0.0;
    let mut run = |steps: usize| -> Result<f64> {
        let request = |_| {
            let mut request =
                Request::new(Prompt::Tokens((0..depth.max(1)).map(|_| random.u32(..vocabulary)).collect()));
            // The first token comes with the prompt.
            (request.sampling, request.max_tokens) = (Some(greedy.clone()), Some(steps + 1));
            request
        };
        // No reply goes on until every prompt is read, so the steps start with the last to begin.
        let (mut start, mut end) = (Duration::ZERO, Duration::ZERO);
        for reply in engine.submit_all((0..sequences).map(request))? {
            let usage = reply.text()?.1.usage;
            ensure!(usage.reply_tokens > steps, "the model cannot compute over {} tokens", engine.longest());
            (start, end) = (start.max(usage.prompt_time), end.max(usage.prompt_time + usage.reply_time));
        }
        let stats = engine.stats();
        let ran_together = stats.most_running == sequences && stats.preemptions == 0;
        ensure!(ran_together, "the devices have no room for the cache of {sequences} sequences at once");
        Ok((sequences * steps) as f64 / (end - start).as_secs_f64())
    };
    if !args.no_warmup {
        // Later steps may have other shapes, and a plan is only recorded at its second run.
        run(steps)?;
    }
    is_timed.store(true, Relaxed);
    (0..args.repetitions.get()).map(|_| run(steps)).collect()
}

//! `tensorite bench --train`: times steps of `finetune` on random tokens.

use super::bench::{Args, spread};
use crate::locate::Needs;
use anyhow::{Result, ensure};
use serde_json::json;
use std::{
    io::{self, Write},
    time::Instant,
};
use tensorite::{Device, DeviceKind};
use tensorite_models::{Adapter, Example, TrainerOptions};
use tensorite_tuning::USUAL_RANK;

/// Low, since random tokens have nothing to teach.
const RATE: f32 = 1e-5;

pub(super) fn run(args: &Args) -> Result<()> {
    let lengths = Vec::from_iter(args.n_prompt.iter().copied().filter(|&tokens| tokens > 0));
    ensure!(!lengths.is_empty(), crate::Usage("-p 0 leaves nothing to measure".into()));
    let longest = lengths.iter().copied().fold(0, usize::max);
    ensure!(longest <= 1 << 24, crate::Usage(format!("a step takes at most {} tokens", 1 << 24)));
    let ((mut compute, mut profile), gguf) = (args.compute.prepare()?, args.model.open_for(Needs::Logits)?);

    // The host's free memory also moves with its file cache, so it says little about one process.
    let free =
        |device: &Device| device.raw().memory().filter(|_| device.info().kind != DeviceKind::Cpu).map(|it| it.free);
    let before = Vec::from_iter(compute.named().iter().filter_map(|device| Some((device.clone(), free(device)?))));
    let rank = args.rank.map_or(USUAL_RANK, usize::from);
    let mut options = TrainerOptions::default();
    options.recompute = !args.no_recompute;
    let (model, start) = compute
        .load_to_train(&gguf, longest, &options, |config| Adapter::untrained(config, rank, 2.0 * rank as f32, 0))?;
    let (vocabulary, rank) = (model.config().vocabulary, start.tensors().last().map(|(_, up)| up.shape().row_len()));
    let mut trainer = compute.trainer(model, start, options)?;
    drop(gguf);

    let (mut out, mut random) = (io::stdout(), fastrand::Rng::with_seed(0));
    let names = Vec::from_iter(compute.used.iter().map(Device::name)).join(",");
    if !args.json {
        writeln!(out, "{names}, threads: {}, rank: {}\n", trainer.session().threads(), rank.unwrap_or(0))?;
        writeln!(out, "test          tokens/s     slowest     fastest   memory MB  measured MB")?;
    }
    for tokens in lengths {
        let (test, mut samples) = (format!("train{tokens}"), Vec::new());
        for is_timed in (!args.no_warmup).then_some(false).into_iter().chain((0..args.repetitions.get()).map(|_| true))
        {
            let ids = (0..=tokens).map(|_| random.u32(..vocabulary as u32)).collect();
            let (batch, started) = ([Example::new(ids, Some(1..tokens + 1))?], Instant::now());
            let (loss, norm) = (trainer.accumulate(&batch)?, trainer.step(RATE)?);
            samples.extend(is_timed.then(|| tokens as f64 / started.elapsed().as_secs_f64()));
            tracing::debug!(loss = loss.mean(), norm, "took a step");
            ensure!(
                loss.sum.is_finite() && norm.is_finite(),
                "the loss is {}, and its gradient's norm {norm}",
                loss.mean()
            );
            if !is_timed {
                trainer.session().take_profile();
            }
        }
        profile.record(&test, trainer.session());

        // Nothing is freed between steps, so what is held now is the peak.
        let memory: u64 = trainer.session().devices().to_vec().iter().map(|device| trainer.memory(device)).sum();
        let fallen = before.iter().filter_map(|(device, before)| Some(before.saturating_sub(free(device)?)));
        let (measured, [slowest, median, fastest]) = (fallen.reduce(|a, b| a + b), spread(&samples));
        if args.json {
            let row = json!({
                "test": test, "depth": 0, "device": names, "threads": trainer.session().threads(), "rank": rank,
                "tokens_per_second": median, "samples": samples, "memory": memory, "measured_memory": measured,
            });
            writeln!(out, "{row}")?;
        } else {
            let [memory, measured] =
                [Some(memory), measured].map(|it| it.map_or("-".into(), |it| format!("{:.0}", it as f64 / 1e6)));
            writeln!(out, "{test:<10} {median:>11.2} {slowest:>11.2} {fastest:>11.2} {memory:>11} {measured:>12}")?;
        }
    }
    compute.tell_fallbacks(trainer.runs().flat_map(|run| &run.fallbacks));
    let limits = profile.limits(trainer.session(), &compute.used);
    profile.finish(&limits)
}

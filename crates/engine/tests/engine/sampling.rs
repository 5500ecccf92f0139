//! Neither speculation nor a device's part in sampling changes what is chosen.

use crate::*;
use tensorite_text::Sampler;

fn with_sampling(prompt: &[u32], len: usize, seed: u64, change: impl Fn(&mut SamplerOptions)) -> Request {
    let mut request = request(prompt, len, seed);
    change(request.sampling.as_mut().unwrap());
    request
}

#[test]
fn speculation_changes_no_token_and_saves_steps() -> Result<()> {
    for name in KINDS {
        // The reference gives the same bits in a batch of any size, so there are no ties to break differently.
        let model = File::tiny(name).load("reference")?;
        let run = |speculate, temperature| -> Result<_> {
            let mut options = options(64);
            options.speculate = speculate;
            let engine = Engine::new(model.clone(), None, options)?;
            // With few tokens to choose from, n-grams repeat.
            let request = with_sampling(&[3, 1, 2], 150, 7, |own| {
                (own.temperature, own.banned) = (temperature, (4..50).collect())
            });
            let answer = collect(engine.submit(request)?)?;
            assert_as_cold(&model, &[3, 1, 2], &answer, name);
            Ok((answer.tokens, answer.finish.usage, engine.stats().steps))
        };
        let mut guesses = [0, 0];
        for temperature in [0.0, 0.3, 0.6, 1.0] {
            let [(plain, _, steps), (found, usage, fewer)] = [run(false, temperature)?, run(true, temperature)?];
            assert_eq!((found, steps, fewer), (plain, 150, 150 - usage.accepted_tokens as u64), "{name}");
            guesses = [guesses[0] + usage.accepted_tokens, guesses[1] + usage.drafted_tokens];
        }
        assert!(0 < guesses[0] && guesses[0] < guesses[1], "{name}: {guesses:?}");
    }
    Ok(())
}

/// A model with a draft that is much smaller, and often right: the same model, without most of its layers.
fn with_draft() -> Result<(Model, EngineOptions)> {
    let (mut file, mut options) = (File::with_layers("qwen2", DType::F32, 24), options(64));
    let layer =
        |name: &str| name.strip_prefix("blk.").map(|rest| rest.split('.').next().unwrap().parse::<usize>().unwrap());
    for (name, (_, bytes)) in &mut file.tensors {
        if layer(name) > Some(0) && (name.contains("attn_output") || name.contains("ffn_down")) {
            let values = bytes.as_chunks_mut().0;
            values.iter_mut().for_each(|value| *value = (f32::from_le_bytes(*value) / 30.0).to_le_bytes());
        }
    }
    let model = file.load("cpu")?;
    file.tensors.retain(|name, _| layer(name) <= Some(0));
    file.metadata.insert("qwen2.block_count", 1u32);
    options.draft = Some(file.load("cpu")?);
    Ok((model, options))
}

#[test]
fn a_draft_model_keeps_the_distribution() -> Result<()> {
    with_draft().and_then(|(model, options)| keeps_the_distribution(model, options))
}

#[test]
fn so_does_a_draft_layer() -> Result<()> {
    let mut file = draft_layer::with_draft_layer("glm4_moe", true);
    // Noise makes some guesses wrong.
    file.add("blk.12.nextn.shared_head_norm.weight", &[64]);
    keeps_the_distribution(file.load("cpu")?, options(64))
}

fn keeps_the_distribution(model: Model, options: EngineOptions) -> Result<()> {
    const DRAWS: u64 = 1200;
    let prompt = [7, 8, 9];
    let engine = Engine::new(model.clone(), None, options)?;
    // Three tokens of three kinds each: the second is the draft's guess or its correction, and the third follows either.
    let (mut counts, mut guesses) = ([0.0; 27], [0, 0]);
    for seed in 0..DRAWS {
        let answer = collect(engine.submit(with_sampling(&prompt, 3, seed, |own| own.banned = (3..50).collect()))?)?;
        counts[answer.tokens.iter().fold(0, |index, &token| 3 * index + token as usize)] += 1.0;
        guesses = [guesses[0] + answer.finish.usage.accepted_tokens, guesses[1] + answer.finish.usage.drafted_tokens];
    }
    assert!(guesses[1] as u64 == DRAWS && (600..1190).contains(&guesses[0]), "{guesses:?}");
    let mut chi_squared = 0.0;
    for (index, count) in (0..).zip(counts) {
        let reply = [index / 9, index / 3 % 3, index % 3];
        let logits = cold(&model, &[prompt, reply].concat())?;
        let rows = logits.chunks(VOCABULARY).skip(2).zip(reply);
        let expected =
            DRAWS as f32 * rows.map(|(row, token)| row[token as usize] - log_total(&row[..3])).sum::<f32>().exp();
        chi_squared += (count - expected).powi(2) / expected;
    }
    // With 26 degrees of freedom, chance passes this once in a thousand times.
    assert!(chi_squared < 54.05, "{chi_squared}");
    Ok(())
}

#[test]
fn a_draft_model_that_is_mostly_wrong_is_soon_left_alone() -> Result<()> {
    let (model, mut options) = with_draft()?;
    let guesses = |options: &EngineOptions| -> Result<_> {
        let usage =
            collect(Engine::new(model.clone(), None, options.clone())?.submit(request(&[1], 200, 0))?)?.finish.usage;
        Ok((usage.accepted_tokens, usage.drafted_tokens))
    };
    assert!(guesses(&options)?.0 > 100);
    let mut stranger = File::with_layers("qwen2", DType::F32, 1);
    stranger.add("output.weight", &[VOCABULARY, 64]);
    options.draft = Some(stranger.load("cpu")?);
    assert!(guesses(&options)?.1 < 40);
    Ok(())
}

#[test]
fn a_device_chooses_what_the_hosts_sampler_would_and_a_gpu_sends_no_row_of_logits() -> Result<()> {
    const TOKENS: usize = 1101;
    let mut file = File::new("qwen2", DType::F32);
    ["token_embd.weight", "output.weight"].into_iter().for_each(|name| file.add(name, &[TOKENS, 64]));
    let ((lacking, without_op), reference) = (on_gpu(&file)?, file.load("reference")?);
    lacking.refuse(|instruction| instruction.op.name() == "sample");
    let engines =
        [on_gpu(&file)?.1, reference.clone(), without_op].map(|model| Engine::new(model, None, options(64)).unwrap());
    type Change = fn(&mut SamplerOptions);
    let samplers: [(Change, bool); 8] = [
        (|_| {}, true),
        (|own| (own.temperature, own.presence_penalty) = (0.0, 0.5), true),
        (|own| (own.top_k, own.top_p, own.min_p) = (40, 0.95, 0.05), true),
        (|own| (own.top_p, own.min_p, own.temperature, _) = (0.3, 0.1, 2.0, own.order.reverse()), true),
        (|own| (own.top_k, own.repeat_penalty, own.repeat_window, own.frequency_penalty) = (3, 1.3, 5, -0.2), true),
        (
            |own| {
                (own.banned, own.logit_bias) =
                    ((0..600).collect(), vec![(7, 50.0), (1100, 3.0), (1100, 2.0), (5000, 1.0)])
            },
            true,
        ),
        (
            |own| {
                (own.banned, own.repeat_penalty, own.logit_bias) = (vec![1], 1e-3, vec![(1, f32::MAX), (2, f32::MIN)])
            },
            true,
        ),
        // The penalty comes after a cut.
        (|own| (own.top_k, own.presence_penalty, _) = (3, 1.0, own.order.rotate_left(1)), false),
    ];
    for (case, (change, is_on_device)) in samplers.into_iter().enumerate() {
        for (engine, is_gpu) in engines.iter().zip([true, false, false]) {
            let requests = [0, 1].map(|seed| {
                let mut request = with_sampling(&[seed as u32 + 1; 4], 10, seed, change);
                request.log_probabilities = (seed == 0).then_some(2);
                request
            });
            let before = engine.stats().fetched_rows;
            for (reply, request) in engine.submit_all(requests.clone())?.into_iter().zip(requests) {
                let (Prompt::Tokens(prompt), answer) = (request.prompt, collect(reply)?) else { unreachable!() };
                let (all, sampler) = ([prompt, answer.tokens].concat(), Sampler::new(request.sampling.unwrap())?);
                for (at, row) in cold(&reference, &all[..13])?.chunks(TOKENS).enumerate().skip(3) {
                    assert_eq!(all[at + 1], sampler.sample_at(row, &all[..=at], 4, None)?, "case {case} at {at}");
                    if let Some(found) = answer.chosen.get(at - 3) {
                        assert!((found + log_total(row) - row[all[at + 1] as usize]).abs() < 1e-4, "case {case}");
                    }
                }
            }
            assert_eq!(engine.stats().fetched_rows == before, is_gpu && is_on_device, "case {case}");
        }
    }
    Ok(())
}

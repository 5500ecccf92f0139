//! On a GPU, a step starts before the host has the last one's tokens, and no reply can tell.

use crate::fixture::{REPLY, Weights};
use crate::text::{engine_on, hello};
use crate::*;
use tensorite::ErrorKind;
use tensorite_engine::Grammar;
use tensorite_models::Placement;

#[test]
fn a_step_that_was_started_past_the_end_is_not_sent_counted_or_cached() -> Result<()> {
    // The reply has 7 tokens, and its sixth completes the stop string.
    for (stop, max_tokens, text, read, is_thrown_away) in
        [(None, None, REPLY, 7, true), (Some("€"), None, "Hé", 5, true), (None, Some(3), "Hé", 2, false)]
    {
        let ((gpu, registry), mut request) = (gpu(1 << 28), hello());
        let engine = engine_on(&registry.best()?, Weights::Scripted)?;
        (request.stop, request.max_tokens) = (Vec::from_iter(stop.map(String::from)), max_tokens);
        let prompt = engine.processor().unwrap().encode(&request.prompt)?;
        assert_eq!(engine.submit(request)?.text()?.0, text);
        let (stats, steps) = (engine.stats(), read + 1);
        assert_eq!((stats.steps, stats.computed_tokens), (steps, 10 + read));
        // Each step that counts is also sampled, and each but the first is staged.
        assert_eq!(gpu.counts().runs as u64, 3 * steps - 1 + 2 * u64::from(is_thrown_away), "{text}");
        let longer = Vec::from_iter(prompt.into_iter().chain(REPLY.bytes().map(u32::from)).chain([258, 1, 2]));
        assert_eq!(engine.submit(crate::request(&longer, 1, 0))?.text()?.1.usage.cached_tokens as u64, 10 + read);
    }
    Ok(())
}

#[test]
fn a_device_to_fall_back_on_does_not_prevent_it_even_if_it_must_sample() -> Result<()> {
    for lacked in ["nothing", "sample"] {
        let (file, (gpu, _), mut registry) = (File::tiny("llama"), gpu(1 << 28), Registry::built_in());
        gpu.refuse(move |instruction| instruction.op.name() == lacked);
        registry.register(FaultyBackend(vec![gpu.clone()]));
        let (model, mut options) =
            (file.open(|gguf| Placement::new(gguf, &registry, &Default::default())?.load())?, options(8));
        options.speculate = false;
        let answer = collect(Engine::new(model, None, options)?.submit(request(&[1, 2], 9, 0))?)?;
        assert_as_cold(&file.load("cpu")?, &[1, 2], &answer, lacked);
        assert!(gpu.counts().runs >= 3 * 9 - 1, "{lacked}: {:?}", gpu.counts());
    }
    Ok(())
}

#[test]
fn masks_follow_the_tokens_and_replies_end_apart() -> Result<()> {
    let devices = [gpu(1 << 28).1.best()?, Registry::built_in().device("reference")?];
    let [found, expected] = devices.map(|device| -> Result<Vec<String>> {
        let requests = ["[a-f]{3}[0-9]{4}", "(abcdefgh){6}[01]", "[xy]", "(a[0-4]|b[5-9]){9}"].map(|pattern| {
            let mut request = request(&[], 100, 1);
            (request.prompt, request.grammar) = (hello().prompt, Some(Grammar::regex(pattern).unwrap()));
            request
        });
        engine_on(&device, Weights::Random(1))?
            .submit_all(requests)?
            .into_iter()
            .map(|reply| Ok(reply.text()?.0))
            .collect()
    });
    let found = found?;
    assert!(found.iter().map(String::len).eq([7, 49, 1, 18]) && found == expected?, "{found:?}");
    Ok(())
}

#[test]
fn a_failure_at_any_moment_gives_errors_and_leaves_no_wrong_key() -> Result<()> {
    for name in ["llama", "qwen3_5_text"] {
        let (file, prompts) = (File::tiny(name), [vec![1; 9], vec![2; 3]]);
        let (model, mut failures) = (file.load("cpu")?, 0);
        for (is_lost, after) in (0..20).flat_map(|moment| [(true, 5 * moment), (false, 2 * moment)]) {
            let (gpu, loaded) = on_gpu(&file)?;
            let engine = Engine::new(loaded, None, options(64))?;
            if is_lost {
                gpu.lose_after(after)
            } else {
                gpu.fail_allocations_after(Some(after))
            }
            let submit = || engine.submit_all(prompts.iter().map(|prompt| request(prompt, 5, 0)));
            for (reply, prompt) in submit()?.into_iter().zip(&prompts) {
                match collect(reply) {
                    Ok(answer) => assert_as_cold(&model, prompt, &answer, name),
                    Err(error) => {
                        assert_eq!(error.kind(), if is_lost { ErrorKind::DeviceLost } else { ErrorKind::OutOfMemory });
                        failures += 1;
                    }
                }
            }
            gpu.fail_allocations_after(None);
            if !is_lost {
                let longer = [&prompts[1][..], &[3]].concat();
                match collect(engine.submit(request(&longer, 2, 0))?) {
                    Ok(answer) => assert_as_cold(&model, &longer, &answer, name),
                    lost => says(lost.map(drop), "the cache was lost"),
                }
            }
        }
        assert!(failures > 20, "{name}: {failures}");
    }
    Ok(())
}

#[test]
fn a_batch_that_drains_borrows_larger_plans_and_one_that_lasts_gets_its_own() -> Result<()> {
    for name in KINDS {
        let (file, mut options) = (File::tiny(name), options(64));
        let ((gpu, loaded), model, (compiled, counts)) =
            (on_gpu(&file)?, file.load("cpu")?, std::sync::mpsc::channel());
        // This is asked about each step of each new plan.
        gpu.miscompute(move |program, step| {
            let is_model = program.instructions().iter().any(|own| own.op.name() == "attention");
            (is_model && step.instructions == [0]).then(|| compiled.send(()));
            None
        });
        (options.speculate, options.context.length) = (false, 4096);
        let engine = Engine::new(loaded, None, options)?;
        let plans = |lengths: &[usize], first: u32| -> Result<usize> {
            let requests = lengths.iter().zip(first..).map(|(&len, token)| request(&[token, 7], len, 0));
            for (reply, token) in engine.submit_all(requests)?.into_iter().zip(first..) {
                assert_as_cold(&model, &[token, 7], &collect(reply)?, name);
            }
            Ok(counts.try_iter().count())
        };
        let draining = plans(&Vec::from_iter(1..=14), 0)?;
        assert!((2..=5).contains(&draining), "{name}: {draining} plans for 14 shapes");
        // The others' pools would grow, which drops every plan.
        if name == "llama" {
            assert_eq!((plans(&[2; 12], 15)?, plans(&[15; 12], 30)?), (0, 1));
        }
    }
    Ok(())
}

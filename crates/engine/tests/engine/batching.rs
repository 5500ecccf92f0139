//! Many requests at once each get what they would alone.

use crate::*;
use std::sync::mpsc::{Receiver, Sender, channel};
use tensorite::ErrorKind;
use tensorite_engine::{Hooks, Moment};
use tensorite_models::{Adapter, Example, Placement, PlacementOptions, Ranks, Trainer, TrainerOptions, Transport};

/// Prompts that share a beginning, in one batch, and then a second turn of the first.
fn converse(engine: &Engine, model: &Model, name: &str) -> Result<()> {
    let random = &mut Rng::with_seed(1);
    let shared = tokens(random, 70);
    let prompts =
        [(70, 21), (0, 3), (66, 9), (0, 1)].map(|(kept, own)| [&shared[..kept], &tokens(random, own)].concat());
    let replies = engine.submit_all(prompts.iter().zip(0..).map(|(prompt, seed)| request(prompt, 6, seed)))?;
    let answers = replies.into_iter().map(collect).collect::<Result<Vec<_>>>()?;
    prompts.iter().zip(&answers).for_each(|(prompt, answer)| assert_as_cold(model, prompt, answer, name));

    let turn = [&prompts[0][..], &answers[0].tokens, &tokens(random, 17)].concat();
    let answer = collect(engine.submit(request(&turn, 3, 9))?)?;
    assert_as_cold(model, &turn, &answer, name);
    assert!(answer.finish.usage.cached_tokens >= 91 && engine.stats().most_running > 2, "{name}");
    Ok(())
}

#[test]
fn every_family_gives_each_request_the_logits_of_a_cold_run() -> Result<()> {
    for (name, mut file) in File::of_every_family() {
        file.use_every_expert();
        let model = file.load("cpu")?;
        converse(&Engine::new(model.clone(), None, options(37))?, &model, &name)?;
    }
    Ok(())
}

#[test]
fn so_do_two_devices() -> Result<()> {
    for name in KINDS {
        let (file, mut registry, mut placing) = (File::tiny(name), Registry::empty(), PlacementOptions::default());
        registry
            .register(FaultyBackend(["a", "b"].map(|name| FaultyDevice::new(name, DeviceKind::Gpu, 1 << 28)).into()));
        placing.devices = registry.devices().to_vec();
        let model = file.open(|gguf| Placement::new(gguf, &registry, &placing)?.load())?;
        assert_eq!(model.devices().len(), 2);
        converse(&Engine::new(model, None, options(37))?, &file.load("cpu")?, name)?;
    }
    Ok(())
}

struct Pair(Sender<Vec<u8>>, Receiver<Vec<u8>>);

impl Transport for Pair {
    fn send(&mut self, _: usize, message: &[u8]) -> Result<()> {
        self.0.send(message.into()).map_err(|_| tensorite::Error::invalid("the other rank is gone"))
    }

    fn receive(&mut self, _: usize) -> Result<Vec<u8>> {
        self.1.recv().map_err(|_| tensorite::Error::invalid("the other rank is gone"))
    }

    fn sum(&mut self, _: &mut [f32]) -> Result<()> {
        unreachable!("nothing is trained")
    }
}

#[test]
fn so_do_two_ranks() -> Result<()> {
    for name in ["llama", "gemma4_text", "qwen3_5_text", "qwen4_exp_text", "phi3"] {
        let (mut file, ((to_one, one), (to_zero, zero))) = (File::tiny(name), (channel(), channel()));
        file.use_every_expert();
        match name {
            "phi3" => file.add_long_rope(1),
            "qwen3_5_text" => file.add_draft_layer(),
            _ => {}
        }
        let load = |ranks: &Ranks| {
            let mut placing = PlacementOptions::default();
            placing.ranks = Some(ranks.clone());
            file.open(|gguf| Placement::new(gguf, &Registry::built_in(), &placing)?.load())
        };
        let other = load(&Ranks::new(1, 2, Pair(to_zero, one))?)?;
        let server = std::thread::spawn(move || other.serve(&options(1).context.stream));
        let (ranks, alone) = (Ranks::new(0, 2, Pair(to_one, zero))?, file.load("cpu")?);
        let engine = Engine::new(load(&ranks)?, None, options(200))?;
        converse(&engine, &alone, name)?;
        // A lone prompt goes in pieces.
        let long = tokens(&mut Rng::with_seed(2), 190);
        assert_as_cold(&alone, &long, &collect(engine.submit(request(&long, 2, 0))?)?, name);
        drop(engine);
        ranks.dismiss().and(server.join().unwrap())?;
    }
    Ok(())
}

#[test]
fn arrivals_cancellations_shared_prefixes_and_too_few_pages_change_no_logits() -> Result<()> {
    let drafting = ("a draft layer", draft_layer::with_draft_layer("glm4_moe", true));
    let files = Vec::from_iter(KINDS.map(|name| (name, File::tiny(name))).into_iter().chain([drafting]));
    for ((name, file), seed) in files.iter().chain(&files[..3]).zip(0..) {
        let (model, mut options, random) = (file.load("cpu")?, options(48), &mut Rng::with_seed(seed));
        options.cache_tokens = Some(7 * 64);
        // On a GPU, steps start before the last one's tokens are known.
        let engine = Engine::new(if seed < 4 { model.clone() } else { on_gpu(file)?.1 }, None, options)?;
        let (stems, mut open) = ([(); 2].map(|()| tokens(random, 140)), Vec::new());
        for _ in 0..if seed < 4 { 5 } else { 2 } {
            let prompts = Vec::from_iter((0..5).map(|_| {
                let (stem, own) = (&stems[random.usize(..2)][..random.usize(..140)], random.usize(1..30));
                ([stem, &tokens(random, own)].concat(), random.usize(60..150))
            }));
            let replies =
                engine.submit_all(prompts.iter().map(|(prompt, len)| request(prompt, *len, random.u64(..))))?;
            open.extend(prompts.into_iter().zip(replies));
            // One leaves during its reply, and one wherever it is.
            let (_, mut leaving) = open.remove(random.usize(..open.len()));
            leaving.nth(random.usize(..20)).unwrap()?;
            open.remove(random.usize(..open.len()));
        }
        for ((prompt, len), reply) in open {
            let answer = collect(reply)?;
            assert_eq!((answer.tokens.len(), &answer.finish.reason), (len, &FinishReason::MaxTokens));
            assert_as_cold(&model, &prompt, &answer, name);
        }
        // This needs every page, so none can have leaked.
        collect(engine.submit(request(&tokens(random, 7 * 64), 1, 0))?)?;
        let stats = engine.stats();
        assert!(stats.preemptions > 0 && (stats.tokens_in_use, stats.cache_tokens) == (0, 7 * 64), "{name}: {stats:?}");
        let too_long = collect(engine.submit(request(&tokens(random, 7 * 64), 2, 0))?).map(|answer| answer.tokens);
        says(too_long, "no room for a sequence of 449 tokens");
    }
    Ok(())
}

#[test]
fn a_turn_added_to_a_long_chat_reads_little_more_than_itself() -> Result<()> {
    for name in KINDS {
        let (model, random) = (File::tiny(name).load("cpu")?, &mut Rng::with_seed(3));
        let (engine, first) = (Engine::new(model.clone(), None, options(512))?, tokens(random, 3700));
        let chat = [first.clone(), collect(engine.submit(request(&first, 300, 0))?)?.tokens].concat();
        let turn = tokens(random, 40);
        // As it was; with the reply's end changed; without the reply's reasoning and what opened it; and repeated.
        for (kept, added, most) in [(4000, 40, 1), (3995, 40, 256), (3698, 40, 80), (3700, 0, 80)] {
            let (prompt, before) = ([&chat[..kept], &turn[..added]].concat(), engine.stats().computed_tokens);
            let answer = collect(engine.submit(request(&prompt, 1, 0))?)?;
            let read = (engine.stats().computed_tokens - before) as usize;
            assert!(read <= added + most && read == prompt.len() - answer.finish.usage.cached_tokens, "{name}: {read}");
            assert_as_cold(&model, &prompt, &answer, name);
        }
    }
    Ok(())
}

#[test]
fn each_request_has_the_table_of_longrope_that_its_length_needs() -> Result<()> {
    let (mut file, stem) = (File::tiny("phi3"), tokens(&mut Rng::with_seed(5), 110));
    file.add_long_rope(100);
    let model = file.load("cpu")?;
    let engine = Engine::new(on_gpu(&file)?.1, None, options(48))?;
    // Of those that share a page, one stays short, one is long, and the others cross, some with a draft at hand.
    let lens = [66, 110, 100, 90, 80, 81];
    for together in [&lens[..4], &lens[4..5], &lens[5..]] {
        let requests = together.iter().map(|&len| {
            let mut request = request(&stem[..len], 30, 0);
            request.sampling.as_mut().unwrap().banned = (1..50).collect();
            request
        });
        for (reply, &len) in engine.submit_all(requests)?.into_iter().zip(together) {
            let mut answer = collect(reply)?;
            let (all, short) = ([&stem[..len], &answer.tokens].concat(), 101usize.saturating_sub(len).min(30));
            assert!(together.len() > 1 || answer.finish.usage.accepted_tokens > 10);
            let long = Answer {
                tokens: answer.tokens.split_off(short),
                log_probabilities: answer.log_probabilities.split_off(short),
                chosen: Vec::new(),
                finish: answer.finish.clone(),
            };
            for (prompt, part) in [(len, answer), (len + short, long)].iter().filter(|own| !own.1.tokens.is_empty()) {
                assert_as_cold(&model, &all[..*prompt], part, "LongRoPE");
            }
        }
    }
    Ok(())
}

#[test]
fn each_request_has_its_own_adapter() -> Result<()> {
    let (model, random) = (File::new("llama", DType::F32).load("cpu")?, &mut Rng::with_seed(4));
    let mut trained = |name: &str| -> Result<_> {
        let mut trainer =
            Trainer::new(&model, &Adapter::untrained(model.config(), 2, 4.0, 0)?, &TrainerOptions::default())?;
        trainer.accumulate(&[Example::new(tokens(random, 9), Some(1..9))?]).and_then(|_| trainer.step(0.1))?;
        Ok((name.to_owned(), trainer.adapter()?))
    };
    let mut options = options(32);
    options.adapters = vec![trained("a")?, trained("b")?];
    let models = [model.with_adapter(&options.adapters[0].1)?, model.with_adapter(&options.adapters[1].1)?, model];
    let (engine, prompt) = (Engine::new(models[2].clone(), None, options)?, tokens(random, 70));
    let with = |name: Option<&str>| {
        let mut request = request(&prompt, 5, 0);
        request.adapter = name.map(String::from);
        request
    };
    assert_as_cold(&models[0], &prompt, &collect(engine.submit(with(Some("a")))?)?, "a");
    let replies = engine.submit_all([Some("a"), Some("b"), None].map(with))?;
    for ((reply, model), is_cached) in replies.into_iter().zip(&models).zip([true, false, false]) {
        let answer = collect(reply)?;
        assert_as_cold(model, &prompt, &answer, "an adapter");
        assert_eq!(answer.finish.usage.cached_tokens > 0, is_cached);
    }
    says(engine.submit(with(Some("c"))), r#"no adapter "c"; the engine has ["a", "b"]"#);
    Ok(())
}

#[test]
fn a_trainer_scores_as_a_context_does_with_longrope_or_a_draft_layer() -> Result<()> {
    let (mut phi, mut qwen) = (File::tiny("phi3"), File::tiny("qwen3_5_text"));
    phi.add_long_rope(12);
    qwen.add_draft_layer();
    for model in [phi.load("cpu")?, qwen.load("cpu")?] {
        let adapter = Adapter::untrained(model.config(), 2, 4.0, 0)?;
        let mut trainer = Trainer::new(&model, &adapter, &TrainerOptions::default())?;
        for len in [13, 14] {
            let all = tokens(&mut Rng::with_seed(7), len);
            let logits = cold(&model, &all[..len - 1])?;
            let losses = logits.chunks(VOCABULARY).zip(&all[1..]).map(|(row, &id)| log_total(row) - row[id as usize]);
            let (expected, found) = (losses.sum::<f32>(), trainer.accumulate(&[Example::new(all, Some(1..len))?])?.sum);
            assert!((found as f32 / expected - 1.0).abs() < 1e-4, "{model:?}, {len} tokens: {found}, not {expected}");
        }
    }
    Ok(())
}

#[test]
fn a_dropped_reply_stops_its_work_whether_it_waits_reads_or_generates() -> Result<()> {
    // Each step waits to be let go.
    let ((stepped, has_stepped), (go, may_go), mut options) = (channel(), channel(), options(16));
    let watch =
        move |_: &mut _, moment| _ = moment == Moment::Opened || stepped.send(()).is_ok() && may_go.recv() == Ok(());
    (options.sequences, options.speculate) = (2, false);
    let hooks = Hooks { watch: Some(Box::new(watch)), ..Hooks::default() };
    let engine = Engine::with_hooks(File::tiny("llama").load("cpu")?, None, options, hooks)?;
    let replies = engine.submit_all([request(&[1], 5000, 0), request(&[2; 5000], 1, 0), request(&[3], 5000, 0)])?;
    has_stepped.recv().unwrap();
    drop(replies);
    go.send(()).unwrap();
    drop(go);
    collect(engine.submit(request(&[4], 1, 0))?)?;
    let stats = engine.stats();
    assert_eq!((stats.computed_tokens, stats.running, stats.waiting, stats.tokens_in_use), (16 + 1, 0, 0, 0));
    Ok(())
}

#[test]
fn a_request_whose_values_are_not_finite_fails_alone() -> Result<()> {
    for (name, has_gpu) in KINDS.into_iter().flat_map(|name| [(name, false), (name, true)]) {
        let mut file = File::tiny(name);
        file.add("output.weight", &[VOCABULARY, 64]);
        file.tensors.get_mut("token_embd.weight").unwrap().1[..4].copy_from_slice(&f32::NAN.to_le_bytes());
        let (model, mut options) = (file.load("cpu")?, options(64));
        options.cache_tokens = Some(3 * 64);
        let engine = Engine::new(if has_gpu { on_gpu(&file)?.1 } else { model.clone() }, None, options)?;
        let sound = |token| {
            let mut request = request(&[token; 21], 9, 0);
            request.sampling.as_mut().unwrap().banned = vec![0];
            request
        };
        // Others share its step, and later get its pages.
        let mut replies = engine.submit_all([sound(1), request(&[0; 22], 3, 0), sound(2)])?;
        says(replies.remove(1).text(), "not finite");
        replies.extend(engine.submit_all((3..8).map(sound))?);
        for (reply, token) in replies.into_iter().zip(1..) {
            assert_as_cold(&model, &[token; 21], &collect(reply).map_err(|error| error.context(token))?, name);
        }
    }
    Ok(())
}

#[test]
fn threads_share_an_engine() -> Result<()> {
    let model = File::tiny("llama").load("cpu")?;
    let engine = Engine::new(model.clone(), None, options(32))?;
    std::thread::scope(|scope| {
        for seed in 0..4 {
            let (engine, model, prompt) = (engine.clone(), &model, tokens(&mut Rng::with_seed(seed), 20));
            let answer = move |prompt: &[u32]| collect(engine.submit(request(prompt, 30, seed))?);
            scope.spawn(move || assert_as_cold(model, &prompt, &answer(&prompt).unwrap(), "a thread"));
        }
    });
    Ok(())
}

#[test]
fn a_sequence_that_outgrows_its_gpu_goes_on_with_layers_placed_anew() -> Result<()> {
    let (file, mut registry) = (File::new("llama", DType::F32), Registry::built_in());
    registry.register(FaultyBackend(vec![FaultyDevice::new("gpu", DeviceKind::Gpu, 380_000)]));
    let (whole, (placed, placings)) = (file.load("cpu")?, channel());
    let load = move |length| {
        let mut placing = PlacementOptions::default();
        (placing.context.length, placing.context.batch) = (length, 8);
        let model = file.open(|gguf| Placement::new(gguf, &registry, &placing)?.load())?;
        placed.send(model.devices().len()).unwrap();
        Ok(model)
    };
    let model = load(64)?;
    let engine =
        Engine::with_hooks(model, None, options(8), Hooks { reload: Some(Box::new(load)), ..Hooks::default() })?;
    let answer = collect(engine.submit(request(&[1, 2, 3], 600, 0))?)?;
    assert_as_cold(&whole, &[1, 2, 3], &answer, "placed anew");
    assert_eq!((answer.tokens.len(), &Vec::from_iter(placings.try_iter())[..2]), (600, &[1, 2][..]));
    Ok(())
}

#[test]
fn a_lost_device_gives_errors_and_never_a_hang() -> Result<()> {
    let (gpu, registry) = gpu(1 << 28);
    let engine = Engine::new(File::tiny("llama").open(|gguf| Model::load(gguf, &registry.best()?))?, None, options(8))?;
    collect(engine.submit(request(&[1], 2, 0))?)?;
    engine.health()?;
    gpu.lose_after(0);
    for reply in engine.submit_all([request(&[1; 20], 9, 0), request(&[2; 20], 9, 0)])? {
        assert_eq!(reply.text().unwrap_err().kind(), ErrorKind::DeviceLost);
    }
    says(engine.health(), "the device is lost");
    says(engine.submit(request(&[1], 1, 0)), "the device is lost");
    Ok(())
}

#[test]
fn a_bad_request_is_refused_at_once() -> Result<()> {
    let (model, mut options) = (File::tiny("llama").load("cpu")?, options(8));
    options.longest = Some(10);
    let engine = Engine::new(model.clone(), None, options.clone())?;
    says(engine.submit(request(&[], 1, 0)), "the prompt is empty");
    says(engine.submit(request(&[1; 11], 1, 0)), "has 11 tokens, but the context holds 10");
    says(engine.submit(request(&[50], 1, 0)), "no token 50 in a vocabulary of 50");
    says(engine.submit(Request::new(Prompt::Text("a".into()))), "needs a tokenizer");
    let answer = collect(engine.submit(request(&[1; 8], usize::MAX, 0))?)?;
    assert_eq!((answer.tokens.len(), answer.finish.reason), (3, FinishReason::ContextFull));
    options.context.batch = 0;
    says(Engine::new(model, None, options), "at least one token");
    Ok(())
}

#[test]
fn a_step_has_room_for_its_drafts_beside_all_the_requests_that_join_it() -> Result<()> {
    let (model, mut options) = (File::tiny("llama").load("cpu")?, options(1024));
    (options.sequences, options.draft) = (512, Some(model.clone()));
    let engine = Engine::new(model, None, options)?;
    // The second half of the short ones is admitted as the long one begins to draft.
    let mut requests = Vec::from_iter((0..1023).map(|index| request(&[7], if index == 0 { 9 } else { 1 }, 0)));
    requests[0].prompt = Prompt::Tokens([7, 8].repeat(9));
    requests.iter_mut().for_each(|own| own.log_probabilities = None);
    requests[0].sampling.iter_mut().for_each(|own| own.logit_bias = vec![(7, 100.0)]);
    let answers = engine.submit_all(requests)?.into_iter().map(collect).collect::<Result<Vec<_>>>()?;
    assert!(answers[0].finish.usage.drafted_tokens > 0);
    Ok(())
}

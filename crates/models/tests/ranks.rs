//! Ranks as threads, which share a model's layers or an adapter's gradients.

mod common;

use common::{File, VOCABULARY, says};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::thread;
use tensorite::{DType, DeviceKind, Error, ErrorKind, Registry, Result, StreamOptions};
use tensorite_faulty::{FaultyBackend, FaultyDevice};
use tensorite_models::{Adapter, Context, ContextOptions, Example, Logits, Model, Placement, PlacementOptions};
use tensorite_models::{Ranks, Trainer, TrainerOptions, Transport};

/// The sender, the receiver and the size of each message.
type Traffic = Arc<Mutex<Vec<(usize, usize, usize)>>>;

/// A send waits for its receiver, as MPI's may, so an order that could deadlock there does here.
struct Channels {
    own: usize,
    to: Vec<SyncSender<Vec<u8>>>,
    from: Vec<Receiver<Vec<u8>>>,
    traffic: Traffic,
}

impl Transport for Channels {
    fn send(&mut self, to: usize, message: &[u8]) -> Result<()> {
        self.traffic.lock().unwrap().push((self.own, to, message.len()));
        self.to[to].send(message.to_vec()).map_err(|_| Error::new(ErrorKind::Io, format!("rank {to} is gone")))
    }

    fn receive(&mut self, from: usize) -> Result<Vec<u8>> {
        self.from[from].recv().map_err(|_| Error::new(ErrorKind::Io, format!("rank {from} is gone")))
    }

    fn sum(&mut self, values: &mut [f32]) -> Result<()> {
        let bytes = Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes()));
        values.fill(0.0);
        for rank in 0..self.to.len() {
            let part = if rank == self.own { bytes.clone() } else { self.receive(rank)? };
            values.iter_mut().zip(part.as_chunks().0).for_each(|(sum, &term)| *sum += f32::from_le_bytes(term));
            let (others, own) = (0..self.to.len(), self.own);
            others.filter(|&other| rank == own && other != own).try_for_each(|other| self.send(other, &bytes))?;
        }
        Ok(())
    }
}

/// What each of so many ranks gives.
fn job<T: Send>(count: usize, traffic: &Traffic, work: impl Fn(Ranks) -> T + Sync) -> Vec<T> {
    let ends = |own| Channels { own, to: Vec::new(), from: Vec::new(), traffic: traffic.clone() };
    let mut all = Vec::from_iter((0..count).map(ends));
    for (from, to) in (0..count).flat_map(|from| (0..count).map(move |to| (from, to))) {
        let (sender, receiver) = sync_channel(0);
        all[from].to.push(sender);
        all[to].from.push(receiver);
    }
    thread::scope(|scope| {
        let start = |ends: Channels| scope.spawn(|| work(Ranks::new(ends.own, count, ends).unwrap()));
        Vec::from_iter(all.into_iter().map(start)).into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

/// Has rank 0 use a model that the others serve. Gives what `user` does.
fn shared<T: Send>(
    (file, count, traffic): (&File, usize, &Traffic),
    options: impl Fn(usize) -> PlacementOptions + Sync,
    user: impl Fn(&Model) -> T + Sync,
) -> T {
    let work = |ranks: Ranks| {
        let mut options = options(ranks.own());
        options.ranks = Some(ranks.clone());
        let model = file.open(|gguf| Placement::new(gguf, &Registry::built_in(), &options)?.load()).unwrap();
        // All have loaded before `user` can make a device fail.
        ranks.sum(&mut []).unwrap();
        if ranks.own() > 0 {
            says(Context::new(&model, &options.context), "only rank 0 makes contexts");
            return model.serve(&StreamOptions::default()).map(|()| None).unwrap();
        }
        let result = user(&model);
        ranks.dismiss().map(|()| Some(result)).unwrap()
    };
    job(count, traffic, work).swap_remove(0).unwrap()
}

/// It gives the same bits for a token in a batch of any size.
fn on_reference(_: usize) -> PlacementOptions {
    let mut options = PlacementOptions::default();
    options.devices = vec![Registry::built_in().device("reference").unwrap()];
    options.context.length = 160;
    options
}

fn tokens(count: usize) -> Vec<u32> {
    (0..count).map(|index| (index * 7 % VOCABULARY) as u32).collect()
}

fn context(model: &Model, cache: DType) -> Result<Context> {
    let mut options = ContextOptions::default();
    (options.length, options.cache) = (160, cache);
    Context::new(model, &options)
}

#[test]
fn ranks_give_the_logits_of_one_process() {
    for (family, count, cache) in
        [("llama", 2, DType::F16), ("qwen2", 3, DType::F16), ("qwen3", 4, DType::Q4_0), ("qwen3moe", 2, DType::Q8_0)]
    {
        // Two sequences at once, with a prompt in pieces, single tokens, a step back, and growth.
        let converse = |model: &Model| {
            let [mut first, mut second] = [(); 2].map(|()| context(model, cache).unwrap());
            let mut all = first.feed(&tokens(70), Logits::All).unwrap().to_vec();
            second.feed(&[9, 8], Logits::None).unwrap();
            all.extend(first.feed(&[1], Logits::Last).unwrap());
            first.grow(200).unwrap();
            all.extend(first.feed(&tokens(100), Logits::Last).unwrap());
            first.truncate(3);
            all.extend(first.feed(&tokens(5), Logits::Last).unwrap());
            drop(first);
            all.extend(second.feed(&[7], Logits::Last).unwrap());
            all
        };
        let file = File::with_layers(family, DType::Q8_0, 4);
        let alone = converse(&file.load("reference").unwrap());
        assert!(shared((&file, count, &Traffic::default()), on_reference, converse) == alone, "{family}");
    }
}

#[test]
fn so_they_do_with_rings_states_and_embeddings_for_each_layer() {
    // Only the rank with the first layer reads n-grams, and here they are for the last.
    let mut late = File::tiny_with("qwen4_exp_text", &[("num_hidden_layers", 3)]);
    late.metadata.insert("qwen4exp.ple.layers", vec![2u32]);
    late.tensors = late.tensors.into_iter().map(|(name, it)| (name.replace("blk.0.ple_", "blk.2.ple_"), it)).collect();
    let usual = ["gemma4_text", "qwen3_5_text", "nemotron_h", "qwen4_exp_text"].map(|name| (File::tiny(name), 2));
    for (file, count) in usual.into_iter().chain([(late, 3)]) {
        let converse = |model: &Model| {
            let mut options = ContextOptions::default();
            (options.length, options.batch) = (64, 8);
            let (mut context, mut all) = (Context::new(model, &options).unwrap(), Vec::new());
            for (kept, added) in [(0, 50), (50, 1), (45, 2), (4, 1)] {
                context.truncate(kept);
                all.extend_from_slice(context.feed(&tokens(added), Logits::Last).unwrap());
            }
            all
        };
        let (name, alone) = (file.architecture(), converse(&file.load("reference").unwrap()));
        assert!(shared((&file, count, &Traffic::default()), on_reference, converse) == alone, "{name} on {count}");
    }
}

#[test]
fn each_rank_applies_its_part_of_an_adapter() {
    let file = File::new("llama", DType::F32);
    let model = file.load("cpu").unwrap();
    let mut trainer = trainer(&model, None);
    trainer.accumulate(&example(0)).and_then(|_| trainer.step(0.1)).unwrap();
    let adapter = trainer.adapter().unwrap();

    let logits = |model: &Model| context(model, DType::F16).unwrap().feed(&tokens(9), Logits::Last).unwrap().to_vec();
    let plain = file.load("reference").unwrap();
    let adapted = |rank| {
        let mut options = on_reference(rank);
        options.adapter = Some(adapter.clone());
        options
    };
    let found = shared((&file, 2, &Traffic::default()), adapted, logits);
    assert!(found == logits(&plain.with_adapter(&adapter).unwrap()) && found != logits(&plain));
}

#[test]
fn each_rank_holds_only_its_layers() {
    let file = File::with_layers("qwen2", DType::F32, 6);
    let part = |ranks: Option<Ranks>| {
        let mut options = on_reference(0);
        options.ranks = ranks;
        let parts = file.open(|gguf| Placement::new(gguf, &Registry::built_in(), &options)?.parts());
        parts.map(|mut parts| parts.pop().unwrap())
    };
    let (whole, parts) = (part(None).unwrap(), job(3, &Traffic::default(), |ranks| part(Some(ranks)).unwrap()));
    assert_eq!(Vec::from_iter(parts.iter().map(|part| part.layers.clone())), [4..6, 0..2, 2..4]);
    assert_eq!(parts.iter().map(|part| part.weights).sum::<u64>(), whole.weights);
    assert!(parts.iter().all(|part| part.cache * 3 == whole.cache));
    job(7, &Traffic::default(), |ranks| says(part(Some(ranks)), "7 ranks cannot share 6 layers"));
}

#[test]
fn only_activations_cross_and_a_prompt_goes_in_pieces() {
    let (file, traffic) = (File::new("llama", DType::F32), Traffic::default());
    shared((&file, 2, &traffic), on_reference, |model| {
        let mut context = context(model, DType::F16).unwrap();
        traffic.lock().unwrap().clear();
        context.feed(&tokens(150), Logits::Last).unwrap();
        context.feed(&[1], Logits::Last).unwrap();
        let sizes = Vec::from_iter(traffic.lock().unwrap().iter().filter(|it| it.0 == 1).map(|it| it.2));
        assert_eq!(sizes, [64, 64, 22, 1].map(|tokens| tokens * 64 * 4 + 1));
    });
}

#[test]
fn a_failure_on_any_rank_reaches_the_caller_and_leaves_all_in_step() {
    let file = File::with_layers("llama", DType::F32, 3);
    for failing in 0..3 {
        let (device, mut registry) = (FaultyDevice::new("gpu", DeviceKind::Gpu, 1 << 30), Registry::empty());
        registry.register(FaultyBackend(vec![device.clone()]));
        let options = |rank| {
            let mut options = on_reference(rank);
            if rank == failing {
                options.devices = registry.devices()[..1].to_vec();
            }
            options
        };
        shared((&file, 3, &Traffic::default()), options, |model| {
            let fails = |result: Result<()>| {
                device.fail_allocations_after(None);
                let error = result.unwrap_err();
                assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
                assert_eq!(error.to_string().starts_with(&format!("rank {failing}: ")), failing > 0, "{error}");
            };
            device.fail_allocations_after(Some(0));
            fails(context(model, DType::F16).map(drop));
            let mut context = context(model, DType::F16).unwrap();
            device.fail_allocations_after(Some(0));
            fails(context.feed(&tokens(130), Logits::Last).map(drop));
            let mut alone = self::context(&file.load("reference").unwrap(), DType::F16).unwrap();
            assert_eq!(context.feed(&tokens(4), Logits::Last), alone.feed(&tokens(4), Logits::Last));
        });
    }
}

/// The other rank may be in the middle of a send then, and two sends would wait for each other for ever.
#[test]
fn a_rank_that_panics_sends_nothing_more() {
    let (file, traffic) = (File::new("llama", DType::F32), Traffic::default());
    shared((&file, 2, &traffic), on_reference, |model| {
        let context = context(model, DType::F16).unwrap();
        let sent = traffic.lock().unwrap().len();
        let fail = move || {
            let _held = context;
            panic!("a bug");
        };
        assert!(thread::scope(|scope| scope.spawn(fail).join()).is_err());
        assert_eq!(traffic.lock().unwrap().len(), sent);
    });
}

fn trainer(model: &Model, ranks: Option<Ranks>) -> Trainer {
    let mut options = TrainerOptions::default();
    options.ranks = ranks;
    Trainer::new(model, &Adapter::untrained(model.config(), 2, 4.0, 0).unwrap(), &options).unwrap()
}

/// They differ in length, so a mean of the ranks' means would be wrong.
fn example(number: usize) -> [Example; 1] {
    [Example::new(tokens(20).split_off(number * 3), Some(1..20 - number * 3)).unwrap()]
}

#[test]
fn training_ranks_take_the_steps_of_one_process_with_all_their_batches() {
    let model = File::new("llama", DType::F32).load("reference").unwrap();
    let mut alone = trainer(&model, None);
    let mut step = |numbers: &[usize]| {
        numbers.iter().try_for_each(|&number| alone.accumulate(&example(number)).map(drop)).unwrap();
        (alone.step(0.01).unwrap(), alone.state().unwrap())
    };
    let (_, early) = step(&[0]);
    let expected = [step(&[1, 2]), step(&[3, 4])];

    let found = job(2, &Traffic::default(), |ranks| {
        let (own, mut trainer) = (ranks.own(), trainer(&model, Some(ranks)));
        if own == 0 {
            trainer.restore(1, |name| Ok(early.iter().find(|it| it.0 == name).unwrap().1.clone())).unwrap();
        }
        trainer.follow_first_rank().unwrap();
        [1, 3].map(|first| {
            trainer.accumulate(&example(first + own)).unwrap();
            (trainer.step(0.01).unwrap(), trainer.state().unwrap())
        })
    });
    assert!(found.iter().all(|steps| *steps == expected));
}

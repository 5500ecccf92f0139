//! Spreading a model over devices.

mod common;

use common::{File, VOCABULARY, says};
use std::sync::{Arc, atomic::AtomicBool, atomic::Ordering::SeqCst};
use tensorite::{DType, DeviceKind, ErrorKind, Op, Registry, Result};
use tensorite_faulty::{FaultyBackend, FaultyDevice};
use tensorite_models::{Adapter, Example, Trainer, TrainerOptions};
use tensorite_models::{Context, ContextOptions, Logits, Model, Part, Placement, PlacementOptions};

const LAYERS: usize = 8;
const TOKENS: [u32; 7] = [3, 41, 0, 17, 17, 49, 8];
const AMPLE: u64 = 1 << 30;

/// Made-up devices, which all give the reference's bits. One whose name is `cpu` is of that kind, and others are GPUs.
struct Machine {
    faulty: Vec<FaultyDevice>,
    registry: Registry,
}

fn machine(devices: &[(&str, u64)]) -> Machine {
    let kind = |name| if name == "cpu" { DeviceKind::Cpu } else { DeviceKind::Gpu };
    let faulty: Vec<_> = devices.iter().map(|&(name, bytes)| FaultyDevice::new(name, kind(name), bytes)).collect();
    let mut registry = Registry::empty();
    registry.register(FaultyBackend(faulty.clone()));
    Machine { faulty, registry }
}

fn options(registry: &Registry, names: &[&str]) -> PlacementOptions {
    let mut options = PlacementOptions::default();
    options.devices = names.iter().map(|name| registry.device(name).unwrap()).collect();
    (options.context.length, options.context.batch, options.logits) = (32, 6, Logits::All);
    options
}

fn file(family: &str) -> File {
    File::with_layers(family, DType::F32, LAYERS)
}

fn parts(file: &File, registry: &Registry, options: &PlacementOptions) -> Result<Vec<Part>> {
    file.open(|gguf| Placement::new(gguf, registry, options)?.parts())
}

/// Such as `a 0..2, b 2..8`.
fn layers(parts: &[Part]) -> String {
    Vec::from_iter(parts.iter().map(|part| format!("{} {:?}", part.device.name(), part.layers))).join(", ")
}

/// A context that has read a full batch and a single token, and their logits.
fn feed(model: &Model, options: &ContextOptions) -> Result<(Context, Vec<f32>)> {
    let mut context = Context::new(model, options)?;
    let logits = context.feed(&TOKENS, Logits::All)?.to_vec();
    Ok((context, logits))
}

/// Loads and runs a model, and checks that it gives the logits of one device.
fn run(file: &File, registry: &Registry, options: &PlacementOptions) -> Result<Context> {
    let model = file.open(|gguf| Placement::new(gguf, registry, options)?.load())?;
    let (context, logits) = feed(&model, &options.context)?;
    assert!(logits.len() == TOKENS.len() * VOCABULARY && logits == feed(&file.load("reference")?, &options.context)?.1);
    Ok(context)
}

/// The bytes that each device receives while one token is generated.
fn received_for_a_token(machine: &Machine, context: &mut Context) -> Result<Vec<usize>> {
    let before: Vec<_> = machine.faulty.iter().map(FaultyDevice::counts).collect();
    context.feed(&[1], Logits::Last)?;
    let after = machine.faulty.iter().map(FaultyDevice::counts).zip(before);
    Ok(after.map(|(after, before)| after.received - before.received).collect())
}

#[test]
fn layers_follow_free_memory_and_a_token_sends_only_its_state_and_position() -> Result<()> {
    for family in ["llama", "qwen2", "qwen3moe"] {
        let machine = machine(&[("a", AMPLE), ("b", 2 * AMPLE), ("c", AMPLE), ("cpu", AMPLE)]);
        let (file, options) = (file(family), options(&machine.registry, &["a", "b", "c"]));
        let parts = parts(&file, &machine.registry, &options)?;
        assert_eq!(layers(&parts), "a 0..2, b 2..6, c 6..8");
        assert!(machine.faulty.iter().all(|device| device.counts().allocations == 0));

        let mut context = run(&file, &machine.registry, &options)?;
        for (part, device) in parts.iter().zip(&machine.faulty) {
            let held = device.counts().held;
            assert!((held..held + 4 * VOCABULARY as u64 + 1).contains(&part.total()), "{family}: {held}, {part:?}");
        }
        assert_eq!(received_for_a_token(&machine, &mut context)?, [4 + 4, 4 * 64 + 4, 4 * 64 + 4, 0], "{family}");
    }
    Ok(())
}

#[test]
fn a_gpu_takes_what_fits_and_the_cpu_the_rest() -> Result<()> {
    let file = file("llama");
    let roomy = machine(&[("gpu", AMPLE), ("cpu", AMPLE)]);
    let mut options = options(&roomy.registry, &[]);
    assert_eq!(layers(&parts(&file, &roomy.registry, &options)?), "gpu 0..8");
    for count in 1..=LAYERS {
        options.gpu_layers = Some(count);
        let needed = parts(&file, &roomy.registry, &options)?.pop().unwrap().total();
        options.gpu_layers = None;
        // A twentieth stays free.
        for (capacity, expected) in [(needed * 20 / 19 + 1, count), (needed, count - 1)] {
            let tight = machine(&[("gpu", capacity), ("cpu", AMPLE)]);
            let parts = parts(&file, &tight.registry, &options)?;
            let on_gpu = parts.iter().find(|part| part.device.name() == "gpu").map(|part| part.layers.clone());
            assert_eq!(on_gpu, (expected > 0).then_some(LAYERS - expected..LAYERS));
            run(&file, &tight.registry, &options)?;
        }
    }
    Ok(())
}

#[test]
fn training_gets_its_room_or_layers_move() -> Result<()> {
    let (file, roomy) = (file("llama"), machine(&[("gpu", AMPLE), ("cpu", AMPLE)]));
    let mut options = options(&roomy.registry, &[]);
    let to_run = parts(&file, &roomy.registry, &options)?[0].total();
    options.training = Some(TrainerOptions::default());
    says(parts(&file, &roomy.registry, &options), "training needs an adapter");
    let start = Adapter::untrained(file.load("reference")?.config(), 8, 16.0, 0)?;
    options.adapter = Some(start.clone());
    let to_train = parts(&file, &roomy.registry, &options)?[0].total();
    let example = |len| Example::new(TOKENS[..len].to_vec(), Some(1..len));

    for (capacity, spills) in [(to_train * 20 / 19 + 1, false), (to_train * 3 / 4, true), (to_run * 20 / 19 + 1, true)]
    {
        let tight = machine(&[("gpu", capacity), ("cpu", AMPLE)]);
        let parts = parts(&file, &tight.registry, &options)?;
        assert!(parts.iter().any(|part| part.device.name() == "gpu") && (parts.len() > 1) == spills, "{parts:?}");
        let model = file.open(|gguf| Placement::new(gguf, &tight.registry, &options)?.load())?;
        let mut trainer = Trainer::new(&model, &start, &TrainerOptions::default())?;
        trainer.accumulate(&[example(7)?])?;
        trainer.accumulate(&[example(4)?, example(4)?])?;
        assert!(trainer.step(0.01)?.is_normal());
    }
    let alone = machine(&[("gpu", to_train - 1)]);
    says(
        parts(&file, &alone.registry, &options),
        "does not fit for training on batches of 6 tokens: gpu: layers 0 to 7",
    );
    Ok(())
}

#[test]
fn gpus_fill_up_before_the_cpu_is_used() -> Result<()> {
    let machine = machine(&[("a", 330_000), ("b", 480_000), ("cpu", AMPLE)]);
    let (file, options) = (file("llama"), options(&machine.registry, &["a", "b"]));
    assert_eq!(layers(&parts(&file, &machine.registry, &options)?), "cpu 0..3, a 3..5, b 5..8");
    run(&file, &machine.registry, &options).map(drop)
}

#[test]
fn what_cannot_fit_is_refused_with_its_sizes_except_on_the_cpu() -> Result<()> {
    let (file, alone) = (file("llama"), machine(&[("gpu", 500_000)]));
    let error = parts(&file, &alone.registry, &options(&alone.registry, &[])).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    says::<()>(Err(error.clone()), "32 tokens: gpu: layers 0 to 7, 1.0 MB (weights 1.0 MB, cache 32.8 kB, working ");
    says::<()>(Err(error), "of 500.0 kB free");

    let machine = machine(&[("gpu", 500_000), ("cpu", 1000)]);
    let mut options = options(&machine.registry, &["cpu"]);
    assert_eq!(layers(&parts(&file, &machine.registry, &options)?), "cpu 0..8");
    options.devices.push(machine.registry.device("gpu")?);
    options.shares = Some(vec![1.0, 3.0]);
    says(parts(&file, &machine.registry, &options), "gpu: layers 2 to 7");
    Ok(())
}

#[test]
fn shares_and_a_number_of_layers_override_the_memory() -> Result<()> {
    let (file, machine) = (file("llama"), machine(&[("a", AMPLE), ("b", AMPLE), ("cpu", AMPLE)]));
    let with = |shares: Option<&[f64]>, gpu_layers| {
        let mut options = options(&machine.registry, &["b", "a"]);
        (options.shares, options.gpu_layers) = (shares.map(Vec::from), gpu_layers);
        parts(&file, &machine.registry, &options).map(|parts| layers(&parts))
    };
    assert_eq!(with(Some(&[3.0, 1.0]), None)?, "b 0..6, a 6..8");
    assert_eq!(with(Some(&[0.0, 1.0]), Some(99))?, "a 0..8");
    assert_eq!(with(Some(&[3.0, 1.0]), Some(4))?, "cpu 0..4, b 4..7, a 7..8");
    assert_eq!(with(None, Some(0))?, "cpu 0..8");
    says(with(Some(&[1.0]), None), "one share for each device: 2, not 1");
    for shares in [[0.0, 0.0], [-1.0, 2.0], [f64::NAN, 1.0], [f64::MAX, f64::MAX]] {
        says(with(Some(&shares), None), "must be finite");
    }

    let alone = self::machine(&[("gpu", AMPLE)]);
    let mut options = options(&alone.registry, &[]);
    options.gpu_layers = Some(5);
    says(parts(&file, &alone.registry, &options), "no CPU device for 3 of the 8 layers");
    Ok(())
}

#[test]
fn the_weights_of_a_lacking_op_are_loaded_where_it_runs() -> Result<()> {
    let (file, machine) = (file("llama"), machine(&[("gpu", AMPLE), ("cpu", AMPLE)]));
    machine.faulty[0].refuse(|instruction| instruction.op == Op::GetRows);
    let options = options(&machine.registry, &[]);
    file.open(|gguf| {
        let placement = Placement::new(gguf, &machine.registry, &options)?;
        assert_eq!(layers(&placement.parts()?), "cpu 0..0, gpu 0..8");
        let [fallback] = placement.fallbacks() else { panic!("{:?}", placement.fallbacks()) };
        assert_eq!((fallback.op, fallback.to.name()), (Op::GetRows, "cpu"));
        Ok(())
    })?;
    let mut context = run(&file, &machine.registry, &options)?;
    assert_eq!(received_for_a_token(&machine, &mut context)?, [4 + 4 + 4 * 64, 4]);
    Ok(())
}

/// A GPU whose buffers hold so many bytes, and a CPU.
fn with_small_buffers(largest: usize) -> Machine {
    let faulty =
        vec![FaultyDevice::with_small_buffers("gpu", AMPLE, largest), FaultyDevice::new("cpu", DeviceKind::Cpu, AMPLE)];
    let mut registry = Registry::empty();
    registry.register(FaultyBackend(faulty.clone()));
    Machine { faulty, registry }
}

#[test]
fn matrices_that_are_too_large_for_a_gpus_buffers_lie_there_in_pieces() -> Result<()> {
    // In f32, only the feed-forward block's are too large at first, and then the embedding too.
    let cases = [(DType::F32, 4 * 64 * 64, 0), (DType::F32, 12_000, 1), (DType::Q8_0, 3_300, 1)];
    for (family, (dtype, largest, lookups)) in ["llama", "qwen2", "qwen3moe"].iter().flat_map(|f| cases.map(|c| (f, c)))
    {
        let (file, machine) = (File::new(family, dtype), with_small_buffers(largest));
        let mut options = options(&machine.registry, &[]);
        (options.context.length, options.context.batch) = (8, 1);
        file.open(|gguf| {
            let placement = Placement::new(gguf, &machine.registry, &options)?;
            let fallbacks = placement.fallbacks();
            assert_eq!(fallbacks.len(), lookups, "{family} {dtype}: {fallbacks:?}");
            let reason = format!("its buffers may have {largest}");
            assert!(fallbacks.iter().all(|it| it.op == Op::GetRows && it.to_string().contains(&reason)));
            Ok(())
        })?;
        let mut context = run(&file, &machine.registry, &options)?;
        assert_eq!(received_for_a_token(&machine, &mut context)?[1], 4 * lookups, "{family} {dtype}");
    }
    Ok(())
}

#[test]
fn a_matrix_in_pieces_moves_whole_to_a_device_that_has_its_op() -> Result<()> {
    let (file, machine) = (file("qwen3moe"), with_small_buffers(4 * 64 * 128));
    machine.faulty[0].refuse(|instruction| instruction.op == Op::ExpertMatMul);
    let options = options(&machine.registry, &[]);
    assert_eq!(parts(&file, &machine.registry, &options)?[0].weights, (LAYERS * 3 * 5 * 96 * 64 * 4) as u64);
    run(&file, &machine.registry, &options).map(drop)
}

#[test]
fn training_passes_through_pieces_but_needs_the_output_matrix_whole() -> Result<()> {
    // Matrices with a side of 2,048 are too large, and a batch's activations are not.
    let (mut file, machine) = (File::with_layers("qwen2", DType::F32, 1), with_small_buffers(400_000));
    file.metadata.insert("qwen2.feed_forward_length", 2048u32);
    for (part, shape) in [("gate", [2048, 64]), ("up", [2048, 64]), ("down", [64, 2048])] {
        file.add(&format!("blk.0.ffn_{part}.weight"), &shape);
    }
    let (mut options, whole) = (options(&machine.registry, &[]), file.load("reference")?);
    let start = Adapter::untrained(whole.config(), 2, 4.0, 0)?;
    let train = |model: &Model| {
        let mut trainer = Trainer::new(model, &start, &TrainerOptions::default())?;
        trainer.accumulate(&[Example::new(TOKENS.to_vec(), Some(1..TOKENS.len()))?])?;
        trainer.step(0.01)
    };
    let placed = |file: &File| file.open(|gguf| Placement::new(gguf, &machine.registry, &options)?.load());
    let (norm, expected) = (train(&placed(&file)?)?, train(&whole)?);
    assert!((norm / expected - 1.0).abs() < 1e-4, "{norm} {expected}");

    for name in ["token_embd.weight", "output.weight"] {
        file.add(name, &[2048, 64]);
    }
    says(train(&placed(&file)?), "the output matrix lies on gpu in pieces");
    (options.adapter, options.training) = (Some(start), Some(TrainerOptions::default()));
    assert_eq!(parts(&file, &machine.registry, &options)?[0].weights, 2 * 2048 * 64 * 4);
    Ok(())
}

#[test]
fn a_lacking_op_goes_to_the_cpu_before_a_software_device() -> Result<()> {
    let mut machine = machine(&[("gpu", AMPLE), ("cpu", AMPLE)]);
    machine.registry = Registry::empty();
    machine.faulty.push(FaultyDevice::new("oracle", DeviceKind::Software, AMPLE));
    machine.registry.register(FaultyBackend(machine.faulty.clone()));
    let (file, options) = (file("llama"), options(&machine.registry, &["gpu", "oracle"]));
    for (lacking, expected) in machine.faulty.iter().zip(["cpu", "oracle"]) {
        lacking.refuse(|instruction| instruction.op == Op::GetRows);
        let to = file.open(|gguf| Ok(Placement::new(gguf, &machine.registry, &options)?.fallbacks()[0].to.clone()))?;
        assert_eq!(to.name(), expected);
    }
    Ok(())
}

#[test]
fn a_lone_cpu_plans_only_if_memory_is_short_or_its_part_is_asked_for() -> Result<()> {
    for (capacity, short) in [(AMPLE, false), (1_500_000, true)] {
        let (machine, planned) = (machine(&[("cpu", capacity)]), Arc::new(AtomicBool::new(false)));
        let asked = Arc::clone(&planned);
        machine.faulty[0].refuse(move |_| {
            asked.store(true, SeqCst);
            false
        });
        file("llama").open(|gguf| {
            let placement = Placement::new(gguf, &machine.registry, &options(&machine.registry, &[]))?;
            assert_eq!((placement.devices().len(), planned.load(SeqCst)), (1, short));
            assert!(placement.parts()?[0].working > 0);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn any_op_may_be_lacking_and_no_token_copies_a_weight_or_a_cache() -> Result<()> {
    let file = File::new("qwen3moe", DType::Q8_0);
    for op in ["matmul", "expert_matmul", "rms_norm", "mul", "add", "rope", "set_rows", "attention", "top_k"] {
        let machine = machine(&[("gpu", AMPLE), ("cpu", AMPLE)]);
        machine.faulty[0].refuse(move |instruction| instruction.op.name() == op);
        let mut options = options(&machine.registry, &[]);
        options.context.length = 1024;
        let received = received_for_a_token(&machine, &mut run(&file, &machine.registry, &options)?)?;
        // The smallest of the large weights has 4,352 bytes, in each of two layers.
        assert!(received.iter().all(|bytes| (1..2 * 4352).contains(bytes)), "{op}: {received:?}");
    }
    Ok(())
}

#[test]
fn the_real_cpu_runs_what_a_gpu_lacks() -> Result<()> {
    let file = File::new("llama", DType::F32);
    // Products that only batches need leave their weights on the GPU, so those pass through the CPU's staging buffer.
    let gpu = FaultyDevice::new("gpu", DeviceKind::Gpu, AMPLE);
    gpu.refuse(|instruction| instruction.op == Op::MatMul && instruction.output.shape[0] > 1);
    let mut registry = Registry::built_in();
    registry.register(FaultyBackend(vec![gpu]));
    let options = options(&registry, &[]);
    let parts = parts(&file, &registry, &options)?;
    assert_eq!((&*layers(&parts), parts[0].weights), ("cpu 0..0, gpu 0..2", 0));

    let (_, found) = feed(&file.open(|gguf| Placement::new(gguf, &registry, &options)?.load())?, &options.context)?;
    let (_, expected) = feed(&file.load("reference")?, &options.context)?;
    // The logits are about 1, and sums in another order can round a cached value to the next `f16`.
    assert!(found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-2));
    Ok(())
}

#[test]
fn a_failing_device_leaves_the_sequence_as_it_was() -> Result<()> {
    let (file, machine) = (file("llama"), machine(&[("a", AMPLE), ("b", AMPLE)]));
    let mut context = run(&file, &machine.registry, &options(&machine.registry, &["a", "b"]))?;
    let expected = context.feed(&[5], Logits::Last)?.to_vec();
    context.truncate(TOKENS.len());

    machine.faulty[0].fail_allocations_after(Some(0));
    says(context.feed(&[1, 2], Logits::Last), "a: cannot allocate");
    assert_eq!(context.feed(&[5], Logits::Last)?, expected);
    machine.faulty[1].lose_after(0);
    says(context.feed(&[1], Logits::Last), "b: the device is lost");
    assert_eq!(context.tokens().len(), TOKENS.len() + 1);
    Ok(())
}

#[test]
fn the_cpu_and_the_reference_share_evenly_and_the_cpu_still_fuses() -> Result<()> {
    let (file, registry) = (file("llama"), Registry::built_in());
    for (names, split) in
        [(["cpu", "reference"], "cpu 0..4, reference 4..8"), (["reference", "cpu"], "reference 0..4, cpu 4..8")]
    {
        let mut options = options(&registry, &names);
        options.context.stream.profile = true;
        assert_eq!(layers(&parts(&file, &registry, &options)?), split);
        let model = file.open(|gguf| Placement::new(gguf, &registry, &options)?.load())?;
        let profile = feed(&model, &options.context)?.0.session().take_profile();
        let on_cpu = profile.iter().filter(|step| step.run == 1 && step.device.name() == "cpu");
        let (copies, steps): (Vec<_>, Vec<_>) = on_cpu.partition(|step| step.info.label.contains("bytes from"));
        assert_eq!((copies.len(), steps.len()), (if names[0] == "cpu" { 0 } else { 2 }, 4 * 5 + 1), "{steps:#?}");
    }
    Ok(())
}

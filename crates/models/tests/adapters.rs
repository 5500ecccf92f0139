//! Adapters on tiny random models: running them, and training them.

mod common;

use common::{File, error, says};
use tensorite::{Array, DType, Registry, Result, gguf::Gguf};
use tensorite_models::{Adapter, Context, ContextOptions, Example, Logits, Model, Placement, PlacementOptions};
use tensorite_models::{Trainer, TrainerOptions};

const FAMILIES: [&str; 4] = ["llama", "qwen2", "qwen3", "qwen3moe"];
const TOKENS: [u32; 12] = [3, 41, 0, 17, 17, 49, 8, 22, 5, 30, 1, 44];
const RANK: usize = 3;

/// Sums in another order can round a key or a value to the neighbouring `f16`, which is 2⁻¹⁰ away.
const KEY_ROUNDING: f32 = 2e-3;

/// A random adapter for those of the model's matrices that `wanted` accepts.
fn adapter_for(model: &File, alpha: f32, wanted: impl Fn(&str) -> bool) -> File {
    let mut file = File::empty(DType::F32);
    file.metadata.insert("general.architecture", model.metadata.require::<&str>("general.architecture").unwrap());
    file.metadata.insert("general.type", "adapter");
    file.metadata.insert("adapter.type", "lora");
    file.metadata.insert("adapter.lora.alpha", alpha);
    // A table of n-grams stays in the file, where nothing changes it.
    let is_loaded = |name: &str| !(model.architecture() == "qwen4exp" && name.starts_with("per_layer_token_embd"));
    for (name, (ty, _)) in model.tensors.iter().filter(|(name, _)| wanted(name) && is_loaded(name)) {
        let is_matrix =
            name.ends_with(".weight") && !["conv1d.", "conv.weight", "_norm."].iter().any(|part| name.contains(part));
        let Some((outer, &[outputs, inputs])) = ty.shape.split_last_chunk().filter(|_| is_matrix) else { continue };
        let [down, up] =
            if name.contains("embd") { [[outputs, RANK], [inputs, RANK]] } else { [[RANK, inputs], [outputs, RANK]] };
        file.add(&format!("{name}.lora_a"), &[outer, &down].concat());
        file.add(&format!("{name}.lora_b"), &[outer, &up].concat());
    }
    file
}

fn values(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
}

/// Adds the adapter's changes to the weights themselves.
fn merge(model: &mut File, adapter: &File, scale: f32) {
    for (name, (ty, bytes)) in &mut model.tensors {
        let half = |half| adapter.tensors.get(&format!("{name}.{half}")).map(|(_, bytes)| values(bytes));
        let (Some(a), Some(b), &[.., outputs, inputs]) = (half("lora_a"), half("lora_b"), &ty.shape[..]) else {
            continue;
        };
        let term = |row: usize, column: usize, r: usize| match name.contains("embd") {
            true => a[row * RANK + r] * b[column * RANK + r],
            false => b[row * RANK + r] * a[(row / outputs * RANK + r) * inputs + column],
        };
        let changed = |(at, w)| w + scale * (0..RANK).map(|r| term(at / inputs, at % inputs, r)).sum::<f32>();
        *bytes = values(bytes).into_iter().enumerate().map(changed).flat_map(f32::to_le_bytes).collect();
    }
}

fn logits(model: &Model, batch: usize) -> Result<Vec<f32>> {
    let mut options = ContextOptions::default();
    (options.length, options.batch) = (16, batch);
    Ok(Context::new(model, &options)?.feed(&TOKENS, Logits::All)?.to_vec())
}

/// The model with a layer on each of two devices.
fn split(file: &File, adapter: Option<Adapter>) -> Result<Model> {
    let (registry, mut options) = (Registry::built_in(), PlacementOptions::default());
    options.devices = vec![registry.device("cpu")?, registry.device("reference")?];
    (options.shares, options.adapter, options.context.length) = (Some(vec![1.0, 1.0]), adapter, 16);
    file.open(|gguf| Placement::new(gguf, &registry, &options)?.load())
}

#[test]
fn an_adapter_acts_as_if_it_were_added_to_the_weights() -> Result<()> {
    for (family, alpha) in FAMILIES.into_iter().zip([0.6, 0.0, 0.3, 0.6]) {
        let mut file = File::new(family, DType::F32);
        // Merging into a tied embedding would change the output too.
        let changes = adapter_for(&file, alpha, |name| family != "llama" || name.starts_with("blk"));
        let (adapter, plain) = (changes.open(Adapter::from_gguf)?, file.load("cpu")?);
        let other = adapter_for(&file, 1.0, |_| true).open(Adapter::from_gguf)?;
        let models = [plain.with_adapter(&other)?.with_adapter(&adapter)?, split(&file, Some(adapter))?];
        merge(&mut file, &changes, if alpha == 0.0 { 1.0 } else { alpha / RANK as f32 });
        let expected = logits(&file.load("reference")?, 16)?;
        assert!(error(&logits(&plain, 16)?, &expected) > 0.3);
        for (model, batch) in models.iter().flat_map(|model| [(model, 1), (model, 16)]) {
            let error = error(&logits(model, batch)?, &expected);
            assert!(error < KEY_ROUNDING, "{family}, {model:?}, {batch} at a time: {error}");
        }
    }
    Ok(())
}

#[test]
fn so_it_does_in_every_family() -> Result<()> {
    for (name, mut file) in File::of_every_family() {
        file.use_every_expert();
        let changes = adapter_for(&file, 0.6, |name| !name.starts_with("token_embd"));
        let (plain, adapted) = (file.load("cpu")?, split(&file, Some(changes.open(Adapter::from_gguf)?))?);
        merge(&mut file, &changes, 0.6 / RANK as f32);
        let (expected, found) = (logits(&file.load("cpu")?, 16)?, logits(&adapted, 16)?);
        let errors = [error(&found, &expected), error(&logits(&plain, 16)?, &expected)];
        assert!(errors[0] < KEY_ROUNDING && errors[1] > 0.1, "{name}: {errors:?}");
    }
    Ok(())
}

#[test]
fn an_adapters_norms_replace_the_models_and_are_trained() -> Result<()> {
    let mut file = File::new("qwen3", DType::F32);
    let mut changes = adapter_for(&file, 0.6, |name| name.contains("ffn_up"));
    let pairs = changes.open(Adapter::from_gguf)?;
    for (name, (ty, _)) in file.tensors.iter().filter(|(name, _)| name.ends_with("_norm.weight")) {
        changes.add(name, &ty.shape);
    }
    let (adapter, plain) = (changes.open(Adapter::from_gguf)?, file.load("cpu")?);
    let (adapted, spread) = (plain.with_adapter(&adapter)?, split(&file, Some(adapter.clone()))?);
    merge(&mut file, &changes, 0.6 / RANK as f32);
    file.tensors.extend(changes.tensors.into_iter().filter(|(name, _)| name.ends_with("_norm.weight")));
    let expected = logits(&file.load("reference")?, 16)?;
    assert!(error(&logits(&adapted, 16)?, &expected) < KEY_ROUNDING);
    assert!(error(&logits(&spread, 1)?, &expected) < KEY_ROUNDING);
    let without = logits(&plain.with_adapter(&pairs)?, 16)?;
    assert!(error(&without, &expected) > 0.1);
    assert_eq!(logits(&adapted.with_adapter(&pairs)?, 16)?, without);

    let mut trainer = Trainer::new(&plain, &adapter, &TrainerOptions::default())?;
    assert_eq!(trainer.adapter()?, adapter);
    trainer.accumulate(&examples()?)?;
    trainer.step(1e-2)?;
    assert!(trainer.adapter()?.tensors().zip(adapter.tensors()).all(|(new, old)| new.0 == old.0 && new.1 != old.1));
    Ok(())
}

#[test]
fn an_adapter_for_joined_projections_acts_as_if_it_were_added_to_them() -> Result<()> {
    let mut file = File::new("qwen2", DType::F32);
    file.join_projections("weight");
    let changes = adapter_for(&file, 0.6, |name| name.contains("attn_qkv"));
    let adapted = file.load("cpu")?.with_adapter(&changes.open(Adapter::from_gguf)?)?;
    merge(&mut file, &changes, 0.6 / RANK as f32);
    assert!(error(&logits(&adapted, 16)?, &logits(&file.load("reference")?, 16)?) < KEY_ROUNDING);
    Ok(())
}

/// The model that `convert` makes of the two.
fn converted(model: &File, adapter: &File) -> Result<Model> {
    let (folder, mut options) = (tempfile::tempdir()?, tensorite_convert::Options::default());
    let (path, of) = (folder.path().join("merged"), |gguf: &Gguf| gguf.paths().next().unwrap().to_owned());
    adapter.open(|adapter| {
        (options.mix, options.lora) = ("f32".parse()?, Some(of(adapter)));
        model.open(|model| tensorite_convert::convert(&of(model), &path, &options, &|_, _| ()))
    })?;
    Model::load(&Gguf::open(&path)?, &Registry::built_in().device("cpu")?)
}

#[test]
fn a_merged_model_acts_as_the_adapter_does() -> Result<()> {
    let check = |name: &str, file: &File, changes: &File| {
        let adapted = file.load("cpu")?.with_adapter(&changes.open(Adapter::from_gguf)?)?;
        let error = error(&logits(&converted(file, changes)?, 16)?, &logits(&adapted, 16)?);
        assert!(error < KEY_ROUNDING, "{name}: {error}");
        Result::<()>::Ok(())
    };
    for (name, mut file) in File::of_every_family() {
        file.use_every_expert();
        check(&name, &file, &adapter_for(&file, 0.6, |_| true))?;
    }
    // The adapter may have been made for a file that joins other modules, and a norm is replaced.
    let (apart, mut joined) = (File::new("qwen2", DType::F32), File::new("qwen2", DType::F32));
    joined.join_projections("weight");
    for (file, other) in [(&apart, &joined), (&joined, &apart)] {
        let mut changes = adapter_for(other, 0.0, |name| name.starts_with("blk.1.attn_") && !name.contains("output"));
        changes.add("output_norm.weight", &[64]);
        check("qwen2", file, &changes)?;
    }
    Ok(())
}

#[test]
fn an_untrained_adapter_changes_nothing_and_survives_a_file() -> Result<()> {
    let folder = tempfile::tempdir()?;
    for family in FAMILIES {
        let (model, path) = (File::new(family, DType::F32).load("reference")?, folder.path().join("adapter"));
        let adapter = Adapter::untrained(model.config(), 4, 8.0, 1)?;
        adapter.save(&path)?;
        assert_eq!(Adapter::from_gguf(&Gguf::open(&path)?)?, adapter);
        assert_ne!(Adapter::untrained(model.config(), 4, 8.0, 2)?, adapter);
        assert_eq!(logits(&model.with_adapter(&adapter)?, 16)?, logits(&model, 16)?);
        says(Adapter::untrained(model.config(), 65, 8.0, 1), "the rank is 65");
    }
    Ok(())
}

#[test]
fn an_adapter_that_does_not_fit_is_refused_by_name() {
    const Q: &str = "blk.1.attn_q.weight.lora_a";
    let file = File::new("llama", DType::F32);
    let spoilt = |spoil: fn(&mut File), expected| {
        let mut adapter = adapter_for(&file, 1.0, |name| name.contains("attn_q"));
        spoil(&mut adapter);
        says(adapter.open(Adapter::from_gguf).and_then(|adapter| split(&file, Some(adapter))), expected);
        says(converted(&file, &adapter), expected);
    };
    spoilt(|it| drop(it.metadata.insert("general.architecture", "qwen2")), r#"is "qwen2", not "llama""#);
    spoilt(|it| drop(it.metadata.insert("general.type", "model")), "no adapter");
    spoilt(|it| drop(it.metadata.insert("adapter.type", "ia3")), "ia3");
    spoilt(|it| drop(it.metadata.insert("adapter.alora.invocation_tokens", vec![1u32])), "activated");
    spoilt(|it| drop(it.metadata.insert("adapter.lora.alpha", f32::NAN)), "alpha is NaN");
    spoilt(|it| drop(it.tensors.remove(Q)), "lacks its other half, blk.1.attn_q.weight.lora_a");
    spoilt(|it| it.tensors.clear(), "changes no matrix");
    spoilt(|it| it.add(Q, &[RANK, 32]), "[3, 32] and [64, 3] for blk.1.attn_q.weight, not [3, 64] and [64, 3]");
    spoilt(|it| it.add(Q, &[RANK + 1, 64]), "[4, 64] and [64, 3]");
    spoilt(|it| it.add(Q, &[64]), "no matrix of weights");
    spoilt(|it| it.add("blk.0.attn_q.bias", &[64]), "ends in neither");
    spoilt(|it| it.add("blk.0.attn_norm.weight", &[32]), "[32] for blk.0.attn_norm.weight");
    spoilt(|it| it.add("blk.0.attn_q_norm.weight", &[16]), "no such norm");
    spoilt(
        |it| ["a", "b"].iter().for_each(|half| it.add(&format!("blk.2.attn_q.weight.lora_{half}"), &[4, 4])),
        "no such",
    );
    spoilt(
        |it| ["a", "b"].iter().for_each(|half| it.add(&format!("output_norm.weight.lora_{half}"), &[4, 4])),
        "no such",
    );
    says(adapter_for(&file, 1.0, |_| true).load("cpu"), "an adapter, not a model");
}

fn examples() -> Result<Vec<Example>> {
    let [a, b, c] = [&TOKENS[..], &TOKENS[4..9], &TOKENS.repeat(3)].map(<[u32]>::to_vec);
    [Example::new(a, [2..5, 9..12]), Example::new(b, Some(0..5)), Example::new(c, Some(30..35))].into_iter().collect()
}

fn trainable(file: &File) -> File {
    adapter_for(file, 0.6, |name| !name.starts_with("output"))
}

/// The gradient of the mean loss, which is ten times the first moment after one step.
fn gradient(model: &Model, start: &Adapter, batches: &[&[Example]], recompute: bool) -> Result<Vec<f32>> {
    let mut options = TrainerOptions::default();
    (options.clip, options.recompute) = (1e9, recompute);
    let mut trainer = Trainer::new(model, start, &options)?;
    batches.iter().try_for_each(|batch| trainer.accumulate(batch).map(drop))?;
    trainer.step(0.0)?;
    let moments = trainer.state()?.into_iter().filter(|(name, _)| name.ends_with("first_moment"));
    Ok(moments.flat_map(|(_, array)| values(array.as_bytes())).map(|moment| 10.0 * moment).collect())
}

#[test]
fn the_loss_is_that_of_the_logits_at_the_tokens_that_count() -> Result<()> {
    for (family, mut file) in File::of_every_family() {
        file.use_every_expert();
        let (model, adapter) = (file.load("cpu")?, trainable(&file).open(Adapter::from_gguf)?);
        let (mut context, examples) =
            (Context::new(&model.with_adapter(&adapter)?, &ContextOptions::default())?, examples()?);
        let mut expected = 0.0;
        for example in &examples {
            context.truncate(0);
            for (row, target) in
                context.feed(example.inputs(), Logits::All)?.chunks(common::VOCABULARY).zip(example.targets())
            {
                expected += target.map_or(0.0, |id| row.iter().map(|it| it.exp()).sum::<f32>().ln() - row[id as usize]);
            }
        }
        let found = Trainer::new(&model, &adapter, &TrainerOptions::default())?.evaluate(&examples)?;
        assert_eq!(found.tokens, 15);
        assert!((found.sum as f32 / expected - 1.0).abs() < 1e-4, "{family}: {found:?}, not {expected}");
    }
    Ok(())
}

#[test]
fn an_indexer_only_chooses_and_so_cannot_be_trained() -> Result<()> {
    let file = File::tiny("qwen4_exp_text");
    let (model, options) = (file.load("cpu")?, TrainerOptions::default());
    let given = adapter_for(&file, 0.6, |name| name.contains("indexer.q_proj")).open(Adapter::from_gguf)?;
    says(Trainer::new(&model, &given, &options)?.accumulate(&examples()?), "cannot train blk.1.indexer.q_proj");
    let new = gradient(&model, &Adapter::untrained(model.config(), RANK, 1.0, 0)?, &[&examples()?], true)?;
    assert!(new.iter().all(|value| value.is_finite()) && new.iter().any(|&value| value != 0.0));
    Ok(())
}

#[test]
fn the_gradient_is_the_slope_of_the_loss_however_it_is_computed() -> Result<()> {
    for family in FAMILIES {
        let (mut file, all) = (File::new(family, DType::F32), examples()?);
        // The loss jumps where a token changes experts, so each uses all five.
        file.metadata.insert("qwen3moe.expert_used_count", 5u32);
        let (oracle, start) = (file.load("reference")?, trainable(&file).open(Adapter::from_gguf)?);
        let expected = gradient(&oracle, &start, &[&all], false)?;
        for (model, batches) in
            [(file.load("cpu")?, &[&all[..1], &all[1..2], &all[2..]][..]), (split(&file, None)?, &[&all])]
        {
            let error = error(&gradient(&model, &start, batches, true)?, &expected);
            assert!(error < KEY_ROUNDING, "{family}, {model:?}: {error}");
        }

        // Along the gradient, the slope is its norm. Shorter steps would measure the rounding of keys and values.
        let (norm, distance) = (expected.iter().map(|it| it * it).sum::<f32>().sqrt(), 0.05);
        let loss_at = |distance: f32| -> Result<f32> {
            let (mut moved, mut direction) = (trainable(&file), expected.iter());
            for (_, bytes) in moved.tensors.values_mut() {
                let each = values(bytes).into_iter().zip(&mut direction);
                *bytes = each.flat_map(|(value, slope)| (value + distance * slope / norm).to_le_bytes()).collect();
            }
            let mut trainer = Trainer::new(&oracle, &moved.open(Adapter::from_gguf)?, &TrainerOptions::default())?;
            Ok(trainer.evaluate(&all)?.mean() as f32)
        };
        let slope = (loss_at(distance)? - loss_at(-distance)?) / (2.0 * distance);
        assert!((slope / norm - 1.0).abs() < 0.01, "{family}: the slope is {slope}, and the norm {norm}");
    }
    Ok(())
}

#[test]
fn quantized_weights_train_with_activations_that_are_all_but_exact() -> Result<()> {
    let (file, all) = (File::new("llama", DType::Q8_0), examples()?);
    let start = trainable(&file).open(Adapter::from_gguf)?;
    let [expected, found] = ["reference", "cpu"].map(|device| gradient(&file.load(device)?, &start, &[&all], true));
    let error = error(&found?, &expected?);
    assert!(error < KEY_ROUNDING, "{error}");
    Ok(())
}

#[test]
fn the_optimizer_takes_few_steps_for_any_number_of_layers() -> Result<()> {
    // A large gradient's norm is summed by rows first.
    for (layers, wanted) in [(1, 13), (4, 14), (16, 14)] {
        let model = File::with_layers("llama", DType::F32, layers).load("cpu")?;
        let trainer =
            Trainer::new(&model, &Adapter::untrained(model.config(), 32, 8.0, 0)?, &TrainerOptions::default())?;
        let update = trainer.runs().next().unwrap();
        assert!(update.steps.len() == wanted, "{update}");
    }
    Ok(())
}

#[test]
fn a_quantized_model_learns_and_a_restored_trainer_goes_on_alike() -> Result<()> {
    let (model, examples) = (File::new("qwen3", DType::Q4_0).load("cpu")?, examples()?);
    let new = || Trainer::new(&model, &Adapter::untrained(model.config(), 8, 16.0, 0)?, &TrainerOptions::default());
    let train = |trainer: &mut Trainer, steps| {
        (0..steps).try_for_each(|_| trainer.accumulate(&examples).and_then(|_| trainer.step(1e-2)).map(drop))
    };
    let (mut first, mut second) = (new()?, new()?);
    let before = first.evaluate(&examples)?.mean();
    train(&mut first, 10)?;
    let state = first.state()?;
    second.restore(10, |name| Ok(state.iter().find(|(own, _)| own == name).unwrap().1.clone()))?;
    [&mut first, &mut second].into_iter().try_for_each(|trainer| train(trainer, 20))?;
    assert_eq!(first.adapter()?, second.adapter()?);
    assert!(first.evaluate(&examples)?.mean() < before / 10.0);

    says(first.step(1e-2), "needs gradients");
    says(first.accumulate(&[]), "not 0");
    says(first.accumulate(&[Example::new(vec![1, 50], Some(1..2))?]), "no token 50");
    says(first.restore(1, |_| Array::zeros(DType::F32, &[1])), "should be");
    let but_last = |name: &str| state[..state.len() - 1].iter().find(|it| it.0 == name).map(|it| it.1.clone());
    says(first.restore(1, |name| but_last(name).map_or_else(|| Array::zeros(DType::F32, &[1]), Ok)), "should be");
    assert_eq!(first.state()?, second.state()?);
    says(Example::new(vec![1, 2], Some(0..1)), "no token to predict");
    says(Example::new(vec![1, 2], Some(1..3)), "none at 1..3");
    let with_output = adapter_for(&File::new("qwen3", DType::F32), 1.0, |_| true).open(Adapter::from_gguf)?;
    says(Trainer::new(&model, &with_output, &TrainerOptions::default()), "cannot train with output.weight.lora_a");
    Ok(())
}

//! What must hold for every family, on the tiny models of `families.json`. `tests/transformers` checks their logits.

mod common;

use common::{File, VOCABULARY, error, says};
use tensorite::gguf::Gguf;
use tensorite::{Array, DType, DeviceKind, Registry, Result, TensorType};
use tensorite_families::Family;
use tensorite_faulty::{FaultyBackend, FaultyDevice};
use tensorite_models::{Context, ContextOptions, Importance, Logits, Model, Placement, PlacementOptions};

/// Sums in another order can round a cached key or value to the neighbouring `f16`, which is 2⁻¹⁰ away.
const CACHE_ROUNDING: f32 = 1e-3;

fn tokens(count: usize, seed: u64) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    Vec::from_iter((0..count).map(|_| random.u32(..VOCABULARY as u32)))
}

fn options(length: usize, batch: usize) -> ContextOptions {
    let mut options = ContextOptions::default();
    (options.length, options.batch) = (length, batch);
    options
}

/// The last token's logits, from one batch. Its cache is no ring.
fn cold(model: &Model, tokens: &[u32]) -> Result<Vec<f32>> {
    let all = Context::new(model, &options(tokens.len(), tokens.len()))?.feed(tokens, Logits::All)?.to_vec();
    Ok(all[all.len() - VOCABULARY..].to_vec())
}

#[test]
fn every_family_has_a_tiny_model() {
    let tested = Vec::from_iter(File::of_every_family().map(|(_, file)| file.architecture().to_owned()));
    Family::all().for_each(|family| assert!(tested.contains(&family.architecture.into()), "{}", family.architecture));
}

#[test]
fn a_sequence_that_is_rewound_and_grown_has_the_logits_of_a_cold_run() -> Result<()> {
    for (name, file) in File::of_every_family() {
        let model = file.load("cpu")?;
        let mut context = Context::new(&model, &options(20, 5))?;
        // Back by five, three drafted tokens rejected, past the length of a ring, and back to what it has lost.
        for (seed, (kept, added)) in (0..).zip([(0, 20), (15, 1), (16, 4), (17, 1), (18, 47), (64, 1), (9, 2)]) {
            context.truncate(kept);
            context.grow(kept + added)?;
            let found = context.feed(&tokens(added, seed), Logits::Last)?.to_vec();
            let error = error(&found, &cold(&model, context.tokens())?);
            assert!(error < CACHE_ROUNDING, "{name}, {added} after {kept}: {error}");
        }
    }
    Ok(())
}

#[test]
fn an_importance_matrix_counts_each_input_of_each_matrix_of_the_layers() -> Result<()> {
    let folder = tempfile::tempdir()?;
    for (family, file) in File::of_every_family() {
        let (model, path) = (file.load("cpu")?, folder.path().join("imatrix"));
        let mut importance = file.open(|gguf| Importance::new(&model, gguf, 8, &Default::default()))?;
        tokens(24, 0).chunks(8).try_for_each(|chunk| importance.add(chunk))?;
        importance.save(&path, "text")?;
        let saved = Gguf::open(&path)?;
        // An indexer has nothing to choose among so few keys.
        let is_product =
            |name: &str| !["conv1d.", "conv.weight", "_norm.", "indexer."].iter().any(|part| name.contains(part));
        let weights = file.tensors.iter().filter(|(name, _)| name.starts_with("blk.") && name.ends_with(".weight"));
        for (name, (ty, _)) in weights.filter(|(name, (ty, _))| ty.shape.len() > 1 && is_product(name)) {
            let read = |ending| Array::from_gguf(&saved, &format!("{name}.{ending}")).map_err(|it| it.context(&family));
            let (sums, counts, columns) = (read("in_sum2")?, read("counts")?, ty.shape.row_len());
            let (sums, counts) = (sums.as_slice::<f32>()?, counts.as_slice::<f32>()?);
            let (matrices, total) = (ty.shape.iter().rev().skip(2).product::<usize>(), counts.iter().sum::<f32>());
            assert!(counts.len() == matrices && sums.len() == matrices * columns, "{family}: {name}");
            let is_met = sums.chunks(columns).map(|sums| sums.iter().sum::<f32>() > 0.0);
            assert!(is_met.eq(counts.iter().map(|&count| count > 0.0)), "{family}: {name}");
            assert!(total > 0.0 && total % 24.0 == 0.0, "{family}: {name}: {counts:?}");
        }
    }
    Ok(())
}

#[test]
fn a_rewind_costs_only_its_tail() -> Result<()> {
    for (name, cached) in [("llama", [57, 3]), ("gemma3_text", [57, 0]), ("qwen3_5_text", [55, 0])] {
        let mut context = Context::new(&File::tiny(name).load("cpu")?, &options(64, 5))?;
        context.feed(&tokens(60, 0), Logits::None)?;
        for (len, cached) in [57, 3].into_iter().zip(cached) {
            context.truncate(len);
            assert_eq!(context.cached(), cached, "{name}");
            context.feed(&[], Logits::None)?;
            assert_eq!((context.cached(), context.tokens().len()), (len, len), "{name}");
        }
    }
    Ok(())
}

#[test]
fn the_cache_of_gemma_3_4b_takes_under_a_gigabyte_for_32768_tokens() -> Result<()> {
    // All that its cache depends on.
    let sizes = [
        ("num_hidden_layers", 34),
        ("num_key_value_heads", 4),
        ("head_dim", 256),
        ("query_pre_attn_scalar", 256),
        ("sliding_window", 1024),
    ];
    let (file, mut placement) = (File::tiny_with("gemma3_text", &sizes), PlacementOptions::default());
    placement.context.length = 32_768;
    let parts = file.open(|gguf| Placement::new(gguf, &Registry::built_in(), &placement)?.parts())?;
    // Five layers keep every token, and the others a window, a batch and a page.
    assert_eq!(parts[0].cache, 4096 * (5 * 32_768 + 29 * (1024 + 512 + 256)));
    assert!(parts[0].cache < 1_000_000_000);
    Ok(())
}

#[test]
fn a_quantized_cache_works_for_rings_shared_keys_and_latents() -> Result<()> {
    for name in ["gpt_oss", "gemma4_text", "deepseek_v3", "qwen4_exp_text"] {
        let (mut file, tokens) = (File::tiny(name), tokens(40, 0));
        file.use_every_expert();
        let model = file.load("cpu")?;
        let logits = |cache| -> Result<_> {
            let mut options = options(64, 5);
            options.cache = cache;
            Ok(Context::new(&model, &options)?.feed(&tokens, Logits::All)?.to_vec())
        };
        // The formats' relative errors on normal values. Up to five layers each read rounded keys and values.
        for (cache, rounding) in [(DType::Q8_0, 0.0054), (DType::Q4_0, 0.086)] {
            let error = error(&logits(cache)?, &logits(DType::F16)?);
            assert!((rounding / 10.0..4.0 * rounding).contains(&error), "{name} with {cache}: {error}");
        }
    }
    Ok(())
}

#[test]
fn two_devices_give_the_same_logits_and_no_token_copies_a_cache() -> Result<()> {
    for (name, file) in File::of_every_family() {
        let devices = ["a", "b"].map(|name| FaultyDevice::new(name, DeviceKind::Gpu, 1 << 30));
        let (mut registry, mut placement) = (Registry::empty(), PlacementOptions::default());
        registry.register(FaultyBackend(devices.to_vec()));
        (placement.devices, placement.context) = (registry.devices().to_vec(), options(128, 5));
        let model = file.open(|gguf| Placement::new(gguf, &registry, &placement)?.load())?;
        let mut context = Context::new(&model, &placement.context)?;
        context.feed(&tokens(6, 0), Logits::Last)?;
        let received = || devices.iter().map(|device| device.counts().received).sum::<usize>();
        let before = received();
        let found = context.feed(&[1], Logits::Last)?.to_vec();
        // The smallest cache here has 8 kB.
        assert!(received() - before < 4096, "{name}: {}", received() - before);
        assert!(error(&found, &cold(&file.load("reference")?, context.tokens())?) < CACHE_ROUNDING, "{name}");
    }
    Ok(())
}

#[test]
fn a_feed_that_fails_leaves_rings_and_states_as_good_as_they_were() -> Result<()> {
    for name in ["gemma2", "granitemoehybrid", "qwen4_exp_text"] {
        let (gpu, mut registry) = (FaultyDevice::new("gpu", DeviceKind::Gpu, 1 << 24), Registry::empty());
        registry.register(FaultyBackend(vec![gpu.clone()]));
        let model = File::tiny(name).open(|gguf| Model::load(gguf, &registry.best()?))?;
        let mut context = Context::new(&model, &options(128, 5))?;
        context.feed(&tokens(11, 0), Logits::None)?;
        // Its batches of five have their plan, and overwrite all. The last has none, and no memory for one.
        let hog =
            tensorite::Tensor::zeros(&registry.best()?, DType::F32, &[((1 << 24) - gpu.counts().held as usize) / 4])?;
        says(context.feed(&tokens(43, 1), Logits::None), "cannot allocate");
        drop(hog);
        let found = context.feed(&[1], Logits::Last)?.to_vec();
        assert!(
            context.tokens().len() == 12 && error(&found, &cold(&model, context.tokens())?) < CACHE_ROUNDING,
            "{name}"
        );
    }
    Ok(())
}

#[test]
fn joined_matrices_equal_separate_ones() -> Result<()> {
    for (name, whole, parts) in [
        ("qwen3_5_text", "blk.0.attn_qkv_gate", &["attn_qkv", "attn_gate"][..]),
        ("qwen3_5_text", "blk.0.ssm_beta_alpha", &["ssm_beta", "ssm_alpha"]),
        ("qwen3_5_text", "blk.1.attn_qkv", &["attn_q", "attn_k", "attn_v"]),
        ("qwen4_exp_text", "blk.1.hc_ffn_down_inject", &["hc_ffn_down", "hc_ffn_inject"]),
        ("gemma4_text with experts", "blk.1.ffn_gate_up_exps", &["ffn_gate_exps", "ffn_up_exps"]),
    ] {
        let mut file = File::tiny(name);
        let expected = cold(&file.load("cpu")?, &tokens(9, 0))?;
        let parts = parts.iter().map(|part| file.tensors.remove(&format!("{}{part}.weight", &whole[..6])).unwrap());
        let parts = Vec::from_iter(parts);
        let (mut ty, axis) = (parts[0].0, parts[0].0.shape.len() - 2);
        ty.shape[axis] = parts.iter().map(|(ty, _)| ty.shape[axis]).sum();
        let matrices: usize = ty.shape[..axis].iter().product();
        let of_matrix =
            |index| parts.iter().flat_map(move |(_, bytes)| bytes.chunks(bytes.len() / matrices).nth(index));
        let bytes = (0..matrices).flat_map(of_matrix).flatten().copied().collect();
        file.tensors.insert(format!("{whole}.weight"), (ty, bytes));
        assert_eq!(cold(&file.load("cpu")?, &tokens(9, 0))?, expected, "{whole}");
    }
    Ok(())
}

/// Qwen3-Next's first files have one matrix, with each key head's query, key, values and gates together.
#[test]
fn the_first_layout_of_qwen3_next_equals_the_later_one() -> Result<()> {
    let mut file = File::tiny("qwen3_next");
    let expected = cold(&file.load("cpu")?, &tokens(9, 0))?;
    let [(mut ty, inputs), (_, gates)] =
        ["qkv", "gate"].map(|part| file.tensors.remove(&format!("blk.0.attn_{part}.weight")).unwrap());
    // In heads of 16 rows, there are two queries, two keys, six values and six gates.
    let (all, order) = ([inputs, gates].concat(), [0, 2, 4, 5, 6, 10, 11, 12, 1, 3, 7, 8, 9, 13, 14, 15]);
    ty.shape[0] = 16 * order.len();
    let heads = Vec::from_iter(all.chunks(all.len() / order.len()));
    file.tensors.insert("blk.0.ssm_in.weight".into(), (ty, order.map(|head| heads[head]).concat()));
    assert!(error(&cold(&file.load("cpu")?, &tokens(9, 0))?, &expected) < CACHE_ROUNDING);
    Ok(())
}

#[test]
fn an_indexer_drops_keys_once_there_are_more_whole_blocks_than_it_may_choose() -> Result<()> {
    let mut file = File::tiny("qwen4_exp_text");
    let sparse = file.load("cpu")?;
    file.metadata.insert("qwen4exp.attention.compress_ratios", vec![0u32; 2]);
    let dense = file.load("cpu")?;
    let apart =
        |len| Ok::<_, tensorite::Error>(error(&cold(&sparse, &tokens(len, 0))?, &cold(&dense, &tokens(len, 0))?));
    // It chooses two blocks of four.
    assert!(apart(11)? < CACHE_ROUNDING && apart(12)? > 10.0 * CACHE_ROUNDING);
    Ok(())
}

#[test]
fn a_table_of_ngrams_takes_no_memory_on_any_device() -> Result<()> {
    let measure = |rows| -> Result<_> {
        let (gpu, mut registry) = (FaultyDevice::new("gpu", DeviceKind::Gpu, 1 << 24), Registry::empty());
        registry.register(FaultyBackend(vec![gpu.clone()]));
        let mut placement = PlacementOptions::default();
        placement.context = options(32, 5);
        let file = File::tiny_with("qwen4_exp_text", &[("ngram_vocab_size_base", rows)]);
        let (parts, model) = file.open(|gguf| {
            let placement = Placement::new(gguf, &registry, &placement)?;
            Ok((placement.parts()?, placement.load()?))
        })?;
        cold(&model, &tokens(9, 0))?;
        Ok((Vec::from_iter(parts.iter().map(|part| part.total())), gpu.counts().held))
    };
    // The larger table alone is more than the device has.
    assert_eq!(measure(70_000)?, measure(50)?);
    Ok(())
}

#[test]
fn a_quantized_table_of_ngrams_gives_the_values_that_it_stands_for() -> Result<()> {
    let (mut file, name) =
        (File::tiny_with("qwen4_exp_text", &[("ple_embed_dim", 128)]), "per_layer_token_embd.weight");
    let (ty, bytes) = file.tensors[name].clone();
    let mut values = Vec::from_iter(bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)));
    let narrow = TensorType::new(DType::Q4_0, &ty.shape)?;
    let mut blocks = vec![0; narrow.bytes()?];
    tensorite_quant::quantize(narrow.dtype, &values, &mut blocks)?;
    tensorite_quant::dequantize(narrow.dtype, &blocks, &mut values)?;
    file.tensors.insert(name.into(), (ty, values.into_iter().flat_map(f32::to_le_bytes).collect()));
    let expected = cold(&file.load("cpu")?, &tokens(9, 0))?;
    file.tensors.insert(name.into(), (narrow, blocks));
    assert_eq!(cold(&file.load("cpu")?, &tokens(9, 0))?, expected);
    Ok(())
}

#[test]
fn keys_that_do_not_fit_a_table_of_ngrams_or_an_indexer_are_refused() {
    for (key, numbers, problem) in [
        ("ple.head_offsets", vec![0, 0, 0, u64::MAX - 100], "per_layer_token_embd.weight"),
        ("ple.head_offsets", vec![0, 0, 0, 1000], "per_layer_token_embd.weight"),
        ("ple.head_vocab_sizes", vec![5, 5, 0, 5], "leaves a head with no rows"),
        ("ple.layer_multipliers", vec![3, 5], "must have 3 numbers"),
        ("ple.layers", vec![1], "only one layer, with a delta net"),
        ("attention.compress_ratios", vec![0, 3], "no divisor of 8"),
    ] {
        let mut file = File::tiny("qwen4_exp_text");
        file.metadata.insert(format!("qwen4exp.{key}"), numbers);
        says(file.load("cpu"), problem);
    }
}

#[test]
fn a_model_with_a_table_of_positions_ends_with_it() -> Result<()> {
    says(cold(&File::tiny("gpt2").load("cpu")?, &tokens(129, 0)), "past 128 tokens");
    Ok(())
}

#[test]
fn a_sequence_is_read_again_when_it_changes_longropes_table() -> Result<()> {
    let (mut file, all) = (File::tiny("phi3"), tokens(40, 0));
    file.add_long_rope(32);
    let model = file.load("cpu")?;
    let mut context = Context::new(&model, &ContextOptions::default())?;
    for (kept, len, cached) in [(0, 31, 0), (31, 32, 31), (32, 33, 32), (33, 40, 33), (20, 35, 0), (20, 25, 0)] {
        context.truncate(kept);
        assert_eq!(context.cached(), cached);
        assert!(error(context.feed(&all[kept..len], Logits::Last)?, &cold(&model, &all[..len])?) < CACHE_ROUNDING);
    }
    let long = cold(&model, &all)?;
    file.add_long_rope(64);
    assert!(error(&cold(&file.load("cpu")?, &all)?, &long) > 0.01 && model.config().trained_context == 128);
    file.add_long_rope(32);

    file.tensors.remove("rope_factors_long.weight");
    let model = file.load("cpu")?;
    assert_eq!(model.config().trained_context, 32);
    says(cold(&model, &all[..33]), "past 32 tokens");
    Ok(())
}

#[test]
fn a_family_with_one_rope_refuses_another_for_its_windows() {
    for name in ["gemma2", "gpt_oss"] {
        let mut file = File::tiny(name);
        file.metadata.insert(format!("{}.rope.freq_base_swa", file.architecture()), 1000f32);
        says(file.load("cpu").map(drop), "freq_base_swa");
    }
}

//! Encoders: what batching must not change, and what is refused. `tests/peer` checks the values on real weights.

mod common;

use common::{File, VOCABULARY, says};
use std::num::NonZeroUsize;
use tensorite::{DType, Registry, Result, TensorType};
use tensorite_models::{Encoder, EncoderOptions, Pooling};

const WIDTH: usize = 32;
const INNER: usize = 64;
/// No length that batches are rounded to, so the longest sequences meet the end of the table.
const POSITIONS: usize = 37;

fn bert() -> File {
    let mut file = File::empty(DType::F32);
    file.metadata.insert("general.architecture", "bert");
    file.metadata.insert("bert.attention.layer_norm_epsilon", 1e-12f32);
    let sizes = [("block_count", 2), ("context_length", POSITIONS), ("attention.head_count", 2)];
    for (key, size) in [("embedding_length", WIDTH), ("feed_forward_length", INNER)].into_iter().chain(sizes) {
        file.metadata.insert(format!("bert.{key}"), size as u32);
    }
    for (name, rows) in [("token_embd", VOCABULARY), ("position_embd", POSITIONS), ("token_types", 2)] {
        file.add(&format!("{name}.weight"), &[rows, WIDTH]);
    }
    let mut module = |name: &str, shape: &[usize]| {
        file.add(&format!("{name}.weight"), shape);
        file.add(&format!("{name}.bias"), &shape[..1]);
    };
    module("token_embd_norm", &[WIDTH]);
    for layer in ["blk.0", "blk.1"] {
        ["q", "k", "v", "output"].iter().for_each(|part| module(&format!("{layer}.attn_{part}"), &[WIDTH, WIDTH]));
        ["attn", "layer"].iter().for_each(|part| module(&format!("{layer}.{part}_output_norm"), &[WIDTH]));
        module(&format!("{layer}.ffn_up"), &[INNER, WIDTH]);
        module(&format!("{layer}.ffn_down"), &[WIDTH, INNER]);
    }
    file
}

fn load(file: &File, device: &str, pooling: Option<Pooling>, batch: usize) -> Result<Encoder> {
    let mut options = EncoderOptions::default();
    (options.pooling, options.batch) = (pooling, NonZeroUsize::new(batch));
    file.open(|gguf| Encoder::load(gguf, &Registry::built_in().device(device)?, &options))
}

fn sequences() -> Vec<Vec<u32>> {
    let mut rng = fastrand::Rng::with_seed(3);
    let lengths = [5, POSITIONS, 1, 17, 5, 33, 2, 19, 12, POSITIONS, 5];
    lengths.iter().map(|&len| (0..len).map(|_| rng.u32(..VOCABULARY as u32)).collect()).collect()
}

fn distance(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt()
}

#[test]
fn a_vector_is_the_same_alone_and_in_any_batch() {
    let (file, sequences) = (bert(), sequences());
    for pooling in [Pooling::Mean, Pooling::Cls, Pooling::Last] {
        let mut reference = load(&file, "reference", Some(pooling), 0).unwrap();
        let alone = Vec::from_iter(sequences.iter().flat_map(|tokens| reference.embed(&[tokens]).unwrap()));
        assert!(alone.chunks(WIDTH).all(|vector| (distance(vector, &[0.0; WIDTH]) - 1.0).abs() < 1e-5));
        assert!(distance(&alone[..WIDTH], &alone[4 * WIDTH..][..WIDTH]) > 0.01);
        for batch in [1, 40, 512] {
            let mut encoder = load(&file, "cpu", Some(pooling), batch).unwrap();
            let together = encoder.embed(&sequences).unwrap();
            assert!(distance(&together, &alone) < 1e-5, "{pooling:?} in batches of {batch}");
            assert_eq!(encoder.embed(&sequences).unwrap(), together);
        }
    }
}

/// Sums in another order can round a key or a value to the neighbouring `f16`.
#[test]
fn a_decoder_of_any_family_keeps_the_sequences_of_a_batch_apart() {
    let sequences = sequences();
    for (name, file) in File::of_every_family() {
        for pooling in [None, Some(Pooling::Mean)] {
            let mut encoder = load(&file, "cpu", pooling, 0).unwrap();
            let alone = Vec::from_iter(sequences.iter().flat_map(|tokens| encoder.embed(&[tokens]).unwrap()));
            let (together, width) = (encoder.embed(&sequences).unwrap(), encoder.config().width);
            assert!(distance(&alone[..width], &alone[4 * width..][..width]) > 0.01, "{name}");
            assert!(distance(&together, &alone) < 1e-3, "{name}, {pooling:?}: {}", distance(&together, &alone));
        }
    }
}

#[test]
fn a_decoder_pools_as_its_file_says_or_else_by_the_last_token() {
    let mut file = File::tiny("llama");
    let embed = |file: &File, pooling| load(file, "cpu", pooling, 0).and_then(|mut it| it.embed(&[[3, 1, 4]]));
    let [last, mean] = [Pooling::Last, Pooling::Mean].map(|pooling| embed(&file, Some(pooling)).unwrap());
    assert!(embed(&file, None).unwrap() == last && distance(&last, &mean) > 0.01);
    says(embed(&file, Some(Pooling::Cls)), "sees no other");
    file.metadata.insert("llama.pooling_type", 1u32);
    file.metadata.insert("llama.headless", true);
    assert_eq!(embed(&file, None).unwrap(), mean);
    says(file.load("cpu"), "without its output matrix");
    file.metadata.insert("llama.pooling_type", 4u32);
    says(embed(&file, None), "pooling_type is 4");
}

/// The reference rounds no input, so there it must not matter which tokens are multiplied apart.
#[test]
fn tokens_that_are_set_apart_for_q8_0_return_to_their_places() {
    let (mut plain, mut quantized) = (bert(), bert());
    for (name, (ty, bytes)) in plain.tensors.iter_mut().filter(|tensor| tensor.1.0.shape.len() == 2) {
        let mut values = Vec::from_iter(bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)));
        let ty = TensorType::new(DType::Q8_0, &ty.shape).unwrap();
        let mut blocks = vec![0; ty.bytes().unwrap()];
        tensorite_quant::quantize(ty.dtype, &values, &mut blocks).unwrap();
        tensorite_quant::dequantize(ty.dtype, &blocks, &mut values).unwrap();
        *bytes = values.into_iter().flat_map(f32::to_le_bytes).collect();
        quantized.tensors.insert(name.clone(), (ty, blocks));
    }
    for pooling in [Pooling::Mean, Pooling::Cls] {
        let embed = |file| load(file, "reference", Some(pooling), 0).unwrap().embed(&sequences()).unwrap();
        assert!(distance(&embed(&quantized), &embed(&plain)) < 1e-5, "{pooling:?}");
    }
}

#[test]
fn the_file_names_the_pooling() {
    let mut file = bert();
    let embed = |file: &File, pooling| load(file, "cpu", pooling, 0).unwrap().embed(&[[3, 1, 4]]).unwrap();
    let mean = embed(&file, None);
    file.metadata.insert("bert.pooling_type", 2u32);
    assert_eq!(embed(&file, None), embed(&file, Some(Pooling::Cls)));
    assert_eq!(embed(&file, Some(Pooling::Mean)), mean);
    assert!(distance(&embed(&file, None), &mean) > 0.01);
}

#[test]
fn joined_projections_equal_separate_ones() {
    let mut file = bert();
    let embed = |file: &File| load(file, "cpu", None, 0).unwrap().embed(&sequences()).unwrap();
    let separate = embed(&file);
    file.join_projections("weight");
    file.join_projections("bias");
    assert!(distance(&embed(&file), &separate) < 1e-5);
}

#[test]
fn a_vector_that_is_cut_is_the_start_of_the_whole_one_at_length_1() {
    let mut file = bert();
    let embed = |file: &File| load(file, "cpu", None, 0).unwrap().embed(&[[3, 1, 4]]).unwrap();
    let start = &embed(&file)[..8];
    let expected = Vec::from_iter(start.iter().map(|value| value / distance(start, &[0.0; 8])));
    file.metadata.insert("bert.truncation_width", 8u32);
    assert!(distance(&embed(&file), &expected) < 1e-5);
}

fn reranker() -> File {
    let mut file = bert();
    file.add("cls.weight", &[WIDTH, WIDTH]);
    file.add("cls.output.weight", &[1, WIDTH]);
    file
}

#[test]
fn a_score_is_the_same_alone_and_in_any_batch_and_depends_on_the_types() {
    let typed = |tokens: Vec<u32>| (tokens.clone(), Vec::from_iter((0..tokens.len()).map(|at| u32::from(at > 2))));
    let (file, pairs) = (reranker(), Vec::from_iter(sequences().into_iter().map(typed)));
    let mut reference = load(&file, "reference", None, 0).unwrap();
    let alone = Vec::from_iter(pairs.chunks(1).flat_map(|pair| reference.score(pair).unwrap()));
    for batch in [1, 40, 512] {
        let together = load(&file, "cpu", Some(Pooling::Mean), batch).unwrap().score(&pairs).unwrap();
        assert!(distance(&together, &alone) < 1e-5, "batches of {batch}");
    }
    assert!(distance(&reference.score(&[(&pairs[0].0, [0; 5])]).unwrap(), &alone[..1]) > 1e-4);
}

#[test]
fn a_reranker_gives_only_scores_and_another_encoder_only_vectors() {
    let mut encoder = load(&reranker(), "cpu", None, 0).unwrap();
    assert!(encoder.config().is_reranker);
    says(encoder.embed(&[[1]]), "is a reranker");
    says(encoder.score(&[([1, 2], [0])]), "pair 0 has 2 tokens and 1 types");
    says(encoder.score(&[([1, 2], [0, 2])]), "type 2, and there are 2 types");
    says(load(&bert(), "cpu", None, 0).unwrap().score(&[([1], [0])]), "no head that scores a pair");
}

#[test]
fn nomic_turns_by_position_in_any_batch_and_refuses_scaling() {
    let mut file = bert();
    let keys = Vec::from_iter(file.metadata.iter().map(|(key, value)| (format!("nomic-{key}"), value.clone())));
    keys.into_iter().for_each(|(key, value)| drop(file.metadata.insert(key, value)));
    file.metadata.insert("general.architecture", "nomic-bert");
    file.tensors.remove("position_embd.weight");
    (0..2).for_each(|layer| file.add(&format!("blk.{layer}.ffn_gate.weight"), &[INNER, WIDTH]));

    let mut reference = load(&file, "reference", None, 0).unwrap();
    let alone = Vec::from_iter(sequences().iter().flat_map(|tokens| reference.embed(&[tokens]).unwrap()));
    assert!(distance(&load(&file, "cpu", None, 0).unwrap().embed(&sequences()).unwrap(), &alone) < 1e-5);
    assert!(distance(&reference.embed(&[[3, 1, 4]]).unwrap(), &reference.embed(&[[1, 3, 4]]).unwrap()) > 1e-4);
    says(file.load("cpu"), "is an encoder");
    file.metadata.insert("nomic-bert.rope.scaling.factor", 2f32);
    says(load(&file, "cpu", None, 0), "rope.scaling.factor is 2");
}

#[test]
fn faulty_sequences_are_named() {
    let mut encoder = load(&bert(), "cpu", None, 0).unwrap();
    says(encoder.embed(&[vec![1], vec![]]), "sequence 1 has 0 tokens");
    says(encoder.embed(&[[1; POSITIONS + 1]]), "38 tokens, not from 1 to 37");
    says(encoder.embed(&[[1, 50]]), "no token 50");
    assert!(encoder.embed(&[[0; 1]; 0]).unwrap().is_empty());
}

#[test]
fn faulty_files_are_named() {
    let refuses = |spoil: fn(&mut File), cause| {
        let mut file = bert();
        spoil(&mut file);
        says(load(&file, "cpu", None, 0), cause);
    };
    refuses(|file| drop(file.tensors.remove("blk.1.attn_k.weight")), "blk.1.attn_k.weight is missing");
    refuses(|file| file.add("position_embd.weight", &[8, WIDTH]), "position_embd.weight");
    refuses(|file| file.add("cls.weight", &[WIDTH, WIDTH]), "cls.output.weight is missing");
    refuses(|file| file.add("cls.output.weight", &[1, WIDTH]), "the pooler that llama.cpp's converter drops");
    refuses(|file| file.add("blk.0.ffn_gate.weight", &[INNER, WIDTH]), "blk.0.ffn_gate.weight has no part");
    refuses(|file| drop(file.metadata.insert("bert.attention.head_count", 5u32)), "no divisor");
    refuses(|file| drop(file.metadata.insert("bert.pooling_type", 5u32)), "pooling_type is 5");
    refuses(|file| drop(file.metadata.insert("bert.pooling_type", 4u32)), "lacks the tensor cls.weight");
    says(bert().load("cpu"), "is an encoder");
}

//! Tiny models. Their tokens are the 256 bytes and then three control tokens.

use serde_json::{Map, json};
use std::path::Path;
use tensorite::{
    DType, TensorType,
    gguf::{Metadata, Writer},
};

pub(crate) const VOCABULARY: usize = 259;
pub(crate) const START: usize = 256;
const END_OF_TURN: usize = 258;
const WIDTH: usize = 32;

/// What a [`Weights::Scripted`] model says after a line end. No byte comes twice, and two characters span tokens.
pub(crate) const REPLY: &str = "Hé€!";

const TEMPLATE: &str = "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role[0] }}\n{{ m.content }}<|im_end|>\
                        {% endfor %}<|im_start|>a\n\n";

#[derive(Clone, Copy)]
pub(crate) enum Weights {
    Random(u64),
    /// Looks at the last token only: says [`REPLY`] and ends the turn, or goes on with `x` for ever after an `x`.
    Scripted,
}

/// A name in GGUF, a name in safetensors, a shape and values.
type Tensor = (String, String, Vec<usize>, Vec<f32>);

fn tensors(weights: Weights) -> Vec<Tensor> {
    let (table, matrix, norm) = (&[VOCABULARY, WIDTH][..], &[WIDTH, WIDTH][..], &[WIDTH][..]);
    let mut random = fastrand::Rng::with_seed(if let Weights::Random(seed) = weights { seed } else { 0 });
    let scale = if let Weights::Random(_) = weights { 0.5 } else { 0.0 };
    let mut tensors = Vec::from(
        [
            ("token_embd", "model.embed_tokens", table),
            ("output", "lm_head", table),
            ("output_norm", "model.norm", norm),
            ("blk.0.attn_norm", "model.layers.0.input_layernorm", norm),
            ("blk.0.ffn_norm", "model.layers.0.post_attention_layernorm", norm),
            ("blk.0.attn_q", "model.layers.0.self_attn.q_proj", matrix),
            ("blk.0.attn_k", "model.layers.0.self_attn.k_proj", matrix),
            ("blk.0.attn_v", "model.layers.0.self_attn.v_proj", matrix),
            ("blk.0.attn_output", "model.layers.0.self_attn.o_proj", matrix),
            ("blk.0.ffn_gate", "model.layers.0.mlp.gate_proj", matrix),
            ("blk.0.ffn_up", "model.layers.0.mlp.up_proj", matrix),
            ("blk.0.ffn_down", "model.layers.0.mlp.down_proj", matrix),
        ]
        .map(|(gguf, safetensors, shape)| {
            let value = |_| if shape == norm { 1.0 } else { (random.f32() - 0.5) * scale };
            let values = Vec::from_iter((0..shape.iter().product::<usize>()).map(value));
            (format!("{gguf}.weight"), format!("{safetensors}.weight"), shape.to_vec(), values)
        }),
    );
    if let Weights::Scripted = weights {
        let script: Vec<_> = "\n".bytes().chain(REPLY.bytes()).map(usize::from).chain([END_OF_TURN]).collect();
        for (lane, pair) in script.windows(2).chain([&[usize::from(b'x'); 2][..]]).enumerate() {
            tensors[0].3[pair[0] * WIDTH + lane] = 1.0;
            tensors[1].3[pair[1] * WIDTH + lane] = 10.0;
        }
    }
    tensors
}

fn bytes(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

/// A llama with no vocabulary, trained for 8,192 tokens.
pub(crate) fn bare() -> Metadata {
    let mut metadata = Metadata::default();
    metadata.insert("general.architecture", "llama");
    metadata.insert("llama.attention.layer_norm_rms_epsilon", 1e-5f32);
    for (key, size) in [
        ("context_length", 8192),
        ("embedding_length", WIDTH),
        ("feed_forward_length", WIDTH),
        ("block_count", 1),
        ("attention.head_count", 1),
    ] {
        metadata.insert(format!("llama.{key}"), size as u32);
    }
    metadata
}

/// With a vocabulary, but no chat template.
pub(crate) fn base() -> Metadata {
    let control = ["<s>", "<|im_start|>", "<|im_end|>"].map(String::from);
    let mut metadata = bare();
    metadata.insert("tokenizer.ggml.model", "llama");
    metadata.insert("tokenizer.ggml.tokens", Vec::from_iter((0..256).map(|b| format!("<0x{b:02X}>")).chain(control)));
    metadata.insert("tokenizer.ggml.token_type", [&[6i32; 256][..], &[3; 3]].concat());
    metadata.insert("tokenizer.ggml.bos_token_id", START as u32);
    metadata.insert("tokenizer.ggml.add_space_prefix", false);
    metadata
}

pub(crate) fn chat() -> Metadata {
    let mut metadata = base();
    metadata.insert("tokenizer.chat_template", TEMPLATE);
    metadata
}

pub(crate) fn write_gguf(path: &Path, metadata: &Metadata, weights: Weights) {
    write_tensors(path, metadata, &tensors(weights));
}

/// A [`chat`] model with one NaN among its output weights, which spoils one logit of each row.
pub(crate) fn write_damaged(path: &Path) {
    let mut tensors = tensors(Weights::Random(1));
    tensors[1].3[5 * WIDTH] = f32::NAN;
    write_tensors(path, &chat(), &tensors);
}

/// A [`bare`] model whose layer comes twice.
pub(crate) fn write_two_layers(path: &Path, weights: Weights) {
    let (mut metadata, mut tensors) = (bare(), tensors(weights));
    metadata.insert("llama.block_count", 2u32);
    for (name, other, shape, values) in tensors.clone().into_iter().filter(|(name, ..)| name.starts_with("blk.0")) {
        tensors.push((name.replace("blk.0", "blk.1"), other, shape, values));
    }
    write_tensors(path, &metadata, &tensors);
}

/// The two parts of a split model.
pub(crate) fn write_split_gguf(paths: [&Path; 2], metadata: &Metadata, weights: Weights) {
    let tensors = tensors(weights);
    for (number, (path, part)) in (0u16..).zip(paths.into_iter().zip(tensors.chunks(tensors.len() / 2))) {
        let mut metadata = if number == 0 { metadata.clone() } else { Metadata::default() };
        metadata.insert("split.no", number);
        metadata.insert("split.count", 2u16);
        metadata.insert("split.tensors.count", tensors.len() as i32);
        write_tensors(path, &metadata, part);
    }
}

fn write_tensors(path: &Path, metadata: &Metadata, tensors: &[Tensor]) {
    let table = tensors.iter().map(|(name, _, shape, _)| (name, TensorType::new(DType::F32, shape).unwrap()));
    let mut writer = Writer::create(path, metadata, table).unwrap();
    tensors.iter().for_each(|(.., values)| writer.write(&bytes(values)).unwrap());
    writer.finish().unwrap();
}

/// The names and contents of a repository's files.
pub(crate) fn safetensors(weights: Weights) -> Vec<(String, Vec<u8>)> {
    let config = json!({
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": WIDTH,
        "intermediate_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 1, "rms_norm_eps": 1e-5,
        "max_position_embeddings": 64, "tie_word_embeddings": false,
    });
    let file = safetensors_file(tensors(weights).into_iter().map(|(_, name, shape, values)| (name, shape, values)));
    vec![("config.json".into(), config.to_string().into()), ("model.safetensors".into(), file)]
}

/// The same with the weights in two shards, and their index.
pub(crate) fn sharded_safetensors(weights: Weights) -> Vec<(String, Vec<u8>)> {
    let (tensors, mut files, mut places) = (tensors(weights), safetensors(weights), Map::new());
    files.pop();
    for (number, shard) in (1..).zip(tensors.chunks(tensors.len() / 2)) {
        let file = format!("model-{number:05}-of-00002.safetensors");
        places.extend(shard.iter().map(|(_, name, ..)| (name.clone(), json!(file))));
        files.push((
            file,
            safetensors_file(shard.iter().cloned().map(|(_, name, shape, values)| (name, shape, values))),
        ));
    }
    files.push(("model.safetensors.index.json".into(), json!({"weight_map": places}).to_string().into()));
    files
}

/// The bytes of a file with these names, shapes and values.
pub(crate) fn safetensors_file(tensors: impl IntoIterator<Item = (String, Vec<usize>, Vec<f32>)>) -> Vec<u8> {
    let (mut header, mut data) = (Map::new(), Vec::new());
    for (name, shape, values) in tensors {
        let offsets = [data.len(), data.len() + 4 * values.len()];
        header.insert(name, json!({"dtype": "F32", "shape": shape, "data_offsets": offsets}));
        data.extend(bytes(&values));
    }
    let header = serde_json::to_vec(&header).unwrap();
    [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat()
}

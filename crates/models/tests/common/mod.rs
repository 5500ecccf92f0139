//! Tiny random models, written as GGUF files.

#![allow(dead_code, reason = "not every test needs all of it")]

use std::{collections::BTreeMap, fmt::Debug};
use tensorite::gguf::{Gguf, Metadata, Writer};
use tensorite::{DType, Registry, Result, TensorType};
use tensorite_families::{DRAFT_MODULES, Family, Folder, Need, json::Object};
use tensorite_models::Model;

pub(crate) const VOCABULARY: usize = 50;

/// A model file that a test can spoil before it is written.
pub(crate) struct File {
    pub(crate) metadata: Metadata,
    pub(crate) tensors: BTreeMap<String, (TensorType, Vec<u8>)>,
    matrices: DType,
    rng: fastrand::Rng,
}

impl File {
    pub(crate) fn empty(matrices: DType) -> Self {
        Self { metadata: Metadata::new(), tensors: BTreeMap::new(), matrices, rng: fastrand::Rng::with_seed(7) }
    }

    /// Two layers of width 64, with four heads that share two key heads. Each family has its own peculiarities.
    pub(crate) fn new(family: &str, matrices: DType) -> Self {
        Self::with_layers(family, matrices, 2)
    }

    pub(crate) fn with_layers(family: &str, matrices: DType, layers: usize) -> Self {
        let mut file = Self::empty(matrices);
        let (width, inner, head) = (64, 96, if family.starts_with("qwen3") { 32 } else { 16 });
        let experts = if family == "qwen3moe" { 5 } else { 0 };
        file.metadata.insert("general.architecture", family);
        file.metadata.insert(format!("{family}.attention.layer_norm_rms_epsilon"), 1e-5f32);
        for (key, size) in [
            ("block_count", layers),
            ("context_length", 128),
            ("embedding_length", width),
            (if experts > 0 { "expert_feed_forward_length" } else { "feed_forward_length" }, inner),
            ("attention.head_count", 4),
            ("attention.head_count_kv", 2),
            ("attention.key_length", head),
            ("attention.value_length", head),
            ("expert_count", experts),
            ("expert_used_count", experts.min(2)),
        ] {
            file.metadata.insert(format!("{family}.{key}"), size as u32);
        }

        file.add("token_embd.weight", &[VOCABULARY, width]);
        file.add("output_norm.weight", &[width]);
        if family == "llama" {
            file.add("rope_freqs.weight", &[head / 2]);
        } else {
            file.add("output.weight", &[VOCABULARY, width]);
        }
        for layer in 0..layers {
            let mut add = |name: &str, shape: &[usize]| file.add(&format!("blk.{layer}.{name}"), shape);
            add("attn_norm.weight", &[width]);
            add("ffn_norm.weight", &[width]);
            add("attn_output.weight", &[width, 4 * head]);
            for (part, heads) in [("q", 4), ("k", 2), ("v", 2)] {
                add(&format!("attn_{part}.weight"), &[heads * head, width]);
                if family == "qwen2" {
                    add(&format!("attn_{part}.bias"), &[heads * head]);
                } else if family.starts_with("qwen3") && part != "v" {
                    add(&format!("attn_{part}_norm.weight"), &[head]);
                }
            }
            for (part, rows, columns) in [("gate", inner, width), ("up", inner, width), ("down", width, inner)] {
                match experts {
                    0 => add(&format!("ffn_{part}.weight"), &[rows, columns]),
                    _ => add(&format!("ffn_{part}_exps.weight"), &[experts, rows, columns]),
                }
            }
            if experts > 0 {
                add("ffn_gate_inp.weight", &[experts, width]);
            }
        }
        file
    }

    /// The models of `families.json`, with their names.
    pub(crate) fn of_every_family() -> impl Iterator<Item = (String, Self)> {
        Vec::from_iter(listed()["models"].as_object().unwrap().keys().cloned()).into_iter().map(|name| {
            let file = Self::tiny(&name);
            (name, file)
        })
    }

    /// One of them, with the tensors that its family declares.
    pub(crate) fn tiny(name: &str) -> Self {
        Self::tiny_with(name, &[])
    }

    pub(crate) fn tiny_with(name: &str, sizes: &[(&str, u32)]) -> Self {
        let (listed, mut file) = (listed(), Self::empty(DType::F32));
        let mut config = listed["common"].as_object().unwrap().clone();
        config.extend(listed["models"][name].as_object().unwrap().clone());
        config.insert("model_type".into(), name.split(' ').next().into());
        config.extend(["vocab_size", "vocab_size_per_layer_input"].map(|key| (key.into(), VOCABULARY.into())));
        config.extend(sizes.iter().map(|&(key, size)| (key.into(), size.into())));
        let config = Object::new(name, config);
        let folder = Folder::read(Family::of_config(&config).unwrap().unwrap(), &config, &|_| None).unwrap();
        let architecture = folder.family.architecture;
        file.metadata =
            folder.keys.iter().map(|(key, value)| (format!("{architecture}.{key}"), value.clone())).collect();
        file.metadata.insert("general.architecture", architecture);
        for tensor in folder.describe().unwrap().tensors.iter().filter(|tensor| tensor.need == Need::Required) {
            file.add(&tensor.name, &tensor.shape);
            let change = match &tensor.name {
                // A rate of decay is negative, and Gemma 4's scores have no factor.
                name if name.ends_with("ssm_a") => |value: f32| -value.abs(),
                name if name.ends_with("q_norm.weight") && architecture == "gemma4" => |value| value / 8.0,
                _ => continue,
            };
            let values = file.tensors.get_mut(&tensor.name).unwrap().1.as_chunks_mut().0;
            values.iter_mut().for_each(|bytes| *bytes = change(f32::from_le_bytes(*bytes)).to_le_bytes());
        }
        file
    }

    /// Adds a layer for multi-token prediction, with the last layer's weights.
    pub(crate) fn add_draft_layer(&mut self) {
        let key = |name: &str| format!("{}.{name}", self.architecture());
        let [count, drafts, flags] = ["block_count", "nextn_predict_layers", "attention.recurrent_layers"].map(key);
        let layers: u32 = self.metadata.require(&count).unwrap();
        self.metadata.insert(count, layers + 1);
        self.metadata.insert(drafts, 1u32);
        if self.metadata.get(&flags).is_some() {
            self.metadata.insert(flags, vec![true, false, false]);
        }
        for (name, tensor) in self.tensors.clone() {
            if let Some(rest) = name.strip_prefix(&format!("blk.{}.", layers - 1)) {
                self.tensors.insert(format!("blk.{layers}.{rest}"), tensor);
            }
        }
        for (module, shape) in DRAFT_MODULES.into_iter().zip([&[64, 128][..], &[64], &[64], &[64]]) {
            self.add(&format!("blk.{layers}.{module}.weight"), shape);
        }
    }

    /// Gives Phi-3 two tables, of which the second serves past so many tokens.
    pub(crate) fn add_long_rope(&mut self, short_length: u32) {
        let pairs = self.metadata.require::<usize>("phi3.rope.dimension_count").unwrap() / 2;
        self.metadata.insert("phi3.rope.scaling.original_context_length", short_length);
        for (name, factor) in [("short", 2f32), ("long", 5.0)] {
            let table = (TensorType::new(DType::F32, &[pairs]).unwrap(), factor.to_le_bytes().repeat(pairs));
            self.tensors.insert(format!("rope_factors_{name}.weight"), table);
        }
    }

    pub(crate) fn architecture(&self) -> &str {
        self.metadata.require("general.architecture").unwrap()
    }

    /// Results jump where a token changes experts. Now none can.
    pub(crate) fn use_every_expert(&mut self) {
        let [count, used, groups] =
            ["count", "used_count", "group_count"].map(|key| format!("{}.expert_{key}", self.architecture()));
        if let Some(count) = self.metadata.get(&count).cloned() {
            self.metadata.insert(used, count);
            self.metadata.insert(groups, 1u32);
        }
    }

    /// Adds a vector of values near 1, or a matrix whose rows have a norm near 1.
    pub(crate) fn add(&mut self, name: &str, shape: &[usize]) {
        let (dtype, mean, spread) = match shape {
            [_, .., columns] => (self.matrices, 0.0, (12.0 / *columns as f32).sqrt()),
            _ => (DType::F32, 1.0, 1.0),
        };
        let ty = TensorType::new(dtype, shape).unwrap();
        let values: Vec<_> = (0..ty.shape.elements()).map(|_| mean + spread * (self.rng.f32() - 0.5)).collect();
        let mut bytes = vec![0; ty.bytes().unwrap()];
        tensorite_quant::quantize(dtype, &values, &mut bytes).unwrap();
        self.tensors.insert(name.to_owned(), (ty, bytes));
    }

    /// Stores each layer's queries, keys and values as one `weight` or `bias`.
    pub(crate) fn join_projections(&mut self, parameter: &str) {
        for layer in 0.. {
            let name = |part| format!("blk.{layer}.attn_{part}.{parameter}");
            let [Some(q), Some(k), Some(v)] = ["q", "k", "v"].map(|part| self.tensors.remove(&name(part))) else {
                return;
            };
            let mut ty = q.0;
            ty.shape[0] += k.0.shape[0] + v.0.shape[0];
            self.tensors.insert(name("qkv"), (ty, [q.1, k.1, v.1].concat()));
        }
    }

    pub(crate) fn load(&self, device: &str) -> Result<Model> {
        self.open(|gguf| Model::load(gguf, &Registry::built_in().device(device)?))
    }

    pub(crate) fn open<T>(&self, user: impl FnOnce(&Gguf) -> Result<T>) -> Result<T> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("model.gguf");
        let mut writer = Writer::create(&path, &self.metadata, self.tensors.iter().map(|(name, (ty, _))| (name, *ty)))?;
        self.tensors.values().try_for_each(|(_, bytes)| writer.write(bytes))?;
        writer.finish()?;
        user(&Gguf::open(&path)?)
    }
}

fn listed() -> serde_json::Value {
    serde_json::from_str(include_str!("../families.json")).unwrap()
}

/// The norm of the difference, over the norm of what was expected.
pub(crate) fn error(found: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(found.len(), expected.len());
    let squares: f32 = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    (squares / expected.iter().map(|value| value * value).sum::<f32>()).sqrt()
}

#[track_caller]
pub(crate) fn says<T: Debug>(result: Result<T>, expected: &str) {
    let found = result.unwrap_err().to_string();
    assert!(found.contains(expected), "{found:?} does not say {expected:?}");
}

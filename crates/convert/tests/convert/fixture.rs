//! A folder as Transformers would save it.

use serde_json::{Map, Value, json};
use std::{collections::BTreeMap, fs, path::PathBuf};
use tempfile::TempDir;
use tensorite_base::Result;
use tensorite_convert::{Options, convert};
use tensorite_gguf::Gguf;

pub(crate) type Tensors = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

pub(crate) struct Folder {
    pub(crate) config: Value,
    pub(crate) tensors: Tensors,
    root: TempDir,
}

impl Folder {
    /// A small Llama with these changes to its configuration. No two values of a tensor are alike.
    pub(crate) fn new(changes: Value) -> Self {
        let mut config = json!({
            "model_type": "llama", "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 64, "vocab_size": 12,
            "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 128,
        });
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let size = |key: &str| config[key].as_u64().unwrap_or(0) as usize;
        let (width, hidden, head) = (size("hidden_size"), size("intermediate_size"), size("head_dim"));
        let (queries, keys) = (head * size("num_attention_heads"), head * size("num_key_value_heads"));

        let mut tensors = Tensors::new();
        let mut add = |name: String, shape: &[usize]| {
            let first = tensors.len() as f32 / 64.0;
            let values = (0..shape.iter().product()).map(|i: usize| first + i as f32).collect();
            tensors.insert(name + ".weight", (shape.to_vec(), values));
        };
        add("model.embed_tokens".into(), &[size("vocab_size"), width]);
        add("lm_head".into(), &[size("vocab_size"), width]);
        add("model.norm".into(), &[width]);
        for layer in 0..size("num_hidden_layers") {
            let mut add = |name: &str, shape: &[usize]| add(format!("model.layers.{layer}.{name}"), shape);
            add("input_layernorm", &[width]);
            add("post_attention_layernorm", &[width]);
            for (name, shape) in
                [("q", [queries, width]), ("k", [keys, width]), ("v", [keys, width]), ("o", [width, queries])]
            {
                add(&format!("self_attn.{name}_proj"), &shape);
            }
            let mut networks = vec!["mlp".to_owned()];
            if size("num_experts") > 0 {
                add("self_attn.q_norm", &[head]);
                add("self_attn.k_norm", &[head]);
                add("mlp.gate", &[size("num_experts"), width]);
                networks = (0..size("num_experts")).map(|expert| format!("mlp.experts.{expert}")).collect();
            }
            for network in networks {
                for (name, shape) in [("gate", [hidden, width]), ("up", [hidden, width]), ("down", [width, hidden])] {
                    add(&format!("{network}.{name}_proj"), &shape);
                }
            }
        }
        Self { config, tensors, root: TempDir::new().unwrap() }
    }

    pub(crate) fn with_experts() -> Self {
        Self::new(json!({
            "model_type": "qwen3_moe", "num_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 64,
        }))
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, json: &Value) {
        fs::write(self.path(name), json.to_string()).unwrap();
    }

    pub(crate) fn write_shard(&self, name: &str, tensors: &Tensors) {
        let (mut header, mut data) = (Map::new(), Vec::new());
        for (name, (shape, values)) in tensors {
            let span = [data.len(), data.len() + 4 * values.len()];
            header.insert(name.clone(), json!({"dtype": "F32", "shape": shape, "data_offsets": span}));
            data.extend(values.iter().flat_map(|value| value.to_le_bytes()));
        }
        let header = Value::from(header).to_string();
        fs::write(self.path(name), [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()).unwrap();
    }

    /// Saves the configuration and the tensors, and converts them.
    pub(crate) fn convert(&self, mix: &str) -> Result<Gguf> {
        self.write("config.json", &self.config);
        self.write_shard("model.safetensors", &self.tensors);
        self.convert_as_saved(mix)
    }

    pub(crate) fn convert_as_saved(&self, mix: &str) -> Result<Gguf> {
        let mut options = Options::default();
        options.mix = mix.parse()?;
        convert(self.root.path(), &self.path("out.gguf"), &options, &|_, _| ())?;
        Gguf::open(self.path("out.gguf"))
    }
}

pub(crate) fn values(gguf: &Gguf, name: &str) -> Vec<f32> {
    let tensor = gguf.tensor(name).unwrap();
    let ty = tensor.ty().unwrap();
    let mut values = vec![0.0; ty.shape.elements()];
    tensorite_quant::dequantize(ty.dtype, tensor.bytes().unwrap(), &mut values).unwrap();
    values
}

/// Checks keys by how their values print.
#[track_caller]
pub(crate) fn assert_keys(gguf: &Gguf, prefix: &str, expected: &[(&str, &str)]) {
    for (key, value) in expected {
        let found = gguf.metadata().get(&format!("{prefix}.{key}")).map_or("absent".into(), ToString::to_string);
        assert_eq!(found, *value, "{key}");
    }
}

#[track_caller]
pub(crate) fn assert_fails<T: std::fmt::Debug>(result: Result<T>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}

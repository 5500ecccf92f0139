//! From a Hugging Face `config.json` to GGUF's keys. These are the steps that families share.

mod rope;
mod window;

use crate::keys::{DRAFT_LAYERS, MAX_COUNT, MAX_LAYERS};
use crate::{Architecture, Family, json::Object};

use tensorite_base::Result;
use tensorite_gguf::{Metadata, Value};

/// Sixty times the largest real vocabulary. Its table is made before any tensor has vouched for it.
pub const MAX_VOCABULARY: u32 = 1 << 24;

/// The keys of a model with a vision tower that also hold for its text model.
const OUTER_KEYS: [&str; 5] =
    ["architectures", "tie_word_embeddings", "quantization_config", "configuration_files", "eos_token_id"];

/// A folder's configuration, in GGUF's terms.
pub struct Folder<'a> {
    /// Its family.
    pub family: &'static Family,
    /// The text model's settings, with the family's defaults. The family has taken out those that only it can apply.
    pub json: Object,
    /// Whether the text model is part of one that also takes images or sound.
    pub has_towers: bool,
    /// The keys, without the architecture's name before them.
    pub keys: Metadata,
    /// The tables of divisors for rope's frequencies, which GGUF has as tensors of these names.
    pub tables: Vec<(&'static str, Vec<f32>)>,
    /// The keys that a folder may also have as tensors of integers, with those names. The tensors then overrule them.
    pub buffers: Vec<(&'static str, String)>,
    /// The text model's settings as they were written.
    pub(crate) text_config: Object,
    expected: Vec<&'static str>,
    pub(crate) layers: u32,
    pub(crate) head_size: u32,
    /// Parts of the names of the modules that may have a bias, each with the key that must be on, if there is one.
    biases: Vec<(&'static str, Option<&'static str>)>,
    shape_of: &'a dyn Fn(&str) -> Option<Vec<usize>>,
}

impl<'a> Folder<'a> {
    /// Reads a `config.json`. `shape_of` finds the folder's tensors, which need not be there yet.
    pub fn read(
        family: &'static Family,
        config: &Object,
        shape_of: &'a dyn Fn(&str) -> Option<Vec<usize>>,
    ) -> Result<Self> {
        let text = config.object("text_config")?.filter(|_| !config.has("num_hidden_layers"));
        let (has_towers, mut json) = (text.is_some(), text.unwrap_or_else(|| config.clone()));
        let text_config = json.clone();
        json.overrule(config, OUTER_KEYS);
        if json.optional::<&str>("model_type")?.is_none() {
            json.overrule(config, ["model_type"]);
        }
        // Transformers reads the first key, and llama.cpp both. Images alone may see each other.
        let (causal, key) = ("a decoder's attention must be causal", "use_bidirectional_attention");
        if json.optional("is_causal")? == Some(false) {
            return Err(json.unsupported("is_causal", causal));
        }
        if json.optional(key).ok() != Some(Some("vision")) {
            json.refuse(&[(key, causal)])?;
        }
        let (keys, biases) = (Metadata::new(), Vec::new());
        let mut folder = Self {
            family,
            json,
            has_towers,
            keys,
            tables: Vec::new(),
            buffers: Vec::new(),
            text_config,
            expected: Vec::new(),
            layers: 0,
            head_size: 0,
            biases,
            shape_of,
        };
        (family.translate)(&mut folder).map(|()| folder)
    }

    /// The model that the keys describe, with the tensors that a converter should write.
    pub fn describe(&self) -> Result<Architecture> {
        let prefixed =
            self.keys.iter().map(|(key, value)| (format!("{}.{key}", self.family.architecture), value.clone()));
        self.family.build(&prefixed.collect(), None, &self.expected, || self.keys.require("vocab_size"))
    }

    /// Why Transformers would drop a folder's tensor, if it is a bias that the configuration denies.
    pub fn denies(&self, name: &str) -> Option<String> {
        match self.biases.iter().find(|(module, _)| name.contains(module)) {
            _ if !name.ends_with(".bias") => None,
            Some((_, Some(key))) => (!self.json.is_on(key)).then(|| format!("config.json's {key} is not true")),
            Some((_, None)) => None,
            None => Some(format!("{} has no such bias", self.model_type())),
        }
    }

    pub(crate) fn model_type(&self) -> &str {
        self.json.require("model_type").expect("the family was found by it")
    }

    pub(crate) fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.keys.insert(key, value);
    }

    /// Says that the layers have a tensor, where GGUF has no key for that.
    pub(crate) fn expect(&mut self, tensor: &'static str) {
        self.expected.push(tensor);
    }

    /// For a family with another key than `rms_norm_eps`, before [`sizes`](Self::sizes).
    pub(crate) fn norm_eps(&mut self, key: &str) -> Result<()> {
        self.json.non_negative(key).map(|eps| self.json.replace("rms_norm_eps", eps.unwrap_or(1e-5)))
    }

    /// Gives each of GGUF's keys the size that one of the configuration's has.
    pub(crate) fn copy_sizes(&mut self, pairs: &[(&str, &str)]) -> Result<()> {
        pairs.iter().try_for_each(|(key, source)| self.json.size(source, None).map(|size| self.set(key, size)))
    }

    /// Likewise for factors and caps, which may be `null`.
    pub(crate) fn copy_factors(&mut self, pairs: &[(&str, &str)]) -> Result<()> {
        for (key, source) in pairs {
            self.json.positive(source)?.into_iter().for_each(|factor| self.set(key, factor));
        }
        Ok(())
    }

    /// The sizes that every family has. `defaults` are those of its class in Transformers that folders rely on.
    pub(crate) fn sizes(&mut self, defaults: serde_json::Value) -> Result<()> {
        self.json.complete(defaults);
        self.layers = self.limited("num_hidden_layers", None, MAX_LAYERS as u32)?;
        self.set("block_count", self.layers);
        self.set("vocab_size", self.limited("vocab_size", None, MAX_VOCABULARY)?);
        self.set("attention.layer_norm_rms_epsilon", self.json.non_negative("rms_norm_eps")?.unwrap_or(1e-6));
        self.copy_sizes(&[("embedding_length", "hidden_size"), ("context_length", "max_position_embeddings")])
    }

    /// The sizes of attention. Those that the configuration leaves out come from the first layer's tensors, since their
    /// defaults differ between versions of Transformers, and only one can fit.
    pub(crate) fn heads(&mut self) -> Result<()> {
        let rows_over = |key, module: &str, divisor: u32| {
            let shape =
                (self.shape_of)(&format!("layers.0.self_attn.{module}.weight")).filter(|_| !self.json.has(key))?;
            u32::try_from(*shape.first()?).ok().map(|rows| rows / divisor).filter(|&size| size > 0)
        };
        let (width, heads) = (self.json.size("hidden_size", None)?, self.json.size("num_attention_heads", None)?);
        let size = match self.json.is_on("head_dim") {
            true => self.head_dim(&self.json, "head_dim", None)?,
            false => {
                self.head_dim(&self.json, "head_dim", rows_over("head_dim", "q_proj", heads).or(Some(width / heads)))?
            }
        };
        let key = "num_key_value_heads";
        let kv_heads = self.json.size(key, rows_over(key, "k_proj", size).or(Some(heads)))?;
        if !heads.is_multiple_of(kv_heads) {
            return Err(self.json.fault(key, format_args!("does not divide the {heads} attention heads")));
        }
        self.head_size = size;
        for (key, size) in
            [("head_count", heads), ("head_count_kv", kv_heads), ("key_length", size), ("value_length", size)]
        {
            self.set(&format!("attention.{key}"), size);
        }
        Ok(())
    }

    /// The size of a head that turns.
    pub(crate) fn head_dim(&self, json: &Object, key: &str, default: Option<u32>) -> Result<u32> {
        match json.count(key)?.filter(|&size| size > 0).or(default).unwrap_or(0) {
            size if size as usize > MAX_COUNT => {
                Err(json.fault(key, format_args!("is {size}, and the limit is {MAX_COUNT}")))
            }
            size if size == 0 || !size.is_multiple_of(2) => {
                Err(json.fault(key, format_args!("is {size}, and rope needs it even and above 0")))
            }
            size => Ok(size),
        }
    }

    pub(crate) fn limited(&self, key: &str, default: Option<u32>, limit: u32) -> Result<u32> {
        match self.json.size(key, default)? {
            size if size > limit => Err(self.json.fault(key, format_args!("is {size}, and the limit is {limit}"))),
            size => Ok(size),
        }
    }

    /// The width of SwiGLU networks.
    pub(crate) fn feed_forward(&mut self) -> Result<()> {
        self.only("hidden_act", &["silu", "swish"])?;
        self.copy_sizes(&[("feed_forward_length", "intermediate_size")])
    }

    /// Fails unless a key is missing or has one of these values, which all mean the same.
    pub(crate) fn only(&self, key: &str, names: &[&str]) -> Result<()> {
        match self.json.optional(key)? {
            Some(name) if !names.contains(&name) => {
                Err(self.json.unsupported(key, &format!("this family uses {}", names[0])))
            }
            _ => Ok(()),
        }
    }

    /// Likewise for a number that GGUF has no key for.
    pub(crate) fn only_number(&self, key: &str, number: f64) -> Result<()> {
        match self.json.number(key)? {
            Some(given) if given != number => Err(self.json.unsupported(key, &format!("GGUF implies {number}"))),
            _ => Ok(()),
        }
    }

    /// Likewise for a switch.
    pub(crate) fn only_on(&self, key: &str) -> Result<()> {
        if self.json.is_on(key) { Ok(()) } else { Err(self.json.unsupported(key, "GGUF implies that it is true")) }
    }

    /// The experts, by the keys for their number, for how many a token uses, and for their width.
    pub(crate) fn experts(&mut self, [count, used, inner]: [&str; 3]) -> Result<()> {
        let count =
            self.json.size(if self.json.is_on("num_local_experts") { "num_local_experts" } else { count }, None)?;
        let chosen = self.json.size(used, None)?;
        if chosen > count {
            return Err(self.json.fault(used, format_args!("is {chosen}, and there are {count} experts")));
        }
        self.set("expert_count", count);
        self.copy_sizes(&[("expert_used_count", used), ("expert_feed_forward_length", inner)])
    }

    /// Those of Qwen's families, in every layer.
    pub(crate) fn qwen_experts(&mut self) -> Result<()> {
        let advice = "every layer must have experts";
        if self.json.size("decoder_sparse_step", Some(1))? != 1 {
            return Err(self.json.unsupported("decoder_sparse_step", advice));
        }
        let dense = self.json.optional::<Vec<i64>>("mlp_only_layers")?.unwrap_or_default();
        if dense.iter().any(|layer| (0..self.layers.into()).contains(layer)) {
            return Err(self.json.unsupported("mlp_only_layers", advice));
        }
        if self.json.count("n_group")?.is_some_and(|groups| groups > 1) {
            return Err(self.json.unsupported("n_group", "this family's experts are not in groups"));
        }
        self.experts(["num_experts", "num_experts_per_tok", "moe_intermediate_size"])?;
        self.set("expert_weights_norm", self.json.optional("norm_topk_prob")?.unwrap_or(false));
        if !self.json.is_on("intermediate_size") {
            self.json.replace("intermediate_size", self.json.size("moe_intermediate_size", None)?);
        }
        Ok(())
    }

    /// Mamba-2's sizes, by the keys for its heads, groups, state and convolution, and the two whose product is its width.
    pub(crate) fn mamba(&mut self, [heads, groups, state, taps]: [&str; 4], factors: [&str; 2]) -> Result<()> {
        let key = "time_step_limit";
        // JSON has no infinity. Python writes it as a word, and Transformers as an object.
        let is_open = |end: &serde_json::Value| end.get("__float__").unwrap_or(end) == "Infinity";
        if self.json.optional::<(f64, serde_json::Value)>(key)?.is_some_and(|(low, high)| low > 0.0 || !is_open(&high))
        {
            return Err(self.json.unsupported(key, "GGUF has no limit on a time step"));
        }
        let inner = self.json.size(factors[0], None)?.saturating_mul(self.json.size(factors[1], None)?);
        self.set("ssm.inner_size", inner);
        self.copy_sizes(&[("ssm.time_step_rank", heads), ("ssm.group_count", groups)])?;
        self.copy_sizes(&[("ssm.state_size", state), ("ssm.conv_kernel", taps)])
    }

    /// Lets the modules whose names have one of these parts have a bias, if `key` is on or there is none.
    pub(crate) fn biases(&mut self, modules: &[&'static str], key: Option<&'static str>) {
        self.biases.extend(modules.iter().map(|&module| (module, key)));
    }

    /// Counts the layers for multi-token prediction, by a tensor that each has. Transformers drops them when it saves.
    pub(crate) fn draft_layers(&mut self, tensor: impl Fn(u32) -> String) -> u32 {
        let count = (0..).take_while(|&layer| (self.shape_of)(&tensor(layer)).is_some()).count() as u32;
        if count > 0 {
            self.set("block_count", self.layers + count);
            self.set(DRAFT_LAYERS, count);
        }
        count
    }
}

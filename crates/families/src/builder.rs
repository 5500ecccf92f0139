//! What a family describes a model with. Blocks, tensors and ropes add their own methods in their files.

use crate::blocks::{Branch, Norm};
use crate::keys::{DRAFT_LAYERS, Keys, MAX_COUNT, MAX_LAYERS, MAX_SIZE};
use crate::{Architecture, Change, EMBEDDING, Layer, Need, OUTPUT, Origin};
use tensorite_base::Result;
use tensorite_gguf::Gguf;

pub(crate) struct Builder<'a> {
    pub(crate) keys: Keys<'a>,
    /// `None` while a folder is converted.
    pub(crate) file: Option<&'a Gguf>,
    /// The tensors that the configuration then says its layers have, where GGUF has no key for that.
    expected: &'a [&'a str],
    pub(crate) model: Architecture,
    /// A folder's name for the embedding.
    pub(crate) embedding: &'static str,

    /// How a folder's gains become the norms'.
    pub(crate) norms: Change,
    /// The layer that is being described, and what comes before its tensors' names in a folder.
    layer: Option<(usize, String)>,
}

impl<'a> Builder<'a> {
    pub(crate) fn new(
        keys: Keys<'a>,
        file: Option<&'a Gguf>,
        expected: &'a [&'a str],
        vocabulary: impl Fn() -> Result<usize>,
    ) -> Result<Self> {
        let width = keys.required("embedding_length", Keys::size)?;
        let layers = keys.within("block_count", keys.required("block_count", Keys::size)?, 1, MAX_LAYERS)?;
        let trained_context = keys.required("context_length", Keys::size)?;
        let is_dynamic = keys.get("rope.scaling.dynamic")? == Some(true);
        let (rms, centred) = ("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon");
        let eps = if keys.value(rms).is_none() && keys.value(centred).is_some() { centred } else { rms };
        let model = Architecture {
            width,
            vocabulary: vocabulary()?,
            trained_context,
            limit: is_dynamic.then_some((trained_context, "dynamic rope_scaling")),
            norm_eps: keys.required(eps, Keys::non_negative)?,
            output_norm: Norm("output_norm", "norm"),
            draft_layers: layers..layers,
            ..Architecture::default()
        };
        Ok(Self { keys, file, expected, model, embedding: "embed_tokens", norms: Change::Same, layer: None })
    }

    /// How many layers run.
    pub(crate) fn count(&self) -> usize {
        self.model.draft_layers.start
    }

    /// For a family whose files may end with layers for multi-token prediction. Call it before the others.
    pub(crate) fn allow_draft_layers(&mut self) -> Result<()> {
        let (drafts, all) = (self.keys.unless_zero(DRAFT_LAYERS, Keys::size)?.unwrap_or(0), self.count());
        if drafts >= all {
            return Err(self.keys.unsupported(DRAFT_LAYERS, "the file has only layers that draft further tokens"));
        }
        self.model.draft_layers.start = all - drafts;
        Ok(())
    }

    /// Declares the embedding, each layer as `describe` gives it, and the head.
    pub(crate) fn layers(&mut self, describe: impl Fn(&mut Self, usize) -> Result<Vec<Branch>>) -> Result<()> {
        let Architecture { vocabulary, width, .. } = self.model;
        self.plain(
            &format!("{EMBEDDING}.weight"),
            &format!("{}.weight", self.embedding),
            &[vocabulary, width],
            Need::Required,
        );
        for layer in 0..self.count() {
            let branches = self.within(layer, format!("layers.{layer}."), |model| {
                // These serve only a cache of eight-bit floats.
                ["attn_k.k_scale", "attn_v.v_scale"].into_iter().for_each(|name| model.pass_over(name));
                describe(model, layer)
            })?;
            self.model.layers.push(Layer { branches });
        }
        self.output_norm();
        self.plain(&format!("{OUTPUT}.weight"), "lm_head.weight", &[vocabulary, width], Need::Optional);
        self.declare(&format!("{OUTPUT}.bias"), &[vocabulary], Need::Optional, []);
        self.scale(OUTPUT, 1);
        // A reranker's head has no part in the logits.
        ["cls.output.weight", "cls.output.bias"].into_iter().for_each(|name| self.pass_over(name));
        Ok(())
    }

    /// Declares the tensors of one layer, which have `source` before their names in a folder.
    pub(crate) fn within<T>(&mut self, layer: usize, source: String, declare: impl FnOnce(&mut Self) -> T) -> T {
        self.layer = Some((layer, source));
        let result = declare(self);
        self.layer = None;
        result
    }

    pub(crate) fn named(&self, name: &str) -> String {
        self.layer.as_ref().map_or(name.into(), |(layer, _)| format!("blk.{layer}.{name}"))
    }

    pub(crate) fn origin(&self, source: &str, shape: &[usize]) -> Origin {
        Origin::new(format!("{}{source}", self.layer.as_ref().map_or("", |(_, prefix)| prefix)), shape)
    }

    /// The shape of a tensor of this layer, if there is a file and it has that.
    pub(crate) fn stored(&self, name: &str) -> Option<Vec<usize>> {
        Some(self.file?.tensor(&self.named(name))?.shape().to_vec())
    }

    /// Whether this layer has a tensor: in the file, or else by the configuration.
    pub(crate) fn has(&self, name: &str) -> bool {
        self.stored(name).is_some() || self.expected.contains(&name)
    }

    /// This layer's value of a size that may differ between layers. It is `None` if that is 0.
    pub(crate) fn size(&self, key: &str) -> Result<Option<usize>> {
        // Counts of heads and experts are multiplied by other sizes, and so have the lower bound.
        let most = if key.contains("_count") { MAX_COUNT } else { MAX_SIZE };
        Ok(self.keys.of_layer(key, self.layer.as_ref().map_or(0, |(layer, _)| *layer), most)?.filter(|&size| size > 0))
    }

    pub(crate) fn required_size(&self, key: &str) -> Result<usize> {
        let problem = if self.keys.value(key).is_some() { "is 0" } else { "is missing" };
        self.size(key)?.ok_or_else(|| self.keys.fault(key, problem))
    }

    /// A factor or a cap, which files turn off with 0.
    pub(crate) fn factor(&self, key: &str) -> Result<Option<f32>> {
        self.keys.unless_zero(key, Keys::positive)
    }
}

//! Declares a tensor, once: its name in GGUF, its shape, and where a Hugging Face folder has it.
//!
//! A *module* is what has a `.weight`, and perhaps a `.bias` and a `.scale`.

use crate::{Builder, Origin, blocks::Norm};
use std::ops::Range;

/// The module that has a row for each token.
pub const EMBEDDING: &str = "token_embd";
/// Likewise, with a part of the row for each layer. A model with n-grams has their table under this name.
pub const LAYER_EMBEDDING: &str = "per_layer_token_embd";
/// The module that has a row for each position, in a model without rope.
pub const POSITION_EMBEDDING: &str = "position_embd";
/// The module that gives the logits.
pub const OUTPUT: &str = "output";

/// A tensor of a GGUF file.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    /// Its name there.
    pub name: String,
    /// Outermost first.
    pub shape: Vec<usize>,
    /// Whether it must be there.
    pub need: Need,
    /// The ways in which a folder may have it. The first that is there serves.
    pub origins: Vec<Origin>,
    /// Whether a new adapter gets a pair for it.
    pub is_adapted: bool,
}

/// Whether a model can do without a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// It cannot.
    Required,
    /// It is applied if it is there.
    Optional,
    /// It may be there, and is neither loaded nor converted.
    Unused,
}

/// Modules that share their input, as the rows of one. Apart, each product can have an epilogue of its own.
#[derive(Clone, Debug, PartialEq)]
pub struct Joint {
    /// The module that has all the rows.
    pub whole: String,
    /// Its rows are this many groups, such as heads, each with some rows of every part.
    pub groups: usize,
    /// Each part, with its rows in one group.
    pub parts: Vec<(String, Range<usize>)>,
}

impl Joint {
    /// The rows in a group.
    pub fn period(&self) -> usize {
        self.parts.last().map_or(0, |(_, rows)| rows.end)
    }
}

/// Within a layer, names on both sides are those after the layer's own prefix.
impl Builder<'_> {
    pub(crate) fn declare(
        &mut self,
        name: &str,
        shape: &[usize],
        need: Need,
        origins: impl IntoIterator<Item = Origin>,
    ) -> &mut Tensor {
        let (name, origins) = (self.named(name), origins.into_iter().collect());
        self.model.tensors.push(Tensor { name, shape: shape.into(), need, origins, is_adapted: false });
        self.model.tensors.last_mut().expect("it was just added")
    }

    /// Lets a file have a tensor that changes no result, in any shape.
    pub(crate) fn pass_over(&mut self, name: &str) {
        self.stored(name).into_iter().for_each(|shape| _ = self.declare(name, &shape, Need::Unused, []));
    }

    /// One that a folder has just as it is.
    pub(crate) fn plain(&mut self, name: &str, source: &str, shape: &[usize], need: Need) -> &mut Tensor {
        let origin = self.origin(source, shape);
        self.declare(name, shape, need, [origin])
    }

    pub(crate) fn norm(&mut self, Norm(name, source): Norm, len: usize) {
        self.named_norm(name, source, len);
    }

    /// Likewise, by names that are computed.
    pub(crate) fn named_norm(&mut self, name: &str, source: &str, len: usize) {
        let origin = self.origin(&format!("{source}.weight"), &[len]).changed(self.norms);
        self.declare(&format!("{name}.weight"), &[len], Need::Required, [origin]);
        if self.model.has_layer_norms {
            self.plain(&format!("{name}.bias"), &format!("{source}.bias"), &[len], Need::Required);
        }
    }

    /// A matrix `[outputs, inputs]` that adapters change. It may have a bias and a scale.
    pub(crate) fn linear(&mut self, name: &str, source: &str, shape: [usize; 2]) {
        self.plain(&format!("{name}.weight"), &format!("{source}.weight"), &shape, Need::Required).is_adapted = true;
        self.plain(&format!("{name}.bias"), &format!("{source}.bias"), &shape[..1], Need::Optional);
        self.scale(name, 1);
    }

    /// The factor that NVFP4 and FP8 files have for each of a module's matrices. That of its input serves only kernels
    /// that round activations as narrowly.
    pub(crate) fn scale(&mut self, name: &str, matrices: usize) {
        self.declare(&format!("{name}.scale"), &[matrices], Need::Optional, []);
        self.declare(&format!("{name}.input_scale"), &[matrices], Need::Unused, []);
    }

    /// Says that `whole` is these parts, each with so many rows in a group. Declare the side that converters write; a
    /// file may have the whole all the same.
    pub(crate) fn joint(&mut self, whole: &str, groups: usize, parts: &[(&str, usize)]) {
        let mut end = 0;
        let parts = parts.iter().map(|&(part, rows)| {
            end += rows;
            (self.named(part), end - rows..end)
        });
        let joint = Joint { whole: self.named(whole), groups, parts: parts.collect() };
        self.model.joints.push(joint);
    }

    /// A tensor that a block has declared, for a family whose folders have it in another way.
    pub(crate) fn tensor(&mut self, name: &str) -> &mut Tensor {
        let name = self.named(name);
        self.model.tensors.iter_mut().rfind(|tensor| tensor.name == name).expect("its block has declared it")
    }

    /// Replaces parts of the names that a folder has for the tensors so far.
    pub(crate) fn respell(&mut self, changes: &[(&str, &str)]) {
        for origin in self.model.tensors.iter_mut().flat_map(|tensor| &mut tensor.origins) {
            changes.iter().for_each(|(usual, own)| origin.name = origin.name.replace(usual, own));
        }
    }

    /// Rearranges the rows of a module's weight and bias as they are converted.
    pub(crate) fn rearrange(&mut self, module: &str, change: impl Fn(Origin) -> Origin) {
        for parameter in ["weight", "bias"] {
            let origins = &mut self.tensor(&format!("{module}.{parameter}")).origins;
            *origins = origins.drain(..).map(&change).collect();
        }
    }
}

/// Whether a tensor belongs to a table whose rows are looked up.
pub fn is_table(name: &str) -> bool {
    name.split_once('.').is_some_and(|(module, _)| [EMBEDDING, LAYER_EMBEDDING, POSITION_EMBEDDING].contains(&module))
}

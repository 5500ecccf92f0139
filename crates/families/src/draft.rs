//! Layers for multi-token prediction. Each is a usual layer, after a matrix that joins a hidden state and a token.

use crate::{Builder, Layer, Need, blocks::Branch};
use std::ops::Range;
use tensorite_base::Result;

/// The modules of such a layer beside its branches': the matrix, the norms of its two inputs, and the last norm.
pub const DRAFT_MODULES: [&str; 4] = ["nextn.eh_proj", "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"];

impl Builder<'_> {
    /// Declares the layers as `describe` gives them: all of a folder's, but of a file's only the first, which is run.
    pub(crate) fn drafts(&mut self, describe: impl Fn(&mut Self, usize) -> Result<Vec<Branch>>) -> Result<()> {
        let (layer, first_tensor) = (self.count(), self.model.tensors.len());
        let Some(file) = self.file else {
            return self.converted_drafts().try_for_each(|layer| describe(self, layer).map(drop));
        };
        let is_there = file.tensor(&format!("blk.{layer}.{}.weight", DRAFT_MODULES[0])).is_some();
        if is_there && !self.model.draft_layers.is_empty() {
            // The model is right without it, so its keys are no reason to refuse the file.
            self.model.draft = describe(self, layer).ok().map(|branches| Layer { branches });
            self.model.tensors[first_tensor..].iter_mut().for_each(|tensor| tensor.is_adapted = false);
        }
        Ok(())
    }

    /// Those whose tensors must be declared, in a family that keeps them but cannot run them.
    pub(crate) fn converted_drafts(&self) -> Range<usize> {
        if self.file.is_none() { self.model.draft_layers.clone() } else { 0..0 }
    }

    /// Declares the [`DRAFT_MODULES`], by a folder's names for them.
    pub(crate) fn draft_inputs(&mut self, sources: [&str; 4]) {
        let (width, [joining, .., last]) = (self.model.width, DRAFT_MODULES);
        let source = format!("{}.weight", sources[0]);
        self.plain(&format!("{joining}.weight"), &source, &[width, 2 * width], Need::Required);
        self.scale(joining, 1);
        DRAFT_MODULES.into_iter().zip(sources).skip(1).for_each(|(name, source)| self.named_norm(name, source, width));
        if self.file.is_some() {
            // The model's own last norm then serves.
            self.tensor(&format!("{last}.weight")).need = Need::Optional;
        }
    }
}

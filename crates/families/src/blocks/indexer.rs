//! Qwen's sparse attention. A small scorer chooses the blocks of tokens that a query sees.

use super::Norm;
use crate::{Builder, Need, keys::Keys, keys::MAX_COUNT};
use tensorite_base::Result;

pub(crate) const RATIOS: &str = "attention.compress_ratios";

/// A query sees its best whole blocks, and the tokens after the last whole one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Indexer {
    /// The number of query heads. They share one key for each block.
    pub heads: usize,
    /// The values in a head.
    pub size: usize,
    /// The tokens in a block.
    pub block_len: usize,
    /// How many blocks a query chooses.
    pub chosen: usize,
}

impl Builder<'_> {
    /// Declares this layer's, unless the file gives its blocks no length.
    pub(crate) fn indexer(&mut self, rope: Option<usize>) -> Result<Option<Indexer>> {
        let (keys, width) = (self.keys, self.model.width);
        let Some(block_len) = self.size(RATIOS)? else {
            for module in ["q_proj", "k_proj", "q_norm", "k_norm"] {
                self.pass_over(&format!("indexer.{module}.weight"));
            }
            return Ok(None);
        };
        let (key, budget) = ("attention.indexer.key_length", keys.required("attention.indexer.top_k", Keys::size)?);
        let (heads, size) =
            (keys.required("attention.indexer.head_count", Keys::count)?, keys.required(key, Keys::count)?);
        keys.within(key, size, rope.map_or(1, |index| self.model.rotations[index].rope.dims), MAX_COUNT)?;
        keys.check_divisor(RATIOS, keys.within(RATIOS, block_len, 1, MAX_COUNT)?, budget, "chosen tokens")?;

        // A choice has no gradient, so new adapters leave these alone.
        let both = self.origin("self_attn.indexer.index_qk_proj.weight", &[(heads + 1) * size, width]);
        for (module, rows) in
            [("indexer.q_proj", 0..heads * size), ("indexer.k_proj", heads * size..(heads + 1) * size)]
        {
            self.declare(
                &format!("{module}.weight"),
                &[rows.len(), width],
                Need::Required,
                [both.clone().slice(0, rows)],
            );
            self.scale(module, 1);
        }
        self.norm(Norm("indexer.q_norm", "self_attn.indexer.q_layernorm"), size);
        self.norm(Norm("indexer.k_norm", "self_attn.indexer.k_layernorm"), size);
        Ok(Some(Indexer { heads, size, block_len, chosen: budget / block_len }))
    }
}

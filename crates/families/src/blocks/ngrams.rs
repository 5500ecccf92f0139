//! Embeddings of the n-grams that end with a token. Each of several heads hashes one to a row of a very large table.

use super::{Block, Branch};
use crate::{Builder, LAYER_EMBEDDING, Need, Storage, keys::Keys, keys::MAX_COUNT};
use std::ops::Range;
use tensorite_base::Result;

pub(crate) const MULTIPLIERS: &str = "ple.layer_multipliers";
pub(crate) const OFFSETS: &str = "ple.head_offsets";
pub(crate) const SIZES: &str = "ple.head_vocab_sizes";

/// How a token finds its rows, and the sizes of the block that takes them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NGrams {
    /// The hash's factor for a token, and then for each one before it.
    multipliers: Vec<u64>,
    /// Each head's rows. Those for pairs come first, and each longer n-gram has as many heads.
    heads: Vec<Range<u64>>,
    /// The token that ends a text. No n-gram reaches past it, and it stands for the tokens that are missing.
    boundary: u32,
    /// The values in a row.
    pub row_len: usize,
    /// The taps of the block's convolution.
    pub taps: usize,
}

impl NGrams {
    /// The values in all of a token's rows.
    pub fn width(&self) -> usize {
        self.heads.len() * self.row_len
    }

    /// The tokens in the longest n-gram, and also from one of the convolution's taps to the next.
    pub fn longest(&self) -> usize {
        self.multipliers.len()
    }

    /// The tokens that the convolution spans.
    pub fn span(&self) -> usize {
        (self.taps - 1) * self.longest() + 1
    }

    /// Each head's row for a token that follows these.
    pub fn rows(&self, before: &[u32], token: u32) -> impl Iterator<Item = u64> {
        let earlier = before.iter().rev().copied().take_while(|&id| id != self.boundary);
        let earlier = earlier.chain(std::iter::repeat(self.boundary)).zip(&self.multipliers[1..]);
        let hashes = earlier.scan(self.multipliers[0].wrapping_mul(token.into()), |hash, (id, multiplier)| {
            *hash ^= multiplier.wrapping_mul(id.into());
            Some(*hash)
        });
        let by_length = hashes.zip(self.heads.chunks(self.heads.len() / (self.longest() - 1)));
        by_length.flat_map(|(hash, heads)| heads.iter().map(move |rows| rows.start + hash % (rows.end - rows.start)))
    }
}

impl Builder<'_> {
    /// Reads the keys and declares the table, which a folder has in this layer.
    pub(crate) fn ngram_table(&mut self, layer: usize) -> Result<()> {
        let (keys, count) = (self.keys, |key| self.keys.required(key, Keys::count));
        let longest = keys.within("ple.ngram_size", count("ple.ngram_size")?, 2, MAX_COUNT)?;
        let (heads, taps) = ((longest - 1) * count("ple.heads_per_ngram")?, count("ple.conv_kernel")?);
        let numbers = |key, len: usize| {
            let all = keys.required(key, Keys::numbers)?;
            all.get(..len).map(Vec::from).ok_or_else(|| keys.fault(key, format_args!("must have {len} numbers")))
        };
        let ranges = numbers(OFFSETS, heads)?.into_iter().zip(numbers(SIZES, heads)?);
        let heads = Vec::from_iter(ranges.map(|(offset, size)| offset..offset.saturating_add(size)));
        if heads.iter().any(Range::is_empty) {
            return Err(keys.fault(SIZES, "leaves a head with no rows"));
        }
        let ngrams = NGrams {
            multipliers: numbers(MULTIPLIERS, longest)?,
            heads,
            boundary: keys.required("ple.eos_token_id", Keys::get)?,
            row_len: count("embedding_length_per_layer_input")?,
            taps,
        };
        if ngrams.span() > MAX_COUNT {
            return Err(keys.fault("ple.conv_kernel", format_args!("is {taps}, and spans over {MAX_COUNT} tokens")));
        }

        // A table may end with rows that no head has.
        let name = format!("{LAYER_EMBEDDING}.weight");
        let used = ngrams.heads.iter().map(|rows| usize::try_from(rows.end).unwrap_or(usize::MAX));
        let shape =
            [used.chain(self.stored(&name).and_then(|it| it.first().copied())).fold(0, usize::max), ngrams.row_len];
        let origins = [".shard_{}", ""].map(|part| {
            let source = format!("layers.{layer}.ple.ple_embedding.ngram_embedding{part}.weight");
            self.origin(&source, &shape).stored(Storage::Shards)
        });
        self.declare(&name, &shape, Need::Required, origins);
        self.declare(&format!("{LAYER_EMBEDDING}.scale"), &[1], Need::Optional, []);
        self.model.ngrams = Some(ngrams);
        Ok(())
    }

    /// The branch that adds the table's rows to all streams.
    pub(crate) fn ngram_branch(&mut self) -> Branch {
        let ngrams = self.model.ngrams.as_ref().expect("the family has read them");
        let (inputs, taps, hidden) = (ngrams.width(), ngrams.taps, self.model.hidden());
        self.linear("ple_key", "ple.key_proj", [hidden, inputs]);
        self.linear("ple_value", "ple.value_proj", [self.model.width, inputs]);
        for part in ["key", "query", "conv"] {
            self.stream_norm(&format!("ple_norm_{part}"), &format!("ple.norm_{part}"));
        }
        let origin = self.origin("ple.conv1d.weight", &[hidden, 1, taps]);
        self.declare("ple_conv1d.weight", &[hidden, taps], Need::Required, [origin]);
        self.between(None, Block::NGrams, None)
    }
}

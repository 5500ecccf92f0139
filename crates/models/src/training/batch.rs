//! Examples, and how several lie end to end in the inputs of one graph.

use std::ops::Range;
use tensorite::{Result, ensure};
use tensorite_families::Architecture;

/// A sequence to learn from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Example {
    tokens: Vec<u32>,
    /// For each token but the first, whether predicting it counts.
    counts: Vec<bool>,
}

impl Example {
    /// The loss is that of predicting the tokens in `scored`, each from those before it. The first token of all has
    /// none before it and never counts, so at least one other must.
    pub fn new(mut tokens: Vec<u32>, scored: impl IntoIterator<Item = Range<usize>>) -> Result<Self> {
        let mut counts = vec![false; tokens.len()];
        for range in scored {
            let fits = range.start <= range.end && range.end <= tokens.len();
            ensure!(fits, "an example of {} tokens has none at {range:?}", tokens.len());
            counts[range].fill(true);
        }
        let last = counts.iter().rposition(|&counts| counts).unwrap_or(0);
        ensure!(last > 0, "the example has no token to predict");
        tokens.truncate(last + 1);
        Ok(Self { tokens, counts: counts[1..=last].to_vec() })
    }

    /// The tokens that the model reads: all before the last that counts.
    pub fn inputs(&self) -> &[u32] {
        &self.tokens[..self.counts.len()]
    }

    /// For each of the inputs, the token that follows it, if that counts.
    pub fn targets(&self) -> impl Iterator<Item = Option<u32>> {
        self.tokens[1..].iter().zip(&self.counts).map(|(&token, counts)| counts.then_some(token))
    }
}

/// All that a graph knows of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Shape {
    pub(super) tokens: usize,
    /// How many of them get logits.
    pub(super) rows: usize,
    /// Whether there are several examples, which a mask must keep apart.
    pub(super) is_packed: bool,
    /// Whether one of them needs LongRoPE's second table.
    pub(super) is_long: bool,
}

/// Examples end to end, padded to one of few sizes so that plans are used again.
pub(super) struct Batch {
    pub(super) shape: Shape,
    pub(super) tokens: Vec<i32>,
    /// Each token's place in its example.
    pub(super) positions: Vec<i32>,
    /// The places of the tokens that get logits.
    pub(super) rows: Vec<i32>,
    pub(super) targets: Vec<i32>,
    /// 1 for each row that counts, and 0 for the others.
    pub(super) weights: Vec<f32>,
}

/// A mask counts places in `f32`, which is exact up to here.
const LARGEST: usize = 1 << 24;

/// The size of a batch of so many tokens. Padding adds at most an eighth, or 31 tokens.
pub(super) fn padded(count: usize) -> Result<usize> {
    ensure!((1..=LARGEST).contains(&count), "a batch holds from 1 to {LARGEST} tokens, not {count}");
    Ok(count.next_multiple_of((count.next_power_of_two() / 16).max(32)))
}

impl Batch {
    pub(super) fn new(examples: &[Example], model: &Architecture) -> Result<Self> {
        let (vocabulary, is_long) = (model.vocabulary, examples.iter().any(|own| model.is_long(own.inputs().len())));
        let count: usize = examples.iter().map(|example| example.inputs().len()).sum();
        let size = padded(count)?;
        let largest = examples.iter().flat_map(|example| &example.tokens).fold(0, |most, &id| id.max(most));
        ensure!((largest as usize) < vocabulary, "there is no token {largest} in a vocabulary of {vocabulary}");

        // Padding continues the last example, where no real token sees it.
        let (mut tokens, mut positions) = (Vec::new(), Vec::new());
        for example in examples {
            tokens.extend(example.inputs().iter().map(|&id| id as i32));
            positions.extend(0..example.inputs().len() as i32);
        }
        tokens.resize(size, 0);
        positions.extend((positions[count - 1] + 1..).take(size - count));

        let mut scored = Vec::from_iter((0..).zip(examples.iter().flat_map(Example::targets)));
        let needed = scored.iter().filter(|(_, target)| target.is_some()).count().next_power_of_two().max(32);
        if needed < size {
            scored.retain(|(_, target)| target.is_some());
        }
        scored.resize(needed.min(size), (0, None));
        Ok(Self {
            shape: Shape { tokens: size, rows: scored.len(), is_packed: examples.len() > 1, is_long },
            tokens,
            positions,
            rows: scored.iter().map(|&(place, _)| place).collect(),
            targets: scored.iter().map(|(_, target)| target.unwrap_or(0) as i32).collect(),
            weights: scored.iter().map(|(_, target)| target.is_some().into()).collect(),
        })
    }
}

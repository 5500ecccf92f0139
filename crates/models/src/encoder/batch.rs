//! Which sequences run together.
//!
//! A batch is a rectangle of sequences that are padded to one length, so attention never looks across them. Sorting by
//! length leaves little padding, and lets neighbouring batches share a plan.

/// Lengths keep this many bits: 8 lengths between one power of two and the next, and under an eighth of padding.
const LENGTH_BITS: u32 = 4;
/// Padding up to this, or up to a quarter of the length, costs less than another run.
const CHEAP_PADDING: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Shape {
    pub(super) count: usize,
    pub(super) length: usize,
}

impl Shape {
    /// The batch that takes the first of some lengths, which descend and are from 1 to `positions`. It has at most
    /// `tokens` tokens, or one sequence.
    pub(super) fn next(lengths: impl Iterator<Item = usize>, tokens: usize, positions: usize) -> Option<Self> {
        let mut lengths = lengths.peekable();
        let longest = *lengths.peek()?;
        let Self { count, length } = Self::full(longest, tokens, positions);
        let least = length.saturating_sub(CHEAP_PADDING.max(length / 4));
        let near = lengths.take_while(|&own| own >= least);
        Some(Self { count: near.take(count).count(), length })
    }

    /// The largest such batch whose longest sequence has this length.
    pub(super) fn full(longest: usize, tokens: usize, positions: usize) -> Self {
        let length = longest.next_multiple_of(1 << (longest.ilog2() + 1).saturating_sub(LENGTH_BITS)).min(positions);
        Self { count: (tokens / length).max(1), length }
    }

    pub(super) fn tokens(self) -> usize {
        self.count * self.length
    }
}

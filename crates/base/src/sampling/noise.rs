//! A sampler's randomness: Gumbel noise that is a function of the seed, the position and the token.
//!
//! The token with the largest sum of scaled logit and noise is a draw from the softmax. Unlike a walk along the
//! cumulative weights, that choice survives the rounding errors by which logits differ from one batch to another, and a
//! draft model with the same noise mostly makes it too.
//!
//! The noise is minus the logarithm of a wait with an exponential distribution. Waits have no memory, so those of a block
//! can be made in two steps: the shortest of all, and for each other token how much longer it waits. The shortest bounds
//! the block's noise, so most blocks are passed over whole.

/// The tokens in a block.
pub const BLOCK: usize = 64;

/// The noise of all tokens at one position.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Noise {
    pub(super) key: u64,
}

/// The noise of one block's tokens.
pub(super) struct BlockNoise {
    key: u64,
    shortest_wait: f64,
    luckiest: usize,
}

impl Noise {
    /// That of a seed at a position.
    pub fn new(seed: u64, position: usize) -> Self {
        Self { key: split_mix(split_mix(seed, 0), position) }
    }

    /// One token's.
    pub fn of(self, token: usize) -> f64 {
        self.block(token / BLOCK).at(token % BLOCK)
    }

    pub(super) fn block(self, index: usize) -> BlockNoise {
        let key = split_mix(self.key, index);
        BlockNoise { key, shortest_wait: wait(key) / BLOCK as f64, luckiest: key as usize % BLOCK }
    }
}

impl BlockNoise {
    pub(super) fn largest(&self) -> f64 {
        -self.shortest_wait.ln()
    }

    pub(super) fn at(&self, place: usize) -> f64 {
        let longer = if place == self.luckiest { 0.0 } else { wait(split_mix(self.key, place)) };
        -(self.shortest_wait + longer).ln()
    }
}

/// Above 0, with a mean of 1. It reads only the upper 52 bits.
fn wait(bits: u64) -> f64 {
    -(((bits >> 12) as f64 + 0.5) / (1u64 << 52) as f64).ln()
}

/// Number `index` from the generator SplitMix64 (Steele, Lea and Flood, with Stafford's constants).
pub fn split_mix(seed: u64, index: usize) -> u64 {
    let state = seed.wrapping_add((index as u64).wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15));
    let mixed = (state ^ state >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    mixed ^ mixed >> 31
}

//! Drawing a token from a row of logits, as the host's sampler and [`Op::Sample`](crate::Op::Sample) both do.

mod logits;
mod noise;

#[doc(hidden)]
pub use logits::{Logits, Rank, Scale};
pub use noise::{BLOCK, Noise, split_mix};

/// How [`Op::Sample`](crate::Op::Sample) treats one row.
///
/// Tokens rank by their logits, and among equals the lower id first. Those that are masked or have a logit of minus
/// infinity are dropped. Three cuts may drop more, but never the best. Of the rest, the one with the largest sum of
/// `logit / temperature` and [`Noise`] is drawn.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Draw {
    /// Unless it is above 0, the best token is taken.
    pub temperature: f32,
    /// Under 1, keeps each token whose betters have less than this share of the softmax.
    pub top_p: f32,
    /// The temperature of that softmax, above 0.
    pub top_p_temperature: f32,
    /// From 0 on, keeps the tokens whose logits are at most so far under the best. That is min-p.
    pub depth: f32,
    /// Unless it is 0, keeps so many tokens.
    pub top_k: u32,
    /// Whether top-p's softmax leaves out the tokens that `top_k` drops.
    pub top_k_leads: bool,
    /// Likewise for those that `depth` drops.
    pub depth_leads: bool,
    /// Whether the row's mask applies.
    pub is_masked: bool,
    /// Its randomness.
    pub noise: Noise,
}

impl Draw {
    /// The integers that hold one.
    pub const WORDS: usize = 8;
    /// The op's result for a row with NaN or plus infinity, even if that is masked.
    pub const DAMAGED: i32 = -1;
    /// Its result for a row in which no token is left.
    pub const NO_TOKEN: i32 = -2;
    /// Takes the best token.
    pub const GREEDY: Self = Self {
        temperature: 0.0,
        top_p: 1.0,
        top_p_temperature: 1.0,
        depth: f32::INFINITY,
        top_k: 0,
        top_k_leads: true,
        depth_leads: true,
        is_masked: false,
        noise: Noise { key: 0 },
    };

    /// The bits of the four floats, `top_k`, the three flags from the lowest bit on, and the noise's key, low half first.
    pub fn to_words(self) -> [i32; Self::WORDS] {
        let [a, b, c, d] = [self.temperature, self.top_p, self.top_p_temperature, self.depth].map(f32::to_bits);
        let flags = u32::from(self.top_k_leads) | u32::from(self.depth_leads) << 1 | u32::from(self.is_masked) << 2;
        [a, b, c, d, self.top_k, flags, self.noise.key as u32, (self.noise.key >> 32) as u32].map(u32::cast_signed)
    }

    /// The reverse.
    pub fn from_words(words: [i32; Self::WORDS]) -> Self {
        let [a, b, c, d, top_k, flags, low, high] = words.map(i32::cast_unsigned);
        let [temperature, top_p, top_p_temperature, depth] = [a, b, c, d].map(f32::from_bits);
        let [top_k_leads, depth_leads, is_masked] = [1, 2, 4].map(|bit| flags & bit != 0);
        let noise = Noise { key: u64::from(high) << 32 | u64::from(low) };
        Self { temperature, top_p, top_p_temperature, depth, top_k, top_k_leads, depth_leads, is_masked, noise }
    }

    /// Makes the three cuts.
    #[doc(hidden)]
    pub fn cut(&self, logits: &mut Logits<'_>) {
        if self.top_k == 0 && self.top_p >= 1.0 && self.depth == f32::INFINITY {
            return;
        }
        let Some(best) = logits.best().map(Rank::logit).filter(|best| best.is_finite()) else { return };
        for leads in [true, false] {
            if self.depth_leads == leads && (0.0..f32::INFINITY).contains(&self.depth) {
                logits.keep_from(best - self.depth);
            }
            if self.top_k_leads == leads && self.top_k > 0 {
                logits.keep_likeliest(self.top_k as usize);
            }
            if leads && self.top_p < 1.0 {
                logits.keep_share(self.top_p, Scale { best, temperature: self.top_p_temperature });
            }
        }
    }

    /// The token, if any is left. It passes over NaN, and takes plus infinity.
    #[doc(hidden)]
    pub fn choose(&self, mut logits: Logits<'_>) -> Option<u32> {
        let best = logits.best()?;
        if self.temperature > 0.0 && best.logit().is_finite() {
            self.cut(&mut logits);
            return Some(logits.draw(best, self.temperature, self.noise));
        }
        Some(best.token())
    }

    /// The op's result for one row.
    #[doc(hidden)]
    pub fn sample(&self, logits: &[f32], allowed: &[u32]) -> i32 {
        // With no early exit, it is vectorized.
        if !logits.iter().fold(true, |all, &logit| all & (logit < f32::INFINITY)) {
            return Self::DAMAGED;
        }
        self.choose(Logits::new(logits, self.is_masked.then_some(allowed))).map_or(Self::NO_TOKEN, u32::cast_signed)
    }
}

//! A row of logits, from which a sampler's steps drop the unlikely tokens.
//!
//! One vectorised pass finds the largest logit of each block. Dropping tokens only raises a cut, and whatever comes
//! later skips the blocks that lie under it. Nothing sorts the vocabulary, so every step takes linear time.

use super::{BLOCK, Noise};
use std::{borrow::Cow, cell::OnceCell, mem};

/// Sums and maxima are kept in this many parts, which the compiler puts in vector registers.
const LANES: usize = 8;

/// Top-p looks for its cut in bands that end this far under the best scaled logit, so that it gathers few tokens.
const BANDS: [f32; 7] = [3.0, 5.0, 7.0, 9.0, 11.0, 14.0, f32::INFINITY];

/// A logit and its token, as one number that is larger for the likelier, and among equals for the lower id.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank(u64);

impl Rank {
    fn new(logit: f32, token: u32) -> Self {
        // Adding 0 makes the two zeros one.
        let bits = (logit + 0.0).to_bits();
        let ordered = if bits >> 31 == 0 { bits | 1 << 31 } else { !bits };
        Self(u64::from(ordered) << 32 | u64::from(!token))
    }

    /// No token with this logit ranks lower.
    fn floor(logit: f32) -> Self {
        Self::new(logit.max(f32::MIN), u32::MAX)
    }

    /// Its logit.
    pub fn logit(self) -> f32 {
        let ordered = (self.0 >> 32) as u32;
        f32::from_bits(if ordered >> 31 == 1 { ordered ^ 1 << 31 } else { !ordered })
    }

    /// Its token.
    pub fn token(self) -> u32 {
        !(self.0 as u32)
    }
}

/// NaN and minus infinity never count as kept.
pub struct Logits<'a> {
    values: Cow<'a, [f32]>,
    maxima: OnceCell<Vec<f32>>,
    /// The lowest rank that is kept, once a step has dropped tokens.
    cut: Option<Rank>,
}

impl<'a> Logits<'a> {
    /// Keeps the tokens whose bits are set in `allowed`, or all.
    pub fn new(values: &'a [f32], allowed: Option<&[u32]>) -> Self {
        let values = allowed.map_or(values.into(), |allowed| masked(values, allowed).into());
        Self { values, maxima: OnceCell::new(), cut: None }
    }

    /// Changes each token's logit by a rule, which is told whether the token comes for the first time.
    pub fn change(&mut self, tokens: &[u32], rule: impl Fn(usize, f32, bool) -> f32) {
        if tokens.is_empty() {
            return;
        }
        let values = self.edit();
        let mut is_new = vec![true; values.len()];
        for (index, &token) in tokens.iter().enumerate() {
            if let Some(logit) = values.get_mut(token as usize) {
                *logit = rule(index, *logit, mem::take(&mut is_new[token as usize]));
            }
        }
    }

    /// The values, with minus infinity for the dropped tokens.
    fn edit(&mut self) -> &mut [f32] {
        self.maxima.take();
        let values = self.values.to_mut();
        if let Some(cut) = self.cut.take() {
            let dropped = (0..).zip(values.iter_mut()).filter(|(token, logit)| Rank::new(**logit, *token) < cut);
            dropped.for_each(|(_, logit)| *logit = f32::NEG_INFINITY);
        }
        values
    }

    /// The likeliest token, if any is kept.
    pub fn best(&self) -> Option<Rank> {
        let logit = Some(largest(self.maxima())).filter(|&logit| logit > f32::NEG_INFINITY)?;
        let start = self.maxima().iter().position(|&own| own == logit)? * BLOCK;
        let token = start + self.values[start..].iter().position(|&own| own == logit)?;
        Some(Rank::new(logit, token as u32))
    }

    /// The `count` likeliest, or all if there are fewer, in no order.
    pub fn likeliest(&self, count: usize) -> Vec<Rank> {
        // As many blocks hold a logit of at least this.
        let mut maxima = self.maxima().to_vec();
        let floor =
            maxima.len().checked_sub(count.max(1)).map(|at| *maxima.select_nth_unstable_by(at, f32::total_cmp).1);
        let mut ranks = self.gather(floor.unwrap_or(f32::MIN), None);
        if ranks.len() > count {
            ranks.select_nth_unstable_by(count, |a, b| b.cmp(a));
            ranks.truncate(count);
        }
        ranks
    }

    pub(super) fn keep_likeliest(&mut self, count: usize) {
        if count <= self.values.len() {
            let ranks = self.likeliest(count);
            self.cut = ranks.iter().min().copied().filter(|_| ranks.len() == count).or(self.cut);
        }
    }

    pub(super) fn keep_from(&mut self, logit: f32) {
        self.cut = self.cut.max(Some(Rank::floor(logit)));
    }

    /// Keeps the fewest likeliest whose weights add up to this share of all.
    pub(super) fn keep_share(&mut self, share: f32, scale: Scale) {
        let (mut wanted, mut ceiling) = (f64::from(share) * self.total(scale), None);
        for floor in BANDS.map(|depth| scale.logit(-depth)) {
            let mut band = &mut self.gather(floor, ceiling)[..];
            let weight = scale.sum(band);
            if weight < wanted {
                (wanted, ceiling) = (wanted - weight, Some(floor));
                continue;
            }
            while band.len() > 1 {
                let half = band.len() / 2;
                band.select_nth_unstable_by(half, |a, b| b.cmp(a));
                let (upper, lower) = band.split_at_mut(half);
                let weight = scale.sum(upper);
                (band, wanted) = if weight < wanted { (lower, wanted - weight) } else { (upper, wanted) };
            }
            self.cut = band.first().copied().or(self.cut);
            return;
        }
    }

    /// The sum of the kept tokens' weights.
    pub fn total(&self, scale: Scale) -> f64 {
        if self.cut.is_some() {
            return scale.sum(&self.gather(f32::MIN, None));
        }
        let sum = |(_, block, _): (usize, &[f32], f32)| {
            let mut weights = [0.0; BLOCK];
            weights.iter_mut().zip(block).for_each(|(weight, &logit)| *weight = scale.weight(logit));
            f64::from(fold(&weights, 0.0, |a, b| a + b))
        };
        self.blocks_from(f32::MIN).map(sum).sum()
    }

    /// The kept token with the largest sum of scaled logit and noise.
    pub(super) fn draw(&self, best: Rank, temperature: f32, noise: Noise) -> u32 {
        let scaled = |logit: f32| (f64::from(logit) - f64::from(best.logit())) / f64::from(temperature);
        let (cut, mut chosen) = (self.cut.unwrap_or(Rank::floor(f32::MIN)), best.token() as usize);
        let mut record = noise.of(chosen);
        for (index, block, maximum) in self.blocks_from(cut.logit()) {
            let noise = noise.block(index);
            let luck = noise.largest();
            if scaled(maximum) + luck <= record {
                continue;
            }
            for (token, &logit) in (index * BLOCK..).zip(block) {
                if scaled(logit) + luck > record && Rank::new(logit, token as u32) >= cut {
                    let score = scaled(logit) + noise.at(token % BLOCK);
                    if score > record {
                        (chosen, record) = (token, score);
                    }
                }
            }
        }
        chosen as u32
    }

    fn maxima(&self) -> &[f32] {
        self.maxima.get_or_init(|| self.values.chunks(BLOCK).map(largest).collect())
    }

    /// The index, the values and the maximum of each block that reaches `floor`.
    fn blocks_from(&self, floor: f32) -> impl Iterator<Item = (usize, &[f32], f32)> {
        let blocks = self.values.chunks(BLOCK).zip(self.maxima()).enumerate();
        blocks.filter_map(move |(index, (block, &maximum))| (maximum >= floor).then_some((index, block, maximum)))
    }

    /// The kept tokens with logits of at least `floor`, and under `ceiling`.
    fn gather(&self, floor: f32, ceiling: Option<f32>) -> Vec<Rank> {
        let lowest = self.cut.map_or(Rank::floor(floor), |cut| cut.max(Rank::floor(floor)));
        let (floor, beyond) = (lowest.logit(), ceiling.map_or(Rank(u64::MAX), Rank::floor));
        let mut ranks = Vec::new();
        for (index, block, _) in self.blocks_from(floor) {
            let reached = ((index * BLOCK) as u32..).zip(block).filter(|&(_, &logit)| logit >= floor);
            let reached = reached.map(|(token, &logit)| Rank::new(logit, token));
            ranks.extend(reached.filter(|rank| (lowest..beyond).contains(rank)));
        }
        ranks
    }
}

/// Turns logits into weights, of which the best is 1.
#[derive(Clone, Copy)]
pub struct Scale {
    /// The largest logit.
    pub best: f32,
    /// Divides them.
    pub temperature: f32,
}

impl Scale {
    /// The logit whose weight has this logarithm.
    fn logit(self, log_weight: f32) -> f32 {
        self.best + log_weight * self.temperature
    }

    #[inline]
    fn weight(self, logit: f32) -> f32 {
        exp((logit - self.best) / self.temperature)
    }

    fn sum(self, ranks: &[Rank]) -> f64 {
        ranks.iter().map(|rank| f64::from(self.weight(rank.logit()))).sum()
    }
}

/// For `x` up to 0, and without calls or branches, so that loops over it vectorise. Under -80, and for NaN, it is e^-80.
#[inline]
fn exp(x: f32) -> f32 {
    // Adding this rounds to a whole number, which the sum's lowest bits then hold.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    let x = if x > -80.0 { x } else { -80.0 };
    let rounded = x * std::f32::consts::LOG2_E + ROUNDER;
    let r = x - (rounded - ROUNDER) * std::f32::consts::LN_2;
    let series =
        1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0))))));
    f32::from_bits(series.to_bits().wrapping_add(rounded.to_bits() << 23))
}

/// Passes over NaN.
fn largest(values: &[f32]) -> f32 {
    fold(values, f32::NEG_INFINITY, |a, b| if a < b { b } else { a })
}

#[inline]
fn fold(values: &[f32], start: f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    let (mut lanes, (rows, rest)) = ([start; LANES], values.as_chunks::<LANES>());
    for row in rows {
        lanes = std::array::from_fn(|lane| join(lanes[lane], row[lane]));
    }
    lanes.iter().chain(rest).copied().fold(start, join)
}

fn masked(values: &[f32], allowed: &[u32]) -> Vec<f32> {
    let bits: [u32; 32] = std::array::from_fn(|bit| 1 << bit);
    let mut kept = Vec::with_capacity(values.len());
    for (values, word) in values.chunks(32).zip(allowed) {
        kept.extend(
            values.iter().zip(&bits).map(|(&logit, bit)| if word & bit != 0 { logit } else { f32::NEG_INFINITY }),
        );
    }
    kept
}

//! Which keys each query sees.

use super::{Masking, Problem};
use crate::kernels::{Context, pieces};
use crate::simd::LANES;
use bytemuck::{Pod, Zeroable};
use std::ops::Range;

/// The keys that one query sees.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Sight {
    /// It sees none before this one,
    pub first: usize,
    /// and none from this one on.
    pub reach: usize,
    /// From this one up to its reach, the mask adds nothing to a score.
    pub plain: usize,
}

// SAFETY: it is three integers of one size.
unsafe impl Zeroable for Sight {}
// SAFETY: likewise.
unsafe impl Pod for Sight {}

impl Sight {
    /// The keys from the first that any of them sees to the last, or `0..0`.
    pub(super) fn span(all: &[Self]) -> Range<usize> {
        let spans = all.iter().filter(|sight| sight.reach > 0).map(|sight| sight.first..sight.reach);
        spans.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..0)
    }

    /// Takes in what the mask adds for the keys from `start` on, which follow all earlier ones.
    #[inline(always)]
    fn extend(&mut self, start: usize, biases: &[f32]) {
        for (start, biases) in (start..).step_by(LANES).zip(biases.chunks(LANES)) {
            // Folding, unlike `all`, compiles to vector code.
            let all_are = |wanted: f32| biases.iter().fold(true, |all, &bias| all & (bias == wanted));
            if all_are(0.0) {
                self.add(start..start + biases.len(), false);
            } else if !all_are(f32::NEG_INFINITY) {
                for (key, &bias) in (start..).zip(biases).filter(|(_, bias)| **bias != f32::NEG_INFINITY) {
                    self.add(key..key + 1, bias != 0.0);
                }
            }
        }
    }

    #[inline(always)]
    fn add(&mut self, keys: Range<usize>, is_biased: bool) {
        if is_biased || keys.start > self.reach {
            self.plain = if is_biased { keys.end } else { keys.start };
        }
        (self.first, self.reach) = (if self.reach == 0 { keys.start } else { self.first }, keys.end);
    }
}

impl Problem {
    /// The keys that a query may see, or `0..0`.
    fn range(&self, context: Context, query: usize) -> Range<usize> {
        let (token, memory) = (query / (self.kv_heads * self.group), context.memory);
        let (first, last) = match &self.mask {
            Masking::Causal(positions) => (0, positions.integer(memory, token)),
            Masking::Ranges(ranges) => (ranges.integer(memory, 2 * token), ranges.integer(memory, 2 * token + 1)),
            Masking::None | Masking::Additive(_) => return 0..self.key_count,
        };
        let [first, reach] = [first, last.saturating_add(1)].map(|key| key.clamp(0, self.key_count as i64) as usize);
        if first < reach { first..reach } else { 0..0 }
    }

    /// Finds each query's sight. Most additive masks only hide keys, and then need not be read again.
    pub(super) fn survey(&self, context: Context, queries: Range<usize>, sights: &mut [Sight], spare: &mut [f32]) {
        let mut previous = None;
        for (query, sight) in queries.zip(sights) {
            let Masking::Additive(mask) = &self.mask else {
                let keys = self.range(context, query);
                *sight = Sight { first: keys.start, reach: keys.end, plain: keys.start };
                continue;
            };
            // Neighbouring heads usually share their row of the mask.
            let start = query * self.key_count;
            let place = (self.key_count > 0).then(|| mask.locate(context.memory, start).0);
            *sight = previous.filter(|&(known, _)| known == place).map_or_else(
                || {
                    let mut sight = Sight::default();
                    for keys in pieces(0..self.key_count, spare.len()) {
                        sight.extend(keys.start, mask.fetch(context, start + keys.start, &mut spare[..keys.len()]));
                    }
                    sight
                },
                |(_, sight)| sight,
            );
            previous = Some((place, *sight));
        }
    }

    /// Fills in what the mask adds to a query's scores for some keys: `-inf` for those that it cannot see.
    pub(super) fn bias(&self, context: Context, query: usize, keys: Range<usize>, into: &mut [f32]) {
        let Range { start, end } = self.range(context, query);
        let [start, end] = [start, end].map(|key| key.clamp(keys.start, keys.end) - keys.start);
        into.fill(f32::NEG_INFINITY);
        let own = &mut into[start..end];
        match &self.mask {
            Masking::Additive(mask) => mask.load(context, query * self.key_count + keys.start, own),
            _ => own.fill(0.0),
        }
    }
}

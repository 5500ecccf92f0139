//! Seeded randomness that is the same on every machine, so that a case's name is enough to reproduce it.

use tensorite_base::sampling::split_mix;

/// A seed, and how many numbers it has given.
pub(crate) struct Random(u64, usize);

impl Random {
    pub(crate) fn named(name: &str) -> Self {
        name.bytes().fold(Self(0, 0), |mut random, byte| Self(random.bits() ^ u64::from(byte), 0))
    }

    pub(crate) fn bits(&mut self) -> u64 {
        self.1 += 1;
        split_mix(self.0, self.1 - 1)
    }

    pub(crate) fn below(&mut self, bound: usize) -> usize {
        (self.bits() % bound as u64) as usize
    }

    pub(crate) fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    pub(crate) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub(crate) fn between(&mut self, low: f32, high: f32) -> f32 {
        low + (high - low) * ((self.bits() >> 40) as f32 / (1 << 24) as f32)
    }

    /// Bell-shaped with a deviation of 1: the sum of three uniform values.
    pub(crate) fn normal(&mut self) -> f32 {
        (0..3).map(|_| self.between(-1.0, 1.0)).sum()
    }

    /// `count` different numbers below `bound`, in any order.
    pub(crate) fn distinct(&mut self, count: usize, bound: usize) -> Vec<i64> {
        let mut all: Vec<_> = (0..bound as i64).collect();
        (0..count).for_each(|i| all.swap(i, i + self.below(bound - i)));
        all.truncate(count);
        all
    }
}

//! How far a correct device's value may lie from the reference's.

use std::iter::Sum;
use std::ops::{Add, Mul};

/// The relative error of one rounding to `f32`.
pub(crate) const UNIT: f64 = 1.0 / (1 << 24) as f64;

/// A device may flush values below this to zero.
pub(crate) const TINY: f64 = f32::MIN_POSITIVE as f64;

/// A sum of independent errors passes this many standard deviations about once in 10¹⁵.
const DEVIATIONS: f64 = 8.0;

/// An error's worst case, and a bound on its standard deviation.
///
/// The worst case alone would do for one op. Through two products it exceeds the values themselves, because it takes
/// every rounding to push the same way, and then any result would pass.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Slack {
    pub(crate) worst: f64,
    pub(crate) deviation: f64,
}

impl Slack {
    /// The bits must be the reference's.
    pub(crate) const EXACT: Self = Self { worst: 0.0, deviation: 0.0 };

    /// An error spread evenly up to a bound.
    pub(crate) fn up_to(bound: f64) -> Self {
        Self { worst: bound, deviation: bound / 3f64.sqrt() }
    }

    /// The error of `count` roundings of something of this size.
    pub(crate) fn roundings(count: f64, size: f64) -> Self {
        Self::up_to(UNIT * size.abs()) * count
    }

    /// The error of adding up `terms` values in `f32`, in any order, when their magnitudes add up to `size`.
    ///
    /// Roundings mostly cancel, so it grows with the root of their number (Higham and Mary, 2019).
    pub(crate) fn of_sum(terms: usize, size: f64) -> Self {
        Self::roundings(4.0 + 2.0 * (terms as f64).sqrt(), size)
    }

    /// What tensor cores add to that: they cut a sum short after every 16 terms, so those errors do not cancel.
    pub(crate) fn of_truncated_sum(terms: usize, size: f64) -> Self {
        Self::roundings(2.0 * terms.div_ceil(16) as f64, size)
    }

    /// The error that a dot product inherits from one side, whose values err independently.
    pub(crate) fn of_dot(slack: &[Self], other_side: &[f32]) -> Self {
        let (mut worst, mut variance) = (0.0, 0.0);
        for (slack, &factor) in slack.iter().zip(other_side) {
            let deviation = slack.deviation * f64::from(factor);
            worst += slack.worst * f64::from(factor.abs());
            variance += deviation * deviation;
        }
        Self { worst, deviation: variance.sqrt() }
    }

    /// The greatest difference that passes.
    pub(crate) fn bound(self) -> f64 {
        self.worst.min(DEVIATIONS * self.deviation)
    }
}

/// Errors that may push the same way.
impl Add for Slack {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { worst: self.worst + other.worst, deviation: self.deviation + other.deviation }
    }
}

impl Sum for Slack {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::EXACT, Add::add)
    }
}

/// The error after a step with this slope. No error stays none, even where the slope is infinite.
impl Mul<f64> for Slack {
    type Output = Self;

    fn mul(self, slope: f64) -> Self {
        if self.worst == 0.0 || slope == 0.0 {
            return Self::EXACT;
        }
        Self { worst: self.worst * slope.abs(), deviation: self.deviation * slope.abs() }
    }
}

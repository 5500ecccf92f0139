//! Resampling along an axis: each result is a weighted sum of a few neighbours.

use crate::{Value, constant::table};
use tensorite_base::{Result, ensure};

/// How [`Value::resize`] finds values between the given ones. Each is as in PyTorch's `interpolate`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Resize {
    /// The value whose cell holds the start of the result's.
    Nearest,
    /// A line through two values.
    Linear,
    /// A line, with the first and the last values staying where they are.
    LinearAligned,
    /// A line when enlarging, and a triangle as wide as the result's cells when shrinking.
    LinearAntialiased,
    /// A cubic through four values.
    Cubic,
    /// A cubic, with the first and the last values staying where they are.
    CubicAligned,
}

impl Resize {
    /// The weight of a value at this distance.
    fn weight(self, distance: f64) -> f64 {
        // The slope at a distance of 1, in Keys's cubic convolution.
        const A: f64 = -0.75;
        match (self, distance.abs()) {
            (Self::Cubic | Self::CubicAligned, d @ ..=1.0) => ((A + 2.0) * d - (A + 3.0)) * d * d + 1.0,
            (Self::Cubic | Self::CubicAligned, d @ ..2.0) => A * (((d - 5.0) * d + 8.0) * d - 4.0),
            (_, d) => (1.0 - d).max(0.0),
        }
    }
}

impl Value<'_> {
    /// With an axis resampled to `len` values, in `f32`. For a picture, resize one axis and then the other.
    #[track_caller]
    pub fn resize(self, axis: usize, len: usize, method: Resize) -> Result<Self> {
        self.op("resize", || {
            let own = self.len(axis)?;
            ensure!(own > 0 || len == 0, "axis {axis} of {} has no values to resample", self.shape());
            if method == Resize::Nearest || len == own || len == 0 {
                return self.take_each(axis, len, |index| (index as u128 * own as u128 / len as u128) as usize);
            }
            let ratio = own as f64 / len as f64;
            let centre = |index: usize| match method {
                Resize::LinearAligned | Resize::CubicAligned => {
                    index as f64 * (own - 1) as f64 / (len - 1).max(1) as f64
                }
                _ => (index as f64 + 0.5) * ratio - 0.5,
            };
            let is_antialiased = method == Resize::LinearAntialiased;
            let stretch = if is_antialiased { ratio.max(1.0) } else { 1.0 };
            let radius = if matches!(method, Resize::Cubic | Resize::CubicAligned) { 2.0 } else { stretch };
            let taps = (2.0 * radius).ceil() as usize;
            let source = |tap: usize| (centre(tap / taps) - radius).floor() + 1.0 + (tap % taps) as f64;
            let mut weights = table(len.saturating_mul(taps), |tap| {
                // Past the ends the last value repeats, but an average is of the values that there are.
                let is_dropped = is_antialiased && !(0.0..own as f64).contains(&source(tap));
                if is_dropped { 0.0 } else { method.weight((source(tap) - centre(tap / taps)) / stretch) as f32 }
            })?;
            for weights in weights.chunks_mut(taps) {
                let sum: f32 = weights.iter().sum();
                weights.iter_mut().for_each(|weight| *weight /= sum);
            }
            let neighbours = self.take_each(axis, len * taps, |tap| (source(tap) as usize).min(own - 1))?;
            let neighbours = neighbours.regroup(axis..axis + 1, &[len, taps])?;
            let weights = self.graph.constant(&neighbours.along(axis, &[len, taps])?, &weights)?;
            (neighbours * weights)?.sum(axis + 1)?.squeeze(axis + 1)
        })
    }
}

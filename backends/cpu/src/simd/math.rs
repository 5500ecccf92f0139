//! Functions of vectors and of slices, built on [`Simd`].

use super::{Floats, LANES, Simd};

/// Adding this to a float below 2²² rounds it to the nearest integer, which then lies in the sum's low bits.
pub(crate) const ROUNDER: f32 = 12_582_912.0;

/// `eˣ`, within 2 units in the last place. Results that would be subnormal, and so slow, become zero.
#[inline(always)]
pub(crate) fn exp<S: Simd>(s: S, x: S::Float) -> S::Float {
    const LEAST: f32 = -87.336;
    const OVERFLOWS: f32 = 89.0;
    // ln 2 in two parts; the first has so few bits that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];

    // x = n ln 2 + r, so eˣ = 2ⁿ eʳ with a small r.
    let clamped = s.min(s.splat(OVERFLOWS), s.max(s.splat(LEAST), x));
    let rounded = s.mul_add(clamped, s.splat(std::f32::consts::LOG2_E), s.splat(ROUNDER));
    let n = s.sub(rounded, s.splat(ROUNDER));
    let r = s.mul_add(n, s.splat(-LN_2[1]), s.mul_add(n, s.splat(-LN_2[0]), clamped));
    let mut series = s.splat(1.0 / 5040.0);
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = s.mul_add(series, r, s.splat(1.0 / factorial));
    }
    // 2¹²⁸ is no float, so the power comes in two halves, each built from its exponent's bits.
    let biased = s.add_lanes(s.to_bits(rounded), s.splat_int(2 * 127));
    let half = s.shift_right(biased, 1);
    let (first, second) = (s.shift_left(half, 23), s.shift_left(s.sub_lanes(biased, half), 23));
    s.if_less(x, s.splat(LEAST), s.zero(), s.mul(s.mul(series, s.as_float(first)), s.as_float(second)))
}

/// `numerator / (1 + e⁻ˣ)`
#[inline(always)]
pub(crate) fn times_sigmoid<S: Simd>(s: S, numerator: S::Float, x: S::Float) -> S::Float {
    s.div(numerator, s.add(s.splat(1.0), exp(s, s.sub(s.zero(), x))))
}

#[inline(always)]
fn abs<S: Simd>(s: S, x: S::Float) -> S::Float {
    s.as_float(s.and(s.to_bits(x), s.splat_int(i32::MAX)))
}

/// `tanh x`, within a few units in the last place.
#[inline(always)]
pub(crate) fn tanh<S: Simd>(s: S, x: S::Float) -> S::Float {
    // Below this, `1 - e⁻²ˣ` would cancel, and five terms of Lambert's continued fraction are enough.
    const SMALL: f32 = 0.75;
    let (one, size, square) = (s.splat(1.0), abs(s, x), s.mul(x, x));
    let fall = exp(s, s.mul(size, s.splat(-2.0)));
    let above = s.mul_add(s.mul_add(square, s.splat(1.0 / 945.0), s.splat(1.0 / 9.0)), square, one);
    let below = s.mul_add(s.mul_add(square, s.splat(1.0 / 63.0), s.splat(4.0 / 9.0)), square, one);
    let above = s.if_less(size, s.splat(SMALL), s.mul(size, above), s.sub(one, fall));
    let below = s.if_less(size, s.splat(SMALL), below, s.add(one, fall));
    s.as_float(s.or(s.to_bits(s.div(above, below)), s.and(s.to_bits(x), s.splat_int(i32::MIN))))
}

/// `ln(1 + eˣ)`, as `max(x, 0) + ln(1 + y)` with `y = e^-|x|`. That logarithm is `2 artanh(y / (2 + y))`.
#[inline(always)]
pub(crate) fn softplus<S: Simd>(s: S, x: S::Float) -> S::Float {
    let y = exp(s, s.sub(s.zero(), abs(s, x)));
    let twice = s.div(y, s.mul_add(y, s.splat(0.5), s.splat(1.0)));
    let (square, mut series) = (s.mul(s.mul(twice, twice), s.splat(0.25)), s.zero());
    for power in [13.0, 11.0, 9.0, 7.0, 5.0, 3.0, 1.0] {
        series = s.mul_add(series, square, s.splat(1.0 / power));
    }
    s.mul_add(twice, series, s.max(x, s.zero()))
}

/// `Φ(x)`, the share of the normal distribution below `x`, within 10⁻⁷ (Abramowitz and Stegun, formula 26.2.17).
#[inline(always)]
pub(crate) fn normal_below<S: Simd>(s: S, x: S::Float) -> S::Float {
    // The handbook's coefficients over √(2π), highest first.
    const SERIES: [f32; 5] = [0.530_702_7, -0.726_576, 0.710_706_9, -0.142_248_37, 0.127_414_8];
    let (one, magnitude) = (s.splat(1.0), s.max(x, s.sub(s.zero(), x)));
    let t = s.div(one, s.mul_add(magnitude, s.splat(0.231_641_9), one));
    let mut series = s.zero();
    for coefficient in SERIES {
        series = s.mul_add(series, t, s.splat(coefficient));
    }
    let tail = s.mul(s.mul(series, t), exp(s, s.mul(x, s.mul(x, s.splat(-0.5)))));
    s.if_less(x, s.zero(), tail, s.sub(one, tail))
}

/// The sum of a vector's lanes.
#[inline(always)]
pub(crate) fn sum<S: Simd>(s: S, a: S::Float) -> f32 {
    s.sum_each([a; 4])[0]
}

/// A slice's last values that fill no whole vector, followed by `fill`.
#[inline(always)]
fn padded(rest: &[f32], fill: f32) -> Floats {
    let mut lanes = [fill; LANES];
    lanes[..rest.len()].copy_from_slice(rest);
    lanes
}

/// Replaces each value by a function of it.
#[inline(always)]
pub(crate) fn map<S: Simd>(s: S, values: &mut [f32], function: impl Fn(S::Float) -> S::Float) {
    let (vectors, rest) = values.as_chunks_mut();
    for vector in vectors {
        *vector = s.store(function(s.load(vector)));
    }
    if !rest.is_empty() {
        let lanes = s.store(function(s.load(&padded(rest, 0.0))));
        rest.copy_from_slice(&lanes[..rest.len()]);
    }
}

/// The sum of a function of each value. The function must map 0 to 0.
#[inline(always)]
pub(crate) fn sum_of<S: Simd>(s: S, values: &[f32], function: impl Fn(S::Float) -> S::Float) -> f64 {
    // Rounding errors grow only within a piece.
    const PIECE: usize = 64 * LANES;
    let mut total = 0.0;
    for piece in values.chunks(PIECE) {
        let (vectors, rest) = piece.as_chunks();
        let mut sums = if rest.is_empty() { s.zero() } else { function(s.load(&padded(rest, 0.0))) };
        for vector in vectors {
            sums = s.add(sums, function(s.load(vector)));
        }
        total += f64::from(sum(s, sums));
    }
    total
}

/// The greatest value that is not NaN, or `-inf`.
#[inline(always)]
pub(crate) fn greatest<S: Simd>(s: S, values: &[f32]) -> f32 {
    let (vectors, rest) = values.as_chunks();
    let mut lanes = s.splat(f32::NEG_INFINITY);
    for vector in vectors {
        lanes = s.max(s.load(vector), lanes);
    }
    s.store(lanes).iter().chain(rest).fold(f32::NEG_INFINITY, |most, &value| if value > most { value } else { most })
}

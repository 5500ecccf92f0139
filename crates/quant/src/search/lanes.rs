//! Sums and extremes of a block, kept in four lanes that are joined in a fixed order. The compiler vectorises that, and
//! every machine still gets the same result.

use std::array;

const WIDTH: usize = 4;

/// The sums of `terms(index)` over `len` indices, a multiple of four.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "the lane is the inner index of the sums")]
pub(super) fn sums<const TERMS: usize>(len: usize, terms: impl Fn(usize) -> [f32; TERMS]) -> [f32; TERMS] {
    let mut sums = [[0.0; WIDTH]; TERMS];
    for step in 0..len / WIDTH {
        for lane in 0..WIDTH {
            let terms = terms(step * WIDTH + lane);
            for term in 0..TERMS {
                sums[term][lane] += terms[term];
            }
        }
    }
    array::from_fn(|term| {
        // Without this the compiler pairs up the joining additions, and halves the width of the loop to suit them.
        let [a, b, c, d] = std::hint::black_box(sums[term]);
        (a + c) + (b + d)
    })
}

/// The least and the greatest of some finite values, a multiple of four of them.
#[inline(always)]
pub(super) fn range(values: &[f32]) -> (f32, f32) {
    let (min, max) = (|a: f32, b: f32| if a < b { a } else { b }, |a: f32, b: f32| if a > b { a } else { b });
    let (mut low, mut high) = ([f32::MAX; WIDTH], [f32::MIN; WIDTH]);
    for values in values.as_chunks::<WIDTH>().0 {
        low = array::from_fn(|lane| min(low[lane], values[lane]));
        high = array::from_fn(|lane| max(high[lane], values[lane]));
    }
    let (low, high) = std::hint::black_box((low, high));
    (min(min(low[0], low[2]), min(low[1], low[3])), max(max(high[0], high[2]), max(high[1], high[3])))
}

/// The value of largest magnitude, with its sign.
#[inline(always)]
pub(super) fn peak(values: &[f32]) -> f32 {
    let (low, high) = range(values);
    if -low > high { low } else { high }
}

/// Like `array::map`, which the compiler does not always inline or vectorise.
#[inline(always)]
pub(super) fn map<T: Copy + Default, const N: usize>(values: &[f32; N], convert: impl Fn(f32) -> T) -> [T; N] {
    let mut results = [T::default(); N];
    for (result, &value) in results.iter_mut().zip(values) {
        *result = convert(value);
    }
    results
}

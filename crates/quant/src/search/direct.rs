//! Scales that come straight from a block's extremes, with no search. These are the rules that ggml follows for values
//! made at run time, so a cache holds the same codes whichever library filled it.

use super::{Grid, LARGEST, reciprocal, scaled, shifted, storable};

fn finite(values: &[f32; 32]) -> [f32; 32] {
    values.map(|value| if value.is_nan() { 0.0 } else { value.clamp(-LARGEST, LARGEST) })
}

/// The first value of the greatest magnitude.
fn extreme(values: &[f32; 32]) -> f32 {
    values.iter().fold(0.0, |most, &value| if value.abs() > f32::abs(most) { value } else { most })
}

/// The code of the nearest whole number on the grid, and of the higher one in a tie.
fn half_up<G: Grid>(position: f32) -> u8 {
    ((position + (0.5 - G::LOW)) as u8).min((G::HIGH - G::LOW) as u8)
}

/// The extreme value takes the lowest level, which is the one furthest from zero.
pub(crate) fn lopsided<G: Grid>(values: &[f32; 32]) -> scaled::Block {
    let values = finite(values);
    let d = extreme(&values) / G::LOW;
    scaled::Block { d: storable(d), codes: values.map(|value| half_up::<G>(value * reciprocal(d))) }
}

/// The greatest magnitude takes the outermost level, and the scale is positive.
pub(crate) fn symmetric<G: Grid>(values: &[f32; 32]) -> scaled::Block {
    let values = finite(values);
    let most = extreme(&values).abs();
    let inverse = if most > 0.0 { G::HIGH / most } else { 0.0 };
    scaled::Block { d: storable(most / G::HIGH), codes: values.map(|value| G::code(value * inverse)) }
}

/// The levels span the values.
pub(crate) fn spanning<G: Grid>(values: &[f32; 32]) -> shifted::Block {
    let values = finite(values);
    // Of two zeros the first counts, as it does on the GPUs. Its sign is stored.
    let low = values.iter().fold(values[0], |low, &value| if value < low { value } else { low });
    let high = values.iter().fold(values[0], |high, &value| if value > high { value } else { high });
    let d = (high - low) / G::HIGH;
    let codes = values.map(|value| half_up::<G>((value - low) * reciprocal(d)));
    shifted::Block { d: storable(d), m: storable(low), codes }
}

/// For uneven levels: codes as [`lopsided`] would choose them, then the scale that fits them best when each error
/// counts by its value's square.
pub(crate) fn refitted<G: Grid>(values: &[f32; 32]) -> scaled::Block {
    let values = finite(values);
    let inverse = reciprocal(extreme(&values) / G::LOW);
    let (mut along, mut norm) = (0.0, 0.0);
    for value in values {
        let weighted = value * value * G::nearest(value * inverse);
        along += weighted * value;
        norm += weighted * G::nearest(value * inverse);
    }
    scaled::Block {
        d: storable(if norm > 0.0 { along / norm } else { 0.0 }),
        codes: values.map(|v| G::code(v * inverse)),
    }
}

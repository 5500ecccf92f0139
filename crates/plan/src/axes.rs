//! A view as the fewest loops that walk it.

use tensorite_base::View;

/// A length, and a stride in bytes.
pub type Axis = (usize, usize);

/// A view's axes, outermost first, with the innermost counted in blocks.
pub fn axes_of(view: &View) -> Vec<Axis> {
    let mut axes: Vec<_> = view.shape.iter().copied().zip(view.strides.iter().copied()).collect();
    axes.last_mut().into_iter().for_each(|inner| inner.0 /= view.dtype.block_len());
    axes
}

/// The axes that move, innermost first, merged wherever they step evenly.
pub fn merge_axes(outermost_first: &[Axis]) -> Vec<Axis> {
    let mut merged: Vec<Axis> = Vec::new();
    for &(len, stride) in outermost_first.iter().rev().filter(|axis| axis.0 > 1) {
        match merged.last_mut() {
            Some(inner) if inner.0.checked_mul(inner.1) == Some(stride) => inner.0 = inner.0.saturating_mul(len),
            _ => merged.push((len, stride)),
        }
    }
    merged
}

#[test]
fn only_even_steps_merge() {
    assert_eq!(merge_axes(&[(2, 100), (3, 20), (1, 7), (5, 4)]), [(15, 4), (2, 100)]);
    assert_eq!(merge_axes(&[(2, 0), (3, 0), (5, 4)]), [(5, 4), (6, 0)]);
    assert_eq!(merge_axes(&[(1, 4)]), []);
}

//! Rearranging, with axes and lengths as NumPy writes them.

use super::Lazy;
use super::integers::{float, moving};
use crate::{DType, Error, Padding, Resize, Result, Value, ensure};

/// The index that a number names among `len`, where -1 is the last.
pub(super) fn wrapped(number: isize, len: usize) -> Option<usize> {
    usize::try_from(number).ok().or_else(|| len.checked_add_signed(number)).filter(|&index| index < len)
}

pub(super) fn axis_of(x: Value<'_>, axis: isize) -> Result<usize> {
    wrapped(axis, x.rank()).ok_or_else(|| Error::invalid(format!("{} has no axis {axis}", x.ty())))
}

/// The place of a new axis.
fn place_in(x: Value<'_>, axis: isize) -> Result<usize> {
    wrapped(axis, x.rank() + 1).ok_or_else(|| Error::invalid(format!("{} has no place {axis} for an axis", x.ty())))
}

fn concat<'g>(parts: &[Value<'g>], axis: usize) -> Result<Value<'g>> {
    let are_integers = parts.iter().all(|part| part.dtype().is_integer());
    let widen = |&part: &Value<'g>| match parts.iter().all(|other| other.dtype() == part.dtype()) {
        true => Ok(part),
        false => part.cast(if are_integers { DType::I64 } else { DType::F32 }),
    };
    let parts = parts.iter().map(widen).collect::<Result<Vec<_>>>()?;
    parts[0].concat(axis, &parts[1..])
}

impl Lazy {
    /// An op along an axis.
    #[track_caller]
    pub(super) fn along(
        &self,
        name: &str,
        axis: isize,
        op: impl for<'g> FnOnce(Value<'g>, usize) -> Result<Value<'g>>,
    ) -> Result<Self> {
        self.apply(name, [], |x, []| op(x, axis_of(x, axis)?))
    }

    /// The same values under another shape, in which one length may be -1 for whatever is left.
    #[track_caller]
    pub fn reshape(&self, shape: &[isize]) -> Result<Self> {
        self.apply("reshape", [], |x, []| {
            let unknown = Vec::from_iter(shape.iter().filter(|&&len| len < 0));
            ensure!(matches!(unknown[..], [] | [-1]), "only one length of {shape:?} may be negative, and that -1");
            let known = shape.iter().fold(1usize, |count, len| count.saturating_mul(len.unsigned_abs()));
            let (own, count) = (x.shape(), x.shape().elements());
            let fits = unknown.is_empty() || known > 0 && count.is_multiple_of(known);
            ensure!(fits, "no one length in {shape:?} makes the {count} values of {own}");
            x.reshape(&Vec::from_iter(shape.iter().map(|&len| usize::try_from(len).unwrap_or_else(|_| count / known))))
        })
    }

    /// [`Value::broadcast`].
    #[track_caller]
    pub fn broadcast(&self, shape: &[usize]) -> Result<Self> {
        self.apply("broadcast", [], |x, []| x.broadcast(shape))
    }

    /// [`Value::permute`].
    #[track_caller]
    pub fn permute(&self, axes: &[isize]) -> Result<Self> {
        self.apply("permute", [], |x, []| {
            x.permute(&axes.iter().map(|&it| axis_of(x, it)).collect::<Result<Vec<_>>>()?)
        })
    }

    /// With two axes exchanged.
    #[track_caller]
    pub fn transpose(&self, a: isize, b: isize) -> Result<Self> {
        self.along("transpose", a, |x, a| x.transpose(a, axis_of(x, b)?))
    }

    /// [`Value::squeeze`].
    #[track_caller]
    pub fn squeeze(&self, axis: isize) -> Result<Self> {
        self.along("squeeze", axis, |x, axis| x.squeeze(axis))
    }

    /// With a new axis of length 1, which is this axis of the result.
    #[track_caller]
    pub fn unsqueeze(&self, axis: isize) -> Result<Self> {
        self.apply("unsqueeze", [], |x, []| x.unsqueeze(place_in(x, axis)?))
    }

    /// So many equal parts of an axis. They copy nothing.
    #[track_caller]
    pub fn split(&self, axis: isize, parts: usize) -> Result<Vec<Self>> {
        let len = wrapped(axis, self.rank()).map_or(0, |axis| self.shape()[axis]);
        let is_even = (1..=len.max(1 << 16)).contains(&parts) && len.is_multiple_of(parts);
        ensure!(is_even, "split: axis {axis} of {} does not have {parts} equal parts", self.shape());
        self.split_at(axis, &Vec::from_iter((1..parts).map(|part| (part * (len / parts)).cast_signed())))
    }

    /// The parts of an axis before, between and after these indices.
    #[track_caller]
    pub fn split_at(&self, axis: isize, indices: &[isize]) -> Result<Vec<Self>> {
        self.evaluator().apply("split", [self], |_, x| {
            let (x, axis, cuts) = (x[0], axis_of(x[0], axis)?, || indices.iter().copied().map(Some));
            let ranges = [None].into_iter().chain(cuts()).zip(cuts().chain([None]));
            ranges.map(|(start, end)| super::index::range(x, axis, start, end, 1)).collect()
        })
    }

    /// This array and the others, joined along an axis.
    #[track_caller]
    pub fn concat(&self, axis: isize, others: &[Self]) -> Result<Self> {
        self.apply_to("concat", others, |x, others| concat(&[&[x], others].concat(), axis_of(x, axis)?))
    }

    /// This array and the others, joined along a new axis.
    #[track_caller]
    pub fn stack(&self, axis: isize, others: &[Self]) -> Result<Self> {
        self.apply_to("stack", others, |x, others| {
            let axis = place_in(x, axis)?;
            concat(&[x].iter().chain(others).map(|part| part.unsqueeze(axis)).collect::<Result<Vec<_>>>()?, axis)
        })
    }

    /// [`Value::tile`].
    #[track_caller]
    pub fn tile(&self, axis: isize, times: usize) -> Result<Self> {
        self.along("tile", axis, |x, axis| x.tile(axis, times))
    }

    /// [`Value::roll`].
    #[track_caller]
    pub fn roll(&self, axis: isize, shift: isize) -> Result<Self> {
        self.along("roll", axis, |x, axis| x.roll(axis, shift))
    }

    /// With an axis reversed.
    #[track_caller]
    pub fn flip(&self, axis: isize) -> Result<Self> {
        self.along("flip", axis, |x, axis| moving(x, |x| x.flip(axis)))
    }

    /// With more values at each end of an axis.
    #[track_caller]
    pub fn pad(&self, axis: isize, before: usize, after: usize, padding: Padding) -> Result<Self> {
        self.along("pad", axis, |x, axis| moving(x, |x| x.pad(axis, before, after, padding)))
    }

    /// [`Value::resize`].
    #[track_caller]
    pub fn resize(&self, axis: isize, len: usize, method: Resize) -> Result<Self> {
        self.along("resize", axis, |x, axis| float(x)?.resize(axis, len, method))
    }
}

//! Ops that look along any axes: sums, softmax and sorting.

use super::Lazy;
use super::integers::{check, exact, float, keeping, moving};
use super::shapes::axis_of;
use crate::{Result, Value, ensure};
use std::ops::RangeFull;

/// What a reduction folds: one axis, as in `x.sum(-1)`; several, as in `x.sum([0, 2])`; or all, as in `x.sum(..)`.
#[derive(Clone, Debug)]
pub struct Axes {
    named: Option<Vec<isize>>,
    are_kept: bool,
}

impl Axes {
    /// These axes, which keep a length of 1 in the result.
    pub fn kept(axes: impl Into<Self>) -> Self {
        Self { are_kept: true, ..axes.into() }
    }

    /// Makes them one innermost axis for `fold`, which leaves that a length of 1.
    fn fold<'g>(&self, x: Value<'g>, fold: impl FnOnce(Value<'g>, usize) -> Result<Value<'g>>) -> Result<Value<'g>> {
        let mut axes = Vec::from_iter(0..x.rank());
        if let Some(named) = &self.named {
            axes = named.iter().map(|&axis| axis_of(x, axis)).collect::<Result<_>>()?;
            axes.sort_unstable();
            ensure!(axes.windows(2).all(|pair| pair[0] < pair[1]), "{named:?} names an axis twice");
        }
        let (shape, others) = (x.shape(), Vec::from_iter((0..x.rank()).filter(|axis| !axes.contains(axis))));
        let lengths = |axes: &[usize]| Vec::from_iter(axes.iter().map(|&axis| shape[axis]));
        let folded = match axes[..] {
            [axis] => fold(x, axis)?,
            _ => {
                let rows = [lengths(&others), vec![lengths(&axes).iter().product()]].concat();
                fold(x.permute(&[&others[..], &axes].concat())?.reshape(&rows)?, others.len())?
            }
        };
        let kept = (0..x.rank()).map(|axis| if axes.contains(&axis) { 1 } else { shape[axis] });
        folded.reshape(&if self.are_kept { kept.collect() } else { lengths(&others) })
    }
}

impl From<isize> for Axes {
    fn from(axis: isize) -> Self {
        vec![axis].into()
    }
}

impl<const N: usize> From<[isize; N]> for Axes {
    fn from(axes: [isize; N]) -> Self {
        Vec::from(axes).into()
    }
}

impl From<Vec<isize>> for Axes {
    fn from(axes: Vec<isize>) -> Self {
        Self { named: Some(axes), are_kept: false }
    }
}

impl From<RangeFull> for Axes {
    fn from(_: RangeFull) -> Self {
        Self { named: None, are_kept: false }
    }
}

/// An op of innermost rows, along another axis.
fn as_rows<'g>(x: Value<'g>, axis: usize, op: impl FnOnce(Value<'g>) -> Result<Value<'g>>) -> Result<Value<'g>> {
    let last = x.rank() - 1;
    op(x.transpose(axis, last)?)?.transpose(axis, last)
}

/// A sum of integers is exact if no order of adding could reach the limit.
fn summing<'g>(x: Value<'g>, sum: impl Fn(Value<'g>) -> Result<Value<'g>>) -> Result<Value<'g>> {
    if x.dtype().is_integer() { keeping([x], |[x]| sum(x)? + check(sum(x.abs()?)?)) } else { sum(x) }
}

fn filled(x: Value<'_>, axis: usize) -> Result<Value<'_>> {
    ensure!(x.shape()[axis] > 0, "there are no values to choose from in {}", x.shape());
    Ok(x)
}

macro_rules! reductions {
    ($($(#[$doc:meta])* $name:ident: $fold:expr;)+) => {
        impl Lazy {
            $($(#[$doc])*
            #[track_caller]
            pub fn $name(&self, axes: impl Into<Axes>) -> Result<Self> {
                self.apply(stringify!($name), [], |x, []| axes.into().fold(x, $fold))
            })+
        }
    };
}

reductions! {
    /// The sum.
    sum: |x, axis| summing(x, |x| x.sum(axis));
    /// The mean.
    mean: |x, axis| float(x)?.mean(axis);
    /// The mean square of the distance from the mean.
    var: |x, axis| (float(x)? - float(x)?.mean(axis))?.sqr()?.mean(axis);
    /// The greatest value, passing over NaN.
    max: |x, axis| keeping([filled(x, axis)?], |[x]| x.max(axis));
    /// The least value, passing over NaN.
    min: |x, axis| keeping([filled(x, axis)?], |[x]| x.min(axis));
    /// The `i32` index of the first greatest value. Several axes count as one, in row-major order.
    argmax: |x, axis| as_rows(exact(filled(x, axis)?)?, axis, |x| ordered(x, true)?.argmax());
    /// That of the first least value.
    argmin: |x, axis| as_rows(exact(filled(x, axis)?)?, axis, |x| ordered(x, false)?.argmax());
}

/// Keys whose largest come first. Devices order -0 before 0, so those become one.
fn ordered(x: Value<'_>, descending: bool) -> Result<Value<'_>> {
    if descending { x } else { x.neg()? }.keep(x)
}

impl Lazy {
    /// The running sum along an axis.
    #[track_caller]
    pub fn cumsum(&self, axis: isize) -> Result<Self> {
        self.along("cumsum", axis, |x, axis| summing(x, |x| x.cumsum(axis)))
    }

    /// The softmax along an axis.
    #[track_caller]
    pub fn softmax(&self, axis: isize) -> Result<Self> {
        self.along("softmax", axis, |x, axis| as_rows(float(x)?, axis, Value::softmax))
    }

    /// Its logarithm, with no underflow on the way.
    #[track_caller]
    pub fn log_softmax(&self, axis: isize) -> Result<Self> {
        self.along("log_softmax", axis, |x, axis| as_rows(float(x)?, axis, Value::log_softmax))
    }

    /// The `i32` indices of the `k` largest values along an axis, largest first.
    #[track_caller]
    pub fn top_k(&self, axis: isize, k: usize) -> Result<Self> {
        self.along("top_k", axis, |x, axis| as_rows(exact(x)?, axis, |x| x.top_k(k)))
    }

    /// The indices that sort an axis. Equal values keep their order.
    #[track_caller]
    pub fn argsort(&self, axis: isize, descending: bool) -> Result<Self> {
        self.along("argsort", axis, |x, axis| as_rows(exact(x)?, axis, |x| ordered(x, descending)?.argsort(true)))
    }

    /// With an axis in order.
    #[track_caller]
    pub fn sort(&self, axis: isize, descending: bool) -> Result<Self> {
        self.along("sort", axis, |x, axis| moving(x, |x| as_rows(x, axis, |x| x.sort(descending))))
    }
}

//! Ops that put a tensor together from parts.

use crate::graph::{Kind, Part, Value};
use crate::layout::{Layout, part, reach, spliced, unplaced};
use tensorite_base::{DType, Dims, Result, TensorType, ensure};

/// What lies beyond the ends of an axis `a b c`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Padding {
    /// `v v | a b c | v v`
    Value(f32),
    /// `c b | a b c | b a`
    Reflect,
    /// `b c | a b c | a b`
    Circular,
    /// `a a | a b c | c c`
    Edge,
}

impl Padding {
    /// `0 0 | a b c | 0 0`
    pub const ZEROS: Self = Self::Value(0.0);
}

impl Value<'_> {
    /// This value and the others, joined along an axis. Different float types give `f32`.
    #[track_caller]
    pub fn concat(self, axis: usize, others: &[Self]) -> Result<Self> {
        self.op("concat", || {
            let (first, mut len, mut dtype) = (self.ty(), self.len(axis)?, self.dtype());
            for other in others.iter().map(|other| other.ty()) {
                let is_alike = |at| at == axis || other.shape[at] == first.shape[at];
                let fits = other.shape.len() == self.rank() && (0..self.rank()).all(is_alike);
                ensure!(fits, "{} and {} differ outside axis {axis}", first.shape, other.shape);
                let are_floats = first.dtype.is_float() && other.dtype.is_float();
                ensure!(are_floats || other.dtype == first.dtype, "the types of {first} and {other} differ");
                dtype = if other.dtype == dtype { dtype } else { DType::F32 };
                len = len.saturating_add(other.shape[axis]);
            }
            if others.is_empty() {
                return Ok(self);
            }
            let ty = TensorType::new(dtype, &spliced(first.shape, axis..axis + 1, &[len])?)?;
            let (inputs, mut end) = ([&[self], others].concat(), 0);
            let parts = inputs.iter().map(|input| {
                let len = input.shape()[axis];
                end += len;
                Part::Set(part(unplaced(ty), axis, end - len, len))
            });
            self.graph.add(Kind::Assemble(parts.collect()), &inputs, ty)
        })
    }

    /// The whole of an axis, `times` over.
    #[track_caller]
    pub fn tile(self, axis: usize, times: usize) -> Result<Self> {
        self.op("tile", || {
            let len = self.len(axis)?;
            let tiles = self.unsqueeze(axis)?.broadcast(&spliced(self.shape(), axis..axis, &[times])?)?;
            tiles.regroup(axis..axis + 2, &[len * times])
        })
    }

    /// With the values moved `shift` places up an axis. Those that leave one end enter at the other.
    #[track_caller]
    pub fn roll(self, axis: usize, shift: isize) -> Result<Self> {
        self.op("roll", || {
            let len = self.len(axis)?;
            match shift.checked_rem_euclid(len.cast_signed()).map(isize::cast_unsigned) {
                None | Some(0) => Ok(self),
                Some(shift) => self.slice(axis, len - shift..)?.concat(axis, &[self.slice(axis, ..len - shift)?]),
            }
        })
    }

    /// With more values at each end of an axis, in `f32`.
    #[track_caller]
    pub fn pad(self, axis: usize, before: usize, after: usize, padding: Padding) -> Result<Self> {
        self.op("pad", || {
            let len = self.len(axis)?;
            if let Padding::Value(value) = padding {
                return self.pad_axes(axis, &[[before, after]], value);
            }
            ensure!(len > 0 || before.max(after) == 0, "axis {axis} of {} has no values to pad with", self.shape());
            let source = |index: isize| match padding {
                Padding::Circular => index.rem_euclid(len.cast_signed()).cast_unsigned(),
                Padding::Reflect if len > 1 => {
                    let phase = index.rem_euclid(2 * (len.cast_signed() - 1)).cast_unsigned();
                    phase.min(2 * (len - 1) - phase)
                }
                _ => index.max(0).cast_unsigned().min(len - 1),
            };
            let first = self.take_each(axis, before, |index| source(index.cast_signed() - before.cast_signed()))?;
            first.concat(axis, &[self, self.take_each(axis, after, |index| source((len + index).cast_signed()))?])
        })
    }

    /// With a value before and after each of the axes from `first` on. It writes each byte once.
    pub(super) fn pad_axes(self, first: usize, widths: &[[usize; 2]], value: f32) -> Result<Self> {
        ensure!(self.dtype().is_float(), "needs f32, f16 or bf16, and got {}", self.ty());
        let (own, mut shape) = (self.shape(), self.shape());
        for (len, [before, after]) in shape[first..].iter_mut().zip(widths) {
            *len = len.saturating_add(*before).saturating_add(*after);
        }
        if shape == own {
            return self.cast(DType::F32);
        }
        let ty = TensorType::new(DType::F32, &shape)?;
        let (mut inner, mut parts, mut inputs) = (unplaced(ty), Vec::new(), Vec::new());
        for (axis, &[before, after]) in (first..).zip(widths) {
            for border in [part(inner, axis, 0, before), part(inner, axis, before + own[axis], after)] {
                parts.push(Part::Set(border));
                inputs.push(self.graph.full(&border.shape, value)?);
            }
            inner = part(inner, axis, before, own[axis]);
        }
        parts.push(Part::Set(inner));
        inputs.push(self);
        self.graph.add(Kind::Assemble(parts), &inputs, ty)
    }

    /// The transpose of [`windows`](Self::windows): the axes `[count, size]` from `axis` become one of length `len`,
    /// where each index has the sum of the places that stand for it.
    #[track_caller]
    pub fn overlap_add(self, axis: usize, len: usize, stride: usize, dilation: usize) -> Result<Self> {
        self.op("overlap_add", || {
            ensure!(self.dtype().is_float(), "needs f32, f16 or bf16, and got {}", self.ty());
            let (count, size) = (self.len(axis)?, self.len(axis + 1)?);
            let last_start = count.saturating_sub(1).saturating_mul(stride);
            let end = last_start.saturating_add(reach(size, stride, dilation)?);
            ensure!(end <= len || count == 0, "the windows of {} reach {end}, past a length of {len}", self.shape());
            let ty = TensorType::new(DType::F32, &spliced(self.shape(), axis..axis + 2, &[len])?)?;
            let windows = Layout::Windows { axis, stride, dilation }.apply(unplaced(ty), self.shape());
            let windows = windows.expect("the windows have no more axes than this value");
            let (mut parts, mut inputs) = (vec![Part::Set(unplaced(ty))], vec![self.graph.full(&ty.shape, 0.0)?]);
            // So many neighbouring places of all windows lie apart, and can be added at once.
            let group = (stride / dilation).max(1);
            ensure!(size / group <= MAX_ROUNDS, "windows of {size} overlap more than {MAX_ROUNDS} times");
            for start in (0..size).step_by(group) {
                let width = group.min(size - start);
                parts.push(Part::Add(part(windows, axis + 1, start, width)));
                inputs.push(self.slice(axis + 1, start..start + width)?);
            }
            self.graph.add(Kind::Assemble(parts), &inputs, ty)
        })
    }

    /// A shape that broadcasts `lengths` along the axes from `axis` of this value.
    pub(super) fn along(self, axis: usize, lengths: &[usize]) -> Result<Dims> {
        Dims::new(&[lengths, &vec![1; self.rank() - axis - lengths.len()]].concat())
    }
}

/// The most rounds of an op that is unrolled into the graph.
pub(crate) const MAX_ROUNDS: usize = 1 << 16;

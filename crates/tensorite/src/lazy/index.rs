//! NumPy's indexing: integers, slices with steps, new axes, and arrays of indices.

use super::integers::{LIMIT, float, moving};
use super::shapes::{axis_of, wrapped};
use super::{Lazy, ops::with_rows};
use crate::{DType, Dims, Error, Result, Value, ensure};
use std::ops::{Range, RangeFrom, RangeFull, RangeTo};

/// One entry of a NumPy index. Negative numbers count from the end. Integers, ranges and arrays convert into one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Index {
    /// `x[2]`, which drops the axis.
    At(isize),
    /// `x[start:end:step]`
    Slice(Option<isize>, Option<isize>, isize),
    /// `x[None]`
    NewAxis,
    /// `x[...]`
    Ellipsis,
    /// `x[ids]`. These are data, so one plan serves all their values; every other entry is part of the plan.
    Take(Lazy),
}

macro_rules! conversions {
    ($($type:ty: $given:pat => $index:expr;)+) => {
        $(impl From<$type> for Index {
            fn from($given: $type) -> Self {
                $index
            }
        })+
    };
}

conversions! {
    isize: index => Self::At(index);
    Range<isize>: range => Self::Slice(Some(range.start), Some(range.end), 1);
    RangeFrom<isize>: range => Self::Slice(Some(range.start), None, 1);
    RangeTo<isize>: range => Self::Slice(None, Some(range.end), 1);
    RangeFull: _ => Self::Slice(None, None, 1);
    &Lazy: ids => Self::Take(ids.clone());
}

impl Index {
    fn ids(&self) -> Option<&Lazy> {
        if let Self::Take(ids) = self { Some(ids) } else { None }
    }

    fn takes_an_axis(&self) -> bool {
        !matches!(self, Self::NewAxis | Self::Ellipsis)
    }
}

/// A slice as Python reads it.
pub(super) fn range(
    x: Value<'_>,
    axis: usize,
    start: Option<isize>,
    end: Option<isize>,
    step: isize,
) -> Result<Value<'_>> {
    ensure!(step != 0, "the step of a slice must not be 0");
    let (len, back) = (x.shape()[axis].cast_signed(), isize::from(step < 0));
    // A backward slice starts at its upper bound, and stops short of its lower one.
    let bound = |at: isize| ((if at < 0 { at + len } else { at }).clamp(-back, len - back) + back).cast_unsigned();
    let (low, high) = if step < 0 { (end, start) } else { (start, end) };
    let (low, high) = (low.map_or(0, bound), high.map_or(len.cast_unsigned(), bound));
    let (part, step) = (x.slice(axis, low.min(high)..high)?, step.unsigned_abs());
    match part.shape()[axis] {
        0 | 1 => Ok(part),
        _ if back == 0 && step == 1 => Ok(part),
        _ if back == 0 => part.step_by(axis, step),
        len => moving(part.slice(axis, (len - 1) % step..)?.step_by(axis, step)?, |x| x.flip(axis)),
    }
}

/// Ids in which a negative one has counted from the end.
fn from_the_start(ids: Value<'_>, len: usize) -> Result<Value<'_>> {
    ensure!(ids.dtype().is_integer(), "indices must be integers, and are {}", ids.ty());
    if len > LIMIT {
        return Ok(ids);
    }
    let ids = float(ids)?;
    (ids + ids.less(ids.graph().full(&[], 0.0)?)? * len as f32)?.cast(DType::I32)
}

/// Looks up one value of each of these axes for each place of the ids' common shape, which leads the result.
fn gather<'g>(x: Value<'g>, axes: &[usize], ids: &[Value<'g>]) -> Result<Value<'g>> {
    let common = ids.iter().try_fold(x.graph().full(&[], 0.0)?, |sum, &ids| sum + float(ids))?.shape();
    let order = Vec::from_iter(axes.iter().copied().chain((0..x.rank()).filter(|axis| !axes.contains(axis))));
    let flat = |ids: Value<'g>, len| from_the_start(ids, len)?.broadcast(&common)?.reshape(&[common.elements()]);
    let x = x.permute(&order)?;
    let mut rows = x.take(0, flat(ids[0], x.shape()[0])?)?;
    for &ids in &ids[1..] {
        let ids = flat(ids, rows.shape()[1])?.unsqueeze(1)?;
        rows = rows.unsqueeze(rows.rank())?.get_rows(ids)?.squeeze(rows.rank())?.squeeze(1)?;
    }
    rows.reshape(&[&common[..], &rows.shape()[1..]].concat())
}

/// `ids` has the values of the index's arrays.
fn index<'g>(mut x: Value<'g>, index: &[Index], ids: &[Value<'g>]) -> Result<Value<'g>> {
    let (own, named) = (x.shape(), index.iter().filter(|entry| entry.takes_an_axis()).count());
    ensure!(named <= own.len(), "{named} indices are too many for {own}");
    ensure!(index.iter().filter(|it| matches!(it, Index::Ellipsis)).count() < 2, "an index may have one ellipsis");
    // Beside arrays, an integer counts as one when their shape is placed.
    let (mut axis, mut taken, mut first, mut places) = (0, Vec::new(), None, Vec::new());
    for (place, entry) in index.iter().enumerate() {
        if matches!(entry, Index::At(_) | Index::Take(_)) {
            first.get_or_insert(axis);
            places.push(place);
        }
        (x, axis) = match *entry {
            Index::At(at) => {
                let beyond = || Error::invalid(format!("index {at} is beyond an axis of {}", x.shape()[axis]));
                (x.at(axis, wrapped(at, x.shape()[axis]).ok_or_else(beyond)?)?, axis)
            }
            Index::Slice(start, end, step) => (range(x, axis, start, end, step)?, axis + 1),
            Index::NewAxis => (x.unsqueeze(axis)?, axis + 1),
            Index::Ellipsis => (x, axis + own.len() - named),
            Index::Take(_) => {
                taken.push(axis);
                (x, axis + 1)
            }
        };
    }
    if taken.is_empty() {
        return Ok(x);
    }
    let found = moving(x, |x| gather(x, &taken, ids))?;
    // The ids' shape takes the place of their axes if those are neighbours, and otherwise comes first.
    let before = first.filter(|_| places.windows(2).all(|pair| pair[0] + 1 == pair[1])).unwrap_or(0);
    let common = found.rank() + taken.len() - x.rank();
    found.permute(&Vec::from_iter((common..common + before).chain(0..common).chain(common + before..found.rank())))
}

impl Lazy {
    /// `self[index]`, as in NumPy. Without arrays and negative steps, it copies nothing.
    #[track_caller]
    pub fn index(&self, entries: &[Index]) -> Result<Self> {
        self.apply_to("index", entries.iter().filter_map(Index::ids), |x, ids| index(x, entries, ids))
    }

    /// One entry of an index, on this axis: `x.slice(-1, 2..5)`, `x.slice(0, -1)` or `x.slice(0, &ids)`.
    #[track_caller]
    pub fn slice(&self, axis: isize, entry: impl Into<Index>) -> Result<Self> {
        let entry = entry.into();
        self.apply_to("slice", entry.ids(), |x, ids| {
            index(x, &[vec![Index::from(..); axis_of(x, axis)?], vec![entry.clone()]].concat(), ids)
        })
    }

    /// This array after `self[index] = values`. As with [`with_rows`](Self::with_rows), it is not copied if nothing
    /// else holds it. Where an index repeats, any of its values may be the one that stays.
    #[track_caller]
    pub fn with(&self, entries: &[Index], values: &Self) -> Result<Self> {
        let others = [values].into_iter().chain(entries.iter().filter_map(Index::ids));
        self.apply_to("assign", others, |x, others| {
            // The axes up to the last that the index names become the rows of a table.
            let (own, ids) = (x.shape(), &others[1..]);
            let has_ellipsis = entries.iter().any(|entry| matches!(entry, Index::Ellipsis));
            let named = entries.iter().filter(|entry| entry.takes_an_axis()).count();
            let (outer, inner) = own.split_at(if has_ellipsis { own.len() } else { named.min(own.len()) });
            let count = outer.iter().product();
            let rows = match (entries, outer) {
                ([Index::Take(_)], [_]) => from_the_start(ids[0], count)?,
                _ => index(x.graph().arange(count)?.reshape(outer)?, entries, ids)?.cast(DType::I32)?,
            };
            let (mut values, shape) = (others[0], Dims::new(&[&rows.shape()[..], inner].concat())?);
            while values.rank() > shape.len() && values.shape()[0] == 1 {
                values = values.squeeze(0)?;
            }
            let (chosen, inner) = (rows.shape().elements(), if inner.is_empty() { &[1] } else { inner });
            let values = values.broadcast(&shape)?.reshape(&[&[chosen], inner].concat())?;
            with_rows(x.reshape(&[&[count], inner].concat())?, values, rows.reshape(&[chosen])?)?.reshape(&own)
        })
    }
}

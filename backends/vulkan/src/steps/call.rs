//! The constants and arguments of one dispatch, as `shaders/common/base.glsl` reads them.
//!
//! An address becomes an argument only through a view, so the bytes that a dispatch touches are known.

use super::encoder::Places;
use super::layout::axes_of;
use super::narrow;
use crate::codebooks;
use crate::packing::Packing;
use std::ops::Range;
use tensorite_base::{DType, Result, StorageId, View};

/// What a shader does with a view.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Use {
    Read,
    /// It reads panels, since [`Call::is_packed`] said so.
    ReadPacked,
    Write,
}

#[derive(Clone)]
pub(super) struct Touch {
    addresses: Range<u64>,
    /// Of each `period` bytes from the start, only the first `run` are touched. With 0 there is one row.
    period: u64,
    run: u64,
    writes: bool,
}

impl Touch {
    pub(super) fn conflicts_with(&self, other: &Self) -> bool {
        let (a, b) = (&self.addresses, &other.addresses);
        (self.writes || other.writes) && a.start.max(b.start) < a.end.min(b.end) && !self.interleaves_with(other)
    }

    /// Whether they are different columns of the same rows.
    fn interleaves_with(&self, other: &Self) -> bool {
        let [first, second] = if self.addresses.start <= other.addresses.start { [self, other] } else { [other, self] };
        let gap = (second.addresses.start - first.addresses.start).checked_rem(self.period);
        self.period == other.period && gap.is_some_and(|gap| first.run <= gap && gap + second.run <= self.period)
    }
}

#[derive(Clone)]
pub(super) struct Call<'a> {
    places: &'a Places,
    pub constants: Vec<(&'static str, u32)>,
    pub args: Vec<u32>,
    pub touches: Vec<Touch>,
    pub must_unpack: Vec<StorageId>,
    /// How much arithmetic it may do, if that is not in its step's products.
    pub operations: usize,
}

impl<'a> Call<'a> {
    pub(super) fn new(places: &'a Places) -> Self {
        Self {
            places,
            constants: Vec::new(),
            args: vec![0],
            touches: Vec::new(),
            must_unpack: Vec::new(),
            operations: 0,
        }
    }

    /// Gives a specialization constant its value.
    pub(super) fn set(&mut self, name: &'static str, value: usize) -> &mut Self {
        self.constants.push((name, value as u32));
        self
    }

    /// Makes a constant say where the next argument is.
    pub(super) fn mark(&mut self, name: &'static str) -> &mut Self {
        self.set(name, self.args.len())
    }

    pub(super) fn number(&mut self, number: usize) -> Result<&mut Self> {
        self.args.push(narrow(number)?);
        Ok(self)
    }

    pub(super) fn float(&mut self, value: f32) -> &mut Self {
        self.args.push(value.to_bits());
        self
    }

    /// A number and its reciprocal, for `divide`. Nothing is divided by the length of an empty axis.
    pub(super) fn divisor(&mut self, divisor: usize) -> Result<&mut Self> {
        let divisor = narrow(divisor.max(1))?;
        self.args.extend([divisor, u32::MAX / divisor]);
        Ok(self)
    }

    pub(super) fn is_packed(&self, view: &View) -> bool {
        self.places.of(view.storage).packing.is_some_and(|packing| Packing::of_view(view) == Some(packing))
    }

    pub(super) fn address(&mut self, view: &View, how: Use) -> &mut Self {
        let start = self.touch(view, how);
        self.wide(start)
    }

    /// Notes that a view is used, and gives its address.
    pub(super) fn touch(&mut self, view: &View, how: Use) -> u64 {
        let (place, mut span) = (self.places.of(view.storage), view.span());
        match place.packing {
            // A view may end within a panel, whose rows are interleaved.
            Some(packing) if how == Use::ReadPacked => span.end = span.end.next_multiple_of(packing.panel_bytes()),
            Some(_) => self.must_unpack.push(view.storage),
            None => {}
        }
        let [start, end] = [span.start, span.end].map(|offset| place.address.wrapping_add(offset as u64));
        let (period, run) = rows_of(view).filter(|_| place.packing.is_none()).unwrap_or_default();
        self.touches.push(Touch { addresses: start..end, period, run, writes: how == Use::Write });
        start
    }

    /// Where bad ids are reported. Any of them will do, so writes there need no order.
    pub(super) fn fault(&mut self) -> &mut Self {
        self.wide(self.places.fault)
    }

    /// Says where a format's codebook is, if it has one. Nothing writes there.
    pub(super) fn codebook(&mut self, dtype: DType) {
        if let Some(offset) = codebooks::offset(dtype) {
            let address = self.places.codebooks + offset;
            self.mark("BOOK").wide(address);
        }
    }

    fn wide(&mut self, address: u64) -> &mut Self {
        self.args.extend([address as u32, (address >> 32) as u32]);
        self
    }
}

/// If a view's rows are dense and all start a multiple of some bytes apart: those, and the bytes of a row.
fn rows_of(view: &View) -> Option<(u64, u64)> {
    let axes = axes_of(view);
    let (inner, outer) = axes.split_last().filter(|_| view.has_dense_rows())?;
    let strides = || outer.iter().filter(|axis| axis.0 > 1 && axis.1 > 0).map(|axis| axis.1);
    let period = strides().min().filter(|&least| strides().all(|stride| stride.is_multiple_of(least)))?;
    Some((period as u64, (inner.0 * view.dtype.block_bytes()) as u64))
}

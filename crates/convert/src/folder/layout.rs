//! Rearranges tensors as they are read.

use super::shards::Stored;
use std::ops::Range;
use tensorite_base::{DType, Result, Source};
use tensorite_families::{Change, View};
use tensorite_quant::dequantize;

/// Runs that lie at most this many bytes apart are read together, which costs less than another system call.
const GAP: usize = 1 << 12;

/// Tensors one after another: GGUF keeps a layer's experts in one tensor, and also the shards of a table.
pub(super) struct Stacked(Vec<(Range<usize>, Stored)>);

impl Stacked {
    pub(super) fn new(parts: Vec<Stored>) -> Self {
        let mut end = 0;
        Self(Vec::from_iter(parts.into_iter().map(|part| {
            end += part.bytes();
            (end - part.bytes()..end, part)
        })))
    }
}

impl Source for Stacked {
    fn read_at(&self, mut offset: usize, mut into: &mut [u8]) -> Result<()> {
        while !into.is_empty() {
            let (bytes, part) = &self.0[self.0.partition_point(|(bytes, _)| bytes.end <= offset)];
            let piece;
            (piece, into) = into.split_at_mut(into.len().min(bytes.end - offset));
            part.read_at(offset - bytes.start, piece)?;
            offset += piece.len();
        }
        Ok(())
    }
}

/// Views of a stored tensor, end to end. They count in units of `unit` bytes.
pub(super) struct Viewed {
    stored: Box<dyn Source + Send>,
    unit: usize,
    /// Each view's length, its offset, and its axes, of which the last is contiguous. All are in bytes.
    views: Vec<(usize, View)>,
}

/// Bytes that are contiguous in the file and in the result.
struct Run {
    from: usize,
    to: usize,
    len: usize,
}

impl Viewed {
    pub(super) fn new(stored: impl Source + Send + 'static, unit: usize, views: &[View]) -> Self {
        let in_bytes = |view: &View| {
            let (mut axes, mut run) =
                (Vec::from_iter(view.axes.iter().map(|&(len, stride)| (len, stride * unit))), unit);
            while let Some((len, _)) = axes.pop_if(|&mut (len, stride)| len == 1 || stride == run) {
                run *= len;
            }
            axes.push((run, 1));
            (axes.iter().map(|(len, _)| len).product(), View { offset: view.offset * unit, axes })
        };
        Self { stored: Box::new(stored), unit, views: views.iter().map(in_bytes).collect() }
    }

    /// Where a byte of the result lies in the file, and how many follow it there.
    fn locate(&self, mut at: usize) -> (usize, usize) {
        let mut views = self.views.iter();
        let view = loop {
            match views.next().expect("reads stay within the tensor") {
                (len, view) if at < *len => break view,
                (len, _) => at -= len,
            }
        };
        let run = view.axes.last().map_or(self.unit, |(len, _)| *len);
        let place =
            |(from, rest): (usize, usize), &(len, stride): &(usize, usize)| (from + rest % len * stride, rest / len);
        (view.axes.iter().rev().fold((view.offset, at), place).0, run - at % run)
    }
}

impl Source for Viewed {
    fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let (mut runs, mut to) = (Vec::new(), 0);
        while to < into.len() {
            let (from, len) = self.locate(offset + to);
            runs.push(Run { from, to, len: len.min(into.len() - to) });
            to += len;
        }
        // A transposed matrix has a run for each value. In the file's order, many lie together.
        runs.sort_by_key(|run| run.from);
        let mut span = Vec::new();
        for near in runs.chunk_by(|a, b| b.from <= a.from + a.len + GAP) {
            let (first, last) = (&near[0], &near[near.len() - 1]);
            if near.len() == 1 {
                self.stored.read_at(first.from, &mut into[first.to..][..first.len])?;
                continue;
            }
            span.resize(last.from + last.len - first.from, 0);
            self.stored.read_at(first.from, &mut span)?;
            near.iter()
                .for_each(|run| into[run.to..][..run.len].copy_from_slice(&span[run.from - first.from..][..run.len]));
        }
        Ok(())
    }
}

/// Some of a tensor's values. Its type has no blocks.
pub(super) fn read_values(source: &dyn Source, dtype: DType, range: Range<usize>) -> Result<Vec<f32>> {
    let (mut bytes, mut values) = (vec![0; dtype.row_bytes(range.len())?], vec![0.0; range.len()]);
    source.read_at(range.start * dtype.block_bytes(), &mut bytes)?;
    dequantize(dtype, &bytes, &mut values).map(|()| values)
}

/// A function of each of a small tensor's values, as `f32`.
pub(super) fn changed(source: &dyn Source, dtype: DType, len: usize, change: Change) -> Result<Floats> {
    Ok(Floats::new(read_values(source, dtype, 0..len)?.into_iter().map(|x| match change {
        Change::Same => x,
        Change::PlusOne => x + 1.0,
        Change::NegatedExp => -x.exp(),
    })))
}

/// Values that were computed.
pub(super) struct Floats(Vec<u8>);

impl Floats {
    pub(super) fn new(values: impl IntoIterator<Item = f32>) -> Self {
        Self(values.into_iter().flat_map(f32::to_le_bytes).collect())
    }
}

impl Source for Floats {
    fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.0.as_slice().read_at(offset, into)
    }
}

/// MXFP4 from a byte of scale and 16 of codes for each block. No value changes. A folder has neighbouring codes in a
/// byte, and GGUF has codes `i` and `i + 16`.
pub(super) struct Mxfp4 {
    pub(super) scales: Viewed,
    pub(super) codes: Viewed,
}

impl Mxfp4 {
    pub(super) const CODE_BYTES: usize = 16;
}

impl Source for Mxfp4 {
    fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let size = DType::MXFP4.block_bytes();
        let (first, end) = (offset / size, (offset + into.len()).div_ceil(size));
        let (mut scales, mut codes) = (vec![0; end - first], vec![[0; Self::CODE_BYTES]; end - first]);
        self.scales.read_at(first, &mut scales)?;
        self.codes.read_at(first * Self::CODE_BYTES, codes.as_flattened_mut())?;
        let mut blocks = Vec::with_capacity(scales.len() * size);
        for (scale, codes) in scales.into_iter().zip(codes) {
            let code = |index: usize| codes[index / 2] >> (index % 2 * 4) & 15;
            blocks.push(scale);
            blocks.extend((0..Self::CODE_BYTES).map(|index| code(index) | code(index + Self::CODE_BYTES) << 4));
        }
        blocks.as_slice().read_at(offset % size, into)
    }
}

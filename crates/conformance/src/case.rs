//! A program with its data, and the words that cases are written in.

use crate::data::{Fill, places, poison};
use crate::random::Random;
use std::ops::Range;
use tensorite_base::{DType, Dims, Op, Program, Result, StorageKind, TensorType, View};

/// How a tensor lies in its storage. Whatever lies between its values is poison.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Layout {
    /// No gaps.
    Dense,
    /// Dense rows with gaps between them, at an odd offset.
    Padded,
    /// Gaps between the values of a row too.
    Gapped,
    /// The outermost axis moves fastest.
    Reversed,
}

impl Layout {
    pub(crate) const ALL: [Self; 4] = [Self::Dense, Self::Padded, Self::Gapped, Self::Reversed];
}

/// How a weight reaches its buffer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Load {
    /// By `Buffer::write`.
    Written,
    /// By `Buffer::load_weight`, which may pack it.
    Loaded,
    /// Loaded with some bytes wrong, which a `write` then corrects.
    Patched,
}

/// What an external storage holds before the run.
pub(crate) struct Contents {
    pub(crate) bytes: Vec<u8>,
    /// The type to load it as, and the bytes to write afterwards.
    pub(crate) weight: Option<(TensorType, Range<usize>)>,
}

pub(crate) struct Case {
    pub(crate) program: Program,
    /// One for each external storage, in order.
    pub(crate) contents: Vec<Contents>,
    /// Whether an index is out of range, so that the run must fail.
    pub(crate) must_fail: bool,
    /// A limit on values that a device may have. An `Unsupported` error that names it is as good as the right result.
    pub(crate) allowed_limit: Option<&'static str>,
    /// Whether its values are near 1, and its fused run is also held to its unfused one.
    pub(crate) matches_unfused: bool,
    /// Where the case's data and choices come from.
    pub(crate) random: Random,
    /// A number that varies from case to case, for choices that the bench makes.
    pub(crate) seed: usize,
}

impl Case {
    pub(crate) fn build(name: &str, build: &dyn Fn(&mut Self) -> Result<()>) -> Result<Self> {
        let mut random = Random::named(name);
        let seed = random.below(1 << 16);
        let mut case = Self {
            program: Program::new(),
            contents: Vec::new(),
            must_fail: false,
            allowed_limit: None,
            matches_unfused: false,
            random,
            seed,
        };
        build(&mut case).map_err(|error| crate::failure(error.context("the case itself is wrong")))?;
        Ok(case)
    }

    pub(crate) fn declare(&mut self, kind: StorageKind, dtype: DType, shape: &[usize], layout: Layout) -> Result<View> {
        let (ty, size) = (TensorType::new(dtype, shape)?, dtype.block_bytes());
        let gap = if matches!(layout, Layout::Padded | Layout::Gapped) { 3 * size } else { 0 };
        // Axes from the fastest to the slowest. Blocks stay together in their row, whatever the layout.
        let mut axes: Vec<_> = (0..shape.len()).rev().collect();
        if layout == Layout::Reversed {
            axes[usize::from(dtype.is_quantized())..].reverse();
        }
        let mut strides = ty.shape;
        let mut stride = if layout == Layout::Gapped && !dtype.is_quantized() { 2 * size } else { size };
        for axis in axes {
            let steps = if axis + 1 == shape.len() { shape[axis] / dtype.block_len() } else { shape[axis] };
            (strides[axis], stride) = (stride, stride * steps + gap);
        }
        let bytes = if layout == Layout::Dense { ty.bytes()? } else { gap + stride };
        if kind == StorageKind::External {
            self.contents.push(Contents { bytes: poison(bytes, &mut self.random), weight: None });
        }
        Ok(View { storage: self.program.add_storage(kind, bytes), offset: gap, dtype, shape: ty.shape, strides })
    }

    /// An external tensor that holds poison.
    pub(crate) fn output(&mut self, dtype: DType, shape: &[usize], layout: Layout) -> Result<View> {
        self.declare(StorageKind::External, dtype, shape, layout)
    }

    /// Fills a view of the external that was declared last.
    pub(crate) fn fill(&mut self, view: View, fill: Fill) -> Result<View> {
        let (values, size) = (fill.bytes(view.ty(), &mut self.random)?, view.dtype.block_bytes());
        if let Some(Contents { bytes, .. }) = self.contents.last_mut() {
            for (place, value) in places(&view).into_iter().zip(values.chunks(size)) {
                bytes[place..][..size].copy_from_slice(value);
            }
        }
        Ok(view)
    }

    pub(crate) fn input(&mut self, dtype: DType, shape: &[usize], layout: Layout, fill: Fill) -> Result<View> {
        let view = self.output(dtype, shape, layout)?;
        self.fill(view, fill)
    }

    /// A dense `f32` input.
    pub(crate) fn floats(&mut self, shape: &[usize], fill: Fill) -> Result<View> {
        self.input(DType::F32, shape, Layout::Dense, fill)
    }

    /// An `f32` input of shape `own`, repeated to fill `shape`.
    pub(crate) fn repeated(&mut self, own: &[usize], shape: &[usize], fill: Fill) -> Result<View> {
        self.floats(own, fill)?.broadcast(Dims::new(shape)?)
    }

    /// An input of either integer type, in any layout.
    pub(crate) fn ids(&mut self, shape: &[usize], ids: &[i64]) -> Result<View> {
        let dtype = self.random.pick(&[DType::I32, DType::I64]);
        let layout = if self.random.one_in(3) { self.random.pick(&Layout::ALL) } else { Layout::Dense };
        self.input(dtype, shape, layout, Fill::Integers(ids))
    }

    pub(crate) fn weight(&mut self, dtype: DType, shape: &[usize], load: Load, fill: Fill) -> Result<View> {
        let view = self.input(dtype, shape, Layout::Dense, fill)?;
        if let Some(contents) = self.contents.last_mut().filter(|_| load != Load::Written) {
            let len = if load == Load::Patched { contents.bytes.len() } else { 0 };
            contents.weight = Some((view.ty(), len / 3..len / 2));
        }
        Ok(view)
    }

    pub(crate) fn infer(op: Op, inputs: &[View]) -> Result<TensorType> {
        op.infer(&inputs.iter().map(View::ty).collect::<Vec<_>>())
    }

    pub(crate) fn push(&mut self, op: Op, inputs: &[View], output: View) -> Result<View> {
        self.program.push(op, inputs, output).map(|()| output)
    }

    /// An instruction that writes a new external.
    pub(crate) fn emit_as(&mut self, op: Op, inputs: &[View], dtype: DType, layout: Layout) -> Result<View> {
        let output = self.output(dtype, &Self::infer(op, inputs)?.shape, layout)?;
        self.push(op, inputs, output)
    }

    /// An instruction that writes a new, dense external of its usual type.
    pub(crate) fn emit(&mut self, op: Op, inputs: &[View]) -> Result<View> {
        self.emit_as(op, inputs, Self::infer(op, inputs)?.dtype, Layout::Dense)
    }

    /// An instruction that writes a new temporary.
    pub(crate) fn apply(&mut self, op: Op, inputs: &[View]) -> Result<View> {
        let output = self.program.add_tensor(StorageKind::Temporary, Self::infer(op, inputs)?)?;
        self.push(op, inputs, output)
    }
}

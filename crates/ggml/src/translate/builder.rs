//! Appends instructions, and bridges the gaps between ggml's rules for operands and ours.

use std::ops::Range;
use tensorite_base::{
    DType, DeviceInfo, Dims, Error, Instruction, Op, Program, Result, StorageKind, TensorType, View, ensure,
};

pub(super) struct Builder {
    /// Whether the device rounds the input of products with `f16` and `bf16` weights.
    pub has_half_products: bool,
    /// Whether it rounds that of products with `bf16` weights alone.
    pub has_bf16_products: bool,
    pub program: Program,
    /// The bytes of each, in the order of their storages.
    pub constants: Vec<(Vec<u8>, View)>,
    /// The instructions of [`shared`](Self::shared) whose inputs have not changed since.
    shared: Vec<Instruction>,
}

impl Builder {
    pub(super) fn new(device: &DeviceInfo) -> Self {
        Self {
            has_half_products: device.capability(DeviceInfo::HALF_PRODUCTS).is_some(),
            has_bf16_products: device.capability(DeviceInfo::BF16_PRODUCTS).is_some(),
            program: Program::new(),
            constants: Vec::new(),
            shared: Vec::new(),
        }
    }

    /// Appends an instruction. An input that the output would overwrite too early is set aside first.
    pub(super) fn emit(&mut self, op: Op, inputs: &[View], output: View) -> Result<()> {
        let mut inputs = inputs.to_vec();
        for (index, input) in inputs.iter_mut().enumerate() {
            if input.overlaps(&output) && !(*input == output && op.may_overwrite(index)) {
                *input = self.convert(*input, input.dtype)?;
            }
        }
        self.shared.retain(|own| !own.inputs.iter().any(|input| input.overlaps(&output)));
        self.program.push(op, &inputs, output)
    }

    /// A result of this type that every layer asks for, and that is computed once.
    pub(super) fn shared(&mut self, op: Op, inputs: &[View], dtype: DType) -> Result<View> {
        if let Some(own) =
            self.shared.iter().find(|own| own.op == op && own.inputs == inputs && own.output.dtype == dtype)
        {
            return Ok(own.output);
        }
        let output = self.temporary(TensorType { dtype, ..op.infer(&Vec::from_iter(inputs.iter().map(View::ty)))? })?;
        self.shared.push(Instruction { op, inputs: inputs.into(), output });
        self.program.push(op, inputs, output).map(|()| output)
    }

    /// Appends an instruction, and gives its result in a new temporary.
    pub(super) fn value(&mut self, op: Op, inputs: &[View]) -> Result<View> {
        let output = self.temporary(op.infer(&inputs.iter().map(View::ty).collect::<Vec<_>>())?)?;
        self.program.push(op, inputs, output).map(|()| output)
    }

    pub(super) fn temporary(&mut self, ty: TensorType) -> Result<View> {
        self.program.add_tensor(StorageKind::Temporary, ty)
    }

    /// A contiguous copy of this type.
    pub(super) fn convert(&mut self, x: View, dtype: DType) -> Result<View> {
        let output = self.temporary(TensorType::new(dtype, &x.shape)?)?;
        self.program.push(Op::Copy, &[x], output).map(|()| output)
    }

    /// A vector of these values. Equal ones are the same view, so that layers can share what is derived from it.
    pub(super) fn constant(&mut self, values: &[f32]) -> Result<View> {
        let bytes: Vec<_> = values.iter().flat_map(|value| value.to_ne_bytes()).collect();
        self.known(TensorType::new(DType::F32, &[values.len()])?, &bytes)
    }

    /// Likewise, of `i32`.
    pub(super) fn indices(&mut self, values: impl Iterator<Item = usize>) -> Result<View> {
        let narrow =
            |value| i32::try_from(value).map_err(|_| Error::unsupported(format!("{value} is too large an index")));
        let values = values.map(|value| narrow(value).map(i32::to_ne_bytes)).collect::<Result<Vec<_>>>()?;
        self.known(TensorType::new(DType::I32, &[values.len()])?, values.as_flattened())
    }

    /// Likewise, of any type and shape.
    pub(super) fn known(&mut self, ty: TensorType, bytes: &[u8]) -> Result<View> {
        if let Some(known) = self.constants.iter().find(|known| known.1.ty() == ty && known.0 == bytes) {
            return Ok(known.1);
        }
        let view = self.program.add_tensor(StorageKind::External, ty)?;
        self.constants.push((bytes.into(), view));
        Ok(view)
    }

    /// The values in another shape: a view if strides can express it, and otherwise a copy.
    pub(super) fn reshaped(&mut self, x: View, shape: &[usize]) -> Result<View> {
        reshape(x, shape).or_else(|_| reshape(self.convert(x, x.dtype)?, shape))
    }

    /// Copies values in row-major order, whatever the two shapes.
    pub(super) fn copy(&mut self, x: View, output: View) -> Result<()> {
        match (x.reshape(output.shape), output.reshape(x.shape)) {
            (Some(x), _) if x == output => Ok(()),
            (Some(x), _) => self.emit(Op::Copy, &[x], output),
            (_, Some(output)) => self.emit(Op::Copy, &[x], output),
            _ => {
                let x = reshape(self.convert(x, x.dtype)?, &output.shape)?;
                self.emit(Op::Copy, &[x], output)
            }
        }
    }

    /// `x` repeated to fill a shape of its rank. ggml repeats an axis of any length, and strides only one of length 1.
    pub(super) fn repeat(&mut self, x: View, shape: Dims) -> Result<View> {
        x.broadcast(shape).or_else(|_| {
            let output = self.temporary(TensorType::new(x.dtype, &shape)?)?;
            self.repeat_into(x, output).map(|()| output)
        })
    }

    pub(super) fn repeat_into(&mut self, x: View, output: View) -> Result<()> {
        let output = tiled(output, &x.shape)?;
        self.emit(Op::Copy, &[tiled(x, &x.shape)?.broadcast(output.shape)?], output)
    }
}

/// The view with each of its outermost axes split in two: which tile, and where in it.
fn tiled(view: View, tile: &[usize]) -> Result<View> {
    let mut shape = Vec::new();
    for (&len, &part) in view.shape.iter().zip(tile) {
        ensure!(part > 0 && len.is_multiple_of(part), "{} cannot be tiled with {tile:?}", view.shape);
        shape.extend([len / part, part]);
    }
    shape.extend(view.shape.iter().skip(tile.len()));
    reshape(view, &shape)
}

pub(super) fn reshape(view: View, shape: &[usize]) -> Result<View> {
    view.reshape(Dims::new(shape)?).ok_or_else(|| Error::unsupported(format!("{view} cannot be seen as {shape:?}")))
}

/// Whether two views have the same values in the same order, whatever their shapes.
pub(super) fn is_same(a: View, b: View) -> bool {
    a.reshape(b.shape).is_some_and(|a| Some(a) == b.reshape(b.shape))
}

/// The `rank` innermost axes, where the others have a length of 1.
pub(super) fn innermost(view: View, rank: usize) -> Result<View> {
    reshape(view, &view.shape[view.rank() - rank..])
}

/// A part of one axis.
pub(crate) fn slice(mut view: View, axis: usize, range: Range<usize>) -> Result<View> {
    let block = if axis + 1 == view.rank() { view.dtype.block_len() } else { 1 };
    let fits = range.start <= range.end && range.end <= view.shape[axis] && range.start.is_multiple_of(block);
    ensure!(fits, "{view} has no part {range:?} on axis {axis}");
    view.shape[axis] = range.len();
    if !view.is_empty() {
        view.offset += range.start / block * view.strides[axis];
    }
    Ok(view)
}

pub(crate) fn swap_axes(mut view: View, a: usize, b: usize) -> View {
    view.shape.swap(a, b);
    view.strides.swap(a, b);
    view
}

//! What all products have in common, and the choice among their kernels: [`streamed`] for a few tokens, [`gemm`] for
//! many, [`experts`](super::experts) where each expert has few, and [`floats`] for `f32` weights.

use super::chain::{WARP_VALUES, granule};
use super::encoder::{Block, Encoder};
use super::layout::{layout_of_axes, merge_axes};
use super::{floats, gemm, narrow, no_kernel, streamed};
use crate::args::{self, Input, Layout, PANEL, PackArgs};
use crate::packing::{PACK, PACK_THREADS, Packing};
use bytemuck::Zeroable;
use tensorite_base::{BinaryOp, DType, Dims, MAX_RANK, Result, View};
use tensorite_plan::{Product, Products, Stage};

/// The input's rows, in groups that each meet one matrix. With experts, each row is a group.
pub(super) struct Groups {
    pub count: usize,
    pub tokens: usize,
    pub depth: usize,
    /// The axes that number the groups, which the weights' outer axes divide; with experts, those that number them.
    pub batches: Dims,
    ids: Option<View>,
}

/// One product of a step, with its weights in tiles.
pub(super) struct Job {
    pub args: args::Product,
    pub packing: Packing,
    /// Its epilogue needs this many neighbouring results at once.
    pub granule: usize,
}

impl Groups {
    fn of(all: &Products) -> Result<Self> {
        let (outer, depth) = (&all.shape[..all.shape.len() - 2], all.shape.row_len());
        let rows = all.shape[..all.shape.len() - 1].iter().product();
        let (count, batches) = if all.experts.is_some() {
            (rows, Dims::new(&all.products[0].weight.shape[..1])?)
        } else if all.weights().all(|weight| weight.shape[..outer.len()].iter().all(|&len| len == 1)) {
            (1, Dims::new(&[1; MAX_RANK][..outer.len()])?)
        } else {
            (outer.iter().product(), Dims::new(outer)?)
        };
        narrow(rows, "rows in a product")?;
        narrow(depth, "columns in a product")?;
        Ok(Self { count, tokens: rows / count, depth, batches, ids: all.experts })
    }

    /// The ids that choose experts, if any do, and how many experts there are.
    pub(super) fn experts(&self) -> Option<(View, usize)> {
        self.ids.map(|ids| (ids, self.batches[0]))
    }

    /// About how many batches of at most `tokens` have any rows.
    pub(super) fn full_batches(&self, tokens: usize) -> usize {
        let Some((_, experts)) = self.experts() else { return self.count * self.tokens.div_ceil(tokens) };
        // An expert's rows scatter about their mean, so its last batch is half empty, or it has only one.
        let used = self.count.min(experts).max(1);
        used.max(self.count / tokens + used / 2)
    }

    /// Where each group's or expert's matrix starts, if the weights' outer axes have these strides.
    pub(super) fn matrices(&self, address: u64, weight: &View, strides: &[usize]) -> Result<Layout> {
        let split = |((&len, &own), &stride): ((&usize, &usize), &usize)| [(own, stride), (len / own.max(1), 0)];
        let axes =
            merge_axes(&self.batches.iter().zip(weight.shape.iter()).zip(strides).flat_map(split).collect::<Vec<_>>());
        if axes.len() > MAX_RANK {
            return Err(no_kernel(format_args!("weights {} that repeat on so many axes", weight.shape)));
        }
        Ok(layout_of_axes(address, weight.dtype, &axes))
    }

    /// The same for a weight's tiles, and whether they were there before the run. If not, a launch makes them.
    fn tiles(&self, encoder: &mut Encoder, weight: &View, packing: Packing) -> Result<(Layout, bool)> {
        let (address, packed) = encoder.weights(weight);
        if packed.is_some() {
            return Ok((self.matrices(address, weight, &weight.strides)?, true));
        }
        let outer = self.batches.len();
        let (count, rows) = (weight.shape[..outer].iter().product::<usize>(), weight.shape[outer]);
        let matrix_bytes = rows.div_ceil(PANEL as usize).saturating_mul(packing.panel_bytes());
        let axes: Vec<_> = weight.shape[..outer].iter().copied().zip(weight.strides.iter().copied()).collect();
        let args = PackArgs {
            matrices: layout_of_axes(address, weight.dtype, &merge_axes(&axes)),
            packed: encoder.scratch(&[count, matrix_bytes]),
            count: count as u64,
            rows: rows as u64,
            depth: self.depth as u64,
            row_stride: weight.strides[outer] as u64,
            block_stride: weight.strides[outer + 1] as u64,
            fault: encoder.fault(),
        };
        encoder.launch(Block(PACK, PACK_THREADS, 0), packing.blocks(count.saturating_mul(matrix_bytes)), args)?;
        let stride = |axis: usize| matrix_bytes.saturating_mul(weight.shape[axis + 1..outer].iter().product());
        Ok((self.matrices(args.packed, weight, &(0..outer).map(stride).collect::<Vec<_>>())?, false))
    }

    /// All of a product's arguments but its matrices, and its granule, which may be at most `widest`.
    pub(super) fn args(
        &self,
        encoder: &mut Encoder,
        all: &Products,
        product: &Product,
        widest: usize,
    ) -> Result<(args::Product, usize)> {
        let (outer, gate_stages) = (self.batches.len(), product.gate.as_ref().map_or(&[][..], |gate| &gate.stages));
        let rows = product.weight.shape[outer];
        let needed = gate_stages
            .iter()
            .chain(&product.epilogue.stages)
            .try_fold(1, |most, stage| Some(granule(stage)?.max(most)));
        let fits = all.experts.is_none() || product.weight.shape[..1] == *self.batches;
        let granule = needed.filter(|&granule| fits && granule <= widest && rows.is_multiple_of(granule));
        let granule =
            granule.ok_or_else(|| no_kernel("a stage that needs more of a product's results than a warp has"))?;
        let mut args = args::Product::zeroed();
        args.chain = encoder.chain(gate_stages, &product.epilogue, rows)?;
        args.experts = all.experts.map_or(args.experts, |ids| encoder.ids(&ids, self.batches[0]));
        (args.rows, args.depth) = (narrow(rows, "rows of weights")?, self.depth as u32);
        (args.has_gate, args.tokens) = (product.gate.is_some().into(), self.tokens as u32);
        Ok((args, granule))
    }
}

pub(super) fn encode(encoder: &mut Encoder, all: &Products) -> Result<()> {
    let groups = Groups::of(all)?;
    if groups.depth == 0 || all.weights().any(|weight| weight.dtype == DType::F32) {
        return floats::encode(encoder, all, &groups);
    }
    let input = input(encoder, all)?;
    let job = |product: &Product| {
        let (weight, gate) = (&product.weight, product.gate.as_ref().map(|gate| &gate.weight));
        let packing = Packing::padded(weight.ty()).filter(|_| gate.is_none_or(|gate| gate.dtype == weight.dtype));
        let packing = packing.ok_or_else(|| no_kernel(format_args!("this product with {} weights", weight.dtype)))?;
        let (mut args, granule) = groups.args(encoder, all, product, WARP_VALUES >> usize::from(gate.is_some()))?;
        args.is_constant = 1;
        for (matrices, weight) in args.matrices.iter_mut().zip([weight].into_iter().chain(gate)) {
            let is_constant;
            (*matrices, is_constant) = groups.tiles(encoder, weight, packing)?;
            args.is_constant &= u64::from(is_constant);
        }
        Ok(Job { args, packing, granule })
    };
    let jobs = all.products.iter().map(job).collect::<Result<Vec<_>>>()?;
    if streamed::suits(&groups, &input, &jobs, all.experts.is_some())
        && streamed::encode(encoder, &groups, input, &jobs, all.experts.as_ref())
    {
        return Ok(());
    }
    gemm::encode(encoder, &groups, input, &jobs)
}

/// The only prologue is a norm of whole rows and then a factor, since the norm can wait until the sums are done.
pub(super) fn input(encoder: &mut Encoder, all: &Products) -> Result<Input> {
    let depth = all.shape.row_len();
    let (mut input, mut stages) =
        (Input { x: encoder.layout(&all.input, depth), ..Input::zeroed() }, &all.prologue[..]);
    if let [Stage::RmsNorm { eps, width }, rest @ ..] = stages
        && *width == depth
    {
        (input.is_normalised, input.eps, stages) = (1, *eps, rest);
    }
    match stages {
        [] => {}
        [Stage::Binary { op: BinaryOp::Mul, operand: Some(factor), .. }] => {
            input.factor = encoder.layout(factor, depth)
        }
        _ => return Err(no_kernel("these stages before a product")),
    }
    Ok(input)
}

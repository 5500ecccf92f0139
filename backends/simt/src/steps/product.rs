//! What all products have in common, and the choice among their kernels: [`streamed`] for a few tokens, [`gemm`] for
//! many, and `kernels/dot.cuh` or `kernels/floats.cu` for `f32` weights.

use super::chain::{WARP_VALUES, granule};
use super::encoder::{Block, Encoder};
use super::layout::{layout_at, layout_of_axes, merge_axes};
use super::{gemm, narrow, no_kernel, sequence, streamed};
use crate::args::{self, DotArgs, Input, Layout, PANEL, PackArgs};
use crate::kernels::Function;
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
    batches: Dims,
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

    /// Where each group's or expert's matrix starts, if the weights' outer axes have these strides.
    fn matrices(&self, address: u64, weight: &View, strides: &[usize]) -> Result<Layout> {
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
    fn args(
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
        return dot(encoder, all, &groups);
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
fn input(encoder: &mut Encoder, all: &Products) -> Result<Input> {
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

fn dot(encoder: &mut Encoder, all: &Products, groups: &Groups) -> Result<()> {
    const ROWS: usize = 4;
    const TOKENS: usize = 8;
    const RESIDENT_THREADS: usize = 512;
    let [product @ Product { gate: None, weight, .. }] = &all.products[..] else {
        return Err(no_kernel("several products with f32 weights at once"));
    };
    let (mut args, _) = groups.args(encoder, all, product, ROWS)?;
    args.matrices[0] = groups.matrices(encoder.address(weight), weight, &weight.strides)?;
    let outer = groups.batches.len();
    let blocks =
        |tokens| (groups.count * groups.tokens.div_ceil(tokens)).saturating_mul(weight.shape[outer].div_ceil(ROWS));
    let shared = |threads: usize| threads / 32 * TOKENS * 2 * ROWS * size_of::<f32>();
    let input = input(encoder, all)?;
    let are_plain = [input.x, layout_at(0, weight, groups.depth)].iter().all(|own| own.has_plain_rows(groups.depth));
    if !all.prologue.is_empty() && !(are_plain && (input.factor.rank == 0 || input.factor.repeats_row(groups.depth))) {
        return Err(no_kernel("these stages before a product with f32 weights"));
    }
    let [row_stride, weight_stride, input_stride] =
        [weight.strides[outer], weight.strides[outer + 1], all.input.strides[all.input.rank() - 1]]
            .map(|bytes| bytes as u64);
    let args = DotArgs { product: args, input, row_stride, weight_stride, input_stride, are_plain: are_plain.into() };
    if groups.tokens > TOKENS && all.prologue.is_empty() {
        return squares(encoder, groups, args);
    }
    if encoder.join(args::TASK_DOT, blocks(encoder.sequence_tokens()), shared(sequence::THREADS), &args) {
        return Ok(());
    }
    // Each warp must add up its lanes' sums, so a block has no more of them than it takes to fill the device.
    let to_fill = encoder.hardware.multiprocessors * RESIDENT_THREADS / blocks(TOKENS);
    let threads = super::threads_for(to_fill.min(groups.depth / 8)).min(256);
    encoder.launch(Block(Function("dot", c"dot"), threads, shared(threads as usize)), blocks(TOKENS), args)
}

/// The large square loads less for each product, but needs enough results to fill it and the device.
fn squares(encoder: &mut Encoder, groups: &Groups, args: DotArgs) -> Result<()> {
    const THREADS: usize = 256;
    const CARRIED: usize = 8;
    let (rows, tokens) = (args.product.rows as usize, groups.tokens);
    let blocks = |side| (groups.count * tokens.div_ceil(side)).saturating_mul(rows.div_ceil(side));
    let is_large = rows.min(tokens) > 32 && blocks(64) >= encoder.hardware.multiprocessors / 2;
    let (side, name) = if is_large { (64, c"floats_64") } else { (16, c"floats_16") };
    // Each operand's rows' addresses, and a round of its values. The sums then take the values' place.
    let shared = 2 * (side * size_of::<u64>() + CARRIED * THREADS / side * (side + 4) * size_of::<f32>());
    encoder.launch(Block(Function("floats", name), THREADS as u32, shared), blocks(side), args)
}

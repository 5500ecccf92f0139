//! Matrix products, plain and with experts, with their prologue and epilogues.
//!
//! A step has two passes. The first runs the prologue on each input row and stores it as [`activations`]. In the
//! second, a task takes a block of those rows and a strip of one weight's rows, sums their products into a tile in
//! the cache ([`weight`] picks the kernel), and sends each row of the tile through the epilogue to memory.

#[macro_use]
mod formats;

mod activations;
mod ahead;
#[cfg(target_arch = "x86_64")]
mod bf16;
mod float;
mod integer;
mod nibbles;
mod panel;
mod routing;
mod slab;
mod strip;
#[cfg(target_arch = "x86_64")]
mod tiles;
mod walk;
mod weight;

pub(crate) use panel::Packing;

use super::layout::Layout;
use super::stages::{Piece, Stages, sink_layout};
use super::{Context, CpuKernel, Needs, VALUES_PER_TASK, for_each_piece, least_common_multiple, pieces, rope};
use crate::memory::Disjoint;
use crate::pool::Pool;
use crate::region::Scratch;
use crate::simd::{LANES, Token};
use activations::Form;
use panel::SLAB;
use routing::{BLOCK_ROWS, Routes, Routing};
use std::ops::Range;
use strip::{PANELS, Sums, Tokens};
use tensorite_base::{Error, Result, View};
use tensorite_plan::Products;
use weight::Weight;

/// The most rows of weights in a task. An epilogue that needs more values at once is declined.
const STRIP: usize = PANELS * LANES;
/// With this many tasks each, threads finish close together.
const TASKS_PER_THREAD: usize = 8;
/// The most memory for prepared rows, unless one block needs more. Further rows follow in another wave.
const WAVE_BYTES: usize = 32 << 20;
/// The most rows by which a kernel's last tile overshoots its block.
const SPARE_ROWS: usize = 31;
/// How many rows before its turn an epilogue asks for a row's memory.
const ROWS_AHEAD: usize = 4;

pub(crate) struct MatMul {
    input: Layout,
    prologue: Stages,
    depth: usize,
    routing: Routing,
    /// The forms in which the weights want the input.
    forms: Vec<Form>,
    /// The most rows that are prepared at once.
    wave: usize,
    products: Vec<Product>,
    tables: rope::Tables,
}

struct Product {
    weight: Weight,
    gate: Option<(Weight, Stages)>,
    epilogue: Stages,
    sink: Layout,
    /// A strip's width is a multiple of this.
    unit: usize,
}

/// One wave of the input, with one list of records for each form.
struct Prepared<'a> {
    routes: Routes<'a>,
    first_slot: usize,
    records: &'a [i32],
}

impl MatMul {
    pub(crate) fn new(all: &Products, token: Token) -> Result<Self> {
        let (shape, mut tables) = (all.shape, rope::Tables::default());
        let depth = shape.row_len();
        // With experts, the matrices are the weights' own; without, the input's batches choose among them.
        let batches =
            if all.experts.is_some() { &all.products[0].weight.shape[..1] } else { &shape[..shape.len() - 2] };
        let rows = shape[..shape.len() - 1].iter().product();
        let routing =
            Routing { rows, matrices: batches.iter().product(), experts: all.experts.as_ref().map(Layout::of) };
        let prologue = Stages::new(&all.prologue, &mut tables)?;
        let mut fits = depth.is_multiple_of(prologue.granule);
        let tokens = rows / routing.matrices.max(1);
        let mut products = Vec::new();
        for product in &all.products {
            let weight = Weight::new(&product.weight, batches, tokens, token)?;
            let gate = match &product.gate {
                Some(gate) => {
                    Some((Weight::new(&gate.weight, batches, tokens, token)?, Stages::new(&gate.stages, &mut tables)?))
                }
                None => None,
            };
            let (epilogue, sink) =
                (Stages::new(&product.epilogue.stages, &mut tables)?, sink_layout(&product.epilogue.sink));
            let edges = [epilogue.granule, gate.as_ref().map_or(1, |gate| gate.1.granule), sink.dtype.block_len()];
            let granule = edges.into_iter().fold(1, least_common_multiple);
            let unit = least_common_multiple(granule, LANES);
            fits &= unit <= STRIP && weight.rows.is_multiple_of(granule);
            fits &= all.experts.is_none() || product.weight.shape[..1] == *batches;
            products.push(Product { weight, gate, epilogue, sink, unit });
        }
        if !fits {
            return Err(Error::unsupported("a stage needs more values at once than one task of the product has"));
        }
        let mut forms = Vec::new();
        for weight in products.iter().flat_map(Product::weights) {
            forms.extend(Some(weight.form).filter(|form| !forms.contains(form)));
        }
        let record_bytes: usize = forms.iter().map(|form| form.record_len() * size_of::<i32>()).sum();
        let wave = (WAVE_BYTES / record_bytes / depth.div_ceil(SLAB).max(1)).max(BLOCK_ROWS).min(rows);
        Ok(Self { input: Layout::of(&all.input), prologue, depth, routing, forms, wave, products, tables })
    }

    /// Where a form's records start, or with `None` where all end.
    fn records_start(&self, form: Option<Form>) -> usize {
        let records = self.depth.div_ceil(SLAB).saturating_mul(self.wave).saturating_add(SPARE_ROWS);
        let earlier = self.forms.iter().take_while(|&&other| Some(other) != form);
        records.saturating_mul(earlier.map(|form| form.record_len()).sum())
    }

    fn prepare(&self, context: Context, pool: &mut Pool, rows: &[usize], records: &mut [i32]) {
        let (depth, records) = (self.depth, Disjoint::new(records));
        let store = |slot: usize, slab: usize, values: &[f32]| {
            for &form in &self.forms {
                let len = form.record_len();
                let at = self.records_start(Some(form)) + (slab * self.wave + slot) * len;
                // SAFETY: each task has slots of its own.
                form.prepare(context.token, values, unsafe { records.part(at..at + len) });
            }
        };
        if self.prologue.is_empty() && self.routing.experts.is_none() && self.input.has_dense_columns(depth) {
            return for_each_piece(pool, rows.len(), LANES, |slots, mut scratch| {
                let tile = scratch.take::<[f32; SLAB]>(slots.len());
                for (slab, columns) in pieces(0..depth, SLAB).enumerate() {
                    self.input.load_tile(context, rows[slots.start] * depth + columns.start, columns.len(), tile);
                    slots.clone().zip(&*tile).for_each(|(slot, row)| store(slot, slab, &row[..columns.len()]));
                }
            });
        }
        for_each_piece(pool, rows.len(), 2 * VALUES_PER_TASK / depth + 1, |slots, mut scratch| {
            let (row, spare) = (scratch.take(depth), scratch.take(depth));
            for slot in slots {
                let start = rows[slot] * depth;
                let values = if self.prologue.is_empty() {
                    self.input.fetch(context, start, row)
                } else {
                    self.input.load(context, start, row);
                    self.prologue.apply(context, Piece { start, values: row, gate: &[], spare });
                    &*row
                };
                values.chunks(SLAB).enumerate().for_each(|(slab, values)| store(slot, slab, values));
            }
        });
    }

    /// Computes a wave: with a task for each block and strip, or with one in all if the sinks' ids repeat.
    fn compute_all(&self, context: Context, pool: &mut Pool, input: &Prepared, distinct: bool) {
        let blocks = input.routes.blocks.len();
        let count = |most| self.products.iter().map(|product| product.strips(most).1).sum::<usize>();
        // Wide strips read memory faster, and narrow ones share a small product out more evenly.
        let most = if blocks * count(STRIP) >= TASKS_PER_THREAD * pool.threads() { STRIP } else { STRIP / 2 };
        let topology = pool.topology();
        // A node's threads take the rows that lie in its memory.
        let own_strips = |node, product: &Product| topology.share(node, product.strips(most).1);
        let strips = |node| self.products.iter().map(|product| own_strips(node, product).len()).sum::<usize>();
        let task = |node, task, scratch: Scratch| {
            let (block, mut index) = (task / strips(node), task % strips(node));
            for product in &self.products {
                let (width, own) = (product.strips(most).0, own_strips(node, product));
                if index < own.len() {
                    let start = (own.start + index) * width;
                    let strip = start..product.weight.rows.min(start + width);
                    return self.compute(context, input, block, product, strip, scratch);
                }
                index -= own.len();
            }
        };
        if distinct {
            let threads = pool.threads().div_ceil(topology.nodes());
            return pool.run_by_node(|node| blocks * strips(node), &|node, turn, scratch| {
                task(node, dealt(turn, blocks * strips(node), threads), scratch)
            });
        }
        pool.run(1, &|_, scratch| {
            for node in 0..topology.nodes() {
                (0..blocks * strips(node)).for_each(|index| task(node, index, Scratch(scratch.0)));
            }
        });
    }

    /// Computes and stores one block's products with some rows of one weight.
    fn compute(
        &self,
        context: Context,
        input: &Prepared,
        block: usize,
        product: &Product,
        strip: Range<usize>,
        mut scratch: Scratch,
    ) {
        let [matrix, first, count] = input.routes.blocks[block];
        let [sums, gates] = [(); 2].map(|()| scratch.take::<Sums>(count + SPARE_ROWS));
        let spare = scratch.take(STRIP);
        for (weight, sums) in product.weights().zip([&mut *sums, &mut *gates]) {
            sums[..count].fill(Sums::default());
            if matrix < self.routing.matrices && self.depth > 0 {
                let len = weight.form.record_len();
                let records =
                    &input.records[self.records_start(Some(weight.form)) + (first - input.first_slot) * len..];
                let tokens = Tokens { records, slab_stride: self.wave * len, count };
                weight.multiply(context, matrix, strip.clone(), tokens, sums, Scratch(scratch.0));
            }
        }
        let (rows, width) = (&input.routes.rows[first..][..count], product.weight.rows);
        for (index, (row, (values, gate))) in rows.iter().zip(sums.iter_mut().zip(gates)).enumerate() {
            // A strip's pieces of rows lie far apart, so the processor does not foresee them.
            if let Some(later) = rows.get(index + ROWS_AHEAD) {
                for layout in product.epilogue.large_operands(width).chain([&product.sink]) {
                    layout.prefetch(context.memory, later * width + strip.start, strip.len());
                }
            }
            let start = row * width + strip.start;
            let [values, gate] = [values, gate].map(|vectors| &mut vectors.as_flattened_mut()[..strip.len()]);
            if let Some((_, stages)) = &product.gate {
                stages.apply(context, Piece { start, values: gate, gate: &[], spare });
            }
            product.epilogue.apply(context, Piece { start, values, gate, spare });
            // SAFETY: each task has a block and a strip of its own, and there is one task if two ids name one row.
            unsafe { product.sink.store(context, start, values) };
        }
    }
}

/// The task for a turn. Threads that claim turns in rotation each go through neighbouring tasks, so what one has
/// fetched past the end of its strip is of use to it.
fn dealt(turn: usize, tasks: usize, threads: usize) -> usize {
    let each = tasks / threads;
    if turn < each * threads { turn % threads * each + turn / threads } else { turn }
}

impl Product {
    fn weights(&self) -> impl Iterator<Item = &Weight> {
        [&self.weight].into_iter().chain(self.gate.as_ref().map(|gate| &gate.0))
    }

    /// The strips' width and number, if they may be about `most` wide.
    fn strips(&self, most: usize) -> (usize, usize) {
        let width = self.unit * (most / self.unit).max(1);
        (width, self.weight.rows.div_ceil(width))
    }
}

impl CpuKernel for MatMul {
    fn needs(&self) -> Needs {
        let checks: usize = self.products.iter().map(|product| product.sink.check_bytes()).sum();
        let tiles = 2 * Scratch::size::<Sums>(self.routing.block_rows() + SPARE_ROWS) + Scratch::size::<f32>(STRIP);
        Needs {
            shared: checks + self.routing.scratch_bytes() + Scratch::size::<i32>(self.records_start(None)),
            per_thread: (tiles + weight::SCRATCH_BYTES).max(2 * Scratch::size::<f32>(self.depth)),
        }
    }

    fn packed_views(&self) -> Vec<(View, Packing)> {
        let views = self.products.iter().flat_map(Product::weights).map(|weight| weight.view);
        views.filter_map(|view| Some((view, Packing::of_view(&view)?))).collect()
    }

    fn tables(&self) -> Option<&rope::Tables> {
        Some(&self.tables)
    }

    fn run(&self, context: Context, pool: &mut Pool, mut shared: Scratch) -> Result<()> {
        let mut distinct = true;
        for product in &self.products {
            distinct &= product.sink.check_ids(context.memory, &mut shared)?;
        }
        let routes = self.routing.route(context.memory, &mut shared)?;
        let records = shared.take(self.records_start(None));
        let mut rest = routes.blocks;
        while let Some(&[_, first_slot, _]) = rest.first() {
            let blocks;
            (blocks, rest) =
                rest.split_at(rest.partition_point(|[_, first, len]| first + len - first_slot <= self.wave));
            let end = rest.first().map_or(routes.rows.len(), |block| block[1]);
            if self.depth > 0 {
                self.prepare(context, pool, &routes.rows[first_slot..end], records);
            }
            let input = Prepared { routes: Routes { blocks, ..routes }, first_slot, records };
            self.compute_all(context, pool, &input, distinct);
        }
        Ok(())
    }
}

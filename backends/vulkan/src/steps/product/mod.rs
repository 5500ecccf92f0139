//! What all products have in common, and the choice between their two kinds of shader.

mod dot;
mod input;
mod matrices;
mod pack;
mod tiles;

use super::call::Call;
use super::chain::{is_local, takes_quads};
use super::encoder::Encoder;
use super::layout::Rows;
use super::no_shader;
use crate::codes::ACCESS_SINGLE;
use input::Input;
use tensorite_base::{DType, Result, View};
use tensorite_plan::{Product, Products, Stage};
use tiles::{Batches, Tiles};

/// Up to this many tokens, reading the weights takes longer than multiplying them on the ordinary units.
const FEW_TOKENS: usize = 4;

pub(super) fn encode(encoder: &mut Encoder, all: &Products) -> Result<()> {
    let (batches, input) = (Batches::of(all)?, Input::of(all, encoder.hardware)?);
    let jobs = all.products.iter().map(Job::of).collect::<Result<Vec<_>>>()?;
    // Sorted experts' tiles are partly empty, which costs the matrix units nothing.
    let few = if batches.has_experts() { 1 } else { FEW_TOKENS };
    let shape = encoder.hardware.matrices.filter(|_| batches.rows_together() > few);
    let (mut halves, others): (Vec<_>, _) =
        jobs.into_iter().partition(|job| shape.is_some() && job.dtype() != DType::F32);
    if let Some(shape) = shape.filter(|_| !halves.is_empty()) {
        halves.iter_mut().try_for_each(|job| job.pack_loose(encoder))?;
        matrices::encode(encoder, shape, &batches, input.clone(), &halves)?;
    }
    if others.is_empty() { Ok(()) } else { dot::encode(encoder, &batches, input, &others) }
}

/// One product of a step.
struct Job {
    /// Its own, and then its gate's.
    weights: Vec<View>,
    /// Whether those are packed copies.
    is_copied: bool,
    /// The length of a row of results.
    columns: usize,
    /// The gate's, and then its own.
    stages: Vec<Stage>,
    gate_stages: usize,
    sink: Rows,
    quads: bool,
}

impl Job {
    fn of(Product { weight, gate, epilogue }: &Product) -> Result<Self> {
        let weights: Vec<_> = [*weight].into_iter().chain(gate.as_ref().map(|gate| gate.weight)).collect();
        if weights.iter().any(|own| own.dtype != weight.dtype) {
            return Err(no_shader("a gate of another type than its product"));
        }
        let gate_stages = gate.as_ref().map_or(&[][..], |gate| &gate.stages);
        let (stages, sink) = ([gate_stages, &epilogue.stages].concat(), Rows::of_sink(&epilogue.sink));
        let columns = weight.shape[weight.rank() - 2];
        let quads = columns.is_multiple_of(4) && takes_quads(&stages, &sink);
        if !stages.iter().all(|stage| is_local(stage, quads)) {
            return Err(no_shader("a stage that needs more of a product's results than a thread has"));
        }
        Ok(Self { weights, is_copied: false, columns, stages, gate_stages: gate_stages.len(), sink, quads })
    }

    fn dtype(&self) -> DType {
        self.weights[0].dtype
    }

    /// How many workgroups a tile needs, if each takes this many rows of weights.
    fn strips(&self, lines: usize) -> usize {
        self.columns.div_ceil(lines / self.weights.len())
    }

    /// The arguments of `shaders/products/product.glsl` but for the input's.
    fn describe(&self, call: &mut Call, batches: &Batches, tiles: &Tiles) -> Result<()> {
        call.tiles(tiles)?.mark("PRODUCT").number(self.columns)?;
        let how =
            call.format(&self.weights, self.is_copied || self.weights.iter().all(|weight| call.is_packed(weight)));
        for (name, weight) in ["WEIGHTS", "GATE"].into_iter().zip(&self.weights) {
            call.number(weight.strides[weight.rank() - 2])?.number(weight.strides[weight.rank() - 1])?;
            let layout = call.walk(weight, how, &batches.matrices(weight), ACCESS_SINGLE)?;
            call.set(name, layout);
        }
        call.set("GATE_STAGES", self.gate_stages).chain(&self.stages, self.sink, self.quads).map(drop)
    }
}

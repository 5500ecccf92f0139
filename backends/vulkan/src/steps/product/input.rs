//! A product's input, in the forms of `shaders/products/activations.glsl`.

use super::tiles::Tiles;
use crate::codes::{CHUNK, FORM_F16, FORM_F16_CROSSED, FORM_I8, FORM_I16};
use crate::hardware::Hardware;
use crate::steps::call::{Call, Use};
use crate::steps::chain::is_local;
use crate::steps::encoder::Encoder;
use crate::steps::layout::has_quads;
use crate::steps::no_shader;
use tensorite_base::{BinaryOp, DType, Result, View};
use tensorite_plan::{Products, Stage};

const PROLOGUE: [&str; 6] = ["PROLOGUE_0", "PROLOGUE_1", "PROLOGUE_2", "PROLOGUE_3", "PROLOGUE_4", "PROLOGUE_5"];
/// For one token, each workgroup reads the prologue's operands. With more of them, a dispatch of its own is quicker.
const MOST_OPERANDS: usize = 3;
/// The values of a row that a thread prepares at once.
const RUN: usize = 16;

/// The quads of words that a chunk of one row takes.
pub(super) fn chunk_quads(form: usize) -> usize {
    match form {
        FORM_I8 => 6,
        FORM_I16 => 10,
        FORM_F16 | FORM_F16_CROSSED => 8,
        _ => 16,
    }
}

#[derive(Clone, Copy)]
struct Norm {
    /// How many stages come before it.
    position: usize,
    eps: f32,
    /// The threads that have one of its groups, or 0 if those are whole rows.
    threads: usize,
}

#[derive(Clone)]
pub(super) struct Input {
    pub depth: usize,
    pub chunks: usize,
    source: View,
    norm: Option<Norm>,
    /// The rest of the prologue.
    stages: Vec<Stage>,
    /// Each form that a dispatch has made, with its tiles and its factors.
    prepared: Vec<(usize, [View; 2])>,
}

impl Input {
    pub(super) fn of(all: &Products, hardware: &Hardware) -> Result<Self> {
        let (depth, mut stages) = (all.shape.row_len(), all.prologue.clone());
        let norm = stages.iter().enumerate().find_map(|(position, stage)| match *stage {
            // The norm of a whole row waits until the sums are done, so only factors may follow it.
            Stage::RmsNorm { eps, width } if width == depth => {
                let is_factor = |stage: &Stage| matches!(stage, Stage::Binary { op: BinaryOp::Mul, .. });
                stages[position + 1..].iter().all(is_factor).then_some(Norm { position, eps, threads: 0 })
            }
            Stage::RmsNorm { eps, width } if width.is_power_of_two() && depth.is_multiple_of(width) => {
                let threads = width / RUN;
                (1..=hardware.subgroup).contains(&threads).then_some(Norm { position, eps, threads })
            }
            _ => None,
        });
        if let Some(norm) = norm {
            stages.remove(norm.position);
        }
        if stages.len() > PROLOGUE.len()
            || operands(&stages).count() > MOST_OPERANDS
            || stages.iter().any(|stage| !is_local(stage, false))
        {
            return Err(no_shader("these stages before a product"));
        }
        Ok(Self { depth, chunks: depth.div_ceil(CHUNK), source: all.input, norm, stages, prepared: Vec::new() })
    }

    /// Keeps one of each run of rows that a broadcast repeats, as for a token's experts, and gives the runs' length.
    pub(super) fn drop_repeats(&mut self) -> usize {
        let is_plain = self.norm.is_none() && self.stages.is_empty() && self.source.shape.row_len() == self.depth;
        let axis = self.source.rank().checked_sub(2).filter(|&axis| is_plain && self.source.strides[axis] == 0);
        axis.map_or(1, |axis| std::mem::replace(&mut self.source.shape[axis], 1))
    }

    /// Has `prepare.comp` make a form, unless it has.
    pub(super) fn prepare(&mut self, encoder: &mut Encoder, tiles: &Tiles, form: usize) -> Result<()> {
        if self.prepared.iter().any(|own| own.0 == form) {
            return Ok(());
        }
        let rows = tiles.count.saturating_mul(tiles.tokens);
        let values = encoder.scratch(DType::I32, &[rows, self.chunks, 4 * chunk_quads(form)])?;
        let (factors, mut call) = (encoder.scratch(DType::F32, &[rows])?, encoder.call());
        call.tiles(tiles)?.set("FORM", form).mark("INPUT").number(self.depth)?;
        self.describe_source(call.address(&values, Use::Write).address(&factors, Use::Write))?;
        self.prepared.push((form, [values, factors]));
        // A few rows leave the device idle, so each has a thread for every run, which then reads it only once.
        let (hardware, runs) = (encoder.hardware, self.chunks * CHUNK / RUN);
        let threads = match rows < hardware.compute_units {
            true => runs.next_power_of_two().clamp(hardware.subgroup, hardware.most_threads),
            false => hardware.threads_for(runs),
        };
        encoder.dispatch("products/prepare", call, threads, rows)
    }

    /// Gives a product the form that was prepared; or with `stages`, what it needs to make that itself.
    pub(super) fn describe(&self, call: &mut Call, form: usize, stages: bool) -> Result<()> {
        call.set("FORM", form).mark("INPUT").number(self.depth)?;
        let Some((_, views)) = self.prepared.iter().find(|own| own.0 == form && !stages) else {
            return self.describe_source(call);
        };
        call.address(&views[0], Use::Read).address(&views[1], Use::Read);
        Ok(())
    }

    fn describe_source(&self, call: &mut Call) -> Result<()> {
        let quads = self.depth.is_multiple_of(4) && operands(&self.stages).chain([&self.source]).all(has_quads);
        call.view("SOURCE", &self.source, Use::Read, quads)?;
        for (name, stage) in PROLOGUE.into_iter().zip(&self.stages) {
            let stage = call.stage(stage, quads)?;
            call.set(name, stage);
        }
        call.set("BEFORE_NORM", self.norm.map_or(self.stages.len(), |norm| norm.position));
        if let Some(Norm { eps, threads, .. }) = self.norm {
            call.set("NORM_THREADS", threads).mark("NORM").float(eps);
        }
        Ok(())
    }
}

fn operands(stages: &[Stage]) -> impl Iterator<Item = &View> {
    stages.iter().filter_map(|stage| match stage {
        Stage::Binary { operand, .. } => operand.as_ref(),
        _ => None,
    })
}

//! A product's input, in the forms of `shaders/products/activations.glsl`.

use super::tiles::Tiles;
use crate::codes::{CHUNK, FORM_F16, FORM_F16_CROSSED, FORM_I8, FORM_I16};
use crate::steps::call::{Call, Use};
use crate::steps::encoder::Encoder;
use crate::steps::layout::has_quads;
use crate::steps::no_shader;
use tensorite_base::{BinaryOp, DType, Result, View};
use tensorite_plan::{Products, Stage};

/// The quads of words that a chunk of one row takes.
pub(super) fn chunk_quads(form: usize) -> usize {
    match form {
        FORM_I8 => 6,
        FORM_I16 => 10,
        FORM_F16 | FORM_F16_CROSSED => 8,
        _ => 16,
    }
}

pub(super) struct Input {
    pub depth: usize,
    pub chunks: usize,
    source: View,
    eps: Option<f32>,
    gain: Option<View>,
    /// Each form that a dispatch has made, with its tiles and its factors.
    prepared: Vec<(usize, [View; 2])>,
}

impl Input {
    /// The only prologue is a norm of whole rows and then a factor, since the norm can wait until the sums are done.
    pub(super) fn of(all: &Products) -> Result<Self> {
        let depth = all.shape.row_len();
        let (eps, rest) = match &all.prologue[..] {
            [Stage::RmsNorm { eps, width }, rest @ ..] if *width == depth => (Some(*eps), rest),
            stages => (None, stages),
        };
        let gain = match rest {
            [] => None,
            [Stage::Binary { op: BinaryOp::Mul, operand: Some(gain), .. }] => Some(*gain),
            _ => return Err(no_shader("these stages before a product")),
        };
        Ok(Self { depth, chunks: depth.div_ceil(CHUNK), source: all.input, eps, gain, prepared: Vec::new() })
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
        // A few rows leave the device idle, so each has more threads.
        let spread = if rows < encoder.hardware.compute_units { 16 } else { 4 };
        encoder.dispatch("products/prepare", call, encoder.hardware.threads_for(spread * self.chunks), rows)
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
        let quads = self.depth.is_multiple_of(4) && has_quads(&self.source) && self.gain.as_ref().is_none_or(has_quads);
        call.view("SOURCE", &self.source, Use::Read, quads)?;
        if let Some(gain) = &self.gain {
            call.view("GAIN", gain, Use::Read, quads)?;
        }
        if let Some(eps) = self.eps {
            call.mark("NORM").float(eps);
        }
        Ok(())
    }
}

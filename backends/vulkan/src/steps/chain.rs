//! Chains of stages, for `shaders/common/chain.glsl`, and the shaders that run them with no product.

use super::call::{Call, Use};
use super::encoder::Encoder;
use super::layout::{Axis, Rows, has_quads};
use super::{narrow, no_shader};
use crate::codes::*;
use crate::hardware::BASE_THREADS;
use std::f64::consts::TAU;
use tensorite_base::{Result, Rope, RopeLayout, UnaryOp, View};
use tensorite_plan::{Pass, Stage};

const NAMES: [&str; MOST_STAGES] =
    ["STAGE_0", "STAGE_1", "STAGE_2", "STAGE_3", "STAGE_4", "STAGE_5", "STAGE_6", "STAGE_7"];
macro_rules! links {
    ($($position:literal)*) => { [$(concat!("LINK_", $position)),*] };
}
const LINKS: [&str; 32] = links!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31);
/// A pair's number times the first 8 bits of the frequencies' decay must be exact.
const MOST_ROPE_DIMS: usize = 1 << 16;

/// Whether values can pass along a chain four at a time.
pub(super) fn takes_quads(stages: &[Stage], sink: &Rows) -> bool {
    let suits = |stage: &Stage| match stage {
        Stage::Binary { operand, .. } => operand.as_ref().is_none_or(has_quads),
        Stage::Rope { rope, .. } if rope.layout != RopeLayout::Interleaved && !rope.dims.is_multiple_of(8) => false,
        _ => stage.width() == 1 && matches!(stage, Stage::Unary(_)) || stage.width().is_multiple_of(4),
    };
    sink.has_quads() && stages.iter().all(suits)
}

/// Whether a stage needs no more values than a thread holds.
pub(super) fn is_local(stage: &Stage, quads: bool) -> bool {
    match stage {
        Stage::Unary(_) | Stage::Binary { .. } => true,
        Stage::Rope { rope, .. } => quads && rope.layout == RopeLayout::Interleaved,
        _ => false,
    }
}

/// Passes floats along a chain.
pub(super) fn encode(encoder: &mut Encoder, source: Rows, stages: &[Stage], sink: Rows) -> Result<()> {
    let (length, quads) = (source.chosen().shape.elements(), source.has_quads() && takes_quads(stages, &sink));
    if let Some(width) = held_width(encoder, stages, quads) {
        return map(encoder, source, (1, 0), stages, sink, width, quads);
    }
    let unit = if quads { 4 } else { 1 };
    let wide: Vec<_> = (0..stages.len()).filter(|&position| !is_local(&stages[position], quads)).collect();
    let (is_rope, none) = (|position| matches!(stages[position], Stage::Rope { .. }), stages.len());
    let (fold, rope) = match wide[..] {
        [only] if is_rope(only) => (none, only),
        [only] => (only, none),
        [fold, rope] if !is_rope(fold) && is_rope(rope) && stages[fold].width() == stages[rope].width() => (fold, rope),
        _ => return Err(no_shader("a chain that needs whole rows so often")),
    };
    let (mut call, width) = (encoder.call(), stages[wide[0]].width());
    call.set("FOLD", fold).set("ROPE", rope).mark("ARGS").number(width)?;
    call.rows(["SOURCE", "SOURCE_IDS"], source, Use::Read, quads)?.chain(stages, sink, quads)?;
    encoder.dispatch("rows", call, encoder.hardware.threads_for(width / unit), length / width)
}

/// How many values a workgroup of `map.comp` takes, if it can hold all that these stages need.
fn held_width(encoder: &Encoder, stages: &[Stage], quads: bool) -> Option<usize> {
    let (unit, mut wide) =
        (if quads { 4 } else { 1 }, stages.iter().filter(|stage| !is_local(stage, quads)).peekable());
    let width = wide.peek().map_or(BASE_THREADS * unit, |stage| stage.width());
    let suits = |stage: &Stage| stage.width() == width && !matches!(stage, Stage::Rope { .. });
    (wide.all(suits) && width / unit <= encoder.hardware.most_threads).then_some(width)
}

/// Passes sums along a chain. `first` has the first term of each, and `terms` leads to the others.
pub(super) fn sum(encoder: &mut Encoder, first: &View, terms: Axis, stages: &[Stage], sink: Rows) -> Result<()> {
    let quads = has_quads(first) && terms.1.is_multiple_of(4 * first.dtype.block_bytes()) && takes_quads(stages, &sink);
    let width = held_width(encoder, stages, quads).ok_or_else(|| no_shader("these stages after a sum"))?;
    map(encoder, Rows::all(first), terms, stages, sink, width, quads)
}

fn map(
    encoder: &mut Encoder,
    source: Rows,
    terms: Axis,
    stages: &[Stage],
    sink: Rows,
    width: usize,
    quads: bool,
) -> Result<()> {
    let (mut call, length) = (encoder.call(), source.chosen().shape.elements());
    call.set("TERMS", terms.0.next_power_of_two()).set("AHEAD", 1).mark("ARGS").number(length)?.number(width)?;
    call.number(terms.0)?.number(terms.1)?;
    call.rows(["SOURCE", "SOURCE_IDS"], source, Use::Read, quads)?;
    for term in 1..terms.0 {
        call.touch(&View { offset: source.table.offset + term * terms.1, ..source.table }, Use::Read);
    }
    call.chain(stages, sink, quads)?;
    let units = if quads { width / 4 } else { width };
    let threads = if units > 256 { units.next_multiple_of(256) } else { units.next_power_of_two() };
    encoder.dispatch("map", call, threads.max(encoder.hardware.subgroup), length.div_ceil(width))
}

pub(super) fn sweep(encoder: &mut Encoder, passes: &[Pass]) -> Result<()> {
    let suits =
        |pass: &Pass| has_quads(&pass.input) && takes_quads(&pass.chain.stages, &Rows::of_sink(&pass.chain.sink));
    let quads = passes.iter().all(suits);
    let width = if quads { 4 } else { 1 };
    let units = narrow(passes[0].length())? as usize / width;
    let (mut call, mut links) = (encoder.call(), Vec::new());
    call.set("WIDTH", width).mark("ARGS").number(units)?;
    for Pass { input, chain, .. } in passes {
        links.push(call.layout(input, Use::Read, quads)?);
        for stage in &chain.stages {
            links.push(call.stage(stage, quads)?);
        }
        links.push(call.layout(&chain.sink.view, Use::Write, quads)? | FLAG_STORES << FIELD_FLAGS);
    }
    if links.len() > LINKS.len() {
        return Err(no_shader(format_args!("a sweep of {} links", links.len())));
    }
    LINKS.into_iter().zip(links).for_each(|(name, link)| _ = call.set(name, link));
    encoder.dispatch_over("sweep", call, units)
}

impl Call<'_> {
    pub(super) fn chain(&mut self, stages: &[Stage], sink: Rows, quads: bool) -> Result<&mut Self> {
        if stages.len() > MOST_STAGES || !sink.table.dtype.is_float() {
            return Err(no_shader(format_args!("{} stages that end in {}", stages.len(), sink.table.dtype)));
        }
        for (name, stage) in NAMES.into_iter().zip(stages) {
            let stage = self.stage(stage, quads)?;
            self.set(name, stage);
        }
        self.set("STAGES", stages.len()).rows(["SINK", "SINK_IDS"], sink, Use::Write, quads)
    }

    pub(super) fn stage(&mut self, stage: &Stage, quads: bool) -> Result<usize> {
        let operand = match *stage {
            Stage::Unary(UnaryOp::Affine { scale: a, bias: b } | UnaryOp::Clamp { min: a, max: b }) => {
                self.float(a).float(b).args.len()
            }
            Stage::RmsNorm { eps, .. } => self.float(eps).args.len(),
            Stage::Binary { operand, swapped, .. } => {
                let layout = operand.map_or(Ok(0), |operand| self.layout(&operand, Use::Read, quads))?;
                layout | (usize::from(swapped) * FLAG_SWAPPED) << FIELD_FLAGS
            }
            Stage::Rope { rope, heads, width, positions, factors } => {
                self.divisor(width)?.divisor(heads)?.divisor(positions.shape[0])?;
                let flags = self.rope(rope, factors)?;
                self.layout(&positions, Use::Read, false)? | flags << FIELD_FLAGS
            }
            _ => 0,
        };
        Ok(operand | stage.code() << FIELD_STAGE)
    }

    /// The arguments of `shaders/common/rope.glsl` from `ROPE_DIMS` on. Gives the stage's flags.
    fn rope(&mut self, rope: Rope, factors: Option<View>) -> Result<usize> {
        if rope.dims > MOST_ROPE_DIMS {
            return Err(no_shader(format_args!("a rope of {} values", rope.dims)));
        }
        let decay = -f64::from(rope.base).log2() / (rope.dims / 2).max(1) as f64;
        let coarse = f32::from_bits((decay as f32).to_bits() & 0xffff_0000);
        self.number(rope.dims)?.float(coarse).float((decay - f64::from(coarse)) as f32);
        self.float((f64::from(rope.scale) / TAU) as f32).float(rope.magnitude);
        match factors {
            Some(factors) => self.address(&factors, Use::Read).number(factors.strides[0])?,
            None => self.number(0)?.number(0)?.number(0)?,
        };
        let pairing = match rope.layout {
            RopeLayout::Interleaved => 0,
            RopeLayout::Halves => FLAG_HALVES,
            RopeLayout::Sectioned => FLAG_HALVES | FLAG_SECTIONED,
            layout => return Err(no_shader(format_args!("a rope of layout {layout:?}"))),
        };
        Ok(pairing + usize::from(factors.is_some()) * FLAG_FACTORS)
    }
}

#[test]
fn the_shaders_have_every_function() {
    assert_eq!(tensorite_plan::functions_missing_from(include_str!("../../shaders/common/chain.glsl")), [""; 0]);
}

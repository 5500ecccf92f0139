//! Functions of each value.

use super::{ROW, Sources, lengths};
use crate::codes::{glu, op, unary};
use tensorite_base::{DType, Error, Result};
use tensorite_graph::{Padding, Value};

pub(super) fn unary<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    let x = s.get(0)?;
    match s.node.integer(0) {
        unary::ABS => x.abs(),
        unary::SGN => x.sign(),
        unary::NEG => x.neg(),
        unary::STEP => x.step(),
        unary::TANH => x.tanh(),
        unary::ELU => x.elu(),
        unary::RELU => x.relu(),
        unary::SIGMOID => x.sigmoid(),
        unary::GELU => x.gelu(),
        unary::GELU_QUICK => x.gelu_quick(),
        unary::GELU_ERF => x.gelu_erf(),
        unary::SILU => x.silu(),
        unary::HARDSWISH => x.hard_swish(),
        unary::HARDSIGMOID => x.hard_sigmoid(),
        unary::EXP => x.exp(),
        unary::EXPM1 => x.expm1(),
        unary::SOFTPLUS => x.softplus(),
        unary::FLOOR => x.floor(),
        unary::CEIL => x.ceil(),
        unary::ROUND => x.round(),
        unary::TRUNC => x.trunc(),
        unary::XIELU => {
            let [below, above, slope, most] = [1, 2, 3, 4].map(|index| s.node.float(index));
            let negative = ((x.clamp(f32::NEG_INFINITY, most)?.expm1() - x)? * below)?;
            x.step()?.select((x.sqr()? * above)?, negative)? + x * slope
        }
        code => Err(Error::unsupported(format!("ggml's unary op {code} is not supported"))),
    }
}

/// `activation(gate) · up`, from two tensors or from the halves of each row of one.
pub(super) fn gated<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    let (node, x) = (s.node, s.get(0)?);
    let (width, gate_half) = (node.output.shape[ROW], usize::from(node.integer(1) != 0));
    let half = |half: usize| x.slice(ROW, half * width..(half + 1) * width);
    let (gate, up) = match s.optional(1)? {
        Some(up) => (x, up),
        None => (half(gate_half)?, half(1 - gate_half)?),
    };
    let limited =
        || Ok::<_, Error>((gate.clamp(f32::NEG_INFINITY, node.float(3))?, up.clamp(-node.float(3), node.float(3))?));
    match node.integer(0) {
        glu::REGLU => gate.relu() * up,
        glu::GEGLU => gate.gelu() * up,
        glu::GEGLU_ERF => gate.gelu_erf() * up,
        glu::GEGLU_QUICK => gate.gelu_quick() * up,
        glu::SWIGLU => gate.silu() * up,
        glu::SWIGLU_CLAMP => limited().and_then(|(gate, up)| gate.silu() * up),
        glu::SWIGLU_OAI => {
            let ((gate, up), slope) = (limited()?, node.float(2));
            if !(slope.is_normal() && slope.recip().is_normal()) {
                return ((gate * slope)?.sigmoid() * gate)? * (up + 1.0);
            }
            // `x · sigmoid(a x)` is `silu(a x) / a`, which needs each value once and so fuses with its product.
            (gate * slope)?.silu() * up.affine(slope.recip(), slope.recip())?
        }
        code => Err(Error::unsupported(format!("ggml's gated op {code} is not supported"))),
    }
}

/// Each expert's result, with that expert's bias. An id of -1 names none, but no sort gives one.
pub(super) fn add_rows<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    let [x, biases, ids] = s.first()?;
    let (ids, biases) = (ids.reshape(&lengths(ids)[2..])?, biases.reshape(&lengths(biases)[2..])?);
    if s.node.tensor.sources[2].is_some_and(|ids| matches!(ids.root().op, op::ARGSORT | op::TOP_K)) {
        return x + biases.take(0, ids);
    }
    let ids = ids.cast(DType::F32)?;
    let rows = biases.take(0, ids.relu()?.cast(DType::I32)?)?;
    x + rows.keep((ids + 1.0)?.unsqueeze(2)?)
}

pub(super) fn arange<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    // The end, which shows in the length.
    s.node.ignore(1);
    s.graph.arange(s.node.output.shape[ROW])?.affine(s.node.float(2), s.node.float(0))
}

/// The cosines and then the sines of each time, at falling frequencies.
pub(super) fn timestep_embedding<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    let (times, [width, period]) = (s.get(0)?, s.sizes(0)?);
    let frequencies = (s.graph.arange(width / 2)? * (-(period as f32).ln() / (width / 2) as f32))?.exp();
    let angles = (times.reshape(&[times.shape().elements(), 1])? * frequencies)?;
    angles.cos()?.concat(1, &[angles.sin()?])?.pad(1, 0, width % 2, Padding::ZEROS)
}

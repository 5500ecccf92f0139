//! A graph for each op that is built from others. `torch_cases.py` writes their operands' shapes and their results.

use serde::Deserialize;
use tensorite::{DType::*, Graph, Padding, Resize, Result, RopeLayout, Value, Window};

/// The file that errors name.
pub(crate) const FILE: &str = file!();

#[derive(Deserialize)]
pub(crate) struct Case {
    pub name: String,
    pub inputs: Vec<Vec<usize>>,
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

/// What follows a comma in a name only tells cases apart.
pub(crate) fn build<'g>(name: &str, inputs: &[Value<'g>]) -> Result<Value<'g>> {
    let (x, y) = (inputs[0], inputs[1 % inputs.len()]);
    let halving = Window::new().stride(&[2]).padding(&[1]);
    let uneven = Window::new().stride(&[2, 1]).padding(&[1, 2]).dilation(&[1, 2]);
    let resize = |method| x.resize(2, 3, method)?.resize(3, 7, method);
    match name.split(',').next().unwrap() {
        "ceil" => x.ceil(),
        "trunc" => x.trunc(),
        "expm1" => x.expm1(),
        "sign" => x.sign(),
        "elu" => (x * 2.0)?.elu(),
        "softplus" => (x * 2.0)?.softplus(),
        "hardsigmoid" => (x * 2.0)?.hard_sigmoid(),
        "hardswish" => (x * 2.0)?.hard_swish(),
        "leaky_relu" => x.leaky_relu(0.25),
        "gelu_quick" => x.gelu_quick(),
        "formula" => (((1.0 - x) * y)? / 4.0)? + (2.0 / ((x * x)? + 1.0)?) - (-y)?,
        "select" => x.greater(y)?.select(x.abs()?.sqrt()?, (y - x)?.sqrt()?),
        "mean and min" => x.mean(1)? + x.min(0),
        "cumsum" => x.cumsum(1),
        "layer_norm" => x.layer_norm(0.01),
        "l2_norm" => x.l2_norm(2.5),
        "group_norm" => x.group_norm(2, 0.01),
        "log_softmax" => (x * 100.0)?.log_softmax(),
        "argmax" => x.argmax(),
        "argsort" => x.argsort(false),
        "sort" => x.sort(true),
        "matmul" => x.matmul(y),
        "linear" => x.linear(y),
        "take" => x.take(1, x.graph().indices(&[2, 2], &[2, 0, 1, 1])?),
        "flip" => x.flip(0)?.flip(1),
        "bands" => x.tril(1)?.triu(-2),
        "step_by" => x.slice(0, 1..)?.step_by(1, 3),
        "concat" => x.concat(1, &[y.cast(F16)?, x]),
        "tile" => x.tile(1, 3),
        "roll" => x.roll(1, -7)?.roll(0, 1),
        "pad constant" => x.pad(2, 3, 2, Padding::Value(0.5)),
        "pad reflect" => x.pad(2, 3, 2, Padding::Reflect),
        "pad circular" => x.pad(2, 3, 2, Padding::Circular),
        "pad replicate" => x.pad(2, 3, 2, Padding::Edge),
        "conv 1" => x.conv(y, &halving),
        "conv 2" => x.conv(y, &uneven),
        "conv_transpose 1" => x.conv_transpose(y, &halving),
        "conv_transpose 2" => x.conv_transpose(y, &uneven),
        "max_pool" => (x - 3.0)?.max_pool(&[3, 2], &halving),
        "avg_pool" => x.avg_pool(&[3, 2], &halving),
        "resize Nearest" => resize(Resize::Nearest),
        "resize Linear" => resize(Resize::Linear),
        "resize LinearAligned" => resize(Resize::LinearAligned),
        "resize LinearAntialiased" => resize(Resize::LinearAntialiased),
        "resize Cubic" => resize(Resize::Cubic),
        "resize CubicAligned" => resize(Resize::CubicAligned),
        "rotate halves" => x.rotate(RopeLayout::Halves, y),
        "rotate neighbours" => x.rotate(RopeLayout::Interleaved, y),
        "linear_attention" => Ok(x.linear_attention(y, inputs[2], inputs[3], inputs[4].sigmoid()?)?.0),
        "delta_attention" => Ok(x.delta_attention(y, inputs[2], inputs[3], inputs[4], inputs[5])?.1),
        other => panic!("no graph for {other}"),
    }
}

pub(crate) fn cases() -> impl Iterator<Item = Case> {
    include_str!("../torch_cases.jsonl").lines().map(|line| serde_json::from_str(line).unwrap())
}

pub(crate) fn declare<'g>(graph: &'g Graph, shapes: &[Vec<usize>]) -> Result<Vec<Value<'g>>> {
    shapes.iter().enumerate().map(|(index, shape)| graph.input(&index.to_string(), F32, shape)).collect()
}

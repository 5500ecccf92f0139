//! The ops that are built from others, against what PyTorch gives. `torch_cases.py` writes the cases.

use serde::Deserialize;
use tensorite::{DType::*, Graph, Padding, Registry, Resize, Result, RopeLayout, Session, Tensor, Value, Window};

#[derive(Deserialize)]
struct Case {
    name: String,
    inputs: Vec<Vec<usize>>,
    shape: Vec<usize>,
    values: Vec<f32>,
}

fn operand(index: usize, shape: &[usize]) -> Vec<f32> {
    (0..shape.iter().product())
        .map(|at: usize| (((at * (at + 37) / 2 + 11 * index) % 67) as f32 - 33.0) / 16.0)
        .collect()
}

/// What follows a comma in a name only tells cases apart.
fn build<'g>(name: &str, inputs: &[Value<'g>]) -> Result<Value<'g>> {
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

fn cases() -> impl Iterator<Item = Case> {
    include_str!("torch_cases.jsonl").lines().map(|line| serde_json::from_str(line).unwrap())
}

fn declare<'g>(graph: &'g Graph, shapes: &[Vec<usize>]) -> Result<Vec<Value<'g>>> {
    shapes.iter().enumerate().map(|(index, shape)| graph.input(&index.to_string(), F32, shape)).collect()
}

/// Hands `check` the result of each built-in device.
fn results(name: &str, shapes: &[Vec<usize>], mut check: impl FnMut(&str, &[usize], &[f32])) -> Result<()> {
    let graph = Graph::new();
    graph.output("y", build(name, &declare(&graph, shapes)?)?.cast(F32)?)?;
    let mut registry = Registry::built_in();
    registry.register(tensorite_reference::ReferenceBackend::new());
    for device in registry.devices() {
        let mut session = Session::new(device)?;
        // These graphs are the most varied there are, so they also show that the debug mode raises no false alarm.
        #[cfg(feature = "reference")]
        session.set_verify(device.name() != "reference");
        let mut executable = session.compile(&graph)?;
        for (index, shape) in shapes.iter().enumerate() {
            executable.bind(&index.to_string(), &Tensor::from_slice(device, shape, &operand(index, shape))?)?;
        }
        session.run(&mut executable)?;
        let y = executable.output("y")?;
        check(device.name(), &y.shape(), &session.read(y)?);
    }
    Ok(())
}

#[test]
fn every_op_gives_what_pytorch_does() -> Result<()> {
    assert!(cases().count() > 50);
    for Case { name, inputs, shape, values } in cases() {
        let bound = 2e-6 * values.iter().fold(1.0, |most: f32, value| most.max(value.abs()));
        results(&name, &inputs, |device, found_shape, found| {
            assert_eq!(found_shape, shape, "{name}");
            let is_close = found.iter().zip(&values).all(|(found, value)| (found - value).abs() <= bound);
            assert!(is_close, "{name} on {device} gives\n{found:?}, and not\n{values:?}");
        })?;
    }
    Ok(())
}

/// Each op on operands with lengths that were changed at random, 0 among them, and with an axis more or less.
#[test]
fn any_shapes_give_a_result_or_an_error_with_the_callers_line() {
    let (mut rng, mut ran) = (fastrand::Rng::with_seed(7), 0);
    // The indices of `take` are data, which only a run can find to be outside a shorter table.
    for case in cases().filter(|case| case.name != "take") {
        for _ in 0..40 {
            let mut shapes = case.inputs.clone();
            let (axis, len, which) = (rng.usize(..4), rng.usize(..4), rng.usize(..=shapes.len()));
            let change = rng.usize(..8);
            for (_, shape) in shapes.iter_mut().enumerate().filter(|&(at, _)| at == which || which == case.inputs.len())
            {
                let axis = axis % shape.len();
                match change {
                    0 => shape.insert(axis, len),
                    1 => _ = shape.remove(axis),
                    _ => shape[axis] = len,
                }
            }
            let graph = Graph::new();
            match build(&case.name, &declare(&graph, &shapes).unwrap()) {
                Ok(_) => results(&case.name, &shapes, |_, _, _| ran += 1)
                    .unwrap_or_else(|error| panic!("{} of {shapes:?}: {error}", case.name)),
                Err(error) => assert!(error.to_string().contains(concat!("(called at ", file!())), "{error}"),
            }
        }
    }
    assert!(ran > 1000);
}

#[test]
fn halves_round_away_from_zero_and_nothing_less_does() -> Result<()> {
    let graph = Graph::new();
    let values = [0.5f32.next_down(), 0.5, -1.5, 2.5, 8_388_609.0, -0.2, f32::INFINITY];
    graph.output("y", graph.constant(&[7], &values)?.round()?)?;
    for device in Registry::built_in().devices() {
        let mut session = Session::new(device)?;
        let mut executable = session.compile(&graph)?;
        session.run(&mut executable)?;
        assert_eq!(session.read::<f32>(executable.output("y")?)?, values.map(f32::round));
        assert_eq!(executable.ports().count(), 1, "constants are no ports of the user's");
    }
    Ok(())
}

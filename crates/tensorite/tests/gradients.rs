//! Gradients against finite differences on the reference back end, and every other device against the reference.

#[allow(dead_code, reason = "PyTorch's results are for another test")]
mod built;

use fastrand::Rng;
use std::sync::Arc;
use tensorite::{Attention, CustomOp, DType, DType::*, Device, ErrorKind, Executable, Graph, Mask, Operand, Registry};
use tensorite::{Recurrence, Result, Rope, RopeLayout, Sequences, Session, Tensor, TensorType, UnaryOp, Value};

/// Operands are odd multiples of twice this, so no step crosses a kink or a tie, and `f16` holds them all.
const STEP: f32 = 1.0 / 512.0;
/// Operands up to this size are moved value by value, and larger ones along random directions.
const FEW: usize = 200;

type Build<'a> = &'a dyn for<'g> Fn(&[Value<'g>]) -> Result<Value<'g>>;

/// The reference comes first.
fn devices() -> Vec<Device> {
    let mut registry = Registry::built_in();
    registry.register(tensorite_reference::ReferenceBackend::new());
    let mut devices = registry.devices().to_vec();
    devices.sort_by_key(|device| device.name() != "reference");
    devices
}

/// A compiled graph whose `f32` inputs are named by their numbers. An input `frozen` gets random weights.
struct Runner(Session, Executable);

impl Runner {
    fn new(device: &Device, graph: &Graph) -> Result<Self> {
        let mut session = Session::new(device)?;
        let mut executable = session.compile(graph)?;
        let frozen = executable.ports().find(|port| port.name == "frozen").map(|port| port.ty);
        if let Some(ty) = frozen {
            let (mut rng, mut bytes) = (Rng::with_seed(1), vec![0; ty.bytes()?]);
            let values: Vec<_> = (0..ty.shape.elements()).map(|_| (rng.f32() - 0.5) / 4.0).collect();
            tensorite_quant::quantize(ty.dtype, &values, &mut bytes)?;
            executable.bind("frozen", &Tensor::weight(device, ty, &&bytes[..])?)?;
        }
        Ok(Self(session, executable))
    }

    fn run(&mut self, operands: &[Vec<f32>]) -> Result<Vec<Vec<f32>>> {
        let Self(session, executable) = self;
        let ports: Vec<_> = executable.ports().cloned().collect();
        for port in &ports {
            if let Ok(index) = port.name.parse::<usize>() {
                executable
                    .bind(&port.name, &Tensor::from_slice(session.device(), &port.ty.shape, &operands[index])?)?;
            }
        }
        session.run(executable)?;
        let outputs = ports.iter().filter(|port| port.role == tensorite::Role::Output);
        outputs.map(|port| session.read(executable.output(&port.name)?)).collect()
    }
}

fn on_every_device(graph: &Graph, operands: &[Vec<f32>]) -> Result<Vec<Vec<Vec<f32>>>> {
    devices().iter().map(|device| Runner::new(device, graph)?.run(operands)).collect()
}

fn output_all(graph: &Graph, gradients: Vec<Option<Value>>, of: &[Value]) -> Result<()> {
    gradients.into_iter().zip(of).enumerate().try_for_each(|(index, (gradient, of))| {
        let gradient = gradient.map_or_else(|| graph.full(&of.shape(), 0.0), Ok)?;
        assert_eq!(gradient.ty(), TensorType::new(F32, &of.shape())?);
        graph.output(&format!("gradient {index}"), gradient)
    })
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

fn largest(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |most, value| most.max(value.abs()))
}

fn operands(shapes: &[Vec<usize>], rng: &mut Rng) -> Vec<Vec<f32>> {
    let mut pool: Vec<_> = (-256..256).map(|index| (2 * index + 1) as f32 * 2.0 * STEP).collect();
    let mut next = |at: usize| {
        if at.is_multiple_of(pool.len()) {
            rng.shuffle(&mut pool);
        }
        pool[at % pool.len()]
    };
    let mut places = 0..;
    shapes.iter().map(|shape| places.by_ref().take(shape.iter().product()).map(&mut next).collect()).collect()
}

/// `rounding` is the share of the largest gradient by which devices may differ.
fn check_with(name: &str, shapes: &[Vec<usize>], rounding: f32, build: Build) -> Result<()> {
    let (forward, backward, rng) = (Graph::new(), Graph::new(), &mut Rng::with_seed(3));
    forward.output("y", build(&built::declare(&forward, shapes)?)?.cast(F32)?)?;
    let inputs = built::declare(&backward, shapes)?;
    let y = build(&inputs)?;
    let seed: Vec<_> = (0..y.shape().elements()).map(|_| 2.0 * rng.f32() - 1.0).collect();
    output_all(&backward, y.gradients_from(backward.constant(&y.shape(), &seed)?, &inputs)?, &inputs)?;

    let operands = operands(shapes, rng);
    let (results, mut forward) = (on_every_device(&backward, &operands)?, Runner::new(&devices()[0], &forward)?);
    let scale = results[0].iter().map(|gradient| largest(gradient)).fold(1e-3, f32::max);
    for (index, gradient) in results[0].iter().enumerate() {
        let len = gradient.len();
        for round in 0..if len <= FEW { len } else { 2 } {
            let along = |at| if len <= FEW { f32::from(at == round) } else { [-1.0, 1.0][rng.usize(..2)] };
            let direction: Vec<_> = (0..len).map(along).collect();
            let mut slope = |step: f32| -> Result<f64> {
                let mut at = |step: f32| {
                    let mut moved = operands.clone();
                    moved[index].iter_mut().zip(&direction).for_each(|(value, along)| *value += step * along);
                    forward.run(&moved).map(|y| dot(&y[0], &seed))
                };
                Ok((at(step)? - at(-step)?) / f64::from(2.0 * step))
            };
            // Richardson's extrapolation cancels the error that goes with the step's square.
            let (wanted, found) = ((4.0 * slope(STEP / 2.0)? - slope(STEP)?) / 3.0, dot(gradient, &direction));
            let bound = 2e-3 * f64::from(scale) * dot(&direction, &direction).sqrt();
            assert!((found - wanted).abs() <= bound, "{name}: operand {index}, round {round}: {found}, not {wanted}");
        }
        for other in &results[1..] {
            let wrong =
                other[index].iter().zip(gradient).find(|&(a, b)| a.is_nan() || (a - b).abs() > rounding * scale);
            assert_eq!(wrong, None, "{name}: a device differs from the reference on operand {index}");
        }
    }
    Ok(())
}

fn check(name: &str, shapes: &[&[usize]], build: Build) -> Result<()> {
    check_with(name, &shapes.iter().map(|shape| shape.to_vec()).collect::<Vec<_>>(), 2e-5, build)
}

#[test]
fn built_ops() -> Result<()> {
    built::cases().try_for_each(|case| check_with(&case.name, &case.inputs, 2e-5, &|x| built::build(&case.name, x)))
}

#[test]
fn functions_of_values_and_pairs() -> Result<()> {
    macro_rules! each {
        ($shapes:expr, |$x:ident| $($body:expr),+) => { $(check(stringify!($body), $shapes, &|$x| $body)?;)+ };
    }
    for &op in UnaryOp::ALL {
        // Those that are not defined below zero get only positive values.
        let (scale, bias) = if op.exact(-6.0).is_nan() { (1.0, 2.5) } else { (3.0, 0.0) };
        let scale = if matches!(op, UnaryOp::Clamp { .. } | UnaryOp::Floor) { 1.0 } else { scale };
        check(op.name(), &[&[40]], &|x| x[0].affine(scale, bias)?.unary(op))?;
    }
    each!(&[&[40]], |x| x[0].sqr(), x[0].cast(F16), x[0].floor()? * x[0]);
    for shapes in [[&[3, 4][..], &[3, 4]], [&[2, 1, 4], &[3, 1]], [&[], &[5]], [&[0, 3], &[3]]] {
        each!(&shapes, |x| x[0] + x[1], x[0] - x[1], x[0] * x[1], x[0] / (x[1] + 2.5), x[0].maximum(x[1]));
        each!(&shapes, |x| x[0].minimum(x[1]), x[0].keep(x[1].relu()?), (x[0] * x[1])? + x[0].sin()? * x[0]);
    }
    for shape in [&[2, 3, 5][..], &[1, 4, 1], &[2, 0, 3]] {
        each!(&[shape], |x| x[0].sum(1), x[0].max(0), x[0].max(2), x[0].softmax(), x[0].rms_norm(0.1));
        each!(&[shape], |x| x[0].permute(&[2, 0, 1])?.rms_norm(1e-2), x[0].transpose(0, 2)?.softmax());
    }
    each!(
        &[&[4, 9]],
        |x| x[0].windows(1, 3, 2, 2),
        x[0].overlap_add(0, 20, 3, 1),
        x[0].transpose(0, 1)?.reshape(&[36])
    );
    each!(&[&[4, 9]], |x| x[0].slice(1, ..6)? * x[0].slice(1, 3..), x[0].at(0, 2)? * x[0]);
    each!(&[&[4, 9]], |x| x[0].cast(F16)?.roll(1, 2)?.transpose(0, 1), x[0].slice(0, 4..));
    Ok(())
}

#[test]
fn products() -> Result<()> {
    for [x, w] in [[&[3, 5][..], &[7, 5]], [&[3, 7], &[2, 7]], [&[4, 6, 2, 3], &[2, 2, 4, 3]], [&[3, 0], &[2, 0]]] {
        check("linear", &[x, w], &|x| x[0].linear(x[1]))?;
    }
    check("f16 weights", &[&[3, 5], &[7, 5]], &|x| x[0].linear(x[1].cast(F16)?))?;
    check("a square", &[&[4, 4]], &|x| x[0].linear(x[0]))?;
    check("experts", &[&[3, 2, 5], &[4, 3, 5]], &|x| {
        x[0].expert_matmul(x[1], x[0].graph().indices(&[3, 2], &[3, 0, -1, 3, 1, 3])?)
    })
}

#[test]
fn frozen_weights_in_every_format() -> Result<()> {
    for &dtype in DType::ALL.iter().filter(|dtype| !dtype.is_integer()) {
        check(&dtype.to_string(), &[&[2, 256]], &|x| x[0].linear(x[0].graph().input("frozen", dtype, &[40, 256])?))?;
    }
    check("several slabs", &[&[1, 4096]], &|x| x[0].linear(x[0].graph().input("frozen", Q8_0, &[1040, 4096])?))?;
    check("batches", &[&[4, 2, 32]], &|x| x[0].linear(x[0].graph().input("frozen", Q4_0, &[2, 16, 32])?))?;
    check("experts", &[&[2, 2, 32]], &|x| {
        let graph = x[0].graph();
        x[0].expert_matmul(graph.input("frozen", Q4_0, &[3, 16, 32])?, graph.indices(&[2, 2], &[2, 0, -1, 2])?)
    })
}

#[test]
fn precise_products_keep_15_bits_of_their_input_and_the_same_gradient() -> Result<()> {
    let (shapes, mut rng) = ([vec![20, 1, 512]], Rng::with_seed(5));
    // A few large values, as in a model's activations, and a row of zeros.
    let size = |at: usize| {
        if at < 512 {
            0.0
        } else if at.is_multiple_of(37) {
            50.0
        } else {
            1.0
        }
    };
    let operands = [Vec::from_iter((0..20 * 512).map(|at| (rng.f32() - 0.5) * size(at)))];
    for (dtype, has_experts) in [(Q8_0, false), (Q4_0, true), (Q4_K, false), (Q2_0, false)] {
        let [plain, precise] = [false, true].map(|is_precise| {
            let graph = Graph::new();
            let x = built::declare(&graph, &shapes)?;
            let product = || match has_experts {
                true => {
                    x[0].expert_matmul(graph.input("frozen", dtype, &[2, 32, 512])?, graph.indices(&[20, 1], &[1; 20])?)
                }
                false => x[0].linear(graph.input("frozen", dtype, &[32, 512])?),
            };
            let y = if is_precise { graph.precisely(product) } else { product() }?;
            graph.output("y", y)?;
            output_all(&graph, y.gradients_from(graph.full(&y.shape(), 1.0)?, &x)?, &x)?;
            on_every_device(&graph, &operands)
        });
        let (plain, precise) = (plain?, precise?);
        // The reference rounds no input.
        let (exact, bound) = (&plain[0][0], largest(&plain[0][0]) / 4096.0);
        for (plain, precise) in plain.iter().zip(&precise) {
            assert!(precise[0].iter().zip(exact).all(|(a, b)| (a - b).abs() <= bound), "{dtype}");
            assert!(precise[1] == plain[1], "{dtype}");
        }
    }
    Ok(())
}

#[test]
fn precision_costs_nothing_for_weights_without_blocks() -> Result<()> {
    for dtype in [DType::F32, DType::F16, DType::F8_E4M3] {
        let graph = Graph::new();
        // This depth has no runs to split the input into.
        let (x, w) = (graph.input("x", DType::F32, &[3, 20])?, graph.input("w", dtype, &[4, 20])?);
        assert_eq!(graph.precisely(|| x.linear(w))?.shape()[..], [3, 4]);
    }
    Ok(())
}

#[test]
fn gathers() -> Result<()> {
    let cases: [(&[usize], &[usize], &[i32]); 5] = [
        (&[5, 3], &[11], &[4, 0, 4, 4, 2, 4, 0, 4, 4, 4, 4]),
        (&[5, 2, 2], &[1], &[3]),
        (&[2, 4, 3], &[2, 3], &[1, 1, 3, 0, 2, 0]),
        (&[3, 4, 1], &[3, 1], &[3, 0, 3]),
        (&[5, 3], &[0], &[]),
    ];
    for (table, shape, ids) in cases {
        check("get_rows", &[table], &|x| x[0].get_rows(x[0].graph().indices(shape, ids)?))?;
    }
    Ok(())
}

#[test]
fn a_gather_from_70000_rows() -> Result<()> {
    let (graph, ids) = (Graph::new(), Vec::from_iter((0..300).map(|at| 69_999 - at * at % 41 * 1700)));
    let [table, seed] = built::declare(&graph, &[vec![70_000, 2], vec![300, 2]])?[..] else { unreachable!() };
    output_all(&graph, table.get_rows(graph.indices(&[300], &ids)?)?.gradients_from(seed, &[table])?, &[table])?;
    let (seed, mut wanted) = (Vec::from_iter((0..600).map(|at| at as f32)), vec![0.0; 140_000]);
    seed.iter().enumerate().for_each(|(at, value)| wanted[2 * ids[at / 2] as usize + at % 2] += value);
    assert!(on_every_device(&graph, &[vec![0.0; 140_000], seed])?.iter().all(|found| found[0] == wanted));
    Ok(())
}

#[test]
fn rope() -> Result<()> {
    for layout in [RopeLayout::Halves, RopeLayout::Interleaved, RopeLayout::Sectioned] {
        let mut rope = Rope::new(layout, 6, 100.0);
        (rope.scale, rope.magnitude) = (0.5, 1.25);
        let shape = &[3, 3][..if layout == RopeLayout::Sectioned { 2 } else { 1 }];
        check("rope", &[&[2, 3, 2, 8], &[3]], &|x| {
            let positions = x[0].graph().indices(shape, &[0, 7, 2, 5, 5, 1, 9, 3, 4][..shape.iter().product()])?;
            x[0].rope(rope, positions, Some((x[1] + 3.0)?))
        })?;
    }
    Ok(())
}

#[test]
fn attention_with_sinks_a_cap_ranges_and_pages() -> Result<()> {
    let shapes: [&[usize]; 5] = [&[2, 3, 4, 3], &[2, 6, 2, 3], &[2, 6, 2, 2], &[4], &[3, 1, 6]];
    for (mask, soft_cap, has_sinks, page_len) in [
        (Mask::Ranges, 0.0, false, 0),
        (Mask::None, 0.0, true, 0),
        (Mask::Additive, 1.5, true, 0),
        (Mask::Causal, 0.0, false, 2),
        (Mask::Ranges, 1.5, true, 2),
    ] {
        let mut attention = Attention::new(0.4, mask);
        (attention.soft_cap, attention.page_len) = (soft_cap, page_len);
        check(&format!("{attention:?}, sinks: {has_sinks}"), &shapes, &|x| {
            let graph = x[0].graph();
            let operand = match mask {
                Mask::Ranges => Some(graph.indices(&[2, 3, 2], &[1, 3, 2, 2, 4, 3, -5, 1, 0, 9, 3, 5])?),
                Mask::Causal => Some(graph.indices(&[2, 3], &[-1, 1, 5, 2, 0, 9])?),
                Mask::Additive => Some(x[4].broadcast(&[2, 3, 4, 6])?),
                _ => None,
            };
            // One page is listed twice, and one never.
            let pages = (page_len > 0).then(|| graph.indices(&[2, 3], &[2, 0, 2, 1, 2, 0])).transpose()?;
            x[0].attention_with(attention, x[1], x[2], operand, has_sinks.then_some(x[3]), pages)
        })?;
    }
    // Two chunks of queries, of which the first skips keys.
    let ranges = Vec::from_iter((0..70).flat_map(|query| [7 * query - 20, 7 * query + 1]));
    check("chunks of windows", &[&[70, 8, 2], &[520, 2, 2], &[8]], &|x| {
        let mut attention = Attention::new(0.4, Mask::Ranges);
        attention.soft_cap = 2.0;
        x[0].attention_with(attention, x[1], x[1], Some(x[0].graph().indices(&[70, 2], &ranges)?), Some(x[2]), None)
    })
}

#[test]
fn recurrences_with_their_results_and_states() -> Result<()> {
    /// A sequence's start, and its two slots.
    type Sequence = [i32; 3];
    fn both<'g>(op: Recurrence, states: Value<'g>, inputs: &[Value<'g>], all: &[Sequence]) -> Result<Value<'g>> {
        let field = |at: usize| states.graph().indices(&[all.len()], &Vec::from_iter(all.iter().map(|own| own[at])));
        let (results, states) = states.recurrence(op, inputs, Sequences::new(field(0)?, field(1)?, field(2)?))?;
        let flat = |x: Value<'g>| x.reshape(&[x.shape().elements()]);
        flat(results)?.concat(0, &[flat(states)?])
    }
    let several: [(usize, &[Sequence]); 4] = [
        (4, &[[0, 1, 1]]),
        (0, &[[0, 1, 2]]),
        (5, &[[0, 0, 0], [1, 1, 2], [1, -1, 3], [4, 1, -1]]),
        (19, &[[0, 3, 3], [17, -1, 0]]),
    ];
    for (t, sequences) in several {
        for width in [1, 3] {
            check("convolution", &[&[4, 3, width - 1], &[t, 3], &[3, width]], &|x| {
                both(Recurrence::Convolution, x[0], &x[1..], sequences)
            })?;
        }
        for (op, decays) in [(Recurrence::Linear { scale: 0.7 }, 3), (Recurrence::Delta { scale: 0.7 }, 1)] {
            // The heads share their keys, which are the queries too.
            check(&format!("{op:?}"), &[&[4, 2, 2, 3], &[t, 1, 3], &[t, 2, decays], &[t, 2, 2], &[t, 2]], &|x| {
                let keys = (x[1] * 0.3)?;
                both(op, x[0], &[keys, keys, x[2].softplus()?.neg()?, x[3], x[4].sigmoid()?], sequences)
            })?;
        }
    }
    Ok(())
}

#[test]
fn attention_with_grouped_heads_and_every_mask() -> Result<()> {
    fn attend<'g>(mask: Mask, x: &[Value<'g>], operand: Option<Value<'g>>) -> Result<Value<'g>> {
        x[0].attention(Attention::new(0.4, mask), x[1], x[2], operand)
    }
    let shapes: [&[usize]; 4] = [&[2, 3, 4, 3], &[2, 5, 2, 3], &[2, 5, 2, 2], &[3, 1, 5]];
    check("no mask", &shapes[..3], &|x| attend(Mask::None, x, None))?;
    check("causal", &shapes[..3], &|x| {
        attend(Mask::Causal, x, Some(x[0].graph().indices(&[2, 3], &[-1, 1, 3, 2, 0, 9])?))
    })?;
    check("additive", &shapes, &|x| {
        let hidden = x[0].graph().full(&[3, 5], f32::NEG_INFINITY)?.triu(0)?.unsqueeze(1)?;
        attend(Mask::Additive, x, Some((x[3] + hidden)?.broadcast(&[2, 3, 4, 5])?))
    })?;
    // Two chunks of queries, the last one short.
    let shapes = [vec![70, 8, 2], vec![520, 2, 2], vec![520, 2, 2]];
    let last = Vec::from_iter((0..70).map(|query| 7 * query + 1));
    for (dtype, rounding) in [(F32, 2e-5), (F16, 1e-3)] {
        check_with("chunks", &shapes, rounding, &|x| {
            let operands = [x[0], x[1].cast(dtype)?, x[2].cast(dtype)?];
            attend(Mask::Causal, &operands, Some(x[0].graph().indices(&[70], &last)?))
        })?;
    }
    Ok(())
}

#[test]
fn known_positions_skip_the_keys_that_are_masked_and_change_no_gradient() -> Result<()> {
    let shapes = [vec![2, 250, 8, 4], vec![2, 330, 2, 4], vec![2, 330, 2, 4]];
    let mut operands = operands(&shapes, &mut Rng::with_seed(5));
    // Positions as two rows of one constant, and as its columns. They need not rise, nor name a key.
    let rising = Vec::from_iter((0..500).map(|at| (at % 250 + at / 250 * 3) as f32));
    let jumping = Vec::from_iter((0..500).map(|at| [-1.0, 70.0, 5.0, 999.0][at / 2 / 64] * (at % 2) as f32 - 1.0));
    for (dtype, positions, is_transposed) in [(F32, &rising, false), (F16, &rising, false), (F32, &jumping, true)] {
        let shape = if is_transposed { [250, 2] } else { [2, 250] };
        operands.truncate(3);
        operands.push(positions.clone());
        let [known, data] = [true, false].map(|is_known| -> Result<_> {
            let graph = Graph::new();
            let x = built::declare(&graph, &shapes)?;
            let last = if is_known { graph.constant(&shape, positions) } else { graph.input("3", F32, &shape) }?;
            let last = last.cast(I32)?.transpose(0, is_transposed.into())?;
            let attention = Attention::new(0.4, Mask::Causal);
            let y = x[0].attention(attention, x[1].cast(dtype)?, x[2].cast(dtype)?, Some(last))?;
            output_all(&graph, y.gradients_from(y, &x)?, &x)?;
            let program = graph.lower()?.program;
            let softmaxes = program.instructions().iter().filter(|own| own.op == tensorite::Op::Softmax);
            Ok((on_every_device(&graph, &operands)?, softmaxes.map(|own| own.output.shape.elements()).sum::<usize>()))
        });
        let ((known, fewer), (data, all)) = (known?, data?);
        assert!(all == 2 * 250 * 8 * 330 && 3 * fewer < 2 * all, "{fewer} of {all} scores");
        for (known, data) in known.iter().flatten().zip(data.iter().flatten()) {
            let bound = 2e-5 * largest(data);
            assert!(bound > 0.0 && known.iter().zip(data).all(|(a, b)| (a - b).abs() <= bound));
        }
    }
    Ok(())
}

#[test]
fn keys_that_no_query_sees_may_hold_nan() -> Result<()> {
    for mask in [Mask::Causal, Mask::Additive] {
        let (graph, shapes) = (Graph::new(), [vec![2, 2, 4], vec![3, 1, 4], vec![3, 1, 4]]);
        let x = built::declare(&graph, &shapes)?;
        let operand = match mask {
            Mask::Causal => graph.indices(&[2], &[1, 1])?,
            _ => graph.constant(&[3], &[0.0, 0.0, f32::NEG_INFINITY])?.broadcast(&[2, 2, 3])?,
        };
        let y = x[0].attention(Attention::new(0.5, mask), x[1], x[2], Some(operand))?;
        output_all(&graph, y.gradients_from(y, &x)?, &x)?;
        let mut operands = operands(&shapes, &mut Rng::with_seed(5));
        let clean = on_every_device(&graph, &operands)?;
        operands[1..].iter_mut().for_each(|rows| rows[8..].fill(f32::NAN));
        assert_eq!(on_every_device(&graph, &operands)?, clean);
    }
    Ok(())
}

#[test]
fn cross_entropy_in_chunks_is_the_plain_one() -> Result<()> {
    check("plain", &[&[3, 5]], &|x| x[0].cross_entropy(x[0].graph().indices(&[3], &[4, 0, 4])?))?;
    let (graph, shapes) = (Graph::new(), [vec![520, 2], vec![1100, 2]]);
    let x = built::declare(&graph, &shapes)?;
    let targets = graph.indices(&[520], &Vec::from_iter((0..520).map(|row| (511 + row * 64 % 601) % 1100)))?;
    let plain = (x[0].linear(x[1])? * 20.0)?.cross_entropy(targets)?;
    for (name, losses) in [("plain", plain), ("chunks", x[0].linear_cross_entropy_with(x[1], targets, |x| x * 20.0)?)] {
        let all = [vec![Some(losses)], losses.mean(0)?.gradients(&x)?].concat();
        (0..3).try_for_each(|index| graph.output(&format!("{name} {index}"), all[index].unwrap()))?;
    }
    for results in on_every_device(&graph, &operands(&shapes, &mut Rng::with_seed(5)))? {
        for (plain, chunked) in results[..3].iter().zip(&results[3..]) {
            let bound = 2e-5 * largest(plain);
            assert!(plain.iter().zip(chunked).all(|(a, b)| (a - b).abs() <= bound));
        }
    }
    for target in [-1, 4] {
        let graph = Graph::new();
        let x = graph.full(&[4, 2], 1.0)?;
        graph.output("loss", x.linear_cross_entropy(x, graph.indices(&[4], &[0, 1, target, 3])?)?)?;
        assert_eq!(on_every_device(&graph, &[]).unwrap_err().kind(), ErrorKind::Invalid);
    }
    Ok(())
}

#[test]
fn gradients_have_gradients() -> Result<()> {
    check("second", &[&[4, 3], &[2, 3]], &|x| {
        let rows = x[0].get_rows(x[0].graph().indices(&[3], &[1, 3, 1])?)?.concat(0, &[x[0].slice(0, 1..)?])?;
        let y = rows.linear(x[1])?.tanh()?.sum(0)?.sum(1)?;
        Ok(y.gradients(&x[..1])?[0].unwrap())
    })
}

#[test]
fn known_values_at_kinks_and_limits() -> Result<()> {
    let expect = |x: &[f32], seed: &[f32], wanted: &[f32], build: Build| {
        let graph = Graph::new();
        let x = [graph.constant(&[x.len()], x)?];
        output_all(&graph, build(&x)?.gradients_from(graph.constant(&[seed.len()], seed)?, &x)?, &x)?;
        for found in on_every_device(&graph, &[])? {
            assert!(found[0].iter().zip(wanted).all(|(a, b)| (a - b).abs() < 3e-7), "{found:?}, not {wanted:?}");
        }
        Ok::<_, tensorite::Error>(())
    };
    let first = [1.0, 0.0, 0.0, 0.0];
    expect(&first, &first, &[0.0007995, 0.0, 0.0, 0.0], &|x| x[0].rms_norm(1e-4))?;
    let smooth: [Build; 4] = [&|x| x[0].gelu(), &|x| x[0].gelu_erf(), &|x| x[0].silu(), &|x| x[0].softplus()];
    smooth.into_iter().try_for_each(|op| expect(&[-1e30, 0.0, 1e30], &[1.0; 3], &[0.0, 0.5, 1.0], op))?;
    // Second derivatives, where the first backward pass has a gradient of zero.
    expect(&[1.0], &[1.0], &[2.0], &|x| Ok(x[0].log()?.sqr()?.gradients(x)?[0].unwrap()))?;
    expect(&[1.0], &[1.0], &[2.0], &|x| Ok(((1.0 / x[0])? - 1.0)?.sqr()?.gradients(x)?[0].unwrap()))?;
    expect(&[0.0], &[1.0], &[0.0], &|x| x[0].relu())?;
    expect(&[0.0], &[1.0], &[1.0], &|x| x[0].elu())?;
    expect(&[2.0, 1.0, 2.0], &[1.0], &[0.5, 0.0, 0.5], &|x| x[0].max(0))?;
    expect(&[0.0, 0.0], &[1.0, 2.0], &[2.0, 4.0], &|x| x[0].l2_norm(0.5))
}

struct Twice;

impl CustomOp for Twice {
    fn name(&self) -> &str {
        "twice"
    }

    fn output(&self, inputs: &[TensorType]) -> Result<TensorType> {
        Ok(inputs[0])
    }

    fn compute(&self, inputs: &[Operand<'_>], output: &mut [f32]) -> Result<()> {
        output.iter_mut().zip(inputs[0].values).for_each(|(y, x)| *y = 2.0 * x);
        Ok(())
    }
}

#[test]
fn what_has_no_gradient_gives_none_or_is_named() -> Result<()> {
    let (graph, other) = (Graph::new(), Graph::new());
    let (x, unused) = (graph.input("x", F32, &[1, 32])?, graph.input("unused", F32, &[1])?);
    let (ids, frozen) = (graph.input("ids", I32, &[1])?, graph.input("w", Q8_0, &[1, 32])?);
    let loss = x.get_rows(ids)?.linear(frozen)?;
    let found = loss.gradients(&[unused, ids, frozen, loss.exp()?, x, loss])?;
    assert_eq!(Vec::from_iter(found.iter().map(Option::is_some)), [false, false, false, false, true, true]);
    let custom = graph.custom(Arc::new(Twice), &[x])?;
    for flat in [x.floor()?, x.detach()?, x.argmax()?.cast(F32)?, unused.keep(x)?, x.less(unused)?, custom.detach()?] {
        assert!(flat.sum(1)?.gradients(&[x])?[0].is_none());
    }
    assert!(custom.sum(1)?.gradients(&[custom])?[0].is_some());

    let cache = graph.state("cache", F32, &[1, 32])?;
    cache.set_rows(x, ids)?;
    let quantized = x.linear(x.cast(Q8_0)?)?;
    for (value, name) in [(custom, "\"twice\""), (quantized, "cast to q8_0"), (cache.read()?, "set_rows to a state")] {
        let error = value.sum(1)?.gradients(&[x]).unwrap_err();
        assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains(name), "{error}");
    }
    assert!(x.gradients(&[x]).unwrap_err().to_string().contains("single number"));
    assert!(x.gradients_from(unused, &[x]).unwrap_err().to_string().contains("f32 [1, 32]"));
    assert!(loss.gradients(&[other.full(&[], 1.0)?]).unwrap_err().to_string().contains("another graph"));
    Ok(())
}

/// Layers with a connection that skips one, and their gradients.
fn deep(graph: &Graph, recomputes: bool) -> Result<()> {
    let x = built::declare(graph, &[vec![64, 8], vec![256, 8]])?;
    let (mut hidden, mut skipped) = (x[0], x[0]);
    for _ in 0..32 {
        let layer = || {
            let widen = || hidden.rms_norm(1e-3)?.linear(x[1])?.tanh();
            let wide = if recomputes { graph.recomputed(widen) } else { widen() }?;
            Ok((((wide.matmul(x[1])? * 0.01)? + skipped)?, hidden.sin()?))
        };
        (hidden, skipped) = if recomputes { graph.recomputed(layer) } else { layer() }?;
    }
    output_all(graph, hidden.gradients_from(hidden, &x)?, &x)
}

#[test]
fn recomputing_gives_the_same_bits_in_less_memory() -> Result<()> {
    let operands = operands(&[vec![64, 8], vec![256, 8]], &mut Rng::with_seed(5));
    for device in devices() {
        let [kept, again] = [false, true].map(|recomputes| {
            let graph = Graph::new();
            deep(&graph, recomputes).unwrap();
            let mut runner = Runner::new(&device, &graph).unwrap();
            (runner.run(&operands).unwrap(), runner.1.info().memory[0].working)
        });
        assert!(kept.0 == again.0 && largest(&kept.0[0]) > 0.0);
        assert!(device.name() == "reference" || 2 * again.1 < kept.1, "{} and {} bytes", again.1, kept.1);
    }
    Ok(())
}

#[test]
fn weights_scores_and_logits_are_never_whole() -> Result<()> {
    let graph = Graph::new();
    let x = graph.input("x", F32, &[2048, 1024])?;
    let heads = x.reshape(&[2048, 16, 64])?;
    let hidden = heads.attention(Attention::new(0.1, Mask::None), heads, heads, None)?.reshape(&x.shape())?;
    let weights = graph.input("w", Q4_K, &[32_768, 1024])?;
    let losses = hidden.linear_cross_entropy(weights, graph.input("targets", I32, &[2048])?)?;
    let loss = (losses.sum(0)? + x.at(0, 0)?.linear(weights)?.sum(0))?;
    output_all(&graph, loss.gradients(&[x])?, &[x])?;
    let program = graph.lower()?.program;
    let temporaries = program.storages().iter().filter(|own| own.kind == tensorite::backend::StorageKind::Temporary);
    assert_eq!(temporaries.map(|storage| storage.bytes).max(), Some(x.ty().bytes()?));
    Ok(())
}

#[test]
fn a_graph_prints_and_draws_with_and_without_gradients() -> Result<()> {
    let graph = Graph::new();
    let x = graph.input("x", F32, &[3])?;
    let loss = x.sin()?.sum(0)?;
    graph.output("loss", loss)?;
    let shown =
        || Session::new(&devices()[0])?.estimate(&graph, |_| None).map(|info| [info.to_string(), info.to_dot()]);
    assert!(shown()?.iter().all(|text| text.contains("sin") && !text.contains("cos")));
    output_all(&graph, loss.gradients(&[x])?, &[x])?;
    assert!(shown()?.iter().all(|text| text.contains("cos") && text.contains("gradient 0")));
    Ok(())
}

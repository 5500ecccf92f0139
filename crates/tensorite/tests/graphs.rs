//! What graphs compute, on every built-in device.

use tensorite::{DType::*, Device, Graph, Registry, Result, Session, Tensor, TensorType, UnaryOp, Value};

fn devices() -> Vec<Device> {
    let mut registry = Registry::built_in();
    registry.register(tensorite_reference::ReferenceBackend::new());
    registry.devices().to_vec()
}

/// 0, 1, 2, ...
fn counting(len: usize) -> Vec<f32> {
    (0..len).map(|value| value as f32).collect()
}

/// Runs a graph with each of these ports counting up from 0, and checks its outputs.
fn expect(graph: &Graph, counted: &[&str], outputs: &[(&str, &[f32])]) -> Result<()> {
    for device in devices() {
        let mut session = Session::new(&device)?;
        let mut executable = session.compile(graph)?;
        for name in counted {
            let shape = executable.ports().find(|port| port.name == *name).unwrap().ty.shape;
            executable.bind(name, &Tensor::from_slice(&device, &shape, &counting(shape.elements()))?)?;
        }
        session.run(&mut executable)?;
        for (name, expected) in outputs {
            let found = session.read::<f32>(executable.output(name)?)?;
            assert_eq!(found, *expected, "{name} on {device:?} of\n{}", graph.lower()?.program);
        }
    }
    Ok(())
}

fn plus(x: Value<'_>, bias: f32) -> Result<Value<'_>> {
    x.unary(UnaryOp::Affine { scale: 1.0, bias })
}

#[test]
fn an_output_that_reshapes_an_intermediate_survives_later_nodes_of_its_size() -> Result<()> {
    let graph = Graph::new();
    let early = plus(graph.input("x", F32, &[2, 2])?, 10.0)?;
    graph.output("early", early.reshape(&[4])?)?;
    graph.output("again", early)?;
    graph.output("transposed", early.permute(&[1, 0])?)?;
    graph.output("late", (0..4).try_fold(early, |x, _| plus(x, 100.0))?)?;
    let early = [10.0, 11.0, 12.0, 13.0];
    let (transposed, late) = ([10.0, 12.0, 11.0, 13.0], early.map(|value| value + 400.0));
    expect(&graph, &["x"], &[("early", &early), ("again", &early), ("transposed", &transposed), ("late", &late)])
}

#[test]
fn both_operands_broadcast() -> Result<()> {
    let graph = Graph::new();
    let (column, row) = (graph.input("column", F32, &[2, 1])?, graph.input("row", F32, &[3])?);
    graph.output("y", column.sub(row)?)?;
    expect(&graph, &["column", "row"], &[("y", &[0.0, -1.0, -2.0, 1.0, 0.0, -1.0])])
}

#[test]
fn a_dimension_of_zero_gives_an_empty_result() -> Result<()> {
    let graph = Graph::new();
    let (x, w) = (graph.input("x", F32, &[0, 4])?, graph.input("w", F32, &[3, 4])?);
    let product = x.rms_norm(1e-5)?.linear(w)?;
    graph.output("empty", product.softmax()?.reshape(&[3, 0])?)?;
    graph.output("sum", product.sum(0)?)?;
    graph.output("past the end", w.slice(0, 3..3)?.slice(1, 4..4)?.silu()?)?;
    expect(&graph, &["x", "w"], &[("empty", &[]), ("sum", &[0.0; 3]), ("past the end", &[])])
}

#[test]
fn graphs_that_differ_only_in_an_inner_length_share_a_session() -> Result<()> {
    for device in devices() {
        let mut session = Session::new(&device)?;
        let mut executables = Vec::new();
        for (inner, sum_of_squares) in [(3, 5.0), (40, 20540.0)] {
            let graph = Graph::new();
            let x = plus(graph.input("x", F32, &[1, inner])?, 0.0)?;
            graph.output("y", x.linear(x)?)?;
            let mut executable = session.compile(&graph)?;
            executable.bind("x", &Tensor::from_slice(&device, &[1, inner], &counting(inner))?)?;
            executables.push((executable, sum_of_squares));
        }
        for index in [0, 1, 0] {
            let (executable, expected) = &mut executables[index];
            session.run(executable)?;
            assert_eq!(session.read::<f32>(executable.output("y")?)?, [*expected]);
        }
    }
    Ok(())
}

#[test]
fn a_value_read_from_a_state_keeps_what_it_saw() -> Result<()> {
    let graph = Graph::new();
    let state = graph.state("state", F32, &[2, 2])?;
    let first = state.read()?;
    state.assign(first.permute(&[1, 0])?)?;
    let second = state.read()?;
    let ids = graph.input("ids", F32, &[1])?.cast(I32)?;
    state.permute(&[1, 0])?.set_rows(plus(first.slice(0, 0..1)?, 7.0)?, ids)?;
    graph.output("first", first)?;
    graph.output("second", plus(second, 0.0)?)?;
    graph.output("third", state.read()?)?;
    let outputs: [(_, &[f32]); 3] =
        [("first", &[0.0, 1.0, 2.0, 3.0]), ("second", &[0.0, 2.0, 1.0, 3.0]), ("third", &[7.0, 2.0, 8.0, 3.0])];
    expect(&graph, &["state", "ids"], &outputs)
}

#[test]
fn rows_can_be_stored_in_pieces() -> Result<()> {
    let graph = Graph::new();
    let (state, ids) = (graph.state("state", F32, &[2, 3])?, graph.indices(&[1], &[1])?);
    let pieces = [graph.constant(&[1, 2], &[7.0, 8.0])?, graph.constant(&[1, 1], &[9.0])?];
    assert!(state.set_joined_rows(&pieces[..1], ids).unwrap_err().to_string().contains("pieces of [2] values"));
    state.set_joined_rows(&pieces, ids)?;
    graph.output("stored", state.read()?)?;
    expect(&graph, &["state"], &[("stored", &[0.0, 1.0, 2.0, 7.0, 8.0, 9.0])])
}

#[test]
fn a_quantized_weight_can_be_sliced() -> Result<()> {
    // Six Q8_0 blocks with a scale of 1, each filled with its own number.
    let bytes: Vec<u8> = (0..6).flat_map(|block| [0x00, 0x3c].into_iter().chain([block; 32])).collect();
    let graph = Graph::new();
    let part = graph.input("w", Q8_0, &[3, 64])?.slice(0, 1..3)?.slice(1, 32..64)?;
    graph.output("y", part.cast(F32)?.sum(1)?)?;
    for device in devices() {
        let mut session = Session::new(&device)?;
        let mut executable = session.compile(&graph)?;
        executable.bind("w", &Tensor::weight(&device, TensorType::new(Q8_0, &[3, 64])?, &&bytes[..])?)?;
        session.run(&mut executable)?;
        assert_eq!(session.read::<f32>(executable.output("y")?)?, [96.0, 160.0]);
    }
    Ok(())
}

/// A row-major array, rearranged by moving its values.
struct Array(Vec<usize>, Vec<f32>);

impl Array {
    fn gather(&self, shape: Vec<usize>, source: impl Fn(Vec<usize>) -> Vec<usize>) -> Self {
        let value = |flat: usize| {
            let index = (0..shape.len()).map(|axis| flat / shape[axis + 1..].iter().product::<usize>() % shape[axis]);
            self.1[source(index.collect()).iter().zip(&self.0).fold(0, |flat, (index, len)| flat * len + index)]
        };
        let values = (0..shape.iter().product()).map(value).collect();
        Self(shape, values)
    }
}

#[test]
fn random_chains_of_layouts_match_moving_the_values() -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..150 {
        let graph = Graph::new();
        let (mut value, mut array) =
            (graph.input("x", F32, &[2, 3, 1, 4, 2])?, Array(vec![2, 3, 1, 4, 2], counting(48)));
        for _ in 0..6 {
            let (mut shape, axis) = (array.0.clone(), rng.usize(..5));
            let with = |mut index: Vec<usize>, entry| {
                index[axis] = entry;
                index
            };
            (value, array) = match rng.u8(..5) {
                0 => {
                    let mut axes: Vec<_> = (0..5).collect();
                    rng.shuffle(&mut axes);
                    let place = |own| axes.iter().position(|&from| from == own).unwrap();
                    let shape = axes.iter().map(|&from| shape[from]).collect();
                    (value.permute(&axes)?, array.gather(shape, |index| (0..5).map(|own| index[place(own)]).collect()))
                }
                1 => {
                    let start = rng.usize(..shape[axis]);
                    let end = rng.usize(start + 1..=shape[axis]);
                    let moved = |index: Vec<usize>| with(index.clone(), index[axis] + start);
                    (value.slice(axis, start..end)?, array.gather(with(shape, end - start), moved))
                }
                2 if shape[axis] == 1 => {
                    shape[axis] = 3;
                    (value.broadcast(&shape)?, array.gather(shape, |index| with(index, 0)))
                }
                3 => (plus(value, 1.0)?, Array(shape, array.1.iter().map(|value| value + 1.0).collect())),
                _ => {
                    let factor = (2..=shape[axis]).find(|&factor| shape[axis].is_multiple_of(factor)).unwrap_or(1);
                    shape[axis] /= factor;
                    shape[rng.usize(..5)] *= factor;
                    (value.reshape(&shape)?, Array(shape, array.1))
                }
            };
        }
        graph.output("y", value)?;
        expect(&graph, &["x"], &[("y", &array.1)])?;
    }
    Ok(())
}

//! What graphs lower to, and what they refuse. The crate `tensorite` tests what they compute.

use tensorite_base::{Attention, DType, DType::*, Mask, Program, Result, StorageKind};
use tensorite_graph::{Graph, Value};

fn ops(program: &Program) -> Vec<&'static str> {
    program.instructions().iter().map(|instruction| instruction.op.name()).collect()
}

fn lowered_ops(graph: &Graph) -> Result<Vec<&'static str>> {
    Ok(ops(&graph.lower()?.program))
}

#[test]
fn layouts_are_operands_and_results_go_straight_to_outputs() -> Result<()> {
    let graph = Graph::new();
    let x = graph.input("x", F32, &[4, 6])?;
    let bias = graph.input("bias", F32, &[2])?;
    let y = x.slice(0, 1..3)?.reshape(&[2, 2, 3])?.permute(&[2, 0, 1])?.add(bias)?;
    graph.output("y", y.reshape(&[12])?)?;

    let program = graph.lower()?.program;
    let [add] = program.instructions() else { panic!("{program}") };
    assert_eq!((add.inputs[0].offset, &add.inputs[0].strides[..]), (24, &[4, 24, 12][..]));
    assert_eq!(add.inputs[1].strides[..], [0, 0, 4]);
    assert!(program.storages().iter().all(|storage| storage.kind == StorageKind::External));
    Ok(())
}

#[test]
fn a_reshape_copies_only_when_strides_cannot_express_it() -> Result<()> {
    for (shape, expected) in [(&[2, 3, 4][..], &["softmax"][..]), (&[24], &["copy", "softmax"])] {
        let graph = Graph::new();
        let transposed = graph.input("x", F32, &[4, 6])?.permute(&[1, 0])?;
        graph.output("y", transposed.reshape(shape)?.softmax()?)?;
        assert_eq!(lowered_ops(&graph)?, expected);
    }
    let graph = Graph::new();
    graph.output("y", graph.input("x", F32, &[4, 6])?.permute(&[1, 0])?.reshape(&[24])?)?;
    assert_eq!(lowered_ops(&graph)?, ["copy"], "the copy into the output serves the reshape too");
    Ok(())
}

#[test]
fn dead_work_and_unused_inputs_are_dropped() -> Result<()> {
    let graph = Graph::new();
    let unused = graph.input("unused", F32, &[3])?;
    let x = graph.input("x", F32, &[3])?;
    x.mul(unused)?.softmax()?;
    graph.state("state", F32, &[3])?.assign(x.silu()?)?;

    let lowered = graph.lower()?;
    assert_eq!(ops(&lowered.program), ["silu", "copy"]);
    assert_eq!(lowered.externals.iter().map(|&port| &*lowered.ports[port].name).collect::<Vec<_>>(), ["x", "state"]);
    Ok(())
}

#[test]
fn a_state_is_copied_only_if_a_read_outlives_a_write() -> Result<()> {
    for (read_first, expected) in [(false, &["set_rows", "softmax"][..]), (true, &["copy", "set_rows", "softmax"])] {
        let graph = Graph::new();
        let cache = graph.state("cache", F16, &[2, 5, 4])?.permute(&[1, 0, 2])?;
        let before = cache.read()?.slice(0, 0..2)?;
        cache.set_rows(graph.input("rows", F32, &[1, 2, 4])?, graph.input("ids", I32, &[1])?)?;
        graph.output("y", if read_first { before } else { cache.read()? }.softmax()?)?;
        assert_eq!(lowered_ops(&graph)?, expected);
    }
    Ok(())
}

#[test]
fn depth_costs_no_stack() -> Result<()> {
    const DEPTH: usize = 30_000;
    let graph = Graph::new();
    let mut x = graph.input("x", F32, &[2, 3])?;
    for _ in 0..DEPTH {
        x = x.permute(&[1, 0])?.silu()?;
    }
    graph.output("y", x)?;
    let small_stack = std::thread::Builder::new().stack_size(128 << 10);
    let lowered = small_stack.spawn(move || graph.lower())?.join().unwrap()?;
    assert_eq!(lowered.program.instructions().len(), DEPTH);
    Ok(())
}

#[test]
fn mistakes_are_named_as_they_are_made() {
    let (graph, other) = (Graph::new(), Graph::new());
    let input = |name, dtype: DType, shape: &[usize]| graph.input(name, dtype, shape).unwrap();
    let (x, w, q) = (input("x", F32, &[8, 64]), input("w", F32, &[32, 16]), input("q", Q8_0, &[2, 64]));
    let (ids, state) = (input("ids", I32, &[3]), graph.state("state", F16, &[5, 64]).unwrap());
    let heads = input("heads", F32, &[4, 2, 8]);
    let foreign = other.input("x", F32, &[8, 64]).unwrap();
    let message = |result: Result<Value<'_>>| result.unwrap_err().to_string();

    for (found, expected) in [
        (message(x.matmul(w)), "matmul: inner sizes differ: [8, 64] x [32, 16]"),
        (message(x.linear(w)), "linear: an input [8, 64] needs weights [outputs, 64], and they are [32, 16] (called"),
        (message(x.linear(input("wt", F32, &[64, 9]))), "they are [64, 9]: transpose them, or use matmul"),
        (
            message(heads.attention(Attention::new(1.0, Mask::Causal), heads, heads, None)),
            "attention: Mask::Causal needs each query's position as its operand",
        ),
        (message(x.add(w)), "add: shapes [8, 64] and [32, 16] do not broadcast"),
        (message(x.reshape(&[3, 64])), "[8, 64] and [3, 64] hold different numbers"),
        (message(x.reshape(&[usize::MAX, 2])), "larger than memory"),
        (message(x.broadcast(&[4, 64])), "cannot broadcast f32 [8, 64] to [4, 64]"),
        (message(x.permute(&[0, 0])), "[0, 0] does not name each axis of [8, 64]"),
        (message(x.slice(0, 4..9)), "4..9 is not within axis 0 of f32 [8, 64]"),
        (message(x.slice(2, 0..1)), "has no axis 2"),
        (message(q.permute(&[1, 0])), "would split the blocks"),
        (message(q.slice(1, 16..48)), "would split the blocks"),
        (message(q.silu()), "needs f32, f16 or bf16, and got q8_0 [2, 64]"),
        (message(q.cast(I32)), "cannot convert q8_0 [2, 64] to i32"),
        (message(w.cast(Q4_0)), "not a whole number of q4_0 blocks"),
        (message(x.add(foreign)), "belongs to another graph"),
        (message(graph.input("x", F32, &[1])), "already has a tensor named \"x\""),
        (message(graph.input("deep", F32, &[1; 9])), "the limit is 8"),
        (graph.output("y", foreign).unwrap_err().to_string(), "belongs to another graph"),
        (state.set_rows(x, ids).unwrap_err().to_string(), "the values are [8, 64], and the ids select [3, 64]"),
        (state.assign(x).unwrap_err().to_string(), "the state is [5, 64], and the value [8, 64]"),
    ] {
        assert!(found.contains(expected), "{found:?} does not say {expected:?}");
    }
    graph.output("y", x.silu().unwrap()).unwrap();
    assert_eq!(lowered_ops(&graph).unwrap(), ["silu"], "a refused op leaves the graph usable");
}

//! A device that declines an op runs it from simpler ones. The conformance suite's tests check each expansion's values.

#[allow(dead_code, reason = "it serves several tests")]
mod rig;

use tensorite_base::{Attention, BinaryOp, DType::*, Instruction, Mask, Op, Recurrence, ReduceOp, Result};
use tensorite_base::{Rope, RopeLayout, StreamOptions, UnaryOp};
use tensorite_graph::{Graph, Sequences, has_expansion};

/// One of each op that has an expansion. The states and the cache lie on the device that `place` names.
fn layer(graph: &Graph, place: &str) -> Result<()> {
    let x = graph.input("x", F32, &[5, 16])?;
    let ids = |ids: &[i32]| graph.indices(&[ids.len()], ids);
    let sequences = Sequences::new(ids(&[0, 3])?, ids(&[2, -1])?, ids(&[2, 0])?);
    let tails = graph.state(&format!("tails@{place}"), F32, &[64, 16, 3])?;
    let x = tails.recurrence(Recurrence::Convolution, &[x, graph.input("taps", F32, &[16, 4])?], sequences)?;
    let (x, states) = (x.reshape(&[5, 2, 8])?, graph.state(&format!("states@{place}"), F32, &[64, 2, 8, 8])?);
    let inputs = [x, x.l2_norm(1e-6)?, x.softplus()?.neg()?, x.sin()?, graph.full(&[], 0.5)?];
    let x = states.recurrence(Recurrence::Delta { scale: 0.5 }, &inputs, sequences)?;
    let x = x.rope(
        Rope::new(RopeLayout::Sectioned, 4, 100.0),
        graph.indices(&[5, 2], &[3, 1, 4, 1, 5, 9, 2, 6, 5, 3])?,
        None,
    )?;
    let cache = graph.state(&format!("cache@{place}"), F32, &[256, 1, 8])?.read()?;
    let mut attention = Attention::new(1.0, Mask::Ranges);
    (attention.soft_cap, attention.page_len) = (2.0, 4);
    let (ranges, sinks) = (graph.indices(&[5, 2], &[0, 3, 1, 4, 2, 5, 6, 6, 6, 7])?, graph.input("sinks", F32, &[2])?);
    graph.output("y", x.attention_with(attention, cache, cache, Some(ranges), Some(sinks), Some(ids(&[9, 2])?))?)
}

/// The results of two runs, and the ops that fell back, if the device that holds the states refuses some.
fn outcome(place: &str, refuses: fn(&Instruction) -> bool) -> Result<(Vec<f32>, Vec<Op>)> {
    let ((mut session, faulty), graph) = (rig::session(&StreamOptions::default())?, Graph::new());
    faulty[usize::from(place == "b")].refuse(refuses);
    layer(&graph, place)?;
    let mut executable = rig::bound(&mut session, &graph, |name, index| ((name.len() + index * index) as f32).sin())?;
    let mut results = Vec::new();
    for _ in 0..2 {
        session.run(&mut executable)?;
        results.extend(session.read::<f32>(executable.output("y")?)?);
    }
    Ok((results, executable.info().fallbacks.iter().map(|fallback| fallback.op).collect()))
}

fn assert_close(found: &[f32], wanted: &[f32]) {
    assert!(wanted.iter().any(|value| value.abs() > 0.1), "{wanted:?}");
    assert!(found.iter().zip(wanted).all(|(a, b)| (a - b).abs() < 1e-5), "{found:?}, not {wanted:?}");
}

#[test]
fn nothing_leaves_a_device_that_has_the_simpler_ops() -> Result<()> {
    for place in ["a", "b"] {
        let (found, fallbacks) = outcome(place, |own| has_expansion(own.op))?;
        assert_eq!(fallbacks, []);
        assert_close(&found, &outcome(place, |_| false)?.0);
    }
    Ok(())
}

#[test]
fn only_ids_leave_a_device_with_the_gaps_of_ggml() -> Result<()> {
    let (found, fallbacks) = outcome("b", |own| {
        use BinaryOp::*;
        let is_lacking = matches!(
            own.op,
            Op::Binary(Maximum | Minimum | Less | Equal | Keep)
                | Op::Unary(UnaryOp::Log1p | UnaryOp::Expm1)
                | Op::Reduce { op: ReduceOp::Max, .. }
        );
        is_lacking || has_expansion(own.op) || own.output.dtype == I32
    })?;
    assert!(!fallbacks.is_empty() && fallbacks.iter().all(|&op| op == Op::Copy), "{fallbacks:?}");
    assert_close(&found, &outcome("b", |_| false)?.0);
    Ok(())
}

#[test]
fn an_op_falls_back_whole_if_its_pieces_would_move_more() -> Result<()> {
    let (found, fallbacks) = outcome("b", |own| matches!(own.op, Op::Recurrence(..) | Op::GetRows))?;
    let whole = fallbacks.iter().filter(|op| matches!(op, Op::Recurrence(_, tensorite_base::Gives::States)));
    assert_eq!(whole.count(), 2, "{fallbacks:?}");
    assert_close(&found, &outcome("b", |_| false)?.0);
    Ok(())
}

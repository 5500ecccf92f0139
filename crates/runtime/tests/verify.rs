//! The debug mode, on devices that compute wrong values.

mod rig;

use std::sync::Arc;
use tensorite_base::{DType, DType::F32, Error, ErrorKind, Program, Result, StepInfo, StreamOptions, TensorType};
use tensorite_graph::{CustomOp, Graph, Operand};
use tensorite_runtime::Session;

/// Steps 0 and 1 are on `a`, step 2 is a copy, and steps 3 and 4 are on `b`. Those of even number fuse three ops.
fn layers() -> Result<Graph> {
    let graph = Graph::new();
    let mut x = graph.input("x", F32, &[3, 32])?;
    for device in ["a", "b"] {
        let weight = |name: &str| graph.input(&format!("{name}@{device}"), F32, &[32, 32]);
        x = x.rms_norm(1e-5)?.linear(weight("up")?)?.silu()?.linear(weight("down")?)?;
    }
    let total = graph.state("total@b", F32, &[3, 32])?;
    total.assign(total.read()?.add(x)?)?;
    graph.output("y@b", total.read()?)?;
    Ok(graph)
}

fn noise(name: &str, index: usize) -> f32 {
    fastrand::Rng::with_seed((name.len() * 10_000 + index) as u64).f32() - 0.5
}

/// A session whose devices fuse, and whose second device errs.
fn erring(error: impl Fn(&Program, &StepInfo) -> Option<f32> + Send + 'static) -> Result<Session> {
    let (session, faulty) = rig::session(&StreamOptions::default())?;
    faulty.iter().for_each(|device| device.fuse());
    faulty[1].miscompute(error);
    Ok(session)
}

/// The output after two runs.
fn run(session: &mut Session, verify: bool, graph: &Graph, value: impl Fn(&str, usize) -> f32) -> Result<Vec<f32>> {
    let mut executable = rig::bound(session, graph, value)?;
    session.set_verify(verify);
    (0..2).try_for_each(|_| session.run(&mut executable))?;
    session.read(executable.output("y@b")?)
}

#[track_caller]
fn says(error: &Error, kind: ErrorKind, parts: &[&str]) {
    assert!(error.kind() == kind && parts.iter().all(|part| error.to_string().contains(part)), "{error:?}");
}

#[test]
fn a_sound_run_gives_what_a_plain_one_does_and_updates_its_state_once() -> Result<()> {
    let session = &mut erring(|_, _| None)?;
    assert_eq!(run(session, true, &layers()?, noise)?, run(session, false, &layers()?, noise)?);
    Ok(())
}

#[test]
fn a_small_error_that_only_a_fused_step_makes_is_named() -> Result<()> {
    let session = &mut erring(|_, step| (step.instructions.len() > 1).then_some(1e-3))?;
    assert_ne!(run(session, false, &layers()?, noise)?, run(&mut erring(|_, _| None)?, false, &layers()?, noise)?);
    let error = run(session, true, &layers()?, noise).unwrap_err();
    let step = r#"step #3 on b (rms_norm + matmul f32 [32, 32] + silu"#;
    says(&error, ErrorKind::Internal, &[step, "\"up@b\"", "differs from the reference in 1 of 96 values: at [2, 31]"]);
    Ok(())
}

#[test]
fn a_step_that_updates_a_state_twice_is_judged_by_what_each_op_saw() -> Result<()> {
    let graph = Graph::new();
    let state = graph.state("s@b", F32, &[4])?;
    state.mul(graph.input("x@b", F32, &[4])?)?;
    state.add(state.read()?.sqrt()?)?;
    graph.output("y@b", state.read()?)?;
    let session = &mut erring(|_, step| (step.instructions.len() == 3).then_some(9.0))?;
    says(&run(session, true, &graph, |_, _| 1.0).unwrap_err(), ErrorKind::Internal, &["add differs"]);

    let negative = |name: &str, _| if name == "x@b" { -1.0 } else { 1.0 };
    let error = run(&mut erring(|_, _| None)?, true, &graph, negative).unwrap_err();
    says(&error, ErrorKind::Invalid, &["mul + sqrt + add", "sqrt yields NaN"]);
    assert!(!error.to_string().contains("already holds"), "{error}");
    Ok(())
}

#[test]
fn an_error_in_a_quantized_product_stands_out_from_its_rounding() -> Result<()> {
    let graph = Graph::new();
    let w = graph.input("w@b", F32, &[8, 256])?.cast(DType::Q8_0)?;
    graph.output("y@b", graph.input("x", F32, &[2, 256])?.linear(w)?)?;
    // The results are about 1.3, and rounding the input to 8 bits moves them by about 0.005.
    let with = |error| run(&mut erring(move |_, step| (step.integer_ops > 0).then_some(error))?, true, &graph, noise);
    with(0.01)?;
    says(&with(0.1).unwrap_err(), ErrorKind::Internal, &["matmul differs", "at [1, 7]"]);
    Ok(())
}

#[test]
fn an_error_that_needs_the_whole_plan_is_found_too() -> Result<()> {
    let is_last = |program: &Program, step: &StepInfo| step.instructions.contains(&(program.instructions().len() - 1));
    let session =
        &mut erring(move |program, step| (is_last(program, step) && step.instructions[0] > 0).then_some(9.0))?;
    says(&run(session, true, &layers()?, noise).unwrap_err(), ErrorKind::Internal, &["on b", "right alone", "[2, 31]"]);
    Ok(())
}

#[test]
fn a_nan_is_traced_to_the_device_the_op_or_the_weight() -> Result<()> {
    let error = run(&mut erring(|_, _| Some(f32::NAN))?, true, &layers()?, noise).unwrap_err();
    says(&error, ErrorKind::Internal, &["step #3 on b", "it gives NaN"]);

    let session = &mut erring(|_, _| None)?;
    let damaged = |name: &str, index| if (name, index) == ("down@a", 70) { f32::NAN } else { noise(name, index) };
    let error = run(session, true, &layers()?, damaged).unwrap_err();
    says(
        &error,
        ErrorKind::Invalid,
        &["step #1 on a", "matmul yields NaN", "[0, 2]", "input \"down@a\" already holds"],
    );

    let graph = Graph::new();
    graph.output("y@b", graph.input("x@b", F32, &[4])?.affine(-1.0, 2.0)?.sqrt()?.exp()?)?;
    let error = run(session, true, &graph, |_, index| index as f32).unwrap_err();
    says(&error, ErrorKind::Invalid, &["(affine + sqrt + exp of \"x@b\"): sqrt yields NaN", "at [3] of f32 [4]"]);
    Ok(())
}

#[test]
fn a_custom_op_that_yields_nan_is_named() -> Result<()> {
    struct Root;
    impl CustomOp for Root {
        fn name(&self) -> &str {
            "root"
        }

        fn output(&self, inputs: &[TensorType]) -> Result<TensorType> {
            Ok(inputs[0])
        }

        fn compute(&self, inputs: &[Operand<'_>], output: &mut [f32]) -> Result<()> {
            output.iter_mut().zip(inputs[0].values).for_each(|(y, x)| *y = x.sqrt());
            Ok(())
        }
    }
    let (session, graph) = (&mut erring(|_, _| None)?, Graph::new());
    graph.output("y@b", graph.custom(Arc::new(Root), &[graph.input("x@b", F32, &[2])?.neg()?])?)?;
    assert_eq!(run(session, true, &graph, |_, _| -4.0)?, [2.0; 2]);
    let error = run(session, true, &graph, |_, _| 4.0).unwrap_err();
    says(&error, ErrorKind::Invalid, &["step #1 on host (custom root of #0): it yields NaN"]);
    Ok(())
}

//! The ops that are built from others, against what PyTorch gives. `torch_cases.py` writes the cases.

mod built;

use built::{Case, build, cases, declare};
use tensorite::{DType::*, Graph, Registry, Result, Session, Tensor};

fn operand(index: usize, shape: &[usize]) -> Vec<f32> {
    (0..shape.iter().product())
        .map(|at: usize| (((at * (at + 37) / 2 + 11 * index) % 67) as f32 - 33.0) / 16.0)
        .collect()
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
                Err(error) => assert!(error.to_string().contains(&format!("(called at {}", built::FILE)), "{error}"),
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

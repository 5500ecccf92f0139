//! Lazy arrays: what is planned, kept and changed in place. `tests/python` holds their ops to NumPy.

use tensorite::{Axes, DType, Evaluator, Graph, Index, Lazy, Registry, Result, Traced, compile, grad, value_and_grad};

fn evaluators() -> Result<Vec<Evaluator>> {
    let mut registry = Registry::built_in();
    registry.register(tensorite_reference::ReferenceBackend::new());
    registry.devices().iter().map(Evaluator::new).collect()
}

fn floats(x: &Lazy) -> Vec<f32> {
    x.to_vec().unwrap()
}

#[test]
fn axes_count_from_the_end_and_values_print() -> Result<()> {
    for evaluator in evaluators()? {
        let x = evaluator.arange(0..12)?.reshape(&[2, -1])?;
        let parts = x.split(-1, 3)?;
        assert_eq!(format!("{:?}", (&parts[2] - &parts[0])?), "i32 [2, 2]:\n[[4, 4],\n [4, 4]]");
        assert_eq!(x.mean(Axes::kept(-1))?.to_string(), "[[2.5],\n [8.5]]");
        assert_eq!(floats(&x.index(&[(-1).into(), Index::Slice(None, None, -4)])?), [11.0, 7.0]);
        assert_eq!(x.slice(-1, -2..)?.sum(..)?.item::<i32>()?, 30);

        let error = x.sum(-3).unwrap_err().to_string();
        assert!(error.starts_with("sum: i32 [2, 6] has no axis -3 (called at ") && error.contains("tests"), "{error}");
    }
    Ok(())
}

#[test]
fn plans_are_shared_by_structure_alone() -> Result<()> {
    for evaluator in evaluators()? {
        for number in [1.0f32, 2.0, 3.0] {
            let x = evaluator.from_slice(&[2], &[number, -number])?;
            assert_eq!(floats(&(&x * number)?.relu()?), [number * number, 0.0]);
        }
        assert_eq!(evaluator.plans_compiled(), 1);

        // These differ only in which operand is which, or in a parameter.
        let (a, b) = (evaluator.scalar(5.0f32)?, evaluator.scalar(3.0f32)?);
        let both = [((&a - &b)? - &a)?, ((&a - &b)? - &b)?];
        assert_eq!(both.map(|x| floats(&x)[0]), [-3.0, -1.0]);
        let slopes = [0.5, 0.25].map(|slope| floats(&(-&a).unwrap().leaky_relu(slope).unwrap())[0]);
        assert_eq!(slopes, [-2.5, -1.25]);
    }
    Ok(())
}

#[test]
fn what_is_held_is_computed_once() -> Result<()> {
    let evaluator = &evaluators()?[0];
    let held = evaluator.from_slice(&[2], &[4.0f32, 9.0])?.sqrt()?;
    assert_eq!(held.sum(..)?.item::<f32>()?, 5.0);
    assert_eq!((floats(&held), evaluator.plans_compiled()), (vec![2.0, 3.0], 1));
    Ok(())
}

#[test]
fn rows_change_in_place_only_if_nothing_else_can_see_the_table() -> Result<()> {
    for evaluator in evaluators()? {
        let (row, id) = (evaluator.from_slice(&[1, 1], &[9.0f32])?, evaluator.from_slice(&[1], &[1])?);
        let table = || evaluator.from_slice(&[2, 1], &[1.0f32, 2.0]);
        let change = |table: Lazy| table.with_rows(&row, &id);
        assert_eq!(floats(&change(table()?)?), [1.0, 9.0]);

        let keepers: [fn(&Lazy) -> Result<Lazy>; 3] = [|x| Ok(x.clone()), |x| x.reshape(&[2]), |x| x + 0.0];
        for keep in keepers {
            // The earlier values are read after the run, in it, and after a run that went through them.
            for way in 0..3 {
                let own = table()?;
                let (earlier, changed) = (keep(&own)?, change(own)?);
                match way {
                    0 => changed.evaluate()?,
                    1 => evaluator.evaluate([&changed, &earlier])?,
                    _ => assert_eq!(floats(&(changed.sum(..)? + earlier.sum(..))?), [13.0]),
                }
                assert_eq!((floats(&earlier), floats(&changed)), (vec![1.0, 2.0], vec![1.0, 9.0]));
            }
        }

        // The first change is in place, so the second must not be.
        let once = change(table()?)?;
        let twice = once.with_rows(&row, &evaluator.from_slice(&[1], &[0])?)?;
        assert_eq!((floats(&twice), floats(&once)), (vec![9.0, 9.0], vec![1.0, 9.0]));

        // A run that fails leaves no half-changed values to read.
        let broken = table()?.with_rows(&row, &evaluator.from_slice(&[1], &[7])?)?;
        assert!(broken.evaluate().is_err() && broken.to_array().is_err());
    }
    Ok(())
}

#[test]
fn a_spare_table_is_not_copied() -> Result<()> {
    let graph = Graph::new();
    let (table, rows) = (graph.input("table", DType::F32, &[4, 2])?, graph.input("rows", DType::F32, &[1, 2])?);
    let changed = table.with_rows(rows, graph.input("ids", DType::I32, &[1])?)?;
    assert_eq!(graph.in_place(&[changed], |_| false), [None]);
    assert_eq!(graph.in_place(&[changed], |_| true), [Some(0)]);
    assert_eq!(Vec::from_iter(graph.lower()?.program.instructions().iter().map(|it| it.op.name())), ["set_rows"]);
    Ok(())
}

#[test]
fn gradients_survive_reading_and_compiling() -> Result<()> {
    for evaluator in evaluators()? {
        let x = [evaluator.from_slice(&[2], &[1.0f32, -2.0])?];
        let (values, gradients) = value_and_grad(&x, |x| {
            let squares = x[0].sqr()?;
            assert_eq!(squares.to_string(), "[1.0, 4.0]");
            Ok(vec![(&squares * &x[0])?.sum(..)?, squares])
        })?;
        assert_eq!([&values[0], &values[1], &gradients[0]].map(floats), [vec![-7.0], vec![1.0, 4.0], vec![3.0, 12.0]]);

        let calls = std::cell::Cell::new(0);
        let slope = compile(|x| {
            calls.set(calls.get() + 1);
            assert!(x[0].to_string().contains("it has no values"));
            grad(x, |x| x[0].powf(3.0)?.sum(..))
        });
        assert_eq!((floats(&slope(&slope(&x)?)?[0]), calls.get()), (vec![27.0, 432.0], 1));
        assert!(Traced::new(&x, |x| Ok(x.into()))?.call(&[evaluator.scalar(1.0f32)?]).is_err());
    }
    Ok(())
}

#[test]
#[cfg(feature = "cpu")]
fn an_interrupted_array_can_be_read_again() -> Result<()> {
    use std::sync::{Arc, atomic::AtomicBool, atomic::Ordering::Relaxed};

    let (evaluator, stops) = (Evaluator::new(&Registry::built_in().device("cpu")?)?, Arc::new(AtomicBool::new(true)));
    let own = Arc::clone(&stops);
    evaluator.set_interrupt(move || own.load(Relaxed))?;
    let y = evaluator.scalar(4.0f32)?.sqrt()?;
    assert_eq!(y.evaluate().unwrap_err().kind(), tensorite::ErrorKind::Interrupted);

    // Being in place, this could not run again, so it is not stopped.
    let (row, id) = (evaluator.from_slice(&[1, 1], &[9.0f32])?, evaluator.from_slice(&[1], &[0])?);
    let changed = evaluator.from_slice(&[1, 1], &[0.0f32])?.with_rows(&row, &id)?;
    changed.evaluate()?;
    stops.store(false, Relaxed);
    assert_eq!((floats(&y), floats(&changed)), (vec![2.0], vec![9.0]));
    Ok(())
}

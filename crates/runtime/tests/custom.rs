//! Functions of the host, in the middle of graphs on devices that are as strict as a GPU.

mod rig;

use std::sync::Arc;
use tensorite_base::{DType::F32, Error, ErrorKind, Result, StreamOptions, TensorType};
use tensorite_graph::{CustomOp, Graph, Operand};
use tensorite_runtime::{Profile, Session};

/// Its result has the shape of its first input, or three values.
struct Function(&'static str, fn(&[Operand], &mut [f32]) -> Result<()>);

impl CustomOp for Function {
    fn name(&self) -> &str {
        self.0
    }

    fn output(&self, inputs: &[TensorType]) -> Result<TensorType> {
        inputs.first().map_or(TensorType::new(F32, &[3]), |&ty| Ok(ty))
    }

    fn compute(&self, inputs: &[Operand<'_>], output: &mut [f32]) -> Result<()> {
        self.1(inputs, output)
    }
}

/// The first input backwards, plus all the values of the others.
fn reverse() -> Arc<dyn CustomOp> {
    Arc::new(Function("reverse", |inputs, output| {
        let rest: f32 = inputs[1..].iter().flat_map(|input| input.values).sum();
        output.iter_mut().zip(inputs[0].values.iter().rev()).for_each(|(y, x)| *y = x + rest);
        Ok(())
    }))
}

/// The output `name` after two runs, with every input counting up from 0.
fn run(session: &mut Session, graph: &Graph, name: &str) -> Result<Vec<f32>> {
    let mut executable = rig::bound(session, graph, |_, index| index as f32)?;
    (0..2).try_for_each(|_| session.run(&mut executable))?;
    session.read(executable.output(name)?)
}

#[test]
fn it_runs_between_kernels_wherever_its_operands_lie() -> Result<()> {
    for places in 0..8 {
        let [x, w, y] =
            [("x", 1), ("w", 2), ("y", 4)].map(|(name, bit)| format!("{name}@{}", ["a", "b"][(places & bit).min(1)]));
        let graph = Graph::new();
        let (x, w) = (graph.input(&x, F32, &[2, 2])?, graph.input(&w, F32, &[4])?);
        let first = graph.custom(reverse(), &[x.affine(1.0, 1.0)?.transpose(0, 1)?, w.slice(0, 1..3)?])?;
        graph.output(&y, graph.custom(reverse(), &[first])?.mul(x)?)?;
        assert_eq!(
            run(&mut rig::session(&StreamOptions::default())?.0, &graph, &y)?,
            [0.0, 6.0, 10.0, 21.0],
            "{places}"
        );
    }
    Ok(())
}

#[test]
fn it_may_be_the_whole_graph_and_have_no_inputs_or_no_values() -> Result<()> {
    let session = &mut rig::session(&StreamOptions::default())?.0;
    let graph = Graph::new();
    graph.output("y", graph.custom(reverse(), &[graph.input("x", F32, &[3])?])?)?;
    assert_eq!(run(session, &graph, "y")?, [2.0, 1.0, 0.0]);

    let graph = Graph::new();
    let sevens = Function("sevens", |_, output| {
        output.fill(7.0);
        Ok(())
    });
    let (sevens, empty) = (graph.custom(Arc::new(sevens), &[])?, graph.input("x", F32, &[0, 2])?.exp()?);
    graph.output("y", graph.custom(reverse(), &[sevens, empty])?)?;
    graph.output("empty", graph.custom(Arc::new(Function("never", |_, _| panic!("it has no work"))), &[empty])?)?;
    assert_eq!(run(session, &graph, "y")?, [7.0; 3]);
    Ok(())
}

#[test]
fn its_error_or_panic_fails_the_run_and_not_the_session() -> Result<()> {
    let session = &mut rig::session(&StreamOptions::default())?.0;
    for (function, kind, message) in [
        (Function("picky", |_, _| Err(Error::unsupported("no"))), ErrorKind::Unsupported, "\"picky\": no"),
        (Function("rash", |_, _| panic!("oh")), ErrorKind::Internal, "\"rash\": panicked: oh"),
    ] {
        let graph = Graph::new();
        let x = graph.input("x@b", F32, &[2])?;
        graph.output("y", graph.custom(Arc::new(function), &[x.neg()?])?)?;
        let error = run(session, &graph, "y").unwrap_err();
        assert_eq!((error.kind(), error.to_string()), (kind, format!("the custom op {message}")));

        let graph = Graph::new();
        graph.output("y", graph.custom(reverse(), &[graph.input("x@b", F32, &[2])?.neg()?])?)?;
        assert_eq!(run(session, &graph, "y")?, [-1.0, 0.0]);
    }
    Ok(())
}

#[test]
fn it_shows_in_tables_and_profiles() -> Result<()> {
    let mut options = StreamOptions::default();
    options.profile = true;
    let (session, graph) = (&mut rig::session(&options)?.0, Graph::new());
    graph.output("y", graph.custom(reverse(), &[graph.input("x", F32, &[2])?.neg()?])?.abs()?)?;
    let table = session.estimate(&graph, |_| None)?.to_string();
    assert!(table.contains("#1  host      1  custom reverse  f32 [2]  #0\n"), "{table}");

    run(session, &graph, "y")?;
    let labels = Vec::from_iter(session.take_profile().iter().map(|step| step.info.label.clone()));
    assert_eq!(labels, ["neg [2]", "custom reverse", "abs [2]"].repeat(2));
    let mut profile = Profile::new();
    run(session, &graph, "y")?;
    profile.record("all", session);
    assert!(profile.to_string().lines().any(|line| line.trim().starts_with("2 ") && line.ends_with("custom reverse")));
    Ok(())
}

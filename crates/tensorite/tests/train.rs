//! Optimizers against their formulas in `f64`, and the parts of a training loop.

use std::num::NonZeroUsize;
use tensorite::train::{AdamW, Batches, Decay, Schedule, Sgd, clip_by_norm};
use tensorite::{DType::*, Graph, Registry, Result, Session, State, StreamOptions, Tensor, Value};

const START: [f32; 3] = [1.5, -0.25, 0.0];

/// The parameter after steps 1 to 5 down the sum of `(w - 1)²`, on each device.
fn train(update: impl for<'g> Fn([State<'g>; 3], Value<'g>, Value<'g>) -> Result<()>) -> Result<Vec<Vec<f32>>> {
    let graph = Graph::new();
    let states = ["w", "a", "b"].map(|name| graph.state(name, F32, &[3]).unwrap());
    // Each read is the same value, so both factors count.
    let loss = ((states[0].read()? - 1.0)? * (states[0].read()? - 1.0))?.sum(0)?;
    update(states, loss.gradients(&[states[0].read()?])?[0].unwrap(), graph.input("step", F32, &[])?)?;
    let mut registry = Registry::built_in();
    registry.register(tensorite_reference::ReferenceBackend::new());
    let run = |device| {
        let (mut session, w) = (Session::new(device)?, Tensor::from_slice(device, &[3], &START)?);
        let mut executable = session.compile(&graph)?;
        executable.bind("w", &w)?;
        ["a", "b"].iter().try_for_each(|name| executable.bind(name, &Tensor::zeros(device, F32, &[3])?))?;
        for step in 1..=5 {
            executable.bind("step", &Tensor::from_slice(device, &[], &[step as f32])?)?;
            session.run(&mut executable)?;
        }
        session.read(&w)
    };
    registry.devices().iter().map(run).collect()
}

/// `update` takes one value of each state, its gradient and the step.
fn expect(found: &[Vec<f32>], update: impl Fn([f64; 3], f64, i32) -> [f64; 3]) {
    let after =
        |start: f32| (1..=5).fold([start.into(), 0.0, 0.0], |own, step| update(own, 2.0 * (own[0] - 1.0), step));
    let wanted = START.map(|start| after(start)[0]);
    for found in found {
        assert!(found.iter().zip(wanted).all(|(&a, b)| (f64::from(a) - b).abs() < 1e-5), "{found:?}, not {wanted:?}");
    }
}

#[test]
fn adamw_follows_its_formula() -> Result<()> {
    for (beta1, decay) in [(0.9, 0.1), (0.0, 0.0)] {
        let mut adam = AdamW::default();
        (adam.beta1, adam.weight_decay, adam.eps) = (beta1 as f32, decay as f32, 0.01);
        let found = train(|[w, a, b], gradient, step| adam.step(&[(w, gradient, [a, b])], (0.3 / step)?, step))?;
        expect(&found, |[w, m, v], g, step| {
            let (m, v, rate) = (beta1 * m + (1.0 - beta1) * g, 0.999 * v + 0.001 * g * g, 0.3 / f64::from(step));
            let change = m / (1.0 - f64::powi(beta1, step)) / ((v / (1.0 - 0.999f64.powi(step))).sqrt() + 0.01);
            [w - rate * (decay * w + change), m, v]
        });
    }
    Ok(())
}

#[test]
fn sgd_follows_its_formula() -> Result<()> {
    for (momentum, decay) in [(0.0, 0.0), (0.0, 0.25), (0.5, 0.25)] {
        let mut sgd = Sgd::default();
        (sgd.momentum, sgd.weight_decay) = (momentum as f32, decay as f32);
        let found = train(|[w, a, _], g, step| sgd.step(&[(w, g, (momentum > 0.0).then_some(a))], (0.3 / step)?))?;
        expect(&found, |[w, v, _], g, step| {
            let v = momentum * v + g + decay * w;
            [w - 0.3 / f64::from(step) * v, v, 0.0]
        });
    }
    Ok(())
}

#[test]
fn an_update_takes_one_step_and_no_temporaries() -> Result<()> {
    const LEN: usize = 1 << 16;
    let mut heavy = Sgd::default();
    (heavy.momentum, heavy.weight_decay) = (0.9, 0.1);
    for kind in ["sgd", "momentum", "adamw"] {
        let [one, two] = [1, 2].map(|count| -> Result<_> {
            let graph = Graph::new();
            // Parameters of one length might share a step.
            let state = |name: &str, index| graph.state(&format!("{name}{index}"), F32, &[LEN + index]).unwrap();
            let all = (0..count).map(|index| ["w", "g", "a", "b"].map(|name| state(name, index)));
            let all = Vec::from_iter(all.map(|[w, g, a, b]| (w, g.read().unwrap(), [a, b])));
            let with = |has: bool| Vec::from_iter(all.iter().map(|&(w, g, [a, _])| (w, g, has.then_some(a))));
            let rate = graph.input("rate", F32, &[])?;
            match kind {
                "sgd" => Sgd::default().step(&with(false), rate)?,
                "momentum" => heavy.step(&with(true), rate)?,
                _ => AdamW::default().step(&all, rate, graph.input("step", F32, &[])?)?,
            }
            let mut options = StreamOptions::default();
            options.threads = Some(NonZeroUsize::MIN);
            Session::with_options(&Registry::built_in().device("cpu")?, &options)?.estimate(&graph, |_| None)
        });
        let (one, two) = (one?, two?);
        assert_eq!(two.steps.len() - one.steps.len(), 1, "{kind}: {two}");
        assert!(two.memory[0].working < 4 * LEN as u64, "{two}");
    }
    Ok(())
}

#[test]
fn clipped_gradients_accumulate() -> Result<()> {
    // The joint norm of 3 and 4 steps is 5 steps: under the limit twice, and then over it.
    let found = train(|[w, ..], _, step| {
        let (clipped, norm) = clip_by_norm(&[(step * 3.0)?, (step * 2.0)?.broadcast(&[4])?], 10.0)?;
        w.add(((clipped[0] + clipped[1].at(0, 0))? - (norm / step))?)
    })?;
    expect(&found, |[w, ..], _, step| [w + 5.0 * f64::from(step.min(2)) - 5.0, 0.0, 0.0]);
    let found = train(|[w, ..], g, _| w.add(clip_by_norm(&[(g * 0.0)?], 1.0)?.0[0]))?;
    expect(&found, |own, _, _| own);
    // A large gradient is summed by rows.
    let found =
        train(|[w, ..], _, step| w.assign(clip_by_norm(&[step.broadcast(&[400, 400])?], 1.0)?.1.broadcast(&[3])?))?;
    expect(&found, |_, _, step| [400.0 * f64::from(step), 0.0, 0.0]);
    Ok(())
}

#[test]
fn a_state_that_is_also_read_transposed_has_both_gradients() -> Result<()> {
    let (graph, device) = (Graph::new(), Registry::built_in().best()?);
    let w = graph.state("w", F32, &[1, 3])?;
    let loss = (w.read()?.sum(1)? + (w.permute(&[1, 0])?.read()?.sum(0)? * 2.0))?;
    w.assign(loss.gradients(&[w.read()?])?[0].unwrap())?;
    let (mut session, tensor) = (Session::new(&device)?, Tensor::from_slice(&device, &[1, 3], &START)?);
    let mut executable = session.compile(&graph)?;
    executable.bind("w", &tensor)?;
    session.run(&mut executable)?;
    assert_eq!(session.read::<f32>(&tensor)?, [3.0; 3]);
    Ok(())
}

#[test]
fn a_step_that_does_not_fit_is_refused() -> Result<()> {
    let graph = Graph::new();
    let [w, short] = [("w", 3), ("short", 1)].map(|(name, len)| graph.state(name, F32, &[len]).unwrap());
    let (half, one, mut heavy) = (graph.state("half", F16, &[3])?, graph.full(&[], 1.0)?, Sgd::default());
    heavy.momentum = 0.9;
    let refusals = [
        (AdamW::default().step(&[(w, w.read()?, [w, short])], one, one), "\"short\""),
        (Sgd::default().step(&[(w, short.read()?, None)], one), "gradient"),
        (Sgd::default().step(&[(half, w.read()?, None)], one), "must be f32"),
        (Sgd::default().step(&[(w, w.read()?, None)], w.read()?), "rate"),
        (heavy.step(&[(w, w.read()?, None)], one), "velocity"),
        (clip_by_norm(&[one], f32::NAN).map(drop), "positive"),
    ];
    refusals
        .into_iter()
        .for_each(|(result, cause)| assert!(result.unwrap_err().to_string().contains(cause), "{cause}"));
    assert!(graph.lower()?.program.instructions().is_empty());
    Ok(())
}

#[test]
fn schedules_rise_and_fall() {
    let mut schedule = Schedule::new(4.0, 5);
    (schedule.warmup, schedule.floor) = (2, 1.0);
    let shapes = [(Decay::Constant, [4.0; 3]), (Decay::Linear, [3.0, 2.0, 1.0]), (Decay::Cosine, [3.25, 1.75, 1.0])];
    for (decay, [a, b, c]) in shapes {
        schedule.decay = decay;
        assert_eq!([0, 1, 2, 3, 4, 5, 99].map(|step| schedule.rate(step)), [2.0, 4.0, 4.0, a, b, c, c]);
    }
}

#[test]
fn each_epoch_has_every_training_example_once_in_a_new_order() -> Result<()> {
    let mut batches = Batches::new(25, 3, 0.2, 7)?;
    let mut all = [batches.training(), batches.validation()].concat();
    all.sort_unstable();
    assert!(batches.validation().len() == 5 && all.into_iter().eq(0..25));
    let stream: Vec<_> = (0..20).flat_map(|step| batches.batch(step)).collect();
    assert!(stream[..20] != stream[20..40] && stream.len() == 60);
    for mut epoch in stream.chunks(20).map(<[usize]>::to_vec) {
        epoch.sort_unstable();
        assert_eq!(epoch, batches.training());
    }
    assert_eq!(Batches::new(25, 3, 0.2, 7)?.batch(13), stream[39..42]);
    assert_ne!(Batches::new(25, 3, 0.2, 8)?.validation(), batches.validation());
    assert_eq!(Batches::new(1, 2, 0.5, 0)?.batch(usize::MAX), [0, 0]);
    assert!(Batches::new(9, 1, 0.0, 0)?.validation().is_empty());
    for (examples, size, share) in [(0, 1, 0.0), (1, 0, 0.0), (5, 1, 1.0), (5, 1, f32::NAN), (usize::MAX, 1, 0.0)] {
        assert!(Batches::new(examples, size, share, 0).is_err());
    }
    Ok(())
}

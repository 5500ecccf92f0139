//! Trains a small network from scratch to tell three interleaved spirals apart.
//!
//! Run it with `cargo run --release -p tensorite --example classifier`.

use fastrand::Rng;
use tensorite::train::{AdamW, Batches, Decay, Schedule, clip_by_norm};
use tensorite::{DType, Executable, Graph, Registry, Result, Role, Session, State, Tensor, Value};

const CLASSES: usize = 3;
const WIDTHS: [usize; 4] = [2, 32, 32, CLASSES];
const POINTS: usize = 1500;
const BATCH: usize = 64;
const STEPS: usize = 500;

fn main() -> Result<()> {
    println!("{:.1}% of the held-out points are right", 100.0 * train()?);
    Ok(())
}

/// Gives the share of the validation points that end up in the right class.
fn train() -> Result<f32> {
    let mut rng = Rng::with_seed(1);
    let points: Vec<_> = (0..POINTS).map(|index| Point::on_spiral(index % CLASSES, &mut rng)).collect();
    let mut batches = Batches::new(POINTS, BATCH, 0.2, 1)?;
    let mut schedule = Schedule::new(0.03, STEPS);
    (schedule.warmup, schedule.decay) = (20, Decay::Cosine);

    let device = Registry::new().best()?;
    let mut session = Session::new(&device)?;
    let mut step = session.compile(&training_graph()?)?;
    let mut validate = session.compile(&validation_graph(batches.validation().len())?)?;

    // Weights start at random, and biases and moments at zero. Both graphs share the parameters' tensors.
    for port in step.ports().filter(|port| port.role == Role::State).cloned().collect::<Vec<_>>() {
        let shape = port.ty.shape;
        let reach = if port.name.ends_with("weight") { (6.0 / shape.row_len() as f32).sqrt() } else { 0.0 };
        let values: Vec<_> = (0..shape.elements()).map(|_| reach * (2.0 * rng.f32() - 1.0)).collect();
        let tensor = Tensor::from_slice(&device, &shape, &values)?;
        step.bind(&port.name, &tensor)?;
        if !port.name.contains("moment") {
            validate.bind(&port.name, &tensor)?;
        }
    }

    for index in 0..STEPS {
        bind_points(&session, &mut step, &points, &batches.batch(index))?;
        step.bind("rate", &Tensor::from_slice(&device, &[], &[schedule.rate(index)])?)?;
        step.bind("step", &Tensor::from_slice(&device, &[], &[(index + 1) as f32])?)?;
        session.run(&mut step)?;
        if index % 50 == 0 {
            println!("step {index:3}: loss {:.3}", session.read::<f32>(step.output("loss")?)?[0]);
        }
    }
    bind_points(&session, &mut validate, &points, batches.validation())?;
    session.run(&mut validate)?;
    Ok(session.read(validate.output("accuracy")?)?[0])
}

/// The network on a batch.
struct Network<'g> {
    parameters: Vec<(String, State<'g>)>,
    logits: Value<'g>,
    classes: Value<'g>,
}

impl<'g> Network<'g> {
    fn new(graph: &'g Graph, batch: usize) -> Result<Self> {
        let (mut x, mut parameters) = (graph.input("places", DType::F32, &[batch, 2])?, Vec::new());
        for layer in 1..WIDTHS.len() {
            let mut parameter = |kind: &str, shape: &[usize]| {
                let name = format!("{layer}.{kind}");
                let state = graph.state(&name, DType::F32, shape)?;
                parameters.push((name, state));
                state.read()
            };
            let input = if layer == 1 { x } else { x.gelu()? };
            let weight = parameter("weight", &[WIDTHS[layer], WIDTHS[layer - 1]])?;
            x = (input.linear(weight)? + parameter("bias", &[WIDTHS[layer]]))?;
        }
        Ok(Self { parameters, logits: x, classes: graph.input("classes", DType::I32, &[batch])? })
    }
}

/// The loss, its gradients and the optimizer's step, as one graph.
fn training_graph() -> Result<Graph> {
    let graph = Graph::new();
    let Network { parameters, logits, classes } = Network::new(&graph, BATCH)?;
    let loss = logits.cross_entropy(classes)?.mean(0)?;
    graph.output("loss", loss)?;

    let values = parameters.iter().map(|(_, state)| state.read()).collect::<Result<Vec<_>>>()?;
    let gradients = loss.gradients(&values)?.into_iter().map(|own| own.expect("the loss depends on every parameter"));
    let (gradients, _) = clip_by_norm(&gradients.collect::<Vec<_>>(), 1.0)?;
    let mut updates = Vec::new();
    for ((name, state), gradient) in parameters.into_iter().zip(gradients) {
        let moment = |order: usize| graph.state(&format!("{name}.moment{order}"), DType::F32, &gradient.shape());
        updates.push((state, gradient, [moment(1)?, moment(2)?]));
    }
    AdamW::default().step(&updates, graph.input("rate", DType::F32, &[])?, graph.input("step", DType::F32, &[])?)?;
    Ok(graph)
}

fn validation_graph(batch: usize) -> Result<Graph> {
    let graph = Graph::new();
    let Network { logits, classes, .. } = Network::new(&graph, batch)?;
    let guesses = logits.argmax()?.squeeze(1)?.cast(DType::F32)?;
    graph.output("accuracy", guesses.equal(classes.cast(DType::F32)?)?.mean(0)?)?;
    Ok(graph)
}

struct Point {
    place: [f32; 2],
    class: i32,
}

impl Point {
    fn on_spiral(class: usize, rng: &mut Rng) -> Self {
        let radius = 0.1 + 0.9 * rng.f32();
        let turns = radius + (class as f32 + 0.6 * rng.f32()) / CLASSES as f32;
        let (sin, cos) = (turns * std::f32::consts::TAU).sin_cos();
        Self { place: [radius * cos, radius * sin], class: class as i32 }
    }
}

fn bind_points(session: &Session, executable: &mut Executable, points: &[Point], chosen: &[usize]) -> Result<()> {
    let places: Vec<_> = chosen.iter().flat_map(|&index| points[index].place).collect();
    let classes: Vec<_> = chosen.iter().map(|&index| points[index].class).collect();
    executable.bind("places", &Tensor::from_slice(session.device(), &[chosen.len(), 2], &places)?)?;
    executable.bind("classes", &Tensor::from_slice(session.device(), &[chosen.len()], &classes)?)
}

#[test]
fn it_learns() -> Result<()> {
    assert!(train()? > 0.97);
    Ok(())
}

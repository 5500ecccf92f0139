//! One graph over several devices, which fail on demand.

use fastrand::Rng;
use std::collections::HashMap;
use tensorite_base::{DType, DeviceKind, ErrorKind, Op, Result, StreamOptions, UnaryOp};
use tensorite_faulty::{FaultyBackend, FaultyDevice};
use tensorite_graph::{Graph, Port, Role, Value};
use tensorite_reference::ReferenceBackend;
use tensorite_runtime::{Device, Executable, Registry, Session, Tensor};

const F32: DType = DType::F32;
const SIDE: usize = 4;
const SQUARE: [usize; 2] = [SIDE, SIDE];
const BYTES: usize = 4 * SIDE * SIDE;

/// A session on the devices `a`, `b` and `c`. A port named `NAME@b` is placed on `b`.
struct Rig {
    faulty: [FaultyDevice; 3],
    session: Session,
}

impl Rig {
    fn new() -> Result<Self> {
        Self::with_options(&StreamOptions::default())
    }

    fn with_options(options: &StreamOptions) -> Result<Self> {
        let faulty = ["a", "b", "c"].map(|name| FaultyDevice::new(name, DeviceKind::Gpu, 1 << 30));
        let mut registry = Registry::default();
        registry.register(FaultyBackend(faulty.to_vec()));
        Ok(Self { session: Session::with_devices(registry.devices(), options)?, faulty })
    }
}

fn by_name(session: &Session) -> impl Fn(&Port) -> Option<Device> + use<> {
    let devices = session.devices().to_vec();
    move |port| devices.iter().find(|device| port.name.ends_with(&format!("@{}", device.name()))).cloned()
}

/// A compiled graph with all its tensors, whose values depend only on their names.
struct Bound {
    executable: Executable,
    results: Vec<Tensor>,
}

impl Bound {
    fn new(session: &mut Session, graph: &Graph) -> Result<Self> {
        let place = by_name(session);
        let (mut executable, mut results) = (session.compile_placed(graph, &place)?, Vec::new());
        for port in Vec::from_iter(executable.ports().cloned()) {
            let mut rng = Rng::with_seed(port.name.bytes().fold(0, |seed, byte| seed * 31 % 1009 + u64::from(byte)));
            let (device, shape) = (place(&port).unwrap_or(session.device().clone()), port.ty.shape);
            let tensor = match port.ty.dtype {
                DType::I32 => Tensor::from_slice(&device, &shape, &[rng.i32(0..2), rng.i32(2..4)])?,
                _ => Tensor::from_slice(&device, &shape, &Vec::from_iter((0..shape.elements()).map(|_| rng.f32())))?,
            };
            executable.bind(&port.name, &tensor)?;
            results.extend((port.role != Role::Input).then_some(tensor));
        }
        Ok(Self { executable, results })
    }

    /// The bits of all states and outputs after two runs with no wait between them.
    fn run(&mut self, session: &mut Session) -> Result<Vec<u32>> {
        (0..2).try_for_each(|_| session.run(&mut self.executable))?;
        let values = self.results.iter().map(|tensor| session.read::<f32>(tensor)).collect::<Result<Vec<_>>>()?;
        Ok(values.concat().into_iter().map(f32::to_bits).collect())
    }

    /// Such as `a:mul`, and `a>b` for a copy.
    fn steps(&self) -> String {
        let steps = self.executable.info().steps.iter().map(|step| match &step.source {
            Some(source) => format!("{}>{}", source.name(), step.device.name()),
            None => format!("{}:{}", step.device.name(), step.info.label.split(' ').next().unwrap()),
        });
        Vec::from_iter(steps).join(" ")
    }
}

fn on_the_reference(graph: &Graph) -> Result<Vec<u32>> {
    let mut registry = Registry::default();
    registry.register(ReferenceBackend::new());
    let mut session = Session::new(&registry.device("reference")?)?;
    Bound::new(&mut session, graph)?.run(&mut session)
}

/// Checks a graph's steps, and that it gives the reference's bits.
#[track_caller]
fn check(rig: &mut Rig, graph: &Graph, steps: &str) -> Result<Bound> {
    let mut bound = Bound::new(&mut rig.session, graph)?;
    assert_eq!(bound.steps(), steps);
    assert_eq!(bound.run(&mut rig.session)?, on_the_reference(graph)?);
    Ok(bound)
}

/// A residual layer on each of these devices.
fn layers(devices: &[&str]) -> Result<Graph> {
    let graph = Graph::new();
    let mut x = graph.input("x", F32, &SQUARE)?;
    for (layer, device) in devices.iter().enumerate() {
        x = x.rms_norm(1e-5)?.linear(graph.input(&format!("w{layer}@{device}"), F32, &SQUARE)?)?.silu()?.add(x)?;
    }
    graph.output(&format!("y@{}", devices[devices.len() - 1]), x)?;
    Ok(graph)
}

const TWO_LAYERS: &str = "a:rms_norm a:matmul a:silu a:add a>b b:rms_norm b:matmul b:silu b:add";

#[test]
fn ops_follow_their_weights_and_only_the_residual_crosses() -> Result<()> {
    let mut rig = Rig::new()?;
    assert!(check(&mut rig, &layers(&["a", "b"])?, TWO_LAYERS)?.executable.info().fallbacks.is_empty());
    assert_eq!(rig.faulty[2].counts(), Default::default());
    Ok(())
}

#[test]
fn one_device_runs_one_plan_and_copies_nothing() -> Result<()> {
    let mut rig = Rig::new()?;
    let mut bound = Bound::new(&mut rig.session, &layers(&["a", "a"])?)?;
    let mut expected = rig.faulty.each_ref().map(FaultyDevice::counts);
    bound.run(&mut rig.session)?;
    expected[0].runs += 2;
    assert_eq!(rig.faulty.each_ref().map(FaultyDevice::counts), expected);
    Ok(())
}

#[test]
fn an_input_reaches_each_device_once_in_a_run() -> Result<()> {
    let graph = Graph::new();
    let (scale, mut x) = (graph.input("scale", F32, &[SIDE])?, graph.input("x@b", F32, &SQUARE)?);
    for name in ["s@b", "t@c", "u@c", "v@c", "w@b"] {
        x = x.linear(graph.input(name, F32, &SQUARE)?)?.mul(scale)?.softmax()?;
    }
    graph.output("y@b", x)?;
    let steps = Bound::new(&mut Rig::new()?.session, &graph)?.steps();
    assert_eq!((steps.matches("a>b").count(), steps.matches("a>c").count(), steps.contains("a:")), (1, 1, false));
    Ok(())
}

#[test]
fn a_value_crosses_where_it_is_smallest() -> Result<()> {
    let graph = Graph::new();
    let small = graph.input("x@a", F32, &SQUARE)?.silu()?.softmax()?.sum(1)?;
    let large = small.broadcast(&SQUARE)?.softmax()?;
    graph.output("y@b", large.linear(graph.input("w@b", F32, &SQUARE)?)?)?;
    check(&mut Rig::new()?, &graph, "a:silu a:softmax a:sum a>b b:softmax b:matmul").map(drop)
}

#[test]
fn a_view_with_gaps_and_an_empty_one_cross() -> Result<()> {
    let graph = Graph::new();
    let x = graph.input("x@a", F32, &SQUARE)?.silu()?;
    graph.output("y@b", x.slice(1, 1..3)?.linear(graph.input("w@b", F32, &[8, 2])?)?)?;
    graph.output("empty@c", x.slice(0, 2..2)?.linear(graph.input("w@c", F32, &SQUARE)?)?)?;
    graph.output("whole@a", x.mul(graph.input("w@a", F32, &SQUARE)?)?.reshape(&[SIDE * SIDE])?)?;
    check(&mut Rig::new()?, &graph, "a:silu a>b b:matmul c:matmul a:mul").map(drop)
}

#[test]
fn a_copy_larger_than_its_pieces_arrives_whole() -> Result<()> {
    let graph = Graph::new();
    graph.output("y@b", graph.input("x@a", F32, &[(1 << 20) + 3])?)?;
    check(&mut Rig::new()?, &graph, "a:copy a>b").map(drop)
}

#[test]
fn a_refused_op_falls_back_with_its_weight_and_says_why() -> Result<()> {
    let mut rig = Rig::new()?;
    rig.faulty[..2].iter().for_each(|device| device.refuse(|instruction| instruction.op == Op::MatMul));
    let bound = check(&mut rig, &layers(&["a"])?, "a:rms_norm a>c a>c c:matmul c>a a:silu a:add")?;
    let [fallback] = &bound.executable.info().fallbacks[..] else { panic!("one op falls back") };
    assert_eq!(fallback.ports, ["w0@a"]);
    let said = "matmul of f32 [4, 4], f32 [4, 4] runs on c, not on a: it was told to refuse matmul";
    assert_eq!(fallback.to_string(), said);

    rig.faulty[2].refuse(|_| true);
    let error = rig.session.compile(&layers(&["a"])?).unwrap_err();
    let reasons = ["a", "b", "c"].map(|device| format!("{device}: it was told to refuse matmul")).join("; ");
    assert_eq!(error.to_string(), format!("no device runs matmul of f32 [4, 4], f32 [4, 4]: {reasons}"));
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    Ok(())
}

#[test]
fn a_refused_write_takes_its_state_there_and_back() -> Result<()> {
    let graph = Graph::new();
    let cache = graph.state("cache", F32, &SQUARE)?;
    cache.set_rows(graph.input("rows", F32, &[2, SIDE])?, graph.input("ids", DType::I32, &[2])?)?;
    graph.output("y", cache.read()?.softmax()?)?;
    let mut rig = Rig::new()?;
    rig.faulty[0].refuse(|instruction| instruction.op == Op::SetRows);
    check(&mut rig, &graph, "a>b a>b a>b b:set_rows b>a a:softmax").map(drop)
}

#[test]
fn memory_is_known_before_it_is_allocated_and_a_run_takes_none() -> Result<()> {
    let (mut rig, graph) = (Rig::new()?, layers(&["a", "b", "a", "b"])?);
    let estimate = rig.session.estimate(&graph, by_name(&rig.session))?;
    assert!(rig.faulty.iter().all(|device| device.counts().allocations == 0));
    assert_eq!([estimate.memory[1].inputs, estimate.memory[1].outputs], [2 * BYTES as u64, BYTES as u64]);

    let mut bound = Bound::new(&mut rig.session, &graph)?;
    assert_eq!(bound.executable.info().memory, estimate.memory);
    rig.faulty.iter().for_each(|device| device.fail_allocations_after(Some(0)));
    bound.run(&mut rig.session)?;
    for (device, used) in rig.faulty.iter().zip(&estimate.memory) {
        assert_eq!(device.counts().held, used.inputs + used.states + used.outputs + used.working + used.staging);
    }
    Ok(())
}

#[test]
fn a_session_outlives_each_failed_allocation() -> Result<()> {
    let (small, large) = (layers(&["a", "b"])?, Graph::new());
    let x = large.input("x@a", F32, &[64, SIDE])?.silu()?.softmax()?;
    large.output("y", x.linear(large.input("w@b", F32, &SQUARE)?)?.softmax()?)?;
    for allowed in 0.. {
        let mut rig = Rig::new()?;
        let mut earlier = Bound::new(&mut rig.session, &small)?;
        rig.faulty[1].fail_allocations_after(Some(allowed));
        let Err(error) = Bound::new(&mut rig.session, &large) else {
            assert_eq!(allowed, 3, "working memory, staging and the weight");
            break;
        };
        assert!(error.kind() == ErrorKind::OutOfMemory && error.to_string().starts_with("b: "), "{error}");
        assert_eq!(earlier.run(&mut rig.session)?, on_the_reference(&small)?);
        rig.faulty[1].fail_allocations_after(None);
        assert_eq!(Bound::new(&mut rig.session, &large)?.run(&mut rig.session)?, on_the_reference(&large)?);
    }
    Ok(())
}

#[test]
fn a_device_that_is_lost_at_any_moment_is_named_and_the_others_go_on() -> Result<()> {
    let (all, others) = (layers(&["a", "b", "c", "b"])?, layers(&["a", "c"])?);
    for calls in 0.. {
        let mut rig = Rig::new()?;
        rig.faulty[1].lose_after(calls);
        let Err(error) = Bound::new(&mut rig.session, &all).and_then(|mut bound| bound.run(&mut rig.session)) else {
            assert!(calls > 20, "only {calls} moments were tested");
            break;
        };
        assert_eq!((error.kind(), &*error.to_string()), (ErrorKind::DeviceLost, "b: the device is lost"));
        // If the first run was still in flight, its failure is yet to be told.
        assert!(rig.session.synchronize().err().is_none_or(|earlier| earlier == error));
        assert_eq!(Bound::new(&mut rig.session, &others)?.run(&mut rig.session)?, on_the_reference(&others)?);
    }
    Ok(())
}

#[test]
fn dropping_a_session_waits_for_its_runs() -> Result<()> {
    let (Rig { mut session, .. }, graph) = (Rig::new()?, layers(&["a", "b"])?);
    let (mut bound, mut other) = (Bound::new(&mut session, &graph)?, Session::new(session.device())?);
    session.run(&mut bound.executable)?;
    drop(session);
    let values = other.read::<f32>(&bound.results[0])?;
    assert_eq!(Vec::from_iter(values.into_iter().map(f32::to_bits)), on_the_reference(&graph)?);
    Ok(())
}

#[test]
fn compiling_does_not_disturb_work_in_flight() -> Result<()> {
    let (mut rig, small, large) = (Rig::new()?, layers(&["a", "b"])?, Graph::new());
    let x = large.input("x@a", F32, &[64, SIDE])?.silu()?;
    large.output("y@b", x.linear(large.input("w@b", F32, &SQUARE)?)?.softmax()?)?;
    let mut bound = Bound::new(&mut rig.session, &small)?;
    rig.session.run(&mut bound.executable)?;
    rig.session.compile_placed(&large, by_name(&rig.session))?;
    let held = rig.faulty[1].counts().held;
    let values = rig.session.read::<f32>(&bound.results[0])?;
    assert_eq!(Vec::from_iter(values.into_iter().map(f32::to_bits)), on_the_reference(&small)?);
    assert_eq!(held - rig.faulty[1].counts().held, bound.executable.info().memory[1].working, "the old one is freed");
    Ok(())
}

#[test]
fn a_late_failure_reaches_the_next_read_whatever_comes_between() -> Result<()> {
    let graph = Graph::new();
    graph.output("y", graph.input("row", F32, &[1, SIDE])?.get_rows(graph.input("ids", DType::I32, &[2])?)?)?;
    let on_c = Graph::new();
    on_c.output("y@c", on_c.input("x@c", F32, &SQUARE)?.silu()?)?;
    for between in ["a run that fails at once", "a run that copies", "compiling"] {
        let Rig { mut session, faulty } = Rig::new()?;
        let (mut late, mut own) = (Bound::new(&mut session, &graph)?, Bound::new(&mut session, &on_c)?);
        let split = layers(&["b", "a"])?;
        let mut copies = (between == "a run that copies").then(|| Bound::new(&mut session, &split)).transpose()?;
        // An index is out of range, which only the work itself finds.
        session.run(&mut late.executable)?;
        if let Some(copies) = &mut copies {
            session.run(&mut copies.executable).unwrap_err();
        } else if between == "compiling" {
            Bound::new(&mut session, &split)?;
        } else {
            faulty[2].lose_after(0);
            session.run(&mut own.executable).unwrap_err();
        }
        let error = session.read::<f32>(&late.results[0]).expect_err(between);
        assert_eq!((error.kind(), session.synchronize()), (ErrorKind::Invalid, Ok(())), "{between}: {error}");
    }
    Ok(())
}

#[test]
fn a_profile_has_each_step_and_copy_with_its_device() -> Result<()> {
    let mut options = StreamOptions::default();
    options.profile = true;
    let mut rig = Rig::with_options(&options)?;
    let bound = check(&mut rig, &layers(&["a", "b"])?, TWO_LAYERS)?;
    let (profile, steps) = (rig.session.take_profile(), &bound.executable.info().steps);
    let expected = (0..2).flat_map(|run| steps.iter().map(move |step| (run, &step.device, &step.info)));
    assert!(profile.iter().map(|step| (step.run, &step.device, &step.info)).eq(expected), "{profile:#?}");
    assert!(profile.is_sorted_by_key(|step| step.time.start));
    Ok(())
}

#[test]
fn misuse_is_an_error_that_names_the_cause() -> Result<()> {
    fn says<T: std::fmt::Debug>(result: Result<T>, expected: &str) {
        let found = result.unwrap_err().to_string();
        assert!(found.contains(expected), "{found:?} does not say {expected:?}");
    }
    let (mut rig, graph, options) = (Rig::new()?, layers(&["a", "b", "a"])?, StreamOptions::default());
    let a = rig.session.device().clone();
    says(Session::with_devices(&[], &options), "at least one device");
    says(Session::with_devices(&[a.clone(), a.clone()], &options), "a is listed twice");
    says(Session::new(&a)?.compile_placed(&graph, by_name(&rig.session)), "on b, which is not in this session");

    let Bound { mut executable, results } = Bound::new(&mut rig.session, &graph)?;
    says(executable.bind("w1@b", &results[0]), "is on a, not on this session's b");
    // No slice has both of these.
    executable.bind("w0@a", &results[0])?;
    says(rig.session.run(&mut executable), "shares bytes");
    Ok(())
}

/// Square values, computed from weights and states that lie anywhere.
fn random_graph(rng: &mut Rng) -> Result<Graph> {
    let graph = Graph::new();
    let mut names = 0;
    let mut name = |rng: &mut Rng| {
        names += 1;
        format!("{names}{}", ["", "@a", "@b", "@c"][rng.usize(..4)])
    };
    let states = [graph.state(&name(rng), F32, &SQUARE)?, graph.state(&name(rng), F32, &SQUARE)?.permute(&[1, 0])?];
    let ids = graph.input(&name(rng), DType::I32, &[2])?;
    let mut values: Vec<Value> = vec![graph.input(&name(rng), F32, &SQUARE)?];
    for _ in 0..rng.usize(1..40) {
        let (x, y) =
            (values[rng.usize(values.len().saturating_sub(3)..values.len())], values[rng.usize(..values.len())]);
        let (state, start) = (states[rng.usize(..2)], rng.usize(..3));
        let value = match rng.u8(..12) {
            0 | 1 => x.linear(graph.input(&name(rng), F32, &SQUARE)?)?,
            2 => x.sub(y)?,
            3 => x.rms_norm(1e-3)?,
            4 => x.permute(&[1, 0])?,
            5 => x.slice(1, start..start + 2)?.linear(y.slice(1, 1..3)?)?.unary(UnaryOp::Tanh)?,
            6 => x.sum(start % 2)?.mul(y)?,
            7 => x.cast(DType::F16)?.softmax()?,
            8 => state.read()?,
            9 => state.assign(x).map(|()| y)?,
            10 => state.set_rows(x.get_rows(ids)?, ids).map(|()| y)?,
            _ => graph.output(&name(rng), x).map(|()| y)?,
        };
        values.push(value);
    }
    graph.output(&name(rng), values[values.len() - 1])?;
    Ok(graph)
}

#[test]
fn random_graphs_placements_and_refusals_give_the_bits_of_one_device() -> Result<()> {
    const OPS: [&str; 10] =
        ["matmul", "sub", "rms_norm", "tanh", "sum", "mul", "copy", "softmax", "get_rows", "set_rows"];
    let mut fallbacks = HashMap::<_, usize>::new();
    for seed in 0..400 {
        let (rng, mut rig) = (&mut Rng::with_seed(seed), Rig::new()?);
        let graph = random_graph(rng)?;
        let able = OPS.map(|_| rng.usize(..3));
        for (index, device) in rig.faulty.iter().enumerate() {
            let refused: Vec<_> = OPS.into_iter().zip(able).filter(|&(_, able)| able != index && rng.bool()).collect();
            device.refuse(move |instruction| refused.iter().any(|&(op, _)| op == instruction.op.name()));
        }
        let mut bound = Bound::new(&mut rig.session, &graph)?;
        assert!(bound.run(&mut rig.session)? == on_the_reference(&graph)?, "seed {seed}: {}", bound.steps());
        bound.executable.info().fallbacks.iter().for_each(|one| *fallbacks.entry(one.op.name()).or_default() += 1);
    }
    assert!(OPS.iter().all(|op| fallbacks[op] > 20), "too few fallbacks were tested: {fallbacks:?}");
    Ok(())
}

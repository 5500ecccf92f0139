//! Programs that no graph lowers to: writes in place, to parts of storages, and through views with gaps.

use super::*;
use crate::{Device, Registry, Session, Tensor};
use fastrand::Rng;
use tensorite_base::{BinaryOp, DType::F32, DeviceKind, Op, StreamOptions, TensorType, UnaryOp};
use tensorite_faulty::{FaultyBackend, FaultyDevice};
use tensorite_graph::Graph;
use tensorite_reference::ReferenceBackend;

/// The floats in a storage: enough that a replica may start past the first multiple of its alignment.
const LEN: usize = 200;
const STATES: usize = 3;

struct Everything;

impl Target for Everything {
    fn name(&self) -> &str {
        "everything"
    }

    fn is_software(&self) -> bool {
        false
    }

    fn supports(&self, _: &Instruction) -> Result<()> {
        Ok(())
    }
}

fn floats(shape: &[usize]) -> TensorType {
    TensorType::new(F32, shape).unwrap()
}

/// Rows that are dense, strided or transposed, anywhere in a storage.
fn random_view(rng: &mut Rng, storages: usize, shape: [usize; 2]) -> View {
    let mut view = View::contiguous(StorageId(rng.usize(..storages)), floats(&shape));
    let (step, gap) = (rng.usize(1..=2), rng.usize(..3));
    view.strides = match rng.u8(..3) {
        0 => view.strides,
        1 => [4 * (shape[1] * step + gap), 4 * step].into(),
        _ => [4 * step, 4 * (shape[0] * step + gap)].into(),
    };
    view.offset = 4 * rng.usize(..=LEN - view.span().len() / 4);
    view
}

fn random_program(rng: &mut Rng) -> Result<Program> {
    let mut program = Program::new();
    let states: Vec<_> = (0..STATES).map(|_| program.add_storage(StorageKind::External, 4 * LEN)).collect();
    while program.instructions().len() < 40 {
        if rng.u8(..10) == 0 {
            // A temporary starts out unspecified, so it is filled before any part of it is read.
            let temporary = program.add_tensor(StorageKind::Temporary, floats(&[LEN]))?;
            program.push(Op::Copy, &[View { storage: states[rng.usize(..STATES)], ..temporary }], temporary)?;
        }
        let (storages, shape) = (program.storages().len(), [rng.usize(..7), rng.usize(1..9)]);
        let [a, b, other] = [(); 3].map(|()| random_view(rng, storages, shape));
        let output = if rng.u8(..4) == 0 { a } else { other };
        // Operands that overlap in a forbidden way are refused, and others are drawn.
        let _ = match rng.u8(..4) {
            0 => program.push(Op::Copy, &[a], output),
            1 => program.push(Op::Unary(UnaryOp::Affine { scale: 0.5, bias: rng.f32() }), &[a], output),
            2 => program.push(Op::RmsNorm { eps: 0.1 }, &[a], output),
            _ => program.push(Op::Binary(BinaryOp::Sub), &[a, b], output),
        };
    }
    Ok(program)
}

/// The bits of the states after two runs, and how many copies a run makes.
fn run(program: &Program, devices: &[Device], homes: &[Device]) -> Result<(Vec<u32>, usize)> {
    let graph = Graph::new();
    (0..STATES).try_for_each(|state| graph.state(&state.to_string(), F32, &[LEN]).map(drop))?;
    let mut lowered = graph.lower()?;
    (lowered.program, lowered.externals) = (program.clone(), (0..STATES).collect());

    let mut session = Session::with_devices(devices, &StreamOptions::default())?;
    let mut executable =
        session.compile_lowered(lowered, |port| Some(homes[port.name.parse::<usize>().ok()?].clone()))?;
    let mut states = Vec::new();
    for (state, home) in homes.iter().enumerate() {
        let values: Vec<_> = (0..LEN).map(|index| (state * LEN + index) as f32).collect();
        states.push(Tensor::from_slice(home, &[LEN], &values)?);
        executable.bind(&state.to_string(), &states[state])?;
    }
    (0..2).try_for_each(|_| session.run(&mut executable))?;
    let values = states.iter().map(|state| session.read::<f32>(state)).collect::<Result<Vec<_>>>()?;
    let copies = executable.info().steps.iter().filter(|step| step.source.is_some()).count();
    Ok((values.concat().into_iter().map(f32::to_bits).collect(), copies))
}

#[test]
fn random_programs_give_the_bits_of_one_device() -> Result<()> {
    let mut copies = 0;
    for seed in 0..300 {
        let rng = &mut Rng::with_seed(seed);
        let program = random_program(rng)?;
        let faulty = ["a", "b", "c"].map(|name| FaultyDevice::new(name, DeviceKind::Gpu, 1 << 20));
        for device in &faulty[..2] {
            // A slice shifts its views, so a refusal may depend on their shapes but not on their offsets.
            let refused = rng.u64(..) & rng.u64(..);
            device.refuse(move |instruction| (refused >> (instruction.output.shape.elements() % 64)) & 1 == 1);
        }
        let mut registry = Registry::default();
        registry.register(FaultyBackend(faulty.into()));
        let devices = registry.devices().to_vec();
        registry.register(ReferenceBackend::new());
        let reference = vec![registry.device("reference")?; STATES];

        let homes: Vec<_> = (0..STATES).map(|_| devices[rng.usize(..3)].clone()).collect();
        let (split, whole) = (run(&program, &devices, &homes)?, run(&program, &reference[..1], &reference)?);
        assert!(split.0 == whole.0 && whole.1 == 0, "seed {seed}:\n{program}");
        copies += split.1;
    }
    assert!(copies > 3000, "only {copies} copies were tested");
    Ok(())
}

#[test]
fn a_program_that_stays_on_one_device_is_unchanged() -> Result<()> {
    let program = random_program(&mut Rng::with_seed(0))?;
    let found = partition(&program, &[Home { device: 1, attracts: false }; STATES], &[Everything, Everything])?;
    assert!(matches!(&found.tasks[..], [Task::Run { device: 1, slice, .. }] if *slice == program), "{found:?}");
    assert_eq!(found.staging, [0, 0]);
    Ok(())
}

/// Many pieces and many readers of all of them make a careless partition quadratic, and this test endless.
#[test]
fn the_work_grows_with_the_program_and_staging_does_not() -> Result<()> {
    const PIECES: usize = 20_000;
    let mut program = Program::new();
    let weights = [(); 2].map(|()| program.add_tensor(StorageKind::External, floats(&[1])).unwrap());
    let pieces = program.add_tensor(StorageKind::Temporary, floats(&[PIECES]))?;
    let mut x = weights[0];
    for index in 0..PIECES {
        let next = program.add_tensor(StorageKind::Temporary, floats(&[1]))?;
        program.push(Op::Binary(BinaryOp::Add), &[x, weights[index % 2]], next)?;
        program.push(Op::Copy, &[next], View { storage: pieces.storage, offset: 4 * index, ..next })?;
        x = next;
    }
    for _ in 0..PIECES {
        program.push(Op::Softmax, &[pieces], pieces)?;
    }
    let homes = [0, 1].map(|device| Home { device, attracts: true });
    let found = partition(&program, &homes, &[Everything, Everything])?;
    assert!((2 * PIECES..3 * PIECES).contains(&found.tasks.len()), "{} tasks", found.tasks.len());
    assert!(found.staging.iter().all(|&bytes| bytes < 4 * PIECES + 2048), "{:?}", found.staging);
    Ok(())
}

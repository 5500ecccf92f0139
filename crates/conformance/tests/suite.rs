//! The suite passes a right device, and fails each kind of wrong one.

use std::{any::Any, sync::Arc};
use tensorite_base::*;
use tensorite_conformance::{Options, Outcome, Summary, run};
use tensorite_graph::{Expander, Graph};
use tensorite_reference::ReferenceBackend;

fn reference() -> Arc<dyn Device> {
    ReferenceBackend::new().devices().unwrap().remove(0)
}

/// The counts of a quick run, and its failures.
fn check(device: &dyn Device, op: Option<&str>) -> Result<(Summary, Vec<String>)> {
    let (mut options, mut failures) = (Options::default(), Vec::new());
    (options.op, options.quick) = (op.map(String::from), true);
    let summary = run(device, &options, |case| {
        if let Outcome::Failed(message) = &case.outcome {
            failures.push(format!("{}: {message}", case.name));
        }
    })?;
    Ok((summary, failures))
}

#[test]
fn the_reference_passes() {
    let (summary, failures) = check(&*reference(), None).unwrap();
    assert_eq!(failures, [""; 0]);
    assert!(summary.passed > 500 && summary.unsupported == 0, "{summary:?}");
}

#[test]
fn an_unknown_op_is_refused_with_the_names() {
    let message = check(&*reference(), Some("matmull")).unwrap_err().to_string();
    assert!(message.contains("\"matmull\"") && message.contains("matmul, max"), "{message}");
}

/// A run of the reference, for a fault to tamper with.
struct Run<'a> {
    program: &'a Program,
    bindings: &'a [Binding],
    options: &'a StreamOptions,
    /// How many runs the stream has made.
    count: usize,
}

impl Run<'_> {
    fn honestly(&self) -> Result<()> {
        self.instead(|instruction| Some(instruction.clone()))
    }

    /// Runs the program with its instructions changed, left out or added to.
    fn instead<I: IntoIterator<Item = Instruction>>(&self, change: impl FnMut(&Instruction) -> I) -> Result<()> {
        let mut program = Program::new();
        self.program.storages().iter().for_each(|storage| _ = program.add_storage(storage.kind, storage.bytes));
        for Instruction { op, inputs, output } in self.program.instructions().iter().flat_map(change) {
            program.push(op, &inputs, output)?;
        }
        let mut stream = reference().open_stream(self.options)?;
        let plan = stream.compile(&program)?;
        stream.run(&*plan, self.bindings)
    }

    fn last(&self) -> &Instruction {
        self.program.instructions().last().unwrap()
    }

    /// Flips bits of the byte at some distance from an external view's start.
    fn flip(&self, view: &View, distance: isize, bits: u8) -> Result<()> {
        let Binding { buffer, offset } =
            &self.bindings[self.program.externals().position(|id| id == view.storage).unwrap()];
        let (at, mut byte) = ((offset + view.offset).strict_add_signed(distance), [0]);
        buffer.read(at, &mut byte)?;
        buffer.write(at, &[byte[0] ^ bits])
    }

    /// Runs, then flips bits of the last output if the condition holds.
    fn then_flip(&self, condition: bool, distance: isize, bits: u8) -> Result<()> {
        self.honestly()?;
        if condition { self.flip(&self.last().output, distance, bits) } else { Ok(()) }
    }
}

type Fault = fn(&Run) -> Result<()>;

struct Faulty(DeviceInfo, Fault);
struct FaultyStream(StreamOptions, Fault, usize);
struct FaultyPlan(Program, PlanInfo);

impl Device for Faulty {
    fn info(&self) -> &DeviceInfo {
        &self.0
    }

    fn supports(&self, instruction: &Instruction) -> Result<()> {
        if instruction.op.name() == "log" { Err(Error::unsupported("no logarithms")) } else { Ok(()) }
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Buffer>> {
        reference().allocate(bytes)
    }

    fn open_stream(&self, options: &StreamOptions) -> Result<Box<dyn Stream>> {
        Ok(Box::new(FaultyStream(options.clone(), self.1, 0)))
    }
}

impl Plan for FaultyPlan {
    fn info(&self) -> &PlanInfo {
        &self.1
    }
}

impl Stream for FaultyStream {
    fn compile(&mut self, program: &Program) -> Result<Box<dyn Plan>> {
        Ok(Box::new(FaultyPlan(program.clone(), PlanInfo::default())))
    }

    fn run(&mut self, plan: &dyn Plan, bindings: &[Binding]) -> Result<()> {
        let FaultyPlan(program, _) = (plan as &dyn Any).downcast_ref().unwrap();
        self.2 += 1;
        self.1(&Run { program, bindings, options: &self.0, count: self.2 })
    }

    fn threads(&self) -> usize {
        self.0.threads.map_or(1, usize::from)
    }
}

fn failures(op: &str, fault: Fault) -> Vec<String> {
    check(&Faulty(reference().info().clone(), fault), Some(op)).unwrap().1
}

#[test]
fn each_kind_of_fault_is_named() {
    let faults: [(&str, Fault, &str); 12] = [
        // 64 units in the last place.
        (
            "silu",
            |run| run.then_flip(true, 0, 0x40),
            "silu f32 [15]: instruction 0, silu to %1 f32 [15]: at [0]: found",
        ),
        ("neg", |run| run.instead(|_| None), "found NaN, expected"),
        ("neg", |run| run.then_flip(true, run.last().output.span().len() as isize, 1), "0 bytes past the end of %1"),
        ("neg", |run| run.then_flip(true, -1, 1), "1 bytes before the start of %1"),
        ("copy", |run| run.then_flip(!run.last().output.has_dense_rows(), 4, 1), "in a gap of the output"),
        ("abs", |run| run.honestly().and(run.flip(&run.last().inputs[0], 0, 1)), "byte 0 of the input %0"),
        ("exp", |run| run.then_flip(run.count % 2 == 0, 0, 1), "run again: byte 0 of %1 differs"),
        ("exp", |run| run.then_flip(run.options.threads == 7.try_into().ok(), 0, 1), "threads = 7: byte 0"),
        ("get_rows", |run| run.honestly().or(Ok(())), "no error came"),
        ("set_rows", |run| run.then_flip(true, 0, 1), "bound 0"),
        ("sqrt", |_| Err(Error::unsupported("it said that it could")), "it said that it could"),
        ("top_k", |_| panic!("a kernel's bug"), "panicked: a kernel's bug"),
    ];
    for (op, fault, wanted) in faults {
        let found = failures(op, fault);
        assert!(found.iter().any(|message| message.contains(wanted)), "no {wanted:?} in {found:#?}");
    }
}

#[test]
fn a_device_whose_threads_change_bits_is_still_held_to_the_bounds_and_to_its_own_runs() {
    let mut info = reference().info().clone();
    info.capabilities.push((DeviceInfo::THREADS_CHANGE_BITS.into(), "maybe".into()));
    // The last bit of an `f32` is within the bound, unlike that of a narrower type.
    fn is_hit(run: &Run) -> bool {
        let output = run.last().output;
        run.options.threads == 7.try_into().ok() && output.dtype == DType::F32 && !output.is_empty()
    }
    let faults: [(Fault, Option<&str>); 3] = [
        (|run| run.then_flip(is_hit(run), 0, 1), None),
        (|run| run.then_flip(is_hit(run), 2, 0x40), Some("threads = 7: instruction 0")),
        (|run| run.then_flip(run.count % 2 == 0, 0, 1), Some("run again: byte 0")),
    ];
    for (fault, wanted) in faults {
        let (_, found) = check(&Faulty(info.clone(), fault), Some("exp")).unwrap();
        let is_wanted = |wanted| found.iter().any(|message| message.contains(wanted));
        assert!(wanted.map_or(found.is_empty(), is_wanted), "{wanted:?}: {found:#?}");
    }
}

#[test]
fn a_declined_case_is_no_failure() {
    let (summary, _) = check(&Faulty(reference().info().clone(), |_| panic!()), Some("log")).unwrap();
    assert!(summary.unsupported > 0 && summary.passed + summary.failed == 0, "{summary:?}");
}

#[test]
fn one_wrong_bit_of_one_weight_fails_in_every_format() {
    let found = failures("matmul", |run| {
        // Byte 16 is a code in every block format, and the low byte of a value in the 16-bit ones.
        let w = run.last().inputs[1];
        if w.shape.len() != 2 || w.shape[0] != 80 {
            return run.honestly();
        }
        run.flip(&w, 16, 1).and(run.honestly()).and(run.flip(&w, 16, 1))
    });
    for dtype in DType::ALL.iter().filter(|dtype| dtype.is_quantized() || dtype.block_bytes() == 2) {
        assert!(found.iter().any(|message| message.contains(&format!("by {dtype} [80"))), "{dtype}: {found:#?}");
    }
}

#[test]
fn only_weights_past_f16_may_be_refused_and_only_by_naming_the_limit() {
    let faults: [(Fault, bool); 3] = [
        (|_| Err(Error::unsupported("a weight is above 65,504")), true),
        (|_| Err(Error::unsupported("no")), false),
        (|_| Err(Error::invalid("a weight is above 65,504")), false),
    ];
    for (fault, is_clear) in faults {
        let found = failures("matmul", fault);
        assert_eq!(found.iter().all(|message| !message.contains("a loaded bf16 weight above")), is_clear);
        assert!(found.iter().any(|message| message.contains("sums past the range of f16")));
    }
}

#[test]
fn a_fusion_that_loses_an_overwrite_fails() {
    let found = failures("fusion", |run| {
        let in_place = |i: &Instruction| matches!(i.op, Op::Unary(UnaryOp::Affine { .. })) && i.inputs[0] == i.output;
        let is_temporary = |view: &View| run.program.storages()[view.storage.0].kind == StorageKind::Temporary;
        run.instead(|i| (!(run.options.fuse && in_place(i) && is_temporary(&i.output))).then(|| i.clone()))
    });
    assert!(found.iter().any(|message| message.contains("quantized, twisted")), "{found:#?}");
    assert!(found.iter().all(|message| !message.contains("unfused")), "{found:#?}");
}

/// The bounds alone would pass many of these.
#[test]
fn a_fusion_whose_products_are_one_percent_off_fails() {
    let device = Faulty(reference().info().clone(), |run| {
        run.instead(|own| {
            let (op, output) = (Op::Unary(UnaryOp::Affine { scale: 1.01, bias: 0.0 }), own.output);
            let is_hit = run.options.fuse && matches!(own.op, Op::MatMul | Op::ExpertMatMul);
            [own.clone()].into_iter().chain(is_hit.then(|| Instruction { op, inputs: vec![output], output }))
        })
    });
    let (mut options, mut outcomes) = (Options::default(), Vec::new());
    (options.op, options.quick) = (Some("fusion".into()), true);
    run(&device, &options, |case| outcomes.push((case.name.clone(), case.outcome.clone()))).unwrap();
    // A chain need not have a product, and a norm undoes the error.
    outcomes.retain(|(name, _)| name.contains("quantized") && !name.contains("chain") || name.contains("convolution"));
    assert!(outcomes.len() > 20 && outcomes.iter().all(|own| matches!(own.1, Outcome::Failed(_))), "{outcomes:#?}");
}

#[test]
fn a_fused_run_is_held_to_the_unfused_one_where_the_bounds_are_wide() {
    let found = failures("fusion", |run| {
        let last_product = run.program.instructions().iter().rfind(|own| own.op == Op::MatMul);
        run.instead(|own| {
            let (op, output) = (Op::Unary(UnaryOp::Affine { scale: 1.01, bias: 0.0 }), own.output);
            let is_hit = run.options.fuse && Some(own) == last_product;
            [own.clone()].into_iter().chain(is_hit.then(|| Instruction { op, inputs: vec![output], output }))
        })
    });
    let caught = found.iter().filter(|message| message.contains("quantized") && message.contains("fusion changes it"));
    assert!(caught.count() >= 3, "{found:#?}");
}

/// Runs each op that has an expansion as that, and its pieces likewise.
fn by_expansions(run: &Run) -> Result<()> {
    let (mut expander, mut lowered) = (Expander::new(run.program), Graph::new().lower()?);
    let (mut waiting, mut pieces) = (Vec::from_iter(run.program.instructions().iter().rev().cloned()), Vec::new());
    while let Some(instruction) = waiting.pop() {
        match expander.expand(&instruction)? {
            Some(own) => waiting.extend(own.into_iter().rev()),
            None => pieces.push(instruction),
        }
    }
    lowered.program = run.program.clone();
    expander.finish(&mut lowered, &pieces)?;
    let mut bindings = run.bindings.to_vec();
    for (_, bytes) in &lowered.constants {
        let buffer = reference().allocate(bytes.len())?;
        buffer.write(0, bytes)?;
        bindings.push(buffer.into());
    }
    Run { program: &lowered.program, bindings: &bindings, ..*run }.honestly()
}

#[test]
fn expansions_pass_the_cases_of_their_ops() {
    for op in ["softplus", "rope", "attention", "short_convolution", "linear_recurrence", "delta_rule"] {
        assert_eq!(failures(op, by_expansions), [""; 0]);
    }
}

/// Errors add up along a backward pass, and the bounds must still mean something at its end.
#[test]
fn a_gradient_that_is_two_percent_off_fails() {
    fn inflate<const OUTPUT: usize>(run: &Run) -> Result<()> {
        run.honestly()?;
        let outputs: Vec<_> =
            run.program.externals().zip(run.bindings).filter(|own| run.program.writes(own.0)).collect();
        let (id, Binding { buffer, offset }) = outputs[OUTPUT % outputs.len()];
        let mut bytes = vec![0; run.program.storages()[id.0].bytes];
        buffer.read(*offset, &mut bytes)?;
        bytes.as_chunks_mut().0.iter_mut().for_each(|own| *own = (f32::from_le_bytes(*own) * 1.02).to_le_bytes());
        buffer.write(*offset, &bytes)
    }
    let mut options = Options::default();
    options.op = Some("gradient".into());
    for fault in [inflate::<0> as Fault, inflate::<1>, inflate::<2>] {
        let is_caught = |outcome: &Outcome| matches!(outcome, Outcome::Failed(message) if message.contains("bound"));
        let summary = run(&Faulty(reference().info().clone(), fault), &options, |case| {
            assert!(is_caught(&case.outcome), "{}", case.name)
        });
        assert!(summary.unwrap().failed > 40);
    }
}

#[test]
fn the_threads_that_share_a_gpu_report_each_case_once() {
    let on = |kind| {
        let faulty = Faulty(DeviceInfo::new("faulty", "", kind), |run| run.then_flip(true, 3, 0x40));
        let (summary, mut failures) = check(&faulty, Some("add")).unwrap();
        failures.sort();
        (summary, failures)
    };
    let alone = on(DeviceKind::Software);
    assert!(alone.0.failed > 5, "{alone:?}");
    assert_eq!(on(DeviceKind::Gpu), alone);
}

//! A back end that overrides every method, notes each call, and fails or panics where it is told to.

use crate::Plugin;
use crate::export::{Export, table};
use std::cell::{Cell, RefCell};
use std::{any::Any, sync::Arc, time::Duration};
use tensorite_base::*;

thread_local! {
    pub(super) static CALLS: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
    /// The call that goes wrong, with its error, or with none to panic.
    pub(super) static FAULT: Cell<Option<(&'static str, Option<ErrorKind>)>> = const { Cell::new(None) };
    /// Where streams keep their interrupts, which is for longer than they should.
    pub(super) static INTERRUPT: RefCell<Option<Interrupt>> = const { RefCell::new(None) };
}

fn note(call: String) -> Result<()> {
    CALLS.with_borrow_mut(|calls| calls.push(call.clone()));
    match FAULT.get().filter(|(name, _)| call.starts_with(name)) {
        Some((name, Some(kind))) => Err(Error::new(kind, format!("{name} fails:\0 ü"))),
        Some((name, None)) => panic!("in {name}"),
        None => Ok(()),
    }
}

/// Plays every part.
pub(super) struct Probe {
    part: &'static str,
    device: DeviceInfo,
    plan: PlanInfo,
}

impl Probe {
    pub(super) fn new(part: &'static str) -> Self {
        let mut device = DeviceInfo::new("probe0", "зонд", DeviceKind::IntegratedGpu);
        device.capabilities = vec![("a".into(), "1".into()), ("empty".into(), String::new())];
        let (mut plan, mut step) = (PlanInfo::default(), StepInfo::default());
        (step.label, step.bytes, step.integer_ops, step.float_ops) = ("step".into(), 1, 2, u64::MAX);
        step.instructions = vec![0, 3];
        (plan.steps, plan.memory) = (vec![step, StepInfo::default()], 77);
        Self { part, device, plan }
    }

    /// The probe, behind both sides of the ABI.
    pub(super) fn exported() -> Result<Plugin> {
        // SAFETY: this is what an entry point gives.
        unsafe { Plugin::open(table::<Self>().cast()) }
    }
}

impl Export for Probe {
    fn backend() -> Box<dyn Backend> {
        _ = note("new".into());
        Box::new(Self::new("back end"))
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        _ = note(format!("drop {}", self.part));
    }
}

extern "C" fn extra() {
    _ = note("extra".into());
}

impl Backend for Probe {
    fn name(&self) -> &str {
        "probe"
    }

    fn guid(&self) -> Guid {
        Guid::from_u128(0x0001_0203_0405_0607_0809_0a0b_0c0d_0e0f)
    }

    fn score(&self) -> u32 {
        u32::MAX
    }

    fn devices(&self) -> Result<Vec<Arc<dyn Device>>> {
        note("devices".into()).map(|()| vec![Arc::new(Self::new("device")) as _])
    }

    fn function(&self, name: &str) -> Option<ExtraFunction> {
        note(format!("function {name}")).ok().map(|()| extra as _)
    }
}

impl Device for Probe {
    fn info(&self) -> &DeviceInfo {
        &self.device
    }

    fn supports(&self, instruction: &Instruction) -> Result<()> {
        note(format!("supports {instruction:?}"))
    }

    fn memory(&self) -> Option<DeviceMemory> {
        note("memory".into()).ok().map(|()| DeviceMemory::new(5, 1 << 40))
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Buffer>> {
        note(format!("allocate {bytes}")).map(|()| Arc::new(Self::new("buffer")) as _)
    }

    fn host_memory(&self) -> Option<&dyn HostMemory> {
        Some(&Lender)
    }

    fn open_stream(&self, options: &StreamOptions) -> Result<Box<dyn Stream>> {
        note(format!("open_stream {options:?}")).map(|()| Box::new(Self::new("stream")) as _)
    }
}

struct Lender;

impl HostMemory for Lender {
    fn allocate(&self, bytes: usize) -> Result<HostBytes> {
        note(format!("lend {bytes}")).map(|()| Box::new(vec![7u8; bytes]) as _)
    }
}

impl Buffer for Probe {
    fn size(&self) -> usize {
        64
    }

    fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        note(format!("write {offset} {bytes:?}"))
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        note(format!("read {offset}")).map(|()| bytes.fill(9))
    }

    fn load_weight(&self, offset: usize, ty: TensorType, source: &dyn Source) -> Result<()> {
        let mut piece = [0; 2];
        std::thread::scope(|scope| scope.spawn(|| source.read_at(3, &mut piece)).join().unwrap())?;
        note(format!("load_weight {offset} {ty} {piece:?}"))
    }
}

impl Plan for Probe {
    fn info(&self) -> &PlanInfo {
        &self.plan
    }
}

impl Stream for Probe {
    fn compile(&mut self, program: &Program) -> Result<Box<dyn Plan>> {
        note(format!("compile {program:?}")).map(|()| Box::new(Self::new("plan")) as _)
    }

    fn estimate(&mut self, program: &Program) -> Result<PlanInfo> {
        note(format!("estimate {program:?}")).map(|()| self.plan.clone())
    }

    fn run(&mut self, plan: &dyn Plan, bindings: &[Binding]) -> Result<()> {
        if INTERRUPT.with_borrow_mut(|interrupt| interrupt.as_mut().is_some_and(|interrupt| interrupt())) {
            return Err(Error::new(ErrorKind::Interrupted, "stopped"));
        }
        let first_use = |of: &Binding| bindings.iter().position(|other| Arc::ptr_eq(&of.buffer, &other.buffer));
        let bindings: Vec<_> = bindings.iter().map(|binding| (first_use(binding), binding.offset)).collect();
        note(format!("run {} {bindings:?}", (plan as &dyn Any).is::<Self>()))
    }

    fn synchronize(&mut self) -> Result<()> {
        note("synchronize".into())
    }

    fn set_interrupt(&mut self, interrupt: Option<Interrupt>) {
        _ = note(format!("set_interrupt {}", interrupt.is_some()));
        INTERRUPT.set(interrupt);
    }

    fn threads(&self) -> usize {
        note("threads".into()).map_or(0, |()| 3)
    }

    fn step_times(&self) -> &[StepTime] {
        const { &[StepTime { start: Duration::new(5, 1), duration: Duration::from_nanos(7) }] }
    }

    fn measure_limits(&mut self) -> Result<Limits> {
        let mut limits = Limits::default();
        (limits.bytes_per_second, limits.integer_ops_per_second, limits.float_ops_per_second) = (0.1, 0.2, 0.3);
        note("measure_limits".into()).map(|()| limits)
    }
}

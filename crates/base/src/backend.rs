//! What a back end implements.

use crate::{Error, Guid, Instruction, Program, Result, TensorType};
use std::{any::Any, num::NonZeroUsize, ops::DerefMut, sync::Arc, time::Duration};

/// A family of devices that share kernels, such as the CPU or CUDA.
pub trait Backend: Send + Sync {
    /// A name for people, such as `cpu`. Programs compare [`guid`](Self::guid)s.
    fn name(&self) -> &str;

    /// The back end's identity.
    fn guid(&self) -> Guid;

    /// How well this build suits this machine. Among back ends of one GUID the highest score wins, and zero means
    /// that it cannot run here.
    fn score(&self) -> u32 {
        1
    }

    /// The devices of this machine. The error says why the back end cannot run here.
    fn devices(&self) -> Result<Vec<Arc<dyn Device>>>;

    /// An extra C function that only this back end has. Check the GUID, then cast it to its documented type.
    fn function(&self, _name: &str) -> Option<ExtraFunction> {
        None
    }
}

/// The address of a C function of any type. It is valid for as long as its back end lives.
pub type ExtraFunction = unsafe extern "C" fn();

/// What sort of thing a device is. Later kinds are preferred when the user names none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum DeviceKind {
    /// Slow by design: an oracle or an emulator.
    Software,
    /// The host's processor.
    Cpu,
    /// A GPU that shares the host's memory.
    IntegratedGpu,
    /// A GPU with memory of its own.
    Gpu,
}

/// A device, described.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The name that selects it, such as `cpu` or `cuda0`.
    pub name: String,
    /// What it is, for people.
    pub description: String,
    /// What sort of thing it is.
    pub kind: DeviceKind,
    /// What the kernels may use, such as `("isa", "avx2")`.
    pub capabilities: Vec<(String, String)>,
}

impl DeviceInfo {
    /// The capability of a device that multiplies in 16 bits, as tensor cores do. [`Op::MatMul`] and
    /// [`Op::Attention`] say what it may round.
    ///
    /// [`Op::MatMul`]: crate::Op::MatMul
    /// [`Op::Attention`]: crate::Op::Attention
    pub const HALF_PRODUCTS: &str = "half_products";

    /// The capability of a device that may round a product's input to `bf16` if the weights are that too.
    pub const BF16_PRODUCTS: &str = "bf16_products";

    /// The capability of a device that rounds a product's input as ggml's CPU code does. [`Op::MatMul`] says how.
    ///
    /// [`Op::MatMul`]: crate::Op::MatMul
    pub const HALF_SCALES: &str = "half_scales";

    /// The capability of a device whose results may differ in their last bits with the number of threads.
    pub const THREADS_CHANGE_BITS: &str = "threads_change_bits";

    /// The capability of a device whose buffers may be smaller than its memory: the most bytes that one can have.
    pub const LARGEST_BUFFER: &str = "largest_buffer";

    /// The value of a capability, if it lists that one.
    pub fn capability(&self, name: &str) -> Option<&str> {
        self.capabilities.iter().find(|(listed, _)| listed == name).map(|(_, value)| value.as_str())
    }

    /// What it gives as [`LARGEST_BUFFER`](Self::LARGEST_BUFFER), if anything.
    pub fn largest_buffer(&self) -> Option<usize> {
        self.capability(Self::LARGEST_BUFFER)?.parse().ok()
    }

    /// A description with no capabilities.
    pub fn new(name: impl Into<String>, description: impl Into<String>, kind: DeviceKind) -> Self {
        Self { name: name.into(), description: description.into(), kind, capabilities: Vec::new() }
    }
}

/// A device's memory at one moment, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceMemory {
    /// What could be allocated now.
    pub free: u64,
    /// All that this process may use.
    pub total: u64,
}

impl DeviceMemory {
    /// `free` bytes of `total`.
    pub fn new(free: u64, total: u64) -> Self {
        Self { free, total }
    }
}

/// Something that holds tensors and runs programs.
pub trait Device: Send + Sync {
    /// What the device is.
    fn info(&self) -> &DeviceInfo;

    /// Whether the device runs this well-formed instruction; the error says why not. It depends on nothing else.
    fn supports(&self, instruction: &Instruction) -> Result<()>;

    /// How much memory there is, if the device can tell.
    fn memory(&self) -> Option<DeviceMemory> {
        None
    }

    /// A buffer of zeros. They are in place, for every stream, when it returns.
    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Buffer>>;

    /// Where to get memory of the host that the device reaches directly, if that makes copies faster.
    fn host_memory(&self) -> Option<&dyn HostMemory> {
        None
    }

    /// A new queue of work. Streams of one device may be used from different threads at once.
    fn open_stream(&self, options: &StreamOptions) -> Result<Box<dyn Stream>>;
}

/// Gives out memory of the host that [`Buffer::read`] and [`Buffer::write`] reach with no copy in between.
pub trait HostMemory {
    /// Zeros, which may outlive the device. Such memory is scarce, so use ordinary memory after an error.
    fn allocate(&self, bytes: usize) -> Result<HostBytes>;
}

/// Bytes that stay at one address until they are dropped.
pub type HostBytes = Box<dyn DerefMut<Target = [u8]> + Send + Sync>;

/// Bytes that can be fetched piece by piece, so that loading a weight never needs a whole second copy of it.
pub trait Source: Sync {
    /// Fills `into` with the bytes that start at `offset`.
    fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()>;
}

impl Source for &[u8] {
    fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let (wanted, len) = (into.len(), self.len());
        let bytes = self.get(offset..).and_then(|rest| rest.get(..wanted));
        into.copy_from_slice(
            bytes.ok_or_else(|| Error::invalid(format!("no {wanted} bytes at {offset} among {len}")))?,
        );
        Ok(())
    }
}

/// Memory on a device. Reads and writes always see the standard layout, however the device keeps the bytes.
pub trait Buffer: Any + Send + Sync {
    /// The size in bytes.
    fn size(&self) -> usize;

    /// Copies bytes in. Every read and run that starts after it returns, on any stream, sees them.
    fn write(&self, offset: usize, bytes: &[u8]) -> Result<()>;

    /// Copies bytes out.
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()>;

    /// Copies in a whole tensor that programs will read many times, which the device may pack for its kernels. Like
    /// [`write`](Self::write), it is complete when it returns.
    fn load_weight(&self, offset: usize, ty: TensorType, source: &dyn Source) -> Result<()> {
        const PIECE: usize = 1 << 20;
        let bytes = ty.bytes()?;
        let mut piece = vec![0; bytes.min(PIECE)];
        (0..bytes).step_by(PIECE).try_for_each(|start| {
            let piece = &mut piece[..PIECE.min(bytes - start)];
            source.read_at(start, piece)?;
            self.write(offset.saturating_add(start), piece)
        })
    }
}

/// The bytes that stand for an external storage during a run.
#[derive(Clone)]
pub struct Binding {
    /// A buffer of the stream's device.
    pub buffer: Arc<dyn Buffer>,
    /// Where the storage starts in it: a multiple of [`ALIGNMENT`](Self::ALIGNMENT).
    pub offset: usize,
}

impl Binding {
    /// Enough for the widest element. Kernels are fastest at multiples of 64.
    pub const ALIGNMENT: usize = 16;
}

impl From<Arc<dyn Buffer>> for Binding {
    fn from(buffer: Arc<dyn Buffer>) -> Self {
        Self { buffer, offset: 0 }
    }
}

/// How a stream works.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StreamOptions {
    /// Threads on the host, the caller's included. By default, as many as affinity and quotas allow.
    pub threads: Option<NonZeroUsize>,
    /// Whether instructions may be fused. On by default.
    pub fuse: bool,
    /// Whether to time each step, for [`Stream::step_times`].
    pub profile: bool,
}

impl Default for StreamOptions {
    fn default() -> Self {
        Self { threads: None, fuse: true, profile: false }
    }
}

/// One kernel launch of a plan.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct StepInfo {
    /// The ops that it fuses, with the sizes that matter.
    pub label: String,
    /// The bytes of weights and activations that it must read and write. Attention's depend on data and count 0.
    pub bytes: u64,
    /// Multiplications and additions in products with quantized weights.
    pub integer_ops: u64,
    /// Multiplications and additions in products with float weights.
    pub float_ops: u64,
    /// The instructions that it stands for, as ascending indices into the program. A back end may leave them out.
    pub instructions: Vec<usize>,
}

/// A plan, described.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct PlanInfo {
    /// The steps, in order.
    pub steps: Vec<StepInfo>,
    /// The memory that a run needs beside its bindings: temporaries and the kernels' scratch. The plans of one
    /// stream share it.
    pub memory: usize,
}

/// A program, compiled by one stream for that stream.
pub trait Plan: Any + Send {
    /// What a run does and needs.
    fn info(&self) -> &PlanInfo;
}

/// When a step ran.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StepTime {
    /// From the start of the run.
    pub start: Duration,
    /// How long it took.
    pub duration: Duration,
}

/// The most that a stream's hardware can do, measured.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Limits {
    /// Bytes read from memory in a second.
    pub bytes_per_second: f64,
    /// 8-bit multiplications and additions in a second.
    pub integer_ops_per_second: f64,
    /// Float multiplications and additions in a second.
    pub float_ops_per_second: f64,
}

/// Says whether to give up the run in progress. It is called only on the thread that called [`Stream::run`].
pub type Interrupt = Box<dyn FnMut() -> bool + Send>;

/// A queue of work on a device. Its runs execute in order, each after the one before has ended, and so its plans
/// share their working memory: it holds what the largest needs, not the sum.
pub trait Stream: Send {
    /// Fuses, orders and places a program, and reserves the memory that running it needs.
    ///
    /// It may be called while work is in flight, so working memory that it replaces must outlive that work.
    fn compile(&mut self, program: &Program) -> Result<Box<dyn Plan>>;

    /// What [`compile`](Self::compile) would report, without reserving the memory. The default does compile, which
    /// suits a back end that reserves nothing then.
    fn estimate(&mut self, program: &Program) -> Result<PlanInfo> {
        Ok(self.compile(program)?.info().clone())
    }

    /// Starts a plan of this stream, with one binding for each external storage. It may return before the work ends,
    /// and then keeps what the work needs alive: the caller may drop the plan and the buffers at once.
    fn run(&mut self, plan: &dyn Plan, bindings: &[Binding]) -> Result<()>;

    /// Waits for all work that was started. Call it before reading or writing a buffer that the work uses.
    ///
    /// It reports the first failure of that work. Even then, nothing is in flight afterwards.
    fn synchronize(&mut self) -> Result<()> {
        Ok(())
    }

    /// Asks `interrupt` between the steps of later runs, and ends one with [`ErrorKind::Interrupted`] when it says
    /// so. A device that cannot stop halfway may ignore it.
    ///
    /// [`ErrorKind::Interrupted`]: crate::ErrorKind::Interrupted
    fn set_interrupt(&mut self, _interrupt: Option<Interrupt>) {}

    /// How many host threads compute.
    fn threads(&self) -> usize {
        1
    }

    /// The times of the last finished run's steps, if the stream was opened to profile.
    fn step_times(&self) -> &[StepTime] {
        &[]
    }

    /// Measures the hardware, which takes about a second.
    fn measure_limits(&mut self) -> Result<Limits> {
        Err(Error::unsupported("this device cannot measure its limits"))
    }
}

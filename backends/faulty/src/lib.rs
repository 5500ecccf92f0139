//! A back end for tests. Its devices fail allocations, refuse ops, compute wrong values and get lost on demand.
//!
//! They compute with the reference back end, and so give its bits. Otherwise they are as strict as a GPU: each has a
//! memory of limited size and takes only its own buffers. Work waits until [`Stream::synchronize`], and the host's
//! touching a buffer before then is an error.

#![forbid(unsafe_code)]

mod memory;
mod stream;

use memory::{FaultyBuffer, Reservation};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use tensorite_base::{
    Backend, Buffer, Device, DeviceInfo, DeviceKind, DeviceMemory, Error, ErrorKind, Guid, Instruction, Program,
    Result, StepInfo, Stream, StreamOptions,
};
use tensorite_reference::ReferenceBackend;

/// The back end of these devices.
pub struct FaultyBackend(pub Vec<FaultyDevice>);

impl Backend for FaultyBackend {
    fn name(&self) -> &str {
        "faulty"
    }

    fn guid(&self) -> Guid {
        Guid::from_u128(0x3c8a7e15_d246_4b9f_a1e0_58f4c96b2d73)
    }

    fn devices(&self) -> Result<Vec<Arc<dyn Device>>> {
        Ok(self.0.iter().map(|device| Arc::new(device.clone()) as _).collect())
    }
}

/// A device, and the handle with which a test breaks it. Clones are the same device.
#[derive(Clone)]
pub struct FaultyDevice(Arc<Shared>);

struct Shared {
    info: DeviceInfo,
    capacity: u64,
    reference: Arc<dyn Device>,
    state: Mutex<State>,
}

type Refuses = Box<dyn Fn(&Instruction) -> bool + Send>;
type Miscomputes = Box<dyn Fn(&Program, &StepInfo) -> Option<f32> + Send>;

#[derive(Default)]
struct State {
    counts: Counts,
    refuses: Option<Refuses>,
    fuses: bool,
    miscomputes: Option<Miscomputes>,
    allocations_left: Option<usize>,
    calls_left: Option<usize>,
}

/// What a device has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// The bytes that its buffers and streams hold now.
    pub held: u64,
    /// How often it has allocated.
    pub allocations: usize,
    /// How many plans it has started.
    pub runs: usize,
    /// The bytes that the host has written into its buffers.
    pub received: usize,
}

impl FaultyDevice {
    /// A device with `capacity` bytes of memory, which works until it is told otherwise.
    pub fn new(name: &str, kind: DeviceKind, capacity: u64) -> Self {
        let reference = ReferenceBackend::new().devices().expect("it runs everywhere").remove(0);
        let info = DeviceInfo::new(name, "fails on demand", kind);
        Self(Arc::new(Shared { info, capacity, reference, state: Mutex::default() }))
    }

    /// A GPU whose buffers have at most `largest` bytes each.
    pub fn with_small_buffers(name: &str, capacity: u64, largest: usize) -> Self {
        let mut device = Self::new(name, DeviceKind::Gpu, capacity);
        let info = &mut Arc::get_mut(&mut device.0).expect("it is new").info;
        info.capabilities.push((DeviceInfo::LARGEST_BUFFER.into(), largest.to_string()));
        device
    }

    /// From now on it lacks the instructions that `refuses` picks.
    pub fn refuse(&self, refuses: impl Fn(&Instruction) -> bool + Send + 'static) {
        self.state().refuses = Some(Box::new(refuses));
    }

    /// Later plans have the steps of a back end that fuses all it can. They still give the reference's bits, and
    /// cannot be profiled.
    pub fn fuse(&self) {
        self.state().fuses = true;
    }

    /// In later plans, a step adds what `error` gives for it to the last value of its last result, which is a float.
    pub fn miscompute(&self, error: impl Fn(&Program, &StepInfo) -> Option<f32> + Send + 'static) {
        self.state().miscomputes = Some(Box::new(error));
    }

    /// Allocations fail after this many more, or with `None`, only when the memory is full.
    pub fn fail_allocations_after(&self, allocations: Option<usize>) {
        self.state().allocations_left = allocations;
    }

    /// It is lost for good after this many more calls that need the hardware.
    pub fn lose_after(&self, calls: usize) {
        self.state().calls_left = Some(calls);
    }

    /// What it has done so far.
    pub fn counts(&self) -> Counts {
        self.state().counts
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Counts a call that needs the hardware. The error does not name the device: that is the runtime's job.
    fn call(&self) -> Result<()> {
        match &mut self.state().calls_left {
            Some(0) => return Err(Error::new(ErrorKind::DeviceLost, "the device is lost")),
            Some(left) => *left -= 1,
            None => {}
        }
        Ok(())
    }
}

impl Device for FaultyDevice {
    fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    fn supports(&self, instruction: &Instruction) -> Result<()> {
        match &self.state().refuses {
            Some(refuses) if refuses(instruction) => {
                Err(Error::unsupported(format!("it was told to refuse {}", instruction.op.name())))
            }
            _ => Ok(()),
        }
    }

    fn memory(&self) -> Option<DeviceMemory> {
        Some(DeviceMemory::new(self.0.capacity - self.counts().held, self.0.capacity))
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Buffer>> {
        if self.info().largest_buffer().is_some_and(|largest| bytes > largest) {
            return Err(Error::new(ErrorKind::OutOfMemory, format!("no buffer may have {bytes} bytes")));
        }
        Ok(Arc::new(FaultyBuffer::new(Reservation::new(self, bytes)?, self.0.reference.allocate(bytes)?)))
    }

    fn open_stream(&self, options: &StreamOptions) -> Result<Box<dyn Stream>> {
        self.call()?;
        Ok(Box::new(stream::FaultyStream::new(self.clone(), self.0.reference.open_stream(options)?)))
    }
}

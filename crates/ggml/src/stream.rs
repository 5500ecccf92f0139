//! What ggml calls a back end: it computes graphs on one device, one at a time.

use crate::abi::{self, AbortCallback, status};
use crate::device::buffer_type;
use crate::graph::Graph;
use crate::queue::Queue;
use std::ffi::{c_char, c_int, c_void};
use std::num::NonZeroUsize;
use tensorite_base::{DeviceKind, ErrorKind, Interrupt, Result, catch_panic};

/// llama.cpp alternates between one thread count for prompts and another for generation.
const QUEUES: usize = 2;

#[derive(Default)]
pub(crate) struct Context {
    threads: Option<NonZeroUsize>,
    abort: Option<Abort>,
    /// How many of the device's failed copies are behind this stream.
    faults_seen: u64,
    /// Each with its thread count. The most recently used is last.
    queues: Vec<(Option<NonZeroUsize>, Queue)>,
}

#[derive(Clone, Copy)]
struct Abort {
    callback: AbortCallback,
    data: *mut c_void,
}

// SAFETY: it is called on the thread that computes, as ggml's own back ends call it.
unsafe impl Send for Abort {}

impl Abort {
    fn is_wanted(self) -> bool {
        // SAFETY: whoever set the callback keeps it and its data valid until they replace it.
        unsafe { (self.callback)(self.data) }
    }

    fn interrupt(self) -> Interrupt {
        Box::new(move || self.is_wanted())
    }
}

pub(crate) extern "C" fn open(device: &'static abi::Device, _: *const c_char) -> Option<Box<abi::Stream>> {
    Some(Box::new(abi::Stream {
        guid: &device.registry.context.guid,
        name,
        free,
        asynchronous_copies: [None; 5],
        synchronize: None,
        plans: [None; 4],
        compute,
        events: [None; 2],
        optimize: None,
        device,
        context: Box::new(Context { faults_seen: device.reported_faults(), ..Context::default() }),
    }))
}

extern "C" fn name(stream: &abi::Stream) -> *const c_char {
    stream.device.context.name.as_ptr()
}

extern "C" fn free(stream: Box<abi::Stream>) {
    let device = stream.device;
    let dropped = catch_panic(|| {
        drop(stream);
        Ok(())
    });
    dropped.unwrap_or_else(|error| device.report(&error));
}

pub(crate) extern "C" fn set_threads(stream: &mut abi::Stream, threads: c_int) {
    if stream.device.context.device.info().kind == DeviceKind::Cpu {
        stream.context.threads = usize::try_from(threads).ok().and_then(NonZeroUsize::new);
    }
}

/// # Safety
/// The callback may be called with `data` during any later computation.
pub(crate) unsafe extern "C" fn set_abort_callback(
    stream: &mut abi::Stream,
    callback: Option<AbortCallback>,
    data: *mut c_void,
) {
    stream.context.abort = callback.map(|callback| Abort { callback, data });
}

/// It waits for the work to end, since this is the only call through which ggml learns of a failure.
extern "C" fn compute(stream: &mut abi::Stream, graph: &Graph) -> c_int {
    let Err(error) = catch_panic(|| stream.context.compute(stream.device, graph)) else { return status::SUCCESS };
    if error.kind() == ErrorKind::Interrupted {
        return status::ABORTED;
    }
    stream.device.report(&error);
    if error.kind() == ErrorKind::OutOfMemory { status::ALLOC_FAILED } else { status::FAILED }
}

impl Context {
    fn compute(&mut self, device: &'static abi::Device, graph: &Graph) -> Result<()> {
        // Remembered graphs would not notice a damaged buffer.
        device.check_copies(&mut self.faults_seen).inspect_err(|_| self.queues.clear())?;
        let (threads, interrupt) = (self.threads, self.abort.map(Abort::interrupt));
        let queue = match self.queues.iter().position(|queue| queue.0 == threads) {
            Some(index) => self.queues.remove(index).1,
            None => Queue::new(buffer_type(device), threads)?,
        };
        if self.queues.len() == QUEUES {
            self.queues.remove(0);
        }
        let last = self.queues.len();
        self.queues.push((threads, queue));
        self.queues[last].1.run(graph, interrupt)
    }
}

//! The table's functions on streams and plans. The host makes them one at a time, so each has its stream to itself.

use super::decode;
use super::device::{ExportedBuffer, ExportedDevice};
use super::object::{Object, status};
use crate::abi::{self, Handle, Reply, Status, c_string};
use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use tensorite_base::{Binding, Interrupt, Plan, PlanInfo, StepInfo, StepTime, Stream, StreamOptions};

pub(super) type ExportedPlan = Box<dyn Plan>;

pub(super) struct ExportedStream {
    stream: Box<dyn Stream>,
    interrupt: HostInterrupt,
}

/// The host's callback with its context. A back end may keep its [`Interrupt`] for longer than these are valid, so
/// it reaches them through a slot that the stream can empty.
#[derive(Clone, Default)]
struct HostInterrupt(Arc<Mutex<Option<(abi::Interrupt, Handle)>>>);

impl HostInterrupt {
    fn slot(&self) -> MutexGuard<'_, Option<(abi::Interrupt, Handle)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn ask(&self) -> bool {
        // SAFETY: the callback is valid while it is in the slot, which stays locked during the call.
        self.slot().is_some_and(|(interrupt, context)| unsafe { interrupt(context.0) })
    }
}

impl Drop for ExportedStream {
    fn drop(&mut self) {
        *self.interrupt.slot() = None;
    }
}

pub(super) unsafe extern "C" fn open(
    device: Handle,
    given: *const abi::StreamOptions,
    out: *mut Handle,
    reply: *mut Reply,
) -> Status {
    // SAFETY: `devices` made the handle, the host lends the rest for this call, and any option may be zero.
    unsafe {
        let (device, given) = (Object::<ExportedDevice>::get(device), abi::read_sized(given).assume_init());
        let mut options = StreamOptions::default();
        options.threads = NonZeroUsize::new(given.threads);
        (options.fuse, options.profile) = (given.fuse != 0, given.profile != 0);
        let stream = device.call(|device| device.open_stream(&options));
        let stream = stream.map(|stream| ExportedStream { stream, interrupt: HostInterrupt::default() });
        status(reply, stream.map(|stream| out.write(device.child(stream))))
    }
}

pub(super) unsafe extern "C" fn compile(
    stream: Handle,
    program: *const u8,
    len: usize,
    out: *mut Handle,
    reply: *mut Reply,
) -> Status {
    // SAFETY: `open` made the handle, and the host lends the rest for this call.
    unsafe {
        let stream = Object::<ExportedStream>::get_mut(stream);
        let plan = stream.call_mut(|own| {
            let plan = own.stream.compile(&decode(abi::slice(program, len))?)?;
            describe(reply, plan.info());
            Ok(plan)
        });
        status(reply, plan.map(|plan| out.write(stream.child::<ExportedPlan>(plan))))
    }
}

pub(super) unsafe extern "C" fn estimate(stream: Handle, program: *const u8, len: usize, reply: *mut Reply) -> Status {
    // SAFETY: `open` made the handle, and the host lends the rest for this call.
    unsafe {
        let stream = Object::<ExportedStream>::get_mut(stream);
        let info = stream.call_mut(|own| own.stream.estimate(&decode(abi::slice(program, len))?));
        status(reply, info.map(|info| describe(reply, &info)))
    }
}

/// # Safety
/// `reply` must be that of the call in progress.
unsafe fn describe(reply: *mut Reply, info: &PlanInfo) {
    for &StepInfo { ref label, bytes, integer_ops, float_ops, ref instructions, .. } in &info.steps {
        let (size, label) = (size_of::<abi::StepInfo>(), c_string(label));
        let (label, instructions, instruction_count) = (label.as_ptr(), instructions.as_ptr(), instructions.len());
        let step = abi::StepInfo { size, label, bytes, integer_ops, float_ops, instructions, instruction_count };
        // SAFETY: by the caller, and the label and the indices outlive their use.
        unsafe { ((*reply).step)(reply, &step) }
    }
    // SAFETY: by the caller.
    unsafe { ((*reply).plan_memory)(reply, info.memory) }
}

pub(super) unsafe extern "C" fn run(
    stream: Handle,
    plan: Handle,
    buffers: *const Handle,
    offsets: *const usize,
    count: usize,
    reply: *mut Reply,
) -> Status {
    // SAFETY: `open`, `compile` and `allocate` made the handles, and the host lends the rest for this call.
    unsafe {
        let plan = &*Object::<ExportedPlan>::get(plan).value;
        let ran = Object::<ExportedStream>::get_mut(stream).call_mut(|own| {
            // Clones of one `Arc`, so the back end sees which bindings share a buffer.
            let buffers = abi::slice(buffers, count).iter().map(|&at| Object::<ExportedBuffer>::get(at).value.clone());
            let bindings = buffers.zip(abi::slice(offsets, count)).map(|(buffer, &offset)| Binding { buffer, offset });
            own.stream.run(plan, &bindings.collect::<Vec<_>>())
        });
        status(reply, ran)
    }
}

pub(super) unsafe extern "C" fn synchronize(stream: Handle, reply: *mut Reply) -> Status {
    // SAFETY: `open` made the handle, and the reply is this call's.
    unsafe { status(reply, Object::<ExportedStream>::get_mut(stream).call_mut(|own| own.stream.synchronize())) }
}

pub(super) unsafe extern "C" fn set_interrupt(stream: Handle, callback: Option<abi::Interrupt>, context: *mut c_void) {
    // SAFETY: `open` made the handle.
    unsafe { Object::<ExportedStream>::get_mut(stream) }.call_mut_or((), |own| {
        let interrupt = own.interrupt.clone();
        *interrupt.slot() = callback.map(|callback| (callback, Handle(context)));
        own.stream.set_interrupt(callback.map(|_| Box::new(move || interrupt.ask()) as Interrupt));
    });
}

pub(super) unsafe extern "C" fn threads(stream: Handle) -> usize {
    // SAFETY: `open` made the handle.
    unsafe { Object::<ExportedStream>::get(stream) }.call_or(1, |own| own.stream.threads())
}

pub(super) unsafe extern "C" fn step_times(stream: Handle, reply: *mut Reply) {
    // SAFETY: `open` made the handle, and the reply is this call's.
    unsafe {
        Object::<ExportedStream>::get(stream).call_or((), |own| {
            for StepTime { start, duration } in own.stream.step_times() {
                ((*reply).step_time)(reply, start.as_nanos() as u64, duration.as_nanos() as u64);
            }
        });
    }
}

pub(super) unsafe extern "C" fn measure_limits(stream: Handle, reply: *mut Reply) -> Status {
    // SAFETY: `open` made the handle, and the reply is this call's.
    unsafe {
        let limits = Object::<ExportedStream>::get_mut(stream).call_mut(|own| own.stream.measure_limits());
        let limits = limits.map(|limits| abi::Limits {
            size: size_of::<abi::Limits>(),
            bytes_per_second: limits.bytes_per_second,
            integer_ops_per_second: limits.integer_ops_per_second,
            float_ops_per_second: limits.float_ops_per_second,
        });
        status(reply, limits.map(|limits| ((*reply).limits)(reply, &limits)))
    }
}

//! A plug-in's stream, and its plans.

use super::answers::{Answers, ask};
use super::buffer::{OpenBuffer, PluginBuffer};
use super::device::OpenDevice;
use crate::abi::{self, Handle, Reply, Status, Table};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{any::Any, ffi::c_void, mem, ptr};
use tensorite_base::{
    Binding, Buffer, Error, Interrupt, Limits, Plan, PlanInfo, Program, Result, StepTime, Stream, StreamOptions,
    catch_panic,
};

/// After this many runs with no wait, the next waits first. It bounds what is kept for a caller who never does.
const MAX_IN_FLIGHT: usize = 256;

pub(super) struct PluginStream {
    open: Arc<OpenStream>,
    /// The runs since the last wait. Always empty if the plug-in has no `synchronize`.
    in_flight: Vec<Run>,
    /// The first failure that a wait has found, until `synchronize` reports it.
    failure: Option<Error>,
    profile: bool,
    times: Vec<StepTime>,
}

/// What a run uses, which the caller may drop before the work ends.
struct Run {
    _plan: Arc<OpenPlan>,
    _buffers: Vec<Arc<dyn Buffer>>,
}

/// What plans hold. Its address is the stream's identity.
struct OpenStream {
    handle: Handle,
    device: Arc<OpenDevice>,
    /// Held during each call, because another thread may drop a plan at any time.
    turn: Mutex<()>,
    /// The context of [`interrupted`]. It lives here to be valid until the stream is closed.
    interrupt: Mutex<Interrupter>,
}

#[derive(Default)]
struct Interrupter {
    interrupt: Option<Interrupt>,
    /// A panic in it stops the run, and becomes the run's error.
    panic: Option<Error>,
}

struct OpenPlan {
    handle: Handle,
    stream: Arc<OpenStream>,
}

struct PluginPlan {
    open: Arc<OpenPlan>,
    /// What bindings are checked against.
    program: Program,
    info: PlanInfo,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl OpenStream {
    fn table(&self) -> &Table {
        self.device.table()
    }

    /// Lends the handle to a call, when no other call has it.
    fn with<R>(&self, call: impl FnOnce(Handle) -> R) -> R {
        let _turn = lock(&self.turn);
        call(self.handle)
    }

    fn ask(&self, call: impl FnOnce(Handle, *mut Reply) -> Status) -> Result<Answers> {
        self.with(|stream| ask(|reply| call(stream, reply)))
    }
}

impl PluginStream {
    pub(super) fn open(device: &Arc<OpenDevice>, options: &StreamOptions) -> Result<Self> {
        let given = abi::StreamOptions {
            size: size_of::<abi::StreamOptions>(),
            threads: options.threads.map_or(0, usize::from),
            fuse: options.fuse.into(),
            profile: options.profile.into(),
        };
        let mut handle = Handle::NULL;
        // SAFETY: the device is open.
        ask(|reply| unsafe { (device.table().open_stream)(device.handle, &given, &mut handle, reply) })?;
        let open = OpenStream { handle, device: device.clone(), turn: Mutex::default(), interrupt: Mutex::default() };
        Ok(Self {
            open: Arc::new(open),
            in_flight: Vec::new(),
            failure: None,
            profile: options.profile,
            times: Vec::new(),
        })
    }

    /// Waits for the work in flight, and lets go of what it used.
    fn wait(&mut self) {
        let Some(synchronize) = self.open.table().synchronize else { return };
        // SAFETY: the stream is open, and ours for the call.
        let outcome = self.open.ask(|stream, reply| unsafe { synchronize(stream, reply) });
        self.in_flight.clear();
        if let Err(error) = self.conclude(outcome) {
            self.failure.get_or_insert(error);
        }
    }

    /// Follows each call in which a run may have ended.
    fn conclude(&mut self, outcome: Result<Answers>) -> Result<()> {
        if let Some(step_times) = self.open.table().step_times.filter(|_| self.profile) {
            let answers = self.open.ask(|stream, reply| {
                // SAFETY: the stream is open, and ours for the call.
                unsafe { step_times(stream, reply) };
                Status::OK
            });
            self.times = answers?.times;
        }
        lock(&self.open.interrupt).panic.take().map_or(outcome.map(drop), Err)
    }
}

impl Stream for PluginStream {
    fn compile(&mut self, program: &Program) -> Result<Box<dyn Plan>> {
        let (compile, bytes, mut handle) = (self.open.table().compile, program.to_bytes(), Handle::NULL);
        // SAFETY: the stream is open and ours for the call, and every program is checked as it is built.
        let call = |stream, reply| unsafe { compile(stream, bytes.as_ptr(), bytes.len(), &mut handle, reply) };
        let info = self.open.ask(call)?.plan;
        let open = Arc::new(OpenPlan { handle, stream: self.open.clone() });
        Ok(Box::new(PluginPlan { open, program: program.clone(), info }))
    }

    fn estimate(&mut self, program: &Program) -> Result<PlanInfo> {
        let Some(estimate) = self.open.table().estimate else { return Ok(self.compile(program)?.info().clone()) };
        let bytes = program.to_bytes();
        // SAFETY: as in `compile`.
        Ok(self.open.ask(|stream, reply| unsafe { estimate(stream, bytes.as_ptr(), bytes.len(), reply) })?.plan)
    }

    fn run(&mut self, plan: &dyn Plan, bindings: &[Binding]) -> Result<()> {
        let plan = (plan as &dyn Any).downcast_ref::<PluginPlan>();
        let plan = plan.filter(|plan| Arc::ptr_eq(&plan.open.stream, &self.open));
        let plan = plan.ok_or_else(|| Error::invalid("the plan is another stream's"))?;
        plan.program.check_bindings(bindings)?;
        let mut used: Vec<(&OpenBuffer, bool)> = Vec::with_capacity(bindings.len());
        for (storage, binding) in plan.program.externals().zip(bindings) {
            let buffer = (&*binding.buffer as &dyn Any).downcast_ref::<PluginBuffer>();
            let buffer = buffer.filter(|buffer| Arc::ptr_eq(&buffer.0.device, &self.open.device));
            let foreign = || Error::invalid(format!("storage %{} is bound to another device's buffer", storage.0));
            used.push((&buffer.ok_or_else(foreign)?.0, plan.program.writes(storage)));
        }
        let buffers: Vec<_> = used.iter().map(|(buffer, _)| buffer.handle).collect();
        let offsets: Vec<_> = bindings.iter().map(|binding| binding.offset).collect();

        if self.in_flight.len() == MAX_IN_FLIGHT {
            self.wait();
        }
        // Whatever the outcome, since a run that fails may have started some of its work.
        if self.open.table().synchronize.is_some() {
            let _buffers = bindings.iter().map(|binding| binding.buffer.clone()).collect();
            self.in_flight.push(Run { _plan: plan.open.clone(), _buffers });
        }

        // One lock for each buffer, a writer's if there is one. Taken in the order of their addresses, they cannot
        // make streams wait in a circle.
        used.sort_unstable_by_key(|&(buffer, writes)| (ptr::from_ref(buffer), !writes));
        used.dedup_by_key(|(buffer, _)| ptr::from_ref(*buffer));
        let access: Vec<_> = used.iter().map(|(buffer, writes)| buffer.access(*writes)).collect();

        let (run, plan, count) = (self.open.table().run, plan.open.handle, bindings.len());
        // SAFETY: the plan is this stream's, the buffers are this device's and fit it, and no call conflicts with it.
        let call = |stream, reply| unsafe { run(stream, plan, buffers.as_ptr(), offsets.as_ptr(), count, reply) };
        let outcome = self.open.ask(call);
        drop(access);
        self.conclude(outcome)
    }

    fn synchronize(&mut self) -> Result<()> {
        self.wait();
        self.failure.take().map_or(Ok(()), Err)
    }

    fn set_interrupt(&mut self, interrupt: Option<Interrupt>) {
        let Some(set) = self.open.table().set_interrupt else { return };
        let callback = interrupt.is_some().then_some(interrupted as abi::Interrupt);
        // The old one may own a plan, so it is dropped with no lock held.
        let _old = mem::replace(&mut lock(&self.open.interrupt).interrupt, interrupt);
        let context = ptr::from_ref(&self.open.interrupt).cast_mut().cast();
        // SAFETY: the stream is open and ours for the call, and the context lives until it is closed.
        self.open.with(|stream| unsafe { set(stream, callback, context) });
    }

    fn threads(&self) -> usize {
        // SAFETY: the stream is open, and ours for the call.
        self.open.table().threads.map_or(1, |threads| self.open.with(|stream| unsafe { threads(stream) }))
    }

    fn step_times(&self) -> &[StepTime] {
        &self.times
    }

    fn measure_limits(&mut self) -> Result<Limits> {
        let absent = || Error::unsupported("this device cannot measure its limits");
        let measure = self.open.table().measure_limits.ok_or_else(absent)?;
        // SAFETY: the stream is open, and ours for the call.
        Ok(self.open.ask(|stream, reply| unsafe { measure(stream, reply) })?.limits)
    }
}

unsafe extern "C" fn interrupted(context: *mut c_void) -> bool {
    // SAFETY: `set_interrupt` gave this context, and its stream is not closed.
    let state = &mut *lock(unsafe { &*context.cast::<Mutex<Interrupter>>() });
    catch_panic(|| Ok(state.interrupt.as_mut().is_some_and(|interrupt| interrupt()))).unwrap_or_else(|panic| {
        state.panic = Some(panic.context("the interrupt"));
        true
    })
}

impl Plan for PluginPlan {
    fn info(&self) -> &PlanInfo {
        &self.info
    }
}

impl Drop for OpenPlan {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use, no work in flight holds it, and its stream is open and ours.
        self.stream.with(|_| unsafe { (self.stream.table().free_plan)(self.handle) });
    }
}

impl Drop for PluginStream {
    fn drop(&mut self) {
        // Plans may keep the stream open, but not the caller's closure.
        let _interrupt = lock(&self.open.interrupt).interrupt.take();
        if !self.in_flight.is_empty() {
            self.wait();
        }
    }
}

impl Drop for OpenStream {
    fn drop(&mut self) {
        if let Some(close) = self.table().close_stream {
            // SAFETY: its plans are freed, since each held it.
            unsafe { close(self.handle) }
        }
    }
}

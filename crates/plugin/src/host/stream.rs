//! A plug-in's stream, and its plans.

use super::answers::{Answers, ask};
use super::buffer::{OpenBuffer, PluginBuffer};
use super::device::OpenDevice;
use crate::abi::{self, Handle, Reply, Status, Table};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{any::Any, ffi::c_void, mem, ptr};
use tensorite_base::{
    Binding, Error, Interrupt, Limits, Plan, PlanInfo, Program, Result, StepTime, Stream, StreamOptions, catch_panic,
};

pub(super) struct PluginStream {
    open: Arc<OpenStream>,
    profile: bool,
    times: Vec<StepTime>,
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

struct PluginPlan {
    handle: Handle,
    stream: Arc<OpenStream>,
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
        Ok(Self { open: Arc::new(open), profile: options.profile, times: Vec::new() })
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
        Ok(Box::new(PluginPlan { handle, stream: self.open.clone(), program: program.clone(), info }))
    }

    fn estimate(&mut self, program: &Program) -> Result<PlanInfo> {
        let Some(estimate) = self.open.table().estimate else { return Ok(self.compile(program)?.info().clone()) };
        let bytes = program.to_bytes();
        // SAFETY: as in `compile`.
        Ok(self.open.ask(|stream, reply| unsafe { estimate(stream, bytes.as_ptr(), bytes.len(), reply) })?.plan)
    }

    fn run(&mut self, plan: &dyn Plan, bindings: &[Binding]) -> Result<()> {
        let plan = (plan as &dyn Any).downcast_ref::<PluginPlan>().filter(|plan| Arc::ptr_eq(&plan.stream, &self.open));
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

        // One lock for each buffer, a writer's if there is one. Taken in the order of their addresses, they cannot
        // make streams wait in a circle.
        used.sort_unstable_by_key(|&(buffer, writes)| (ptr::from_ref(buffer), !writes));
        used.dedup_by_key(|(buffer, _)| ptr::from_ref(*buffer));
        let access: Vec<_> = used.iter().map(|(buffer, writes)| buffer.access(*writes)).collect();

        let (run, count) = (self.open.table().run, bindings.len());
        // SAFETY: the plan is this stream's, the buffers are this device's and fit it, and no call conflicts with it.
        let call =
            |stream, reply| unsafe { run(stream, plan.handle, buffers.as_ptr(), offsets.as_ptr(), count, reply) };
        let outcome = self.open.ask(call);
        drop(access);
        self.conclude(outcome)
    }

    fn synchronize(&mut self) -> Result<()> {
        let Some(synchronize) = self.open.table().synchronize else { return Ok(()) };
        // SAFETY: the stream is open, and ours for the call.
        let outcome = self.open.ask(|stream, reply| unsafe { synchronize(stream, reply) });
        self.conclude(outcome)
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

impl Drop for PluginPlan {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use, and its stream is open and idle.
        self.stream.with(|_| unsafe { (self.stream.table().free_plan)(self.handle) });
    }
}

impl Drop for PluginStream {
    fn drop(&mut self) {
        // Plans may keep the stream open, but not the caller's closure.
        let _interrupt = lock(&self.open.interrupt).interrupt.take();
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

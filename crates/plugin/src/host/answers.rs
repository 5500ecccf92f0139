//! The `tsb_reply` of one call, which copies what the plug-in says into the host's own memory.

use crate::abi::{self, Handle, Reply, Status, read_sized, string};
use std::{ffi::c_char, ptr, time::Duration};
use tensorite_base::{DeviceInfo, Guid, Limits, PlanInfo, Result, StepInfo, StepTime};

/// Nothing here allocates until the plug-in says something.
#[derive(Default)]
pub(super) struct Answers {
    error: Option<String>,
    /// With its name, GUID and score.
    pub backend: Option<(Handle, String, Guid, u32)>,
    pub devices: Vec<(Handle, DeviceInfo)>,
    pub plan: PlanInfo,
    pub times: Vec<StepTime>,
    pub limits: Limits,
}

/// The reply comes first, so its address leads to the answers.
#[repr(C)]
struct Call {
    reply: Reply,
    answers: Answers,
}

/// Makes a call into a plug-in.
pub(super) fn ask(function: impl FnOnce(*mut Reply) -> Status) -> Result<Answers> {
    let reply = Reply { size: size_of::<Reply>(), error, backend, device, step, plan_memory, step_time, limits };
    let mut call = Call { reply, answers: Answers::default() };
    function(ptr::from_mut(&mut call).cast()).into_result(call.answers.error.take())?;
    Ok(call.answers)
}

/// # Safety
/// `reply` must come from an [`ask`] in progress. The ABI makes that so for each function below, one at a time.
unsafe fn answers<'a>(reply: *mut Reply) -> &'a mut Answers {
    // SAFETY: by the caller.
    unsafe { &mut (*reply.cast::<Call>()).answers }
}

unsafe extern "C" fn error(reply: *mut Reply, message: *const c_char) {
    // SAFETY: the plug-in gives our reply and a string.
    unsafe { answers(reply).error = Some(string(message)) }
}

unsafe extern "C" fn backend(reply: *mut Reply, info: *const abi::BackendInfo) {
    // SAFETY: the plug-in gives our reply and a sized struct, any field of which may be zero.
    unsafe {
        let info = read_sized(info).assume_init();
        let score = info.score.try_into().unwrap_or(u32::MAX);
        answers(reply).backend = Some((info.backend, string(info.name), Guid::from_bytes(info.guid), score));
    }
}

unsafe extern "C" fn device(reply: *mut Reply, info: *const abi::DeviceInfo) {
    // SAFETY: as in `backend`, and the capabilities are read no further than their first null.
    unsafe {
        let info = read_sized(info).assume_init();
        let kind = *abi::DEVICE_KINDS.get(info.kind as usize).unwrap_or(&abi::DEVICE_KINDS[0]);
        let mut described = DeviceInfo::new(string(info.name), string(info.description), kind);
        let mut pair = info.capabilities;
        while !pair.is_null() && !(*pair).is_null() && !(*pair.add(1)).is_null() {
            described.capabilities.push((string(*pair), string(*pair.add(1))));
            pair = pair.add(2);
        }
        answers(reply).devices.push((info.device, described));
    }
}

unsafe extern "C" fn step(reply: *mut Reply, info: *const abi::StepInfo) {
    // SAFETY: as in `backend`.
    unsafe {
        let (info, mut step) = (read_sized(info).assume_init(), StepInfo::default());
        step.label = string(info.label);
        (step.bytes, step.integer_ops, step.float_ops) = (info.bytes, info.integer_ops, info.float_ops);
        if !info.instructions.is_null() {
            step.instructions = abi::slice(info.instructions, info.instruction_count).to_vec();
        }
        answers(reply).plan.steps.push(step);
    }
}

unsafe extern "C" fn plan_memory(reply: *mut Reply, bytes: usize) {
    // SAFETY: the plug-in gives our reply.
    unsafe { answers(reply) }.plan.memory = bytes;
}

unsafe extern "C" fn step_time(reply: *mut Reply, start: u64, duration: u64) {
    let time = StepTime { start: Duration::from_nanos(start), duration: Duration::from_nanos(duration) };
    // SAFETY: the plug-in gives our reply.
    unsafe { answers(reply) }.times.push(time);
}

unsafe extern "C" fn limits(reply: *mut Reply, given: *const abi::Limits) {
    // SAFETY: as in `backend`.
    let (limits, given) = unsafe { (&mut answers(reply).limits, read_sized(given).assume_init()) };
    limits.bytes_per_second = given.bytes_per_second;
    limits.integer_ops_per_second = given.integer_ops_per_second;
    limits.float_ops_per_second = given.float_ops_per_second;
}

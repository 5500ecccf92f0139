//! Measures a device's bandwidth and arithmetic, with shaders that do nothing else.

use crate::hardware::{BASE_THREADS, Feature, Shape};
use crate::memory::{Allocation, Purpose};
use crate::pipelines::{Pipelines, Variant};
use crate::recording::Recording;
use crate::steps::Dispatch;
use std::time::{Duration, Instant};
use tensorite_base::{DeviceKind, Limits, Result};

/// What each thread of `probes/memory.comp` reads.
const THREAD_BYTES: usize = 16 * 16;
/// The turns of an arithmetic probe's loop, and the sums that each advances.
const TURNS: usize = 512;
const SUMS: usize = 8;
/// A run is made longer until it takes this long, so that the host's share is small.
const LONG_ENOUGH: Duration = Duration::from_millis(20);

pub(crate) fn measure(pipelines: &Pipelines) -> Result<Limits> {
    let (gpu, adapter) = (&pipelines.gpu, &pipelines.gpu.adapter);
    let hardware = &adapter.hardware;
    // Many times the caches.
    let wanted = if adapter.report.kind == DeviceKind::Gpu { 1 << 30 } else { 1 << 28 };
    let memory =
        Allocation::new(gpu, (adapter.free_memory().free / 2).clamp(1 << 20, wanted) as usize, Purpose::Workspace)?;

    // How many threads finish in a second.
    let rate = |shader, groups: usize, constants: &[(&'static str, usize)]| -> Result<f64> {
        let constants = constants.iter().chain(&[("THREADS", BASE_THREADS)]).map(|&(name, value)| (name, value as u32));
        let variant = Variant { shader, constants: constants.collect() };
        let args = vec![groups as u32, memory.address as u32, (memory.address >> 32) as u32];
        let (mut dispatches, mut recording) =
            (vec![Dispatch { variant, args, waits: true, step: 0, operations: 0 }], Recording::new(gpu, 0, None)?);
        loop {
            // SAFETY: the probes stay within the memory, which outlives the recording.
            unsafe { recording.start(pipelines, &dispatches) }.and_then(|()| recording.wait())?;
            let started = Instant::now();
            // SAFETY: as above.
            unsafe { recording.replay() }.and_then(|()| recording.wait())?;
            if started.elapsed() >= LONG_ENOUGH || dispatches.len() >= 1 << 12 {
                return Ok((dispatches.len() * groups * BASE_THREADS) as f64 / started.elapsed().as_secs_f64());
            }
            dispatches.extend_from_within(..);
        }
    };
    // `each` is how many products a thread adds to one sum in a turn.
    let operations = |shader, constants: &[_], each: usize| -> Result<f64> {
        let constants = [constants, &[("TURNS", TURNS), ("SUMS", SUMS)]].concat();
        Ok(rate(shader, 64 * hardware.compute_units, &constants)? * (2 * TURNS * SUMS * each) as f64)
    };
    let mut limits = Limits::default();
    limits.bytes_per_second =
        THREAD_BYTES as f64 * rate("probes/memory", memory.bytes / THREAD_BYTES / BASE_THREADS, &[])?;
    limits.float_ops_per_second = match hardware.matrices {
        Some(Shape { m, n, k }) => {
            operations("probes/coopmat", &[("M", m), ("N", n), ("K", k)], m * n * k / hardware.subgroup)?
        }
        None => operations("probes/plain", &[], 4)?,
    };
    limits.integer_ops_per_second = match hardware.matrices {
        None if hardware.has(Feature::IntDot) => operations("probes/int_dot", &[], 4)?,
        // Quantized weights are multiplied as floats.
        _ => limits.float_ops_per_second,
    };
    Ok(limits)
}

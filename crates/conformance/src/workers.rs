//! Shares the cases among threads. With a GPU most of the time is the host's: the reference, and compiling kernels.

use crate::bench::Bench;
use crate::case::Case;
use crate::cases::{Entry, Work};
use crate::{Options, Outcome, failure};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Mutex, mpsc};
use std::thread;
use tensorite_base::{Device, DeviceKind, ErrorKind, Result};

/// Each has streams of its own, and more would only queue for the device.
const MOST_WORKERS: usize = 16;
/// As a main thread has: drivers' compilers recurse deeply.
const STACK_BYTES: usize = 8 << 20;

pub(crate) fn run(
    device: &dyn Device,
    options: &Options,
    entries: Vec<Entry>,
    mut report: impl FnMut(&'static str, String, Outcome),
) -> Result<()> {
    let is_gpu = matches!(device.info().kind, DeviceKind::Gpu | DeviceKind::IntegratedGpu);
    let workers = thread::available_parallelism().map_or(1, |cores| cores.get().min(MOST_WORKERS));
    let (programs, scenarios): (Vec<_>, Vec<_>) =
        entries.into_iter().partition(|own| matches!(own.work, Work::Program(_)));
    let (programs, (sender, results)) = (Mutex::new(programs.into_iter()), mpsc::channel());
    let share = || std::iter::from_fn(|| programs.lock().ok()?.next());
    let mut bench = Bench::open(device, options)?;
    let mut take = |entry: Entry| -> Result<()> {
        let outcome = attempt(&mut bench, device, options, &entry)?;
        results.try_iter().chain([(entry.op, entry.name, outcome)]).for_each(|(op, name, own)| report(op, name, own));
        Ok(())
    };
    thread::scope(|scope| {
        let help = || {
            let mut bench = Bench::open(device, options)?;
            share().try_for_each(|entry| {
                let outcome = attempt(&mut bench, device, options, &entry)?;
                sender.send((entry.op, entry.name, outcome)).map_err(failure)
            })
        };
        // A thread that cannot start leaves its share to the others.
        let start = |_| thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, help);
        let helpers: Vec<_> = (1..if is_gpu { workers } else { 1 }).flat_map(start).collect();
        let own = share().try_for_each(&mut take);
        helpers
            .into_iter()
            .map(|helper| helper.join().unwrap_or_else(|panic| resume_unwind(panic)))
            .fold(own, Result::and)
    })?;
    // Some of these fill the device's memory, so they run alone.
    scenarios.into_iter().try_for_each(take)?;
    results.try_iter().for_each(|(op, name, outcome)| report(op, name, outcome));
    Ok(())
}

fn attempt<'a>(bench: &mut Bench<'a>, device: &'a dyn Device, options: &Options, entry: &Entry) -> Result<Outcome> {
    let attempt = catch_unwind(AssertUnwindSafe(|| match &entry.work {
        Work::Program(build) => bench.check(&Case::build(&entry.name, &**build)?),
        Work::Scenario(scenario) => scenario(device, options),
    }));
    Ok(match attempt {
        Ok(Ok(())) => Outcome::Passed,
        Ok(Err(error)) if error.kind() == ErrorKind::Unsupported => Outcome::Unsupported(error.to_string()),
        Ok(Err(error)) => Outcome::Failed(error.to_string()),
        Err(panic) => {
            // The panic may have left a stream in any state.
            *bench = Bench::open(device, options)?;
            let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
            Outcome::Failed(format!("panicked: {}", message.unwrap_or("with no message")))
        }
    })
}

//! Both sides of the ABI in one process, around a back end that shows what reaches it.

use super::probe::{CALLS, FAULT, INTERRUPT, Probe};
use crate::abi::ERROR_KINDS;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::{thread, time::Duration};
use tensorite_base::*;

/// Calls every method, and gives all that came back.
fn tour(backend: &dyn Backend) -> Result<String> {
    let (mut program, ty) = (Program::new(), TensorType::new(DType::F16, &[2, 4])?);
    let [a, b, sum] = [(); 3].map(|()| program.add_tensor(StorageKind::External, ty).unwrap());
    program.push(Op::Binary(BinaryOp::Add), &[b, a], sum)?;
    let mut options = StreamOptions::default();
    (options.threads, options.fuse, options.profile) = (NonZeroUsize::new(5), false, true);

    if let Some(extra) = backend.function("extra") {
        // SAFETY: the probe's function has this type.
        unsafe { extra() }
    }
    let device = backend.devices()?.remove(0);
    device.supports(&program.instructions()[0])?;
    let (first, second, mut read) = (device.allocate(64)?, device.allocate(64)?, [0; 2]);
    first.write(61, &[1, 2, 3])?;
    first.read(7, &mut read)?;
    let mut lent = device.host_memory().unwrap().allocate(3)?;
    lent[1] = 9;
    first.write(0, &lent)?;
    first.load_weight(16, ty, &[0u8, 1, 2, 3, 4].as_slice())?;
    let mut stream = device.open_stream(&options)?;
    let (estimate, plan) = (stream.estimate(&program)?, stream.compile(&program)?);
    stream.set_interrupt(Some(Box::new(|| false)));
    stream
        .run(&*plan, &[first.clone().into(), second.clone().into(), Binding { buffer: first.clone(), offset: 32 }])?;
    stream.synchronize()?;
    stream.set_interrupt(None);
    let of_backend = (backend.name(), backend.guid(), backend.score(), device.info(), device.memory(), first.size());
    let of_stream = (stream.measure_limits()?, stream.threads(), stream.step_times(), estimate, plan.info());
    Ok(format!("{of_backend:?} {read:?} {of_stream:?}"))
}

#[test]
fn every_argument_and_result_crosses_unchanged() {
    let (linked, exported) = (Probe::new("back end"), Probe::exported().unwrap());
    CALLS.take();
    let expected = (tour(&linked).unwrap(), CALLS.take());
    assert_eq!((tour(&exported).unwrap(), CALLS.take()), expected);
    assert!(expected.1.contains(&"run true [(Some(0), 0), (Some(1), 0), (Some(0), 32)]".into()));
}

#[test]
fn errors_keep_their_kind_and_message_and_panics_become_errors() {
    let plugin = Probe::exported().unwrap();
    let calls =
        "devices supports allocate write read lend load_weight open_stream estimate compile run synchronize measure";
    for call in calls.split(' ') {
        for kind in ERROR_KINDS {
            FAULT.set(Some((call, Some(kind))));
            assert_eq!(tour(&plugin), Err(Error::new(kind, format!("{call} fails: ü"))));
        }
        FAULT.set(Some((call, None)));
        assert_eq!(tour(&plugin), Err(Error::new(ErrorKind::Internal, format!("panicked: in {call}"))));
    }
    FAULT.set(Some(("new", None)));
    assert_eq!(Probe::exported().unwrap_err().to_string(), "panicked: in new");
}

#[test]
fn a_panic_in_a_call_with_no_status_stays_in_the_plugin() {
    for call in ["function", "memory", "threads", "set_interrupt", "drop"] {
        FAULT.set(Some((call, None)));
        tour(&Probe::exported().unwrap()).unwrap();
        assert!(CALLS.take().iter().any(|made| made.starts_with(call)));
    }
}

#[test]
fn children_keep_their_parents_open() {
    let plugin = Probe::exported().unwrap();
    let device = plugin.devices().unwrap().remove(0);
    let (buffer, mut stream) = (device.allocate(64).unwrap(), device.open_stream(&Default::default()).unwrap());
    let plan = stream.compile(&Program::new()).unwrap();
    CALLS.take();
    drop((plugin, device, stream));
    assert_eq!(CALLS.take(), [""; 0]);
    drop(plan);
    assert_eq!(CALLS.take(), ["drop plan", "drop stream"]);
    drop(buffer);
    assert_eq!(CALLS.take(), ["drop buffer", "drop device", "drop back end"]);
}

/// Starts a run on a new plan and a new buffer, and drops both.
fn run_and_drop(device: &dyn Device, stream: &mut dyn Stream) -> Result<()> {
    let mut program = Program::new();
    program.add_tensor(StorageKind::External, TensorType::new(DType::F32, &[4])?)?;
    let (plan, buffer) = (stream.compile(&program)?, device.allocate(64)?);
    stream.run(&*plan, &[buffer.into()])
}

/// The waits and the drops since the last call.
fn endings() -> Vec<String> {
    CALLS.take().into_iter().filter(|call| call.starts_with("drop") || call == "synchronize").collect()
}

#[test]
fn what_a_run_uses_lives_until_a_wait_even_if_the_run_or_the_wait_fails() {
    let device = Probe::exported().unwrap().devices().unwrap().remove(0);
    for fault in ["nothing", "run", "synchronize"] {
        FAULT.set(Some((fault, Some(ErrorKind::DeviceLost))));
        let mut stream = device.open_stream(&Default::default()).unwrap();
        assert_eq!(run_and_drop(&*device, &mut *stream).is_err(), fault == "run");
        assert_eq!(endings(), [""; 0]);
        assert_eq!(stream.synchronize().is_err(), fault == "synchronize");
        assert_eq!(endings(), ["synchronize", "drop plan", "drop buffer"]);
        _ = run_and_drop(&*device, &mut *stream);
        drop(stream);
        assert_eq!(endings(), ["synchronize", "drop plan", "drop buffer", "drop stream"]);
    }
}

#[test]
fn a_caller_who_never_waits_holds_a_bounded_number_of_runs_and_loses_no_failure() {
    let device = Probe::exported().unwrap().devices().unwrap().remove(0);
    let mut stream = device.open_stream(&Default::default()).unwrap();
    FAULT.set(Some(("synchronize", Some(ErrorKind::DeviceLost))));
    (0..600).try_for_each(|_| run_and_drop(&*device, &mut *stream)).unwrap();
    assert_eq!(endings().iter().filter(|call| *call == "drop buffer").count(), 512);
    FAULT.set(None);
    assert_eq!(stream.synchronize().unwrap_err().kind(), ErrorKind::DeviceLost);
    assert_eq!(stream.synchronize(), Ok(()));
}

#[test]
fn an_interrupt_stops_a_run_and_is_not_asked_after_its_stream() {
    let device = Probe::exported().unwrap().devices().unwrap().remove(0);
    let mut stream = device.open_stream(&Default::default()).unwrap();
    let plan = stream.compile(&Program::new()).unwrap();
    stream.set_interrupt(Some(Box::new(|| panic!("at once"))));
    assert_eq!(stream.run(&*plan, &[]).unwrap_err().to_string(), "the interrupt: panicked: at once");
    let mut answers = [false, true].into_iter();
    stream.set_interrupt(Some(Box::new(move || answers.next().unwrap_or(true))));
    assert_eq!(stream.run(&*plan, &[]), Ok(()));
    assert_eq!(stream.run(&*plan, &[]).unwrap_err().kind(), ErrorKind::Interrupted);
    drop((stream, plan));
    assert!(!INTERRUPT.take().unwrap()());
}

struct Calls<F>(F);

impl<F: Fn() -> Result<()> + Sync> Source for Calls<F> {
    fn read_at(&self, _: usize, _: &mut [u8]) -> Result<()> {
        self.0()
    }
}

#[test]
fn the_failure_of_a_source_comes_back_whole() {
    let buffer = Probe::exported().unwrap().devices().unwrap()[0].allocate(64).unwrap();
    let (ty, failure) = (TensorType::new(DType::F32, &[4]).unwrap(), Error::new(ErrorKind::Io, "the disk is gone"));
    assert_eq!(buffer.load_weight(0, ty, &Calls(|| Err(failure.clone()))), Err(failure));
    assert_eq!(buffer.load_weight(0, ty, &Calls(|| panic!("here"))).unwrap_err().to_string(), "panicked: here");
}

#[test]
fn a_buffer_is_not_read_while_a_run_writes_to_it() {
    let device = Probe::exported().unwrap().devices().unwrap().remove(0);
    let (mut program, ty) = (Program::new(), TensorType::new(DType::F32, &[4]).unwrap());
    let [x, y] = [(); 2].map(|()| program.add_tensor(StorageKind::External, ty).unwrap());
    program.push(Op::Copy, &[x], y).unwrap();
    let (buffer, mut stream) = (device.allocate(64).unwrap(), device.open_stream(&Default::default()).unwrap());
    let plan = stream.compile(&program).unwrap();

    // The run lets the reader go, and lingers. However the threads are scheduled, the read ends after that.
    let ((started, start), ending) = (mpsc::channel(), Arc::new(AtomicBool::new(false)));
    let (bindings, seen) = ([0, 16].map(|offset| Binding { buffer: buffer.clone(), offset }), ending.clone());
    let reader = thread::spawn(move || start.recv().map(|()| (buffer.read(0, &mut [0]), seen.load(SeqCst))));
    stream.set_interrupt(Some(Box::new(move || {
        started.send(()).unwrap();
        thread::sleep(Duration::from_millis(30));
        ending.swap(true, SeqCst)
    })));
    stream.run(&*plan, &bindings).unwrap();
    assert_eq!(reader.join().unwrap(), Ok((Ok(()), true)));
}

//! Long work, without the interpreter's lock and with an ear for Ctrl-C.

use crate::errors::Result;
use pyo3::{ffi, prelude::*};
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};
use std::{panic, thread};
use tensorite::{Error, ErrorKind};

/// How often a signal is looked for.
pub(crate) const PATIENCE: Duration = Duration::from_millis(100);
/// How long stopped work gets to remove its unfinished files.
const GRACE: Duration = Duration::from_secs(2);

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// For a session to ask between its steps. It runs no handler, which might want that very session.
pub(crate) fn ctrl_c() -> impl FnMut() -> bool + Send + 'static {
    let mut asked = Instant::now();
    move || {
        if asked.elapsed() < PATIENCE {
            return false;
        }
        // SAFETY: the thread is attached. The first call takes the signal, and the second puts it back.
        let is_pending = |_: Python| unsafe { (ffi::PyOS_InterruptOccurred() != 0).then(|| ffi::PyErr_SetInterrupt()) };
        let found = Python::try_attach(is_pending).flatten().is_some();
        asked = Instant::now();
        found
    }
}

/// Work on this thread that [`ctrl_c`] may stop. If the signal's handler raises nothing, it is done again.
pub(crate) fn computing<T: Send>(py: Python<'_>, mut work: impl FnMut() -> tensorite::Result<T> + Send) -> Result<T> {
    loop {
        match py.detach(&mut work) {
            Err(error) if error.kind() == ErrorKind::Interrupted => py.check_signals()?,
            outcome => return Ok(outcome?),
        }
    }
}

enum Message<R, T> {
    Report(R),
    Done(tensorite::Result<T>),
}

/// Work on a thread of its own, whose reports reach `hear` on this one. After an exception, its next report ends it.
pub(crate) fn in_background<R: Send + 'static, T: Send + 'static>(
    py: Python<'_>,
    mut hear: impl FnMut(R) -> PyResult<()>,
    work: impl FnOnce(&dyn Fn(R)) -> tensorite::Result<T> + Send + 'static,
) -> Result<T> {
    let ((sender, mut messages), (alive, ended)) = (mpsc::sync_channel(0), mpsc::channel::<()>());
    let body = move || {
        // Progress has no way to fail, so it unwinds. That runs no panic hook, and drops what was half made.
        let report =
            |report| sender.send(Message::Report(report)).unwrap_or_else(|_| panic::resume_unwind(Box::new(())));
        let _alive = alive;
        _ = sender.send(Message::Done(work(&report)));
    };
    thread::Builder::new().name("tensorite-task".into()).stack_size(16 << 20).spawn(body).map_err(Error::from)?;
    let failure = loop {
        let own = &mut messages;
        let heard = match py.detach(move || own.recv_timeout(PATIENCE)) {
            Ok(Message::Done(outcome)) => return Ok(outcome?),
            Ok(Message::Report(report)) => hear(report),
            Err(mpsc::RecvTimeoutError::Timeout) => Ok(()),
            Err(_) => return Err(Error::new(ErrorKind::Internal, "the work has ended in a panic").into()),
        };
        if let Err(failure) = heard.and_then(|()| py.check_signals()) {
            break failure;
        }
    };
    drop(messages);
    _ = py.detach(move || ended.recv_timeout(GRACE));
    Err(failure.into())
}

/// The same for work that reports nothing, and so is left to end by itself.
pub(crate) fn aside<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> tensorite::Result<T> + Send + 'static,
) -> Result<T> {
    in_background(py, |()| Ok(()), |_| work())
}

/// Owns threads, which the child of a fork does not inherit.
pub(crate) struct Unforked<T> {
    value: Option<T>,
    process: u32,
}

impl<T> Unforked<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { value: Some(value), process: std::process::id() }
    }

    pub(crate) fn get(&self) -> tensorite::Result<&T> {
        let message = "a model does not survive a fork: load it in the child, or use the start method \"spawn\"";
        self.value.as_ref().filter(|_| self.process == std::process::id()).ok_or_else(|| Error::unsupported(message))
    }
}

impl<T> Drop for Unforked<T> {
    /// A child would wait for ever for those threads to end.
    fn drop(&mut self) {
        if self.process != std::process::id() {
            std::mem::forget(self.value.take());
        }
    }
}

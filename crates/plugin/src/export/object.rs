//! What lies behind a handle, and the one way into the back end's code: with its log connected and its panics caught.

use crate::abi::{Handle, Reply, Status, c_string};
use tensorite_base::{Result, catch_panic};
use tracing::Dispatch;

pub(super) struct Object<T> {
    pub value: T,
    /// Leads to the host that made this object. One library may serve several hosts, so it is not global.
    log: Dispatch,
}

impl Object<()> {
    pub(super) fn root(log: Dispatch) -> Self {
        Self { value: (), log }
    }
}

impl<T> Object<T> {
    /// A handle that owns `value` until [`free`].
    pub(super) fn child<U>(&self, value: U) -> Handle {
        Handle(Box::into_raw(Box::new(Object { value, log: self.log.clone() })).cast())
    }

    /// # Safety
    /// The handle must come from `child::<T>`, and not be freed during `'a`.
    pub(super) unsafe fn get<'a>(handle: Handle) -> &'a Self {
        // SAFETY: by the caller.
        unsafe { &*handle.0.cast() }
    }

    /// # Safety
    /// As [`get`](Self::get), and nothing else may use the handle during `'a`.
    pub(super) unsafe fn get_mut<'a>(handle: Handle) -> &'a mut Self {
        // SAFETY: by the caller.
        unsafe { &mut *handle.0.cast() }
    }

    pub(super) fn call<R>(&self, body: impl FnOnce(&T) -> Result<R>) -> Result<R> {
        enter(&self.log, || body(&self.value))
    }

    pub(super) fn call_mut<R>(&mut self, body: impl FnOnce(&mut T) -> Result<R>) -> Result<R> {
        enter(&self.log, || body(&mut self.value))
    }

    /// For the functions that have no status.
    pub(super) fn call_or<R>(&self, fallback: R, body: impl FnOnce(&T) -> R) -> R {
        enter_or(&self.log, fallback, || body(&self.value))
    }

    pub(super) fn call_mut_or<R>(&mut self, fallback: R, body: impl FnOnce(&mut T) -> R) -> R {
        enter_or(&self.log, fallback, || body(&mut self.value))
    }
}

fn enter<R>(log: &Dispatch, body: impl FnOnce() -> Result<R>) -> Result<R> {
    catch_panic(|| tracing::dispatcher::with_default(log, body))
}

/// With no status to carry it, a panic goes to the log.
fn enter_or<R>(log: &Dispatch, fallback: R, body: impl FnOnce() -> R) -> R {
    let logged = || catch_panic(|| Ok(body())).inspect_err(|error| tracing::error!("{error}"));
    enter(log, logged).unwrap_or(fallback)
}

/// # Safety
/// The handle must come from `child::<T>`, and is not used again.
pub(super) unsafe extern "C" fn free<T>(handle: Handle) {
    // SAFETY: by the caller.
    let Object::<T> { value, log } = *unsafe { Box::from_raw(handle.0.cast()) };
    enter_or(&log, (), || drop(value));
}

/// Ends a call: an error's kind becomes the status, and its message goes to the reply.
///
/// # Safety
/// `reply` must be that of the call in progress.
pub(super) unsafe fn status(reply: *mut Reply, result: Result<()>) -> Status {
    let Err(error) = result else { return Status::OK };
    // SAFETY: by the caller, and the message outlives its use.
    unsafe { ((*reply).error)(reply, c_string(&error.to_string()).as_ptr()) };
    Status::of(&error)
}

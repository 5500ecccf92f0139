//! The host's side: the back-end traits over a plug-in's table.
//!
//! These types keep the promises that the header makes to a plug-in. Each holds its parent, so handles are freed
//! children first. Ranges and owners are checked before a call, and locks keep apart the calls that must not overlap.

mod answers;
mod buffer;
mod device;
mod host_memory;
mod stream;

use crate::abi::{self, Handle, Table};
use crate::{library, log};
use answers::ask;
use device::PluginDevice;
use std::{ffi::CString, fmt, path::Path, sync::Arc};
use tensorite_base::{Backend, Device, Error, ExtraFunction, Guid, Result};

/// A back end that was loaded from a library. Clones are the same back end.
///
/// It is closed when the last clone, device, buffer, stream and plan is gone. The library itself is never unloaded,
/// because its threads, thread-local destructors and exit handlers may run at any later time.
///
/// A buffer serves only the device that allocated it, and a plan only the stream that compiled it. Each call of
/// [`devices`](Backend::devices) gives new devices. A run holds its stream and its buffers, so its interrupt must not
/// use those buffers or drop that stream's plans.
#[derive(Clone)]
pub struct Plugin(Arc<OpenBackend>);

struct OpenBackend {
    table: Table,
    handle: Handle,
    name: String,
    guid: Guid,
    score: u32,
}

impl Plugin {
    /// Loads the file at `path`. A relative path starts at the current folder, and is looked for nowhere else.
    ///
    /// The error says why the file cannot be used, and leaves naming it to the caller. A plug-in that cannot run on
    /// this machine does load: its [`score`](Backend::score) is zero, and [`devices`](Backend::devices) says why.
    ///
    /// # Safety
    /// This runs the library's code. If the file is a whole library that defines the entry point, it must keep the
    /// rules of `tensorite_backend.h`. It must not be rewritten in place while the process lives.
    pub unsafe fn load(path: &Path) -> Result<Self> {
        // SAFETY: by the caller.
        unsafe { Self::open(library::entry(path)?(abi::VERSION)) }
    }

    /// # Safety
    /// `table` must be what a plug-in's entry point gave.
    pub(crate) unsafe fn open(table: *const Table) -> Result<Self> {
        // SAFETY: by the caller.
        let table = unsafe { Table::copy_of(table) }?;
        // SAFETY: the host's functions are static.
        let opened = ask(|reply| unsafe { (table.open)(&log::HOST, reply) })?.backend;
        let (handle, name, guid, score) = opened.ok_or_else(|| Error::malformed("the plug-in opened no back end"))?;
        Ok(Self(Arc::new(OpenBackend { table, handle, name, guid, score })))
    }
}

impl Backend for Plugin {
    fn name(&self) -> &str {
        &self.0.name
    }

    fn guid(&self) -> Guid {
        self.0.guid
    }

    fn score(&self) -> u32 {
        self.0.score
    }

    fn devices(&self) -> Result<Vec<Arc<dyn Device>>> {
        // SAFETY: the back end is open.
        let listed = ask(|reply| unsafe { (self.0.table.devices)(self.0.handle, reply) })?.devices;
        Ok(listed.into_iter().map(|(handle, info)| Arc::new(PluginDevice::new(&self.0, handle, info)) as _).collect())
    }

    fn function(&self, name: &str) -> Option<ExtraFunction> {
        let (function, name) = (self.0.table.function?, CString::new(name).ok()?);
        // SAFETY: the back end is open, and the name outlives the call.
        unsafe { function(self.0.handle, name.as_ptr()) }
    }
}

impl fmt::Debug for Plugin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Plugin").field(&self.name()).finish()
    }
}

impl Drop for OpenBackend {
    fn drop(&mut self) {
        if let Some(close) = self.table.close {
            // SAFETY: its devices are closed, since each held it.
            unsafe { close(self.handle) }
        }
    }
}

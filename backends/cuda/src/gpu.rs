//! One GPU's context and loaded kernels. Both are made at first use, since listing a device should cost nothing.

use crate::driver::{Driver, Handle};
use crate::hardware::Hardware;
use crate::kernels::{self, Function};
use std::collections::HashMap;
use std::ffi::c_int;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, RwLock};
use tensorite_base::{DeviceMemory, ErrorKind, Result};

pub(crate) struct Gpu {
    pub hardware: Hardware,
    /// Counts the changes to which weights are packed. Whoever reads weights holds it, and whoever changes them waits.
    pub packing_epoch: RwLock<u64>,
    driver: Arc<Driver>,
    device: c_int,
    /// The primary one, which the rest of the process shares.
    context: OnceLock<Handle>,
    code: Mutex<Code>,
}

#[derive(Default)]
struct Code {
    modules: HashMap<&'static str, Handle>,
    functions: HashMap<Function, Handle>,
}

/// All that a lock here guards stays valid whatever panics.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Of the GPU whose context is current.
fn current_memory(driver: &Driver) -> Result<DeviceMemory> {
    let (mut free, mut total) = (0, 0);
    // SAFETY: it only writes the two numbers.
    unsafe { driver.memory_info(&mut free, &mut total) }?;
    Ok(DeviceMemory::new(free as u64, total as u64))
}

impl Gpu {
    pub(crate) fn new(driver: Arc<Driver>, device: c_int, hardware: Hardware) -> Self {
        Self {
            hardware,
            packing_epoch: RwLock::new(0),
            driver,
            device,
            context: OnceLock::new(),
            code: Mutex::default(),
        }
    }

    fn context(&self) -> Result<Handle> {
        if let Some(&context) = self.context.get() {
            return Ok(context);
        }
        let mut context = Handle::default();
        // SAFETY: the device is the driver's. If another thread was first, this second reference is given back.
        unsafe {
            self.driver.retain_context(&mut context, self.device)?;
            self.context.set(context).or_else(|_| self.driver.release_context(self.device))?;
        }
        Ok(context)
    }

    /// Calls the driver with this GPU's context current, and leaves the thread's own as it was.
    pub(crate) fn call<T>(&self, body: impl FnOnce(&Driver) -> Result<T>) -> Result<T> {
        // SAFETY: the context lives as long as `self`.
        unsafe { self.driver.push_context(self.context()?) }?;
        let result = body(&self.driver).map_err(|error| match error.kind() {
            ErrorKind::OutOfMemory => match current_memory(&self.driver) {
                Ok(memory) => error.context(format_args!("{} of {} bytes are free", memory.free, memory.total)),
                Err(_) => error,
            },
            _ => error,
        });
        // SAFETY: it was pushed above.
        let popped = unsafe { self.driver.pop_context(&mut Handle::default()) };
        result.and_then(|value| popped.map(|()| value))
    }

    /// Gives something back to the driver. That fails only once the context is gone, and then so is the thing.
    pub(crate) fn release(&self, body: impl FnOnce(&Driver) -> Result<()>) {
        self.call(body).unwrap_or_else(|error| tracing::debug!("while freeing: {error}"));
    }

    pub(crate) fn memory(&self) -> Result<DeviceMemory> {
        self.call(current_memory)
    }

    /// Waits for every stream.
    pub(crate) fn synchronize(&self) -> Result<()> {
        // SAFETY: it has no arguments.
        self.call(|driver| unsafe { driver.synchronize_context() })
    }

    /// Loads a kernel if this is its first use. The context must be current.
    pub(crate) fn function(&self, driver: &Driver, function: Function) -> Result<Handle> {
        const MOST_SHARED_BYTES: c_int = 8;
        const SHARED_PERCENTAGE: c_int = 9;
        let mut code = lock(&self.code);
        if let Some(&handle) = code.functions.get(&function) {
            return Ok(handle);
        }
        let (Function(file, name), mut module, mut handle) = (function, Handle::default(), Handle::default());
        if !code.modules.contains_key(file) {
            // SAFETY: nvcc made the image.
            unsafe { driver.load_module(&mut module, kernels::image(self.hardware.kernels, file)?.as_ptr()) }?;
            code.modules.insert(file, module);
        }
        // SAFETY: the module is loaded.
        unsafe {
            driver.function(&mut handle, code.modules[file], name.as_ptr())?;
            driver.set_function_attribute(handle, MOST_SHARED_BYTES, self.hardware.shared_per_block as c_int)?;
            // Kernels that divide the first-level cache in different ways cannot overlap.
            driver.set_function_attribute(handle, SHARED_PERCENTAGE, 100)?;
        }
        code.functions.insert(function, handle);
        Ok(handle)
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        if self.context.get().is_some() {
            for &module in lock(&self.code).modules.values() {
                // SAFETY: every stream holds the GPU and waits as it is dropped, so no kernel is running.
                self.release(|driver| unsafe { driver.unload_module(module) });
            }
            // SAFETY: it was retained once.
            drop(unsafe { self.driver.release_context(self.device) });
        }
    }
}

//! `tensorite_registry`.

use crate::arguments::{Out, Text, c_origin, c_string, required};
use crate::device::DeviceHandle;
use crate::status::{Status, free, status};
use std::ffi::{CString, c_char};
use std::sync::OnceLock;
use tensorite::{Device, Error, Registry, Result, ensure};

const BUILT_IN: u32 = 1;
const DISCOVER: u32 = 2;

pub(crate) struct RegistryHandle {
    pub(crate) registry: Registry,
    /// The paths and reasons that have been lent to the caller.
    skipped: OnceLock<Vec<[CString; 2]>>,
}

impl RegistryHandle {
    fn for_loading(&mut self) -> &mut Registry {
        self.skipped.take();
        &mut self.registry
    }

    fn skipped(&self) -> &[[CString; 2]] {
        let skipped = self.registry.skipped().iter();
        self.skipped.get_or_init(|| skipped.map(|it| [c_origin(&it.origin), c_string(&it.reason)]).collect())
    }
}

fn nth<T>(items: &[T], index: usize) -> Result<&T> {
    items.get(index).ok_or_else(|| Error::invalid(format!("the index is {index}, and the count is {}", items.len())))
}

/// The body of a function that gives a device.
fn choose(
    handle: Option<&RegistryHandle>,
    device: Out<Box<DeviceHandle>>,
    choice: impl FnOnce(&Registry) -> Result<Device>,
) -> Status {
    status(|| {
        let (handle, device) = (required(handle, "registry")?, required(device, "device")?);
        device.write(Box::new(DeviceHandle::new(choice(&handle.registry)?)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_registry_new(flags: u32, handle: Out<Box<RegistryHandle>>) -> Status {
    status(|| {
        let (handle, unknown) = (required(handle, "registry")?, flags & !(BUILT_IN | DISCOVER));
        ensure!(unknown == 0, "this version does not know the registry flags {unknown:#x}");
        let mut registry = if flags & BUILT_IN != 0 { Registry::built_in() } else { Registry::empty() };
        if flags & DISCOVER != 0 {
            registry.discover();
        }
        handle.write(Box::new(RegistryHandle { registry, skipped: OnceLock::new() }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_registry_free(handle: Option<Box<RegistryHandle>>) {
    free(handle);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tensorite_registry_load(handle: Option<&mut RegistryHandle>, file: Option<Text>) -> Status {
    status(|| {
        let (handle, file) = (required(handle, "registry")?, required(file, "file")?.path()?);
        // SAFETY: the caller vouches for the file.
        unsafe { handle.for_loading().load(file) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tensorite_registry_load_folder(
    handle: Option<&mut RegistryHandle>,
    folder: Option<Text>,
) -> Status {
    status(|| {
        let (handle, folder) = (required(handle, "registry")?, required(folder, "folder")?.path()?);
        // SAFETY: the caller vouches for the folder's libraries.
        unsafe { handle.for_loading().load_folder(folder) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_registry_device_count(handle: Option<&RegistryHandle>, count: Out<usize>) -> Status {
    status(|| {
        required(count, "count")?.write(required(handle, "registry")?.registry.devices().len());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_registry_device(
    handle: Option<&RegistryHandle>,
    index: usize,
    device: Out<Box<DeviceHandle>>,
) -> Status {
    choose(handle, device, |registry| nth(registry.devices(), index).cloned())
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_registry_find_device(
    handle: Option<&RegistryHandle>,
    name: Option<Text>,
    device: Out<Box<DeviceHandle>>,
) -> Status {
    choose(handle, device, |registry| registry.device(required(name, "name")?.str()?))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_registry_best_device(
    handle: Option<&RegistryHandle>,
    device: Out<Box<DeviceHandle>>,
) -> Status {
    choose(handle, device, |registry| registry.best())
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_registry_skipped_count(handle: Option<&RegistryHandle>, count: Out<usize>) -> Status {
    status(|| {
        required(count, "count")?.write(required(handle, "registry")?.skipped().len());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_registry_skipped(
    handle: Option<&RegistryHandle>,
    index: usize,
    path: Out<*const c_char>,
    reason: Out<*const c_char>,
) -> Status {
    status(|| {
        let (path, reason) = (required(path, "path")?, required(reason, "reason")?);
        let [own_path, own_reason] = nth(required(handle, "registry")?.skipped(), index)?;
        path.write(own_path.as_ptr());
        reason.write(own_reason.as_ptr());
        Ok(())
    })
}

//! The plug-in's side: a table of C functions over any [`Backend`].
//!
//! Each function trusts its arguments to be as the header says. That is the safety contract of them all.

mod device;
mod object;
mod stream;

use crate::abi::{self, Handle, Reply, Status, Table, c_string};
use crate::log::Forward;
use device::{ExportedBuffer, ExportedDevice};
use object::{Object, free, status};
use std::ffi::{CStr, c_char, c_void};
use std::ptr;
use stream::{ExportedPlan, ExportedStream};
use tensorite_base::{Backend, Error, ExtraFunction, Program, Result};
use tracing::Dispatch;

/// Makes this library a plug-in. The expression builds its [`Backend`], anew each time that a host loads it.
///
/// Use it once, in a crate with `crate-type = ["cdylib"]`. A panic in the back end reaches the host as an error,
/// unless the library is built with `panic = "abort"`.
///
/// ```
/// tensorite_plugin::export!(tensorite_reference::ReferenceBackend::new());
/// ```
#[macro_export]
macro_rules! export {
    ($backend:expr $(,)?) => {
        const _: () = {
            struct __Exported;

            impl $crate::__private::Export for __Exported {
                fn backend() -> ::std::boxed::Box<dyn $crate::__private::Backend> {
                    ::std::boxed::Box::new($backend)
                }
            }

            #[unsafe(no_mangle)]
            extern "C" fn tensorite_backend_entry(_host_abi_version: u32) -> *const ::std::ffi::c_void {
                $crate::__private::table::<__Exported>()
            }
        };
    };
}

/// Names the back end that a table opens, since a C function carries no data.
pub trait Export {
    /// Builds it.
    fn backend() -> Box<dyn Backend>;
}

/// The `tsb_table` that opens `E`'s back end.
pub fn table<E: Export>() -> *const c_void {
    let table: &'static Table = &const {
        Table {
            size: size_of::<Table>(),
            abi_version: abi::VERSION,
            open: open::<E>,
            devices,
            supports: device::supports,
            allocate: device::allocate,
            write: device::write,
            read: device::read,
            free_buffer: free::<ExportedBuffer>,
            open_stream: stream::open,
            compile: stream::compile,
            run: stream::run,
            free_plan: free::<ExportedPlan>,
            close: Some(free::<ExportedBackend>),
            close_device: Some(free::<ExportedDevice>),
            close_stream: Some(free::<ExportedStream>),
            function: Some(function),
            memory: Some(device::memory),
            load_weight: Some(device::load_weight),
            estimate: Some(stream::estimate),
            synchronize: Some(stream::synchronize),
            set_interrupt: Some(stream::set_interrupt),
            threads: Some(stream::threads),
            step_times: Some(stream::step_times),
            measure_limits: Some(stream::measure_limits),
            allocate_host: Some(device::allocate_host),
            free_host: Some(free::<tensorite_base::HostBytes>),
        }
    };
    ptr::from_ref(table).cast()
}

type ExportedBackend = Box<dyn Backend>;

unsafe extern "C" fn open<E: Export>(host: *const abi::Host, reply: *mut Reply) -> Status {
    // SAFETY: every host of this version has all the fields that we know.
    let root = Object::root(Dispatch::new(Forward(unsafe { *host })));
    let opened = root.call(|()| {
        let backend = E::backend();
        let (name, guid, score) = (c_string(backend.name()), backend.guid().to_bytes(), backend.score().into());
        let (size, backend) = (size_of::<abi::BackendInfo>(), root.child::<ExportedBackend>(backend));
        // SAFETY: the reply is this call's, and the name outlives its use.
        unsafe { ((*reply).backend)(reply, &abi::BackendInfo { size, backend, name: name.as_ptr(), guid, score }) };
        Ok(())
    });
    // SAFETY: the reply is this call's.
    unsafe { status(reply, opened) }
}

unsafe extern "C" fn devices(backend: Handle, reply: *mut Reply) -> Status {
    // SAFETY: `open` made the handle.
    let backend = unsafe { Object::<ExportedBackend>::get(backend) };
    let listed = backend.call(|own| {
        // All that can fail comes first, so that a failure leaves no handle behind.
        let devices: Vec<_> = own.devices()?.into_iter().map(|device| (device.info().clone(), device)).collect();
        for (info, device) in devices {
            let (name, description) = (c_string(&info.name), c_string(&info.description));
            let pairs: Vec<_> = info.capabilities.iter().flat_map(|(a, b)| [c_string(a), c_string(b)]).collect();
            let capabilities: Vec<_> = pairs.iter().map(|text| text.as_ptr()).chain([ptr::null()]).collect();
            let info = abi::DeviceInfo {
                size: size_of::<abi::DeviceInfo>(),
                device: backend.child::<ExportedDevice>(device),
                name: name.as_ptr(),
                description: description.as_ptr(),
                kind: abi::DEVICE_KINDS.iter().position(|&kind| kind == info.kind).unwrap_or(0) as u32,
                capabilities: capabilities.as_ptr(),
            };
            // SAFETY: the reply is this call's, and the strings outlive their use.
            unsafe { ((*reply).device)(reply, &info) };
        }
        Ok(())
    });
    // SAFETY: the reply is this call's.
    unsafe { status(reply, listed) }
}

unsafe extern "C" fn function(backend: Handle, name: *const c_char) -> Option<ExtraFunction> {
    // SAFETY: `open` made the handle, and the name is a string.
    let (backend, name) = unsafe { (Object::<ExportedBackend>::get(backend), CStr::from_ptr(name)) };
    backend.call_or(None, |backend| backend.function(name.to_str().ok()?))
}

/// The host has checked the program, so one that does not decode has an op or a type from a later release.
fn decode(bytes: &[u8]) -> Result<Program> {
    Program::from_bytes(bytes).map_err(|error| Error::unsupported(format!("the plug-in may be too old: {error}")))
}

//! The other direction: a back-end library of ggml 1.0 as one of Tensorite's back ends.
//!
//! Each instruction becomes a few of ggml's nodes, and the library is asked about each. What it declines, or what ggml
//! defines otherwise than we do, is unsupported, and so the scheduler gives it to another device.

mod api;
mod buffer;
mod device;
mod indices;
mod lower;
mod stream;
mod tensors;

use crate::abi::API_VERSION;
use crate::host::symbol;
use api::{Api, Handle, text};
use device::{Hardware, ImportedDevice};
use std::{ffi::c_int, fmt, path::Path, sync::Arc};
use tensorite_base::{Backend, Device, Error, Guid, Result};
use tensorite_plugin::__private::Inspected;

/// What a library that was built for loading exports.
const ENTRY: &str = "ggml_backend_init";

/// A back end of ggml. Its devices are named as ggml names them, in lower case and after `ggml-`.
pub struct Imported {
    name: String,
    guid: Guid,
    score: u32,
    devices: Vec<Arc<dyn Device>>,
}

impl Imported {
    /// Loads a library for the rest of the process's life, whether it was built for loading or for linking.
    ///
    /// A library that is no back end of ggml, or is also a Tensorite plug-in, gives `None` and is not run. The error
    /// says why the file cannot be used, and leaves naming it to the caller.
    ///
    /// # Safety
    /// This runs the library's code, which must keep ggml's rules. Even then, its own assertions may abort the process.
    pub unsafe fn load(path: &Path) -> Result<Option<Self>> {
        let file = Inspected::new(path)?;
        let Some(entry) = entry(file.exports()).filter(|_| !file.is_plugin()) else { return Ok(None) };
        // SAFETY: the caller's promise.
        let library = unsafe { file.open() }?;
        let api = Api::behind(&library)?;

        // SAFETY: the library belongs to ggml 1.0, whose headers give these functions these types. One that scores
        // zero may be built for another processor, so nothing else in it is called.
        unsafe {
            let score = symbol::<unsafe extern "C" fn() -> c_int>(&library, "ggml_backend_score").map_or(1, |it| it());
            if score <= 0 {
                return Err(Error::unsupported("it cannot run on this machine: its score is 0"));
            }
            let registry = symbol::<unsafe extern "C" fn() -> Option<Handle>>(&library, entry)?();
            let registry = registry.ok_or_else(|| Error::unsupported("it does not start on this machine"))?;
            let version = registry.first_field::<c_int>();
            if version != API_VERSION {
                return Err(Error::unsupported(format!("it has ggml's back-end API {version}, not {API_VERSION}")));
            }

            let name = prefixed(&text((api.backend_reg_name)(registry)));
            let handles =
                (0..(api.backend_reg_dev_count)(registry)).flat_map(|it| (api.backend_reg_dev_get)(registry, it));
            let all: Vec<_> = handles.map(|device| Arc::new(Hardware::new(api, registry, device))).collect();
            let first = all.first().ok_or_else(|| Error::unsupported(format!("{name}: it finds no device")))?;
            let guid = stream::Queue::open(first)?.guid();
            let devices = all.into_iter().map(|hardware| Arc::new(ImportedDevice(hardware)) as _).collect();
            Ok(Some(Self { name, guid, score: score.cast_unsigned(), devices }))
        }
    }
}

impl Backend for Imported {
    fn name(&self) -> &str {
        &self.name
    }

    fn guid(&self) -> Guid {
        self.guid
    }

    fn score(&self) -> u32 {
        self.score
    }

    fn devices(&self) -> Result<Vec<Arc<dyn Device>>> {
        Ok(self.devices.clone())
    }
}

impl fmt::Debug for Imported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Imported").field(&self.name).finish()
    }
}

fn prefixed(name: &str) -> String {
    format!("ggml-{}", name.to_lowercase())
}

/// The function that gives the library's registry. Built for linking, it has only `ggml_backend_NAME_reg`.
fn entry(exports: &[String]) -> Option<&str> {
    let is_for_linking = |export: &&str| {
        let name = export.strip_prefix("ggml_backend_").and_then(|rest| rest.strip_suffix("_reg"));
        name.is_some_and(|name| !name.contains('_'))
    };
    let mut exports = exports.iter().map(String::as_str);
    exports.clone().find(|&export| export == ENTRY).or_else(|| exports.find(is_for_linking))
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_back_end_has_an_entry() {
        let entry = |exports: &[&str]| {
            super::entry(&Vec::from_iter(exports.iter().map(|&name| name.to_owned()))).map(str::to_owned)
        };
        assert_eq!(entry(&["ggml_backend_vk_reg", "ggml_backend_init"]).unwrap(), "ggml_backend_init");
        assert_eq!(entry(&["ggml_backend_vk_init", "ggml_backend_vk_reg"]).unwrap(), "ggml_backend_vk_reg");
        // These are in ggml's own two libraries.
        assert_eq!(entry(&["ggml_backend_dev_backend_reg", "ggml_backend_init_best", "ggml_backend_reg_get"]), None);
    }
}

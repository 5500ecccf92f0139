//! Vulkan's statuses, as our errors.

use ash::{prelude::VkResult, vk};
use tensorite_base::{Error, ErrorKind, Result};

pub(crate) trait Doing<T> {
    /// Names what was being done, such as "submitting work".
    fn doing(self, what: &str) -> Result<T>;
}

impl<T> Doing<T> for VkResult<T> {
    fn doing(self, what: &str) -> Result<T> {
        self.map_err(|status| {
            let (kind, meaning) = match status {
                vk::Result::ERROR_DEVICE_LOST => (ErrorKind::DeviceLost, "the device was lost"),
                vk::Result::ERROR_OUT_OF_DEVICE_MEMORY => (ErrorKind::OutOfMemory, "the device is out of memory"),
                vk::Result::ERROR_OUT_OF_HOST_MEMORY => (ErrorKind::OutOfMemory, "the host is out of memory"),
                vk::Result::ERROR_TOO_MANY_OBJECTS => (ErrorKind::OutOfMemory, "the driver allows no more of them"),
                vk::Result::ERROR_INCOMPATIBLE_DRIVER => (ErrorKind::Unsupported, "there is no Vulkan driver"),
                _ => (ErrorKind::Internal, "the driver failed"),
            };
            Error::new(kind, format!("{what}: {meaning} ({status:?})"))
        })
    }
}

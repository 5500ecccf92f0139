//! The parts of `VK_NV_cooperative_matrix2` that are used. It is newer than `ash`.

use ash::vk;
use std::ffi::{CStr, c_void};
use std::ptr;

pub(crate) const NAME: &CStr = c"VK_NV_cooperative_matrix2";
pub(crate) const LIST_GRAINS: &CStr = c"vkGetPhysicalDeviceCooperativeMatrixFlexibleDimensionsPropertiesNV";

pub(crate) type ListGrains = unsafe extern "system" fn(vk::PhysicalDevice, *mut u32, *mut Grain) -> vk::Result;

/// `VkPhysicalDeviceCooperativeMatrix2FeaturesNV`.
#[repr(C)]
pub(crate) struct Features {
    kind: vk::StructureType,
    next: *mut c_void,
    workgroup_scope: vk::Bool32,
    /// Flexible dimensions, reductions, conversions, and functions of each value.
    used: [vk::Bool32; 4],
    tensor_addressing: vk::Bool32,
    block_loads: vk::Bool32,
}

impl Features {
    pub(crate) fn new(asks: bool) -> Self {
        let (kind, next) = (vk::StructureType::from_raw(1_000_593_000), ptr::null_mut());
        Self { kind, next, workgroup_scope: 0, used: [asks.into(); 4], tensor_addressing: 0, block_loads: 0 }
    }

    pub(crate) fn suffice(&self) -> bool {
        !self.used.contains(&vk::FALSE)
    }
}

// SAFETY: it starts as all chained structures do, and the extension allows it in this chain.
unsafe impl vk::ExtendsPhysicalDeviceFeatures2 for Features {}
// SAFETY: and in this one.
unsafe impl vk::ExtendsDeviceCreateInfo for Features {}

/// `VkCooperativeMatrixFlexibleDimensionsPropertiesNV`: any multiples of these sides work.
#[repr(C)]
#[derive(Clone)]
pub(crate) struct Grain {
    kind: vk::StructureType,
    next: *mut c_void,
    pub sides: [u32; 3],
    pub types: [vk::ComponentTypeKHR; 4],
    saturates: vk::Bool32,
    pub scope: vk::ScopeKHR,
    workgroup_threads: u32,
}

impl Default for Grain {
    fn default() -> Self {
        Self {
            kind: vk::StructureType::from_raw(1_000_593_001),
            next: ptr::null_mut(),
            sides: [0; 3],
            types: Default::default(),
            saturates: 0,
            scope: vk::ScopeKHR::default(),
            workgroup_threads: 0,
        }
    }
}

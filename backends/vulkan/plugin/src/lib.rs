//! The Vulkan back end as a library of its own.

tensorite_plugin::export!(tensorite_vulkan::VulkanBackend::new());
tensorite_ggml::export!(tensorite_vulkan::VulkanBackend::new());

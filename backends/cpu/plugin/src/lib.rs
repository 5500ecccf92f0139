//! The CPU back end as a library of its own. The entry points are here, not in the back end's crate, so that a
//! program can link several back ends in.

tensorite_plugin::export!(tensorite_cpu::CpuBackend::new());
tensorite_ggml::export!(tensorite_cpu::CpuBackend::new());

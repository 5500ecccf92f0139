//! The CUDA back end as a library of its own.

tensorite_plugin::export!(tensorite_cuda::CudaBackend::new());
tensorite_ggml::export!(tensorite_cuda::CudaBackend::new());

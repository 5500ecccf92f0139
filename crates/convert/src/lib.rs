//! Converts safetensors models to GGUF, and quantizes them.

//! The block formats of GGUF files, with their quantizers.

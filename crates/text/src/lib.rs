//! Tokenizers, chat templates and samplers for GGUF language models.

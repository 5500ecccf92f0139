//! A fast tensor library for quantized models.

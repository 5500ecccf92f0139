//! Tensor graphs, and their lowering to programs.

// What the docs' Rust fragments take for granted. `test_docs.py` puts each in place of the last comment.

#![allow(unused, unreachable_code)]

use tensorite::{gguf::Gguf, *};
use tensorite_models::*;
use tensorite_text::*;

fn given<T>() -> T {
    unimplemented!("this is only type-checked")
}

fn fragment() -> Result<()> {
    let (registry, device, mut session): (Registry, Device, Session) = given();
    let (graph, mut executable, ty, source): (Graph, Executable, TensorType, gguf::Tensor) = given();
    let (gguf, mut options, ranks, prompt): (Gguf, PlacementOptions, Ranks, Vec<u32>) = given();
    // FRAGMENT
}

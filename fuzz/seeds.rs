//! Writes a valid input for each target, so that the fuzzer starts past the first checks.

use std::{fs, path::Path};
use tensorite_base::{DType::*, StorageKind::*, *};
use tensorite_gguf::{Metadata, Writer};

fn main() -> Result<()> {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus");
    ["gguf", "program", "template"].iter().try_for_each(|target| fs::create_dir_all(corpus.join(target)))?;
    gguf(&corpus.join("gguf/seed"))?;
    let cases = include_str!("../crates/jinja/tests/jinja/cases.txt").lines().filter_map(|line| line.split_once("  ⇒"));
    for (number, (source, _)) in cases.enumerate() {
        fs::write(corpus.join(format!("template/seed-{number}")), source.replace('⏎', "\n"))?;
    }
    Ok(fs::write(corpus.join("program/seed"), layer()?.to_bytes())?)
}

fn gguf(path: &Path) -> Result<()> {
    let mut metadata = Metadata::new();
    metadata.insert("general.alignment", 32u32);
    metadata.insert("split.count", 0u16);
    metadata.insert("text", "é");
    metadata.insert("numbers", vec![1.5f32, -2.0]);
    let tensors = [("a", TensorType::new(F32, &[3])?), ("b", TensorType::new(Q4_0, &[2, 32])?)];
    let mut writer = Writer::create(path, &metadata, tensors)?;
    tensors.iter().try_for_each(|(_, ty)| writer.write(&vec![1; ty.bytes()?]))?;
    writer.finish()
}

/// The ops of a decoder layer, which have most of the planner's patterns.
fn layer() -> Result<Program> {
    let mut program = Program::new();
    let mut input = |dtype, shape: &[usize]| program.add_tensor(External, TensorType::new(dtype, shape)?);
    let (table, ids, w) = (input(F32, &[9, 32])?, input(I32, &[2])?, input(Q4_0, &[32, 32])?);
    let (cache, output) = (input(F16, &[4, 2, 16])?, input(F32, &[2, 32])?);
    let mut value = |op: Op, inputs: &[View]| {
        let ty = op.infer(&Vec::from_iter(inputs.iter().map(View::ty)))?;
        let result = if op == Op::SetRows { cache } else { program.add_tensor(Temporary, ty)? };
        program.push(op, inputs, result).map(|()| result)
    };
    let x = value(Op::GetRows, &[table, ids])?;
    let normed = value(Op::RmsNorm { eps: 1e-5 }, &[x])?;
    let heads = value(Op::MatMul, &[normed, w])?.reshape([2, 2, 16].into()).expect("it is contiguous");
    let heads = value(Op::Rope(Rope::new(RopeLayout::Halves, 16, 1e4)), &[heads, ids])?;
    value(Op::SetRows, &[heads, ids, cache])?;
    value(Op::Attention(Attention::new(0.25, Mask::Causal)), &[heads, cache, cache, ids])?;
    let (gate, up) = (value(Op::MatMul, &[normed, w])?, value(Op::MatMul, &[normed, w])?);
    let gate = value(Op::Unary(UnaryOp::Silu), &[gate])?;
    let gated = value(Op::Binary(BinaryOp::Mul), &[gate, up])?;
    value(Op::Reduce { op: ReduceOp::Sum, axis: 1 }, &[gated])?;
    program.push(Op::Binary(BinaryOp::Add), &[gated, x], output).map(|()| program)
}

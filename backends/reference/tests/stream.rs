//! Temporaries, memory and refusals.

use std::sync::Arc;
use tensorite_base::{StorageKind::*, *};
use tensorite_reference::ReferenceBackend;

fn device() -> Arc<dyn Device> {
    ReferenceBackend::new().devices().unwrap().remove(0)
}

fn floats(program: &mut Program, kind: StorageKind, len: usize) -> View {
    program.add_tensor(kind, TensorType::new(DType::F32, &[len]).unwrap()).unwrap()
}

/// Runs a program whose one external is a single `f32`.
fn run(program: &Program, value: f32) -> Result<f32> {
    let (buffer, mut bytes) = (device().allocate(4)?, value.to_le_bytes());
    buffer.write(0, &bytes)?;
    let mut stream = device().open_stream(&StreamOptions::default())?;
    let plan = stream.compile(program)?;
    stream.run(&*plan, &[buffer.clone().into()])?;
    buffer.read(0, &mut bytes)?;
    Ok(f32::from_le_bytes(bytes))
}

#[test]
fn an_unwritten_temporary_reads_as_nan() -> Result<()> {
    let mut program = Program::new();
    let (temporary, out) = (floats(&mut program, Temporary, 1), floats(&mut program, External, 1));
    program.push(Op::Copy, &[temporary], out)?;
    assert!(run(&program, 1.0)?.is_nan());
    Ok(())
}

#[test]
fn a_chain_keeps_two_temporaries_at_a_time() -> Result<()> {
    let mut program = Program::new();
    let x = floats(&mut program, External, 1);
    let mut last = x;
    for _ in 0..10 {
        let next = floats(&mut program, Temporary, 1);
        program.push(Op::Binary(BinaryOp::Add), &[last, last], next)?;
        last = next;
    }
    program.push(Op::Copy, &[last], x)?;
    assert_eq!(run(&program, 1.0)?, 1024.0);
    assert_eq!(device().open_stream(&StreamOptions::default())?.compile(&program)?.info().memory, 8);
    Ok(())
}

#[test]
fn running_out_of_memory_is_an_error() -> Result<()> {
    assert_eq!(device().allocate(usize::MAX / 4).err().unwrap().kind(), ErrorKind::OutOfMemory);
    let mut program = Program::new();
    let x = floats(&mut program, External, 1);
    let sum = floats(&mut program, Temporary, 1);
    program.push(Op::Reduce { op: ReduceOp::Sum, axis: 0 }, &[x.broadcast([usize::MAX / 16].into())?], sum)?;
    assert_eq!(run(&program, 1.0).unwrap_err().kind(), ErrorKind::OutOfMemory);
    Ok(())
}

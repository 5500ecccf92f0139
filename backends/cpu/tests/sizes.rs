//! Sizes at which a kernel's scratch could outgrow its job.

use tensorite_base::{
    Attention, Backend, Binding, DType, ErrorKind, Mask, Op, Program, StorageKind, StreamOptions, TensorType, View,
};
use tensorite_cpu::CpuBackend;

fn external(program: &mut Program, shape: &[usize]) -> View {
    program.add_tensor(StorageKind::External, TensorType::new(DType::F32, shape).unwrap()).unwrap()
}

#[test]
fn many_short_rows_are_multiplied_in_bounded_memory() {
    const ROWS: usize = 300_000;
    let mut program = Program::new();
    let [x, w, y] = [[ROWS, 2], [1, 2], [ROWS, 1]].map(|shape| external(&mut program, &shape));
    program.push(Op::MatMul, &[x, w], y).unwrap();
    let device = CpuBackend::new().devices().unwrap().remove(0);
    let mut stream = device.open_stream(&StreamOptions::default()).unwrap();
    let plan = stream.compile(&program).unwrap();
    assert!(plan.info().memory < (40 + stream.threads()) << 20, "{} bytes", plan.info().memory);

    let rows: Vec<f32> = (0..ROWS).flat_map(|row| [row as f32, 1.0]).collect();
    let mut sums = vec![0.0f32; ROWS];
    let bindings = [&rows[..], &[2.0, 5.0], &sums].map(|values| {
        let buffer = device.allocate(size_of_val(values)).unwrap();
        buffer.write(0, bytemuck::cast_slice(values)).unwrap();
        Binding::from(buffer)
    });
    stream.run(&*plan, &bindings).unwrap();
    bindings[2].buffer.read(0, bytemuck::cast_slice_mut(&mut sums)).unwrap();
    assert!(sums.into_iter().eq((0..ROWS).map(|row| 2.0 * row as f32 + 5.0)));
}

#[test]
fn what_no_memory_could_hold_is_an_error() {
    let device = CpuBackend::new().devices().unwrap().remove(0);
    let mut stream = device.open_stream(&StreamOptions::default()).unwrap();
    let mut compile = |op, inputs: usize| {
        let mut program = Program::new();
        let [one, output] = [(); 2].map(|()| external(&mut program, &[1, 1, 1]));
        let long = one.broadcast([1, 1, 1 << 60].into()).unwrap();
        program.push(op, &[long, long, one][..inputs], output).unwrap();
        stream.compile(&program).err().map(|error| error.kind())
    };
    assert_eq!(compile(Op::Attention(Attention::new(1.0, Mask::None)), 3), Some(ErrorKind::Unsupported));
    assert_eq!(compile(Op::MatMul, 2), Some(ErrorKind::OutOfMemory));
    assert_eq!(device.allocate(usize::MAX).err().map(|error| error.kind()), Some(ErrorKind::OutOfMemory));
}

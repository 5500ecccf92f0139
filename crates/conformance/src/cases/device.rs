//! What buffers and streams promise, and copies too large to mirror on the reference.

use super::{Catalog, Quick, Quick::*, Work, weight_types};
use crate::bench::{Memory, launch, open_stream, require_support};
use crate::case::{Case, Load};
use crate::data::Fill::*;
use crate::oracle::{Expected, first_difference};
use crate::{Options, failure, random::Random};
use tensorite_base::{
    Binding, Buffer, DType, DType::*, Device, Error, ErrorKind, Op, Program, Result, StorageKind, TensorType, UnaryOp,
    View, ensure,
};

pub(super) fn add(cases: &mut Catalog) {
    scenario(cases, "buffer", Always, "starts as zeros and refuses bad ranges", ranges);
    for dtype in weight_types() {
        let name = format!("reads and writes over loaded {dtype} weights");
        scenario(cases, "buffer", Always, &name, move |device, _| weights(device, dtype));
    }
    scenario(cases, "stream", Always, "refuses bad bindings", bad_bindings);
    scenario(cases, "stream", Always, "two at once, from two threads", two_streams);
    scenario(cases, "copy", Never, "strided, past 2^31 bytes", |device, options| {
        large_copy(device, options, F32, [2100, 100], [(1 << 20) + 4, (1 << 20) + 12])
    });
    scenario(cases, "copy", Never, "strided, past 2^31 values", |device, options| {
        large_copy(device, options, F16, [65_540, 32_768], [65_538, 65_536])
    });
}

fn scenario(
    cases: &mut Catalog,
    op: &'static str,
    quick: Quick,
    name: &str,
    run: impl Fn(&dyn Device, &Options) -> Result<()> + Send + 'static,
) {
    cases.add_work(op, quick, name, Work::Scenario(Box::new(run)));
}

fn holds(buffer: &dyn Buffer, offset: usize, wanted: &[u8]) -> Result<()> {
    let mut found = vec![0x5a; wanted.len()];
    buffer.read(offset, &mut found)?;
    match first_difference(&found, wanted) {
        Some(at) => Err(failure(format!("at byte {}: found {}, expected {}", offset + at, found[at], wanted[at]))),
        None => Ok(()),
    }
}

fn ranges(device: &dyn Device, _: &Options) -> Result<()> {
    let too_large = device.allocate(usize::MAX / 2).err().map(|error| error.kind());
    ensure!(too_large == Some(ErrorKind::OutOfMemory), "an impossible allocation gave {too_large:?}");
    // Each size comes twice, to meet memory that was used before.
    for size in [0, 1, 1, 4097, 4097, 1 << 21, 1 << 21] {
        let buffer = device.allocate(size)?;
        ensure!(buffer.size() == size, "a buffer of {size} bytes has {}", buffer.size());
        holds(&*buffer, 0, &vec![0; size])?;
        buffer.write(0, &vec![7; size])?;
        let ty = TensorType::new(Q8_0, &[16, 32])?;
        for offset in [size, size + 1, usize::MAX] {
            let loaded = buffer.load_weight(offset, ty, &vec![0; ty.bytes()?].as_slice());
            let all = [buffer.write(offset, &[1]), buffer.read(offset, &mut [0]), loaded];
            ensure!(all.iter().all(Result::is_err), "write, read and load at {offset} of {size} bytes gave {all:?}");
        }
        holds(&*buffer, 0, &vec![7; size])?;
        ensure!(buffer.load_weight(0, ty, &[0u8; 9].as_slice()).is_err(), "a weight loaded from too few bytes");
    }
    Ok(())
}

/// Random loads, writes and reads, which overlap in every way, against a copy on the host.
fn weights(device: &dyn Device, dtype: DType) -> Result<()> {
    let mut random = Random::named(dtype.name());
    let size = 2 * TensorType::new(dtype, &[2, 83, 512])?.bytes()?;
    let (buffer, mut copy) = (device.allocate(size)?, vec![0; size]);
    for _ in 0..12 {
        let shape = [random.pick(&[1, 2]), random.pick(&[3, 16, 48, 83]), random.pick(&[256, 512])];
        let ty = TensorType::new(dtype, &shape[usize::from(shape[0] == 1)..])?;
        let bytes: Vec<_> = (0..ty.bytes()?).map(|_| random.bits() as u8).collect();
        // A weight need not lie where a program could be bound.
        let grain = random.pick(&[Binding::ALIGNMENT, Binding::ALIGNMENT, 2, 1]);
        let offset = random.below((size - bytes.len()) / grain) * grain;
        buffer.load_weight(offset, ty, &bytes.as_slice())?;
        copy[offset..][..bytes.len()].copy_from_slice(&bytes);
        for _ in 0..4 {
            let start = (offset + random.below(bytes.len())).saturating_sub(100);
            let piece = start..size.min(start + random.pick(&[1, 50, 3000]));
            holds(&*buffer, start, &copy[piece.clone()])?;
            if random.one_in(6) {
                copy[piece.clone()].fill_with(|| random.bits() as u8);
                buffer.write(start, &copy[piece])?;
            }
        }
        holds(&*buffer, 0, &copy)?;
    }
    Ok(())
}

fn bad_bindings(device: &dyn Device, options: &Options) -> Result<()> {
    let (mut program, ty) = (Program::new(), TensorType::new(F32, &[16])?);
    let (x, y) = (program.add_tensor(StorageKind::External, ty)?, program.add_tensor(StorageKind::External, ty)?);
    program.push(Op::Copy, &[x], y)?;
    require_support(device, &program)?;
    let (mut stream, buffer) = (open_stream(device, options.threads, true)?, device.allocate(160)?);
    let plan = stream.compile(&program)?;
    for (offsets, valid) in
        [(&[0][..], false), (&[0, 112], false), (&[0, 68], false), (&[0, 48], false), (&[0, 64], true)]
    {
        let bindings: Vec<_> = offsets.iter().map(|&offset| Binding { buffer: buffer.clone(), offset }).collect();
        let outcome = launch(&mut *stream, &*plan, &bindings);
        ensure!(outcome.is_ok() == valid, "64 bytes at each of {offsets:?} in a buffer of 160 gave {outcome:?}");
    }
    Ok(())
}

/// Two threads run different programs over and over, with one loaded weight between them.
fn two_streams(device: &dyn Device, options: &Options) -> Result<()> {
    let build = |tokens: usize| {
        // One name gives both the same weight.
        Case::build("two streams", &|case| {
            let (w, x) =
                (case.weight(Q4_K, &[128, 256], Load::Loaded, Normal(0.1))?, case.floats(&[tokens, 256], Ternary)?);
            let y = case.apply(Op::MatMul, &[x, w])?;
            let y = case.apply(Op::Unary(UnaryOp::Silu), &[y])?;
            case.emit(Op::RmsNorm { eps: 1e-5 }, &[y]).map(drop)
        })
    };
    let cases = [build(1)?, build(19)?];
    cases.iter().try_for_each(|case| require_support(device, &case.program))?;
    let mut memories = [Memory::allocate(device, &cases[0])?, Memory::allocate(device, &cases[1])?];
    memories.iter().try_for_each(|memory| memory.load().map(drop))?;
    memories[1].bindings[0] = memories[0].bindings[0].clone();
    let start = std::sync::Barrier::new(2);
    let work = |side: usize| {
        let expected = Expected::compute(&cases[side], device);
        start.wait();
        let (expected, mut stream) = (expected?, open_stream(device, options.threads, true)?);
        let plan = stream.compile(&cases[side].program)?;
        (0..20).try_for_each(|_| expected.compare(&memories[side].run(&mut *stream, &*plan)?))
    };
    std::thread::scope(|scope| {
        let other = scope.spawn(|| work(0));
        work(1).and(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

/// The memory that can be touched without the system ending the process, where Linux tells.
fn available_memory() -> Option<usize> {
    let memory = std::fs::read_to_string("/proc/meminfo").ok()?;
    let free: u64 = memory.split("MemAvailable:").nth(1)?.split_whitespace().next()?.parse().ok()?;
    let own = tensorite_base::cgroup_memory().map_or(u64::MAX, |own| own.free);
    Some(free.saturating_mul(1024).min(own).try_into().unwrap_or(usize::MAX))
}

/// Copies between rows that lie `strides` bytes apart, and looks at marked rows and the poison after them.
fn large_copy(
    device: &dyn Device,
    options: &Options,
    dtype: DType,
    shape: [usize; 2],
    strides: [usize; 2],
) -> Result<()> {
    let (rows, row_bytes) = (shape[0], dtype.row_bytes(shape[1])?);
    let needed = (rows as u64) * (strides[0] + strides[1]) as u64;
    let too_large = || Error::unsupported(format!("needs {} GiB of memory", needed.div_ceil(1 << 30)));
    if available_memory().is_none_or(|available| (available as u64) < needed + needed / 2) {
        return Err(too_large());
    }
    let mut program = Program::new();
    let [from, to] = strides.map(|stride| {
        let storage = program.add_storage(StorageKind::External, rows * stride);
        View { storage, offset: 0, dtype, shape: shape.into(), strides: [stride, dtype.block_bytes()].into() }
    });
    program.push(Op::Copy, &[from], to)?;
    require_support(device, &program)?;
    let allocate = |stride| {
        device
            .allocate(rows * stride)
            .map_err(|error| if error.kind() == ErrorKind::OutOfMemory { too_large() } else { error })
    };
    let (source, target) = (allocate(strides[0])?, allocate(strides[1])?);

    let edge = (1 << 31) / strides[1];
    let marked = [0, 1, edge - 1, edge, edge + 1, rows - 5, rows - 4, rows - 2, rows - 1];
    let mark =
        |row: usize| Normal(1.0).bytes(TensorType::new(dtype, &shape[1..])?, &mut Random::named(&row.to_string()));
    for row in marked {
        source.write(row * strides[0], &mark(row)?)?;
        target.write(row * strides[1], &vec![0xff; strides[1]])?;
    }
    let mut stream = open_stream(device, options.threads, true)?;
    let plan = stream.compile(&program)?;
    launch(&mut *stream, &*plan, &[source.into(), target.clone().into()])?;
    marked.into_iter().try_for_each(|row| {
        holds(&*target, row * strides[1], &[mark(row)?, vec![0xff; strides[1] - row_bytes]].concat())
    })
}

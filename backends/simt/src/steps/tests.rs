//! The choice of kernels, on made-up GPUs.

use super::{Places, encode};
use crate::args::{Board, MOST_TASKS};
use crate::hardware::Hardware;
use crate::kernels::Launch;
use crate::plan::Compiled;
use tensorite_base::{
    Attention, DType, DType::*, Instruction, Mask, Op, Program, StorageId, StorageKind, TensorType, View,
};
use tensorite_plan::Kernel;

/// The launches of one instruction, whose weights are packed if they can be.
fn launches(hardware: &Hardware, op: Op, inputs: &[(DType, &[usize])]) -> Vec<Launch> {
    let types: Vec<_> = inputs.iter().map(|(dtype, shape)| TensorType::new(*dtype, shape).unwrap()).collect();
    let output = View::contiguous(StorageId(types.len()), op.infer(&types).unwrap());
    let inputs = types.iter().enumerate().map(|(id, &ty)| View::contiguous(StorageId(id), ty)).collect();
    let places = Places { packed: vec![true; types.len()], ..Places::default() };
    let kernel = Kernel::unfused(&Instruction { op, inputs, output });
    encode([&kernel].into_iter(), hardware, &places, false).unwrap().launches
}

fn names(launches: &[Launch]) -> Vec<&str> {
    launches.iter().map(|launch| launch.function.1.to_str().unwrap().trim_end_matches("_all")).collect()
}

/// A launch that wants more shared memory than there is would be refused, and the unwrap would fail.
#[test]
fn every_card_multiplies_every_format_with_the_kernel_for_its_batch() {
    for (card, hardware) in Hardware::made_up() {
        let is_small = ["T4", "MI210", "RX 7900 XTX"].contains(&card);
        for dtype in DType::ALL.iter().copied().filter(|&dtype| dtype != F32 && !dtype.is_integer()) {
            let product = |tokens| launches(&hardware, Op::MatMul, &[(F32, &[tokens, 4096]), (dtype, &[14336, 4096])]);
            let one = product(1);
            assert_eq!(names(&one), ["stream_one"], "{card}, {dtype}");
            assert!((hardware.multiprocessors * 3 / 4..=hardware.multiprocessors).contains(&(one[0].blocks as usize)));
            assert_eq!(names(&product(8)), ["stream_few"], "{card}, {dtype}");
            assert_eq!(names(&product(64))[..2], ["prepare", "gemm_64"], "{card}, {dtype}");
            assert_eq!(names(&product(512)), ["prepare", if is_small { "gemm_64" } else { "gemm_128" }], "{card}");
        }
    }
}

/// The kernels that have every format spill registers, which slows generation by a few percent.
#[test]
fn only_rare_formats_take_the_kernels_that_have_them() {
    let file = |tokens, dtype| {
        let product = launches(&Hardware::made_up()[4].1, Op::MatMul, &[(F32, &[tokens, 256]), (dtype, &[64, 256])]);
        product.last().unwrap().function.0
    };
    for common in [Q4_K, MXFP4, IQ4_XS] {
        assert_eq!([1, 8, 64].map(|tokens| file(tokens, common)), ["sequence", "sequence", "gemm"]);
    }
    assert_eq!([1, 8, 64].map(|tokens| file(tokens, IQ2_S)), ["sequence_all", "sequence_all", "gemm_all"]);
}

#[test]
fn few_tiles_are_narrow_and_split() {
    let product = launches(&Hardware::made_up()[4].1, Op::MatMul, &[(F32, &[32, 4096]), (Q4_K, &[4096, 4096])]);
    assert_eq!(names(&product), ["prepare", "gemm_32", "add_splits"]);
}

#[test]
fn experts_are_sorted_on_the_device_once_there_are_many_rows() {
    let hardware = Hardware::made_up()[4].1;
    let product =
        |t| launches(&hardware, Op::ExpertMatMul, &[(F32, &[t, 8, 768]), (Q4_K, &[128, 2048, 768]), (I32, &[t, 8])]);
    assert_eq!(names(&product(1)), ["stream_one"]);
    assert_eq!(names(&product(32)), ["route", "prepare", "experts"]);
    assert_eq!(names(&product(512)), ["route", "prepare", "gemm_64"]);
}

#[test]
fn a_launch_with_more_threads_than_amd_counts_is_refused() {
    let view = |id, dtype, shape: [usize; 2]| View::contiguous(StorageId(id), TensorType::new(dtype, &shape).unwrap());
    let (inputs, output) = (vec![view(0, F32, [1 << 27, 64]), view(1, F16, [16, 64])], view(2, F32, [1 << 27, 16]));
    let kernel = Kernel::unfused(&Instruction { op: Op::MatMul, inputs, output });
    let [nvidia, amd] = [4, 6].map(|card| super::check(&kernel, &Hardware::made_up()[card].1));
    assert!(nvidia.is_ok() && amd.unwrap_err().to_string().contains("134217728 blocks of 32 threads"));
}

#[test]
fn weights_that_fill_no_whole_tiles_are_packed_for_each_run() {
    let product = launches(&Hardware::made_up()[4].1, Op::MatMul, &[(F32, &[1, 96]), (Q8_0, &[32, 96])]);
    assert_eq!(names(&product), ["pack", "stream_one"]);
}

#[test]
fn every_card_splits_a_long_cache_for_one_token_and_hardly_for_a_prompt() {
    for (card, hardware) in Hardware::made_up() {
        let attention = |tokens, cache| {
            let (op, cache) = (Op::Attention(Attention::new(1.0, Mask::Causal)), (cache, &[8192, 8, 128][..]));
            launches(&hardware, op, &[(F32, &[tokens, 32, 128]), cache, cache, (I32, &[tokens])])
        };
        let (one, many) = (attention(1, F16), attention(512, F16));
        assert_eq!([names(&one)[0], names(&many)[0]], ["flash_one_128", "flash_many_128"], "{card}");
        assert!(one[0].blocks as usize >= hardware.multiprocessors * 3 / 4, "{card}");
        assert!(many[0].blocks as usize <= 16 * hardware.multiprocessors, "{card}");
        assert_eq!(names(&attention(1, F32)), ["attend_plainly"], "{card}");
    }
}

#[test]
fn wide_heads_stay_on_the_tensor_cores_where_shared_memory_allows() {
    for (card, hardware) in Hardware::made_up() {
        for (width, tokens) in [256, 512].into_iter().flat_map(|width| [(width, 1), (width, 512)]) {
            let (op, cache) = (Op::Attention(Attention::new(1.0, Mask::Causal)), (F16, &[8192, 2, width][..]));
            let own = launches(&hardware, op, &[(F32, &[tokens, 16, width]), cache, cache, (I32, &[tokens])]);
            let has_room = width == 256 || hardware.shared_per_block > 64 << 10;
            assert_eq!(own[0].function.0 == "flash", has_room, "{card}, {width}, {tokens}");
        }
    }
}

#[test]
fn memory_for_a_weight_that_cannot_stay_packed_is_known_before_the_run() {
    let memory = |rows| {
        let mut program = Program::new();
        let [x, w, y] = [(F32, [1, 4096]), (F16, [rows, 4096]), (F32, [1, rows])].map(|(dtype, shape)| {
            program.add_tensor(StorageKind::External, TensorType::new(dtype, &shape).unwrap()).unwrap()
        });
        program.push(Op::MatMul, &[x, w], y).unwrap();
        Compiled::new(&program, &Hardware::made_up()[4].1, true, false).unwrap().info.memory
    };
    assert!(memory(32_000) < 1 << 20 && memory(32_001) > 32_001 * 4096 * 2);
}

/// For each task of products `[x, w, y]` among these tensors, which make one sequence, the tasks that it waits for.
fn needs(tensors: &[(DType, &[usize])], products: &[[usize; 3]], profiles: bool) -> Vec<u32> {
    let view = |id: usize| View::contiguous(StorageId(id), TensorType::new(tensors[id].0, tensors[id].1).unwrap());
    let product =
        |&[x, w, y]: &[usize; 3]| Instruction { op: Op::MatMul, inputs: vec![view(x), view(w)], output: view(y) };
    let kernels: Vec<_> = products.iter().map(|own| Kernel::unfused(&product(own))).collect();
    let places = Places {
        addresses: (1..=tensors.len() as u64).map(|id| id << 32).collect(),
        packed: tensors.iter().map(|(_, shape)| shape[0].is_multiple_of(16)).collect(),
        ..Places::default()
    };
    let encoded = encode(kernels.iter(), &Hardware::made_up()[4].1, &places, profiles).unwrap();
    let at = encoded.launches.iter().find(|launch| launch.function.0 == "sequence").unwrap().parameter.args as usize;
    let board: Board = bytemuck::pod_read_unaligned(&encoded.args[at..][..size_of::<Board>()]);
    board.tasks.iter().filter(|task| task.parts > 0).map(|task| task.needs ^ 1 << MOST_TASKS).collect()
}

/// The emulator runs tasks in order, so only this shows a missing wait.
#[test]
fn a_task_waits_for_just_those_whose_memory_it_shares() {
    let (x, w) = ((F32, &[1, 64][..]), (F16, &[64, 64][..]));
    let needs = |products: &[_], profiles| needs(&[w, x, x, x, x], products, profiles);
    assert_eq!(needs(&[[1, 0, 2], [1, 0, 3], [3, 0, 4]], false), [0, 0, 0b10], "a read after a write");
    assert_eq!(needs(&[[1, 0, 2], [3, 0, 1]], false), [0, 1], "a write after a read");
    assert_eq!(needs(&[[1, 0, 2], [3, 0, 2]], false), [0, 1], "a write after a write");
    assert_eq!(needs(&[[1, 0, 2], [1, 0, 3]], true), [0, 1], "steps that are timed");
}

/// A block that held a ticket for a task before one that it needs could wait for ever.
#[test]
fn a_side_branch_moves_up_and_each_task_still_follows_those_that_it_needs() {
    let (x, w) = ((F32, &[1, 64][..]), (F16, &[64, 64][..]));
    let (main, side, after_side) = ([[1, 0, 2], [2, 0, 3], [3, 0, 4]], [1, 0, 5], [5, 0, 6]);
    let products = [&main[..], &[side, after_side]].concat();
    assert_eq!(needs(&[w, x, x, x, x, x, x], &products, false), [0, 0, 0b1, 0b10, 0b100]);
}

#[test]
fn slabs_wait_for_the_product_that_reads_weights_from_the_same_scratch() {
    let tensors: [(_, &[_]); _] =
        [(F32, &[4, 256]), (F16, &[1000, 256]), (F32, &[4, 1000]), (F16, &[64, 256]), (F32, &[4, 64])];
    assert_eq!(needs(&tensors, &[[0, 1, 2], [0, 3, 4]], false), [0, 0b1, 0b11, 0b111]);
}

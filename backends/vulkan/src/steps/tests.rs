//! Selection, on devices that are made up from public reports of real ones.

use super::{Dispatch, Place, Places, check, encode};
use crate::hardware::{Feature, Feature::*, Hardware, Report, Shape};
use ash::vk::DriverId;
use tensorite_base::{
    Attention, BinaryOp, DType, DType::*, DeviceKind, Mask, Op, Program, ReduceOp, StorageKind, TensorType, UnaryOp,
    View,
};
use tensorite_plan::{Kernel, schedule_side_by_side};

const SQUARE: Shape = Shape { m: 16, n: 16, k: 16 };

struct Card {
    report: Report,
    shapes: Vec<Shape>,
}

impl Card {
    fn new(driver: DriverId, kind: DeviceKind, subgroups: [usize; 2], shared_kib: usize, features: &[Feature]) -> Self {
        let report = Report {
            name: format!("{driver:?}"),
            driver,
            driver_info: String::new(),
            kind,
            features: [&[Feature::F16], features].concat(),
            subgroup: subgroups[1],
            subgroup_choice: (subgroups[0] < subgroups[1]).then_some(subgroups[0]..=subgroups[1]),
            most_subgroups: 64,
            most_threads: 1024,
            shared_bytes: shared_kib << 10,
            push_bytes: 128,
            compute_units: None,
            has_mixed_dot: false,
        };
        Self { report, shapes: vec![SQUARE] }
    }

    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn without(&self, disabled: &[Feature]) -> Hardware {
        Hardware::choose(&self.report, disabled, |_| self.shapes.clone()).unwrap()
    }
}

fn h100() -> Card {
    Card::new(DriverId::NVIDIA_PROPRIETARY, DeviceKind::Gpu, [32, 32], 48, &[IntDot, Coopmat, Coopmat2]).with(|card| {
        (card.report.compute_units, card.report.push_bytes) = (Some(132), 256);
        card.shapes = vec![Shape { m: 16, n: 8, k: 8 }, SQUARE, Shape { m: 16, n: 8, k: 16 }];
    })
}

fn mac(gpu: &str) -> Card {
    Card::new(DriverId::MOLTENVK, DeviceKind::IntegratedGpu, [32, 32], 32, &[]).with(|own| own.report.name = gpu.into())
}

/// Each with the tier and the subgroup size that it should get.
fn cards() -> Vec<(&'static str, Card, &'static str, usize)> {
    let (own, shared, both) = (DeviceKind::Gpu, DeviceKind::IntegratedGpu, &[IntDot, Coopmat]);
    let amd = |kind| Card::new(DriverId::AMD_PROPRIETARY, kind, [32, 64], 32, both);
    let rdna3 = |card: &mut Card| card.report.has_mixed_dot = true;
    let intel = |least, n| {
        Card::new(DriverId::INTEL_OPEN_SOURCE_MESA, own, [least, 32], 48, both)
            .with(|card| card.shapes = vec![Shape { m: 8, n, k: 16 }])
    };
    vec![
        ("H100", h100(), "coopmat2", 32),
        ("RDNA 3, Mesa", Card::new(DriverId::MESA_RADV, own, [32, 64], 64, both), "coopmat", 32),
        ("RDNA 3, AMD's driver", amd(own).with(rdna3), "coopmat", 32),
        ("RDNA 3 integrated, AMD's driver", amd(shared).with(rdna3), "int-dot", 32),
        ("RDNA 2, AMD's driver", amd(own), "int-dot", 32),
        ("Polaris", Card::new(DriverId::MESA_RADV, own, [64, 64], 64, &[]), "plain", 64),
        ("Arc A770", intel(8, 8), "int-dot", 16),
        ("Arc B580", intel(16, 16), "coopmat", 16),
        ("Apple M2", mac("Apple M2"), "plain", 32),
        ("Adreno 750", Card::new(DriverId::MESA_TURNIP, shared, [128, 128], 32, &[]), "plain", 128),
        ("Mali G720", Card::new(DriverId::ARM_PROPRIETARY, shared, [16, 16], 32, &[IntDot]), "int-dot", 16),
        (
            "the least that Vulkan allows",
            Card::new(DriverId::IMAGINATION_PROPRIETARY, shared, [4, 4], 16, both)
                .with(|card| card.report.most_threads = 128),
            "int-dot",
            4,
        ),
    ]
}

#[derive(Default)]
struct Builder(Program);

impl Builder {
    fn input(&mut self, dtype: DType, shape: &[usize]) -> View {
        self.0.add_tensor(StorageKind::External, TensorType::new(dtype, shape).unwrap()).unwrap()
    }

    fn apply(&mut self, kind: StorageKind, op: Op, inputs: &[View]) -> View {
        let ty = op.infer(&inputs.iter().map(View::ty).collect::<Vec<_>>()).unwrap();
        let output = self.0.add_tensor(kind, ty).unwrap();
        self.0.push(op, inputs, output).unwrap();
        output
    }

    fn emit(&mut self, op: Op, inputs: &[View]) -> View {
        self.apply(StorageKind::External, op, inputs)
    }

    /// The arena and the other storages lie far apart.
    fn dispatches(&self, hardware: &Hardware) -> Vec<Dispatch> {
        let schedule = schedule_side_by_side(&self.0, |kernel| check(kernel, hardware).is_ok()).unwrap();
        let address = |(offset, index): (&Option<usize>, u64)| offset.map_or(index << 40, |own| 1 << 40 | own as u64);
        let storages = schedule.offsets.iter().zip(2..).map(|own| Place { address: address(own), packing: None });
        let places = Places { storages: storages.collect(), ..Places::default() };
        encode(schedule.steps.iter().map(|step| &step.kernel), hardware, &places, false).unwrap().dispatches
    }
}

fn product(dtype: DType, [tokens, columns, depth]: [usize; 3]) -> Builder {
    let mut program = Builder::default();
    let inputs = [program.input(F32, &[tokens, depth]), program.input(dtype, &[columns, depth])];
    program.emit(Op::MatMul, &inputs);
    program
}

fn attention(tokens: usize, width: usize) -> Builder {
    let mut program = Builder::default();
    let (q, cache) = (program.input(F32, &[tokens, 32, width]), program.input(DType::F16, &[8192, 8, width]));
    let positions = program.input(I32, &[tokens]);
    program.emit(Op::Attention(Attention::new(1.0, Mask::Causal)), &[q, cache, cache, positions]);
    program
}

fn shaders(dispatches: &[Dispatch]) -> Vec<&str> {
    dispatches.iter().map(|dispatch| dispatch.variant.shader).collect()
}

fn constant(dispatch: &Dispatch, name: &str) -> usize {
    dispatch.variant.constants.iter().find(|own| own.0 == name).map_or(0, |own| own.1 as usize)
}

#[test]
fn a_driver_that_misreports_its_subgroups_is_refused() {
    let error = Hardware::choose(&mac("AMD Radeon Pro 5500M").report, &[], |_| Vec::new()).unwrap_err();
    assert!(error.to_string().contains("MoltenVK"), "{error}");
}

#[test]
fn only_the_queue_that_stalls_waits_for_builds() {
    for (name, card, ..) in cards() {
        let card = card.with(|card| card.report.features.push(ComputeQueue));
        assert_eq!(card.without(&[]).builds_apart, name == "H100");
        assert!(!card.without(&[ComputeQueue]).builds_apart);
    }
}

#[test]
fn wide_heads_are_cut_into_bands_that_fit_the_registers() {
    for (width, shader, bands) in [(128, "coopmat2", 0), (192, "coopmat", 2), (256, "coopmat", 2), (512, "coopmat", 4)]
    {
        let dispatches = attention(512, width).dispatches(&h100().without(&[]));
        assert_eq!(shaders(&dispatches), [format!("attention/{shader}")]);
        assert_eq!(constant(&dispatches[0], "BANDS"), bands);
    }
}

#[test]
fn attention_counts_toward_the_size_of_a_submission() {
    for tokens in [1, 512] {
        let operations = attention(tokens, 128).dispatches(&h100().without(&[]))[0].operations;
        assert_eq!(operations, tokens as u64 * 32 * 8192 * 4 * 128);
    }
}

#[test]
fn each_card_gets_its_tier_and_its_subgroups() {
    for (name, card, tier, subgroup) in cards() {
        let hardware = card.without(&[]);
        assert_eq!((&*hardware.tier(), hardware.subgroup), (tier, subgroup), "{name}");
        let wanted = format!("products/{}", tier.trim_end_matches('2').replace('-', "_"));
        assert_eq!(
            shaders(&product(Q4_K, [512, 14336, 4096]).dispatches(&hardware)),
            ["products/prepare", &wanted],
            "{name}"
        );
    }
    assert_eq!(h100().without(&[]).matrices, Some(SQUARE));
}

#[test]
fn turning_a_feature_off_takes_what_needs_it_along() {
    let tiers =
        [&[Coopmat2][..], &[Coopmat], &[Feature::F16], &[Coopmat, IntDot]].map(|off| h100().without(off).tier());
    assert_eq!(tiers, ["coopmat", "int-dot", "int-dot", "plain"]);
    assert!("tensor-cores".parse::<Feature>().unwrap_err().to_string().contains("coopmat2"));
}

#[test]
fn a_distrusted_driver_is_not_asked_for_its_shapes() {
    let (_, card, ..) = cards().into_iter().find(|card| card.0.contains("integrated")).unwrap();
    let hardware = Hardware::choose(&card.report, &[], |_| panic!("it would crash")).unwrap();
    assert!(matches!(hardware.distrusted[..], [(Coopmat, reason)] if reason.contains("crashed")));
}

#[test]
fn a_device_with_no_real_subgroups_is_refused() {
    let card = Card::new(DriverId::MESA_V3DV, DeviceKind::IntegratedGpu, [1, 1], 16, &[]);
    assert!(Hardware::choose(&card.report, &[], |_| Vec::new()).unwrap_err().to_string().contains("subgroups have 1"));
}

#[test]
fn workgroups_fit_every_card() {
    for (name, card, ..) in cards() {
        let hardware = card.without(&[]);
        let sizes = [1, 2, 8, 9, 100, 4096]
            .into_iter()
            .flat_map(|tokens| [256, 4096, 28672].map(|depth| [tokens, 1000, depth]));
        let products = sizes.flat_map(|sizes| [F32, DType::F16, Q6_K].map(|dtype| product(dtype, sizes)));
        let attentions =
            [1, 512].into_iter().flat_map(|tokens| [7, 64, 128, 576].map(|width| attention(tokens, width)));
        for dispatch in products.chain(attentions).flat_map(|program| program.dispatches(&hardware)) {
            let of = |name| constant(&dispatch, name);
            let shared = match dispatch.variant.shader {
                "products/plain" | "products/int_dot" => {
                    16 * of("STAGED") + 4 * of("SLAB") * of("THREADS") * of("SLOTS")
                }
                "products/coopmat" => 144 * (of("LINES") + of("TOKENS")),
                "attention/plain" => {
                    of("ROWS") * (16 * of("KEY_WIDTH") / of("UNIT") + 4 * of("THREADS")) + 20 * of("THREADS")
                }
                _ => 0,
            };
            let fits = of("THREADS") <= hardware.most_threads && of("THREADS").is_multiple_of(hardware.subgroup);
            assert!(
                fits && shared + 4 * of("THREADS") / hardware.subgroup < hardware.shared_bytes,
                "{name}: {dispatch:?}"
            );
        }
    }
}

#[test]
fn work_is_divided_only_where_units_would_idle() {
    let hardware = h100().without(&[]);
    let finishes = |sizes| shaders(&product(Q4_K, sizes).dispatches(&hardware)).contains(&"products/finish");
    assert!(finishes([32, 4096, 4096]) && !finishes([512, 14336, 4096]));
    let combines = |tokens| shaders(&attention(tokens, 128).dispatches(&hardware)).contains(&"attention/combine");
    assert!(combines(1) && !combines(512));
}

#[test]
fn a_token_passes_a_gated_product_in_one_dispatch_with_no_arguments_in_memory() {
    let (mut program, hardware, kept) = (Builder::default(), h100().without(&[]), StorageKind::Temporary);
    let [x, gain] = [(); 2].map(|()| program.input(F32, &[1, 4096]));
    let normed = program.apply(kept, Op::RmsNorm { eps: 1e-5 }, &[x]);
    let normed = program.apply(kept, Op::Binary(BinaryOp::Mul), &[normed, gain]);
    let [gate, up] = [(); 2].map(|()| {
        let weight = program.input(Q4_K, &[14336, 4096]);
        program.apply(kept, Op::MatMul, &[normed, weight])
    });
    let gate = program.apply(kept, Op::Unary(UnaryOp::Silu), &[gate]);
    program.emit(Op::Binary(BinaryOp::Mul), &[gate, up]);
    let dispatches = program.dispatches(&hardware);
    assert_eq!(shaders(&dispatches), ["products/int_dot"]);
    assert!(dispatches[0].args.len() <= hardware.pushed_words);
}

/// The validation layers do not follow addresses, and lavapipe runs dispatches one by one, so only this sees barriers.
#[test]
fn a_dispatch_waits_exactly_when_bytes_conflict() {
    let (mut program, hardware) = (Builder::default(), h100().without(&[]));
    let [x, y] = [(); 2].map(|()| program.input(F32, &[64]));
    let half = |view: View, offset| View { offset, shape: [32].into(), ..view };
    let moves = [
        (half(x, 0), half(y, 0), false),
        // Another read of the same bytes, and a write next to the last.
        (half(x, 0), half(y, 128), false),
        // A write after a read, a read after a write, and a write after a write.
        (half(x, 128), half(x, 0), true),
        (half(x, 0), half(y, 0), true),
        (half(x, 128), half(y, 124), true),
    ];
    // No sweep joins these.
    moves.iter().for_each(|&(from, to, _)| program.0.push(Op::Softmax, &[from], to).unwrap());
    let waits = |program: &Builder| program.dispatches(&hardware).iter().map(|own| own.waits).collect::<Vec<_>>();
    assert_eq!(waits(&program), moves.map(|own| own.2));
    // Scratch carries the input to the product, and its parts to the end.
    assert_eq!(waits(&product(Q4_K, [32, 4096, 4096])), [false, true, true]);
}

#[test]
fn columns_of_the_same_rows_are_written_side_by_side_unless_they_meet() {
    // The first write has columns 8..32 of rows of 64.
    for (start, width, pitch, waits) in [
        (0, 8, 64, false),
        (32, 32, 64, false),
        (96, 40, 64, false),
        (0, 9, 64, true),
        (31, 8, 64, true),
        (32, 41, 64, true),
        (32, 8, 48, true),
    ] {
        let mut program = Builder::default();
        let all = program.input(F32, &[8, 64]);
        for (start, width, pitch) in [(8, 24, 64), (start, width, pitch)] {
            let (x, mut y) = (program.input(F32, &[4, width]), all);
            (y.offset, y.shape, y.strides[0]) = (4 * start, x.shape, 4 * pitch);
            program.0.push(Op::Softmax, &[x], y).unwrap();
        }
        assert_eq!(program.dispatches(&h100().without(&[]))[1].waits, waits, "{width} from {start}");
    }
}

#[test]
fn a_sum_of_experts_and_its_norms_are_one_dispatch() {
    let (mut program, kept) = (Builder::default(), StorageKind::Temporary);
    let x = program.input(F32, &[1, 8, 2816]);
    let x = program.apply(kept, Op::Reduce { op: ReduceOp::Sum, axis: 1 }, &[x]);
    let x = program.apply(kept, Op::RmsNorm { eps: 1e-5 }, &[x]);
    program.emit(Op::RmsNorm { eps: 1e-5 }, &[x]);
    assert_eq!(shaders(&program.dispatches(&h100().without(&[]))), ["map"]);
}

#[test]
fn branches_that_do_not_meet_share_their_barriers() {
    let (mut program, hardware) = (Builder::default(), h100().without(&[]));
    for _ in 0..3 {
        let mut x = program.input(F32, &[2, 64]);
        for kind in [StorageKind::Temporary, StorageKind::Temporary, StorageKind::External] {
            let w = program.input(Q8_0, &[64, 64]);
            x = program.apply(kind, Op::MatMul, &[x, w]);
        }
    }
    let dispatches = program.dispatches(&hardware);
    let waves = dispatches.chunk_by(|_, next| !next.waits).map(|wave| Vec::from_iter(wave.iter().map(|own| own.step)));
    // Each product first prepares its input.
    assert_eq!(Vec::from_iter(waves), [0, 0, 1, 1, 2, 2].map(|step| [step, step + 3, step + 6]));
}

#[test]
fn a_gate_and_a_norm_of_heads_run_in_the_product_that_follows() {
    let (mut program, kept) = (Builder::default(), StorageKind::Temporary);
    let ([x, gate], w) = ([(); 2].map(|()| program.input(F32, &[32, 128])), program.input(Q4_K, &[2048, 4096]));
    let x = program.apply(kept, Op::Unary(UnaryOp::Silu), &[x]);
    let x = program.apply(kept, Op::RmsNorm { eps: 1e-5 }, &[x]);
    let x = program.apply(kept, Op::Binary(BinaryOp::Mul), &[x, gate]);
    program.emit(Op::MatMul, &[x.reshape([1, 4096].into()).unwrap(), w]);
    assert_eq!(shaders(&program.dispatches(&h100().without(&[]))), ["products/int_dot"]);
}

#[test]
fn a_router_in_f32_leaves_its_siblings_on_the_matrix_units() {
    let mut program = product(Q4_K, [512, 14336, 4096]);
    let inputs = [program.0.instructions()[0].inputs[0], program.input(F32, &[64, 4096])];
    program.emit(Op::MatMul, &inputs);
    let dispatches = program.dispatches(&h100().without(&[]));
    assert_eq!(shaders(&dispatches), ["products/prepare", "products/prepare", "products/coopmat", "products/plain"]);
}

#[test]
fn lengths_share_a_pipeline_and_one_past_32_bits_is_declined() {
    let hardware = h100().without(&[]);
    let variants =
        |sizes| product(Q8_0, sizes).dispatches(&hardware).into_iter().map(|own| own.variant).collect::<Vec<_>>();
    assert_eq!(variants([500, 14336, 4096]), variants([300, 28672, 8192]));
    let huge = product(Q8_0, [1 << 20, 1 << 13, 32]);
    let refusal = check(&Kernel::unfused(&huge.0.instructions()[0]), &hardware).unwrap_err();
    assert!(refusal.to_string().contains("8589934592"), "{refusal}");
}

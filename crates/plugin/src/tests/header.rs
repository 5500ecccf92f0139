//! Has the C compiler confirm that the header agrees with `abi.rs` and with the programs that we write.

use crate::{abi, log};
use std::{env, fs, mem::offset_of, process::Command};
use tensorite_base::*;

/// Pairs of a C expression and its value, for a struct's size and each field's place.
macro_rules! layout {
    ($($c:ident = $rust:ident: $($field:ident)*;)*) => {
        vec![$(
            (format!("sizeof({})", stringify!($c)), size_of::<abi::$rust>()),
            $((
                format!("offsetof({}, {})", stringify!($c), stringify!($field).trim_start_matches("r#")),
                offset_of!(abi::$rust, $field),
            ),)*
        )*]
    };
}

/// `IntegratedGpu` with the prefix `DEVICE_` is `TSB_DEVICE_INTEGRATED_GPU`. Any parameters are left out.
fn constant(prefix: &str, variant: impl std::fmt::Debug) -> String {
    let name = format!("{variant:?}").replace("MatMul", "Matmul");
    let letters = name.chars().take_while(char::is_ascii_alphanumeric);
    let name: String = letters.map(|c| if c.is_uppercase() { format!("_{c}") } else { c.into() }).collect();
    format!("TSB_{prefix}{}", name[1..].to_uppercase())
}

/// The bytes of an op and its parameters.
fn encoded(op: Op, inputs: &[(DType, &[usize])]) -> Vec<u8> {
    let mut program = Program::new();
    let types: Vec<_> = inputs.iter().map(|&(dtype, shape)| TensorType::new(dtype, shape).unwrap()).collect();
    let mut declare = |ty| program.add_tensor(StorageKind::External, ty).unwrap();
    let inputs: Vec<_> = types.iter().copied().map(&mut declare).collect();
    let output = op.updates().map_or_else(|| declare(op.infer(&types).unwrap()), |at| inputs[at]);
    let start = program.to_bytes().len();
    program.push(op, &inputs, output).unwrap();
    program.to_bytes().split_off(start)
}

fn tags() -> Vec<(String, usize)> {
    let (x, rows): (_, (_, &[usize])) = ((DType::F32, &[1, 1, 2][..]), (DType::I32, &[1]));
    let mut tags = Vec::new();
    let mut add = |op: Op, inputs: &[(DType, &[usize])], variant: Option<(String, usize)>| {
        let bytes = encoded(op, inputs);
        let prefix = if matches!(op, Op::Attention(_)) { "OP_PAGED_" } else { "OP_" };
        tags.push((constant(prefix, op), bytes[0].into()));
        tags.extend(variant.map(|(name, at)| (name, bytes[at].into())));
    };
    for op in [Op::Copy, Op::RmsNorm { eps: 0.0 }, Op::Softmax, Op::TopK { k: 1 }] {
        add(op, &[x], None);
    }
    add(Op::MatMul, &[x, x], None);
    add(Op::ExpertMatMul, &[x, x, (DType::I32, &[1, 1])], None);
    add(Op::Sample, &[(DType::F32, &[1, 2]), (DType::I32, &[1, 8]), (DType::I32, &[1, 1])], None);
    add(Op::GetRows, &[x, rows], None);
    add(Op::SetRows, &[x, rows, x], None);
    for &op in UnaryOp::ALL {
        add(Op::Unary(op), &[x], Some((constant("UNARY_", op), 1)));
    }
    for &op in BinaryOp::ALL {
        add(Op::Binary(op), &[x, x], Some((constant("BINARY_", op), 1)));
    }
    for op in [ReduceOp::Sum, ReduceOp::Max] {
        add(Op::Reduce { op, axis: 0 }, &[x], Some((constant("REDUCE_", op), 1)));
    }
    let (sections, range) = ((DType::I32, &[1, 1][..]), (DType::I32, &[1, 2][..]));
    for (layout, positions) in
        [(RopeLayout::Interleaved, rows), (RopeLayout::Halves, rows), (RopeLayout::Sectioned, sections)]
    {
        add(Op::Rope(Rope::new(layout, 2, 1.0)), &[x, positions], Some((constant("ROPE_", layout), 1)));
    }
    let additive = (DType::F32, &[1, 1, 1][..]);
    for (mask, last) in
        [(Mask::None, &[][..]), (Mask::Additive, &[additive]), (Mask::Causal, &[rows]), (Mask::Ranges, &[range])]
    {
        let inputs = [&[x, x, x], last].concat();
        add(Op::Attention(Attention::new(1.0, mask)), &inputs, Some((constant("MASK_", mask), 5)));
    }
    let (one, states) = ((DType::F32, &[1, 1][..]), (DType::F32, &[1, 1, 2, 2][..]));
    let of_matrices = [x, x, x, x, one, states, rows, rows, rows];
    let of_tails = [one, (DType::F32, &[1, 3]), x, rows, rows, rows];
    for (recurrence, inputs) in [
        (Recurrence::Linear { scale: 1.0 }, &of_matrices[..]),
        (Recurrence::Delta { scale: 1.0 }, &of_matrices),
        (Recurrence::Convolution, &of_tails),
    ] {
        add(Op::Recurrence(recurrence, Gives::Results), inputs, Some((constant("RECURRENCE_", recurrence), 1)));
    }
    for gives in [Gives::Results, Gives::States] {
        add(Op::Recurrence(Recurrence::Convolution, gives), &of_tails, Some((constant("GIVES_", gives), 2)));
    }
    for kind in [StorageKind::External, StorageKind::Temporary] {
        let mut program = Program::new();
        program.add_storage(kind, 0);
        tags.push((constant("STORAGE_", kind), program.to_bytes()[6].into()));
    }
    tags
}

#[test]
fn the_header_has_our_layouts_and_numbers() {
    let mut facts = layout! {
        tsb_backend_info = BackendInfo: size backend name guid score;
        tsb_device_info = DeviceInfo: size device name description kind capabilities;
        tsb_step_info = StepInfo: size label bytes integer_ops float_ops instructions instruction_count;
        tsb_limits = Limits: size bytes_per_second integer_ops_per_second float_ops_per_second;
        tsb_host = Host: size log_enabled log;
        tsb_reply = Reply: size error backend device step plan_memory step_time limits;
        tsb_stream_options = StreamOptions: size threads fuse profile;
        tsb_weight = Weight: size r#type rank shape bytes context read;
        tsb_table = Table: size abi_version open devices supports allocate write read free_buffer open_stream compile
            run free_plan close close_device close_stream function memory load_weight estimate synchronize
            set_interrupt threads step_times measure_limits allocate_host free_host;
    };
    facts.extend(tags());
    facts.extend(abi::ERROR_KINDS.iter().map(|kind| constant("", kind)).zip(1..));
    facts.extend(abi::DEVICE_KINDS.iter().map(|kind| constant("DEVICE_", kind)).zip(0..));
    facts.extend(log::LEVELS.iter().map(|level| format!("TSB_LOG_{level}")).zip(1..));
    facts.extend(DType::ALL.iter().map(|dtype| (format!("TSB_TYPE_{dtype:?}"), dtype.id() as usize)));
    facts.push(("TSB_ABI_VERSION".into(), abi::VERSION as usize));
    facts.push(("TSB_PROGRAM_VERSION".into(), Program::new().to_bytes()[4].into()));
    facts.extend([("TSB_MAX_RANK".into(), MAX_RANK), ("TSB_ALIGNMENT".into(), Binding::ALIGNMENT)]);

    let checks = facts.iter().map(|(c, value)| format!("_Static_assert({c} == {value}, \"{c} is not {value}\");\n"));
    let source = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    fs::write(&source, format!("#include <tensorite_backend.h>\n{}", checks.collect::<String>())).unwrap();
    let mut cc = Command::new(env::var_os("CC").unwrap_or("cc".into()));
    cc.args(["-std=c11", "-fsyntax-only", "-I", concat!(env!("CARGO_MANIFEST_DIR"), "/../../include")]);
    let output = cc.arg(source.path()).output().expect("this test needs a C compiler");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

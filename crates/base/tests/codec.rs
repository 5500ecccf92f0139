//! Programs to bytes and back, and damaged bytes.

use tensorite_base::{DType::*, *};

/// A program with every op, and every value of every parameter that is an enum.
fn every_op() -> Program {
    let mut program = Program::new();
    let mut input = |dtype, shape: &[usize]| {
        program.add_tensor(StorageKind::External, TensorType::new(dtype, shape).unwrap()).unwrap()
    };
    let (x, w, table) = (input(F32, &[2, 2, 32]), input(Q4_0, &[2, 300, 32]), input(F16, &[9, 2, 32]));
    let (ids, routes, factors) = (input(I32, &[2]), input(I64, &[2, 2]), input(F32, &[8]));
    let (sections, sinks, rates) = (input(I32, &[2, 8]), input(F32, &[2]), input(F32, &[2, 2]));
    let (matrices, tails) = (input(F32, &[3, 2, 32, 32]), input(F32, &[3, 2, 1]));
    let (logits, draws, masks) = (input(F32, &[2, 40]), input(I32, &[2, 8]), input(I32, &[2, 2]));
    let mask = View { offset: 4, ..input(BF16, &[11]) };
    let mask = View { shape: [2, 2, 9].into(), strides: [0, 0, 2].into(), ..mask };
    let mut rope = Rope::new(RopeLayout::Interleaved, 16, 1e4);
    (rope.scale, rope.magnitude) = (0.25, 1.5);
    let attention = |mask| Op::Attention(Attention::new(0.125, mask));
    let mut paged = Attention::new(0.125, Mask::Ranges);
    (paged.soft_cap, paged.has_sinks, paged.page_len) = (30.0, true, 3);

    let reduce = [(ReduceOp::Sum, 0), (ReduceOp::Max, 2)].map(|(op, axis)| Op::Reduce { op, axis });
    let others = [Op::Copy, Op::RmsNorm { eps: 1e-6 }, Op::Softmax, Op::TopK { k: 3 }];
    let mut list: Vec<_> =
        UnaryOp::ALL.iter().copied().map(Op::Unary).chain(reduce).chain(others).map(|op| (op, vec![x])).collect();
    list.extend(BinaryOp::ALL.iter().map(|&op| (Op::Binary(op), vec![x, x])));
    list.extend([
        (Op::MatMul, vec![x, w]),
        (Op::ExpertMatMul, vec![x, w, routes]),
        (Op::Sample, vec![logits, draws, masks]),
        (Op::GetRows, vec![table, ids]),
        (Op::SetRows, vec![x, ids, table]),
        (Op::Rope(rope), vec![x, ids, factors]),
        (Op::Rope(Rope::new(RopeLayout::Halves, 32, 1e6)), vec![x, ids]),
        (attention(Mask::None), vec![x, table, table]),
        (attention(Mask::Additive), vec![x, table, table, mask]),
        (attention(Mask::Causal), vec![x, table, table, ids]),
        (Op::Attention(paged), vec![x, table, table, routes, sinks, ids]),
        (Op::Rope(Rope::new(RopeLayout::Sectioned, 16, 1e6)), vec![x, sections]),
    ]);
    let of_matrices = vec![x, x, x, x, rates, matrices, ids, ids, ids];
    for (recurrence, inputs) in [
        (Recurrence::Linear { scale: 0.5 }, of_matrices.clone()),
        (Recurrence::Delta { scale: 0.25 }, of_matrices),
        (Recurrence::Convolution, vec![rates, rates, tails, ids, ids, ids]),
    ] {
        list.extend([Gives::Results, Gives::States].map(|gives| (Op::Recurrence(recurrence, gives), inputs.clone())));
    }
    for (op, inputs) in list {
        let ty = op.infer(&inputs.iter().map(View::ty).collect::<Vec<_>>()).unwrap();
        let output =
            op.updates().map_or_else(|| program.add_tensor(StorageKind::Temporary, ty).unwrap(), |at| inputs[at]);
        program.push(op, &inputs, output).unwrap();
    }
    program.add_storage(StorageKind::Temporary, usize::MAX);
    program
}

#[test]
fn every_op_comes_back() {
    for program in [Program::new(), every_op()] {
        assert_eq!(Program::from_bytes(&program.to_bytes()), Ok(program));
    }
}

#[test]
fn the_format_is_fixed() {
    let mut program = Program::new();
    let x = program.add_tensor(StorageKind::Temporary, TensorType::new(F16, &[100]).unwrap()).unwrap();
    program.push(Op::RmsNorm { eps: 1.0 }, &[x], x).unwrap();
    let view = [0, 0, 1, 1, 100, 2];
    let parts: [&[u8]; 6] = [b"TPRG\x01", &[1, 1, 0xc8, 0x01], &[1, 4, 0, 0, 0x80, 0x3f], &[1], &view, &view];
    assert_eq!(program.to_bytes(), parts.concat());
}

#[test]
fn refusals_name_their_cause() {
    let huge = [0xff, 0xff, 0xff, 0xff, 0x0f];
    for (bytes, kind, wanted) in [
        (b"GGUF\x01".to_vec(), ErrorKind::Malformed, "does not start with TPRG"),
        (b"TPRG\x02".to_vec(), ErrorKind::Unsupported, "format 2"),
        (b"TPRG\x01\0\0\0".to_vec(), ErrorKind::Malformed, "1 more bytes"),
        (b"TPRG\x01\x80\0\0".to_vec(), ErrorKind::Malformed, "shortest form"),
        (b"TPRG\x01\0\x01\x7f".to_vec(), ErrorKind::Malformed, "127 is no known Op"),
        (b"TPRG\x01\0\x01\x0c".to_vec(), ErrorKind::Malformed, "12 is no known Op"),
        ([&b"TPRG\x01"[..], &huge].concat(), ErrorKind::Malformed, "cut short"),
        ([&b"TPRG\x01\0\x01\0"[..], &huge].concat(), ErrorKind::Malformed, "wrong number of inputs"),
        ([&b"TPRG\x01\0\x01\0\x01\0\0\0"[..], &huge].concat(), ErrorKind::Malformed, "the limit is 8"),
        ([&b"TPRG\x01"[..], &[0xff; 9], &[2]].concat(), ErrorKind::Malformed, "too large"),
        (b"TPRG\x01\0\x01\0\x01\0\0\0\0\0\0\0\0".to_vec(), ErrorKind::Malformed, "no declared storage"),
    ] {
        let error = Program::from_bytes(&bytes).unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(wanted), "{bytes:?}: {error:?}");
    }
}

#[test]
fn damaged_bytes_are_refused_or_read_as_exactly_what_they_say() {
    let bytes = every_op().to_bytes();
    let large = [usize::MAX, usize::MAX - 31, 1 << (usize::BITS - 3)].map(|number| {
        let digits = (0..usize::BITS - number.leading_zeros()).step_by(7);
        digits.map(|shift| (number >> shift) as u8 & 0x7f | if number >> shift > 0x7f { 0x80 } else { 0 }).collect()
    });
    let patches: Vec<Vec<u8>> = [0, 1, 2, 32, 0x80].map(|byte| vec![byte]).into_iter().chain(large).collect();
    for at in 0..bytes.len() {
        assert!(Program::from_bytes(&bytes[..at]).is_err(), "cut at {at}");
        for patch in &patches {
            let damaged = [&bytes[..at], patch, &bytes[at + 1..]].concat();
            if let Ok(program) = Program::from_bytes(&damaged) {
                assert_eq!(program.to_bytes(), damaged, "{patch:?} at {at}");
            }
        }
    }
}

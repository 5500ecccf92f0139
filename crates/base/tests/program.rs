//! What a program accepts: signatures, overlaps and bindings.

use std::sync::Arc;
use tensorite_base::*;

/// Reads `f32 2 3, i32 4` as two types.
fn types(text: &str) -> Vec<TensorType> {
    let parse = |text: &str| {
        let mut words = text.split_whitespace();
        let dtype = words.next().unwrap().parse().unwrap();
        TensorType::new(dtype, &words.map(|len| len.parse().unwrap()).collect::<Vec<_>>()).unwrap()
    };
    text.split(',').map(parse).collect()
}

#[test]
fn each_op_gives_its_type_or_says_what_is_wrong() {
    let rope = |dims| Op::Rope(Rope::new(RopeLayout::Halves, dims, 1e4));
    let attention = |mask| Op::Attention(Attention::new(1.0, mask));
    let (add, sum) = (Op::Binary(BinaryOp::Add), Op::Reduce { op: ReduceOp::Sum, axis: 1 });
    for (op, inputs, wanted) in [
        (Op::Copy, "q4_0 2 32", "q4_0 [2, 32]"),
        (Op::Copy, "f32 1, f32 1", "copy: 2 is the wrong number of inputs"),
        (Op::Softmax, "f16 2 0", "f32 [2, 0]"),
        (Op::Softmax, "i32 2", "softmax: needs f32, f16 or bf16"),
        (add, "f16 2 3, bf16 2 3", "f32 [2, 3]"),
        (add, "f32 2 3, f32 3", "add: shapes differ"),
        (sum, "f32 2 0 4", "f32 [2, 1, 4]"),
        (sum, "f32 2", "sum: [2] has no axis 1"),
        (Op::TopK { k: 2 }, "f32 3 5", "i32 [3, 2]"),
        (Op::TopK { k: 6 }, "f32 3 5", "top_k: cannot take 6"),
        (Op::TopK { k: 0 }, "f32", "top_k: needs at least 1 axes"),
        (Op::MatMul, "f32 6 3 32, q8_0 2 5 32", "f32 [6, 3, 5]"),
        (Op::MatMul, "f32 8 64, f32 32 16", "matmul: inner sizes differ: [8, 64] x [32, 16]"),
        (Op::MatMul, "f32 6 3 8, f32 4 5 8", "matmul: each outer length"),
        (Op::MatMul, "f32 6 3 8, f32 0 5 8", "matmul: each outer length"),
        (Op::MatMul, "f32 6 3 8, f32 5 8", "matmul: each outer length"),
        (Op::MatMul, "q8_0 1 32, f32 1 32", "matmul: needs f32"),
        (Op::ExpertMatMul, "f32 3 2 32, q4_0 8 5 32, i32 3 2", "f32 [3, 2, 5]"),
        (Op::ExpertMatMul, "f32 3 2 32, q4_0 8 5 32, i32 2 3", "expert_matmul: needs [t, u, k]"),
        (Op::GetRows, "q4_0 2 9 32, i64 2 4", "f32 [2, 4, 32]"),
        (Op::GetRows, "f32 9, i32 4", "get_rows: ids [4] do not fit"),
        (Op::GetRows, "f32 2 9 8, i32 3 4", "get_rows: ids [3, 4] do not fit"),
        (Op::GetRows, "f32 9 8, f32 4", "get_rows: needs i32 or i64"),
        (Op::SetRows, "f32 4 8, i32 4, f16 9 8", "f16 [9, 8]"),
        (Op::SetRows, "f32 3 8, i32 4, f16 9 8", "set_rows: the values are [3, 8]"),
        (rope(4), "f32 2 3 5 8, i32 3, f32 2", "f32 [2, 3, 5, 8]"),
        (rope(3), "f32 3 5 8, i32 3", "rope: cannot rotate 3"),
        (rope(10), "f32 3 5 8, i32 3", "rope: cannot rotate 10"),
        (rope(4), "f32 3 5 8, i32 5", "rope: [3, 5, 8] needs 3 positions"),
        (rope(4), "f32 3 5 8, i32 3, f16 2", "rope: the factors must be f32 [2]"),
        (attention(Mask::None), "f32 3 4 8, f16 9 2 8, f16 9 2 6", "f32 [3, 4, 6]"),
        (attention(Mask::Causal), "f32 2 3 4 8, f16 2 9 2 8, f16 2 9 2 6, i32 2 3", "f32 [2, 3, 4, 6]"),
        (attention(Mask::Additive), "f32 3 4 8, f16 9 2 8, f16 9 2 6, f16 3 4 9", "f32 [3, 4, 6]"),
        (attention(Mask::Additive), "f32 3 4 8, f16 9 2 8, f16 9 2 6, f16 3 9", "attention: the mask must be"),
        (
            attention(Mask::Causal),
            "f32 3 4 8, f16 9 2 8, f16 9 2 6",
            "attention: needs queries, keys, values, each query's position",
        ),
        (attention(Mask::None), "f32 3 4 8, f16 9 3 8, f16 9 3 6", "attention: 4 heads cannot share 3"),
        (attention(Mask::None), "f32 3 4 8, f16 9 0 8, f16 9 0 6", "attention: 4 heads cannot share 0"),
        (attention(Mask::None), "f32 3 4 8, f16 9 2 8, f16 7 2 6", "attention: queries"),
    ] {
        let found = op.infer(&types(inputs)).map_or_else(|error| error.to_string(), |ty| ty.to_string());
        assert!(found.starts_with(wanted), "{inputs}: {found}");
    }
}

#[test]
fn push_refuses_bad_views_and_leaves_the_program_as_it_was() {
    let mut program = Program::new();
    let views = types("f32 4 4, f32 4 4, i32 4, q8_0 2 32, i32 2 32");
    let [a, b, ids, blocks, integers] =
        [0, 1, 2, 3, 4].map(|i| program.add_tensor(StorageKind::External, views[i]).unwrap());
    let (neg, before) = (Op::Unary(UnaryOp::Neg), program.clone());
    for (op, inputs, output, wanted) in [
        (neg, &[a][..], View { storage: StorageId(9), ..b }, "no declared storage"),
        (neg, &[View { offset: 4, ..a }], b, "reaches past"),
        (neg, &[View { strides: [6, 4].into(), ..a }], b, "not aligned"),
        (neg, &[View { strides: [4].into(), ..a }], b, "one stride for each axis"),
        (neg, &[a], View { strides: [8, 4].into(), ..b }, "overlaps itself"),
        (neg, &[a], View { strides: [4, 16].into(), ..a }, "overlaps the input"),
        (neg, &[a], View { dtype: DType::I32, ..b }, "does not fit an output"),
        (Op::MatMul, &[a, b], a, "overlaps the input"),
        (Op::SetRows, &[a, ids, a], b, "the table's own view"),
        (Op::SetRows, &[a, ids, a], a, "overlaps the input"),
        (Op::Copy, &[blocks], integers, "does not fit an output"),
        (Op::Copy, &[View { strides: [34, 0].into(), shape: [2, 64].into(), ..blocks }], b, "gaps between the blocks"),
    ] {
        let found = program.push(op, inputs, output).unwrap_err().to_string();
        assert!(found.contains(wanted), "{found}");
        assert_eq!(program, before);
    }
    program.push(neg, &[a], a).unwrap();
    assert!(program.writes(a.storage) && !program.writes(b.storage));
}

/// Bindings are judged by size and identity alone.
struct Blank(usize);

impl Buffer for Blank {
    fn size(&self) -> usize {
        self.0
    }

    fn write(&self, _: usize, _: &[u8]) -> Result<()> {
        unreachable!()
    }

    fn read(&self, _: usize, _: &mut [u8]) -> Result<()> {
        unreachable!()
    }
}

#[test]
fn bindings_may_share_bytes_only_if_none_is_written() {
    let buffers: [Arc<dyn Buffer>; 2] = [Arc::new(Blank(96)), Arc::new(Blank(96))];
    let sizes = [64, 16, 32, 0];
    for written in 0..1 << 3 {
        let mut program = Program::new();
        for (index, bytes) in sizes.into_iter().enumerate() {
            let view = program.add_tensor(StorageKind::External, types(&format!("f32 {}", bytes / 4))[0]).unwrap();
            if written >> index & 1 == 1 || bytes == 0 {
                program.push(Op::Copy, &[view], view).unwrap();
            }
        }
        // Every way to put them in either buffer at one of 6 offsets, with the empty one amid the first.
        for choice in 0..12usize.pow(3) {
            let at = [choice % 12, choice / 12 % 12, choice / 144, 2].map(|place| (place % 2, place / 2 * 16));
            let clash = |a: usize, b: usize| {
                let meet = at[a].0 == at[b].0 && at[a].1.max(at[b].1) < (at[a].1 + sizes[a]).min(at[b].1 + sizes[b]);
                meet && (written >> a | written >> b) & 1 == 1
            };
            let valid = (0..4).all(|a| at[a].1 + sizes[a] <= 96 && (0..a).all(|b| !clash(a, b)));
            let bindings = at.map(|(buffer, offset)| Binding { buffer: buffers[buffer].clone(), offset });
            assert_eq!(program.check_bindings(&bindings).is_ok(), valid, "{at:?}, written: {written:03b}");
        }
    }
}

#[test]
fn a_binding_must_exist_fit_and_be_aligned() {
    let mut program = Program::new();
    program.add_storage(StorageKind::Temporary, 8);
    program.add_storage(StorageKind::External, 8);
    for (offsets, wanted) in [
        (&[][..], "0 were bound"),
        (&[0, 16], "2 were bound"),
        (&[4], "no multiple of 16"),
        (&[usize::MAX - 15], "in a buffer of 64"),
    ] {
        let bindings: Vec<_> = offsets.iter().map(|&offset| Binding { buffer: Arc::new(Blank(64)), offset }).collect();
        let found = program.check_bindings(&bindings).unwrap_err().to_string();
        assert!(found.contains(wanted), "{found}");
    }
}

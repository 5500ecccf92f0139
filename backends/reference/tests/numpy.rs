//! The reference against NumPy's float64 results, which `numpy_cases.py` wrote.

use serde::Deserialize;
use tensorite_base::*;
use tensorite_reference::ReferenceBackend;

#[derive(Deserialize)]
struct Case {
    op: String,
    parameters: Vec<f32>,
    inputs: Vec<Array>,
    output: Array,
}

#[derive(Deserialize)]
struct Array {
    dtype: String,
    shape: Vec<usize>,
    values: String,
}

impl Array {
    fn ty(&self) -> TensorType {
        TensorType::new(self.dtype.parse().unwrap(), &self.shape).unwrap()
    }

    /// The bytes of each value, rounded to the array's type.
    fn elements(&self) -> impl Iterator<Item = Vec<u8>> {
        let dtype = self.ty().dtype;
        self.values.split_whitespace().map(move |text| {
            let mut bytes = vec![0; dtype.block_bytes()];
            match text.parse::<i64>() {
                Ok(integer) => bytes.copy_from_slice(&integer.to_le_bytes()[..dtype.block_bytes()]),
                Err(_) => tensorite_quant::quantize(dtype, &[text.parse().unwrap()], &mut bytes).unwrap(),
            }
            bytes
        })
    }
}

fn op(name: &str, p: &[f32]) -> Op {
    let gives = || [Gives::Results, Gives::States][p[0] as usize];
    match name {
        "affine" => Op::Unary(UnaryOp::Affine { scale: p[0], bias: p[1] }),
        "clamp" => Op::Unary(UnaryOp::Clamp { min: p[0], max: p[1] }),
        "sum" => Op::Reduce { op: ReduceOp::Sum, axis: p[0] as usize },
        "max" => Op::Reduce { op: ReduceOp::Max, axis: p[0] as usize },
        "rms_norm" => Op::RmsNorm { eps: p[0] },
        "top_k" => Op::TopK { k: p[0] as usize },
        "rope" => {
            let layout = [RopeLayout::Interleaved, RopeLayout::Halves, RopeLayout::Sectioned][p[0] as usize];
            let mut rope = Rope::new(layout, p[1] as usize, p[2]);
            (rope.scale, rope.magnitude) = (p[3], p[4]);
            Op::Rope(rope)
        }
        "attention" => {
            let mut op = Attention::new(p[0], [Mask::None, Mask::Additive, Mask::Causal, Mask::Ranges][p[1] as usize]);
            if let [_, _, cap, sinks, page_len] = *p {
                (op.soft_cap, op.has_sinks, op.page_len) = (cap, sinks == 1.0, page_len as usize);
            }
            Op::Attention(op)
        }
        "linear_recurrence" => Op::Recurrence(Recurrence::Linear { scale: p[1] }, gives()),
        "delta_rule" => Op::Recurrence(Recurrence::Delta { scale: p[1] }, gives()),
        "short_convolution" => Op::Recurrence(Recurrence::Convolution, gives()),
        _ => (UnaryOp::ALL.iter().copied().map(Op::Unary))
            .chain(BinaryOp::ALL.iter().copied().map(Op::Binary))
            .chain([Op::Copy, Op::Softmax, Op::MatMul, Op::ExpertMatMul, Op::GetRows, Op::SetRows, Op::Sample])
            .find(|op| op.name() == name)
            .unwrap(),
    }
}

/// Declares a tensor with its axes in reverse order in memory, or not, and gives where each value lies.
fn declare(program: &mut Program, ty: TensorType, reversed: bool) -> (View, Vec<usize>) {
    let mut view = program.add_tensor(StorageKind::External, ty).unwrap();
    if reversed {
        let mut stride = ty.dtype.block_bytes();
        for axis in 0..view.rank() {
            (view.strides[axis], stride) = (stride, stride * ty.shape[axis]);
        }
    }
    let places = ty.shape.iter().zip(view.strides.iter()).fold(vec![0], |places, (&len, &stride)| {
        places.iter().flat_map(|place| (0..len).map(move |i| place + i * stride)).collect()
    });
    (view, places)
}

fn compute(case: &Case, reversed: bool) -> Result<Vec<Vec<u8>>> {
    let device = ReferenceBackend::new().devices()?.remove(0);
    let (op, mut program) = (op(&case.op, &case.parameters), Program::new());
    let (mut views, mut bindings, mut all_places) = (Vec::new(), Vec::<Binding>::new(), Vec::new());
    for (index, array) in case.inputs.iter().chain(op.updates().is_none().then_some(&case.output)).enumerate() {
        let (view, places) = declare(&mut program, array.ty(), reversed);
        let buffer = device.allocate(array.ty().bytes()?)?;
        buffer.write(0, &vec![0xff; buffer.size()])?;
        if index < case.inputs.len() {
            places.iter().zip(array.elements()).try_for_each(|(&place, bytes)| buffer.write(place, &bytes))?;
        }
        views.push(view);
        bindings.push(buffer.into());
        all_places.push(places);
    }
    let written = op.updates().unwrap_or(case.inputs.len());
    let output = views[written];
    program.push(op, &views[..case.inputs.len()], output)?;
    let mut stream = device.open_stream(&StreamOptions::default())?;
    let plan = stream.compile(&program)?;
    stream.run(&*plan, &bindings)?;
    let read = |place| {
        let mut bytes = vec![0; output.dtype.block_bytes()];
        bindings[output.storage.0].buffer.read(place, &mut bytes).map(|()| bytes)
    };
    all_places.swap_remove(written).into_iter().map(read).collect()
}

#[test]
fn every_op_gives_numpys_result_correctly_rounded() {
    let mut ops = std::collections::BTreeSet::new();
    for (line, text) in include_str!("numpy_cases.jsonl").lines().enumerate() {
        let case: Case = serde_json::from_str(text).unwrap();
        let unsigned_zero = |bytes: Vec<u8>| {
            if case.output.dtype == "f32" && bytes == (-0f32).to_le_bytes() { vec![0; 4] } else { bytes }
        };
        let expected: Vec<_> = case.output.elements().map(unsigned_zero).collect();
        for reversed in [false, true] {
            let found: Vec<_> = compute(&case, reversed).unwrap().into_iter().map(unsigned_zero).collect();
            assert_eq!(found, expected, "{} on line {}, reversed: {reversed}", case.op, line + 1);
        }
        ops.insert(case.op);
    }
    assert_eq!(ops.len(), UnaryOp::ALL.len() + BinaryOp::ALL.len() + 16, "{ops:?}");
}

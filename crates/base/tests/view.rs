//! Views against brute force: every property is decided by listing the bytes of every value.

use tensorite_base::*;

/// A seeded number below a bound.
fn generator() -> impl FnMut(usize) -> usize {
    let mut state = 1u64;
    move |bound| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as usize % bound
    }
}

fn dense(dtype: DType, shape: &[usize]) -> View {
    View::contiguous(StorageId(0), TensorType::new(dtype, shape).unwrap())
}

/// Where each value or block starts, in order.
fn places(view: &View) -> Vec<usize> {
    (0..view.rank()).fold(vec![view.offset], |outer, axis| {
        let steps = view.shape[axis] / if axis + 1 == view.rank() { view.dtype.block_len() } else { 1 };
        outer.iter().flat_map(|place| (0..steps).map(move |i| place + i * view.strides[axis])).collect()
    })
}

/// A dense view, then sliced, stepped, repeated and permuted at random.
fn random_view(below: &mut impl FnMut(usize) -> usize) -> View {
    let dtype = [DType::F32, DType::F16, DType::Q4_0][below(3)];
    let mut shape: Vec<_> = (0..1 + below(4)).map(|_| [1, 2, 2, 3, 4, 6][below(6)]).collect();
    *shape.last_mut().unwrap() *= dtype.block_len();
    let mut view = dense(dtype, &shape);
    let free = shape.len() - usize::from(dtype.is_quantized());
    for _ in 0..below(3).min(free) {
        let (axis, other) = (below(free), below(free));
        match below(4) {
            0 if view.shape[axis] > 0 => {
                (view.offset, view.shape[axis]) = (view.offset + view.strides[axis], view.shape[axis] - 1)
            }
            1 => (view.shape[axis], view.strides[axis]) = (view.shape[axis].div_ceil(2), 2 * view.strides[axis]),
            2 => view.strides[axis] = 0,
            _ => {
                view.shape.swap(axis, other);
                view.strides.swap(axis, other);
            }
        }
    }
    view
}

/// The only view of this shape that could list these places: each stride is the distance of a first step.
fn by_first_steps(view: &View, shape: &[usize]) -> Option<View> {
    let (wanted, size) = (places(view), view.dtype.block_bytes());
    let mut candidate =
        View { offset: view.offset, ..View::contiguous(view.storage, TensorType::new(view.dtype, shape).ok()?) };
    for stride in candidate.strides.iter_mut() {
        *stride = wanted.get(*stride / size).and_then(|place| place.checked_sub(view.offset)).unwrap_or(0);
    }
    let whole_rows = !view.dtype.is_quantized() || shape[shape.len() - 1] == 32 || candidate.has_dense_rows();
    (whole_rows && places(&candidate) == wanted).then_some(candidate)
}

#[test]
fn reshape_succeeds_exactly_when_strides_can_express_it() {
    let (mut below, mut outcomes) = (generator(), [0; 2]);
    for _ in 0..20_000 {
        let view = random_view(&mut below);
        let (mut left, mut shape) = (view.shape.elements(), Vec::new());
        for _ in 0..below(4) {
            let len = [1, 2, 3, 4, 6][below(5)];
            if left.is_multiple_of(len) {
                shape.push(len);
                left /= len;
            }
        }
        shape.push(left);
        let found = view.reshape(Dims::new(&shape).unwrap());
        assert_eq!(found.is_some(), by_first_steps(&view, &shape).is_some(), "{view} as {shape:?}");
        if let Some(found) = found {
            assert_eq!((&found.shape[..], places(&found)), (&shape[..], places(&view)), "{view} as {shape:?}");
        }
        outcomes[usize::from(found.is_some())] += 1;
    }
    assert!(outcomes.iter().all(|&count| count > 2000), "{outcomes:?}");
    assert_eq!(dense(DType::F32, &[2, 3]).reshape([7].into()), None);
}

#[test]
fn spans_contiguity_and_outputs_agree_with_the_places() {
    let mut below = generator();
    for _ in 0..5000 {
        let view = random_view(&mut below);
        let (mut places, size) = (places(&view), view.dtype.block_bytes());
        assert_eq!(view.is_contiguous(), places.windows(2).all(|pair| pair[0] + size == pair[1]), "{view}");
        places.sort_unstable();
        assert_eq!(view.span(), view.offset..places.last().map_or(view.offset, |last| last + size), "{view}");

        let apart = places.windows(2).all(|pair| pair[0] + size <= pair[1]);
        let copy_in_place = |bytes| {
            let mut program = Program::new();
            program.add_storage(StorageKind::External, bytes);
            program.push(Op::Copy, &[view], view).is_ok()
        };
        assert_eq!(copy_in_place(view.span().end), apart, "{view}");
        assert!(view.is_empty() || !copy_in_place(view.span().end - 1), "{view}");
    }
}

#[test]
fn broadcasting_follows_numpy() {
    let view = dense(DType::F32, &[3, 1, 2]);
    assert_eq!(view.broadcast([2, 3, 4, 2].into()).unwrap().strides[..], [0, 8, 0, 4]);
    assert!(view.broadcast([3, 0, 2].into()).unwrap().is_empty());
    for shape in [&[4, 1, 2][..], &[1, 1, 2], &[1, 2]] {
        assert!(view.broadcast(Dims::new(shape).unwrap()).is_err(), "{shape:?}");
    }
}

#[test]
fn sizes_that_overflow_are_refused() {
    let huge = 1 << (usize::BITS - 2);
    for shape in [&[huge][..], &[huge, huge], &[0, huge, huge], &[huge, huge, 0], &[1; MAX_RANK + 1]] {
        assert!(TensorType::new(DType::F32, shape).is_err(), "{shape:?}");
    }
    let mut program = Program::new();
    program.add_storage(StorageKind::Temporary, usize::MAX);
    let wraps = View { strides: [huge].into(), ..dense(DType::F32, &[9]) };
    assert!(program.push(Op::Copy, &[wraps], wraps).is_err());
}

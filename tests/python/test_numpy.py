"""Arrays against NumPy, on random shapes, axes, indices and broadcasts. Each case's seed is its number."""

import operator

import numpy as np
import pytest
import tensorite as ts

CASES = 500


def shape_of(random, least=0, empty=True):
    lengths = [1, 1, 2, 2, 3, 3, 4, 5, 7, 17] + [0] * (empty and random.random() < 0.3)
    return tuple(int(length) for length in random.choice(lengths, random.integers(least, 5)))


def values_of(random, shape, dtypes=("float32", "float32", "int32", "int64", "float16")):
    """Quarters, so that sums are exact, ties are common, and comparisons cannot be a matter of rounding."""
    dtype = np.dtype(random.choice(dtypes))
    return np.asarray(random.integers(-12, 13, shape) / (4 if dtype.kind == "f" else 1)).astype(dtype)


def axis_of(random, rank):
    return int(random.integers(-rank, rank))


def broadcastable(random, shape):
    return tuple(length if random.random() < 0.7 else 1 for length in shape[random.integers(len(shape) + 1) :])


def index_of(random, shape):
    picks, entries = shape_of(random)[:2], []
    for length in shape:
        kind = random.integers(5) if length else 0
        if kind <= 1:
            ends = [None if random.random() < 0.4 else int(random.integers(-length - 2, length + 3)) for _ in "ab"]
            entries.append(slice(*ends, random.choice([None, 1, 2, 3, -1, -2, -5])))
        elif kind == 2:
            entries.append(axis_of(random, length))
        elif kind == 3:
            entries.append(np.asarray(random.integers(-length, length, broadcastable(random, picks))))
        else:
            entries.append(random.random(length) < 0.5 if len(shape) == 1 else slice(None))
    start, end = sorted(random.integers(len(shape) + 1, size=2))
    entries[start:] = [..., *entries[end:]] if random.random() < 0.4 else entries[start:end]
    if random.random() < 0.3:
        entries.insert(random.integers(len(entries) + 1), None)
    return tuple(entries)


def indexing(random, x):
    index = index_of(random, x.shape)
    is_lazy = [isinstance(it, np.ndarray) and it.dtype != bool and random.random() < 0.5 for it in index]
    own = tuple(ts.array(it) if lazy else it for it, lazy in zip(index, is_lazy, strict=True))
    return lambda x: x[own], lambda x: x[index]


def assigning(random, x):
    index = index_of(random, x.shape)
    places = np.arange(x.size).reshape(x.shape)[index]
    # Where an index repeats, any of its values may stay.
    shape = broadcastable(random, places.shape) if len(np.unique(places)) == places.size else ()
    values = values_of(random, shape, [x.dtype])

    def assign(x):
        x = x.copy()
        x[index] = values
        return x

    return assign, assign


def arithmetic(random, x):
    names = ["add", "sub", "mul", "truediv", "floordiv", "mod", "lt", "le", "gt", "ge", "eq", "ne"]
    op = getattr(operator, random.choice(names))
    other = values_of(random, (2,) * (random.random() < 0.2) + broadcastable(random, x.shape)[: x.ndim])
    other = other if random.random() < 0.7 and is_common(other.shape, x.shape) else [3, -2, 0.75][random.integers(3)]
    is_division = op in (operator.truediv, operator.floordiv, operator.mod)
    other = other + (other == 0) if is_division else other
    order = 1 if is_division or random.random() < 0.5 else -1
    lazy = ts.array(other) if isinstance(other, np.ndarray) and random.random() < 0.7 else other
    return lambda x: op(*[x, lazy][::order]), lambda x: op(*[widened(x), widened(other)][::order])


def is_common(a, b):
    return all(1 in pair or pair[0] == pair[1] for pair in zip(a[::-1], b[::-1], strict=False))


def widened(x):
    return x.astype(np.float32) if getattr(x, "dtype", None) == np.float16 else x


def reducing(random, x):
    name = random.choice(
        ["sum", "any", "all"] + ["mean", "var", "std", "max", "min", "argmax", "argmin"] * (x.size > 0)
    )
    axes = tuple(int(axis - x.ndim * random.integers(2)) for axis in random.permutation(x.ndim)[: random.integers(4)])
    axes = None if not axes or random.random() < 0.2 else axes[0] if "arg" in name else axes
    keep = bool(random.integers(2))
    return lambda x: getattr(x, name)(axes, keepdims=keep), lambda x: getattr(widened(x), name)(axes, keepdims=keep)


def softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True).astype(np.float64))
    return powers / powers.sum(axis, keepdims=True)


def along_an_axis(random, x):
    if not x.ndim or not x.size:
        return reshaping(random, x)
    axis, other, shift = axis_of(random, x.ndim), axis_of(random, x.ndim), int(random.integers(-9, 9))
    cuts, widths = sorted(int(cut) for cut in random.integers(0, 8, 2)), [(0, 0)] * x.ndim
    widths[axis], mode = (2, 1), random.choice(["constant", "reflect", "wrap", "edge"])
    pairs = [
        (lambda x: x.cumsum(axis), lambda x: widened(x).cumsum(axis)),
        (lambda x: x.softmax(axis), lambda x: softmax(x, axis)),
        (lambda x: x.sorted(axis), lambda x: np.sort(x, axis)),
        (lambda x: x.argsort(axis), lambda x: x.argsort(axis, kind="stable")),
        (lambda x: x.flip(axis), lambda x: np.flip(x, axis)),
        (lambda x: x.roll(shift, axis), lambda x: np.roll(x, shift, axis)),
        (lambda x: x.swapaxes(axis, other), lambda x: x.swapaxes(axis, other)),
        (lambda x: x.split(cuts, axis)[1], lambda x: np.split(x, cuts, axis)[1]),
        (lambda x: x.split(x.shape[axis], axis)[-1], lambda x: np.split(x, x.shape[axis], axis)[-1]),
        (lambda x: x.pad(2, 1, axis, mode), lambda x: np.pad(x, widths, mode)),
        (lambda x: ts.concatenate([x, x.flip(other)], axis), lambda x: np.concatenate([x, np.flip(x, other)], axis)),
        (lambda x: ts.stack([x, -x], axis), lambda x: np.stack([x, -x], axis)),
    ]
    return pairs[random.integers(len(pairs))]


def reshaping(random, x):
    order, place = [int(axis) for axis in random.permutation(x.ndim)], axis_of(random, x.ndim + 1)
    shape = [x.shape[axis] for axis in order]
    if x.size:
        start = random.integers(len(shape) + 1)
        shape[start : start + 2] = [-1]
    pairs = [
        (lambda x: x.reshape(shape),) * 2,
        (lambda x: x.transpose(order),) * 2,
        (lambda x: x.T,) * 2,
        (lambda x: x.squeeze(),) * 2,
        (lambda x: x.unsqueeze(place), lambda x: np.expand_dims(x, place)),
        (lambda x: x.broadcast_to((2, *x.shape)), lambda x: np.broadcast_to(x, (2, *x.shape))),
    ]
    return pairs[random.integers(len(pairs))]


def multiplying(random, x):
    if not x.ndim:
        return reshaping(random, x)
    shape = (*broadcastable(random, x.shape[:-2]), x.shape[-1], 3) if random.random() < 0.8 else x.shape[-1:]
    other = values_of(random, shape, ["float32"])
    return lambda x: x @ ts.array(other), lambda x: x @ other


def each_value(random, x):
    pairs = [
        (abs,) * 2,
        (lambda x: x.astype(bool),) * 2,
        (lambda x: x.round(),) * 2,
        (lambda x: x.clip(-1, 2),) * 2,
        (lambda x: x.clip(-9, 9) ** 3, lambda x: widened(x).clip(-9, 9) ** 3),
        (lambda x: 1.5 ** x.clip(-3, 3), lambda x: 1.5 ** widened(x).clip(-3, 3)),
        (lambda x: x.tanh(), lambda x: np.tanh(widened(x))),
        (lambda x: ts.where((x > 0) & ~(x > 2), x, 7), lambda x: np.where((x > 0) & ~(x > 2), x, 7)),
    ]
    return pairs[random.integers(len(pairs))]


def check(found, expected):
    assert found.shape == expected.shape
    assert (np.dtype(found.dtype).kind == "i") == (expected.dtype.kind == "i")
    np.testing.assert_allclose(found.numpy().astype(np.float64), expected.astype(np.float64), rtol=1e-5, atol=1e-6)


OPS = [indexing, assigning, arithmetic, reducing, along_an_axis, reshaping, multiplying, each_value]


@pytest.mark.parametrize("draw", OPS)
def test_an_op_gives_what_numpy_does(draw):
    for seed in range(CASES):
        random = np.random.default_rng(seed)
        x = values_of(random, shape_of(random))
        ours, theirs = draw(random, x)
        try:
            check(ours(ts.array(x)), np.asarray(theirs(x)))
        except Exception as error:
            raise AssertionError(f"seed {seed}, on {x.dtype} {x.shape}") from error


def test_chains_of_ops_do_so_whatever_is_held_read_or_compiled():
    """Each step is held to NumPy on the values that it had when it ran alone, so rounding cannot build up."""
    for seed in range(CASES):
        random = np.random.default_rng(seed)
        start = x = values_of(random, shape_of(random, least=1, empty=False), ["float32", "int32"])
        lazy, steps, held = ts.array(x), [], []
        while len(steps) < 5 and x.ndim <= 4 and x.size < 5000 and np.abs(x).sum() < 1e5:
            ours, theirs = OPS[random.integers(len(OPS))](random, x)
            alone = ours(ts.array(x))
            check(alone, np.asarray(theirs(x)))
            x, lazy = alone.numpy(), ours(lazy)
            steps.append(ours)
            held += [(lazy, x)] * (random.random() < 0.3)
            if random.random() < 0.2:
                ts.eval(lazy)

        def chain(x, steps=steps):
            for step in steps:
                x = step(x)
            return x

        for found, expected in [(lazy, x), (ts.compile(chain)(ts.array(start)), x), *held]:
            check(found, expected)


def test_gradients_through_indices_and_assignments_are_numpys_differences():
    for seed in range(CASES):
        random = np.random.default_rng(seed)
        x = values_of(random, shape_of(random, empty=False)[:3], ["float32"])
        ours, theirs = [indexing, assigning, reshaping, multiplying][seed % 4](random, x)
        weights = values_of(random, np.shape(theirs(x)), ["float32"])
        # These ops are affine, so a step of 1 gives the slope exactly.
        steps = np.eye(x.size, dtype=np.float32).reshape(x.size, *x.shape)
        slopes = [((theirs(np.asarray(x + step)) - theirs(x)) * weights).sum() for step in steps]
        found = ts.grad(lambda x, ours=ours, weights=weights: (ours(x) * weights).sum())(ts.array(x))
        check(found, np.reshape(slopes, x.shape))

"""What lazy arrays do beyond NumPy: plans, transforms, layers, other libraries' tensors, and files."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorite as ts
from numpy.testing import assert_allclose, assert_array_equal

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def test_a_loop_needs_no_new_plan_for_new_numbers_or_indices():
    x, counts = ts.array(normal(9, 4)), []
    for step in range(9):
        found = (x[ts.array([step])] * (0.5 + step)).sum()
        assert_allclose(found.item(), x.numpy()[step].sum() * (0.5 + step), rtol=1e-5)
        counts.append(ts.plans_compiled())
    assert counts[0] == counts[-1]


def test_an_assignment_changes_no_other_array():
    source = np.zeros((3, 2), np.float32)
    a = ts.array(source)
    copied, view, pending, same = a.copy(), a.T, a + 1, a
    source[:] = 9
    a[1] = 5
    a += 1
    assert a.tolist() == same.tolist() == [[1, 1], [6, 6], [1, 1]]
    assert not copied.numpy().any() and not view.numpy().any() and (pending.numpy() == 1).all()


def test_a_long_chain_that_was_never_read_runs_and_is_dropped():
    x = unread = ts.zeros(2)
    for _ in range(20_000):
        x, unread = x + 1, unread + 1
    assert x.tolist() == [20_000] * 2
    del unread


def test_values_print_as_numpys_do():
    x = ts.arange(4).reshape(2, 2)
    assert repr(x) == "array([[0, 1],\n       [2, 3]], dtype=int64)"
    assert str(x[1] / 4) == "[0.50, 0.75]" and f"{x.mean():.2f}" == "1.50"
    assert [row.tolist() for row in x] == [[0, 1], [2, 3]] and np.sum(x).item() == 6


def test_grad_follows_trees_gives_more_results_and_lets_values_be_read():
    x, w, seen = normal(5, 3), normal(3, 2), []

    def loss(parameters, scale):
        y = x @ parameters["w"] + parameters["rest"][0]
        seen.append(y.numpy())
        return (y**2).sum() * scale, y

    parameters = {"w": ts.array(w), "rest": [1.0, ts.ones(4)]}
    (value, y), gradients = ts.value_and_grad(loss)(parameters, 0.5)
    assert_allclose(seen[0], x @ w + 1, atol=1e-5)
    assert_allclose(value.item(), (y.numpy() ** 2).sum() / 2, rtol=1e-5)
    assert_allclose(gradients["w"].numpy(), x.T @ seen[0], atol=1e-4)
    assert_allclose(gradients["rest"][0].item(), seen[0].sum(), atol=1e-4)
    assert gradients["rest"][1].tolist() == [0] * 4


def test_transforms_nest():
    def cube(x):
        return (x**3).sum()

    x = ts.array([1.0, -2.0])
    assert ts.grad(lambda x: ts.grad(cube)(x).sum())(x).tolist() == [6, -12]
    assert ts.compile(ts.grad(cube))(x).tolist() == ts.grad(ts.compile(cube))(x).tolist() == [3, 12]
    # The inner function captures the outer one's argument.
    assert ts.grad(lambda a: ts.grad(lambda b: (a * a * b).sum())(a).sum())(x).tolist() == [2, -4]
    assert [it.tolist() for it in ts.grad(lambda a, b: (a * b * b).sum(), (0, 1))(x, x)] == [[1, 4], [2, 8]]


def test_a_line_is_fitted_with_one_plan():
    x, w, plans = normal(64, 3), ts.zeros(3), []
    step = ts.value_and_grad(lambda w: ((x @ w - x @ np.float32([1, -2, 3])) ** 2).mean())
    for index in range(100):
        loss, gradient = step(w)
        w -= 0.2 * 0.999**index * gradient
        loss.item()
        plans.append(ts.plans_compiled())
    assert plans[2] == plans[-1]
    assert_allclose(w.numpy(), [1, -2, 3], atol=1e-3)


def test_compile_calls_python_once_for_each_shape_and_constant():
    calls = []

    @ts.compile
    def scale(x, by=2):
        calls.append(x.shape)
        return {"y": x * by, "by": by}

    results = [scale(ts.ones(1)), scale(ts.zeros(1)), scale(np.ones(2)), scale(ts.ones(1), by=3)]
    assert [(it["y"].tolist(), it["by"]) for it in results] == [([2], 2), ([0], 2), ([2, 2], 2), ([3], 3)]
    assert calls == [(1,), (2,), (1,)]


def set_first(x):
    x[0] = 1
    return x.sum()


@pytest.mark.parametrize(
    ("mistake", "kind", "words"),
    [
        (lambda x: x + ts.ones(4), ValueError, r"^add: shapes \[2, 3\] and \[4\] do not broadcast together$"),
        (lambda x: x.reshape(-1, 4), ts.InvalidError, "no one length in"),
        (lambda x: x.sum(-3), ValueError, "has no axis -3"),
        (lambda x: x.split(2, axis=1), ValueError, "does not have 2 equal parts"),
        (lambda x: x.linear(ts.ones((3, 5))), ValueError, "transpose them, or use matmul"),
        (lambda x: x[2], IndexError, "index 2 is beyond an axis of 2"),
        (lambda x: x[:, [0, -4]], IndexError, "index -4 is beyond an axis of 3"),
        (lambda x: x[x > 0], IndexError, "indices must be integers"),
        (lambda x: x[ts.array([5])].numpy(), ValueError, "5 .* 2 rows"),
        (lambda x: (ts.array([2**24 - 1]) + 2).numpy(), ValueError, "must stay below 2\\^24"),
        (lambda x: (ts.array([2**24 + 1]) == 2**24).numpy(), ValueError, "must stay below 2\\^24"),
        (lambda x: x.astype("q9"), ValueError, 'unknown type "q9"; the types are'),
        (lambda x: x.astype("q4_0"), ValueError, "blocks"),
        (lambda x: x + x.to("reference"), ValueError, r"different devices \(\w+ and reference\)"),
        (lambda x: x.to("tpu"), ts.Error, "tpu"),
        (lambda x: x + "1", TypeError, "unsupported operand"),
        (lambda x: ts.array([1j]), TypeError, "real numbers"),
        (lambda x: bool(x), ValueError, "a single value is needed"),
        (lambda x: ts.zeros((1 << 30, 1 << 20)).numpy(), MemoryError, "allocate"),
        (lambda x: ts.grad(lambda x: x * 2)(x), ValueError, "sum it first"),
        (lambda x: ts.grad(lambda x: 1 / 0)(x), ZeroDivisionError, "division"),
        (lambda x: ts.grad(lambda x: x.to("reference").sum())(x), ValueError, "cannot follow"),
        (lambda x: ts.compile(lambda x: x if x.sum() > 0 else -x)(x), ValueError, "argument of a compiled function"),
        (lambda x: ts.grad(lambda x: (x * np.exp(x)).sum())(x), ValueError, "another library's ops"),
        (lambda x: ts.compile(set_first)(x), TypeError, "must return each argument that it assigns to"),
    ],
)
def test_a_mistake_is_an_exception_that_names_it(mistake, kind, words):
    x = ts.ones((2, 3))
    with pytest.raises(kind, match=words):
        mistake(x)
    assert (x + 1).sum().item() == 12


def test_layers_follow_their_definitions():
    q, k, v, w, b = normal(3, 4, 8), normal(6, 2, 8), normal(6, 2, 8), normal(8), normal(8)
    mask = np.where(np.arange(6) <= np.arange(1, 4)[:, None, None], 0, -np.inf)
    scores = np.exp(np.einsum("thd,shd->ths", q, k.repeat(2, 1)) / 8**0.5 + mask)
    seen = np.einsum("ths,shd->thd", scores / scores.sum(-1, keepdims=True), v.repeat(2, 1))
    x, arrays = ts.array(q), [ts.array(it) for it in (q, k, v)]
    turned = (q[..., :4] + 1j * q[..., 4:]) * np.exp(1j * np.arange(3)[:, None, None] * 100 ** -(np.arange(4) / 4))
    for found, expected in [
        (ts.attention(*arrays, positions=[1, 2, 3]), seen),
        (ts.attention(*arrays, mask=mask), seen),
        (x.layer_norm(w, b), (q - q.mean(-1, keepdims=True)) / np.sqrt(q.var(-1, keepdims=True) + 1e-5) * w + b),
        (x.rms_norm(w), q / np.sqrt((q**2).mean(-1, keepdims=True) + 1e-6) * w),
        (x.rope([0, 1, 2], base=100), np.concatenate([turned.real, turned.imag], -1)),
        (x[0].cross_entropy([1, 1, 1, 1]), np.log(np.exp(q[0]).sum(-1)) - q[0, :, 1]),
        (x.conv(k, b[:6], stride=2), q.reshape(3, 2, 16) @ k.reshape(6, 16).T + b[:6]),
        (x.max_pool(2), q.reshape(3, 2, 2, 8).max(2)),
        (x.avg_pool(2), q.reshape(3, 2, 2, 8).mean(2)),
        (x.top_k(2), np.argsort(-q)[..., :2]),
    ]:
        assert_allclose(found.numpy(), expected, atol=1e-5)


def test_values_come_and_go_by_numpy_dlpack_and_pickle():
    class Foreign:
        def __init__(self, values):
            self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__

    values = np.arange(24).reshape(4, 6)
    for given in [values.T, values[::-2], values.astype(">f4"), values.astype(np.uint8), values > 5, values * 2**50]:
        assert_array_equal(ts.array(given).numpy(), given)
    x = ts.from_dlpack(Foreign(values.astype(np.float16).T))
    for found in [np.from_dlpack(x), np.asarray(x), pickle.loads(pickle.dumps(x)).numpy(), copy.deepcopy(x).numpy()]:
        assert_array_equal(found, values.T.astype(np.float16), strict=True)
    assert isinstance(values @ x, ts.Array) and ts.array(Foreign(values)).dtype == np.int64


def test_threads_share_arrays():
    shared = ts.arange(64.0).exp().log()

    def work(index):
        own = shared.copy()
        for _ in range(50):
            own[ts.array([index])] += 1
            ts.eval(own)
        return (own - shared).numpy()

    with ThreadPoolExecutor(4) as pool:
        assert_allclose(list(pool.map(work, range(8))), 50 * np.eye(8, 64), atol=1e-4)


def test_a_quantized_weight_multiplies_and_is_stored_with_its_metadata(tmp_path):
    w, x = normal(32, 256), normal(3, 256)
    packed = ts.array(w).astype("q4_k")
    assert (packed.dtype, packed.nbytes) == ("q4_k", 32 * 144) and 0.01 < (packed.numpy() - w).std() < 0.1
    assert_allclose(ts.array(x).linear(packed).numpy(), x @ packed.numpy().T, atol=0.5)

    metadata = {"a": 1, "b": -1, "c": 0.5, "d": True, "e": "é", "f": ["x", "y"], "g": [1, 2], "h": np.uint8(3)}
    ts.save_gguf(tmp_path / "a.gguf", {"w": packed, "x": x}, metadata)
    file = ts.Gguf(tmp_path / "a.gguf")
    assert file.tensors == {"w": ("q4_k", (32, 256)), "x": (np.float32, (3, 256))} and "y" not in file
    assert file["w"].tobytes() == packed.tobytes()
    assert all(np.array_equal(file.metadata[key], value) for key, value in metadata.items())
    ts.save_gguf(tmp_path / "b.gguf", file, file.metadata)
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()

    ts.save_safetensors(tmp_path / "c.safetensors", {"x": ts.array(x, "bfloat16")})
    assert_allclose(ts.load(tmp_path / "c.safetensors")["x"].numpy(), x, rtol=2**-8)
    with pytest.raises(TypeError, match="no metadata like"):
        ts.save_gguf(tmp_path / "a.gguf", {}, {"a": {}})
    with pytest.raises(ts.MalformedError, match="safetensors"):
        ts.Gguf(tmp_path / "c.safetensors")
    assert list(ts.load(tmp_path / "a.gguf")) == ["w", "x"]

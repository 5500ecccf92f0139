"""Writes numpy_cases.jsonl: inputs for every op, and the results that NumPy gives in float64.

Run it from anywhere with NumPy installed, and commit the file. `numpy.rs` reads it.
"""

import json
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Case = tuple[str, list[float], list[Array], Array]
RNG = np.random.default_rng(1)
DTYPES = {"float16": "f16", "float32": "f32", "float64": "f32", "int32": "i32", "int64": "i64"}


def values(*shape: int) -> Array:
    """Odd multiples of 1/64: short to print, never zero, and exact in f16."""
    return (2 * RNG.integers(-96, 96, shape) + 1) / 64


def softmax(x: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(np.exp(x - np.logaddexp.reduce(x, axis=-1, keepdims=True)))


def elementwise() -> Iterator[Case]:
    x, y = values(2, 3), values(2, 3)
    sigmoid = 0.5 + 0.5 * np.tanh(x / 2)
    yield "neg", [], [x], np.negative(x)
    yield "abs", [], [x], np.abs(x)
    yield "sqrt", [], [np.abs(x)], np.sqrt(np.abs(x))
    yield "exp", [], [x], np.exp(x)
    yield "log", [], [np.abs(x)], np.log(np.abs(x))
    yield "tanh", [], [x], np.tanh(x)
    yield "sigmoid", [], [x], sigmoid
    yield "relu", [], [x], np.maximum(x, 0)
    yield "silu", [], [x], x * sigmoid
    yield "gelu", [], [x], x / (1 + np.exp(-np.sqrt(8 / np.pi) * np.polyval([0.044715, 0, 1, 0], x)))
    yield "gelu", [], [np.array([20.625, -13.24])], np.array([20.625, 0])
    yield "affine", [1.5, -0.25], [x], x * 1.5 - 0.25
    yield "clamp", [-0.5, 1], [x], np.clip(x, -0.5, 1)
    for name, function in {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}.items():
        yield name, [], [x, y.astype(np.float16)], function(x, y)
    for function in [np.sin, np.cos, np.floor, np.sign, np.expm1]:
        yield function.__name__, [], [x], function(x)
    yield "log1p", [], [np.abs(x)], np.log1p(np.abs(x))
    wide = np.array([-200, -20, -0.5, 0, 20, 1000.0])
    yield "softplus", [], [wide], np.logaddexp(0, wide)
    yield "gelu_erf", [], [x], x * (1 + np.vectorize(math.erf)(x / np.sqrt(2))) / 2
    a, b = np.array([1, 2, 3, np.nan, 5, np.inf]), np.array([2, 2, 0, 0, np.nan, 0])
    for name, function in {"maximum": np.fmax, "minimum": np.fmin, "less": np.less, "equal": np.equal}.items():
        yield name, [], [a, b], function(a, b).astype(np.float64)
    yield "keep", [], [a, b], np.where(b == 0, 0, a)
    ties = np.array([1 + 2**-11, 1 + 3 * 2**-11, 65519, 2**-25, 3 * 2**-25, -0.1], np.float32)
    yield "copy", [], [ties], ties.astype(np.float16)
    wide = np.array([-2.75, 2.75, 2.0**40, -(2.0**40)])
    yield "copy", [], [wide], wide.astype(np.int64)
    yield "copy", [], [wide], np.clip(wide, -(2**31), 2**31 - 1).astype(np.int32)
    yield "copy", [], [wide.astype(np.int64)], np.clip(wide, -(2**31), 2**31 - 1).astype(np.int32)
    yield "copy", [], [wide.astype(np.int64)], np.trunc(wide)


def rows() -> Iterator[Case]:
    x = values(2, 3, 4)
    for axis in range(3):
        yield "sum", [axis], [x], x.sum(axis, keepdims=True)
        yield "max", [axis], [x], x.max(axis, keepdims=True)
    yield "sum", [1], [values(2, 0)], np.zeros((2, 1))
    yield "max", [1], [values(2, 0)], np.full((2, 1), -np.inf)
    yield "max", [0], [np.array([np.nan, -2, np.nan])], np.array([-2.0])
    yield "rms_norm", [0.125], [x], x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 0.125)
    masked = np.array([[1, -np.inf, 2], [-np.inf] * 3, [1000, 999, -1000]])
    yield "softmax", [], [masked], softmax(masked)
    tied = np.round(values(3, 7)) + 0.0
    yield "top_k", [4], [tied], np.argsort(-tied, kind="stable")[:, :4].astype(np.int32)
    table, ids = values(2, 4, 2, 2), np.array([[3, 0, 1], [2, 3, 0]], np.int32)
    yield "get_rows", [], [table, ids], np.take_along_axis(table, ids[..., None, None], 1)
    new, changed = values(2, 3, 2, 2), table.astype(np.float16)
    np.put_along_axis(changed, ids[..., None, None], new, 1)
    yield "set_rows", [], [new, ids.astype(np.int64), table.astype(np.float16)], changed


def products() -> Iterator[Case]:
    x, w = values(4, 2, 2, 3), values(2, 1, 4, 3)
    yield "matmul", [], [x, w.astype(np.float16)], x @ np.repeat(w, 2, 0).swapaxes(-1, -2)
    yield "matmul", [], [values(2, 0), values(3, 0)], np.zeros((2, 3))
    # In f32 the 1 would be lost.
    yield "matmul", [], [np.array([[2.0**30, 1, -(2.0**30)]]), np.ones((1, 3))], np.ones((1, 1))
    yield "matmul", [], [np.full((1, 256), 32, np.float16), np.full((1, 256), 16, np.float16)], np.array([[131072.0]])
    x, w, ids = values(3, 2, 3), values(4, 2, 3), np.array([[3, 0], [-1, 3], [1, 1]], np.int32)
    yield "expert_matmul", [], [x, w, ids], np.einsum("tuk,tunk->tun", x, w[ids]) * (ids >= 0)[..., None]


def rope() -> Iterator[Case]:
    """Each pair is a complex number, multiplied by a phase."""
    x, positions, factors = values(2, 2, 2, 8), np.array([3, 1000], np.int32), np.array([1.0, 2.0, 8.0])
    for halves, (real, imaginary) in enumerate([(np.s_[0:6:2], np.s_[1:6:2]), (np.s_[0:3], np.s_[3:6])]):
        angles = np.outer(positions * 0.5, 100.0 ** -(np.arange(0, 6, 2) / 6)) / (factors if halves else 1)
        turned = (x[..., real] + 1j * x[..., imaginary]) * 1.25 * np.exp(1j * angles)[:, None]
        y = x.copy()
        y[..., real], y[..., imaginary] = turned.real, turned.imag
        yield "rope", [halves, 6, 100, 0.5, 1.25], [x, positions] + [factors] * halves, y
    sections = np.array([[3, 3, 7], [1000, 0, 21]], np.int32)
    phases = np.exp(1j * sections * 100.0 ** -(np.arange(0, 6, 2) / 6))
    turned = (x[..., 0:3] + 1j * x[..., 3:6]) * phases[:, None]
    yield "rope", [2, 6, 100, 1, 1], [x, sections], np.concatenate([turned.real, turned.imag, x[..., 6:]], -1)


def attention() -> Iterator[Case]:
    q, k, v = values(2, 3, 4, 2), values(2, 4, 2, 2), values(2, 4, 2, 3)

    def attend(mask: Array) -> Array:
        scores = 0.75 * np.einsum("bthd,bshd->bths", q, np.repeat(k, 2, 2)) + mask
        return np.einsum("bths,bshe->bthe", softmax(scores), np.repeat(v, 2, 2))

    yield "attention", [0.75, 0], [q, k, v], attend(np.zeros(1))
    mask = values(2, 3, 4, 4)
    mask[..., 1] = mask[0, 1] = -np.inf
    unused = np.where(np.arange(4) == 1, np.nan, 0)[:, None, None]
    yield "attention", [0.75, 1], [q, k + unused, v + unused, mask], attend(mask)
    last = np.array([[-1, 0, 2], [1, 3, 9]], np.int32)
    yield "attention", [0.75, 2], [q, k, v, last], attend(np.where(np.arange(4) <= last[..., None, None], 0, -np.inf))


def attention_variants() -> Iterator[Case]:
    """Ranges, a cap, sinks and pages, alone and together. A sink is one more key, whose value is zeros."""
    q, k, v = values(2, 3, 4, 2), values(2, 6, 2, 2), values(2, 6, 2, 3)
    ranges = np.array([[[0, 1], [1, 3], [3, 2]], [[-5, 0], [2, 2], [2, 9]]], np.int32)
    sinks, pages = np.array([0.5, -np.inf, 3, -2]), np.array([[2, 0], [1, 2]], np.int32)
    for cap, has_sinks, page_len in [(0, 0, 0), (1.5, 0, 0), (0, 1, 0), (0, 0, 2), (1.5, 1, 2)]:
        listed = [x.reshape(2, 3, -1)[[[0], [1]], pages].reshape(2, 4, 2, -1) if page_len else x for x in (k, v)]
        scores = 0.75 * np.einsum("bthd,bshd->bths", q, np.repeat(listed[0], 2, 2))
        keys = np.arange(scores.shape[-1])
        seen = (ranges[..., :1] <= keys) & (keys <= ranges[..., 1:])
        scores = np.where(seen[:, :, None], cap * np.tanh(scores / cap) if cap else scores, -np.inf)
        last = np.broadcast_to(sinks[:, None] if has_sinks else -np.inf, (2, 3, 4, 1))
        weights = softmax(np.concatenate([scores, last], -1))[..., :-1]
        inputs = [q, k, v, ranges] + [sinks] * has_sinks + [pages] * bool(page_len)
        y = np.einsum("bths,bshe->bthe", weights, np.repeat(listed[1], 2, 2))
        yield "attention", [0.75, 3, cap, has_sinks, page_len], inputs, y


def sequences(name: str, own: list[Array], states: Array, follow: Callable[..., tuple[Array, Array]]) -> Iterator[Case]:
    """Four sequences: one that stays in its slot, one with no tokens, one from zeros, and one that is not kept."""
    starts, sources, targets = np.array([[0, 3, 3, 5], [1, 0, -1, 0], [1, 3, 2, -1]], np.int32)
    results, stored = [], states.copy()
    for tokens, source, target in zip(np.split(np.arange(6), starts[1:]), sources, targets, strict=True):
        y, last = follow(tokens, states[source] * (source >= 0))
        results.append(y)
        if target >= 0:
            stored[target] = last
    for gives_states, output in enumerate([np.concatenate(results), stored]):
        yield name, [gives_states, 0.5], [*own, states, starts, sources, targets], output


def recurrences() -> Iterator[Case]:
    """The matrix rules in their parallel form, which has no loop over tokens, and `np.correlate`."""
    q, k, log_decays = values(6, 2, 3), values(6, 2, 3) / 4, -np.abs(values(6, 2, 3)) / 4
    v, rates = values(6, 2, 2), np.abs(values(6, 2)) / 4

    def matrices(tokens: Array, state: Array, is_delta: bool) -> tuple[Array, Array]:
        so_far, total = np.exp(log_decays[tokens].cumsum(0)), np.exp(log_decays[tokens].sum(0))
        reading, written, rate = k[tokens] * so_far, k[tokens] / so_far, rates[tokens].T[..., None]
        changes = rate * v[tokens].swapaxes(0, 1)
        if is_delta:
            system = np.eye(len(tokens)) + rate * np.tril(np.einsum("thd,shd->hts", reading, written), -1)
            changes = np.linalg.solve(system, changes - rate * np.einsum("thd,hed->hte", reading, state))
        scores = np.tril(np.einsum("thd,shd->hts", q[tokens] * so_far, written))
        y = np.einsum("thd,hed->the", q[tokens] * so_far, state) + np.einsum("hts,hse->the", scores, changes)
        return 0.5 * y, (state + np.einsum("hse,shd->hed", changes, written)) * total[:, None]

    for name, is_delta in [("linear_recurrence", False), ("delta_rule", True)]:
        follow = partial(matrices, is_delta=is_delta)
        yield from sequences(name, [q, k, log_decays, v, rates], values(4, 2, 2, 3), follow)

    x, w = values(6, 2), values(2, 4)

    def convolve(tokens: Array, state: Array) -> tuple[Array, Array]:
        whole = np.concatenate([state, x[tokens].T], 1)
        y = np.stack([np.correlate(row, taps, "full")[3:-3] for row, taps in zip(whole, w, strict=True)], 1)
        return y, whole[:, -3:]

    yield from sequences("short_convolution", [x, w], values(4, 2, 3), convolve)


def split_mix(seed: int, index: int) -> int:
    bits = (seed + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
    for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)]:
        bits = (bits ^ bits >> shift) * factor % 2**64
    return bits


def noise(key: int, token: int) -> float:
    def wait(bits: int) -> float:
        return -math.log(((bits >> 12) + 0.5) / 2**52)

    block = split_mix(key, token // 64)
    return -math.log(wait(block) / 64 + (0 if token % 64 == block % 64 else wait(split_mix(block, token % 64))))


def sampling() -> Iterator[Case]:
    """Each of the eight sets of flags twice, with the cuts made one after another."""
    logits, masks = values(16, 70), RNG.integers(-(2**31), 2**31, (16, 3)).astype(np.int32)
    draws, tokens = np.zeros((16, 8), np.int32), []
    for row, x in enumerate(logits):
        top_k, depth, flags, key = [30, 8][row // 8], [1.0, 2.5][row // 8], row % 8, row + (5 << 32)
        draws[row] = *np.array([4, 0.6, 0.5, depth], np.float32).view(np.int32), top_k, flags, row, 5
        allowed = np.unpackbits(masks[row].view(np.uint8), bitorder="little")[:70] | (flags < 4)
        kept = np.array([token for token in np.argsort(-x, kind="stable") if allowed[token]])
        for leads in (1, 0):
            kept = kept[:top_k] if flags & 1 == leads else kept
            kept = kept[x[kept] >= x[kept[0]] - depth] if flags >> 1 & 1 == leads else kept
            kept = kept[: np.searchsorted(np.cumsum(softmax(x[kept] / 0.5)), 0.6) + 1] if leads else kept
        tokens.append(kept[np.argmax([x[token] / 4 + noise(key, int(token)) for token in kept])])
    yield "sample", [], [logits, draws, masks], np.array(tokens, np.int32)


def describe(array: Array) -> dict[str, object]:
    text = " ".join(repr(value) for value in array.ravel().tolist())
    return {"dtype": DTYPES[array.dtype.name], "shape": array.shape, "values": text}


def main() -> None:
    lines = [
        json.dumps({"op": op, "parameters": parameters, "inputs": [describe(x) for x in inputs], "output": describe(y)})
        for group in (elementwise, rows, products, rope, attention, attention_variants, recurrences, sampling)
        for op, parameters, inputs, y in group()
    ]
    Path(__file__).with_suffix(".jsonl").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()

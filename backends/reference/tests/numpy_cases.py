"""Writes numpy_cases.jsonl: inputs for every op, and the results that NumPy gives in float64.

Run it from anywhere with NumPy installed, and commit the file. `numpy.rs` reads it.
"""

import json
import math
from collections.abc import Iterator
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


def describe(array: Array) -> dict[str, object]:
    text = " ".join(repr(value) for value in array.ravel().tolist())
    return {"dtype": DTYPES[array.dtype.name], "shape": array.shape, "values": text}


def main() -> None:
    lines = [
        json.dumps({"op": op, "parameters": parameters, "inputs": [describe(x) for x in inputs], "output": describe(y)})
        for group in (elementwise, rows, products, rope, attention)
        for op, parameters, inputs, y in group()
    ]
    Path(__file__).with_suffix(".jsonl").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()

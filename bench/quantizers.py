#!/usr/bin/env python3
"""Compare each quantizer's error and speed with ggml's, on a model's weights, without and with importance.

Both run on one thread of this process, in turn, and the least CPU time of each counts. ggml decodes both results.

    cargo build --release -p tensorite-quant --example quantizers
    llama-imatrix -m f16.gguf -f text.txt -o imatrix.gguf
    quantizers.py --peer DIR/build/bin/libggml-base.so --ours target/release/examples/libquantizers.so \\
        f16.gguf imatrix.gguf
"""

import argparse
import ctypes
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import gguf
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

TYPES = ["f8_e4m3", "q8_0", "q6_K", "q5_1", "q5_K", "q5_0", "q4_1", "q4_K", "iq4_nl", "q4_0", "nvfp4", "iq4_xs"]
TYPES += ["mxfp4", "q3_K", "iq3_s", "iq3_xxs", "q2_K", "iq2_s", "iq2_xs", "q2_0", "iq2_xxs", "tq2_0", "iq1_m"]
TYPES += ["tq1_0", "iq1_s", "q1_0"]


@dataclass
class Sample:
    """Rows of one matrix, and the importance of their columns."""

    rows: Floats
    importance: Floats


def samples(model: str, imatrix: str, values: int) -> list[Sample]:
    """About `values` values from the start of each matrix, with rows joined until they are whole blocks of 256."""
    sums = {tensor.name: tensor.data for tensor in gguf.GGUFReader(imatrix).tensors}
    found = []
    for tensor in gguf.GGUFReader(model).tensors:
        if tensor.data.ndim == 2 and f"{tensor.name}.in_sum2" in sums:
            width = math.lcm(tensor.data.shape[1], 256)
            rows = tensor.data.reshape(-1)[: max(values // width, 1) * width].reshape(-1, width)
            importance = np.resize(sums[f"{tensor.name}.in_sum2"] / sums[f"{tensor.name}.counts"], width)
            found.append(Sample(rows.astype(np.float32), importance.astype(np.float32)))
    return found


def compare(
    ggml: ctypes.CDLL, ours: Callable[..., int], name: str, data: list[Sample], weighted: bool, seconds: float
) -> list[tuple[float, float]]:
    """The relative error and the nanoseconds a value: ours, then ggml's."""
    ggml.ggml_type_name.restype = ctypes.c_char_p
    kind = next(kind for kind in range(44) if ggml.ggml_type_name(kind) == name.encode())
    ggml.ggml_quantize_init(kind)
    # Where ggml insists on importance, "none" is the same for every column.
    insists = bool(ggml.ggml_quantize_requires_imatrix(kind) & 1)
    functions: list[Callable[..., int]] = [ours, ggml.ggml_quantize_chunk]
    errors, times, total = [0.0, 0.0], [0.0, 0.0], 0.0
    for sample in data:
        rows, costs = sample.rows, sample.importance if weighted else np.ones_like(sample.importance)
        shape = [ctypes.c_int64(number) for number in (0, *rows.shape)]
        blocks, decoded = np.zeros((2, 2 * rows.size), np.uint8), np.empty_like(rows)
        least, end = [math.inf, math.inf], time.thread_time() + seconds / len(data)
        while math.inf in least or time.thread_time() < end:
            for side, function in enumerate(functions):
                importance = costs.ctypes if weighted or (insists and side) else None
                arguments = (kind, rows.ctypes, blocks[side].ctypes, *shape, importance)
                start = time.thread_time_ns()
                written = function(*arguments)
                least[side] = min(least[side], time.thread_time_ns() - start)
                if not written:
                    raise SystemExit(f"quantizing to {name} failed")
        for side in (0, 1):
            getattr(ggml, f"dequantize_row_{name}")(blocks[side].ctypes, decoded.ctypes, ctypes.c_int64(rows.size))
            # Every matrix counts alike, however large its weights and its inputs are.
            errors[side] += float((costs * (decoded - rows) ** 2).sum() / (costs * rows**2).sum()) / len(data)
            times[side] += least[side]
        total += rows.size
    return [(math.sqrt(error), spent / total) for error, spent in zip(errors, times, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a GGUF file in f16 or f32")
    parser.add_argument("imatrix", help="its importance matrix, as GGUF")
    parser.add_argument("--peer", required=True, help="libggml-base.so")
    parser.add_argument("--ours", required=True, help="libquantizers.so")
    parser.add_argument("--types", nargs="+", default=TYPES, choices=TYPES, metavar="TYPE")
    parser.add_argument("--values", type=int, default=18432, help="from each matrix (default 18432)")
    parser.add_argument("--every", type=int, default=5, help="take every Nth matrix (default 5)")
    parser.add_argument("--seconds", type=float, default=0.3, help="repeat a comparison for this long (default 0.3)")
    args = parser.parse_args()

    ggml, ours = ctypes.CDLL(args.peer), ctypes.CDLL(args.ours).quantize_chunk
    data = samples(args.model, args.imatrix, args.values)[:: args.every]
    print(f"{sum(sample.rows.size for sample in data):,} values of {len(data)} matrices\n")
    print("| Format | Error | Over ggml's | ns a value | ggml's | Weighted error | Over ggml's | ns a value | ggml's |")
    print("|---" * 9 + "|")
    for name in args.types:
        cells = [f"`{name.lower()}`"]
        for weighted in (False, True):
            (error, spent), (peer_error, peer_spent) = compare(ggml, ours, name, data, weighted, args.seconds)
            cells += [f"{error:.2%}", f"{error / peer_error:.3f}", f"{spent:.1f}", f"{peer_spent:.1f}"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

"""Builds a graph with ggml's own functions, and computes it on one of its back ends."""

import ctypes
from collections.abc import Callable
from pathlib import Path

import numpy as np

F32, F16, I32, I64 = 0, 1, 26, 27
TYPES = {np.dtype("f4"): F32, np.dtype("f2"): F16, np.dtype("i4"): I32, np.dtype("i8"): I64}

# ggml's objects are their addresses.
Tensor = int


class Memory(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


def call(library: ctypes.CDLL, name: str, *arguments: object) -> int:
    function = library[f"ggml_{name}"]
    function.restype = ctypes.c_int64
    widths = {int: ctypes.c_int64, bool: ctypes.c_int64, float: ctypes.c_float}
    return function(*(widths.get(type(own), lambda same: same)(own) for own in arguments))


def open_backends(peer: Path, plugin: Path) -> tuple[ctypes.CDLL, int, int]:
    """ggml, our CPU back end and its own. Neither is registered, so other users of this process do not meet them."""
    base, cpu = (ctypes.CDLL(str(peer / "build" / "bin" / f"libggml-{name}.so")) for name in ("base", "cpu"))
    device = call(base, "backend_reg_dev_get", call(ctypes.CDLL(str(plugin)), "backend_init"), 0)
    return base, call(base, "backend_dev_init", device, None), call(cpu, "backend_cpu_init")


def profiled_steps(profile: Path) -> list[list[str]]:
    """The labels of each plan's steps, from the file that `TENSORITE_GGML_PROFILE` named."""
    tables = [[row.split(maxsplit=3) for row in own.splitlines()[2:]] for own in profile.read_text().split("\n\n")[:-1]]
    return [[label for count, _, _, label in rows for _ in range(int(count))] for rows in tables]


class Graph:
    """`g.add(a, b)` is `ggml_add(context, a, b)`. Lengths are ggml's, fastest first."""

    def __init__(self, base: ctypes.CDLL, backend: int) -> None:
        self.base, self.backend, self.rng = base, backend, np.random.default_rng(0)
        self.leaves, self.nodes = (self.call("init", Memory(1 << 22, None, True)) for _ in range(2))
        self.graph = self.call("new_graph", self.nodes)
        self.values: dict[Tensor, np.ndarray] = {}

    def call(self, name: str, *arguments: object) -> int:
        return call(self.base, name, *arguments)

    def __getattr__(self, name: str) -> Callable[..., Tensor]:
        return lambda *arguments: self.call(name, self.nodes, *arguments)

    def leaf(self, values: np.ndarray) -> Tensor:
        lengths = (*reversed(values.shape), 1, 1, 1)[:4]
        tensor = self.call("new_tensor_4d", self.leaves, TYPES[values.dtype], *lengths)
        self.values[tensor] = np.ascontiguousarray(values)
        return tensor

    def random(self, *lengths: int, low: float = -1.0, high: float = 1.0, dtype: str = "f4") -> Tensor:
        return self.leaf(self.rng.uniform(low, high, lengths[::-1]).astype(dtype))

    def part(self, tensor: Tensor, lengths: list[int], strides: list[int], offset: int = 0) -> Tensor:
        """A view of `f32` values, in which strides and the offset count values."""
        return getattr(self, f"view_{len(lengths)}d")(tensor, *lengths, *(4 * own for own in [*strides, offset]))

    def expand(self, tensor: Tensor) -> Tensor:
        self.call("build_forward_expand", self.graph, tensor)
        return tensor

    def write(self, tensor: Tensor, values: np.ndarray) -> None:
        self.call("backend_tensor_set", tensor, values.ctypes.data, 0, values.nbytes)

    def read(self, tensor: Tensor) -> np.ndarray:
        values = np.empty(self.call("nelements", tensor), self.values.get(tensor, np.float32()).dtype)
        self.call("backend_tensor_get", tensor, values.ctypes.data, 0, values.nbytes)
        return values

    def allocate(self, *results: Tensor) -> None:
        """Places the nodes as llama.cpp would, reusing the memory of those that are not results."""
        for result in results:
            self.call("set_output", self.expand(result))
        self.call("backend_alloc_ctx_tensors", self.leaves, self.backend)
        allocator = self.call("gallocr_new", self.call("backend_get_default_buffer_type", self.backend))
        assert self.call("gallocr_alloc_graph", allocator, self.graph) & 1
        for tensor, values in self.values.items():
            self.write(tensor, values)

    def compute(self) -> None:
        assert self.call("backend_graph_compute", self.backend, self.graph) & 0xFFFFFFFF == 0

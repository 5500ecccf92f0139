"""GGUF and safetensors files, and the conversion of models."""

import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

from numpy.typing import ArrayLike

from . import _native
from ._arrays import array
from ._native import Array
from ._progress import Progress, show

Path = str | os.PathLike[str]


class Gguf(Mapping[str, Array]):
    """A GGUF file, as a mapping from names to arrays. Each is read when it is asked for, and keeps its type."""

    def __init__(self, path: Path, device: str | None = None) -> None:
        self._file, self._device = _native.Gguf(path), device
        self.tensors = self._file.tensors()
        """The type and shape of each."""

    @functools.cached_property
    def metadata(self) -> dict[str, Any]:
        """An `int` is a `uint32`, and a `float` a `float32`. Other numbers, and arrays of them, are NumPy's."""
        return self._file.metadata()

    def __getitem__(self, name: str) -> Array:
        if name not in self.tensors:
            raise KeyError(name)
        return self._file.read(name, self._device)

    def __contains__(self, name: object) -> bool:
        return name in self.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)


def load(path: Path, device: str | None = None) -> dict[str, Array]:
    """All the arrays of a GGUF or safetensors file."""
    with open(path, "rb") as file:
        is_gguf = file.read(4) == b"GGUF"
    return dict(Gguf(path, device)) if is_gguf else _native.load_safetensors(path, device)


def _named(arrays: Mapping[str, ArrayLike | Array]) -> list[tuple[str, Array]]:
    return [(name, array(values)) for name, values in arrays.items()]


def save_gguf(path: Path, arrays: Mapping[str, ArrayLike | Array], metadata: Mapping[str, Any] | None = None) -> None:
    """Writes a GGUF file, whole or not at all. Metadata has the types of `Gguf.metadata`."""
    _native.save_gguf(path, _named(arrays), list((metadata or {}).items()))


def save_safetensors(
    path: Path, arrays: Mapping[str, ArrayLike | Array], metadata: Mapping[str, str] | None = None
) -> None:
    """Writes a safetensors file, whole or not at all."""
    _native.save_safetensors(path, _named(arrays), list((metadata or {}).items()))


def convert(
    model: Path,
    output: Path,
    type: str = "q8_0",
    *,
    imatrix: Path | None = None,
    lora: Path | None = None,
    pure: bool = False,
    threads: int | None = None,
    progress: Progress = show,
) -> None:
    """Converts and quantizes a model to a GGUF file, as `tensorite convert` does."""
    options = {"type": type, "imatrix": imatrix, "lora": lora, "pure": pure, "threads": threads}
    _native.convert(model, output, options, progress)

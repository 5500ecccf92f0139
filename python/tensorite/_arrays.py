"""Making arrays, joining them, and computing them."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from . import _native, _trees, _values
from ._native import Array


def array(values: ArrayLike | Array, dtype: DTypeLike | None = None, device: str | None = None) -> Array:
    """A copy of a NumPy array, a DLPack tensor, numbers or lists. `float64` and booleans become `float32`."""
    if isinstance(values, list | tuple) and _holds_an_array(values):
        values = stack([array(item, device=device) for item in values])
    if isinstance(values, Array):
        result = values.to(device) if device else values.copy()
    else:
        result = _native.array(values, device)
    return result if dtype is None else result.astype(dtype)


def _holds_an_array(values: Sequence[object]) -> bool:
    """Through NumPy, such a list would lose its gradient."""
    return any(isinstance(it, Array) or isinstance(it, list | tuple) and _holds_an_array(it) for it in values)


def from_dlpack(tensor: object, device: str | None = None) -> Array:
    """A copy of another library's tensor."""
    return array(_values.from_dlpack(tensor), device=device)


def full(shape: int | Sequence[int], value: float, dtype: DTypeLike | None = None, device: str | None = None) -> Array:
    """One value everywhere. It takes no memory until something changes it."""
    result = array(value, device=device).broadcast_to(shape)
    return result if dtype is None else result.astype(dtype)


def zeros(shape: int | Sequence[int], dtype: DTypeLike = "float32", device: str | None = None) -> Array:
    return full(shape, 0.0, dtype, device)


def ones(shape: int | Sequence[int], dtype: DTypeLike = "float32", device: str | None = None) -> Array:
    return full(shape, 1.0, dtype, device)


def arange(
    start: float, stop: float | None = None, step: float = 1, dtype: DTypeLike | None = None, device: str | None = None
) -> Array:
    """As NumPy's. The values are data, so other bounds of the same length need no other plan."""
    return array(np.arange(0, start, step) if stop is None else np.arange(start, stop, step), dtype, device)


def _together(values: Iterable[ArrayLike | Array]) -> list[Array]:
    """What is not an array yet joins the others on their device."""
    values = list(values)
    device = next((item.device for item in values if isinstance(item, Array)), None)
    return [item if isinstance(item, Array) else array(item, device=device) for item in values]


def concatenate(arrays: Iterable[ArrayLike | Array], axis: int = 0) -> Array:
    """The arrays, joined along an axis."""
    return _native.concatenate(_together(arrays), axis)


def stack(arrays: Iterable[ArrayLike | Array], axis: int = 0) -> Array:
    """The arrays, joined along a new axis."""
    return _native.stack(_together(arrays), axis)


def where(condition: ArrayLike | Array, yes: ArrayLike | Array, no: ArrayLike | Array) -> Array:
    """`yes` where the condition is not 0, and otherwise `no`."""
    condition, yes, no = _together([condition, yes, no])
    return condition.select(yes, no)


def eval(*arrays: object) -> None:
    """Computes arrays now, in one run. They may lie in lists, tuples and dictionaries."""
    _native.eval(_trees.flatten(arrays)[0])

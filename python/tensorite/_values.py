"""The conversions that the native module leaves to NumPy."""

import operator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ._errors import InvalidError


def type_name(given: DTypeLike) -> str:
    """The type that holds the values of one of NumPy's."""
    try:
        dtype = np.dtype(given)
    except TypeError:
        # The native module refuses the name, with a list of those that it knows.
        return str(given)
    if dtype.kind in "iu":
        return "int32" if np.can_cast(dtype, np.int32) else "int64"
    if dtype.kind in "fb" or dtype.name == "bfloat16":
        return "float16" if dtype.name == "float16" else "float32"
    raise TypeError(f"an array holds real numbers, not {dtype}")


def from_dlpack(given: Any) -> NDArray[Any]:
    """A producer on another device is asked for a copy on the host."""
    return np.from_dlpack(given) if given.__dlpack_device__()[0] == 1 else np.from_dlpack(given, device="cpu")


def plain(given: object) -> NDArray[Any]:
    """The values in row-major order, in a type that arrays have."""
    is_foreign = hasattr(given, "__dlpack__") and not isinstance(given, np.ndarray)
    values = from_dlpack(given) if is_foreign else np.asarray(given)
    if values.dtype.kind == "u" and values.size and int(values.max()) >= 2**63:
        raise InvalidError(f"{values.max()} does not fit int64")
    return np.require(values, type_name(values.dtype), ["C", "A", "E"])


def capsule(values: NDArray[Any], copy: bool | None = None, stream: object = None, **options: Any) -> object:
    if copy is False:
        raise BufferError("the values cannot be exported without a copy")
    return values.__dlpack__(**options)


def index(items: list[Any], shape: list[int]) -> list[object]:
    """An index in which NumPy's integers are Python's, lists are arrays, and a mask is the places where it is true."""
    from ._native import Array

    found: list[Any] = []
    for item in items:
        if isinstance(item, np.integer):
            item = operator.index(item)
        if item is None or item is ... or type(item) is int or isinstance(item, slice | Array):
            found.append(item)
        else:
            found.append(np.zeros(0, int) if isinstance(item, list) and not item else np.asarray(item))

    def width(item: object) -> int:
        if item is None or item is ...:
            return 0
        return item.ndim if isinstance(item, np.ndarray) and item.dtype == bool else 1

    axis, result = 0, list[object]()
    for item in found:
        lengths = tuple(shape[axis : axis + width(item)])
        axis += len(shape) - sum(map(width, found)) if item is ... else width(item)
        if not isinstance(item, np.ndarray):
            result.append(item)
        elif item.dtype == bool and item.ndim:
            if item.shape != lengths:
                raise IndexError(f"a mask of shape {item.shape} does not fit axes of {lengths}")
            result.extend(item.nonzero())
        elif item.dtype.kind not in "iu":
            raise IndexError(f"indices must be integers, and are {item.dtype}")
        elif lengths and (beyond := item[(item < -lengths[0]) | (item >= lengths[0])]).size:
            raise IndexError(f"index {beyond[0]} is beyond an axis of {lengths[0]}")
        else:
            result.append(item)
    return result


def metadata(given: object) -> object:
    """Numbers as a NumPy array of the type that GGUF files usually give them, and anything else as it is."""
    if isinstance(given, np.ndarray | np.number | np.bool_):
        return np.asarray(given)
    items = given if isinstance(given, list | tuple) else [given]
    if not items or not all(isinstance(item, int | float | np.number) for item in items):
        return given
    values = np.asarray(given)
    if values.dtype == np.int64:
        narrow = values.astype(np.int32 if values.ndim else np.uint32)
        return narrow if (narrow == values).all() else values
    return values.astype(np.float32) if values.dtype == np.float64 else values

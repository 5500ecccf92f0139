"""Arrays in lists, tuples and dictionaries, to a flat list and back."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from . import _native
from ._native import Array

# None for an array. Otherwise a type, then a constant or a dictionary's keys, then any children.
Structure = tuple[Any, Any, "tuple[Structure, ...] | None"] | None


def flatten(tree: object, device: str | None = None) -> tuple[list[Array], Structure]:
    """NumPy's arrays become ours. The structure can be hashed if the constants in it can."""
    arrays: list[Array] = []
    structure = _visit(tree, arrays, device)
    return arrays, structure


def _visit(node: object, arrays: list[Array], device: str | None) -> Structure:
    if isinstance(node, Array | np.ndarray):
        arrays.append(node if isinstance(node, Array) else _native.array(node, device))
        return None
    if isinstance(node, dict):
        return type(node), tuple(node), tuple(_visit(child, arrays, device) for child in node.values())
    if isinstance(node, list | tuple):
        return type(node), None, tuple(_visit(child, arrays, device) for child in node)
    return type(node), node, None


def unflatten(structure: Structure, arrays: Iterable[Array]) -> Any:
    return _build(structure, iter(arrays))


def _build(structure: Structure, arrays: Iterator[Array]) -> object:
    if structure is None:
        return next(arrays)
    kind, own, children = structure
    if children is None:
        return own
    items = [_build(child, arrays) for child in children]
    if issubclass(kind, dict):
        return dict(zip(own, items, strict=True))
    return kind._make(items) if hasattr(kind, "_make") else kind(items)

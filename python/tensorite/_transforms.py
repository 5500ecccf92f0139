"""`grad` and `compile`, for functions whose arrays may lie in lists, tuples and dictionaries."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from . import _native
from ._arrays import array
from ._native import Array
from ._trees import Structure, flatten, unflatten

P = ParamSpec("P")
R = TypeVar("R")

# A compiled function starts anew after this many sets of shapes and constants.
MOST_TRACES = 512


def value_and_grad(function: Callable[P, R], argnums: int | Sequence[int] = 0) -> Callable[P, tuple[R, Any]]:
    """A function that gives `function`'s result, and its gradient with respect to the arguments at `argnums`.

    The result is a single number, or a tuple that starts with one. Each gradient has the form of its argument.
    """
    places = [argnums] if isinstance(argnums, int) else list(argnums)

    @functools.wraps(function)
    def both(*args: P.args, **kwargs: P.kwargs) -> tuple[R, Any]:
        if not all(-len(args) <= place < len(args) for place in places):
            raise TypeError(f"argnums is {argnums}, and the call has {len(args)} positional arguments")
        inputs, structure = flatten([_numbers_as_arrays(args[place]) for place in places])
        if not inputs:
            raise TypeError("the argument to differentiate by holds no array")
        form: Structure = None

        def flat(marked: list[Array]) -> list[Array]:
            nonlocal form
            own: list[Any] = list(args)
            for place, tree in zip(places, unflatten(structure, marked), strict=True):
                own[place] = tree
            result = function(*own, **kwargs)
            if not isinstance(first := result[0] if isinstance(result, tuple) else result, Array):
                raise TypeError(f"the function must give an array, and gave {type(first).__name__}")
            results, form = flatten(result)
            return results

        values, gradients = _native.value_and_grad(flat, inputs)
        trees = unflatten(structure, gradients)
        return unflatten(form, values), trees[0] if isinstance(argnums, int) else tuple(trees)

    return both


def _numbers_as_arrays(tree: object) -> object:
    if isinstance(tree, dict):
        return {key: _numbers_as_arrays(child) for key, child in tree.items()}
    if isinstance(tree, list | tuple):
        return getattr(type(tree), "_make", type(tree))([_numbers_as_arrays(child) for child in tree])
    return array(tree) if isinstance(tree, float) else tree


def grad(function: Callable[P, Array], argnums: int | Sequence[int] = 0) -> Callable[P, Any]:
    """A function that gives the gradient of the single number that `function` gives. See `value_and_grad`."""
    both = value_and_grad(function, argnums)

    @functools.wraps(function)
    def gradient(*args: P.args, **kwargs: P.kwargs) -> Any:
        return both(*args, **kwargs)[1]

    return gradient


def compile(function: Callable[P, R]) -> Callable[P, R]:
    """A function that runs `function`'s Python once for each set of shapes and other arguments, and then its ops alone.

    `function` cannot read arrays that depend on its arguments. What it captures stays as it was at that first call.
    """
    traces: dict[object, tuple[_native.Traced, Structure]] = {}

    @functools.wraps(function)
    def compiled(*args: P.args, **kwargs: P.kwargs) -> R:
        inputs, structure = flatten((args, kwargs))
        key = structure, *[(item.shape, item.dtype, item.device) for item in inputs]
        known = traces.get(key)
        if known is None:
            known = _trace(function, inputs, structure)
            if len(traces) >= MOST_TRACES:
                traces.clear()
            if known[0].is_reusable():
                traces[key] = known
        result: R = unflatten(known[1], known[0].call(inputs))
        return result

    return compiled


def _trace(
    function: Callable[..., object], like: list[Array], structure: Structure
) -> tuple[_native.Traced, Structure]:
    form: Structure = None

    def flat(blanks: list[Array]) -> list[Array]:
        nonlocal form
        args, kwargs = unflatten(structure, [blank.copy() for blank in blanks])
        own = flatten((args, kwargs))[0]
        results, form = flatten(function(*args, **kwargs))
        # An assignment to an argument would not reach the caller, as it does without `compile`.
        for argument, blank in zip(own, blanks, strict=True):
            if not argument._is(blank) and not any(argument is result for result in results):
                raise TypeError("a compiled function must return each argument that it assigns to")
        return results

    traced = _native.trace(flat, like)
    return traced, form

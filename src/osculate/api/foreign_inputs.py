"""Starts, bounds and functions that are made of tensors or pytrees, read into flat form."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from osculate.api.squares_options import split_bounds
from osculate.arrays.space import Array, Vector
from osculate.derivatives.differences import SCHEMES
from osculate.problems.inputs import bound_arrays, choice, paired_bounds, real_array, spread_over
from osculate.problems.libraries import Library, library_of


def open_library(x0: Any, function: Callable[[Any], Any]) -> Library:
    library: Library
    if library_of(x0) == "torch":
        from osculate.problems.tensors import Tensors

        library = Tensors(x0, function)
    else:
        from osculate.problems.pytrees import Pytree

        library = Pytree(x0, function)
    if not library.size:
        raise ValueError("`x0` is empty.")
    return library


def with_arguments(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not (callable(function) and (args or kwargs)):
        return function
    return lambda *x: function(*x, *args, **kwargs)


def given_derivative(derivative: Any, name: str) -> Any:
    """Return the caller's function, if any. A scheme of differences yields to exact derivatives."""
    if isinstance(derivative, str):
        choice(derivative, SCHEMES, name)
    return derivative if callable(derivative) else None


def flat_start(library: Library, x0: Any) -> Vector:
    x = library.flatten(x0)
    if not library.space.largest(x) < math.inf:
        raise ValueError("`x0` must be finite, but it holds NaN or infinity.")
    return x


def flat_limits(library: Library, x0: Any, bounds: Any, paired: bool) -> tuple[Any, Any] | None:
    """Read bounds in the front door's own form, or as a dict of (lower, upper) by x0's keys."""
    if bounds is None:
        return None
    limits = bound_arrays(*flat_sides(library, x0, bounds, paired), (library.size,))
    return limits and library.round_inward(*limits)


def flat_sides(library: Library, x0: Any, bounds: Any, paired: bool) -> tuple[Array, Array]:
    """Return the lower and the upper bound of each variable, unchecked."""
    bounds = library.map_arrays(bounds, library.to_host)
    if isinstance(bounds, Mapping):
        if not (isinstance(x0, Mapping) and bounds.keys() <= x0.keys()):
            raise ValueError(f"`bounds` has the keys {list(bounds)}, which `x0` must have too.")
        pairs = {key: split_bounds(bounds.get(key, (None, None))) for key in x0}
        low, high = ({key: pair[side] for key, pair in pairs.items()} for side in (0, 1))
    elif paired and not _are_two_sides(bounds):
        low, high = paired_bounds(bounds)
    else:
        low, high = split_bounds(bounds)
    return flat_side(library, low, -math.inf, True), flat_side(library, high, math.inf, True)


def _are_two_sides(bounds: Any) -> bool:
    """Say whether these are (lower, upper), which cannot be the pairs of two variables."""
    if not (isinstance(bounds, tuple | list) and len(bounds) == 2):
        return False
    return any(getattr(side, "shape", (2,))[-1:] != (2,) for side in bounds)


def flat_side(library: Library, side: Any, missing: float, spread: bool = False) -> Array:
    """Flatten a tree like x. A number or an array is `spread` over x, or left as it is."""
    if spread:
        shape = library.shapes[0] if len(library.shapes) == 1 else (library.size,)
        return spread_over(flat_side(library, side, missing), shape or (1,))

    def array(value: Any) -> Array:
        return real_array(missing if value is None else library.to_host(value), "bounds")

    whole = side is None or np.isscalar(side) or hasattr(side, "shape") or len(library.shapes) == 1
    if whole and not isinstance(side, Mapping):
        return array(side)
    if isinstance(side, list) and len(side) == library.size and all(map(np.isscalar, side)):
        return array(side)
    parts = zip(library.spread(side), library.shapes, strict=True)
    return np.concatenate([np.broadcast_to(array(part), shape).ravel() for part, shape in parts])

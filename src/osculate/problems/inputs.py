"""Checks of what callers pass in, shared by every front door."""

import math
from collections.abc import Collection, Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np

from osculate.arrays.space import Array, dot
from osculate.arrays.wrappers import UnitsError, plain_array
from osculate.compiled.containers import memory_limit

ALWAYS_FITS = 1e7  # Numbers: 80 MB, less than the imports take. Small jobs need not read the limit.
COVARIANCE_MATRICES = 6.0  # The n-by-n arrays that are held at once, to factor and invert one.


def real_array(value: Any, name: str) -> Array:
    """Return a float64 copy, with the entries in row order."""
    try:
        array = plain_array(value, name)
        if array.dtype.kind in "mM":
            raise TypeError("divide times by a unit, as in (t - t[0]) / np.timedelta64(1, 's')")
        if array.dtype.kind in "cSU":
            raise TypeError(f"its type is {array.dtype}")
        return array.astype(float, order="C")
    except UnitsError:
        raise
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{name}` must be an array of real numbers: {error}.") from None


def starting_point(x0: Any, name: str = "x0") -> Array:
    x = real_array(x0, name)
    if x.ndim == 0:
        x = x.reshape(1)
    if x.size == 0:
        raise ValueError(f"`{name}` is empty.")
    if x.ndim > 1 or not dot(x, x) < np.inf:  # The quick test settles nearly every start.
        require_finite(x, name)
    return x


def require_finite(array: Array, name: str, advice: str = "") -> None:
    finite = np.isfinite(array)
    if np.count_nonzero(finite) < finite.size:
        index = np.unravel_index(np.argmin(finite), array.shape)
        place = f"[{', '.join(map(str, index))}]" if index else ""
        raise ValueError(f"`{name}` must be finite, but {name}{place} is {array[index]}.{advice}")


def choice(value: Any, allowed: Collection[str], name: str) -> str:
    """Return `value` in lower case if it is one of `allowed`."""
    if isinstance(value, str) and value.lower() in allowed:
        return value.lower()
    raise ValueError(f"Unknown {name} {value!r}.{suggestion(value, allowed)}")


def suggestion(value: Any, allowed: Collection[str]) -> str:
    close = get_close_matches(str(value).lower(), list(allowed), 1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    return f"{guess} Choose from: {', '.join(allowed)}."


def checked_scale(x_scale: Any, size: int) -> Array:
    scale = real_array(x_scale, "x_scale").reshape(-1)
    if scale.size not in (1, size) or not ((scale > 0) & (scale < np.inf)).all():
        raise ValueError("`x_scale` must be one positive number, or one for each variable.")
    return scale * np.ones(size)


def has_constraints(constraints: Any) -> bool:
    return constraints is not None and not (
        hasattr(constraints, "__len__") and not len(constraints)
    )


def paired_bounds(bounds: Any) -> tuple[Any, Any]:
    """Split `minimize`'s bounds: a `Bounds`, or (low, high) pairs with None for no limit.

    One pair of numbers is for every variable.
    """
    if hasattr(bounds, "lb"):
        return bounds.lb, bounds.ub
    if getattr(bounds, "dtype", None) == np.float64:
        pairs = np.asarray(bounds)
    else:
        pairs = np.array(list(bounds) if np.iterable(bounds) else bounds, dtype=object)
    pairs = pairs[None] if pairs.shape == (2,) else pairs
    if pairs.shape[-2:] == (2, 1):  # Each limit is an array of one number.
        pairs = pairs[..., 0]
    if pairs.ndim < 2 or pairs.shape[-1] != 2:
        raise ValueError("`bounds` must be a `Bounds`, or a (low, high) pair for each variable.")
    low, high = pairs[..., 0], pairs[..., 1]
    if pairs.dtype == object:
        low = np.where(np.equal(low, None), -np.inf, low)  # type: ignore[call-overload]
        high = np.where(np.equal(high, None), np.inf, high)  # type: ignore[call-overload]
    return low, high


def bound_arrays(
    low: Any, high: Any, shape: tuple[int, ...], names: Sequence[str] | None = None
) -> tuple[Array, Array] | None:
    """Return flat, checked bounds for variables of this shape, or None if nothing is bounded."""
    lower, upper = (spread_over(real_array(side, "bounds"), shape) for side in (low, high))
    wrong = ~((lower <= upper) & (lower < np.inf) & (upper > -np.inf))
    if wrong.any():
        i = int(np.argmax(wrong))
        raise ValueError(
            f"The bounds of {names[i] if names else f'x[{i}]'} leave no room: "
            f"the lower bound is {lower[i]:g} and the upper bound is {upper[i]:g}."
        )
    return (lower, upper) if lower.max() > -np.inf or upper.min() < np.inf else None


def spread_over(side: Array, shape: tuple[int, ...], name: str = "bounds") -> Array:
    size = math.prod(shape)
    if side.size == size:
        return side.reshape(-1)
    try:
        return np.full(shape, side).reshape(-1)
    except ValueError:
        raise ValueError(f"`{name}` has {side.size} entries for {size} variables.") from None


def require_memory(numbers: float, what: str, instead: str) -> None:
    """Refuse at once a job whose float64 matrices would not fit in this machine or container."""
    if numbers < ALWAYS_FITS:
        return
    memory = memory_limit()
    if 8 * numbers > memory:
        raise TooLargeError(
            f"{what} needs {8e-9 * numbers:,.1f} GB of memory, and this process may use "
            f"{1e-9 * memory:,.1f} GB. {instead}"
        )


def require_covariance_memory(size: int, matrices: float = COVARIANCE_MATRICES) -> None:
    require_memory(matrices * size * size, "The covariance", "Leave out `stderr`.")


class TooLargeError(MemoryError, ValueError):
    """The method that was asked for cannot hold a problem of this size."""

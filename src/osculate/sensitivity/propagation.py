"""The slopes that carry the errors of parameters into a function of them (the delta method)."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from osculate.arrays.space import Array
from osculate.sensitivity.covariance import Uncertainty
from osculate.sensitivity.factored import FactoredCovariance

FIRST_STEP = 1e-4  # In standard errors.
LEAST_STEP = 1e-9  # Relative to the parameter, so that the first step shows in its digits.
# A step is shortened by a factor, at most so often, until the second difference is below a share
# of the first. The slope's error is then about that share's square.
SHORTER, MOST_STEPS, STRAIGHT = 100, 4, 1e-3
# A gradient with a smaller share along the directions that the data leave open has none.
LEAK = 1e-5
SAME_VALUE = 1e-12  # Relative. A function may round differently on arrays and on numbers.


class Propagated(NamedTuple):
    value: Any
    error: Any
    slopes: list[Any]


def propagate(
    function: Callable[..., Any],
    positions: Sequence[Any],
    x: Array,
    errors: Array,
    uncertainty: Uncertainty,
    factors: FactoredCovariance,
) -> Propagated:
    """Apply a function to some parameters. An array of positions gives a result for each group."""
    value, slopes = slopes_of(function, *([one[at] for at in positions] for one in (x, errors)))
    error = np.sqrt(factors.variance_of(positions, slopes)) + 0 * np.nan_to_num(value)
    is_lost = is_unknown = np.zeros(np.shape(value), bool)
    for at, slope in zip(positions, slopes, strict=True):
        is_lost = is_lost | (factors.lost[at] & (slope != 0))
        is_unknown = is_unknown | np.isnan(errors[at])
    if is_lost.any() and _is_determined(positions, slopes, uncertainty, factors):
        is_lost = ~is_lost
    return Propagated(
        value, np.where(is_unknown, np.nan, np.where(is_lost, np.inf, error))[()], slopes
    )


def _is_determined(
    positions: Sequence[Any],
    slopes: list[Any],
    uncertainty: Uncertainty,
    factors: FactoredCovariance,
) -> bool:
    """The data may fix a·b, and neither a nor b. Then the gradient lies in the row space of R."""
    if (r_factor := uncertainty.r_factor) is None or not 0 < uncertainty.variance < np.inf:
        return False
    gradient, norms = np.zeros(len(factors)), np.linalg.norm(r_factor, axis=0)
    gradient[list(positions)] = slopes
    varies = (gradient != 0) | (factors.diagonal() > 0) & (norms > 0)
    if not norms[varies].all():
        return False
    seen = r_factor.T @ (r_factor @ (factors @ gradient * varies)) / uncertainty.variance
    missed, whole = (
        np.linalg.norm(one[varies] / norms[varies]) for one in (gradient - seen, gradient)
    )
    return bool(missed < LEAK * whole)


def each_value(function: Callable[..., Any], values: Sequence[Any]) -> Any:
    """Apply a function of numbers to arrays of them, whether or not it was written for arrays."""
    shape = np.broadcast_shapes(*map(np.shape, values))
    if not shape or not values:
        result = np.asarray(function(*values))
        if result.dtype.kind not in "fiub":
            raise ValueError(f"A quantity must be a real number, but this is {result.dtype}.")
        return result.astype(float)[()]
    try:
        result = np.asarray(function(*values))
    except (TypeError, ValueError):
        result = np.empty(())
    is_usable = result.shape == shape and result.dtype.kind in "fiub"
    if is_usable and _is_elementwise(function, np.broadcast_arrays(*values), result):
        return result.astype(float)
    return np.vectorize(function, otypes=[float])(*values)


def _is_elementwise(function: Callable[..., Any], arrays: Sequence[Array], result: Array) -> bool:
    """One that sorts or takes a maximum mixes the entries: try plain calls, and another order."""
    if not result.size:
        return True
    alone = [function(*(one.flat[k] for one in arrays)) for k in (0, -1)]
    agree = partial(np.allclose, rtol=SAME_VALUE, atol=0, equal_nan=True)
    return agree(alone, result.flat[[0, -1]]) and agree(
        function(*(np.roll(one, 1) for one in arrays)), np.roll(result, 1)
    )


def slopes_of(
    function: Callable[..., Any], values: Sequence[Any], errors: Sequence[Any]
) -> tuple[Any, list[Any]]:
    """Return an elementwise function's value, and its slope by each argument that has an error."""
    with np.errstate(all="ignore"):
        centre = each_value(function, values)
        return centre, [_slope(function, values, j, centre, one) for j, one in enumerate(errors)]


def _slope(
    function: Callable[..., Any], values: Sequence[Any], j: int, centre: Any, error: Any
) -> Any:
    def at(value: Array) -> Any:
        try:
            return each_value(function, [*values[:j], value, *values[j + 1 :]])
        except (ValueError, ArithmeticError):  # Beyond the edge of its domain.
            return centre * np.nan

    value, best, least = values[j], centre * np.nan, np.full(np.shape(centre), np.inf)
    scale = np.where(error < np.inf, error, np.where(value == 0, 1.0, abs(value)))
    step = np.maximum(FIRST_STEP * scale, LEAST_STEP * abs(value))
    for _ in range(MOST_STEPS):
        above, below = value + step, value - step
        ahead, behind = at(above), at(below)
        bend = abs(ahead + behind - 2 * centre)
        roughness = np.where(bend == 0, 0.0, bend / abs(ahead - behind))
        better = (roughness < least) | np.isnan(best)
        best = np.where(better, (ahead - behind) / (above - below), best)
        least = np.fmin(roughness, least)
        if np.all((least < STRAIGHT) | (error == 0) | np.isnan(centre)):
            break
        step = np.where(least < STRAIGHT, step, step / SHORTER)
    return np.where(error == 0, 0.0, best)[()]

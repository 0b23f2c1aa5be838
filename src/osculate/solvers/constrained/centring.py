"""Starts for the interior-point method, at which every gap and its dual have the same product.

The array `pairs` holds the gaps, the duals and the lags, each with a row for the lower bounds and
one for the upper. A lag is by how much the distance to a bound exceeds its gap: a start need not
lie in the box. An entry without bounds, or with equal ones, has duals of zero.
"""

import numpy as np

from osculate.arrays.space import NUMPY, Array
from osculate.compiled.kernels import kernel
from osculate.solvers.constrained.saddle import Saddle

COLD_GAP = 0.3  # The least gap of a start that knows nothing of the active set.
WARM_GAP, WARM_SHARE = 0.03, 0.1  # With multipliers: the expected move, and the product's share.
LEAST_DUAL = 1e-2  # A start with duals that are too large costs a step; too small, very many.
OUT_OF_REACH = (
    1e3  # In gaps at the centre. A bound that is further off gets no dual from the guess.
)
FAR_OUTSIDE = 10.0  # A guess that misses the box by more is first moved into it.


@kernel
def _place(
    pairs: Array, z: Array, box: Array, residuals: Array, ratios: Array, product: float
) -> None:
    """With a ratio τ, solve gap - τ·dual = distance - τ·residual. With none, keep a least gap."""
    for j in range(len(z)):
        width = box[1, j] - box[0, j]
        for side in range(2):
            distance = (1 - 2 * side) * (z[j] - box[side, j])
            gap = max(abs(distance), min(COLD_GAP, width / 2))
            if len(ratios):
                squared, residual = product * ratios[j], max((1 - 2 * side) * residuals[j], 0.0)
                excess = distance - ratios[j] * residual * (distance**2 < OUT_OF_REACH**2 * squared)
                root = np.sqrt(excess**2 + 4 * squared)
                gap = (excess + root) / 2 if excess > 0 else 2 * squared / (root - excess)
            is_bounded = 0 < width < np.inf
            pairs[0, side, j] = gap if is_bounded else 1.0
            pairs[1, side, j] = product / gap if is_bounded else 0.0
            pairs[2, side, j] = distance - gap if is_bounded else 0.0


def centre(pairs: Array, z: Array, box: Array, product: float) -> None:
    _place(pairs, z, box, z, z[:0], product)


def cold_start(saddle: Saddle, pairs: Array) -> Array:
    """Solve with a unit quadratic penalty in place of each bound. That tells the duals' size."""
    (lower, upper), size = saddle.box, saddle.variables
    penalties = np.ones(len(lower))
    penalties[size:], saddle.free[:] = lower[size:] == 0, lower < upper
    saddle.is_convex(penalties)
    saddle.find_residuals(np.zeros(len(lower)))
    z = saddle.factor.solve(-saddle.signs * saddle.residuals * saddle.free)
    z = np.where(np.isfinite(z) & saddle.free, z, np.clip(0.0, lower, upper))
    if np.maximum(lower - z, z - upper).max() > FAR_OUTSIDE:
        z = z.clip(lower, upper)
    dual = max(_mean_size(z * penalties), _mean_size(z[size:]), LEAST_DUAL)
    centre(pairs, z, saddle.box, COLD_GAP * dual)
    return z


def warm_start(saddle: Saddle, pairs: Array, z: Array) -> Array:
    """Give the duals the residuals that the last multipliers leave.

    Of the solutions of a model that curves down, this also finds one that is near.
    """
    z = z.clip(saddle.lower, saddle.upper)
    saddle.find_residuals(z)
    dual = max(_mean_size(saddle.residuals[: saddle.variables]), LEAST_DUAL)
    ratios = np.full(len(z), dual / WARM_GAP)
    ratios[: saddle.variables] = WARM_GAP / dual
    _place(pairs, z, saddle.box, saddle.residuals, ratios, WARM_SHARE * WARM_GAP * dual)
    return z


def _mean_size(vector: Array) -> float:
    return NUMPY.total(abs(vector)) / max(len(vector), 1)

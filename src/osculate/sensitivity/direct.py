"""The end of a profile interval by Newton's method, with no refits (Venzon and Moolgavkar 1988).

At an end the cost has risen by the set amount, and its gradient is parallel to the coordinate's.
Each step goes to the point of the cost's quadratic model where both hold. This finds some such
point, so it is trusted only where the profile is close to a parabola.
"""

import math

import numpy as np

from osculate.arrays.space import Array
from osculate.sensitivity.surfaces import Coordinate, Region

MOST_STEPS = 12
# A step's squared length, over that of the first: one that ends the search, since the error that it
# leaves is smaller still; and one that may end it if noise keeps steps from shrinking.
SETTLED, NOISY = 1e-6, 1e-5
LONGEST = 2.0  # Likewise. A longer step shows that the quadratic model is no guide.
# Every step must lead to a value between these multiples of the linear interval's half-width.
NEAREST, FARTHEST = 0.3, 3.0


def direct_end(
    region: Region, one: Coordinate, side: int, opposite: Array | None
) -> tuple[float, Array] | None:
    """Return the end on one side and the parameters there, or None if this cannot be sure.

    `opposite` are the parameters at the other end, if this method has found them.
    """
    surface, level, x = region.surface, region.floor + region.rise, region.best
    if region.on_plateau or surface.is_constrained or not 0 < one.error < math.inf:
        return None
    cost, gradient, inverse = region.floor, np.zeros(len(x)), region.spread
    matrix, normal, last, reach = None, one.gradient(x), math.inf, math.nan
    _, lower, upper, _ = surface.parameters
    for count in range(MOST_STEPS):
        normal = one.gradient(x) if count and one.position is None else normal
        downhill, outward = inverse(gradient), inverse(normal)
        room, variance = 2 * (level - cost) + gradient.dot(downhill), normal.dot(outward)
        if not (room > 0 and variance > 0):
            return None
        multiplier = side * math.sqrt(room / variance)
        step = multiplier * outward - downhill
        length = step.dot(multiplier * normal - gradient) / (2 * region.rise)
        if count == 0 and opposite is not None:  # The valley bends alike on both sides.
            step = 2 * step + (opposite - x)
        reach, x = reach if count else multiplier * variance, x + step
        value = one.value(x)
        inside = not np.count_nonzero((x < lower) | (x > upper))
        if not (inside and length < LONGEST and NEAREST < (value - one.best) / reach < FARTHEST):
            return None
        if length < SETTLED or last < length < NOISY:
            is_sound = surface.allows(x) and _is_connected(region, one, value, x)
            return (value, x) if is_sound else None
        if (local := surface.local(x)) is None:
            return None
        if local.inverse is None:
            matrix = region.spread(np.eye(len(x))) if matrix is None else matrix
            matrix = _updated(matrix, step, local.gradient - gradient)
            inverse = matrix.dot
        else:
            inverse = local.inverse
        cost, gradient, last = local.cost, local.gradient, length
    return None


def _is_connected(region: Region, one: Coordinate, value: float, x: Array) -> bool:
    """Many models have a pole at zero, which a step may have jumped across."""
    if np.sign(value) == np.sign(one.best):
        return True
    between = region.best + (x - region.best) * (one.best / (one.best - value))
    return region.surface.cost(between) < region.floor + region.rise


def _updated(inverse: Array, step: Array, change: Array) -> Array:
    """Return BFGS's update of an inverse Hessian (Nocedal and Wright, equation 6.17)."""
    if not (curvature := step.dot(change)) > 0:
        return inverse
    image = inverse.dot(change)
    half = step[:, None] * (
        ((0.5 + 0.5 * change.dot(image) / curvature) * step - image) / curvature
    )
    return inverse + half + half.T

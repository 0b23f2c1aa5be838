"""The edge of a confidence region by Newton's method, with no refits (Venzon and Moolgavkar 1988).

At an interval's end the cost has risen by the set amount, and its gradient is parallel to the
coordinate's. Each step goes to the point of the cost's quadratic model where both hold. This finds
some such point, so it is trusted only where the profile is close to a parabola.
"""

import math

import numpy as np

from osculate.arrays.space import Array
from osculate.sensitivity.surfaces import Coordinate, Region

MOST_STEPS = 12
# A step's squared length, over that from the fit to the edge: one that ends the search, since the
# error that it leaves is smaller still; and one that may end it if noise keeps steps as long.
SETTLED, NOISY = 1e-6, 1e-5
LONGEST = 2.0  # Likewise. A longer step shows that the quadratic model is no guide.
# Every step must lead to a value between these multiples of the linear interval's half-width.
NEAREST, FARTHEST = 0.3, 3.0


class QuadraticModel:
    """The cost near x, which starts at the fit. BFGS learns a Hessian that is not given."""

    def __init__(self, region: Region) -> None:
        self.region, self.x, self.level = region, region.best, region.floor + region.rise
        self.cost, self.gradient, self.inverse = region.floor, np.zeros(len(self.x)), region.spread
        self.matrix: Array | None = None

    def contains(self, x: Array) -> bool:
        _, lower, upper, _ = self.region.surface.parameters
        return not np.count_nonzero((x < lower) | (x > upper))

    def move_to(self, x: Array) -> bool:
        """Say whether the cost has a quadratic model there."""
        if (local := self.region.surface.local(x)) is None:
            return False
        if local.inverse is None:
            matrix = self.region.spread(np.eye(len(x))) if self.matrix is None else self.matrix
            self.matrix = _updated(matrix, x - self.x, local.gradient - self.gradient)
            self.inverse = self.matrix.dot
        else:
            self.inverse = local.inverse
        self.x, self.cost, self.gradient = x, local.cost, local.gradient
        return True

    def step(
        self, normal: Array, side: int, held: tuple[Array, float] | None = None
    ) -> tuple[Array, float] | None:
        """Return the step to the edge that goes farthest along `side`·`normal`, and its length.

        `held` is the gradient of another coordinate, and the change that the step must make in it.
        """
        gradient, cost = self.gradient, self.cost
        downhill, outward = self.inverse(gradient), self.inverse(normal)
        if held is not None:
            # Make that change at the least cost, and then project the rest along its level.
            other, change = held
            image = self.inverse(other)
            trend, square = image / other.dot(image), change * change / other.dot(image)
            cost += change * gradient.dot(trend) + 0.5 * square
            downhill, outward = (one - trend * other.dot(one) for one in (downhill, outward))
        room, variance = 2 * (self.level - cost) + gradient.dot(downhill), normal.dot(outward)
        if not (room > 0 and variance > 0):
            return None
        multiplier = side * math.sqrt(room / variance)
        step = multiplier * outward - downhill
        length = step.dot(multiplier * normal - gradient)
        if held is not None:
            step, length = step + change * trend, length + square
        return step, length / (2 * self.region.rise)


def is_regular(region: Region, one: Coordinate) -> bool:
    """Say whether the cost's quadratic model at the fit says anything of this profile."""
    return not (region.on_plateau or region.surface.is_constrained) and 0 < one.error < math.inf


def has_settled(length: float, last: float) -> bool:
    return length < SETTLED or last < length < NOISY


def direct_end(
    region: Region, one: Coordinate, side: int, opposite: Array | None
) -> tuple[float, Array] | None:
    """Return the end on one side and the parameters there, or None if this cannot be sure.

    `opposite` are the parameters at the other end, if this method has found them.
    """
    if not is_regular(region, one):
        return None
    model, normal, last, reach = QuadraticModel(region), one.gradient(region.best), math.inf, 0.0
    for count in range(MOST_STEPS):
        normal = one.gradient(model.x) if count and one.position is None else normal
        if (found := model.step(normal, side)) is None:
            return None
        step, length = found
        if count == 0:
            reach = normal.dot(step)
            if opposite is not None:  # The valley bends alike on both sides.
                step = 2 * step + (opposite - model.x)
        value = one.value(x := model.x + step)
        is_near = length < LONGEST and NEAREST < (value - one.best) / reach < FARTHEST
        if not (is_near and model.contains(x)):
            return None
        if has_settled(length, last):
            is_sound = region.surface.allows(x) and _is_connected(region, one, value, x)
            return (value, x) if is_sound else None
        if not model.move_to(x):
            return None
        last = length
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

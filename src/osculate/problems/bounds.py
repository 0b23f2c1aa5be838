"""Bounds, for every method: hold the variables that press on one, and project each step."""

import numpy as np

from osculate.arrays.space import Array, Space, Vector
from osculate.compiled.intrinsics import from_bits, to_bits
from osculate.compiled.kernels import jitable, kernel


@jitable
def is_free(x: Vector, push: Vector, lower: Vector, upper: Vector) -> Vector:
    """Say where x can move against `push`. Takes numbers, or vectors of any library."""
    return ((x > lower) | (push <= 0)) & ((x < upper) | (push >= 0)) & (lower < upper)


class Box:
    """Lower and upper bounds, in any array library. Either may be infinite."""

    def __init__(self, space: Space, lower: Vector, upper: Vector) -> None:
        self.space, self.lower, self.upper = space, lower, upper

    def clip(self, x: Vector) -> Vector:
        return x.clip(self.lower, self.upper)

    def reduce(self, x: Vector, gradient: Vector) -> tuple[Vector, Vector | None]:
        """Return the gradient without its held entries, and the mask of free ones (None if all)."""
        free = is_free(x, gradient, self.lower, self.upper)
        return (gradient, None) if free.all() else (gradient * free, free)

    def move(self, x: Vector, length: float, direction: Vector) -> tuple[Vector, Vector]:
        """Return a point of the projected path, and the path's direction there.

        That is `direction` itself, the same object, if no bound bent the path.
        """
        straight = self.space.move(x, length, direction)
        clipped = self.clip(straight)
        inside = clipped == straight
        return (clipped, direction) if inside.all() else (clipped, direction * inside)

    def blocked(self, x: Vector, gradient: Vector, direction: Vector, length: float) -> Vector:
        """Say which variables go downhill into a bound within `length` of the step."""
        ahead = self.space.move(x, length, direction)
        return ~is_free(ahead, gradient, self.lower, self.upper)

    def room(self, x: Vector, direction: Vector) -> float:
        """Return how far x can go along `direction` before any bound stops it."""
        xp = self.space.xp
        gaps = xp.where(direction > 0, self.upper - x, x - self.lower)
        return float(xp.where(direction == 0, np.inf, gaps / abs(direction)).min())


@kernel
def _reduce(out: Array, free: Array, x: Array, gradient: Array, lower: Array, upper: Array) -> int:
    held = 0
    for i in range(x.size):
        free[i] = is_free(x[i], gradient[i], lower[i], upper[i])
        out[i] = gradient[i] * free[i]
        held += not free[i]
    return held


@kernel
def _project(
    out: Array, along: Array, x: Array, length: float, direction: Array, lower: Array, upper: Array
) -> int:
    bent = 0
    for i in range(x.size):
        straight = x[i] + length * direction[i]
        outside = (straight < lower[i]) | (straight > upper[i])
        out[i] = min(max(straight, lower[i]), upper[i])
        along[i] = 0.0 if outside else direction[i]
        bent += outside
    return bent


@kernel
def _room(x: Array, direction: Array, lower: Array, upper: Array) -> float:
    room = to_bits(np.inf)  # As integers, magnitudes keep their order, with NaN above infinity.
    for i in range(x.size):
        above, below = upper[i] - x[i], x[i] - lower[i]
        room = min(room, to_bits(abs((above if direction[i] > 0 else below) / direction[i])))
    return from_bits(room)


class NumpyBox(Box):
    """The operations of every iteration, each in one pass over memory."""

    def clip(self, x: Vector) -> Vector:
        return np.minimum(np.maximum(x, self.lower), self.upper)

    def room(self, x: Vector, direction: Vector) -> float:
        return _room(x, direction, self.lower, self.upper)

    def reduce(self, x: Vector, gradient: Vector) -> tuple[Vector, Vector | None]:
        out, free = np.empty(len(x)), np.empty(len(x), bool)
        held = _reduce(out, free, x, gradient, self.lower, self.upper)
        return (out, free) if held else (gradient, None)

    def move(self, x: Vector, length: float, direction: Vector) -> tuple[Vector, Vector]:
        out, along = np.empty(len(x)), np.empty(len(x))
        is_bent = _project(out, along, x, length, direction, self.lower, self.upper)
        return out, along if is_bent else direction

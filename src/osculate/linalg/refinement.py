"""Find what a solver of the normal equations misses, by iterative refinement against J itself."""

import math
from typing import Any

import numpy as np

from osculate.arrays.space import NUMPY, Array
from osculate.linalg.augmented import norm
from osculate.linalg.krylov import Operator

CONTRACTION = 0.03  # Refinement that leaves more of the gradient than this share has stagnated.


class Refinement:
    """`inverse` approximates (JᵀJ)⁻¹ on the variables whose `units`, 1/‖Jⱼ‖, are not zero."""

    def __init__(self, jacobian: Any, inverse: Operator, units: Array) -> None:
        self.jacobian, self.inverse, self.units, self.free = jacobian, inverse, units, units > 0

    def step(self, gradient: Array) -> Array:
        return self.inverse(gradient * self.free) * self.free

    def _refined(self, gradient: Array) -> Array:
        return gradient - self.jacobian.T @ (self.jacobian @ self.step(gradient))

    def _size(self, gradient: Array) -> float:
        return norm(gradient * self.units)

    def _along_one_direction(self, errors: Array) -> float:
        return self._size(errors) / math.sqrt(len(errors))

    def hidden_part(self, gradient: Array, errors: Array) -> Array | None:
        """Return the part of the gradient that refinement leaves, unless it is below `errors`."""
        floor, sizes = self._along_one_direction(errors), [self._size(gradient)]
        while not sizes[-1] <= floor:
            if len(sizes) > 1 and not sizes[-1] < CONTRACTION * sizes[-2]:
                return gradient
            gradient = self._refined(gradient)
            sizes.append(self._size(gradient))
        return None

    def exceeds(self, hidden: Array, errors: Array) -> bool:
        """Say whether `hidden` is more than such errors in the gradient would leave."""
        size = self._size(hidden)
        if size <= self._along_one_direction(errors):
            return False
        # There may be many singular directions, so refine a random error as well.
        left = self._refined(self._refined(errors * NUMPY.random(len(errors), 3)))
        return not size <= self._size(left)

    def unexplained(self, change: Array) -> Array:
        """Return the part of a change in the residuals that the solver's steps cannot undo."""
        return np.asarray(change - self.jacobian @ self.step(self.jacobian.T @ change))

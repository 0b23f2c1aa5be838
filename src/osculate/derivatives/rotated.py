"""Differences along a Hessian's own axes.

In a narrow valley that runs across the coordinates, each coordinate's step must be short enough
for the steep walls, and then the gentle slope along the floor is lost in the noise.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.derivatives.differences import Differences, Mapper
from osculate.derivatives.steps import LEAST_CENTRAL

LONGEST = 1e-2  # The longest step, relative to the variables.
CENTRED = 0.9  # Of that. A step that reached the limit would turn one-sided.


class RotatedDifferences:
    """Each axis gets a step that suits its own curvature."""

    def __init__(self, call_each: Mapper, axes: Array, sizes: Array) -> None:
        """The columns of `axes` are orthonormal, with the variables measured in their `sizes`."""
        self.call_each, self.axes, self.sizes = call_each, axes, sizes
        self.origin = np.zeros(len(sizes))
        self.along = Differences(self._call_along, self.origin, (-LONGEST, LONGEST))

    def _call_along(self, offsets: Iterable[Array]) -> Iterable[Any]:
        return self.call_each(self.centre + self.sizes * (self.axes @ one) for one in offsets)

    def gradient(self, x: Array, value: float, noise: float, size: float, attempts: int) -> Array:
        self.centre = x
        # A shorter step would be lost in the rounding of x, and its slope would come out as zero.
        least = LEAST_CENTRAL * abs(x / self.sizes) @ abs(self.axes)
        np.maximum(self.along.steps, least, out=self.along.steps)
        slopes = self.along.central(self.origin, value, noise, size, attempts)
        np.minimum(self.along.steps, CENTRED * LONGEST, out=self.along.steps)
        return self.axes @ slopes / self.sizes

    def count_steps(self, direction: Array) -> float:
        """Return the length of `direction`, in the steps of the axis along which that is most."""
        return float(abs((direction / self.sizes) @ self.axes / self.along.steps).max())

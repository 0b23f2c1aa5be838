"""The metric of the variables: what counts as a long move in each, whatever its unit.

One vector of typical `lengths` defines it. The caller gives it as `x_scale`, or else
`problems.lengths` guesses it. Every other scale of a run follows from it here.
"""

import math

import numpy as np

from osculate.arrays.space import NUMPY, Array, Space, Vector

# Near zero, a variable's size is this share of its length: a relative change means nothing there.
LEAST_SIZE = 1e-2
# A smaller start may be in earnest, and lowers that floor, but by no more than this factor.
SMALL_START = 1e-4
# Curvature may be near zero by accident, at an inflection. So a weight starts at no less than this
# share of what the lengths suggest, and keeps at least half of itself from step to step.
LEAST_WEIGHT, WEIGHT_KEPT = 1e-2, 0.5


class Metric:
    """The part of a problem that measures moves."""

    space: Space
    lengths: Vector = None  # Set at the start of a run.
    least_sizes: Vector = None
    origin: Vector = None  # The start, if it says anything of the variables' sizes.

    def set_lengths(self, lengths: Vector, origin: Vector) -> None:
        self.lengths, self.origin, self.least_sizes = lengths, origin, None

    def sizes(self, x: Vector) -> Vector:
        """Return what a change in each variable is compared with."""
        if self.least_sizes is None:
            least, origin = LEAST_SIZE * self.lengths, self.origin
            if origin is not None:
                least = (abs(origin) + least * (origin == 0)).clip(SMALL_START * least, least)
            self.least_sizes = least
        return self.space.xp.maximum(abs(x), self.least_sizes)

    def spans(self, x: Vector) -> Vector:
        """Return a move that is large for each variable, even for one that is near zero."""
        return self.space.xp.maximum(abs(x), self.lengths)

    def first_inverse(self, x: Vector, gradient: Vector) -> Vector:
        """Return the diagonal inverse Hessian whose first step moves some variable by its span."""
        lengths = self.lengths
        peak = self.space.largest(lengths * gradient * (lengths / self.spans(x)))
        return lengths * (lengths / peak) if 0.0 < peak < math.inf else lengths * lengths


def curvature_weights(diagonal: Array, last: Array | None, first_inverse: Array) -> Array:
    """Return weights w for the norm Σ w·step², where the Hessian's diagonal shows the units."""
    diagonal = abs(diagonal)
    if last is not None:
        return np.maximum(diagonal, WEIGHT_KEPT * last)
    # The mean curvature over the guessed one. Above 1 it may be a single variable's.
    typical = min(NUMPY.dot(diagonal, first_inverse) / len(diagonal), 1.0) or 1.0
    return np.maximum(diagonal, LEAST_WEIGHT * typical / first_inverse)


def geometric_mean(space: Space, magnitudes: Vector) -> tuple[float, bool]:
    """Return the mean of the entries that are not zero, and whether that is all of them."""
    count, total = len(magnitudes), space.total(space.xp.log(magnitudes))
    if math.isfinite(total):
        return math.exp(total / count), True
    nonzero = magnitudes > 0
    total = space.total(space.xp.log(space.xp.where(nonzero, magnitudes, 1.0)))
    return math.exp(total / max(space.count_nonzero(nonzero), 1)), False

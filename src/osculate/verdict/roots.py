"""The tests that tell a root from a point where F is only small, steep or rough.

A small F proves nothing, since it has units. Nor does a short Newton step, which a pole, a wrong
Jacobian or a large offset in x gives too. So each equation must also be seen to cross zero nearby.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from osculate.arrays.space import NUMPY, Array
from osculate.derivatives.noise import DEVIATIONS, ROUNDINGS, measure_noise
from osculate.problems.sources import Source
from osculate.verdict.zeros import GROWTH, crosses_zero, moves_around


class Linearization(Protocol):
    rows: Array  # The unit of each equation.

    def terms(self, x: Array) -> Array:
        """Return the size of what each equation sums: Σ|Jᵢⱼxⱼ|."""

    def merit(self, values: Array) -> float:
        """Return the norm of the equations, each in its unit."""


class Candidate(NamedTuple):
    source: Source
    model: Linearization  # Of this point, or of one a negligible step away.
    x: Array
    values: Array
    lengths: Array

    def is_rounding(self) -> bool:
        """Say whether each equation is within the rounding of its terms."""
        precision = self.source.precision
        terms = self.model.terms(np.maximum(abs(self.x), precision * self.lengths))
        return bool((abs(self.values) <= ROUNDINGS * precision * terms).all())

    def _around(self, is_wide: bool) -> Iterator[Array]:
        moves = moves_around(self.lengths, self.source.precision, is_wide)
        return (self.source.values(self.x + move) for move in moves)

    def crosses_zero(self, noises: Array | None = None) -> bool:
        errors = abs(self.values) if noises is None else np.maximum(abs(self.values), noises)
        around = self._around(is_wide=noises is not None)
        return crosses_zero(self.values, errors, around, self.source.precision)

    def is_noise(self) -> bool:
        """Say whether F is within its measured noise, and that noise is small beside its trend."""
        merit, rows = self.model.merit(self.values), self.model.rows
        if all(GROWTH * self.model.merit(near) < merit for near in self._around(False)):
            return False  # A pole looks noisy on both sides.
        direction = self.lengths * NUMPY.random(len(self.x), 2)

        def along(side: int, t: float) -> Array:
            return self.source.values(self.x + side * t * direction) / rows

        # A jump through zero looks noisy too, but only on one side.
        noise = min(measure_noise(partial(along, side), self.values / rows) for side in (1, -1))
        noises = noise * rows / math.sqrt(len(rows))
        return merit <= DEVIATIONS * noise and self.crosses_zero(noises)

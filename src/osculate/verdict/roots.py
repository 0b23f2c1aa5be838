"""The tests that tell a root from a point where F is only small, steep or rough.

A small F proves nothing, since it has units. Nor does a short Newton step, which a pole, a wrong
Jacobian or a large offset in x gives too. So each equation must also be seen to cross zero nearby.
"""

import math
from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple, Protocol

import numpy as np

from osculate.arrays.space import NUMPY, Array
from osculate.derivatives.noise import DEVIATIONS, ROUNDINGS, measure_noise
from osculate.problems.sources import Source
from osculate.verdict.continuation import CLEAR_RISE
from osculate.verdict.site import NEAR
from osculate.verdict.tails import ends_in_stairs
from osculate.verdict.zeros import GROWTH, crosses_zero, moves_around

FLAT_REACH = 1e-4  # In lengths. An equation that has any slope changes over it, even in float32.
LEVEL_ERRORS = 100.0  # A stride is level if F changes by less than so many errors of the Jacobian.
LAST_STAIR = 1e-2  # Of an equation's first value. A higher one is a jump, and no rounding.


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

    def has_faded(self, start: Array, first_values: Array) -> bool:
        """Say whether some equation is zero only as tanh(x) - 1 is: flat, at the end of a tail."""
        way, rounding = self.x - start, ROUNDINGS * self.source.precision * abs(first_values)
        move = FLAT_REACH * self.lengths * NUMPY.random(len(way), 5)
        flat = abs(self.source.values(self.x + move) - self.values) <= rounding
        zeros = np.maximum(rounding, abs(self.values))

        @cache
        def along(t: float) -> float:
            sizes = abs(self.source.values(self.x + t * way))
            return NUMPY.largest(np.where(flat & ~(sizes <= zeros), sizes, 0.0))

        if not flat.any() or along(NEAR):
            return False
        return ends_in_stairs(along, LAST_STAIR * along(-1.0))

    def is_level_onward(self, start: Array, flattest: Array) -> bool:
        """Say whether a direction that the Jacobian hardly sees is a tail that leads away.

        Toward a multiple root F soon grows again, and along a redundancy it is level behind too.
        """
        shares = flattest / self.lengths
        come = NUMPY.dot(shares, (self.x - start) / self.lengths) / NUMPY.dot(shares, shares)
        stride = math.copysign(NEAR, come) / NUMPY.largest(shares)
        level = LEVEL_ERRORS * self.source.error * self.model.terms(self.lengths)
        ahead, behind = (abs(self.source.values(self.x + t * flattest)) for t in (stride, -come))
        return bool((ahead <= level).all() and (behind > CLEAR_RISE * level).any())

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

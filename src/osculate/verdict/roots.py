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
from osculate.verdict.site import COARSE, NEAR, RUN_OFF
from osculate.verdict.tails import ends_in_stairs
from osculate.verdict.zeros import GROWTH, MANY_ROUNDINGS, crosses_zero, moves_around

FLAT_REACH = 1e-4  # In lengths. An equation that has any slope changes over it, even in float32.
LEVEL_ERRORS = 100.0  # A stride is level if F changes by less than so many errors of the Jacobian.
LAST_STAIR = 1e-2  # Of an equation's first value. A higher one is a jump, and no rounding.
BESIDE = 1e-3  # Of a step. A smooth value changes over it by about as much of itself.
LOST_DIGITS = 1e6  # The noise of a model itself grows by less on the way to a root.
SAME_STEP, STEADY_REPEATS = 0.2, 3  # A step repeats within this share. Fewer repeats may be chance.
NOISE_GROWTH = 100.0  # Over a step along a tail. Rounding grows, and F is a lucky sample of it.


class Linearization(Protocol):
    rows: Array  # The unit of each equation.

    def terms(self, x: Array) -> Array:
        """Return the size of what each equation sums: Σ|Jᵢⱼxⱼ|."""

    def merit(self, values: Array) -> float:
        """Return the norm of the equations, each in its unit."""


class Pace:
    """Notes a step that repeats. Toward a root steps shrink, but along a tail they do not."""

    steady: Array | None = None  # The last step that has repeated often enough.
    first: Array | None = None  # Of the present series.
    repeats = 0

    def add(self, move: Array, lengths: Array) -> None:
        change = math.inf if self.first is None else NUMPY.largest((move - self.first) / lengths)
        if change > SAME_STEP * NUMPY.largest(move / lengths):
            self.first, self.repeats = move, 0
            return
        self.repeats += 1
        if self.repeats >= STEADY_REPEATS:
            self.steady = move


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

    def excusing_noise(self) -> float | None:
        """Return the merit's measured noise, if F is within it and the trend stands out of it."""
        merit, rows = self.model.merit(self.values), self.model.rows
        if all(GROWTH * self.model.merit(near) < merit for near in self._around(False)):
            return None  # A pole looks noisy on both sides.
        noise = self._noise()
        noises = noise * rows / math.sqrt(len(rows))
        return noise if merit <= DEVIATIONS * noise and self.crosses_zero(noises) else None

    def _noise(self) -> float:
        direction, rows = self.lengths * NUMPY.random(len(self.x), 2), self.model.rows

        def along(side: int, t: float) -> Array:
            return self.source.values(self.x + side * t * direction) / rows

        # A jump through zero looks noisy too, but only on one side.
        return min(measure_noise(partial(along, side), self.values / rows) for side in (1, -1))

    def has_lost_digits(self, start: "Candidate", noise: float) -> bool:
        """Say whether this noise is coarse only because x has run to where huge terms cancel."""
        is_far = noise > COARSE and NUMPY.largest((self.x - start.x) / start.lengths) > RUN_OFF
        return is_far and noise > LOST_DIGITS * start._noise()

    def stays_noise(self, step: Array, noise: float, first_values: Array) -> bool:
        """Say whether F is still only noise after one more such step. Past a root it would grow."""
        onward, beside = (self.source.values(self.x + t * step) for t in (1.0, 1.0 + BESIDE))
        # A value as small as the first one's rounding is real only if it changes smoothly.
        is_small = abs(onward) <= MANY_ROUNDINGS * self.source.precision * abs(first_values)
        change = abs(beside - onward)
        is_smooth = (change > 0) & (change < math.sqrt(BESIDE) * abs(onward))
        real = self.model.merit(np.where(is_small & ~is_smooth, 0.0, onward))
        # Exact zeros lie beyond a hinge, or else beyond stairs, which `has_faded` finds.
        return bool(onward.any()) and real <= NOISE_GROWTH * max(noise, self.model.merit(self.values))

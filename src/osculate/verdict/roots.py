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
from osculate.verdict.doubts import LEADING
from osculate.verdict.site import COARSE, NEAR, RUN_OFF
from osculate.verdict.tails import ends_in_stairs
from osculate.verdict.zeros import GROWTH, MANY_ROUNDINGS, crosses_zero, moves_around

FLAT_REACH = 1e-4  # In lengths. An equation that has any slope changes over it, even in float32.
LEVEL_ERRORS = 100.0  # A stride is level if F changes by less than so many errors of the Jacobian.
LAST_STAIR = 1e-2  # Of an equation's first value. A higher one is a jump, and no rounding.
BESIDE = 1e-3  # Of a step. A smooth value changes over it by about as much of itself.
SHORT_LOOK = 0.01  # Of a step. Beyond a root, F may turn flat soon.
SLIGHT_SLOPE = 1e-4  # Of the merit along a step. Less shows a nearly singular Jacobian.
# On a tail F stays below the first share of its first value, while its noise grows by the second.
FADED, LOST_DIGITS = 1e-2, 1e6
SAME_STEP, STEADY_REPEATS = 0.2, 3  # A step repeats within this share. Fewer repeats may be chance.
NOISE_GROWTH = 100.0  # Over a step along a tail. Rounding grows, and F is a lucky sample of it.


class Linearization(Protocol):
    rows: Array  # The unit of each equation.

    def terms(self, x: Array) -> Array:
        """Return the size of what each equation sums: Σ|Jᵢⱼxⱼ|."""

    def merit(self, values: Array) -> float:
        """Return the norm of the equations, each in its unit."""


class Way:
    """The way that a run has come, as far as it tells a tail from a root."""

    drift: Array | None = None  # Of the long steps, that along which F changed least.
    steady: Array | None = None  # The last step that has repeated. Toward a root, steps shrink.

    def __init__(self, start: Array, first_values: Array, lengths: Array) -> None:
        self.start, self.first_values, self.lengths = start, first_values, lengths
        self.least_slope = SLIGHT_SLOPE
        self.series_start, self.repeats = 0 * start, 0

    def add(self, move: Array, lengths: Array, slope: float) -> None:
        """Note a long step, and the merit's slope along it."""
        if slope < self.least_slope:
            self.drift, self.least_slope = move, slope
        change = NUMPY.largest((move - self.series_start) / lengths)
        if change > SAME_STEP * NUMPY.largest(move / lengths):
            self.series_start, self.repeats = move, 0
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

    def _has_faded(self, start: Array, first_values: Array) -> bool:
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

    def _is_level_onward(self, start: Array, flattest: Array) -> bool:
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
        noise = self._noise_at(self.x, self.values, self.lengths)
        noises = noise * rows / math.sqrt(len(rows))
        return noise if merit <= DEVIATIONS * noise and self.crosses_zero(noises) else None

    def _noise_at(self, x: Array, values: Array, lengths: Array) -> float:
        direction, rows = lengths * NUMPY.random(len(x), 2), self.model.rows

        def along(side: int, t: float) -> Array:
            return self.source.values(x + side * t * direction) / rows

        # A jump through zero looks noisy too, but only on one side.
        return min(measure_noise(partial(along, side), values / rows) for side in (1, -1))

    def is_on_tail(self, way: Way, noise: float) -> bool:
        """Say whether F is zero only because rounding, or this noise, has cut off a tail."""
        return (
            self._has_faded(way.start, way.first_values)
            or (way.drift is not None and self._is_level_onward(way.start, way.drift))
            or (way.steady is not None and self._stays_noise(way, noise))
            or (noise > COARSE and self._has_lost_digits(way, noise))
        )

    def _has_lost_digits(self, way: Way, noise: float) -> bool:
        """Say whether the noise is coarse only because x has run to where huge terms cancel."""
        travel = self.x - way.start
        if not (most := NUMPY.largest(travel / way.lengths)) > RUN_OFF:
            return False
        # Beside a root, F is large again well before the start, however its noise has grown.
        leading = travel * (abs(travel) > LEADING * most * way.lengths)
        behind = self.source.values(self.x - NEAR * leading)
        if not (abs(behind) <= FADED * abs(way.first_values)).all():
            return False
        first = self._noise_at(way.start, way.first_values, way.lengths)
        return noise > LOST_DIGITS * first

    def _stays_noise(self, way: Way, noise: float) -> bool:
        """Say whether F is still only noise after one more steady step. Past a root it grows."""
        along = cache(lambda t: self.source.values(self.x + t * way.steady))

        def is_smooth(t: float) -> Array:
            change = abs(along(t * (1 + BESIDE)) - along(t))
            return (change > 0) & (change < math.sqrt(BESIDE) * abs(along(t)))

        # A value as small as the first one's rounding is real only if it changes smoothly.
        rounding = MANY_ROUNDINGS * self.source.precision * abs(way.first_values)
        is_real = (abs(onward := along(1.0)) > rounding) | is_smooth(1.0) | is_smooth(SHORT_LOOK)
        most = NOISE_GROWTH * max(noise, self.model.merit(self.values))
        # Exact zeros lie beyond a hinge, or else beyond stairs, which `_has_faded` finds.
        return bool(onward.any()) and self.model.merit(onward * is_real) <= most

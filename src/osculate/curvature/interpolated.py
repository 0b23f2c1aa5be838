"""Conjugate gradients that take one call for a step, where the function is nearly quadratic.

Conjugacy needs the minimum along each line, which costs a search a second call. On a quadratic,
that minimum and its gradient follow from the first call. So the next direction is chosen as if
from there, and the next step makes up the distance. The run itself sees only points at which
the function was called.
"""

import math
from typing import NamedTuple

from osculate.arrays.space import Vector
from osculate.curvature.conjugate import Conjugate
from osculate.problems.problem import Point
from osculate.steps.model import NOISE_SPREAD, WOLFE_C2, masked_gradient

# A step is quadratic if the curvature changes along it by less than this share. Such a change
# makes the trapezoid rule on the two slopes miss by a twelfth of it.
CURVATURE_CHANGE, TRAPEZOID_ERROR = 0.3, 1 / 12
FARTHEST = 10.0  # In steps. Extrapolating further magnifies the gradient's error too much.


class Shortfall(NamedTuple):
    """Exact searches would have reached x + share·step, with the gradient g + share·change."""

    point: Point
    share: float
    step: Vector
    change: Vector
    length: float  # The multiple of the last direction that an exact search would have taken.


class InterpolatedConjugate(Conjugate):
    """Its `step` and `change` leave out the part that made up a shortfall."""

    def reset(self, scale: Vector) -> None:
        super().reset(scale)
        self.shortfall: Shortfall | None = None
        self.slope = 0.0  # That of the last step proposed.

    def direction(
        self, point: Point, gradient: Vector, free: Vector | None
    ) -> tuple[Vector, float]:
        space, shortfall = self.space, self.shortfall
        if shortfall and shortfall.point is point:
            there = space.move(gradient, shortfall.share, shortfall.change)
            onward = super().direction(point, space.masked(there, free), None)[0]
            step = space.masked(space.move(onward, shortfall.share, shortfall.step), free)
            self.slope, self.wolfe_c2 = space.dot(step, gradient), WOLFE_C2
            if self.slope < 0:
                return step, self.slope
        self.shortfall, self.wolfe_c2 = None, Conjugate.wolfe_c2
        step, self.slope = super().direction(point, gradient, free)
        return step, self.slope

    def first_length(self, slope: float) -> float:
        """On a quadratic, the best length changes little from one direction to the next."""
        return self.shortfall.length if self.shortfall and self.age else super().first_length(slope)

    def update(self, old: Point, new: Point, free: Vector | None, expected: float) -> None:
        space, step = self.space, new.x - old.x
        change = masked_gradient(old, new, free, self.problem) - old.gradient
        self.rescaling.add(step, change, curvature := space.dot(step, change))
        revised = self.revise_scale(new, free)
        taken = math.sqrt(expected / -self.slope) if expected > 0 else 0.0  # Of the proposed step.
        slope = taken * self.slope
        is_quadratic = taken > 0 and self._is_quadratic(old, new, slope, curvature)
        last, self.shortfall = self.shortfall if is_quadratic else None, None
        if last:
            step = space.move(step, -taken * last.share, last.step)
            change = space.move(change, -taken * last.share, last.change)
            curvature = space.dot(step, change)
        self.step, self.change, self.curvature = step, change, curvature
        self.fit_factor(change, curvature)
        continues = taken > 0 and self.curvature > 0 and not revised
        self.age = self.age + 1 if continues else 0
        if continues and is_quadratic:
            self.shortfall = self._shortfall_at(new, taken, last)

    def _is_quadratic(self, old: Point, new: Point, slope: float, curvature: float) -> bool:
        misfit = abs(new.value - old.value - (slope + 0.5 * curvature))
        noise = NOISE_SPREAD * self.problem.noise(old.value)
        return curvature > 0 and misfit <= TRAPEZOID_ERROR * CURVATURE_CHANGE * curvature + noise

    def _shortfall_at(self, point: Point, taken: float, last: Shortfall | None) -> Shortfall | None:
        """A search that took only a share of the step left the rest of the `last` shortfall."""
        space, slope = self.space, self.space.dot(point.gradient, self.step)
        left = (1 - taken) * last.share if last else 0.0
        if last and left:
            slope += left * space.dot(last.change, self.step)
        ahead = -slope / self.curvature
        if not -1 < ahead < FARTHEST:
            return None
        length = self.trial_length * taken * (1 + ahead)
        if not (last and left):
            return Shortfall(point, ahead, self.step, self.change, length)
        step = space.blend(ahead, self.step, left, last.step)
        change = space.blend(ahead, self.change, left, last.change)
        return Shortfall(point, 1.0, step, change, length)

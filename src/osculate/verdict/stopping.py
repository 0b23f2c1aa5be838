"""The stopping rule of `minimize`: when a decrease is too small to matter, in any units."""

import math
from typing import NamedTuple

from osculate.arrays.space import Vector
from osculate.problems.problem import Point, Problem

# The decrease that may be left, relative to the value or to the fall so far if that is less.
VALUE_TOLERANCE = 1e-11
# The move that may be left, relative to each variable.
STEP_TOLERANCE = 1e-5
# A value that has shrunk by this factor, and would shrink further, has a minimum of zero.
VANISHED = 1e-14


def has_vanished(value: float, first: float) -> bool:
    return abs(value) <= VANISHED * (first - value)


class Tolerances(NamedTuple):
    """The caller's own tests, with SciPy's meanings. Any of them replaces the default rule."""

    gradient: float | None = None
    norm: float = math.inf
    value: float | None = None
    step: float | None = None
    relative_step: float | None = None
    absolute: bool = False  # Whether `value` limits the decrease itself, not its share.

    @property
    def needs_gradient(self) -> bool:
        """Whether only `gradient` can give success. The others hold once no step is left."""
        others = self.value, self.step, self.relative_step
        return self.gradient is not None and all(other is None for other in others)


class Stopping:
    """Judges steps and decreases against the scale that the run itself has shown."""

    def __init__(self, problem: Problem, start: Point, given: Tolerances | None) -> None:
        self.problem, self.first, self.given = problem, start.value, given

    def negligible(self, value: float) -> float:
        """Return a decrease that is lost beside the value, and beside the fall so far."""
        return VALUE_TOLERANCE * min(abs(value), self.first - value)

    def tolerance(self, value: float) -> float:
        """Return a decrease that is small enough to leave, if its step is small too."""
        if self.has_vanished(value):
            return 4 * abs(value)
        return max(self.negligible(value), self.problem.noise(value))

    def has_vanished(self, value: float) -> bool:
        return has_vanished(value, self.first)

    def is_settled(self, point: Point, step: Vector, decrease: float) -> bool:
        """Say whether the minimum that `step` leads to is as good as reached."""
        problem = self.problem
        if decrease <= problem.noise(point.value) * (1e-6 if self.given else 1):
            return True
        if self.given or not decrease <= self.tolerance(point.value):
            return False
        return self.reach(point, step) <= max(STEP_TOLERANCE, math.sqrt(problem.precision))

    def is_pinned(self, point: Point, step: Vector) -> bool:
        """Say whether `step` is lost in the rounding of x."""
        return self.reach(point, step) <= 100 * self.problem.precision

    def reach(self, point: Point, step: Vector) -> float:
        return self.problem.space.largest(step / self.problem.sizes(point.x))

    def gradient_norm(self, point: Point, gradient: Vector, order: float) -> float:
        """Return the norm of the projected gradient, as L-BFGS-B defines it."""
        if (box := self.problem.box) is not None:
            gradient = gradient.clip(point.x - box.upper, point.x - box.lower)
        return float(self.problem.space.xp.linalg.norm(gradient, order))

    def given_test(self, old: Point | None, point: Point, gradient: Vector) -> str | None:
        """Return a description of the caller's test that `point` passes, if any."""
        given, space = self.given, self.problem.space
        assert given is not None
        if given.gradient is not None:
            norm = self.gradient_norm(point, gradient, given.norm)
            if norm <= given.gradient:
                return f"The gradient's norm is {norm:.3g}, within gtol = {given.gradient:g}."
        if old is None:
            return None
        size = 1.0 if given.absolute else max(abs(old.value), abs(point.value), 1.0)
        fall = (old.value - point.value) / size
        if given.value is not None and 0 < fall <= given.value:
            return f"The last decrease was {fall:.3g}, within ftol = {given.value:g}."
        step = point.x - old.x
        if given.step is not None and (mean := float(abs(step).mean())) <= given.step:
            return f"The last step averaged {mean:.3g}, within xtol = {given.step:g}."
        if limit := given.relative_step:
            length, size = (math.sqrt(space.dot(v, v)) for v in (step, point.x))
            if length <= limit * (limit + size):
                return f"The last step was {length:.3g} long, within xrtol = {limit:g} of x."
        return None

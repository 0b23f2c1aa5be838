"""The caller's own tests for `minimize`, with SciPy's meanings."""

import math
from typing import NamedTuple

from osculate.arrays.space import Vector
from osculate.problems.problem import Point, Problem


def gradient_norm(problem: Problem, x: Vector, gradient: Vector, order: float) -> float:
    """Return the norm of the projected gradient, as L-BFGS-B defines it."""
    if (box := problem.box) is not None:
        gradient = gradient.clip(x - box.upper, x - box.lower)
    return float(problem.space.xp.linalg.norm(gradient, order))


class Tolerances(NamedTuple):
    """Any of them replaces the default rule."""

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

    def passed(self, problem: Problem, old: Point | None, point: Point) -> str | None:
        """Return a description of the test that `point` passes, if any."""
        if self.gradient is not None:
            norm = gradient_norm(problem, point.x, point.gradient, self.norm)
            if norm <= self.gradient:
                return f"The gradient's norm is {norm:.3g}, within gtol = {self.gradient:g}."
        if old is None:
            return None
        size = 1.0 if self.absolute else max(abs(old.value), abs(point.value), 1.0)
        fall = (old.value - point.value) / size
        if self.value is not None and 0 < fall <= self.value:
            return f"The last decrease was {fall:.3g}, within ftol = {self.value:g}."
        step = point.x - old.x
        if self.step is not None and (mean := float(abs(step).mean())) <= self.step:
            return f"The last step averaged {mean:.3g}, within xtol = {self.step:g}."
        if limit := self.relative_step:
            length, size = (math.sqrt(problem.space.dot(v, v)) for v in (step, point.x))
            if length <= limit * (limit + size):
                return f"The last step was {length:.3g} long, within xrtol = {limit:g} of x."
        return None

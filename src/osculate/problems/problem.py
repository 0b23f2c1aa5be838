"""What solvers see of a function: points, derivatives, bounds and noise."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from osculate.arrays.space import Space, Vector
from osculate.derivatives.noise import ROUNDINGS, UNMEASURED
from osculate.problems.bounds import Box
from osculate.problems.metric import Metric
from osculate.problems.reasons import Halt, Reason

MOST_REVISIONS = 20  # Of the variables' lengths. They take no step, so no other limit counts them.
MOST_ASYMMETRY = 1e-7  # That which rounding gives a differenced Hessian. More is truncation.
NEAR_ZERO = 1e-14  # A value that is this share of the fall so far may have a minimum of zero.


def is_near_zero(value: float, first: float) -> bool:
    return abs(value) <= NEAR_ZERO * (first - value)


class Point:
    """A place, with the value there. The gradient is None where it was not worth computing."""

    __slots__ = ("gradient", "value", "x")

    def __init__(self, x: Vector, value: float, gradient: Vector) -> None:
        self.x, self.value, self.gradient = x, value, gradient


class Problem(Metric, ABC):
    """A function to minimize. Solvers never change a vector after passing or receiving it."""

    exact_gradient = True
    derivatives = "given"  # Where the gradient comes from.
    thrift = 1.0  # Scales what a large run may leave of its fall, to save the caller's calls.
    reserved = hessian_evaluations = 0
    first_start: Point | None = None  # Outlasts a restart, since a tail shows only beside it.
    revisions_left = MOST_REVISIONS
    algebra: Any = np  # The library whose threads should work on large matrices.

    def __init__(self, space: Space, box: Box | None) -> None:
        self.space, self.box = space, box
        self.precision, self.measured = space.epsilon, UNMEASURED
        self.evaluations, self.evaluation_limit = 0, math.inf
        self.failures = 0  # Evaluations that were not finite.
        self.best: Point | None = None
        self.lowest = math.inf

    @abstractmethod
    def compute(self, x: Vector, ceiling: float) -> Point:
        """Call the function. The gradient may be left out if the value is not below `ceiling`."""

    def evaluate(self, x: Vector, ceiling: float = math.inf) -> Point:
        """Like `compute`, and remember the best point."""
        point = self.compute(x, ceiling)
        value = point.value
        if value < self.lowest:
            if value == -math.inf:
                raise Halt(Reason.UNBOUNDED, "The function returned minus infinity.")
            self.best, self.lowest = point, value
        elif not value < math.inf:
            self.failures += 1
        return point

    def value(self, x: Vector) -> float:
        return self.evaluate(x, -math.inf).value

    def spend(self) -> None:
        """Count a call of the function, unless the limit is reached."""
        self.evaluations += 1
        if self.evaluations > self.evaluation_limit:
            raise self.overspent()

    def overspent(self) -> Halt:
        self.evaluations -= 1
        limit = self.evaluation_limit + self.reserved
        return Halt(Reason.BUDGET, f"The limit of {limit} evaluations is spent.")

    def reserve(self, calls: int) -> None:
        """Keep this many calls of the budget for after the run."""
        self.evaluation_limit += self.reserved - calls
        self.reserved = calls

    def noise(self, value: float) -> float:
        """Return the change in the value that chance could explain."""
        if self.measured is UNMEASURED:  # The usual case, twice in each step.
            return ROUNDINGS * self.precision * abs(value)
        return self.measured.at(value, self.precision)

    def inside(self, x: Vector) -> Vector:
        return x if self.box is None else self.box.clip(x)

    def resolutions(self, x: Vector, direction: Vector) -> float:
        """Return the length of `direction`, in least moves over which gradients can be compared."""
        return self.space.largest(direction / self.sizes(x)) / math.sqrt(self.precision)

    def faint_variables(self, x: Vector) -> Vector:
        """Mark the variables that are known to have hardly any effect."""
        return False

    def refine(self, point: Point) -> Point | None:
        """Return the point with a more accurate gradient, if there is one to be had."""
        return None

    def hessian(self, point: Point) -> Any:
        """Return the Hessian, dense or sparse, on the host; here, from its products."""
        space, size = self.space, len(point.x)
        units = (space.from_host(np.eye(1, size, i)[0]) for i in range(size))
        columns = np.array([space.to_host(self.hessian_product(point, unit)) for unit in units])
        columns[~np.isfinite(columns)] = 0.0
        # Curvature below the error, which the asymmetry shows, would send a step anywhere.
        diagonal = abs(columns.diagonal())
        errors = abs(columns - columns.T) / np.sqrt(np.outer(diagonal, diagonal))
        error = min(errors.max(initial=0.0, where=errors < math.inf), MOST_ASYMMETRY)
        return 0.5 * (columns + columns.T) + np.diag(error * diagonal)

    def hessian_product(self, point: Point, vector: Vector) -> Vector:
        """Return the Hessian times `vector`, by the best means at hand."""
        return self.differenced_product(point, vector)

    def differenced_product(self, point: Point, vector: Vector) -> Vector:
        """Return the Hessian times `vector`, by a difference of gradients."""
        reach = self.resolutions(point.x, vector)
        if not reach > 0:
            return vector * 0.0
        return self.probe(point, vector, 1.0 / reach)[2]

    def probe(self, point: Point, direction: Vector, length: float) -> tuple[Point, float, Vector]:
        """Step a short way within the bounds, forward or else backward.

        Return the point there, the signed length, and the change in gradient per unit length.
        """
        box, x = self.box, point.x
        if box is not None:
            forward, backward = box.room(x, direction), box.room(x, -direction)
            if max(forward, backward) < length:
                return self._probe_in_two(point, direction, length)
            length = length if forward >= length else -length
        for signed in (length, -length):
            ahead = self.space.move(x, signed, direction)
            trial = self.evaluate(self.inside(ahead))
            if trial.gradient is not None and math.isfinite(trial.value):
                change = trial.gradient - point.gradient
                change /= signed
                return trial, signed, change
        return trial, length, direction * math.nan

    def _probe_in_two(
        self, point: Point, direction: Vector, length: float
    ) -> tuple[Point, float, Vector]:
        """In a corner, move each variable the way it has room. The length comes back as zero."""
        assert self.box is not None
        x, box = point.x, self.box
        ahead = box.clip(self.space.move(x, length, direction))
        behind = box.clip(self.space.move(ahead, -length, direction))
        first, second = self.evaluate(ahead).gradient, self.evaluate(behind).gradient
        if first is None or second is None:
            return point, 0.0, direction * math.nan
        return point, 0.0, (first - second) / length

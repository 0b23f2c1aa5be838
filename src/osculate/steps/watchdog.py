"""A line search for Newton's method that tries a run of full steps where progress is slow.

In a narrow curved valley the full step climbs the wall, and a line search cuts it to a crawl. Yet
the next few full steps come down again, far along the valley (Chamberlain et al. 1982).
"""

import math

from osculate.arrays.space import Vector
from osculate.problems.problem import Point
from osculate.problems.reasons import Halt, Reason
from osculate.steps.line_search import LineSearch

SLOW = 20  # Steps. Most runs end sooner, and pay nothing.
MAX_FULL_STEPS = 6  # Each costs a Hessian. Three often do not come down; twelve gain no more.
SHORTENED = 0.9  # The share of a step below which the line search has held it back.


class Watchdog(LineSearch):
    """Only the end of the run is moved to, and only if it beats the line search. For no bounds."""

    steps, next_trial, wait = 0, SLOW, 1

    def take(
        self, point: Point, gradient: Vector, free: Vector | None, step: Vector, slope: float
    ) -> Point | None:
        found = super().take(point, gradient, free, step, slope)
        self.steps += 1
        if found is None or self.steps < self.next_trial:
            return found
        if self.problem.space.dot(found.x - point.x, gradient) < SHORTENED * slope:
            return found
        better = self._full_steps(point.x + step, found.value)
        self.wait = 1 if better else 2 * self.wait  # So failures cost a vanishing share.
        self.next_trial = self.steps + self.wait
        return better or found

    def _full_steps(self, x: Vector, target: float) -> Point | None:
        """Take full steps on from x, and return the first point whose value is below `target`."""
        for left in reversed(range(MAX_FULL_STEPS)):
            point = self.problem.evaluate(x)
            if point.gradient is None or not self.problem.space.largest(point.gradient) < math.inf:
                break
            if point.value < target:
                return point
            if not (left and point.value < math.inf):
                break
            try:
                x = x + self.propose(point, point.gradient, None)[0]
            except Halt as halt:
                if halt.reason != Reason.NOT_FINITE:
                    raise
                break  # There is no Hessian here, but the run need not go here.
        return None

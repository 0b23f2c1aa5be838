"""The stopping rule of `minimize`: when a decrease is too small to matter, in any units."""

import math

from osculate.arrays.space import Vector
from osculate.derivatives.noise import LEAST_STEP
from osculate.problems.problem import Point, Problem, is_near_zero

# The decrease that may be left, relative to the value or to the fall so far if that is less.
VALUE_TOLERANCE = 1e-11
STEP_TOLERANCE = 1e-5  # The move that may be left, relative to each variable.
# Among this many variables convergence is linear, and each digit costs as much as the last.
MANY_VARIABLES, COARSE_TOLERANCE = 300, 1e-9
# There one step says little, so gains are taken over a share of the run. Later ones are assumed to
# shrink at least at this rate.
WINDOW_SHARE, SLOWEST_RATE = 0.1, 0.7
EXPLAINED = 0.1  # A tiny value is heading for zero if a step promises this share of it.
START_SHARE = 0.3  # Where the value has all its digits, no variable counts as less of its start.
SINGULAR_STEP = 1e-2  # The move that may be left at a singular zero, where steps shrink slowly.
LARGEST_FLOOR = 0.3  # The most that the size of a variable near zero can be.
SLOW_STEPS, SLOW_FALL = 5, 1e4  # Toward a regular one, so many steps cut the value by more.
# A variable is settling if its step is under the first share of it, and settled under the second.
# Among more than a few, some that are heading for zero would look so by chance.
SETTLING, OWN_TOLERANCE, FEW_VARIABLES = 0.1, 1e-3, 4
BELOW_NOISE = 0.4  # A power of the precision. Slopes show gains this far below the values' noise.


class Stopping:
    """Judges steps and decreases against the scale that the run itself has shown."""

    def __init__(self, problem: Problem, start: Point, is_replaced: bool) -> None:
        """If the caller's own tolerances replace the rule, only noise ends a run."""
        self.problem, self.first, self.is_replaced = problem, start.value, is_replaced
        self.is_large = len(start.x) > MANY_VARIABLES
        self.start = start.x
        self.share = COARSE_TOLERANCE * problem.thrift if self.is_large else VALUE_TOLERANCE
        self.values: list[float] = []  # Of the iterates so far.

    def limit_fall(self, value: float, most: float) -> None:
        """Count the fall only up to this many values: beside a high start, any looks like zero."""
        self.first = min(self.first, value + most * abs(value))

    def negligible(self, value: float) -> float:
        """Return a decrease that is lost beside the value, and beside the fall so far."""
        return self.share * min(abs(value), self.first - value)

    def is_vanishing(self, value: float, decrease: float) -> bool:
        """Say whether the minimum is zero, where no relative decrease is ever small."""
        return is_near_zero(value, self.first) and decrease >= EXPLAINED * abs(value)

    def is_settled(self, point: Point, step: Vector, decrease: float) -> bool:
        """Say whether the minimum that `step` leads to is as good as reached."""
        problem, value = self.problem, point.value
        if decrease <= problem.noise(value) * (
            problem.precision**BELOW_NOISE if self.is_replaced else 1
        ):
            return True
        if self.is_replaced:
            return False
        step_tolerance = max(STEP_TOLERANCE, math.sqrt(problem.precision))
        # Among many variables a step promises little, so the distance to zero is extrapolated.
        if self.is_large and self.is_singular(max(abs(value), decrease)):
            distance = self._coarse_reach(point, step) * max(abs(value) / decrease, 1.0)
            if distance <= SINGULAR_STEP:
                return True
        if self.is_vanishing(value, decrease):
            if self.is_singular(max(abs(value), decrease)):
                return self._coarse_reach(point, step) <= SINGULAR_STEP
            is_short = self._capped_reach(point, step, problem.sizes(point.x)) <= step_tolerance
            return is_short and self._has_digits(point, step)
        if not decrease <= self.negligible(value):
            return False
        if self.is_large:
            return self._extrapolated_decrease(value) <= self.negligible(value)
        return self._coarse_reach(point, step) <= step_tolerance

    def _coarse_reach(self, point: Point, step: Vector) -> float:
        """Like `reach`, where a variable that heads for zero is compared with its start."""
        problem, xp = self.problem, self.problem.space.xp
        sizes = START_SHARE * xp.minimum(abs(self.start), problem.lengths)
        return self._capped_reach(point, step, xp.maximum(problem.sizes(point.x), sizes))

    def _capped_reach(self, point: Point, step: Vector, sizes: Vector) -> float:
        """From a very distant start, any minimum looks like one at zero. So no size exceeds both
        the variable itself and its unit. At worst that costs steps.
        """
        space = self.problem.space
        return space.largest(step / space.xp.minimum(sizes, abs(point.x).clip(LARGEST_FLOOR, None)))

    def _has_digits(self, point: Point, step: Vector) -> bool:
        """A variable that settles far below its size, but not at zero, needs digits of its own."""
        if len(step) > FEW_VARIABLES:
            return True
        shares = abs(step / point.x)
        return not ((shares > OWN_TOLERANCE) & (shares < SETTLING)).any()

    def is_singular(self, value: float) -> bool:
        """Say whether the value nears zero only linearly, as where the Hessian is singular."""
        is_near = is_near_zero(value, self.first) and len(self.values) >= SLOW_STEPS
        return is_near and abs(self.values[-SLOW_STEPS]) <= SLOW_FALL * abs(value)

    def _extrapolated_decrease(self, value: float) -> float:
        """Continue the gains of the last two stretches of the run as a geometric series."""
        window = max(int(WINDOW_SHARE * len(self.values)), 1)
        if len(self.values) < 2 * window:
            return 0.0
        last, before = self.values[-window] - value, self.values[-2 * window] - self.values[-window]
        return (
            last * last / (before - last)
            if last < SLOWEST_RATE * before
            else last / (1 - SLOWEST_RATE)
        )

    def is_pinned(self, point: Point, step: Vector) -> bool:
        """Say whether `step` is lost in the rounding of x."""
        return self.reach(point, step) <= LEAST_STEP * self.problem.precision

    def reach(self, point: Point, step: Vector) -> float:
        return self.problem.space.largest(step / self.problem.sizes(point.x))

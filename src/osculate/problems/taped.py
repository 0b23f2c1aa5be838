"""A NumPy function that came with no gradient, with every derivative from its tape."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from osculate.arrays.space import EPSILON, NUMPY, Array, Vector
from osculate.problems.bounds import Box
from osculate.problems.objective import Objective
from osculate.problems.problem import Point
from osculate.problems.reasons import Reason
from osculate.tape.branch import Branch
from osculate.tape.function import NOT_SMOOTH, TracedFunction, Untraceable, inward_step, nearby

DENSE_SHARE = 0.1  # Of a Hessian's entries. With more that are not zero, a dense factor is faster.
FEW_DIFFERENCES = 50  # With more variables, a second try by differences takes too long.
KINK = "The run stopped at a kink or a special case, where only values can show a minimum."
KINK_REACH, LOPSIDED = 1e-5, 0.3  # Relative to x; and to the change, where a kink gives about 1.
OFF_ZERO = 64 * EPSILON  # A relative move that takes a norm of exactly zero off its cusp.
CLEAR_GAIN = 1e-10  # Of the value. The measured noise will not do: a special case inflates it.
ABANDONED = (Reason.STOPPED, Reason.INTERRUPTED, Reason.BUDGET)  # The caller wants no more runs.


class Restart(Exception):
    """The run should begin again, from the x that this holds."""


class TapedObjective(Objective):
    """Any method may raise `Untraceable`. The function must then be taken as a black box."""

    derivatives = "tape"
    thrift = 0.1  # The tape's evaluations are cheap, and the estimate of what is left is rough.
    has_ended, runs = False, 0

    def __init__(
        self,
        tape: TracedFunction,
        fun: Callable[..., Any],
        hess: Any,
        hessp: Any,
        shape: tuple[int, ...],
        box: Box | None,
    ) -> None:
        if hess is None and hessp is None:
            hess, hessp = self._taped_hessian, self._taped_product
        super().__init__(fun, None, hess, hessp, shape, box)
        self.tape, self.evaluations = tape, 1

    def begin(self, x: Array) -> Point:
        """Check the tape where every variable has moved, and return the start."""
        self.start, self.runs = x, self.runs + 1
        self.reserve(1)
        self._check(nearby(x, self.inside))
        return self.evaluate(x)

    def _check(self, x: Array) -> float:
        """Return the real function's value, if the tape has it too."""
        self.spend()
        value = self.number(self.fun(x.copy()))
        if not self.tape.agrees_at(x, np.array([value])):
            raise Untraceable(self.tape.obstacle)
        return value

    def compute(self, x: Vector, ceiling: float) -> Point:
        self.spend()
        if ceiling == -math.inf:
            return Point(x, self.tape.values(x).item(), None)
        self.gradient_evaluations += 1
        return Point(x, *self.tape.on_branch(Branch.value_and_gradient, x))

    def _taped_hessian(self, x: Array) -> Any:
        if self.has_ended:  # It is for standard errors, and (‖r‖/σ)² has none on the tape at r = 0.
            x = nearby(x, self.inside, share=OFF_ZERO)
        matrix = self.tape.hessian(x)
        if not isinstance(matrix, np.ndarray) and matrix.nnz > DENSE_SHARE * len(x) ** 2:
            matrix = matrix.toarray()
        _drop_infinities(matrix.ravel() if isinstance(matrix, np.ndarray) else matrix.data)
        return matrix

    def _taped_product(self, x: Array, vector: Array) -> Array:
        return _drop_infinities(self.tape.hessian_product(x, None, vector))

    def confirmed(self, point: Point, reason: Reason) -> Point:
        """A tape that agrees at the answer and beside the start could lack only a constant's slope.

        One from another branch has not been checked before, so it is checked beside the answer.
        """
        self.reserve(0)
        if reason in ABANDONED:
            self.evaluations += self.evaluations < self.evaluation_limit
            value = self.number(self.fun(point.x.copy()))
            is_right = self.tape.agrees_at(point.x, np.array([value]))
            return Point(point.x, value, point.gradient if is_right else None)
        self.evaluation_limit = math.inf
        if self.tape.version:
            self._check(nearby(point.x, self.inside))
        value = self._check(point.x)
        self._look_inward(point)
        if reason == Reason.BAD_GRADIENT and self.runs == 1 and not self.start.all():
            raise Restart(point.x)  # The probes that showed it have left those zeros.
        is_stuck = reason in (Reason.STALLED, Reason.BAD_GRADIENT, Reason.NOT_FINITE)
        is_stuck |= reason == Reason.PLATEAU and self._is_at_kink(point.x)
        if is_stuck and len(point.x) <= FEW_DIFFERENCES:
            raise Untraceable(NOT_SMOOTH if reason == Reason.NOT_FINITE else KINK)
        self.has_ended = True
        return Point(point.x, value, point.gradient)

    def _is_at_kink(self, x: Array) -> bool:
        """Say whether the gradient changes unevenly on the two sides of x, or not at all."""
        if not self.tape.branch.tape.has_kinks:
            return False
        step = nearby(x, None, np.maximum(abs(x), abs(self.start)), KINK_REACH) - x
        ahead, here, behind = (self.tape.gradient(self.inside(x + k * step)) for k in (1, 0, -1))
        bend, change = abs(step) @ abs(ahead + behind - 2 * here), abs(step) @ abs(ahead - behind)
        return not bend < LOPSIDED * change

    def _look_inward(self, point: Point) -> None:
        """Raise `Restart` if leaving bounds and zeros gains more than the slope at x shows."""
        x = point.x
        if self.box is None and x.all():
            return
        step = inward_step(x, self.inside, self.start)
        if point.gradient is None or not step.any():
            return
        trial = x + np.where(step * self.tape.gradient(x + step) < 0, step, -step)
        trial = trial if self.box is None else self.box.clip(trial)
        if (trial == x).all():
            return
        shown = np.nansum(np.minimum(point.gradient * (trial - x), 0.0))
        gain = point.value - self.tape.values(trial).item()
        if gain > CLEAR_GAIN * abs(point.value) - 2 * shown:
            raise Restart(trial)


def _drop_infinities(entries: Array) -> Array:
    """Curvature may be infinite where the slope is not, as that of x**1.5 is at 0."""
    if not math.isfinite(NUMPY.total(entries)):
        entries[~np.isfinite(entries)] = 0.0
    return entries

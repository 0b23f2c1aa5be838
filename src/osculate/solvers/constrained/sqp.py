"""The loop: solve a quadratic model within a radius, and search along its solution.

The model has an l1 penalty on the violation, so it has a solution even where the linearized
constraints have none. Steering raises the penalty until the step does its share for feasibility
(Byrd, Nocedal and Waltz 2008). Where the constraints cannot hold, the run thus ends at their least
violation.
"""

import math
from enum import Enum, auto

import numpy as np

from osculate.arrays.space import NUMPY, Array, dot
from osculate.solvers.constrained.program import Iterate, Program
from osculate.solvers.constrained.progress import SMALL_STEP, Progress
from osculate.solvers.constrained.saddle import SHIFT_GROWTH
from osculate.solvers.constrained.search import Search
from osculate.solvers.constrained.secants import Curvature, Hessian
from osculate.solvers.constrained.subproblem import Scales, Step, Subproblem, scales_at

# The radius, in lengths. It is only a guard, since the line search shortens a step more cheaply.
FIRST_RADIUS, LARGEST_RADIUS, LEAST_RADIUS = 10.0, 1e6, 1e-4
RADIUS_GROWTH = 3.0
# The penalty, in units of the objective's scale. It stays a growth above the multipliers.
PENALTY_GROWTH, LARGEST_PENALTY = 100.0, 1e14
FAIR_SHARE = 0.1  # Of the decrease in the linearized violation that is possible.
FAINT_SHIFT = 1e-9  # It makes a step the shortest of those that are feasible.
CONSISTENT = 1e-9  # A linearized violation, in lengths, that is only the solver's error.
POLISHED = 1e-9  # Of each variable's size. A shorter step is not worth a call.


class Status(Enum):
    MOVED = auto()
    SETTLED = auto()  # The point is feasible, and the step is negligible.
    STUCK = auto()  # No step was accepted, or none lowers the violation.


class Sqp:
    step: Step

    def __init__(
        self, program: Program, start: Iterate, bounds: Array, curvature: Curvature
    ) -> None:
        """`start` has its derivatives, and `bounds` has the lower over the upper."""
        self.program, self.point, self.bounds, self.curvature = program, start, bounds, curvature
        self.subproblem = Subproblem(program, bounds)
        self.progress = Progress(program, start, curvature.lengths)
        self.search = Search(self.subproblem, self.progress)
        self.multipliers: Array | None = None
        self.scales: Scales | None = None
        self.radius, self.penalty, self.is_elastic = FIRST_RADIUS, PENALTY_GROWTH, False
        self.previous: Iterate | None = None
        self.iterations, self.has_polished = 0, False
        self.was_whole = False  # Whether the last step was neither cut nor held by the radius.

    def branch(self, start: Iterate, bounds: Array) -> "Sqp":
        """Return a run from elsewhere that knows what this one knows, and leaves it untouched."""
        other = Sqp(self.program, start, bounds, self.curvature.copy())
        other.multipliers, other.subproblem.states = self.step.multipliers, self.subproblem.states
        other.progress.highest = max(self.progress.highest, start.value)
        other.progress.measured_noise = self.progress.measured_noise
        return other

    def is_settled(self) -> bool:
        return self.progress.is_negligible(self.step) and self.progress.is_feasible()

    def advance(self) -> Status:
        """Take the planned step. Of negligible ones take the first, which adds several digits."""
        if not self.progress.is_negligible(self.step):
            self.has_polished = False
            return self.take_step()
        if not self.progress.is_feasible():
            return Status.STUCK
        if self.has_polished or not POLISHED < self.progress.move <= SMALL_STEP:
            return Status.SETTLED
        self.has_polished = True
        return Status.MOVED if self.take_step(1) is Status.MOVED else Status.SETTLED

    def plan(self) -> None:
        """Find the step and the multipliers at the current point."""
        if self.multipliers is None:
            self.load(np.zeros(self.subproblem.count))
            self.multipliers = self.subproblem.estimate_multipliers()
        self.load(self.multipliers)
        step = self._steered()
        if self.is_elastic and not step.is_elastic:
            # The Hessian was that of the penalty, which is over.
            self.is_elastic = False
            self.load(self.subproblem.estimate_multipliers())
            step = self._steered()
        self.step = self._descending(step)
        self.is_elastic = self.step.is_elastic
        self.subproblem.states = self.step.solution.states
        self.progress.measure(self.point, self.step, self.subproblem)

    def load(self, multipliers: Array, is_frank: bool = False) -> None:
        """While the penalty is at work, the scales that define it stay as they are."""
        hessian = self.curvature.at(self.point, multipliers, self.progress.slope_error, is_frank)
        if not abs(NUMPY.total(hessian.matrix.values)) < math.inf:
            hessian = _finite_part(hessian)
        lengths = np.maximum(abs(self.point.x), self.curvature.lengths)
        if self.is_elastic and self.scales:
            rows = np.maximum(self.scales.rows, self.point.jacobian.row_peaks(lengths))
            self.scales = Scales(lengths, rows, self.scales.value)
        else:
            self.scales = scales_at(self.point, hessian, lengths, self.scales)
            largest = NUMPY.largest(multipliers * self.scales.rows) / self.scales.value
            self.penalty = min(PENALTY_GROWTH * max(largest, 1.0), LARGEST_PENALTY)
        self.subproblem.load(self.point, hessian, self.scales)

    def _violation(self) -> float:
        return dot(self.point.violations, 1 / self.subproblem.scales.rows)

    def _solve(self, shift: float = 0.0) -> Step:
        return self.subproblem.solve(self.subproblem.saddle(self.radius, self.penalty), shift)

    def _least_violation(self, radius: float, shift: float = 0.0) -> Step:
        return self.subproblem.solve(self.subproblem.saddle(radius, 1.0, flat=True), shift)

    def _steered(self) -> Step:
        """Raise the penalty until the step is feasible if one can be, or else does a fair share."""
        step, subproblem = self._solve(), self.subproblem
        if not step.is_elastic or step.violation <= CONSISTENT * min(self._violation(), 1.0):
            return step
        now, least = self._violation(), self._least_violation(self.radius)
        # The first radius is only a guess, and the constraints may be further away.
        is_far = least.is_elastic and not self.iterations and least.size >= self.radius
        if is_far and not (far := self._least_violation(LARGEST_RADIUS, FAINT_SHIFT)).is_elastic:
            self.radius, least = max(RADIUS_GROWTH * far.size, self.radius), far
            step = self._solve()
        wanted = 0.0 if not least.is_elastic else now - FAIR_SHARE * (now - least.violation)
        while (
            step.is_elastic
            and step.violation > wanted + CONSISTENT * now
            and self.penalty < LARGEST_PENALTY
        ):
            self.penalty *= PENALTY_GROWTH
            subproblem.states = step.solution.states
            step = self._solve()
        return step

    def _descending(self, step: Step) -> Step:
        """A model that curves down can have its solution uphill. Shift it until that is not so."""
        point, scales = self.point, self.subproblem.scales
        for _ in range(10):
            cure = self.penalty * (self._violation() - step.violation) * scales.value
            if not step.is_elastic:
                cure = 2 * dot(abs(step.multipliers), point.violations)
            if dot(point.gradient, step.direction) <= cure:
                break
            moves = step.direction / scales.lengths
            bend = dot(step.direction, self.subproblem.hessian.dot(step.direction)) / scales.value
            if not bend + step.solution.shift * dot(moves, moves) < 0:
                break
            step = self._solve(
                max(-2 * bend / dot(moves, moves), SHIFT_GROWTH * step.solution.shift)
            )
        return step

    def take_step(self, trials: float = math.inf) -> Status:
        step = self.step
        found = self.search(step, self.radius, self.penalty, trials)
        if found is None:
            return Status.STUCK
        point, length = found
        if length < 1:
            self.radius = max(min(self.radius, RADIUS_GROWTH * length * step.size), LEAST_RADIUS)
        else:
            self.radius = min(max(self.radius, RADIUS_GROWTH * step.size), LARGEST_RADIUS)
        self.multipliers = step.multipliers
        self.was_whole = length == 1 and step.size < self.radius / 2
        self.curvature.learn(self.point, point)
        self.previous, self.point = self.point, point
        self.iterations += 1
        self.progress.record(point, length * step.size)
        return Status.MOVED

    def projection(self, binding: Array) -> Array:
        """Return the nearest x that meets the linearized constraints, `binding` as equations."""
        assert self.multipliers is not None
        self.load(self.multipliers)
        saddle = self.subproblem.saddle(self.radius, PENALTY_GROWTH, flat=True)
        saddle.lower[self.subproblem.rows][binding] = -PENALTY_GROWTH
        return self.subproblem.destination(self.subproblem.solve(saddle, 1.0))

    def relinearize(self) -> None:
        """Take up derivatives that have become more accurate."""
        self.point = self.program.visit(self.point.x) or self.point
        self.has_polished, self.progress.idle_steps = False, 0

    def jump_to(self, point: Iterate, forget: bool = False) -> None:
        """Go on from a point that no step led to. It has its derivatives."""
        if forget:
            self.multipliers, self.is_elastic, self.subproblem.states = None, False, None
        self.iterations += point is not self.point
        self.point, self.previous, self.radius = point, None, max(self.radius, 1.0)
        self.search.filter.clear()
        self.progress.record(point, math.inf)


def _finite_part(hessian: Hessian) -> Hessian:
    """A second derivative can be infinite where the first is not, as that of x^1.5 at zero."""
    values = hessian.matrix.values
    return hessian._replace(
        matrix=hessian.matrix.with_values(np.where(np.isfinite(values), values, 0.0))
    )

"""The loop: solve a quadratic model within a radius, and search along its solution."""

import math
from enum import Enum, auto

import numpy as np

from osculate.arrays.space import NUMPY, Array
from osculate.solvers.constrained.program import Iterate, Program
from osculate.solvers.constrained.progress import SMALL_STEP, Progress
from osculate.solvers.constrained.scales import Scales, grown, scales_at
from osculate.solvers.constrained.search import Search
from osculate.solvers.constrained.secants import Curvature, Hessian
from osculate.solvers.constrained.steering import PENALTY_GROWTH, Steering
from osculate.solvers.constrained.subproblem import Step, Subproblem

MOST_TINY_STEPS = 10  # Steps in a row that are cut to next to nothing, as they are at a kink.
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
        self.steering = Steering(self.subproblem)
        self.progress = Progress(program, start, curvature.lengths)
        self.feasibility = self.progress.feasibility
        self.search = Search(self.steering, self.progress)
        self.multipliers: Array | None = None
        self.scales = Scales(curvature.lengths, np.ones(len(start.constraints)), 1.0)
        self.previous: Iterate | None = None
        self.long_step: tuple[Iterate, Iterate] | None = None  # The last that is above rounding.
        self.iterations, self.tiny_steps, self.has_polished = 0, 0, False
        self.cut_steps = 0  # Those that the line search shortened.
        self.was_whole = False  # Whether the last step was neither cut nor held by the radius.

    def branch(self, start: Iterate, bounds: Array) -> "Sqp":
        """Return a run from elsewhere that knows what this one knows, and leaves it untouched."""
        other = Sqp(self.program, start, bounds, self.curvature.copy())
        other.multipliers, other.subproblem.states = self.step.multipliers, self.subproblem.states
        other.progress.highest = max(self.progress.highest, start.value)
        other.progress.measured = self.progress.measured._replace(x=None)  # It serves anywhere.
        return other

    def is_settled(self) -> bool:
        return self.progress.is_negligible(self.step) and self.feasibility.holds()

    def optimality_residuals(self) -> Array:
        """Return the Lagrangian's gradient, and after it the largest error in complementarity."""
        complementarity = NUMPY.largest(self.step.multipliers * self.point.constraints)
        return np.append(self.progress.lagrangian_gradient, complementarity)

    def advance(self) -> Status:
        """Take the planned step. Of negligible ones take the first, which adds several digits."""
        if not self.progress.is_negligible(self.step):
            self.has_polished = False
            return self.take_step()
        if not self.feasibility.holds():
            return Status.STUCK
        if self.has_polished or not POLISHED < self.progress.move <= SMALL_STEP:
            return Status.SETTLED
        self.has_polished = True
        return Status.MOVED if self.take_step(1) is Status.MOVED else Status.SETTLED

    def plan(self) -> None:
        """Find the step and the multipliers at the current point."""
        subproblem, steering = self.subproblem, self.steering
        self.load(np.zeros(subproblem.count) if self.multipliers is None else self.multipliers)
        if self.multipliers is None:
            self.multipliers = self._estimate()
        was_elastic, step = steering.is_elastic, steering.step(not self.iterations)
        if was_elastic and not step.is_elastic:  # The Hessian was that of a penalty that is over.
            self._estimate(True)
            step = steering.step(False)
        self.step, subproblem.states = step, step.solution.states
        subproblem.multipliers = None if step.is_elastic else step.multipliers
        self.progress.measure(self.point, step, subproblem)

    def _estimate(self, always: bool = False) -> Array:
        """Load the Hessian for multipliers from the gradients alone."""
        if (multipliers := self.subproblem.estimate_multipliers()).any() or always:
            self.load(multipliers)
        return multipliers

    def load(self, multipliers: Array, allow_indefinite: bool = False) -> None:
        point, steering = self.point, self.steering
        hessian = self.curvature.at(point, multipliers, self.progress.slope_error, allow_indefinite)
        if not abs(NUMPY.total(hessian.matrix.values)) < math.inf:
            hessian = _finite_part(hessian)
        lengths = np.maximum(abs(point.x), self.curvature.lengths)
        if steering.is_elastic:
            self.scales = grown(point, lengths, self.scales)
        else:
            self.scales = scales_at(point, hessian.matrix, lengths, self.scales)
            steering.raise_penalty_above(
                NUMPY.largest(multipliers * self.scales.rows) / self.scales.value
            )
        self.subproblem.load(point, hessian, self.scales)

    def take_step(self, trials: float = math.inf) -> Status:
        step = self.step
        found = self.search(step, trials)
        if found is None:
            return Status.STUCK
        point, length = found
        self.was_whole = length == 1 and step.size < self.steering.radius
        self.cut_steps += length < 1
        self.progress.faltering_steps += length < 1 and length * step.size < SMALL_STEP
        self.steering.resize(step.size, length)
        self.multipliers = step.multipliers
        self.curvature.learn(self.point, point)
        if length * step.size > math.sqrt(self.program.precision):
            self.long_step = self.point, point
        self.previous, self.point = self.point, point
        self.iterations += 1
        self.progress.record(point, length * step.size)
        is_tiny = length < 1 and length * step.size < POLISHED
        self.tiny_steps = self.tiny_steps + 1 if is_tiny else 0
        if self.tiny_steps <= MOST_TINY_STEPS:
            return Status.MOVED
        self.tiny_steps = 0
        self.plan()
        return Status.STUCK

    def projection(self, binding: Array) -> Array:
        """Return the nearest x that meets the linearized constraints, `binding` as equations."""
        assert self.multipliers is not None
        self.load(self.multipliers)
        saddle = self.subproblem.saddle(self.steering.radius, PENALTY_GROWTH, flat=True)
        saddle.lower[self.subproblem.rows][binding] = -PENALTY_GROWTH
        return self.subproblem.solve(saddle, 1.0).end

    def relinearize(self) -> None:
        """Take up derivatives that have become more accurate."""
        self.point = self.program.visit(self.point.x) or self.point
        self.has_polished, self.progress.idle_steps = False, 0

    def jump_to(self, point: Iterate, forget: bool = False) -> None:
        """Go on from a point that no step led to. It has its derivatives."""
        if forget:
            self.multipliers = self.subproblem.states = self.subproblem.multipliers = None
            self.steering.is_elastic = False
        self.iterations += point is not self.point
        self.point, self.previous = point, None
        self.steering.radius = max(self.steering.radius, 1.0)
        self.search.filter.clear()
        self.progress.record(point, math.inf)


def _finite_part(hessian: Hessian) -> Hessian:
    """A second derivative can be infinite where the first is not, as that of x^1.5 at zero."""
    values = np.nan_to_num(hessian.matrix.values, posinf=0.0, neginf=0.0)
    return hessian._replace(matrix=hessian.matrix.with_values(values))

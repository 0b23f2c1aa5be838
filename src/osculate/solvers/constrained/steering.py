"""The radius and the penalty of the quadratic model, and the step that they give.

With an l1 penalty on the violation, the model has a solution even where the linearized constraints
have none. The penalty is then raised until the step does its share for feasibility (Byrd, Nocedal
and Waltz 2008). So where the constraints cannot hold, a run ends at their least violation.
"""

import numpy as np

from osculate.arrays.space import NUMPY, Array, dot
from osculate.solvers.constrained.saddle import FREE, MOST_EXCHANGES, SHIFT_GROWTH
from osculate.solvers.constrained.subproblem import Step, Subproblem

# The radius, in lengths. It is only a guard, since the line search shortens a step more cheaply.
FIRST_RADIUS, LARGEST_RADIUS, LEAST_RADIUS = 10.0, 1e6, 1e-4
RADIUS_GROWTH = 3.0
# The penalty, in units of the objective's scale. It stays a growth above the multipliers.
PENALTY_GROWTH, LARGEST_PENALTY = 100.0, 1e14
HARD = 1e4  # So much more than the usual penalty leaves the constraints as good as hard.
FAIR_SHARE = 0.1  # Of the decrease in the linearized violation that is possible.
TIE_BREAKING_SHIFT = 1e-9  # It makes a step the shortest of those that are feasible.
CONSISTENT = 1e-9  # A linearized violation, in lengths, that is only the solver's error.
INEXACT, ERROR_MARGIN = 1e-12, 10.0  # A Jacobian's error that is above rounding; a margin on it.
MOST_DESCENT_SHIFTS = 10  # Each more than doubles the last, and one is nearly always enough.
# A conflict is slight if it is this share of the violation. Multipliers are inflated by it if they
# are this large, in the objective's scale, and fall to this share without it.
SLIGHT_CONFLICT, INFLATED, DEFLATED = 0.1, 30.0, 0.1


class Steering:
    radius, penalty = FIRST_RADIUS, PENALTY_GROWTH
    is_elastic = False  # Whether the last step left constraints violated, and paid the penalty.

    def __init__(self, subproblem: Subproblem) -> None:
        self.subproblem = subproblem

    def raise_penalty_above(self, multiplier: float) -> None:
        wanted = min(PENALTY_GROWTH * max(multiplier, 1.0), LARGEST_PENALTY)
        self.penalty = min(self.penalty, wanted) if self._is_inexact() else wanted

    def _is_inexact(self) -> bool:
        """Errors in the Jacobian make redundant constraints look independent, at vast multipliers.

        The penalty then rises only for a gain in feasibility that the errors cannot explain.
        """
        return self.subproblem.program.error > INEXACT

    def _model_error(self, size: float) -> float:
        """Return the linearized violation that those errors can cause in a step of this size."""
        return ERROR_MARGIN * self.subproblem.program.error * size * self.subproblem.count

    def resize(self, size: float, length: float) -> None:
        """The line search has taken this share of a step of this size."""
        if length < 1:
            self.radius = max(min(self.radius, RADIUS_GROWTH * length * size), LEAST_RADIUS)
        else:
            self.radius = min(max(self.radius, RADIUS_GROWTH * size), LARGEST_RADIUS)

    def violation(self) -> float:
        return dot(self.subproblem.point.violations, 1 / self.subproblem.scales.rows)

    def _solve(self, shift: float = 0.0) -> Step:
        return self.subproblem.solve(self.subproblem.saddle(self.radius, self.penalty), shift)

    def corrected(self, step: Step, constraints: Array, may_give_up: bool) -> Step | None:
        """Solve a step's program again, for other values of the constraints."""
        subproblem = self.subproblem
        saddle = subproblem.saddle(self.radius, self.penalty, constraints)
        if may_give_up:
            found = subproblem.solve_near(saddle, step)
        else:
            found = subproblem.solve(saddle, step.solution.shift)
        return found and self._relaxed(found, constraints)

    def step(self, is_first: bool) -> Step:
        """Mostly the linearized constraints can hold, and no penalty need be found."""
        subproblem, hard = self.subproblem, None
        if not (self.is_elastic or self._is_inexact()):
            hard = subproblem.solve(subproblem.saddle(self.radius, HARD * self.penalty))
        if hard is None or hard.is_elastic:
            step = self._penalized(hard, is_first)
        else:
            step, largest = hard, NUMPY.largest(hard.solution.z[subproblem.rows])
            self.penalty = max(self.penalty, PENALTY_GROWTH * largest)
        step = self._descending(self._relaxed(step, subproblem.point.constraints))
        if step.is_elastic and step.violation <= self._model_error(step.size):
            step = step._replace(is_elastic=False)
        self.is_elastic = step.is_elastic
        return step

    def _relaxed(self, step: Step, constraints: Array) -> Step:
        """Drop a slight conflict of the linearized constraints, if it inflates the multipliers.

        Constraints that follow from each other conflict in second order.
        """
        subproblem = self.subproblem
        largest, equations = NUMPY.largest(step.solution.z[subproblem.rows]), subproblem.is_equation
        if largest < INFLATED or not step.violation:
            return step
        violations = np.where(equations, abs(constraints), constraints.clip(0))
        if step.violation > SLIGHT_CONFLICT * dot(violations, 1 / subproblem.scales.rows):
            return step
        left = constraints + subproblem.point.jacobian.dot(step.direction)
        left = np.where(equations, left, left.clip(0))
        saddle = subproblem.saddle(self.radius, self.penalty, constraints - left)
        states = step.solution.states.copy()
        states[subproblem.rows][step.multipliers != 0] = FREE
        solution = saddle.exchange(np.zeros(len(states)), states, True, MOST_EXCHANGES // 2)
        if not solution or NUMPY.largest(solution.z[subproblem.rows]) > DEFLATED * largest:
            return step
        self.penalty = min(self.penalty, PENALTY_GROWTH**2)  # It was raised for those multipliers.
        return subproblem.step_of(saddle, solution)._replace(violation=step.violation)

    def _least_violation(self, radius: float, shift: float = 0.0) -> Step:
        return self.subproblem.solve(self.subproblem.saddle(radius, 1.0, flat=True), shift)

    def _penalized(self, hard: Step | None, is_first: bool) -> Step:
        """Raise the penalty until the step is feasible if one can be, or else does a fair share."""
        subproblem, now = self.subproblem, self.violation()
        subproblem.states = hard.solution.states if hard else subproblem.states
        step = self._solve()
        allowed = CONSISTENT * min(now, 1.0) + self._model_error(step.size)
        if not step.is_elastic or step.violation <= allowed:
            return step
        subproblem.states = step.solution.states
        least = self._least_violation(self.radius)
        # The first radius is only a guess, and the constraints may be further away.
        is_far = is_first and least.is_elastic and least.size >= self.radius
        if (
            is_far
            and not (far := self._least_violation(LARGEST_RADIUS, TIE_BREAKING_SHIFT)).is_elastic
        ):
            self.radius, least = max(RADIUS_GROWTH * far.size, self.radius), far
            step = self._solve()
        wanted = now - FAIR_SHARE * (now - least.violation) if least.is_elastic else 0.0
        wanted += CONSISTENT * now + self._model_error(max(least.size, step.size))
        while step.is_elastic and step.violation > wanted and self.penalty < LARGEST_PENALTY:
            self.penalty *= PENALTY_GROWTH
            subproblem.states = step.solution.states
            step = self._solve()
        return step

    def _descending(self, step: Step) -> Step:
        """A model that curves down can have its solution uphill. Shift it until that is not so."""
        subproblem = self.subproblem
        point, hessian, scales = subproblem.point, subproblem.hessian, subproblem.scales
        for _ in range(MOST_DESCENT_SHIFTS):
            if (slope := dot(point.gradient, step.direction)) <= 0:
                break
            if step.is_elastic:
                penalty_fall = self.penalty * (self.violation() - step.violation) * scales.value
            else:
                penalty_fall = 2 * dot(abs(step.multipliers), point.violations)
            if slope <= penalty_fall:
                break
            moves, shift = step.direction / scales.lengths, step.solution.shift
            squared = dot(moves, moves)
            curvature = dot(step.direction, hessian.dot(step.direction)) / scales.value
            if not curvature + shift * squared < 0:
                break
            step = self._solve(max(-2 * curvature / squared, SHIFT_GROWTH * shift))
        return step

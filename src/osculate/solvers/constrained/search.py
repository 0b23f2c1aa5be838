"""A line search with a filter: a step may lower f or the violation (Fletcher and Leyffer 2002)."""

import math
from collections import deque

import numpy as np

from osculate.arrays.space import NUMPY, Array, dot
from osculate.problems.reasons import Halt, Reason
from osculate.solvers.constrained.program import Iterate
from osculate.solvers.constrained.progress import Progress
from osculate.solvers.constrained.subproblem import Step, Subproblem

ARMIJO = 1e-4  # The share of the promised decrease that a step must deliver.
FILTER_SIZE, FILTER_MARGIN = 20, 1e-5
# A step may give up this many times what the multipliers say that its gain in feasibility costs.
DEAREST = 10.0
LARGEST_VIOLATION = 1.0  # In lengths. A step that violates more must lower the merit.
WANDERING = 100.0  # A step may be idle if its violation is worth this many times its gain.
SHORT = 0.1  # A shorter step need only lower the merit, so that the filter cannot block the way.
MOST_CUT, LEAST_CUT = 0.1, 0.5  # Of a rejected step.
OFF_BOUND = 0.9  # Often a function is undefined only on the very bound that a full step reaches.
SHORTEST = 1e-12  # In lengths.
# A correction that is longer, for the step, says that the constraints' model is of no use.
LONGEST_CORRECTION = 0.5


class Search:
    def __init__(self, subproblem: Subproblem, progress: Progress) -> None:
        self.progress = progress
        self.subproblem, self.program = subproblem, subproblem.program
        # The violations are kept whole, since their scales change.
        self.filter: deque[tuple[float, Array]] = deque(maxlen=FILTER_SIZE)
        self.met_nan = False

    def __call__(
        self, step: Step, radius: float, penalty: float, trials: float
    ) -> tuple[Iterate, float] | None:
        """Return a better point, with its derivatives, and the share of the step that led there."""
        self._aim(step, penalty)
        subproblem, point = self.subproblem, self.subproblem.point
        end, length, bend = subproblem.destination(step), 1.0, None
        may_correct, self.met_nan = not step.is_elastic or self.program.keeps, False
        while (trials := trials - 1) >= 0 and (length == 1 or length * step.size > SHORTEST):
            x = end if length == 1 else point.x + length * step.direction
            if bend is not None and length < 1:
                x = x + length**2 * bend
            trial = self.program.evaluate(np.clip(x, *subproblem.bounds))
            if trial.value == -math.inf and not trial.violations.any():
                raise Halt(Reason.UNBOUNDED, "The function returned minus infinity.")
            is_finite = abs(trial.value) < math.inf
            if is_finite and self._accepts(trial, length):
                if self.program.linearize(trial):
                    if trial.value > point.value + ARMIJO * length * min(self.slope, 0.0):
                        self.filter.append((point.value, point.violations))
                    return trial, length
                is_finite = False
            if may_correct and (corrected := self._correct(step, trial, length, radius, penalty)):
                may_correct, bend = False, corrected.direction - step.direction
                end = subproblem.destination(corrected)
                continue
            may_correct &= self.program.keeps
            self.met_nan |= not is_finite
            length *= self._cut(trial, length) if is_finite else OFF_BOUND if length == 1 else 0.25
        return None

    def _aim(self, step: Step, penalty: float) -> None:
        """The merit is f + prices·violations. Along the step it falls at first."""
        point, scales = self.subproblem.point, self.subproblem.scales
        self.per_row, self.noise, self.is_elastic = (
            1 / scales.rows,
            self.progress.noise,
            step.is_elastic,
        )
        self.multipliers = step.multipliers
        self.violation = dot(point.violations, self.per_row)
        self.slope = dot(point.gradient, step.direction)
        self.cure = self.violation - step.violation
        price = scales.value * penalty
        if not step.is_elastic:
            price = 1.5 * NUMPY.largest(step.multipliers * scales.rows)
            if self.cure > 0:
                price = max(price, 2 * self.slope / self.cure, 1e-6 * scales.value)
        self.price, self.merit_slope = price, min(self.slope - price * self.cure, 0.0)

    def _merit_change(self, trial: Iterate, price: float) -> float:
        change = dot(trial.violations, self.per_row) - self.violation
        return trial.value - self.subproblem.point.value + price * change

    def _accepts(self, trial: Iterate, length: float) -> bool:
        needed = ARMIJO * length * self.merit_slope + self.noise
        lowers_merit = self._merit_change(trial, self.price) <= needed
        if self.is_elastic or (lowers_merit and length <= SHORT):
            return lowers_merit
        violation = dot(trial.violations, self.per_row)
        if (
            violation > self.violation
            and NUMPY.largest(trial.violations * self.per_row) > LARGEST_VIOLATION
        ):
            return False
        if violation > self.violation and self._wanders(trial):
            return False
        dearest = DEAREST * (self.price + self.subproblem.scales.value)
        if not (
            lowers_merit
            or min(self._merit_change(trial, 0.0), self._merit_change(trial, dearest))
            <= needed - self.noise
        ):
            return False
        return all(
            trial.value <= value + self.noise
            or violation < (1 - FILTER_MARGIN) * dot(old, self.per_row)
            for value, old in self.filter
        )

    def _wanders(self, trial: Iterate) -> bool:
        """Along a level valley f falls as a step leaves the constraints, but f + yᵀc does not."""
        point, prices = self.subproblem.point, self.multipliers
        if not dot(abs(prices), trial.violations) > WANDERING * self.progress.gain:
            return False
        rise = trial.value - point.value + dot(prices, trial.constraints - point.constraints)
        return rise > self.noise

    def _cut(self, trial: Iterate, length: float) -> float:
        """Return the share of this trial at which a parabola through the merits is least."""
        fall = -length * self.merit_slope
        bend = self._merit_change(trial, self.price) + fall
        return min(max(0.5 * fall / bend, MOST_CUT), LEAST_CUT) if bend > 0 else LEAST_CUT

    def _correct(
        self, step: Step, trial: Iterate, length: float, radius: float, penalty: float
    ) -> Step | None:
        """Solve again for constraints that bend as the trial has shown, if that is what spoilt it.

        This is the second-order correction. It aims as far inside a kept constraint as the trial
        would have missed it.
        """
        subproblem, is_kept = self.subproblem, self.program.limits.is_kept
        point, is_refused = subproblem.point, (trial.constraints[is_kept] > 0).any()
        if not (is_refused or dot(trial.violations, self.per_row) > self.violation):
            return None
        errors = trial.constraints - point.constraints - length * point.jacobian.dot(step.direction)
        errors = np.nan_to_num(errors) / length**2
        errors += is_kept * abs(errors) / 2
        if not is_refused:
            bent = trial.value - point.value - dot(step.multipliers, errors) * -1
            if not bent < 0.5 * abs(self.slope) + 2 * self.price * self.violation:
                return None
        corrected = subproblem.solve(
            subproblem.saddle(radius, penalty, point.constraints + errors), step.solution.shift
        )
        change = NUMPY.largest((corrected.direction - step.direction) / subproblem.scales.lengths)
        return (
            corrected
            if is_refused
            or (0 < change <= LONGEST_CORRECTION * step.size and not corrected.is_elastic)
            else None
        )

"""A line search with a filter: a step may lower f or the violation (Fletcher and Leyffer 2002).

Its merit is f + penalty·violation, where the penalty is high enough for the step to go downhill.
"""

import math
from collections import deque

import numpy as np

from osculate.arrays.space import NUMPY, Array, dot
from osculate.problems.reasons import Halt, Reason
from osculate.solvers.constrained.program import Iterate
from osculate.solvers.constrained.progress import Progress
from osculate.solvers.constrained.steering import Steering
from osculate.solvers.constrained.subproblem import Step

ARMIJO = 1e-4  # The share of the promised decrease that a step must deliver.
FILTER_SIZE, FILTER_MARGIN = 20, 1e-5  # Older entries lie far behind, and would bar nothing.
PENALTY_MARGIN = 1.5  # On the largest multiplier.
LEAST_PENALTY = 1e-6  # In units of the objective's scale, so that feasibility always counts.
MOST_RISE = 10.0  # In penalties: how much f may rise for each unit by which the violation falls.
LARGEST_VIOLATION = 1.0  # In lengths. The linear model is of no use beyond.
OUTWEIGHED = 100.0  # A step may gain nothing if |y|·violation is this many times its gain.
SHORT = 0.1  # A shorter step need only lower the merit, so that the filter cannot block the way.
# What is kept of a rejected step: at least, at most, and after NaN.
MOST_CUT, LEAST_CUT, NAN_CUT = 0.1, 0.5, 0.25
OFF_BOUND = 0.9  # Often a function is undefined, or very steep, only on the bound itself.
REPELLING = 0.1  # Of the step's slope: an uphill slope at a bound, where the model has none.
SHORTEST = 1e-12  # In lengths.
COSTLY_SIZE = 50  # Variables. With more, correcting a long step is not worth an interior solve.
LONGEST_CORRECTION = 0.5  # Of the step. A longer one shows that the model is of no use here.


class Search:
    def __init__(self, steering: Steering, progress: Progress) -> None:
        self.steering, self.subproblem, self.progress = steering, steering.subproblem, progress
        self.program = self.subproblem.program
        # The violations are kept whole, since their scales change.
        self.filter: deque[tuple[float, Array]] = deque(maxlen=FILTER_SIZE)
        self.met_nan = False

    def __call__(self, step: Step, trials: float) -> tuple[Iterate, float] | None:
        """Return a better point, with its derivatives, and the share of the step that led there.

        After a correction the path is an arc: x + length·d + length²·bend.
        """
        self._set_merit(step)
        point, end, length = self.point, step.end, 1.0
        bend: Array | float = 0.0
        may_correct, self.met_nan = self.program.keeps or not step.is_elastic, False
        while trials > 0 and (length == 1 or length * step.size > SHORTEST):
            if length < 1:
                end = point.x + length * (step.direction + length * bend)
                end = np.clip(end, *self.subproblem.bounds)
            trial = self.program.evaluate(end)
            trials -= 1
            if trial.value == -math.inf and not trial.violations.any():
                raise Halt(Reason.UNBOUNDED, "The function returned minus infinity.")
            is_finite = abs(trial.value) < math.inf
            if is_finite and self._accepts(trial, length):
                is_finite = self.program.linearize(trial)
                if is_finite and length == 1 and self._is_repelled(trial):
                    length = OFF_BOUND
                    continue
                if is_finite:
                    if trial.value > point.value + ARMIJO * length * min(self.slope, 0.0):
                        self.filter.append((point.value, point.violations))
                    return trial, length
            if may_correct and (corrected := self._corrected(trial, length)):
                may_correct, bend, end = False, corrected.direction - step.direction, corrected.end
                continue
            may_correct = may_correct and self.program.keeps
            self.met_nan = self.met_nan or not is_finite
            if is_finite:
                length *= self._cut(trial, length)
            else:
                length *= OFF_BOUND if length == 1 else NAN_CUT
        return None

    def _set_merit(self, step: Step) -> None:
        self.step, self.point, scales = step, self.subproblem.point, self.subproblem.scales
        self.per_row = 1 / scales.rows
        self.violation = dot(self.point.violations, self.per_row)
        self.slope = dot(self.point.gradient, step.direction)
        reduction = self.violation - step.violation
        penalty = scales.value * self.steering.penalty
        if not step.is_elastic:
            penalty = PENALTY_MARGIN * NUMPY.largest(step.multipliers * scales.rows)
            if reduction > 0:
                penalty = max(penalty, 2 * self.slope / reduction, LEAST_PENALTY * scales.value)
        self.penalty, self.merit_slope = penalty, min(self.slope - penalty * reduction, 0.0)

    def _accepts(self, trial: Iterate, length: float) -> bool:
        noise, needed = self.progress.noise, ARMIJO * length * self.merit_slope
        violation = dot(trial.violations, self.per_row)
        rise, growth = trial.value - self.point.value, violation - self.violation
        lowers_merit = rise + self.penalty * growth <= needed + noise
        if self.step.is_elastic or (lowers_merit and length <= SHORT):
            return lowers_merit
        if growth > 0 and self._leaves_constraints(trial):
            return False
        most_rise = MOST_RISE * (self.penalty + self.subproblem.scales.value)
        if not (lowers_merit or rise + most_rise * min(growth, 0.0) <= needed):
            return False
        # Both ways past an entry need a margin, or a run could return to it for ever.
        entries = ((value, dot(old, self.per_row)) for value, old in self.filter)
        return all(
            trial.value <= value + noise - FILTER_MARGIN * self.penalty * old
            or violation < (1 - FILTER_MARGIN) * old
            for value, old in entries
        )

    def _leaves_constraints(self, trial: Iterate) -> bool:
        """Say whether a trial leaves the constraints by too much, or for nothing.

        Along a level valley f falls as a step leaves them, but f + yᵀc does not.
        """
        point, multipliers = self.point, self.step.multipliers
        if NUMPY.largest(trial.violations * self.per_row) > LARGEST_VIOLATION:
            return True
        if not dot(abs(multipliers), trial.violations) > OUTWEIGHED * self.progress.gain:
            return False
        rise = trial.value - point.value + dot(multipliers, trial.constraints - point.constraints)
        return rise > self.progress.noise

    def _is_repelled(self, trial: Iterate) -> bool:
        """Say whether bounds that the step has reached push it back, against the model.

        So it is with p·log(p) near zero, from where Newton's method is slow to return.
        """
        step = self.step
        if step.size < SHORT or step.is_elastic or not step.solution.states[: len(trial.x)].any():
            return False
        slopes = trial.gradient + trial.jacobian.transposed_dot(step.multipliers)
        reached = (trial.x == self.subproblem.bounds).any(axis=0)
        uphill = dot(slopes * reached, trial.x - self.point.x)
        return uphill > REPELLING * abs(self.merit_slope) + self.progress.noise

    def _cut(self, trial: Iterate, length: float) -> float:
        """Return the share of this trial at which a parabola through the merits is least."""
        fall = -length * self.merit_slope
        growth = dot(trial.violations, self.per_row) - self.violation
        bend = trial.value - self.point.value + self.penalty * growth + fall
        return min(max(0.5 * fall / bend, MOST_CUT), LEAST_CUT) if bend > 0 else LEAST_CUT

    def _corrected(self, trial: Iterate, length: float) -> Step | None:
        """Solve again for constraints that bend as the trial has shown, if that is what spoilt it.

        This is the second-order correction. It aims inside a kept constraint, by half of the bend.
        """
        point, step, is_kept = self.point, self.step, self.program.limits.is_kept
        is_refused = self.program.keeps and (trial.constraints[is_kept] > 0).any()
        if not (is_refused or dot(trial.violations, self.per_row) > self.violation):
            return None
        bends = trial.constraints - point.constraints - length * point.jacobian.dot(step.direction)
        bends = np.where(np.isfinite(bends), bends, 0.0) / length**2
        bends += is_kept * abs(bends) / 2
        expected = trial.value - point.value + dot(step.multipliers, bends)
        if not (is_refused or expected < abs(self.slope) / 2 + 2 * self.penalty * self.violation):
            return None
        may_give_up = not is_refused and step.size > 1 and len(point.x) > COSTLY_SIZE
        corrected = self.steering.corrected(step, point.constraints + bends, may_give_up)
        if corrected is None:
            return None
        change = NUMPY.largest(
            (corrected.direction - step.direction) / self.subproblem.scales.lengths
        )
        is_slight = 0 < change <= LONGEST_CORRECTION * step.size and not corrected.is_elastic
        return corrected if is_refused or is_slight else None

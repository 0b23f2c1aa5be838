"""Whether the constraints hold at a point, to the precision that their terms allow."""

import math
from functools import cached_property

import numpy as np

from osculate.arrays.space import NUMPY, Array
from osculate.solvers.constrained.program import Iterate, Program
from osculate.solvers.constrained.subproblem import Step

TERM_ROUNDINGS = 4.0  # The error of a constraint, in roundings of its terms Σ|∂c/∂x·x|.
# Of a constraint's constant. The data of redundant constraints may agree to no more digits.
CONSTANT_SHARE = 1e-12
# Of its terms. Such a violation will do if Newton's method is seen to remove it. If it has ceased
# to fall it may be noise, which the end of the run measures.
SLIGHT = 1e-10
CONVERGING = 1e-3  # It is, if its correction is under this share of the last step, and
CONSISTENT = 0.1  # if the linearized constraints leave less than this share of it.
STAGNANT = 0.9  # A violation that keeps more than this in a step has ceased to fall.
LEAST_SHARE = 1e-5  # Of its length: what a variable near zero counts as in the terms.
CLEARLY_VIOLATED = 1e4  # In slight violations for each variable: no terms are so large.
MOST_GROWTH = 100.0  # The terms count as at most this many times those at the start.
# Of the terms at the start. So little is left where the slope vanishes too, as it does in x² ≤ 0.
VANISHING = 1e-32
SAME_SLOPE = 1e-3  # Far above the error of differences.
LEAST_REDUCTION = 1e-9  # Of the violation. Where a step promises less, that is at its least.


class Feasibility:
    worst = total = last_worst = math.inf  # Of the violations, in lengths.
    is_strict = False  # Whether a slight violation has proved to be more than noise.

    def __init__(self, program: Program, start: Iterate, lengths: Array) -> None:
        self.program, self.start, self.point, self.lengths = program, start, start, lengths
        self.last_move = np.zeros(len(lengths))  # Zero too after a jump.

    def measure(self, point: Iterate, step: Step, rows: Array) -> None:
        self.point, self.linearized = point, step.violation
        scaled = point.violations / rows
        self.worst, self.total = NUMPY.largest(scaled), NUMPY.total(scaled)
        self.slight = max(SLIGHT, TERM_ROUNDINGS * self.program.precision)
        self.verdicts: dict[bool, bool] = {}

    def leave_point(self, move: Array) -> None:
        self.last_worst, self.last_move = self.worst, abs(move)

    @property
    def is_consistent(self) -> bool:
        return self.linearized <= CONSISTENT * self.total

    @property
    def may_improve(self) -> bool:
        """Whether the step promises to lower the violation by more than its own error."""
        return self.total - self.linearized > max(LEAST_REDUCTION, self.program.error) * self.total

    @cached_property
    def first_terms(self) -> Array:
        return self.start.jacobian.magnitudes().dot(self.lengths) + abs(self.start.constraints)

    def violated(self, least_share: float = LEAST_SHARE) -> Array:
        """Mark the constraints that fail, if each variable counts as this share of its length."""
        point, rounding = self.point, TERM_ROUNDINGS * self.program.precision
        if not self.worst:
            return point.violations > 0
        sizes, magnitudes = abs(point.x), point.jacobian.magnitudes()
        targets = abs(self.program.limits.targets)
        terms = magnitudes.dot(sizes) + targets
        allowed = rounding * terms
        allowed += self.slight * least_share * magnitudes.dot(np.maximum(sizes, self.lengths))
        if not self.is_consistent:
            allowed += CONSTANT_SHARE * (abs(point.jacobian.dot(point.x)) + targets)
        else:
            removable = CONVERGING * magnitudes.dot(self.last_move)
            allowed += np.minimum(self.slight * terms, removable)
        if self.is_strict:
            allowed += np.minimum(terms, VANISHING * self.first_terms)
        # A slope that has grown without end, as that of xy - 1 in x, excuses nothing by itself.
        most = self.slight * (terms + MOST_GROWTH * self.first_terms)
        return point.violations > np.minimum(allowed, most)

    def hidden_by_lengths(self) -> Array:
        """Mark the constraints whose own constant is unmet, but is dwarfed by a far start.

        Unless a constraint is linear, the rounding of the last step may look like a constant.
        """
        point, jacobian, first = (
            self.point,
            self.point.jacobian,
            self.start.jacobian.dot(self.lengths),
        )
        if not (is_hidden := self.violated(0.0)).any():
            return is_hidden
        is_linear = abs(jacobian.dot(self.lengths) - first) <= SAME_SLOPE * abs(first)
        rounding = (
            self.slight * jacobian.magnitudes().dot(self.last_move) + VANISHING * self.first_terms
        )
        constants = abs(point.constraints - jacobian.dot(point.x))
        return is_hidden & (2 * constants > point.violations) & (is_linear | (constants > rounding))

    def holds(self, is_stuck: bool = False) -> bool:
        """Say whether the point is feasible. Once the run is stuck, what may be noise will do."""
        if not self.worst or self.worst > CLEARLY_VIOLATED * self.slight * len(self.point.x):
            return not self.worst
        is_lax = not self.is_strict and (is_stuck or self.worst > STAGNANT * self.last_worst)
        if is_lax not in self.verdicts:
            self.verdicts[is_lax] = not self.violated(1.0 if is_lax else LEAST_SHARE).any()
        return self.verdicts[is_lax]

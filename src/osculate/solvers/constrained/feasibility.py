"""Whether the constraints hold at a point, to the precision that their terms allow."""

import math
from functools import cached_property

import numpy as np

from osculate.arrays.space import NUMPY, Array
from osculate.compiled.kernels import kernel
from osculate.derivatives.noise import ROUNDINGS
from osculate.solvers.constrained.program import Iterate, Program
from osculate.solvers.constrained.subproblem import Step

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


@kernel
def _sum_terms(out: Array, jacobian: tuple[Array, ...], vectors: tuple[Array, ...]) -> None:
    """Add up J·x, and |J| times each of |x|, the lengths and the last move."""
    (rows, columns, values), (x, lengths, move) = jacobian, vectors
    for k in range(len(values)):
        i, j, slope = np.uint64(rows[k]), np.uint64(columns[k]), abs(values[k])
        out[i, 0] += values[k] * x[j]
        out[i, 1] += slope * abs(x[j])
        out[i, 2] += slope * max(abs(x[j]), lengths[j])
        out[i, 3] += slope * abs(move[j])


@kernel
def _mark(
    out: Array,
    sums: Array,
    vectors: tuple[Array, ...],
    shares: tuple[float, ...],
    flags: tuple[bool, ...],
) -> bool:
    """Mark the constraints that are violated by more than is allowed, and say whether any is."""
    (violations, targets, first_terms), (rounding, slight, least_share) = vectors, shares
    (is_consistent, is_strict), is_any = flags, False
    for i in range(len(out)):
        net, terms, over_lengths, over_move = sums[i, 0], sums[i, 1], sums[i, 2], sums[i, 3]
        terms += abs(targets[i])
        allowed = rounding * terms + slight * least_share * over_lengths
        if is_consistent:
            allowed += min(slight * terms, CONVERGING * over_move)
        else:
            allowed += CONSTANT_SHARE * (abs(net) + abs(targets[i]))
        if is_strict:
            allowed += min(terms, VANISHING * first_terms[i])
        # A slope that has grown without end, as that of xy - 1 in x, excuses nothing by itself.
        out[i] = violations[i] > min(allowed, slight * (terms + MOST_GROWTH * first_terms[i]))
        is_any |= out[i]
    return is_any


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
        self.slight = max(SLIGHT, ROUNDINGS * self.program.precision)
        self.sums: Array | None = None

    def leave_point(self, move: Array) -> None:
        self.last_worst, self.last_move = self.worst, move

    @property
    def is_consistent(self) -> bool:
        return bool(self.linearized <= CONSISTENT * self.total)

    @property
    def may_improve(self) -> bool:
        """Whether the step promises to lower the violation by more than its own error."""
        return self.total - self.linearized > max(LEAST_REDUCTION, self.program.error) * self.total

    @cached_property
    def first_terms(self) -> Array:
        return self.start.jacobian.magnitudes().dot(self.lengths) + abs(self.start.constraints)

    def violated(self, least_share: float = LEAST_SHARE) -> Array | None:
        """Mark those that fail, if any, when each variable counts as this share of its length."""
        point = self.point
        if not self.worst:
            return None
        if self.sums is None:
            self.sums = np.zeros((len(point.violations), 4))
            _sum_terms(self.sums, point.jacobian[:3], (point.x, self.lengths, self.last_move))
        vectors = point.violations, self.program.limits.targets, self.first_terms
        shares = ROUNDINGS * self.program.precision, self.slight, least_share
        marks, flags = np.empty(len(self.sums), bool), (self.is_consistent, self.is_strict)
        return marks if _mark(marks, self.sums, vectors, shares, flags) else None

    def excused(self) -> Array | None:
        """Mark those that hold, if at all, only as noise or beside the lengths of a far start.

        The latter fail by their own constant. Unless a constraint is linear, the rounding of the
        last step may look like one.
        """
        if (marks := self.violated(0.0)) is None or self.sums is None:
            return None
        point, first = self.point, self.start.jacobian.dot(self.lengths)
        is_linear = abs(point.jacobian.dot(self.lengths) - first) <= SAME_SLOPE * abs(first)
        rounding = self.slight * self.sums[:, 3] + VANISHING * self.first_terms
        constants = abs(point.constraints - self.sums[:, 0])
        marks &= (2 * constants > point.violations) & (is_linear | (constants > rounding))
        if (violated := self.violated()) is not None:
            marks |= violated
        return marks if marks.any() else None

    def holds(self, is_stuck: bool = False) -> bool:
        """Say whether the point is feasible. Once the run is stuck, what may be noise will do."""
        if self.worst > CLEARLY_VIOLATED * self.slight * len(self.point.x):
            return False
        is_lax = not self.is_strict and (is_stuck or self.worst > STAGNANT * self.last_worst)
        return self.violated(1.0 if is_lax else LEAST_SHARE) is None

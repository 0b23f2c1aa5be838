"""How far a constrained run has come and has still to go, in measures that have no units."""

import math

import numpy as np

from osculate.arrays.space import NUMPY, TINY, Array, dot
from osculate.compiled.kernels import kernel
from osculate.derivatives.noise import UNMEASURED
from osculate.problems.bounds import is_free
from osculate.problems.metric import LEAST_SIZE
from osculate.problems.problem import NEAR_ZERO
from osculate.problems.reasons import Halt, Reason
from osculate.solvers.constrained.feasibility import Feasibility
from osculate.solvers.constrained.program import Iterate, Program
from osculate.solvers.constrained.subproblem import Step, Subproblem
from osculate.verdict.site import CANCELLED_NOISE
from osculate.verdict.zeros import NEARLY_UNDERFLOWED

LEFT_TO_GAIN = 1e-11  # Of the value, and of its range so far.
HEADING_FOR_ZERO = 1e-3  # A step then gains at least this share of it.
SLOPE_ERRORS = 10.0  # A slope within this many of its errors is none.
FALL_SHARE = 1e-3  # Where all slopes vanish, this share of the value's range stands for them.
MOST_CANCELLATION = 10.0  # The terms count as at most this many times the objective's slope.
SMALL_STEP = 1e-5  # Of each variable's size.
STATIONARY = 1e-5  # The share of its terms that may be left of the Lagrangian's gradient.
CONTRACTED = 0.7  # A step that keeps more of itself shrinks more slowly than toward x⁴ = 0.
NEARBY = 0.05  # In lengths. Over shorter steps the Lagrangian's values are comparable.
MOST_RISE = 1e4  # Of the first value. After a higher excursion, any value would look like zero.
LONG_MOVE = 1e-3  # Of a variable's size. A step this long that gains nothing is itself a doubt.
SLIGHT_CURVATURE = 1e-3  # Of the value and of its range, over a length.
RUNAWAY = 1e20  # In lengths.


@kernel
def _lagrangian_gradient(
    out: Array, jacobian: tuple[Array, ...], vectors: tuple[Array, ...]
) -> None:
    """Write the Lagrangian's gradient, and below it the sum of the magnitudes of its terms."""
    (rows, columns, values), (gradient, multipliers) = jacobian, vectors
    for p in range(len(gradient)):
        out[0, p], out[1, p] = gradient[p], abs(gradient[p])
    for k in range(len(values)):
        j, term = np.uint64(columns[k]), values[k] * multipliers[np.uint64(rows[k])]
        out[0, j], out[1, j] = out[0, j] + term, out[1, j] + abs(term)


@kernel
def _sizes(sums: Array, bounds: Array, vectors: tuple[Array, ...]) -> tuple[float, ...]:
    """Clear what the bounds hold of the gradient. Return Σ|terms·x|, and the largest of the slopes,
    the terms and the moves, each in its variable's unit.
    """
    x, direction, lengths, typical = vectors
    terms = slope = largest_terms = move = 0.0
    for j in range(len(x)):
        sums[0, j] *= is_free(x[j], sums[0, j], bounds[0, j], bounds[1, j])
        terms = terms + sums[1, j] * abs(x[j])
        slope = max(slope, abs(sums[0, j]) * lengths[j])
        largest_terms = max(largest_terms, sums[1, j] * lengths[j])
        move = max(move, abs(direction[j]) / max(abs(x[j]), LEAST_SIZE * typical[j]))
    return terms, slope, largest_terms, move


class Progress:
    """`measure` finds these at each point."""

    gain = math.inf  # What the step promises.
    noise = tolerance = math.inf  # A change of f that is chance, and one that does not matter.
    move = math.inf  # The step, relative to the variables' sizes.
    # The Lagrangian's gradient as a share of its terms, and the share that noise can hide.
    residual = residual_noise = math.inf
    drift: Array | None = None  # The last long step that met only slight curvature.
    drifting_steps = 0  # The number of such steps in the whole run.
    faltering_steps = 0  # Those that the line search cut to a small step.
    slope_error, is_level = 0.0, False  # The error is that of a slope times a length.

    def __init__(self, program: Program, start: Iterate, lengths: Array) -> None:
        self.program, self.lengths, self.start = program, lengths, start
        self.highest = self.lowest = start.value
        self.measured, self.last_size = UNMEASURED, math.inf
        self.feasibility = Feasibility(program, start, lengths)
        self.idle_steps = 0  # The last few that gained next to nothing, yet did not shrink.
        self.lowest_lagrangian, self.steps_since_lowest = math.inf, 0  # Among short steps.
        self.arrival, self.short_steps = start.x, 0  # Where the last long step ended.

    def count_from(self, origin: Iterate) -> None:
        """Count the way of an earlier run, which this one takes over from."""
        self.start, self.highest = origin, max(self.highest, origin.value)

    @property
    def fall(self) -> float:
        """The range of the values so far. From an infeasible start they may also rise."""
        return self.highest - self.lowest

    @property
    def has_noise(self) -> bool:
        """Whether a measure has shown far more than rounding."""
        return self.measured.size > max(
            CANCELLED_NOISE * abs(self.point.value), NEAR_ZERO * self.fall
        )

    def measure(self, point: Iterate, step: Step, subproblem: Subproblem) -> None:
        self.point, (lengths, self.rows, _) = point, subproblem.scales
        self.feasibility.measure(point, step, self.rows)
        self.multipliers = multipliers = step.multipliers
        sums, size = np.empty((2, len(lengths))), abs(point.value)
        _lagrangian_gradient(sums, point.jacobian[:3], (point.gradient, multipliers))
        vectors = point.x, step.direction, lengths, self.lengths
        terms, slope, largest_terms, self.move = _sizes(sums, subproblem.bounds, vectors)
        self.lagrangian_gradient = sums[0]
        self.noise = max(self.measured.at(size, self.program.precision, terms), TINY)
        self.tolerance = max(self.noise, LEFT_TO_GAIN * min(size, self.fall))
        # The decrease of the Lagrangian, and what the slack of the binding inequalities is worth.
        slack = dot(multipliers, abs(point.constraints) - point.violations)
        change = dot(point.gradient, step.direction) - dot(multipliers, point.constraints)
        self.gain = slack + abs(change)
        self.slope_error = self.program.error * max(largest_terms, size)
        if self.has_noise:
            noise = self.program.slope_noise(point, multipliers, lengths)
            self.slope_error = max(self.slope_error, noise)
        self.is_level = max(slope, slack) <= SLOPE_ERRORS * self.slope_error
        # Vast multipliers of dependent constraints cancel. They excuse only the error of their sum.
        counted = max(
            MOST_CANCELLATION * NUMPY.largest(point.gradient * lengths),
            largest_terms * SLOPE_ERRORS * self.program.error / STATIONARY,
        )
        scale = max(min(largest_terms, counted), min(size, self.fall), FALL_SHARE * self.fall, TINY)
        self.residual, self.residual_noise = slope / scale, math.sqrt(self.noise / scale)

    def record(self, point: Iterate, size: float) -> None:
        """Take note of a step of this size, in lengths."""
        most = MOST_RISE * abs(self.start.value) or math.inf
        self.highest = max(min(self.highest, most), point.value)
        self.lowest = min(self.lowest, point.value)
        if self.measured.x is not None:  # A measure of the noise holds only nearby.
            spans = np.maximum(abs(point.x), self.lengths)
            if NUMPY.largest((point.x - self.measured.x) / spans) > NEARBY:
                self.measured, self.faltering_steps = UNMEASURED, 0
        if LONG_MOVE < size < math.inf:
            slight = SLIGHT_CURVATURE * min(abs(point.value), self.fall) * size * size
            if self.gain < slight:
                self.drift, self.drifting_steps = point.x - self.point.x, self.drifting_steps + 1
        has_gained = self.gain > max(self.tolerance, NEAR_ZERO * self.fall)
        is_idle = not has_gained and size > CONTRACTED * self.last_size
        self.idle_steps = self.idle_steps + 1 if is_idle else 0
        self.last_size = size
        lagrangian = point.value + dot(self.multipliers, point.constraints)
        self.steps_since_lowest += 1
        if size > NEARBY or lagrangian < self.lowest_lagrangian:
            self.lowest_lagrangian, self.steps_since_lowest = lagrangian, 0
        self.short_steps += 1
        if size > NEARBY:
            self.arrival, self.short_steps = point.x, 0
        self.feasibility.leave_point(point.x - (self.point.x if size < math.inf else point.x))
        is_under_way = self.feasibility.worst and SMALL_STEP < size < math.inf
        if is_under_way and NUMPY.largest(1 / self.rows) * NEARLY_UNDERFLOWED > 1:
            raise Halt(Reason.INFEASIBLE, "A constraint comes near to holding only as x runs off.")
        if NUMPY.largest(point.x / self.lengths) > RUNAWAY and point.value < self.start.value:
            raise Halt(Reason.UNBOUNDED, f"The value fell to {point.value:.3g}, as x ran off.")

    def is_negligible(self, step: Step) -> bool:
        """Say whether the step is not worth taking: for the value, and for the constraints."""
        if step.is_elastic and not self.feasibility.holds():
            return not self.feasibility.may_improve and self.move <= SMALL_STEP
        if self.move <= self.program.precision and self.program.has_hessian:
            return True
        if self.is_level:  # Where the slopes are within their errors, a step follows only those.
            return self.feasibility.holds()
        is_small = self.move <= SMALL_STEP and self.residual <= STATIONARY
        near_zero = min(NEAR_ZERO * self.fall, self.gain / HEADING_FOR_ZERO)
        has_vanished = abs(self.point.value) <= near_zero
        if is_small:
            is_done = self.gain <= self.tolerance or has_vanished
        else:
            is_done = self.gain <= self.noise and self.residual <= STATIONARY
        return is_done and self.feasibility.holds()

"""How far a constrained run has come and has still to go, in measures that have no units."""

import math

import numpy as np

from osculate.arrays.space import NUMPY, Array, dot
from osculate.problems.bounds import is_free
from osculate.problems.reasons import Halt, Reason
from osculate.solvers.constrained.program import Iterate, Program
from osculate.solvers.constrained.subproblem import Step, Subproblem

ROUNDINGS = 4.0  # The noise of a sum, in roundings of its terms.
LEFT_TO_GAIN = 1e-11  # Of the value, and of its range so far.
VANISHED = 1e-14  # A value that is this share of its range is heading for zero.
HEADING_FOR_ZERO = 1e-3  # A step then gains at least this share of it.
SLOPE_ERRORS = 10.0  # A slope within this many of its errors is none.
FALL_SHARE = 1e-3  # Where all forces vanish, this share of the value's range stands for them.
LEAST_SIZE = 1e-2  # Of a variable's length. Nearer to zero, a relative change means nothing.
SMALL_STEP = 1e-5  # Of each variable's size.
STATIONARY = 1e-5  # The share of the forces on a variable that may be left unbalanced.
# The violation that is allowed, as a share of a constraint's terms. In them, a variable near zero
# counts as a tiny share of its length; or as all of it, once the violation has ceased to fall.
FEASIBLE, TINY_SHARE = 1e-10, 1e-5
LEAST_CURE = 1e-9  # Of the violation. Where a step promises less, that is at its least.
RUNAWAY = 1e20  # In lengths.


class Progress:
    gain = residual = noise = tolerance = move = blur = math.inf
    slope_error, is_level = 0.0, False  # The error is that of a slope times a length.

    def __init__(self, program: Program, start: Iterate, lengths: Array) -> None:
        self.program, self.lengths, self.start = program, lengths, start
        self.highest = self.lowest = start.value
        self.measured_noise, self.last_size, self.last_violation = 0.0, math.inf, math.inf
        self.idle_steps = (
            0  # The last few in a row that gained next to nothing, yet did not shrink.
        )

    @property
    def fall(self) -> float:
        """The range of the values so far. From an infeasible start they may also rise."""
        return self.highest - self.lowest

    def measure(self, point: Iterate, step: Step, subproblem: Subproblem) -> None:
        """Find what the step promises, and the noise."""
        self.point, self.rows = point, subproblem.scales.rows
        x, jacobian, multipliers = point.x, point.jacobian, step.multipliers
        self.magnitudes, places, prices = jacobian.magnitudes(), abs(x), abs(multipliers)
        forces = abs(point.gradient) + self.magnitudes.transposed_dot(prices)
        terms = abs(point.value) + dot(forces, places)
        self.noise = max(ROUNDINGS * self.program.precision * terms, self.measured_noise)
        worth = min(abs(point.value), self.fall)
        self.tolerance = max(self.noise, LEFT_TO_GAIN * worth)
        # The decrease of the Lagrangian, and what the slack of the binding inequalities is worth.
        self.gain = abs(dot(point.gradient, step.direction) - dot(multipliers, point.constraints))
        self.gain += (slack := dot(prices, abs(point.constraints) - point.violations))
        self.move = NUMPY.largest(step.direction / np.maximum(places, LEAST_SIZE * self.lengths))
        lagrangian = point.gradient + jacobian.transposed_dot(multipliers)
        self.lagrangian_gradient = lagrangian * is_free(x, lagrangian, *subproblem.bounds)
        lengths = subproblem.scales.lengths
        slope, strongest = (
            NUMPY.largest(self.lagrangian_gradient * lengths),
            NUMPY.largest(forces * lengths),
        )
        self.slope_error = self.program.error * max(strongest, abs(point.value))
        self.is_level = max(slope, slack) <= SLOPE_ERRORS * self.slope_error
        scale = max(strongest, worth, FALL_SHARE * self.fall, 1e-300)
        self.blur = math.sqrt(self.noise / scale)  # The residual that the noise can hide.
        self.residual = slope / scale

    def record(self, point: Iterate, size: float) -> None:
        """Take note of a step of this size, in lengths."""
        self.highest, self.lowest = max(self.highest, point.value), min(self.lowest, point.value)
        is_idle = (
            self.gain <= max(self.tolerance, VANISHED * self.fall) and size > 0.9 * self.last_size
        )
        self.idle_steps, self.last_size = (self.idle_steps + 1) * is_idle, size
        self.last_violation = NUMPY.largest(self.point.violations / self.rows)
        if NUMPY.largest(point.x / self.lengths) > RUNAWAY and point.value < self.start.value:
            raise Halt(Reason.UNBOUNDED, f"The value fell to {point.value:.3g}, as x ran off.")

    def allowances(self, is_lax: bool) -> Array:
        """Return the violation that each constraint may have."""
        share = max(FEASIBLE, ROUNDINGS * self.program.precision)
        sizes = np.maximum(abs(self.point.x), self.lengths * (1.0 if is_lax else TINY_SHARE))
        return share * (self.magnitudes.dot(sizes) + abs(self.program.limits.targets))

    def is_feasible(self, is_stuck: bool = False) -> bool:
        violations = self.point.violations
        is_lax = is_stuck or NUMPY.largest(violations / self.rows) > 0.9 * self.last_violation
        return not (violations > self.allowances(is_lax)).any()

    def may_cure(self, step: Step) -> bool:
        """Say whether the step promises to lower the violation by more than rounding does."""
        now = dot(self.point.violations, 1 / self.rows)
        return now - step.violation > max(LEAST_CURE, self.program.error) * now

    def is_negligible(self, step: Step) -> bool:
        """Say whether the step is not worth taking: for the value, and for the constraints."""
        if step.is_elastic and not self.is_feasible():
            return not self.may_cure(step) and self.move <= SMALL_STEP
        if self.move <= self.program.precision:
            return True
        if self.is_level:  # Where the ground is level, a step follows only the derivatives' errors.
            return self.is_feasible()
        is_small = self.move <= SMALL_STEP and self.residual <= STATIONARY
        has_vanished = abs(self.point.value) <= min(
            VANISHED * self.fall, self.gain / HEADING_FOR_ZERO
        )
        if is_small:
            is_done = self.gain <= self.tolerance or has_vanished
        else:
            is_done = self.gain <= self.noise and self.residual <= STATIONARY
        return is_done and self.is_feasible()

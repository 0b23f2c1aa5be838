"""The loop for F(x) = 0, and its verdict.

A point is a root if F is down to its rounding or noise, or if Newton's step is negligible and does
shrink F. A small F alone proves nothing, since it has units; nor does a least ‖F‖.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from osculate.arrays.space import NUMPY, Array, dot
from osculate.derivatives.noise import DEVIATIONS, measure_noise
from osculate.problems.lengths import typical_lengths
from osculate.problems.metric import LEAST_SIZE
from osculate.problems.reasons import Halt, Reason
from osculate.problems.sources import Differenced, Given, Source
from osculate.solvers.equations.models import Dogleg, Krylov, LinearModel

FIRST_RADIUS = 100.0  # In lengths for each variable, as in MINPACK.
ACCEPTED, POOR, GOOD = 1e-4, 0.1, 0.5  # Shares of the expected decrease of the merit.
NEGLIGIBLE = 1e-10  # Of each variable's size.
CONTRACTION = 0.6  # At any root, even a multiple one, Newton's step leaves less of F than this.
ROUNDINGS, MANY_ROUNDINGS = 4.0, 1e3  # Of an equation's terms: its noise at best, and at worst.
NO_GAIN, IDLE_STEPS = 1e-4, 12  # A run is stuck after this many steps that gain a smaller share.
ESCAPES = (1e-2, 0.3, -1.0)  # In lengths: moves off a point where ‖F‖ may have a saddle.
RUNAWAY = 1e30  # In lengths.
TEST_STEP, WRONG_SHARE = 1e-5, 0.05  # For the check of a given Jacobian.


class Newton:
    model: LinearModel | None = None
    jacobian: Any = None

    def __init__(self, source: Source, x: Array, preconditioner: Any = None) -> None:
        self.source, self.preconditioner = source, preconditioner
        self.x, self.values = x, source.values(x)
        self.first_values, self.was_whole = self.values, False
        self.typical = typical_lengths(NUMPY, x, 1 / np.where(x == 0, math.inf, x))
        self.radius = FIRST_RADIUS * math.sqrt(len(x))
        self.iterations = self.jacobians = self.idle_steps = 0
        self.is_fresh = False  # Whether the Jacobian was computed here, and not updated by secants.
        self.escapes, self.ends = list(ESCAPES), list[tuple[Array, Array]]()

    def finish(self, limit: float, observe: Callable[[Array, bool], Halt | None]) -> Halt:
        """`observe` gets each move, and whether it was Newton's whole step. It may end the run."""
        if not np.isfinite(self.values).all():
            return Halt(Reason.NOT_FINITE, "The equations are not finite at the start.")
        while self.values.any():
            if self.iterations >= limit:
                return Halt(Reason.BUDGET, f"The limit of {limit} iterations is reached.")
            if NUMPY.largest(self.x / self.typical) > RUNAWAY:
                return Halt(Reason.PLATEAU, "The equations near zero only as x runs off.")
            before, is_finite = self.x, self._linearize()
            is_root = is_finite and self._take_last_step()
            if is_root or (is_finite and self.idle_steps < IDLE_STEPS and self._take_step()):
                halt = observe(self.x - before, self.was_whole) if self.x is not before else None
                if is_root or halt:
                    return halt or Halt(Reason.CONVERGED, "Found a root.")
            elif halt := self._unstick(is_finite):
                return halt
        return Halt(Reason.CONVERGED, "Found a root.")

    def _linearize(self) -> bool:
        if self.jacobian is None:
            self.jacobian, self.is_fresh = self.source.jacobian(self.x, self.values), True
            self.jacobians += 1
        if self.model is None:
            is_operator = hasattr(self.jacobian, "matvec")
            self.model = Krylov(self.preconditioner) if is_operator else Dogleg()
        self.lengths = np.maximum(abs(self.x), self.typical)
        return self.model.load(self.jacobian, self.values, self.lengths)

    def _merit(self, values: Array) -> float:
        assert self.model is not None
        return math.sqrt(dot(scaled := values / self.model.rows, scaled))

    def _is_rounding(self, values: Array, roundings: float) -> bool:
        assert self.model is not None
        sizes = np.maximum(abs(self.x), self.source.precision * self.typical)
        return bool(
            (abs(values) <= roundings * self.source.precision * self.model.terms(sizes)).all()
        )

    def _take_last_step(self) -> bool:
        """Say whether this is a root. Its last step is taken if it does no harm."""
        assert self.model is not None
        move, precision = self.model.newton * self.lengths, self.source.precision
        size = NUMPY.largest(move / np.maximum(abs(self.x), LEAST_SIZE * self.typical))
        is_rounding = size < math.sqrt(self.source.error) and self._is_rounding(
            self.values, ROUNDINGS
        )
        if not (is_rounding or size <= max(NEGLIGIBLE, ROUNDINGS * precision)):
            return False
        values = self.source.values(ahead := self.x + move)
        contracts = self._merit(values) <= CONTRACTION * self._merit(self.values)
        if contracts or self._is_rounding(values, ROUNDINGS):
            self.x, self.values, self.was_whole = ahead, values, True
            self.iterations += 1
            return True
        return is_rounding

    def _take_step(self) -> bool:
        """Shrink the radius until a step lowers the merit. Say whether one did."""
        assert self.model is not None
        merit = self._merit(self.values)
        while True:
            step, expected = self.model.step_within(self.radius)
            size, ahead = math.sqrt(dot(step, step)), self.x + step * self.lengths
            if not (expected < merit and size > self.source.precision):
                return False
            values = self.source.values(ahead)
            ratio = (merit - self._merit(values)) / (merit - expected)
            if not (ratio >= POOR or self.is_fresh):
                return False
            if not ratio >= POOR:
                self.radius = size / (2 if ratio > -1 else 4)
            elif ratio > GOOD:
                self.radius = max(self.radius, 2 * size)
            if ratio > ACCEPTED:
                break
        self.idle_steps = (self.idle_steps + 1) * (self._merit(values) > (1 - NO_GAIN) * merit)
        self.was_whole = size >= float(np.linalg.norm(self.model.newton)) * (1 - 1e-12)
        self._update_jacobian(step, values - self.values, ratio > GOOD and self.was_whole)
        self.x, self.values = ahead, values
        self.iterations += 1
        return True

    def _update_jacobian(self, step: Array, change: Array, went_well: bool) -> None:
        """Dense differences cost n calls, so Broyden's update stands in while steps go well."""
        if went_well and isinstance(self.source, Differenced) and self.source.is_dense:
            miss = change - self.jacobian @ (step * self.lengths)
            self.jacobian = self.jacobian + np.outer(miss, step / self.lengths / dot(step, step))
        else:
            self.jacobian = None
        self.is_fresh = False

    def _unstick(self, is_finite: bool) -> Halt | None:
        """Try better derivatives, then noise, then starts nearby."""
        self.idle_steps = 0
        if not self.is_fresh:
            self.jacobian = None
            return None
        if is_finite and self._is_noise():
            return Halt(Reason.CONVERGED, "Found a root, to within the noise of the equations.")
        if is_finite and self._is_jacobian_wrong():
            return Halt(Reason.BAD_GRADIENT, "The Jacobian disagrees with the equations.")
        self.jacobian, self.radius = None, math.sqrt(len(self.x))
        if self.source.sharpen():
            return None
        self.ends.append((self.x, self.values))
        while self.escapes:
            x = self.x + self.escapes.pop(0) * self.lengths * NUMPY.random(
                len(self.x), len(self.escapes)
            )
            if np.isfinite(values := self.source.values(x)).all():
                self.x, self.values = x, values
                return None
        self.retreat()
        if not is_finite:
            return Halt(Reason.NOT_FINITE, "The Jacobian holds NaN or infinity.")
        worst = int(np.argmax(abs(self.values)))
        message = (
            f"Found no root: equation {worst} gets no nearer to zero than {self.values[worst]:.3g}."
        )
        return Halt(Reason.INFEASIBLE, message)

    def retreat(self) -> None:
        """After a failure, go back to the least F of the places where the run was stuck."""
        ends = [*self.ends, (self.x, self.values)]
        self.x, self.values = min(ends, key=lambda end: dot(end[1], end[1]))

    def _is_noise(self) -> bool:
        """At a jump through zero the table of differences looks noisy too, but only on one side."""
        assert self.model is not None
        if self._is_rounding(self.values, MANY_ROUNDINGS):
            return True
        direction, rows = self.lengths * NUMPY.random(len(self.x), 2), self.model.rows

        def along(side: int, t: float) -> Array:
            return self.source.values(self.x + side * t * direction) / rows

        noise = min(measure_noise(partial(along, side), self.values / rows) for side in (1, -1))
        return self._merit(self.values) <= DEVIATIONS * noise

    def _is_jacobian_wrong(self) -> bool:
        if not isinstance(self.source, Given):
            return False
        assert self.model is not None
        move = (
            max(TEST_STEP, self.source.precision ** (1 / 3))
            * self.lengths
            * NUMPY.random(len(self.x), 4)
        )
        expected = self.jacobian @ move
        ahead, behind = (self.source.values(self.x + way) - self.values for way in (move, -move))
        allowed = WRONG_SHARE * self.model.terms(move) + abs(ahead + behind)
        allowed += MANY_ROUNDINGS * self.source.precision * abs(self.values)
        return bool((abs((ahead - behind) / 2 - expected) > allowed).any())

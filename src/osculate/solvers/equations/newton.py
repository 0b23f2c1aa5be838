"""The loop for F(x) = 0, and its verdict.

A point is a root if F is down to its rounding or noise, or if Newton's step is negligible and does
shrink F. A small F alone proves nothing, since it has units; nor does a least ‖F‖. Nor does a steep
slope, which a pole or a wrong Jacobian has too: F must be seen to grow as x leaves.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from osculate.arrays.space import NUMPY, Array, dot
from osculate.derivatives.noise import DEVIATIONS, measure_noise
from osculate.problems.lengths import typical_lengths
from osculate.problems.metric import LEAST_SIZE
from osculate.problems.reasons import Halt, Reason
from osculate.problems.sources import Differenced, Given, Source
from osculate.solvers.equations.models import Dogleg, Krylov, LinearModel, MatrixFree

FIRST_RADIUS = 100.0  # In lengths for each variable, as in MINPACK.
ACCEPTED, POOR, GOOD = 1e-4, 0.1, 0.5  # Shares of the expected decrease of the merit.
NEGLIGIBLE = 1e-10  # Of each variable's size.
CONTRACTION = 0.6  # At any root, even a multiple one, Newton's step leaves less of F than this.
# It leaves a quarter or more at a multiple root, but also far from a root, or where there is none.
# So only a step that leaves under the first share measures the error, and under the second ends a
# run. Other steps go on until they are this share of x, a few roundings.
DECISIVE, CONCLUSIVE, UNRESOLVED = 0.1, 1e-3, 1e-14
GROWTH = 4.0  # Of F, over a move of √precision: far more than that lies between rounding and there.
NEARLY_UNDERFLOWED = 1e-280  # An equation and its slope this small are about to look like a root.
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
        self.first_values = self.values
        self.was_decisive = False  # Whether the last step was whole, and tells the error before it.
        self.typical = typical_lengths(NUMPY, x, 1 / np.where(x == 0, math.inf, x))
        self.radius = FIRST_RADIUS * math.sqrt(len(x))
        self.iterations = self.jacobians = self.idle_steps = 0
        self.is_fresh = False  # Whether the Jacobian was computed here, and not updated by secants.
        self.escapes, self.ends = list(ESCAPES), list[tuple[Array, Array]]()

    def finish(self, limit: float, observe: Callable[[Array, bool], Halt | None]) -> Halt:
        """`observe` gets each move, and whether it was decisive. It may end the run."""
        if not np.isfinite(self.values).all():
            return Halt(Reason.NOT_FINITE, "The equations are not finite at the start.")
        while self.values.any():
            if self.iterations >= limit:
                return Halt(Reason.BUDGET, f"The limit of {limit} iterations is reached.")
            before, is_finite = self.x, self._linearize()
            if NUMPY.largest(self.x / self.typical) > RUNAWAY or (is_finite and self._fades()):
                return Halt(Reason.PLATEAU, "The equations near zero only as x runs off.")
            is_root = is_finite and self._take_short_step() and self._grows_nearby()
            if is_finite and self.x is before and not is_root and self.idle_steps < IDLE_STEPS:
                self._take_step()
            if self.x is not before and (halt := observe(self.x - before, self.was_decisive)):
                return halt
            if is_root:
                break
            if self.x is before and (halt := self._unstick(is_finite)):
                return halt
        return Halt(Reason.CONVERGED, "Found a root.")

    def _linearize(self) -> bool:
        self.lengths = np.maximum(abs(self.x), self.typical)
        if isinstance(self.source, MatrixFree):
            self.source.lengths = self.lengths
        if self.jacobian is None:
            self.jacobian, self.is_fresh = self.source.jacobian(self.x, self.values), True
            self.jacobians += 1
        if self.model is None:
            is_operator = hasattr(self.jacobian, "matvec")
            self.model = Krylov(self.preconditioner) if is_operator else Dogleg()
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

    def _fades(self) -> bool:
        """Say whether an equation nears zero by underflow, as exp(x) does."""
        assert self.model is not None
        is_tiny = (abs(self.values) < NEARLY_UNDERFLOWED) & (self.values != 0)
        if not is_tiny.any():
            return False
        return bool((self.model.terms(self.lengths)[is_tiny] < NEARLY_UNDERFLOWED).any())

    def _nearby(self) -> Iterator[Array]:
        """Yield F on both sides of x. One direction may by chance leave an equation as it is."""
        reach = math.sqrt(self.source.precision) * self.lengths
        for seed in (5, 6):
            move = reach * NUMPY.random(len(self.x), seed)
            yield self.source.values(self.x + move)
            yield self.source.values(self.x - move)

    def _grows_nearby(self) -> bool:
        """Say whether each equation is far smaller here than nearby."""
        is_open, nearby = self.values != 0, self._nearby()
        while is_open.any() and (values := next(nearby, None)) is not None:
            is_open &= ~(abs(values) > GROWTH * abs(self.values))
        return not is_open.any()

    def _take_short_step(self) -> bool:
        """Take Newton's step if it is negligible and shrinks F. Say whether it shows a root."""
        assert self.model is not None
        move, precision = self.model.newton * self.lengths, self.source.precision
        size = NUMPY.largest(move / np.maximum(abs(self.x), LEAST_SIZE * self.typical))
        is_rounding = size < math.sqrt(self.source.error) and self._is_rounding(
            self.values, ROUNDINGS
        )
        if not (is_rounding or size <= max(NEGLIGIBLE, ROUNDINGS * precision)):
            return False
        values = self.source.values(ahead := self.x + move)
        old, new = self._merit(self.values), self._merit(values)
        is_rounding = is_rounding or self._is_rounding(values, ROUNDINGS)
        if not new < (old if is_rounding else CONTRACTION * old):
            return is_rounding
        self.was_decisive = new <= DECISIVE * old
        if not self.was_decisive:  # Otherwise the Jacobian is good for another step as it is.
            self._update_jacobian(self.model.newton, values - self.values, went_well=True)
        self.x, self.values, self.is_fresh = ahead, values, False
        self.iterations += 1
        is_unresolved = size <= max(UNRESOLVED, ROUNDINGS * precision)
        return is_rounding or is_unresolved or new <= CONCLUSIVE * old

    def _take_step(self) -> None:
        """Shrink the radius until a step lowers the merit. If none does, x stays."""
        assert self.model is not None
        merit = self._merit(self.values)
        while True:
            step, expected = self.model.step_within(self.radius)
            size, ahead = math.sqrt(dot(step, step)), self.x + step * self.lengths
            if not (expected < merit and size > self.source.precision):
                return
            values = self.source.values(ahead)
            ratio = (merit - self._merit(values)) / (merit - expected)
            if not (ratio >= POOR or self.is_fresh):
                return
            if not ratio >= POOR:
                self.radius = size / (2 if ratio > -1 else 4)
            elif ratio > GOOD:
                self.radius = max(self.radius, 2 * size)
            if ratio > ACCEPTED:
                break
        self.idle_steps = (self.idle_steps + 1) * (self._merit(values) > (1 - NO_GAIN) * merit)
        was_whole = size >= float(np.linalg.norm(self.model.newton)) * (1 - 1e-12)
        self.was_decisive = was_whole and self._merit(values) <= DECISIVE * merit
        self._update_jacobian(step, values - self.values, ratio > GOOD and was_whole)
        self.x, self.values = ahead, values
        self.iterations += 1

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
        assert self.model is not None
        worst = int(np.argmax(abs(self.values) / self.model.rows))
        message = (
            f"Found no root: equation {worst} gets no nearer to zero than {self.values[worst]:.3g}."
        )
        return Halt(Reason.INFEASIBLE, message)

    def retreat(self) -> None:
        """After a failure, go back to the least F of the places where the run was stuck."""
        ends = [*self.ends, (self.x, self.values)]
        # Each equation counts in its own scale, unless the run was cut short before it had one.
        rows = self.model.rows if self.model and np.all(self.model.rows) else 1.0
        self.x, self.values = min(ends, key=lambda end: np.linalg.norm(end[1] / rows))

    def _is_noise(self) -> bool:
        """At a jump through zero the table of differences looks noisy too, but only on one side."""
        assert self.model is not None
        if self._is_rounding(self.values, MANY_ROUNDINGS) and self._grows_nearby():
            return True
        if all(GROWTH * self._merit(near) < self._merit(self.values) for near in self._nearby()):
            return False  # A pole looks noisy on both sides.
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

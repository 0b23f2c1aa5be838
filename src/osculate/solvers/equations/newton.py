"""The loop for F(x) = 0: Newton's method in a trust region, with restarts where it sticks."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from osculate.arrays.space import NUMPY, Array, dot
from osculate.derivatives.noise import ROUNDINGS
from osculate.problems.lengths import typical_lengths
from osculate.problems.metric import LEAST_SIZE
from osculate.problems.reasons import Halt, Reason
from osculate.problems.sources import Differenced, Given, Source
from osculate.solvers.equations.models import Dogleg, Krylov, LinearModel, MatrixFree
from osculate.verdict.roots import Candidate, Way
from osculate.verdict.zeros import NEARLY_UNDERFLOWED, TEST_STEPS, mispredicted, restart_moves

FIRST_RADIUS = 100.0  # In lengths for each variable, as in MINPACK.
ACCEPTED, POOR, GOOD = 1e-4, 0.1, 0.5  # Gain ratios: the merit's decrease over the expected one.
NEGLIGIBLE = 1e-10  # A step, as a share of each variable's size.
UNRESOLVED = 1e-14  # Such a step is a few dozen roundings of x.
CONTRACTION = 0.6  # At any root, even a multiple one, Newton's step leaves less of F than this.
# It leaves a quarter or more at a multiple root, but also far from a root, or where there is none.
# So only a step that leaves under the first share measures the error, and under the second ends a
# run before x is unresolved.
DECISIVE, CONCLUSIVE = 0.1, 1e-3
NO_GAIN, IDLE_STEPS = 1e-4, 12  # A run is stuck after this many steps that gain a smaller share.
RUNAWAY = 1e30  # In lengths.
LONG_STEP = 1e-3  # In lengths. On an exponential tail, Newton's step is 0.03.

RUNS_OFF = "The equations near zero only as x runs off."


class Newton:
    model: LinearModel
    jacobian: Any = None

    def __init__(self, source: Source, x: Array, preconditioner: Any = None) -> None:
        self.source, self.preconditioner = source, preconditioner
        self.x, self.values = x, source.values(x)
        self.was_decisive = False  # Whether the last step was whole, and tells the error before it.
        self.typical = typical_lengths(NUMPY, x, 1 / np.where(x == 0, math.inf, x))
        self.least_sizes, self.way = LEAST_SIZE * self.typical, Way(x, self.values, self.typical)
        self.radius = FIRST_RADIUS * math.sqrt(len(x))
        self.iterations = self.jacobians = self.idle_steps = 0
        self.is_fresh = False  # Whether the Jacobian was computed here, and not updated by secants.
        self.restarts = restart_moves(len(x))
        self.ends: list[tuple[Array, Array]] = []  # x and F wherever the run was stuck.

    def follow(self, earlier: "Newton") -> None:
        """Take over from a run whose derivatives failed. The way that it came still counts."""
        self.typical, self.least_sizes, self.way = earlier.typical, earlier.least_sizes, earlier.way

    def finish(self, limit: float, observe: Callable[[Array, bool], Halt | None] | None) -> Halt:
        """`observe` gets each move, and whether it was decisive. It may end the run."""
        if not NUMPY.largest(self.values) < math.inf:
            return Halt(Reason.NOT_FINITE, "The equations are not finite at the start.")
        while NUMPY.largest(self.values):
            if self.iterations >= limit:
                return Halt(Reason.BUDGET, f"The limit of {limit} iterations is reached.")
            before, is_finite = self.x, self._linearize()
            if NUMPY.largest(self.x / self.typical) > RUNAWAY or (is_finite and self._underflows()):
                return Halt(Reason.PLATEAU, RUNS_OFF)
            is_root = is_finite and self._take_short_step() and self._candidate().crosses_zero()
            if is_finite and self.x is before and not is_root and self.idle_steps < IDLE_STEPS:
                self._take_step()
            has_moved = self.x is not before
            if has_moved and observe and (halt := observe(self.x - before, self.was_decisive)):
                return halt
            if is_root:
                break
            if not has_moved and (halt := self._when_stuck(is_finite)):
                return halt
        return self._conclude("Found a root.")

    def _conclude(self, message: str, noise: float = 0.0) -> Halt:
        """F is zero here, to within this noise. That is no root if it has only cut off a tail."""
        if self.iterations and self._candidate().is_on_tail(self.way, noise):
            return Halt(Reason.PLATEAU, RUNS_OFF)
        return Halt(Reason.CONVERGED, message)

    def _linearize(self) -> bool:
        self.lengths = np.maximum(abs(self.x), self.typical)
        if isinstance(self.source, MatrixFree):
            self.source.lengths = self.lengths
        if self.jacobian is None:
            self.jacobian, self.is_fresh = self.source.jacobian(self.x, self.values), True
            self.jacobians += 1
        if not hasattr(self, "model"):
            is_operator = hasattr(self.jacobian, "matvec")
            self.model = Krylov(self.preconditioner) if is_operator else Dogleg()
        return self.model.load(self.jacobian, self.values, self.lengths)

    def _candidate(self) -> Candidate:
        return Candidate(self.source, self.model, self.x, self.values, self.lengths)

    def _underflows(self) -> bool:
        """Say whether an equation nears zero together with its slope, as exp(x) does."""
        if NUMPY.largest(1 / self.values) * NEARLY_UNDERFLOWED < 1:
            return False
        is_tiny = (abs(self.values) < NEARLY_UNDERFLOWED) & (self.values != 0)
        return is_tiny.any() and self.model.terms(self.lengths)[is_tiny].min() < NEARLY_UNDERFLOWED

    def _take_short_step(self) -> bool:
        """Take Newton's step if it is negligible and shrinks F. Say whether it suggests a root."""
        model, rounding = self.model, ROUNDINGS * self.source.precision
        move = model.newton * self.lengths
        size = NUMPY.largest(move / np.maximum(abs(self.x), self.least_sizes))
        is_rounding = size < math.sqrt(self.source.error) and self._candidate().is_rounding()
        if not (is_rounding or size <= max(NEGLIGIBLE, rounding)):
            return False
        ahead = self.x + move
        values = self.source.values(ahead)
        old, new = model.merit(self.values), model.merit(values)
        is_rounding = is_rounding or self._candidate()._replace(values=values).is_rounding()
        if not new < (old if is_rounding else CONTRACTION * old):
            return is_rounding
        self.was_decisive = new <= DECISIVE * old
        if not self.was_decisive:  # Otherwise the Jacobian is good for another step as it is.
            self._update_jacobian(model.newton, values, went_well=True)
        self.x, self.values, self.is_fresh = ahead, values, False
        self.iterations += 1
        if is_rounding:
            return True
        # What the linear model itself leaves of F may be a conflict between the equations.
        is_consistent = model.step_within(math.inf)[1] <= DECISIVE * new
        return is_consistent and (size <= max(UNRESOLVED, rounding) or new <= CONCLUSIVE * old)

    def _take_step(self) -> None:
        """Shrink the radius until a step lowers the merit. If none does, x stays."""
        model = self.model
        old = model.merit(self.values)
        while True:
            step, expected = model.step_within(self.radius)
            size = math.sqrt(dot(step, step))
            if not (expected < old and (size > self.source.precision or self._is_resolved(step))):
                return
            ahead = self.x + step * self.lengths
            values = self.source.values(ahead)
            new = model.merit(values)
            ratio = (old - new) / (old - expected)
            if not (ratio >= POOR or self.is_fresh):
                return
            if not ratio >= POOR:
                self.radius = size / (2 if ratio > -1 else 4)
            elif ratio > GOOD:
                self.radius = max(self.radius, 2 * size)
            if ratio > ACCEPTED:
                break
        self.idle_steps = self.idle_steps + 1 if new > (1 - NO_GAIN) * old else 0
        was_whole = step is model.newton
        if size > LONG_STEP:
            self.way.add(ahead - self.x, self.lengths, old / size)
        self.was_decisive = was_whole and new <= DECISIVE * old
        self._update_jacobian(step, values, ratio > GOOD and was_whole)
        self.x, self.values = ahead, values
        self.iterations += 1

    def _is_resolved(self, step: Array) -> bool:
        """A step that rounding loses beside a distant start may still move a small x."""
        precision = self.source.precision
        return NUMPY.largest(step / (abs(self.x) / self.lengths + precision)) > precision

    def _update_jacobian(self, step: Array, values: Array, went_well: bool) -> None:
        """Dense differences cost n calls, so Broyden's update stands in while steps go well."""
        if went_well and isinstance(self.source, Differenced) and self.source.is_dense:
            miss = values - self.values - self.jacobian @ (step * self.lengths)
            self.jacobian = self.jacobian + np.outer(miss, step / self.lengths / dot(step, step))
        else:
            self.jacobian = None
        self.is_fresh = False

    def _when_stuck(self, is_finite: bool) -> Halt | None:
        """Try better derivatives, then noise, then starts nearby."""
        self.idle_steps = 0
        if not self.is_fresh:
            self.jacobian = None
            return None
        if is_finite and (noise := self._candidate().excusing_noise()) is not None:
            return self._conclude("Found a root, to within the noise of the equations.", noise)
        if is_finite and isinstance(self.source, Given) and self._is_jacobian_wrong():
            return Halt(Reason.BAD_GRADIENT, "The Jacobian disagrees with the equations.")
        self.jacobian, self.radius = None, math.sqrt(len(self.x))
        if self.source.sharpen():
            return None
        self.ends.append((self.x, self.values))
        for move in self.restarts:
            x = self.x + move * self.lengths
            if NUMPY.largest(values := self.source.values(x)) < math.inf:
                self.x, self.values = x, values
                return None
        self.retreat()
        if not is_finite:
            return Halt(Reason.NOT_FINITE, "The Jacobian holds NaN or infinity.")
        worst = int(np.argmax(abs(self.values) / self.model.rows))
        message = (
            f"Found no root: equation {worst} gets no nearer to zero than {self.values[worst]:.3g}."
        )
        return Halt(Reason.INFEASIBLE, message)

    def retreat(self) -> None:
        """After a failure, go back to the least F of the places where the run was stuck."""
        ends = [*self.ends, (self.x, self.values)]
        # Each equation counts in its own scale, unless the run was cut short before it had one.
        rows = self.model.rows if hasattr(self, "model") and len(self.model.rows) else 1.0
        self.x, self.values = min(ends, key=lambda end: np.linalg.norm(end[1] / rows))

    def _is_jacobian_wrong(self) -> bool:
        source, model, is_wrong = self.source, self.model, np.ones(len(self.values), bool)
        moves = [share * self.lengths * NUMPY.random(len(self.x), 4) for share in TEST_STEPS]
        rounding = source.precision * abs(self.values)
        for move, here in [(move, self.jacobian @ move) for move in moves]:
            values = source.values(self.x + move)
            there = source.jacobian(self.x + move, values) @ move
            is_wrong &= mispredicted(values - self.values, here, there, model.terms(move), rounding)
        return bool(is_wrong.any())

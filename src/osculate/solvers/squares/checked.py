"""The loop for a Jacobian that is sparse or known only by its products.

It starts on the normal equations, and checks them before any verdict and as a run grows long. Where
they hide a way down, it goes over to the augmented system, or else fails.
"""

import math

import numpy as np

from osculate.problems.losses import REWEIGHTED
from osculate.problems.reasons import Halt, Reason
from osculate.solvers.squares.augmented import (
    ILL_CONDITIONED,
    LEAST_SINGULAR_VALUE,
    AugmentedSolver,
    can_augment,
)
from osculate.solvers.squares.called import DifferencedSource
from osculate.solvers.squares.descent import RUNNING, SLOW, STALLED, Settings
from osculate.solvers.squares.hidden import HiddenDescent
from osculate.solvers.squares.noise_checked import NoiseCheckedDescent
from osculate.solvers.squares.normal import LEAST_SHIFT
from osculate.solvers.squares.options import SPARSE_TOLERANCE
from osculate.solvers.squares.outcome import GTOL
from osculate.solvers.squares.products import ProductSolver
from osculate.solvers.squares.slopes import pattern_differences
from osculate.solvers.squares.vectors import FREE, GRADIENT, NORMS, STEP, X

UPHILL_STEPS = 3  # A watchdog allows this many. Each costs a factorization that may be lost.
FIRST_CHECK = 4  # The iteration at which a run first checks its solver. Each next is twice as late.
LONG_RUN = 16  # Iterations, after which a check is worth a factorization of its own.
HOPELESS_RUN = 64  # From here on, a failed check with no remedy ends a run that crawls.
CRAWL = 0.5  # A run crawls if it keeps this share of its cost from one check to the next.
LARGE_SHARE = 0.5  # Of the cost. A step that could gain this much was short only by its damping.
NOISE_SHARE = 0.01  # Of the decrease that noise hides: what the Jacobian's error may add to that.


class CheckedDescent(NoiseCheckedDescent):
    solver: ProductSolver
    next_check, checked_cost = FIRST_CHECK, math.inf
    doubts_callers_tests = True

    @property
    def is_augmented(self) -> bool:
        return isinstance(self.solver, AugmentedSolver)

    def _hidden(self) -> HiddenDescent:
        return HiddenDescent(self, self.source, self.solver)

    def _escalate(self) -> bool:
        """Go over to the augmented system, and say whether that is new and possible."""
        if not can_augment(self.solver):
            return False
        source = self.source
        self.solver, source.curvature_floor = AugmentedSolver(self.solver, source), REWEIGHTED
        self.relinearize(None if pattern_differences(source) else source.jacobian)
        self.resume(self.settings)
        return True

    def _escalate_or_fail(self) -> int:
        if not self._escalate():
            raise Halt(Reason.STALLED, ILL_CONDITIONED)
        return RUNNING

    def resume(self, settings: Settings) -> None:
        super().resume(settings)
        if isinstance(self.solver, AugmentedSolver):
            self.solver.reset()
            self.damping = LEAST_SINGULAR_VALUE**2

    def settle(self) -> None:
        super().settle()
        if isinstance(self.solver, AugmentedSolver):
            self.solver.count_noise(self.rounding)

    def noise(self) -> float:
        return self.solver.noise if isinstance(self.solver, AugmentedSolver) else super().noise()

    def needs_sharper_jacobian(self, error: float) -> bool:
        """A column of zeros may show only that a step was too short for the function's stairs."""
        source, is_blind = self.source, False
        if isinstance(source, DifferencedSource) and self.is_uncalibrated:
            is_blind = bool((source.differences.free & (self.vectors[NORMS] == 0)).any())
        return (self.is_augmented or is_blind) and self.cost > self.rounding**2

    def rate(self, predicted: float) -> float:
        """The tolerance is too coarse to trust a first step, which may be one along a tail."""
        return super().rate(predicted) if self.last_predicted < math.inf else 1.0

    def solve(self, damping: float) -> float:
        """Damp enough that the Jacobian's error cannot pass for a decrease worth having.

        Along a direction that changes nothing, such as a gauge freedom, the gradient is only that
        error, and it promises a decrease of about `blur` times the cost over the damping.
        """
        if self.is_augmented:
            return super().solve(damping)
        blur = 2 * self.solver.cutoff**2 / len(self.source.residuals)
        hidden = self.source.measured_noise / math.sqrt(self.cost) if self.cost else 0.0
        safe = blur / max(SPARSE_TOLERANCE, NOISE_SHARE * hidden)
        if damping >= safe or safe <= LEAST_SHIFT:
            return super().solve(damping)
        if self.solver.shift == safe and self.is_negligible(predicted := super().solve(safe)):
            return predicted
        predicted = super().solve(damping)
        faked = predicted * max(damping, LEAST_SHIFT) <= blur * self.cost
        return super().solve(safe) if faked else predicted

    def iterate(self) -> int:
        verdict = super().iterate()
        if self.passed > GTOL and self._passed_by_damping():
            self.passed = 0
            return RUNNING
        return verdict

    def _passed_by_damping(self) -> bool:
        """Say whether hidden directions are why a step was short enough for `ftol` or `xtol`."""
        if isinstance(self.solver, AugmentedSolver):
            damped = self.solver.shift > self.solver.singular**2
            return damped and self.solve(0.0) > LARGE_SHARE * self.cost
        if not self.doubts_callers_tests:
            return False
        # The last point's factor serves for a first look.
        self.vectors[STEP] = -self.vectors[GRADIENT]
        self.solver.apply_inverse(STEP)
        if not self._hidden().by_factor():
            return False
        self.doubts_callers_tests, self.damping = False, LEAST_SHIFT
        self.solve(0.0)
        if self._hidden().by_factor():
            self._escalate_or_fail()
        return True

    def advance(self) -> int:
        if self.iterations == 0 and not self.solver.matrix_free and self._watchdog():
            return RUNNING
        verdict = super().advance()
        if verdict != STALLED:
            return verdict
        predicted = self.solve(0.0)
        hidden = self._hidden()
        if hidden.by_factor() or hidden.by_bounds(predicted):
            return self._escalate_or_fail()
        return verdict

    def conclude(self, predicted: float, noise: float) -> int:
        step, hidden = self.vectors[STEP].copy(), self._hidden()
        if hidden.by_factor() or hidden.by_bounds(predicted):
            return self._escalate_or_fail()
        self.vectors[STEP] = step
        return super().conclude(predicted, noise)

    def propose(self) -> float:
        """Hidden directions make a run crawl, so it may never come to a verdict."""
        predicted, undamped = super().propose(), self.damping <= LEAST_SHIFT
        due = self.iterations >= self.next_check and (undamped or self.iterations >= LONG_RUN)
        if self.is_augmented or self.is_negligible(predicted):
            return predicted
        # The caller's tests come only after a step, and a tiny one from zero spoils differences.
        tiny = self.iterations == 0 and predicted <= SPARSE_TOLERANCE * self.cost
        if not (due or tiny):
            return predicted
        self.next_check = max(2 * self.iterations, FIRST_CHECK)
        self.solve(0.0)
        misses = self._hidden().by_factor()
        if misses and self._escalate():
            return super().propose()
        crawls, self.checked_cost = self.cost > CRAWL * self.checked_cost, self.cost
        hopeless = misses and crawls and undamped and self.iterations >= HOPELESS_RUN
        if hopeless and self.vectors[FREE].all():
            raise Halt(Reason.STALLED, ILL_CONDITIONED)
        return super().propose()

    def _watchdog(self) -> bool:
        """Try undamped steps that may go uphill, and keep them only if they end lower.

        Long chains, as in pose graphs, must unwind through worse points, and damping makes them
        crawl (the watchdog of Chamberlain et al. 1982).
        """
        saved, cost = self.vectors.copy(), self.cost
        residuals, jacobian, last = self.source.residuals, self.source.jacobian, math.inf
        for _ in range(UPHILL_STEPS + 1):
            if self.evaluations + 1 >= self.settings.evaluation_limit:
                break
            predicted = self.solve(self.damping)
            if predicted <= SLOW * self.cost or not self.confine(predicted) > 0:
                break
            trial = self.evaluate()
            if not (trial < last and self.move(trial, True)):
                break
            if trial < cost:
                self.iterations += 1
                self.radius = max(self.radius, self.length)
                return True
            last = trial
        if not np.array_equal(saved[X], self.vectors[X]):
            self.vectors[:], self.cost, self.source.residuals = saved, cost, residuals
            self.relinearize(jacobian)
        return False

"""Decide whether a run that did not end plainly stands at a minimum, or on a plateau."""

import math

import numpy as np

from osculate.arrays.space import NUMPY, Array
from osculate.problems.bounds import is_free
from osculate.problems.parameters import Parameters
from osculate.problems.reasons import Reason
from osculate.problems.squares import SquaresProblem
from osculate.solvers.squares.frugal import CLOSE
from osculate.solvers.squares.options import Options
from osculate.solvers.squares.outcome import Outcome
from osculate.solvers.squares.run import linearized, run
from osculate.starts.search import near, within_bounds

RUNAWAY = 1e4  # An undetermined parameter that grew by this factor is on its way to infinity.
MOST_PROBED = 10  # Variables that are tested one at a time.


def undetermined(outcome: Outcome, movable: Array) -> tuple[Array, Array]:
    return covariance_root(outcome.r_factor, outcome.cutoff, movable)


def covariance_root(r_factor: Array, cutoff: float, movable: Array) -> tuple[Array, Array]:
    """Return which parameters the data do not determine, and B with BBᵀ = (JᵀJ)⁻¹ for the rest."""
    norms = np.linalg.norm(r_factor, axis=0)
    seen = movable & (norms > 1e-150)
    lost = movable & ~seen
    if not seen.any():
        return lost, np.empty((len(movable), 0))
    _, singular, right = np.linalg.svd(r_factor[:, seen] / norms[seen])
    kept = singular > 2 * cutoff * singular[0]
    leak = cutoff / singular[kept][-1]
    lost[seen] = np.linalg.norm(right[~kept], axis=0) > min(max(10 * leak, 1e-7), 1e-2)
    root = np.zeros((len(movable), np.count_nonzero(kept)))
    root[seen] = (right[kept] / singular[kept, None] / norms[seen]).T
    return lost, root


class Judge:
    def __init__(self, problem: SquaresProblem, parameters: Parameters, options: Options) -> None:
        self.problem, self.parameters, self.options = problem, parameters, options
        self.start, self.lower, self.upper, _ = parameters
        self.movable = parameters.movable

    def _run(self, parameters: Parameters) -> Outcome:
        return run(self.problem, parameters, self.options.unwatched())

    def sizes(self, x: Array) -> Array:
        sizes = np.maximum(abs(x), 1e-2 * abs(self.start))
        return np.where(sizes == 0, 1.0, sizes)

    def review(self, outcome: Outcome) -> Outcome:
        """Return the outcome with its final reason; or a better one, if it ended at a kink."""
        if outcome.reason == Reason.STALLED and not outcome.message:  # Else the cause is known.
            outcome = self._review_stall(outcome)
        if outcome.reason == Reason.CONVERGED and not outcome.passed and self._on_plateau(outcome):
            outcome.reason = Reason.PLATEAU
        return outcome

    def off_saddle(self, outcome: Outcome) -> Outcome:
        """Symmetry can hold variables at their start on a ridge. Nudge those, and run again."""
        x, norms = outcome.x, outcome.column_norms
        # A move by its width changes the residuals by their own size.
        widths = np.where(norms > 0, math.sqrt(2 * outcome.cost) / norms, 0.0)
        inside = (self.lower < self.start) & (self.start < self.upper)
        still = (abs(x - self.start) <= 1e-5 * widths) & inside
        if outcome.passed or self.is_exact(outcome) or not still.any():
            return outcome
        nudge = 1e-3 * np.minimum(widths, self.sizes(self.start)) * still * NUMPY.random(len(x), 7)
        start = self.parameters.clip(x + nudge)
        other = self._run(self.parameters.starting_at(start))
        if not other.cost < outcome.cost * (1 - 1e-8) - 100 * outcome.noise:
            return outcome
        other.add_work(outcome)
        return other if other.is_plain else self.review(other)

    def is_exact(self, outcome: Outcome) -> bool:
        return bool(outcome.cost <= outcome.slack)

    def is_singular(self, outcome: Outcome) -> bool:
        return bool(undetermined(outcome, self.movable)[0].any())

    def _is_stationary(self, outcome: Outcome) -> bool:
        """Say whether no variable could gain anything alone, by curvature or by a large move."""
        gradient, norms = outcome.gradient, outcome.column_norms
        share = 1e-12 if outcome.is_dense else 1e-9
        allowed = max(outcome.slack, share * outcome.cost)
        by_curvature = gradient**2 <= 2 * allowed * norms**2
        by_reach = abs(gradient) * self.sizes(outcome.x) <= math.sqrt(allowed * outcome.cost)
        free = is_free(outcome.x, gradient, self.lower, self.upper)
        return bool((by_curvature | by_reach | ~free).all())

    def _review_stall(self, outcome: Outcome) -> Outcome:
        for _ in range(20):
            if outcome.reason != Reason.STALLED:
                break
            if self._is_stationary(outcome) or self.is_exact(outcome) or self._is_rough(outcome):
                outcome.reason = Reason.CONVERGED
            elif not outcome.is_dense or len(outcome.x) > 50:
                break
            elif better := self._around_kink(outcome):
                better.add_work(outcome)
                outcome = better
            else:
                if self._is_corner(outcome):
                    outcome.reason = Reason.CONVERGED
                break
        return outcome

    def _around_kink(self, outcome: Outcome) -> Outcome | None:
        """A breakpoint that sits on a data point blocks every step; hold it, and fit the rest."""
        for j in np.flatnonzero(self.movable):
            held = self._run(self.parameters.starting_at(outcome.x).holding(j, outcome.x[j]))
            if held.cost < outcome.cost * (1 - 1e-10) - 10 * outcome.noise:
                freed = self._run(self.parameters.starting_at(held.x))
                return freed if freed.cost < outcome.cost else None
        return None

    def _refused_step(self, outcome: Outcome) -> float:
        """Return the length of the Gauss-Newton step, in standard errors."""
        variance = 2 * outcome.cost / max(self.problem.points - len(outcome.x), 1)
        return math.sqrt(np.sum(outcome.qtr**2) / variance)

    def _is_rough(self, outcome: Outcome) -> bool:
        """Say whether a black box has come as close as its jumps let it, and that is close."""
        differenced = outcome.is_dense and outcome.derivatives == "3-point"
        return differenced and self._refused_step(outcome) < CLOSE

    def _is_corner(self, outcome: Outcome) -> bool:
        """Say whether the cost rises all around, and the step it refuses is within the errors."""
        if self._refused_step(outcome) > 2.2:
            return False
        random, size = np.random.default_rng(0), len(outcome.x)
        steps = (
            1e-6 * self.sizes(outcome.x) * np.vstack([np.eye(size), random.normal(size=(20, size))])
        )
        rises = (self._rise(outcome, sign * step) for step in steps for sign in (1, -1))
        return all(rise >= -10 * outcome.noise for rise in rises)

    def _rise(self, outcome: Outcome, step: Array) -> float:
        return self.problem.cost(self.parameters.clip(outcome.x + step)) - outcome.cost

    def contradicts(self, outcome: Outcome) -> bool:
        """Say whether the Jacobian differs from the residuals' slope, beyond noise and kinks."""
        x, sizes, norms = outcome.x, self.sizes(outcome.x), outcome.column_norms
        if self.is_exact(outcome):
            return False
        # Every variable should change the residuals alike, so that none hides another's error.
        effects = (norms * sizes)[self.movable & (norms > 0)]
        alike = np.sort(effects)[effects.size // 2] / norms if effects.size else sizes
        step = np.minimum(sizes, alike) * NUMPY.random(len(x), 5) * self.movable
        step *= max(1e-5, 10 * math.sqrt(self.problem.precision))
        step = np.where((x + step < self.lower) | (x + step > self.upper), -step, step)
        step = self.parameters.clip(x + step) - x
        seen = self._change(outcome, step)
        miss = np.linalg.norm(seen - outcome.jacobian @ step)
        if not miss > 0.03 * np.linalg.norm(seen) + self._rounding(outcome):
            return False
        # The residuals must change in proportion to the step, on both sides if there is room.
        room = ((x - step >= self.lower) & (x - step <= self.upper)).all()
        shares = (0.3, -1.0) if room else (0.3,)
        gaps = (self._change(outcome, share * step) / share - seen for share in shares)
        return all(np.linalg.norm(gap) < 0.1 * miss for gap in gaps)

    def _change(self, outcome: Outcome, step: Array) -> Array:
        return self.problem.residuals(self.parameters.clip(outcome.x + step)) - outcome.residuals

    def _rounding(self, outcome: Outcome) -> float:
        return 10 * outcome.noise / math.sqrt(2 * outcome.cost + outcome.noise + 1e-300)

    def _on_plateau(self, outcome: Outcome) -> bool:
        """Say whether the fit lost a parameter that could have an effect, or chased one away."""
        if self.is_exact(outcome):
            return False
        x, sizes = outcome.x, self.sizes(outcome.x)
        if not outcome.is_dense:  # Among many variables, some are near zero by chance.
            sizes = np.maximum(sizes, abs(x).mean())
        faint = self.movable & (outcome.column_norms * sizes <= 1e-6 * math.sqrt(outcome.cost))
        if outcome.is_dense:
            lost = undetermined(outcome, self.movable)[0] & ~faint & (self.start != 0)
            if (lost & (abs(x) > RUNAWAY * abs(self.start))).any():
                return not self.is_always_singular()
        elif self.problem.pattern is not None:
            faint &= np.diff(self.problem.pattern.indptr) > 0
        held = self.movable & ~faint & ((x == self.lower) | (x == self.upper))
        if held.any():  # An amplitude that a bound holds at zero rightly hides other parameters.
            if not (outcome.is_noisy and faint.any()):
                return False
            # Noise hides some too, and goes on doing so once the others are off their bounds.
            inward = np.where(x == self.lower, 0.5, -0.5) * np.maximum(sizes, abs(self.start))
            faint &= self._norms_at(self.parameters.clip(x + inward * held)) == 0
        least = max(1e-9 * outcome.cost, outcome.noise)
        for j in np.flatnonzero(faint)[:MOST_PROBED].tolist():
            step = sizes * (np.arange(len(x)) == j)
            inside = [
                t for t in (0.5, -0.5) if self.lower[j] <= x[j] + t * step[j] <= self.upper[j]
            ]
            level = any(not self._rise(outcome, t * step) > least for t in inside)
            # A column too small for its square to be held looks faint, though the slope is real.
            sloped = any(self._rise(outcome, 1e-3 * t * step) < -least for t in inside)
            if sloped or (
                level and self._has_effect(j) and not self._is_linear(outcome, j, inside)
            ):
                return True
        return False

    def _is_linear(self, outcome: Outcome, j: int, shares: list[float]) -> bool:
        """Say whether column j keeps its norm over such shares of its size, as on no tail.

        The parameter then looks faint only because its best value is near zero.
        """
        norm = outcome.column_norms[j]
        step = self.sizes(outcome.x) * (np.arange(len(outcome.x)) == j)
        others = (self._norms_at(outcome.x + t * step)[j] for t in shares)
        return all(abs(other - norm) < 0.01 * norm for other in others)

    def _norms_at(self, x: Array) -> Array:
        """Return the norms of the Jacobian's columns."""
        return self._glance(x).column_norms

    def _glance(self, x: Array) -> Outcome:
        """Linearize at x, and take no step."""
        return linearized(self.problem, self.parameters.starting_at(x), self.options)

    def _elsewhere(self, count: int) -> Array:
        random = np.random.default_rng(1)
        return within_bounds(near(self.start)(random, count), self.parameters, random)

    def _has_effect(self, j: int) -> bool:
        """Say whether the model uses parameter j at all."""
        if self.problem.tape is not None:
            return self.problem.tape.uses(j)
        points, residuals = self._elsewhere(24), self.problem.residuals
        for x, other in zip(points, np.roll(points, 1, axis=0), strict=True):
            moved = np.where(np.arange(len(x)) == j, other, x)
            if np.any(abs(residuals(moved) - residuals(x.copy())) > 0):
                return True
        return False

    def is_always_singular(self) -> bool:
        """Say whether the model's parameters are redundant wherever they stand."""
        return not any(self._glance(x).full_rank for x in self._elsewhere(4))

"""Keep the factor of a large dense Jacobian while that hardly changes: the chord method.

Each step still has its exact gradient, so the answer is the same. Where the residuals do not
vanish, Gauss-Newton converges only linearly, and a slightly old JᵀJ serves as well as a new one.
"""

import math
from collections.abc import Callable
from typing import Any

from osculate.arrays.space import TINY, Array, dot
from osculate.problems.squares import SquaresProblem
from osculate.solvers.squares.called import CalledSource, transposed_product
from osculate.solvers.squares.dense import DenseQR
from osculate.solvers.squares.descent import CONVERGED, NOT_FINITE, RUNNING
from osculate.solvers.squares.paired import PairedDescent
from osculate.solvers.squares.vectors import TRIAL, X

# A step that leaves less of the cost may be converging quadratically, which an old factor spoils.
LEAST_LEFT = 0.9
# The shares of each step's change in the residuals that J failed to explain may add up to this.
MOST_DRIFT = 0.05


class ChordSource(CalledSource):
    """Its next linearization keeps the solver's factor if `keeps_factor` is set."""

    keeps_factor = False
    is_stale = False  # Whether the factor is from an earlier point.

    def __init__(
        self,
        problem: SquaresProblem,
        differentiate: Callable[[Array, Array], Any],
        x: Array,
        residuals: Array,
    ) -> None:
        super().__init__(problem, differentiate, x, residuals)
        self.cost_gradient = problem.cost_gradient

    def unexplained_share(self) -> float:
        """Return ‖Δr - Js‖ / ‖Δr‖ for the step s to TRIAL."""
        change, step = self.measured - self.residuals, self.vectors[TRIAL] - self.vectors[X]
        miss = change - transposed_product(self.jacobian.T, step)  # Js, without BLAS's threads.
        return math.sqrt(dot(miss, miss) / max(dot(change, change), TINY))

    def linearize(self, solver: Any) -> float:
        keeps_factor, self.keeps_factor = self.keeps_factor, False
        cost = self._take_gradient(solver) if keeps_factor else super().linearize(solver)
        if cost < math.inf:
            self.is_stale = keeps_factor
        return cost

    def _take_gradient(self, solver: DenseQR) -> float:
        x, jacobian = self.vectors[TRIAL].copy(), self.jacobian
        if self.cost_gradient is not None:
            gradient = self.cost_gradient(x)
        else:
            jacobian = self.differentiate(x, self.measured)
            gradient = transposed_product(jacobian, self.measured)
        if (cost := solver.take_gradient(gradient, self.loss.cost(self.measured))) < math.inf:
            self.jacobian = jacobian
        return cost

    def renew_factor(self, descent: PairedDescent) -> None:
        if self.is_stale:
            descent.relinearize(self.jacobian if self.cost_gradient is None else None)


class ChordDescent(PairedDescent):
    """An old factor proposes steps, but it never rejects two in a row, nor ends a run."""

    source: ChordSource
    solver: DenseQR
    drift = 0.0  # The sum of the unexplained shares, since the factor was made.
    is_ending = False  # Whether an old factor has called for an end. None is kept from then on.

    def advance_to_tolerances(self) -> int:
        verdict = super().advance_to_tolerances()
        if verdict == RUNNING or not self.source.is_stale:
            return verdict
        self.is_ending, self.passed, self.idle_steps = True, 0, 0
        self.source.renew_factor(self)
        return NOT_FINITE if self.source.is_stale else RUNNING

    def move(self, cost: float, linearize: bool) -> bool:
        source, is_slow = self.source, cost > LEAST_LEFT * self.cost
        if linearize and is_slow and not (self.is_ending or self.solver.ill_conditioned):
            self.drift = (self.drift if source.is_stale else 0.0) + source.unexplained_share()
            source.keeps_factor = self.drift < MOST_DRIFT
        return super().move(cost, linearize)

    def commit(self, cost: float, predicted: float, noise: float) -> bool:
        if not (has_moved := super().commit(cost, predicted, noise)):
            self.source.renew_factor(self)
        return has_moved

    def conclude(self, predicted: float, noise: float) -> int:
        """The last step is left to the new factor."""
        return CONVERGED if self.source.is_stale else super().conclude(predicted, noise)

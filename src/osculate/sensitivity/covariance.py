"""The covariance of a fit, and the factor that it comes from."""

import math
from typing import NamedTuple

import numpy as np

from osculate.arrays.space import Array
from osculate.problems.squares import SquaresProblem
from osculate.sensitivity.factored import FactoredCovariance
from osculate.sensitivity.robust import robust_dispersion
from osculate.solvers.squares.outcome import Outcome
from osculate.solvers.squares.rank import covariance_root, undetermined


class Uncertainty(NamedTuple):
    """The covariance is variance × (RᵀR)⁻¹. Sums of its entries cancel, so bands start from R."""

    r_factor: Array | None
    cutoff: float  # R's relative error, below which it has lost rank; 0 if it has not.
    variance: float
    cost_variance: float  # Along a profile, twice the cost rises by this times χ².
    # It takes R's place in a fit with groups, ties or active constraints.
    factors: FactoredCovariance | None = None

    def factored(self, covariance: Array) -> FactoredCovariance:
        """Return the root of the covariance, which leaves out what the data do not determine."""
        if self.factors is not None:
            return self.factors
        return FactoredCovariance.of_root(self._root(covariance), np.isinf(covariance.diagonal()))

    def _root(self, covariance: Array) -> Array:
        errors = np.sqrt(covariance.diagonal())
        if not self.variance < math.inf:
            return np.empty((len(errors), 0))
        if self.r_factor is not None:
            root = covariance_root(self.r_factor, self.cutoff, errors > 0)[1]
            return root * math.sqrt(self.variance)
        errors = np.where(errors < math.inf, errors, 0.0)
        scales = np.outer(errors, errors)
        values, axes = np.linalg.eigh(np.where(scales > 0, covariance / scales, 0.0))
        return errors[:, None] * axes * np.sqrt(np.maximum(values, 0.0))


def estimate(
    problem: SquaresProblem, outcome: Outcome, size: int, absolute: bool
) -> tuple[Array, Uncertainty]:
    """Return the covariance of `size` free parameters; infinite for those that are undetermined."""
    if outcome.full_rank:
        variances = variances_of(problem, outcome, size, absolute)
        if variances[0] < math.inf:
            return outcome.inverse * variances[0], Uncertainty(outcome.r_factor, 0.0, *variances)
    movable = problem.parameters.movable
    both = np.outer(movable, movable)
    if not outcome.is_dense or not outcome.cost < math.inf:
        return np.where(both, math.inf, 0.0), Uncertainty(None, 0.0, math.inf, math.inf)
    lost, root = undetermined(outcome, movable)
    variances = variances_of(problem, outcome, size, absolute, root.shape[1])
    lost |= not variances[0] < math.inf
    covariance = np.where(both, root @ root.T * variances[0], 0.0)
    covariance[np.logical_or.outer(lost, lost) & both] = math.inf
    return covariance, Uncertainty(outcome.r_factor, outcome.cutoff, *variances)


def variances_of(
    problem: SquaresProblem, outcome: Outcome, size: int, absolute: bool, rank: int | None = None
) -> tuple[float, float]:
    """Return `Uncertainty.variance` and `cost_variance`, for `size` free parameters."""
    if rank is not None and rank < size < problem.residuals.count:
        # A redundant parameter uses up no degree of freedom.
        by_rank, by_size = (variances_of(problem, outcome, one, absolute) for one in (rank, size))
        return by_rank[0], by_size[1]
    if problem.loss.is_robust:
        found = robust_dispersion(problem.loss, outcome.residuals[None], size, absolute)
        return float(found.of_estimate[0]), float(found.of_cost[0])
    freedom = problem.residuals.count - size
    variance = 1.0 if absolute else 2 * outcome.cost / freedom if freedom > 0 else math.inf
    return variance, variance

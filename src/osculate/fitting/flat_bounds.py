"""Errors where a parameter ends on a bound at which the model has no slope by it.

A Voigt line depends on the square of its Gaussian width. At a width of zero, the Jacobian gives
that an error of 1e12 or so, which says nothing, and spoils all that is derived from the covariance.
"""

import math

import numpy as np

from osculate.arrays.space import Array
from osculate.problems.losses import FOR_ERRORS
from osculate.problems.squares import SquaresProblem
from osculate.sensitivity.covariance import Uncertainty
from osculate.solvers.squares.outcome import Outcome
from osculate.solvers.squares.rank import covariance_root
from osculate.starts.search import exploring

FLAT = 1e-2  # The slope is no guide if this share of the step that it calls for is already too far.
# A step that is too far is cut by up to 2**-RANGE, and that exponent is found to a sixteenth.
RANGE, BISECTIONS = 256.0, 12


def with_flat_bounds_held(
    problem: SquaresProblem, outcome: Outcome, covariance: Array, uncertainty: Uncertainty
) -> tuple[Array, Uncertainty]:
    """Hold each such parameter in the others' errors. Its own is the step that adds 1 to χ²."""
    lower, upper, r_factor = *problem.parameters[1:3], uncertainty.r_factor
    on_bound = (outcome.x == lower) != (outcome.x == upper)
    if not (np.count_nonzero(on_bound) and outcome.full_rank and r_factor is not None):
        return covariance, uncertainty
    scatter, r_factor = math.sqrt(uncertainty.variance), r_factor.copy()
    for j in np.flatnonzero(on_bound) if 0 < scatter < math.inf else ():
        step = min(FLAT * scatter / np.linalg.norm(r_factor[:, j]), upper[j] - lower[j])
        unit = np.arange(len(lower)) == j
        inward = unit * (step if outcome.x[j] == lower[j] else -step)
        if (share := _share_within(problem, outcome, inward, scatter)) < 1:
            rows = np.vstack([r_factor * ~unit, unit * scatter / (share * step)])
            r_factor = np.asarray(np.linalg.qr(rows, mode="r"))
            root = covariance_root(r_factor, 0.0, lower < upper)[1] * scatter
            covariance, uncertainty = root @ root.T, uncertainty._replace(r_factor=r_factor)
    return covariance, uncertainty


def _share_within(problem: SquaresProblem, outcome: Outcome, step: Array, scatter: float) -> float:
    """Return the share of a step that moves the residuals by `scatter`, or 1 if none does."""
    explored, weights = exploring(problem), problem.loss.weigh(outcome.residuals, FOR_ERRORS)[2]

    def is_within(exponent: float) -> bool:
        x = problem.parameters.clip(outcome.x + step * 2.0**exponent)
        change = explored.residuals(x) - outcome.residuals
        return bool(np.linalg.norm(change * (1.0 if weights is None else weights)) < scatter)

    if is_within(0.0):
        return 1.0
    low, high = -RANGE, 0.0
    for _ in range(BISECTIONS):
        middle = 0.5 * (low + high)
        low, high = (middle, high) if is_within(middle) else (low, middle)
    return 2.0**low if low > -RANGE else 1.0

"""Errors where a parameter ends on a bound at which the model has no slope by it.

A Voigt line depends on the square of its Gaussian width. At a width of zero, the Jacobian gives
that an error of 1e12 or so, which says nothing, and spoils all that is derived from the covariance.
"""

import math
from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.problems.losses import FOR_ERRORS
from osculate.problems.parameters import Parameters
from osculate.problems.squares import SquaresProblem
from osculate.sensitivity.covariance import Uncertainty
from osculate.solvers.squares.outcome import Outcome
from osculate.solvers.squares.rank import covariance_root

FLAT = 1e-2  # The slope is no guide if this share of the step that it calls for is already too far.
# A step that is too far is cut by up to 2**-RANGE, and that exponent is found to a sixteenth.
RANGE, BISECTIONS = 256.0, 12
BESIDE = 1e-6  # Of a trial step. The constrained solver may end this near a bound, and not on it.


def with_flat_bounds(
    problem: SquaresProblem, outcome: Outcome, covariance: Array, uncertainty: Uncertainty
) -> tuple[Array, Uncertainty]:
    """Hold each such parameter in the others' errors, and give it that of `flat_errors`."""
    _, lower, upper, _ = problem.parameters
    if not np.count_nonzero((outcome.x == lower) != (outcome.x == upper)):
        return covariance, uncertainty
    errors = flat_errors(problem, outcome, uncertainty.variance, np.arange(len(lower))[None], None)
    if uncertainty.r_factor is None or not (is_flat := errors > 0).any():
        return covariance, uncertainty
    scatter = math.sqrt(uncertainty.variance)
    rows = np.vstack([uncertainty.r_factor * ~is_flat, np.diag(scatter / errors)[is_flat]])
    r_factor = np.asarray(np.linalg.qr(rows, mode="r"))
    lost, root = covariance_root(r_factor, uncertainty.cutoff, movable := lower < upper)
    covariance = root @ root.T * uncertainty.variance
    covariance[np.logical_or.outer(lost, lost) & np.outer(movable, movable)] = math.inf
    return covariance, uncertainty._replace(r_factor=r_factor)


def trial_steps(x: Array, parameters: Parameters, scatter: Any, norms: Array) -> Array:
    """Return a step off each bound that should move the residuals by the share `FLAT` of `scatter`.

    `norms` are those of the Jacobian's columns. Arrays may have a row for each of many fits.
    """
    start, lower, upper, _ = parameters
    lengths = FLAT * scatter / norms
    lengths = np.where(lengths < math.inf, lengths, np.maximum(abs(start - x), 1.0))
    lengths = np.minimum(lengths, upper - lower)
    return lengths * (x - lower <= BESIDE * lengths) - lengths * (upper - x <= BESIDE * lengths)


def flat_errors(
    problem: SquaresProblem, outcome: Outcome, variance: float, index: Array, owners: Any
) -> Array:
    """Return the step that adds 1 to χ² for each such parameter, and zero for the others.

    `index` has a row of positions for each group, and `owners` has each residual's group.
    """
    x, errors = outcome.x, np.zeros(len(outcome.x))
    if not 0 < variance < math.inf:
        return errors
    steps = trial_steps(x, problem.parameters, math.sqrt(variance), outcome.column_norms)
    explored, weights = problem.exploring(), problem.loss.weigh(outcome.residuals, FOR_ERRORS)[2]

    def is_within(at: Array, exponents: Array) -> Array:
        """No two groups share a residual, so they all step at once."""
        moved = x.copy()
        moved[at] += steps[at] * 2.0**exponents
        change = explored.residuals(problem.parameters.clip(moved)) - outcome.residuals
        squares = (change if weights is None else change * weights) ** 2
        return (np.bincount(owners, squares) if len(at) > 1 else squares.sum()) < variance

    for at in map(np.unique, index.T[steps[index].any(axis=0)]):
        low, high = np.full(len(at), -RANGE), np.zeros(len(at))
        is_flat = ~is_within(at, high)
        for _ in range(BISECTIONS if is_flat.any() else 0):
            middle = 0.5 * (low + high)
            is_short = is_within(at, middle)
            low, high = np.where(is_short, middle, low), np.where(is_short, high, middle)
        errors[at] = abs(steps[at]) * 2.0**low * (is_flat & (low > -RANGE))
    return errors

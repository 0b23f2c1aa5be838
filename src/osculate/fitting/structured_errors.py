"""The covariance of a fit with groups, or with constraints that bind."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from osculate.fitting.constrained import Active
from osculate.fitting.flat_bounds import flat_errors, with_flat_bounds
from osculate.fitting.groups.curve import grouped_curve, grouped_inverse
from osculate.formula.layout import Layout
from osculate.problems.inputs import require_memory
from osculate.problems.losses import FOR_ERRORS
from osculate.problems.squares import SquaresProblem
from osculate.sensitivity.conditioning import along_constraints
from osculate.sensitivity.covariance import Uncertainty, estimate, variances_of
from osculate.sensitivity.factored import FactoredCovariance
from osculate.sensitivity.inverses import inverse_along
from osculate.solvers.squares.outcome import Outcome


def structured_estimate(
    problem: SquaresProblem, outcome: Outcome, layout: Layout, active: Active, absolute: bool
) -> tuple[Any, Uncertainty, int]:
    """Like `estimate`. Return also the number of directions in which the fit is free."""
    movable, is_finite = problem.parameters.movable, outcome.cost < math.inf
    size = int(movable.sum())
    if not layout.groups and not (is_finite and active.texts):
        covariance, uncertainty = estimate(problem, outcome, size, absolute)
        return *with_flat_bounds(problem, outcome, covariance, uncertainty), size
    if not is_finite:
        factors = FactoredCovariance.of_root(np.empty((len(movable), 0)), movable)
        return factors, Uncertainty(None, 0.0, math.inf, math.inf, factors), size

    inverse, rank, size = _inverse(problem, outcome, layout, active)
    variance, cost_variance = variances_of(problem, outcome, size, absolute, rank)
    owners = grouped_curve(problem).owners if layout.groups else None
    errors = flat_errors(problem, outcome, variance, layout.index, owners)
    if (is_flat := (errors > 0) & (inverse.diagonal() > 0)).any():  # Else a constraint sets it.
        held = problem.parameters.holding(is_flat, outcome.x[is_flat])
        inverse = _inverse(replace(problem, parameters=held), outcome, layout, active)[0]
        own = FactoredCovariance.of_errors(errors * is_flat, layout.index, layout.is_local)
        factors = inverse.times(variance).plus(own)
    else:
        factors = inverse.times(variance)
    return factors, Uncertainty(None, 0.0, variance, cost_variance, factors), size


def _inverse(
    problem: SquaresProblem, outcome: Outcome, layout: Layout, active: Active
) -> tuple[FactoredCovariance, int, int]:
    """Return Z(ZᵀJᵀJZ)⁻¹Zᵀ, where Z spans the moves along the constraints; JZ's rank; and Z's."""
    weights = problem.loss.weigh(outcome.residuals, FOR_ERRORS)[2]
    movable = problem.parameters.movable
    if layout.groups:
        inverse, rank = grouped_inverse(problem, outcome, weights)
        if not active.texts:
            return inverse, rank, int(movable.sum())
        if rank == movable.sum():  # Else the constraints may be what determines a parameter.
            inverse, taken = along_constraints(inverse, active.normals)
            return inverse, rank - taken, rank - taken
    from osculate.sensitivity.constrained import tangent_basis

    if outcome.is_dense:
        factor = outcome.r_factor
    else:
        numbers = 4.0 * math.prod(outcome.jacobian.shape)
        require_memory(numbers, "A global fit whose constraints bind", "Use bounds or `tied`.")
        factor = outcome.jacobian.toarray() * (1.0 if weights is None else weights[:, None])
    norms = np.linalg.norm(factor, axis=0)
    scales = 1 / np.where(norms > 0, norms, 1.0)
    basis = tangent_basis(active.normals, movable, scales)
    return *inverse_along(factor, basis, scales, outcome.cutoff), basis.shape[1]
